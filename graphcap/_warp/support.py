"""Checks that this version of Warp is one whose internals graphcap knows."""

import functools
import pkgutil

import warp as wp

from graphcap._ir.requirements import Mismatch
from graphcap._warp import internals, versions

NATIVES = {
    0: "wp_apic_create_state wp_apic_get_recording_state",
    1: "wp_free_host wp_apic_begin_branch wp_apic_cpu_replay_state wp_apic_destroy_state wp_apic_end_recording "
    "wp_cuda_context_get_stream wp_cuda_stream_get_capture_id wp_cuda_stream_is_capturing wp_cuda_stream_synchronize "
    "wp_cuda_thread_exchange_capture_mode wp_mesh_refit_device wp_bvh_refit_device wp_bvh_rebuild_device",
    2: "wp_alloc_host wp_alloc_pinned wp_free_device_default wp_apic_begin_recording wp_apic_end_branch "
    "wp_cuda_graph_destroy wp_cuda_graph_exec_destroy wp_cuda_graph_launch",
    3: "wp_alloc_device_default wp_free_device_async wp_memcpy_h2h wp_memset_host wp_cuda_context_set_stream "
    "wp_cuda_graph_end_capture wp_cuda_event_record",
    4: "wp_alloc_device_async wp_memtile_host wp_array_fill_host wp_apic_register_memory_region_by_ptr "
    "wp_cuda_graph_begin_capture wp_cuda_graph_create_exec wp_cuda_stream_wait_stream",
    5: "wp_memcpy_d2d wp_memcpy_d2h wp_memcpy_h2d wp_memset_device wp_memtile_device wp_array_fill_device "
    "wp_apic_register_cpu_kernel wp_cpu_launch_kernel wp_hash_grid_update_device",
    6: "wp_array_copy_device wp_apic_record_conditional",
    11: "wp_cuda_launch_kernel",
}
"""graphcap calls these native functions, or reads their arguments. The key is the number of arguments."""


@functools.cache
def mismatch() -> Mismatch | None:
    """Return how this Warp differs from the known ones, or None if stages may use graphs.

    Whatever is about to record asks first, so no hook is installed meanwhile.
    """
    if versions.VERSION < versions.OLDEST:
        return Mismatch("Warp", wp.__version__, (f"it is older than {'.'.join(map(str, versions.OLDEST))}",))
    differences = internals.differences or _native_differences()
    return Mismatch("Warp", wp.__version__, tuple(differences)) if differences else None


def _native_differences() -> list[str]:
    wp.init()
    library, found = pkgutil.resolve_name(f"{internals.CONTEXT}.runtime").core, []
    for expected, symbols in NATIVES.items():
        for symbol in symbols.split():
            if (function := getattr(library, symbol, None)) is None:
                found.append(f"its library has no {symbol}")
            elif (count := len(function.argtypes or ())) != expected:
                found.append(f"{symbol} takes {count} arguments, not {expected}")
    return found
