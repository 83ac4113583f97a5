"""Which of Warp's functions the tracer takes on trust.

A trusted function's result and work follow from its arguments alone, so the tracer guards those and does not look
inside. Any other function of Warp's is traced like the user's own.
"""

import enum
import functools
import re
from typing import Any

import warp as wp


class Trust(enum.Enum):
    TRACED = enum.auto()
    READS_ARGUMENTS = enum.auto()
    FORWARDS_ARGUMENTS = enum.auto()
    """Hands its arguments on to code that is traced."""
    EDITS_SELF = enum.auto()
    """Reads its arguments, and changes the first in place."""
    EDITS_STRUCT = enum.auto()
    EDITS_TAPE = enum.auto()
    """Trusted on a tape that the step has made, and traced on an older one."""
    DEFINES = enum.auto()
    """Creates a kernel, function or struct."""
    DEFINES_KERNEL = enum.auto()
    """The decorator that ``wp.kernel(...)`` returns."""
    READS_ON_HOST = enum.auto()
    READS_STACK = enum.auto()
    """Tells the line that it was called for, which is the same each time."""


_VALUE_TYPES = r"(vector|matrix|quaternion|transformation)\.<locals>\.\w+|(scalar|float|int)_base|bool|b?float\d+"

_RULES = {
    "warp._src.context": {
        Trust.FORWARDS_ARGUMENTS: r"capture_(if|while)|\w+\.__del__|Runtime\.get_device|ContextGuard\.__\w+__"
        r"|Function\.get_overload",
        Trust.READS_ARGUMENTS: r"launch(_tiled)?|(adj_)?copy|clone|(zeros|ones|full|empty)(_like)?"
        r"|capture_(launch|begin|end)"
        r"|get_(device|stream|cuda_device|cuda_device_count|preferred_device|suggested_block_size|cuda_\w+)"
        r"|is_(cpu|cuda|device)_available|is_conditional_graph_supported|is_mempool_supported|init|wait_stream"
        r"|Device\.(is_\w+|stream|context|has_\w+|__eq__|__str__|__repr__)"
        r"|Stream\.(wait_stream|is_capturing)|Launch\.launch|Function\.__call__",
        Trust.DEFINES_KERNEL: r"kernel\.<locals>\.wrapper",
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
        r"|array\dd(\.\w+)?|_\w+Annotation\w*\.\w+|HashGrid\.build|(Mesh|Bvh)\.refit|Bvh\.rebuild"
        r"|Volume\.(rebuild|get_(grid_info|tiles|voxels|tile_count|voxel_count|voxel_size))",
    },
    "warp._src.codegen": {
        Trust.EDITS_STRUCT: r"StructInstance\.(__setattr__|assign)",
        Trust.FORWARDS_ARGUMENTS: "get_arg_type",
        Trust.READS_ARGUMENTS: r"Struct\.__call__",
    },
    "warp._src.utils": {
        Trust.FORWARDS_ARGUMENTS: r"Scoped(Device|Stream|Capture)\.__(enter|exit)__",
        Trust.READS_ARGUMENTS: r"array_(scan|sum|inner|cast)|(radix|segmented)_sort_pairs|runlength_encode",
    },
    "warp._src.tape": {Trust.EDITS_TAPE: r"Tape\.(get_adjoint|record_scope_(begin|end))"},
    # Warp 1.17 only looks for deprecated names there. The tracer guards the attribute as it does any module's.
    "warp.config": {Trust.FORWARDS_ARGUMENTS: r"_ConfigModule\.__getattribute__"},
    "warp._src.deterministic": {Trust.READS_ARGUMENTS: r"\w+\.<locals>\.DeterministicLaunch\.launch"},
    "warp._src.torch": {Trust.READS_ARGUMENTS: r"(from|to)_torch|(dtype|device)_(from|to)_torch"},
}


@functools.cache
def trust_in_warp(module: str, qualname: str) -> Trust:
    rules = _RULES.get(module, {})
    return next((trust for trust, pattern in rules.items() if re.fullmatch(pattern, qualname)), Trust.TRACED)


def runs_user_code(arguments: list[Any]) -> bool:
    """Whether a trusted call is that of a user's ``@wp.func``, whose Python body Warp runs."""
    return bool(arguments) and isinstance(arguments[0], wp.Function) and not arguments[0].is_builtin()


def is_made_on_trust(function: Any) -> bool:
    """Whether it is a closure that a trusted function has made, as ``wp.copy`` does for a tape."""
    maker, *inner = function.__code__.co_qualname.split(".<locals>.")
    return (
        len(inner) == 1
        and trust_in_warp(function.__globals__.get("__name__") or "", maker) is Trust.READS_ARGUMENTS
        and inner[0] == "<lambda>"
    )


POOL_LENDS = ("warp._src.fem.cache", "TemporaryStore.borrow")
SPARSE_LENDS = ("warp._src.sparse", "BsrMatrix._setup_nnz_sync_transfer")
"""Methods that recycle memory from finalizers, which no tracer sees. See ``_trace/takeover/plain_forms.py``."""
