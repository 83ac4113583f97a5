"""Deals the ops that stay torch's out to *lanes*, so that a graph can run them side by side.

An op may use memory that is none of its operands: cuBLAS's workspace, or scratch that it allocates and frees. Torch
keeps both apart for each stream. So a lane is a stream, and an op has to wait only for the other ops of its own lane.
"""

import dataclasses
from collections.abc import Iterable

from graphcap._cuda.cuda_graph import Piece
from graphcap._ir.footprints import Span
from graphcap._torch.schemas import WORKSPACE

LANES = 3
"""There are so many for the ops that use a library, and as many for the others. The first is the capture's stream."""


@dataclasses.dataclass(eq=False)
class Lane:
    number: int
    busy_until: int = 0
    """Its last op ends after so many ops in a row."""
    freed: list[Span] = dataclasses.field(default_factory=list)
    """The scratch of a later op may lie here."""
    with_scratch: Piece | None = None
    """This is its last op that had scratch. All that the lane allocates later may lie there."""

    @property
    def token(self) -> Span:
        """Return the span that stands for its workspace and its scratch. No tensor lies at so small an address."""
        return (16 + self.number, 17 + self.number) if self.number else WORKSPACE  # as for ops in conditional bodies

    def note_made(self, spans: Iterable[Span]) -> None:
        if self.with_scratch is not None:
            self.with_scratch.writes += spans

    def note_hidden(self, piece: Piece, has_scratch: bool) -> None:
        """An op uses memory of the lane's."""
        piece.writes.append(self.token)
        if has_scratch:
            piece.writes += self.freed
            self.with_scratch = piece
            self.freed.clear()


def pick(lanes: list[Lane], ready: int) -> Lane:
    """Return the lane for an op whose operands are there at this time: the busiest that is free by then, if any is."""
    free = [lane for lane in lanes if lane.busy_until <= ready]
    return max(free, key=_end) if free else min(lanes, key=_end)


def _end(lane: Lane) -> int:
    return lane.busy_until
