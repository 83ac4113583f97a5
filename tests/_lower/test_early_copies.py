"""Results that a call keeps are copied out of their graphs while the host would only wait for the device."""

from types import SimpleNamespace

import pytest
from support import bump, has_graphs, twins, zeros

from graphcap import _torch
from graphcap._ir.statements import DeviceCall, HostCall, Progress, Result, Site
from graphcap._lower.cut import OnHost
from graphcap._lower.early_copies import early_copies
from graphcap._lower.runs import Ops

pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("trace", "copies"),
    [
        ("kkkkwh", {4: [0, 1, 2, 3]}),
        ("kkkkh", {}),
        ("kkkwhk", {}),
        ("kkkkwhu", {}),
        ("kkkkwhuhwh", {7: [0, 1, 2, 3]}),
        ("kkkkwhkkkkwh", {4: [0, 1, 2, 3], 9: [5, 6, 7, 8]}),
        ("kkkkw", {}),
    ],
)
def test_kept_results_are_copied_before_the_first_long_wait_after_their_last_use(trace, copies):
    """``k`` makes a result that is kept, ``u`` uses the first of those, ``w`` is Warp's work, and ``h`` is a wait."""
    statements, parts, nothing = [], [], frozenset()
    for letter in trace:
        at = len(statements)
        parts.append(Ops(at, []) if letter == "w" else OnHost(range(at, at + 1)))
        fields = letter, "", frozenset([0] * (letter == "u")), nothing, nothing, Site(None, None, False), Progress()
        if letter != "w":
            statements.append(
                HostCall(*fields, reads_back=True) if letter == "h" else DeviceCall(*fields, Result(storage=at))
            )
    kept = [at for at, statement in enumerate(statements) if statement.name == "k"]
    found = early_copies(statements, range(len(statements)), parts, kept, {})
    assert {parts[number].span.start: early.results for number, early in found.items()} == copies


@pytest.fixture
def copied(torch, monkeypatch):
    """Lists how many results each replay has been free to copy early."""
    counts, are_apart = [], _torch.sharing.are_apart

    def counting(values, others):
        counts.append(sum(found := are_apart(values, others)))
        return found

    monkeypatch.setattr(_torch.sharing, "are_apart", counting)
    return counts


def with_a_wait(torch, device, rest, gives_warp_work=True):
    def make():
        s = SimpleNamespace(x=zeros(), calls=torch.zeros((), device=str(device)))

        def step(action):
            s.calls += 1
            terms = [action * scale for scale in range(1, 6)]
            head = terms[0][:2]
            if gives_warp_work:
                bump(s.x)
            is_due = bool((s.calls % 15 == 0).item())
            return terms, rest(terms, head, is_due)

        return step, lambda step, number: step(torch.rand(4, device=str(device))), s

    stage = twins(make)
    assert has_graphs(stage)
    return stage


def does_nothing(terms, head, is_due):
    return None


def writes_a_view(terms, head, is_due):
    head += 1


def writes_a_result(terms, head, is_due):
    terms[1] += 1


def writes_on_another_path(terms, head, is_due):
    if is_due:
        head += 1
        terms[2] += terms[0]


@pytest.mark.parametrize(
    ("rest", "count"), [(does_nothing, 4), (writes_a_view, 4), (writes_a_result, 3), (writes_on_another_path, 4)]
)
def test_results_that_nothing_else_holds_are_copied_before_the_wait(torch, device, copied, rest, count):
    with_a_wait(torch, device, rest)
    assert copied[-5:] == [count] * 5


def test_short_work_leaves_the_host_no_time_for_copies(torch, device, copied):
    with_a_wait(torch, device, does_nothing, gives_warp_work=False)
    assert not copied
