"""A capture: the body runs once, traced and recorded, and leaves a guard with a plan or with the cause against one."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._context.options import Options
from graphcap._context.scopes import CaptureClass
from graphcap._cpython.interrupts import Undoing
from graphcap._guards.guards import Guard
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import Check, Ref
from graphcap._ir.causes import Cause, Code, Severity, Unrepeatable
from graphcap._ir.listener import Call
from graphcap._ir.ops import flatten
from graphcap._plans.effects import changed_places
from graphcap._plans.plan import Made, Plan, guard_for_cause, make_plan
from graphcap._record.recorder import Recorder
from graphcap._trace.tracer import Tracer
from graphcap._warp.config import config_check
from graphcap._warp.runtime import process_state, runtime
from graphcap.errors import CaptureError

StaysFrozen = Callable[[Sequence[str] | None], bool]

_TORCH_OPS_PER_LAUNCH = 1
"""Hearing a torch op costs about what recording a launch saves, so a step with more gains nothing by following."""
_ABOUT_STAND_INS = (Code.SHARES_INPUT, Code.UNOWNED_MEMORY, Code.KEEPS_FOREIGN_MEMORY)
_NOT_HOST_WORK = (Code.TORCH_OP, Code.TORCH_ON_CPU, Code.TORCH_UNCAPTURABLE)


class Changes:
    """What an instance's earlier calls have shown to change, which its next capture allows for."""

    def __init__(self) -> None:
        self.numbers: set[str] = set()
        """The paths of the numbers that captures treat as variables."""
        self._floating: set[str] = set()
        self.fixed: set[str] = set()
        """The paths of tensors for which a stand-in has not worked."""
        self._addresses: dict[str, int] = {}
        self._warm_up: dict[int, weakref.ref[Any]] = {}

    def note_warm_up(self, call: Call) -> None:
        tensors = [value for value in (*call[1], *call[2].values()) if kind_of(value) is Kind.TENSOR]
        self._warm_up = {t.data_ptr(): weakref.ref(t) for t in tensors if _torch.tensors.is_ordinary(t)}

    def moves(self, ref: Ref, call: Call, last_was_in_vain: bool) -> bool:
        """Whether a tensor is expected at a new address next time.

        It is if it has moved since a capture that never hit, or if it is an argument that the warm-up call did not get.
        """
        tensor, label = ref.value, ref.label
        address, before = tensor.data_ptr(), self._addresses.get(label)
        self._addresses[label] = address
        if before not in (None, address) and last_was_in_vain:
            self._floating.add(label)
        elif before is None and any(tensor is value for value in (*call[1], *call[2].values())):
            earlier = self._warm_up.get(address)
            # At the same address there is either the same memory, or a new tensor in a block that torch has reused.
            if earlier is None or (earlier() is not tensor and not _torch.tensors.is_view(tensor)):
                self._floating.add(label)
        return label in self._floating and label not in self.fixed


class Trace(NamedTuple):
    """What a capture has found out about one state of the step."""

    guard: Guard
    plan: Plan | None
    cause: Cause | None
    """Why there is no plan."""
    splits: Sequence[Cause]
    loops: Sequence[Any]
    device: wp.Device | None
    capture_class: CaptureClass
    follows: bool | None
    """Whether following would gain anything. None if the call had no device work to tell by."""


def capture_call(
    recorder: Recorder,
    call: Call,
    options: Options,
    changes: Changes,
    last_was_in_vain: bool,
    stays_frozen: StaysFrozen,
) -> tuple[Trace, object]:
    """The trace and the call's result. Its work is done once, whatever happens. The recorder holds ``claim``."""
    stand_ins, made = recorder.stand_ins, None
    stand_ins.is_on = True
    tracer = Tracer(
        options.ignore, lambda ref: changes.moves(ref, call, last_was_in_vain) and stand_ins.offer(ref), changes.numbers
    )
    with Undoing(tracer.release, recorder.end):
        torch_state = _torch.usable() and _torch.modes.state()
        _guard_warp(tracer.inputs)
        recorder.open(records_torch=True)
        before = _surroundings()
        result = tracer.trace(call)
        if not _is_as_before(before, _surroundings()):
            recorder.refuse(Code.LEAVES_SETTINGS)
        _guard_torch(tracer, recorder, torch_state)
        if recorder.cause is None:
            gc.collect(0)  # temporaries in cycles must not look as if the step had kept them
            with recorder.pending.lock:
                made = recorder.unrecorded(_plan_and_launch, tracer, recorder, result, options, before, stays_frozen)
        guard = guard_for_cause(tracer, stays_frozen(None)) if made is None else made.guard
    if made is not None and made.copies_results and made.plan.apply is not None:
        result = made.plan.apply(made.found, True)
    cause = recorder.cause
    if cause is not None and stand_ins.items and (stand_ins.conflicted or cause.code in _ABOUT_STAND_INS):
        changes.fixed.update(item.ref.label for item in stand_ins.items)
        cause = cause._replace(severity=Severity.PASSING)  # so try again, with the tensors in place
    findings = recorder.splits, recorder.loops, recorder.pending.device, _class_of(recorder), _follows(recorder)
    return Trace(guard, made.plan if made else None, cause, *findings), result


def _surroundings() -> tuple[object, ...]:
    return *process_state(), _torch.usable() and _torch.modes.state()


def _is_as_before(before: Sequence[object], now: Sequence[object]) -> bool:
    """Warp makes a device's stream when it is first asked for, which may be during the call."""
    return all(old == new or (old is None and isinstance(new, wp.Stream)) for old, new in zip(before, now, strict=True))


def _guard_warp(inputs: Inputs) -> None:
    """What Warp reads on the step's behalf."""
    constant = inputs.scope.constant
    inputs.learn(runtime().default_device, f"{constant(runtime())}.default_device", (), "Warp's default device")
    inputs.require(inputs.given(wp.config, constant(wp.config), "wp.config"), config_check(constant))


def _guard_torch(tracer: Tracer, recorder: Recorder, torch_state: object) -> None:
    """The same for torch, if the step has used it. The check comes first, as a cause may depend on it too."""
    inputs, constant = tracer.inputs, tracer.inputs.scope.constant
    if torch_state and (tracer.calls.asked_torch or (recorder.torch and recorder.torch.is_used)):
        ref = inputs.path(torch_state, f"{constant(_torch.modes.state)}()", (), "torch's modes or settings")
        inputs.checks.insert(0, Check(ref, f"{ref.name} != {constant(torch_state)}", (), None))
        if tracer.checks_before_cause is not None:
            tracer.checks_before_cause += 1


def _plan_and_launch(
    tracer: Tracer, recorder: Recorder, result: object, options: Options, state: object, stays_frozen: StaysFrozen
) -> Made | None:
    pending, made = recorder.pending, None
    try:
        made = make_plan(tracer, recorder, list(recorder.recording.top), result, options, state, stays_frozen)
    except Unrepeatable as refusal:
        # A call that has changed what it read may only have been setting something up.
        sets_up = not changed_places(tracer).isdisjoint(tracer.access.first_read)
        sets_up |= refusal.cause.code is Code.CHANGED_MEANWHILE
        recorder.cause = refusal.cause._replace(severity=Severity.PASSING if sets_up else Severity.HOST)
    except RecursionError:
        recorder.cause = Cause(Code.KEEPS_TOO_DEEP)
    except CaptureError as error:
        recorder.cause = Cause(Code.GRAPH_REFUSED, (str(error),), severity=Severity.EAGER)
    finally:
        if made is None or pending.done:  # another thread's work, or a free by the collector, has made some ops run
            recorder.recording.top += recorder.stand_ins.give_up()
            pending.run()  # while the frames still hold the call's results
        else:
            pending.take()
            recorder.stand_ins.is_on = False
            made.plan.launch(made.found)
    return made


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
