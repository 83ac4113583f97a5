"""What Warp's own functions and types do with memory, and how a name in a kernel finds them."""

import builtins
import ctypes
import re
from collections.abc import Iterator
from enum import Enum, auto
from types import FunctionType, ModuleType
from typing import Any

import warp as wp

from graphcap._warp import internals
from graphcap._warp.internals import Struct, builtin_functions, resolve_closure_or_global

RAW_ADDRESS = "makes an array from a raw address"


class Use(Enum):
    """Says what a built-in function does with the arrays that it is given, and with other memory."""

    VALUES = auto()  # Takes values. An array that reaches it anyway counts as written.
    READS = auto()
    WRITES = auto()
    FORWARDS = auto()  # Returns one of its arguments.
    MAPS = auto()  # Calls its first argument.
    CASTS = auto()
    PRINTS = auto()
    QUERIES = auto()  # Reads the memory behind an id.
    OPENS_MESH = auto()
    ALLOCATES = auto()  # Returns an array on the thread's stack.
    UNKNOWN = auto()


_NAMES = {
    # A tile is a copy in registers or shared memory, so what happens to it later cannot change the array.
    Use.READS: "tile_load tile_load_indexed lower_bound sample_cdf len",
    Use.WRITES: (
        "atomic_add atomic_sub atomic_min atomic_max atomic_cas atomic_exch atomic_and atomic_or atomic_xor "
        "tile_store tile_store_indexed tile_atomic_add tile_atomic_add_indexed "
        "array_store store load address view index indexref extract assign assign_inplace "
        "dense_gemm dense_gemm_batched dense_chol dense_chol_batched dense_subs dense_solve dense_solve_batched"
    ),
    Use.VALUES: (
        "tid block_dim range reversed lerp smoothstep intersect_tri_tri closest_point_edge_edge tile_query_valid"
    ),
    Use.FORWARDS: "where select copy",
    Use.MAPS: "tile_map tile_reduce",
    Use.CASTS: "cast",
    Use.PRINTS: "print printf expect_eq expect_neq expect_near breakpoint",
    Use.OPENS_MESH: "mesh_get",
    Use.ALLOCATES: "zeros empty",
}
_USES = {name: use for use, names in _NAMES.items() for name in names.split()}
_QUERY = re.compile(
    r"(tile_)?(bvh|mesh|hash_grid)_(query|get_|eval_|point_id)|iter_next|texture_sample"
    r"|volume_(sample|lookup|voxel_count|index_to_world|world_to_index)"
)
_VALUE_GROUPS = frozenset(
    {
        "Scalar Math",
        "Vector Math",
        "Quaternion Math",
        "Spatial Math",
        "Transformations",
        "Random",
        "Operators",
        "Tile Primitives",
    }
)


def use_of(builtin: wp.Function) -> Use:
    """Classify a built-in function. One that is not listed here may do anything."""
    if builtin._has_external_builtin_contract:
        return Use.UNKNOWN
    if builtin.key in _USES:
        return _USES[builtin.key]
    if _QUERY.match(builtin.key):
        return Use.QUERIES
    return Use.VALUES if builtin.group in _VALUE_GROUPS and "id" not in builtin.input_types else Use.UNKNOWN


def why_unseen(builtin: wp.Function) -> str:
    """Return the reason to give when a built-in function reaches memory that is not among the arguments."""
    if builtin.key == "array":
        return RAW_ADDRESS
    if builtin.key.startswith("volume_store"):
        return "writes to a volume by id"
    if use_of(builtin) is Use.QUERIES:
        return f"reads by id with {builtin.key}"
    return f"calls {builtin.key}, whose effects are unknown"


def resolve(function: FunctionType, path: tuple[str, ...]) -> Any:
    """Return what a dotted name that is not local means in a Python function, looking in the order that Warp does."""
    found = resolve_closure_or_global(function, path[0])
    if found is None:
        found = getattr(wp, path[0], None)
    if found is None:
        found = getattr(builtins, path[0], None)
    for name in path[1:]:
        found = getattr(found, name, builtin_functions.get(name) if found is wp else None)
    return found


def as_callee(found: Any, name: str) -> Any:
    """Return the Warp function or struct that Warp calls for an object that a kernel knows by this name, or None."""
    if found is None or isinstance(found, ModuleType):
        return None
    if isinstance(found, wp.Function):
        return found
    if name in builtin_functions:
        return builtin_functions[name]
    if hasattr(found, "_wp_generic_type_str_"):
        return builtin_functions.get(found._wp_constructor_)
    if isinstance(found, Struct):
        return found
    return builtin_functions.get(getattr(found, "__name__", None))


def arrays_in(kind: Any) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield the field path and the number of dimensions of each array in a value of this type."""
    if wp.types.is_array(kind):
        yield (), kind.ndim
    elif isinstance(kind, Struct) or kind is wp.Mesh:
        for name, field in kind.vars.items():
            for path, ndim in arrays_in(field.type):
                yield (name, *path), ndim


def is_plain(kind: Any) -> bool:
    """Return whether a value of this type is only numbers, with no pointer or handle of Warp's inside."""
    if isinstance(kind, Struct):
        return all(is_plain(field.type) for field in kind.vars.values())
    if not isinstance(kind, type):
        return False
    return (
        kind in (int, float, bool)
        or issubclass(kind, internals.scalar_and_bool_types)
        or (issubclass(kind, ctypes.Array) and hasattr(kind, "_wp_scalar_type_"))
    )
