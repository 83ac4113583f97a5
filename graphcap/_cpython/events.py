"""Hooks into the interpreter with ``sys.monitoring`` from Python 3.12 on, and ``sys.settrace`` before.

From 3.12 on, ``sys.settrace`` switches instruction events on and off for a code object and not for a frame, so one
thread could silence another's.
"""

import bdb
import collections
import enum
import functools
import operator
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from graphcap._cpython._memory import VERSION
from graphcap._cpython.bytecode import codes_in
from graphcap._cpython.interrupts import Undoing, unlocking

F = TypeVar("F", bound=Callable[..., Any])

_monitoring: Any = getattr(sys, "monitoring", None)

ENOUGH: Any = _monitoring and _monitoring.DISABLE
"""A callback may answer this if it need never hear of this instruction, or the start of this code, again."""

ENUM = vars(enum)
"""Code with these globals calls the user's hooks and properties, so it counts as its own caller does."""

Events = Callable[[FrameType, str, Any], object]
"""This gets a frame's "opcode", "exception" and "return" events, as a trace function would."""

OnStart = Callable[[FrameType], Any]
"""This gets each frame that starts or resumes in the thread, and returns its ``Events``, None or ``ENOUGH``."""


CALLED_BACK: list[CodeType] = []
"""This code starts in the midst of the step's, though the step does not call it."""


def called_back(function: F) -> F:
    """Mark a function, and those that it defines, as code that the interpreter calls in the midst of the step's."""
    code = function.__code__
    CALLED_BACK.extend([code, *codes_in(code)])
    return function


@called_back
def with_events(work: Callable[[], Any]) -> Any:
    """Do some work with events on, from within a callback, where the interpreter sends none."""

    def resume() -> Any:
        if _monitoring is None:
            sys.settrace(sys.gettrace())  # only this makes Python 3.11 notice
        return work()

    return sys.call_tracing(resume, ())


def is_debugged() -> bool:
    """Return whether pdb or a relative is stepping or has breakpoints. From Python 3.14 on it has two ways."""
    uses_monitoring = _monitoring is not None and _monitoring.get_tool(_monitoring.DEBUGGER_ID) == "bdbtracer"
    return uses_monitoring or isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb)


class _TraceFunction:
    def __init__(self) -> None:
        self.observes: Callable[[FrameType], bool] = operator.attrgetter("f_trace_opcodes")
        self.follow_callers: set[int] = set()
        """Code with these ids needs no ``on_start`` if its caller is not observed, unless that is the enum module."""
        self._outer: Any = None
        self._on_start: OnStart | None = None

    def install(self, on_start: OnStart, may_disable: bool) -> None:
        """With ``may_disable``, instructions may be left out once any callback has had enough of them."""
        self._outer, self._on_start = sys.gettrace(), on_start
        sys.settrace(self._on_call)

    def remove(self) -> None:
        if self._on_start is not None and sys.gettrace() in (self._on_call, None):
            sys.settrace(self._outer)
        self._on_start = None

    def release(self) -> None:
        """Leave no cost on the code that was observed."""

    @property
    def is_intact(self) -> bool:
        """This is false if events have been lost."""
        return sys.gettrace() == self._on_call

    def mute(self, frame: FrameType) -> None:
        frame.f_trace_opcodes = False

    def will_raise(self, frame: FrameType) -> None:
        """A callback is about to raise on purpose, and wants to go on hearing."""
        frame.f_trace = _Rearm(self._on_call, frame)

    @called_back
    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        outer = None
        if self._outer is not None:  # a debugger or a coverage tool goes on seeing every line
            outer = self._outer(frame, event, arg)
            if sys.gettrace() != self._on_call:
                sys.settrace(self._on_call)
        caller = frame.f_back if id(frame.f_code) in self.follow_callers else None
        if caller is not None and not caller.f_trace_opcodes and caller.f_globals is not ENUM:
            return outer
        events = None if self._on_start is None else self._on_start(frame)
        if events is None:
            return outer
        frame.f_trace = events = events if outer is None else _beside(outer, events)
        frame.f_trace_lines, frame.f_trace_opcodes = outer is not None, True
        return events


@called_back
def _beside(outer: Events, events: Events) -> Events:
    def both(frame: FrameType, event: str, arg: object) -> None:
        if event != "opcode":
            outer(frame, event, arg)
        events(frame, event, arg)

    return both


class _Rearm:
    """Python removes a trace function that raises, and then drops ``frame.f_trace``: this, which puts it back."""

    def __init__(self, on_call: Any, frame: FrameType) -> None:
        self._on_call, self._frame, self._local = on_call, frame, frame.f_trace

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        """It is dropped before any event could reach it."""

    def __del__(self) -> None:
        self._frame.f_trace = self._local
        sys.settrace(self._on_call)


_lock = threading.RLock()
_tool: list[int] = []
_installed: list["_Monitor"] = []
_innermost: dict[int, "_Monitor"] = {}
"""This maps the id of a thread to its innermost monitor."""
_frames: dict[FrameType, tuple[Events, "_Monitor"]] = {}
# Code goes by its id, as equal code objects are instrumented apart.
_users: collections.Counter[int] = collections.Counter()
_disabled: set[int] = set()
_strays: collections.Counter[int] = collections.Counter()
"""This counts the events that frames which nobody observes have sent, as their code was armed for another frame."""
_silenced: dict[int, bool] = {}
"""This code must be armed afresh for the next observed frame. Until then, True lets its events be disabled."""
_MOST_STRAYS = 100


class _Monitor:
    """This does the same with ``sys.monitoring``. Events go to all threads, so each is routed by its frame."""

    def __init__(self) -> None:
        self.observes: Callable[[FrameType], bool] = _frames.__contains__
        self.is_intact, self.may_disable = True, False
        self.follow_callers: set[int] = set()
        self.on_start: OnStart | None = None
        self._codes: dict[int, CodeType] = {}
        self._thread = 0
        self._expects_error = False

    def install(self, on_start: OnStart, may_disable: bool) -> None:
        self.on_start, self.may_disable, self.is_intact, self._thread = (
            on_start,
            may_disable,
            True,
            threading.get_ident(),
        )
        with unlocking(_lock), _lock:
            if not _tool and not _register():
                self.is_intact = False
                return
            _installed.append(self)
            _innermost[self._thread] = self
            _monitoring.set_events(_tool[0], _GLOBAL_EVENTS)

    def remove(self) -> None:
        with unlocking(_lock), _lock:
            _installed[:] = [other for other in _installed if other is not self]
            if outer := [other for other in _installed if other._thread == self._thread]:
                _innermost[self._thread] = outer[-1]
            else:
                _innermost.pop(self._thread, None)
            if _tool and not _installed:
                _monitoring.set_events(_tool[0], 0)
        for frame, (_, monitor) in list(_frames.items()):
            if monitor is self:
                _frames.pop(frame, None)
        self.on_start = None

    def arm(self, code: CodeType) -> None:
        """The frame must be listed in ``_frames`` first, so that no other thread silences its code afterwards."""
        key = id(code)
        if key not in self._codes or key in _silenced or (not self.may_disable and key in _disabled):
            with unlocking(_lock), _lock:
                if key not in _users:
                    self.is_intact &= _make_room_for_other_tools(code)
                if key not in self._codes:
                    _users[key] += 1
                if key in _silenced or (key in _disabled and not self.may_disable):
                    _silenced[key] = False
                    _monitoring.set_local_events(_tool[0], code, 0)
                    _disabled.discard(key)
                _monitoring.set_local_events(_tool[0], code, _LOCAL_EVENTS)
                _silenced.pop(key, None)
                self._codes[key] = code

    def release(self) -> None:
        with unlocking(_lock), _lock:
            while self._codes:
                key, code = self._codes.popitem()
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    _disabled.discard(key)
                    _monitoring.set_local_events(_tool[0], code, 0)
                    _silenced.pop(key, None)
                    _strays.pop(key, None)

    def mute(self, frame: FrameType) -> None:
        _frames.pop(frame, None)

    def will_raise(self, frame: FrameType) -> None:
        self._expects_error = True

    def note_error(self) -> None:
        self.is_intact, self._expects_error = self.is_intact and self._expects_error, False


@called_back
def _on_start(code: CodeType, offset: int) -> Any:
    monitor = _innermost.get(threading.get_ident())
    if monitor is None or monitor.on_start is None:
        return None
    try:
        frame = sys._getframe(1)
        caller = frame.f_back if id(code) in monitor.follow_callers else None
        if caller is not None and caller not in _frames and caller.f_globals is not ENUM:
            return None
        events = monitor.on_start(frame)
        if events is None or events is ENOUGH:
            return events
        _frames[frame] = events, monitor
        monitor.arm(code)
    except BaseException:
        monitor.note_error()
        raise
    return None


@called_back
def _on_throw(code: CodeType, offset: int, error: BaseException) -> None:
    monitor, frame = _innermost.get(threading.get_ident()), sys._getframe(1)
    if monitor is not None and monitor.on_start is not None and callable(events := monitor.on_start(frame)):
        _frames[frame] = events, monitor
        monitor.arm(code)


@called_back
def _on_instruction(code: CodeType, offset: int) -> Any:
    if (found := _frames.get(frame := sys._getframe(1))) is None:
        key = id(code)
        if key not in _silenced or not _silenced[key]:
            _note_stray(code)
        return ENOUGH if _silenced.get(key) else None  # with no call, no other thread comes between
    try:
        if found[0](frame, "opcode", None) is None or not all(monitor.may_disable for monitor in _installed):
            return None
    except BaseException:
        found[1].note_error()
        raise
    _disabled.add(id(code))
    return ENOUGH


def _note_stray(code: CodeType) -> None:
    """Silence code that keeps running unobserved, as in a repeat, unless one of its frames is observed."""
    _strays[key := id(code)] += 1
    if _strays[key] >= _MOST_STRAYS:
        with unlocking(_lock), _lock:
            was_listed = key in _silenced
            _strays[key], _silenced[key] = 0, False  # a frame that is listed after the search now waits in ``arm``
            if not any(frame.f_code is code for frame in list(_frames)):
                _silenced[key] = True
            elif not was_listed:
                del _silenced[key]


@called_back
def _on_return(code: CodeType, offset: int, value: object) -> None:
    if (found := _frames.pop(frame := sys._getframe(1), None)) is not None:
        try:
            found[0](frame, "return", value)
        except BaseException:
            found[1].note_error()
            raise


@called_back
def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if (found := _frames.pop(frame := sys._getframe(1), None)) is not None:
        found[0](frame, "return", None)


@called_back
def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    if (found := _frames.get(frame := sys._getframe(1))) is not None:
        found[0](frame, "exception", (type(error), error, error.__traceback__))


_CALLBACKS: dict[str, Callable[..., Any]] = {
    **{"PY_START": _on_start, "PY_RESUME": _on_start, "PY_THROW": _on_throw, "PY_UNWIND": _on_unwind},
    **{"RAISE": _on_raise, "INSTRUCTION": _on_instruction, "PY_RETURN": _on_return, "PY_YIELD": _on_return},
}
_BITS = [getattr(_monitoring.events, name) for name in _CALLBACKS] if _monitoring else []
_GLOBAL_EVENTS, _LOCAL_EVENTS = sum(_BITS[:5]), sum(_BITS[5:])


def _make_room_for_other_tools(code: CodeType) -> bool:
    """Have CPython make its table of the tools that hear each instruction, and return False if that cannot be done.

    It does so when a second tool comes, such as coverage or a profiler, and leaves the table empty. Code that was armed
    before would go on without any instruction events.
    """
    spare = next((number for number in range(5, -1, -1) if _monitoring.get_tool(number) is None), None)
    if spare is None:
        return False
    with Undoing(functools.partial(_give_back, spare, code)):
        _monitoring.use_tool_id(spare, "graphcap")
        _monitoring.set_local_events(spare, code, _LOCAL_EVENTS)
        _monitoring.set_local_events(_tool[0], code, _LOCAL_EVENTS)
    return True


def _give_back(tool: int, code: CodeType) -> None:
    if _monitoring.get_tool(tool) == "graphcap":
        _monitoring.set_local_events(tool, code, 0)
        _monitoring.free_tool_id(tool)


def _register() -> bool:
    """Take a tool number, first of those that are not meant for debuggers, coverage or profilers."""
    number = next((number for number in (4, 3, 5) if _monitoring.get_tool(number) in (None, "graphcap")), None)
    if number is None:
        return False
    if _monitoring.get_tool(number) is None:
        _monitoring.use_tool_id(number, "graphcap")
    for bit, callback in zip(_BITS, _CALLBACKS.values(), strict=True):
        _monitoring.register_callback(number, bit, callback)
    _tool.append(number)
    return True


Hook: type[_Monitor] | type[_TraceFunction] = _Monitor if VERSION >= (3, 12) else _TraceFunction
