"""Hooks for the updates of meshes, trees and hash grids, whose native calls name them by an id alone."""

import weakref
from collections.abc import Callable
from typing import Any

from graphcap._cpython.weak import private
from graphcap._cuda.spatial import GridBuild, MeshRefit, SpatialUpdate
from graphcap._ir.listener import Listener
from graphcap._warp import internals
from graphcap._warp.hooks.library import library
from graphcap._warp.hooks.patcher import Handler, hook
from graphcap._warp.natives import stays_in_place
from graphcap._warp.ops.basic import by_value

_primitives: "weakref.WeakKeyDictionary[Any, dict[str, SpatialUpdate]]" = private(weakref.WeakKeyDictionary())


def _record_as(method: Callable[..., object], symbol: str, kind: type[SpatialUpdate]) -> None:
    @hook(method)
    def handler(listener: Listener, original: Handler, owner: Any, *args: object) -> object:
        def record(listener: Listener, _: str, real: Callable[..., Any], data: tuple[Any, ...]) -> Any:
            known = _primitives.setdefault(owner, {})
            primitive = known.get(symbol) or known.setdefault(symbol, kind(owner, symbol))
            return listener.record(primitive, tuple(map(by_value, data)), owner.device.stream.cuda_stream) or real(
                *data
            )

        if owner.device.is_cpu or not stays_in_place(owner):
            return original(owner, *args)
        with library.handling({symbol: record}):
            return original(owner, *args)


_record_as(internals.refit_mesh, "wp_mesh_refit_device", MeshRefit)
_record_as(internals.refit_bvh, "wp_bvh_refit_device", SpatialUpdate)
_record_as(internals.rebuild_bvh, "wp_bvh_rebuild_device", SpatialUpdate)
_record_as(internals.build_hash_grid, "wp_hash_grid_update_device", GridBuild)
