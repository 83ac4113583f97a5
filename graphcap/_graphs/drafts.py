"""Captures that the step opens itself, as iterative solvers do on every call.

Such a capture is only noted, and launching its graph repeats its ops. It becomes a real graph if it outlives the call,
or holds something that cannot be noted.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from graphcap._backend import cuda_graph
from graphcap._backend.ops import Op
from graphcap._backend.runtime import Stream, begin_pretence, end_pretence, keep_with, open_capture, wait
from graphcap._graphs import layout
from graphcap._memory.arena import Arena
from graphcap._observe.recorder import Body, Recorder


class _Open(NamedTuple):
    stream: Stream
    begin: Callable[[], None]
    ops: list[Op]
    streams_before: set[int | None]


class Drafts:
    __slots__ = ("_ended", "_open", "_real", "_recorder", "any")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder: Recorder = weakref.proxy(recorder)
        self._open: _Open | None = None
        self._ended: list[tuple[weakref.ref[Any], list[Op]]] = []
        self._real: list[Any] = []
        self.any = False

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def is_innermost(self, ops: list[Op]) -> bool:
        return self._open is not None and self._open.ops is ops

    def begin(self, stream: Stream, begin: Callable[[], None]) -> bool:
        recorder = self._recorder
        if recorder.ops is not recorder.record or not recorder.takes(stream.device, stream.cuda_stream, "a capture"):
            return False
        self.any, recorder.arena.reuses = True, False  # its graph may be launched after its temporaries have died
        begin_pretence(stream)
        self._open = _Open(stream, begin, recorder.begin_body(Body.CAPTURED), set(recorder.streams))
        return True

    def end(self) -> Any:
        if self._open is None:
            return None
        opened, self._open = self._open, None
        self._recorder.end_body(opened.ops)
        graph = end_pretence(opened.stream)
        self._ended.append((weakref.ref(graph), opened.ops))
        return graph

    def ops_of(self, graph: Any) -> list[Op] | None:
        return next((ops for ref, ops in self._ended if ref() is graph), None)

    def realize(self) -> None:
        """Turn the graphs that are still alive, and a capture that is still open, into real ones."""
        ended, self._ended = self._ended, []
        for ref, ops in ended:
            if (graph := ref()) is not None:
                cuda_graph.fill_user_graph(graph, layout.serial(ops))
                self._own(graph, ops)
        if (opened := self._open) is not None:
            stream, device = opened.stream, opened.stream.device
            self.end()
            self._ended = []
            opened.begin()
            cuda_graph.append_to_capture(device, stream.cuda_stream, layout.serial(opened.ops))
            for forked in self._recorder.streams - opened.streams_before:
                wait(stream, forked, stream.cuda_stream)
            self._own(open_capture(device, stream), opened.ops)

    def _own(self, graph: Any, ops: list[Op]) -> None:
        keep_with(graph, ops)
        self._real.append(graph)

    def take_memory(self, arena: Arena) -> None:
        memory = arena.hand_over() if self._real else None
        self.any = False
        while self._real:
            keep_with(self._real.pop(), memory)
