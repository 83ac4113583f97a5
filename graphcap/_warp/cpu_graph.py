"""Warp's CPU graphs, recorded from ops.

Recording uses Warp's native state, which is per thread, and leaves its process-wide Python slot alone. So other
threads can go on launching while a graph is built.
"""

import ctypes
import functools
import gc
from collections.abc import Iterator, Sequence

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.ops import Op, Patch, flatten, issue_all
from graphcap._warp import internals, versions
from graphcap._warp.ops.basic import If, Native, While
from graphcap._warp.ops.device_kernels import decide_op
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.runtime import check, core


class CpuGraph:
    patches: Sequence[Patch] = ()
    _state = 0

    def __init__(self, ops: Sequence[Op]) -> None:
        self._destroy = core().wp_apic_destroy_state
        self._state = state = core().wp_apic_create_state()
        self._ops = ops  # their primitives keep the compiled kernels loaded
        self._replay = functools.partial(core().wp_apic_cpu_replay_state, self._state)
        end = functools.partial(core().wp_apic_end_recording, state)
        with Undoing(gc.enable if gc.isenabled() else gc.disable, end):
            gc.disable()  # freeing an array runs the call's pending work, which would be recorded instead
            core().wp_apic_begin_recording(state, 1)
            record(state, ops)

    def launch(self, stream: int | None) -> None:
        if not self._replay():
            check(False, "replaying a CPU graph")

    def __del__(self) -> None:
        if self._state:
            self._destroy(self._state)


class PatchableCpuGraph:
    """Warp's CPU graphs cannot be patched, so this keeps each op's operands itself, and issues the ops again."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops, self._data = ops, [op.data for op in flatten(ops)]
        self.patches = [functools.partial(self._data.__setitem__, index) for index in range(len(self._data))]

    def launch(self, stream: int | None) -> None:
        issue_all(_with_data(self._ops, iter(self._data)), stream)


def _with_data(ops: Sequence[Op], data: Iterator[object]) -> tuple[Op, ...]:
    return tuple([Op(op.primitive, next(data), tuple([_with_data(body, data) for body in op.bodies])) for op in ops])


def can_record(op: Op) -> bool:
    """Return whether a ``CpuGraph`` can hold the op."""
    unrecorded = isinstance(op.primitive, Native) and op.primitive.symbol in versions.UNRECORDED_ON_CPU
    return not op.bindings and not unrecorded and not op.primitive.is_torch


def record(state: int, ops: Sequence[Op]) -> None:
    """Add ops to the capture that this thread is recording."""
    for op in ops:
        if isinstance(op.primitive, Kernel):
            _record_launch(state, op.primitive, op.data)
        elif isinstance(op.primitive, If) and not op.data[0]:
            record(state, op.bodies[0])
        elif isinstance(op.primitive, If):
            _record_conditional(state, internals.APIC_OP_IF, op.data[0], *op.bodies)
        elif not isinstance(op.primitive, While):
            op.primitive.issue(op, None)  # Warp's native functions record themselves
        elif op.data[2]:
            go = op.data[1] + 4
            record(state, [decide_op(op, False, go)])
            _record_conditional(state, internals.APIC_OP_WHILE, go, (*op.bodies[0], decide_op(op, True, go)))
        else:
            _record_conditional(state, internals.APIC_OP_WHILE, op.data[0], op.bodies[0])


def _record_conditional(state: int, kind: int, flag: int, first: Sequence[Op], second: Sequence[Op] = ()) -> None:
    # Warp finds regions by their first address, and would take four bytes there for the whole of a longer array.
    region = core().wp_apic_register_memory_region_by_ptr(state, flag - 1, 5, 1)
    bodies = []
    for body in (first, second):
        start = core().wp_apic_begin_branch(state)
        record(state, body)
        bodies.append(core().wp_apic_end_branch(state, start))
    core().wp_apic_record_conditional(state, kind, region, 1, *bodies)


def _record_launch(state: int, primitive: Kernel, data: bytes) -> None:
    bounds, *structs = primitive.cpu_arguments(data)
    # Each struct is recorded whole, as one parameter with nothing to relocate: the graph never leaves this process.
    values = ctypes.create_string_buffer(b"".join(structs))
    records = [
        internals.APICLaunchParamRecord(1, 0, ctypes.sizeof(structs[0]) * index, ctypes.sizeof(entry), 8)
        for index, entry in enumerate(structs)
    ]
    function = ctypes.cast(primitive.function, ctypes.c_void_p)
    info = internals.APICLaunchInfo()
    info.kernel_key, info.module_hash = b"%x" % (function.value or 0), b"graphcap"
    info.is_forward, info.kernel_dim = not primitive.adjoint, len(bounds.shape)
    info.params, info.adj_params, info.num_params = ctypes.pointer(records[0]), ctypes.pointer(records[-1]), 1
    info.value_data, info.value_data_size = ctypes.cast(values, ctypes.POINTER(ctypes.c_uint8)), len(values)
    core().wp_apic_register_cpu_kernel(state, info.kernel_key, info.module_hash, function, function)
    core().wp_cpu_launch_kernel(function, ctypes.byref(bounds), None, None, ctypes.byref(info))
