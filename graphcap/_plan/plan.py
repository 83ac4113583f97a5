"""The plan of a traced call: all that a replay does in place of the body, and the guard that allows it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._context.arena import Arena
from graphcap._context.options import Options
from graphcap._guards.guards import Guard, build_guard
from graphcap._guards.kinds import Kind
from graphcap._guards.paths import Check, Ref, leading_through
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import CONSOLE, Span, Spans
from graphcap._ir.ops import Op, flatten, issue_all
from graphcap._ir.statements import Role
from graphcap._lower.checks import Temporaries
from graphcap._lower.effects import Effects, build_effects, changed_places
from graphcap._lower.graph import Program
from graphcap._lower.pointers import first_with_a_stored_address
from graphcap._lower.results import Results
from graphcap._lower.staleness import readings_from, staleness_test
from graphcap._lower.steps import Compiler
from graphcap._plan.path import Path
from graphcap._plan.snapshots import Named, arrays_of
from graphcap._plan.tree import Tree
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.record.stand_ins import apart_from, copy_op
from graphcap._trace.takeover.vouched import Vouched
from graphcap._trace.tracer import Tracer
from graphcap._trace.variables.script import Script
from graphcap._warp import blocks, warp_types
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.runtime import current_stream, handle_of, runtime


class Numbers:
    """The bytes that a plan's graphs take from the guard."""

    def __init__(self, program: Program, start: int, count: int) -> None:
        self.packed, self._graphs = slice(start, start + count), program.graphs

    def update(self, found: list[Any]) -> None:
        for graph in self._graphs:
            graph.bind(found[self.packed])


class Plan:
    """Owns all that its graphs point at."""

    def __init__(
        self, program: Program, effects: Effects, arena: Arena, arrays: Sequence[Named], result: object
    ) -> None:
        self.program, self.apply, self.writes = program, effects.apply, effects.writes
        self.arena, self.arrays, self.result = arena, arrays, result
        self.extra_bytes = 0
        """What it holds beside the arena: its results, and torch's temporaries."""
        self.owned: list[object] = []
        self.stand_ins: list[tuple[wp.array, bool]] = []
        """For each changing tensor: its buffer, and whether the step writes it."""
        self.numbers: Numbers | None = None
        self.changing: Sequence[str] = ()
        """The paths of the numbers for which it serves any value."""
        self.vouched: Vouched = {}
        """The trusted calls that it leaves out."""
        self.path: Path | None = None
        """Its steps, if it has host work."""
        self.tree: Tree | None = None

    def launch(self, found: list[Any]) -> None:
        if not self.stand_ins:
            self.program.launch()
            return
        stream = handle_of(current_stream(self.program.device))
        pairs = list(zip([tensor.data_ptr() for tensor in found[-len(self.stand_ins) :]], self.stand_ins, strict=True))
        issue_all([copy_op(buffer, buffer.ptr, address) for address, (buffer, _) in pairs], stream)
        self.program.launch()
        issue_all([copy_op(buffer, address, buffer.ptr) for address, (buffer, written) in pairs if written], stream)


class Made(NamedTuple):
    guard: Guard
    plan: Plan
    found: list[Any]
    """What the guard would have returned for the recorded call."""
    copies_results: bool
    results: Sequence[Any] = ()
    """Those of the statements."""


def guard_for_cause(tracer: Tracer, frozen: bool) -> Guard:
    """While this holds, the step will meet the same cause, whichever arrays it is given."""
    checks = [] if frozen or tracer.inputs.is_full else tracer.inputs.checks[: tracer.checks_before_cause]
    checks = [check for check in checks if check.ref.kind not in (Kind.ARRAY, Kind.TENSOR)]
    return build_guard(tracer.inputs.scope, checks, (), changed_places(tracer))


def make_plan(
    tracer: Tracer,
    recorder: Recorder,
    ops: list[Op],
    result: object,
    options: Options,
    state: object,
    stays_frozen: Callable[[Sequence[str] | None], bool],
) -> Made:
    """Raises ``Unrepeatable`` if what the call left behind cannot be made again."""
    assert tracer.script is not None
    script, traced_checks = tracer.script, len(tracer.inputs.checks)
    has_host_work = any(statement.role is not Role.IDLE for statement in script.statements)
    if has_host_work:
        _check_host_work(tracer, recorder)
    inputs, variables, torch_ops = tracer.inputs, tracer.variables, recorder.torch
    if torch_ops and torch_ops.is_used and inputs.holds_tensors and _torch.casts.outlasts_the_call():
        _check_casts(tracer)
    device: wp.Device = recorder.pending.device or runtime().default_device
    stand_ins, escaped = recorder.stand_ins.items, recorder.arena.end_call()
    floating = {item.ref.label for item in stand_ins}
    arrays = [array for array in arrays_of(inputs) if array.label not in floating]
    known = Spans(array.span for array in arrays)
    if any(known.overlaps(item.span) for item in stand_ins):
        raise Unrepeatable(Code.SHARES_INPUT, ", ".join(floating))
    made: list[Span] = torch_ops.made if torch_ops else []
    constants = [_torch.tensors.span_of(tensor) for tensor in torch_ops.constants] if torch_ops else []
    buffers = [(item.buffer.ptr, item.buffer.ptr + item.buffer.size) for item in stand_ins]
    owned = Spans([*known.all(), *recorder.arena.spans(), *escaped, *made, *constants, *buffers, CONSOLE, (0, 4)])
    for op in flatten(ops):
        if not all(span[0] >= span[1] or owned.around(span) for span in op.primitive.spans(op)):
            raise Unrepeatable(Code.UNOWNED_MEMORY, op.primitive.name, where=op.where)

    if not all(span[0] >= span[1] or owned.around(span) for span in script.spans):
        raise Unrepeatable(Code.UNOWNED_MEMORY, "a host call")
    changed = changed_places(tracer)
    # An array whose memory has been released may be kept, and then points at what it would point at eagerly: junk.
    memory = (Spans([*known.all(), *recorder.arena.spans()]), Spans(escaped), made)
    results = Results(tracer.access, device, memory, stand_ins, options.outputs == "reuse")
    effects = build_effects(tracer, results, result, changed)
    if not results.kept >= set(escaped):
        raise Unrepeatable(Code.KEEPS_UNSEEN)

    _unplace_idle_arrays(tracer, [*ops, *recorder.sealed_ops], changed)
    _guard_modules(tracer, [*ops, *recorder.sealed_ops])
    inputs.require_distinct(tracer.access.written_owners())
    refs = [item.ref for item in stand_ins]
    if refs:
        test = inputs.scope.constant(apart_from(known, [item.buffer.size for item in stand_ins]))
        inputs.require(refs[0], f"not {test}({', '.join(ref.name for ref in refs)})", refs)
    are_counters = all(root.ref is not None and root.ref.place in changed for root in variables.roots)
    frozen = stays_frozen(None if has_host_work else effects.writes) and are_counters
    own = leading_through(changed, inputs.paths) if frozen else None
    checks = [check for check in inputs.checks if own is None or check.ref in own]
    assert tracer.joins is not None
    span = range(script.start, tracer.joins.cut[0] if tracer.joins.cut else len(script.statements))
    if has_host_work:
        checks = _checks_of_path(checks, script, span, traced_checks, tracer.joins.shared.unplaced)
    bound = {binding.variable for op in flatten(_ops_of_path(ops, script, span)) for binding in op.bindings}
    packed = [item.ref for at, item in enumerate(variables.packed) if item.ref and (at in bound or not has_host_work)]
    used = sorted({name for index in span for name in script.statements[index].inputs})
    readings = tracer.recall.readings() if has_host_work and tracer.recall is not None else {}
    wanted: list[Ref] = [
        *(() if tracer.joins.cut else effects.wanted),
        *packed,
        *map(script.refs.__getitem__, used),
        *(value for value in readings.values() if type(value) is Ref),
        *refs,
    ]
    touched = tracer.access.touched(changed)
    guard = build_guard(inputs.scope, checks, wanted, changed, touched)

    copies_results = bool(results.kept) and options.outputs == "fresh"
    schedules, path = options.schedule == "auto", None
    program_of = functools.partial(Program, device, streams=recorder.pending.streams, schedules=schedules)
    if has_host_work:
        path = Path(script.statements, span, variables.labels)
        path.guard, path.apply, path.escaping = guard, effects.apply, results.escaping
        path.readings = readings_from(readings, wanted)
        path.is_stale = staleness_test(inputs.scope, guard, checks, wanted)
        path.copies_results = copies_results
        path.ways = {span.stop: [tracer.joins.cut[1]]} if tracer.joins.cut else {}
        program = path.build(
            Compiler(inputs.scope, script.statements, wanted, variables.packed, schedules, device), ops, program_of
        )
        path.in_order = program.joined(operator.call) if recorder.arena.held or escaped else None
    else:
        program = program_of(ops, temporaries=Temporaries(Spans(made), results.kept))
    if copies_results and path is None and effects.apply is not None:
        effects = effects._replace(apply=program.joined(effects.apply))
    plan = Plan(program, effects, recorder.arena, arrays, results.model(result))
    plan.path, plan.changing, plan.vouched = path, variables.changing, tracer.trusted.calls
    if packed and path is None:
        plan.numbers = Numbers(program, len(effects.wanted), len(packed))
    if stand_ins:
        plan.stand_ins = list(zip((item.buffer for item in stand_ins), recorder.stand_ins.written(ops), strict=True))
    tensors = [ref.value for ref in inputs.known.values() if ref.kind is Kind.TENSOR and ref.label not in floating]
    tensors = tensors if inputs.holds_tensors else []
    plan.owned = [inputs.scope.names, state, [_torch.tensors.storage_of(tensor) for tensor in tensors]]
    if torch_ops:
        plan.owned += [torch_ops.constants, torch_ops.pool]
    if (label := tracer.access.changed_by_others()) is not None:  # last, as all of the above takes a while
        raise Unrepeatable(Code.CHANGED_MEANWHILE, label)
    plan.extra_bytes = sum(end - start for start, end in (*escaped, *Spans(made).all()))
    return Made(
        guard, plan, [ref.value for ref in (effects.wanted if path else wanted)], copies_results, script.results()
    )


def _unplace_idle_arrays(tracer: Tracer, ops: Sequence[Op], changed: set[Any]) -> None:
    """A step may look at last call's array, say for its size, and put a new one in its place."""
    inputs, script = tracer.inputs, tracer.script
    assert script is not None
    older = [ref for ref in inputs.known.values() if type(ref.value) is wp.array and ref.value.grad is None]
    unseen = [ref for ref in older if id(ref.value) not in inputs.handed_on and ref.name not in script.refs]
    if replaced := leading_through(changed, unseen).intersection(unseen):
        used = Spans([*script.spans, *(span for op in flatten(ops) for span in op.primitive.spans(op))])
        inputs.unplace(idle := [ref for ref in replaced if not used.overlaps(blocks.span_of(ref.value))])
        assert tracer.joins is not None
        tracer.joins.shared.unplaced.update(ref.label for ref in idle)


def _check_casts(tracer: Tracer) -> None:
    """Ops alone do not show which of their operands are autocast's cached copies of weights. Statements do."""
    if any(ref.kind is Kind.TENSOR and _torch.tensors.needs_grad(ref.value) for ref in tracer.inputs.known.values()):
        raise Unrepeatable(Code.TORCH_AUTOGRAD, "autocast's cache")


def _check_host_work(tracer: Tracer, recorder: Recorder) -> None:
    access, inputs, script = tracer.access, tracer.inputs, tracer.script
    assert script is not None
    shares_lists = any(id(items) in inputs.known for items in access.drawn_from)
    if shares_lists or not access.written.keys().isdisjoint(access.drawn_from_places):
        raise Unrepeatable(Code.ADVANCES_ITERATOR)
    drawn_from = inputs.scope.constant({id(items): items for items in access.drawn_from})
    for ref in [ref for ref in inputs.known.values() if type(ref.value) is list] if access.drawn_from else ():
        inputs.require(ref, f"id({ref.name}) in {drawn_from}")
    if stuck := first_with_a_stored_address(script.statements, recorder.recording.top, access.pointers):
        raise Unrepeatable(Code.STORES_ADDRESS, where=stuck.where)
    if script.uses_numpy:  # whose callback for errors is Python that no tracer sees
        if np.geterrcall() is not None:
            raise Unrepeatable(Code.USES_OBJECT, "callback", "of np.seterrcall")
        inputs.learn(None, f"{inputs.scope.constant(np.geterrcall)}()", (), "np.geterrcall()").is_live = True
    if tracer.takeover.shows_frames and tracer.joins is not None and tracer.joins.any:
        raise Unrepeatable(Code.READS_STATE, "a frame", "f_locals")


def _checks_of_path(checks: list[Check], script: Script, span: range, traced: int, unplaced: set[str]) -> list[Check]:
    """The plan's first path has checked what comes before, and the path that this one joins checks what comes after.

    ``traced``: how many checks the trace had when it ended. The one of torch's state has been put before all others.
    """
    first = script.shared_checks or 0
    last = script.statements[span.stop].checks if span.stop < len(script.statements) else traced
    return [
        check
        for at, check in enumerate(checks)
        if first <= at <= last
        or at >= traced
        or not at
        or (at < first and (check.ref.varies or check.ref.label in unplaced))
    ]


def _ops_of_path(ops: list[Op], script: Script, span: range) -> list[Op]:
    first = script.statements[span.start].ops if span.start else 0
    return ops[first : script.statements[span.stop].ops if span.stop < len(script.statements) else None]


def _guard_modules(tracer: Tracer, ops: Sequence[Op]) -> None:
    inputs, constant = tracer.inputs, tracer.inputs.scope.constant
    primitives = [op.primitive for op in flatten(ops) if isinstance(op.primitive, Kernel)]
    for module, block_dim in {primitive.kernel.module: primitive.block_dim for primitive in primitives}.items():
        seen, unchanged = warp_types.module_watch(module, block_dim)
        ref = inputs.given(module, constant(module), f"the kernel module {module.name}")
        revised = f"{ref.name}.{warp_types.MODULE_REVISION} is not {constant(seen)}[0]"
        inputs.require(ref, f"{revised} and not {constant(unchanged)}()")
