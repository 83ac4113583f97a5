"""Where paths meet. Just before each decision the step's state is compared with those that a plan has seen there.

An equal state has the same future, so the trace's path ends with a jump to it. That is what keeps independent branches
from multiplying, and what folds a loop.
"""

import functools
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._cpython import frames
from graphcap._cpython.frames import ADDRESSES, OBJECTS
from graphcap._cpython.liveness import live_slots
from graphcap._guards import places
from graphcap._guards.kinds import NUMBERS
from graphcap._ir.statements import Statement, Way
from graphcap._trace.access import Access
from graphcap._trace.takeover.fingerprints import Fingerprint, Paths, Same, Unknown
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.planner import Planner
from graphcap._warp.runtime import process_state

_MOST_POINTS = 512
_MOST_BYTES_IN_A_PASS = 1 << 18
"""A replay keeps the results of every pass of a loop until the call ends."""
_RANGE_ITERATOR = type(iter(range(0)))


class Meetings(NamedTuple):
    """What the traces of one plan share."""

    points: dict[Hashable, tuple[int, int, Statement]]
    """By state: the number of a path, and its join's index and statement."""
    paths: dict[Hashable, int]
    iterators: dict[int, object]


class Running(NamedTuple):
    frame: FrameType
    offset: int
    """That of its instruction."""
    stack: range
    """The slots of its stack that the instruction does not use up, counted from its first local variable."""


class _Count(NamedTuple):
    place: Hashable
    value: Any
    put: Callable[[Any], None]


class Joins:
    def __init__(self, access: Access, planner: Planner, shared: Meetings, path: int) -> None:
        """``path``: the number that this trace's path will have in its plan."""
        self._access, self._planner, self._shared, self._path = access, planner, shared, path
        self._paths, access.iterators = Paths(access, shared.paths), shared.iterators
        self.points: dict[Hashable, tuple[int, int, Statement]] = {}
        self.cut: tuple[int, Way] | None = None
        """The statement at which the path ends, and where it goes on."""
        self.any = False

    def arrive(self, chain: Sequence[Running]) -> None:
        """``chain``: the step's frames, innermost first."""
        script = self._planner.script
        assert script is not None
        position, self.any = tuple((Same(link.frame.f_code), link.offset) for link in chain), True
        for count in list(self._counts(chain)) if position in self._planner.method.counts else ():
            if count.place in self._planner.method.counts[position]:
                self._make_variable(count)
        statement = script.join(position)
        if statement is None or self.cut is not None or len(self.points) > _MOST_POINTS:
            return
        assert statement.point is not None
        fingerprint = Fingerprint(self._access, self._paths, statement.temporaries)
        try:
            state = (
                position,
                len(statement.temporaries),
                self._of_frames(fingerprint, chain),
                fingerprint.writes(),
                self._around(fingerprint),
            )
            numbers = {count.place: self._number(count.value) for count in self._counts(chain)}
        except (Unknown, RecursionError):
            return
        slots = [(variable.index, variable.roots) for variable in fingerprint.variables]
        statement.point = statement.point._replace(
            state=state, slots=slots, numbers=numbers, steps=self._access.variables.steps, kept_bytes=script.kept_bytes
        )
        self._meet(statement, len(script.statements) - 1)

    def _meet(self, statement: Statement, index: int) -> None:
        point = statement.point
        assert point is not None
        found = self.points.get(point.state) or self._shared.points.get(point.state)
        if found is None or not _fits(statement, found[2]):
            self.points[point.state] = self._path, index, statement
            return
        assert found[2].point is not None
        moves = {ours: theirs for (ours, _), (theirs, _) in zip(point.slots, found[2].point.slots, strict=True)}
        self.cut = index, Way(*found[:2], moves)

    def _of_frames(self, fingerprint: Fingerprint, chain: Sequence[Running]) -> Hashable:
        found = []
        for link in chain:
            base = frames.locals_of(link.frame)
            found.append(Same(link.frame.f_globals))
            values = (OBJECTS[slot] if ADDRESSES[slot] else places.MISSING for slot in _slots(link, base))
            found += map(fingerprint.of, values)  # type: ignore[arg-type]
        return tuple(found)

    def _around(self, fingerprint: Fingerprint) -> Hashable:
        """The rest of what the step can see, and all that decides which statements the tracer makes of it."""
        access, planner, labels = self._access, self._planner, self._access.variables.labels
        fixed = frozenset(
            ref.label
            for ref in (access.inputs.paths if labels else ())
            if not ref.varies and (ref.label in labels or (ref.is_copy and any(ref.label in one for one in labels)))
        )
        device, tape, *streams = process_state()
        if tape is not None:
            raise Unknown
        of_torch = repr(_torch.modes.state_and_stream()) if _torch.usable() else None
        of_warp = device, *map(Same, streams)
        return labels, fixed, of_torch, of_warp, planner.is_on_cpu, access.locks_held

    # The counts of a loop

    def _counts(self, chain: Sequence[Running]) -> Iterator[_Count]:
        for depth, link in enumerate(chain):
            base = frames.locals_of(link.frame)
            for slot in _slots(link, base):
                value, place = OBJECTS[slot] if ADDRESSES[slot] else None, (depth, slot - base)
                if type(value) is Cursor and value.index is not None:
                    yield _Count(place, value.index, functools.partial(setattr, value, "index"))
                elif type(value) is types.CellType and id(value) not in self._access.known:
                    if type(number := places.get(value, "cell_contents")) in NUMBERS:
                        yield _Count(place, number, functools.partial(setattr, value, "cell_contents"))
                elif type(value) in NUMBERS or (type(value) is _RANGE_ITERATOR and slot - base in link.stack):
                    yield _Count(place, value, functools.partial(frames.replace, slot))
        for written in self._access.written.values():
            if type(value := places.get(written.holder, written.key)) in NUMBERS and type(written.key) is str:
                place = self._paths.of(self._access.known[id(written.owner)]), written.key  # type: ignore[assignment]
                yield _Count(place, value, functools.partial(self._store, written))

    def _store(self, place: places.Place, value: object) -> None:
        places.put(place.holder, place.key, value)
        self._access.witness.stored(place, value)

    def _number(self, value: Any) -> Hashable:
        if (variable := self._access.variables.live.get(id(value))) is not None:
            return variable.ref and self._paths.of(variable.ref)
        return repr(value.__reduce__()[1:] if type(value) is _RANGE_ITERATOR else value)

    def _make_variable(self, count: _Count) -> None:
        script, variables, value = self._planner.script, self._access.variables, count.value
        assert script is not None
        if type(value) is _RANGE_ITERATOR:
            reduced: Any = value.__reduce__()
            count.put(cursor := Cursor(self._planner, reduced[1][0][reduced[2] or 0 :], 0))
            self._make_variable(_Count(count.place, 0, functools.partial(setattr, cursor, "index")))
        elif (old := variables.live.get(id(value))) is None or old.ref is not None:
            source = self._access.inputs.scope.constant(value) if old is None else old.source
            made = script.compute("a count", source, [] if old is None else [old])
            script.statements[made.index].result_roots = made.roots = frozenset({-1 - made.index})
            count.put(variables.add(made, value))


def _slots(link: Running, base: int) -> list[int]:
    return [base + slot for slot in (*live_slots(link.frame.f_code, link.offset), *link.stack)]


def _fits(ours: Statement, theirs: Statement) -> bool:
    """Whether the temporaries can be copied across, and a loop would not pile up results."""
    assert ours.point is not None
    assert theirs.point is not None
    is_apart = list(ours.temporaries) == list(theirs.temporaries) or set(ours.temporaries).isdisjoint(
        theirs.temporaries
    )
    return is_apart and ours.point.kept_bytes - theirs.point.kept_bytes <= _MOST_BYTES_IN_A_PASS


def counts_of_loop(
    old: Sequence[Statement], new: Sequence[Statement], parting: int
) -> tuple[Hashable, frozenset[Hashable]]:
    """If the decision at which two traces part ends a loop: its position, and where that keeps count."""
    last = next((statement.point for statement in reversed(new[:parting]) if statement.point is not None), None)
    position = last and last.position
    visits = [[s.point for s in trace if s.point is not None and s.point.position == position] for trace in (old, new)]
    if len(visits[0]) == len(visits[1]):
        return position, frozenset()
    held = {item for points in visits for point in points for item in point.numbers.items()}
    return position, frozenset(place for place, values in Counter(place for place, _ in held).items() if values > 1)
