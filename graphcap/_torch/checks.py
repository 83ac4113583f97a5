"""Checks a tensor in a guard. Torch's compiled comparison answers all checks but the first and the failing ones."""

from collections.abc import Callable
from typing import Any

import torch

from graphcap._torch import tensors


def _nothing(tensor: object) -> bool:
    return False


class _TensorCheck:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.fits: Callable[[Any], bool] = _nothing
        self._layout = tensors.layout(tensor)

    def differs(self, tensor: torch.Tensor) -> bool:
        if tensors.layout(tensor) != self._layout or not tensors.is_ordinary(tensor):
            return True
        # It holds only under the modes in which it was made, which are not those of a trace.
        guards: Any = torch._C._dynamo.guards.TensorGuards
        self.fits = guards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return False


def mismatch(tensor: torch.Tensor, name: str, constant: Callable[[Any], str], with_address: bool) -> str:
    """Return the source of an expression that is true unless the variable ``name`` is a tensor like this one."""
    layout = constant(_TensorCheck(tensor))
    differs = f"not {layout}.fits({name}) and {layout}.differs({name})"
    if not with_address:
        return differs
    address = f"{name}.data_ptr()" if type(tensor) is torch.Tensor else f"{constant(tensors.address)}({name})"
    return f"{differs} or {address} != {tensors.address(tensor)}"
