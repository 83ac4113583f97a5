"""Lends blocks of memory, which come back and are lent again only when nothing can still touch them."""

import sys
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

import warp as wp

from graphcap._cpython.interrupts import unlocking
from graphcap._ir.listener import is_recording
from graphcap._warp import blocks
from graphcap._warp.runtime import FOREIGN_GRAPH, keep_with, open_graphs, runtime

Streams = tuple[wp.Stream, ...]
Graphs = tuple[object, ...]

_size = attrgetter("nbytes")


class PooledBlock:
    """A block is one allocation. It is freed when its pool, its borrower and every graph that recorded it let go."""

    __slots__ = ("events", "graphs", "layout", "memory", "nbytes", "pool", "ptr", "streams", "unsettled")

    def __init__(self, memory: wp.array, pool: "BlockPool") -> None:
        self.memory = memory
        self.ptr: int = memory.ptr
        self.nbytes: int = memory.capacity
        self.pool: weakref.ref[BlockPool] | None = weakref.ref(pool)
        self.graphs: tuple[weakref.ref[object], ...] = ()
        # The last borrower's work was queued on these streams.
        self.streams: Streams = ()
        # For pinned memory, these events mark the end of that work, and the host waits for them.
        self.events: dict[wp.Stream, wp.Event] = {}
        # The work may be on any stream, as it is when a graph was launched.
        self.unsettled = False
        # The shape, dtype and attributes of the last array made on this block.
        self.layout: tuple[tuple[int, ...], object, dict[str, object]] = ((), None, {})


class BlockLoan:
    """A loan is the right to use a block. The block goes back when the last holder of the loan drops it."""

    __slots__ = ("block", "graphs")

    def __init__(self, block: PooledBlock) -> None:
        self.block = block
        # The graphs that were open when the block was lent.
        self.graphs = block.graphs

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        block = self.block
        if block.pool is None or is_finalizing():
            return
        streams = current_streams(block.memory.device, block.memory.pinned)
        if streams != block.streams:
            block.streams = tuple({*streams, *block.streams})
        graphs = open_graphs(block.streams)
        if graphs:
            _hand_over(block, graphs)
        elif block.memory.pinned:
            _mark_end_of_work(block)
        pool = block.pool()
        if pool is not None:
            # The collector can run this anywhere, the pool's own methods included, so it only leaves a message.
            pool.returned.append((block, block.graphs == self.graphs))

    def make_permanent(self) -> None:
        """Take the block out of its pool: it is freed when the loan ends."""
        pool = self.block.pool() if self.block.pool is not None else None
        self.block.pool = None
        if pool is not None:
            pool.forget(self.block)


class BlockPool:
    """A pool holds the blocks of one kind of memory on one device."""

    def __init__(self, device: wp.Device, pinned: bool) -> None:
        self.returned: deque[tuple[PooledBlock, bool]] = deque()
        self.has_lost_graph = False
        self._device = device
        self._pinned = pinned
        # Reentrant, because a finaliser of the user's may borrow.
        self._lock = threading.RLock()
        self._blocks: set[PooledBlock] = set()
        self._free: list[PooledBlock] = []  # by size
        # These have come back, but are part of a live graph. True means that the same capture may have one again.
        self._recorded: dict[PooledBlock, bool] = {}

    def lend(self, nbytes: int) -> BlockLoan:
        """Lend the smallest block that fits and is safe to use from here on."""
        streams = current_streams(self._device, self._pinned)
        graphs = open_graphs(streams)
        with unlocking(self._lock), self._lock:
            self._take_returns()
            block = self._take_recorded(nbytes, streams, graphs) if graphs else None
            block = block or self._take_free(nbytes, streams, graphs) or self._grow(nbytes, graphs)
        if graphs:
            _hand_over(block, graphs)
        elif block.unsettled or block.events or block.streams != streams:
            self._wait_for_last_borrower(block, streams)
        block.streams = streams
        return BlockLoan(block)

    def forget(self, block: PooledBlock) -> None:
        with unlocking(self._lock), self._lock:
            self._blocks.discard(block)

    def clear(self) -> None:
        with unlocking(self._lock), self._lock:
            self._take_returns()
            free, self._free = self._free, []
            self._blocks.difference_update(free)

    def usage(self) -> tuple[int, int]:
        """Return the bytes held, and how many of those are with a borrower or a graph."""
        with unlocking(self._lock), self._lock:
            self._take_returns()
            held = sum(map(_size, self._blocks))
            return held, held - sum(map(_size, self._free))

    def _take_returns(self) -> None:
        while self.returned:
            block, is_reusable = self.returned.popleft()
            if block.graphs:
                self._recorded[block] = is_reusable
                self._free_if_graphs_are_gone(block)
            else:
                insort(self._free, block, key=_size)
        if self.has_lost_graph:
            self.has_lost_graph = False
            for block in list(self._recorded):
                self._free_if_graphs_are_gone(block)

    def _free_if_graphs_are_gone(self, block: PooledBlock) -> None:
        if all(graph() is None for graph in block.graphs):
            del self._recorded[block]
            block.graphs = ()
            block.unsettled = self._pinned or self._device.is_cuda
            insort(self._free, block, key=_size)

    def _take_recorded(self, nbytes: int, streams: Streams, graphs: Graphs) -> PooledBlock | None:
        """Take a block that this capture borrowed and returned earlier on this stream: the graph orders the two uses.

        One that was borrowed before the capture does not qualify, since every replay may read what it held then.
        """
        if FOREIGN_GRAPH in graphs:
            return None
        fitting = [
            block
            for block, is_reusable in self._recorded.items()
            if is_reusable
            and block.nbytes >= nbytes
            and block.streams == streams
            and {graph() for graph in block.graphs} == set(graphs)
        ]
        block = min(fitting, key=_size, default=None)
        if block is not None:
            del self._recorded[block]
        return block

    def _take_free(self, nbytes: int, streams: Streams, graphs: Graphs) -> PooledBlock | None:
        free = self._free
        for index in range(bisect_left(free, nbytes, key=_size), len(free)):
            block = free[index]
            if graphs:
                # A capture cannot wait for work outside it.
                is_usable = block.streams == streams and not block.unsettled and not block.events
            else:
                # Waiting for a stream that is being captured would pull this one into the capture.
                is_usable = block.streams == streams or not open_graphs(block.streams)
            if is_usable:
                return free.pop(index)
        return None

    def _grow(self, nbytes: int, graphs: Graphs) -> PooledBlock:
        # Growing geometrically bounds the number of blocks when requests creep upwards. A block that fits and was
        # passed over is no sign of that, and outgrowing it would inflate the pool with each capture.
        if self._free and self._free[-1].nbytes < nbytes:
            nbytes = max(nbytes, (3 * self._free[-1].nbytes + 1) // 2)
        memory = blocks.owned_block(nbytes, self._device, self._pinned, capturing=bool(graphs))
        block = PooledBlock(memory, self)
        self._blocks.add(block)
        return block

    def _wait_for_last_borrower(self, block: PooledBlock, streams: Streams) -> None:
        if block.unsettled:
            for stream in streams:
                wp.synchronize_device(stream.device)
            block.unsettled = False
        elif self._pinned:
            for event in block.events.values():
                wp.synchronize_event(event)
        else:
            for earlier in block.streams:
                if earlier is not streams[0]:
                    streams[0].wait_stream(earlier)


def current_streams(device: wp.Device, pinned: bool) -> Streams:
    """Return the streams on which work that uses this kind of memory is queued now."""
    if pinned:  # asking a GPU that is not in use would create its context
        return tuple(gpu.stream for gpu in runtime().cuda_devices if gpu.has_context)
    return (device.stream,) if device.is_cuda else ()


def _hand_over(block: PooledBlock, graphs: Graphs) -> None:
    """Give each graph a share in the block, which keeps the memory even if the pool goes first."""
    owner = block.pool

    def notify_pool(_: object) -> None:
        if owner is not None and (pool := owner()) is not None:
            pool.has_lost_graph = True

    for graph in graphs:
        if not any(known() is graph for known in block.graphs):
            keep_with(graph, block)
            block.graphs += (weakref.ref(graph, notify_pool),)


def _mark_end_of_work(block: PooledBlock) -> None:
    """Mark the copies in flight, for which the next borrower of pinned memory must wait before the host writes."""
    if is_recording():
        block.unsettled = True
    else:
        block.events = {stream: stream.record_event(block.events.get(stream)) for stream in block.streams}
