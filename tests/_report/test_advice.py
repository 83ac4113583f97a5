"""What ``explain`` lists, where it places it, and in which order."""

import ctypes
import functools
import gc
import re
import sys
import time
import types
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
import warp as wp
from support import bump, needs_dot, repeat, value, zeros

import graphcap

LIBC = ctypes.CDLL(None)


def entries_of(step):
    """The code, the title and the lines below it."""
    found = re.findall(r"^ +\d+\. \[([a-z-]+)\] (.*)\n((?: {7}.*\n?)*)", str(graphcap.explain(step)), re.MULTILINE)
    return [(code, title, [line.strip() for line in rest.splitlines()]) for code, title, rest in found]


def test_one_trace_lists_every_cause_and_host_call(device):
    x, view = zeros(), memoryview(b"\1")

    @graphcap.captured
    def step():
        print("begins")
        gc.get_count()
        bump(x, float(view[0]))
        height = value(x)
        gc.get_stats()
        return height

    assert repeat(step, 2) == [1, 2]
    assert graphcap.stats(step).captures == 1
    found = entries_of(step)
    assert {(code, title) for code, title, _ in found[:3]} == {
        ("unknown-call", "it calls gc.get_count()"),
        ("opaque-object", "it uses the memoryview view"),
        ("unknown-call", "it calls gc.get_stats()"),
    }
    assert {"read-back", "host-call"} == {code for code, _, _ in found[3:]}
    assert "host call: print" in [title for _, title, _ in found]


def test_the_users_line_comes_with_the_librarys_below_it(device, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "meter.py").write_text("import gc\n\ndef measure():\n    return gc.get_count()\n")
    monkeypatch.syspath_prepend(folder)
    meter, x = __import__("meter"), zeros()
    del sys.modules["meter"]

    def log():
        meter.measure()

    step = graphcap.captured(lambda: (bump(x), log()))
    repeat(step, 3)
    ((_, _, (own, library, *_)),) = entries_of(step)
    assert own == f"at test_advice.py:{log.__code__.co_firstlineno + 1}: meter.measure()"
    assert library == "in meter.py:4: return gc.get_count()"


def test_host_calls_are_in_order_of_cost(device):
    x, draws = zeros(), np.random.default_rng(0)

    @graphcap.captured
    def step():
        time.perf_counter()
        bump(x)
        for _ in range(2):
            draws.normal(size=500_000)

    repeat(step, 5)
    assert graphcap.stats(step).replays == 3
    (_, first, (_, cost, _)), (_, second, _) = entries_of(step)
    assert (first, second) == ("host call: normal", "host call: perf_counter")
    assert re.fullmatch(r"It is made 2 times a call, for about [\d.]+ m?s\.", cost)


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
def test_the_advised_host_can_be_pasted(device):
    x = zeros()

    def step():
        bump(x, float(LIBC.abs(-1)))

    repeat(doubted := graphcap.captured(step), 3)
    (written,) = re.findall(r"captured\(host=(\[.*?\])\)", " ".join(entries_of(doubted)[0][2]))
    repeat(listed := graphcap.captured(step, host=eval(written)), 3)
    assert graphcap.stats(listed).replays == 1


def test_a_step_that_replays_whole_has_no_advice(device):
    repeat(step := graphcap.captured(bump), 3, zeros())
    assert graphcap.stats(step).replays == 1
    assert "What to change" not in str(graphcap.explain(step))


def branching():
    x, state = zeros(), types.SimpleNamespace(resets=0)

    @graphcap.captured(stage='a "<b>" \\')
    def step():
        bump(x)
        if value(x) > 3.5:
            x.zero_()
            state.resets += 1

    repeat(step, 41)
    assert state.resets == 10
    return step


def test_the_tree_says_how_often_each_branch_was_taken(device):
    text = str(graphcap.explain(step := branching()))
    assert graphcap.stats(step).replays == 38
    assert re.search(r"\+-- Path 1, on another outcome of .*test_advice.py:\d+\), taken (9|10) of (38|39) times", text)


@needs_dot
def test_so_does_the_picture(device):
    picture = ElementTree.fromstring(graphcap.explain(branching()).svg())
    texts = " ".join(element.text for element in picture.iter("{http://www.w3.org/2000/svg}text"))
    assert 'a "<b>" \\' in texts
    assert re.search(r"taken (9|10) of (38|39) times", texts)


def test_counts_reasons_and_advice_outlive_the_stage(device):
    label = f"short-lived on {device}"
    for _ in range(2):
        repeat(graphcap.captured(lambda x: (bump(x), gc.get_count()), stage=label), 5, zeros())
        gc.collect()
    found = graphcap.stats(label)
    assert (found.calls, found.captures, found.graphs) == (10, 2, 0)
    assert "gc.get_count" in found.reason
    assert [row.calls for row in graphcap.report().stages if row.stage == label] == [10]
    assert [code for code, _, _ in entries_of(label)] == ["unknown-call"]


@pytest.mark.parametrize("warmup", [1, 3])
def test_times_come_from_the_calls_that_were_made_anyway(device, warmup, monkeypatch):
    x, clock = zeros(), types.SimpleNamespace(now=0.0)
    for module in ("_stage.stage", "_plan.capture"):
        monkeypatch.setattr(f"graphcap.{module}.perf_counter", lambda: (tick(0.001), clock.now)[1])

    def tick(seconds):
        clock.now += seconds

    step = graphcap.captured(lambda: (tick(1.0), bump(x))[1], warmup=warmup, trust=[tick])
    repeat(step, 12)
    wp.synchronize()
    found = graphcap.stats(step)
    assert value(x) == 12
    assert found.replays == 11 - warmup
    assert found.seconds < 0.01
    assert (found.first_seconds, found.capture_seconds) == pytest.approx((1, 1), abs=0.01)
    assert found.plain_seconds == (None if warmup == 1 else pytest.approx(1, abs=0.01))


def test_nothing_of_graphcaps_or_torchs_own_bookkeeping_is_shown(torch, device):
    net = torch.nn.Linear(2, 2).to(wp.device_to_torch(device))
    optimiser, gain = torch.optim.Adam(net.parameters(), foreach=True), functools.cache(lambda: 2.0)

    def step(calls_libc):
        scale = gain() * (LIBC.abs(1) if calls_libc else 1)
        optimiser.zero_grad()
        net(net.bias.detach() * scale).sum().backward()
        optimiser.step()

    for calls_libc in (False, True):
        stage = graphcap.captured(step)
        with warnings.catch_warnings(action="ignore", category=graphcap.GraphcapWarning):
            for _ in range(4):
                stage(calls_libc)
        text = str(graphcap.explain(stage))
        assert not re.findall(r"has_kept|hasattr\(|whether |_record_function|_group_tensors", text), text
        assert text.count("[unknown-call]") == calls_libc
        assert graphcap.stats(stage).replays == (0 if calls_libc else 2)
