"""A replay builds again the objects of the user's classes that a step returns."""

import collections
import dataclasses
import functools
from typing import Any

import pytest
from support import has_graphs, twins


@dataclasses.dataclass
class Plain:
    value: Any
    rest: Any = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: Any
    rest: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any
    rest: Any = None


@dataclasses.dataclass
class Both(collections.OrderedDict):
    """Its fields are attributes and items too."""

    value: Any = None
    rest: Any = None

    def __post_init__(self):
        for field in dataclasses.fields(self):
            self[field.name] = getattr(self, field.name)


class SlottedDict(dict):
    __slots__ = ("unset", "value")

    def __init__(self, value, rest):
        super().__init__(value=rest)
        self.value = value


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    def __init__(self, value, rest):
        self.value, self.rest = value, rest


class Defaulting(collections.defaultdict):
    def __init__(self, value, rest):
        super().__init__(list, value=value, rest=rest)


def partial(value, rest):
    return functools.partial(dict, rest, value=value)


def parts_of(made):
    if isinstance(made, functools.partial):
        return made.func is dict, made.args, made.keywords
    names = (name for name in ("value", "rest", "unset", "default_factory") if name in dir(made))
    attributes = [getattr(made, name, "unset") for name in names]
    return type(made).__name__, [*map(repr, attributes)], dict(made) if isinstance(made, dict) else None


@pytest.mark.parametrize("cls", [Plain, Slotted, Frozen, Both, SlottedDict, AttributeDict, Defaulting, partial])
def test_each_call_returns_an_object_of_its_own(torch, device, cls):
    results = []

    def make():
        def step(x, number):
            return cls(x.mul(2).add(1).tanh().neg(), [number + 1])

        def call(step, number):
            results.append(step(torch.full((2,), number / 40, device=str(device)), number))
            return parts_of(results[-1])

        return step, call, ()

    assert has_graphs(twins(make, 40))
    assert repr([*map(parts_of, results[:40])]) == repr([*map(parts_of, results[40:])])


class Dispatching:
    def __init__(self):
        self.target, self.seen = None, []

    @property
    def __call__(self):
        return self.target


@pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_property_may_give_what_an_object_calls(device, is_direct):
    def make():
        callee = Dispatching()

        def call(step, number):
            callee.target = [lambda value: value + 1, abs, callee.seen.append][number // 8 % 3]
            return step()

        return lambda: callee(-2) if is_direct else next(map(callee, [-2])), call, callee.seen

    twins(make, 48, bodies=0 if is_direct else 20)
