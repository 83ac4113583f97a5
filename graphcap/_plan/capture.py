"""A capture: the body runs once, traced and recorded, and leaves a guard with a plan or with the cause against one."""

import functools
import gc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._context.caller import definition_of
from graphcap._context.options import Options
from graphcap._context.scopes import CaptureClass
from graphcap._cpython import warning_hook
from graphcap._cpython.interrupts import Undoing
from graphcap._guards.guards import Guard
from graphcap._guards.inputs import Inputs
from graphcap._guards.refs import Check
from graphcap._ir import prices
from graphcap._ir.causes import Cause, Code, Severity, Unrepeatable
from graphcap._ir.hints import Hints
from graphcap._ir.ledger import Ledger
from graphcap._ir.listener import Call
from graphcap._ir.ops import flatten
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import CallStatement, DeviceCall, HostCall, Statement
from graphcap._lower.effects import changed_places
from graphcap._lower.guarding import guard_for_cause
from graphcap._lower.lower import UNFINISHED, Lowered, Setting, StaysFrozen, lower
from graphcap._lower.path import Path
from graphcap._plan.feedback import Feedback
from graphcap._plan.plan import Plan
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.sizes import Sizes
from graphcap._trace.takeover.joins import JoinTable
from graphcap._trace.takeover.torch_ops import DispatchedOps
from graphcap._trace.takeover.trusted_calls import TrustedCalls
from graphcap._trace.tracer import Host, Tracer
from graphcap._trace.variables.log import Log
from graphcap._warp.config import config_check
from graphcap._warp.runtime import process_state, runtime
from graphcap.errors import CaptureError

_TORCH_OPS_PER_LAUNCH = 1
"""Hearing a torch op costs about what recording a launch saves, so a step with more gains nothing by following."""
_RETRACES = Cause(Code.RETRACES, severity=Severity.EAGER)
_NOT_HOST_WORK = (Code.TORCH_OP, Code.TORCH_ON_CPU, Code.TORCH_UNCAPTURABLE)


class Trace(NamedTuple):
    """What a capture has found out about one state of the step."""

    guard: Guard
    path: Path | None
    plan: Plan | None
    """This is the plan whose first path it is."""
    cause: Cause | None
    """This says why there is no path."""
    splits: Sequence[Cause]
    loops: Sequence[Any]
    device: wp.Device | None
    capture_class: CaptureClass
    follows: bool | None
    """This tells whether following would gain anything. It is None if the call had no device work to tell by."""
    remarks: Sequence[Remark] | None = None
    """A trace with a cause lists all its causes and host calls here, unless an earlier trace has listed them."""
    trusted_calls: TrustedCalls | None = None


class Resumed(NamedTuple):
    """A replay of the call has left this plan, and had done what is in the log."""

    plan: Plan
    log: Log


class Context(NamedTuple):
    """What the traces of one instance share."""

    options: Options
    feedback: Feedback
    ledger: Ledger


def capture_call(
    recorder: Recorder, call: Call, context: Context, stays_frozen: StaysFrozen, resumed: Resumed | None = None
) -> tuple[Trace, object]:
    """Return the trace and the call's result. Its work is done once, whatever happens. The recorder holds ``claim``."""
    frees_dims = resumed is None and context.feedback.may_free_dims(call)
    table = JoinTable({}, {}, {}, set(), {}, Counter(), {} if frees_dims else None)
    capture = _Capture(recorder, context, stays_frozen, resumed, resumed.plan.join_table if resumed else table)
    with Undoing(capture.tracer.release, recorder.end, capture.pay):
        result = capture.run(call)
        trace, results = capture.conclude(call), capture.tracer.script.results() if capture.tracer.script else []
    if trace.path is not None and trace.path.effects.copies_arrays and trace.path.apply is not None:
        result = trace.path.apply(capture.found, True, results)  # the arrays that the call made stay with the graph
    return trace, result


class _Capture:
    """Traces one call, up to its end or to the place from which the rest would add nothing."""

    def __init__(
        self, recorder: Recorder, context: Context, stays_frozen: StaysFrozen, resumed: Resumed | None, table: JoinTable
    ) -> None:
        options, self._feedback, self._ledger = context
        self._recorder, self._resumed, self._began = recorder, resumed, perf_counter()
        self._hints = self._feedback.hints if resumed is None else resumed.plan.hints
        self._table = table
        self.tracer = _new_tracer(recorder, options, self._feedback, self._hints, self._table, resumed)
        self._torch_states = {whole: _torch.modes.state(whole) for whole in (False, True)} if _torch.usable() else {}
        has_casts = _torch.usable() and _torch.casts.outlasts_the_call()
        casts = _torch.modes.autocast_nesting() if has_casts else None
        self._setting = Setting(options, self._ledger, stays_frozen, runtime().default_device, casts, None)
        self._warned = list[warning_hook.Given]()
        self._path: Path | None = None
        self._refusal: Cause | None = None
        """This says why a trace that has joined another path has left none."""
        self.found: list[Any] = []
        self._stopped: tuple[float, float] | None = None
        """If the trace has ended before its call, this is its price and the time at which it did."""

    def run(self, call: Call) -> object:
        """Run the body, and guard the settings that it ran under."""
        tracer, recorder = self.tracer, self._recorder
        assert tracer.script is not None
        assert tracer.joins is not None
        _guard_warp(tracer.inputs)
        recorder.tracer, recorder.skips = tracer, self._hints.skips
        tracer.script.on_progress = self._check_budget
        if self._resumed is not None or self._setting.options.capture_class is None:  # or all of it must be seen
            tracer.joins.on_surplus = self._stop_early
        recorder.open(records_torch=True)
        if recorder.torch is not None:
            recorder.torch.statements = DispatchedOps(tracer.planner)
        self._setting = self._setting._replace(keep=(before := _surroundings()))
        with warning_hook.listening(self._warned):
            result = tracer.trace(call)
        if self._stopped is None:
            _guard_filters(tracer.inputs, recorder, self._warned)
            tracer.planner.kept.check()
            tracer.script.end()
            tracer.joins.end()
            is_recorded = recorder.cause is None or recorder.cause.severity < Severity.EAGER  # or its mode was left
            if is_recorded and not _is_as_before(before, _surroundings()):
                recorder.refuse(Code.LEAVES_SETTINGS)
            self._lower(result)
        elif tracer.planner.next_hints != self._hints:
            tracer.joins.end_untraced()
        return result

    def _lower(self, result: object) -> None:
        tracer, recorder = self.tracer, self._recorder
        if recorder.cause is None and any(op.primitive.is_torch for op in recorder.recording.top):
            recorder.refuse(Code.TORCH_OP, "in the body of a skip that always runs")
        _guard_torch(tracer, recorder, self._torch_states)
        if result is UNFINISHED or tracer.planner.next_hints == self._hints or not self._may_discard():
            work = functools.partial(lower, tracer, recorder, result, self._setting)
            self._path, self.found = _lower_and_launch(tracer, recorder, work) or (None, [])

    def _may_discard(self) -> bool:
        """The next trace takes this one's place, so no path is needed unless it is to show the step's class."""
        if self._recorder.cause is None and self._setting.options.capture_class is None:
            self._recorder.stop_tracing(_RETRACES)
        return self._recorder.cause is not None

    def _stop_early(self) -> None:
        """The path has joined another, or the next trace is to take this one's place."""
        tracer, recorder = self.tracer, self._recorder
        assert tracer.joins is not None
        if recorder.cause is not None or self._warned or recorder.captures.any:
            return
        if tracer.joins.cut is not None:
            tracer.joins.end()
        if tracer.planner.next_hints == self._hints:
            self._lower(UNFINISHED)
        else:
            _guard_torch(tracer, recorder, self._torch_states)
        self._refusal = recorder.cause
        self._stop(_RETRACES)

    def _check_budget(self) -> None:
        """End a trace that the ledger cannot pay for. It would cost more to begin with, so the next waits longer."""
        cost = self._ledger.cost(self._price(), perf_counter() - self._began)
        if not self._ledger.affords(cost) and self._recorder.cause is None:
            _guard_torch(self.tracer, self._recorder, self._torch_states)
            self._stop(Cause(Code.IN_DEBT, (self._ledger.debt + cost,), severity=Severity.EAGER))

    def _stop(self, cause: Cause) -> None:
        self._stopped = self._price(), perf_counter()
        self._recorder.stop_tracing(cause)

    def _price(self) -> float:
        tracer, script = self.tracer, self.tracer.script
        statements, ops = script.made if script is not None else 0, len(self._recorder.recording.top)
        return prices.of_a_trace(tracer.instructions_seen, statements, ops, len(tracer.inputs.checks))

    def pay(self) -> None:
        price, ended = self._stopped or (self._price(), perf_counter())
        ledger, cause, self._stopped = self._ledger, self._recorder.cause, (0.0, self._began)
        statements = self.tracer.script.statements if price and self.tracer.script else []
        ledger.is_timed |= is_timed(_device_of(self._recorder, statements))
        if price and not (self._resumed and self._resumed.log.verifies):
            ledger.note_trace(
                price, ended - self._began, self._resumed is None, cause is not None and cause.code is Code.IN_DEBT
            )

    def conclude(self, call: Call) -> Trace:
        tracer, recorder, path = self.tracer, self._recorder, self._path
        guard = path.guard if path else guard_for_cause(tracer, self._setting.stays_frozen(None))
        cause = None if path else self._refusal or recorder.cause
        is_passing = cause is not None and cause.code in (Code.RETRACES, Code.IN_DEBT)
        remarks = None if path or is_passing else _remarks(tracer, cause, call)
        # An op is no statement if its operand came from code that is not traced, as it may while a cache is filled.
        may_pass = cause is not None and cause.code is Code.TORCH_OP and _may_be_setting_up(tracer)
        if (self._feedback.learn(tracer, recorder, guard) or may_pass or is_passing) and cause is not None:
            cause = cause._replace(severity=Severity.PASSING)
        plan = Plan(path, self._table, self._hints, self._ledger) if path and self._resumed is None else None
        device = _device_of(recorder, tracer.script.statements if tracer.script else [])
        findings = (
            recorder.splits,
            recorder.loops,
            device,
            _class_of(recorder),
            None if is_passing else _follows(recorder, cause),
        )
        return Trace(guard, path, plan, cause, *findings, remarks, tracer.trusted.calls)


def _new_tracer(
    recorder: Recorder, options: Options, feedback: Feedback, hints: Hints, table: JoinTable, resumed: Resumed | None
) -> Tracer:
    labels, log, number = (
        (feedback.counters.labels, None, 0)
        if resumed is None
        else (resumed.plan.labels, resumed.log, len(resumed.plan.paths))
    )
    host = Host(recorder, hints, log, table, number, feedback.wants_survey)
    tracer = Tracer(options.ignore, frozenset(labels), host, options.vouched)
    tracer.inputs.moving = feedback.counters.moving
    assert tracer.script is not None
    assert tracer.joins is not None
    if table.free_dims is not None:
        tracer.script.sizes = Sizes(feedback.sizes, table.free_dims, tracer.joins.ref_numbers.of)
    if resumed is not None:
        recorder.pending.launched_before, recorder.pending.is_held_back = resumed.log.launched, True
        tracer.trusted.before = resumed.plan.trusted_calls
    return tracer


def _lower_and_launch(tracer: Tracer, recorder: Recorder, lower: Callable[[], Lowered]) -> Lowered | None:
    """Lower the trace if it has met no cause, and launch the work that is pending, by the new graph if there is one."""
    if recorder.cause is not None:
        return None
    gc.collect(0)  # temporaries in cycles must not look as if the step had kept them
    pending = recorder.pending

    def work() -> Lowered | None:
        lowered = None
        try:
            lowered = _unless_refused(tracer, recorder, lower)
        finally:
            if lowered is None or lowered.path.statements or pending.done:  # or a free has made some ops run
                pending.run()  # while the frames still hold the call's results
            else:
                pending.take()
                for step in lowered.path.steps:
                    step.run(lowered.found, [])
        return lowered

    with pending.lock, Undoing(gc.enable if gc.isenabled() else gc.disable):
        gc.disable()  # lowering makes many objects and no garbage
        return recorder.unrecorded(work)


def _unless_refused(tracer: Tracer, recorder: Recorder, lower: Callable[[], Lowered]) -> Lowered | None:
    try:
        return lower() if recorder.cause is None else None  # a signal handler may have launched at the last moment
    except Unrepeatable as refusal:
        sets_up = _may_be_setting_up(tracer) or refusal.cause.code is Code.CHANGED_MEANWHILE
        recorder.cause = refusal.cause._replace(severity=Severity.PASSING if sets_up else Severity.HOST)
    except RecursionError:
        recorder.cause = Cause(Code.KEEPS_TOO_DEEP)
    except CaptureError as error:
        recorder.cause = Cause(Code.GRAPH_REFUSED, (str(error),), severity=Severity.EAGER)
    return None


def _may_be_setting_up(tracer: Tracer) -> bool:
    """A call that has changed what it read may do something else the next time."""
    return not changed_places(tracer).isdisjoint(tracer.access.first_read)


def _remarks(tracer: Tracer, cause: Cause | None, call: Call) -> list[Remark] | None:
    assert tracer.script is not None
    made = [item.remark for item in tracer.script.statements if isinstance(item, HostCall) and item.remark is not None]
    if cause is not None and tracer.survey.remarks_are_new is None:  # it is about what the call has left behind
        made.append(Remark(cause, tuple(filter(None, [cause.where or definition_of(call[0])]))))
    return None if tracer.survey.remarks_are_new is False else [*tracer.survey.remarks, *made]


def _surroundings() -> tuple[object, ...]:
    streams = [_torch.side_stream(device.ordinal) for device in runtime().cuda_devices[:1]]
    return *process_state(), streams, _torch.usable() and _torch.modes.state()


def _is_as_before(before: Sequence[object], now: Sequence[object]) -> bool:
    """Warp makes a device's stream when it is first asked for, which may be during the call."""
    return all(old == new or (old is None and isinstance(new, wp.Stream)) for old, new in zip(before, now, strict=True))


def _guard_warp(inputs: Inputs) -> None:
    """Guard the settings that Warp reads on the step's behalf."""
    constant = inputs.scope.constant
    inputs.learn(runtime().default_device, f"{constant(runtime())}.default_device", (), "Warp's default device")
    inputs.require(inputs.given(wp.config, constant(wp.config), "wp.config"), config_check(constant))


def _guard_filters(inputs: Inputs, recorder: Recorder, warned: Sequence[warning_hook.Given]) -> None:
    """These warnings come from work that a replay does not do again. The same filters would not show them again."""
    if shown := next(filter(warning_hook.is_always_shown, warned), None):
        recorder.refuse(Code.WARNS, shown.text, severity=Severity.PASSING)  # it may come from an import
    elif warned:
        filters, constant = warning_hook.users_filters(), inputs.scope.constant
        ref = inputs.new_ref(filters, f"{constant(warning_hook.users_filters)}()", (), "the warning filters")
        inputs.require(ref, f"{ref.name} != {constant(filters)}")


def _guard_torch(tracer: Tracer, recorder: Recorder, states: Mapping[bool, object]) -> None:
    """Guard torch's settings if the step has used torch. The check comes first, as a cause may depend on them too."""
    inputs, constant = tracer.inputs, tracer.inputs.scope.constant
    if states and (tracer.calls.asked_torch or (recorder.torch and recorder.torch.is_used)):
        state = states[of_libraries := _may_use_a_library(tracer, recorder)]
        ref = inputs.new_ref(state, f"{constant(_torch.modes.state)}({of_libraries})", (), "torch's modes or settings")
        ref.is_volatile = True  # a replay opens scopes around its host calls
        inputs.checks.insert(0, Check(ref, f"{ref.name} != {constant(state)}", (), None))
        if tracer.checks_before_cause is not None:
            tracer.checks_before_cause += 1


def _may_use_a_library(tracer: Tracer, recorder: Recorder) -> bool:
    if recorder.cause is not None or tracer.script is None or (recorder.torch and recorder.torch.bodies):
        return True
    if any("cudnn" in statement.name for statement in tracer.script.statements):  # it may only ask, and make no op
        return True
    calls = (statement for statement in tracer.script.statements if isinstance(statement, CallStatement))
    return any(call.effects.uses_library or call.effects.is_sealed or call.autograd.retains for call in calls)


def is_timed(device: wp.Device | None) -> bool:
    """Return True if the clock may have a say on this device. On the CPU it never has."""
    return device is not None and bool(device.is_cuda)


def _device_of(recorder: Recorder, statements: Sequence[Statement]) -> wp.Device | None:
    """The recorder knows only the device of the ops. Torch's calls are on its current one."""
    has_device_calls = any(type(statement) is DeviceCall for statement in statements)
    if recorder.pending.device is None and has_device_calls and _torch.uses_cuda():
        return wp.get_cuda_device(_torch.loaded().cuda.current_device())
    return recorder.pending.device


def _follows(recorder: Recorder, cause: Cause | None) -> bool | None:
    if cause and cause.severity is Severity.EAGER:
        return False
    ops = list(flatten(recorder.recording.top))
    launches = sum(op.primitive.patchable for op in ops)
    torch_ops = recorder.torch.count if recorder.torch else 0
    if not ops and not torch_ops:
        return None
    on_cuda = launches > 0 and ops[0].primitive.device.is_cuda  # on the CPU no graph holds a torch op
    return launches > 0 and torch_ops <= (_TORCH_OPS_PER_LAUNCH * launches if on_cuda else 0)


def _class_of(recorder: Recorder) -> CaptureClass:
    if any(not split.in_body and split.code not in _NOT_HOST_WORK for split in recorder.splits):
        return CaptureClass.HOST
    decides = any(op.bodies for op in recorder.recording.top) or any(loop.has_flag for loop in recorder.loops)
    return CaptureClass.BOUNDED if decides else CaptureClass.STATIC
