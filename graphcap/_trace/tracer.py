"""The tracer: observes one call instruction by instruction, to learn exactly what it reads and writes."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Container, Sequence
from types import CodeType, FrameType
from typing import Any

from graphcap._context.caller import here
from graphcap._cpython import frames
from graphcap._cpython.bytecode import Entry, Table, result_depth
from graphcap._cpython.events import Events
from graphcap._cpython.interrupts import came_from_a_handler, is_interrupt, is_signal_handler
from graphcap._guards.inputs import MOST_CHECKS, Inputs
from graphcap._guards.kinds import CONTAINERS, WRAPPERS, Kind, kind_of
from graphcap._guards.paths import Ref
from graphcap._ir.causes import Abandon, Cause, Code, Severity
from graphcap._ir.listener import Call, needs_host
from graphcap._trace.access import Access
from graphcap._trace.calls import Calls
from graphcap._trace.instructions import Instructions
from graphcap._trace.journal import Journal
from graphcap._trace.observer import (
    Observer,
    current_observer,
    is_entrance,
    needs_python,
    trust_in,
    visibly,
)
from graphcap._variables.flow import Flow, FrameFlow
from graphcap._variables.variables import Variable, VariablePlaces, Variables
from graphcap._warp.config import noisy_option
from graphcap._warp.runtime import runtime
from graphcap._warp.trusted import Trust
from graphcap.errors import GraphcapError

Expose = Callable[[Entry, int], None]
MOST_INSTRUCTIONS = 5_000_000


def current_tracer() -> "Tracer | None":
    observer = current_observer()
    return observer if isinstance(observer, Tracer) else None


def _give_up() -> None:
    needs_python(Code.TOO_MANY_READS, MOST_CHECKS, severity=Severity.EAGER)


class Tracer(Observer):
    def __init__(
        self, ignore: Sequence[str] = (), floats: Callable[[Ref], bool] | None = None, varying: Container[str] = ()
    ) -> None:
        """``varying``: the paths of numbers to treat as variables."""
        super().__init__()
        self.inputs = Inputs(ignore, floats, _give_up)
        self.access = Access(self.inputs)
        self.calls = Calls(self.access)
        self.instructions = Instructions(self.access, self.calls)
        self.variables = Variables(self.inputs, varying)
        self._flow: Flow | None = None
        if varying:
            self.access.variable_places = VariablePlaces(self.variables, self.access.source_of)
            self._flow = Flow(self.variables, self.access.variable_places, self.instructions.is_counter)
        self.checks_before_cause: int | None = None
        self._expose: Expose | None = None
        self._awaited: dict[int, tuple[int, Callable[[Any], None]]] = {}
        self._unsettled: dict[int, list[Any]] = {}
        self._count = 0
        self._handlers: dict[str, Any] = {}

    def trace(self, roots: Call, work: Callable[[], Any] | None = None) -> Any:
        """Make a call, or do some ``work`` that includes it. Its callable and arguments are the roots of every path."""
        self._learn_arguments(*roots)
        try:
            result = self.observe(work or (lambda: visibly(*roots)))
            if self._flow is not None:
                self._flow.settle()
            return result
        finally:
            self.inputs.frame = None
            self.hook.release()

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

    def note_cause(self, stop: bool, expose: Expose) -> None:
        """The call cannot be replayed. From this instruction on, ``expose`` is shown each before it runs."""
        if self.checks_before_cause is None:
            self.checks_before_cause = len(self.inputs.checks)
        self.stopped, self._expose = self.stopped or stop, expose

    def is_interrupted(self) -> bool:
        """Whether a signal handler is running that began in code which is not observed."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not self.hook.observes(frame):
            if trust_in(frame) is Trust.TRACED and is_signal_handler(frames.arguments_in(frame)):
                return True
            frame = frame.f_back
        return False

    def rehearse(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cause | None:
        """Call a body that the device may skip or repeat. If that would not be the same, undo the call and say why."""
        journal, where = Journal(), here()
        self.access.journals.append(journal)
        self.instructions.raised = False
        try:
            visibly(function, args, kwargs)
            changed = journal.lasting_change()
            cause = changed and Cause(Code.CHANGES, (changed,), where)
        except Abandon as abandon:
            cause = abandon.cause
        except BaseException as error:
            is_own = self.instructions.raised or isinstance(error, Exception)
            if not is_own or came_from_a_handler(error):
                journal.undo()
                raise
            cause = Cause(Code.RAISES, (type(error).__name__,), where, error=error)
        finally:
            self.access.journals.pop()
        if not cause:
            return None
        journal.undo()
        return cause._replace(severity=Severity.EAGER, in_body=True)

    def perform(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Cause | None:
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
        return None if changed is None else Cause(Code.CHANGES, (changed,), here())

    def skips(self, frame: FrameType, trust: Trust) -> bool:
        code, self.inputs.frame = frame.f_code, frame.f_back
        if trust is Trust.READS_ON_HOST:
            needs_host(Code.WAITS_IN_WARP if code.co_name.startswith("sync") else Code.READS_ARRAY, code.co_name)
        elif trust is Trust.DEFINES:
            needs_python(Code.DEFINES, severity=Severity.PASSING)
        elif not code.co_flags & inspect.CO_GENERATOR:
            if not super().skips(frame, trust):
                return False
            arguments = frames.arguments_in(frame)
            self.calls.give_to_warp(arguments)
            self.calls.on_result = None
            if (option := noisy_option()) is not None:
                needs_python(Code.CONFIGURED, option, severity=Severity.EAGER)
            tape = runtime().tape
            if tape is not None and (id(tape) in self.inputs.known or self.access.journals):
                needs_python(Code.TAPES)
            if trust is Trust.EDITS_SELF:
                self.access.edit(arguments[0])
        return True

    def events_of(self, frame: FrameType, base: int, table: Table) -> Events | None:
        self.inputs.frame = frame.f_back
        arguments = frames.arguments_in(frame)
        if is_signal_handler(arguments):
            needs_python(Code.INTERRUPTED, severity=Severity.PASSING)
            return None
        if not is_entrance(frame):
            self.instructions.begin(frames.function_of(base), arguments)
        events = self._events(base, table)
        return events if self._flow is None else self._with_flow(self._flow.enter(frame, base, table), events)

    def _events(self, base: int, table: Table) -> Events:
        inputs, calls, handlers, awaited = self.inputs, self.calls, self._handlers, self._awaited
        witness, unsettled = self.access.witness, self._unsettled

        def trace(frame: FrameType, event: str, arg: Any) -> None:
            if event != "opcode":
                if event == "exception":
                    awaited.pop(base, None)
                    if not self.stopped and arg[0] is not StopIteration:
                        self.instructions.drop_counters()
                        if is_interrupt(arg[1]):  # and the step may catch it
                            needs_python(Code.INTERRUPTED, severity=Severity.PASSING)
                elif event == "return" and not self.stopped:
                    self._on_return(frame, arg)
                return
            if awaited and base in awaited:
                bottom, on_result = awaited.pop(base)
                on_result(frames.OBJECTS[bottom if frames.ADDRESSES[bottom] else bottom + 1])
            if unsettled and base in unsettled:
                witness.settle(unsettled.pop(base))
            entry = table[frame.f_lasti]
            if entry is None:
                return
            self._count += 1
            if self.stopped or (not self._count & 0xFFF and self._too_long()):
                self.hook.mute(frame)
                return
            name, top, argument = entry
            inputs.frame = frame
            handler = handlers.get(name) or handlers.setdefault(name, getattr(Instructions, name))
            try:
                handler(self.instructions, frame, base + top, argument)
                if self._expose is not None:
                    self._expose(entry, base)
            except Abandon:
                self.hook.will_raise(frame)
                raise
            except Exception as error:
                if is_interrupt(error) or isinstance(error, GraphcapError):
                    raise
                self._give_up_on(frame, error)
            if calls.on_result is not None:
                if (below := result_depth(name, argument)) is not None:
                    awaited[base] = (base + top - below, calls.on_result)
                calls.on_result = None
            if witness.unsettled:
                unsettled[base], witness.unsettled = witness.unsettled, []

        return trace

    def _with_flow(self, flow: FrameFlow, trace: Events) -> Events:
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
                flow.after_tracer()

        return both

    def _give_up_on(self, frame: FrameType, error: Exception) -> None:
        """An odd object has broken the tracer, which must not break the step."""
        try:
            needs_python(Code.UNTRACEABLE, type(error).__name__, severity=Severity.EAGER)
        except Abandon:
            self.hook.will_raise(frame)
            raise

    def _too_long(self) -> bool:
        if self._count > MOST_INSTRUCTIONS:
            needs_python(Code.TOO_MANY_INSTRUCTIONS, MOST_INSTRUCTIONS, severity=Severity.EAGER)
        return self.stopped

    def _on_return(self, frame: FrameType, value: Any) -> None:
        """C code that called this function, or that consumes this generator, now has the value."""
        parent = frame.f_back
        self.inputs.frame = parent
        if parent is not None and kind_of(value) in (*CONTAINERS, Kind.OPAQUE):
            into_c = self.instructions.last_c_call.get(id(parent)) == parent.f_lasti
            if (not self.hook.observes(parent) and not is_entrance(frame)) or into_c:
                self.calls.read([value])
        self.instructions.last_c_call.pop(id(frame), None)

    def release(self) -> None:
        """Drop every reference to the user's objects at once, rather than at the next garbage collection."""
        for ref in vars(self.inputs).get("paths", ()):  # a guard keeps the paths, but must not keep the instance
            ref.value = ref.place = None
        for part in (self.inputs, self.access, self.calls, self.instructions, self.variables):
            vars(part).clear()
        self._flow = self._expose = None
        self._unsettled.clear()


def _parameter_names(function: Any) -> list[str]:
    """Names for the positional arguments, with the receiver's first if ``function`` is a bound method."""
    while not isinstance(function, functools.partial) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return list(code.co_varnames[: code.co_argcount]) if isinstance(code, CodeType) else []
