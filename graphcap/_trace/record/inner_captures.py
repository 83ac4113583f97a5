"""Handles the captures that the step opens itself, as iterative solvers do on every call.

Such a capture is only recorded, and launching its graph repeats its ops. It becomes a real graph if it outlives the
call, or holds something that cannot be recorded.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import warp as wp

from graphcap._context.arena import Arena
from graphcap._cuda import cuda_graph
from graphcap._cuda.driver import driver_of
from graphcap._ir.ops import Body, Op, Recording, serial
from graphcap._trace.record.pending import Pending
from graphcap._warp.runtime import begin_simulated_capture, end_simulated_capture, keep_with, open_capture, wait


class _OpenCapture(NamedTuple):
    device: wp.Device
    stream: wp.Stream
    begin: Callable[[], None]
    ops: list[Op]
    streams_before: set[int | None]


class InnerCaptures:
    def __init__(self, recording: Recording, pending: Pending, arena: Arena) -> None:
        self._recording, self._pending, self._arena = recording, pending, arena
        self._open: _OpenCapture | None = None
        self._ended: list[tuple[weakref.ref[Any], list[Op]]] = []
        self._real: list[Any] = []
        self.any = False

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_innermost(self) -> bool:
        return self._open is not None and self._open.ops is self._recording.ops

    def begin(self, device: wp.Device, stream: wp.Stream, begin: Callable[[], None]) -> None:
        """``begin`` opens the real capture, should that be needed."""
        self.any = True
        self._arena.graphs.append(weakref.ref(begin_simulated_capture(device, stream)))
        ops = self._recording.begin_body(Body.CAPTURED)
        self._open = _OpenCapture(device, stream, begin, ops, set(self._pending.streams))

    def end(self) -> Any:
        if self._open is None:
            return None
        opened, self._open = self._open, None
        self._recording.end_body(opened.ops)
        graph = end_simulated_capture(opened.device, opened.stream)
        self._ended.append((weakref.ref(graph), opened.ops))
        return graph

    def ops_of(self, graph: wp.Graph) -> list[Op] | None:
        return next((ops for ref, ops in self._ended if ref() is graph), None)

    def realize(self) -> None:
        """Turn the graphs that are still alive, and a capture that is still open, into real ones."""
        if not self.any:
            return
        ended, self._ended = self._ended, []
        for ref, ops in ended:
            if (graph := ref()) is not None:
                cuda_graph.fill_user_graph(graph, serial(ops))
                self._own(graph, ops)
        if (opened := self._open) is not None:
            stream, device = opened.stream, opened.device
            self.end()
            self._ended = []
            opened.begin()
            cuda_graph.append_to_capture(driver_of(device), stream.cuda_stream, serial(opened.ops))
            for forked in self._pending.streams - opened.streams_before:
                wait(stream, forked, stream.cuda_stream)
            self._own(open_capture(device, stream), opened.ops)

    def _own(self, graph: wp.Graph, ops: list[Op]) -> None:
        keep_with(graph, ops)
        self._real.append(graph)

    def take_memory(self) -> None:
        memory = self._arena.hand_over() if self._real else None
        self.any = False
        while self._real:
            keep_with(self._real.pop(), memory)
