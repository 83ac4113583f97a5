"""Tensors that arrive at a new address on every call, such as an action.

Python goes on seeing the real tensor, while the ops are given a buffer that each launch copies it into, and back if
the step writes it. Torch's kernels cannot be patched, so this is what lets such a step replay.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap._backend import torch_state
from graphcap._backend.footprint import Span
from graphcap._backend.gate import site_of
from graphcap._backend.kernels import Kernel
from graphcap._backend.natives import Native
from graphcap._backend.ops import Copy, Fill, If, Op, UserGraph, While, flatten
from graphcap._backend.runtime import Array, handle_of
from graphcap._memory.spans import Spans
from graphcap._observe.paths import Ref
from graphcap._observe.recorder import Recorder


class StandIn(NamedTuple):
    ref: Ref
    span: Span
    buffer: Array


def _may_reach(op: Op, tensor: Any) -> bool:
    """Whether an op may use the real tensor's memory by an address that cannot be redirected."""
    if isinstance(op.site, Kernel):
        return torch_state.support("tensors").is_view(tensor) and op.site.footprint(op).writes_all is not None
    return isinstance(op.site, UserGraph)


class StandIns:
    def __init__(self, recorder: Recorder, changes: Callable[[str, Any], bool]) -> None:
        self._recorder, self._changes = recorder, changes
        self.items: list[StandIn] = []

    def offer(self, ref: Ref) -> bool:
        """Give this tensor a stand-in, if it is expected to change and nothing has touched its memory yet."""
        recorder, tensors = self._recorder, torch_state.support("tensors")
        if (
            recorder.stand_ins is not self
            or not self._changes(ref.label, ref.value)
            or not tensors.can_float(ref.value)
        ):
            return False
        span, device = tensors.span_of(ref.value), wp.get_cuda_device(ref.value.get_device())
        if any(_may_reach(op, ref.value) for op in flatten([*recorder.record, *recorder.ops])):
            return False
        touched = [span for op in flatten([*recorder.record, *recorder.ops]) for span in op.site.spans(op)]
        if Spans([*touched, *(item.span for item in self.items)]).overlaps(span) or span[1] - span[0] >= 2**31:
            return False
        if not recorder.takes(device, handle_of(device.stream), "a tensor"):
            return False
        buffer = recorder.unnoted(lambda: wp.empty(span[1] - span[0], dtype=wp.uint8, device=device))
        copy = Op(site_of(Copy, device), (buffer.ptr, buffer.size, span[0]))
        copy.site.issue(copy, handle_of(device.stream))
        self.items.append(StandIn(ref, span, buffer))
        return True

    def holding(self, span: Span) -> StandIn | None:
        for item in self.items:
            if item.span[0] <= span[0] < span[1] <= item.span[1]:
                return item
            if span[0] < item.span[1] and item.span[0] < span[1]:
                self._recorder.interrupt(f"uses memory that {item.ref.label} is only a part of")
                break
        return None

    def _moved(self, address: int, size: int = 1) -> int:
        item = self.holding((address, address + size))
        return address if item is None else address - item.span[0] + item.buffer.ptr

    def redirect(self, op: Op) -> Op:
        """The op with the stand-ins' addresses, or as it is once the stand-ins have had to be given up."""
        site, data = op.site, op.data
        if not self.items:
            return op
        if any(_may_reach(op, item.ref.value) for item in self.items):
            self._recorder.interrupt(f"runs {site.name}, which may use the memory of a changing tensor")
        elif isinstance(site, Kernel) and any([self.holding(span) for span in site.spans(op)]):
            data = bytearray(data)
            for at in site.operands.pointers:
                data[at : at + 8] = self._moved(int.from_bytes(data[at : at + 8], "little")).to_bytes(8, "little")
            data = bytes(data)
        elif isinstance(site, Fill | Copy):
            data = (
                self._moved(*data[:2]),
                data[1],
                data[2] if isinstance(site, Fill) else self._moved(data[2], data[1]),
            )
        elif isinstance(site, If | While):
            data = (self._moved(data[0]), *data[1:])
        elif isinstance(site, Native) and any(self._moved(word) != word for word in site.addresses(op)):
            self._recorder.interrupt(f"gives a tensor that is new on every call to {site.name}")
        return op._replace(data=data) if self._recorder.stand_ins is self else op

    def written(self, ops: Sequence[Op]) -> list[bool]:
        """For each stand-in, whether some op may write it."""
        writes = Spans(span for op in flatten(ops) for span in op.site.may_write(op))
        return [writes.overlaps((item.buffer.ptr, item.buffer.ptr + item.buffer.size)) for item in self.items]

    def copies_back(self) -> list[Op]:
        items = itertools.compress(self.items, self.written(self._recorder.record)) if self.items else ()
        return [Op(site_of(Copy, i.buffer.device), (i.span[0], i.buffer.size, i.buffer.ptr)) for i in items]


def apart_from(fixed: Spans, sizes: Sequence[int]) -> Callable[..., bool]:
    """A test that this call's tensors share no memory with the graph's other arrays, nor with each other."""

    def are_apart(*tensors: Any) -> bool:
        spans = sorted((start := tensor.data_ptr(), start + size) for tensor, size in zip(tensors, sizes, strict=True))
        return not any(map(fixed.overlaps, spans)) and all(a[1] <= b[0] for a, b in itertools.pairwise(spans))

    return are_apart
