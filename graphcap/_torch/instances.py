"""The executable graphs that come of a capture. In tier 2 there are several, each an edited copy of one pattern."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.assembly import Assembly
from graphcap._cuda.cuda_graph import Piece
from graphcap._cuda.interface import Driver, Handle
from graphcap._ir.ops import Node, Op
from graphcap._torch import generators

Find = Callable[[Handle], Handle]


class Captured(NamedTuple):
    """These functions launch a graph, and change the numbers in it beforehand."""

    launch: Callable[[], object]
    bind: Callable[[list[bytes]], object] | None = None
    """This gives Warp's kernels their variables."""
    patch: Callable[[Sequence[float]], bool] | None = None
    """This puts a number in the place of each mark, or returns False."""
    nodes: Sequence[Node] = ()
    """This is its layout, unless it is just as the stream capture left it."""
    tuner: Any = None


class _Seeder:
    """Launches torch's own graph, which has been emptied. That tells the kernels which draw where the generator is."""

    def __init__(self, launch: Callable[[], object], device: Any) -> None:
        self._launch, self._device = launch, device
        self.draws: bool | None = None

    def __call__(self) -> None:
        if self.draws:
            self._launch()
            return
        before = generators.position(self._device)
        self._launch()
        self.draws = generators.position(self._device) != before


class Loose:
    """Holds a capture in which no piece waits for another."""

    def __init__(self, capturer: Any, graph: Handle, seeder: Callable[[], Callable[[], object]]) -> None:
        """Torch owns ``graph``. ``seeder`` returns a function that launches it."""
        self._capturer, self._torchs, self._make_seeder = capturer, graph, seeder
        with capturer.driver.current():
            self._pattern, self._find = capturer.driver.clone(graph)
        _destroy_with(self, capturer.driver, self._pattern)

    def adopt(self, op: Op) -> Op:
        """Return the pattern's own form of an op of the capture."""
        return op._replace(primitive=op.primitive.in_a_copy(self._find)) if isinstance(op.primitive, Piece) else op

    def detach(self) -> None:
        """Empty torch's graph, once all the pieces have been adopted."""
        driver = self._capturer.driver
        for node, _ in driver.nodes_of(self._torchs):
            driver.remove_node(self._torchs, node)
        self._seeder = _Seeder(self._make_seeder(), self._capturer.device)

    def instance(
        self,
        complete: Callable[[Handle, Find], None],
        assembly: Assembly,
        marks: Sequence[float],
        needs_all_marks: bool,
    ) -> Captured:
        """Make a graph of a copy of the pattern. ``complete`` edits that copy, and has ``assembly`` lay it out."""
        capturer, driver, seeder = self._capturer, self._capturer.driver, self._seeder
        with driver.current(), Undoing() as block:
            graph, find = driver.clone(self._pattern)
            block.undos.append(functools.partial(driver.destroy, graph))
            complete(graph, find)
            marked = capturer.marked(graph, marks, needs_all_marks) if marks else None
            run = capturer.launcher(executable := capturer.instantiate(graph))
            block.undos.clear()

        def launch() -> None:
            if seeder.draws is not False:
                seeder()
            run()

        _destroy_with(launch, driver, graph, executable)
        if marked is not None:
            marked.connect(executable)
        return Captured(launch, assembly.bindings(executable).bind, marked and marked.patch, assembly.nodes)


def graph_of(capturer: Any, fill: Callable[[Handle], None]) -> Callable[[], object]:
    """Return a function that launches a new graph, to which ``fill`` adds the nodes."""
    with (driver := capturer.driver).current(), Undoing() as block:
        block.undos.append(functools.partial(driver.destroy, graph := driver.new_graph()))
        fill(graph)
        launch: Callable[[], object] = capturer.launcher(executable := capturer.instantiate(graph))
        block.undos.clear()
    _destroy_with(launch, driver, graph, executable)
    return launch


def _destroy_with(owner: object, driver: Driver, graph: Handle, executable: Handle | None = None) -> None:
    weakref.finalize(owner, driver.destroy, graph, executable).atexit = False
