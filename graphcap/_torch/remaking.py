"""Tensors for a replay that cannot be told from those of the traced call, and autograd's counts of writes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._torch import tensors

set_versions = torch._C._autograd._unsafe_set_version_counter
count_writes = torch._C._increment_version
clone, alias = torch.Tensor.clone, torch.Tensor.detach

Maker = Callable[[torch.Tensor], torch.Tensor]


def keeping_versions(written: Sequence[torch.Tensor]) -> Undoing:
    """A block whose writes to these tensors autograd does not count."""
    counted = tuple([tensor for tensor in written if not tensor.is_inference()])
    return Undoing(functools.partial(set_versions, counted, tuple([tensor._version for tensor in counted])))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    with tensors.subclasses_disabled():
        return tensor._base


def apart(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without a hold on the tensor's base, which ``swap_tensors`` would object to."""
    with tensors.subclasses_disabled():
        return tensor.detach()


def strider(model: torch.Tensor, source: torch.Tensor) -> Maker | None:
    """A function that views a tensor as ``model`` views ``source``. None if they differ in dtype."""
    with tensors.subclasses_disabled():
        shape, strides, offset = model.shape, model.stride(), model.storage_offset() - source.storage_offset()
        if model.dtype is not source.dtype:
            return None
    return lambda tensor: tensor.as_strided(shape, strides, int(tensor.storage_offset()) + offset)


def like(model: torch.Tensor, make: Maker, is_clone: bool, owns_count: bool) -> Maker:
    """``make``, with the model's class, inference flag and standing as a view, and perhaps its count of writes."""
    with tensors.subclasses_disabled():
        cls, is_inference, is_view = type(model), model.is_inference(), model._base is not None
        version = tensors.version(model) if owns_count and not is_inference else None
    is_plain = cls is torch.Tensor and is_clone and not is_view and not version

    def remake(source: torch.Tensor) -> torch.Tensor:
        is_same_mode = torch.is_inference_mode_enabled() == is_inference
        if is_plain and is_same_mode:
            return make(source)
        mode: Any = contextlib.nullcontext() if is_same_mode else torch._C._InferenceMode(is_inference)
        with mode, tensors.subclasses_disabled():
            made = make(source)
            if not is_view and made._is_view():
                made = made.detach()
            if version is not None and made._version != version:
                set_versions((made,), (version,))
            if type(made) is not cls:
                made = made.as_subclass(cls) if is_view else torch.Tensor._make_subclass(cls, made)
            return made

    return remake


def writes_since(before: Sequence[tuple[torch.Tensor, int]]) -> list[int]:
    """For each tensor, how far to raise its count. Of those that share a count, only the first gets any."""
    writes = [tensors.version(tensor) - version for tensor, version in before]
    sharers: dict[Any, list[int]] = {}
    for index, (tensor, _) in enumerate(before):
        if writes[index]:
            sharers.setdefault(tensors.storage_span(tensor), []).append(index)
    for first, *others in (group[at:] for group in sharers.values() for at in range(len(group) - 1)):
        if writes[first]:  # torch does not say which share one, so raise it and see
            tensor, now = before[first][0], [tensors.version(before[other][0]) for other in others]
            version = tensors.version(tensor)
            set_versions((tensor,), (version + 1,))
            for other, was in zip(others, now, strict=True):
                writes[other] *= tensors.version(before[other][0]) == was
            set_versions((tensor,), (version,))
    return writes
