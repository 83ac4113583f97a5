"""A function that the step calls again, with the same arguments and on the same state, need not be traced again.

It will read what it read before, so the guard covers it already. It still runs, and its work is recorded.
"""

import inspect
from collections.abc import Hashable
from types import FunctionType
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._cpython.bytecode import RESUMABLE
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, contents, kind_of
from graphcap._trace.access import Access
from graphcap._variables.script import Script
from graphcap._warp.config import noisy_option
from graphcap._warp.runtime import process_state, runtime

_FEWEST_READS = 12
"""A shorter call is quicker to trace than to look up."""


class _Unlike(Exception):
    """An object is one of this call's own, so nothing tells whether it is as it was."""


class _Begun(NamedTuple):
    function: Any
    arguments: list[Any]
    first_read: int
    progress: Hashable
    oddities: int


class _Done(NamedTuple):
    reads: frozenset[object]
    state: object


class Repeats:
    def __init__(self, access: Access, script: Script | None) -> None:
        self._access, self._script = access, script
        self._begun: dict[int, _Begun] = {}
        self._done: dict[int, dict[Hashable, _Done]] = {}

    def _progress(self) -> Hashable:
        """It changes with all that an untraced call would leave out."""
        access, variables = self._access, self._access.variables
        return access.upsets, variables.steps, len(variables.pinned), self._script and len(self._script.statements)

    def _oddities(self) -> int:
        return self._access.oddities + len(self._access.new_classes)

    def begin(self, base: int, function: FunctionType, arguments: list[Any]) -> bool:
        """A function starts in the frame with this base. True if it is a repeat."""
        access = self._access
        self.forget(base)
        if id(function) not in access.known or function.__code__.co_flags & RESUMABLE:
            return False
        try:
            earlier = self._done.get(id(function))
            done = earlier and earlier.get(self._key(function, arguments))
            if done and done.state == self._state(done.reads):
                access.log += done.reads
                return True
        except _Unlike:
            return False
        if all(id(value) in access.known or type(value) in (tuple, dict) or _is_fixed(value) for value in arguments):
            given = [
                dict(value) if type(value) is dict and id(value) not in access.known else value for value in arguments
            ]
            self._begun[base] = _Begun(function, given, len(access.log), self._progress(), self._oddities())
        return False

    def forget(self, base: int) -> None:
        self._begun.pop(base, None)

    def end(self, base: int, result: object) -> None:
        begun, access = self._begun.pop(base, None), self._access
        if begun is None or len(access.log) - begun.first_read < _FEWEST_READS:
            return
        # C code may look into a container that it is given back, and an object may hold what cannot be made again.
        is_plain = kind_of(result) not in (*CONTAINERS, Kind.OPAQUE) and begun.oddities == self._oddities()
        if (
            begun.progress == self._progress()
            and runtime().tape is None
            and (is_plain or kind_of(result) is Kind.VALUE)
        ):
            reads = frozenset(access.log[begun.first_read :])
            try:
                key, done = self._key(begun.function, begun.arguments), _Done(reads, self._state(reads))
            except _Unlike:
                return
            self._done.setdefault(id(begun.function), {})[key] = done

    def _key(self, function: FunctionType, arguments: list[Any]) -> Hashable:
        if function.__code__.co_flags & inspect.CO_VARKEYWORDS:
            arguments = [*arguments[:-1], tuple(arguments[-1].items())]
        return tuple(map(self._token, arguments))

    def _token(self, value: Any) -> Hashable:
        if self._access.variables.holds_any(value):
            raise _Unlike
        if type(value) is tuple and id(value) not in self._access.known:
            return tuple(map(self._token, value))
        if kind_of(value) is Kind.VALUE:
            return id(type(value)), value if type(value) in (int, str) else repr(value)
        if id(value) in self._access.known or value is places.MISSING:
            return id(value)
        if kind_of(value) is Kind.CONSTANT:
            return id(self._access.inputs.root(value, type(value).__name__).value)  # which keeps the id valid
        raise _Unlike

    def _state(self, reads: frozenset[object]) -> object:
        """What the step has done so far to anything that these reads may have met."""
        access = self._access
        if not reads.isdisjoint(
            (*access.mutated, *access.sequences.edits, *(part for at in access.varied for part in at))
        ):
            raise _Unlike
        edited = (ref.value for ref in access.mutated.values() if ref.kind is Kind.MAPPING)
        keys = (key for mapping in edited for key in (*contents(mapping), *access.inputs.before[id(mapping)]))
        if any(type(key) is str and key in reads for key in keys):  # it may be an object's __dict__
            raise _Unlike
        met = (place for (holder, key), place in access.written.items() if holder in reads or key in reads)
        held = [(place.identity, self._token(places.get(place.holder, place.key))) for place in met]
        of_torch = _torch.usable() and _torch.modes.state_and_stream()
        return held, access.unplaced_writes, bool(access.journals), process_state(), noisy_option(), of_torch


def _is_fixed(value: object) -> bool:
    return kind_of(value) in (Kind.VALUE, Kind.CONSTANT)
