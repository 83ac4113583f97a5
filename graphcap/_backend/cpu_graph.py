"""Warp's CPU graphs, recorded from ops.

Recording uses Warp's native state, which is per thread, and leaves its process-wide Python slot alone. So other
threads can go on launching while a graph is built.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import warp._src.apic.types as apic

from graphcap._backend.device_kernels import decide_op
from graphcap._backend.kernels import Kernel
from graphcap._backend.ops import If, Op, While
from graphcap._backend.runtime import check, core


class CpuGraph:
    def __init__(self, ops: Sequence[Op]) -> None:
        self._destroy = core().wp_apic_destroy_state
        self._state = core().wp_apic_create_state()
        self._ops = ops  # their sites keep the compiled kernels loaded
        self._replay = functools.partial(core().wp_apic_cpu_replay_state, self._state)
        core().wp_apic_begin_recording(self._state, 1)
        try:
            record(self._state, ops)
        finally:
            core().wp_apic_end_recording(self._state)

    def launch(self, stream: None) -> None:
        if not self._replay():
            check(False, "replaying a CPU graph")

    def __del__(self) -> None:
        self._destroy(self._state)


def append_to_capture(graph: Any, ops: Sequence[Op]) -> None:
    """Add ops to the user's open capture."""
    record(graph.apic_state, ops)


def record(state: Any, ops: Sequence[Op]) -> None:
    """Add ops to the capture that this thread is recording."""
    for op in ops:
        if isinstance(op.site, Kernel):
            _record_launch(state, op.site, op.data)
        elif isinstance(op.site, If) and not op.data[0]:
            record(state, op.bodies[0])
        elif isinstance(op.site, If):
            _record_conditional(state, apic.APIC_OP_IF, op.data[0], *op.bodies)
        elif not isinstance(op.site, While):
            op.site.issue(op, None)  # Warp's native functions record themselves
        elif op.data[2]:
            record(state, [decide_op(op, again=False)])
            _record_conditional(state, apic.APIC_OP_WHILE, op.data[1] + 4, (*op.bodies[0], decide_op(op, again=True)))
        else:
            _record_conditional(state, apic.APIC_OP_WHILE, op.data[0], op.bodies[0])


def _record_conditional(state: Any, kind: int, flag: int, first: Sequence[Op], second: Sequence[Op] = ()) -> None:
    # Warp finds regions by their first address, and would take four bytes there for the whole of a longer array.
    region = core().wp_apic_register_memory_region_by_ptr(state, flag - 1, 5, 1)
    bodies = []
    for body in (first, second):
        start = core().wp_apic_begin_branch(state)
        record(state, body)
        bodies.append(core().wp_apic_end_branch(state, start))
    core().wp_apic_record_conditional(state, kind, region, 1, *bodies)


def _record_launch(state: Any, site: Kernel, data: bytes) -> None:
    bounds, *structs = site.cpu_arguments(data)
    # Each struct is recorded whole, as one parameter with nothing to relocate: the graph never leaves this process.
    values = ctypes.create_string_buffer(b"".join(structs))
    records = [
        apic.APICLaunchParamRecord(1, 0, ctypes.sizeof(structs[0]) * index, ctypes.sizeof(entry), 8)
        for index, entry in enumerate(structs)
    ]
    function = ctypes.cast(site.function, ctypes.c_void_p)
    info = apic.APICLaunchInfo()
    info.kernel_key, info.module_hash = b"%x" % (function.value or 0), b"graphcap"
    info.is_forward, info.kernel_dim = not site.adjoint, len(bounds.shape)
    info.params, info.adj_params, info.num_params = ctypes.pointer(records[0]), ctypes.pointer(records[-1]), 1
    info.value_data, info.value_data_size = ctypes.cast(values, ctypes.POINTER(ctypes.c_uint8)), len(values)
    core().wp_apic_register_cpu_kernel(state, info.kernel_key, info.module_hash, function, function)
    core().wp_cpu_launch_kernel(function, ctypes.byref(bounds), None, None, ctypes.byref(info))
