"""One graph reaches across tests of its own sizes, numbers that are read for a log, and changing integers."""

from types import SimpleNamespace

import pytest
from support import paths_of, segments_of, twins

pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")


def chain(x):
    return (x * 2 + 1).abs() - x


def on_some_rows(torch, device, work, sizes=(2, 3), calls=60, first=0, ends_in_a_wait=True, **options):
    """Hold a step against its twin that has ``work`` among calls on as many rows as ``sizes`` says in turn."""

    def make():
        where = str(device)
        s = SimpleNamespace(x=torch.randn(8, 3, device=where), log={}, steps=first)
        s.stamps = torch.zeros(8, dtype=torch.int32, device=where)

        def step(mask):
            s.steps += 1
            ids = mask.nonzero().flatten()
            if len(ids) > 0:
                rows = chain(s.x[ids]) + torch.rand(len(ids), 3, device=where)
                work(torch, s, ids, rows)
                s.x[ids] = chain(rows).clamp(-9, 9)
                s.log["last"] = s.x.sum().item() if ends_in_a_wait else None

        def call(step, number):
            return step(torch.randperm(8, device=where) < sizes[number % len(sizes)])

        return step, call, s

    return twins(make, calls, last=10, **options)


def asserts_a_shape(torch, s, ids, rows):
    assert rows.shape[-1] == 3


def asks_for_the_size_again(torch, s, ids, rows):
    if len(ids) != 0:
        rows += 1


def logs_numbers(torch, s, ids, rows):
    s.log["mean"] = rows.mean().item()
    rows += 1
    s.log["positive"], s.log["most"] = (rows > 0).sum().item(), float(rows.max())


def stamps_the_step(torch, s, ids, rows):
    s.stamps[ids] = s.steps


@pytest.mark.parametrize("work", [asserts_a_shape, asks_for_the_size_again, logs_numbers, stamps_the_step])
def test_the_calls_on_both_sides_share_a_graph_for_each_size(torch, device, work):
    (segment,) = segments_of(on_some_rows(torch, device, work))
    assert len(segment.graphs) == 2
    assert segment.share > 0.9


def test_a_size_that_fails_a_test_leaves_the_run_there(torch, device):
    def work(torch, s, ids, rows):
        s.log["before"] = rows.sum().item()
        rows *= 2
        if len(ids) > 3:
            rows += 1
            s.log["many"] = s.steps

    stage = on_some_rows(torch, device, work, sizes=(2, 3) * 6 + (0, 5), calls=84)
    assert len(segments_of(stage)[0].graphs) == 2
    assert len(paths_of(stage)) == 3


def test_another_path_does_not_come_in_at_a_test_within_a_graph(torch, device):
    def work(torch, s, ids, rows):
        if (ids.sum() % 2 == 0).item():
            rows -= 1
        rows += chain(rows)
        assert rows.shape[-1] == 3

    paths = paths_of(on_some_rows(torch, device, work, calls=80))
    assert [bool(path.segments[-1].graphs) for path in paths] == [True, True]


def test_a_failed_check_raises_before_the_later_calls(torch, device):
    def work(torch, s, ids, rows):
        s.x += 1
        assert rows.shape[0] < 5

    stage = on_some_rows(torch, device, work, sizes=(2, 3) * 12 + (6,), calls=70)
    assert any(segment.graphs for segment in segments_of(stage))


def writes_what_it_has_read(torch, s, ids, rows):
    total = rows.sum()
    s.log["total"] = total.item()
    total += 1
    rows += total


def writes_through_a_view(torch, s, ids, rows):
    total = rows.sum()
    view = total.view(1)
    s.log["total"] = total.item()
    view += 1


def reads_a_view(torch, s, ids, rows):
    s.log["first"] = s.x[0, 0].item()
    s.x += 1


def computes_with_the_number(torch, s, ids, rows):
    rows *= rows.mean().item()


def catches_interrupts(torch, s, ids, rows):
    try:
        s.log["mean"] = rows.mean().item()
        rows += 1
    except KeyboardInterrupt:
        s.log.clear()


@pytest.mark.parametrize(
    "work", [writes_what_it_has_read, writes_through_a_view, reads_a_view, computes_with_the_number, catches_interrupts]
)
def test_a_number_is_read_in_its_place_if_that_matters(torch, device, work):
    segments = segments_of(on_some_rows(torch, device, work))
    assert [bool(segment.graphs) for segment in segments] == [True, True]


def test_a_call_returns_without_waiting_for_the_work_after_its_last_read(torch, device):
    first, last = segments_of(on_some_rows(torch, device, logs_numbers, ends_in_a_wait=False))
    assert {"mean", "sum", "max"} <= {call.statement.name for call in first.facts.calls.values()}
    assert first.graphs and last.graphs


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
def test_an_integer_that_outgrows_its_tensor_raises_as_it_does_eagerly(torch, device):
    def work(torch, s, ids, rows):
        try:
            s.stamps[ids] = s.steps
        except RuntimeError:
            s.log["overflow"] = s.steps

    stage = on_some_rows(torch, device, work, first=2**31 - 30, bodies=10)
    assert any(segment.graphs for segment in segments_of(stage))


def test_views_between_the_writes_to_one_row_of_a_store_share_their_graph(torch, device):
    def make():
        s = SimpleNamespace(t=0, stores=[torch.zeros(4, 6, 1, device=str(device)) for _ in range(4)])

        def step(x):
            for store in s.stores:
                store[s.t].copy_(x.view(-1, 1))
            s.t = (s.t + 1) % 4

        return step, lambda step, number: step(torch.rand(6, device=str(device))), s

    (segment,) = segments_of(twins(make))
    assert len(segment.graphs) == 4
