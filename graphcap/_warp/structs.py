"""An instance of a Warp struct keeps each field twice: in its bytes, and as an attribute."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import warp as wp

from graphcap._warp.internals import matches_array_class
from graphcap._warp.warp_types import STRUCT_VALUE, struct_memory

_TAKE = {wp.float32: (int, float), wp.float64: (int, float), wp.int32: (int,), wp.uint32: (int,), wp.uint64: (int,)}


def is_a_view(field: object) -> bool:
    """Return whether a field's attribute looks into the struct's bytes. Any other is the object that was stored."""
    return isinstance(field, STRUCT_VALUE | ctypes.Array | ctypes.Structure)


def has_field(struct: Any, name: str) -> bool:
    return name in struct._cls.vars


def type_of(struct: Any, name: str) -> Any:
    return struct._cls.vars[name].type


def address_of(struct: Any, name: str) -> int:
    return ctypes.addressof(struct_memory(struct)) + int(getattr(type(struct_memory(struct)), name).offset)


def size_of(struct: Any, name: str) -> int:
    return int(getattr(type(struct_memory(struct)), name).size)


def leaves(struct: Any) -> Iterator[tuple[Any, str, int]]:
    """Yield the struct, name and address of each field that is no view, also in nested structs."""
    for name in struct._cls.vars:
        if isinstance(item := vars(struct)[name], STRUCT_VALUE):
            yield from leaves(item)
        elif not is_a_view(item):
            yield struct, name, address_of(struct, name)


def bytes_in(struct: Any, parts: Sequence[slice]) -> bytes:
    return b"".join(map(bytes(struct_memory(struct)).__getitem__, parts))


def stored_with(struct: Any, name: str) -> tuple[str, ...]:
    """Name the attributes that are set by storing into a field."""
    return (name, f"_{name}_grad") if wp.types.is_array(type_of(struct, name)) else (name,)


def field_of(struct: Any, attribute: str) -> str:
    """Name the field that one of the attributes from ``stored_with`` belongs to."""
    return attribute if has_field(struct, attribute) else attribute[1:].removesuffix("_grad")


def is_sure_to_fit(struct: Any, name: str, value: Any) -> bool:
    """Return whether Warp is known to store the value in the field without raising."""
    kind = type_of(struct, name)
    if not wp.types.is_array(kind):
        return value is None or type(value) in _TAKE.get(kind, ())
    is_plain = type(value) is wp.array and matches_array_class(kind, wp.array)
    return value is None or (
        is_plain and wp.types.types_equal(value.dtype, kind.dtype) and kind.ndim in (value.ndim, Any)
    )
