"""A capture: the body runs once, traced and recorded, and leaves a guard with a plan or with the cause against one."""

import functools
import gc
from collections.abc import Callable, Mapping, Sequence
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
from graphcap._ir.causes import Cause, Code, Severity, Unrepeatable
from graphcap._ir.hints import Hints
from graphcap._ir.listener import Call
from graphcap._ir.ops import flatten
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import CallStatement, DeviceCall, HostCall
from graphcap._lower.effects import changed_places
from graphcap._lower.guarding import guard_for_cause
from graphcap._lower.lower import Lowered, StaysFrozen, lower
from graphcap._lower.path import Path
from graphcap._plan.feedback import Feedback
from graphcap._plan.plan import Plan
from graphcap._trace.record.recorder import Recorder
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


def capture_call(
    recorder: Recorder,
    call: Call,
    options: Options,
    feedback: Feedback,
    stays_frozen: StaysFrozen,
    resumed: Resumed | None = None,
) -> tuple[Trace, object]:
    """Return the trace and the call's result. Its work is done once, whatever happens. The recorder holds ``claim``."""
    hints = feedback.hints if resumed is None else resumed.plan.hints
    join_table = JoinTable({}, {}, {}, set(), {}) if resumed is None else resumed.plan.join_table
    tracer = _new_tracer(recorder, options, feedback, hints, join_table, resumed)
    with Undoing(tracer.release, recorder.end):
        result, before = _run_traced(tracer, recorder, call, hints)
        lowered = _lower_and_launch(
            tracer, recorder, functools.partial(lower, tracer, recorder, result, options, stays_frozen, before)
        )
        path = lowered and lowered.path
        guard = path.guard if path else guard_for_cause(tracer, stays_frozen(None))
        cause, remarks = recorder.cause, None if path else _remarks(tracer, recorder.cause, call)
        # An op is no statement if its operand came from code that is not traced, as it may while a cache is filled.
        may_pass = cause is not None and cause.code is Code.TORCH_OP and _may_be_setting_up(tracer)
        if (feedback.learn(tracer, recorder, guard) or may_pass) and cause is not None:
            cause = cause._replace(severity=Severity.PASSING)
        results = tracer.script.results() if tracer.script else []
    if lowered is not None and lowered.path.effects.copies_arrays and lowered.path.apply is not None:
        result = lowered.path.apply(lowered.found, True, results)  # the arrays that the call made stay with the graph
    plan = Plan(path, join_table, hints) if path and resumed is None else None
    findings = recorder.splits, recorder.loops, _device_of(recorder, path), _class_of(recorder), _follows(recorder)
    return Trace(guard, path, plan, cause, *findings, remarks, tracer.trusted.calls), result


def _new_tracer(
    recorder: Recorder, options: Options, feedback: Feedback, hints: Hints, table: JoinTable, resumed: Resumed | None
) -> Tracer:
    labels, log, number = (
        (feedback.counters.labels, None, 0)
        if resumed is None
        else (resumed.plan.labels, resumed.log, len(resumed.plan.paths))
    )
    host = Host(recorder, hints, log, table, number, feedback.wants_survey)
    tracer = Tracer(options.ignore, frozenset(labels), host, options.trust)
    if resumed is not None:
        recorder.pending.launched_before, recorder.pending.is_held_back = resumed.log.launched, True
        tracer.trusted.before = resumed.plan.trusted_calls
    return tracer


def _run_traced(tracer: Tracer, recorder: Recorder, call: Call, hints: Hints) -> tuple[object, object]:
    """Run the body, and guard the settings that it ran under. Return its result, and those settings."""
    torch_states = {whole: _torch.modes.state(whole) for whole in (False, True)} if _torch.usable() else {}
    _guard_warp(tracer.inputs)
    recorder.tracer, recorder.skips = tracer, hints.skips
    recorder.open(records_torch=True)
    if recorder.torch is not None:
        recorder.torch.statements = DispatchedOps(tracer.planner)
    before = _surroundings()
    with warning_hook.listening(warned := list[warning_hook.Given]()):
        result = tracer.trace(call)
    _guard_filters(tracer.inputs, recorder, warned)
    if tracer.script is not None and tracer.joins is not None:
        tracer.script.end()
        tracer.joins.end()
    is_recorded = recorder.cause is None or recorder.cause.severity < Severity.EAGER  # or its mode has been left
    if is_recorded and not _is_as_before(before, _surroundings()):
        recorder.refuse(Code.LEAVES_SETTINGS)
    if recorder.cause is None and any(op.primitive.is_torch for op in recorder.recording.top):
        recorder.refuse(Code.TORCH_OP, "in the body of a skip that always runs")
    _guard_torch(tracer, recorder, torch_states)
    return result, before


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

    with pending.lock:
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


def _device_of(recorder: Recorder, path: Path | None) -> wp.Device | None:
    """The recorder knows only the device of the ops. Torch's calls are on its current one."""
    has_device_calls = path is not None and any(type(statement) is DeviceCall for statement in path.statements)
    if recorder.pending.device is None and has_device_calls and _torch.uses_cuda():
        return wp.get_cuda_device(_torch.loaded().cuda.current_device())
    return recorder.pending.device


def _follows(recorder: Recorder) -> bool | None:
    if recorder.cause and recorder.cause.severity is Severity.EAGER:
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
