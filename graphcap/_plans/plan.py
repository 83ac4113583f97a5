"""The plan of a traced call: all that a replay does in place of the body, and the guard that allows it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._context.arena import Arena
from graphcap._context.caller import line_of
from graphcap._context.options import Options
from graphcap._graphs.graph import Program
from graphcap._guards.guards import Guard, build_guard
from graphcap._guards.kinds import Kind
from graphcap._guards.paths import Check, Ref, leading_through
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Cause, Code, Unrepeatable
from graphcap._ir.footprints import CONSOLE, Span, Spans
from graphcap._ir.ops import Op, flatten, issue_all
from graphcap._ops.kernels import Kernel
from graphcap._plans.effects import Effects, build_effects, changed_places
from graphcap._plans.results import Results
from graphcap._plans.snapshots import Named, arrays_of
from graphcap._record.recorder import Recorder
from graphcap._record.stand_ins import apart_from, copy_op
from graphcap._trace.tracer import Tracer
from graphcap._variables.variables import Variables
from graphcap._warp import warp_types
from graphcap._warp.runtime import current_stream, handle_of, runtime


class Numbers:
    """What a plan does about the numbers that change between its calls."""

    def __init__(self, program: Program, start: int, variables: Variables, checks: Sequence[Check]) -> None:
        """From ``start`` on, the guard finds the changing numbers and then the bytes for the bindings."""
        changing, middle = variables.changing, start + len(variables.changing)
        self._read, self.packed = slice(start, middle), slice(middle, middle + len(variables.packed))
        self._graphs = program.graphs if variables.packed else ()
        self._last = [ref.value for ref in changing]
        where = next((line_of(check.position) for check in checks if check.ref in changing and check.position), None)
        self.cause = Cause(Code.NUMBERS_CHANGE, tuple(ref.label for ref in changing), where)

    def update(self, found: list[Any]) -> bool:
        """Patch the graphs for this call. True if its numbers are not the last call's."""
        for graph in self._graphs:
            graph.bind(found[self.packed])
        before, self._last = self._last, found[self._read]
        return before != self._last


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
    stays_frozen: Callable[[Sequence[str]], bool],
) -> Made:
    """Raises ``Unrepeatable`` if what the call left behind cannot be made again."""
    inputs, variables, torch_ops = tracer.inputs, tracer.variables, recorder.torch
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

    changed = changed_places(tracer)
    memory = (known, Spans(escaped), made)
    results = Results(tracer.access, device, memory, stand_ins, options.outputs == "reuse")
    effects = build_effects(tracer, results, result, changed)
    if not results.kept >= set(escaped):
        raise Unrepeatable(Code.KEEPS_UNSEEN)

    _guard_modules(tracer, ops)
    inputs.require_distinct(tracer.access.written_owners())
    refs = [item.ref for item in stand_ins]
    if refs:
        test = inputs.scope.constant(apart_from(known, [item.buffer.size for item in stand_ins]))
        inputs.require(refs[0], f"not {test}({', '.join(ref.name for ref in refs)})", refs)
    frozen = stays_frozen(effects.writes) and not variables.roots
    own = leading_through(changed, inputs.paths) if frozen else None
    checks = [check for check in inputs.checks if own is None or check.ref in own]
    wanted: list[Ref] = [*effects.wanted, *variables.changing, *variables.packed, *refs]
    guard = build_guard(
        inputs.scope,
        checks,
        wanted,
        changed,
        tracer.access.touched(changed) | {id(vars(ref.value)) for ref, _ in tracer.calls.structs.values()},
    )

    program = Program(device, ops, recorder.pending.streams, options.schedule == "auto")
    plan = Plan(
        program, effects, recorder.arena, arrays, results.model(result) if variables.result is None else MISSING
    )
    if variables.changing or variables.packed:
        plan.numbers = Numbers(program, len(effects.wanted), variables, checks)
    if stand_ins:
        plan.stand_ins = list(zip((item.buffer for item in stand_ins), recorder.stand_ins.written(ops), strict=True))
    tensors = [ref.value for ref in inputs.known.values() if ref.kind is Kind.TENSOR and ref.label not in floating]
    plan.owned = [inputs.scope.names, state, [_torch.tensors.storage_of(tensor) for tensor in tensors]]
    if torch_ops:
        plan.owned += [torch_ops.constants, torch_ops.pool]
    if (label := tracer.access.changed_by_others()) is not None:  # last, as all of the above takes a while
        raise Unrepeatable(Code.CHANGED_MEANWHILE, label)
    plan.extra_bytes = sum(end - start for start, end in (*escaped, *Spans(made).all()))
    return Made(guard, plan, [ref.value for ref in wanted], bool(results.kept) and options.outputs == "fresh")


def _guard_modules(tracer: Tracer, ops: Sequence[Op]) -> None:
    inputs, constant = tracer.inputs, tracer.inputs.scope.constant
    primitives = [op.primitive for op in flatten(ops) if isinstance(op.primitive, Kernel)]
    for module, block_dim in {primitive.kernel.module: primitive.block_dim for primitive in primitives}.items():
        seen, unchanged = warp_types.module_watch(module, block_dim)
        ref = inputs.given(module, constant(module), f"the kernel module {module.name}")
        revised = f"{ref.name}.{warp_types.MODULE_REVISION} is not {constant(seen)}[0]"
        inputs.require(ref, f"{revised} and not {constant(unchanged)}()")
