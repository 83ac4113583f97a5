"""The op record: one unit of device work, as plain data that can be run, compared, scheduled or drawn.

An op holds addresses, never arrays, so that temporaries die when they would have died eagerly.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from graphcap._ir.causes import Line
from graphcap._ir.footprints import CONSOLE, Footprint, Span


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
    """The operands are packed bytes for a kernel, and a tuple for the rest."""
    bodies: tuple[tuple["Op", ...], ...] = ()
    where: Line | None = None
    """Only a traced call fills in this line of the user's source."""
    bindings: tuple[Binding, ...] = ()


class Node(NamedTuple):
    """One node of a graph that is yet to be built."""

    ops: tuple[Op, ...]
    """A node holds one op, or several fills and copies."""
    after: tuple[int, ...]
    """The node waits for the earlier nodes with these numbers."""
    bodies: tuple[tuple["Node", ...], ...] = ()


Patch = Callable[[Any], None]
"""Gives a node the ``data`` of another op of its primitive."""

Runner = Callable[[Sequence[Op], int | None], object]
"""Runs ops on a stream, which is None on the CPU."""


class Primitive:
    """What an op does, apart from its operands. Ops of one primitive differ only in what a graph can patch."""

    name = ""
    in_graph = True
    """If this is False, the op runs between graphs on every call."""
    in_body = True
    """If this is False, the op cannot stand inside a conditional node."""
    patchable = True
    has_nested_arrays = False
    """The op is given an array whose elements hold arrays, and those may be any memory."""
    is_torch = False
    """A torch op in a conditional body sets this, so that a graph which holds it must pass the self-check."""
    deferred = False
    """If this is True, no op depends on the op, so it may run once after all graphs."""
    afterwards: Op | None = None
    """This op must run once after all the graphs that hold ops of this primitive, even in a body."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def issue(self, op: Op, stream: int | None) -> None:
        """Run the op now, without a graph."""
        raise NotImplementedError

    def frozen_state(self) -> object:
        """Return what its nodes take from the host beside the operands. A graph is built again when that changes."""
        return None

    @property
    def watches(self) -> bool:
        return type(self).frozen_state is not Primitive.frozen_state

    def trial_key(self, op: Op) -> object:
        """Unless None: the first op with this key runs outside the graphs, which brings ``frozen_state`` up to date."""
        return None

    def footprint(self, op: Op) -> Footprint:
        return Footprint(writes_all=self.name)

    def spans(self, op: Op) -> Sequence[Span]:
        """Return the memory that the operands point at."""
        footprint = self.footprint(op)
        return (*footprint.reads, *footprint.writes)

    def may_write(self, op: Op) -> Sequence[Span]:
        """Return the part of ``spans`` that the op may change."""
        footprint = self.footprint(op)
        return self.spans(op) if footprint.writes_all else footprint.writes

    def scratch(self, op: Op) -> Sequence[Span]:
        """Return the part of ``may_write`` that only the op's node in a graph uses."""
        return ()

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        """Return the op with ``move(address)`` in place of each address among its own operands."""
        return op

    def addresses(self, op: Op) -> Sequence[int]:
        """Return what may be addresses among its operands, where ``spans`` cannot tell the memory."""
        return ()


def issue_all(ops: Sequence[Op], stream: int | None) -> None:
    for op in ops:
        op.primitive.issue(op, stream)


def serial(ops: Sequence[Op]) -> tuple[Node, ...]:
    """Lay ops out in their recorded order, with one node for each."""
    return tuple(Node((op,), (i - 1,) if i else (), tuple(map(serial, op.bodies))) for i, op in enumerate(ops))


class _Nested(Protocol):
    @property
    def bodies(self) -> Sequence[Sequence[Any]]: ...


N = TypeVar("N", bound=_Nested)


def flatten(items: Sequence[N]) -> Iterator[N]:
    """Every op or node, each conditional followed by its bodies."""
    for item in items:
        yield item
        for body in item.bodies:
            yield from flatten(body)


def bound(op: Op, values: Sequence[bytes]) -> Op:
    """Return the op and its bodies with these values for their variables."""
    if op.bodies:
        return op._replace(bodies=tuple(tuple(bound(inner, values) for inner in body) for body in op.bodies))
    if not op.bindings:
        return op
    data = bytearray(op.data)
    for start, end, variable in op.bindings:
        data[start:end] = values[variable]
    return op._replace(data=bytes(data))


def relocated(op: Op, move: Callable[[int], int]) -> Op:
    """Return the op and its bodies with ``move(address)`` in place of each address."""
    op = op.primitive.relocated(op, move)
    return op._replace(bodies=tuple(tuple(relocated(inner, move) for inner in body) for body in op.bodies))


def has_torch(ops: Sequence[Op]) -> bool:
    return any(op.primitive.is_torch for op in flatten(ops))


def whole_footprint(op: Op) -> Footprint:
    """Return the footprint of an op together with its bodies."""
    if not op.bodies:
        return op.primitive.footprint(op)
    parts = [inner.primitive.footprint(inner) for inner in flatten([op])]
    return Footprint(
        tuple({span for part in parts for span in part.reads}),
        tuple({span for part in parts for span in part.writes}),
        next((part.reads_all for part in parts if part.reads_all), None),
        next((part.writes_all for part in parts if part.writes_all), None),
    )


def lasting_writes(op: Op) -> list[Span]:
    """Return the memory that an op may change alike in a graph and outside one."""
    return [span for span in op.primitive.may_write(op) if span not in op.primitive.scratch(op)]


def can_be_undone(op: Op) -> bool:
    """Tell whether all that an op and its bodies do is to write memory that is known."""
    footprints = (inner.primitive.footprint(inner) for inner in flatten([op]) if not inner.primitive.is_torch)
    return all(footprint.writes_all is None and CONSOLE not in footprint.writes for footprint in footprints)


def is_checkable(op: Op) -> bool:
    """Tell whether an op can be in a graph of torch's, which is built once and has to pass the self-check."""
    inner = [(inner, inner.primitive) for inner in flatten([op])]
    is_plain = all(kind.in_graph and not kind.watches and not kind.afterwards for _, kind in inner)
    return is_plain and all(kind.trial_key(each) is None for each, kind in inner) and can_be_undone(op)


class Body(enum.Enum):
    REHEARSED = enum.auto()
    """Eager code might run it any number of times, so it is given up if it needs the host."""
    OPTIONAL = enum.auto()
    """Eager code runs it once, so if it needs the host it becomes ordinary work."""
    CAPTURED = enum.auto()
    """Eager code would record it too, so it may not need the host."""


class Recording:
    """The ops of one call while they are being recorded, with the conditional bodies that are open."""

    def __init__(self) -> None:
        self.top: list[Op] = []
        """These ops lie outside any open body."""
        self.ops = self.top
        """The next op goes into this list, which is the top or the innermost open body."""
        self.bodies: list[tuple[Body, list[Op]]] = []

    def is_in(self, kind: Body) -> bool:
        return any(other is kind for other, _ in self.bodies)

    @property
    def may_leave_bodies(self) -> bool:
        return all(kind is Body.OPTIONAL for kind, _ in self.bodies)

    @contextmanager
    def body(self, kind: Body) -> Iterator[list[Op]]:
        ops = self.begin_body(kind)
        try:
            yield ops
        finally:
            self.end_body(ops)

    def begin_body(self, kind: Body) -> list[Op]:
        self.ops = []
        self.bodies.append((kind, self.ops))
        return self.ops

    def end_body(self, ops: list[Op]) -> bool:
        """Return False if the body has become ordinary work."""
        if not self.bodies or self.ops is not ops:
            return False
        self.bodies.pop()
        self.ops = self.bodies[-1][1] if self.bodies else self.top
        return True

    def make_unconditional(self, start: int) -> None:
        """Move the open body's ops from ``start`` on ahead of the conditional."""
        self.top += self.ops[start:]
        del self.ops[start:]

    def leave_bodies(self) -> None:
        """Turn the open bodies into ordinary work, if all of them allow it."""
        if self.bodies and self.may_leave_bodies:
            for _, ops in self.bodies:
                self.top += ops
            self.bodies, self.ops = [], self.top
