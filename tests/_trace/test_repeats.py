"""A function that is called again is traced again only if it might read something else."""

import functools
import random
from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, repeat, twins, value, zeros

from graphcap import captured, stats

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


class Solver:
    def __init__(self):
        self.x, self.low, self.high, self.padding = zeros(), 1.0, 100.0, 0.0
        self.on, self.flags, self.items, self.v, self.box = False, {"on": False}, [False], wp.vec2(), None
        self.other = SimpleNamespace(on=False)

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
    "special method": (bool, lambda s, on: setattr(type(s), "__bool__", always if on else never)),
}


def always(_):
    return True


def never(_):
    return False


@pytest.mark.parametrize("name", SWITCHES)
def test_a_repeat_after_a_write_is_traced(name):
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


def given(s, flag=None, by_name=None):
    return any(flag or ()) or by_name


@pytest.mark.parametrize("form", ["tuple", "list", "keyword"])
def test_a_repeat_with_other_arguments_is_traced(form):
    def make():
        s = Solver()

        def step():
            flag = [False]
            for flag[0] in (False, False, True):
                s.substep(given, by_name=flag[0]) if form == "keyword" else s.substep(
                    given, flag if form == "list" else (*flag,)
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

        return step, lambda step, number: step(), [s.x, s.other]

    twins(make, bodies=2)


def test_substeps_are_traced_once(monkeypatch):
    monkeypatch.setattr("graphcap._trace.tracer.MOST_INSTRUCTIONS", 4000)
    s = Solver()

    @captured
    def step():
        for _ in range(200):
            s.substep(never)

    repeat(step, 4)
    assert (value(s.x), stats(step).replays) == (800, 2)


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


def test_a_clock_that_goes_into_a_fill_takes_two_captures():
    s = SimpleNamespace(t=0.0, x=zeros())

    @captured
    def step():
        s.t += 0.5
        s.x.fill_(s.t)

    repeat(step, 8)
    assert (value(s.x), stats(step).captures, stats(step).replays) == (4, 2, 5)
