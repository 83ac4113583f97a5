"""A function that is called again is traced again only if it might read something else."""

import builtins
import functools
import random
import weakref
from types import SimpleNamespace

import pytest
import warp as wp
from support import add_array, assert_modes, bump, flag, repeat, twins, value, zeros

from graphcap import captured, stats

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


class Box:
    def __init__(self):
        self.on = False


class Solver:
    def __init__(self):
        self.x, self.low, self.high, self.padding = zeros(), 1.0, 100.0, 0.0
        self.on, self.flags, self.items, self.v, self.box = False, {"on": False}, [False], wp.vec2(), None
        self.other, self.twin, self.side, self.last = Box(), Box(), 0, None
        self.twin.__dict__ = vars(self.other)

    def __bool__(self):
        return False

    def substep(self, is_on, *more, **options):
        for _ in range(20):
            total = self.padding
        bump(self.x, total + (self.high if is_on(self, *more, **options) else self.low))


def set_to(place):
    return lambda s, on: setattr(s, place, on)


SWITCHES = {
    "attribute": (lambda s: s.on, set_to("on")),
    "by name": (lambda s: getattr(s, "o" + "n"), set_to("on")),
    "through the dict": (lambda s: vars(s)["on"], set_to("on")),
    "stored through the dict": (lambda s: s.on, lambda s, on: vars(s).update({"on": on})),
    "whole dict": (lambda s: any(s.flags.values()), lambda s, on: s.flags.__setitem__("on", on)),
    "item": (lambda s: s.items[0], lambda s, on: s.items.__setitem__(0, on)),
    "length": (
        lambda s: len(s.items) > 1,
        lambda s, on: s.items.append(1) if on else s.items.__delitem__(slice(1, None)),
    ),
    "vector": (lambda s: s.v[0] > 0, lambda s, on: s.v.__setitem__(0, float(on))),
    "new object": (
        lambda s: s.box.on,
        lambda s, on: setattr(s.box, "on", on) if on else setattr(s, "box", SimpleNamespace(on=on)),
    ),
    "shared dict": (lambda s: s.twin.on, lambda s, on: setattr(s.other, "on", on)),
    "builtin": (lambda s: IS_ON, lambda s, on: setattr(builtins, "IS_ON", on)),  # noqa: F821
    "special method": (bool, lambda s, on: setattr(type(s), "__bool__", always if on else never)),
}


def always(_):
    return True


def never(_):
    return False


@pytest.mark.parametrize("name", SWITCHES)
def test_a_repeat_after_a_write_is_traced(name, monkeypatch):
    monkeypatch.setattr(builtins, "IS_ON", False, raising=False)
    is_on, switch = SWITCHES[name]

    def make():
        s = type("Own", (Solver,), {"__bool__": never})()

        def step():
            for on in (False, True):
                switch(s, on)
                s.substep(is_on)
                s.substep(is_on)

        def call(step, number):
            s.high = 100.0 + (number >= 10)
            step()

        return step, call, s.x

    twins(make, 20, last=5)


def given(s, flags=None, by_name=None):
    return any(flags or ()) or by_name


@pytest.mark.parametrize("form", ["tuple", "list", "keyword"])
def test_a_repeat_with_other_arguments_is_traced(form):
    def make():
        s = Solver()

        def step():
            flags = [False]
            for flags[0] in (False, False, True):
                s.substep(given, by_name=flags[0]) if form == "keyword" else s.substep(
                    given, flags if form == "list" else (*flags,)
                )

        def call(step, number):
            s.high = 100.0 + (number >= 10)
            step()

        return step, call, s.x

    twins(make, 20, last=5)


def count(s):
    s.other.calls = getattr(s.other, "calls", 0) + 1


@pytest.mark.parametrize("inside", [count, lambda s: random.random() < 0.02, lambda s: bump(s.x, s.other.t)])
def test_writes_host_calls_and_variables_are_seen_each_time(inside):
    def make():
        s = Solver()
        s.other.t = 0.0

        def step():
            s.other.t += 0.5
            for _ in range(3):
                s.substep(inside)

        return step, lambda step, number: step(), [s.x, vars(s.other)]

    twins(make, bodies=2)


def toggle(s):
    s.side = 1 - s.side
    return s.side


def swap(s):
    s.other, s.twin = s.twin, s.other


def set_and_restore(s):
    old, s.on = s.on, True
    s.on = old


def keep_a_copy(s):
    s.last = wp.clone(s.x)
    wp.launch(add_array, 1, [s.last, s.x])


def plainly(s, work):
    work()


def on_a_tape(s, work):
    with wp.Tape():
        work()


def in_a_body(s, work):
    wp.capture_if(s.flag, work)


@pytest.mark.parametrize(
    ("inside", "around"),
    [
        *((inside, plainly) for inside in (never, toggle, swap, set_and_restore, keep_a_copy)),
        (never, on_a_tape),
        (set_and_restore, in_a_body),
    ],
)
def test_substeps_are_traced_once(monkeypatch, inside, around):
    monkeypatch.setattr("graphcap._trace.tracer.MOST_INSTRUCTIONS", 4000)

    def make():
        s = Solver()
        s.last, s.flag = zeros(), flag()

        def substeps():
            for _ in range(200):
                s.substep(inside)

        def call(step, number):
            s.high = 100.0 + (number >= 4)
            step()
            return s.side, s.on, value(s.last)

        return lambda: around(s, substeps), call, s.x

    twins(make, 9, last=2)


def test_another_instance_of_the_class_does_not_get_in_the_way(monkeypatch):
    monkeypatch.setattr("graphcap._trace.tracer.MOST_INSTRUCTIONS", 4000)
    writer, reader = Solver(), Solver()

    def has_last(s):
        return s.last is not None

    @captured
    def step():
        for _ in range(200):
            writer.substep(keep_a_copy)
            reader.substep(has_last)

    repeat(step, 4)
    assert_modes(step, eager=1, captures=1, replays=2)
    assert value(reader.x) == 800


def read_then_set(s):
    was, s.on = s.on, True
    return was


def read_the_dict_then_set(s):
    was, s.on = vars(s)["on"], True
    return was


def read_a_twin_then_set(s):
    was, s.other.on = s.twin.on, True
    return was


def read_the_size_then_copy(s):
    was, s.last = s.last.size, zeros(2)
    return was > 1


def read_in_a_repeat_then_set(s):
    was, s.on = look(s), True
    return was


def look(s):
    return [s.on for _ in range(20)][0]  # noqa: RUF015


@pytest.mark.parametrize(
    "inside",
    [read_then_set, read_the_dict_then_set, read_a_twin_then_set, read_the_size_then_copy, read_in_a_repeat_then_set],
)
def test_a_call_that_reads_what_the_last_one_stored_is_traced(inside):
    def make():
        s = Solver()

        def step():
            s.on, s.other.on, s.last = False, False, zeros()
            look(s)
            for _ in range(3):
                s.substep(inside)

        def call(step, number):
            s.high = 100.0 + (number >= 10)
            step()

        return step, call, s.x

    twins(make, 20, last=5)


def test_the_finalizer_of_an_array_that_a_repeat_would_drop_is_traced():
    def make():
        s = Solver()

        def step():
            s.substep(keep_a_copy)
            s.substep(keep_a_copy)
            watcher = weakref.ref(s.last, lambda _: bump(s.x, s.high))
            s.substep(keep_a_copy)
            del watcher

        def call(step, number):
            s.high = 100.0 + (number >= 10)
            step()

        return step, call, s.x

    twins(make, 20, last=5)


def test_an_address_that_a_call_stores_is_never_stale():
    s = Solver()
    s.address = 0

    def keep_an_address(s):
        s.last = zeros()
        s.address = s.last.ptr

    @captured
    def step():
        for _ in range(3):
            s.substep(keep_an_address)

    for _ in range(6):
        step()
        assert s.address == s.last.ptr


def test_stores_in_a_body_keep_their_order_with_those_around_it():
    def make():
        s, on = Solver(), flag()

        def store_around_a_body(s):
            s.side = 1
            wp.capture_if(on, lambda: set_and_restore(s) or setattr(s, "side", 1))
            s.side = 2

        def step():
            for _ in range(3):
                s.substep(store_around_a_body)

        return step, lambda step, number: step(), s.x

    twins(make, 8, last=4)


def test_a_call_that_gives_a_container_is_traced_once_unless_c_code_gets_it(monkeypatch):
    monkeypatch.setattr("graphcap._trace.tracer.MOST_INSTRUCTIONS", 4000)

    def make():
        s = Solver()

        def items_of(s):
            look(s)
            return [s.items for _ in range(20)]

        def step():
            for _ in range(200):
                items_of(s)
            bump(s.x, float([[True]] * 20 in map(items_of, [s])))

        def call(step, number):
            s.items[0] = number >= 5
            step()

        return step, call, s.x

    twins(make, 10, last=2)


def decorated(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


def test_a_counter_that_is_read_before_it_is_added_to():
    class Counting(Solver):
        steps = None

        @decorated
        def step(self):
            bump(self.x, 1.0 if self.steps % 3 else 10.0)
            self.steps += 1

    s = Counting()
    s.steps, step = 0, captured(s.step)
    repeat(step, 12)
    assert (value(s.x), stats(step).captures, stats(step).replays) == (48, 2, 9)


def test_a_counter_is_found_in_a_method_that_is_a_stage():
    class Counting(Solver):
        steps = None

        @captured
        def step(self):
            bump(self.x, 1.0 if self.steps % 3 else 10.0)
            self.steps += 1

    s = Counting()
    s.steps = 0
    repeat(s.step, 12)
    assert (value(s.x), stats(s.step).captures, stats(s.step).replays) == (48, 2, 9)


def test_a_clock_that_goes_into_a_fill_takes_two_captures():
    s = SimpleNamespace(t=0.0, x=zeros())

    @captured
    def step():
        s.t += 0.5
        s.x.fill_(s.t)

    repeat(step, 8)
    assert (value(s.x), stats(step).captures, stats(step).replays) == (4, 2, 5)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_function_is_traced_again_after_many_repeats(is_nested):
    def make():
        s = Solver()

        def work(depth, is_last):
            for _ in range(10 * depth):
                work(0, False)
            for _ in range(20):
                total = s.padding
            bump(s.x, total + (s.high if is_last else s.low))

        def step():
            for _ in range(0 if is_nested else 10):
                work(0, False)
            work(int(is_nested), True)

        def call(step, number):
            s.high = 100.0 + (number >= 10)
            step()

        return step, call, s.x

    twins(make, 20, last=5)
