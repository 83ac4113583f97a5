"""One allocation and one launch for the copies of a kept tape's temporaries, of which there may be thousands.

Each of them keeps the whole slab alive, so an array that is also kept in another way gets a copy of its own.
"""

import functools
from typing import NamedTuple

import numpy as np
import warp as wp

from graphcap._ir.footprints import Span, Spans
from graphcap._warp import blocks
from graphcap._warp.ops.device_kernels import PAGE, gather_op
from graphcap._warp.runtime import current_stream, handle_of

_FEWEST_BLOCKS = 8
_LARGEST_BLOCK = 1 << 16
_MOST_BLOCKS = 1 << 16
"""This keeps a launch below 2**31 threads."""


class _Lines(NamedTuple):
    """The numbers of the lines in a plan's effects that copy a block and make its views."""

    copy: int
    views: list[tuple[int, str, int, str]]
    """Each array is listed with the source of its maker, its offset in the block, and the source of its gradient."""


class Taped:
    """Finds the blocks that only tapes hold, while the source of a call's results is being written."""

    def __init__(self, device: wp.Device, escaped: Spans) -> None:
        """``escaped`` lists blocks of the arena's, which are whole pages."""
        self._device, self._escaped = device, escaped
        self._lines: dict[Span, _Lines] = {}
        self.depth = 0
        """So many tapes are being built."""

    def begin(self, block: Span, device: wp.Device, line: int) -> None:
        is_small = block[1] - block[0] <= _LARGEST_BLOCK and len(self._lines) < _MOST_BLOCKS
        if self.depth and is_small and device is self._device and self._escaped.around(block):
            self._lines[block] = _Lines(line, [])

    def add(self, block: Span, line: int, maker: str, offset: int, grad: str) -> None:
        if block in self._lines:
            self._lines[block].views.append((line, maker, offset, grad))

    def meet(self, array: wp.array) -> None:
        for part in (array, array.grad) if self._lines and not self.depth else ():
            if part is not None and (block := self._escaped.around(blocks.span_of(part))) is not None:
                self.expose(block)

    def expose(self, block: Span) -> None:
        self._lines.pop(block, None)

    def share_a_slab(self, lines: list[str]) -> "Slab | None":
        """Rewrite the lines so that they make views of one ``slab``, which lies at ``start``. Return its maker."""
        if len(self._lines) < _FEWEST_BLOCKS:
            return None
        pages: list[int] = []
        for block, (copy, views) in self._lines.items():
            lines[copy] = "pass"
            for line, maker, offset, grad in views:
                lines[line] = f"r{line} = {maker}(start + {len(pages) * PAGE + offset}, slab, {grad})"
            pages += range(*block, PAGE)
        return Slab(self._device, np.array(pages, np.uint64))


class Slab:
    """Makes fresh copies of some pages, one after the other in one array, on Warp's current stream."""

    def __init__(self, device: wp.Device, pages: np.ndarray) -> None:
        self._device, self._pages = device, pages

    @functools.cached_property
    def _table(self) -> wp.array:
        """An upload before the first copy would have the traced call's pending work run op by op."""
        return wp.array(self._pages, wp.uint64, device=self._device)

    def __call__(self) -> wp.array:
        slab = wp.empty((len(self._pages), PAGE), dtype=wp.uint8, device=self._device)
        self.refill(slab.ptr)
        return slab

    def refill(self, address: int) -> None:
        op = gather_op(address, self._table)
        op.primitive.issue(op, handle_of(current_stream(self._device)))
