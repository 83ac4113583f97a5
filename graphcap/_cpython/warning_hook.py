"""Redirects warnings that would name graphcap's code as their source, where eager execution names the user's.

Python takes a warning's module, line and record of earlier ones from a frame, and filters go by all three. So while
graphcap makes calls on a step's behalf, a filter of its own comes first. It gives each such warning again from the
place that eager execution would name, and drops the original.
"""

import functools
import itertools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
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
    def at(cls, frame: FrameType) -> "Origin":
        return cls(frame.f_globals, frame.f_code.co_filename, frame.f_lineno)

    @classmethod
    def of(cls, frame: FrameType | None) -> "Origin | None":
        """Return the innermost line from this frame outwards that is not graphcap's, or that graphcap's stands for."""
        while frame is not None and (module := str(frame.f_globals.get("__name__"))).startswith(_OURS):
            if module == GENERATED and "origins" in frame.f_code.co_varnames:
                found: Origin | None = frame.f_locals["origins"].get(frame.f_lineno)
                return found
            frame = frame.f_back
        return frame and cls.at(frame)


_BEYOND_THE_STACK = Origin(vars(sys), "sys", 1) if sys.version_info < (3, 13) else Origin(vars(sys), "<sys>", 0)
"""Python names this place if a warning's stack level is too large."""


def outwards(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield a frame and its callers. The default is the frame that takes the first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OURS)


def is_a_level(frame: FrameType) -> bool:
    """Return whether a frame would count towards a warning's stack level in a plain call."""
    file = frame.f_code.co_filename
    return not _is_ours(frame) and not ("importlib" in file and "_bootstrap" in file)


def at_level(frames: Iterator[FrameType], passed: int) -> Origin:
    """Return the place that a warning names once its stack level has passed so many of these frames."""
    frame = next(itertools.islice(filter(is_a_level, frames), passed, None), None)
    return _BEYOND_THE_STACK if frame is None else Origin.at(frame)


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
        if (origin := _as_in_a_plain_call(sys._getframe(1), current.module)) is None:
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
        give(current.text, category, origin)
        return True


def _as_in_a_plain_call(frame: FrameType | None, module: str) -> Origin | None:
    """Return the place for a warning that names this module.

    Each frame of a stage's that its stack level has passed stands for one more of the stage's callers.
    """
    passed = 0
    while frame is not None and frame.f_globals.get("__name__") != module:
        is_counted = passed > 0 or frame.f_code.co_name == "visibly"
        passed, frame = passed + 1 if is_counted and _is_ours(frame) else 0, frame.f_back
    if frame is None or not passed or not _is_ours(frame):
        return Origin.of(frame)
    return at_level(outwards(frame), passed)


def give(message: Any, category: type[Warning], origin: Origin) -> None:
    """Warn as ``warnings.warn`` does once it has found this place."""
    module, registry = origin.names.get("__name__", "<string>"), origin.names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, origin.file, origin.line, module, registry)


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
    return actions_for(*warning) <= {"always", "all"}


def actions_for(text: str | None, category: type[Warning], origin: Origin) -> set[str]:
    """Return the action that the filters choose for a warning or, without its text, all that they may choose."""
    module, actions = str(origin.names.get("__name__", "<string>")), set[str]()
    for action, texts, base, modules, line in users_filters():
        is_there = line in (0, origin.line) and _matches(modules, module) and issubclass(category, base)
        if is_there and (text is None or _matches(texts, text)):
            actions.add(action)
            if text is not None or texts is None:
                return actions
    return actions | {vars(warnings)["defaultaction"]}


class _Probe(Warning):
    """This warning is given only to learn the version of the filters, which Python writes into any registry."""


_IGNORES_PROBE: Any = "ignore", None, _Probe, None, 0


def has_been_shown(text: str, category: type[Warning], origin: Origin) -> bool:
    """Return whether Python remembers a warning, and so drops it. It forgets all whenever a filter is set."""
    registry = origin.names.get("__warningregistry__")
    if type(registry) is not dict or not registry.get((text, category, origin.line)):
        return False
    filters: Any = warnings.filters
    fresh: dict[Any, Any] = {}
    with Undoing(lambda: _IGNORES_PROBE in filters and filters.remove(_IGNORES_PROBE)):
        filters.insert(0, _IGNORES_PROBE)
        warnings.warn_explicit("", _Probe, "", 0, __name__, fresh)
    return bool(registry.get("version") == fresh["version"])


def _matches(pattern: Any, value: str) -> bool:
    return pattern is None or (pattern == value if type(pattern) is str else bool(pattern.match(value)))
