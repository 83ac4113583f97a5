"""Things that a step does which a replay could not repeat, and where in the user's code it does them."""

import enum
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from graphcap._backend.warp_api import WARP_INTERNALS

_LIBRARIES = frozenset({"graphcap", "torch", "numpy", "wrapt", *sys.stdlib_module_names})


class Severity(enum.IntEnum):
    PASSING = 1
    """Set-up that the next call will probably not repeat, such as defining a kernel."""
    HOST = 2
    """Python must run on every call, but its device work can still be gathered into graphs."""
    EAGER = 3
    """Device work must be launched as it comes."""


class Hazard(NamedTuple):
    what: str
    """Finishes the sentence 'the step ...'."""
    where: str
    severity: Severity = Severity.HOST
    changes_state: bool = False
    error: BaseException | None = None

    def __str__(self) -> str:
        return f"it {self.what}" + (f" ({self.where})" if self.where else "")


class Abandon(BaseException):
    """Ends the rehearsal of a conditional body. It is no ``Exception``, so that the body does not catch it."""

    def __init__(self, hazard: Hazard) -> None:
        super().__init__(str(hazard))
        self.hazard = hazard


Position = tuple[CodeType, int]
"""A code object and an offset in it: cheaper to take than a line number."""


def is_library(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    return module.startswith(WARP_INTERNALS) or module.partition(".")[0] in _LIBRARIES


def user_position(frame: FrameType | None) -> Position | None:
    while frame is not None and is_library(frame):
        frame = frame.f_back
    return None if frame is None else (frame.f_code, frame.f_lasti)


def line_of(position: Position | None) -> str:
    if position is None:
        return ""
    code, offset = position
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{os.path.basename(code.co_filename)}:{line or code.co_firstlineno}"


def here() -> str:
    """The innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame):
        frame = frame.f_back
    return "" if frame is None else f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def user_stack_level() -> int:
    """The ``stacklevel`` at which the caller's warning points at the user's code."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and is_library(frame):
        frame, level = frame.f_back, level + 1
    return level
