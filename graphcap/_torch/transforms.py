"""Recognises the functions that ``torch.func`` makes of the user's. Imports no torch."""

import re
import sys
import types
from typing import Any

_MODULES = ("torch._functorch.apis", "torch._functorch.eager_transforms")
_NAMES = re.compile(r"(vmap|grad|grad_and_value|jacrev|jacfwd)\.<locals>\.wrapp\w+|jvp")
_PLUMBING = frozenset({"torch", "warp", "graphcap", "optree", *sys.stdlib_module_names}) - {"__main__"}


def name_of(function: Any) -> str | None:
    """Return the name of the transform that made a function, which then reads only its arguments and closure."""
    if type(function) is not types.FunctionType or function.__globals__.get("__name__") not in _MODULES:
        return None
    qualname = function.__code__.co_qualname
    return qualname.partition(".")[0] if _NAMES.fullmatch(qualname) else None


def refuses_hooks(name: str) -> bool:
    """Return True for a transform that runs a backward pass, which torch forbids under hooks for saved tensors."""
    return name not in ("vmap", "jvp", "jacfwd")


def is_the_users(module: str) -> bool:
    """Return True if code of this module, which a transform has called, may read the user's objects."""
    is_of_models = module.startswith(("torch.nn.", "torch.distributions.", "torch._functorch.functional_call"))
    return is_of_models or module.partition(".")[0] not in _PLUMBING
