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
def is_of_a_library(module: str | None) -> bool:
    """Tell whether a module is part of the standard library, or of a package that graphcap itself works with."""
    return module is not None and (module.startswith(internals.PACKAGE) or module.partition(".")[0] in _LIBRARIES)


def is_installed(file: str, module: str = "") -> bool:
    """Tell whether a file belongs to a package that the user has installed, and so is unlikely to edit."""
    return module != "__main__" and _INSTALLED.search(file) is not None


def _user_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """Return the innermost frame of the user's from this one outwards, and how many frames lie before it."""
    depth = 0
    while frame is not None and is_of_a_library(frame.f_globals.get("__name__")):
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
    own = ((frame, number) for frame, number in passed if not is_of_a_library(frame.f_globals.get("__name__")))
    return next((Line(frame.f_code.co_filename, number) for frame, number in own), None)


def definition_of(function: Callable[..., object]) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isroutine(function) else None
    return None if code is None else Line(code.co_filename, code.co_firstlineno)


def site() -> Site:
    """Return the innermost line of the user's own code, and the innermost ones in the libraries that it has called.

    Unlike ``here``, this counts every installed package as a library, and looks no further out than the traced step.
    """
    frame, lines = sys._getframe(1), list[Line]()
    nearest: Line | None = None
    while True:
        module, line = frame.f_globals.get("__name__") or "", Line(frame.f_code.co_filename, frame.f_lineno)
        if module.partition(".")[0] in ("graphcap", "wrapt"):
            pass
        elif is_of_a_library(module):
            lines = lines or [line]
        elif not is_installed(line.file, module):
            return tuple(dict.fromkeys(filter(None, (line, nearest, *lines))))
        else:
            lines, nearest = lines or [line], nearest or line
        if frame.f_back is None or (frame.f_code.co_name == "observe" and module == "graphcap._trace.observer"):
            return tuple(dict.fromkeys(filter(None, (nearest, *lines))))
        frame = frame.f_back


def user_stack_level() -> int:
    """Return the ``stacklevel`` at which the caller's warning points at the user's code."""
    return _user_frame(sys._getframe(1))[1] + 1
