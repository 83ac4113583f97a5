"""Follow mode's graphs: each run of noted ops is matched to a graph of the same shape, patched and launched."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

from graphcap._backend.cuda_graph import CudaGraph, Step
from graphcap._backend.kernels import Kernel
from graphcap._backend.ops import Fill, Op, Site, flatten, issue_all
from graphcap._backend.runtime import Device
from graphcap._graphs import layout
from graphcap._graphs.program import Builder, stretches
from graphcap._graphs.race import Race
from graphcap._memory.arena import Arena
from graphcap.errors import CaptureError

_site_of = operator.itemgetter(0)
MOST_CALLS_WITHOUT_A_GRAPH = 24
_MOST_SIGHTINGS = 256
_STEADY_LAUNCHES = 8
_IDLE_CALLS = 16
"""A graph gives way to another only after this many calls without it, so that many shapes do not churn the cache."""


def builder_for(device: Device | None) -> Builder | None:
    """How to build a graph that can be patched. Warp's CPU graphs cannot be."""
    return CudaGraph if device is not None and device.is_cuda else None


def shape_of(ops: Sequence[Op]) -> tuple[Hashable, ...]:
    """What two runs of ops must share for one graph to serve both."""
    return tuple(
        (op.site, *map(shape_of, op.bodies)) if op.bodies else op.site if op.site.patchable else (op.site, op.data)
        for op in ops
    )


def differences(old: Sequence[Op], new: Sequence[Op]) -> list[int]:
    """The positions at which two flattened runs of one shape have other operands."""
    return list(itertools.compress(itertools.count(), map(operator.ne, old, new)))


def same_memory(old: Op, new: Op) -> bool:
    """Whether two ops of one site point at the same bytes, so that edges made for one hold for the other."""
    if isinstance(old.site, Kernel):
        return all(old.data[part] == new.data[part] for part in old.site.operands.arrays)
    return bool(old.data[:2] == new.data[:2] if isinstance(old.site, Fill) else old.data == new.data)


class _Variant:
    def __init__(self, graph: Any, steps: Sequence[Step], ops: Sequence[Op]) -> None:
        self.graph, self.steps, self.ops = graph, steps, list(ops)

    def launch(self, ops: Sequence[Op], stream: int | None) -> None:
        graph, old = self.graph, self.ops
        if ops != old:
            patches, executable = graph.patches, graph.executable
            for index in differences(old, ops):
                patches[index](executable, ops[index])
                old[index] = ops[index]
        graph.launch(stream)


class Piece:
    """The graph for one shape. It gains branches once its addresses hold still, and loses them if they ever move."""

    def __init__(self, device: Device, build: Builder, ops: Sequence[Op], stream: int | None, schedules: bool) -> None:
        self._device, self._build = device, build
        self.is_flat = not any(op.bodies for op in ops)
        self._variants = [self._variant(layout.serial(ops), ops, stream)]
        self.current = self._variants[0]
        self.last_used = 0
        self.race_times: Sequence[float] = ()
        self._race: Race | None = None
        self._memory: list[Op] | None = list(flatten(ops)) if schedules and len(ops) > 3 else None
        self._steady = 0

    def _variant(self, steps: Sequence[Step], ops: Sequence[Op], stream: int | None) -> _Variant:
        return _Variant(self._build(self._device, steps, stream), steps, list(flatten(ops)))

    def launch(self, ops: Sequence[Op], stream: int | None) -> None:
        flat = ops if self.is_flat else list(flatten(ops))
        if self._memory is not None:
            self._review(ops, flat, stream)
        if self._race is None:
            self.current.launch(flat, stream)
            return
        self._race.run(lambda index: self._variants[index].launch(flat, stream))
        if self._race.decided is not None:
            self.race_times = self._race.times
            self._settle(self._race.decided)

    def _review(self, ops: Sequence[Op], flat: Sequence[Op], stream: int | None) -> None:
        before = self._memory
        assert before is not None
        if flat != before and not all(same_memory(before[index], flat[index]) for index in differences(before, flat)):
            if self._steady >= _STEADY_LAUNCHES or self.last_used > 4 * _STEADY_LAUNCHES:
                self._settle(0)
            else:
                self._memory, self._steady = list(flat), 0
            return
        self._steady += 1
        if self._steady == _STEADY_LAUNCHES:
            self._variants += [self._variant(steps, ops, stream) for steps in layout.candidates(ops, merge=False)[1:]]
            if len(self._variants) > 1:
                self._race = Race(self._device, len(self._variants))
            else:
                self._settle(0)

    def _settle(self, index: int) -> None:
        self.current, self._race = self._variants[index], None
        self._variants = [self._variants[0], self.current][: 2 if index else 1]
        self._memory = self._memory if index else None


class Follower:
    """What one instance keeps between followed calls."""

    def __init__(self, device: Device, build: Builder, schedules: bool) -> None:
        self.device, self._build, self._schedules = device, build, schedules
        self.most_graphs = 1
        self.arena = Arena()
        self.sites: dict[Any, Site] = {}
        self.packers: dict[Any, Any] = {}
        self.pieces: dict[tuple[Hashable, ...], Piece] = {}
        self.recorder: Any = None
        self.is_crowded = False
        self.failure: str | None = None
        self.calls = self.last_hit = 0
        self._sighted: set[int] = set()

    def run(self, ops: Sequence[Op], stream: int | None) -> None:
        piece = self.pieces.get(tuple(map(_site_of, ops)))  # the shape of the usual run: plain ops only
        todo: list[tuple[bool, Sequence[Op]]] = (
            [(True, ops)] if piece is not None else list(reversed([*stretches(ops)]))
        )
        try:
            while todo:
                in_graph, stretch = todo[-1]
                piece = piece or (self._piece_for(stretch, stream) if in_graph else None)
                if piece is None:
                    issue_all(todo.pop()[1], stream)
                else:
                    piece.launch(stretch, stream)
                    todo.pop()
                    piece.last_used = self.last_hit = self.calls
                    piece = None
        except CaptureError as error:
            if not todo or todo[-1][1] is not stretch:  # the op itself has failed, as it would eagerly
                raise
            self.failure = str(error)
        finally:
            while todo:
                issue_all(todo.pop()[1], stream)

    def _piece_for(self, ops: Sequence[Op], stream: int | None) -> Piece | None:
        """A graph is built when a shape comes a second time: for one use it would cost more than it saves."""
        shape = shape_of(ops)
        if shape in self.pieces:
            return self.pieces[shape]
        if hash(shape) not in self._sighted:
            if len(self._sighted) >= _MOST_SIGHTINGS:
                self._sighted.clear()
            self._sighted.add(hash(shape))
            return None
        if len(self.pieces) >= self.most_graphs:
            oldest = min(self.pieces, key=lambda key: self.pieces[key].last_used)
            if self.calls - self.pieces[oldest].last_used < _IDLE_CALLS:
                self.is_crowded = True
                return None
            del self.pieces[oldest]
        piece = self.pieces[shape] = Piece(self.device, self._build, ops, stream, self._schedules)
        return piece
