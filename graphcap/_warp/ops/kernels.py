"""Defines the primitive of a kernel launch."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import warp as wp

from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Op, Primitive
from graphcap._warp import internals
from graphcap._warp.analysis.operands import KernelOperands
from graphcap._warp.runtime import check, core


def _name_of(function: FunctionType) -> str:
    """Name a kernel. Factories tend to call all their kernels ``kernel``, so such a one takes its factory's name."""
    *makers, _ = function.__qualname__.split(".<locals>.")
    return str(makers[-1] if makers and function.__name__.strip("_") == "kernel" else function.__name__)


class Kernel(Primitive):
    """Launches a kernel. ``data`` holds the launch bounds and each argument, back to back, as the kernel gets them."""

    def __init__(self, command: wp.Launch) -> None:
        super().__init__(command.device)
        hooks = command.hooks
        self.kernel = command.kernel
        self.adjoint = command.adjoint
        self.name = _name_of(self.kernel.func) + (" (backward)" if self.adjoint else "")
        self.module_exec = command.module_exec  # keeps the compiled code loaded
        self.function = hooks.backward if self.adjoint else hooks.forward
        self.shared_bytes = hooks.backward_smem_bytes if self.adjoint else hooks.forward_smem_bytes
        self.block_dim, self.max_blocks = command.block_dim, command.max_blocks
        self.cluster_dim, self.grid_stride = hooks.cluster_dim, bool(command.grid_stride)
        self.types = [type(param) for param in command.params]
        sizes = [ctypes.sizeof(kind) for kind in self.types]
        self.offsets = [0, *itertools.accumulate(sizes[:-1])]
        self._offset_array, self._pointer_array = np.array(self.offsets, np.uint64), ctypes.c_void_p * len(sizes)
        self.bounds_size = sizes[0]
        self._size_at = self.types[0].size.offset
        self._sizes = sizes
        self.packers: dict[Any, Callable[..., Op]] = {}
        self.slow_launches = 0
        arrays = (parameter.type for parameter in self.kernel.adj.args if wp.types.is_array(parameter.type))
        self.has_nested_arrays = any(_has_an_array(array.dtype) for array in arrays)

    @functools.cached_property
    def operands(self) -> KernelOperands:
        return KernelOperands(self.kernel, self._sizes, self.adjoint)

    def threads(self, data: bytes) -> int:
        return int.from_bytes(data[self._size_at : self._size_at + 8], "little")

    def grid(self, data: bytes) -> tuple[int, int, int]:
        """Return the grid that Warp's own launch would use."""
        blocks = -(-self.threads(data) // self.block_dim)
        if self.grid_stride:
            most = self.max_blocks if self.max_blocks > 0 else 2**31 - 1
            return (blocks if blocks <= most else most - most % self.cluster_dim), 1, 1
        widest = 2**24 // self.block_dim
        x = min(blocks, max(widest - widest % self.cluster_dim, self.cluster_dim))
        rows = -(-blocks // x)
        y = min(rows, 65535)
        return x, y, -(-rows // y)

    def pointers(self, buffer: "ctypes.Array[ctypes.c_char]") -> "ctypes.Array[ctypes.c_void_p]":
        """Return one pointer for each parameter, as CUDA wants them, given ``data`` in a ctypes buffer."""
        return self._pointer_array.from_buffer_copy((self._offset_array + np.uint64(ctypes.addressof(buffer))).data)

    def cpu_arguments(self, data: bytes) -> list[Any]:
        """Return the bounds, and the one or two structs that a CPU kernel takes."""
        params = [kind.from_buffer_copy(data, offset) for kind, offset in zip(self.types, self.offsets, strict=True)]
        structs = internals.build_cpu_args_structs(self.kernel, None, params, self.adjoint)
        return [params[0], *(entry for entry in structs if entry is not None)]

    def issue(self, op: Op, stream: int | None) -> None:
        if self.device.is_cpu:
            self.function(*map(ctypes.byref, self.cpu_arguments(op.data)))
            return
        buffer = ctypes.create_string_buffer(op.data)
        failure = core().wp_cuda_launch_kernel(
            *(self.device.context, self.function, self.threads(op.data), self.max_blocks, self.block_dim),
            *(self.grid_stride, self.cluster_dim, self.shared_bytes, self.pointers(buffer), stream, None),
        )
        check(not failure, f"launching {self.name}")

    def footprint(self, op: Op) -> Footprint:
        return self.operands.footprint(op.data)

    def spans(self, op: Op) -> Sequence[Span]:
        return self.operands.memory(op.data)

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        data = bytearray(op.data)
        for at in self.operands.pointers:
            data[at : at + 8] = move(int.from_bytes(data[at : at + 8], "little")).to_bytes(8, "little")
        return op._replace(data=bytes(data))


def _has_an_array(kind: Any) -> bool:
    fields = (field.type for field in kind.vars.values()) if wp.types.type_is_struct(kind) else ()
    return any(wp.types.is_array(field) or _has_an_array(field) for field in fields)
