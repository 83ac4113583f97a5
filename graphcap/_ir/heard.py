"""What the dispatcher has heard in one capture: torch's ops as plain data, and the memory that they use."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphcap._ir.footprints import Span
from graphcap._ir.ops import Op


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """One allocation of the capture, or one stretch of older memory. A later allocation may have the same addresses."""

    start: int
    end: int
    is_live: bool = True
    """Something may read it after the graph."""


class View(NamedTuple):
    """Describes a tensor. The strides count elements."""

    buffer: Buffer
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def offset(self) -> int:
        """Return where it begins in its buffer, in elements."""
        return (self.address - self.buffer.start) // self.itemsize

    @property
    def span(self) -> Span:
        last = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return self.address, self.address + (last + 1) * self.itemsize * all(self.shape)

    @property
    def steps(self) -> list[tuple[int, int]]:
        """List the stride and the extent of each dimension that moves through memory, from the smallest stride up."""
        return sorted(pair for pair in zip(self.strides, self.shape, strict=True) if pair[0] and pair[1] > 1)

    @property
    def is_nested(self) -> bool:
        """Tell whether each dimension steps over all the smaller ones, so that no two elements share memory."""
        reach, size = 0, 1
        for stride, extent in self.steps:
            if stride <= reach:
                return False
            reach, size = reach + (extent - 1) * stride, size * extent
        return size == self.size

    @property
    def is_dense(self) -> bool:
        """Tell whether it has each element of its span once."""
        start, end = self.span
        return end - start == self.size * self.itemsize and self.is_nested


class TorchOp(NamedTuple):
    name: str
    """This is its name in ATen, such as ``add_``."""
    arguments: tuple[Any, ...]
    """These follow its schema, with the defaults but without ``out``.

    A tensor is a ``View``, and a list is a tuple. A tensor on the host is a number, or else ``...``.
    """
    outputs: tuple[View, ...]
    """It writes these: its results, or for an op in place the operands that it changes."""
    writes_operands: bool
    """The outputs are older than the op, and so need not have the dtype in which it computes."""
    overload: Any = None
    """Torch's own object for the op."""


class Work(NamedTuple):
    """One unit of a capture's device work."""

    op: Op
    """This does the work without any fusing, and knows all the addresses that it may touch."""
    heard: TorchOp | None = None
    """Warp's ops have none, and neither has work that reached the device past the dispatcher."""


def views_in(arguments: Sequence[Any]) -> list[View]:
    found: list[View] = []
    for item in arguments:
        if type(item) is View:
            found.append(item)
        elif type(item) is tuple:
            found += views_in(item)
    return found


def with_views(arguments: Sequence[Any], change: Any) -> tuple[Any, ...]:
    """Return the arguments with ``change(view)`` in place of each view."""
    return tuple(
        [change(x) if type(x) is View else with_views(x, change) if type(x) is tuple else x for x in arguments]
    )
