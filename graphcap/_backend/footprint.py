"""The memory that one op reads and writes."""

from typing import NamedTuple

Span = tuple[int, int]
"""A half-open range of byte addresses."""


class Footprint(NamedTuple):
    """What an op may touch. A span in ``writes`` may be read as well.

    ``reads_all`` and ``writes_all`` say why the op may read or write memory that cannot be seen.
    """

    reads: tuple[Span, ...] = ()
    writes: tuple[Span, ...] = ()
    reads_all: str | None = None
    writes_all: str | None = None
