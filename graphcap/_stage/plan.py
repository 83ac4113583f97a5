"""What a watched call leaves: a guard, and the means to replay the call or the reason why there are none."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphcap._backend import kernels, torch_state, warp_api
from graphcap._backend.footprint import Span
from graphcap._backend.gate import site_of
from graphcap._backend.operands import CONSOLE
from graphcap._backend.ops import Copy, Op, flatten
from graphcap._backend.runtime import Device, handle_of, runtime
from graphcap._graphs import follow
from graphcap._graphs.program import Program
from graphcap._memory.spans import Spans
from graphcap._observe.effects import Effects, build_effects, changed_places
from graphcap._observe.guards import Guard, build_guard
from graphcap._observe.kinds import Kind
from graphcap._observe.paths import Ref
from graphcap._observe.places import MISSING
from graphcap._observe.recorder import Recorder
from graphcap._observe.results import Results, Unrepeatable
from graphcap._observe.snapshots import Named, arrays_of
from graphcap._observe.stand_ins import StandIn, apart_from
from graphcap._observe.watcher import Watcher
from graphcap._stage.numbers import Numbers
from graphcap._stage.options import Options


class Plan:
    """Owns all that its graphs point at."""

    def __init__(
        self, program: Program, effects: Effects, recorder: Recorder, arrays: Sequence[Named], result: Any
    ) -> None:
        self.program, self.apply, self.writes = program, effects.apply, effects.writes
        self.arrays, self.result = arrays, result
        self.arena = recorder.arena
        self.extra_bytes = sum(end - start for start, end in recorder.escaped)
        self.owned: list[Any] = []
        self.stand_ins: list[tuple[Any, bool]] = []
        """For each changing tensor: its buffer, and whether the step writes it."""
        self.numbers: Numbers | None = None

    @property
    def bytes_held(self) -> int:
        return self.arena.held + self.extra_bytes

    def launch(self, found: list[Any]) -> None:
        if not self.stand_ins:
            self.program.launch()
            return
        device = self.program.device
        copy, stream = site_of(Copy, device), handle_of(device.stream)
        addresses = [tensor.data_ptr() for tensor in found[-len(self.stand_ins) :]]
        for address, (buffer, _) in zip(addresses, self.stand_ins, strict=True):
            copy.issue(Op(copy, (buffer.ptr, buffer.size, address)), stream)
        self.program.launch()
        for address, (buffer, written) in zip(addresses, self.stand_ins, strict=True):
            if written:
                copy.issue(Op(copy, (address, buffer.size, buffer.ptr)), stream)


class Made(NamedTuple):
    guard: Guard
    plan: Plan
    found: list[Any]
    """What the guard would have returned for the recorded call."""
    copies_results: bool


def guard_for_hazard(watcher: Watcher, frozen: bool) -> Guard:
    """While this holds, the step will meet the same hazard, whichever arrays it is given."""
    checks = [] if frozen else watcher.inputs.checks[: watcher.checks_before_hazard]
    checks = [check for check in checks if check.ref.kind not in (Kind.ARRAY, Kind.TENSOR)]
    return build_guard(watcher.inputs.scope, checks, (), changed_places(watcher))


def make_plan(
    watcher: Watcher,
    recorder: Recorder,
    ops: list[Op],
    result: Any,
    options: Options,
    state: Any,
    stays_frozen: Callable[[Sequence[str]], bool],
) -> Made:
    """Raises ``Unrepeatable`` if what the call left behind cannot be made again."""
    inputs, variables, torch_ops = watcher.inputs, watcher.variables, recorder.torch
    device: Device = recorder.device or runtime().default_device
    stand_ins: list[StandIn] = recorder.stand_ins.items if recorder.stand_ins is not None else []
    floating = {item.ref.label for item in stand_ins}
    arrays = [array for array in arrays_of(inputs) if array.label not in floating]
    known = Spans(array.span for array in arrays)
    if any(known.overlaps(item.span) for item in stand_ins):
        raise Unrepeatable(f"shares memory between {', '.join(floating)} and another input")
    made: list[Span] = torch_ops.made if torch_ops else []
    constants = [torch_state.support("tensors").span_of(tensor) for tensor in torch_ops.constants] if torch_ops else []
    buffers = [(item.buffer.ptr, item.buffer.ptr + item.buffer.size) for item in stand_ins]
    owned = Spans(
        [*known.all(), *recorder.arena.spans(), *recorder.escaped, *made, *constants, *buffers, CONSOLE, (0, 4)]
    )
    for op in flatten(ops):
        if not all(span[0] >= span[1] or owned.around(span) for span in op.site.spans(op)):
            raise Unrepeatable(f"gives {op.site.name} memory that it neither reached nor allocated ({op.where})")

    changed = changed_places(watcher)
    memory = (known, Spans(recorder.escaped), made)
    results = Results(watcher.access, device, memory, stand_ins, options.outputs == "reuse")
    effects = build_effects(watcher, results, result, changed)
    if not results.kept >= set(recorder.escaped):
        raise Unrepeatable("keeps a new array where graphcap cannot see it")

    _guard_surroundings(watcher, recorder, ops, state)
    inputs.require_distinct(watcher.access.written_owners())
    refs = [item.ref for item in stand_ins]
    if refs:
        test = inputs.scope.constant(apart_from(known, [item.buffer.size for item in stand_ins]))
        inputs.require(refs[0], f"not {test}({', '.join(ref.name for ref in refs)})", refs)
    frozen = stays_frozen(effects.writes) and not variables.roots
    checks = [check for check in inputs.checks if not frozen or check.ref.leads_through(changed)]
    wanted: list[Ref] = [*effects.wanted, *variables.changing, *variables.packed, *refs]
    guard = build_guard(
        inputs.scope,
        checks,
        wanted,
        changed,
        watcher.access.touched(changed) | {id(vars(ref.value)) for ref, _ in watcher.calls.structs.values()},
    )

    build = follow.builder_for(device) if variables.packed else None
    program = Program(device, ops, recorder.streams, options.schedule == "auto", build)
    plan = Plan(program, effects, recorder, arrays, results.model(result) if variables.result is None else MISSING)
    if variables.changing or variables.packed:
        plan.numbers = Numbers(program, len(effects.wanted), variables, checks)
    if stand_ins:
        plan.stand_ins = list(zip((item.buffer for item in stand_ins), recorder.stand_ins.written(ops), strict=True))
    tensors = [ref.value for ref in inputs.known.values() if ref.kind is Kind.TENSOR and ref.label not in floating]
    plan.owned = [inputs.scope.names, state, [torch_state.support("tensors").storage_of(tensor) for tensor in tensors]]
    if torch_ops:
        plan.owned += [torch_ops.constants, torch_ops.pool]
        plan.extra_bytes += sum(end - start for start, end in Spans(made).all())
    return Made(guard, plan, [ref.value for ref in wanted], bool(results.kept) and options.outputs == "fresh")


def _guard_surroundings(watcher: Watcher, recorder: Recorder, ops: Sequence[Op], state: Any) -> None:
    """What Warp and torch read on the step's behalf."""
    inputs, constant = watcher.inputs, watcher.inputs.scope.constant
    inputs.learn(runtime().default_device, f"{constant(runtime())}.default_device", (), "Warp's default device")
    sites = [op.site for op in flatten(ops) if isinstance(op.site, kernels.Kernel)]
    for module, block_dim in {site.kernel.module: site.block_dim for site in sites}.items():
        seen, unchanged = kernels.module_watch(module, block_dim)
        ref = inputs.given(module, constant(module), f"the kernel module {module.name}")
        revised = f"{ref.name}.{warp_api.MODULE_REVISION} is not {constant(seen)}[0]"
        inputs.require(ref, f"{revised} and not {constant(unchanged)}()")
    if watcher.calls.asked_torch or (recorder.torch and recorder.torch.count):
        settings: Callable[[], Any] = torch_state.support("tensors").state
        ref = inputs.path(settings(), f"{constant(settings)}()", (), "torch's grad mode, autocast or precision")
        inputs.require(ref, f"{ref.name} != {constant(ref.value)}")
