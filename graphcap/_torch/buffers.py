"""Buffers that stand in for a graph's inputs when those come at ever new addresses."""

import torch

from graphcap._torch import tensors
from graphcap._torch.results import like

_ALIGNMENT = 64


def fill(buffer: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """``copy_``, also for tensors that are expanded."""
    source, strides = source.detach() if source.requires_grad else source, buffer.stride()
    if 0 in strides:
        shape = [size if stride else 1 for size, stride in zip(buffer.shape, strides, strict=True)]
        buffer.as_strided(shape, strides).copy_(source.as_strided(shape, strides))
        return buffer
    return buffer.copy_(source)


def buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is laid out and aligned alike, as that decides the order in which a kernel adds."""
    start, end = tensors.span_of(tensor)
    offset = start % _ALIGNMENT // tensor.element_size()
    with torch.inference_mode(False):
        flat = torch.empty(offset + (end - start) // tensor.element_size(), dtype=tensor.dtype, device=tensor.device)
        return like(tensor, fill(flat.as_strided(tensor.shape, tensor.stride(), offset), tensor))
