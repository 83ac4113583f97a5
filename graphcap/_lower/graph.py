"""Ops ready to launch: a run of them as a graph, and a whole call as a program of graphs and the ops between them."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import warp as wp

from graphcap._cuda.bindings import Bindings
from graphcap._cuda.cuda_graph import CudaGraph
from graphcap._cuda.driver import driver_for
from graphcap._ir.listener import T
from graphcap._ir.ops import Node, Op, bound, flatten, issue_all, serial
from graphcap._lower import layout
from graphcap._lower.race import Race
from graphcap._warp.cpu_graph import CpuGraph, PatchableCpuGraph, can_record
from graphcap._warp.runtime import current_stream, handle_of, release_after, run_joined, stream_of
from graphcap.errors import CaptureError


class Graph:
    """The graphs for a list of Warp's ops. They start as one chain, and take the fastest layout once hot."""

    def __init__(
        self, device: wp.Device, ops: Sequence[Op], stream: int | None, schedules: bool, follows: bool = False
    ) -> None:
        """With ``follows``, any op's operands may be patched, so each needs a node of its own."""
        self.ops, self.driver, self._follows = ops, driver_for(device), follows
        self.layouts, self.chosen = [serial(ops)], 0
        self.times: list[float] = []
        """Once a race between layouts is decided, each one's median time in seconds."""
        self.built: list[CudaGraph | CpuGraph | PatchableCpuGraph] = []
        self.refusal: str | None = None
        """This says why the program has no graph, if it has lost that in the middle of a replay."""
        self._race: Race | None = None
        self._held = list(flatten(ops))
        wait = 0 if follows else layout.launches_before_scheduling(len(self._held))
        self._launches_to_wait = wait if schedules and self.driver else None
        """The graph is scheduled after so many more launches."""
        self._current = contextlib.nullcontext if self.driver is None else self.driver.current
        """Without a current context, which a new thread lacks, a patch crashes the driver."""
        primitives = dict.fromkeys(op.primitive for op in self._held)
        self._watched = [each for each in primitives if each.watches]
        self._frozen: list[object] | None = None
        self._bindings = Bindings(self.driver, ())
        self.bind = self._bindings.bind
        if self.driver is None:
            is_fixed = not follows and all(map(can_record, self._held))
            self._keep({0: (CpuGraph if is_fixed else PatchableCpuGraph)(ops)})
        elif not self._watched and not (schedules and follows):
            self._build(self.layouts, [0], stream)

    def _build(self, layouts: list[tuple[Node, ...]], indices: Sequence[int], stream: int | None) -> None:
        assert self.driver is not None
        built = {index: CudaGraph(self.driver, layouts[index], stream) for index in indices}
        with self._current():
            for at in differences(list(flatten(self.ops)), self._held):
                for graph in built.values():
                    graph.patches[at](self._held[at].data)
        self.layouts, self._race = layouts, Race(self.driver, len(built)) if len(built) > 1 else None
        self._keep(built)

    def _keep(self, built: Mapping[int, "CudaGraph | CpuGraph | PatchableCpuGraph"]) -> None:
        values, self.built, self.chosen = self._bindings.values, list(built.values()), max(built)
        self._bindings = Bindings(self.driver, [(self.layouts[at], graph.patches) for at, graph in built.items()])
        self.bind = self._bindings.bind
        if values is not None:
            self.bind(values)
        if len(built) == 1 and self._launches_to_wait is None and not self._watched:
            self.launch = self.built[0].launch  # type: ignore[method-assign]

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
        """Once nothing is left to decide or to watch, the winner's own ``launch`` hides this method."""
        try:
            if self.refusal is None:
                self._bring_up_to_date(stream)
        except CaptureError as error:
            if self._follows:  # the matcher has a way of its own
                raise
            self.refusal = f"CUDA has refused its graph: {error}"
        if self.refusal is not None and (self._watched or not self.built):
            issue_all(self.current_ops(), stream)
        elif self._race is None:
            self.built[0].launch(stream)
        elif (won := self._race.launch([graph.launch for graph in self.built], stream)) is not None:
            self.times, self._race = self._race.times, None
            self._keep({won: self.built[won]})

    def current_ops(self) -> Sequence[Op]:
        """With the values that the variables have for the next launch."""
        values = self._bindings.values
        return self.ops if values is None else [bound(op, values) for op in self.ops]

    def _bring_up_to_date(self, stream: int | None) -> None:
        frozen = [primitive.frozen_state() for primitive in self._watched]
        if self._launches_to_wait == 0:
            self._launches_to_wait, layouts = None, layout.candidates(self.ops, not self._follows)
            if layouts == self.layouts and self.built:
                self._keep({0: self.built[0]})
            else:
                self._build(layouts, range(len(layouts)), stream)
                self._frozen = frozen
        elif self._launches_to_wait:
            self._launches_to_wait -= 1
        if not self.built or (frozen and frozen != self._frozen):
            self._build(self.layouts, [self.chosen], stream)
            self._frozen = frozen


def differences(old: Sequence[Op], new: Sequence[Op]) -> list[int]:
    """Return the positions at which two flattened runs of one shape have other operands."""
    return list(itertools.compress(itertools.count(), map(operator.ne, old, new)))


def stretches(ops: Sequence[Op]) -> Iterator[tuple[bool, list[Op]]]:
    """Runs of ops that a graph can hold (True), and the runs between them."""
    ordered = [op for op in ops if not op.primitive.deferred]
    ordered += {op.primitive: op for op in ops if op.primitive.deferred}.values()
    tried: set[object] = {None}

    def is_held(op: Op) -> bool:
        is_first = (key := op.primitive.trial_key(op)) not in tried
        tried.add(key)
        return op.primitive.in_graph and not is_first

    yield from ((in_graph, list(stretch)) for in_graph, stretch in itertools.groupby(ordered, is_held))
    if afterwards := dict.fromkeys(op.primitive.afterwards for op in flatten(ops) if op.primitive.afterwards):
        yield False, list(afterwards)


class Between:
    """Ops that no graph can hold."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops, self.launch = ops, functools.partial(issue_all, ops)


class Program:
    """Warp's ops at fixed addresses, as graphs and the ops between those."""

    _stream: wp.Stream | None = None

    def __init__(self, device: wp.Device, ops: Sequence[Op], streams: Collection[int | None], schedules: bool) -> None:
        self.device, self.ops = device, ops
        self._stream, self._streams = current_stream(device), tuple(streams)
        self._handle = handle_of(self._stream)
        self.parts: list[Graph | Between] = [
            Graph(device, run, self._handle, schedules) if in_graph else Between(run)
            for in_graph, run in stretches(ops)
        ]
        self.graphs = [part for part in self.parts if isinstance(part, Graph)]
        self.has_one_stream = set(streams) <= {self._handle}

    def bind(self, values: list[bytes]) -> None:
        for graph in self.graphs:
            graph.bind(values)

    def launch(self) -> None:
        if self.has_one_stream and stream_of(self.device) is self._stream:
            for part in self.parts:
                part.launch(self._handle)
        else:
            run_joined(self.device, self._streams, self._launch_on)

    def joined(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wrap other work on the program's memory, so that it runs in order with the launches on any stream."""
        device, home, streams, is_alone = self.device, self._stream, self._streams, self.has_one_stream

        def in_order(*args: object) -> T:
            if is_alone and stream_of(device) is home:
                return function(*args)
            results: list[T] = []
            run_joined(device, streams, lambda _: results.append(function(*args)))
            return results[0]

        return function if device.is_cpu else in_order

    def _launch_on(self, stream: int | None) -> None:
        for part in self.parts:
            part.launch(stream)

    def __del__(self, release: Callable[[wp.Stream | None], None] = release_after) -> None:
        release(self._stream)  # the module's globals may be gone
