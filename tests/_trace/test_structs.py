"""Warp's structs are guarded and written field by field, and variables reach their fields."""

import ctypes
import random
from types import SimpleNamespace

import pytest
import warp as wp
from support import twins, zeros

import graphcap

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


@wp.struct
class Inner:
    count: int
    source: wp.array(dtype=float)


@wp.struct
class Outer:
    shift: wp.vec2
    gain: float
    small: wp.float16
    inner: Inner


@wp.kernel
def apply(x: wp.array(dtype=float), p: Outer):
    x[0] += p.gain * p.inner.source[0] + float(p.inner.count) + p.shift[1] + float(p.small)


def refilled(s):
    s.p.inner.source, s.p.gain = wp.clone(s.source), 2.0


def assigned(s):
    inner = Inner()
    inner.source, inner.count = wp.clone(s.source), 3
    s.p.inner = inner


def clock(s):
    s.t += 0.5
    s.p.gain = s.t


def drawn(s):
    s.p.gain, s.p.inner.count = random.random(), random.randrange(100)


def new_each_time(s):
    s.t += 0.5
    s.p = Outer()
    s.p.gain, s.p.inner.source = s.t, s.source


def untouched(s):
    pass


def make_for(fill, outside=lambda s, number: None):
    def make():
        s = SimpleNamespace(x=zeros(), source=zeros(), p=Outer(), t=0.0, kept=zeros())
        s.p.inner.source = s.source

        def step():
            fill(s)
            wp.launch(apply, 1, [s.x, s.p])

        def call(step, number):
            s.source.fill_(float(number))
            outside(s, number)
            result = step()
            wp.launch(apply, 1, [s.kept, s.p])  # its bytes must be what eager leaves
            return result, s.p.gain, s.p.inner.count

        return step, call, [s.x, s.kept]

    return make


@pytest.mark.parametrize("fill", [refilled, assigned, clock, drawn, new_each_time])
def test_a_struct_that_the_step_fills(fill):
    assert graphcap.stats(twins(make_for(fill))).captures <= 3


@pytest.mark.parametrize("fill", [refilled, assigned, clock, untouched])
@pytest.mark.parametrize(
    "edit",
    [
        lambda p: setattr(p, "shift", wp.vec2(5.0)),
        lambda p: p.shift.__setitem__(1, 5.0),
        lambda p: setattr(p, "small", 0.5),
        lambda p: setattr(p.inner, "count", 9),
    ],
)
def test_the_other_fields_stay_guarded(fill, edit):
    twins(make_for(fill, lambda s, number: number == 25 and edit(s.p)))


def test_a_field_that_the_caller_keeps_changing():
    twins(make_for(untouched, lambda s, number: setattr(s.p, "gain", number / 4)))


def into_a_half(s):
    s.t += 0.5
    s.p.small = s.t


def by_its_bytes(s):
    clock(s)
    s.p.inner.count = bytes(s.p.__ctype__())[ctypes.sizeof(wp.vec2) + 2]


def also_in_a_list(s):
    s.t += 0.5
    wp.launch(both, 1, [s.x, s.t, [s.t, 0.0, 0.0]])


@wp.kernel
def both(x: wp.array(dtype=float), t: float, v: wp.vec3):
    x[0] += t + v[0]


@pytest.mark.parametrize("fill", [into_a_half, by_its_bytes, also_in_a_list])
def test_a_variable_that_cannot_be_patched_is_not_frozen(fill):
    assert graphcap.stats(twins(make_for(fill), bodies=20)).follows >= 20
