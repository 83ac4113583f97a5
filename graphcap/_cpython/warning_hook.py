"""Redirects warnings that would name graphcap's code as their source, where eager execution names the user's.

Python takes a warning's module, line and record of earlier ones from a frame, and filters go by all three. So while
graphcap makes calls on a step's behalf, a filter of its own comes first. It gives each such warning again from the
place that eager execution would name, and drops the original.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

from graphcap._cpython.interrupts import Undoing

T = TypeVar("T")

GENERATED = "graphcap._generated"
"""Generated code has this module name. A function of it with a parameter ``origins`` has one for each line."""
_OURS = ("graphcap._", "wrapt.", "torch._ops")


class Origin(NamedTuple):
    names: dict[str, Any]
    """These are the globals of its module."""
    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType | None) -> "Origin | None":
        """Return the innermost line from this frame outwards that is not graphcap's, or that graphcap's stands for."""
        while frame is not None and (module := str(frame.f_globals.get("__name__"))).startswith(_OURS):
            if module == GENERATED and "origins" in frame.f_code.co_varnames:
                found: Origin | None = frame.f_locals["origins"].get(frame.f_lineno)
                return found
            frame = frame.f_back
        return frame and cls(frame.f_globals, frame.f_code.co_filename, frame.f_lineno)


class Given(NamedTuple):
    text: str
    category: type[Warning]
    origin: Origin


class _Thread(threading.local):
    text = module = ""
    heard: list[Given] | None = None
    """While this is a list, each warning is added to it."""
    count = 0
    """So many warnings have been given again."""
    is_muted = False


current = _Thread()


class _Notes:
    """This takes the place of a filter's regular expression, and so learns one part of each warning."""

    pattern = "(?!)"

    def __init__(self, part: str) -> None:
        self._part = part

    def match(self, value: str) -> bool:
        setattr(current, self._part, value)
        return True


class _Redirecting(type):
    def __subclasscheck__(cls, category: Any) -> bool:
        """Python asks this last. The answer True drops the warning."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__") != current.module:
            frame = frame.f_back
        if (origin := Origin.of(frame)) is None:
            return False
        if current.is_muted:
            return True
        # Only the text is known here, from which a class with a constructor of its own cannot be made again.
        is_ours = current.module.startswith(_OURS) and type(category.__init__) is not FunctionType
        if current.heard is not None and category.__module__ != "graphcap.errors":
            current.heard.append(Given(current.text, category, origin))
        if not is_ours:
            return False
        current.count += 1
        module, registry = origin.names.get("__name__", "<string>"), origin.names.setdefault("__warningregistry__", {})
        warnings.warn_explicit(current.text, category, origin.file, origin.line, module, registry)
        return True


_FILTER: Any = "ignore", _Notes("text"), _Redirecting("Redirected", (Warning,), {}), _Notes("module"), 0


def redirecting(function: Callable[..., T], *args: object) -> T:
    """Make a call with the filter in place. Should an interrupt leave it there, it does no harm."""
    filters: Any = warnings.filters
    filters.insert(0, _FILTER)
    try:
        return function(*args)
    finally:
        if filters and filters[0] is _FILTER:
            del filters[0]
        elif _FILTER in filters:
            filters.remove(_FILTER)


def muted() -> Undoing:
    """Drop this thread's warnings, during a trial of something that the step is about to do itself."""
    current.is_muted = True
    return Undoing(functools.partial(setattr, current, "is_muted", False))


def listening(heard: list[Given]) -> Undoing:
    block = Undoing(functools.partial(setattr, current, "heard", current.heard))
    current.heard = heard
    return block


def hear_earlier(frame: FrameType) -> None:
    """Python asks no filter about a warning that it has shown before. Add those of this line to what is heard."""
    if current.heard is not None and (origin := Origin.of(frame)) is not None:
        shown = (key for key in list(origin.names.get("__warningregistry__", ())) if key[2:] == (origin.line,))
        current.heard += (Given(text, category, origin) for text, category, _ in shown)


def users_filters() -> list[Any]:
    return [item for item in warnings.filters if item is not _FILTER]


def is_always_shown(warning: Given) -> bool:
    """By the other actions Python shows a warning once or never, or raises it."""
    module, line = str(warning.origin.names.get("__name__")), warning.origin.line
    for action, text, category, modules, at in users_filters():
        is_there = at in (0, line) and _matches(modules, module)
        if is_there and issubclass(warning.category, category) and _matches(text, warning.text):
            return action in ("always", "all")
    return False


def _matches(pattern: Any, value: str) -> bool:
    return pattern is None or (pattern == value if type(pattern) is str else bool(pattern.match(value)))
