"""Lists the objects that existed before the call and that the step has reached, each with its ref and its check.

An object that is not listed here was made during the call, so nothing about it needs a guard.
"""

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._context.caller import user_position
from graphcap._guards import places
from graphcap._guards.class_names import ClassNames
from graphcap._guards.kinds import (
    CONTAINERS,
    MAY_BE_BOUND,
    WRAPPERS,
    Kind,
    base_of,
    contents,
    is_native,
    kind_of,
    receiver_of,
    same_value,
    values_of,
)
from graphcap._guards.refs import Check, Compares, GlobalScope, Ref
from graphcap._torch import compiled
from graphcap._warp import warp_types
from graphcap._warp.hooks.patcher import is_redirected

_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}
"""C code reads these attributes, unseen by the tracer, when such an object is called or used."""


MOST_CHECKS = 50_000
_NUMBERS_PER_CHECK = 4
_LONGEST_LABEL = 200


class Inputs:
    def __init__(self, ignore: Sequence[str] = (), on_limit: Callable[[], object] = bool) -> None:
        self.scope = GlobalScope()
        self.known: dict[int, Ref] = {}
        """This maps the id of each input to the first ref that led to it."""
        self.checks: list[Check] = []
        self.refs: list[Ref] = []
        self.raw: list[tuple[Ref, Any]] = []
        """This lists the inputs of kind BYTES, each with its contents when the step first read it."""
        self.whole: set[int] = set()
        """Every item of the containers with these ids is guarded."""
        self.numbers: set[int] = set()
        """The numbers with these ids have been made variables where they lie, and have checks of their own."""
        self.before: dict[int, list[Any]] = {}
        """This maps the id of each container that the step has changed to its earlier contents."""
        self.frame: FrameType | None = None
        self.guards_array_addresses = True
        """If this is False, only an array's layout is guarded."""
        self.guards_tensor_addresses = True
        """If this is False, only a tensor's layout is guarded."""
        self.given_to_untraced: set[int] = set()
        """This holds the ids of the arrays that untraced code has been given."""
        self.unread: list[tuple[Any, str, str]] = []
        """No instruction loads these arguments, so they have no check. Each comes with its source and its label."""
        self.moving: Container[str] = ()
        """The arrays and tensors with these labels keep coming at new addresses, so a trace should not require one."""
        self.on_object: Callable[[Ref], None] = lambda ref: None
        """This function is called with the first ref to each object."""
        self.free_dims_of: Callable[[Ref], frozenset[int]] = lambda ref: frozenset()
        """This function says in which dimensions a tensor may have any size."""
        self._array_checks: dict[Ref, str] = {}
        self._by_layout: set[Ref] = set()
        self._free_layouts: set[object] = set()
        """Any array with one of these layouts may take the place of one in ``_by_layout``."""
        self._ignore = tuple(ignore)
        self._ignore_below = tuple(path + mark for path in ignore for mark in ".[")
        self._count = 0
        self._classes: dict[int, type] = {}
        self._room, self._on_limit = MOST_CHECKS, on_limit
        self.listed: dict[int, list[Any]] = {}
        """This maps the id of each container in ``whole`` to the contents that are guarded."""

    @property
    def is_full(self) -> bool:
        """Return whether the trace has asked for more checks than a guard may have."""
        return self._room < 0

    @property
    def _places_tensors(self) -> bool:
        return self.guards_array_addresses and self.guards_tensor_addresses

    def reset_limit(self) -> None:
        self._room = MOST_CHECKS

    def _spend(self, checks: int) -> bool:
        self._room -= checks
        if self._room < 0:
            self._on_limit()
        return self._room >= 0

    def new_ref(self, value: Any, source: str, needs: Sequence[Ref], label: str) -> Ref:
        self._count += 1
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL // 3]}...{label[-_LONGEST_LABEL // 3 :]}"
        ref = Ref(f"v{self._count}", source, needs, label, value, kind_of(value))
        self.refs.append(ref)
        if self._ignore:
            is_named = label in self._ignore or label.startswith(self._ignore_below)
            ref.is_ignored = is_named or any(need.is_ignored for need in needs)
        return ref

    def given(self, value: Any, name: str, label: str) -> Ref:
        """Return a ref to a parameter or a constant of the guard, which needs no loading."""
        self.refs.append(Ref(name, name, (), label, value, kind_of(value)))
        return self.refs[-1]

    def root(self, value: Any, label: str) -> Ref:
        """Return a ref to an object that the guard holds as a constant, such as a module."""
        ref = self.known.get(id(value))
        if ref is None:
            ref = self.known[id(value)] = self.given(value, self.scope.constant(value), label)
        return ref

    def require(self, ref: Ref, fails: str, needs: Sequence[Ref] = (), compares: Compares = Compares.ANYTHING) -> None:
        """Add a check that misses when the expression ``fails`` is true."""
        if not ref.is_ignored and self._spend(1):
            self.checks.append(Check(ref, fails, needs, user_position(self.frame), compares))

    def require_address(self, ref: Ref) -> None:
        """Guard that a tensor stays where it is."""
        address = _torch.tensors.address
        self.require(ref, f"{self.scope.constant(address)}({ref.name}) != {address(ref.value)}")

    def require_identity(self, ref: Ref) -> None:
        """Guard that a ref leads to the very same object. That is kept alive only if it cannot be held weakly."""
        value = ref.value
        holder = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        self.require(ref, f"{ref.name} is not {self.scope.constant(holder)}()")

    def learn(self, value: Any, source: str, needs: Sequence[Ref], label: str, place: object = None) -> Ref:
        """Note that the step has read ``value`` from the expression ``source``, guard it, and return its ref."""
        if type(value) is types.FunctionType and compiled.may_be_disabled(value):
            source = f"{self.scope.constant(compiled.undisabled)}({source})"
        ref = self.new_ref(value, source, needs, label)
        name, constant, ref.place = ref.name, self.scope.constant, place
        if ref.kind is Kind.VALUE or value is places.MISSING:
            unique = value is None or type(value) is bool or value is places.MISSING
            equal = "" if unique else f" and not {constant(same_value)}({name}, {constant(value)})"
            if type(value) in (int, str):  # which C code makes anew in each call
                equal = f" and (type({name}) is not {type(value).__name__} or {name} != {constant(value)})"
            self.require(ref, f"{name} is not {constant(value)}{equal}")
        elif ref.kind is Kind.CONSTANT:
            self.require(ref, f"{name} is not {constant(value)}")
            self.root(value, label).is_ignored |= ref.is_ignored
        elif (earlier := self.known.get(id(value))) is not None and (ref.is_ignored or not earlier.is_ignored):
            self.require(ref, f"{name} is not {earlier.name}", [earlier], Compares.IDENTITY)
        else:
            self.known[id(value)] = ref
            fails = self._mismatch(ref)
            if ref.kind is Kind.ARRAY:
                self._array_checks[ref] = fails
            if fails:
                is_by_layout = ref.kind is Kind.TENSOR and not ref.free_dims and not self._places_tensors
                self.require(ref, fails, (), Compares.LAYOUT if is_by_layout else Compares.ANYTHING)
            if ref.kind in (Kind.OBJECT, *CONTAINERS) and not ref.is_ignored:
                self.guard_class(type(value))
            self._learn_parts(ref)
            self.on_object(ref)
        return ref

    def learn_unread(self) -> None:
        """The step looks at the variables of a frame, which may show it any argument."""
        while self.unread:
            value, source, label = self.unread.pop()
            self.learn(value, source, (), label)

    def guard_class(self, cls: type) -> None:
        """Guard that a class gains no attribute, as Python looks unseen for hooks like ``__bool__`` or a property."""
        if id(cls) in self._classes or issubclass(cls, WRAPPERS):
            return
        for base in cls.__mro__:
            if id(base) not in self._classes and not is_native(base) and base.__module__ not in sys.stdlib_module_names:
                names = self.root(places.unproxied(vars(base)), f"{base.__name__}.__dict__")
                size = self.new_ref(len(names.value), f"len({names.name})", [names], f"len({names.label})")
                differ = f"{self.scope.constant(ClassNames(names.value).differ)}({names.name})"
                self.require(size, f"{size.name} != {size.value} and {differ}")
            self._classes[id(base)] = base

    def guard_inherited(self, cls: type, name: str) -> None:
        """Guard that a class does not override a native base's method, where ``guard_class`` would not notice that."""
        if not is_native(cls) and cls.__module__ in sys.stdlib_module_names and not name.startswith("__"):
            names = self.root(places.unproxied(vars(cls)), f"{cls.__name__}.__dict__")
            has = self.new_ref(False, f"{self.scope.constant(name)} in {names.name}", [names], f"{cls.__name__}.{name}")
            self.require(has, has.name)

    def _mismatch(self, ref: Ref) -> str:
        """Return an expression that is true when the ref leads to an object that cannot replace the traced one."""
        value, name, constant = ref.value, ref.name, self.scope.constant
        other_type = f"type({name}) is not {constant(type(value))}"
        if ref.kind is Kind.FUNCTION:
            if is_redirected(value):
                return f"{name} is not {constant(value)}"
            code, names = constant(value.__code__), constant(value.__globals__)
            return f"{name}.__code__ is not {code} or {name}.__globals__ is not {names}"
        if ref.kind is Kind.ARRAY:
            return self._array_mismatch(ref)
        if ref.kind is Kind.TENSOR:
            if _torch.tensors.is_ordinary(value):
                if self._places_tensors:
                    constant(value)  # the graph keeps the memory
                ref.free_dims = self.free_dims_of(ref)
                return _torch.checks.mismatch(value, name, constant, self._places_tensors, ref.free_dims)
            ref.kind = Kind.OPAQUE
        if ref.kind is Kind.BYTES:
            if warp_types.owns_its_bytes(value):
                self.raw.append((ref, warp_types.raw_value(value)))
                return f"{other_type} or {constant(warp_types.raw_value)}({name}) != {constant(self.raw[-1][1])}"
            ref.kind = Kind.OPAQUE
        if type(value) in MAY_BE_BOUND:
            if self._has_receiver(value):
                return f"{other_type} or {name}.__name__ != {constant(value.__name__)}"
            return f"{name} is not {constant(value)} and {name} != {constant(value)}"
        if type(value) is np.ndarray:
            return f"{other_type} or {name}.dtype.hasobject is not {value.dtype.hasobject}"
        if issubclass(type(value), collections.deque):
            return f"{other_type} or {name}.maxlen != {value.maxlen}"
        return "" if type(value) is types.CellType else other_type

    def _array_mismatch(self, ref: Ref) -> str:
        value, name, constant = ref.value, ref.name, self.scope.constant
        ref.is_placed = self.guards_array_addresses and ref not in self._by_layout
        if not ref.is_placed:
            return f"{constant(warp_types.array_layout)}({name}) != {constant(warp_types.array_layout(value))}"
        descriptor = constant(warp_types.descriptor_of(value))
        moved = f"{name} is not {constant(value)} or {name}.{warp_types.DESCRIPTOR} is not {descriptor}"
        moved += f" or {name}.ptr is not {constant(value.ptr)} or {name}.shape is not {constant(value.shape)}"
        identity = f"{constant(warp_types.array_identity)}({name}) != {constant(warp_types.array_identity(value))}"
        return f"({moved}) and {identity}"

    @staticmethod
    def _has_receiver(function: Any) -> bool:
        return not isinstance(receiver_of(function), type | None)

    def _learn_parts(self, ref: Ref) -> None:
        value, cls = ref.value, type(ref.value)
        if cls in MAY_BE_BOUND:
            parts: tuple[str, ...] = ("__self__",) if self._has_receiver(value) else ()
        elif issubclass(cls, WRAPPERS):
            parts = ("__wrapped__", "_self_instance", "_self_wrapper")
        else:
            parts = _PARTS.get(functools.partial if issubclass(cls, functools.partial) else cls, ())
        for part in parts:
            inner = getattr(value, part)
            self.learn(inner, f"{ref.name}.{part}", [ref], f"{ref.label}.{part}")
            if part in ("args", "keywords"):
                self.learn_contents(inner)
        if cls is types.MappingProxyType:  # all reads are of the mapping itself, which the step may write too
            self.learn(
                places.unproxied(value), f"{self.scope.constant(places.unproxied)}({ref.name})", [ref], ref.label
            )
        if ref.kind is Kind.ARRAY and value.grad is not None and id(value.grad) not in self.known:
            self.known[id(value.grad)] = self.new_ref(value.grad, f"{ref.name}.grad", [ref], f"{ref.label}.grad")

    def learn_contents(self, container: Any) -> None:
        """Guard every item of a container, as the step may have read them all."""
        ref = self.known.get(id(container))
        if ref is None or id(container) in self.whole:
            return
        self.whole.add(id(container))
        items = self.before.get(id(container))
        if (size := base_of(container).__len__(container)) > _NUMBERS_PER_CHECK * self._room:
            self._spend(size)
            return
        items = self.listed[id(container)] = places.snapshot(container) if items is None else items
        if ref.kind is Kind.MAPPING:
            keys, values = items[: len(items) // 2], items[len(items) // 2 :]
            self._learn_items(ref, contents, keys, lambda i: f"the keys of {ref.label}")
            self._learn_items(ref, values_of, values, lambda i: item_label(ref.label, keys[i]))
        else:
            direct = type(container) in (list, tuple)
            self._learn_items(ref, None if direct else contents, items, lambda i: f"{ref.label}[{i}]")

    def _learn_items(self, ref: Ref, listing: Any, items: list[Any], label: Callable[[int], str]) -> None:
        constant, place = self.scope.constant, (id(ref.value), None)
        source, like = (ref.name, type(ref.value)) if listing is None else (f"{constant(listing)}({ref.name})", list)
        ref = self.new_ref(like(items), source, [ref], ref.label)
        ref.place, ref.is_copy = place, True
        is_fixed = self.numbers.isdisjoint(map(id, items))
        if len(items) > 4 and is_fixed and not self._ignore and all(kind_of(item) is Kind.VALUE for item in items):
            expected = constant(ref.value)
            self.require(ref, f"not {constant(same_value)}({ref.name}, {expected})")
            self._spend(len(items) // _NUMBERS_PER_CHECK)
            return
        if len(items) > self._room:
            self._spend(len(items))
            return
        self.require(ref, f"len({ref.name}) != {len(items)}")
        for index, item in enumerate(items):
            if is_fixed or id(item) not in self.numbers:
                self.learn(item, f"{ref.name}[{index}]", [ref], label(index))

    def key_source(self, key: Any, needs: list[Ref]) -> str:
        """Return an expression for a key that the step has computed, and add the refs that it uses to ``needs``."""
        ref = self.known.get(id(key))
        if ref is not None:
            needs.append(ref)
            return ref.name
        if type(key) is tuple and kind_of(key) is not Kind.VALUE:
            return "(" + "".join(f"{self.key_source(item, needs)}, " for item in key) + ")"
        if type(key) is types.MethodType:
            parts = (self.key_source(part, needs) for part in (key.__func__, key.__self__))
            return f"{self.scope.constant(types.MethodType)}({', '.join(parts)})"
        if type(key) is weakref.ref and id(key()) in self.known:
            return f"{self.scope.constant(weakref.ref)}({self.key_source(key(), needs)})"
        return self.scope.constant(key)

    def guard_by_layout(self, refs: Iterable[Ref]) -> None:
        """Guard these arrays by their layouts, as the call does nothing with their memory."""
        self._by_layout.update(refs)
        self._free_layouts = {warp_types.array_layout(ref.value) for ref in self._by_layout}
        for at, check in enumerate(self.checks if self._by_layout else ()):
            if check.ref in self._by_layout and check.fails == self._array_checks.get(check.ref):
                self.checks[at] = check._replace(fails=self._mismatch(check.ref))

    def require_distinct(self, changed: set[int]) -> None:
        """Guard that distinct objects stay distinct, wherever a write or a comparison could tell."""
        groups: dict[object, list[Ref]] = {}
        for ref in self.known.values():
            if ref.kind is not Kind.CONSTANT and not ref.is_ignored:
                groups.setdefault(self._lookalikes(ref), []).append(ref)
        for refs in groups.values():
            cls = type(refs[0].value)
            by_contents = refs[0].kind in (*CONTAINERS, Kind.BYTES) or issubclass(cls, WRAPPERS)
            by_contents |= refs[0].kind is Kind.OBJECT and cls.__module__ == "builtins"
            if len(refs) > 1 and (not by_contents or any(id(ref.value) in changed for ref in refs)):
                ids = ", ".join(f"id({ref.name})" for ref in refs)
                self.require(refs[-1], f"len({{{ids}}}) != {len(refs)}", refs, Compares.DISTINCTNESS)

    def _lookalikes(self, ref: Ref) -> object:
        """Return a key that two objects share if their own checks would let them take each other's place."""
        if ref.kind is Kind.FUNCTION:
            return id(ref.value if is_redirected(ref.value) else ref.value.__code__)
        if ref.kind is Kind.ARRAY:
            layout = warp_types.array_layout(ref.value)
            by_address = self.guards_array_addresses and layout not in self._free_layouts
            return warp_types.array_identity(ref.value) if by_address else layout
        by_address = ref.kind is Kind.TENSOR and self.guards_tensor_addresses
        return _torch.tensors.identity(ref.value) if by_address else type(ref.value)


def item_label(owner: str, key: Any) -> str:
    text = repr(key) if kind_of(key) is Kind.VALUE else "..."
    if owner.endswith(".__dict__") and isinstance(key, str):
        return f"{owner.removesuffix('.__dict__')}.{key}"
    return f"{owner}[{text if len(text) < 60 else '...'}]"
