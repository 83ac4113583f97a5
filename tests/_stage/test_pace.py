"""Stepping aside. The clock is the test's own: it makes each kind of call take what the test says."""

import itertools
import random
from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, keep_python, repeat, value, zeros

import graphcap
from graphcap import captured, stats
from graphcap._ir import prices
from graphcap._plan import capture
from graphcap._stage import pace, stage


@pytest.fixture
def clock(device, monkeypatch):
    """A call takes ``served`` or ``plain`` seconds, times what ``noise`` gives."""
    clock = SimpleNamespace(now=0.0, served=0.003, plain=0.001, noise=lambda: 1)

    def timed(name, kind):
        method = getattr(stage.Stage, name)

        def call(*args):
            clock.now += getattr(clock, kind) * clock.noise()
            return method(*args)

        monkeypatch.setattr(stage.Stage, name, call)

    timed("_eager", "plain"), timed("_replay", "served"), timed("_follow_with", "served")
    monkeypatch.setattr(stage, "perf_counter", lambda: clock.now)
    monkeypatch.setattr("graphcap._plan.capture.is_timed", lambda device: True)
    monkeypatch.setattr(pace, "SECONDS_BEFORE_A_TRIAL", 0)
    return clock


def on_graphs(step):
    return stats(step).replays + stats(step).follows


def with_host_work(host_work, x):
    """Its replay saves next to nothing, so only a trial can tell whether it gains."""
    return lambda: (host_work(), value(x), bump(x))[2]


HOST_WORK = pytest.mark.parametrize("host_work", [keep_python, random.random])


@pytest.fixture
def unclear(monkeypatch):
    monkeypatch.setattr(pace, "_CLEAR_GAIN", 0)


@HOST_WORK
def test_a_slower_stage_steps_aside_and_tries_again(clock, unclear, host_work):
    x = zeros()
    step = captured(with_host_work(host_work, x))
    with pytest.warns(graphcap.FallbackWarning, match="takes 3000 µs a call on graphs, and 1000 µs without"):
        repeat(step, 1000)
    assert 20 <= on_graphs(step) <= 32
    assert "µs a call on graphs" in stats(step).reason
    clock.served = 0.0005
    repeat(step, 2000)
    assert on_graphs(step) > 1400
    assert value(x) == stats(step).calls == 3000


@HOST_WORK
def test_a_stage_that_is_level_is_tried_rarely(clock, unclear, host_work):
    x, clock.served = zeros(), 0.00104
    step = captured(with_host_work(host_work, x))
    repeat(step, 3000)
    assert 2940 <= on_graphs(step) <= 2980
    assert value(x) == 3000


@HOST_WORK
@pytest.mark.parametrize("seed", range(4))
def test_bursts_of_another_process_do_not_make_a_faster_stage_step_aside(clock, unclear, host_work, seed):
    draw = random.Random(seed)
    bursts = (factor for _ in itertools.count() for factor in [draw.choice([1, 6])] * draw.randrange(1, 20))
    x, clock.served, clock.noise = zeros(), 0.0007, lambda: next(bursts)
    step = captured(with_host_work(host_work, x))
    repeat(step, 1500)
    assert on_graphs(step) > 1400


def test_a_plan_that_saves_many_launches_is_never_timed(clock):
    x = zeros()
    step = captured(lambda: ([bump(x) for _ in range(40)], value(x))[1])
    repeat(step, 200)
    assert stats(step).replays == 198


def test_a_stage_of_torch_alone_steps_aside(clock, torch, device):
    x = torch.zeros(4, device=str(device))
    step = captured(lambda: x.add_(1).sum().item())
    with pytest.warns(graphcap.FallbackWarning, match="µs a call on graphs"):
        assert [step() for _ in range(200)] == [4.0 * number for number in range(1, 201)]
    assert stats(step).replays <= 32


def test_a_plan_whose_copies_cost_more_than_its_launches_steps_aside(clock, monkeypatch):
    monkeypatch.setattr(prices, "of_traffic", lambda size: size / 1e9)
    x = zeros(100_000)
    step = captured(lambda: wp.clone(x))
    with pytest.warns(graphcap.FallbackWarning, match="µs a call on graphs"):
        repeat(step, 100)
    assert 1 <= stats(step).replays <= 3


def test_a_plan_that_gains_stays_beside_one_that_does_not(clock, unclear):
    x = zeros()
    step = captured(lambda draws: (draws and random.random(), bump(x))[1])
    with pytest.warns(graphcap.FallbackWarning):
        for number in range(400):
            step(number % 2 == 0)
    assert 215 <= stats(step).replays <= 235
    assert value(x) == 400


def test_a_strict_stage_stays_on_graphs(clock, unclear):
    x = zeros()
    step = captured(lambda: bump(x, random.random()), strict=True)
    repeat(step, 50)
    assert stats(step).replays == 48


def test_only_a_gpu_is_timed(device, monkeypatch):
    monkeypatch.undo()
    assert capture.is_timed(device) == device.is_cuda
