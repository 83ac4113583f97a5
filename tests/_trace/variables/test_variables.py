"""Changing numbers: a step that only computes with them skips its Python, and any other use of them stays right."""

import collections
import contextlib
import dataclasses
import functools
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import (
    Params,
    add,
    add_array,
    add_params,
    add_vector,
    assert_modes,
    bump,
    flag,
    flag_below,
    full,
    scale,
    value,
    zeros,
)

import graphcap
from graphcap import captured, stats
from graphcap._plan.follow import Follower
from graphcap._stage import stage as stage_module
from graphcap._trace.variables import variables

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")

CALLS, LAST = 60, 12
ticks = 0.0


@wp.kernel(enable_backward=False)
def add_narrow(x: wp.array(dtype=float), half: wp.float16, byte: wp.uint8, wide: wp.float64, whole: int, on: bool):
    x[0] += float(half) + float(byte) + float(wide) + float(whole) + wp.where(on, 0.5, 0.0)


@wp.kernel(enable_backward=False)
def add_pose(x: wp.array(dtype=float), pose: wp.transform):
    x[0] += wp.transform_point(pose, wp.vec3(1.0, 2.0, 3.0))[0]


@dataclasses.dataclass(slots=True)
class Slotted:
    t: float = 0.0


class Sim:
    def __init__(self):
        self.x, self.y, self.on = zeros(4), zeros(4), flag()
        self.t, self.frame, self.last = 0.0, 0, 0.0
        self.table, self.listed, self.slotted = {"t": 0.0}, [0.0], Slotted()
        self.params, self.axis = Params(), wp.vec3(0.0, 0.0, 1.0)
        self.params.source = full(1)

    @property
    def rate(self):
        return 0.5 * 0.99**self.frame

    def push(self, amount, /, *, gain=1.0):
        wp.launch(add, dim=4, inputs=[self.x], outputs=[amount * gain])

    def tick(self):
        self.t += 0.25
        self.frame = self.frame + 1
        return self.t

    def state(self):
        return repr((self.x.numpy(), self.y.numpy().tolist(), self.t, self.frame, self.last, self.table, self.slotted))


@pytest.fixture
def python_calls(device, monkeypatch):
    """Lists the calls whose Python ran, by way of follow mode or a capture."""
    calls = []
    for owner, name in ((Follower, "follow"), (stage_module, "capture_call")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: calls.append(1) or real(*args))
    return calls


def outcome(step, sim, number):
    try:
        return repr(step(sim, number))
    except (ArithmeticError, ValueError, RuntimeError) as error:
        return repr(error)


def run_twins(body, python_calls, numbers=None, **options):
    """Returns the stage, and how many of its last calls ran Python."""
    numbers = list(numbers or [0.375 * call for call in range(CALLS)])
    step, ours, plain = captured(body, **options), Sim(), Sim()
    for call, number in enumerate(numbers):
        if call == len(numbers) - LAST:
            python_calls.clear()
        assert outcome(step, ours, number) == outcome(body, plain, number), call
        assert ours.state() == plain.state(), call
        assert ours.x.numpy().tobytes() == plain.x.numpy().tobytes(), call
    assert stats(step).follows + stats(step).replays >= 0.7 * len(numbers), stats(step)
    return step, len(python_calls)


def clock(s, n):
    for _ in range(3):
        s.t += 0.125
        wp.launch(add, 4, [s.x, s.t])


def argument(s, n):
    s.t += n
    bump(s.x, n)
    return s.t


def swap_and_clock(s, n):
    bump(s.x, s.tick())
    s.x, s.y = s.y, s.x


def branch_on_a_counter(s, n):
    s.tick()
    bump(s.x)
    if s.frame % 5 == 0 or not s.frame:
        wp.launch(scale, 4, [s.x, 1.0 / s.frame])


def index_by_parity(s, n):
    bump((s.x, s.y)[s.frame % 2], s.tick())


def through_locals_and_returns(s, n):
    def pair(a, b):
        return b - a, -a

    first, second = pair(s.tick(), b=n)
    arguments = [*[s.x], first or second]
    wp.launch(kernel=add, dim=4, inputs=arguments)
    s.push(second, gain=s.rate)
    s.last = first


def library_functions(s, n):
    s.tick()
    bump(s.x, max(math.sin(n), -0.5) + abs(round(n, 1)) + float(s.frame // 3) + int(n))
    bump(s.y, np.cos(s.t) * np.float32(2))


def warp_values(s, n):
    wp.launch(add_vector, 4, [s.x, wp.vec3(n, 1.0, wp.sin(n)) + s.axis * n])
    wp.launch(add_pose, 1, [s.y, wp.transform(s.axis, wp.quat_from_axis_angle(s.axis, n))])
    bump(s.x, wp.float32(n))


def every_width(s, n):
    s.tick()
    wp.launch(add_narrow, 1, [s.x, n, s.frame, s.t, s.frame * 2, n > 5])
    wp.launch_tiled(add, dim=[1], inputs=[s.y, 0.0 * n], block_dim=1)


def other_places(s, n):
    s.table["t"] += 0.5
    s.slotted.t = s.slotted.t - n
    bump(s.x, s.table["t"] * s.slotted.t)


def in_conditional_bodies(s, n):
    s.tick()
    s.on.fill_(1)
    s.y.zero_()

    def body():
        bump(s.y, s.t)
        wp.launch(flag_below, 1, [s.y, 4.0 * s.t + s.rate, s.on])

    wp.capture_while(s.on, body)
    wp.capture_if(s.on, None, lambda: bump(s.x, s.t))


def with_temporaries(s, n):
    fresh = full(1, 4)
    wp.launch(scale, 4, [fresh, n])
    wp.launch(add_array, 4, [s.x, fresh])


def overwritten_by_its_old_value(s, n):
    bump(s.x, s.last + n)
    s.last = 0.0 if n > 10 else n


@pytest.mark.parametrize(
    "body",
    [
        *(clock, argument, swap_and_clock, branch_on_a_counter, index_by_parity, through_locals_and_returns),
        *(library_functions, warp_values, every_width, other_places, in_conditional_bodies, with_temporaries),
        overwritten_by_its_old_value,
    ],
)
def test_arithmetic_alone_runs(body, python_calls):
    step, ran = run_twins(body, python_calls)
    assert ran == 0
    assert stats(step).reason is None


def _yields(t):
    yield t


def _edited(t):
    vector = wp.vec3(t, 0.0, 0.0)
    alias = vector
    alias[1] = vector[0]
    return vector[1]


def _from_the_traceback(t):
    def fail(number):
        raise KeyError

    try:
        fail(t)
    except KeyError as error:
        return error.__traceback__.tb_next.tb_frame.f_locals["number"]


def _list_that_grows(t):
    items = [t]
    items.append(items[0])
    return items[1]


class Hooked:
    def __setattr__(self, name, number):
        object.__setattr__(self, name, number)


HOOKED = Hooked()


def _through_a_hook(t):
    HOOKED.t = t
    return HOOKED.t


def _matched(t):
    match t:
        case float(number):
            return number


LEAKS = {
    "getattr": lambda s, t: getattr(s, "t"),  # noqa: B009
    "vars": lambda s, t: sum(number for number in vars(s).values() if type(number) is float),
    "item of __dict__": lambda s, t: s.__dict__["t"],
    "attribute": lambda s, t: t.real,
    "method": lambda s, t: t.__add__(1.0),
    "text": lambda s, t: float(f"{t:.1f}"),
    "percent": lambda s, t: float("%f" % t),  # noqa: UP031
    "sum": lambda s, t: sum([t, 1.0]),
    "nested": lambda s, t: [[t]][0][0],
    "set": lambda s, t: min({t, 1e9}),
    "dict": lambda s, t: {"a": t}["a"],
    "key": lambda s, t: next(iter({t: 1})),
    "membership": lambda s, t: float(t in (8.0, 9.0, 12.5, 14.0)),
    "range": lambda s, t: float(len(range(s.frame))),
    "closure": lambda s, t: (lambda: t)(),
    "default": lambda s, t: (lambda number=t: number)(),
    "star": lambda s, t: (lambda *rest: rest[0])(t),
    "keywords": lambda s, t: (lambda **rest: rest["t"])(t=t),
    "unpacked": lambda s, t: max(*[t, 0.0]),
    "partial": lambda s, t: functools.partial(max, t)(0.0),
    "generator": lambda s, t: sum(_yields(t)),
    "generator of attributes": lambda s, t: sum(s.t for _ in range(2)),
    "callback": lambda s, t: sum(map(lambda sim: sim.t, [s])),
    "attribute with a hook": lambda s, t: _through_a_hook(t),
    "new object": lambda s, t: SimpleNamespace(t=t).t,
    "new dataclass": lambda s, t: Slotted(t).t,
    "named tuple": lambda s, t: POINT(t).t,
    "list item": lambda s, t: s.listed.__setitem__(0, t) or s.listed[0],
    "growing list": lambda s, t: _list_that_grows(t),
    "numpy array": lambda s, t: np.array([t])[0],
    "tuple result": lambda s, t: math.modf(t)[1] + divmod(t, 2.0)[1],
    "edited vector": lambda s, t: _edited(t),
    "traceback": lambda s, t: _from_the_traceback(t),
    "match": lambda s, t: _matched(t),
    "fill": lambda s, t: s.y.fill_(t) or 1.0,
    "size": lambda s, t: wp.launch(add, 1 + s.frame % 4, [s.y, t]) or 1.0,
    "struct": lambda s, t: setattr(s.params, "gain", t) or wp.launch(add_params, 4, [s.y, s.params]) or 1.0,
    "tuple for a vector": lambda s, t: wp.launch(add_vector, 4, [s.y, (t, 0.0, 0.0)]) or 1.0,
    "recorded launch": lambda s, t: wp.launch(add, 4, [s.y, t], record_cmd=True).launch() or 1.0,
}
POINT = collections.namedtuple("POINT", "t")


@pytest.mark.parametrize("way", LEAKS)
def test_any_other_use_is_never_stale(way, python_calls):
    leak = LEAKS[way]
    run_twins(lambda s, n: bump(s.x, leak(s, s.tick())), python_calls)


def test_a_tape_keeps_the_number_for_its_backward_pass(python_calls):
    def make():
        x, loss = wp.ones(1, requires_grad=True), wp.zeros(1, requires_grad=True)

        def step(gain):
            with wp.Tape() as tape:
                wp.launch(weigh, 1, [x, gain, loss])
            tape.backward(loss)

        return step, x

    (plain, expected), (step, x) = make(), make()
    step = captured(step)
    for number in range(40):
        plain(0.5 * number), step(0.5 * number)
    assert value(x.grad) == value(expected.grad) == 390
    assert stats(step).follows >= 30


@wp.kernel
def weigh(x: wp.array(dtype=float), gain: float, loss: wp.array(dtype=float)):
    loss[0] = gain * x[0]


def test_globals_and_cells(python_calls, monkeypatch):
    module, x, count = sys.modules[__name__], zeros(), 0
    monkeypatch.setattr(module, "ticks", 0.0)

    @captured
    def step():
        global ticks
        nonlocal count
        before = module.ticks
        ticks, count = before + 1.0, count + 2
        bump(x, module.ticks + count)

    for _ in range(40):
        step()
    assert (value(x), ticks, count) == (3 * 820, 40, 80)
    assert len(python_calls) < 24
    assert_modes(step, eager=1, captures=4, replays=35)


@pytest.mark.parametrize("odd", [0.0, -1.0, 1e300, math.inf, math.nan, 3, True, np.float32(2.5)], ids=repr)
def test_a_value_that_breaks_the_arithmetic_acts_as_it_does_eagerly(odd, python_calls):
    def body(s, n):
        bump(s.x)
        s.last = 1.0 / n  # its result is never used
        s.last = 0.0
        bump(s.y, math.sqrt(n) + int(n) % 2)

    run_twins(body, python_calls, [odd if call == 40 else 1.0 + 2 * call for call in range(CALLS)])


def test_an_error_that_the_step_catches(python_calls):
    def body(s, n):
        with contextlib.suppress(ZeroDivisionError):
            bump(s.x, 1.0 / (n // 1 % 3))
        bump(s.y, n)

    run_twins(body, python_calls)


def test_an_int_that_outgrows_its_parameter(python_calls):
    def body(s, n):
        wp.launch(add_narrow, 1, [s.x, 0.0, 0, 0.0, n, False])

    run_twins(body, python_calls, [2**31 - 50 + call for call in range(CALLS)])


def test_adding_nothing_in_the_capture_call_is_still_a_write(python_calls):
    def body(s, n):
        s.t += max(n - 12.0, 0.0)
        s.last = min(s.t, 1.0)
        bump(s.x, n)

    assert run_twins(body, python_calls)[1] == 0


@pytest.mark.parametrize("options", [{"max_graphs": 1}, {"schedule": "serial"}, {"strict": True}, {"ignore": ["s.x"]}])
def test_options(options, python_calls):
    step, ran = run_twins(clock, python_calls, **options)
    assert (ran, stats(step).graphs) == (0, 1)


def test_frozen(python_calls):
    assert run_twins(clock, python_calls, frozen=True)[1] == 0


def decay(s, n):
    s.frame += 1
    bump(s.x, s.t + 1.0)
    if s.frame % 10 == 0:
        s.t -= 0.125


def swap_now_and_then(s, n):
    bump(s.x, s.tick())
    if s.frame % 10 == 0:
        s.x, s.y = s.y, s.x


@pytest.mark.parametrize("body", [decay, swap_now_and_then])
def test_frozen_guards_what_another_branch_writes(body, python_calls):
    run_twins(body, python_calls, range(120), frozen=True)


def read_back_and_leave(s, n):
    if n % 20 == 19:
        s.last = value(s.x)
    else:
        bump(s.x, n)


def idle_in_the_call_that_of_variable(s, n):
    s.last = f"frame {n}"
    if n % 10:
        bump(s.x, n)


def rare_calls_of_new_shapes(s, n):
    for _ in range(1 if n % 10 else 1 + n // 10):
        bump(s.x, n)


@pytest.mark.parametrize("body", [read_back_and_leave, idle_in_the_call_that_of_variable, rare_calls_of_new_shapes])
def test_a_rare_branch_does_not_end_following(body, python_calls):
    run_twins(body, python_calls, range(320), strict=True)


def test_more_branches_than_graphs(python_calls):
    def body(s, n):
        for period in (1, 2, 3, 5, 7):
            if n % period == 0:
                bump(s.x, n)

    counts = stats(run_twins(body, python_calls, range(1000))[0])
    assert (counts.eager < 20, counts.captures < 20, counts.graphs <= 8) == (True, True, True), counts


def test_decisions_that_never_repeat_are_not_captured_again_and_again(python_calls):
    def body(s, n):
        for bit in range(10):
            bump(s.x if n >> bit & 1 else s.y)

    assert stats(run_twins(body, python_calls, range(500))[0]).captures <= 5


def test_a_numpy_warning_is_given_once(python_calls):
    x = zeros()
    step = captured(lambda n: bump(x, min(np.exp(20.0 * n), 1.0) + (n % 2 == 0)))
    with pytest.warns(RuntimeWarning, match="overflow") as said:
        for number in range(50):
            step(number)
    assert (value(x), len(said), len(python_calls) < 40) == (75, 14, True)
    assert (graphcap.stats(step).replays, "overflow" in graphcap.stats(step).reason) == (29, True)


def test_a_number_too_long_to_print(python_calls):
    assert run_twins(lambda s, n: bump(s.x, n * 10**5000 % 7), python_calls, range(CALLS))[1] == 0


def test_an_ignored_counter_adds_the_changing_number(python_calls):
    run_twins(argument, python_calls, ignore=["s.t"])


def test_a_large_guard_sees_each_change(python_calls):
    model = SimpleNamespace(gain=0.0, parts=[SimpleNamespace(weight=1.0) for _ in range(100)])
    x = zeros()
    step = captured(lambda: bump(x, sum([part.weight for part in model.parts]) * model.gain))
    for number in range(CALLS):
        model.gain = float(number)
        step()
    assert (value(x), len(python_calls) < 24) == (100 * sum(range(CALLS)), True)
    assert_modes(step, eager=1, captures=4, replays=CALLS - 5)


def test_long_arithmetic_is_left_to_python(python_calls, monkeypatch):
    monkeypatch.setattr(variables, "MOST_STEPS", 20)

    def body(s, n):
        for _ in range(30):
            n = n + 0.125 * n
        bump(s.x, n)

    step, ran = run_twins(body, python_calls)
    assert (ran, stats(step).captures) == (LAST, 4)


def test_a_number_that_changes_now_and_then_gets_one_graph(python_calls):
    x = zeros()
    step = captured(lambda rate: bump(x, rate))
    for number in range(200):
        step(float(number // 10))
    assert (value(x), stats(step).captures, stats(step).replays) == (1900, 4, 195)


def test_a_launch_size_that_changes_now_and_then_stops_capturing(python_calls):
    x = zeros(64)
    step = captured(lambda frame: wp.launch(add, 1 + frame // 10, [x, frame]))
    for frame in range(600):
        step(frame)
    assert value(x) == sum(range(600))
    assert_modes(step, eager=1, captures=4, replays=595)


def test_verify_and_explain(python_calls):
    step, sim = captured(clock), Sim()
    for _ in range(30):
        step(sim, 0)
    with graphcap.verify():
        step(sim, 0)
    assert (sim.t, value(sim.x)) == (11.625, sum(range(94)) / 8)
    text = str(graphcap.explain(step))
    assert "Mode: replay" in text
    assert "for any s.t" in text


def test_graphs_of_the_steps_own_keep_their_numbers(cuda):
    def body(s, n):
        with wp.ScopedCapture() as capture:
            bump(s.x, n)
        wp.capture_launch(capture.graph)
        s.graph = capture.graph

    step, sim = captured(body), Sim()
    for number in range(40):
        step(sim, float(number))
        wp.capture_launch(sim.graph)
    assert value(sim.x) == 2 * 780
    assert stats(step).follows >= 30


def test_branches_of_a_scheduled_graph_are_all_patched(cuda):
    arrays = [zeros(1000) for _ in range(8)]

    @captured
    def step(n):
        for index, array in enumerate(arrays):
            for _ in range(3):
                bump(array, n * index)

    for number in range(100):  # never waiting, so each patch comes while earlier launches are queued
        step(float(number))
    assert [value(array) for array in arrays] == [3 * 4950 * index for index in range(8)]
    assert stats(step).replays >= 75


def test_a_step_of_mostly_torch_ops_keeps_its_graph_with_a_clock(cuda):
    torch = pytest.importorskip("torch")
    x, seen = zeros(), torch.zeros(1, device="cuda")
    view = wp.to_torch(x)

    @captured(strict=True)
    def step(n):
        bump(x, n)
        seen.add_(view * 2 - view)

    for number in range(30):
        step(float(number))
    assert seen.item() == sum(n * (n + 1) // 2 for n in range(30))
    assert stats(step).replays >= 18
