"""Finds where a loop keeps count. Its passes are only alike once those places hold variables."""

import functools
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._cpython.liveness import Running, suspended
from graphcap._cpython.references import is_held_only_by
from graphcap._guards import places
from graphcap._guards.kinds import NUMBERS
from graphcap._ir.statements import DynamicSet, Join, Statement
from graphcap._trace.access import Access
from graphcap._trace.takeover.fingerprints import Paths
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.planner import Planner

_RANGE_ITERATOR = type(iter(range(0)))
_DEEPEST_GENERATOR = 4

Numbers = Mapping[Hashable, Hashable]
"""This maps the places in which a loop may keep count to what they hold."""


class _Count(NamedTuple):
    place: Hashable
    """This is the way to a slot of a frame, or the label of an older object's place."""
    value: Any
    put: Callable[[Any], None]


class Counts:
    def __init__(self, access: Access, planner: Planner, paths: Paths) -> None:
        self._access, self._planner, self._paths = access, planner, paths
        self.varies_with: DynamicSet = frozenset()
        """These are all that the variables which it has made vary with."""

    def numbers(self, chain: Sequence[Running]) -> Numbers:
        return {count.place: self._number(count.value) for count in self._all(chain)}

    def make_variables(self, chain: Sequence[Running], wanted: frozenset[Hashable]) -> None:
        """Give each place a variable of its own, as two may hold the same number in one pass and not in the next."""
        seen = set[int]()
        for count in [count for count in self._all(chain) if count.place in wanted]:
            is_iterator = type(count.value) is _RANGE_ITERATOR
            if is_iterator and not is_held_only_by(functools.partial(getattr, count, "value"), [count.place, count]):
                continue  # another holder would see it stand still
            self._make_variable(count, is_shared=id(count.value) in seen)
            seen.add(id(count.value))

    def _all(self, chain: Sequence[Running]) -> Iterator[_Count]:
        for depth, link in enumerate(chain):
            yield from self._in_frame(link, (depth,))
        for written in self._access.written.values():
            if type(value := places.get(written.holder, written.key)) in NUMBERS and type(written.key) is str:
                yield _Count(self._access.source_of(written)[2], value, functools.partial(self._store, written))

    def _in_frame(self, link: Running, name: tuple[int, ...]) -> Iterator[_Count]:
        for slot in link.slots():
            value, place = slot.get(), (*name, slot.number)
            if type(value) is Cursor and value.index is not None:
                yield _Count(place, value.index, functools.partial(setattr, value, "index"))
            elif type(value) in NUMBERS or (type(value) is _RANGE_ITERATOR and slot.number in link.stack):
                yield _Count(place, value, slot.replace)
            elif id(value) in self._access.known:
                continue
            elif type(value) is types.CellType and type(number := places.get(value, "cell_contents")) in NUMBERS:
                yield _Count(place, number, functools.partial(setattr, value, "cell_contents"))
            elif type(value) is types.GeneratorType and value.gi_suspended and len(name) <= _DEEPEST_GENERATOR:
                yield from self._in_frame(suspended(value), place)

    def _store(self, place: places.Place, value: object) -> None:
        places.put(place.holder, place.key, value)
        self._access.expected.note_store(place, value)

    def _number(self, value: Any) -> Hashable:
        if (variable := self._access.variables.live.get(id(value))) is not None:
            return variable.ref and self._paths.of(variable.ref)
        return repr(value.__reduce__()[1:] if type(value) is _RANGE_ITERATOR else value)

    def _make_variable(self, count: _Count, is_shared: bool = False) -> None:
        script, variables, value = self._planner.script, self._access.variables, count.value
        assert script is not None
        if type(value) is _RANGE_ITERATOR:
            reduced: Any = value.__reduce__()
            count.put(cursor := Cursor(self._planner, reduced[1][0][reduced[2] or 0 :], 0))
            self._make_variable(_Count(count.place, 0, functools.partial(setattr, cursor, "index")))
        elif (old := variables.live.get(id(value))) is None or old.ref is not None or is_shared:
            source = self._access.inputs.scope.constant(value) if old is None else old.source
            if (made := script.compute("a count", source, [] if old is None else [old], is_dynamic=True)) is None:
                return
            self.varies_with |= made.varies_with
            count.put(variables.add(made, value))


def differing(visits: Iterable[Numbers]) -> frozenset[Hashable]:
    held = {item for numbers in visits for item in numbers.items()}
    return frozenset(place for place, values in Counter(place for place, _ in held).items() if values > 1)


def counts_of_loop(
    old: Sequence[Statement], new: Sequence[Statement], parting: int
) -> tuple[Hashable, frozenset[Hashable]]:
    """If the decision at which two traces part ends a loop, return its position and where the loop keeps count."""
    last = next((statement.point for statement in reversed(new[:parting]) if isinstance(statement, Join)), None)
    position = last and last.position
    visits = [[s.point for s in trace if isinstance(s, Join) and s.point.position == position] for trace in (old, new)]
    if len(visits[0]) == len(visits[1]):
        return position, frozenset()
    return position, differing(point.numbers for points in visits for point in points)
