"""Ranges of bytes, and the memory that one op reads and writes."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

Span = tuple[int, int]
"""A half-open range of byte addresses."""

CONSOLE: Span = (0, 1)
"""Kernels that print write this span, which keeps their output in order. No array lies at address zero."""


class Footprint(NamedTuple):
    """What an op may touch. A span in ``writes`` may be read as well.

    ``reads_all`` and ``writes_all`` say why the op may read or write memory that cannot be seen.
    """

    reads: tuple[Span, ...] = ()
    writes: tuple[Span, ...] = ()
    reads_all: str | None = None
    writes_all: str | None = None


class Spans:
    """A union of ranges. Ranges that only touch stay apart, as they may be separate allocations."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(span for span in spans if span[0] < span[1]):
            if self._ends and start < self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            else:
                self._starts.append(start)
                self._ends.append(end)

    def around(self, span: Span) -> Span | None:
        """Return the range that holds all of ``span``, or None."""
        index = bisect_right(self._starts, span[0]) - 1
        return (self._starts[index], self._ends[index]) if index >= 0 and span[1] <= self._ends[index] else None

    def overlaps(self, span: Span) -> bool:
        index = bisect_right(self._starts, span[1] - 1) - 1
        return index >= 0 and span[0] < self._ends[index]

    def meeting(self, span: Span) -> list[Span]:
        """Return the ranges that overlap ``span``."""
        found = slice(bisect_right(self._ends, span[0]), bisect_right(self._starts, span[1] - 1))
        return list(zip(self._starts[found], self._ends[found], strict=True))

    def all(self) -> list[Span]:
        return list(zip(self._starts, self._ends, strict=True))
