"""Keeps ``torch.compile`` out of graphcap's own code. This imports no torch.

Within a compiled call, dynamo is offered each frame that starts, so it would try to compile a stage's machinery.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import wrapt

from graphcap._cpython.events import CALLED_BACK
from graphcap._torch import support

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """Have the compiler leave this function, and all that it calls, as it is, whenever the program imports it."""
    vars(function)["_torchdynamo_disable"] = True  # or a compiled caller would take its code in
    wrapt.register_post_import_hook(lambda _: _skip(function.__code__), "torch._dynamo")
    return function


def keep_callbacks_from_compiler() -> None:
    """Have the compiler skip the tracer's callbacks, which start in the midst of the step's compiled calls."""
    for code in CALLED_BACK:
        _skip(code)


def _skip(code: CodeType) -> None:
    if support.can_skip_frames():
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
