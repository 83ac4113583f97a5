"""What the pool of temporaries needs from Warp's runtime: open captures, the tape and raw memory."""

from contextlib import nullcontext

import warp as wp
from warp._src import context

from graphcap._backend import driver


class _ForeignGraph:
    """Stands for every capture that Warp was not told about. Its end cannot be seen, so it never ends."""


FOREIGN_GRAPH = _ForeignGraph()


def open_graphs(streams: tuple[wp.Stream, ...]) -> tuple[object, ...]:
    """The graphs being captured now, on any device: a copy can bring any device's memory into any graph."""
    runtime = context.runtime
    if runtime._apic_graph is not None:
        return (runtime._apic_graph, *runtime.captures.values())
    if runtime.captures:
        return tuple(runtime.captures.values())
    for stream in streams:
        if stream.is_capturing:
            return (FOREIGN_GRAPH,)
    return ()


def is_taping() -> bool:
    return context.runtime.tape is not None


def current_cuda_streams() -> tuple[wp.Stream, ...]:
    """The current stream of each GPU in use. Asking an unused one would create its context."""
    return tuple(device.stream for device in context.runtime.cuda_devices if device.has_context)


def allocate(nbytes: int, device: wp.Device, *, pinned: bool, capturing: bool) -> wp.array:
    """An array that owns ``nbytes`` of memory, which exists at once even if a capture is open.

    A stream-ordered allocation would become a node of the graph: illegal in a conditional body, and
    unusable once the graph is gone.
    """
    allocator = device.default_allocator if capturing and device.is_cuda else device.get_allocator(pinned)
    calls_cuda = pinned or device.is_cuda
    with device.context_guard, driver.relaxed() if capturing and calls_cuda else nullcontext():
        ptr = allocator.allocate(nbytes)
    # The shape is empty because a dimension cannot count 2 GiB of bytes.
    return wp.array(
        ptr=ptr, dtype=wp.uint8, shape=0, capacity=nbytes, device=device, pinned=pinned, deleter=allocator.deallocate
    )
