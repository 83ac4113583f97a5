"""What graphcap knows of Warp's arrays, values, structs and handles."""

import ctypes
from collections.abc import Callable
from typing import Any

import warp as wp

from graphcap._warp import internals
from graphcap._warp.internals import CODEGEN, CONTEXT, TYPES, Struct

SCALAR = (internals.scalar_base, wp.bool)
STRUCT_VALUE = internals.StructInstance
STRUCT_MEMORY = "_ctype"
HANDLES = (
    *(wp.Device, wp.Stream, wp.Event, wp.Graph, wp.Kernel, wp.Function, wp.Mesh, wp.Bvh, wp.Volume, wp.HashGrid),
    *(wp.Module, wp.Texture, internals.ModuleExec, internals.KernelHooks, Struct, internals.ArrayAnnotationBase),
)
"""Objects of these classes are compared by identity, and kept alive by a graph that uses them."""
DEFINITIONS = (wp.Kernel, wp.Function, Struct, type)
BUNDLES = (STRUCT_VALUE, wp.Launch, wp.indexedarray)
"""Warp reads plain objects of these classes whole."""


def array_identity(array: wp.array) -> tuple[Any, ...]:
    """Return all that a launch, copy or fill can tell about an array."""
    grad = None if array.grad is None else array.grad.ptr
    layout = (array.ptr, array.shape, array.strides, array.dtype, id(array.device))
    return (type(array), *layout, grad, array.requires_grad, array.retain_grad, array.pinned)


def array_layout(array: wp.array) -> tuple[Any, ...]:
    return type(array), array.shape, array.strides, array.dtype, id(array.device), array.requires_grad


ABOUT_MEMORY = frozenset(
    """ptr capacity ctype deleter _allocator _apic_capture_origin _array_interface _memory_kind _ref _storage_base_ptr
    _storage_nbytes""".split()
)
"""These attributes of an array only say where its memory is, or who owns that."""
DESCRIPTOR = "ctype"
"""Generated guards read this attribute of an array. See ``descriptor_of``."""
MODULE_REVISION = "hashers"
"""Generated guards read this attribute of a module. See ``module_watch``."""


def descriptor_of(array: wp.array) -> Any:
    """Return the object that Warp caches in ``array.ctype``, and drops when the array's gradient changes."""
    return None if array.device is None else array.__ctype__()


def raw_value(value: Any) -> Any:
    """Return the contents of a Warp scalar, vector, matrix or other ctypes value, for exact comparison."""
    return (value.value, repr(value.value)) if isinstance(value, SCALAR) else bytes(value)


def set_raw_value(value: Any, raw: Any) -> None:
    if isinstance(raw, bytes):
        ctypes.memmove(ctypes.addressof(value), raw, len(raw))
    else:
        value.value = raw[0]


def is_vector_or_matrix(cls: type) -> bool:
    return hasattr(cls, "_wp_scalar_type_")


def computes_a_value(function: Any) -> bool:
    """Return whether a callable is one of Warp's built-in functions, or one of its scalar, vector or matrix types."""
    if isinstance(function, type):
        is_value = issubclass(function, SCALAR) or is_vector_or_matrix(function)
        return is_value and getattr(function.__init__, "__module__", None) == TYPES  # type: ignore[misc]
    return type(function) is wp.Function and bool(function.is_builtin())


def is_core_type(cls: type) -> bool:
    """Return whether a class is one of Warp's arrays, values or handles, as opposed to a user's or a solver's."""
    return cls.__module__ in (TYPES, CONTEXT, CODEGEN) and not issubclass(cls, STRUCT_VALUE)


def is_warp_function(function: object) -> bool:
    """Return whether a ctypes function belongs to Warp's native library."""
    return str(getattr(function, "__name__", "")).startswith("wp_")


def struct_fields(value: internals.StructInstance) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value._cls.vars}


def struct_type(value: internals.StructInstance) -> Any:
    return value._cls


def struct_memory(value: internals.StructInstance) -> Any:
    return value._ctype


def module_watch(module: wp.Module, block_dim: int) -> tuple[list[Any], Callable[[], bool]]:
    """Tell cheaply whether a module's kernels still are what they are now.

    Warp replaces ``module.hashers`` on any edit. While it is the list's item nothing changed; else ask the function.
    """
    digest = module.get_module_hash(block_dim)
    seen = [module.hashers]

    def unchanged() -> bool:
        if module.get_module_hash(block_dim) != digest:
            return False
        seen[0] = module.hashers
        return True

    return seen, unchanged


def owns_its_bytes(value: Any) -> bool:
    """Return False for a ctypes value that is a view of memory which a kernel may write."""
    return bool(getattr(value, "_b_needsfree_", 1)) or value._b_base_ is not None
