"""Accounts for writes of attributes, items, globals and cells, as Python would resolve them."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import warp as wp

from graphcap._cpython.references import death_can_be_noticed, is_held_only_by
from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import (
    CONTAINERS,
    WRAPPERS,
    Kind,
    contents,
    is_hashable,
    is_native,
    kind_of,
    severity_of,
)
from graphcap._guards.places import MISSING, Place
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code, Severity
from graphcap._trace.expected import UNKNOWN
from graphcap._trace.observer import needs_python
from graphcap._trace.reads import Reads
from graphcap._trace.variables.variables import Variables

_DEEPEST_VIEW = 4
NEW_ARRAY = object()
"""This stands for an array that no ref has led to."""


class Store(NamedTuple):
    """This is a write that a repeat may make unseen."""

    place: Place
    old: object
    logged_at: int


def _may_be_a_batch(ref: Ref) -> bool:
    """Tell whether a loop could be given this list or dict, or this object's ``__dict__``, as a batch."""
    return type(ref.value) in (list, dict) or ref.kind is Kind.OBJECT


def _keeps_in_a_place(kind: Kind, cls: type, descriptor: object) -> bool:
    """Tell whether an attribute of an older object is plain Python state. A tensor's is if torch does not know it."""
    is_plain = kind in (Kind.OBJECT, Kind.FUNCTION, *CONTAINERS) or (kind is Kind.TENSOR and descriptor is MISSING)
    return is_plain and not issubclass(cls, WRAPPERS)


class Access(Reads):
    def __init__(self, inputs: Inputs, variables: Variables) -> None:
        super().__init__(inputs, variables)
        self.in_structs: dict[int, object] = {}
        """This maps the address of a struct's field to the variable that the step has stored there."""
        self.guarded_structs: set[tuple[int, int]] = set()
        self.stores: list[Store] = []
        self.plain_stores: dict[tuple[int, str], type] = {}
        """A store to these attributes only fills the ``__dict__``. They go by the id of the class and their name."""
        self.edits = 0
        """This counts the changes to older containers and structs that are no write of a place."""
        self.overwritten: dict[tuple[int, Any], tuple[Place, object]] | None = None
        """While this is a dict, it gets what each place held before it was first written."""
        self.before_a_change: Callable[[Ref], None] = lambda _: None
        """This is told of each older list, dict or object that the step is about to change."""

    def written_owners(self) -> set[int]:
        edited = {id(ref.value) for ref, _ in self.inputs.raw if self.expected.edits_bytes}
        return (
            {id(place.owner) for place in self.written.values()}
            | edited
            | self.mutated.keys()
            | self.sequences.edits.keys()
        )

    def written_containers(self) -> list[Ref]:
        """Return the older lists, dicts and objects that the step has changed so far."""
        owners = (
            {id(place.owner) for place in self.written.values()} | self.mutated.keys() | self.sequences.edits.keys()
        )
        return [ref for key, ref in self.known.items() if key in owners and _may_be_a_batch(ref)]

    def _announce(self, owner: object) -> None:
        if id(owner) in self.variables.borrowed:  # it may be undone before anything looks at the batch's contents
            self.sequences.refuse_use("a batch")
        elif (ref := self.known.get(id(owner))) is not None and _may_be_a_batch(ref):
            self.before_a_change(ref)

    def touched(self, changed: set[tuple[int, Any]]) -> set[int]:
        """Return the ids of the known objects and ``__dict__``s in which something that the step read has changed."""
        read = (holder for holder, key in changed if (holder, key) in self.first_read or holder in self.inputs.whole)
        return {*read, *self.mutated, *self.sequences.edits, *(holder for holder, _ in self.varied)}

    def written_among(self, reads: frozenset[object]) -> list[Place] | None:
        """Return the written places that these log entries may have met, or None if they may have met another edit."""
        if not reads.isdisjoint((*self.mutated, *self.sequences.edits)):
            return None
        edited = (ref.value for ref in self.mutated.values() if ref.kind is Kind.MAPPING)
        keys = (key for mapping in edited for key in (*contents(mapping), *self.inputs.before[id(mapping)]))
        if any(type(key) is str and key in reads for key in keys):  # it may be an object's __dict__
            return None
        return [
            place
            for (holder, key), place in self.written.items()
            if holder in reads or (key in reads and self._may_own(place, reads))
        ]

    def _may_own(self, place: Place, reads: frozenset[object]) -> bool:
        """Return whether a look-up by name on one of the owners that were read may have ended at this place."""
        is_in_a_dict = place.holder is not place.owner or type(place.holder) is dict
        return not is_in_a_dict or not reads.isdisjoint(self.owners.get(id(place.holder), ()))

    def owns(self, owner: object) -> bool:
        """Return whether no guard, effect or journal need know of a change to this object or to its own containers."""
        parts = (item for item in vars(owner).values() if kind_of(item) in CONTAINERS)
        return not self.journals and not any(id(item) in self.known for item in (owner, *parts))

    def store_attribute(self, owner: Any, name: str, value: object, past_hook: bool = False) -> None:
        """``MISSING`` deletes. With ``past_hook``, the step has bypassed the special method that Python tries first."""
        cls, kind = type(owner), kind_of(owner)
        hook = None if past_hook else "__delattr__" if value is MISSING else "__setattr__"
        ref = self.known.get(id(owner))
        if cls in weakref.ProxyTypes:
            self.store_attribute(self._behind(owner), name, value, past_hook)
            return
        if hook is not None and places.is_overridden(cls, hook):
            return
        if hook is not None and (taken := places.borrowed_c_method(cls, hook)) is not None:
            self.judge(taken, [owner, name, value] if hook == "__setattr__" else [owner, name])
            return
        descriptor = places.lookup(cls, name)
        if kind is Kind.BYTES:
            self.edit(owner)
        elif (hasattr(type(descriptor), "__set__") and not is_native(type(descriptor))) or type(descriptor) is property:
            self.class_attribute(cls, name)
        elif isinstance(owner, type | types.ModuleType):
            self.inputs.root(owner, owner.__name__)
            self.write(Place(owner, owner if isinstance(owner, type) else vars(owner), name, True), value)
        elif ref is not None and not _keeps_in_a_place(kind, cls, descriptor):
            severity = severity_of(owner) if kind is Kind.OPAQUE else Severity.HOST
            needs_python(Code.SETS_STATE, ref.label, name, severity=severity)
        elif type(descriptor) is types.MemberDescriptorType or cls is types.CellType:
            self.write(places.slot(owner, name), value)
        elif ref is None and cls is types.FunctionType and name == "__annotations__":  # as functools.wraps sets it
            self.take_address(owner)  # so it may not be kept
        elif type(descriptor) is types.GetSetDescriptorType:
            is_late = kind is Kind.TENSOR and id(owner) in self.variables.live
            if ref is not None or is_late or id(value) in self.known:  # a new object may take an older dict for its own
                needs_python(Code.SETS_STATE, cls.__name__ if ref is None else ref.label, name)
        elif (holder := places.instance_dict(owner)) is not None:
            if hook == "__setattr__" and kind is Kind.OBJECT:
                self.plain_stores[id(cls), name] = cls
            self.write(Place(owner, holder, name, True), value)

    def store_global(self, names: dict[str, Any], name: str, value: object) -> None:
        self.inputs.root(names, "")
        self.write(Place(names, names, name, False), value)

    def store_cell(self, cell: Any, value: object) -> None:
        self.write(Place(cell, cell, "cell_contents", True), value)

    def store_item(self, container: Any, key: object, value: object) -> None:
        """``MISSING`` deletes. A set's members are keys that hold True."""
        place = Place(container, container, key, False)
        self.hashed(key)
        if not issubclass(type(container), dict | set) or not is_hashable(key):
            name, args = ("__delitem__", (key,)) if value is MISSING else ("__setitem__", (key, value))
            self.call_method(container, name, args, False)
        elif value is MISSING and self.journals:  # undoing it would lose the key's place in the order
            self.mutate(container)
        else:
            if value is MISSING:
                self.item(container, key)
            elif isinstance(container, dict) and place.identity in self.written and key not in container:
                self.mutate(container)  # it was deleted, so it comes back at the end
            self.write(place, value)

    def call_method(self, container: Any, name: str, args: tuple[Any, ...] | None, uses_result: bool) -> None:
        """C code is about to change a container."""
        self._announce(container)
        ref = None if self.journals or id(container) in self.mutated else self.known.get(id(container))
        if ref is None or args is None or not self.sequences.edit(ref, name, args, uses_result):
            self.mutate(container)
        else:
            self._count_edit()
            if name != "append":
                self._check_locks()

    def _count_edit(self) -> None:
        self.edits += 1
        self.uncacheable_effects += 1

    def _check_locks(self) -> None:
        """A replay reads at its start and writes at its end, which another thread could tell."""
        if self.locks_held > 0:
            needs_python(Code.WRITES_UNDER_LOCK)

    def changed_by_others(self) -> str | None:
        """Once the call is over, name something that does not hold what the step saw or left there."""
        found = self.expected.discrepancy(self.inputs, self.sequences, self.mutated)
        if isinstance(found, Place):
            return self.source_of(found)[2] if id(found.owner) in self.known else str(found.key)
        return None if found is None else found.label

    def write(self, place: Place, value: object) -> None:
        is_known, identity = id(place.owner) in self.known, place.identity
        for journal in self.journals[-1:]:
            if is_known:  # the body may not run at all, so a replay is right only if the value was there already
                self._read(place)
                self.variables.pin_within([value, places.get(place.holder, place.key)])
            journal.note_place(place.owner, place.holder, place.key, self.source_of(place)[2] if is_known else None)
        self._announce(place.owner)
        if not is_known:
            return
        self._list_write(place, value)
        if self.overwritten is not None:
            self.overwritten.setdefault(identity, (place, places.get(place.holder, place.key)))
        if self.locks_held and places.get(place.holder, place.key) is not value:
            self._check_locks()
        self.expected.note_store(place, UNKNOWN if value is NEW_ARRAY else value)
        if isinstance(place.holder, dict | set) and identity[0] not in self.inputs.before:
            self.inputs.before[identity[0]] = places.snapshot(place.holder)
        if not self.journals and identity not in self.written and identity[0] in self.inputs.before:
            self._let_die(place)
        self._resolved.discard((id(place.owner), place.key))  # a deletion may uncover a class attribute
        self.written[identity] = place

    def _list_write(self, place: Place, value: object) -> None:
        old = places.get(place.holder, place.key)
        if isinstance(place.owner, type):
            self.uncacheable_effects += 1
            self.unplaced_writes += 1  # Python finds hooks unseen
            self._plain_of_new.clear()
            self.plain_stores.clear()
            self._hooks.clear()
        elif self.is_storable(old) and (value is NEW_ARRAY or self.is_storable(value)):
            is_named = type(place.key) is str and type(place.holder) is not types.CellType
            self.stores.append(Store(place, self.lasting(old), len(self.log)))
            self.log += place.key if is_named else id(place.holder), ~id(place.owner)
            self.owners[id(place.holder)].add(~id(place.owner))
        else:
            self.uncacheable_effects += 1

    def lasting(self, value: object) -> object:
        """Return a storable value itself, unless to hold it would keep it alive."""
        return NEW_ARRAY if type(value) is wp.array and id(value) not in self.known else value

    def is_storable(self, value: Any, depth: int = 0) -> bool:
        """Return whether a value can enter and leave a place without any Python running, such as a finalizer."""
        if id(value) in self.known or kind_of(value) is Kind.VALUE:
            return True
        if type(value) is not wp.array or weakref.getweakrefcount(value) or depth > _DEEPEST_VIEW:
            return False
        of_warp = (id(value.deleter), id(getattr(value.deleter, "__self__", None)))
        parts = (part for part in vars(value).values() if id(part) not in of_warp)
        return all(kind_of(part) in (Kind.CONSTANT, Kind.BYTES) or self.is_storable(part, depth + 1) for part in parts)

    def _let_die(self, place: Place) -> None:
        """An object whose end the step could notice must not live on in the tracer's listing."""
        old = functools.partial(places.get, place.holder, place.key)  # a local variable would be one more holder
        if place.identity not in self.first_read and isinstance(place.holder, dict):
            self._guard_what_is_dropped(place, old())
        if not _must_die_on_time(old()) or id(old()) in self.known:
            return
        listing = self.inputs.before[id(place.holder)]
        if is_held_only_by(old, [place, listing]):
            dying = old()
            listing[:] = [None if item is dying else item for item in listing]
            needs_python(Code.DROPS_OBJECT, type(dying).__name__)

    def _guard_what_is_dropped(self, place: Place, old: object) -> None:
        """A replay drops it only at its end, so a later call must not find an object there whose end can be noticed."""
        inputs, (source, needs, label) = self.inputs, self.source_of(place, absent=True)
        ref, constant = inputs.new_ref(None, source, needs, label), inputs.scope.constant
        ref.is_volatile = True
        inputs.require(
            ref, f"type({ref.name}) is not {constant(type(old))} and {constant(_must_die_on_time)}({ref.name})"
        )

    def mutate(self, container: Any) -> None:
        """C code is about to change the value in some way."""
        kind, ref = kind_of(container), self.known.get(id(container))
        if kind is Kind.BYTES:
            self.edit(container)
        elif kind in CONTAINERS:
            if isinstance(container, tuple | frozenset | types.MappingProxyType):
                self.use(container)
                return
            self._announce(container)
            for journal in self.journals[-1:]:
                journal.note_container(container, ref.label if ref else None)
            if ref is not None:
                self.use(container)
                self._check_locks()
                self.inputs.before.setdefault(id(container), places.snapshot(container))
                self.mutated[id(container)] = ref
                self._count_edit()
                self.sequences.edits.pop(id(container), None)
                self.expected.changing.append(container)
        elif kind is Kind.OPAQUE and self.journals:
            needs_python(Code.CHANGES_OBJECT, type(container).__name__)
        else:
            self.use(container)

    def edit(self, value: Any) -> None:
        """A vector or struct is about to change in place. For a known one, the end of the call shows how."""
        self.expected.edits_bytes = True
        if (ref := self.known.get(id(value))) is not None:
            self._count_edit()
            self.unplaced_writes += 1
        for journal in self.journals[-1:]:
            journal.note_raw(value, ref.label if ref else None)


def _must_die_on_time(value: object) -> bool:
    """Any generator counts, as a guard tells only its class, and the one in a later call may be suspended."""
    return type(value) is types.GeneratorType or (kind_of(value) is Kind.OBJECT and death_can_be_noticed(value))
