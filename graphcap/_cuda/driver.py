"""Calls the real CUDA driver through cuda-bindings, which is imported on first use and so never by CPU programs."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.interface import Driver, Handle, KernelParams, KernelShape
from graphcap._warp.runtime import check, core, native_stream, relaxed
from graphcap.errors import CaptureError

_SELF_CONTAINED = ("KERNEL", "MEMSET", "MEMCPY", "EMPTY")
T = TypeVar("T")


@functools.cache
def cuda() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *args: object) -> Any:
    """Call a driver function, and return None, its only output, or a list of its outputs."""
    status, *outputs = getattr(cuda(), name)(*args)
    if status:
        raise CaptureError(f"{name} failed: {status.name}")
    return outputs if len(outputs) > 1 else outputs[0] if outputs else None


def _host_source(copy: Any) -> int:
    is_on_host = copy.srcMemoryType == cuda().CUmemorytype.CU_MEMORYTYPE_HOST
    return int(copy.srcHost if is_on_host else copy.srcDevice)  # or the driver calls it unified


drivers: dict[str, Any] = {}
"""This maps a device's alias to the driver that builds its graphs. A GPU gets CUDA's on first use."""


def driver_of(device: wp.Device) -> "CudaDriver":
    if device.alias not in drivers:
        drivers[device.alias] = CudaDriver(device)
    return cast("CudaDriver", drivers[device.alias])


def driver_for(device: wp.Device) -> Driver | None:
    """Return a device's driver, or None if its graphs are Warp's own, as the CPU's are."""
    return driver_of(device) if device.is_cuda else drivers.get(device.alias)


class CudaDriver:
    """Implements ``Driver``, and also stream capture, which only real streams can do."""

    def __init__(self, device: wp.Device) -> None:
        self._device, self._context, self._core = device, device.context, core()
        self._relaxed = cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        # CUDA 13 gave the plain names to the functions that know of edge data. The old query fails on a node with some.
        is_13 = cuda().CUDA_VERSION >= 13000
        self._no_edge_data = (None,) if is_13 else ()
        self._capture_info = "cuStreamGetCaptureInfo" if is_13 else "cuStreamGetCaptureInfo_v3"
        self._dependencies = "cuGraphNodeGetDependencies" if is_13 else "cuGraphNodeGetDependencies_v2"
        self._registered = self.new_stream()
        self.stream: int = self._registered.cuda_stream
        self._is_known = False

    def current(self) -> AbstractContextManager[object]:
        return cast("AbstractContextManager[object]", self._device.context_guard)

    def relaxed(self) -> AbstractContextManager[object]:
        return relaxed()

    def new_graph(self) -> Handle:
        return cast(Handle, call("cuGraphCreate", 0))

    def clone(self, graph: Handle) -> tuple[Handle, Callable[[Handle], Handle]]:
        copy = call("cuGraphClone", graph)
        return copy, lambda node: call("cuGraphNodeFindInClone", node, copy)

    def remove_node(self, graph: Handle, node: Handle) -> None:
        call("cuGraphDestroyNode", node)

    def load(self, binary: bytes, name: str) -> Any:
        return call("cuModuleGetFunction", call("cuModuleLoadData", binary), name.encode())

    def kernel_params(self, kernel: KernelShape, arguments: int) -> Any:
        params = cuda().CUDA_KERNEL_NODE_PARAMS()
        params.func, params.sharedMemBytes, params.kernelParams = kernel.function, kernel.shared_bytes, arguments
        params.blockDimX, params.blockDimY, params.blockDimZ = kernel.block_dim, 1, 1
        return params

    def copy_of_params(self, node: Handle) -> tuple[Any, list[Any], object]:
        params, arguments = call("cuGraphKernelNodeGetParams", node), list[Any]()
        pointers = ctypes.cast(params.kernelParams, ctypes.POINTER(ctypes.c_void_p))
        while pointers and not (info := cuda().cuFuncGetParamInfo(params.func, len(arguments)))[0]:
            arguments.append(ctypes.create_string_buffer(ctypes.string_at(pointers[len(arguments)], info[2]), info[2]))
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        params.kernelParams = ctypes.addressof(addresses)
        return params, arguments, (addresses, arguments)

    def add_kernel(self, graph: Handle, after: list[Handle], params: KernelParams) -> Handle:
        return cast(Handle, call("cuGraphAddKernelNode", graph, after or None, len(after), params))

    def new_condition(self, graph: Handle) -> int:
        return int(call("cuGraphConditionalHandleCreate", graph, cuda().CUcontext(self._context), 0, 0))

    def add_conditional(self, graph: Handle, after: Handle, condition: int, repeats: bool) -> tuple[Handle, Handle]:
        kinds, params = cuda().CUgraphConditionalNodeType, cuda().CUgraphNodeParams()
        params.type = cuda().CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.handle, params.conditional.ctx, params.conditional.size = condition, self._context, 1
        params.conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if repeats else kinds.CU_GRAPH_COND_TYPE_IF
        return call("cuGraphAddNode", graph, [after], *self._no_edge_data, 1, params), params.conditional.phGraph_out[0]

    def add_work(
        self, graph: Handle, after: list[Handle], work: Callable[[int | None], object], in_body: bool = False
    ) -> list[Handle]:
        # Warp's natives free their scratch properly only in a capture that it has been told of. It takes a capture
        # for a body if the stream began with another graph, and gives that one the scratch memory to own.
        owner = self.new_graph() if in_body else graph
        with Undoing(functools.partial(self._abandon, self.stream), functools.partial(self._tell_warp_of_end, owner)):
            self._capture_into(owner)
            self._is_known = True
            self._core.wp_cuda_graph_begin_capture(self._context, self.stream, 1, int(wp.CaptureMode.RELAXED))
            self._capture_into(graph)
            # Up to cuda-bindings 13.0 a capture refuses to begin with dependencies that come without edge data.
            if after:
                self.set_frontier(self.stream, after)
            with native_stream(self._device, self.stream):
                work(self.stream)
            ends = self.frontier(self.stream)[1]
        if not in_body:
            return ends
        call("cuGraphAddEmptyNode", owner, None, 0)
        holder = call("cuGraphAddChildGraphNode", graph, ends or None, len(ends), owner)
        call("cuGraphDestroy", owner)
        return [holder]

    def _capture_into(self, graph: Handle) -> None:
        if self._core.wp_cuda_stream_is_capturing(self.stream) and int(self.frontier(self.stream)[0]) == int(graph):
            return
        self._abandon(self.stream)
        call("cuStreamBeginCaptureToGraph", self.stream, graph, None, None, 0, self._relaxed)

    def _tell_warp_of_end(self, owner: Handle) -> None:
        if self._is_known:
            with contextlib.suppress(CaptureError):  # the work has broken the capture, and has said so
                self._capture_into(owner)
            self._core.wp_cuda_graph_end_capture(self._context, self.stream, ctypes.byref(ctypes.c_void_p()))
            self._is_known = False

    def _abandon(self, stream: int) -> None:
        """End the stream's capture, if it has one."""
        if self._core.wp_cuda_stream_is_capturing(stream):
            cuda().cuStreamEndCapture(stream)

    def move_upload(self, node: Handle, keep: Callable[[bytes], int]) -> None:
        copy = call("cuGraphMemcpyNodeGetParams", node)
        copy.srcHost = keep(ctypes.string_at(_host_source(copy), copy.WidthInBytes))
        copy.srcMemoryType = cuda().CUmemorytype.CU_MEMORYTYPE_HOST
        call("cuGraphMemcpyNodeSetParams", node, copy)

    def upload_of(self, work: Callable[[int | None], object]) -> tuple[int, int]:
        """Return the address and size of the host memory that ``work`` would upload last, without doing the work."""
        with self.current(), relaxed(), Undoing(functools.partial(self.destroy, graph := self.new_graph())):
            (node,) = self.add_work(graph, [], work)
            copy = call("cuGraphMemcpyNodeGetParams", node)
            return _host_source(copy), copy.WidthInBytes

    def add_graph(self, graph: Handle, after: list[Handle], child: Handle) -> Handle:
        nodes = self.nodes_of(child)
        if [kind for _, kind in nodes] != ["KERNEL"]:
            return cast(Handle, call("cuGraphAddChildGraphNode", graph, after or None, len(after), child))
        # A child graph would end the straight run of kernels that CUDA launches fastest.
        node = self.add_kernel(graph, after, call("cuGraphKernelNodeGetParams", nodes[0][0]))
        call("cuGraphKernelNodeCopyAttributes", node, nodes[0][0])
        return node

    def nodes_of(self, graph: Handle) -> list[tuple[Handle, str]]:
        _, count = call("cuGraphGetNodes", graph, 0)
        nodes = call("cuGraphGetNodes", graph, count)[0] if count else ()
        return [(node, call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_")) for node in nodes]

    def dependencies_of(self, node: Handle) -> list[Handle]:
        count = call(self._dependencies, node, 0)[-1]
        return list(call(self._dependencies, node, count)[0]) if count else []

    def add_edges(self, graph: Handle, edges: Sequence[tuple[Handle, Handle]]) -> None:
        if edges:
            call("cuGraphAddDependencies", graph, *zip(*edges, strict=True), *self._no_edge_data, len(edges))

    def take_copy(self, graph: Handle, node: Handle) -> tuple[int, int, int] | None:
        if call("cuGraphNodeGetType", node) != cuda().CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
            return None
        copy, on_device = call("cuGraphMemcpyNodeGetParams", node), cuda().CUmemorytype.CU_MEMORYTYPE_DEVICE
        is_plain = copy.Height == copy.Depth == 1 and not copy.srcXInBytes and not copy.dstXInBytes
        if not is_plain or copy.srcMemoryType != on_device or copy.dstMemoryType != on_device:
            return None
        call("cuGraphDestroyNode", node)
        return int(copy.dstDevice), copy.WidthInBytes, int(copy.srcDevice)

    def instantiate(self, graph: Handle, stream: int | None) -> Handle:
        made = ctypes.c_void_p()
        created = self._core.wp_cuda_graph_create_exec(self._context, stream, int(graph), ctypes.byref(made))
        check(created, "instantiating a graph")
        return cast(Handle, cuda().CUgraphExec(made.value))

    def launcher(self, executable: Handle) -> Callable[[int | None], bool]:
        return functools.partial(self._core.wp_cuda_graph_launch, ctypes.c_void_p(int(executable)))

    def updater(self, executable: Handle, node: Handle, params: KernelParams) -> Callable[[], Sequence[object]]:
        return functools.partial(cuda().cuGraphExecKernelNodeSetParams, executable, node, params)

    def timed(self, work: Callable[[], object]) -> Callable[[], float | None]:
        start, end = (wp.Event(self._device, enable_timing=True) for _ in range(2))
        self._device.stream.record_event(start)
        work()
        self._device.stream.record_event(end)
        return lambda: wp.get_event_elapsed_time(start, end, False) / 1e3 if end.is_complete else None

    def destroy(self, graph: Handle | None, executable: Handle | None = None) -> None:
        # Warp does it, because Warp knows to wait while a capture is open.
        if executable is not None:
            self._core.wp_cuda_graph_exec_destroy(self._context, int(executable))
        if graph is not None:
            self._core.wp_cuda_graph_destroy(self._context, int(graph))

    def new_stream(self) -> wp.Stream:
        """Make a stream for short captures. It does not block, so a capture on it forbids nothing on other streams."""
        with self.current():
            handle = int(call("cuStreamCreate", int(cuda().CUstream_flags.CU_STREAM_NON_BLOCKING)))
        return wp.Stream(self._device, cuda_stream=handle)

    def capture(self, work: Callable[[], T], stream: wp.Stream) -> tuple[T, Handle]:
        """Call ``work``, and return its result with the graph of what it put on the stream."""
        handle = stream.cuda_stream

        def discard() -> None:
            if self._core.wp_cuda_stream_is_capturing(handle):
                status, graph = cuda().cuStreamEndCapture(handle)
                if not status:
                    call("cuGraphDestroy", graph)

        with Undoing(discard):
            call("cuStreamBeginCapture", handle, self._relaxed)
            return work(), call("cuStreamEndCapture", handle)

    def is_self_contained(self, graph: Handle) -> bool:
        """Return False if a node allocates, calls the host, or copies from host memory that may be gone at launch."""
        nodes, host = self.nodes_of(graph), cuda().CUmemorytype.CU_MEMORYTYPE_HOST
        copies = [call("cuGraphMemcpyNodeGetParams", node) for node, kind in nodes if kind == "MEMCPY"]
        on_device = all(host not in (copy.srcMemoryType, copy.dstMemoryType) for copy in copies)
        return on_device and all(kind in _SELF_CONTAINED for _, kind in nodes)

    def order(self, first: int, second: int) -> None:
        """Have the second stream wait for what the first has been given. That draws it into the first one's capture."""
        event = call("cuEventCreate", int(cuda().CUevent_flags.CU_EVENT_DISABLE_TIMING))
        with Undoing(functools.partial(call, "cuEventDestroy", event)):
            call("cuEventRecord", event, first)
            call("cuStreamWaitEvent", second, event, 0)

    def frontier(self, stream: int) -> tuple[Handle, list[Handle]]:
        _, _, graph, nodes, *_ = call(self._capture_info, stream)
        return graph, list(nodes)

    def set_frontier(self, stream: int, nodes: list[Handle]) -> None:
        flag = int(cuda().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        call("cuStreamUpdateCaptureDependencies", stream, nodes, *self._no_edge_data, len(nodes), flag)
