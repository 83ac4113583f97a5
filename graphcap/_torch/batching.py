"""Takes the tensors of ``vmap`` apart, and puts them together again.

Inside ``vmap``, a *batched* tensor wraps an ordinary one, and hides one of its dimensions for each open *level*.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import SUPPORTED_NODES, tree_map_only

from graphcap._cpython.interrupts import Undoing

_C: Any = torch._C._functorch

Dims = tuple[tuple[int, int], ...]
"""Each pair has a hidden dimension and its level. The wrapper of the first pair is the innermost."""
Levels = tuple[tuple[int, str], ...]
"""Each pair has the batch size and the randomness of one ``vmap``, beginning with the one that was opened first."""

is_batched: Callable[[Any], bool] = _C.is_batchedtensor
_held: dict[int, tuple[object, torch.Tensor]] = {}
"""This has the tensor inside each batched one that ``holding`` was given, by the id of that, until it dies."""


def is_a_collection(value: object) -> bool:
    """Return True if an object's class has told torch how to take it apart."""
    return type(value) in SUPPORTED_NODES


def open_levels() -> Levels | None:
    """Return the open levels, or None if a transform other than ``vmap`` is open."""
    stack = _C.get_interpreter_stack() or ()
    if any(layer.key() != _C.TransformType.Vmap for layer in stack):
        return None
    return tuple((each.batchSize(), each.randomness().name.lower()) for each in map(_C.CVmapInterpreterPtr, stack))


def inside(tensor: torch.Tensor) -> torch.Tensor:
    """Return the ordinary tensor that a batched one wraps."""
    while is_batched(tensor):
        tensor = _C.get_unwrapped(tensor)
    return tensor


def dims_of(tensor: torch.Tensor) -> Dims:
    if not is_batched(tensor):
        return ()
    return (*dims_of(_C.get_unwrapped(tensor)), (_C.maybe_get_bdim(tensor), _C.maybe_get_level(tensor)))


def batched(tensor: torch.Tensor, dims: Dims) -> torch.Tensor:
    for dim, level in dims:
        tensor = _C._add_batch_dim(tensor, dim, level)
    return tensor


def holding(tensor: torch.Tensor) -> torch.Tensor:
    """Make a batched tensor keep the Python object of the one inside it, by whose life a trace goes."""
    if is_batched(tensor):
        # A callback that ran Python would swallow an interrupt.
        _held[id(tensor)] = weakref.ref(tensor, functools.partial(_held.pop, id(tensor))), inside(tensor)
    return tensor


def replacing(result: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a call's result with another tensor for each of its own."""
    if isinstance(result, torch.Tensor):
        return replace(result)
    has_tensors = isinstance(result, list | tuple) and any(isinstance(item, torch.Tensor) for item in result)
    return tree_map_only(torch.Tensor, replace, result) if has_tensors else result


def _close_levels(depth: int) -> None:
    while _C.get_dynamic_layer_stack_depth() > depth:
        _C._vmap_decrement_nesting()


def in_levels(levels: Sequence[tuple[int, str]], work: Callable[[], Any]) -> Any:
    """Make a call inside ``vmap``, and return its result with ordinary tensors in place of the batched ones."""
    with Undoing(functools.partial(_close_levels, _C.get_dynamic_layer_stack_depth())):
        for size, randomness in levels:
            _C._vmap_increment_nesting(size, randomness)
        return replacing(work(), inside)
