"""Keeps the states of one instance that have been captured, and notes the calls that fitted none of them."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcap._context.scopes import DEFAULT
from graphcap._guards.guards import Guarded, Miss, describe, shape_of, takes_size
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Cause
from graphcap._ir.listener import Call
from graphcap._ir.prices import Price
from graphcap._plan.capture import Trace
from graphcap._stage.modes import MissFacts, Mode
from graphcap._stage.pace import Pace
from graphcap._warp import warp_types

_USUAL = DEFAULT.variant


class State:
    """Pairs a guard with the plan or the cause that its trace has left."""

    __slots__ = """__weakref__ check hits mode next objection pace plan seconds tallied tallied_hits trace used
        variant""".split()

    def __init__(self, trace: Trace, variant: object, mode: Mode) -> None:
        """The trace was made under the scopes in ``variant``, and the calls that fit it are served in ``mode``."""
        self.trace, self.variant, self.mode = trace, variant, mode
        self.check, self.plan = trace.guard.check, trace.plan if mode is Mode.REPLAY else None
        self.hits = self.used = self.next = 0
        self.objection: Cause | None = None
        """This says why its plan is not being used for now."""
        self.pace, self.tallied = Pace(), Price()
        """The ledger has been told of replays with the ``tallied`` price."""
        self.tallied_hits = 0
        self.seconds: float | None = None
        """The latest of its replays that was timed has taken this long."""

    @property
    def is_quick(self) -> bool:
        """Tell whether a call that fits may go straight to its plan."""
        is_in_use = self.plan is not None and self.objection is None and not self.pace.is_on_trial
        return is_in_use and self.hits > 0 and self.variant == _USUAL

    @property
    def required_numbers(self) -> set[str]:
        """Return the labels of the numbers that must have certain values for the guard to hold."""
        return {label for about in self.trace.guard.about for label in about.numbers}

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {about.label: about.shape for about in self.trace.guard.about if about.shape is not None}

    def takes_the_sizes_of(self, other: "State") -> bool:
        """Tell whether it has free dimensions that the other has fixed, and takes all the shapes that this does."""
        ours, theirs = self.shapes, other.shapes
        pairs = [(ours[label], theirs[label]) for label in ours.keys() & theirs.keys() if ours[label] != theirs[label]]
        return bool(pairs) and all(len(own) == len(its) and all(map(takes_size, own, its)) for own, its in pairs)

    def give_way_to(self, others: Sequence["State"]) -> None:
        """Miss on the calls that fit one of these, whose graphs are made and are never the worse."""
        own, rivals = self.check, list(map(weakref.ref, others))

        def check(*call: Any) -> Any:
            for rival in rivals:
                if (other := rival()) is not None and other.plan is not None and type(other.check(*call)) is list:
                    return 0, MISSING
            return own(*call)

        self.check = check if rivals else own


class States:
    """The states remember which came after which, so that a step that alternates tries the right guard first."""

    def __init__(self) -> None:
        self.by_id: dict[int, State] = {}
        self.last: State | None = None
        self.expected: State | None = None
        """The next call tries this state, which has a plan, before anything else."""
        self.clock = 0

    def all(self) -> list[State]:
        return list(self.by_id.values())

    def find(self, variant: object, call: Call) -> tuple[State | None, Any]:
        """Return a state and what its guard found, or else None with the furthest check and the value that failed."""
        nearest, furthest = None, -1
        for state in reversed(self.by_id.values()):
            if state.variant == variant:
                found = state.check(*call)
                if type(found) is list:
                    return state, found
                if found[0] > furthest:
                    nearest, furthest = (state.trace.guard.about[found[0]], found[1]), found[0]
        return None, nearest

    def note_use(self, state: State) -> None:
        self.clock = state.used = self.clock + 1
        if self.last is not None:
            self.last.next = id(state)  # not a reference: a cycle would keep evicted graphs until a collection
        after = self.by_id.get(state.next)
        self.last, self.expected = state, after if after is not None and after.is_quick else None

    def lose_track(self) -> None:
        self.last = self.expected = None


class Misses:
    def __init__(self, memory: int) -> None:
        self.latest: deque[Miss] = deque(maxlen=16)
        self.in_a_row = 0
        self._tokens: deque[object] = deque(maxlen=memory)

    def note(self, about: Guarded, value: object, is_strict: bool) -> MissFacts:
        token = (about.label, _token(value))
        self.in_a_row = self.in_a_row + 1 if self._tokens and self._tokens[-1] == token else 0
        # A decision has only two outcomes, so that one of them comes back says little about the whole state.
        lately = self.in_a_row >= 4 if about.of_variable else token in self._tokens
        lately &= not (about.of_variable and value is MISSING)  # the guard's arithmetic has raised, and will again
        self._tokens.append(token)
        self.latest.append(Miss(about, describe(value), shape_of(value)))
        is_clock = about.kind is Kind.VALUE and _holds_a_float(value) and not is_strict
        is_count = about.of_variable and about.written and about.cls is not bool
        return MissFacts(lately, is_clock or is_count)


def _holds_a_float(value: object) -> bool:
    return any(map(_holds_a_float, value)) if type(value) is tuple else isinstance(value, float | np.floating)


class _Same:
    """Two of these are equal only for the very same live object, as an address alone may have been reused."""

    def __init__(self, value: Any) -> None:
        self.ref = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.ref() is other.ref() is not None


def _token(value: Any, depth: int = 0) -> Any:
    kind = kind_of(value)
    if kind is Kind.VALUE:
        return value
    if kind is Kind.BYTES:
        return warp_types.raw_value(value)
    if type(value) in (list, tuple, dict):
        return tuple(_token(item, depth + 1) for item in value) if len(value) <= 16 and depth < 3 else object()
    return _Same(value) if type(value).__weakrefoffset__ else type(value)
