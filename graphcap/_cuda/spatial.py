"""Updates of a GPU's meshes, trees and hash grids. Their nodes freeze addresses that Warp keeps on the host."""

import ctypes
import functools
import weakref

import warp as wp

from graphcap._cuda.driver import driver_of
from graphcap._ir.ops import Op
from graphcap._warp import internals
from graphcap._warp.ops.basic import Native
from graphcap._warp.runtime import core


class SpatialUpdate(Native):
    """Refits or rebuilds one tree, whose memory never moves. Another tree may get its id, but not its primitive."""

    def __init__(self, owner: wp.Bvh | wp.Mesh | wp.HashGrid, symbol: str) -> None:
        super().__init__(owner.device, symbol)
        self.in_graph, self._owner = True, weakref.ref(owner)


class MeshRefit(SpatialUpdate):
    def frozen_state(self) -> object:
        mesh = self._owner()
        return mesh and (mesh.points.ptr, mesh.points.strides)


class GridBuild(SpatialUpdate):
    """Builds a hash grid. Any larger build moves the grid's buffers, and only a real build shows where they are now."""

    def __init__(self, owner: wp.HashGrid, symbol: str) -> None:
        super().__init__(owner, symbol)
        self._descriptor: bytes | None = None
        self._copies: dict[bytes, ctypes.Array[ctypes.c_char]] = {}

    def frozen_state(self) -> object:
        return self._descriptor

    def trial_key(self, op: Op) -> object:
        *_, points, groups = op.data
        return self, internals.array_t.from_buffer_copy(points).shape[0], groups is None

    def issue(self, op: Op, stream: int | None) -> None:
        super().issue(op, stream)
        if not core().wp_cuda_stream_is_capturing(stream):
            self._descriptor = ctypes.string_at(*self._staging(op))

    def _staging(self, op: Op) -> tuple[int, int]:
        """Return the address and size of the static variable from which Warp uploads every grid of this type."""
        if (kind := op.data[1]) not in _stagings:
            _stagings[kind] = driver_of(self.device).upload_of(functools.partial(super().issue, op))
        return _stagings[kind]

    def keep(self, descriptor: bytes) -> int:
        """Copy a grid's descriptor for a node to upload, as the next build overwrites Warp's. Return its address."""
        return ctypes.addressof(self._copies.setdefault(descriptor, ctypes.create_string_buffer(descriptor)))


_stagings: dict[int, tuple[int, int]] = {}
