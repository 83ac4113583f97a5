"""Lets paths meet. Just before each decision the step's state is compared with those that a plan has seen there.

An equal state has the same future, so the trace's path ends with a jump to it. That is what keeps independent branches
from multiplying, and what folds a loop.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

from graphcap import _torch
from graphcap._cpython.liveness import Running
from graphcap._guards.refs import Ref
from graphcap._ir.statements import Join, Moves, Point, Way
from graphcap._trace.access import Access
from graphcap._trace.sizes import FreeDims
from graphcap._trace.takeover.fingerprints import ByIdentity, Fingerprint, RefNumbers, UnknownState
from graphcap._trace.takeover.loops import Loops, Position, Visits
from graphcap._trace.takeover.pile_uses import PilePlanner
from graphcap._warp.runtime import process_state

_MOST_POINTS = 4096


class JoinTable(NamedTuple):
    """The traces of one plan share this, so that each can join the paths of the others."""

    points: dict[Hashable, tuple[int, int, Join]]
    """This maps a state to the number of a path, and to the index and the statement of its join."""
    ref_numbers: dict[Hashable, int]
    iterators: dict[int, object]
    unplaced: set[str]
    """A trace has had no use for the arrays with these labels, and so guards them by their layouts alone."""
    visits: Visits
    partings: Counter[Hashable]
    """So many side exits have been taken at each position."""
    free_dims: FreeDims | None
    """This is None if the plan is for one set of sizes alone."""


class Joins:
    def __init__(self, access: Access, planner: PilePlanner, shared: JoinTable, path: int) -> None:
        """``path`` is the number that this trace's path will have in its plan."""
        self._access, self._planner, self.shared, self._path = access, planner, shared, path
        self.ref_numbers, access.iterators = RefNumbers(access, shared.ref_numbers), shared.iterators
        self.points: dict[Hashable, tuple[int, int, Join]] = {}
        self.cut: tuple[int, Way] | None = None
        """The path ends at this statement, and goes on by this way."""
        self.on_surplus: Callable[[], None] = lambda: None
        """This is called where the rest of the call has nothing to add to the trace."""
        self.any, self._handled = False, sys.exception()
        self._loops = Loops(access, planner, self.ref_numbers, shared.visits, shared.partings)
        assert planner.script is not None
        self._script = script = planner.script
        script.kept_whole, script.written_containers = planner.hints.batches, access.written_containers
        access.sequences.refuse_use, access.before_a_change = script.refuse_use, self._before_a_change
        access.on_identity = script.note_identity

    def _before_a_change(self, ref: Ref) -> None:
        if self._access.variables.borrowed and self._planner.may_add_statements():
            self._script.keep_batches_apart_from(ref)

    def begin_pass(self, chain: Sequence[Running]) -> None:
        """Note that a loop which runs backward passes begins a pass. Paths may join here once its counts are known."""
        position = self._loops.visit(chain, begins_pass=True)
        if position in self._planner.hints.counts:
            self._join(position, chain)
        self._loops.start_tally()
        if self.cut is None and self._loops.has_seen_enough(position):
            self._review()
            if self._planner.next_hints != self._planner.hints:
                self.on_surplus()

    def arrive(self, chain: Sequence[Running]) -> None:
        """Note that a decision comes next. ``chain`` has the step's frames, innermost first."""
        self._join(self._loops.visit(chain, begins_pass=False), chain)

    def end(self) -> None:
        """Leave hints for the next trace, now that this one is over."""
        self._script.check_borrowed(self._access.addressed)
        self._review(is_over=True)

    def end_untraced(self) -> None:
        """The body has returned, after this trace was given up for the sake of the next."""
        self._planner.next_hints = self._loops.with_later_counts(self._planner.next_hints)

    def _review(self, is_over: bool = False) -> None:
        planner = self._planner
        assert planner.script is not None
        if planner.script.is_open:
            has_joined = self.cut is not None or self._path > 0
            planner.next_hints = self._loops.review(planner.next_hints, has_joined, is_over)
            if has_joined and planner.has_guarded_a_getter and self._loops.has_looped:  # it may be polling that
                planner.next_hints = planner.next_hints._replace(calls_getters=True)

    def _join(self, position: Position, chain: Sequence[Running]) -> None:
        script, self.any = self._planner.script, True
        assert script is not None
        script.check_borrowed(self._access.addressed)
        if (index := script.join(position)) is None:
            return
        if self.cut is None and len(self.points) <= _MOST_POINTS and not script.holds_a_fixed_view:
            self._compare(position, chain, index)
        # The path needs the blocks of the temporaries, which would leave with their arrays.
        if self.cut is not None and not script.recorder.arena.is_in_use and not self._loops.has_pinned_a_count:
            self.on_surplus()

    def _compare(self, position: Position, chain: Sequence[Running], index: int) -> None:
        script = self._planner.script
        assert script is not None
        fingerprint = Fingerprint(
            self._access, self.ref_numbers, script.statements[index].progress.temporaries, script.loans
        )
        try:
            state = (
                position,
                tuple(map(fingerprint.of_frame, chain)),
                fingerprint.writes(),
                self._around(fingerprint),
            )
        except (UnknownState, RecursionError):
            return
        slots = [(variable.index, variable.varies_with) for variable in fingerprint.variables]
        temporaries = list(fingerprint.temporaries), script.recorder.arena.allocations
        point = Point(position, state, slots, *temporaries, self._access.variables.steps, self._loops.tally())
        script.amend(index, point=point)
        script.keep_only(point)
        self._meet(cast(Join, script.statements[index]), index)

    def _meet(self, statement: Join, index: int) -> None:
        point = statement.point
        found = self.points.get(point.state) or self.shared.points.get(point.state)
        if found is not None and (moves := _moves(statement, found[2])) is not None:
            self.cut = index, Way(*found[:2], moves)
            self._loops.note_join(found[2].point.visits)
        else:
            self.points[point.state] = self._path, index, statement

    def _around(self, fingerprint: Fingerprint) -> Hashable:
        """Describe the rest of what the step can see, and all that decides which statements the tracer makes of it."""
        access, planner, labels = self._access, self._planner, self._access.variables.labels
        fixed = frozenset(
            ref.label
            for ref in (access.inputs.refs if labels else ())
            if not ref.varies and (ref.label in labels or (ref.is_copy and any(ref.label in one for one in labels)))
        )
        device, tape, *streams = process_state()
        if tape is not None or sys.exception() is not self._handled:  # it would be raised again, or be a context
            raise UnknownState
        of_torch = repr(_torch.modes.state_and_stream()) if _torch.usable() else None
        of_warp = device, *map(ByIdentity, streams)
        events = frozenset(fingerprint.of(event) for event in planner.recorded_events if id(event) in access.known)
        kept = tuple(map(fingerprint.of, planner.kept.functions))
        return labels, fixed, of_torch, of_warp, events, kept, planner.is_on_cpu, access.locks_held


def _moves(ours: Join, theirs: Join) -> Moves | None:
    """Return None if to copy one temporary across would overwrite another."""
    temporaries = dict(zip(ours.point.temporaries, theirs.point.temporaries, strict=True))
    pairs = [(ours.progress.temporaries[old], theirs.progress.temporaries[new]) for old, new in temporaries.items()]
    if not {old for old, _ in pairs}.isdisjoint(new for old, new in pairs if old != new):
        return None
    slots = zip(ours.point.slots, theirs.point.slots, strict=True)
    return Moves({old: new for (old, _), (new, _) in slots}, temporaries)
