"""Matches each run of a followed call's ops to a graph of the same shape, which it patches and launches."""

import operator
from collections.abc import Hashable, Sequence

import warp as wp

from graphcap._ir.ops import Op, flatten, issue_all
from graphcap._lower.graph import Graph, differences, stretches
from graphcap._warp.ops.basic import Fill, While
from graphcap._warp.ops.kernels import Kernel
from graphcap.errors import CaptureError

_primitive_of = operator.itemgetter(0)
_MOST_SIGHTINGS = 256
_STEADY_LAUNCHES = 8
_PASSES = 1000
"""A loop is taken to be worth so many launches."""
_IDLE_CALLS = 16
"""A graph gives way to one of like worth only after so many calls without it, so that shapes do not churn."""


def shape_of(ops: Sequence[Op]) -> tuple[Hashable, ...]:
    """Return what two runs of ops must share for one graph to serve both."""
    return tuple(
        (op.primitive, *map(shape_of, op.bodies))
        if op.bodies
        else op.primitive
        if op.primitive.patchable
        else (op.primitive, op.data)
        for op in ops
    )


def same_memory(old: Op, new: Op) -> bool:
    """Return whether two ops of one primitive point at the same bytes, so that the edges of one hold for the other."""
    if isinstance(old.primitive, Kernel):
        return all(old.data[part] == new.data[part] for part in old.primitive.operands.arrays)
    return bool(old.data[:2] == new.data[:2] if isinstance(old.primitive, Fill) else old.data == new.data)


def _has_a_loop(ops: Sequence[Op]) -> bool:
    """A loop always gets a graph, as without one the host would wait for the device in every pass."""
    return any(isinstance(op.primitive, While) for op in flatten(ops))


def _worth(ops: Sequence[Op]) -> int:
    """Estimate how many launches a graph of these ops saves."""
    return sum(_PASSES if isinstance(op.primitive, While) else 1 for op in flatten(ops))


class ShapeGraph:
    """The graph of one shape gains branches once its addresses hold still, and loses them if they ever move."""

    def __init__(self, device: wp.Device, ops: Sequence[Op], stream: int | None, schedules: bool) -> None:
        self._device = device
        self._is_flat = not any(op.bodies for op in ops)
        self._chain = self.graph = Graph(device, ops, stream, schedules=False, follows=True)
        self.last_used = 0
        self._memory = list(flatten(ops)) if schedules and self.graph.driver and len(ops) > 3 else None
        """The branches hold for the addresses in these ops. This is None once the graph is a chain for good."""
        self._steady = 0

    def launch(self, ops: Sequence[Op], stream: int | None) -> None:
        flat = ops if self._is_flat else list(flatten(ops))
        if self._memory is not None:
            self._review(self._memory, ops, flat, stream)
        self.graph.patch(flat)
        self.graph.launch(stream)

    def _review(self, before: list[Op], ops: Sequence[Op], flat: Sequence[Op], stream: int | None) -> None:
        if flat != before and not all(same_memory(before[index], flat[index]) for index in differences(before, flat)):
            if self._steady >= _STEADY_LAUNCHES or self.last_used > 4 * _STEADY_LAUNCHES:
                self.graph, self._memory = self._chain, None
            else:
                self._memory, self._steady = list(flat), 0
            return
        self._steady += 1
        if self._steady == _STEADY_LAUNCHES:
            self.graph = Graph(self._device, ops, stream, schedules=True, follows=True)
        elif self._steady > _STEADY_LAUNCHES and self.graph.chosen == 0:  # the chain has won, or had no rival
            self._chain, self._memory = self.graph, None


class Matcher:
    """Holds the graphs of one instance's followed calls."""

    def __init__(self, device: wp.Device, schedules: bool) -> None:
        self._device, self._schedules = device, schedules
        self.graphs: dict[tuple[Hashable, ...], ShapeGraph] = {}
        self.most_graphs = 1
        self.is_crowded = False
        self.failure: str | None = None
        """CUDA has said this of a graph that it refused."""
        self.calls = self.last_hit = 0
        self.ops_in_graphs = 0
        """Graphs have launched so many ops of the latest call."""
        self._sighted: set[int] = set()

    def run(self, ops: Sequence[Op], stream: int | None) -> None:
        graph = self.graphs.get(tuple(map(_primitive_of, ops)))  # the shape of the usual run: plain ops only
        todo: list[tuple[bool, Sequence[Op]]] = [(True, ops)] if graph else [*reversed([*stretches(ops)])]
        try:
            while todo:
                in_graph, stretch = todo[-1]
                graph = graph or (self._graph_for(stretch, stream) if in_graph else None)
                if graph is None and in_graph and self._device.is_cuda and _has_a_loop(stretch):
                    graph = ShapeGraph(self._device, stretch, stream, schedules=False)  # for this one launch
                if graph is None:
                    issue_all(todo.pop()[1], stream)
                else:
                    graph.launch(stretch, stream)
                    todo.pop()
                    graph.last_used = self.last_hit = self.calls
                    self.ops_in_graphs += len(stretch)
                    graph = None
        except CaptureError as error:
            if not todo or todo[-1][1] is not stretch:  # the op itself has failed, as it would eagerly
                raise
            self.failure = str(error)
        finally:
            while todo:
                issue_all(todo.pop()[1], stream)

    def _graph_for(self, ops: Sequence[Op], stream: int | None) -> ShapeGraph | None:
        """A graph is built when a shape comes a second time: for one use it would cost more than it saves."""
        shape = shape_of(ops)
        if shape in self.graphs:
            return self.graphs[shape]
        if hash(shape) not in self._sighted:
            if len(self._sighted) >= _MOST_SIGHTINGS:
                self._sighted.clear()
            self._sighted.add(hash(shape))
            return None
        if len(self.graphs) >= self.most_graphs:
            oldest = min(self.graphs, key=lambda key: self.graphs[key].last_used)
            if self.calls - self.graphs[oldest].last_used < _IDLE_CALLS:
                self.is_crowded, oldest = True, min(self.graphs, key=lambda key: _worth(self.graphs[key].graph.ops))
                if _worth(ops) <= 2 * _worth(self.graphs[oldest].graph.ops):
                    return None
            del self.graphs[oldest]
        graph = self.graphs[shape] = ShapeGraph(self._device, ops, stream, self._schedules)
        return graph
