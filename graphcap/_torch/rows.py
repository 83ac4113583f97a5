"""Does on all rows of a tensor what a call does on those that a mask picks, so that nothing waits for their number.

Here the mask itself takes the place of the indices that ``nonzero`` would give. See ``_lower/masks.py``.
"""

from typing import Any

import torch

from graphcap._torch import capturer, tensors

MOST_BYTES = 1 << 22
"""A kernel takes less time for a tensor of this size than the host takes for a wait."""


def _all_rows(tensor: torch.Tensor, key: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mask that a key begins with, and the view that the rest of the key gives."""
    mask, *rest = key if type(key) is tuple else (key,)
    return mask, tensor[(*[slice(None)] * mask.dim(), *rest)] if rest else tensor


def pick(mask: torch.Tensor, as_tuple: bool) -> torch.Tensor | tuple[torch.Tensor]:
    """Stand for ``nonzero``. The step may write the mask before it uses the indices."""
    return (mask.clone(),) if as_tuple else mask.unsqueeze(1).clone()


def take(tensor: torch.Tensor, key: Any) -> torch.Tensor:
    """Stand for ``tensor[key]``."""
    mask, view = _all_rows(tensor, key)
    return view.clone(memory_format=torch.contiguous_format).flatten(0, mask.dim() - 1)


def put(tensor: torch.Tensor, key: Any, value: torch.Tensor, has_rows: bool) -> None:
    """Stand for ``tensor[key] = value``. The other rows are given the bits that they have."""
    mask, view = _all_rows(tensor, key)
    value = torch.unflatten(value, 0, mask.shape) if has_rows and mask.dim() > 1 else value
    view.copy_(torch.where(mask[(..., *[None] * (view.dim() - mask.dim()))], value, view))


def is_simple(value: Any) -> bool:
    """Tell whether a value is a tensor on the device whose elements lie apart, and that has no part in autograd."""
    if type(value) is not torch.Tensor or value.requires_grad or not tensors.is_ordinary(value):
        return False
    reach = 1
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride < reach and value.numel():
            return False
        reach += (size - 1) * stride
    return capturer.is_on_device(value)


def is_a_mask(value: Any) -> bool:
    return is_simple(value) and value.dtype is torch.bool and value.dim() > 0 and value.numel() > 0


def is_basic(part: object) -> bool:
    """Tell whether a part of a key only takes a view."""
    ends = (part.start, part.stop, part.step) if type(part) is slice else (part,)
    return part is ... or all(end is None or type(end) is int for end in ends)


def layout_of_all(tensor: torch.Tensor, dims: int, rest: tuple[Any, ...]) -> tuple[int, int]:
    """Return the rank and the bytes of what a key would give if the mask for its first ``dims`` picked every row."""
    with tensors.outside_modes():
        view = tensor[(*[slice(None)] * dims, *rest)]
    return view.dim() - dims + 1, view.nbytes
