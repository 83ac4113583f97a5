"""Reduces graphs to plain names and edges, to describe and draw. An outline keeps no graph or array alive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._ir.ops import Node, Op, flatten, serial
from graphcap._lower import layout
from graphcap._lower.graph import Graph, Program
from graphcap._lower.path import Path
from graphcap._lower.snapshots import LabelledArray
from graphcap._warp.ops.basic import Copy, Fill, While

_ON_CPU = "the CPU runs the ops in order; the edges show which depend on which"


class Box(NamedTuple):
    """Describes one node of a graph."""

    name: str
    where: str
    ops: int
    after: tuple[int, ...]
    critical: bool
    """The node lies on the longest path of the whole graph."""
    is_move: bool
    barrier: str | None
    bodies: tuple[tuple["Box", ...], ...]


class Outline(NamedTuple):
    """Describes one graph, or one run of ops between graphs."""

    nodes: tuple[Box, ...]
    in_graph: bool
    layout: str
    race: tuple[str, ...] = ()


def outlines_of_path(path: Path) -> list[Outline]:
    return [outline for step in path.steps if step.graphs for outline in _outlines(step.graphs, path.memory.arrays)]


def _outlines(graphs: Any, arrays: Sequence[LabelledArray]) -> Iterator[Outline]:
    """Outline a program, or a segment's latest graph. A plain stream capture has no layout of graphcap's to show."""
    if isinstance(graphs, Program):
        for part in graphs.parts:
            if isinstance(part, Graph):
                yield outline_of(part, arrays)
            else:
                yield Outline(_boxes(serial(part.ops), arrays), False, "launched one by one")
    elif (graph := next(reversed(graphs.graphs.values()), None)) is None:
        if ops := [op for launch in graphs.facts.launches for op in launch.ops]:
            yield Outline(_boxes(_dependencies(ops), arrays), True, "no graph has been made of it yet")
    elif graph.program is not None:
        yield from _outlines(graph.program, arrays)
    elif nodes := graph.nodes if graph.tuner is None else graph.tuner.form.captured.nodes:
        yield Outline(_boxes(nodes, arrays), True, _shape(nodes))


def outline_of(graph: Graph, arrays: Sequence[LabelledArray] = ()) -> Outline:
    if graph.driver is None:
        return Outline(_boxes(_dependencies(graph.ops), arrays), True, _ON_CPU)
    nodes = graph.layouts[graph.chosen]
    racing = f"; {len(graph.built)} layouts are being timed" if len(graph.built) > 1 else ""
    racing += "" if graph.refusal is None else f"; {graph.refusal}"
    race = tuple(
        f"{_shape(other)}: {seconds * 1e6:,.1f} us{' (chosen)' if other is nodes else ''}"
        for other, seconds in zip(graph.layouts, graph.times, strict=False)
    )
    return Outline(_boxes(nodes, arrays), True, _shape(nodes) + racing, race)


def _shape(nodes: Sequence[Node]) -> str:
    count, longest = sum(1 for _ in flatten(nodes)), layout.length(nodes)
    return "one chain" if longest == count else f"branches, {longest} of {count} nodes deep"


def _dependencies(ops: Sequence[Op]) -> tuple[Node, ...]:
    return serial(ops) if len(ops) > layout.MOST_SCHEDULED_OPS else layout.analyse(ops)


def _boxes(nodes: Sequence[Node], arrays: Sequence[LabelledArray], critical: bool = True) -> tuple[Box, ...]:
    longest = set(layout.longest_path(nodes)) if critical else set()
    return tuple(
        Box(
            _name(node.ops, arrays),
            str(node.ops[0].where or ""),
            len(node.ops),
            node.after,
            index in longest,
            isinstance(node.ops[0].primitive, Fill | Copy),
            _barrier(node.ops[0]),
            tuple(_boxes(body, arrays, index in longest) for body in node.bodies),
        )
        for index, node in enumerate(nodes)
    )


def _name(ops: Sequence[Op], arrays: Sequence[LabelledArray]) -> str:
    if len(ops) > 1:
        return ", ".join(f"{name} x{count}" for name, count in Counter(op.primitive.name for op in ops).items())
    primitive, data = ops[0].primitive, ops[0].data
    if isinstance(primitive, Fill | Copy):
        target = next((array.label for array in arrays if array.span[0] <= data[0] < array.span[1]), None)
        return primitive.name if target is None else f"{'fill' if isinstance(primitive, Fill) else 'copy to'} {target}"
    return f"while, at most {data[2]} passes" if isinstance(primitive, While) and data[2] else primitive.name


def _barrier(op: Op) -> str | None:
    footprint = op.primitive.footprint(op)
    if footprint.writes_all is not None:
        return f"may write any memory: {footprint.writes_all}"
    return None if footprint.reads_all is None else f"may read any memory: {footprint.reads_all}"
