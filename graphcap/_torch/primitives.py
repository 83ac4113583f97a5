"""Torch ops in the op record: each is captured by itself into a small graph, or else kept as a call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Handle
from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Op, Primitive
from graphcap._ops.basic import Captured
from graphcap._torch import side_stream
from graphcap._warp.runtime import any_warp_capture, check

_retired: list[Any] = []
_failed: list[torch.cuda.CUDAGraph] = []


class Memory(NamedTuple):
    touched: Sequence[Span]
    written: Sequence[Span]


@functools.cache
def _workshop(ordinal: int, launched_on: int | None) -> tuple[wp.Stream, Any]:
    """A stream to capture on, and a pool for its libraries' workspaces, for all graphs that run in one stream's order.

    Torch keeps a workspace for each stream, and anyone may have it freed. This pool then keeps the memory.
    """
    with torch.cuda.device(ordinal):
        return driver_of(wp.get_cuda_device(ordinal)).new_stream(), torch.cuda.MemPool()


class Pool:
    """Memory for torch's temporaries that no tensor outside the graph is ever given."""

    def __init__(self, device: wp.Device) -> None:
        self.device, self._retire = device, _retired.append
        self._stream, self._workspaces = _workshop(device.ordinal, device.stream.cuda_stream)
        self.stream: int = self._stream.cuda_stream
        self._first: torch.cuda.CUDAGraph | None = None
        """Once the last of its graphs has died, torch would refuse to capture into the pool again."""
        with torch.cuda.device(device.ordinal):
            self.pool = torch.cuda.MemPool()

    def frees(self) -> int:
        """How many blocks torch has freed on the device so far. An op that raises this had temporaries of its own."""
        return int(torch._C._cuda_memoryStats(self.device.ordinal)["allocation"]["all"]["freed"])

    def _enter(self, pool: Any, block: Undoing) -> None:
        ordinal, before = self.device.ordinal, torch.cuda.current_stream(self.device.ordinal)
        block.undos += [functools.partial(torch.cuda.set_device, torch.cuda.current_device())]
        block.undos += [functools.partial(torch.cuda.set_stream, before)]
        torch.cuda.set_stream(torch_stream(ordinal, self._stream.cuda_stream))
        block.undos.append(functools.partial(_leave_pool, ordinal, pool.id))
        torch._C._cuda_beginAllocateCurrentThreadToPool(ordinal, pool.id)

    def capture(self, work: Callable[[], object], may_use_blas: bool) -> tuple[Any, Handle]:
        """The result of a torch call, and the graph of the work that would fill it in."""
        driver = driver_of(self.device)
        if may_use_blas:
            self._make_workspaces()
        with driver.current(), Undoing() as block:
            self._enter(self.pool, block)
            return driver.capture(work, self._stream)

    def capture_whole(self, work: Callable[[], object], may_use_blas: bool) -> tuple[Any, torch.cuda.CUDAGraph]:
        """The same as a graph of torch's own, which can hold random draws."""
        ordinal = self.device.ordinal
        if may_use_blas:
            self._make_workspaces()
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.current_stream(ordinal)
        side = torch_stream(ordinal, self.stream)
        with torch.inference_mode(False):  # all graphs share the tensors that this makes for the seed
            graph.register_generator_state(torch.cuda.default_generators[ordinal])

        def end() -> None:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()

        # A capture begins by resetting the generator's offset on the device, which earlier graphs may yet read.
        side.wait_stream(before)
        try:
            with Undoing(functools.partial(before.wait_stream, side), functools.partial(torch.cuda.set_stream, before)):
                torch.cuda.set_stream(side)
                with Undoing(end):
                    graph.capture_begin(cast(Any, self.pool.id), "relaxed")
                    return work(), graph
        except BaseException:
            _failed.append(graph)  # torch may have left its allocators pointing at it
            _leave_pool(ordinal, self.pool.id)
            raise
        finally:
            self._first = self._first or graph

    def _make_workspaces(self) -> None:
        """cuBLAS and cuBLASLt each take theirs at the first product, and a capture does not run it."""
        with (driver := driver_of(self.device)).current(), Undoing() as block:
            self._enter(self._workspaces, block)
            square = torch.empty(16, 16, device=self.device.alias)
            _, graph = driver.capture(lambda: torch.addmm(square[0], square, square) @ square, self._stream)
            driver.destroy(graph)

    def __del__(self) -> None:
        # Destroying a pool frees at once, which would break a capture that the collector happened to interrupt.
        if "pool" in vars(self):
            self._retire((self.device, self.pool, self._first))


def _leave_pool(ordinal: int, pool: tuple[int, int]) -> None:
    with contextlib.suppress(RuntimeError):  # it has not been entered, or has been left
        torch._C._cuda_endAllocateToPool(ordinal, pool)
        torch._C._cuda_releasePool(ordinal, pool)


def release_retired_pools() -> None:
    if _retired and not any_warp_capture() and not side_stream(torch.cuda.current_device()):
        for ordinal in {device.ordinal for device, *_ in _retired}:
            torch.cuda.synchronize(ordinal)  # expandable segments are unmapped without waiting for their last launch
        _retired.clear()


class TorchOp(Captured):
    def __init__(self, name: str, pool: Pool, graph: Handle, memory: Memory) -> None:
        super().__init__(pool.device)
        self._driver = driver_of(pool.device)
        self.name, self.pool, self.graph, self._memory = name, pool, graph, memory
        self.is_empty = not self._driver.nodes_of(graph)
        self.certain: Footprint | None = None

    def issue(self, op: Op, stream: int | None) -> None:
        executable = self._driver.instantiate(self.graph, stream)
        launched = self._driver.launcher(executable)(stream)
        self._driver.destroy(None, executable)
        check(launched, self.name)

    def footprint(self, op: Op) -> Footprint:
        return self.certain or Footprint(writes_all=f"torch op {self.name}")

    def spans(self, op: Op) -> Sequence[Span]:
        return self._memory.touched

    def may_write(self, op: Op) -> Sequence[Span]:
        return self._memory.written

    def __del__(self) -> None:
        if "graph" in vars(self):
            self._driver.destroy(self.graph)


class Reissued(Primitive):
    """An op that no graph may hold. It has run once already, and each replay runs it again into the same tensors.

    So a random draw gives eager's own numbers, for any generator and any seed.
    """

    in_graph = in_body = patchable = False

    def __init__(self, device: wp.Device, name: str, work: Callable[[], object], memory: Memory, hoisted: bool) -> None:
        super().__init__(device)
        self.name, self.hoisted, self._work, self._memory = name, hoisted, work, memory
        self._is_done = True
        # It was heard below autograd and autocast, so those must not see it again.
        self._excluded = torch._C._dispatch_tls_local_exclude_set()

    def issue(self, op: Op, stream: int | None) -> None:
        if self._is_done:
            self._is_done = False
            return
        with on_stream(self.device, stream), torch._C._ExcludeDispatchKeyGuard(self._excluded):
            self._work()

    def spans(self, op: Op) -> Sequence[Span]:
        return self._memory.touched

    def may_write(self, op: Op) -> Sequence[Span]:
        return self._memory.written


def on_stream(device: wp.Device, stream: int | None) -> contextlib.AbstractContextManager[object]:
    """Have torch work in order with a stream."""
    current = device.is_cuda and side_stream(device.ordinal)
    if device.is_cpu or current == (stream or 0) or (not current and device.stream.is_blocking):
        return contextlib.nullcontext()
    return torch.cuda.stream(torch_stream(device.ordinal, stream))


@functools.lru_cache(maxsize=64)
def torch_stream(ordinal: int, handle: int | None) -> torch.cuda.Stream:
    if not handle:
        return torch.cuda.default_stream(ordinal)
    return torch.cuda.ExternalStream(handle, device=ordinal)  # type: ignore[no-untyped-call]
