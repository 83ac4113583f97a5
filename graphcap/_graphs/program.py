"""A recorded call, ready to launch: its graphs, and the few ops that must run between them."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from graphcap._backend.cpu_graph import CpuGraph
from graphcap._backend.cuda_graph import CudaGraph, Step
from graphcap._backend.ops import Op, issue_all
from graphcap._backend.runtime import Device, current_stream, handle_of, release_after, run_joined, stream_of
from graphcap._graphs import layout
from graphcap._graphs.race import Race

Builder = Callable[[Device, Sequence[Step], int | None], Any]


def stretches(ops: Sequence[Op]) -> Iterator[tuple[bool, list[Op]]]:
    """Runs of ops that a graph can hold (True), and the runs between them."""
    ordered = sorted(ops, key=lambda op: not op.site.hoisted)
    for in_graph, stretch in itertools.groupby(ordered, lambda op: op.site.in_graph):
        yield in_graph, list(stretch)


class Graph:
    """One stretch of ops as a graph. On CUDA it starts as several layouts, and keeps the fastest."""

    launch: Callable[[int | None], object]

    def __init__(self, device: Device, ops: Sequence[Op], schedules: bool, build: Builder | None) -> None:
        self.ops = ops
        self.layouts: list[tuple[Step, ...]] = []
        self.race: Race | None = None
        self.chosen = 0
        if device.is_cpu and build is None:
            self.launch = CpuGraph(ops).launch  # type: ignore[assignment]
            return
        self.layouts = layout.candidates(ops) if schedules and device.is_cuda else [layout.serial(ops)]
        self.built = [(build or CudaGraph)(device, steps, handle_of(current_stream(device))) for steps in self.layouts]
        if len(self.built) > 1:
            self.race, self.chosen = Race(device, len(self.built)), len(self.built) - 1
        else:
            self.launch = self.built[0].launch

    def launch(self, stream: int | None) -> None:  # type: ignore[no-redef]
        assert self.race is not None
        self.race.run(lambda index: self.built[index].launch(stream))
        if self.race.decided is not None:
            self.chosen = self.race.decided
            self.built = [self.built[self.chosen]]
            self.launch = self.built[0].launch


class _Between:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.launch = functools.partial(issue_all, ops)


class Program:
    def __init__(
        self,
        device: Device,
        ops: Sequence[Op],
        streams: Collection[int | None],
        schedules: bool,
        build: Builder | None = None,
    ) -> None:
        """``build`` makes graphs that can be patched, which ops with holes need."""
        self.device, self.ops = device, ops
        self._stream, self._streams = current_stream(device), tuple(streams)
        self._handle = handle_of(self._stream)
        self._parts = [
            Graph(device, run, schedules, build) if in_graph else _Between(run) for in_graph, run in stretches(ops)
        ]
        self.graphs = [part for part in self._parts if isinstance(part, Graph)]
        self._one_stream = set(streams) <= {self._handle}

    def fill(self, values: list[bytes]) -> None:
        """Give the ops' holes their values for the next launch."""
        for graph in self.graphs:
            for built in graph.built:
                built.fill(values)

    def launch(self) -> None:
        if self._one_stream and stream_of(self.device) is self._stream:
            for part in self._parts:
                part.launch(self._handle)
        else:
            run_joined(self.device, self._streams, self.launch_on)

    def launch_on(self, stream: int | None) -> None:
        for part in self._parts:
            part.launch(stream)

    def __del__(self) -> None:
        release_after(self._stream)
