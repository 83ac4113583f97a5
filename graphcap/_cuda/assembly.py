"""Makes one graph of a stream capture's calls and the ops between them, with edges from any schedule.

Torch's work is captured in *pieces* that wait for nothing. Once the capture has ended, the pieces and the ops are laid
out like any other list of ops, which adds the ops' nodes and all the edges.
"""

from collections.abc import Callable, Iterable, Sequence

import warp as wp

from graphcap._cuda.bindings import Bindings
from graphcap._cuda.cuda_graph import Builder, Piece
from graphcap._cuda.interface import Driver, Handle
from graphcap._ir.footprints import Footprint
from graphcap._ir.ops import Node, Op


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


def join_pieces(driver: Driver, stream: object, ops: Iterable[Op]) -> None:
    """CUDA wants a capture to end with all of its work joined."""
    driver.set_frontier(stream, [node for op in ops if isinstance(op.primitive, Piece) for node in op.primitive.last])


class Assembly:
    def __init__(self, driver: Driver, arrange: Callable[[Sequence[Op]], Sequence[Node]]) -> None:
        self._driver, self._arrange, self._builder = driver, arrange, Builder(driver)
        self.ops: list[Op] = []
        """These are the pieces and Warp's ops, in an order that is right."""
        self.nodes: Sequence[Node] = ()
        """This is the layout, once the graph is complete."""

    def complete(self, graph: Handle) -> None:
        """Add the ops and the edges to the graph that the capture has made."""
        with self._driver.current():
            self.nodes = self._arrange(self.ops)
            self._builder.add(graph, self.nodes, self._builder.root(graph, self.nodes))

    def bindings(self, executable: Handle) -> Bindings:
        self._builder.connect(executable)
        return Bindings(self._driver, [(self.nodes, self._builder.patches)])
