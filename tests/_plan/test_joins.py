"""Two paths join only where nothing that the step could notice tells them apart."""

import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import bump, paths_of, twins, zeros


def decide(s):
    if random.random() < 0.5:
        bump(s.x)


def attribute_of_an_array(s):
    fresh = wp.clone(s.x)
    fresh.unit = "m" if random.random() < 0.5 else "ft"
    decide(s)
    return fresh.unit


def private_attribute_of_an_array(s):
    fresh = wp.clone(s.x)
    fresh._unit = "m" if random.random() < 0.5 else "ft"
    decide(s)
    return fresh._unit


def name_of_a_function(s):
    def inner():
        pass

    inner.__doc__ = "one" if random.random() < 0.5 else "two"
    decide(s)
    return inner.__doc__


def exception_being_handled(s):
    try:
        try:
            raise KeyError if random.random() < 0.5 else IndexError
        except LookupError:
            decide(s)
            raise
    except KeyError:
        return "key"
    except IndexError:
        return "index"


def cleaning_up(s):
    try:
        yield
    finally:
        s.closed += 1


def unfinished_generator_in_a_dead_variable(s):
    def dead():
        held = cleaning_up(s)
        if random.random() < 0.5:
            next(held)
        decide(s)

    dead()


class Plain:
    pass


def object_that_only_a_dead_variable_holds(s):
    first = Plain()
    second = first if random.random() < 0.5 else None  # noqa: F841
    seen = weakref.ref(first)
    decide(s)
    first = None
    return seen() is None


@pytest.mark.parametrize(
    "body",
    [
        *(attribute_of_an_array, private_attribute_of_an_array, name_of_a_function, exception_being_handled),
        *(unfinished_generator_in_a_dead_variable, object_that_only_a_dead_variable_holds),
    ],
)
def test_what_keeps_paths_apart(device, body):
    def make():
        s = SimpleNamespace(x=zeros(), closed=0)
        return lambda: body(s), lambda step, number: step(), s

    assert len(paths_of(twins(make))) == 4


@pytest.mark.parametrize("view", [lambda array, _: array.numpy(), lambda array, at: array.numpy()[at:]])
@pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")
def test_a_view_that_is_returned_beside_its_temporary_keeps_its_values(device, view):
    def make():
        x, start = zeros(4), np.zeros(1, int)

        def step():
            bump(x)
            made = wp.clone(x)
            return view(made, start[0]), made

        return step, lambda step, _: step(), (x,)

    twins(make, 12, last=4, bodies=4 * device.is_cpu)


@pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")
def test_a_view_of_the_only_temporary_does_not_join_an_array_beside_none(device):
    def make():
        x, flags = zeros(4), np.zeros(2, bool)

        def step():
            bump(x)
            values = wp.clone(x).numpy() if flags[0] else x.numpy() * 2
            return values.sum() if flags[1] else values.max()

        def call(step, number):
            flags[:] = number % 2, number % 3
            return step()

        return step, call, (x,)

    twins(make, 30, last=12)
