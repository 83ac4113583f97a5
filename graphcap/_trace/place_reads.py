"""Guards a place when the step first reads it, or makes a variable of the changing number that it holds."""

import collections
import contextvars
import types
from collections.abc import Callable
from typing import Any

from graphcap._cpython.bytecode import Instruction, adds_to, table_of
from graphcap._guards import places
from graphcap._guards.inputs import Inputs, item_label
from graphcap._guards.kinds import Kind, is_native, is_numeric, kind_of
from graphcap._guards.places import MISSING, Place
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code
from graphcap._trace import held_numbers
from graphcap._trace.expected import ExpectedState
from graphcap._trace.journal import Journal
from graphcap._trace.observer import needs_python
from graphcap._trace.sequences import Sequences
from graphcap._trace.variables.variables import Variables
from graphcap._warp.hooks.library import library

_LOADS = ("load_attribute", "load_item", "load_global", "load_cell")
_GETTER = types.GetSetDescriptorType


class PlaceReads:
    def __init__(self, inputs: Inputs, variables: Variables) -> None:
        self.inputs, self.known, self.variables = inputs, inputs.known, variables
        self.journals: list[Journal] = []
        self.written: dict[tuple[int, Any], Place] = {}
        self.first_read: dict[tuple[int, Any], Any] = {}
        self.attribute_places: dict[tuple[int, str], Place] = {}
        """This says where the look-up of an attribute began, by the id of its owner and its name."""
        self.varied: set[tuple[int, Any]] = set()
        """These places held a variable when they were first read."""
        self.log: list[object] = []
        """This lists reads: an attribute or global by its name and its owner's ``~id``, a container or cell by id."""
        self.owners: collections.defaultdict[int, set[int]] = collections.defaultdict(set)
        """This maps a holder's id to the log's entries for its owners. Several objects may share a ``__dict__``."""
        self.on_read: Callable[[object], None] | None = None
        """While this is set, it is given each older value or container that is read."""
        self.sequences = Sequences(inputs, variables, self.varied)
        self.expected = ExpectedState()
        self._resolved: set[tuple[int, str]] = set()
        self._hooks: dict[int, tuple[bool, bool]] = {}
        """This tells by the id of an input's class whether it has ``__getattribute__`` and ``__getattr__``."""
        self._searched: set[int] = set()
        """The changing numbers in the containers with these ids are variables."""

    def read_place(self, place: Place) -> None:
        """Account for a read that goes by no name."""
        self.log.append(id(place.holder))
        self._read(place)

    def find_numbers_in(self, container: Any) -> None:
        """Make variables of the changing numbers in a list or a dict that the step has just come upon."""
        if not self.variables.labels or type(container) not in (list, dict) or id(container) in self._searched:
            return
        ref, inputs = self.known.get(id(container)), self.inputs
        if ref is None or id(container) in inputs.whole or id(container) in inputs.before:
            return
        self._searched.add(id(container))
        for key in held_numbers.changing_in(ref, self.variables.labels):
            if type(container) is list:
                self.sequences.read_changing(ref, key)
            elif (place := Place(container, container, key, False)).identity not in self.first_read:
                self._make_variable(place, container[key], is_changing=True)
                self.expected.note_read(place, container[key])

    def _running(self) -> Instruction | None:
        return None if (frame := self.inputs.frame) is None else table_of(frame.f_code)[frame.f_lasti]

    def _is_loading(self) -> bool:
        """Return whether the running instruction only puts what it reads on the stack."""
        return (instruction := self._running()) is not None and instruction.family.name in _LOADS

    def _loads_a_counter(self) -> bool:
        """Return whether the running instruction loads a number to which the code adds, outside a conditional body."""
        return not self.journals and (instruction := self._running()) is not None and instruction.loads_a_counter

    def is_in_warp(self) -> bool:
        """Return whether the running instruction is Warp's own, or that of ctypes on its behalf."""
        frame = self.inputs.frame
        while frame is not None and frame.f_globals.get("__name__") == "ctypes":
            frame = frame.f_back
        return frame is not None and str(frame.f_globals.get("__name__")).startswith("warp.")

    def _read(self, place: Place) -> None:
        """Guard a place when it is first read."""
        owner, holder, key, is_attribute = place
        identity = id(holder), key
        if self.on_read is not None:
            self.on_read(places.get(holder, key))
        self.owners[id(holder)].add(~id(owner))
        is_listed = id(holder) in self.inputs.whole and not (is_attribute and holder is owner)
        if identity not in self.first_read and identity not in self.written and not is_listed:
            value = places.get(holder, key)
            if value is library:  # the recorder hears its calls, and only Warp's own code is known not to keep it
                if not self.is_in_warp():
                    needs_python(Code.USES_LIBRARY)
                return
            if kind_of(value) is not Kind.VALUE or not is_numeric(value) or not self._make_variable(place, value):
                self.guard(place, value)
            self.expected.note_read(place, value)
            if type(value) in (list, dict) and self._is_loading():
                self.find_numbers_in(value)
        if is_attribute:
            self.attribute_places[id(owner), key] = place
        if is_attribute or self.known[id(owner)].label == "":
            self._resolved.add((id(owner), key))

    def _make_variable(self, place: Place, value: Any, is_changing: bool = False) -> bool:
        """The place gets an equal number that is an object of its own, which the step then reads."""
        is_writable = type(place.holder) in (dict, types.CellType) or (
            place.holder is place.owner
            and type(places.lookup(type(place.owner), place.key) if place.is_attribute else None)
            is types.MemberDescriptorType
            and not is_native(type(place.owner))
        )
        if not is_writable:
            return False
        is_counter = self._is_counter(place)
        made = self.variables.for_input(value, *self.source_of(place), is_counter, place.identity, is_changing)
        if made is not None:
            places.put(place.holder, place.key, made)
            self.first_read[place.identity] = made
            self.varied.add(place.identity)
        return made is not None

    def _is_counter(self, place: Place) -> bool:
        """Return whether the code adds to the number that is being read, right here or in a method of its owner."""
        if self.journals or self.inputs.frame is None:
            return False
        return self._loads_a_counter() or (place.is_attribute and adds_to(type(place.owner), place.key))

    def guard(self, place: Place, value: Any) -> None:
        self.first_read[identity := place.identity] = value
        source, needs, label = self.source_of(place, absent=value is MISSING)
        learnt = self.inputs.learn(value, source, needs, label, identity)
        learnt.is_volatile = isinstance(place.owner, type | contextvars.ContextVar)  # no dict shows their state

    def source_of(self, place: Place, absent: bool = False) -> tuple[str, list[Ref], str]:
        """Return source that reads a place, the refs that it needs, and its name for the user."""
        ref, scope = self.known[id(place.owner)], self.inputs.scope
        needs = [ref]
        if not place.is_attribute:
            key = self.inputs.key_source(place.key, needs)
            label = item_label(ref.label, place.key) if ref.label else str(place.key)
            label = ref.label if type(place.holder) is contextvars.ContextVar else label
            if type(place.holder) is dict:
                return (
                    f"{ref.name}.get({key}, {scope.constant(MISSING)})" if absent else f"{ref.name}[{key}]",
                    needs,
                    label,
                )
            if type(place.holder) is collections.defaultdict:  # as an optimiser's state is
                return f"{scope.constant(dict.get)}({ref.name}, {key}, {scope.constant(MISSING)})", needs, label
            return f"{scope.constant(places.get)}({ref.name}, {key})", needs, label
        label = ref.label if type(place.owner) is types.CellType else f"{ref.label}.{place.key}"
        if (hooks := self._hooks.get(id(cls := type(place.owner)))) is None:
            hooks = places.is_overridden(cls, "__getattribute__"), places.is_overridden(cls, "__getattr__")
            self._hooks[id(cls)] = hooks
        intercepted = hooks[0]
        # Were the attribute gone, a plain look-up would run the user's code inside the guard.
        has_fallback = hooks[1] or (
            place.holder is not place.owner and hasattr(type(places.lookup(cls, place.key)), "__get__")
        )
        if not absent and not intercepted and not has_fallback:
            return scope.attribute(ref.name, place.key), needs, label
        key = self.inputs.key_source(place.key, needs)
        if place.key == "__dict__" and not absent and type(field := places.lookup(cls, "__dict__")) is _GETTER:
            return f"{scope.constant(field)}.__get__({ref.name})", needs, label
        if place.holder is place.owner:
            return f"{scope.constant(places.get)}({ref.name}, {key})", needs, label
        holder = f"{scope.constant(places.instance_dict)}({ref.name})" if intercepted else f"{ref.name}.__dict__"
        return f"{holder}.get({key}, {scope.constant(MISSING)})", needs, label
