"""The watcher: follows one call instruction by instruction, to learn exactly what it reads and writes."""

import functools
import gc
import inspect
import sys
import threading
import types
from collections.abc import Callable, Container, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

from graphcap._backend import cpython, warp_api
from graphcap._backend.listener import is_noting, slot
from graphcap._backend.runtime import runtime
from graphcap._backend.warp_api import Trust
from graphcap._observe.access import Access
from graphcap._observe.bytecode import table_of
from graphcap._observe.calls import Calls
from graphcap._observe.flow import Flow, FrameFlow
from graphcap._observe.hazards import Abandon, Hazard, Severity, here
from graphcap._observe.inputs import Inputs
from graphcap._observe.instructions import Instructions
from graphcap._observe.journal import Journal
from graphcap._observe.kinds import CONTAINERS, WRAPPERS, Kind, kind_of
from graphcap._observe.paths import Ref
from graphcap._observe.trust import trust_in
from graphcap._observe.variable_places import VariablePlaces
from graphcap._observe.variables import Variable, Variables

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
Trace = Callable[[FrameType, str, Any], None]
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

MOST_CHECKS = 50_000
MOST_INSTRUCTIONS = 5_000_000

_entrances: set[int] = set()
_thread = threading.local()


def traced(function: F) -> F:
    """Mark a function of graphcap's own that reads the user's objects, or calls the user's code, as the user's."""
    _entrances.add(id(function.__code__))
    return function


@traced
def visibly(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the user's code from graphcap's, where a watcher sees it."""
    return function(*args, **kwargs)


def _table_in(frame: FrameType) -> Any:
    return table_of(frame.f_code)


def active_watcher() -> "Watcher | None":
    watcher: Watcher | None = getattr(_thread, "watcher", None)
    return None if watcher is None or watcher.stopped else watcher


def needs_host(what: str) -> None:
    """Say that the running step is about to use something that its pending work must come before."""
    if is_noting():
        slot.listener.interrupt(what)


def needs_python(what: str, severity: Severity = Severity.HOST) -> None:
    """Say that the running step does something which a replay would not."""
    if (watcher := active_watcher()) is not None:
        watcher.is_complete = False
    if is_noting():
        slot.listener.refuse(what, severity)


class Watcher:
    def __init__(
        self, ignore: Sequence[str] = (), floats: Callable[[Ref], bool] | None = None, varying: Container[str] = ()
    ) -> None:
        """``varying``: the paths of numbers to follow as variables."""
        self.inputs = Inputs(ignore, floats)
        self.access = Access(self.inputs, needs_python)
        self.calls = Calls(self.access, needs_host)
        self.instructions = Instructions(self.access, self.calls)
        self.variables = Variables(self.inputs, varying)
        self._flow: Flow | None = None
        if varying:
            self.access.variable_places = VariablePlaces(self.variables, self.access.source_of)
            self._flow = Flow(self.variables, self.access.variable_places, self.instructions.is_tally)
        self.stopped = False
        self.is_complete = True
        """False once the call has done something that the guards do not account for."""
        self.checks_before_hazard: int | None = None
        self._outer: Any = None
        self._awaited: dict[int, tuple[int, Callable[[Any], None]]] = {}
        self._count = 0
        self._trusts: dict[int, Any] = {}
        self._tables: dict[int, Any] = {}
        self._handlers: dict[str, Any] = {}

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``function`` and watch it. Its callable and arguments are the roots of every path."""
        return self.watch((function, args, kwargs), lambda: visibly(function, args, kwargs))

    def watch(self, roots: Call, work: Callable[[], Any]) -> Any:
        self._learn_arguments(*roots)
        self._outer, collecting, enclosing = sys.gettrace(), gc.isenabled(), getattr(_thread, "watcher", None)
        gc.disable()  # finalizers of unrelated garbage would look like the step's own work
        _thread.watcher = self
        try:
            self.install()
            result = work()
            if self._flow is not None:
                self._flow.settle()
            if sys.gettrace() != self._on_call and not self.stopped:
                needs_python("replaces or interrupts Python's trace function", Severity.EAGER)
            return result
        finally:
            if sys.gettrace() in (self._on_call, None):
                sys.settrace(self._outer)
            self.stopped, _thread.watcher = True, enclosing
            self.inputs.frame = None
            if collecting:
                gc.enable()

    def install(self) -> None:
        frame = sys._getframe()
        frame.f_trace_opcodes = True  # Python 3.12 reports instructions only if some frame asked before settrace
        sys.settrace(self._on_call)
        frame.f_trace_opcodes = False
        del frame  # a frame that holds itself keeps every caller's temporaries alive until a collection

    def _learn_arguments(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = self.inputs
        names, inner, source = _parameter_names(function), function, "fn"
        while issubclass(type(inner), WRAPPERS):
            inner, source = inner.__wrapped__, f"{source}.__wrapped__"
        if type(inner) is types.MethodType:
            inputs.learn(inner.__self__, f"{source}.__self__", (), names.pop(0) if names else "self")
        if inner is function and type(inner) is types.MethodType:
            inputs.learn(inner.__func__, "fn.__func__", (), "the step")
        else:
            inputs.learn(function, "fn", (), "the step" if inspect.isroutine(inner) else "self")
        inputs.require(inputs.given(args, "args", "the number of arguments"), f"len(args) != {len(args)}")
        same_keywords = f"list(kwargs) != {inputs.scope.constant(list(kwargs))}" if kwargs else "kwargs"
        inputs.require(inputs.given(kwargs, "kwargs", "the keyword arguments"), same_keywords)
        given = [
            self._learn_argument(value, f"args[{index}]", names[index] if index < len(names) else f"args[{index}]")
            for index, value in enumerate(args)
        ]
        for name, value in kwargs.items():
            given.append(self._learn_argument(value, f"kwargs[{inputs.scope.constant(name)}]", name))
        if self._flow is not None:
            self._flow.root = (function, [*given], tuple(kwargs))

    def _learn_argument(self, value: Any, source: str, label: str) -> Variable | None:
        variable = self.variables.root(value, source, (), label)
        if variable is None:
            self.inputs.learn(value, source, (), label)
        return variable

    def note_hazard(self, stop: bool) -> None:
        if self.checks_before_hazard is None:
            self.checks_before_hazard = len(self.inputs.checks)
        self.stopped |= stop

    def rehearse(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hazard | None:
        """Call a body that the device may skip or repeat. If that would not be the same, undo the call and say why."""
        journal, where = Journal(), here()
        self.access.journals.append(journal)
        self.instructions.raised = False
        try:
            visibly(function, args, kwargs)
            changed = journal.lasting_change()
            hazard = changed and Hazard(f"changes {changed} in a conditional body", where, changes_state=True)
        except Abandon as abandon:
            hazard = abandon.hazard._replace(what=f"{abandon.hazard.what} in a conditional body")
        except BaseException as error:
            if not isinstance(error, Exception) and not self.instructions.raised:  # a real interrupt
                journal.undo()
                raise
            hazard = Hazard(f"raises {type(error).__name__} in a conditional body", where, error=error)
        finally:
            self.access.journals.pop()
        if not hazard:
            return None
        journal.undo()
        return hazard._replace(severity=Severity.EAGER)

    def perform(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hazard | None:
        """Call a body that eager code always runs. If it leaves Python state changed, say which."""
        journal, journals = Journal(), self.access.journals
        journals.append(journal)
        try:
            visibly(function, args, kwargs)
            changed = journal.lasting_change()
        finally:
            journals.pop()
            for outer in journals[-1:]:
                outer.adopt(journal)
        return None if changed is None else Hazard(f"changes {changed}", here(), changes_state=True)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        outer = None
        if self._outer is not None:  # a debugger or a coverage tool goes on seeing every line
            outer = self._outer(frame, event, arg)
            if sys.gettrace() != self._on_call:
                sys.settrace(self._on_call)
        parent = frame.f_back
        if id(frame.f_code) not in _entrances:
            if parent is None or not parent.f_trace_opcodes or self.stopped:
                return outer
            trust = self._remembered(self._trusts, frame, trust_in)
            try:
                if trust is not Trust.TRACED and self._trusted_call(frame, trust):
                    return outer
            except Abandon:
                frame.f_trace = _Rearm(self, frame, None)
                raise
        elif self.stopped:
            return outer
        base = cpython.locals_of(frame)
        self.inputs.frame = parent
        if id(frame.f_code) not in _entrances:
            first = cpython.present(base, base) if frame.f_code.co_argcount else []
            self.instructions.begin(cpython.function_of(base), first[0] if first else None)
        table = self._remembered(self._tables, frame, _table_in)
        local = self._local_trace(base, table, outer)
        frame.f_trace = local = (
            local if self._flow is None else self._with_flow(self._flow.enter(frame, base, table), local)
        )
        frame.f_trace_lines, frame.f_trace_opcodes = outer is not None, True
        return local

    @staticmethod
    def _remembered(memo: dict[int, Any], frame: FrameType, find: Callable[[FrameType], T]) -> T:
        """By the code's id, as hashing a large code object on every call is slow."""
        entry = memo.get(id(frame.f_code))
        if entry is None:
            entry = memo[id(frame.f_code)] = (find(frame), frame.f_code)
        found: T = entry[0]
        return found

    def _trusted_call(self, frame: FrameType, trust: Trust) -> bool:
        if trust is Trust.FORWARDS_ARGUMENTS:
            return True
        code, self.inputs.frame = frame.f_code, frame.f_back
        if trust is Trust.READS_ON_HOST:
            name = code.co_name
            what = "waits for the device with wp." if name.startswith("sync") else "reads an array on the host with ."
            needs_host(f"{what}{name}()")
        elif trust is Trust.DEFINES:
            needs_python("defines a Warp kernel, function or struct", Severity.PASSING)
        elif not code.co_flags & inspect.CO_GENERATOR:
            arguments = cpython.arguments_of(code, cpython.locals_of(frame))
            if code.co_name == "__call__" and warp_api.runs_user_code(arguments):
                return False
            self.calls.give_to_warp(arguments)
            self.calls.on_result = None
            tape = runtime().tape
            if tape is not None and (id(tape) in self.inputs.known or self.access.journals):
                needs_python("records on a wp.Tape")
            if trust is Trust.EDITS_SELF:
                self.access.edit(arguments[0])
        return True

    def _local_trace(self, base: int, table: Any, outer: Any) -> Trace:
        inputs, calls, handlers, awaited = self.inputs, self.calls, self._handlers, self._awaited

        def trace(frame: FrameType, event: str, arg: Any) -> None:
            if event != "opcode":
                if outer is not None:
                    outer(frame, event, arg)
                if event == "exception":
                    awaited.pop(base, None)
                    if not self.stopped and arg[0] is not StopIteration:
                        self.instructions.drop_tallies()
                elif event == "return" and not self.stopped:
                    self._on_return(frame, arg)
                return
            if awaited and base in awaited:
                bottom, on_result = awaited.pop(base)
                on_result(cpython.OBJECTS[bottom if cpython.WORDS[bottom] else bottom + 1])
            entry = table[frame.f_lasti]
            if entry is None:
                return
            self._count += 1
            if self.stopped or (not self._count & 0xFFF and self._too_long()):
                frame.f_trace_opcodes = False
                return
            name, top, argument = entry
            inputs.frame = frame
            handler = handlers.get(name) or handlers.setdefault(name, getattr(Instructions, name))
            try:
                handler(self.instructions, frame, base + top, argument)
            except Abandon:
                frame.f_trace = _Rearm(self, frame, frame.f_trace)
                raise
            if calls.on_result is not None:
                if (below := _result_depth(name, argument)) is not None:
                    awaited[base] = (base + top - below, calls.on_result)
                calls.on_result = None

        return trace

    def _with_flow(self, flow: FrameFlow, trace: Trace) -> Trace:
        def both(frame: FrameType, event: str, arg: Any) -> None:
            if event != "opcode" or self.stopped:
                if event == "exception" and not self.stopped:
                    flow.on_exception()
                trace(frame, event, arg)
                return
            self.inputs.frame = frame
            flow.before(frame)
            try:
                trace(frame, event, arg)
            finally:
                flow.after_watcher()

        return both

    def _too_long(self) -> bool:
        if self._count > MOST_INSTRUCTIONS:
            needs_python(f"runs over {MOST_INSTRUCTIONS:,} Python operations", Severity.EAGER)
        elif len(self.inputs.checks) > MOST_CHECKS:
            needs_python(f"reads over {MOST_CHECKS:,} values", Severity.EAGER)
        return self.stopped

    def _on_return(self, frame: FrameType, value: Any) -> None:
        """C code that called this function, or that consumes this generator, now has the value."""
        parent = frame.f_back
        self.inputs.frame = parent
        if parent is not None and kind_of(value) in (*CONTAINERS, Kind.OPAQUE):
            into_c = self.instructions.last_c_call.get(id(parent)) == parent.f_lasti
            if (not parent.f_trace_opcodes and id(frame.f_code) not in _entrances) or into_c:
                self.calls.read([value])
        self.instructions.last_c_call.pop(id(frame), None)

    def release(self) -> None:
        """Drop every reference to the user's objects at once, rather than at the next garbage collection."""
        for ref in self.inputs.paths:  # a guard keeps the paths, but must not keep the instance
            ref.value = ref.place = None
        for part in (self.inputs, self.access, self.calls, self.instructions, self.variables):
            vars(part).clear()
        self._flow = None


class _Rearm:
    """Python removes a trace function that raises, and then drops ``frame.f_trace``: this object, which puts it back.

    So the ``finally`` blocks of an abandoned body are watched too, and what they do is undone with the rest.
    """

    def __init__(self, watcher: Watcher, frame: FrameType, local: Any) -> None:
        self._watcher, self._frame, self._local = watcher, frame, local

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        """It is dropped before any event could reach it."""

    def __del__(self) -> None:
        self._frame.f_trace = self._local
        self._watcher.install()


def _result_depth(handler: str, argument: Any) -> int | None:
    """How far below the top of the stack an instruction leaves its result."""
    if not handler.startswith("call"):
        return {"load_attribute": 0, "get_iterator": 0, "load_item": 1}.get(handler)
    if handler == "call":
        return int(argument[0]) + 1
    return int(argument) + 2 if handler == "call_keywords" else 2 + (argument & 1)


def _parameter_names(function: Any) -> list[str]:
    """Names for the positional arguments, with the receiver's first if ``function`` is a bound method."""
    while not isinstance(function, functools.partial) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return list(code.co_varnames[: code.co_argcount]) if isinstance(code, CodeType) else []
