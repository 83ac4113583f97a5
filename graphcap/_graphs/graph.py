"""Ops ready to launch: a run of them as a graph, and a whole call as a program of graphs and the ops between them."""

import contextlib
import functools
import itertools
import operator
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence

import warp as wp

from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Driver
from graphcap._graphs import layout
from graphcap._graphs.cpu_graph import CpuGraph, PatchableCpuGraph, can_record
from graphcap._graphs.cuda_graph import CudaGraph
from graphcap._ir.ops import Op, flatten, issue_all
from graphcap._warp.runtime import current_stream, handle_of, release_after, run_joined, stream_of

_ROUNDS = 6
_MARGIN = 0.96
"""A wider graph must beat a narrower one by this factor, so that noise never costs speed."""


def winner(samples: Sequence[Sequence[float]]) -> int:
    """The index of the best candidate, given each one's times. They are listed from narrow to wide."""
    typical = [statistics.median(times) for times in samples]
    best = 0
    for index, value in enumerate(typical):
        if value < _MARGIN * typical[best]:
            best = index
    return best


def driver_for(device: wp.Device) -> Driver | None:
    return driver_of(device) if device.is_cuda else None


class Graph:
    """It starts as several layouts, times them on the calls that come anyway, and keeps the fastest."""

    def __init__(
        self, device: wp.Device, ops: Sequence[Op], stream: int | None, schedules: bool, follows: bool = False
    ) -> None:
        """``follows``: any op's operands may be patched, so each needs a node of its own."""
        self.ops, self.driver = ops, driver_for(device)
        self.layouts = layout.candidates(ops, not follows) if schedules and self.driver else [layout.serial(ops)]
        self._held = list(flatten(ops))
        self._current = contextlib.nullcontext if self.driver is None else self.driver.current
        """Without a current context, which a new thread lacks, a patch crashes the driver."""
        self.built: list[CudaGraph | CpuGraph | PatchableCpuGraph]
        if self.driver is not None:
            self.built = [CudaGraph(self.driver, nodes, stream) for nodes in self.layouts]
        else:
            self.built = [(CpuGraph if not follows and all(map(can_record, self._held)) else PatchableCpuGraph)(ops)]
        self.chosen = len(self.built) - 1
        self.times: list[float] = []
        """Once a race between layouts is decided, each one's median time in seconds."""
        self._laps: list[tuple[float, Callable[[], float | None]]] = []
        self._values: list[bytes] | None = None
        self._keep(range(len(self.built)))

    def _keep(self, indices: Sequence[int]) -> None:
        self.built = [self.built[index] for index in indices]
        self._bound = [
            (
                built.patches[at],
                bytearray(op.data),
                [(slice(*binding[:2]), binding.variable) for binding in op.bindings],
            )
            for index, built in zip(indices, self.built, strict=True)
            for at, node in enumerate(flatten(self.layouts[index]))
            if (op := node.ops[0]).bindings
        ]
        self._values = None
        if len(self.built) == 1:
            self.launch = self.built[0].launch  # type: ignore[method-assign]

    def bind(self, values: list[bytes]) -> None:
        """Give the variables their values for the next launch."""
        old, self._values = self._values or [b""] * len(values), None  # unknown, should this be interrupted
        if old != values:
            with self._current():
                for patch, data, bindings in self._bound:
                    is_stale = False
                    for where, variable in bindings:
                        if values[variable] != old[variable]:
                            data[where], is_stale = values[variable], True
                    if is_stale:
                        patch(data)
        self._values = values

    def patch(self, ops: Sequence[Op]) -> None:
        """Take the operands of a flattened run of the same shape."""
        held = self._held
        if ops != held:
            with self._current():
                for index in differences(held, ops):
                    for built in self.built:
                        built.patches[index](ops[index][1])
                    held[index] = ops[index]

    def launch(self, stream: int | None) -> None:
        """Launch the layout whose turn it is. Once there is a winner, its own ``launch`` hides this method."""
        assert self.driver is not None
        count = len(self.built)
        if len(self._laps) < (_ROUNDS + 1) * count:
            launch, host = self.built[len(self._laps) % count].launch, []

            def timed() -> None:
                began = time.perf_counter()
                launch(stream)
                host.append(time.perf_counter() - began)

            on_device = self.driver.timed(timed)
            self._laps.append((host[0], on_device))
            return
        self.built[self.chosen].launch(stream)
        if self._laps[-1][1]() is not None:  # the host never waits for the device
            # A launch costs the longer of its two times, as they overlap. The first round pays for first use.
            laps = [max(host, on_device() or 0.0) for host, on_device in self._laps]
            samples = [laps[count + index :: count] for index in range(count)]
            self.times, self.chosen, self._laps = list(map(statistics.median, samples)), winner(samples), []
            self._keep([self.chosen])


def differences(old: Sequence[Op], new: Sequence[Op]) -> list[int]:
    """The positions at which two flattened runs of one shape have other operands."""
    return list(itertools.compress(itertools.count(), map(operator.ne, old, new)))


def stretches(ops: Sequence[Op]) -> Iterator[tuple[bool, list[Op]]]:
    """Runs of ops that a graph can hold (True), and the runs between them."""
    ordered = sorted((op for op in ops if not op.primitive.deferred), key=lambda op: not op.primitive.hoisted)
    ordered += {op.primitive: op for op in ops if op.primitive.deferred}.values()
    for in_graph, stretch in itertools.groupby(ordered, lambda op: op.primitive.in_graph):
        yield in_graph, list(stretch)
    if afterwards := dict.fromkeys(op.primitive.afterwards for op in flatten(ops) if op.primitive.afterwards):
        yield False, list(afterwards)


class Between:
    """Ops that no graph can hold."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops, self.launch = ops, functools.partial(issue_all, ops)


class Program:
    _stream: wp.Stream | None = None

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

    def extend(self, other: "Program") -> None:
        self.ops, self.parts, self.graphs = (
            [*self.ops, *other.ops],
            self.parts + other.parts,
            self.graphs + other.graphs,
        )

    def launch(self) -> None:
        if self._one_stream and stream_of(self.device) is self._stream:
            for part in self.parts:
                part.launch(self._handle)
        else:
            run_joined(self.device, self._streams, self._launch_on)

    def _launch_on(self, stream: int | None) -> None:
        for part in self.parts:
            part.launch(stream)

    def __del__(self, release: Callable[[wp.Stream | None], None] = release_after) -> None:
        release(self._stream)  # the module's globals may be gone
