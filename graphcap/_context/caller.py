"""Finds where in the user's own code a call is."""

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType

from graphcap._ir.causes import Line
from graphcap._ir.remarks import Site
from graphcap._warp import internals

_LIBRARIES = frozenset({"graphcap", "torch", "triton", "numpy", "wrapt", *sys.stdlib_module_names})
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")

Position = tuple[CodeType, int]
"""A position is a code object and an offset in it, which are cheaper to take than a line number."""


@functools.lru_cache(1024)
def _is_of_a_library(module: str | None) -> bool:
    return module is not None and (module.startswith(internals.PACKAGE) or module.partition(".")[0] in _LIBRARIES)


def _user_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """Return the innermost frame of the user's from this one outwards, and how many frames lie before it."""
    depth = 0
    while frame is not None and _is_of_a_library(frame.f_globals.get("__name__")):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_position(frame: FrameType | None) -> Position | None:
    frame, _ = _user_frame(frame)
    return None if frame is None else (frame.f_code, frame.f_lasti)


def line_of(position: Position | None) -> Line | None:
    if position is None:
        return None
    code, offset = position
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Line(code.co_filename, line or code.co_firstlineno)


def here() -> Line | None:
    """Return the innermost line of the user's code that is running."""
    frame, _ = _user_frame(sys._getframe(1))
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def origin_of(error: BaseException) -> Line | None:
    """Return the innermost line of the user's code that an error has come through."""
    passed = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = ((frame, number) for frame, number in passed if not _is_of_a_library(frame.f_globals.get("__name__")))
    return next((Line(frame.f_code.co_filename, number) for frame, number in own), None)


def definition_of(function: Callable[..., object]) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isroutine(function) else None
    return None if code is None else Line(code.co_filename, code.co_firstlineno)


def entry_of_library() -> str | None:
    """Name the function by which the user's code has entered the standard library, NumPy or torch."""
    frame: FrameType | None = sys._getframe(1)
    name = None
    while frame is not None and _is_of_a_library(module := frame.f_globals.get("__name__") or ""):
        if module.partition(".")[0] not in ("graphcap", "wrapt"):
            name = f"{module}.{frame.f_code.co_qualname}"
            name = None if "<" in name or name.rpartition(".")[2].startswith("_") else name
        frame = frame.f_back
    return name


def site() -> Site:
    """Return the innermost line of the user's own code, and the innermost ones in the libraries that it has called.

    Unlike ``here``, this counts every installed package as a library.
    """
    frame, lines = sys._getframe(1), list[Line]()
    nearest: Line | None = None
    while True:
        module, line = frame.f_globals.get("__name__") or "", Line(frame.f_code.co_filename, frame.f_lineno)
        if module.partition(".")[0] in ("graphcap", "wrapt"):
            pass
        elif _is_of_a_library(module):
            lines = lines or [line]
        elif not _INSTALLED.search(line.file) or module == "__main__":
            return tuple(dict.fromkeys(filter(None, (line, nearest, *lines))))
        else:
            lines, nearest = lines or [line], nearest or line
        if frame.f_back is None:
            return tuple(dict.fromkeys(filter(None, (nearest, *lines))))
        frame = frame.f_back


def user_stack_level() -> int:
    """Return the ``stacklevel`` at which the caller's warning points at the user's code."""
    return _user_frame(sys._getframe(1))[1] + 1
