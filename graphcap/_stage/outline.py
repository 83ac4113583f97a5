"""Graphs as plain names and edges, to describe and draw. An outline keeps no graph or array alive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcap._backend.cuda_graph import Step
from graphcap._backend.ops import Copy, Fill, Op, While
from graphcap._graphs import layout
from graphcap._graphs.follow import Piece
from graphcap._graphs.program import Graph, stretches
from graphcap._observe.snapshots import Named
from graphcap._stage.plan import Plan

_ON_CPU = "the CPU runs the ops in order; the edges show which depend on which"


class Node(NamedTuple):
    name: str
    where: str
    ops: int
    after: tuple[int, ...]
    critical: bool
    """It lies on the longest path of the whole graph."""
    is_move: bool
    barrier: str | None
    bodies: tuple[tuple["Node", ...], ...]


class Outline(NamedTuple):
    """One graph, or one run of ops between graphs."""

    nodes: tuple[Node, ...]
    in_graph: bool
    layout: str
    race: tuple[str, ...] = ()


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body)


def outlines_of_plan(plan: Plan) -> list[Outline]:
    graphs = iter(plan.program.graphs)
    return [
        _of_graph(next(graphs), plan.arrays)
        if in_graph
        else Outline(_nodes(layout.serial(ops), plan.arrays), False, "launched one by one")
        for in_graph, ops in stretches(plan.program.ops)
    ]


def outline_of_piece(piece: Piece) -> Outline:
    steps = piece.current.steps
    ops = [op for step in steps for op in step.ops]
    if ops[0].site.device.is_cpu:
        return Outline(_nodes(_dependencies(ops), ()), True, _ON_CPU)
    race = tuple(f"{'branches' if i else 'one chain'}: {_time(time)}" for i, time in enumerate(piece.race_times))
    return Outline(_nodes(steps, ()), True, _shape(steps), race)


def _of_graph(graph: Graph, arrays: Sequence[Named]) -> Outline:
    if not graph.layouts:
        return Outline(_nodes(_dependencies(graph.ops), arrays), True, _ON_CPU)
    steps = graph.layouts[graph.chosen]
    if graph.race is None:
        return Outline(_nodes(steps, arrays), True, _shape(steps))
    if graph.race.decided is None:
        return Outline(_nodes(steps, arrays), True, f"{_shape(steps)}; {len(graph.layouts)} layouts are being timed")
    race = tuple(
        f"{_shape(other)}: {_time(time)}{' (chosen)' if other is steps else ''}"
        for other, time in zip(graph.layouts, graph.race.times, strict=True)
    )
    return Outline(_nodes(steps, arrays), True, _shape(steps), race)


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"


def _shape(steps: Sequence[Step]) -> str:
    nodes, longest = sum(1 for _ in _all_steps(steps)), layout.length(steps)
    return "one chain" if longest == nodes else f"branches, {longest} of {nodes} nodes deep"


def _all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from _all_steps(body)


def _dependencies(ops: Sequence[Op]) -> tuple[Step, ...]:
    return layout.serial(ops) if len(ops) > layout.MOST_SCHEDULED_OPS else _steps_of(layout.analyse(ops))


def _steps_of(analysis: layout.Analysis) -> tuple[Step, ...]:
    return tuple(Step((op,), needs, tuple(map(_steps_of, bodies))) for op, needs, bodies in zip(*analysis, strict=True))


def _nodes(steps: Sequence[Step], arrays: Sequence[Named], critical: bool = True) -> tuple[Node, ...]:
    longest = set(layout.longest_path(steps)) if critical else set()
    return tuple(
        Node(
            _name(step.ops, arrays),
            step.ops[0].where,
            len(step.ops),
            step.after,
            index in longest,
            isinstance(step.ops[0].site, Fill | Copy),
            _barrier(step.ops[0]),
            tuple(_nodes(body, arrays, index in longest) for body in step.bodies),
        )
        for index, step in enumerate(steps)
    )


def _name(ops: Sequence[Op], arrays: Sequence[Named]) -> str:
    if len(ops) > 1:
        return ", ".join(f"{name} x{count}" for name, count in Counter(op.site.name for op in ops).items())
    site, data = ops[0].site, ops[0].data
    if isinstance(site, Fill | Copy):
        target = next((array.label for array in arrays if array.span[0] <= data[0] < array.span[1]), None)
        return site.name if target is None else f"{'fill' if isinstance(site, Fill) else 'copy to'} {target}"
    return f"while, at most {data[2]} passes" if isinstance(site, While) and data[2] else site.name


def _barrier(op: Op) -> str | None:
    footprint = op.site.footprint(op)
    if footprint.writes_all is not None:
        return f"may write any memory: {footprint.writes_all}"
    return None if footprint.reads_all is None else f"may read any memory: {footprint.reads_all}"
