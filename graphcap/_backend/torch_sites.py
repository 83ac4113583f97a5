"""Torch ops in the op record: each is captured by itself into a small graph, and a random draw is kept as a call."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._backend import driver
from graphcap._backend.cuda_graph import Recorded
from graphcap._backend.driver import call, cuda
from graphcap._backend.footprint import Footprint, Span
from graphcap._backend.ops import Op, Site
from graphcap._backend.runtime import Device, any_warp_capture, check, core
from graphcap._backend.torch_state import side_stream
from graphcap._backend.torch_views import torch_stream

_ALLOWED_NODES = ("KERNEL", "MEMSET", "MEMCPY", "EMPTY")
_retired: list[Any] = []


class Pool:
    """Memory for torch's temporaries that no tensor outside the graph is ever given."""

    def __init__(self, device: Device) -> None:
        self.device = device
        with torch.cuda.device(device.ordinal):
            self.pool = torch.cuda.MemPool()
        self._retire = _retired.append

    def __del__(self) -> None:
        # Destroying a pool frees at once, which would break a capture that the collector happened to interrupt.
        self._retire(self.pool)


def release_retired_pools() -> None:
    if _retired and not any_warp_capture() and not side_stream(torch.cuda.current_device()):
        _retired.clear()


class TorchOp(Recorded):
    def __init__(self, name: str, pool: Pool, graph: Any, touched: Sequence[Span], written: Sequence[Span]) -> None:
        super().__init__(pool.device)
        self.name, self.pool, self._written, self._touched = name, pool, written, touched
        self._graph = graph
        self._destroy = functools.partial(core().wp_cuda_graph_destroy, pool.device.context, int(graph))
        self.nodes = driver.nodes_of(graph)

    def is_self_contained(self) -> bool:
        """False if a node allocates, calls the host or copies from host memory that may be gone at the launch."""
        host = cuda().CUmemorytype.CU_MEMORYTYPE_HOST
        copies = [call("cuGraphMemcpyNodeGetParams", node) for node, kind in self.nodes if kind == "MEMCPY"]
        on_device = all(host not in (copy.srcMemoryType, copy.dstMemoryType) for copy in copies)
        return on_device and all(kind in _ALLOWED_NODES for _, kind in self.nodes)

    def add_nodes(self, graph: Any, after: list[Any]) -> list[Any]:
        if [kind for _, kind in self.nodes] != ["KERNEL"]:
            return [call("cuGraphAddChildGraphNode", graph, after or None, len(after), self._graph)]
        # A child graph would end the straight run of kernels that CUDA launches fastest.
        ((original, _),) = self.nodes
        params = call("cuGraphKernelNodeGetParams", original)
        node = call("cuGraphAddKernelNode", graph, after or None, len(after), params)
        call("cuGraphKernelNodeCopyAttributes", node, original)
        return [node]

    def issue(self, op: Op, stream: int | None) -> None:
        handle, context = ctypes.c_void_p(), self.device.context
        check(core().wp_cuda_graph_create_exec(context, stream, int(self._graph), ctypes.byref(handle)), self.name)
        launched = core().wp_cuda_graph_launch(handle, stream)
        core().wp_cuda_graph_exec_destroy(context, handle)
        check(launched, self.name)

    def footprint(self, op: Op) -> Footprint:
        # Its own temporaries, and a library's workspace, may be memory that any earlier op has used.
        return Footprint(writes_all=f"torch op {self.name}")

    def spans(self, op: Op) -> Sequence[Span]:
        return self._touched

    def may_write(self, op: Op) -> Sequence[Span]:
        return self._written

    def __del__(self) -> None:
        self._destroy()


def capture(pool: Pool, work: Callable[[], Any]) -> tuple[Any, Any]:
    """The result of a torch call, and the graph of the work that would fill it in."""
    device = pool.device
    stream = driver.private_stream(device).cuda_stream
    with (
        device.context_guard,
        torch.cuda.stream(torch_stream(device.ordinal, stream)),
        torch.cuda.use_mem_pool(pool.pool, device.ordinal),
    ):
        call("cuStreamBeginCapture", stream, driver.relaxed_mode())
        try:
            result = work()
        except BaseException:
            status, graph = cuda().cuStreamEndCapture(stream)
            if not status:
                call("cuGraphDestroy", graph)
            raise
        return result, call("cuStreamEndCapture", stream)


class Draw(Site):
    """``data``: a function that draws random numbers into a buffer.

    It runs on every call as it would eagerly, so the numbers are eager's own, for any generator and any seed.
    """

    in_graph = in_body = patchable = False

    def __init__(self, device: Device, name: str, hoisted: bool) -> None:
        super().__init__(device)
        self.name, self.hoisted = name, hoisted

    def issue(self, op: Op, stream: int | None) -> None:
        current = side_stream(self.device.ordinal)
        ordered = current == (stream or 0) or (not current and self.device.stream.is_blocking)
        with contextlib.nullcontext() if ordered else torch.cuda.stream(torch_stream(self.device.ordinal, stream)):
            op.data[0]()

    def spans(self, op: Op) -> Sequence[Span]:
        return ()
