"""Watchers are shown a run's work while it is captured or checked. They also decide which dead results to let go."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._cuda.assembly import Assembly, join_pieces, take_piece
from graphcap._ir.footprints import Footprint
from graphcap._ir.ops import Op
from graphcap._ir.runs import RunFacts, Values
from graphcap._ir.statements import Dead, Statement
from graphcap._torch import self_check, tensors
from graphcap._torch.capturer import Capturer
from graphcap._torch.instances import Captured
from graphcap._torch.schemas import tensors_in
from graphcap._warp.ops.basic import issue_with

SPARED_BYTES = 1 << 22
"""A graph keeps so many bytes of dead results apart, which lets the self-check name the first call that differs."""
_SMALL = 1 << 20
"""A larger result is never kept. Its kernel fills the device, and torch would take 20 MiB for it."""


class Watcher:
    """The generated code of a run calls these methods. See ``_lower/codegen.py``."""

    def __init__(self, facts: RunFacts, values: Values) -> None:
        self.facts, self.values = facts, values
        self.flags: list[tuple[torch.Tensor, bool]] = []
        """The run has gone on as if each of these had this value."""
        self.bytes_made = 0
        """The dead results have had so many bytes."""
        with tensors.subclasses_disabled():
            self._spared = {tensors.storage_span(values.of(operand))[0] for operand in facts.tensors}
        self._room = SPARED_BYTES

    def capture(self, capturer: Capturer, work: Callable[[], object], marks: Sequence[float]) -> Captured:
        """Make a graph of the run, whose calls ``work`` makes."""
        return capturer.capture(work, None, marks)

    def before_call(self, index: int | None) -> None:
        """The call of this statement comes next, or with None no call."""

    def take_ops(self, ops: Sequence[Op]) -> None:
        """These ops come next, and are the watcher's to launch."""
        raise NotImplementedError

    def assume(self, flag: torch.Tensor, value: bool) -> bool:
        """A check would read this flag back. Return the value that it is taken to have."""
        self.before_call(None)
        self.flags.append((flag, value))
        return value

    def drop(self, indices: Sequence[int]) -> None:
        """These results are not needed any more."""
        self.before_call(None)
        with tensors.subclasses_disabled():
            for index in indices:
                is_own = index in self.facts.span and index not in self.facts.ahead
                if is_own and not all(map(self._spares, tensors_in(self.values.results[index]))):
                    self.let_go(index)

    def _spares(self, tensor: torch.Tensor) -> bool:
        start, end = tensors.storage_span(tensor)
        if start not in self._spared:
            self.bytes_made += end - start
            if end - start > min(self._room, _SMALL):
                return False
            self._room -= end - start
            self._spared.add(start)
        return True

    def let_go(self, index: int) -> None:
        self.values.results[index] = self.facts.dead[index]


class Pieces(Watcher):
    """Captures a run that has Warp's ops. The calls between two launches are one piece, which nothing runs beside."""

    def __init__(self, facts: RunFacts, values: Values, capturer: Capturer) -> None:
        super().__init__(facts, values)
        assert facts.arrange is not None
        self._capturer, self._assembly = capturer, Assembly(capturer.driver, facts.arrange)
        self._first: Statement | None = None

    def capture(self, capturer: Capturer, work: Callable[[], object], marks: Sequence[float]) -> Captured:
        def whole() -> None:
            work()
            self.take_ops(())
            join_pieces(capturer.driver, capturer.stream, self._assembly.ops)

        return capturer.capture(whole, self._assembly, marks)

    def before_call(self, index: int | None) -> None:
        if self._first is None and index is not None:
            self._first = self.facts.calls[index].statement

    def take_ops(self, ops: Sequence[Op]) -> None:
        first, capturer, self._first = self._first, self._capturer, None
        name, where = (f"the calls from {first.name} on", first.site.line) if first else ("copying results", None)
        footprint = Footprint(writes_all="torch's ops are told apart only once the graph is hot")
        if (piece := take_piece(capturer.warp_device, capturer.driver, capturer.stream, name, footprint)) is not None:
            self._assembly.ops.append(Op(piece, (), where=where))
        self._assembly.ops += ops


class Reference(Watcher):
    """Watches the run that a graph is compared with.

    It fills each result that nothing has written, so that the self-check can tell what stays so. It keeps the results
    that the graph has kept, which are those that are not ``Dead`` in ``kept``.
    """

    def __init__(self, facts: RunFacts, values: Values, blank: set[int], kept: Sequence[Any]) -> None:
        super().__init__(facts, values)
        self._blank, self._kept = blank, kept
        self._last: int | None = None

    def before_call(self, index: int | None) -> None:
        if self._last in self._blank and isinstance(result := self.values.results[self._last], torch.Tensor):
            with tensors.outside_modes():
                tensors.bytes_of(result).fill_(self_check.UNWRITTEN)
        self._last = index

    def take_ops(self, ops: Sequence[Op]) -> None:
        self.before_call(None)
        issue_with(ops, self.facts.packed and self.facts.packed(*self.values))

    def drop(self, indices: Sequence[int]) -> None:
        self.before_call(None)
        for index in indices:
            if index in self.facts.span and type(self._kept[index - self.facts.span.start]) is Dead:
                self.let_go(index)
