"""The tracer observes one call instruction by instruction, to learn exactly what it reads and writes."""

import inspect
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from graphcap._context.options import Vouched
from graphcap._cpython import frames
from graphcap._cpython.bytecode import RESUMABLE, Instruction, table_of
from graphcap._cpython.events import Events, called_back
from graphcap._cpython.interrupts import is_interrupt, is_signal_handler
from graphcap._cpython.liveness import Running, where_arms_meet
from graphcap._cpython.opcodes import FAMILIES, INERT
from graphcap._cpython.stack import Stack
from graphcap._cpython.threads import renew_turn
from graphcap._cpython.weak import is_tidying
from graphcap._guards.inputs import MOST_CHECKS, Inputs
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Abandon, Cause, Code, Severity
from graphcap._ir.hints import Hints
from graphcap._ir.listener import Call, needs_host
from graphcap._rules.rule import Trust
from graphcap._trace import structs, tapes
from graphcap._trace.access import Access
from graphcap._trace.arguments import learn_call
from graphcap._trace.calls import Calls
from graphcap._trace.instructions import Instructions
from graphcap._trace.observer import (
    Observer,
    current_observer,
    is_entrance,
    is_innermost,
    needs_python,
    visibly,
)
from graphcap._trace.recall import Recall
from graphcap._trace.repeats import Repeats
from graphcap._trace.routine import Routine
from graphcap._trace.survey import Survey
from graphcap._trace.takeover.call_sites import Takeover
from graphcap._trace.takeover.joins import Joins, JoinTable
from graphcap._trace.takeover.passing import Passing
from graphcap._trace.takeover.pile_uses import PilePlanner
from graphcap._trace.takeover.trust import Trusted
from graphcap._trace.variables.log import Log
from graphcap._trace.variables.piling import PilingScript
from graphcap._trace.variables.statements import RecorderInterface
from graphcap._trace.variables.variables import MOST_STEPS, Variables
from graphcap._warp.config import noisy_option
from graphcap._warp.runtime import runtime
from graphcap.errors import GraphcapError

Expose = Callable[[Stack], None]
MOST_INSTRUCTIONS = 5_000_000
_SHOW_THEIR_CONTENTS = (*CONTAINERS, Kind.OPAQUE)
_HANDLERS = {
    family: (getattr(Instructions, family.name), getattr(Takeover, family.name, None))
    for family in FAMILIES
    if family is not INERT
}
"""Each family of instructions has a method that accounts for it, and may have one that can take it over."""


def current_tracer() -> "Tracer | None":
    observer = current_observer()
    return observer if isinstance(observer, Tracer) else None


def _give_up() -> None:
    needs_python(Code.TOO_MANY_READS, MOST_CHECKS, severity=Severity.EAGER)


class Host(NamedTuple):
    """A trace needs this in order to make statements."""

    recorder: RecorderInterface
    hints: Hints
    log: Log | None
    join_table: JoinTable
    path: int
    surveys: Callable[[Cause], bool]
    """This is asked about the first cause, and says whether to look for the others."""


class _Activation(Stack):
    """This is the stack of a traced frame, with what the tracer has noted about its latest instruction."""

    __slots__ = ("after", "changed", "is_pending", "on_result", "only_moves")

    def __init__(self, frame: FrameType) -> None:
        super().__init__(frame)
        self.only_moves = False
        """The instruction calls C code that only passes on what it is given."""
        self.is_pending = False
        """One of the next three waits for the instruction to end."""
        self.on_result: Callable[[Any], None] | None = None
        self.after: Callable[[], None] | None = None
        self.changed: Sequence[Any] = ()
        """The instruction changes these containers."""

    def take_pending(self) -> tuple[Callable[[Any], None] | None, Callable[[], None] | None, Sequence[Any]]:
        pending = self.on_result, self.after, self.changed
        self.on_result = self.after = None
        self.changed, self.is_pending = (), False
        return pending


class Tracer(Observer):
    def __init__(
        self,
        ignore: Sequence[str] = (),
        varying: frozenset[str] = frozenset(),
        host: Host | None = None,
        vouched: Sequence[Vouched] = (),
    ) -> None:
        """``varying`` has the labels of numbers to treat as variables. Without ``host``, a host call is a cause."""
        super().__init__()
        self.inputs = Inputs(ignore, _give_up)
        self.inputs.guards_tensor_addresses = host is None
        self.variables = Variables(self.inputs, varying)
        self.access = Access(self.inputs, self.variables)
        self.calls = Calls(self.access)
        self.instructions = Instructions(self.access, self.calls)
        self.script = None if host is None else PilingScript(self.inputs, self.variables, host.recorder, host.log)
        self.planner = PilePlanner(self.access, self.script, host.hints if host else Hints())
        self.joins = host and Joins(self.access, self.planner, host.join_table, host.path)
        self.recall: Recall | None = None
        if host is not None and self.script is not None and self.joins is not None:
            self.recall = Recall(self.access, self.joins.ref_numbers, self.script, host.log)
            self.script.is_in_a_try = self._is_in_a_try
        self._passing = Passing(self.access, self.planner)
        self.takeover = Takeover(self.access, self.planner, self._passing, self._arrive)
        self.trusted = self.takeover.trusted = Trusted(self.access, self.planner, vouched)
        self.survey = Survey(self.access, self.takeover.forecast, host.surveys if host else lambda _: False)
        self._repeats = Repeats(self.access, self.script, self._returns_to_c)
        self._routine = Routine(
            self.access, self.trusted, self.instructions.last_c_call, bool(self.planner.hints.batches)
        )
        self.checks_before_cause: int | None = None
        self._expose: Expose | None = None
        self._activations: dict[int, _Activation] = {}
        """They are listed by the id of their frame."""
        self._meetings: set[tuple[int, int]] = set()
        """The arms of a decision meet at these offsets. Each comes after the id of its frame."""
        self._entrance: FrameType | None = None
        self._has_other_writers = host is not None and host.log is not None and host.log.has_other_writers
        self._count = self._uncounted = 0

    @property
    def instructions_seen(self) -> int:
        return self._count + self._uncounted

    def trace(self, call: Call, work: Callable[[], Any] | None = None) -> Any:
        """Make a call, or do some ``work`` that includes it. All refs start from its callable and arguments."""
        learn_call(self.inputs, self.variables, call)
        for argument in (*call[1], *call[2].values()):
            self.access.find_numbers_in(argument)
        try:
            # The collector waits for ``release``, as lowering makes enough objects to have the whole heap searched.
            return self.observe(work or (lambda: visibly(*call)), holds_on=self.script is not None)
        finally:
            self.inputs.frame = self._entrance = None
            self.hook.release()

    def note_cause(self, stop: bool, expose: Expose) -> None:
        """The call cannot be replayed. From this instruction on, ``expose`` is shown each before it runs."""
        if self.checks_before_cause is None:
            self.checks_before_cause = len(self.inputs.checks)
        self.stopped, self._expose = self.stopped or stop, expose
        self.variables.steps += MOST_STEPS * stop  # nothing would look after further ones
        if stop:
            self.release_collector()

    def is_surveying(self) -> bool:
        return self.survey.is_on and self.survey.excused is None and is_innermost(self)

    def note_late_cause(self, cause: Cause) -> None:
        self.survey.note(cause)

    def skips(self, frame: FrameType, trust: Trust) -> bool:
        code, self.inputs.frame = frame.f_code, frame.f_back
        if trust is Trust.READS_ON_HOST:
            needs_host(Code.WAITS_IN_WARP if code.co_name.startswith("sync") else Code.READS_ARRAY, code.co_name)
        elif trust is Trust.READS_STACK:
            if frames.arguments_in(frame)[1:] != [False, 1]:  # it would look past the step's own frames
                needs_python(Code.CALLS, code.co_qualname)
        elif trust is Trust.DEFINES:
            if code.co_name == "kernel" and (arguments := frames.arguments_in(frame))[0] is None:  # only its options
                self.calls.read(arguments)
            else:
                needs_python(Code.DEFINES, severity=Severity.PASSING)
        elif trust is Trust.EDITS_TAPE and not self.access.owns(frames.arguments_in(frame)[0]):
            return False
        elif not code.co_flags & inspect.CO_GENERATOR and trust is not Trust.READS_NOTHING:
            if not super().skips(frame, trust):
                return False
            arguments = looked_at = frames.arguments_in(frame)
            if trust is Trust.EDITS_STRUCT:
                looked_at = (structs.assign if code.co_name == "assign" else structs.store)(self.access, *arguments)
            self._take_on_trust(looked_at)
            if trust is Trust.EDITS_SELF:
                self.access.edit(arguments[0])
        return True

    def _take_on_trust(self, looked_at: list[Any]) -> None:
        self.calls.give_to_warp(looked_at)  # first, as it may find variables in a struct
        self._passing.trusted(looked_at)
        self.calls.on_result = None
        if (option := noisy_option()) is not None:
            needs_python(Code.CONFIGURED, option, severity=Severity.EAGER)
        tape = runtime().tape
        if tape is not None and (id(tape) in self.inputs.known or self.access.journals):
            needs_python(Code.TAPES)

    def events_of(self, frame: FrameType) -> Events | None:
        self.inputs.frame = frame.f_back
        arguments = frames.arguments_in(frame)
        if is_tidying(frame.f_code, arguments):
            return None
        if is_signal_handler(arguments):
            needs_python(Code.INTERRUPTED, severity=Severity.PASSING)
            return None
        if not is_entrance(frame):
            function = frames.function_of(frame)
            self.instructions.begin(function, arguments)
            is_exposed = self._has_other_writers and self._is_catching_up()  # a repeat would read what is there now
            if self._expose is None and not is_exposed and self._repeats.begin(frame, function, arguments):
                return None
            if (operands := tapes.operands_of_backward(self.access, function, arguments)) is not None:
                self._take_on_trust(operands)
                return None
        else:
            self._repeats.enter(frame)
            self._entrance = self._entrance or frame
        self._activations[id(frame)] = activation = _Activation(frame)
        return self._events(activation)

    @called_back
    def _events(self, activation: _Activation) -> Events:
        table, loop_starts, inputs, survey = activation.table, self.planner.loops, self.inputs, self.survey
        routines, meetings = {} if self._has_other_writers else self._routine.by_family, self._meetings

        def on_event(frame: FrameType, event: str, arg: Any) -> None:
            if event == "opcode":
                if activation.is_pending:
                    self._after_instruction(activation)
                if loop_starts and not self.stopped:
                    if meetings and (id(frame), frame.f_lasti) in meetings:
                        self._meet(frame)
                    if (id(frame.f_code), frame.f_lasti) in loop_starts:
                        self._begin_pass(frame)
                if (instruction := table[frame.f_lasti]) is None:
                    return
                self._count = count = self._count + 1
                if (self.stopped or (not count & 0xFFF and self._too_long())) and not survey.is_on:
                    self.hook.mute(frame)
                    return
                if instruction.loads_a_counter:
                    renew_turn()
                inputs.frame, activation.instruction, activation.only_moves = frame, instruction, False
                routine = routines.get(instruction.family) if self._expose is None and not survey.is_on else None
                if routine is None or not routine(frame, activation):
                    self._before_instruction(frame, activation, instruction)
            elif event == "exception":
                self._on_exception(frame, activation, arg[1])
            elif event == "return" and not self.stopped:
                self._on_return(frame, arg)

        return on_event

    def _before_instruction(self, frame: FrameType, activation: _Activation, instruction: Instruction) -> None:
        account_for, take_over = _HANDLERS[instruction.family]
        try:
            old_refs = len(self.inputs.refs)
            if self.survey.is_on and self.survey.before(frame, activation) and self.stopped:
                return
            if take_over is not None and not self.stopped and self._offer(take_over, activation):
                return
            account_for(self.instructions, frame, activation)
            if instruction.family.reads and (len(self.inputs.refs) > old_refs or self._has_other_writers):
                self._recall(frame, activation, self.inputs.refs[old_refs:])
            if self._expose is not None and not self.stopped:
                self._expose(activation)
        except Abandon:
            self.hook.will_raise(frame)
            raise
        except Exception as error:
            if is_interrupt(error) or isinstance(error, GraphcapError):
                raise
            self._give_up_on(frame, error)
        if self.calls.on_result is not None or self.access.expected.changing:
            self._await_end(activation)

    def _offer(self, take_over: Callable[[Takeover, Stack], bool], activation: _Activation) -> bool:
        """Return True if the instruction has been taken over, and so needs no accounting."""
        is_taken, passing = take_over(self.takeover, activation), self._passing
        activation.only_moves, passing.moves = passing.moves, False
        if passing.after is not None:
            activation.after, passing.after = passing.after, None
            activation.is_pending = True
        return is_taken

    def _recall(self, frame: FrameType, activation: _Activation, new_refs: list[Ref]) -> None:
        """Note what the instruction reads for a later rerun, or in a rerun hand it what the replay read."""
        is_wanted = new_refs or self._is_catching_up()
        if is_wanted and self.recall and (after := self.recall.before(frame, activation, new_refs)):
            activation.after = after
            activation.is_pending = True

    def _await_end(self, activation: _Activation) -> None:
        """Keep what the accounting has left to do once the instruction has ended."""
        if activation.instruction.family.replaces:
            activation.on_result = self.calls.on_result
        self.calls.on_result = None
        activation.changed, self.access.expected.changing = self.access.expected.changing, []
        activation.is_pending = True

    def _after_instruction(self, activation: _Activation) -> None:
        on_result, after, changed = activation.take_pending()
        if on_result is not None:
            on_result(activation.result())
        if after is not None and not self.stopped:
            after()
        if changed:
            self.access.expected.note_contents(changed)

    def _on_exception(self, frame: FrameType, activation: _Activation, error: BaseException) -> None:
        _, after, changed = activation.take_pending()
        if self.stopped:
            return
        self._repeats.forget(frame)
        self.access.expected.note_contents(changed)
        if after is not None:  # the error may depend on the values of variables
            self.variables.pin_within([root.value() for root in self.variables.live.values()])
        if type(error) is not StopIteration and is_interrupt(error):  # the step may catch it
            needs_python(Code.INTERRUPTED, severity=Severity.PASSING)

    def _is_catching_up(self) -> bool:
        return self.script is not None and self.script.is_catching_up

    def _is_in_a_try(self) -> bool:
        frame = self.inputs.frame
        while frame is not None and frame is not self._entrance:
            code = frame.f_code
            if code.co_exceptiontable and self.hook.observes(frame) and frame.f_lasti in table_of(code).in_a_try:
                return True
            frame = frame.f_back
        return False

    def _arrive(self) -> None:
        """A decision comes next, so paths may join here."""
        if self.joins is not None and (chain := self._chain(self.inputs.frame, [])):
            frame, offset, _ = chain[0]
            if self.planner.hints.loops and (meeting := where_arms_meet(frame.f_code, offset)) is not None:
                self._meetings.add((id(frame), meeting))
            self.joins.arrive(chain)

    def _meet(self, frame: FrameType) -> None:
        """In a folded loop, paths join where the arms of a decision meet. Or each would have a backward pass."""
        self._meetings.remove((id(frame), frame.f_lasti))
        if self.joins is not None and (chain := self._chain_from(frame)):
            self.joins.arrive(chain)

    def _begin_pass(self, frame: FrameType) -> None:
        if self.joins is not None and (chain := self._chain_from(frame)):
            self.joins.begin_pass(chain)

    def _chain_from(self, frame: FrameType) -> list[Running]:
        """Return the chain of a frame that stands between two instructions."""
        self.inputs.frame = frame
        is_plain = not frame.f_code.co_flags & RESUMABLE
        return self._chain(frame.f_back, [Running.at(frame, frame.f_lasti)]) if is_plain else []

    def _chain(self, frame: FrameType | None, chain: list[Running]) -> list[Running]:
        """Return the step's frames if paths can join here, for which all of its state must be in traced frames."""
        if not self.planner.may_add_statements():
            return []
        while frame is not None and not is_entrance(frame):
            if id(frame) not in self._activations or frame.f_code.co_flags & RESUMABLE:
                return []
            instruction, is_caller = self._activations[id(frame)].instruction, bool(chain)
            if is_caller and (not instruction.family.replaces or self._is_in_c(frame)):
                return []
            chain.append(Running.at(frame, instruction.offset, used=instruction.operands if is_caller else 0))
            frame = frame.f_back
        if frame is not self._entrance:
            return []
        self._passing.packed.clear()
        return chain

    def _give_up_on(self, frame: FrameType, error: Exception) -> None:
        """An odd object has broken the tracer, which must not break the step."""
        try:
            needs_python(Code.UNTRACEABLE, type(error).__name__, severity=Severity.EAGER)
        except Abandon:
            self.hook.will_raise(frame)
            raise

    def _too_long(self) -> bool:
        if self._is_catching_up():  # to stop now would be to repeat its work
            self._uncounted, self._count = self._uncounted + self._count, 0
        elif self._count > MOST_INSTRUCTIONS:
            needs_python(Code.TOO_MANY_INSTRUCTIONS, MOST_INSTRUCTIONS, severity=Severity.EAGER)
        return self.stopped

    def _on_return(self, frame: FrameType, value: Any) -> None:
        """A function returns or yields. C code that called it, or that consumes the generator, now has the value."""
        self._repeats.end(frame, value)
        self.inputs.frame = parent = frame.f_back
        if self.variables.live and parent is not None and not is_entrance(frame):
            name = frame.f_code.co_name
            self._passing.returned(value, name, self._passes_on(parent, name))
        self._activations.pop(id(frame), None)
        if self._meetings:
            self._meetings -= {meeting for meeting in self._meetings if meeting[0] == id(frame)}
        may_be_called = frame.f_code.co_name == "__call__" and callable(value)  # the function may be a property's
        if (may_be_called or kind_of(value) in _SHOW_THEIR_CONTENTS) and self._returns_to_c(frame):
            self.calls.read([value])
        self.instructions.last_c_call.pop(id(frame), None)

    def _passes_on(self, frame: FrameType, callee_name: str) -> bool:
        """Return whether the frame gets the value that a function returns to it with no C code looking at that."""
        caller = self._activations.get(id(frame))
        if caller is None or not self.hook.observes(frame) or not caller.instruction.family.passes_on:
            return False
        is_hook = callee_name == "__torch_function__"  # torch only hands its result on
        return not self._is_in_c(frame) or caller.only_moves or is_hook

    def _is_in_c(self, frame: FrameType) -> bool:
        return self.instructions.last_c_call.get(id(frame)) == frame.f_lasti

    def _returns_to_c(self, frame: FrameType) -> bool:
        if (parent := frame.f_back) is None:
            return False
        return self._is_in_c(parent) or not (self.hook.observes(parent) or is_entrance(frame))

    def release(self) -> None:
        """Drop every reference to the user's objects at once, rather than at the next garbage collection."""
        vars(self.variables).get("live", {}).clear()
        vars(self.variables).get("late", {}).clear()
        for ref in vars(self.inputs).get("refs", ()):  # a guard keeps the refs, but must not keep the instance
            ref.value = ref.place = None
        parts = self.inputs, self.access, self.calls, self.instructions, self.variables, self.planner, self._routine
        for part in filter(
            None,
            (*parts, self.takeover, self._passing, self._repeats, self.script, self.joins, self.survey, self.recall),
        ):
            vars(part).clear()
        self._expose = None
        for activation in self._activations.values():
            activation.take_pending()
        self.release_collector()
