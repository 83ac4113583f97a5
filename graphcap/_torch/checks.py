"""Checks tensors' layouts. Torch's compiled comparison answers all checks but the first and the failing ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._ir.statements import LEAST_FREE_SIZE
from graphcap._torch import tensors


def _nothing(*_: object) -> bool:
    return False


def _check_for(*models: torch.Tensor, sizes: object = None, strides: object = None) -> Callable[..., bool]:
    """Return torch's test for tensors like these. It holds only under the modes in which it was made."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*models, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


class _Passed:
    """Recognises tensors like the last ones that have passed a slower check."""

    fits: Callable[..., bool]

    def __init__(self) -> None:
        self.fits = _nothing

    def note(self, *passed: torch.Tensor) -> None:
        if all(map(tensors.is_ordinary, passed)):
            self.fits = _check_for(*passed)


class _TensorCheck:
    def __init__(self, tensor: torch.Tensor, free_dims: frozenset[int]) -> None:
        self.fits: Callable[[Any], bool] = _nothing
        self._free_dims = free_dims
        self._layout = self._layout_of(tensor)

    def _layout_of(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Return a tensor's layout, with None for each size and stride that is free."""
        cls, shape, strides, *rest = tensors.layout(tensor)
        sizes = [None if dim in self._free_dims else size for dim, size in enumerate(shape)]
        return cls, sizes, [None if self._free_dims else stride for stride in strides], *rest

    def differs(self, tensor: torch.Tensor) -> bool:
        if self._layout_of(tensor) != self._layout or not tensors.is_ordinary(tensor):
            return True
        sizes, strides = ([part] if self._free_dims else None for part in self._layout[1:3])
        self.fits = _check_for(tensor, sizes=sizes, strides=strides)  # not before, as a trace has other modes
        return False


def mismatch(
    tensor: torch.Tensor, name: str, constant: Callable[[Any], str], with_address: bool, free_dims: frozenset[int]
) -> str:
    """Return the source of an expression that is true unless the variable ``name`` is a tensor like this one."""
    layout = constant(_TensorCheck(tensor, free_dims))
    differs = f"not {layout}.fits({name}) and {layout}.differs({name})"
    differs += "".join(f" or {name}.size({dim}) < {LEAST_FREE_SIZE}" for dim in sorted(free_dims) if dim >= 0)
    if not with_address:
        return differs
    address = f"{name}.data_ptr()" if type(tensor) is torch.Tensor else f"{constant(tensors.address)}({name})"
    return f"{differs} or {address} != {tensors.address(tensor)}"


def any_mismatch(names: Sequence[str], mismatches: Sequence[str], constant: Callable[[Any], str]) -> str:
    """Return a quicker expression for whether any of these is true.

    Each may ask only about the classes, the layouts and the flags of the tensors in the variables ``names``.
    """
    passed, given = constant(_Passed()), ", ".join(names)
    return f"not {passed}.fits({given}) and ({' or '.join(mismatches)} or {passed}.note({given}))"
