"""Lets the rerun after a side exit read what the replay read, though another thread or a handler has written since.

Up to the exit, the body must take the way that the replay took. So each trace lists what it reads, and a rerun is
handed that in place of what is there now. Such a rerun finishes its call, and leaves no path behind.
"""

import collections
import copy
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from graphcap._cpython.stack import Stack
from graphcap._guards import places
from graphcap._guards.kinds import Kind, is_hashable, kind_of
from graphcap._guards.places import MISSING, Place
from graphcap._guards.refs import Ref
from graphcap._trace.access import Access
from graphcap._trace.journal import same_items, unchanged
from graphcap._trace.takeover.fingerprints import RefNumbers
from graphcap._trace.variables.log import Log
from graphcap._trace.variables.script import Script

Readings = Mapping[Hashable, object]
"""This is keyed by the number of an owner's ref and a key. A ``Ref`` stands for a value that the guard gives."""

_ITSELF, _AS_TRACED = object(), object()
"""These keys stand for a container, and for the trace's copy of it or its length."""
_CONTAINERS = frozenset(map(id, (list, dict, set, collections.deque, collections.defaultdict, collections.OrderedDict)))
_READERS = frozenset(map(id, (len, all, any, sum, min, max, bool, list, tuple, sorted, enumerate, zip)))
_MOST_ITEMS = _MOST_OBJECTS = 64
"""A trace copies no longer container, and a guard hands on no more objects."""
_MOST_ITEMS_AT_START = 4096


class _ConcurrentWrite(NamedTuple):
    place: Place
    old: Any
    new: Any
    is_a_count: bool


class Recall:
    def __init__(self, access: Access, ref_numbers: RefNumbers, script: Script, log: Log | None) -> None:
        self._access, self._ref_numbers, self._script = access, ref_numbers, script
        self._log = log if log is not None and log.has_other_writers else None
        self._first: dict[tuple[int, Any], tuple[Ref, object]] = {}
        self._objects = 0
        self._concurrent_writes: dict[tuple[int, Any], _ConcurrentWrite] = {}
        states = self._log.states.values() if self._log else ()
        readings = (item for state in states for item in state.readings.items())
        containers: list[Any] = [value for key, value in readings if type(key) is tuple and key[1] is _ITSELF]
        self._at_start = {id(item): copy.copy(item) for item in containers if len(item) <= _MOST_ITEMS_AT_START}
        script.on_arrival = self._arrive

    def readings(self) -> Readings:
        return {(self._ref_numbers.of(owner), key): value for (_, key), (owner, value) in self._first.items()}

    def before(self, frame: FrameType, stack: Stack, new_refs: list[Ref]) -> Callable[[], None] | None:
        """An instruction has been accounted for, with these refs, and is about to run. Return what to do after it."""
        if any(ref.is_ignored for ref in new_refs):
            return None
        log = self._log if self._script.is_catching_up else None
        place, expected = self._place_read_by(frame, stack), MISSING
        if place is not None and (owner := self._access.known.get(id(place.owner))) is not None:
            expected = self._value(place, owner, new_refs, log, stack.instruction.loads_a_counter)
        for depth in _depths_read(stack):
            if id(type(stack.peek(depth))) in _CONTAINERS:
                self._container(stack, depth, bool(new_refs), log)
        return None if expected is MISSING else functools.partial(stack.replace_result, expected)

    def _place_read_by(self, frame: FrameType, stack: Stack) -> Place | None:
        family, name = stack.instruction.family.name, stack.instruction.name
        if family == "load_global":
            return Place(frame.f_globals, frame.f_globals, name, False)
        if family == "load_cell":
            return places.slot(stack.cell(), "cell_contents")
        if family == "load_attribute":
            return self._attribute(stack.peek(), name)
        if family == "load_item":
            return _item(stack.peek(1), stack.peek())
        if family == "call":
            callee, args, _ = stack.call()
            if callee is getattr and len(args) > 1 and type(args[1]) is str:
                return self._attribute(args[0], args[1])
            if callee is dict.get and len(args) > 1:
                return _item(args[0], args[1])
        return None

    def _attribute(self, owner: Any, name: str) -> Place | None:
        cls = type(owner)
        if issubclass(cls, type):
            return Place(owner, owner, name, True)
        if kind_of(owner) not in (Kind.OBJECT, Kind.CONSTANT) or places.is_overridden(cls, "__getattribute__"):
            return None
        return self._access.attribute_places.get((id(owner), name))

    def _value(self, place: Place, owner: Ref, new_refs: list[Ref], log: Log | None, is_a_count: bool) -> Any:
        """Return what the step is to get from a place. ``MISSING`` leaves that to Python."""
        if (now := self._held_by(place)) is MISSING:
            return MISSING
        readers = (ref for ref in new_refs if ref.place is not None and (ref.varies or ref.value is now))
        if (reader := next(readers, None)) is None:  # no check is about it, or that has been noted before
            pass
        elif _is_plain(now):
            self._first.setdefault((id(place.owner), place.key), (owner, reader if reader.varies else now))
        elif kind_of(now) is Kind.OBJECT:
            self._hand_on(owner, place.key, reader)
        old = MISSING if log is None else log.readings.get((self._ref_numbers.of(owner), place.key), MISSING)
        if old is MISSING or unchanged(old, now):
            return MISSING if old is MISSING else now
        source, needs, self._script.changed_meanwhile = self._access.source_of(place)
        self._concurrent_writes[place.identity] = _ConcurrentWrite(place, old, now, is_a_count)
        if kind_of(old) is Kind.OBJECT and id(old) not in self._access.known:
            self._access.inputs.learn(old, source, needs, self._script.changed_meanwhile)
        return self._like(old, now)

    def _hand_on(self, owner: Ref, key: object, ref: Ref) -> None:
        if self._objects < _MOST_OBJECTS:
            self._first[id(owner.value), key], self._objects = (owner, ref), self._objects + 1

    def _held_by(self, place: Place) -> object:
        """Return what the place holds, or ``MISSING`` if the step has written it or Python would compute it."""
        access, (owner, holder, key, is_attribute) = self._access, place
        if place.identity in access.written or id(holder) in access.mutated or access.unplaced_writes:
            return MISSING
        if (value := places.get(holder, key)) is MISSING and is_attribute:
            value = places.lookup(owner if isinstance(owner, type) else type(owner), key)
        return MISSING if is_attribute and hasattr(type(value), "__get__") else value

    def _like(self, old: Any, now: Any) -> object:
        """Return the old value, as the variable that the new one has been made."""
        variables = self._access.variables
        if type(old) is tuple and type(now) is tuple and len(old) == len(now) and variables.holds_any(now):
            return tuple(map(self._like, old, now))
        variable = variables.live.get(id(now))
        return old if variable is None or type(old) is not type(now) else variables.add(variable, old)

    def _container(self, stack: Stack, depth: int, is_new: bool, log: Log | None) -> None:
        container, access = stack.peek(depth), self._access
        if (ref := access.known.get(id(container))) is None or id(container) in access.inputs.before:
            return
        if is_new and (id(container), _AS_TRACED) not in self._first:
            is_plain = len(container) <= _MOST_ITEMS and all(map(_is_plain, places.snapshot(container)))
            self._first[id(container), _AS_TRACED] = ref, copy.copy(container) if is_plain else len(container)
            self._hand_on(ref, _ITSELF, ref)
        if log is None:
            return
        old = self._at_start.get(id(container))
        # The trace's copy agrees with what the replay saw in all that the step reads, but for variables.
        traced: Any = log.readings.get((self._ref_numbers.of(ref), _AS_TRACED)) if log.is_stale else None
        if type(traced) is not int:
            old = old if traced is None else traced
        elif _takes_a_length(stack) and len(container) > traced and type(container) in (list, collections.deque):
            old = list(itertools.islice(container, traced))  # other threads mostly add items at the end
        if old is not None and (type(old) is not type(container) or not _are_alike(old, container)):
            self._script.changed_meanwhile = ref.label
            stack.replace(depth, copy.copy(old))

    def _arrive(self) -> None:
        """The step's stores came before the other's write, though the rerun has made them after it."""
        self._at_start = {}
        for identity, (place, old, new, is_a_count) in self._concurrent_writes.items():
            if identity in self._access.written:
                ours = places.get(place.holder, place.key)
                is_sum = is_a_count and type(old) is type(new) is type(ours)
                places.put(place.holder, place.key, new + (ours - old) if is_sum else new)


def _are_alike(old: Any, now: Any) -> bool:
    if type(now) is set:  # whose copy may have another order
        return set(map(id, old)) == set(map(id, now))
    return same_items(places.snapshot(old), places.snapshot(now))


def _takes_a_length(stack: Stack) -> bool:
    family = stack.instruction.family.name
    return stack.callee() is len if family == "call" else family in ("truth", "get_iterator")


def _is_plain(value: object) -> bool:
    is_data = kind_of(value) is Kind.CONSTANT and not callable(value) and not isinstance(value, types.ModuleType)
    return is_data or kind_of(value) is Kind.VALUE


def _depths_read(stack: Stack) -> list[int]:
    """Return the depths of the operands that may be containers which the instruction reads and uses up."""
    instruction, family = stack.instruction, stack.instruction.family.name
    if family == "call":
        is_reader = id(stack.callee()) in _READERS or type(stack.callee()) is types.MethodDescriptorType
        return stack.depths()[1:] if is_reader else []
    if instruction.loads_a_counter or instruction.keeps_operand:  # the step would go on with the copy
        return []
    if family in ("load_attribute", "load_global", "load_cell"):
        return []
    return [1] if family == "load_item" else [0]


def _item(container: Any, key: object) -> Place | None:
    is_plain = type(container) is dict and kind_of(key) is Kind.VALUE and is_hashable(key)
    return Place(container, container, key, False) if is_plain else None
