"""Finds where a loop keeps count: in the places that hold different numbers on two visits of one position.

Its passes are only alike, and so can join into one body, once those places hold variables. That is done for a loop that
two traces leave after different numbers of passes. It is also done for a loop of a fixed length whose passes each run a
backward pass: unrolled, each minibatch would have graphs and memory of its own, and paths for its own branches. And
it is done for a long loop whose passes keep taking side exits at one test, as each would need a path of its own.
"""

import functools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._cpython.liveness import Running, pass_after, suspended
from graphcap._cpython.references import is_held_only_by
from graphcap._guards import places
from graphcap._guards.kinds import NUMBERS
from graphcap._ir import prices
from graphcap._ir.hints import Hints
from graphcap._ir.ledger import MOST_DEBT
from graphcap._trace.access import Access
from graphcap._trace.journal import unchanged
from graphcap._trace.takeover import batches, outer_loops
from graphcap._trace.takeover.batches import RANGE_ITERATOR
from graphcap._trace.takeover.fingerprints import ByIdentity, RefNumbers
from graphcap._trace.takeover.growing_lists import GrowingLists
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.pile_uses import PilePlanner

_DEEPEST_GENERATOR = 4
_FEWEST_PASSES = 4
"""The first pass or two differ from the others in what the step has written so far."""
_MOST_PASSES = 6
"""A loop whose passes have not joined by then is taken never to do so."""
_CROWD = 8
"""After so many side exits at one test, each of the other passes is expected to take one some day."""

Position = tuple[tuple[ByIdentity, int], ...]
"""This has the code and the offset of each of the step's frames, innermost first."""
Visits = dict[Hashable, list[dict[Hashable, Hashable]]]
"""This lists the visits of each position. A visit maps the places in which a loop may keep count to what they hold."""


class _Count(NamedTuple):
    place: Hashable
    """This is the way to a slot of a frame, or the label of an older object's place."""
    value: Any
    put: Callable[[Any], None]


class Loops:
    def __init__(
        self,
        access: Access,
        planner: PilePlanner,
        ref_numbers: RefNumbers,
        earlier: Visits,
        partings: Counter[Hashable],
    ) -> None:
        """``earlier`` has the visits of each position by the first of the plan's traces that came to it."""
        self._access, self._planner, self._ref_numbers, self._earlier = access, planner, ref_numbers, earlier
        self._partings, hints = partings, planner.hints
        counted = hints.counts.values() if hints.loops else ()
        self._labels = frozenset[Hashable](place for places in counted for place in places if type(place) is str)
        """Folded loops keep count in these places of older objects, which hold variables at every join."""
        self._visits: Visits = {}
        self._tally = Counter[Hashable]()
        self._starts: dict[Hashable, tuple[int, int]] = {}
        """Passes that run backward passes begin at these positions. Each maps to its entry for ``Hints.loops``."""
        self._outer: dict[Hashable, tuple[int, int]] = {}
        """This has such entries for the loops around those, whose passes need no joins of their own."""
        self._sure: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        """At those positions, these places are counts even if they have not been seen to change."""
        self._to_come: dict[Hashable, int] = {}
        """By the ranges that it runs over, each of those loops has about so many more passes to make."""
        self._batches: set[Hashable] = set()
        """Those loops need these entries in ``Hints.batches``."""
        self._lists = GrowingLists(access, planner, ref_numbers)
        self._is_out_of_step: bool | None = None
        """Once a rerun has joined a path, this tells whether the two have made different numbers of passes."""
        self._parting: Hashable = None
        """A rerun has left its plan at the decision that has this position."""

    @property
    def has_looped(self) -> bool:
        return any(len(visits) > 1 for visits in self._visits.values())

    def visit(self, chain: Sequence[Running], begins_pass: bool) -> Position:
        """Note the numbers that the step holds, and make variables of those that are known to be counts."""
        position, script = tuple((ByIdentity(link.frame.f_code), link.offset) for link in chain), self._planner.script
        assert script is not None
        wanted = self._labels.union(self._planner.hints.counts.get(position, ()))
        if self._labels:
            self._write_back(wanted, chain if begins_pass else ())
        counts = list(self._all(chain))
        self._visits.setdefault(position, []).append({count.place: self._number(count.value) for count in counts})
        self._tally[position] += 1
        if begins_pass:
            self._note_start(position, chain, counts)
        elif script.is_catching_up:
            self._parting = None if self._is_a_folded_head(chain[0]) else position
        self._make_variables([count for count in counts if count.place in wanted])
        if begins_pass:
            self._sure[position] |= self._lists.begin_pass(position, chain, wanted)
        elif self._planner.hints.batches and self._is_a_folded_head(chain[0]):
            self._lists.before_a_batch(chain)
        return position

    def _note_start(self, position: Position, chain: Sequence[Running], counts: Sequence[_Count]) -> None:
        self._sure[position].update(count.place for count in counts if self._is_sure(count.value))
        iterators = [found for depth in range(len(chain)) for found in self._iterators(chain[depth:])]
        self._to_come[position] = max((batches.items_to_come(iterator) for *_, iterator in iterators), default=0)
        if position not in self._starts:
            self._batches.update(*(batches.hints_for(self._planner, *found) for found in iterators))
            self._sure[position] |= outer_loops.likely_counts(self._access, chain)
            for depth, start in outer_loops.loops_of(chain):
                if (outer := ((position[depth][0], start), *position[depth + 1 :])) != position:
                    self._outer[outer] = id(chain[depth].frame.f_code), start
        self._starts[position] = id(chain[0].frame.f_code), chain[0].offset

    def _iterators(self, links: Sequence[Running], depth: int = 0) -> Iterator[tuple[Sequence[Running], int, Any]]:
        """Yield all that is on the stack of the first frame, and on those of its generators, with where that is."""
        for slot in links[0].slots():
            if slot.number in links[0].stack:
                yield links, slot.number, slot.get()
            for value in batches.drawn_from(slot.get()):
                if self._is_own_generator(value) and depth < _DEEPEST_GENERATOR:
                    yield from self._iterators([suspended(value), *links], depth + 1)

    def _is_own_generator(self, value: Any) -> bool:
        return type(value) is types.GeneratorType and value.gi_suspended and id(value) not in self._access.known

    def _is_a_folded_head(self, link: Running) -> bool:
        """There the loop's own counts are known, however many passes a trace has made."""
        loops, code = self._planner.hints.loops, link.frame.f_code
        return bool(loops) and (id(code), pass_after(code, link.offset)) in loops

    def start_tally(self) -> None:
        """A pass begins. If its loop is folded, the visits of earlier passes do not put two traces out of step."""
        if self._planner.hints.loops:
            self._tally.clear()

    def tally(self) -> dict[Hashable, int]:
        return self._tally.copy()

    def note_join(self, theirs: Mapping[Hashable, int]) -> None:
        """The trace has joined a path whose own had made so many visits by then."""
        self._is_out_of_step = self._parting is not None and self._tally[self._parting] != theirs.get(self._parting)

    def _write_back(self, wanted: Container[Hashable], chain: Sequence[Running]) -> None:
        """Take the counts in older objects for written, so that passes are alike whether or not they change them."""
        access = self._access
        for place in outer_loops.numbers_of(access, chain):  # the step may not have read one yet
            if place.identity not in access.first_read and access.source_of(place)[2] in wanted:
                access.attribute(place.owner, place.key)
        for place, value in access.expected.numbers():
            is_unwritten = place.identity not in access.written and place.identity in access.varied
            if is_unwritten and access.source_of(place)[2] in wanted:
                access.write(place, value)

    def with_later_counts(self, hints: Hints) -> Hints:
        """Add the numbers that have changed since the trace was given up, in the passes that were not traced."""
        access, numbers = self._access, self._access.expected.numbers()
        changed = (place for place, value in numbers if not unchanged(value, places.get(place.holder, place.key)))
        labels = {access.source_of(place)[2] for place in changed if id(place.owner) in access.known}
        return hints._replace(
            counts={at: own | labels if at in self._starts else own for at, own in hints.counts.items()}
        )

    def has_seen_enough(self, position: Position) -> bool:
        """Tell whether more passes are unlikely to show more counts, so that a trace which has found some may end."""
        assert self._planner.script is not None
        has_compared = len(self._visits[position]) > 1 and not self._planner.script.is_catching_up
        return has_compared and self._passes(position) + self._to_come[position] >= _FEWEST_PASSES

    def _is_sure(self, value: object) -> bool:
        """An outer loop's iterator may have yet to move, and a sum of results was a constant before the first pass."""
        variable = self._access.variables.live.get(id(value))
        return type(value) is RANGE_ITERATOR or (variable is not None and variable.ref is None)

    def _passes(self, position: Hashable) -> int:
        """A loop becomes known by its first backward pass, so the trace that finds it has missed one start."""
        return len(self._visits[position]) + (not self._planner.hints.loops)

    @property
    def has_pinned_a_count(self) -> bool:
        return self._most_pins() > 0

    def review(self, hints: Hints, has_joined: bool, is_over: bool) -> Hints:
        """Return the hints with the counts that this trace has found, and without loops whose passes are not alike."""
        self._earlier.update({at: visits for at, visits in self._visits.items() if at not in self._earlier})
        passes = max(map(self._passes, self._starts), default=0)
        to_come = 0 if is_over else max(self._to_come.values(), default=0)
        starts = self._starts if passes + to_come >= _FEWEST_PASSES else {}
        traced_with = self._planner.hints
        found = {at: self._counts_at(at) for at in starts if not self._folds_with_an_inner_loop(at)}
        is_folded = traced_with.loops and has_joined and self._most_pins() < _FEWEST_PASSES
        has_counts = any(found.values()) and not found.items() <= traced_with.counts.items()
        if has_counts or (starts and not self._batches <= traced_with.batches):
            loops, counts = hints.loops.union(starts.values(), self._outer.values()), {**hints.counts, **found}
            hints = hints._replace(loops=loops, counts=counts, batches=hints.batches | self._batches, folds=True)
        elif starts and not is_folded and (is_over or passes > _MOST_PASSES):
            others = {at: places for at, places in hints.counts.items() if at not in starts}
            hints = hints._replace(folds=False, loops=frozenset(), batches=frozenset(), counts=others)
        if is_over and hints.crowded is not None:
            hints = self._review_crowds(hints, hints.crowded, has_joined)
        if (at := self._parting) and self._is_out_of_step is None:
            self._is_out_of_step = len(self._visits[at]) != len(self._earlier[at]) if is_over else None
        if self._is_out_of_step and self._counts_at(at):
            hints = hints._replace(counts={**hints.counts, at: self._counts_at(at)})
        return hints

    def _folds_with_an_inner_loop(self, position: Hashable) -> bool:
        hints = self._planner.hints
        is_new = bool(hints.loops) and position not in hints.counts
        return is_new and position in self._outer and self._passes(position) < _FEWEST_PASSES

    def _review_crowds(self, hints: Hints, crowded: frozenset[Hashable], has_joined: bool) -> Hints:
        """Fold a loop whose passes keep taking side exits, and unfold it if its passes turn out not to be alike."""
        is_unrolled = not has_joined and any(len(self._visits.get(at, ())) > _MOST_PASSES for at in crowded)
        if crowded and (is_unrolled or self.has_pinned_a_count):
            counts = {at: places for at, places in hints.counts.items() if at not in crowded}
            return hints._replace(crowded=None, counts=counts)
        if (at := self._parting) is None or at in hints.counts:
            return hints
        self._partings[at] += 1
        assert self._planner.script is not None
        # On average, an exit comes half as late as the latest. A folded loop replays more slowly, so it must be needed.
        to_come = (len(self._earlier[at]) - self._partings[at]) * prices.of_a_trace(0, self._planner.script.made, 0, 0)
        if self._partings[at] < _CROWD or to_come / 2 < MOST_DEBT:
            return hints
        return hints._replace(crowded=crowded | {at}, counts={**hints.counts, at: self._counts_at(at)})

    def _counts_at(self, position: Hashable) -> frozenset[Hashable]:
        held = {item for visit in (*self._earlier[position], *self._visits[position]) for item in visit.items()}
        differing = (place for place, values in Counter(place for place, _ in held).items() if values > 1)
        return frozenset(differing).union(self._sure[position], self._planner.hints.counts.get(position, ()))

    def _most_pins(self) -> int:
        """Return how often the worst line has required the value of a count, as each value costs a path."""
        assert self._planner.script is not None
        counted = self._planner.script.counted
        pins = (branch for branch in self._planner.script.required if not counted.isdisjoint(branch.varies_with))
        return max(Counter(branch.site.line for branch in pins).values(), default=0)

    def _make_variables(self, counts: list[_Count]) -> None:
        """Give each place a variable of its own, as two may hold the same number in one pass and not in the next."""
        seen = set[int]()
        for count in counts:
            is_iterator = type(count.value) is RANGE_ITERATOR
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

    def _in_frame(self, link: Running, name: tuple[int, ...], depth: int = 1) -> Iterator[_Count]:
        for slot in link.slots():
            value, place = slot.get(), (*name, slot.number)
            if type(value) is Cursor and value.index is not None and not value.is_folded:
                yield _Count(place, value.index, functools.partial(setattr, value, "index"))
            elif type(value) in NUMBERS or (type(value) is RANGE_ITERATOR and slot.number in link.stack):
                yield _Count(place, value, slot.replace)
            elif id(value) in self._access.known:
                continue
            elif type(value) is types.CellType and type(number := places.get(value, "cell_contents")) in NUMBERS:
                yield _Count(place, number, functools.partial(setattr, value, "cell_contents"))
            elif depth <= _DEEPEST_GENERATOR:
                for at, inner in enumerate(batches.drawn_from(value)):
                    if self._is_own_generator(inner):
                        yield from self._in_frame(suspended(inner), (*place, at), depth + 1)

    def _store(self, place: places.Place, value: object) -> None:
        places.put(place.holder, place.key, value)
        self._access.expected.note_store(place, value)

    def _number(self, value: Any) -> Hashable:
        if (variable := self._access.variables.live.get(id(value))) is not None:
            return variable.ref and self._ref_numbers.of(variable.ref)
        return repr(value.__reduce__()[1:] if type(value) is RANGE_ITERATOR else value)

    def _make_variable(self, count: _Count, is_shared: bool = False) -> None:
        script, variables, value = self._planner.script, self._access.variables, count.value
        assert script is not None
        if type(value) is RANGE_ITERATOR:
            reduced: Any = value.__reduce__()
            count.put(cursor := Cursor(self._planner, reduced[1][0][reduced[2] or 0 :], 0))
            self._make_variable(_Count(count.place, 0, functools.partial(setattr, cursor, "index")))
        elif (old := variables.live.get(id(value))) is None or old.ref is not None or is_shared:
            count.put(script.count(value))
