"""Finds the objects that own the memory which a guard requires. Once the program has dropped one, it cannot hit."""

from collections.abc import Iterable
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import Check
from graphcap._warp import blocks

FEWEST_BYTES = 1 << 18
"""To release less is not worth losing what a state can tell about later misses."""
_HOLD_MEMORY = (wp.Mesh, wp.Bvh, wp.Volume, wp.HashGrid, wp.Texture, wp.Graph)


def owners_of(checks: Iterable[Check]) -> dict[int, int]:
    """Return the id of each owner, with the number of its bytes as far as that is known. The guard keeps them alive."""
    owners = {}
    for ref, *_ in checks:
        if ref.is_placed and (found := _owner_of(ref.value))[1] >= FEWEST_BYTES:
            owners[id(found[0])] = found[1]
        elif ref.kind is Kind.CONSTANT and ref.needs and issubclass(type(ref.value), _HOLD_MEMORY):
            owners[id(ref.value)] = 0
    return owners


def _owner_of(array: Any) -> tuple[object, int]:
    """A view may be made anew for each call, so only the object that frees the memory can show that it is dropped."""
    if kind_of(tensor := blocks.tensor_under(array)) is Kind.TENSOR:
        return tensor, _torch.tensors.bytes_held_alone(tensor)
    while array.deleter is None and isinstance(inner := array._ref, wp.array):
        array = inner
    return array, 0 if array.deleter is None else array.capacity
