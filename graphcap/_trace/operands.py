"""Guards what native code can see of the values that it is given."""

import gc
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import warp as wp

from graphcap._guards import places
from graphcap._guards.kinds import (
    C_FUNCTIONS,
    CONTAINERS,
    SIMPLE,
    Kind,
    is_native,
    kind_of,
    package_of,
    receiver_of,
)
from graphcap._guards.refs import Compares, Ref
from graphcap._ir.causes import Code
from graphcap._rules.attributes import describes_a_device
from graphcap._trace import structs
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python
from graphcap._warp import warp_types

_LEAVES = frozenset(map(id, (*SIMPLE, wp.array)))
_KNOWN_PACKAGES = ("graphcap", "builtins", "typing", "warp", "torch")
"""Warp may be given their objects without a guard on what those hold."""


def looks_at_items(iterator: object, depth: int = 0) -> bool:
    """Return True if native code in an iterator, or in one that it draws from, computes with what passes through."""
    cls = type(iterator)
    if cls in (zip, enumerate, itertools.chain, itertools.islice) or (cls is tuple and depth):
        return depth > 8 or any(looks_at_items(inner, depth + 1) for inner in gc.get_referents(iterator))
    return cls is filter or cls is map or cls.__module__ == "itertools"


class NativeOperands:
    def __init__(self, access: Access) -> None:
        self.access, self.inputs, self.known = access, access.inputs, access.known
        self.on_result: Callable[[Any], None] | None = None
        self._exposed: list[Any] = []
        self._asked: set[str] = set()
        self._inside: set[int] = set()

    def ask_again(self, function: Any, args: Sequence[Any], label: str = "") -> None:
        """Guard the answer of a function that reads state of its own, and changes nothing."""
        receiver = receiver_of(function)
        if receiver is not None:
            function, args = getattr(type(receiver), function.__name__), (receiver, *args)
        if any(kind_of(arg) is Kind.TENSOR and id(arg) not in self.known for arg in args):
            return  # the step has made it, so the answer follows from how it did
        needs: list[Ref] = []
        sources = [self.inputs.key_source(arg, needs) for arg in args]
        source = f"{self.inputs.scope.constant(function)}({', '.join(sources)})"
        if source not in self._asked:
            self._asked.add(source)
            try:
                answer = function(*args)
            except (TypeError, RuntimeError, LookupError):  # the step's own call is about to say so
                needs_python(Code.CALLS, function.__name__)
                return
            owner = f"{needs[0].label}." if receiver is not None and id(receiver) in self.known else ""
            label = label or f"{owner}{function.__name__.lstrip('_')}()"
            self.inputs.learn(answer, source, needs, label).is_volatile = True
            self.read([] if describes_a_device(answer) else [answer])

    def show(self, values: Sequence[Any], by_str: bool = False) -> None:
        """Guard values that are being turned into text, as the usual text of an object holds its address."""
        values = [value for value in values if not (by_str and places.is_overridden(type(value), "__str__"))]
        for value, _ in self._walk(values, set()):
            if not places.is_overridden(type(value), "__repr__"):
                self._pin(value)

    def skim(self, container: Any, backwards: bool) -> bool:
        """Guard only the items that the new iterator will give, and return False if that cannot be done."""
        if self.access.journals or not self.access.sequences.may_skim(container):
            return False
        self.access.unrebuildable += 1
        self.on_result = lambda iterator: self.access.sequences.skim(iterator, container, backwards)
        return True

    def _pin(self, value: Any) -> None:
        """Guard an object's identity, as the step uses its address."""
        ref = self.known.get(id(value))
        if ref is not None and ref.kind is not Kind.CONSTANT:
            self.inputs.require(ref, f"id({ref.name}) != {id(value)}", (), Compares.IDENTITY)
        elif type(value) is tuple:
            for item in value:
                self._pin(item)
        else:
            self.access.take_address(value)

    def note_iterator(self) -> None:
        """The result of the current instruction may be an iterator, which a body may then advance."""
        for journal in self.access.journals[-1:]:
            self.on_result = lambda result, made=journal.iterators: made.add(id(result))

    def iterate(self, iterable: Any) -> None:
        self.access.use(iterable)
        for journal in self.access.journals[-1:]:
            has_state = hasattr(type(iterable), "__next__") and is_native(type(iterable))
            if has_state and getattr(iterable, "gi_code", id(iterable)) not in journal.iterators:
                needs_python(Code.ADVANCES_ITERATOR)

    def _walk(self, values: Sequence[Any], seen: set[int]) -> Iterator[tuple[Any, Kind]]:
        """Yield all in and below ``values`` that is not a plain container, and guard the containers on the way."""
        todo = list(values)[::-1]
        while todo:
            if id(type(value := todo.pop())) in _LEAVES:
                if type(value) is wp.array:
                    self.inputs.given_to_untraced.add(id(value))
                continue
            kind = kind_of(value := self.access.sequences.source_of(value))
            if kind is Kind.VALUE or kind is Kind.ARRAY or kind is Kind.BYTES or id(value) in seen:
                continue
            if self.inputs.is_full:
                return
            seen.add(id(value))
            if kind in CONTAINERS:
                self.access.use(value)
                todo += () if self.inputs.is_full else places.snapshot(value)[::-1]
            elif type(value) is slice:
                todo += (value.start, value.stop, value.step)
            else:
                yield value, kind

    def move(self, values: Sequence[Any]) -> None:
        """C code passes the items of these on, perhaps through an iterator that other C code will compute with."""
        for value in values:
            self.iterate(value)
        self.note_iterator()
        todo, seen = list(values), set[int]()
        while todo:
            kind = kind_of(value := todo.pop())
            if id(value) in self.known:
                if kind in (Kind.OPAQUE, Kind.OBJECT, *CONTAINERS):
                    self._exposed.append(value)
            elif type(value) in C_FUNCTIONS:
                self._exposed.append(value)
            elif kind in CONTAINERS and id(value) not in seen:
                seen.add(id(value))
                todo += places.snapshot(value)

    def read(self, values: Sequence[Any]) -> None:
        """C code computes with these values, to any depth, and may call those that are callable."""
        for value, kind in self._walk(values, set()):
            if kind is Kind.OPAQUE:
                self.iterate(value)
                if not isinstance(value, np.ndarray | types.GeneratorType):
                    exposed, self._exposed = self._exposed, []
                    self.read(exposed)
            elif issubclass(type(value), types.SimpleNamespace):
                self.access.attribute(value, "__dict__")
                if id(value) not in self._inside:  # it may hold itself
                    self._inside.add(id(value))
                    self.read([vars(value)])
                    self._inside.remove(id(value))
            elif issubclass(type(value), BaseException):
                if id(value) in self.known:  # it may have fields in C
                    needs_python(Code.USES_OBJECT, type(value).__name__, self.known[id(value)].label)
                self.read([arg for arg in value.args if not isinstance(arg, BaseException)])
            elif callable(value) and not isinstance(value, type):
                self.access.judge(value, None)

    def give_to_warp(self, values: Sequence[Any]) -> None:
        """A trusted function reads these. Unlike under C code, Python that it calls is not traced."""
        seen: set[int] = set()
        todo = list(values)
        while todo:
            batch, todo = todo, []
            for value, kind in self._walk(batch, seen):
                if kind is Kind.CONSTANT:
                    continue
                if isinstance(value, warp_types.STRUCT_VALUE):
                    todo += structs.read(self.access, value)
                elif isinstance(value, warp_types.BUNDLES):
                    self.access.attribute(value, "__dict__")
                    todo.append(vars(value))
                    for memory in value.params if isinstance(value, wp.Launch) and self.access.in_structs else ():
                        structs.read_bytes(self.access, memory)
                elif kind is Kind.OPAQUE:
                    self.read([value])
                elif kind is Kind.OBJECT and package_of(value) not in _KNOWN_PACKAGES:
                    needs_python(Code.GIVES_OBJECT, type(value).__name__)
