"""Inputs that naive caches get wrong."""

import contextlib
import gc
import sys
import threading
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
import warp.optim
from support import add_array, assert_modes, bump, full, keep_python, on_graphs, plus_one, repeat, square, value, zeros

import graphcap
from graphcap import captured, stats
from graphcap._plan import capture
from graphcap._stage import stage

may_fall_back = pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")


def test_each_argument_gets_its_own_graph(device):
    step = captured(lambda x: bump(x))
    a, b = zeros(), zeros()
    repeat(step, 10, a)
    repeat(step, 20, b)
    assert (value(a), value(b)) == (10, 20)
    assert (stats(step).eager, stats(step).captures, stats(step).replays) == (1, 2, 27)


def test_rebound_array_deep_in_an_argument(device):
    x, env = zeros(), SimpleNamespace(model=SimpleNamespace(gain=full(1)))
    step = captured(lambda env: wp.launch(add_array, 1, [x, env.model.gain]))
    repeat(step, 10, env)
    env.model.gain = full(100)
    repeat(step, 10, env)
    assert value(x) == 1010
    assert stats(step).replays == 17


def test_changed_float(device):
    class Sim:
        def __init__(self):
            self.x, self.dt = zeros(), 1.0

        @captured
        def step(self):
            bump(self.x, self.dt)

    sim = Sim()
    repeat(sim.step, 10)
    sim.dt = 100.0
    repeat(sim.step, 10)
    assert value(sim.x) == 1010
    assert stats(sim.step).replays == 17


def test_edited_contents_and_new_views_hit(device):
    x, gain = zeros(4), full(1, 4)
    step = captured(lambda view: wp.launch(add_array, 2, [view, gain]))
    for _ in range(5):
        step(x[1:3])
    gain.fill_(10.0)
    for _ in range(5):
        step(x[1:3])
    assert x.numpy().tolist() == [0, 55, 55, 0]
    assert stats(step).captures == 1


def test_instances_that_share_a_stage_name(device):
    class Sim:
        def __init__(self):
            self.x = zeros()

        @captured(stage=f"shared on {device}")
        def step(self):
            bump(self.x)

    a, b = Sim(), Sim()
    repeat(a.step, 10)
    repeat(b.step, 20)
    assert (value(a.x), value(b.x)) == (10, 20)
    assert (stats(a.step).replays, stats(b.step).replays, stats(f"shared on {device}").calls) == (8, 18, 30)


def test_odd_swap_is_two_graphs(device):
    class Sim:
        def __init__(self):
            self.cur, self.nxt = zeros(), zeros()

        @captured
        def step(self):
            for _ in range(3):
                wp.launch(plus_one, 1, [self.cur, self.nxt])
                self.cur, self.nxt = self.nxt, self.cur

    sim = Sim()
    repeat(sim.step, 31)
    assert (value(sim.cur), value(sim.nxt)) == (93, 92)
    assert (stats(sim.step).graphs, stats(sim.step).replays) == (2, 28)


def test_unread_clock_and_unread_bulk_cost_nothing(device):
    sim = SimpleNamespace(x=zeros(), clock=0.0, bulk=list(range(97_000)))
    step = captured(lambda: bump(sim.x))
    for _ in range(10):
        step()
        sim.clock += 0.1
        sim.bulk.append(0)
    assert value(sim.x) == 10
    assert stats(step).captures == 1


def test_counters_that_only_grow_are_replayed(device):
    class Sim:
        def __init__(self):
            self.x, self.time, self.frame, self.dt = zeros(), 0.0, 0, 0.1

        def step(self):
            for _ in range(3):
                bump(self.x)
                self.time += self.dt / 3
            self.frame = self.frame + 1

    plain, sim = Sim(), Sim()
    step = captured(sim.step)
    repeat(plain.step, 20)
    repeat(step, 20)
    assert (value(sim.x), sim.time, sim.frame) == (60, plain.time, 20)
    assert stats(step).replays == 18


@may_fall_back
def test_clock_that_reaches_a_launch(device):
    class Sim:
        def __init__(self):
            self.x, self.t = zeros(), 0.0

        @captured
        def step(self):
            bump(self.x, self.t)
            self.t += 0.5

    sim = Sim()
    repeat(sim.step, 40)
    assert (value(sim.x), sim.t) == (390, 20)
    assert_modes(sim.step, eager=1, captures=1, replays=38)


@may_fall_back
def test_extra_launch_on_every_fifth_call(device):
    sim = SimpleNamespace(x=zeros(), n=0)

    @captured
    def step():
        sim.n += 1
        bump(sim.x)
        if sim.n % 5 == 0:
            bump(sim.x, 100.0)

    repeat(step, 40)
    assert (value(sim.x), sim.n) == (840, 40)
    assert_modes(step, eager=1, captures=2, replays=37)


@may_fall_back
def test_adam_inside_the_step(device):
    def run(decorate):
        x, gradient = full(1, 4), full(0.5, 4)
        adam = warp.optim.Adam([x], lr=0.1)
        step = decorate(lambda: adam.step([gradient]))
        repeat(step, 20)
        return (x.numpy().tolist(), adam.t), step

    state, step = run(captured)
    assert state == run(lambda step: step)[0]
    assert_modes(step, eager=1, captures=1, replays=18)


def test_host_read_decides_a_launch(device):
    x = zeros()

    @captured
    def step():
        if x.numpy()[0] < 7:
            bump(x)

    repeat(step, 12)
    assert value(x) == 7
    assert_modes(step, eager=1, captures=2, replays=9)


def test_cause_in_the_middle_of_a_capture(device):
    x, seen, mode = zeros(), [], SimpleNamespace(peek=False)

    @captured
    def step():
        bump(x)
        if mode.peek:
            keep_python()
            seen.append(value(x))
        bump(x, 10.0)

    repeat(step, 3)
    mode.peek = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.FallbackWarning)
        repeat(step, 4)
    mode.peek = False
    repeat(step, 2)
    assert (value(x), seen) == (99, [34, 45, 56, 67])
    assert (stats(step).captures, stats(step).replays) == (2, 3)


def test_returned_arrays_are_fresh(device):
    x = zeros()

    @captured
    def step():
        bump(x)
        return {"obs": wp.clone(x)}

    results = repeat(step, 12)
    assert [value(result["obs"]) for result in results] == list(range(1, 13))
    assert stats(step).replays == 10


def test_reused_outputs_are_overwritten(device):
    x = zeros()
    step = captured(lambda: (bump(x), wp.clone(x))[1], outputs="reuse")
    results = repeat(step, 6)
    assert [value(result) for result in results] == [1, 6, 6, 6, 6, 6]
    assert stats(step).replays == 4


def test_views_of_one_new_array_still_share_memory(device):
    x = zeros(4)

    @captured
    def step():
        bump(x)
        made = wp.clone(x, requires_grad=True)
        return made, made[2:], x[1:]

    results = repeat(step, 4)
    for number, (whole, part, _) in enumerate(results, 1):
        part.fill_(-1.0)
        whole.grad.fill_(float(number))
    assert [whole.numpy().tolist() for whole, _, _ in results] == [[n, n, -1, -1] for n in (1, 2, 3, 4)]
    assert [value(part.grad) for _, part, _ in results] == [1, 2, 3, 4]
    assert {view.ptr for _, _, view in results} == {x.ptr + 4}
    assert stats(step).replays == 2


@may_fall_back
def test_uploaded_list_that_is_edited_later(device):
    x, numbers = zeros(), [1.0]
    step = captured(lambda: wp.launch(add_array, 1, [x, wp.array(numbers, dtype=float)]))
    repeat(step, 5)
    numbers[0] = 100.0
    repeat(step, 5)
    assert value(x) == 505
    assert_modes(step, eager=1, captures=2, replays=7)


def test_replayed_step_under_a_tape(device):
    x, loss = wp.full(1, 3.0, requires_grad=True), wp.zeros(1, requires_grad=True)
    step = captured(lambda: wp.launch(square, 1, [x], [loss]))
    repeat(step, 4)
    with wp.Tape() as tape:
        step()
    tape.backward(loss)
    assert value(x.grad) == 6
    assert (stats(step).replays, stats(step).eager) == (2, 2)


def test_stage_inside_a_stage_is_inlined(device):
    x, dt = zeros(), [1.0]
    inner = captured(lambda: bump(x, dt[0]))
    outer = captured(lambda: (inner(), inner()) and None)
    repeat(outer, 5)
    counted = stats(inner).calls
    dt[0] = 10.0
    repeat(outer, 5)
    assert value(x) == 110
    assert (stats(outer).replays, counted, stats(inner).calls) == (7, 2, 2)


def test_stage_inside_the_users_capture_is_inlined(device):
    x = zeros()
    step = captured(lambda: bump(x))
    repeat(step, 3)
    with wp.ScopedCapture() as capture:
        step()
    assert value(x) == 3
    repeat(wp.capture_launch, 4, capture.graph)
    step()
    assert value(x) == 8
    assert_modes(step, eager=1, captures=1, replays=2)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 1, 3])
def test_exception_halfway(device, error, at):
    x, fails = zeros(), [False]

    @captured
    def step():
        bump(x)
        if fails[0]:
            raise error("mine")
        bump(x, 10.0)

    repeat(step, at)
    fails[0] = True
    with pytest.raises(error, match="mine"):
        step()
    assert value(x) == 11 * at + 1
    fails[0] = False
    repeat(step, 4)
    assert value(x) == 11 * (at + 4) + 1
    assert stats(step).replays >= 2


def test_fresh_input_on_every_call(device):
    x, refs = zeros(), []
    step = captured(lambda action: wp.launch(add_array, 1, [x, action]))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for number in range(200):
            action = full(number)
            refs.append(weakref.ref(action))
            step(action)
    del action
    assert value(x) == sum(range(200))
    assert sum(ref() is not None for ref in refs) <= 8
    assert len(said) == 1
    assert "action is a new array" in str(said[0].message)


@may_fall_back
def test_cause_is_not_tried_again_for_other_arrays(device, monkeypatch):
    attempts, capture_call = [], stage.capture_call
    monkeypatch.setattr(stage, "capture_call", lambda *args: attempts.append(1) or capture_call(*args))
    step = captured(lambda action: (bump(action), keep_python(), value(action))[2])
    assert [step(full(number)) for number in range(12)] == list(range(1, 13))
    assert (len(attempts), "get_count" in stats(step).reason) == (1, True)


def test_graph_keeps_a_dropped_array(device):
    holder = SimpleNamespace(x=zeros(1024))
    step = captured(lambda: bump(holder.x), frozen=True)
    repeat(step, 3)
    ref, holder.x = weakref.ref(holder.x), None
    gc.collect()
    others = [full(5, 1024) for _ in range(8)]
    step()
    assert value(ref()) == 4
    assert all(np.all(other.numpy() == 5) for other in others)
    graphcap.invalidate(step)
    assert ref() is None


def test_threads_call_stages_at_once(device):
    shared = captured(lambda x: bump(x))

    def work(x):
        own = captured(lambda: (bump(x), wp.launch(add_array, 1, [x, wp.zeros(1, device=device)])) and None)
        for number in range(150):
            own()
            shared(x)
            if number % 25 == 0:
                graphcap.invalidate(own)
        shares.append(on_graphs(own))

    arrays, shares = [zeros() for _ in range(3)], []
    threads = [threading.Thread(target=work, args=(x,)) for x in arrays]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.RecaptureWarning)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [value(x) for x in arrays] == [300] * 3
    assert len(shares) == 3
    assert max(shares) > 0.5


def test_reloaded_kernel_module_is_noticed(device):
    def define(amount):
        @wp.func(module=f"reloaded_{device.is_cuda}")
        def helper():
            return wp.static(amount)

        return helper

    helper = define(1.0)

    @wp.kernel(module=f"reloaded_{device.is_cuda}", enable_backward=False)
    def kernel(x: wp.array(dtype=float)):
        x[0] += helper()

    x = zeros()
    step = captured(lambda: wp.launch(kernel, 1, [x]))
    repeat(step, 3)
    helper = define(100.0)
    repeat(step, 3)
    assert value(x) == 303
    assert stats(step).replays == 3


def test_frozen_guards_in_one_state_what_another_writes(device):
    sim = SimpleNamespace(x=zeros(), y=zeros(), is_odd=False)

    @captured(frozen=True, warmup=0)
    def step():
        sim.is_odd = not sim.is_odd
        bump(sim.x)
        if not sim.is_odd:
            sim.x, sim.y = sim.y, sim.x

    repeat(step, 16)
    assert (value(sim.x), value(sim.y), stats(step).replays >= 10) == (8, 8, True)


def test_a_free_while_the_plan_is_made_doubles_no_work(device, monkeypatch):
    x, garbage, lower = zeros(), [zeros()], capture.lower
    monkeypatch.setattr(capture, "lower", lambda *args: (garbage.clear(), lower(*args))[1])
    step = captured(lambda: bump(x))
    repeat(step, 4)
    assert value(x) == 4
    assert_modes(step, eager=1, captures=1, replays=2)


def test_an_exception_that_the_caller_is_handling(device):
    x = zeros()
    step = captured(lambda: (bump(x), sys.exc_info()[0])[1])
    assert repeat(step, 4) == [None] * 4
    assert_modes(step, eager=1, captures=1, replays=2)
    try:
        raise KeyError
    except KeyError:
        assert step() is KeyError


@may_fall_back
def test_warps_config_is_guarded(device, monkeypatch, capsys):
    x = zeros()
    step = captured(lambda: bump(x))
    repeat(step, 3)
    with monkeypatch.context() as patch:
        patch.setattr(wp.config, "print_launches", True)
        repeat(step, 3)
        assert_modes(step, eager=3, captures=2, replays=1, reason="wp.config.print_launches is set")
    step()
    assert (value(x), stats(step).replays, capsys.readouterr().out.count("kernel: add")) == (7, 2, 3)


@wp.kernel
def count_down(left: wp.array(dtype=int)):
    left[0] = left[0] - 1


@pytest.mark.parametrize("own_capture", [False, True])
def test_a_sort_in_a_loop_of_the_steps_own(device, own_capture):
    if own_capture and device.is_cpu:
        pytest.skip("on the CPU, a step's own capture is a real one")
    left, keys, values = wp.zeros(1, dtype=int), wp.zeros(20_000, dtype=int), wp.zeros(20_000, dtype=int)

    def body():
        wp.utils.radix_sort_pairs(keys, values, 10_000)
        wp.launch(count_down, 1, [left])

    @captured
    def step():
        left.fill_(3)
        with wp.ScopedCapture() if own_capture else contextlib.nullcontext() as capture:
            wp.capture_while(left, body)
        if own_capture:
            wp.capture_launch(capture.graph)

    for number in range(5):
        keys.assign(np.arange(20_000, dtype=np.int32)[::-1] + number)
        step()
        assert (value(left), value(keys)) == (0, 10_000 + number)
    assert_modes(step, eager=1, captures=1, replays=3)
