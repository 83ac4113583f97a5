"""What the watcher may assume about Warp's types and functions.

A trusted function's result and work follow from its arguments alone, so the watcher guards those and does not look
inside. Any other function of Warp's is traced like the user's own.
"""

import ctypes
import enum
import functools
import re
from typing import Any

import warp as wp
import warp._src.codegen as codegen
import warp._src.context as context
import warp._src.types as warp_types

from graphcap._backend.runtime import Array, internal

WARP_INTERNALS = "warp._src"
SCALAR = (internal(warp_types, "scalar_base"), wp.bool)
STRUCT_VALUE = internal(codegen, "StructInstance")
HANDLES = (
    *(wp.Device, wp.Stream, wp.Event, wp.Graph, wp.Kernel, wp.Function, wp.Mesh, wp.Bvh, wp.Volume, wp.HashGrid),
    *(internal(context, name) for name in ("Module", "ModuleExec", "KernelHooks")),
    *(internal(codegen, "Struct"), internal(warp_types, "_ArrayAnnotationBase"), wp.Texture),
)
"""Compared by identity, and kept alive by a graph that uses them."""
DEFINITIONS = (wp.Kernel, wp.Function, codegen.Struct, type)
BUNDLES = (STRUCT_VALUE, wp.Launch, wp.indexedarray)
"""Plain objects that Warp reads whole."""


class Trust(enum.Enum):
    TRACED = enum.auto()
    READS_ARGUMENTS = enum.auto()
    FORWARDS_ARGUMENTS = enum.auto()
    """Hands its arguments on to code that is traced."""
    EDITS_SELF = enum.auto()
    """Reads its arguments, and changes the first in place."""
    DEFINES = enum.auto()
    """Creates a kernel, function or struct."""
    READS_ON_HOST = enum.auto()


_VALUE_TYPES = r"(vector|matrix|quaternion|transformation)\.<locals>\.\w+|(scalar|float|int)_base|bool|b?float\d+"
_RULES = {
    "warp._src.context": {
        Trust.FORWARDS_ARGUMENTS: r"capture_(if|while)|\w+\.__del__|Runtime\.get_device",
        Trust.READS_ARGUMENTS: r"launch(_tiled)?|copy|clone|(zeros|ones|full|empty)(_like)?|capture_(launch|begin|end)"
        r"|get_(device|stream|cuda_device|cuda_device_count|preferred_device|suggested_block_size|cuda_\w+)"
        r"|is_(cpu|cuda|device)_available|is_conditional_graph_supported|is_mempool_supported|init|wait_stream"
        r"|Device\.(is_\w+|stream|context|has_\w+|__eq__|__str__|__repr__)"
        r"|Stream\.(wait_stream|is_capturing)|Launch\.launch|Function\.__call__",
        Trust.DEFINES: r"(kernel|func|func_native|func_grad|func_replay|struct|overload)(\.<locals>\.\w+)?"
        r"|(Kernel|Function)\.__init__",
        Trust.READS_ON_HOST: r"synchronize(_\w+)?",
    },
    "warp._src.types": {
        Trust.FORWARDS_ARGUMENTS: r"\w+\.__del__|is_\w+",
        Trust.EDITS_SELF: rf"({_VALUE_TYPES})\.(__setitem__|__setattr__|set_\w+|__i(add|sub|mul|truediv|matmul)__)",
        Trust.READS_ON_HOST: r"\w*array\w*\.(numpy|list|cptr|__array__|__array_interface__|__str__)",
        Trust.READS_ARGUMENTS: rf"({_VALUE_TYPES})\.\w+|types?_\w+|vector|matrix|quaternion|transformation|constant"
        r"|(array|indexedarray|noncontiguous_array_base)\.(__(new|init|len|getitem|ctype|repr|class_getitem)__|zero_"
        r"|fill_|assign|to|flatten|reshape|view|contiguous|transpose|__cuda_array_interface__|mark_\w+)"
        r"|array\dd(\.\w+)?|_\w+Annotation\w*\.\w+|HashGrid\.build|(Mesh|Bvh)\.refit",
    },
    "warp._src.codegen": {
        Trust.EDITS_SELF: r"StructInstance\.(__setattr__|assign)",
        Trust.READS_ARGUMENTS: r"Struct\.__call__",
    },
    "warp._src.utils": {
        Trust.FORWARDS_ARGUMENTS: r"Scoped(Device|Stream|Capture)\.__(enter|exit)__",
        Trust.READS_ARGUMENTS: r"array_(scan|sum|inner|cast)|(radix|segmented)_sort_pairs|runlength_encode",
    },
    "warp._src.torch": {Trust.READS_ARGUMENTS: r"(from|to)_torch|(dtype|device)_(from|to)_torch"},
}


@functools.cache
def trust_in(module: str, qualname: str) -> Trust:
    rules = _RULES.get(module, {})
    return next((trust for trust, pattern in rules.items() if re.fullmatch(pattern, qualname)), Trust.TRACED)


def runs_user_code(arguments: list[Any]) -> bool:
    """Whether a trusted call is that of a user's ``@wp.func``, whose Python body Warp runs."""
    return bool(arguments) and isinstance(arguments[0], wp.Function) and not arguments[0].is_builtin()


def array_identity(array: Array) -> tuple[Any, ...]:
    """All that a launch, copy or fill can tell about an array."""
    grad = None if array.grad is None else array.grad.ptr
    layout = (array.ptr, array.shape, array.strides, array.dtype, id(array.device))
    return (type(array), *layout, grad, array.requires_grad, array.retain_grad, array.pinned)


def array_layout(array: Array) -> tuple[Any, ...]:
    return type(array), array.shape, array.strides, array.dtype, id(array.device), array.requires_grad


DESCRIPTOR = "ctype"
MODULE_REVISION = "hashers"
"""Attributes that generated guards read: of an array (see ``descriptor_of``) and of a module (see ``module_watch``)."""


def descriptor_of(array: Array) -> Any:
    """The object that Warp caches in ``array.ctype``, and drops when the array's gradient changes."""
    return None if array.device is None else array.__ctype__()


def raw_value(value: Any) -> Any:
    """The contents of a Warp scalar, vector, matrix or other ctypes value, for exact comparison."""
    return (value.value, repr(value.value)) if isinstance(value, SCALAR) else bytes(value)


def set_raw_value(value: Any, raw: Any) -> None:
    if isinstance(raw, bytes):
        ctypes.memmove(ctypes.addressof(value), raw, len(raw))
    else:
        value.value = raw[0]


def is_vector_or_matrix(cls: type) -> bool:
    return hasattr(cls, "_wp_scalar_type_")


def computes_a_value(function: Any) -> bool:
    """Whether a callable is one of Warp's built-in functions, or one of its scalar, vector or matrix types."""
    if isinstance(function, type):
        is_value = issubclass(function, SCALAR) or is_vector_or_matrix(function)
        return is_value and getattr(function.__init__, "__module__", None) == warp_types.__name__  # type: ignore[misc]
    return type(function) is wp.Function and bool(function.is_builtin())


def is_core_type(cls: type) -> bool:
    """Whether a class is one of Warp's arrays, values or handles, as opposed to a user's or a solver's."""
    return cls.__module__ in (warp_types.__name__, context.__name__, codegen.__name__) and not issubclass(
        cls, STRUCT_VALUE
    )


def is_warp_function(function: Any) -> bool:
    """Whether a ctypes function belongs to Warp's native library."""
    return str(getattr(function, "__name__", "")).startswith("wp_")


def struct_fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value._cls.vars}


def struct_type(value: Any) -> Any:
    return value._cls


def struct_memory(value: Any) -> Any:
    return value._ctype
