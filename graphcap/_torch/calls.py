"""Which of torch's C functions the tracer may let pass, because all their work goes through the dispatcher."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_NAMESPACES = frozenset({"torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"})
_READS_ON_HOST = re.compile(r"item|tolist|numpy|manual_seed|seed|(get|set)_state|initial_seed|run_backward|from_numpy")
_CHANGES_TENSOR = re.compile(r"requires_grad_|detach_|retain_grad|apply_|map2?_|record_stream|data_ptr|untyped_storage")
_QUERIES_OR_SCOPES = re.compile(
    r"_?(get|is|has|len)_\w+|_has_torch_function\w*|_cuda_(getDevice\w*|isInBadFork|isCurrentStreamCapturing)"
    r"|_set_grad_enabled|set_autocast_\w+|autocast_(in|de)crement_nesting|clear_autocast_cache|_log_api_usage_once"
    r"|_are_functorch_transforms_active|_nn_module_to|_parse_to|_infer_size|_autocast_supported_devices"
)
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_SCOPES: Any = (torch._C._InferenceMode, torch._C.DisableTorchFunctionSubclass)
_SAFE_TYPES = (torch.device, torch.Size, torch.finfo, torch.iinfo, *_SCOPES)


def has_listed_tensor(args: Sequence[Any]) -> bool:
    """Torch reads a tensor inside a list of numbers on the host, with the dispatcher switched off."""
    nested = (leaf for arg in args if isinstance(arg, list | tuple) for leaf in tree_leaves(arg))
    return any(isinstance(leaf, torch.Tensor) for leaf in nested)


def is_safe(function: Any, args: Sequence[Any] | None = None) -> bool:
    name = getattr(function, "__name__", "")
    if isinstance(function, type):
        return function in _SAFE_TYPES
    if isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        return False  # its compiled graph may fuse ops into kernels that bypass the dispatcher
    if _READS_ON_HOST.fullmatch(name) or _CHANGES_TENSOR.fullmatch(name):
        return False
    if name in _FROM_DATA:
        return not has_listed_tensor(args or ())
    receiver = getattr(function, "__self__", None)
    if isinstance(receiver, (torch.Tensor, *_SCOPES)) or getattr(function, "__objclass__", None) is torch._C.TensorBase:
        return True
    if name in ("__enter__", "__exit__"):
        return bool(args) and isinstance(args[0], _SCOPES)  # type: ignore[index]
    if getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass."):
        return True
    return getattr(function, "__module__", None) in _NAMESPACES or _QUERIES_OR_SCOPES.fullmatch(name) is not None


def is_seen(function: Any) -> bool:
    """Whether a call that a replay cannot repeat at least gives the device no work behind the dispatcher's back."""
    name = getattr(function, "__name__", "")
    return name != "data_ptr" and bool(_READS_ON_HOST.fullmatch(name) or _CHANGES_TENSOR.fullmatch(name))
