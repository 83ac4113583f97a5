"""The hook into the interpreter, which shows an observer each instruction of the user's own Python."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

from graphcap._cpython import frames
from graphcap._cpython.bytecode import Table, table_of
from graphcap._ir.causes import Abandon, Code, Severity
from graphcap._ir.listener import T, own_listener
from graphcap._warp.trusted import Trust, runs_user_code, trust_in_warp

Events = Callable[[FrameType, str, Any], None]
F = TypeVar("F", bound=Callable[..., Any])

_entrances: set[int] = set()
_thread = threading.local()


_READ_THEIR_ARGUMENTS = ("graphcap.scratch", "graphcap._context.temporary", "graphcap._context.pool")
_trust: "weakref.WeakKeyDictionary[CodeType, Trust]" = weakref.WeakKeyDictionary()


def trust_in(frame: FrameType) -> Trust:
    """Parts of Warp's, torch's and graphcap's own Python are taken on trust."""
    code = frame.f_code
    trust = _trust.get(code)
    if trust is None:
        module = frame.f_globals.get("__name__") or ""
        if module in _READ_THEIR_ARGUMENTS:
            trust = Trust.READS_ARGUMENTS
        elif module in ("enum", "graphcap.torch._array") or module.startswith("graphcap._"):
            trust = Trust.FORWARDS_ARGUMENTS
        elif module.startswith(("torch._ops", "torch._library")):  # the dispatcher hears these calls
            trust = Trust.READS_ARGUMENTS if code.co_name == "__call__" else Trust.FORWARDS_ARGUMENTS
        else:
            trust = trust_in_warp(module, code.co_qualname)
        _trust[code] = trust
    return trust


def traced(function: F) -> F:
    """Mark a function of graphcap's own that reads the user's objects, or calls the user's code, as the user's."""
    _entrances.add(id(function.__code__))
    return function


@traced
def visibly(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the user's code from graphcap's, where a tracer sees it."""
    return function(*args, **kwargs)


def current_observer() -> "Observer | None":
    observer: Observer | None = getattr(_thread, "observer", None)
    return None if observer is None or observer.stopped else observer


def needs_python(code: Code, *data: object, severity: Severity = Severity.HOST) -> None:
    """Say that the running step does something which a replay would not."""
    if (observer := current_observer()) is not None:
        observer.is_complete = False
    if (listener := own_listener()) is not None:
        listener.refuse(code, *data, severity=severity)


def is_observed(frame: FrameType) -> bool:
    return frame.f_trace_opcodes


def is_entrance(frame: FrameType) -> bool:
    return id(frame.f_code) in _entrances


class Observer:
    """Observes one call. A frame is observed if it is an entrance, or if its caller is and it is not trusted."""

    def __init__(self) -> None:
        self.stopped = False
        self.is_complete = True
        """False once the call has done something that no guard accounts for."""
        self._outer: Any = None
        self._known: dict[int, tuple[Trust, CodeType]] = {}
        self._tables: dict[int, tuple[Table, CodeType]] = {}

    def skips(self, frame: FrameType, trust: Trust) -> bool:
        """A trusted function is starting. False if it must be observed all the same."""
        return not (frame.f_code.co_name == "__call__" and runs_user_code(frames.arguments_in(frame)))

    def events_of(self, frame: FrameType, base: int, table: Table) -> Events:
        """An observed function is starting. The result gets its "opcode", "exception" and "return" events."""
        raise NotImplementedError

    def observe(self, work: Callable[[], T]) -> T:
        self._outer, collecting, enclosing = sys.gettrace(), gc.isenabled(), getattr(_thread, "observer", None)
        gc.disable()  # finalizers of unrelated garbage would look like the step's own work
        _thread.observer = self
        try:
            self.install()
            result = work()
            if sys.gettrace() != self._on_call and not self.stopped:
                needs_python(Code.REPLACES_TRACER, severity=Severity.EAGER)
            return result
        finally:
            if sys.gettrace() in (self._on_call, None):
                sys.settrace(self._outer)
            self.stopped, _thread.observer = True, enclosing
            if collecting:
                gc.enable()

    def install(self) -> None:
        frame = sys._getframe()
        frame.f_trace_opcodes = True  # Python 3.12 reports instructions only if some frame asked before settrace
        sys.settrace(self._on_call)
        frame.f_trace_opcodes = False
        del frame  # a frame that holds itself keeps every caller's temporaries alive until a collection

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        outer = None
        if self._outer is not None:  # a debugger or a coverage tool goes on seeing every line
            outer = self._outer(frame, event, arg)
            if sys.gettrace() != self._on_call:
                sys.settrace(self._on_call)
        code, parent = frame.f_code, frame.f_back
        if self.stopped:
            return outer
        if id(code) not in _entrances:
            if parent is None or not parent.f_trace_opcodes:
                return outer
            # By the code's id, as hashing a large code object on every call is slow.
            trust, _ = self._known.get(id(code)) or self._known.setdefault(id(code), (trust_in(frame), code))
            try:
                if trust is not Trust.TRACED and self.skips(frame, trust):
                    return outer
            except Abandon:
                frame.f_trace = Rearm(self, frame, None)
                raise
        table, _ = self._tables.get(id(code)) or self._tables.setdefault(id(code), (table_of(code), code))
        events = self.events_of(frame, frames.locals_of(frame), table)
        frame.f_trace = events = events if outer is None else _beside(outer, events)
        frame.f_trace_lines, frame.f_trace_opcodes = outer is not None, True
        return events


def _beside(outer: Events, events: Events) -> Events:
    def both(frame: FrameType, event: str, arg: object) -> None:
        if event != "opcode":
            outer(frame, event, arg)
        events(frame, event, arg)

    return both


class Rearm:
    """Python removes a trace function that raises, and then drops ``frame.f_trace``: this object, which puts it back.

    So the ``finally`` blocks of an abandoned body are traced too, and what they do is undone with the rest.
    """

    def __init__(self, observer: Observer, frame: FrameType, local: Events | None) -> None:
        self._observer, self._frame, self._local = observer, frame, local

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        """It is dropped before any event could reach it."""

    def __del__(self) -> None:
        self._frame.f_trace = self._local
        self._observer.install()
