"""Stepping aside. The clock is the test's own: it makes each kind of call take what the test says."""

import random
from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, keep_python, repeat, value, zeros

import graphcap
from graphcap import captured, stats
from graphcap._stage import stage


@pytest.fixture
def clock(device, monkeypatch):
    clock, eager = SimpleNamespace(now=0.0, served=3.0, plain=1.0), stage.Stage._eager

    def read():
        clock.now += clock.served
        return clock.now

    def noted(*args):
        began, result = clock.now, eager(*args)
        clock.now = began + clock.plain - clock.served  # the next reading ends the call
        return result

    monkeypatch.setattr("graphcap._stage.pace.SECONDS_BEFORE_A_TRIAL", 0.1)
    monkeypatch.setattr(stage, "perf_counter", read)
    monkeypatch.setattr(stage.Stage, "_eager", noted)
    monkeypatch.setattr(stage, "is_timed", lambda device: True)
    return clock


def on_graphs(step):
    return stats(step).replays + stats(step).follows


HOST_WORK = pytest.mark.parametrize("host_work", [keep_python, random.random])


@HOST_WORK
def test_a_slower_stage_steps_aside_and_tries_again(clock, host_work):
    x = zeros()
    step = captured(lambda: (host_work(), bump(x))[1])
    with pytest.warns(graphcap.FallbackWarning, match="takes 3000000 µs a call on graphs, and 1000000 µs without"):
        repeat(step, 1000)
    assert 7 <= on_graphs(step) <= 9
    assert "µs a call on graphs" in stats(step).reason
    clock.served = 0.5
    repeat(step, 1000)
    assert on_graphs(step) > 900
    assert value(x) == stats(step).calls == 2000


@HOST_WORK
def test_a_stage_that_is_level_is_tried_rarely(clock, host_work):
    x, clock.served = zeros(), 1.05
    step = captured(lambda: (host_work(), bump(x))[1])
    repeat(step, 3000)
    assert 2984 <= on_graphs(step) <= 2988
    assert value(x) == 3000


def test_a_plain_replay_is_never_given_up(clock):
    x = zeros()
    step = captured(lambda draws: (draws and random.random(), bump(x))[1])
    with pytest.warns(graphcap.FallbackWarning):
        for number in range(200):
            step(number % 2 == 0)
    assert 105 <= stats(step).replays <= 108
    assert value(x) == 200


def test_a_strict_stage_stays_on_graphs(clock):
    x = zeros()
    step = captured(lambda: bump(x, random.random()), strict=True)
    repeat(step, 50)
    assert stats(step).replays == 48


def test_only_a_gpu_is_timed(device):
    assert stage.is_timed(wp.get_device()) == device.is_cuda
