import contextlib
import time
from types import SimpleNamespace

import pytest
import warp as wp
from support import (
    add_array,
    add_while_below,
    bump,
    flag,
    flag_below,
    full,
    keep_python,
    paths_of,
    repeat,
    segments_of,
    value,
    zeros,
)

import graphcap
from graphcap import VerificationError, captured, stats


def test_right_step_passes_and_has_its_effects_once(device):
    sim = SimpleNamespace(x=zeros(), n=0, on=flag())

    @captured
    def step():
        wp.launch(add_array, 1, [sim.x, full(1)])
        wp.capture_if(sim.on, lambda: bump(sim.x))
        sim.n += 1
        return {"obs": wp.clone(sim.x), "x": sim.x, "done": False}

    with graphcap.verify():
        results = repeat(step, 5)
    assert ([value(result["obs"]) for result in results], sim.n, stats(step).replays) == ([2, 4, 6, 8, 10], 5, 3)


@pytest.mark.parametrize("options", [{"frozen": True}, {"ignore": ["sim.gain"]}])
@pytest.mark.parametrize("by_environment", [False, True])
def test_wrong_promise_names_the_array_and_the_kernel(device, monkeypatch, options, by_environment):
    sim = SimpleNamespace(x=zeros(), gain=1.0)
    step = captured(lambda: bump(sim.x, sim.gain), **options)
    if by_environment:
        monkeypatch.setenv("GRAPHCAP_VERIFY", "1")
    repeat(step, 4)
    sim.gain = 10.0
    expected = r"sim\.x is 5\.0 on the graph and 14\.0 eagerly; kernel add .*support\.py"
    with (
        contextlib.nullcontext() if by_environment else graphcap.verify(),
        pytest.raises(VerificationError, match=expected),
    ):
        step()
    assert value(sim.x) == 14


def test_stale_return_value(device):
    sim = SimpleNamespace(label=1)
    step = captured(lambda: sim.label, frozen=True)
    repeat(step, 3)
    sim.label = 2
    with graphcap.verify(), pytest.raises(VerificationError, match="the result"):
        step()


@pytest.mark.parametrize("in_stage", [False, True])
@pytest.mark.parametrize("absorbs", [False, True])
def test_absorbing_is_checked(device, in_stage, absorbs):
    x, active = zeros(), flag()

    @graphcap.bounded_loop(9, active=active, absorbing=True)
    def iterate():
        if absorbs:
            wp.launch(add_while_below, 1, [x, 3.0, active])
        else:
            bump(x)
            wp.launch(flag_below, 1, [x, 3.0, active])

    step = captured(lambda: (x.zero_(), active.fill_(1), iterate()) and None, enabled=in_stage)
    repeat(step, 3)
    with graphcap.verify():
        if absorbs:
            step()
        else:
            with pytest.raises(VerificationError, match=r"declared absorbing.* x changes.*kernel add "):
                step()
    assert value(x) == 3


def test_checking_a_loop_leaves_no_torch_mode_open(device, torch, monkeypatch):
    torch.ones(1, device=str(device))
    monkeypatch.setattr("graphcap._torch.uses_cuda", lambda: True)
    test_absorbing_is_checked(device, in_stage=True, absorbs=True)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_followed_calls_are_checked(device):
    x = zeros()
    step = captured(lambda gain: (keep_python(), bump(x, gain))[1])
    with graphcap.verify():
        for number in range(12):
            step(float(number))
    assert value(x) == 66
    assert stats(step).follows >= 6


def test_a_graph_that_does_nothing_is_found_in_a_plan_with_host_work(device):
    x = zeros()
    step = captured(lambda: (bump(x), bump(x), time.perf_counter(), bump(x), bump(x)) and None)
    with graphcap.verify():
        repeat(step, 6)
    assert stats(step).replays >= 3
    programs = [program for path in paths_of(step) for program in path.programs]
    programs[0].parts[0].launch = lambda stream: None
    with graphcap.verify(), pytest.raises(VerificationError, match=r"kernel add.* is 24\.0 on the graph and 28\.0"):
        step()
    assert value(x) == 28


@pytest.mark.parametrize("trains", [False, True])
def test_a_graph_of_torch_calls_that_has_gone_bad_is_found(torch, device, trains):
    weight, state = (torch.ones(4, device=str(device), requires_grad=needs) for needs in (trains, False))

    @captured
    def step():
        weight.grad = None
        loss = (weight * state.add_(1)).square().sum()
        if trains:
            loss.backward()
        return loss.item()

    repeat(step, 12)
    (graph,) = (graph for segment in segments_of(step) for graph in segment.graphs.values())
    graph.launch = lambda: None
    with graphcap.verify(), pytest.raises(VerificationError, match="add_"):
        step()
    assert state.tolist() == [14] * 4
    assert step() == 4 * 15**2


def test_stale_return_value_of_a_plan_with_host_work(device):
    sim, x = SimpleNamespace(label=1), zeros()
    step = captured(lambda: (bump(x), time.perf_counter(), sim.label)[2], ignore=["sim.label"])
    repeat(step, 6)
    sim.label = 2
    with graphcap.verify(), pytest.raises(VerificationError, match="the result"):
        step()


def test_a_graph_of_the_users_is_launched_once(device):
    unreached, x, s = zeros(), zeros(), SimpleNamespace(gain=1.0)
    bump(unreached, 0.0)
    with wp.ScopedCapture() as capture:
        bump(unreached)
    step = captured(lambda: (wp.capture_launch(capture.graph), bump(x, s.gain)) and None, ignore=["s.gain"])
    with graphcap.verify():
        repeat(step, 5)
        assert (value(unreached), value(x), graphcap.stats(step).replays) == (5, 5, 3)
        s.gain = 2.0
        with pytest.raises(graphcap.VerificationError, match="kernel add"):
            step()
