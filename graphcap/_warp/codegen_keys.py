"""Warp's types and definitions as plain values, and keys as names that every process spells alike."""

import ctypes
import hashlib
import re
from types import CodeType
from typing import Any

import warp as wp

from graphcap._warp import internals
from graphcap._warp.internals import Struct

_ALIASES = {float: wp.float32, int: wp.int32, bool: wp.bool}


def warp_key(value: Any) -> tuple[Any, ...] | None:
    """A key for a Warp type, device or small value; None for anything else.

    Warp makes a new object for each ``wp.array(dtype=...)`` and has several classes for one vector type, so
    identity would tell equal types apart.
    """
    if isinstance(value, type):
        value = _ALIASES.get(value, value)
        if hasattr(value, "_wp_generic_type_str_"):
            return (value._wp_generic_type_str_, value._shape_, type_key(value._wp_scalar_type_))
        return ("scalar", value.__name__) if value in internals.scalar_and_bool_types else None
    if isinstance(value, Struct):
        return ("struct", value.native_name)
    if wp.types.is_array(value) and getattr(value, "device", None) is None:
        return (internals.concrete_array_type(value).__name__, type_key(value.dtype), type_key(value.ndim))
    if isinstance(value, ctypes.Array) and hasattr(value, "_wp_generic_type_str_"):
        return (warp_key(type(value)), bytes(value))
    if type(value) in internals.scalar_and_bool_types:
        return (warp_key(type(value)), repr(value.value))
    if isinstance(value, wp.Device):
        return ("device", value.alias)
    return None


def type_key(value: Any) -> Any:
    """The key of an annotation. What is no Warp type or class, such as Any or a tile, prints as it is written."""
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
