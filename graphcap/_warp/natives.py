"""Says what each function of Warp's native library means for recorded work. One that is not listed splits the step."""

import enum
import functools
import re

import warp as wp

from graphcap._ir.causes import Code


class NativeRole(enum.Enum):
    HARMLESS = enum.auto()
    """The function neither reads nor writes array memory."""
    RELEASE = enum.auto()
    """The function destroys something that recorded work may still need, so it waits for that work."""
    NODE = enum.auto()
    """The function only enqueues work, which a graph can hold anywhere."""
    STREAM_NODE = enum.auto()
    """The function only enqueues work, on the current device, as no argument names one."""
    SCRATCH = enum.auto()
    """The function enqueues work on the current device, and allocates scratch memory, which a conditional may not."""
    SORT = enum.auto()
    """The function needs scratch memory too, but in a conditional body it takes that ahead of time."""
    BETWEEN = enum.auto()
    """The function can be deferred, but runs between graphs, as it reads or keeps state on the host."""
    UNKNOWN = enum.auto()


_ROLES = {
    NativeRole.HARMLESS: r"builtin_.*|\w+_bits_to_float|float_to_\w+_bits|get_error_string|is_\w+|alloc_tracker_.*"
    r"|cuda_context_(get_\w+|is_primary|push_current|pop_current|set_current|set_stream)|cuda_get_.*"
    r"|cuda_device_(get|is)_.*|cuda_driver_.*|cuda_stream_(is_\w+|get_\w+|create|register)|cuda_event_create"
    r"|cuda_(load_module|compile_\w+|configure_\w+|set_kernel_\w+|is_\w+|pointer_get_memory_kind)|cuda_toolkit_version"
    r"|\w+_temp_storage_size|deterministic_\w+_workspace_size|nvrtc_.*|take_cpu_block_error"
    r"|apic_(get|register)_.*|alloc_pinned|alloc_device_managed"
    r"|volume_get_(grid_info|tile_and_voxel_count|voxel_size)",
    NativeRole.RELEASE: r"free_.*|\w+_destroy(_device|_host)?|cuda_unload_module|apic_destroy_.*",
    NativeRole.NODE: r"array_fill_(device|host)|array_copy_device|memtile_device",
    NativeRole.STREAM_NODE: r"deterministic_(sort_reduce|counter_(scan|writeback|validate_replay))_device",
    NativeRole.SCRATCH: r"(array_(scan|sum|inner)|runlength_encode)_[a-z0-9]+_(device|host)|bsr_\w+_device"
    r"|volume_((index_)?rebuild_from_\w+|get_(tiles|voxels))_device",
    NativeRole.SORT: r"(radix|segmented)_sort_pairs_[a-z0-9]+_(device|host)",
    # On a GPU, `_cuda/spatial_hooks.py` takes those updates that a graph can hold.
    NativeRole.BETWEEN: r"(hash_grid_update|mesh_refit|bvh_re(fit|build))_(device|host)|array_copy_host|bsr_\w+_host"
    r"|volume_((index_)?rebuild_from_\w+|get_(tiles|voxels))_host",
}


@functools.cache
def role_of(symbol: str) -> NativeRole:
    name = symbol.removeprefix("wp_")
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), NativeRole.UNKNOWN)


def code_for(symbol: str) -> Code:
    """Return why a function without a role needs the host."""
    if "synchronize" in symbol or "query" in symbol:
        return Code.WAITS
    return {"wp_memcpy_d2h": Code.READS_BACK, "wp_memcpy_h2d": Code.UPLOADS}.get(symbol, Code.CALLS_NATIVE)


def stays_in_place(owner: object) -> bool:
    """Return False for a tree of cuBQL's, whose rebuild waits for the device and allocates the whole tree anew."""
    return not isinstance(owner, wp.Bvh) or owner._constructor.name != "CUBQL"


def takes_a_handle(symbol: str) -> bool:
    """Return whether a function works on the device of a mesh, tree, grid or volume, and not on the current one."""
    return symbol.removeprefix("wp_").startswith(("mesh_", "bvh_", "hash_grid_", "volume_"))
