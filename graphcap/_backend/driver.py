"""The CUDA driver, imported on first use so that CPU-only programs never load it."""

import ctypes
import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import warp as wp

from graphcap._backend.runtime import Device, Stream, check, core
from graphcap.errors import CaptureError


@functools.cache
def cuda() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *args: Any) -> Any:
    """Call a driver function and return its outputs: None, the one, or a list."""
    status, *outputs = getattr(cuda(), name)(*args)
    if status:
        raise CaptureError(f"{name} failed: {status.name}")
    return outputs if len(outputs) > 1 else outputs[0] if outputs else None


@functools.cache
def _private_stream(alias: str) -> Stream:
    device = wp.get_device(alias)
    with device.context_guard:
        handle = call("cuStreamCreate", int(cuda().CUstream_flags.CU_STREAM_NON_BLOCKING))
    return wp.Stream(device, cuda_stream=int(handle))


def private_stream(device: Device) -> Stream:
    """A stream for short captures. It does not block, so a capture on it forbids nothing on other streams."""
    return _private_stream(device.alias)


def relaxed_mode() -> Any:
    return cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


@contextmanager
def relaxed() -> Iterator[None]:
    """Allow this thread calls, such as ``cudaMalloc``, that an open capture would forbid."""
    exchange = core().wp_cuda_thread_exchange_capture_mode
    before = exchange(int(wp.CaptureMode.RELAXED))
    check(before >= 0, "relaxing the capture mode")
    try:
        yield
    finally:
        exchange(before)


def nodes_of(graph: Any) -> list[tuple[Any, str]]:
    """Each top-level node of a graph, with the driver's name for its type."""
    _, count = call("cuGraphGetNodes", graph, 0)
    nodes = call("cuGraphGetNodes", graph, count)[0] if count else ()
    return [(node, call("cuGraphNodeGetType", node).name.removeprefix("CU_GRAPH_NODE_TYPE_")) for node in nodes]


def capture_frontier(stream: int) -> tuple[Any, list[Any]]:
    """The graph that a stream is capturing into, and the nodes that its next node would wait for."""
    _, _, graph, nodes, *_ = call("cuStreamGetCaptureInfo", stream)
    return graph, list(nodes)


def set_capture_frontier(stream: int, nodes: list[Any]) -> None:
    flag = int(cuda().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES)
    call("cuStreamUpdateCaptureDependencies", stream, nodes, None, len(nodes), flag)


@contextmanager
def capture_into(device: Device, graph: Any, after: list[Any], frontier: list[Any]) -> Iterator[int]:
    """Capture the private stream into an existing graph. ``frontier`` receives the last nodes."""
    stream = private_stream(device).cuda_stream
    call("cuStreamBeginCaptureToGraph", stream, graph, after or None, None, len(after), relaxed_mode())
    # Warp's natives free their scratch properly only in a capture that it has been told of.
    core().wp_cuda_graph_begin_capture(device.context, stream, 1, int(wp.CaptureMode.RELAXED))
    try:
        yield stream
        frontier += capture_frontier(stream)[1]
    finally:
        core().wp_cuda_graph_end_capture(device.context, stream, ctypes.byref(ctypes.c_void_p()))
        call("cuStreamEndCapture", stream)
