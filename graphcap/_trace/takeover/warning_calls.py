"""Handles a step's own calls of ``warnings.warn``.

Most such warnings are ignored, or have been shown already. A replay leaves those out, and its guard checks that Python
would still keep silent. A warning that is shown each time is a host call.
"""

import functools
import itertools
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any

from graphcap._cpython import warning_hook
from graphcap._cpython.warning_hook import Origin
from graphcap._guards.kinds import is_native
from graphcap._ir.causes import Code, Severity
from graphcap._ir.statements import Role
from graphcap._trace.observer import needs_python
from graphcap._trace.takeover import files
from graphcap._trace.takeover.planner import How, Planner, Work

_SILENT, _ONCE, _EACH_TIME, _BY_A_HOOK = "not shown", "shown once more", "shown", "given to a hook"
_PARAMETERS = ("message", "category", "stacklevel")
_CALLS_A_STAGE, _TRACES = "graphcap._stage.stage", "graphcap._plan.capture"

Place = Origin | int
"""A warning names a line of the step, or else the frame that is so many levels above the step's caller."""


def _origin_of(place: Place) -> Origin:
    if isinstance(place, Origin):
        return place
    frames = itertools.dropwhile(lambda frame: _module_of(frame) != _CALLS_A_STAGE, warning_hook.outwards())
    return warning_hook.at_level(frames, place)


def _place_of(frame: types.FrameType | None, level: int) -> Place:
    for outer in itertools.takewhile(lambda frame: _module_of(frame) != _TRACES, warning_hook.outwards(frame)):
        level -= warning_hook.is_a_level(outer)
        if level == 0:
            return Origin.at(outer)
    return level - 1


def _module_of(frame: types.FrameType) -> object:
    return frame.f_globals.get("__name__")


def _fate(text: str | None, category: type[Warning], place: Place) -> str:
    """Say what Python would do with a warning now. A text of None stands for any."""
    origin = _origin_of(place)
    actions = warning_hook.actions_for(text, category, origin)
    if actions == {"ignore"} or (text is not None and warning_hook.has_been_shown(text, category, origin)):
        return _SILENT
    if text is not None and actions <= {"default", "module", "once"}:
        return _ONCE
    return _EACH_TIME if _is_shown_natively() else _BY_A_HOOK


def _is_shown_natively() -> bool:
    """Return whether to show a warning runs none of the user's Python."""
    names = vars(warnings)
    for name in ("showwarning", "formatwarning"):
        if names[name] is not names[f"_{name}_orig"]:
            return False
    show = names["_showwarnmsg_impl"]
    if type(getattr(show, "__self__", None)) is list:  # as ``catch_warnings(record=True)`` has it
        return True
    return getattr(show, "__module__", None) in ("warnings", "_py_warnings") and files.is_native(sys.stderr)


def _give(category: type[Warning], place: Place, message: Any) -> None:
    warning_hook.give(message, category, _origin_of(place))


def _give_a_copy(category: type[Warning], place: Place, text: str) -> None:
    _give(category, place, category(text))


def _is_plain_category(category: Any) -> bool:
    """Python makes an instance of the class for each warning, even for one that it ignores."""
    if type(category) is not type or not issubclass(category, Warning):
        return False
    own = (vars(base) for base in category.__mro__ if not is_native(base))
    return not any(name in names for names in own for name in ("__new__", "__init__", "__str__", "__del__"))


class WarningCalls:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._access, self._inputs = planner, planner.access, planner.inputs
        self._guarded: set[object] = set()

    def _understood(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, str, type[Warning], int] | None:
        """Return the message, its text, its category and its stack level, or None for an unusual call."""
        given: Any = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() - _PARAMETERS:
            return None
        message, category, level = given.get("message"), given.get("category"), given.get("stacklevel", 1)
        text, category = message, UserWarning if category is None else category
        if issubclass(type(message), Warning):
            category, is_new = type(message), id(message) not in self._inputs.known
            text = message.args[0] if is_new and len(message.args) == 1 and not vars(message) else None
        if type(text) is not str or type(level) is not int or not _is_plain_category(category):
            return None
        return message, text, category, level

    def is_usual(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return self._understood(args, kwargs) is not None

    def work_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return what to do in place of the call, or None to leave it as it is."""
        planner, script = self._planner, self._planner.script
        if script is None or (understood := self._understood(args, kwargs)) is None:
            return None
        message, text, category, level = understood
        planner.variables.pin_itself(level)
        self._access.uncacheable_effects += 1
        place = _place_of(self._inputs.frame, max(level, 1))
        question = None if id(text) in planner.variables.live else text, category, place
        fate, work = _fate(*question), functools.partial(_give, category, place, message)
        if fate == _ONCE and script.is_catching_up:  # the replay has left it out, and that part of the call is over
            fate = _SILENT
        if fate == _ONCE:
            needs_python(Code.WARNS, text, severity=Severity.HOST if self._access.journals else Severity.PASSING)
            return work
        self._guard(question, fate)
        if fate == _SILENT:
            return lambda: None
        if fate == _BY_A_HOOK or self._has_redirected():
            return None
        what = planner.operation_of("warn", functools.partial(_give_a_copy, category, place), [text], {})
        return planner.operation(what._replace(work=work), How(Role.HOST, planner.is_on_cpu))

    def _has_redirected(self) -> bool:
        """Return whether the step has changed where warnings go, which a replay would do only at its end."""
        written = self._access.written
        return (id(vars(sys)), "stderr") in written or any(holder == id(vars(warnings)) for holder, _ in written)

    def _guard(self, question: tuple[str | None, type[Warning], Place], fate: str) -> None:
        text, category, place = question
        key = text, category, (place.file, place.line, id(place.names)) if isinstance(place, Origin) else place
        if key not in self._guarded:
            self._guarded.add(key)
            source = f"{self._inputs.scope.constant(functools.partial(_fate, *question))}()"
            self._inputs.learn(fate, source, (), f"what becomes of a {category.__name__}").is_volatile = True
