"""The op record: one unit of device work, as plain data that can be run, compared, scheduled or drawn.

An op holds addresses, never arrays, so that temporaries die when they would have died eagerly.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from graphcap._ir.causes import Line
from graphcap._ir.footprints import Footprint, Span


class Device(Protocol):
    """What an op needs to know of a ``wp.Device``."""

    alias: str
    is_cpu: bool
    is_cuda: bool
    ordinal: int
    context: int | None
    stream: Any


class Binding(NamedTuple):
    """The bytes of a kernel launch that hold a variable."""

    start: int
    end: int
    variable: int
    """Which of the call's values goes into these bytes of the op's data."""


class Op(NamedTuple):
    primitive: "Primitive"
    data: Any
    """The operands: packed bytes for a kernel, a tuple for the rest."""
    bodies: tuple[tuple["Op", ...], ...] = ()
    where: Line | None = None
    """The user's source line. Only a traced call fills it in."""
    bindings: tuple[Binding, ...] = ()


class Node(NamedTuple):
    """One node of a graph that is yet to be built."""

    ops: tuple[Op, ...]
    """One op, or several fills and copies that share the node."""
    after: tuple[int, ...]
    """The earlier nodes that it waits for."""
    bodies: tuple[tuple["Node", ...], ...] = ()


Runner = Callable[[Sequence[Op], int | None], object]
"""Runs ops on a stream, which is None on the CPU."""


class Primitive:
    """What an op does, apart from its operands. Ops of one primitive differ only in what a graph can patch."""

    name = ""
    in_graph = True
    """False: the op runs between graphs, on every call."""
    in_body = True
    """False: the op cannot stand inside a conditional node."""
    patchable = True
    hoisted = False
    """True: the op depends on no other, so it may run ahead of all graphs."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def issue(self, op: Op, stream: int | None) -> None:
        """Run the op now, without a graph."""
        raise NotImplementedError

    def footprint(self, op: Op) -> Footprint:
        return Footprint(writes_all=self.name)

    def spans(self, op: Op) -> Sequence[Span]:
        """The memory that the operands point at."""
        footprint = self.footprint(op)
        return (*footprint.reads, *footprint.writes)

    def may_write(self, op: Op) -> Sequence[Span]:
        """The part of ``spans`` that the op may change."""
        footprint = self.footprint(op)
        return self.spans(op) if footprint.writes_all else footprint.writes

    def relocated(self, op: Op, move: Callable[[int, int], int]) -> Op:
        """The op with ``move(address, size)`` for each address, as far as those are known."""
        return op


def issue_all(ops: Sequence[Op], stream: int | None) -> None:
    for op in ops:
        op.primitive.issue(op, stream)


def flatten(ops: Sequence[Op]) -> Iterator[Op]:
    """Every op, each conditional followed by its bodies."""
    for op in ops:
        yield op
        for body in op.bodies:
            yield from flatten(body)


def all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """Every node, each conditional followed by its bodies."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from all_nodes(body)


def bound(op: Op, values: Sequence[bytes]) -> Op:
    """The op with these values for its variables."""
    if not op.bindings:
        return op
    data = bytearray(op.data)
    for start, end, variable in op.bindings:
        data[start:end] = values[variable]
    return op._replace(data=bytes(data))


def whole_footprint(op: Op) -> Footprint:
    """The footprint of an op together with its bodies."""
    if not op.bodies:
        return op.primitive.footprint(op)
    parts = [inner.primitive.footprint(inner) for inner in flatten([op])]
    return Footprint(
        tuple({span for part in parts for span in part.reads}),
        tuple({span for part in parts for span in part.writes}),
        next((part.reads_all for part in parts if part.reads_all), None),
        next((part.writes_all for part in parts if part.writes_all), None),
    )
