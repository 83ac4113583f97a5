"""Describes a running step as plain data: its frames, and all that it has made or written so far.

Older objects go by their refs and variables by their order, so the fingerprints of two traces can be compared.
"""

import collections
import gc
import types
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._cpython.liveness import Running, suspended
from graphcap._cpython.references import death_can_be_noticed
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, NUMBERS, Kind, is_native, kind_of
from graphcap._guards.refs import NAMES, Ref, in_order
from graphcap._ir.listener import own_listener
from graphcap._ir.ops import flatten
from graphcap._ir.temporaries import Temporaries
from graphcap._trace.access import Access
from graphcap._trace.journal import unchanged
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.planner import is_data
from graphcap._trace.variables.loans import Loans
from graphcap._trace.variables.piles import Piled
from graphcap._trace.variables.variables import Variable, is_warp_value
from graphcap._warp import warp_types

_MOST_OBJECTS = 4096
_REDUCE = (zip, enumerate, reversed, *map(type, (iter([]), iter(()), iter(range(0)), reversed([]))))
_OF_DICTS = tuple(map(type, (iter({}), iter({}.values()), iter({}.items()))))
_WITHOUT_END = (Kind.VALUE, Kind.CONSTANT, Kind.BYTES, Kind.ARRAY, Kind.TENSOR)
_OF_A_FUNCTION = """__code__ __closure__ __defaults__ __kwdefaults__ __dict__ __name__ __qualname__ __module__
    __doc__""".split()
_REFER = (types.CellType, types.MethodType, types.BuiltinFunctionType, slice)


class UnknownState(Exception):
    """Some of the step's state cannot be seen, so paths must not join here."""


class ByIdentity:
    """This equals only a wrapper of the very same object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is ByIdentity and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _plain(value: Any) -> Hashable:
    if type(value) in (tuple, frozenset) and kind_of(value) is Kind.VALUE:
        return type(value), *map(_plain, value)
    if kind_of(value) is not Kind.VALUE:
        return ByIdentity(value)
    return ByIdentity(type(value)), value if type(value) in (int, str) else repr(value)


class RefNumbers:
    """This numbers the refs of one trace. Another trace with the same table gives the same ref the same number."""

    def __init__(self, access: Access, table: dict[Hashable, int]) -> None:
        self._constants, self._table = access.inputs.scope.names, table
        self._numbers: dict[str, int] = {}
        self._done: set[Ref] = set()
        self._refs, self._by_name = access.inputs.refs, dict[str, Ref]()
        self._listed = 0

    def of(self, ref: Ref) -> int:
        if ref not in self._done:
            self._by_name.update((other.name, other) for other in self._refs[self._listed :])
            self._listed = len(self._refs)
            for other in in_order([ref], self._done):
                parts = [self._part(name) for name in NAMES.findall(other.source)]
                self._numbers[other.name] = self._table.setdefault(
                    (NAMES.sub("", other.source), *parts), len(self._table)
                )
        return self._numbers[ref.name]

    def _part(self, name: str) -> Hashable:
        return _plain(self._constants[name]) if name in self._constants else self.of(self._by_name[name])


class Fingerprint:
    def __init__(self, access: Access, ref_numbers: RefNumbers, temporaries: Temporaries, loans: Loans) -> None:
        self._access, self._ref_numbers, self._temporaries, self._loans = access, ref_numbers, temporaries, loans
        self.variables: list[Variable] = []
        """These are the late variables, in the order in which they were met."""
        self.temporaries: dict[int, int] = {}
        """This maps the number of each temporary to its place in the order in which they were met."""
        self._seen: dict[int, tuple[int, object]] = {}

    def of(self, value: Any) -> Hashable:
        kind, variable = kind_of(value), self._access.variables.live.get(id(value))
        if variable is not None and variable.ref is not None:
            return "early", self._ref_numbers.of(variable.ref), variable.keeps_changing
        if type(value) is wp.Graph and (listener := own_listener()) and (ops := listener.captures.ops_of(value)):
            spans = {span for op in flatten(ops) for span in op.primitive.spans(op)}
            return ByIdentity(ops), tuple(
                self._address(start) for start, _ in sorted(spans)
            )  # another trace has its own
        if variable is None and (kind is Kind.CONSTANT or value is places.MISSING):
            return ByIdentity(value)
        if kind is Kind.VALUE and not self._access.variables.holds_any(value):
            return _plain(value)
        if variable is None and (ref := self._access.known.get(id(value))) is not None:
            return "older", self._ref_numbers.of(ref)
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        if len(self._seen) > _MOST_OBJECTS:
            raise UnknownState
        self._seen[id(value)] = len(self._seen), value
        return ByIdentity(type(value)), self._insides(value, kind) if variable is None else self._late(variable, value)

    def of_frame(self, link: Running) -> Hashable:
        """A local variable that is not read again still counts if it can be noticed when its object dies."""
        lasting = [slot for slot in link.dead_slots() if self._holds_a_watched_object(slot.get())]
        values = [slot.get(places.MISSING) for slot in (*link.slots(), *lasting)]
        return ByIdentity(link.frame.f_globals), tuple(slot.number for slot in lasting), self._all(values)

    def _holds_a_watched_object(self, value: object) -> bool:
        """Return whether a value keeps a new object alive that has a finalizer or is weakly referred to."""
        todo, seen, known = list[Any]([value]), set[int](), self._access.known
        while todo:
            item = todo.pop()
            if kind_of(item) in _WITHOUT_END or type(item) is np.ndarray or id(item) in known or id(item) in seen:
                continue
            seen.add(id(item))
            if len(seen) > _MOST_OBJECTS:
                raise UnknownState
            if isinstance(pile := self._access.variables.live.get(id(item)), Piled):
                todo += pile.rest()
                continue
            if type(item) is Cursor:  # it holds the tracer's own objects too
                todo.append(item.source)
                continue
            if death_can_be_noticed(item):
                return True
            is_function = type(item) is types.FunctionType
            todo += (
                [item.__closure__, item.__defaults__, item.__kwdefaults__] if is_function else gc.get_referents(item)
            )
        return False

    def _all(self, values: Any) -> Hashable:
        return tuple([self.of(value) for value in values])

    def _late(self, variable: Variable, value: Any) -> Hashable:
        self.variables.append(variable)
        if isinstance(variable, Piled):
            return "piled", variable.kinds, self._all(variable.rest())
        if (ref := self._access.known.get(id(value))) is not None:  # a test has found the two to be the same
            return "also older", self._ref_numbers.of(ref), bool(variable.varies_with)
        if type(value) is np.ndarray:  # it may be a view, which moves with its temporary
            place = self._temporaries.place_of(address := value.__array_interface__["data"][0])
            return "late", place and self._address(address)[0]
        if kind_of(value) is not Kind.TENSOR:
            return "late", variable.is_own  # a bare False would equal the constant 0
        cls, shape, strides, *rest = _torch.tensors.layout(value)
        return cls, *rest, self.of(vars(value)), len(shape), None if variable.varies_with else (shape, strides)

    def _insides(self, value: Any, kind: Kind) -> Hashable:
        cls = type(value)
        if cls is Cursor:
            return self._all((value.source, value.index, value.is_pinned, value.is_folded))
        if cls is wp.array:
            return self._array(value)
        if is_warp_value(value):
            return _plain(warp_types.raw_value(value))
        if isinstance(value, warp_types.STRUCT_VALUE):
            return self.of(warp_types.struct_fields(value))
        if cls in _REDUCE:
            return self._all(value.__reduce__()[1:])
        if cls in _OF_DICTS:
            return value.__length_hint__(), self._all(item for item in gc.get_referents(value) if type(item) is dict)
        if cls in _REFER:
            return getattr(value, "__name__", None), self._all(gc.get_referents(value))
        if cls is weakref.ref:
            if (is_data(value()) or kind_of(value()) is Kind.ARRAY) and id(value()) not in self._access.known:
                raise UnknownState  # a dead local variable may be all that holds it
            return self._all((value(), value.__callback__))
        if cls is types.FunctionType:
            return ByIdentity(value.__globals__), self._all(getattr(value, part) for part in _OF_A_FUNCTION)
        if cls is types.GeneratorType and value.gi_suspended:
            if any(isinstance(item, BaseException) for item in gc.get_referents(value)):  # it may be handling one
                raise UnknownState
            return ByIdentity(value.gi_code), value.gi_frame.f_lasti, self.of_frame(suspended(value))
        return self._object(value, kind)

    def _object(self, value: Any, kind: Kind) -> Hashable:
        cls = type(value)
        natives = {base for base in cls.__mro__ if is_native(base)} - {object, types.SimpleNamespace}
        has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
        is_container = kind in CONTAINERS or issubclass(cls, tuple)
        if has_slots or not (is_container or (kind is Kind.OBJECT and not natives)):
            raise UnknownState
        extra: object = value.default_factory if isinstance(value, collections.defaultdict) else None
        extra = value.maxlen if isinstance(value, collections.deque) else extra
        if self._access.variables.borrowed_as(value) is not None:
            extra = self._access.variables.borrowed[id(value)]
        return self._all([extra, places.instance_dict(value), *(places.snapshot(value) if is_container else ())])

    def _address(self, address: int) -> tuple[int | None, int]:
        """Return the temporary that an address lies in, if any, and the offset in that."""
        if (place := self._temporaries.place_of(address)) is None:
            return None, address
        return self.temporaries.setdefault(place[0], len(self.temporaries)), place[1]

    def _array(self, array: wp.array) -> Hashable:
        attributes = {name: item for name, item in vars(array).items() if name not in warp_types.ABOUT_MEMORY}
        if (tensor := self._loans.tensor_under(array)) is not None:
            return self.of(tensor), array.ptr - _torch.tensors.address(tensor), self._all(places.snapshot(attributes))
        return self._address(array.ptr or 0), self._all(places.snapshot(attributes))

    def writes(self) -> Hashable:
        """Describe what the step has done to older objects."""
        access, number_of = self._access, self._ref_numbers.of
        found: list[Hashable] = []
        for identity, place in sorted(access.written.items(), key=lambda item: self._rank(*item)):
            value = places.get(place.holder, place.key)
            is_back = identity in access.first_read and unchanged(access.first_read[identity], value)
            if not is_back or identity in access.varied or access.variables.holds_any(value):
                found.append((self.place(place), self.of(value)))
        found += [(number_of(ref), self._all(places.snapshot(ref.value))) for ref in access.mutated.values()]
        found += [(number_of(edits.ref), self.of(edits.calls)) for edits in access.sequences.edits.values()]
        raw = ((ref, old, warp_types.raw_value(ref.value)) for ref, old in access.inputs.raw)
        found += (
            [(number_of(ref), _plain(now)) for ref, old, now in raw if now != old]
            if access.expected.edits_bytes
            else []
        )
        return tuple(found)

    def _rank(self, identity: tuple[int, Any], place: places.Place) -> tuple[int, str]:
        """The order of writes shows only where they add keys, or let objects die. Those keep theirs."""
        is_a_count = type(self._access.first_read.get(identity)) in NUMBERS and type(place.key) is str
        return (self._ref_numbers.of(self._access.known[id(place.owner)]), place.key) if is_a_count else (-1, "")

    def place(self, place: places.Place) -> Hashable:
        return self._ref_numbers.of(self._access.known[id(place.owner)]), place.is_attribute, self.of(place.key)
