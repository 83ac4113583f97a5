"""The op record: one unit of device work, as plain data that can be run, compared, scheduled or drawn.

An op holds addresses, never arrays, so that temporaries die when they would have died eagerly.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._backend.footprint import Footprint, Span
from graphcap._backend.runtime import Device, check, core, read_int32


class Hole(NamedTuple):
    """A kernel argument that the step computes anew on every call."""

    start: int
    end: int
    slot: int
    """Which of the call's values goes into these bytes of the op's data."""


class Op(NamedTuple):
    site: "Site"
    data: Any
    """The operands: packed bytes for a kernel, a tuple for the rest."""
    bodies: tuple[tuple["Op", ...], ...] = ()
    where: str = ""
    """The user's source line. Only a watched call fills it in."""
    holes: tuple[Hole, ...] = ()


class Site:
    """What an op does, apart from its operands. Ops of one site differ only in what a graph can patch."""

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


class Fill(Site):
    """``data``: address, bytes, and the pattern that repeats over them."""

    name = "fill"

    def issue(self, op: Op, stream: int | None) -> None:
        address, size, pattern = op.data
        if self.device.is_cpu:
            core().wp_memtile_host(address, pattern, len(pattern), size // len(pattern))
        elif len(pattern) == 1:
            check(core().wp_memset_device(self.device.context, address, pattern[0], size, stream), "fill")
        else:
            core().wp_memtile_device(self.device.context, address, pattern, len(pattern), size // len(pattern))

    def footprint(self, op: Op) -> Footprint:
        address, size, _ = op.data
        return Footprint(writes=((address, address + size),))


class Copy(Site):
    """``data``: destination, bytes, source."""

    name = "copy"

    def issue(self, op: Op, stream: int | None) -> None:
        address, size, source = op.data
        if self.device.is_cpu:
            check(core().wp_memcpy_h2h(address, source, size), "copy")
        else:
            check(core().wp_memcpy_d2d(self.device.context, address, source, size, stream), "copy")

    def footprint(self, op: Op) -> Footprint:
        address, size, source = op.data
        return Footprint(reads=((source, source + size),), writes=((address, address + size),))


class If(Site):
    """``data``: the flag's address (0: none). ``bodies``: for a nonzero flag, and for zero."""

    name = "if"

    def issue(self, op: Op, stream: int | None) -> None:
        flag = op.data[0]
        issue_all(op.bodies[0 if not flag or read_int32(self.device, flag, stream) else 1], stream)

    def footprint(self, op: Op) -> Footprint:
        return Footprint(reads=((op.data[0], op.data[0] + 4),))


class While(Site):
    """``data``: the flag's address (0: none), that of two spare int32, and the most passes (0: no cap)."""

    name = "while"

    def issue(self, op: Op, stream: int | None) -> None:
        flag, _, cap = op.data
        passes = 0
        while (not cap or passes < cap) and (not flag or read_int32(self.device, flag, stream)):
            issue_all(op.bodies[0], stream)
            passes += 1

    def footprint(self, op: Op) -> Footprint:
        flag, counter, _ = op.data
        return Footprint(((flag, flag + 4),) if flag else (), ((counter, counter + 8),) if counter else ())


class UserGraph(Site):
    """``data``: a ``wp.Graph`` of the user's, which stays a launch of its own because they may update it."""

    name = "wp.capture_launch"
    in_graph = in_body = patchable = False

    def __init__(self, device: Device, launch: Any) -> None:
        super().__init__(device)
        self._launch = launch

    def issue(self, op: Op, stream: int | None) -> None:
        graph = op.data[0]
        if self.device.is_cuda and graph.graph_exec is not None:
            check(core().wp_cuda_graph_launch(graph.graph_exec, stream), "launching a graph")
        else:
            self._launch(graph)


def issue_all(ops: Sequence[Op], stream: int | None) -> None:
    for op in ops:
        op.site.issue(op, stream)


def flatten(ops: Sequence[Op]) -> Iterator[Op]:
    """Every op, each conditional followed by its bodies."""
    for op in ops:
        yield op
        for body in op.bodies:
            yield from flatten(body)


def whole_footprint(op: Op) -> Footprint:
    """The footprint of an op together with its bodies."""
    if not op.bodies:
        return op.site.footprint(op)
    parts = [inner.site.footprint(inner) for inner in flatten([op])]
    return Footprint(
        tuple({span for part in parts for span in part.reads}),
        tuple({span for part in parts for span in part.writes}),
        next((part.reads_all for part in parts if part.reads_all), None),
        next((part.writes_all for part in parts if part.writes_all), None),
    )
