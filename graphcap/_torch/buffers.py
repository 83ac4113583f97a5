"""Static buffers, which stand in for a graph's inputs when those come at ever new addresses."""

import itertools
import weakref
from collections.abc import Iterable, Sequence

import torch

from graphcap._cpython.weak import private
from graphcap._ir.footprints import Span, Spans
from graphcap._ir.ops import Op
from graphcap._torch import modes, tensors
from graphcap._torch.results import copy_all, like
from graphcap._warp.ops.basic import Copy, primitive_of

_ALIGNMENT = 64
VECTOR_BYTES = 16
"""Torch picks its kernels by whether their tensors begin at a multiple of this."""


def fill(buffer: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Do what ``copy_`` does, also for tensors that are expanded."""
    source, strides = source.detach() if source.requires_grad else source, buffer.stride()
    if 0 in strides:
        shape = [size if stride else 1 for size, stride in zip(buffer.shape, strides, strict=True)]
        buffer.as_strided(shape, strides).copy_(source.as_strided(shape, strides))
        return buffer
    return buffer.copy_(source)


def buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that is laid out and aligned alike, as that decides the order in which a kernel adds."""
    start, end = tensors.span_of(tensor)
    offset = start % _ALIGNMENT // tensor.element_size()
    with torch.inference_mode(False):
        flat = torch.empty(offset + (end - start) // tensor.element_size(), dtype=tensor.dtype, device=tensor.device)
        return like(tensor, fill(flat.as_strided(tensor.shape, tensor.stride(), offset), tensor))


class SharedBuffers:
    """Gives the graphs of one segment the same buffer for an input, if that is laid out alike."""

    def __init__(self) -> None:
        self._buffers: weakref.WeakValueDictionary[object, torch.Tensor] = private(weakref.WeakValueDictionary())

    def buffer_for(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        key = index, modes.current_stream(), tensors.layout(tensor), tensor.data_ptr() % _ALIGNMENT
        if (buffer := self._buffers.get(key)) is None or type(tensor) is not torch.Tensor:
            buffer = self._buffers[key] = buffer_for(tensor)
        return buffer


class StaticBuffers:
    """Each launch copies the tensors into their buffers, and copies those back that the graph writes."""

    def __init__(self, buffers: dict[int, torch.Tensor], written: Sequence[int], fixed: Spans, writes: Spans) -> None:
        """``buffers`` and ``written`` go by the numbers of the inputs.

        The graph also uses the memory in ``fixed``, and writes the part of it that is in ``writes``.
        """
        self.by_input, self._fixed, self._writes = buffers, fixed, writes
        self._buffers, self._written = list(buffers.values()), [at for at in written if at in buffers]
        self.spans = {at: tensors.span_of(buffer) for at, buffer in buffers.items()}
        self.bytes_copied = sum(buffers[at].nbytes for at in (*buffers, *self._written))
        self._are_alike = len(buffers) > 1 and all(
            buffer.is_contiguous() and buffer.dtype is self._buffers[0].dtype for buffer in self._buffers
        )
        """One kernel can fill them all."""
        self.copies = 1 + len(buffers) // 4 if self._are_alike else len(buffers)
        """To fill them takes as long as so many calls."""
        self._copy = primitive_of(Copy, tensors.device_of(buffers[self._written[0]])) if self._written else None

    def copy_in(self, given: Sequence[torch.Tensor]) -> bool:
        """Return False if a copy would not act as its tensor does, as that shares memory which is written."""
        sources, spans = [given[at] for at in self.by_input], {}
        for (at, (start, end)), source in zip(self.spans.items(), sources, strict=True):
            spans[at] = span = (address := source.data_ptr(), address + end - start)
            if (address - start) % VECTOR_BYTES or self._writes.overlaps(span):
                return False
        if self._written and self._share_memory([spans.pop(at) for at in self._written], spans.values()):
            return False
        if self._are_alike:
            copy_all(self._buffers, [item.detach() if item.requires_grad else item for item in sources])
        else:
            for buffer, source in zip(self._buffers, sources, strict=True):
                fill(buffer, source)
        return True

    def _share_memory(self, written: list[Span], read: Iterable[Span]) -> bool:
        written.sort()
        return (
            any(first[1] > second[0] for first, second in itertools.pairwise(written))
            or any(map(self._fixed.overlaps, written))
            or any(map(Spans(written).overlaps, read))
        )

    def copy_back(self, given: Sequence[torch.Tensor]) -> None:
        """The bytes are copied past torch, which would count a write, or refuse one to an inference tensor."""
        for at in self._written:
            assert self._copy is not None
            start, end = self.spans[at]
            self._copy.issue(Op(self._copy, (given[at].data_ptr(), end - start, start)), modes.current_stream())
