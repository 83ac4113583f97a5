"""Tells which of a replay's results lie in a graph's memory that no other result looks into."""

from collections.abc import Sequence
from typing import Any

import torch
import warp as wp

from graphcap._torch import tensors
from graphcap._torch.results import owned, storage_of
from graphcap._warp import blocks


def _storages_in(values: Sequence[Any]) -> set[int]:
    found = set[int]()
    for value in values:
        held = blocks.tensor_under(value) if type(value) is wp.array else value
        if isinstance(held, torch.Tensor) and tensors.is_ordinary(held):
            found.add(storage_of(held))
        elif isinstance(held, tuple | list | dict):
            found |= _storages_in(list(held.values()) if isinstance(held, dict) else held)
    return found


def are_apart(values: Sequence[Any], others: Sequence[Any]) -> list[bool]:
    """Tell for each value whether it is a tensor of a graph's whose storage none of the others holds."""
    with tensors.subclasses_disabled():
        held = _storages_in(others)
        places = [storage_of(value) if isinstance(value, torch.Tensor) else 0 for value in values]
    return [place in owned and place not in held for place in places]
