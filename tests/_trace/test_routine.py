"""The short way through routine instructions leaves the very guard that the full accounting would."""

import types

import pytest
from support import bump, paths_of, twins, zeros

from graphcap._trace import routine, tracer


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


def make():
    s = types.SimpleNamespace(x=zeros(), table={"a": 1.0}, items=[1.0, 2.0], hooks={}, seen=set(), kinds=(int, float))
    s.time = 0.0

    def step():
        s.time += 0.5
        for index in range(4):
            pair, own = Pair(s.table["a"], s.items[index % 2]), []
            own.append(s.time if isinstance(s.time, s.kinds) else 0.0)
            first, second = pair.first, pair.second
            if not s.hooks and "a" in s.table and index not in s.seen and type(first) is float and len(own) == 1:
                bump(s.x, first * second + own[0] + {"b": 1.0}["b"])
            s.table["a"], s.items[0] = 1.0 + index % 2, 1.0

    def call(step, number):
        s.items[1], s.seen = 2.0 + (number > 10), {1} if number > 20 else set()
        step()

    return step, call, s.x


@pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")
def test_the_guards_are_the_same_without_it(device, monkeypatch):
    settled = []

    class Counted(routine.Routine):
        def __init__(self, *args):
            super().__init__(*args)
            self.by_family = {family: self.counted(method) for family, method in self.by_family.items() if is_on}

        def counted(self, method):
            return lambda *args: method(*args) and not settled.append(method.__name__)

    monkeypatch.setattr(tracer, "Routine", Counted)
    guards = {}
    for is_on in (False, True):
        guards[is_on] = [[about.label for about in path.guard.about] for path in paths_of(twins(make))]
    assert guards[True] == guards[False]
    assert len(set(settled)) >= 11
