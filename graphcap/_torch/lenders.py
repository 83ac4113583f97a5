"""Tells when the program has given up the tensors whose memory a graph holds on to, through views or proxies."""

import weakref
from collections.abc import Iterable

import torch

from graphcap._torch import tensors

_FEWEST_BYTES = 1 << 18


def bytes_held_alone(tensor: torch.Tensor) -> int:
    """Return the size of a tensor's storage, or 0 if another tensor has that storage too."""
    if not tensors.is_ordinary(tensor):
        return 0
    storage = tensors.storage(tensor)
    return int(storage.nbytes()) if torch._C._storage_Use_Count(storage._cdata) <= 2 else 0  # ``storage`` is one holder


class Lenders:
    def __init__(self, given: Iterable[torch.Tensor]) -> None:
        """This must be made before a capture takes views of the tensors."""
        self._tensors = [
            (weakref.ref(tensor), tensors.address(tensor), tensor.nbytes, bytes_held_alone(tensor)) for tensor in given
        ]

    def have_left(self) -> bool:
        """Return whether much of the memory is no tensor's any more, as after ``del`` or ``model.to("cpu")``."""
        size = 0
        for ref, address, if_moved, if_dead in self._tensors:
            if (tensor := ref()) is None:
                size += if_dead
            elif not tensors.is_ordinary(tensor) or tensors.address(tensor) != address:
                size += if_moved
        return size >= _FEWEST_BYTES
