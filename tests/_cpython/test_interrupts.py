"""Ctrl-C at each line of graphcap, and other threads and signal handlers during a trace."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import warp as wp
from support import add_while_below, assert_modes, bump, flag, repeat, value, zeros

import graphcap
from graphcap import captured, stats
from graphcap._context.scopes import DEFAULT, settings
from graphcap._cpython import events
from graphcap._cpython.interrupts import Claim, Undoing, is_interrupt, unlocking
from graphcap._ir.listener import active
from graphcap._plan import capture
from graphcap._trace.record.recorder import claim

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")
PACKAGE = os.path.dirname(graphcap.__file__)


def test_an_outer_block_finishes_what_an_inner_one_has_not():
    done = []
    with Undoing(lambda: done.append("outer")):
        Undoing(lambda: done.append("second"), lambda: done.append("first")).__enter__()
    assert done == ["first", "second", "outer"]


def test_an_undo_that_raises_does_not_stop_the_others():
    done = []
    with pytest.raises(ZeroDivisionError), Undoing(lambda: done.append(1), lambda: 1 / 0):
        pass
    assert done == [1]


def test_only_the_holder_releases_a_claim():
    lock, first, second = Claim(), object(), object()
    assert (lock.take(first), lock.take(second)) == (True, False)
    lock.release(second)
    assert lock.is_held_by(first)


class Sim:
    def __init__(self):
        self.x, self.y, self.level, self.active, self.calls = zeros(), zeros(), zeros(), flag(), 0

    @graphcap.bounded_loop(3, active="self.active")
    def settle(self):
        wp.launch(add_while_below, 1, [self.level, 2.0, self.active])

    def replayed(self):
        self.calls += 1
        bump(self.x)
        self.settle()
        return wp.clone(self.x)

    def followed(self):
        self.y = zeros()
        bump(self.x)
        os.get_inheritable(1)
        bump(self.y)
        return wp.clone(self.x)


class Injector:
    """Raises KeyboardInterrupt at the first line of graphcap at which it has not yet."""

    def __init__(self):
        self.done, self.place = set(), None

    def __call__(self, frame, event, arg):
        code = frame.f_code
        if not code.co_filename.startswith((PACKAGE, "<graphcap")):
            return None
        if event == "call" and any(outer.f_code.co_name == "__del__" for outer, _ in traceback.walk_stack(frame)):
            return None  # Python would swallow the exception
        if event == "line" and (place := (code.co_filename, frame.f_lineno)) not in self.done:
            self.done.add(place)
            if self.place is None and len(self.done) % self.every == 0:
                self.place = place
                raise KeyboardInterrupt
        return self


def interrupt_at_each_line(make, calls, check, every):
    injector, outer = Injector(), sys.gettrace()
    injector.every = every
    while True:
        step, injector.place = make(), None
        try:
            sys.settrace(injector)
            repeat(step, calls)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(outer)
        if injector.place is None:
            return len(injector.done)
        is_clean = not claim and active.listener is None and gc.isenabled() and settings() is DEFAULT
        assert is_clean, injector.place
        check(step, injector.place)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Python ignores one in a finalizer
@pytest.mark.parametrize(("name", "mode"), [("replayed", "replays"), ("followed", "follows")])
def test_an_interrupt_at_each_line_leaves_the_stage_usable(device, name, mode):
    sims, stream = [], wp.Stream(device) if device.is_cuda else None
    usual = device.stream if device.is_cuda else None

    def make():
        sims[:] = [Sim()]
        options = {"capture_class": graphcap.CaptureClass.BOUNDED, "stream": stream} if name == "followed" else {}
        return captured(getattr(sims[0], name), warmup=0, **options)

    def check(step, place):
        assert (device.stream if device.is_cuda else None) is usual, place
        start, before = value(sims[0].x), getattr(stats(step), mode)
        results = repeat(step, 6)
        assert [value(result) - start for result in results] == [1, 2, 3, 4, 5, 6], place
        assert getattr(stats(step), mode) > before, (place, stats(step))

    repeat(make(), 6)
    assert interrupt_at_each_line(make, 5, check, every=1 if device.is_cpu else 5) > 800


def test_an_interrupt_at_each_line_leaves_torch_usable(device, torch):
    state = torch.zeros(2, device=device.alias)

    def make():
        return captured(lambda: state.add_(torch.rand_like(state).floor() + 1).square(), warmup=0)

    def check(step, place):
        assert torch._C._len_torch_dispatch_stack() == 0, place
        assert device.is_cpu or torch.cuda.current_stream() == torch.cuda.default_stream(), place
        state.zero_()
        assert [result[0].item() for result in repeat(step, 4)] == [1, 4, 9, 16], place
        assert stats(step).replays, (place, stats(step))

    repeat(make(), 3)
    assert interrupt_at_each_line(make, 3, check, every=3 if device.is_cpu else 7) > 800


@pytest.fixture
def alarm():
    def arm(handler, seconds):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    before = signal.getsignal(signal.SIGALRM)
    yield arm
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def test_a_signal_leaves_no_lock_taken(alarm, request):
    gc.disable()  # a callback of the collector, such as Hypothesis has, would swallow the exception
    request.addfinalizer(gc.enable)
    lock = threading.RLock()

    def handler(number, frame):
        raise TimeoutError

    for _ in range(500):
        with pytest.raises(TimeoutError), Undoing():
            alarm(handler, 1e-4)
            while True:
                with unlocking(lock), lock:
                    pass
        assert not lock._is_owned()


def test_an_inner_block_leaves_the_lock_with_the_outer_one():
    lock = threading.RLock()
    with unlocking(lock), lock:
        with unlocking(lock), lock:
            pass
        assert lock._is_owned()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_real_signals_reach_the_caller_wherever_they_land(device, alarm, kind):
    """This also reaches the tracer's own lines, which no trace function sees."""

    def handler(number, frame):
        raise kind

    for trial in range(60):
        sim = Sim()
        step = captured(sim.replayed, warmup=0)
        try:
            alarm(handler, 1e-4 + 1e-2 * (trial * 0.618 % 1))
            repeat(step, 30)
            alarm(handler, 0)
        except kind as error:
            assert is_interrupt(error)
        assert not events._lock._is_owned()
        start, before = value(sim.x), stats(step).replays
        assert [value(result) - start for result in repeat(step, 4)] == [1, 2, 3, 4]
        assert stats(step).replays > before


@pytest.mark.parametrize("trial", range(4))
def test_what_a_handler_does_during_a_trace_is_not_replayed(device, alarm, trial):
    x, other, flags = zeros(), zeros(), SimpleNamespace(save=False, spins=0)

    def handler(*_):
        flags.save = True
        bump(other)

    @captured
    def step():
        for _ in range(20_000):
            pass
        bump(x)

    step()
    alarm(handler, 1e-3 * (2 + trial))
    step()
    while not flags.save:
        time.sleep(1e-3)
    flags.save = False
    repeat(step, 4)
    assert (value(x), value(other), flags.save) == (6, 1, False)
    assert stats(step).replays >= 3


@pytest.mark.parametrize("moment", [0, 1], ids=["just before", "just after"])
def test_what_a_handler_launches_beside_a_trace_is_not_replayed(device, alarm, monkeypatch, moment):
    x, looks, surroundings = zeros(), [], capture._surroundings

    def with_a_signal():
        if len(looks) == moment:
            signal.raise_signal(signal.SIGALRM)
        looks.append(None)
        return surroundings()

    alarm(lambda number, frame: bump(x, 100.0), 0)
    monkeypatch.setattr(capture, "_surroundings", with_a_signal)
    step = captured(lambda: bump(x))
    repeat(step, 6)
    assert value(x) == 106
    assert stats(step).replays >= 3


MEDDLING = {
    "read twice": (lambda sim: sim.gain, lambda sim: setattr(sim, "gain", 5.0), lambda sim: setattr(sim, "gain", 1.0)),
    "item": (lambda sim: sim.items[0], lambda sim: sim.items.insert(0, 5.0), lambda sim: sim.items.pop(0)),
    "whole": (lambda sim: sum(sim.items), lambda sim: sim.items.append(5.0), lambda sim: sim.items.pop()),
    "written": (lambda sim: setattr(sim, "seen", "ours"), lambda sim: setattr(sim, "seen", "theirs"), None),
    "appended": (lambda sim: sim.queue.append(1), lambda sim: sim.queue.append(2), lambda sim: sim.queue.clear()),
    "sorted": (lambda sim: sim.items.sort(), lambda sim: sim.items.append(5.0), lambda sim: sim.items.pop()),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_another_threads_write_during_a_trace_is_neither_lost_nor_replayed(device, name):
    act, write, undo = MEDDLING[name]

    def history(decorate):
        sim, x, todo = SimpleNamespace(gain=1.0, items=[1.0], queue=[], seen=None), zeros(), []

        def meanwhile():
            """It is as unseen as Warp's own code, like a thread that gets its turn here."""
            while todo:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(todo.pop(), sim).result()

        meanwhile = type(meanwhile)(
            meanwhile.__code__, {**globals(), "__name__": "graphcap._"}, closure=meanwhile.__closure__
        )

        @decorate
        def step():
            first = act(sim)
            meanwhile()
            bump(x, 1.0 if first is None else first + 10 * act(sim))

        seen = []
        for number in range(7):
            todo += [write] if number == 1 else []
            step()
            seen.append((value(x), repr(sim)))
            if number == 1 and undo:
                undo(sim)
        return seen, step

    ours, step = history(captured)
    assert ours == history(lambda step: step)[0]
    assert stats(step).replays >= 4


def test_a_stage_with_variables_is_called_from_a_new_thread(device):
    x, sim = zeros(), SimpleNamespace(time=0.0)

    @captured
    def step():
        sim.time += 1.0
        bump(x, sim.time)

    for calls in (8, 30):
        repeat(step, calls - 1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(step).result()
    assert value(x) == 38 * 39 / 2
    assert stats(step).replays >= 30


def test_threads_that_share_only_code_do_not_silence_each_others_traces(device):
    class Model:
        def __init__(self):
            self.x, self.dt = zeros(), 1.0

        @captured
        def step(self):
            for _ in range(100):
                bump(self.x, 0.0)
            bump(self.x, self.dt)

    def work(_):
        model = Model()
        for model.dt in [1.0] * 8 + [100.0] * 8:
            model.step()
        return value(model.x), stats(model.step).replays

    with ThreadPoolExecutor(2) as pool:
        totals, replays = zip(*pool.map(work, range(8)), strict=True)
    assert set(totals) == {808.0}
    assert sum(replays) > 0


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
def test_a_trace_leaves_no_events_on(device):
    x = zeros()
    step = captured(lambda: bump(x))
    repeat(step, 3)
    assert_modes(step, eager=1, captures=1, replays=1)
    (tool,) = (number for number in range(6) if sys.monitoring.get_tool(number) == "graphcap")
    assert sys.monitoring.get_events(tool) == sys.monitoring.get_local_events(tool, step.__code__) == 0
