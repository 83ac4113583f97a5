"""A deterministic launch has two ops of its own: a pass of its kernel, and a check of the status that passes leave."""

import ctypes
import functools
import struct
from collections.abc import Callable

import warp as wp

from graphcap._ir.footprints import Footprint
from graphcap._ir.ops import Op, Primitive
from graphcap._warp import expansion
from graphcap._warp.ops import device_kernels
from graphcap._warp.ops.basic import primitive_of
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.runtime import check, core, read_int32, synchronize

_kernel_keys: list[str] = []
"""This lists the key of each kernel that has a status check. A latch names a kernel by its index here."""


class KernelPass(Kernel):
    """Launches a kernel whose last ``hidden`` parameters are Warp's own, and lead to memory that no analysis sees."""

    def __init__(self, command: wp.Launch, hidden: int) -> None:
        super().__init__(command)
        self._hidden = list(zip(self.offsets, self._sizes, strict=True))[-hidden:]

    def footprint(self, op: Op) -> Footprint:
        return Footprint(writes_all="is launched in Warp's deterministic mode")

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        data = bytearray(super().relocated(op, move).data)
        for start, size in self._hidden:  # a counter's array is described there once more
            for at in range(start, start + size - 7, 8):
                data[at : at + 8] = move(int.from_bytes(data[at : at + 8], "little")).to_bytes(8, "little")
        return op._replace(data=bytes(data))


class StatusLatch(Primitive):
    """Raises the error that a graph has left in two words on the host: a bad status, and its kernel's number."""

    name = "check of deterministic launches"
    in_graph = in_body = patchable = False

    def __init__(self, device: wp.Device) -> None:
        super().__init__(device)
        # A GPU can write to pinned memory directly. There is one latch for each device, so it is never freed.
        self.address: int = (core().wp_alloc_pinned if device.is_cuda else core().wp_alloc_host)(8, None)
        check(self.address, "allocating a latch")
        self._words = (ctypes.c_int32 * 2).from_address(self.address)
        self._words[0] = 0

    def issue(self, op: Op, stream: int | None) -> None:
        if self.device.is_cuda:
            synchronize(stream)
        status, number = self._words
        if status:
            self._words[0] = 0
            raise expansion.failure(_kernel_keys[number], status)

    def footprint(self, op: Op) -> Footprint:
        return Footprint()


class StatusCheck(Kernel):
    """Raises if a status is bad: at once when issued, and from a graph once all of the call's graphs are launched."""

    patchable = False

    def __init__(self, device: wp.Device, kernel_key: str) -> None:
        super().__init__(wp.Launch(device_kernels.latch, device, block_dim=device_kernels.block_dim_on(device)))
        latch = primitive_of(StatusLatch, device)
        assert isinstance(latch, StatusLatch)
        self.name, self.afterwards, self._key = f"status of {kernel_key}", Op(latch, ()), kernel_key
        self._pack = functools.partial(struct.pack, "<QiQ", latch.address, len(_kernel_keys))
        _kernel_keys.append(kernel_key)

    def data_for(self, status: int) -> bytes:
        return bytes(self.types[0]((1,))) + self._pack(status)

    def issue(self, op: Op, stream: int | None) -> None:
        if status := read_int32(self.device, _status_of(op), stream):
            raise expansion.failure(self._key, status)

    def footprint(self, op: Op) -> Footprint:
        return Footprint(reads=((_status_of(op), _status_of(op) + 4),))


def _status_of(op: Op) -> int:
    return int.from_bytes(op.data[-8:], "little")
