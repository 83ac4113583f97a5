"""Notices the arrays and handles that Warp is given, for a graph whose owner would not keep them alive."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import warp as wp

from graphcap._cpython import frames
from graphcap._rules.rule import Trust
from graphcap._rules.table import rule_for_code
from graphcap._warp import warp_types


@contextmanager
def noticing(found: dict[int, Any]) -> Iterator[None]:
    """Fill ``found`` with what this thread passes to Warp in the block."""
    outer: Any = sys.gettrace()

    def on_call(frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        module = frame.f_globals.get("__name__") or ""
        trusted = module.startswith("warp.") and rule_for_code(code, frame.f_globals).trust is not Trust.TRACED
        if trusted and code.co_name not in ("__del__", "__init__"):
            _collect(frames.arguments_in(frame), found)
        local = None if outer is None else outer(frame, event, arg)
        if sys.gettrace() is not on_call and sys.gettrace() is outer:  # some tools install themselves again
            sys.settrace(on_call)
        return local

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)


def _collect(values: Any, found: dict[int, Any]) -> None:
    for value in values:
        if type(value) in (list, tuple):
            _collect(value, found)
        elif isinstance(value, (wp.array, *warp_types.HANDLES)) or hasattr(type(value), "__cuda_array_interface__"):
            found[id(value)] = value
        elif isinstance(value, warp_types.BUNDLES):
            _collect(list(vars(value).values()), found)
