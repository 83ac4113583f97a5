"""Torch ops in the op record: each is captured by itself into a small graph, and a random draw is kept as a call."""

import contextlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import warp as wp

from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Handle
from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Op, Primitive
from graphcap._ops.basic import Captured
from graphcap._torch import side_stream
from graphcap._warp.runtime import any_warp_capture, check

_retired: list[Any] = []


class Pool:
    """Memory for torch's temporaries that no tensor outside the graph is ever given."""

    def __init__(self, device: wp.Device) -> None:
        self.device = device
        with torch.cuda.device(device.ordinal):
            self.pool = torch.cuda.MemPool()
        self._retire = _retired.append

    def capture(self, work: Callable[[], object]) -> tuple[Any, Handle]:
        """The result of a torch call, and the graph of the work that would fill it in."""
        driver, ordinal = driver_of(self.device), self.device.ordinal
        stream = torch_stream(ordinal, driver.stream)
        with driver.current(), torch.cuda.stream(stream), torch.cuda.use_mem_pool(self.pool, ordinal):
            return driver.capture(work)

    def __del__(self) -> None:
        # Destroying a pool frees at once, which would break a capture that the collector happened to interrupt.
        self._retire(self.pool)


def release_retired_pools() -> None:
    if _retired and not any_warp_capture() and not side_stream(torch.cuda.current_device()):
        _retired.clear()


class TorchOp(Captured):
    def __init__(self, name: str, pool: Pool, graph: Handle, touched: Sequence[Span], written: Sequence[Span]) -> None:
        super().__init__(pool.device)
        self._driver = driver_of(pool.device)
        self.name, self.pool, self.graph, self._written, self._touched = name, pool, graph, written, touched
        self.is_empty = not self._driver.nodes_of(graph)

    def issue(self, op: Op, stream: int | None) -> None:
        executable = self._driver.instantiate(self.graph, stream)
        launched = self._driver.launcher(executable)(stream)
        self._driver.destroy(None, executable)
        check(launched, self.name)

    def footprint(self, op: Op) -> Footprint:
        # Its own temporaries, and a library's workspace, may be memory that any earlier op has used.
        return Footprint(writes_all=f"torch op {self.name}")

    def spans(self, op: Op) -> Sequence[Span]:
        return self._touched

    def may_write(self, op: Op) -> Sequence[Span]:
        return self._written

    def __del__(self) -> None:
        self._driver.destroy(self.graph)


class Draw(Primitive):
    """``data``: a function that draws random numbers into a buffer.

    It runs on every call as it would eagerly, so the numbers are eager's own, for any generator and any seed.
    """

    in_graph = in_body = patchable = False

    def __init__(self, device: wp.Device, name: str, hoisted: bool) -> None:
        super().__init__(device)
        self.name, self.hoisted = name, hoisted

    def issue(self, op: Op, stream: int | None) -> None:
        current = side_stream(self.device.ordinal)
        ordered = current == (stream or 0) or (not current and self.device.stream.is_blocking)
        with contextlib.nullcontext() if ordered else torch.cuda.stream(torch_stream(self.device.ordinal, stream)):
            op.data[0]()

    def spans(self, op: Op) -> Sequence[Span]:
        return ()


@lru_cache(maxsize=64)
def torch_stream(ordinal: int, handle: int | None) -> torch.cuda.Stream:
    if not handle:
        return torch.cuda.default_stream(ordinal)
    return torch.cuda.ExternalStream(handle, device=ordinal)  # type: ignore[no-untyped-call]
