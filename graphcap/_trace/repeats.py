"""A function that the step calls again, with the same arguments and on the same state, need not be traced again.

It will read what it read before, so the guard covers it already, and it will store what it stored before. It still
runs, and its work is recorded.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._cpython.bytecode import RESUMABLE
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._guards.places import Place
from graphcap._trace.access import NEW_ARRAY, Access, Store
from graphcap._trace.variables.script import Script
from graphcap._warp.config import noisy_option
from graphcap._warp.runtime import process_state, runtime

_FEWEST_READS = 24
"""A shorter call is quicker to trace than to look up."""
_MOST_STATES = 4
_FIXED = (Kind.VALUE, Kind.CONSTANT)

Stores = dict[tuple[int, Any], tuple[Place, object]]
"""This maps the identity of a place to the place and what a call left there."""


class _NotComparable(Exception):
    """An object is one of this call's own, so nothing tells whether it is as it was."""


class _OpenCall(NamedTuple):
    function: Any
    arguments: list[Any]
    first_read: int
    first_store: int
    progress: Hashable
    unrebuildable: int


class _CachedCall(NamedTuple):
    reads: frozenset[object]
    state: object
    """This is the state at the start of the call."""
    overwrites: Stores
    """The call wrote these places before it could have read them, so what they held does not matter."""
    updates: Stores
    gives_container: bool


class Repeats:
    def __init__(self, access: Access, script: Script | None, returns_to_c: Callable[[FrameType], bool]) -> None:
        self._access, self._script, self._returns_to_c = access, script, returns_to_c
        self._begun: dict[int, _OpenCall] = {}
        self._done: dict[int, dict[Hashable, list[_CachedCall]]] = {}
        self._entered: dict[int, int] = {}
        self._misses: Counter[int] = Counter()
        """This counts each function's calls that were noted since its last repeat. Each raises the bar for the next."""

    def _progress(self) -> Hashable:
        """Return a value that changes with all that an untraced call would leave out."""
        access, variables = self._access, self._access.variables
        statements = self._script and len(self._script.statements)
        return access.uncacheable_effects, variables.steps, len(variables.pinned), statements

    def _unrebuildable(self) -> int:
        return self._access.unrebuildable + len(self._access.new_classes)

    def begin(self, frame: FrameType, function: FunctionType, arguments: list[Any]) -> bool:
        """A function starts in this frame. Return True if the call is a repeat."""
        access = self._access
        self.forget(frame)
        if id(function) not in access.known or function.__code__.co_flags & RESUMABLE:
            return False
        for value in arguments:
            if id(value) not in access.known and type(value) not in (tuple, dict) and kind_of(value) not in _FIXED:
                return False
        if (done := self._earlier(function, arguments)) and not (done.gives_container and self._returns_to_c(frame)):
            for place, value in done.overwrites.values():
                access.write(place, value)
            access.log += done.reads
            for place, value in done.updates.values():
                access.write(place, value)
            self._misses[id(function)] = 0
            return True
        if function.__code__.co_flags & inspect.CO_VARKEYWORDS:
            arguments = [*arguments[:-1], dict(arguments[-1])]
        counts = len(access.log), len(access.stores), self._progress(), self._unrebuildable()
        self._begun[id(frame)] = _OpenCall(function, arguments, *counts)
        return False

    def _earlier(self, function: FunctionType, arguments: list[Any]) -> _CachedCall | None:
        if (calls := self._done.get(id(function))) is None:
            return None
        try:
            alike = calls.get(self._key(function, arguments), ())
            done = next((done for done in alike if done.state == self._state(done.reads, done.overwrites, {})), None)
        except _NotComparable:
            return None
        olds = (places.get(place.holder, place.key) for place, _ in (done.overwrites.values() if done else ()))
        return done if all(map(self._access.is_storable, olds)) else None

    def enter(self, frame: FrameType) -> None:
        """graphcap calls the user's code, which is traced even within a repeat."""
        self.forget(frame)
        self._entered[id(frame)] = len(self._access.stores)

    def forget(self, frame: FrameType) -> None:
        self._begun.pop(id(frame), None)

    def end(self, frame: FrameType, result: object) -> None:
        begun, access = self._begun.pop(id(frame), None), self._access
        if self._entered and self._entered.pop(id(frame), len(access.stores)) != len(access.stores):
            access.uncacheable_effects += 1  # in a repeat, these stores would be seen out of order with the others
        if begun is None or len(access.log) - begun.first_read < _FEWEST_READS + self._misses[id(begun.function)]:
            return
        if begun.progress != self._progress() or (kind := kind_of(result)) is Kind.OPAQUE:
            return
        # A new object may hold what cannot be made again. It can leave the call as its result, on a tape or in a store.
        keeps_all = (kind is Kind.VALUE or id(result) in access.known) and runtime().tape is None
        if begun.unrebuildable != self._unrebuildable() and not (keeps_all and len(access.stores) == begun.first_store):
            return
        reads = frozenset(access.log[begun.first_read :])
        firsts = {store.place.identity: store for store in reversed(access.stores[begun.first_store :])}
        overwrites, updates = Stores(), Stores()
        for at, (place, _, logged_at) in firsts.items():
            is_unread = at[0] not in reads and access.log.index(access.log[logged_at], begun.first_read) == logged_at
            value = access.lasting(places.get(place.holder, place.key))
            (overwrites if is_unread and not access.journals else updates)[at] = place, value
        if any(access.variables.holds_any(value) for _, value in (*overwrites.values(), *updates.values())):
            return
        try:
            key, state = self._key(begun.function, begun.arguments), self._state(reads, overwrites, firsts)
        except _NotComparable:
            return
        alike = self._done.setdefault(id(begun.function), {}).setdefault(key, [])
        alike[:] = _CachedCall(reads, state, overwrites, updates, kind in CONTAINERS), *alike[: _MOST_STATES - 1]
        self._misses[id(begun.function)] += 1

    def _key(self, function: FunctionType, arguments: list[Any]) -> Hashable:
        if function.__code__.co_flags & inspect.CO_VARKEYWORDS:
            arguments = [*arguments[:-1], tuple(arguments[-1].items())]
        return tuple(map(self._token, arguments))

    def _token(self, value: Any) -> Hashable:
        if value is NEW_ARRAY or self._access.variables.holds_any(value):
            raise _NotComparable
        if id(value) in self._access.known or value is places.MISSING:
            return id(value)
        if type(value) is tuple:
            return tuple(map(self._token, value))
        if kind_of(value) is Kind.VALUE:
            return id(type(value)), value if type(value) in (int, str) else repr(value)
        if kind_of(value) is Kind.CONSTANT:
            return id(self._access.inputs.root(value, type(value).__name__).value)  # which keeps the id valid
        raise _NotComparable

    def _state(self, reads: frozenset[object], overwrites: Stores, later: dict[tuple[int, Any], Store]) -> object:
        """Return what the step had done to anything that these reads may have met, before the ``later`` stores."""
        access = self._access
        written = access.written_among(reads)
        if written is None or not reads.isdisjoint(part for at in access.varied for part in at):
            raise _NotComparable
        held = [
            (at, self._token(later[at].old if at in later else places.get(place.holder, place.key)))
            for place in written
            if (at := place.identity) not in overwrites
        ]
        tape = runtime().tape  # to hold it would keep its arrays alive, and a call that looks at it has read its place
        of_warp = [item is not tape and item for item in process_state()], tape and id(tape) in access.known
        of_torch = _torch.usable() and _torch.modes.state_and_stream()
        return held, access.unplaced_writes, bool(access.journals), access.locks_held, of_warp, noisy_option(), of_torch
