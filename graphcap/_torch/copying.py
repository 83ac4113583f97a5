"""Copies many small tensors with as little of the host's time as torch allows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._torch.picking import items_at

_COPIED_TOGETHER = frozenset(
    getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
)
_C: Any = torch._C
_ALLOCATORS = {"cpu": _C._dynamo.guards._empty_strided_cpu, "cuda": _C._dynamo.guards._empty_strided_cuda}
"""These go past the dispatcher. They allocate on the current device."""

Copy = Callable[[Any, Any], object]


def way_to_copy(models: Sequence[torch.Tensor]) -> Copy:
    """Return a function that fills targets like these, which have one dtype, from as many sources."""
    return torch._foreach_copy_ if len(models) > 1 and models[0].dtype in _COPIED_TOGETHER else _one_by_one


def _one_by_one(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def is_dense(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has no gaps and no overlaps, in whatever order its dimensions lie."""
    step = 1
    for stride, size in sorted(pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] != 1):
        if stride != step:
            return False
        step *= size
    return True


class Copier:
    """Makes copies of dense tensors that are laid out as its models are. It keeps none of those."""

    def __init__(self, models: Sequence[torch.Tensor]) -> None:
        """The models lie on one device."""
        self._allocate, self._ordinal = _ALLOCATORS[models[0].device.type], models[0].device.index
        self._layouts = [(tuple(model.shape), model.stride(), model.dtype) for model in models]
        dtypes = dict.fromkeys(model.dtype for model in models)
        groups = [items_at(at for at, model in enumerate(models) if model.dtype is dtype) for dtype in dtypes]
        self._groups = [(among, way_to_copy(among(models))) for among in groups]

    def copies_of(self, sources: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """Return None if another device is the current one."""
        if self._ordinal is not None and self._ordinal != _C._cuda_getDevice():
            return None
        copies = list(itertools.starmap(self._allocate, self._layouts))
        for among, copy in self._groups:
            copy(among(copies), among(sources))
        return copies
