"""Warp's process-wide state, and the native library beneath it."""

import ctypes
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.listener import active
from graphcap._warp.internals import internal
from graphcap._warp.support import mismatch
from graphcap._warp.versions import has_synchronized
from graphcap.errors import CaptureError


@functools.cache
def runtime() -> Any:
    wp.init()
    return internal("context.runtime")


@functools.cache
def core() -> Any:
    """Return the native library itself, also while ``runtime().core`` is intercepted."""
    return runtime().core


def check(succeeded: object, what: str) -> None:
    if not succeeded:
        raise CaptureError(f"{what} failed: {runtime().get_error_string()}")


def process_state() -> tuple[Any, ...]:
    """Return the state of Warp's that a step must leave as it found it, because a replay cannot change it."""
    state = runtime()
    return (id(state.default_device), state.tape, *(device._stream for device in state.cuda_devices))


def device_of(cuda_context: int | None) -> wp.Device:
    state = runtime()
    return state.context_map[cuda_context] if cuda_context else state.get_current_cuda_device()


def handle_of(stream: wp.Stream | None) -> int | None:
    return None if stream is None else stream.cuda_stream


def current_stream(device: wp.Device) -> wp.Stream | None:
    return device.stream if device.is_cuda else None


stream_of = operator.attrgetter("_stream")
"""For a device that has been used, this does what ``current_stream`` does, at a tenth of the cost."""


def open_capture(device: wp.Device, stream: wp.Stream | None) -> Any:
    """Return the ``wp.Graph`` that Warp is capturing this stream into, if Warp knows of one."""
    state = runtime()
    if device.is_cpu:
        graph = state._apic_graph
        mine = graph is not None and graph.device.is_cpu and core().wp_apic_get_recording_state()
        return graph if mine else None
    if stream is None or not state.captures or not core().wp_cuda_stream_is_capturing(stream.cuda_stream):
        return None
    return state.captures.get(core().wp_cuda_stream_get_capture_id(stream.cuda_stream))


def is_capturing(device: wp.Device, stream: wp.Stream | None) -> bool:
    """Return whether work on this stream goes into a real capture, whoever began it."""
    if mismatch() is not None:
        return bool((device if stream is None else stream).is_capturing)
    if stream is None:
        return open_capture(device, None) is not None
    return bool(core().wp_cuda_stream_is_capturing(stream.cuda_stream))


def any_warp_capture() -> bool:
    state = runtime()
    return bool(state.captures) or state._apic_capture is not None


FOREIGN_GRAPH = type("ForeignGraph", (), {})()
"""This stands for every capture that Warp was not told about. Its end cannot be seen, so it never ends."""


def open_graphs(streams: tuple[wp.Stream, ...]) -> tuple[object, ...]:
    """Return the graphs being captured now on any device, as a copy can bring any device's memory into any graph."""
    state = runtime()
    if mismatch() is not None:
        return (FOREIGN_GRAPH,) if any(each.is_capturing for each in (state.cpu_device, *streams)) else ()
    if state._apic_graph is not None:
        return (state._apic_graph, *state.captures.values())
    if state.captures:
        return tuple(state.captures.values())
    for stream in streams:
        if stream.is_capturing:
            return (FOREIGN_GRAPH,)
    return ()


def is_savable(graph: wp.Graph) -> bool:
    """Return whether the capture is meant for ``wp.capture_save``, which must see every launch as Warp makes it."""
    return bool(graph.apic)


_kept_for_good: list[object] = []


def keep_with(graph: object, things: object) -> None:
    """Keep ``things`` alive as long as a graph of Warp's or torch's, or for good when the graph's owner is unknown."""
    (_kept_for_good if graph is None else vars(graph).setdefault("_graphcap_owned", [])).append(things)


@contextmanager
def relaxed() -> Iterator[None]:
    """Allow this thread calls, such as ``cudaMalloc``, that an open capture would forbid."""
    exchange, before = core().wp_cuda_thread_exchange_capture_mode, list[int]()
    with Undoing(lambda: before and exchange(before[0])):
        before += map(exchange, [int(wp.CaptureMode.RELAXED)])  # in C, so that no interrupt comes between
        check(before[0] >= 0, "relaxing the capture mode")
        yield


@contextmanager
def native_stream(device: wp.Device, handle: int | None) -> Iterator[None]:
    """Point Warp's native calls, which take no stream, at ``handle``."""
    if device.is_cpu:
        yield
        return
    with device.context_guard:
        before = core().wp_cuda_context_get_stream(device.context)
        with Undoing(functools.partial(core().wp_cuda_context_set_stream, device.context, before, 0)):
            core().wp_cuda_context_set_stream(device.context, handle, 0)
            yield


def wait(stream: wp.Stream, handle: int | None, other: int | None) -> None:
    """Make ``handle`` wait for ``other``, through an event that ``stream`` lends."""
    core().wp_cuda_stream_wait_stream(handle, other, stream.cached_event.cuda_event, False)


def run_joined(device: wp.Device, handles: Collection[int | None], work: Callable[[int | None], object]) -> None:
    """Call ``work`` with the current stream, as if its work had been spread over that one and ``handles``."""
    stream = device._stream
    if stream is None:
        work(None)
        return
    handle = stream.cuda_stream
    others = [other for other in handles if other != handle]
    for other in others:
        wait(stream, handle, other)
    try:
        work(handle)
    finally:
        for other in others:
            wait(stream, other, handle)


def synchronize(handle: int | None) -> None:
    check(has_synchronized(core().wp_cuda_stream_synchronize(handle)), "waiting for a stream")


_pinned = threading.local()


def read_int32(device: wp.Device, address: int, handle: int | None) -> int:
    """Read four bytes on the host, after all that the stream holds."""
    if device.is_cuda and mismatch() is not None:  # loops still poll, and make their stream the current one
        return int(wp.array(ptr=address, dtype=wp.int32, shape=1, device=device).numpy()[0])
    if device.is_cuda:
        if not hasattr(_pinned, "cell"):
            _pinned.cell = wp.empty(1, dtype=wp.int32, device="cpu", pinned=True)
        check(core().wp_memcpy_d2h(device.context, _pinned.cell.ptr, address, 4, handle), "reading a flag")
        synchronize(handle)
        address = _pinned.cell.ptr
    return ctypes.c_int32.from_address(address).value


def release_after(stream: wp.Stream | None) -> None:
    """Make the frees that follow wait for this stream. Warp's frees wait only for blocking streams by themselves."""
    if stream is not None and not stream.is_blocking and not stream.is_capturing and not any_warp_capture():
        wait(stream, None, stream.cuda_stream)


def wait_as_a_free_does(device: wp.Device) -> None:
    """Make the current stream wait for all blocking streams, before it writes memory that would have been freed."""
    if device.is_cuda:
        with device.context_guard:
            wait(device.stream, device.stream.cuda_stream, None)


def can_simulate_capture(device: wp.Device) -> bool:
    """Return False for the CPU, where Warp's own Python acts differently in a capture, which must therefore be real."""
    return bool(device.is_cuda)


def begin_simulated_capture(device: wp.Device, stream: wp.Stream) -> Any:
    """Make ``device.is_capturing`` true, with an empty graph and no real capture."""
    graph = device.captures[stream] = wp.Graph(device)
    return graph


def end_simulated_capture(device: wp.Device, stream: wp.Stream) -> Any:
    return device.captures.pop(stream)


@contextmanager
def adopted_capture(device: wp.Device, stream: wp.Stream | None) -> Iterator[None]:
    """Tell Warp of a capture that it does not know, so that it holds back its frees and may add conditionals."""
    if stream is None or open_capture(device, stream) is not None or not is_capturing(device, stream):
        yield
        return
    with wp.ScopedCapture(stream=stream, external=True) as capture:
        yield
    keep_with(None, capture.graph)


def capture_identity(device: wp.Device, stream: wp.Stream | None) -> object:
    """Return a value that stays equal for as long as the same capture is open."""
    graph = open_capture(device, stream)
    if graph is not None or stream is None:
        return weakref.ref(graph or runtime()._apic_graph)
    return core().wp_cuda_stream_get_capture_id(stream.cuda_stream)


def is_idle() -> bool:
    """Return whether Warp has no tape and no capture open, and nobody is recording. Every replay asks this."""
    state = runtime()
    return active.listener is None and state.tape is None and not state.captures and state._apic_capture is None
