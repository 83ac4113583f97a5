"""Recognises and makes the launches of Triton's kernels. Imports no Triton."""

import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

from graphcap._torch.compiled import Part, is_compiler, is_of_a_model, module_of

_INTERPRETER = "triton.runtime.interpreter"
_LAUNCHERS = ("triton.runtime.jit", "triton.runtime.autotuner", _INTERPRETER)
_boxes: dict[int, "staticmethod[..., Any]"] = {}


def is_launch(function: Any) -> bool:
    """Return True for the method that ``kernel[grid](...)`` ends in, also under ``autotune`` and ``heuristics``."""
    is_run = type(function) is types.FunctionType and function.__code__.co_name == "run"
    return is_run and function.__globals__.get("__name__") in _LAUNCHERS


def layers_of(kernel: Any) -> Iterator[Any]:
    """Yield a kernel's layers, from the outermost decorator to the function that the user wrote."""
    while kernel is not None:
        yield kernel
        kernel = None if type(kernel) is types.FunctionType else getattr(kernel, "fn", None)


def hooks_of(kernel: Any) -> list[Any]:
    return [hook for layer in layers_of(kernel) for hook in getattr(layer, "pre_run_hooks", ())]


def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch a kernel, and return its binary in a box that a plan compares by identity.

    The boxes are never freed, but Triton keeps all binaries anyway.
    """
    binary = kernel.run(*args, **kwargs)
    return None if binary is None else _boxes.setdefault(id(binary), staticmethod(binary))


def part_of(frame: FrameType, is_called_by_users: bool) -> Part:
    if is_compiler(frame):
        return Part.COMPILER
    caller = module_of(frame.f_back)
    is_from_triton = caller.startswith("triton.") and caller != _INTERPRETER and not caller.startswith("triton.lang")
    is_users = is_called_by_users or (is_from_triton and is_of_a_model(module_of(frame)))
    return Part.USERS if is_users else Part.PLUMBING
