"""Accounts for Warp's structs field by field. One that the step fills before use needs no guard on what it held."""

import ctypes
from collections.abc import Container
from typing import Any

from graphcap._guards.places import Place
from graphcap._trace.access import Access
from graphcap._trace.expected import UNKNOWN
from graphcap._warp.structs import (
    address_of,
    bytes_in,
    has_field,
    is_a_view,
    is_sure_to_fit,
    leaves,
    size_of,
    stored_with,
)
from graphcap._warp.warp_types import STRUCT_MEMORY, STRUCT_VALUE, struct_fields, struct_memory


def read(access: Access, struct: Any) -> list[Any]:
    """Warp takes the struct's bytes. Return the objects in it."""
    if id(struct) in access.known:
        _read_fields(access, struct)
        _guard_bytes(access, struct)
    if access.in_structs:
        own = {at for owner, name, at in leaves(struct) if access.in_structs.get(at) is vars(owner)[name]}
        read_bytes(access, struct_memory(struct), own)
    return [item for name, item in vars(struct).items() if name != STRUCT_MEMORY]


def read_bytes(access: Access, memory: Any, spared: Container[int] = ()) -> None:
    """A struct's bytes are reached by another way, as a recorded launch holds them."""
    span = range(start := ctypes.addressof(memory), start + ctypes.sizeof(memory))
    access.variables.pin_within([item for at, item in access.in_structs.items() if at in span and at not in spared])


def _read_fields(access: Access, struct: Any) -> None:
    for name, value in list(vars(struct).items()):
        if name != STRUCT_MEMORY:
            access.attribute(struct, name)
        if isinstance(value, STRUCT_VALUE):
            _read_fields(access, value)


def _guard_bytes(access: Access, struct: Any) -> None:
    """Guard a struct's bytes, except for the fields that the step has written or that hold variables."""
    ref, start = access.known[id(struct)], ctypes.addressof(struct_memory(struct))
    fields = list(leaves(struct))
    parts = [
        slice(at - start, at - start + size_of(owner, name))
        for owner, name, at in fields
        if (id(vars(owner)), name) not in access.written and id(vars(owner)[name]) not in access.variables.live
    ]
    if not access.expected.edits_bytes and len(parts) == len(fields):
        parts = [slice(None)]
    if (key := (id(struct), len(parts))) not in access.guarded_structs:
        access.guarded_structs.add(key)
        source = f"{access.inputs.scope.constant(bytes_in)}({ref.name}, {access.inputs.scope.constant(parts)})"
        access.inputs.learn(bytes_in(struct, parts), source, [ref], ref.label).is_volatile = True


def store(access: Access, struct: Any, name: str, value: Any) -> list[Any]:
    """Warp sets a field. Return the objects that it does more with than to keep them."""
    access.edit(struct)
    if not has_field(struct, name):
        return [value]
    if is_a_view(old := vars(struct)[name]):
        access.attribute(struct, name)
        return assign(access, old, value) if isinstance(old, STRUCT_VALUE) else [value]
    if not is_sure_to_fit(struct, name, value):  # then the old value may stay
        access.attribute(struct, name)
    if id(value) in access.variables.live:
        access.in_structs[address_of(struct, name)] = value
    else:
        access.in_structs.pop(address_of(struct, name), None)
    for key in stored_with(struct, name):
        access.write(Place(struct, vars(struct), key, True), UNKNOWN)
    return [] if type(value) in (int, float) else [value]


def assign(access: Access, struct: Any, source: Any) -> list[Any]:
    """Warp copies all fields from another struct. Return the same as ``store``."""
    if not isinstance(source, STRUCT_VALUE):
        return [source]
    if id(source) in access.known:
        _read_fields(access, source)
    return [item for name, value in struct_fields(source).items() for item in store(access, struct, name, value)]
