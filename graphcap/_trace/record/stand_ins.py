"""Tensors that arrive at a new address on every call, such as an action.

Python goes on seeing the real tensor, while the ops are given a buffer that each launch copies it into, and back if
the step writes it. Torch's kernels cannot be patched, so this is what lets such a step replay.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._guards.paths import Ref
from graphcap._ir.causes import Code
from graphcap._ir.footprints import Span, Spans
from graphcap._ir.listener import Listener
from graphcap._ir.ops import Op, flatten, issue_all
from graphcap._warp.ops.basic import Copy, Native, UserGraph, primitive_of
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.runtime import current_stream, handle_of

if TYPE_CHECKING:
    from torch import Tensor


class StandIn(NamedTuple):
    ref: Ref
    span: Span
    buffer: wp.array


def _may_reach(op: Op, tensor: "Tensor") -> bool:
    """Whether an op may use the real tensor's memory by an address that cannot be redirected."""
    if isinstance(op.primitive, Kernel):
        return _torch.tensors.is_view(tensor) and op.primitive.footprint(op).writes_all is not None
    return isinstance(op.primitive, UserGraph)


class StandIns:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.items: list[StandIn] = []
        self.is_on = False
        """True while ops are redirected."""
        self.conflicted = False
        """The call would have done better with its tensors in place."""

    def offer(self, ref: Ref) -> bool:
        """Give this tensor a stand-in, if nothing has touched its memory yet."""
        listener, tensors = self._listener, _torch.tensors
        if not self.is_on or not tensors.can_float(ref.value):
            return False
        span, device = tensors.span_of(ref.value), tensors.device_of(ref.value)
        ops = list(flatten([*listener.recording.top, *listener.recording.ops]))
        if any(_may_reach(op, ref.value) for op in ops):
            return False
        touched = [span for op in ops for span in op.primitive.spans(op)]
        if Spans([*touched, *(item.span for item in self.items)]).overlaps(span) or span[1] - span[0] >= 2**31:
            return False
        if not listener.takes(device, handle_of(current_stream(device)), "a tensor"):
            return False
        buffer = listener.unrecorded(lambda: wp.empty(span[1] - span[0], dtype=wp.uint8, device=device))
        self.items.append(StandIn(ref, span, buffer))
        issue_all([copy_op(buffer, buffer.ptr, span[0])], handle_of(current_stream(device)))
        return True

    def _conflict(self, name: str) -> None:
        self.conflicted = True
        self._listener.interrupt(Code.SHARES_INPUT, name)

    def buffer_for(self, span: Span) -> tuple[wp.array, int] | None:
        """The buffer that stands in for this memory, and the offset in it."""
        for item in self.items if self.is_on else ():
            if item.span[0] <= span[0] < span[1] <= item.span[1]:
                return item.buffer, span[0] - item.span[0]
            if span[0] < item.span[1] and item.span[0] < span[1]:
                self._conflict(item.ref.label)
                break
        return None

    def _moved(self, address: int, size: int = 1) -> int:
        found = self.buffer_for((address, address + size))
        return address if found is None else int(found[0].ptr) + found[1]

    def redirect(self, op: Op) -> Op:
        """The op with the stand-ins' addresses, or as it is once the stand-ins have had to be given up."""
        primitive = op.primitive
        if not self.items or not self.is_on:
            return op
        addresses = primitive.addresses(op) if isinstance(primitive, Native) else ()
        if any(_may_reach(op, item.ref.value) for item in self.items) or any(self._moved(a) != a for a in addresses):
            self._conflict(primitive.name)
        # Every span is asked about, as one that only overlaps a stand-in is a conflict.
        elif any([self.buffer_for(span) for span in primitive.spans(op)]):
            moved = primitive.relocated(op, self._moved)
            return moved if self.is_on else op
        return op

    def written(self, ops: Sequence[Op]) -> list[bool]:
        """For each stand-in, whether some op may write it."""
        writes = Spans(span for op in flatten(ops) for span in op.primitive.may_write(op))
        return [writes.overlaps((item.buffer.ptr, item.buffer.ptr + item.buffer.size)) for item in self.items]

    def give_up(self) -> list[Op]:
        """Stop redirecting, and return the ops that bring the real tensors up to date."""
        was_on, self.is_on = self.is_on and self.items, False
        items = itertools.compress(self.items, self.written(self._listener.recording.top)) if was_on else ()
        return [copy_op(item.buffer, item.span[0], item.buffer.ptr) for item in items]


def copy_op(buffer: wp.array, to: int, source: int) -> Op:
    """A copy into or out of a stand-in's buffer."""
    return Op(primitive_of(Copy, buffer.device), (to, buffer.size, source))


def apart_from(fixed: Spans, sizes: Sequence[int]) -> Callable[..., bool]:
    """A test that this call's tensors share no memory with the graph's other arrays, nor with each other."""

    def are_apart(*tensors: "Tensor") -> bool:
        spans = sorted((start := tensor.data_ptr(), start + size) for tensor, size in zip(tensors, sizes, strict=True))
        return not any(map(fixed.overlaps, spans)) and all(a[1] <= b[0] for a, b in itertools.pairwise(spans))

    return are_apart
