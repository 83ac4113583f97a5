"""Manages the memory of torch's graphs, and the streams on which they are captured."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from graphcap._cpython import references
from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Handle
from graphcap._ir.footprints import Spans
from graphcap._torch import side_stream, tensors
from graphcap._warp.runtime import any_warp_capture

PoolId = Any

_retired: list[tuple[int, PoolId, object, bool]] = []
"""These pools wait for a capture to end. Each has its first graph, and says whether its segments are expandable."""
_dead: list[torch.cuda.CUDAGraph] = []
"""These graphs wait for that too."""
_failed: list[torch.cuda.CUDAGraph] = []
"""These graphs are kept because their capture did not end, and torch's allocators may still point at them."""


def _new_pool(ordinal: int) -> PoolId:
    """Make a private pool that lasts until it is released.

    A ``torch.cuda.MemPool`` would not do: it aborts the process if it dies while any other pool is in use.
    """
    pool = torch.cuda.graph_pool_handle()
    with Undoing(functools.partial(_stop_allocating, ordinal, pool)):
        torch._C._cuda_beginAllocateCurrentThreadToPool(ordinal, pool)
    return pool


def _stop_allocating(ordinal: int, pool: PoolId) -> bool:
    """Stop allocating from a pool. Return False if nothing was being allocated from it."""
    try:
        torch._C._cuda_endAllocateToPool(ordinal, pool)
    except RuntimeError:
        return False
    return True


def _leave_pool(ordinal: int, pool: PoolId) -> None:
    if _stop_allocating(ordinal, pool):
        torch._C._cuda_releasePool(ordinal, pool)


@functools.cache
def _capture_stream(ordinal: int, launched_on: int | None) -> tuple[wp.Stream, PoolId]:
    """Return the capture stream and the pool for library workspaces of all graphs that are launched on one stream.

    Torch keeps a workspace for each stream, and anyone may have it freed. The pool then keeps the memory.
    """
    return driver_of(wp.get_cuda_device(ordinal)).new_stream(), _new_pool(ordinal)


@functools.cache
def _lane_stream(ordinal: int, beside: int, lane: int) -> wp.Stream:
    """Return a further stream for the graphs that are captured on the stream ``beside``. See ``lanes.py``."""
    return driver_of(wp.get_cuda_device(ordinal)).new_stream()


class GraphPool:
    """Holds memory for a graph's temporaries, which no tensor outside the graph is ever given."""

    _stream: wp.Stream
    _workspaces: PoolId
    _launched_on: torch.cuda.Stream

    def __init__(self, device: wp.Device, beside: "GraphPool | None" = None) -> None:
        """With ``beside``, the new pool captures on the stream of that other one."""
        self.device, self._is_expandable, self.is_spoilt = device, False, False
        self.memory = Spans(())
        """The pool had this memory when it was last measured."""
        if beside is None:
            self._stream, self._workspaces = _capture_stream(device.ordinal, device.stream.cuda_stream)
        else:
            self._stream, self._workspaces = beside._stream, beside._workspaces
        self.stream: int = self._stream.cuda_stream
        self._first: torch.cuda.CUDAGraph | None = None
        """The first graph is kept, as torch refuses to capture into a pool whose graphs have all died."""
        self._id = _new_pool(device.ordinal)

    def is_private(self) -> bool:
        """Return True if memory comes from the pool that is asked for. It does not if the allocator's cache is off."""
        trial = self._in_a_scratch_capture(functools.partial(torch.empty, 1, device=self.device.alias))
        segments = _segments_of(self._workspaces)
        return any(0 <= trial.data_ptr() - segment["address"] < segment["total_size"] for segment in segments)

    def measure(self) -> None:
        segments = _segments_of(self._id)
        self._is_expandable |= any(segment["is_expandable"] for segment in segments)
        self.memory = Spans((each["address"], each["address"] + each["total_size"]) for each in segments)

    def reserve(self, size: int) -> None:
        """Add one free block to the pool."""
        self._in_a_scratch_capture(functools.partial(torch.UntypedStorage, size, device=self.device.alias), self._id)

    def lasting(self, size: int) -> torch.Tensor:
        """During a capture, return ordinary memory of the stream on which the graph will be launched."""
        with Undoing(functools.partial(torch.cuda.set_stream, torch_stream(self.device.ordinal, self.stream))):
            torch.cuda.set_stream(self._launched_on)
            return torch.empty(size, dtype=torch.uint8, device=self.device.alias)

    def _stream_of(self, lane: int) -> wp.Stream:
        return _lane_stream(self.device.ordinal, self.stream, lane) if lane else self._stream

    def on_lane(self, lane: int, work: Callable[[], Any]) -> Any:
        driver, handle = driver_of(self.device), self._stream_of(lane).cuda_stream
        before = torch.cuda.current_stream(self.device.ordinal)
        driver.order(self.stream, handle)
        driver.set_frontier(handle, driver.frontier(self.stream)[1])
        with Undoing(functools.partial(torch.cuda.set_stream, before), lambda: driver.order(handle, self.stream)):
            torch.cuda.set_stream(torch_stream(self.device.ordinal, handle))
            return work()

    def _enter(self, pool: PoolId, block: Undoing, lane: int = 0) -> None:
        ordinal, before = self.device.ordinal, torch.cuda.current_stream(self.device.ordinal)
        block.undos += [functools.partial(torch.cuda.set_device, torch.cuda.current_device())]
        block.undos += [functools.partial(torch.cuda.set_stream, before)]
        torch.cuda.set_stream(torch_stream(ordinal, self._stream_of(lane).cuda_stream))
        block.undos.append(functools.partial(_leave_pool, ordinal, pool))
        torch._C._cuda_beginAllocateCurrentThreadToPool(ordinal, pool)

    def capture(self, work: Callable[[], object]) -> tuple[Any, Handle]:
        """Return the result of a torch call, and the graph of the work that would fill the result in."""
        with (driver := driver_of(self.device)).current(), Undoing() as block:
            self._enter(self._id, block)
            return driver.capture(work, self._stream)

    def capture_whole(self, work: Callable[[], object], keeps_graph: bool) -> torch.cuda.CUDAGraph:
        """Capture into a graph of torch's own, which can hold random draws. With ``keeps_graph`` it can be edited."""
        ordinal = self.device.ordinal
        graph, before = torch.cuda.CUDAGraph(keep_graph=keeps_graph), torch.cuda.current_stream(ordinal)
        side, self._launched_on = torch_stream(ordinal, self.stream), before

        def end() -> None:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
                _failed.remove(graph)
                self.is_spoilt = False

        # A capture begins by resetting the generator's offset on the device, which earlier graphs may yet read.
        side.wait_stream(before)
        with Undoing(functools.partial(before.wait_stream, side), functools.partial(torch.cuda.set_stream, before)):
            torch.cuda.set_stream(side)
            self._first = self._first or graph
            _failed.append(graph)
            self.is_spoilt = True
            with Undoing(functools.partial(_leave_pool, ordinal, self._id), end):
                with torch.inference_mode(False):  # all graphs share the tensors that this makes for the seed
                    graph.capture_begin(self._id, "relaxed")
                work()
        return graph

    def make_workspaces(self, lane: int = 0) -> None:
        """Have cuBLAS and cuBLASLt take their workspaces, which they keep for good for each thread and stream."""

        def multiply() -> None:
            square = torch.empty(16, 16, dtype=torch.float32, device=self.device.alias)
            torch.addmm(square[0], square, square) @ square

        self._in_a_scratch_capture(multiply, lane=lane)

    def _in_a_scratch_capture(self, work: Callable[[], Any], pool: PoolId = None, lane: int = 0) -> Any:
        """Allocate from a pool, or the workspaces'. While the user is capturing, torch may do so only in a capture."""
        with (driver := driver_of(self.device)).current(), Undoing() as block, tensors.outside_modes():
            self._enter(pool or self._workspaces, block, lane)
            result, graph = driver.capture(work, self._stream_of(lane))
            driver.destroy(graph)
        return result

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if "_id" in vars(self) and not is_finalizing():
            _retired.append((self.device.ordinal, self._id, vars(self).pop("_first"), self._is_expandable))
            release_retired_pools()


class KeptGraph:
    """Owns a graph of torch's. To destroy one would invalidate a capture that is open, even the program's own."""

    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self.graph = graph

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if "graph" in vars(self) and not is_finalizing() and _is_capturing():
            _dead.append(self.graph)


def _is_capturing() -> bool:
    return any_warp_capture() or torch.cuda.is_current_stream_capturing()


def _segments_of(pool: PoolId) -> list[dict[str, Any]]:
    """Torch 2.11 drops a reference to both numbers of the id, which would free any that Python does not cache."""
    for number in pool:
        references.lend(number)
    return torch.cuda.memory_snapshot(pool)  # type: ignore[no-untyped-call, no-any-return]


def release_retired_pools() -> None:
    """Let torch free the pools that have died, which it does when it runs short or its cache is emptied."""
    if (_retired or _dead) and not _is_capturing():
        _dead.clear()
        while _retired:
            ordinal, pool, _, is_expandable = _retired.pop()
            if is_expandable:  # such segments are unmapped without waiting for their last launch
                torch.cuda.synchronize(ordinal)
            torch._C._cuda_releasePool(ordinal, pool)


def empty_cache() -> None:
    release_retired_pools()
    with contextlib.suppress(RuntimeError):  # torch refuses while a pool of the user's is in use
        torch.cuda.empty_cache()


@functools.lru_cache(maxsize=64)
def torch_stream(ordinal: int, handle: int | None) -> torch.cuda.Stream:
    if not handle:
        return torch.cuda.default_stream(ordinal)
    return torch.cuda.ExternalStream(handle, device=ordinal)  # type: ignore[no-untyped-call]


def on_stream(device: wp.Device, stream: int | None) -> contextlib.AbstractContextManager[object]:
    """Open a block in which torch's work is in order with a stream."""
    current = device.is_cuda and side_stream(device.ordinal)
    if device.is_cpu or current == (stream or 0) or (not current and device.stream.is_blocking):
        return contextlib.nullcontext()
    return torch.cuda.stream(torch_stream(device.ordinal, stream))
