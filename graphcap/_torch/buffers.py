"""Static buffers, which stand in for a graph's inputs when those come at ever new addresses."""

import itertools
import weakref
from collections.abc import Iterable, Sequence

import torch

from graphcap._cpython.weak import private
from graphcap._ir.footprints import Span, Spans
from graphcap._torch import modes, tensors
from graphcap._torch.copying import Copy, way_to_copy
from graphcap._torch.results import like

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


def _fill_one(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    fill(targets[0], sources[0])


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
        self._written = [at for at in written if at in buffers]
        self.spans = {at: tensors.span_of(buffer) for at, buffer in buffers.items()}
        self.bytes_copied = sum(buffers[at].nbytes for at in (*buffers, *self._written))
        self._inward, self._outward = _groups(buffers, buffers), _groups(buffers, self._written)
        self.copies = sum(1 + len(inputs) // 4 for inputs, *_ in self._inward)
        """To fill them takes as long as so many calls."""

    def copy_in(self, given: Sequence[torch.Tensor]) -> bool:
        """Return False if a copy would not act as its tensor does, as that shares memory which is written."""
        spans = {}
        for at, (start, end) in self.spans.items():
            spans[at] = span = (address := given[at].data_ptr(), address + end - start)
            if (address - start) % VECTOR_BYTES or self._writes.overlaps(span):
                return False
        if self._written and self._share_memory([spans.pop(at) for at in self._written], spans.values()):
            return False
        for inputs, buffers, copy in self._inward:
            copy(buffers, [item.detach() if item.requires_grad else item for item in map(given.__getitem__, inputs)])
        return True

    def _share_memory(self, written: list[Span], read: Iterable[Span]) -> bool:
        written.sort()
        return (
            any(first[1] > second[0] for first, second in itertools.pairwise(written))
            or any(map(self._fixed.overlaps, written))
            or any(map(Spans(written).overlaps, read))
        )

    def copy_back(self, given: Sequence[torch.Tensor]) -> None:
        """Autograd is passed by, as it would count a write, or refuse one to a leaf or to an inference tensor."""
        for inputs, buffers, copy in self._outward:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                copy([given[at] for at in inputs], buffers)


def _groups(
    buffers: dict[int, torch.Tensor], inputs: Iterable[int]
) -> list[tuple[list[int], list[torch.Tensor], Copy]]:
    """Sort inputs into groups that one kernel can copy, each with its buffers and the way to copy them."""
    groups: dict[object, list[int]] = {}
    for at in inputs:
        groups.setdefault(buffers[at].dtype if buffers[at].is_contiguous() else at, []).append(at)
    listed = [(group, [buffers[at] for at in group]) for group in groups.values()]
    return [
        (group, own, _fill_one if 0 in own[0].stride() and len(own) == 1 else way_to_copy(own)) for group, own in listed
    ]
