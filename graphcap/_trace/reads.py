"""Accounts for reads of attributes, items, globals and cells, as Python would resolve them."""

import collections
import enum
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.inputs import Inputs, item_label
from graphcap._guards.kinds import (
    CONTAINERS,
    WRAPPERS,
    Kind,
    base_of,
    contents,
    is_hashable,
    is_immutable,
    is_native,
    is_native_enum,
    kind_of,
    package_of,
    severity_of,
)
from graphcap._guards.places import MISSING, Place
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code
from graphcap._rules.attributes import has_host_methods
from graphcap._rules.table import is_made_on_trust
from graphcap._trace.observer import needs_python
from graphcap._trace.place_reads import PlaceReads
from graphcap._trace.variables.variables import Variable, Variables
from graphcap._warp import warp_types

_PLAIN_DESCRIPTORS = (types.FunctionType, property)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "a").a))  # type: ignore[attr-defined]
_FEW = 64
NUMPY_LAYOUT = frozenset({"shape", "dtype", "ndim", "size"})


class Reads(PlaceReads):
    def __init__(self, inputs: Inputs, variables: Variables) -> None:
        super().__init__(inputs, variables)
        self.judge: Callable[[Any, list[Any] | None], bool]
        """This accounts for a call that Python makes on the step's behalf."""
        self.on_identity: Callable[[object], None] = lambda _: None
        """This is told of each value whose identity the step asks for, unless a guard can answer."""
        self.addressed: set[int] = set()
        """These are the ids of new objects whose address the step has taken."""
        self.fixed_addresses: set[int] = set()
        """It has got these in another way than as variables."""
        self.address_variables: dict[int, list[Variable]] = {}
        """These stand for the results of ``id``, and go by its value. See ``takeover/addresses.py``."""
        self.pointers: set[int] = set()
        """The step has read these addresses off new arrays."""
        self.unrebuildable = 0
        """So many new objects need more than their attributes to be made again."""
        self.new_classes: list[type] = []
        self.made_code: set[types.CodeType] = set()
        self.mutated: dict[int, Ref] = {}
        self.drawn_from: list[Any] = []
        """A host call takes items from these lists, and may change them."""
        self.drawn_from_places: list[tuple[int, Any]] = []
        """Such a call reads these globals and cells."""
        self.iterators: dict[int, object] = {}
        """These iterators, listed by id, are known to be self-contained."""
        self.locks_held = 0
        self.uncacheable_effects = 0
        """Incrementing this stops ``Repeats`` from skipping the enclosing call."""
        self.unplaced_writes = 0
        """This counts the writes that the names in the log would not show."""
        self._items: set[tuple[int, object]] = set()
        """These keys have been looked up in the mappings and sets with these ids."""
        self._sized: set[tuple[int, bool]] = set()
        """The truth, or with False the length, of the containers with these ids is guarded."""
        self._plain_of_new: dict[tuple[int, str], type] = {}
        """These attributes of new instances need no further guard. They go by the id of the class and their name."""
        self._classes: set[type] = set()  # keeps the ids in _resolved valid

    def report_reads(self, on_read: Callable[[object], None]) -> None:
        self.on_read = on_read
        self._resolved.clear()

    # Each of the next four accounts for a read and returns True if the guard covers it already. Else it does nothing.

    def rereads_attribute(self, owner: Any, name: str) -> bool:
        key = id(owner)
        if (key, name) in self._resolved or (key not in self.known and (id(type(owner)), name) in self._plain_of_new):
            self.log += name, ~key
            return True
        return False

    def rereads_global(self, names: dict[str, Any], name: str) -> bool:
        if is_covered := (id(names), name) in self._resolved:
            self.log += name, ~id(names)
        return is_covered

    def rereads_item(self, container: Any, key: object) -> bool:
        holder = id(container)
        is_covered = holder in self.inputs.whole or (holder, key) in self._items or (holder, key) in self.sequences.seen
        if is_covered := is_covered and self.on_read is None and holder not in self.sequences.edits:
            self.log.append(holder)
        return is_covered

    def rereads_truth(self, container: Any) -> bool:
        holder = id(container)
        if is_covered := (holder, True) in self._sized and self.on_read is None and holder not in self.inputs.before:
            self.log.append(holder)
        return is_covered

    def attribute(self, owner: Any, name: str) -> None:
        if self.rereads_attribute(owner, name):
            return None
        self.log += name, ~id(owner)
        if name == "f_locals":
            self.inputs.learn_unread()
        ref, cls = self.known.get(id(owner)), type(owner)
        if cls in weakref.ProxyTypes:
            return self.attribute(self._behind(owner), name)
        if ref is None:
            if kind_of(owner) is not Kind.CONSTANT:
                self._attribute_of_new(owner, name)
                return None
            ref = self.inputs.root(
                owner, owner.__name__ if isinstance(owner, type | types.ModuleType) else cls.__name__
            )
        is_method = has_host_methods(owner) and callable(places.lookup(cls, name))
        if ref.kind is Kind.OPAQUE and not is_method:
            if cls is np.ndarray and name in NUMPY_LAYOUT:
                self.inputs.learn(getattr(owner, name), f"{ref.name}.{name}", [ref], f"{ref.label}.{name}")
            else:
                self.use(owner)
            return None
        if issubclass(cls, WRAPPERS):
            return self.attribute(owner.__wrapped__, name)
        descriptor, holder = places.lookup(cls, name), places.instance_dict(owner)
        if ref.kind is Kind.TENSOR and type(descriptor) is types.GetSetDescriptorType and name != "__dict__":
            self._tensor_attribute(ref, name)
        elif ref.kind is Kind.BYTES:
            if holder is not None and not warp_types.is_core_type(cls):
                self._read(Place(owner, holder, name, True))
            self.class_attribute(cls, name)
        elif type(descriptor) in _SLOTS:
            if name == "__dict__" and isinstance(owner, type):  # a new proxy each time
                self.inputs.root(places.unproxied(vars(owner)), f"{ref.label}.__dict__")
            else:
                return self._read(places.slot(owner, name))
        elif hasattr(type(descriptor), "__set__") and hasattr(type(descriptor), "__get__"):
            self.class_attribute(cls, name)
            if issubclass(cls, enum.Enum) and name == "value" and kind_of(owner._value_) is not Kind.VALUE:
                self.attribute(owner, "_value_")
            if self._calls_c_getter(owner, descriptor):
                return None
        elif isinstance(owner, type):
            self.class_attribute(owner, name)
            self.class_attribute(cls, name)
        elif holder is not None and name in holder:
            if hasattr(type(descriptor), "__set__"):
                self.class_attribute(cls, name)
            return self._read(Place(owner, holder, name, True))
        elif cls is types.MethodType and descriptor is MISSING:
            self.attribute(owner.__func__, name)
        elif descriptor is MISSING or not _is_fixed(cls):
            if isinstance(owner, types.ModuleType) and holder is not None:
                self._read(Place(owner, holder, "__getattr__", True))
            if holder is not None:
                self._read(Place(owner, holder, name, True))
            self.class_attribute(cls, name)
            if descriptor is MISSING and (hook := places.borrowed_c_method(cls, "__getattr__")) is not None:
                self.judge(hook, [owner, name])
                self._resolved.discard((id(owner), name))
                return None
        self._resolved.add((id(owner), name))
        return None

    def take_address(self, value: object, as_a_variable: bool = False) -> None:
        self.on_identity(value)
        self.addressed.add(id(value))
        self.fixed_addresses.update(() if as_a_variable else [id(value)])
        self.unrebuildable += 1

    def is_addressed(self, address: int) -> bool:
        """Return whether the step's work or its results may depend on the address of a new object."""
        return address in self.fixed_addresses or not self.variables.pinned.isdisjoint(
            self.address_variables.get(address, ())
        )

    def has_made(self, function: types.FunctionType) -> bool:
        """Return whether the step has made this function, to which no ref has led."""
        return function.__code__ in self.made_code or is_made_on_trust(function)

    def _tensor_attribute(self, ref: Ref, name: str) -> None:
        if name in _torch.calls.ASKED_AGAIN:
            self.inputs.learn(getattr(ref.value, name), f"{ref.name}.{name}", [ref], f"{ref.label}.{name}")
        elif not _torch.calls.follows_from_layout(name):
            needs_python(Code.READS_STATE, ref.label, name)

    def _attribute_of_new(self, owner: Any, name: str) -> None:
        if type(owner) is super:
            self.inherited(owner.__thisclass__, owner.__self_class__, name)  # type: ignore[attr-defined]
            return
        if not is_immutable(cls := type(owner)) and not is_native_enum(cls):
            self.class_attribute(cls, name)
            self._calls_c_getter(owner, descriptor := places.lookup(cls, name))
            if (
                name in ("ptr", "__ctype__") and not self.is_in_warp()
            ):  # Warp keeps an address only in an array or a struct
                self.take_address(owner)
                self.pointers.add(vars(owner).get("ptr") or 0 if kind_of(owner) is Kind.ARRAY else 0)
            if name == "ptr" or (type(descriptor) is property and type(descriptor.fget) is not types.FunctionType):
                return
        self._plain_of_new[id(cls), name] = cls

    def _calls_c_getter(self, owner: Any, descriptor: object) -> bool:
        getter = descriptor.fget if type(descriptor) is property else None
        return getter is not None and type(getter) is not types.FunctionType and self.judge(getter, [owner])

    def _behind(self, proxy: Any) -> Any:
        """Return the object that a ``weakref.proxy`` stands for: the one that its methods are bound to."""
        target = proxy.__sizeof__.__self__
        if (ref := self.known.get(id(proxy))) is not None and (id(proxy), "") not in self._resolved:
            self._resolved.add((id(proxy), ""))
            self.inputs.learn(target, f"{ref.name}.__sizeof__.__self__", [ref], ref.label)
        return target

    def inherited(self, child: type, cls: type, name: str) -> None:
        for base in cls.__mro__[cls.__mro__.index(child) + 1 :]:
            self.class_attribute(base, name)
            if name in base.__dict__:
                break

    def class_attribute(self, cls: type, name: str) -> None:
        if (~id(cls), name) in self._resolved:
            return
        self._resolved.add((~id(cls), name))
        self._classes.add(cls)
        if _is_fixed(cls) or (issubclass(cls, enum.Enum) and _is_of_enum_itself(cls, name)):
            return
        inputs = self.inputs
        inputs.guard_class(cls)
        ref = inputs.root(cls, cls.__name__)
        owner = next((base for base in cls.__mro__ if name in base.__dict__), None)
        if owner is None:
            if not hasattr(cls, name):
                label = f"hasattr({ref.label}, {name!r})"
                absent = inputs.new_ref(False, f"hasattr({ref.name}, {inputs.scope.constant(name)})", [ref], label)
                inputs.require(absent, absent.name)
        elif is_native(owner):
            for base in cls.__mro__[: cls.__mro__.index(owner)]:
                if (id(base), name) not in self.written:
                    inputs.guard_inherited(base, name)
        elif (id(owner), name) not in self.written:
            value = owner.__dict__[name]
            if self.on_read is not None:
                self.on_read(value)
            if type(value) in _PLAIN_DESCRIPTORS or not hasattr(type(value), "__get__"):
                source = inputs.scope.attribute(ref.name, name)
            else:
                source = f"{inputs.scope.constant(places.lookup)}({ref.name}, {inputs.scope.constant(name)})"
            self.first_read.setdefault((id(owner), name), value)
            self.expected.note_read(Place(owner, owner, name, True), value)
            inputs.learn(value, source, [ref], f"{ref.label}.{name}", (id(owner), name))

    def global_name(self, names: dict[str, Any], builtins: dict[str, Any], name: str) -> None:
        if self.rereads_global(names, name):
            return
        self.log += name, ~id(names)
        self.inputs.root(names, "")
        self._read(Place(names, names, name, False))
        if name not in names:
            self.inputs.root(builtins, "")
            self.owners[id(builtins)].add(~id(names))
            self._read(Place(builtins, builtins, name, False))

    def cell(self, cell: Any) -> None:
        self.log.append(id(cell))
        if id(cell) in self.known and (id(cell), "cell_contents") not in self._resolved:
            self._read(Place(cell, cell, "cell_contents", True))

    def hashed(self, *keys: object) -> None:
        """C code is about to hash or compare these, and so the items of those that are tuples."""
        todo = [key for key in keys if issubclass(type(key), tuple | frozenset)]
        while todo and not self.inputs.is_full:
            if kind_of(key := todo.pop()) is not Kind.VALUE:
                self.use(key)
                todo += (item for item in contents(key) if issubclass(type(item), tuple | frozenset))

    def _container(self, value: object) -> Ref | None:
        if (ref := self.known.get(id(value))) is not None:
            self.log.append(id(value))
            if self.on_read is not None:
                self.on_read(value)
        return ref

    def item(self, container: Any, key: object) -> None:
        if type(key) is not str and type(key) is not int:
            self.hashed(key)
        ref = self._container(container := places.unproxied(container))
        if ref is None or id(container) in self.inputs.whole:
            return None
        if ref.kind in (Kind.MAPPING, Kind.SET) and is_hashable(key):
            if type(key) is str or type(key) is int:
                self._items.add((id(container), key))
            return self._read(Place(container, container, key, False))
        if not self.sequences.read(ref, key, self._loads_a_counter()):
            self.use(container)
        elif type(key) is int and self._is_loading():
            self.find_numbers_in(container[key])
        return None

    def size(self, value: Any, truth: bool = False) -> None:
        """The step takes the length of a value, or only asks whether it is empty."""
        ref = self._container(value := places.unproxied(value))
        if ref is None or id(value) in self.inputs.whole:
            return
        if ref.kind is Kind.OPAQUE and not hasattr(type(value), "__bool__") and not hasattr(type(value), "__len__"):
            return
        if id(value) in self.sequences.edits:
            self.sequences.fix_length(ref)
        elif id(value) in self.inputs.before and type(value) in (dict, set) and len(value) > _FEW:
            self._size_after_writes(ref)
        elif id(value) in self.inputs.before or (
            ref.kind not in CONTAINERS and (truth or type(value) is not np.ndarray)
        ):
            self.use(value)
        elif (id(value), truth) not in self._sized:
            self._sized.add((id(value), truth))
            length = len if type(value) is np.ndarray else base_of(value).__len__
            measure = f"{self.inputs.scope.constant(length)}({ref.name})"
            found = length(value) > 0 if truth else length(value)
            self.inputs.learn(found, f"{measure} > 0" if truth else measure, [ref], f"len({ref.label})")

    def _size_after_writes(self, ref: Ref) -> None:
        """Guard the size of a changed container by its size at the start, and by which written keys it had then."""
        value, before = ref.value, self.inputs.before[id(ref.value)]
        length = len(before) // (2 if type(value) is dict else 1)
        self.inputs.learn(length, f"len({ref.name})", [ref], f"len({ref.label})")
        for (holder, key), was_there in self.expected.were_there.items():
            if holder == id(value):
                needs = [ref]
                source = f"{self.inputs.key_source(key, needs)} in {ref.name}"
                self.inputs.learn(was_there, source, needs, item_label(ref.label, key))

    def use(self, value: Any) -> None:
        """C code is about to look at the value itself, though not at the objects that it holds."""
        ref = self._container(value := places.unproxied(self.sequences.source_of(value)))
        if ref is None:
            return
        if ref.kind in CONTAINERS:
            self.inputs.learn_contents(value)
        elif ref.kind is Kind.OPAQUE:
            if isinstance(value, np.ndarray):
                needs_python(Code.READS_NUMPY, ref.label)
            elif package_of(value) != "torch" or not _torch.refuses():
                needs_python(Code.USES_OBJECT, type(value).__name__, ref.label, severity=severity_of(value))


def _is_fixed(cls: type) -> bool:
    """Return whether nobody replaces the class's attributes, so that guarding them would only cost time."""
    return is_immutable(cls) or warp_types.is_core_type(cls)


def _is_of_enum_itself(cls: type[enum.Enum], name: str) -> bool:
    """Return whether the name is that of a member, or of something that all enums have."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
    return name in cls.__members__ or owner.__module__ == "enum"
