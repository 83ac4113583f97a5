"""A capture: the body runs once, traced and recorded, and leaves a guard with a plan or with the cause against one."""

import functools
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._context.caller import definition_of
from graphcap._context.options import Options
from graphcap._context.scopes import CaptureClass
from graphcap._cpython import warning_hook
from graphcap._cpython.interrupts import Undoing
from graphcap._guards import places
from graphcap._guards.guards import Guard
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import Check, Ref
from graphcap._ir.causes import Cause, Code, Severity, Unrepeatable
from graphcap._ir.listener import Call
from graphcap._ir.ops import flatten
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import Method
from graphcap._lower.effects import changed_places
from graphcap._plan.path import Path
from graphcap._plan.plan import Made, Plan, guard_for_cause, make_plan
from graphcap._plan.tree import Tree
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.takeover.counts import counts_of_loop
from graphcap._trace.takeover.joins import Meetings
from graphcap._trace.takeover.vouched import Vouched, merged
from graphcap._trace.tracer import Host, Tracer
from graphcap._trace.variables.log import Log
from graphcap._warp.config import config_check
from graphcap._warp.runtime import process_state, runtime
from graphcap.errors import CaptureError

StaysFrozen = Callable[[Sequence[str] | None], bool]

_TORCH_OPS_PER_LAUNCH = 1
"""Hearing a torch op costs about what recording a launch saves, so a step with more gains nothing by following."""
_ABOUT_STAND_INS = (Code.SHARES_INPUT, Code.UNOWNED_MEMORY, Code.KEEPS_FOREIGN_MEMORY)
_SPARED_BY_CALLS = (
    *(Code.TORCH_ON_CPU, Code.TORCH_UNCAPTURABLE, Code.TORCH_READS_BACK, Code.TORCH_DRAWS, Code.TORCH_ALLOCATOR),
    *(
        Code.MIXES_TORCH,
        Code.CALLS_LIBRARY,
        Code.READS_NUMPY,
        Code.READS_ARRAY,
        Code.UPLOADS,
        Code.WAITS,
        Code.USES_RESULT,
    ),
    *(Code.KEEPS_ODD_TENSOR, Code.RECORDS_EVENT, Code.GIVES_FOREIGN_ARRAY, Code.TORCH_OP, Code.TORCH_AUTOGRAD),
    *(Code.READS_STATE, Code.SETS_STATE, Code.WARNS),
)
"""Causes that may not arise once each call of torch and NumPy is a statement."""
_NOT_HOST_WORK = (Code.TORCH_OP, Code.TORCH_ON_CPU, Code.TORCH_UNCAPTURABLE)


class Changes:
    """What an instance's earlier calls have shown to change, which its next capture allows for."""

    def __init__(self) -> None:
        self.numbers: set[str] = set()
        """The paths of the numbers that captures treat as variables."""
        self.method = Method()
        self._floating: set[str] = set()
        self.fixed: set[str] = set()
        """The paths of tensors for which a stand-in has not worked."""
        self.surveyed: object = None
        """The first cause of the last trace that had one."""
        self._addresses: dict[str, int] = {}
        self.moved: Counter[str] = Counter()
        """By path: how often a capture in vain was followed by one that met the tensor at another address."""
        self._warm_up: dict[int, weakref.ref[Any]] = {}

    def note_loop(self, old: Path, new: Path) -> None:
        position, places = counts_of_loop(old.statements, new.statements, new.span.start)
        if places:
            counts = self.method.counts
            self.method = self.method._replace(counts={**counts, position: places.union(counts.get(position, ()))})

    def keeps_moving(self, floating: Container[str]) -> bool:
        """Whether a tensor does, for which nothing stands in."""
        return any(times > 1 and label not in floating for label, times in self.moved.items())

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
            self.moved[label] += 1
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
    remarks: Sequence[Remark] | None = None
    """All of its causes and host calls, if it has a cause. None if an earlier trace has listed them."""
    vouched: Vouched | None = None


def capture_call(
    recorder: Recorder,
    call: Call,
    options: Options,
    changes: Changes,
    last_was_in_vain: bool,
    stays_frozen: StaysFrozen,
    resumed: tuple[Tree, Log] | None = None,
) -> tuple[Trace, object]:
    """The trace and the call's result. Its work is done once, whatever happens. The recorder holds ``claim``.

    ``resumed``: the tree that a replay of this call has left, and what it had done by then.
    """
    tree, log = resumed or (None, None)
    labels, method = (changes.numbers, changes.method) if tree is None else (tree.labels, tree.method)
    meetings, by_calls = Meetings({}, {}, {}, set()) if tree is None else tree.meetings, method.by_calls
    stand_ins, made = recorder.stand_ins, None
    stand_ins.is_on = not by_calls
    if log is not None:
        recorder.pending.launched_before, recorder.pending.is_held_back = log.launched, True

    def floats(ref: Ref) -> bool:
        return tree is None and changes.moves(ref, call, last_was_in_vain) and stand_ins.offer(ref)

    def surveys(cause: Cause) -> bool:
        """Not if the next trace will be by calls, or if the last survey began in the same way."""
        beginning = cause.code, cause.where, by_calls
        is_repeated, changes.surveyed = changes.surveyed == beginning, beginning
        uses_torch = recorder.torch is not None and recorder.torch.is_used
        return not is_repeated and (by_calls or not uses_torch or not _is_spared_by_calls(cause))

    tracer: Tracer = Tracer(
        options.ignore,
        floats,
        frozenset(labels),
        Host(recorder, method, log, meetings, len(tree.paths) if tree else 0, surveys),
        options.trust,
    )
    tracer.trusted.before = {} if tree is None else tree.vouched
    with Undoing(tracer.release, recorder.end):
        torch_state = _torch.usable() and _torch.modes.state()
        _guard_warp(tracer.inputs)
        recorder.tracer = tracer
        recorder.open(records_torch=True)
        if recorder.torch is not None:
            recorder.torch.records = not by_calls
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
        _guard_torch(tracer, recorder, torch_state)
        if recorder.cause is None:
            gc.collect(0)  # temporaries in cycles must not look as if the step had kept them
            make = functools.partial(
                make_plan, tracer, recorder, list(recorder.recording.top), result, options, before, stays_frozen
            )
            with recorder.pending.lock:
                made = recorder.unrecorded(_plan_and_launch, tracer, recorder, make)
        guard = guard_for_cause(tracer, stays_frozen(None)) if made is None else made.guard
        wants_calls = False
        may_fix_sizes = tracer.planner.has_sized and not method.fixes_sizes
        changes.numbers.update(_fed_back(tracer))
        if (better := tracer.planner.better) != method:
            changes.method = better
            changes.numbers.update(at for places in better.counts.values() for at in places if type(at) is str)
        if made is not None and made.plan.path is not None and tracer.joins is not None:
            made.plan.path.points = tracer.joins.points
        remarks = _remarks(tracer, recorder.cause, call) if made is None else None
    if made is not None and made.copies_results and made.plan.apply is not None:
        result = made.plan.apply(made.found, True, made.results)
    if made is not None and made.plan.path is not None and tree is None:
        made.plan.tree = Tree(made.plan.program.device, meetings, method)
        made.plan.tree.add(made.plan.path)
    if made is not None and (whole := tree or made.plan.tree) is not None:
        whole.vouched = merged(whole.vouched, made.plan.vouched)
    cause = recorder.cause
    if cause is not None and stand_ins.items and (stand_ins.conflicted or cause.code in _ABOUT_STAND_INS):
        changes.fixed.update(item.ref.label for item in stand_ins.items)
        cause = cause._replace(severity=Severity.PASSING)  # so try again, with the tensors in place
    elif cause is not None and _began_on_the_cpu(cause, recorder) and not method.is_on_gpu:
        changes.method, cause = changes.method._replace(is_on_gpu=True), cause._replace(severity=Severity.PASSING)
    elif cause is not None and may_fix_sizes and _is_spared_by_calls(cause):
        changes.method, cause = changes.method._replace(fixes_sizes=True), cause._replace(severity=Severity.PASSING)
    elif cause is not None and wants_calls and not by_calls and _is_spared_by_calls(cause):
        changes.method, cause = changes.method._replace(by_calls=True), cause._replace(severity=Severity.PASSING)
    elif cause is None and changes.keeps_moving({item.ref.label for item in stand_ins.items}):
        changes.method = changes.method._replace(by_calls=True)  # statements take a tensor at any address
    findings = recorder.splits, recorder.loops, recorder.pending.device, _class_of(recorder), _follows(recorder)
    return Trace(guard, made.plan if made else None, cause, *findings, remarks, tracer.trusted.calls), result


def _remarks(tracer: Tracer, cause: Cause | None, call: Call) -> list[Remark] | None:
    assert tracer.script is not None
    made = [statement.remark for statement in tracer.script.statements if statement.remark is not None]
    if cause is not None and tracer.survey.remarks_are_new is None:  # it is about what the call has left behind
        made.append(Remark(cause, tuple(filter(None, [cause.where or definition_of(call[0])]))))
    return None if tracer.survey.remarks_are_new is False else [*tracer.survey.remarks, *made]


def _is_spared_by_calls(cause: Cause) -> bool:
    """Only the first cause counts, as the later ones may follow from it."""
    if cause.earlier is not None:
        return _is_spared_by_calls(cause.earlier)
    return cause.code in _SPARED_BY_CALLS and not cause.in_body


def _began_on_the_cpu(cause: Cause, recorder: Recorder) -> bool:
    device = recorder.pending.device
    return (cause.earlier or cause).code is Code.SECOND_DEVICE and device is not None and bool(device.is_cpu)


def _fed_back(tracer: Tracer) -> list[str]:
    """The paths of numbers that the call has read, and then replaced with a result of its host work."""
    access, live = tracer.access, tracer.variables.live
    read = (place for identity, place in access.written.items() if identity in access.first_read)
    late = (place for place in read if (now := live.get(id(places.get(place.holder, place.key)))) and now.ref is None)
    return [access.source_of(place)[2] for place in late]


def _surroundings() -> tuple[object, ...]:
    streams = [_torch.side_stream(device.ordinal) for device in runtime().cuda_devices[:1]]
    return *process_state(), streams, _torch.usable() and _torch.modes.state()


def _is_as_before(before: Sequence[object], now: Sequence[object]) -> bool:
    """Warp makes a device's stream when it is first asked for, which may be during the call."""
    return all(old == new or (old is None and isinstance(new, wp.Stream)) for old, new in zip(before, now, strict=True))


def _guard_warp(inputs: Inputs) -> None:
    """What Warp reads on the step's behalf."""
    constant = inputs.scope.constant
    inputs.learn(runtime().default_device, f"{constant(runtime())}.default_device", (), "Warp's default device")
    inputs.require(inputs.given(wp.config, constant(wp.config), "wp.config"), config_check(constant))


def _guard_filters(inputs: Inputs, recorder: Recorder, warned: Sequence[warning_hook.Given]) -> None:
    """These warnings come from work that a replay does not do again. The same filters would not show them again."""
    if shown := next(filter(warning_hook.is_always_shown, warned), None):
        recorder.refuse(Code.WARNS, shown.text, severity=Severity.PASSING)  # it may come from an import
    elif warned:
        filters, constant = warning_hook.users_filters(), inputs.scope.constant
        ref = inputs.path(filters, f"{constant(warning_hook.users_filters)}()", (), "the warning filters")
        inputs.require(ref, f"{ref.name} != {constant(filters)}")


def _guard_torch(tracer: Tracer, recorder: Recorder, torch_state: object) -> None:
    """The same for torch, if the step has used it. The check comes first, as a cause may depend on it too."""
    inputs, constant = tracer.inputs, tracer.inputs.scope.constant
    if torch_state and (tracer.calls.asked_torch or (recorder.torch and recorder.torch.is_used)):
        ref = inputs.path(torch_state, f"{constant(_torch.modes.state)}()", (), "torch's modes or settings")
        inputs.checks.insert(0, Check(ref, f"{ref.name} != {constant(torch_state)}", (), None))
        if tracer.checks_before_cause is not None:
            tracer.checks_before_cause += 1


def _plan_and_launch(tracer: Tracer, recorder: Recorder, make: Callable[[], Made]) -> Made | None:
    pending, made = recorder.pending, None
    try:
        made = make() if recorder.cause is None else None  # a signal handler may have launched at the last moment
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
        if made is None or made.plan.path is not None or pending.done:  # or a free has made some ops run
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
