"""Makes one graph of a stream capture's calls and the ops between them, with edges from any schedule.

Each call is captured as a *piece* that waits for nothing. Once the capture has ended, the pieces and the ops are laid
out like any other list of ops, which adds the ops' nodes and all the edges.
"""

from collections.abc import Callable, Iterable, Sequence

import warp as wp

from graphcap._cuda.bindings import Bindings
from graphcap._cuda.cuda_graph import Builder, Piece
from graphcap._cuda.interface import Driver, Handle
from graphcap._ir.causes import Line
from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Node, Op

_SCRATCH: Span = (2, 3)
"""Stands for the memory that calls use for scratch, one after the other."""


def take_piece(device: wp.Device, driver: Driver, stream: object, name: str, footprint: Footprint) -> Piece | None:
    """Return what a stream has captured since the last piece, if anything. The next nodes will not wait for it."""
    if not (last := driver.frontier(stream)[1]):
        return None
    driver.set_frontier(stream, [])
    nodes, roots, seen = list(last), [], set(map(int, last))
    for node in nodes:
        earlier = driver.dependencies_of(node)
        roots += [] if earlier else [node]
        nodes += (other for other in earlier if int(other) not in seen)
        seen.update(map(int, earlier))
    return Piece(device, name, nodes, roots, last, footprint)


class Assembly:
    def __init__(
        self, device: wp.Device, driver: Driver, stream: object, arrange: Callable[[Sequence[Op]], Sequence[Node]]
    ) -> None:
        self._device, self._driver, self._stream, self._arrange = device, driver, stream, arrange
        self._ops: list[Op] = []
        self._with_scratch: Piece | None = None
        self._freed: list[Span] = []
        self._builder = Builder(driver)
        self.nodes: Sequence[Node] = ()
        """This is the layout, once the graph is complete."""

    def end_piece(
        self, name: str, where: Line | None, footprint: Footprint, made: Sequence[Span] = (), has_scratch: bool = False
    ) -> None:
        """Take what has been captured since the last piece for the work of one call, which has ``made`` this memory.

        A call that ``has_scratch`` has freed memory of its own. All memory that is made later may lie there.
        """
        if self._with_scratch is not None:
            self._with_scratch.writes += made
        if (piece := take_piece(self._device, self._driver, self._stream, name, footprint)) is not None:
            piece.writes += made
            if has_scratch:
                piece.writes += (*self._freed, _SCRATCH)
                self._with_scratch, self._freed = piece, []
            self._ops.append(Op(piece, (), where=where))

    def note_freed(self, spans: Iterable[Span]) -> None:
        """The scratch memory of any later call may lie here."""
        self._freed += spans

    def add_ops(self, ops: Sequence[Op]) -> None:
        self._ops += ops

    def end_capture(self) -> None:
        """CUDA wants a capture to end with all of its work joined."""
        pieces = (op.primitive for op in self._ops if isinstance(op.primitive, Piece))
        self._driver.set_frontier(self._stream, [node for piece in pieces for node in piece.last])

    def complete(self, graph: Handle) -> None:
        """Add the ops and the edges to the graph that the capture has made."""
        with self._driver.current():
            self.nodes = self._arrange(self._ops)
            self._builder.add(graph, self.nodes, self._builder.root(graph, self.nodes))

    def bindings(self, executable: Handle) -> Bindings:
        self._builder.connect(executable)
        return Bindings(self._driver, [(self.nodes, self._builder.patches)])
