"""A recorded call, ready to launch: its graphs, and the few ops that must run between them."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import warp as wp

from graphcap._graphs.graph import Graph
from graphcap._ir.ops import Op, issue_all
from graphcap._warp.runtime import current_stream, handle_of, release_after, run_joined, stream_of


def stretches(ops: Sequence[Op]) -> Iterator[tuple[bool, list[Op]]]:
    """Runs of ops that a graph can hold (True), and the runs between them."""
    ordered = sorted(ops, key=lambda op: not op.primitive.hoisted)
    for in_graph, stretch in itertools.groupby(ordered, lambda op: op.primitive.in_graph):
        yield in_graph, list(stretch)


class Between:
    """Ops that no graph can hold."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops, self.launch = ops, functools.partial(issue_all, ops)


class Program:
    def __init__(self, device: wp.Device, ops: Sequence[Op], streams: Collection[int | None], schedules: bool) -> None:
        self.device, self.ops = device, ops
        self._stream, self._streams = current_stream(device), tuple(streams)
        self._handle = handle_of(self._stream)
        self.parts = [
            Graph(device, run, self._handle, schedules) if in_graph else Between(run)
            for in_graph, run in stretches(ops)
        ]
        self.graphs = [part for part in self.parts if isinstance(part, Graph)]
        self._one_stream = set(streams) <= {self._handle}

    def launch(self) -> None:
        if self._one_stream and stream_of(self.device) is self._stream:
            for part in self.parts:
                part.launch(self._handle)
        else:
            run_joined(self.device, self._streams, self._launch_on)

    def _launch_on(self, stream: int | None) -> None:
        for part in self.parts:
            part.launch(stream)

    def __del__(self) -> None:
        release_after(self._stream)
