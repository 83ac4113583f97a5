"""Shows an observer each instruction of the user's own Python, and none of the code that is trusted."""

import contextlib
import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol, TypeVar

from graphcap import _torch
from graphcap._cpython import frames, warning_hook
from graphcap._cpython.events import ENOUGH, ENUM, Events, Hook
from graphcap._cpython.interrupts import Undoing, is_handler
from graphcap._cpython.memos import Memo, keep
from graphcap._ir.causes import Abandon, Cause, Code, Severity
from graphcap._ir.listener import T, own_listener
from graphcap._rules.of_warp import runs_user_code
from graphcap._rules.rule import Trust
from graphcap._rules.table import rule_for_code
from graphcap._torch.compiled import is_of_wrapper
from graphcap._torch.transforms import is_the_users
from graphcap._torch.uncompiled import keep_callbacks_from_compiler

F = TypeVar("F", bound=Callable[..., Any])

_entrances: set[int] = set()
_thread = threading.local()
_FORWARDS, _TRACED = Trust.FORWARDS_ARGUMENTS, Trust.TRACED  # an enum's members are slow to look up


_trust: Memo[Trust] = {}


def trust_in(frame: FrameType) -> Trust:
    """Parts of Warp's, torch's and graphcap's own Python are taken on trust."""
    return trust_of(frame.f_code, frame.f_globals)


def trust_of(code: CodeType, names: dict[str, Any]) -> Trust:
    if found := _trust.get(id(code)):
        return found[0]
    return keep(_trust, code, rule_for_code(code, names).trust)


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


def is_innermost(observer: "Observer") -> bool:
    return getattr(_thread, "observer", None) is observer


def needs_python(code: Code, *data: object, severity: Severity = Severity.HOST) -> None:
    """Say that the running step does something which a replay would not."""
    if (observer := current_observer()) is not None:
        observer.is_complete = False
    if (listener := own_listener()) is not None:
        listener.refuse(code, *data, severity=severity)
    elif (observer := getattr(_thread, "observer", None)) is not None and observer.stopped and observer.is_surveying():
        observer.note_late_cause(Cause(code, data, None, severity))


def note_unknown_call(function: object) -> None:
    if function is gc.get_threshold or function is gc.set_threshold:
        observer = getattr(_thread, "observer", None)
        while observer is not None:
            observer.release_collector()
            observer = observer.enclosing


def note_torch_call(function: object, args: Sequence[object] | None) -> None:
    if (observer := current_observer()) is not None:
        observer.torch_scopes += _torch.calls.scopes_opened(function, args)
        if observer.torch_calls is not None:
            observer.torch_calls[getattr(function, "__name__", "")] += _torch.calls.is_op(function)
            if any(isinstance(arg, _torch.loaded().Generator) for arg in args or ()):
                observer.torch_calls[_torch.schemas.OWN_GENERATOR] = 0


def is_traced(function: FunctionType) -> bool:
    return id(function.__code__) in _entrances or trust_of(function.__code__, function.__globals__) is Trust.TRACED


def is_entrance(frame: FrameType) -> bool:
    return id(frame.f_code) in _entrances


class Gate(Protocol):
    """A gate picks the frames to observe within a call of compiled code. See ``takeover/compiled.py``."""

    def admits(self, frame: FrameType, observer: "Observer") -> bool | None:
        """Return whether to observe a frame that starts. None leaves it to the usual rules."""

    def begins(self, frame: FrameType) -> None:
        """A frame that it has admitted is about to run."""


class Observer:
    """This observes one call. A frame is observed if it is an entrance, or if its caller is and it is not trusted."""

    def __init__(self) -> None:
        self.stopped = False
        self.is_complete = True
        """This is false once the call has done something that no guard accounts for."""
        self.torch_scopes = 0
        """So many open scopes have saved torch's dispatch keys, and will restore them."""
        self.hook = Hook()
        self.torch_calls: Counter[str] | None = None
        """During a sealed call, this holds the names of the torch functions that it has called, and counts ops."""
        self.callbacks: set[CodeType] = set()
        self._gate: Gate | None = None
        self.enclosing: Observer | None = None
        self._threshold = 0
        """This keeps the garbage collector's first threshold while the collector is held off."""

    @property
    def gate(self) -> Gate | None:
        return self._gate

    @gate.setter
    def gate(self, gate: Gate | None) -> None:
        self._gate = gate
        self.hook.follow_callers.clear()

    def is_surveying(self) -> bool:
        """Return whether the observer, though it has stopped, still wants to see the functions that start."""
        return False

    def note_late_cause(self, cause: Cause) -> None:
        """Take a cause that is found during a survey, when no recorder is left to take it."""

    def unhook(self) -> None:
        """If the observer has stopped, let the rest of the call run at full speed."""
        if self.stopped:
            self.hook.remove()

    @contextlib.contextmanager
    def observing_callbacks(self, callbacks: set[CodeType]) -> Iterator[Counter[str]]:
        """Observe these functions and all of the user's, whoever calls them."""
        with Undoing(lambda: setattr(self, "torch_calls", None)):
            self.torch_calls, self.callbacks = Counter(), set(callbacks)
            self.hook.follow_callers.clear()
            yield self.torch_calls

    def skips(self, frame: FrameType, trust: Trust) -> bool:
        """A trusted function is starting. Return False if it must be observed all the same."""
        return not (frame.f_code.co_name == "__call__" and runs_user_code(frames.arguments_in(frame)))

    def events_of(self, frame: FrameType) -> Events | None:
        """An observed function is starting. The result gets its "opcode", "exception" and "return" events."""
        raise NotImplementedError

    def observe(self, work: Callable[[], T], may_disable: bool = False, holds_on: bool = False) -> T:
        """With ``holds_on``, the garbage collector stays held off afterwards, until ``release_collector``."""
        enclosing, self.stopped = getattr(_thread, "observer", None), False
        self.enclosing = enclosing

        def end() -> None:
            self.hook.remove()
            self.stopped, _thread.observer, self.enclosing = True, enclosing, None

        self._threshold = gc.get_threshold()[0]
        with Undoing(end) if holds_on else Undoing(self.release_collector, end):
            # Finalizers of unrelated garbage would look like the step's own work. The switch is the step's to use.
            gc.set_threshold(0)
            _thread.observer = self
            self.hook.install(self._on_start, may_disable)
            if not self.hook.is_intact:
                needs_python(Code.REPLACES_TRACER, severity=Severity.EAGER)
            result = warning_hook.redirecting(work)
            if not self.hook.is_intact and not self.stopped:
                needs_python(Code.REPLACES_TRACER, severity=Severity.EAGER)
            return result

    def release_collector(self) -> None:
        """Let the garbage collector run again, unless the step has set a threshold of its own."""
        if self._threshold and not gc.get_threshold()[0]:
            gc.set_threshold(self._threshold)
        self._threshold = 0

    def is_interrupted(self) -> bool:
        """Return whether a signal handler is running that began in code which is not observed."""
        frame: FrameType | None = sys._getframe(1)
        observes = self.hook.observes
        while frame is not None and not observes(frame):
            trust = known[0] if (known := _trust.get(id(frame.f_code))) else trust_in(frame)
            if trust is _TRACED and is_handler(frame):
                return True
            frame = frame.f_back
        return False

    def _is_a_callback(self, frame: FrameType) -> bool:
        """Return whether torch calls back into the user's code. Warp may call anyone's, and is trusted all the same."""
        if frame.f_code in self.callbacks:
            return True
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        is_from_torch = type(caller) is str and caller.startswith(("torch.", "graphcap._trace.", "graphcap._torch."))
        module = frame.f_globals.get("__name__") or ""
        return is_from_torch and is_the_users(module) and not module.startswith("namedtuple_")  # which only builds one

    def _let_in(self, frame: FrameType, gate: Gate) -> Events | None:
        events = self.events_of(frame)
        gate.begins(frame)
        return events

    def _on_start(self, frame: FrameType) -> Any:
        code, parent = frame.f_code, frame.f_back
        if self.stopped and not self.is_surveying():
            return None
        is_open = id(code) in _entrances
        if not is_open and (gate := self._gate) is not None and code not in self.callbacks:
            if (is_admitted := gate.admits(frame, self)) is not None:
                return self._let_in(frame, gate) if is_admitted else None
        elif not is_open:
            is_open = self.torch_calls is not None and self._is_a_callback(frame)
        if not is_open:
            trust = known[0] if (known := _trust.get(id(code))) else trust_in(frame)
            if trust is _FORWARDS:
                return ENOUGH
            while parent is not None and parent.f_globals is ENUM:
                parent = parent.f_back
            if parent is None or not self.hook.observes(parent):
                if self._gate is None and self.torch_calls is None:
                    self.hook.follow_callers.add(id(code))
                return None
            try:
                if trust is not _TRACED and self.skips(frame, trust):
                    return None
                if is_of_wrapper(code, frame.f_globals) and _torch.usable():  # no statement stands for it
                    keep_callbacks_from_compiler()
                    needs_python(Code.CALLS, "torch.compile", severity=Severity.EAGER)
            except Abandon:  # the ``finally`` blocks of an abandoned body are traced too, and undone with the rest
                self.hook.will_raise(frame)
                raise
        return self.events_of(frame)
