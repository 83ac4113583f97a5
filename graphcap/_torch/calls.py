"""Answers the questions about torch's calls that need torch itself. The rules are in ``_rules/of_torch.py``."""

import re
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphcap._torch import tensors

_NAMESPACES = frozenset({"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"})
ASKED_AGAIN = frozenset({"is_leaf", "retains_grad", "output_nr", "names", "name", "grad_dtype"})
"""A guard reads these attributes of a tensor for itself."""
_OF_THE_LAYOUT = frozenset(
    "T H mT mH data real imag requires_grad shape dtype layout device ndim nbytes itemsize".split()
)
_MINDS_MODES = re.compile(r"linalg_(eigvalsh?|svdvals|matrix_rank|cond)|nuclear_norm")
_PRODUCTS = re.compile(r"(linalg_|i|__[ri]?)?matmul(__)?|_?scaled_dot_product_attention(_math)?")
SIZED_BY_A_HOST_TENSOR = frozenset({"tensor_split", "_reshape_from_tensor", "_pad_packed_sequence"})
"""These calls take sizes from a tensor on the CPU, and the dispatcher sees only the ops that follow."""


def has_listed_tensor(args: Sequence[Any]) -> bool:
    """Return True if a list holds a tensor, which torch reads on the host with the dispatcher switched off."""
    nested = (leaf for arg in args if isinstance(arg, list | tuple) for leaf in tree_leaves(arg))
    return any(isinstance(leaf, torch.Tensor) for leaf in nested)


def is_op(function: Any) -> bool:
    """Return True for a method of tensors, or a function of a namespace that torch generates from its ops."""
    if isinstance(getattr(function, "__self__", None), torch.Tensor):
        return True
    is_a_method = getattr(function, "__objclass__", None) is torch._C.TensorBase
    is_generated = getattr(function, "__module__", None) in _NAMESPACES
    return is_a_method or is_generated or getattr(function, "__qualname__", "").startswith("_VariableFunctions")


def is_free(function: Any, args: Sequence[Any]) -> bool:
    """Return False for a method, which may read what the step's own work changes, such as a generator's offset."""
    is_a_function = "." not in function.__qualname__ or function.__qualname__.startswith(("pybind11", "PyCapsule"))
    return is_a_function and all(isinstance(arg, str | int | torch.Tensor | torch.device) for arg in args)


def keeps_the_device(args: Sequence[Any]) -> bool:
    """Return True if these arguments for a change of CUDA's device name none, or the current one, which is guarded."""
    if len(args) != 1 or type(args[0]) is not int:
        return False
    return args[0] < 0 or (torch.cuda._initialized and args[0] == torch._C._cuda_getDevice())


def is_scope(value: object) -> bool:
    return isinstance(value, torch._C._InferenceMode | torch._C.DisableTorchFunctionSubclass)


def namespace_of(op: object) -> str | None:
    return str(op).partition(".")[0] if isinstance(op, torch._ops.OpOverloadPacket | torch._ops.OpOverload) else None


def differs_under_modes(function: object, args: Sequence[Any] | None) -> bool:
    """Return True if a call has other rounding or fewer checks while any dispatch mode is open."""
    name = getattr(function, "__name__", "")
    if _PRODUCTS.fullmatch(name) or name.endswith("quantile"):
        with tensors.subclasses_disabled():
            shapes = [arg.shape for arg in args or () if isinstance(arg, torch.Tensor) and not arg.is_nested]
        batches = {shape[0] for shape in shapes[:3] if len(shape) == 3}  # under a mode, a batch of one is folded away
        return len(shapes) > 1 if name.endswith("quantile") else 1 in batches and len(batches) > 1
    if name not in ("linalg_norm", "linalg_matrix_norm") or not args:
        return _MINDS_MODES.fullmatch(name) is not None
    # These do when they take singular values: for a matrix, and an order of "nuc", 2 or -2.
    plain = [arg for arg in args if type(arg) in (int, float, str)]
    has_two_dims = any(type(arg) in (tuple, list) and len(arg) == 2 for arg in args)
    is_matrix = name == "linalg_matrix_norm" or has_two_dims or (len(plain) == 1 and getattr(args[0], "ndim", 0) == 2)
    return is_matrix and any(arg in ("nuc", 2, -2) for arg in plain)


def expands_a_batch_of_one(left: Any, right: Any) -> bool:
    """Return True if eager code multiplies these by expanding the one that is a batch of one matrix."""
    pair = left, right
    if not all(type(item) in (torch.Tensor, torch.nn.Parameter) and item.ndim == 3 for item in pair):
        return False
    if not all(map(tensors.is_ordinary, pair)) or torch._C._is_any_autocast_enabled():  # a cast would copy each matrix
        return False
    singles = [item for item in pair if len(item) == 1]
    return len(singles) == 1 and not singles[0].requires_grad


def scopes_opened(function: Any, args: Sequence[Any] | None) -> int:
    step = {"__enter__": 1, "__exit__": -1}.get(getattr(function, "__name__", ""), 0)
    return step if args and isinstance(args[0], torch._C._InferenceMode) else 0


def has_python_hook(value: object) -> bool:
    """Return True if torch hands a call with this argument to traced Python, before it looks at any other."""
    if isinstance(value, torch.Tensor) and tensors.runs_no_hook(value):
        return False
    hook = getattr(type(value), "__torch_function__", None)
    return isinstance(getattr(hook, "__func__", hook), types.FunctionType)


def follows_from_layout(attribute: str) -> bool:
    return attribute in _OF_THE_LAYOUT or attribute.startswith("is_")
