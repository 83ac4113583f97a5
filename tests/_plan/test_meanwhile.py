"""Other threads and signal handlers see a step, and are seen by it, as they would be without a plan."""

import collections
import enum
import functools
import logging
import random
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import bump, keep_python, paths_of, repeat, twins, value, zeros

import graphcap
from graphcap._lower.graph import Program
from graphcap._plan import replay
from graphcap._trace import lookout, tracer


def sleeping(s):
    time.sleep(0)


def locking(s):
    with s.lock:
        pass


def acquiring(s):
    s.lock.acquire()
    s.lock.release()


@pytest.mark.parametrize(("wait", "reason"), [(sleeping, "sleeps"), (locking, "a lock"), (acquiring, "a lock")])
def test_a_step_that_waits_keeps_its_python(device, wait, reason):
    s, x = SimpleNamespace(lock=threading.Lock()), zeros()
    step = graphcap.captured(lambda: (bump(x), wait(s), bump(x)))
    repeat(step, 8)
    found = graphcap.stats(step)
    assert (value(x), found.replays, found.follows >= 4, reason in found.reason) == (16, 0, True, True)


class Mode(enum.Enum):
    RUN = 1
    STOP = 2


class Control:
    stop = False


HALT, TICK = False, functools.partial(max, 0)
SIGNS = {
    "attribute": (lambda s: s.stop, lambda s: setattr(s, "stop", True)),
    "default of the class": (lambda s: s.control.stop, lambda s: setattr(s.control, "stop", True)),
    "global": (lambda s: HALT, lambda s: globals().update(HALT=True)),
    "event": (lambda s: s.event.is_set(), lambda s: s.event.set()),
    "item": (lambda s: s.flags[0], lambda s: s.flags.__setitem__(0, True)),
    "key": (lambda s: s.options.get("stop"), lambda s: s.options.update(stop=True)),
    "enum": (lambda s: s.mode is Mode.STOP, lambda s: setattr(s, "mode", Mode.STOP)),
    "object": (lambda s: s.job is not None, lambda s: setattr(s, "job", Control())),
    "object that goes": (lambda s: s.target is None, lambda s: setattr(s, "target", None)),
    "member": (lambda s: "w" not in s.pressed, lambda s: s.pressed.discard("w")),
    "new key": (lambda s: s.options.get("pause"), lambda s: s.options.update(pause=True)),
    "latest": (lambda s: s.latest[-1], lambda s: s.latest.append(1)),
    "any": (lambda s: any(s.flags), lambda s: s.flags.__setitem__(0, True)),
    "queue": (lambda s: s.queue, lambda s: s.queue.append(1)),
    "length": (lambda s: len(s.queue) > 0, lambda s: s.queue.append(1)),
}


@pytest.fixture(params=SIGNS)
def signs(request, monkeypatch):
    """Some state, a test of it, and what makes that test true."""
    monkeypatch.setitem(globals(), "HALT", False)
    s = SimpleNamespace(stop=False, control=Control(), event=threading.Event(), flags=[False], options={"stop": False})
    s.mode, s.job, s.queue = Mode.RUN, None, collections.deque()
    s.target, s.pressed, s.latest = Control(), {"w"}, collections.deque([0], maxlen=1)
    return s, *SIGNS[request.param]


def meanwhile(monkeypatch, action, after=1):
    """Has something happen in the midst of the next replay, as it comes to a turn for this time."""
    turns, way_on = iter(range(after, -1, -1)), replay.Replay._way_on
    monkeypatch.setattr(replay.Replay, "_way_on", lambda *args: (next(turns, 0) == 1 and action(), way_on(*args))[1])


def test_a_loop_sees_what_it_polls(device, monkeypatch, signs):
    monkeypatch.setattr(replay, "_SECONDS_BETWEEN_LOOKS", 0)
    (s, is_given, give), x, most = signs, zeros(), np.zeros(1)

    @graphcap.captured
    def step():
        x.zero_()
        while not is_given(s) and value(x) < most[0]:
            bump(x)
        return value(x)

    for most[0] in [3, 4, 5] * 3:
        assert step() == most[0]
    assert graphcap.stats(step).replays >= 4
    most[0] = 10_000
    meanwhile(monkeypatch, lambda: give(s), after=20)
    assert 15 < step() < 25
    assert "another thread" in graphcap.stats(step).reason


def test_a_side_exit_does_not_undo_what_the_replay_has_done(device, monkeypatch, signs):
    (s, is_given, give), x, y = signs, zeros(), zeros()

    @graphcap.captured
    def step():
        if not is_given(s):
            bump(x)
        if value(x) == 6:
            bump(y)
        return bool(is_given(s))

    repeat(step, 5)
    meanwhile(monkeypatch, lambda: give(s))
    assert (step(), value(x), value(y), graphcap.stats(step).replays) == (True, 6, 1, 3)


def test_a_changing_number_keeps_its_value_up_to_a_side_exit(device, monkeypatch):
    s, x = SimpleNamespace(gain=0.0), zeros()

    @graphcap.captured
    def step():
        if s.gain < 1000:
            bump(x, s.gain)
        return value(x) > 1500 or None

    for number in range(40):
        s.gain = float(number)
        step()
    s.gain, before = 900.0, graphcap.stats(step).replays
    meanwhile(monkeypatch, lambda: setattr(s, "gain", 2000.0))
    assert (step(), value(x), before > 10) == (True, 1680, True)


def test_a_rerun_loses_no_write_of_anothers(device, monkeypatch):
    s, x = SimpleNamespace(asked=False, n=0), zeros()

    @graphcap.captured
    def step():
        asked, s.asked = s.asked, False
        s.n += 2
        bump(x, 1.0 if s.n % 2 == 0 else 100.0)
        return asked, value(x) == 6 or None

    repeat(step, 5)
    meanwhile(monkeypatch, lambda: vars(s).update(asked=True, n=s.n + 1))
    assert (step(), s.n, value(x), graphcap.stats(step).replays) == ((False, True), 13, 6, 3)
    assert step() == (True, None)


@pytest.mark.parametrize("reads_a_clock", [False, True])
def test_two_threads_lose_no_count(device, reads_a_clock):
    if device.is_cpu and wp.config.mode == "debug":
        pytest.skip("Warp's debug builds for the CPU crash if two threads run one kernel at once")
    shared = SimpleNamespace(steps=0, seconds={"all": 0.0})

    class World:
        def __init__(self):
            self.x = zeros(1 << 16)

        @graphcap.captured
        def step(self):
            shared.steps += 1
            bump(self.x)
            shared.seconds["all"] += 0.5
            return reads_a_clock and time.perf_counter()

    worlds = [World(), World()]
    for world in worlds * 4:
        world.step()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda world: repeat(world.step, 200), worlds))
    assert (shared.steps, shared.seconds["all"]) == (408, 204)
    assert graphcap.stats(World.step).replays >= 400


@pytest.fixture
def alarm():
    def ring(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, ring)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("where", [(replay.Replay, "_way_on"), (wp.array, "to"), (Program, "launch")])
@pytest.mark.parametrize("logs", [False, True])
def test_the_step_handles_what_a_signal_raises(device, monkeypatch, alarm, where, logs):
    class Reading(logging.Handler):
        def emit(self, record):
            if value(x) < 0:
                bump(x)

    s, x, most, logger = SimpleNamespace(ends=0), zeros(), np.zeros(1), logging.Logger("sim")
    logger.addHandler(handler := Reading())

    @graphcap.captured
    def step():
        x.zero_()
        try:
            while value(x) < most[0]:
                bump(x)
                logger.error("a pass") if logs else random.random()
        except TimeoutError:
            return "late"
        finally:
            s.ends += 1

    for most[0] in [3, 4, 5] * 3:
        assert step() is None
    most[0], replays = 10_000, graphcap.stats(step).replays
    turns, real = iter(range(20, -1, -1)), getattr(*where)
    monkeypatch.setattr(*where, lambda *args, **named: (next(turns, 0) == 1 and alarm(), real(*args, **named))[1])
    assert (step(), s.ends, replays >= 4) == ("late", 10, True)
    assert (value(x) < 25, handler.lock._is_owned()) == (True, False)


@pytest.mark.parametrize("follows", [False, True])
def test_other_threads_have_their_turn_before_an_observed_count(device, monkeypatch, follows):
    shared, x, turns = SimpleNamespace(n=0), zeros(), []

    def count():
        shared.n += 1
        turns.append(1)

    @graphcap.captured
    def step():
        bump(x)
        shared.n += 1
        if follows:
            keep_python()

    monkeypatch.setattr(lookout if follows else tracer, "renew_turn", count)
    repeat(step, 8)
    assert (shared.n, len(turns) >= (4 if follows else 1)) == (8 + len(turns), True)


def keeps_what_or_gives(s, decide):
    events = s.events or []
    decide()
    events.append(0)


def reads_the_latest(s, decide):
    latest = s.commands[-1]
    decide()
    bump(s.x, latest.force)


def reads_one_item(s, decide):
    gain = s.gains["hip", 0] + s.gains["fixed"]
    decide()
    bump(s.x, gain)


def reads_a_global_in_two_ways(s, decide):
    now = s.clock.t + s.clock.now()
    decide()
    return now


def calls_objects(s, decide):
    s.clock.tick()
    TICK(1)
    decide()


def counts_and_updates(s, decide):
    s.sums["total"] += value(s.x) + 1
    s.sums.update(seen=True)
    decide()


@pytest.mark.parametrize(
    "body",
    [
        keeps_what_or_gives,
        reads_the_latest,
        reads_one_item,
        reads_a_global_in_two_ways,
        calls_objects,
        counts_and_updates,
    ],
)
def test_an_idle_thread_changes_nothing(device, request, body):
    request.addfinalizer((done := threading.Event()).set)
    threading.Thread(target=done.wait).start()

    def make():
        s = SimpleNamespace(x=zeros(), n=0, events=[0], commands=[], gains={"fixed": 1.0}, clock=ModuleType("clock"))
        s.sums, s.clock.tick = {}, time.perf_counter
        exec("def now(): return t", vars(s.clock))

        def decide():
            bump(s.x, 0.0)
            if random.random() < 0.03:
                bump(s.x)

        def step():
            s.n += 1
            return body(s, decide)

        def call(step, number):
            s.commands.append(SimpleNamespace(force=number / 2))
            s.clock.t = s.gains["hip", 0] = s.gains["unread"] = number / 2
            s.sums.update(total=0.0, seen=False)
            return step()

        return step, call, (s.x, s.events, s.sums)

    with warnings.catch_warnings(action="ignore", category=graphcap.RecaptureWarning):
        assert len(paths_of(twins(make, 200, last=60, bodies=1))) > 1
