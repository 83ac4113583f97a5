"""Warp's types and definitions as plain values, and keys as names that every process spells alike."""

import ctypes
import hashlib
import re
from types import CodeType
from typing import Any

import warp as wp
from warp._src import codegen, types

_ALIASES = {float: wp.float32, int: wp.int32, bool: wp.bool}


def warp_key(value: Any) -> tuple[Any, ...] | None:
    """A key for a Warp type, device or small value; None for anything else.

    Warp makes a new object for each ``wp.array(dtype=...)`` and has several classes for one vector type, so
    identity would tell equal types apart.
    """
    if isinstance(value, type):
        value = _ALIASES.get(value, value)
        if hasattr(value, "_wp_generic_type_str_"):
            return (value._wp_generic_type_str_, value._shape_, _type_key(value._wp_scalar_type_))
        return ("scalar", value.__name__) if value in types.scalar_and_bool_types else None
    if isinstance(value, codegen.Struct):
        return ("struct", value.native_name)
    if types.is_array(value) and getattr(value, "device", None) is None:
        return (types.concrete_array_type(value).__name__, _type_key(value.dtype), _type_key(value.ndim))
    if isinstance(value, ctypes.Array) and hasattr(value, "_wp_generic_type_str_"):
        return (warp_key(type(value)), bytes(value))
    if type(value) in types.scalar_and_bool_types:
        return (warp_key(type(value)), repr(value.value))
    if isinstance(value, wp.Device):
        return ("device", value.alias)
    return None


def _type_key(value: Any) -> Any:
    return warp_key(value) or (value if isinstance(value, type) else repr(value))


def stable_name(prefix: str, key: Any) -> str:
    """A C identifier that depends on no address and no salted hash."""
    digest = hashlib.blake2b(_spell(key).encode(), digest_size=6).hexdigest()
    return f"{re.sub(r'[^0-9A-Za-z_]', '_', prefix)}_{digest}"


def _spell(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({','.join(map(_spell, key))})"
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(_spell, key)))}}}"
    if isinstance(key, type):
        return f"{key.__module__}.{key.__qualname__}"
    if isinstance(key, CodeType):
        # No file or line, so that moving a definition keeps its compiled code.
        return _spell((key.co_code, key.co_names, key.co_varnames, key.co_consts))
    return repr(key)
