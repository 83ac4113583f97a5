"""Lowers a trace to a path. ``lower`` lists the passes in their order."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._context.options import Options
from graphcap._cpython.liveness import leads_to_a_raise
from graphcap._guards.guards import build_guard
from graphcap._guards.refs import Check, Ref, leading_through
from graphcap._ir import prices
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Span, Spans
from graphcap._ir.ledger import Ledger
from graphcap._ir.ops import Op, flatten, is_checkable
from graphcap._ir.prices import Price
from graphcap._ir.runs import Exit
from graphcap._ir.statements import HostCall, Join, Statement, autograd_of, has_host_work
from graphcap._lower import guarding, masks, ownership, pricing
from graphcap._lower.codegen import Codegen
from graphcap._lower.cut import CutFacts, cut
from graphcap._lower.effects import PythonEffects, build_effects, changed_places
from graphcap._lower.graph import Program
from graphcap._lower.liveness import Drops, drops_in, moved
from graphcap._lower.path import Memory, Path, Reruns
from graphcap._lower.results import Results
from graphcap._lower.runs import Run
from graphcap._lower.snapshots import arrays_of
from graphcap._lower.staleness import readings_from, staleness_test
from graphcap._lower.steps import PathStep, StepMaker, Target
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.tracer import Tracer

StaysFrozen = Callable[[Sequence[str] | None], bool]
"""Tells whether the guards are still frozen after a call that wrote these places, or with None any."""
UNFINISHED = object()
"""This takes the place of the result of a call that has joined another path, which no replay ends on this one."""


class Lowered(NamedTuple):
    path: Path
    found: list[Any]
    """The guard would have returned this for the traced call."""


class Setting(NamedTuple):
    """What lowering needs beside the trace. All of it is as it was when the call began."""

    options: Options
    ledger: Ledger
    stays_frozen: StaysFrozen
    device: wp.Device
    """This is Warp's default device."""
    outer_casts: int | None
    """If a scope of the caller's keeps autocast's cache, this is the depth of that scope."""
    keep: object
    """The path is to keep this alive."""


def lower(tracer: Tracer, recorder: Recorder, result: object, setting: Setting) -> Lowered:
    """Make the path for a call that has just returned ``result``, or that has joined another path.

    Raises ``Unrepeatable`` if what the call has done or left behind cannot be done again.
    """
    passes = _Passes(tracer, recorder, setting)
    memory, escaped = passes.claim_memory(setting.keep)
    effects = passes.rebuild_effects(result, memory, escaped)
    checks = passes.complete_checks(effects, setting.stays_frozen)
    wanted = passes.list_wanted(effects, checks)
    path = passes.build_path(checks, wanted, effects, memory)
    if (label := tracer.access.changed_by_others()) is not None:  # last, as all of the above takes a while
        raise Unrepeatable(Code.CHANGED_MEANWHILE, label)
    return Lowered(path, [ref.value for ref in (effects.wanted if path.statements else wanted)])


class _Passes:
    def __init__(self, tracer: Tracer, recorder: Recorder, setting: Setting) -> None:
        assert tracer.script is not None
        assert tracer.joins is not None
        assert tracer.recall is not None
        self._tracer, self._recorder, self._setting, self._options = tracer, recorder, setting, setting.options
        self._script, self._joins, self._inputs = tracer.script, tracer.joins, tracer.inputs
        self._device: wp.Device = recorder.pending.device or setting.device
        self._ops, self._traced_checks = list(recorder.recording.top), len(tracer.inputs.checks)
        self._statements = statements = self._script.statements if self._script.has_work else []
        self._span = span = range(self._script.start, self._joins.cut[0] if self._joins.cut else len(statements))
        first = statements[span.start].progress.ops if span.start else 0
        self._own_ops = self._ops[first : statements[span.stop].progress.ops if span.stop < len(statements) else None]
        self._bodies = recorder.torch and recorder.torch.bodies
        self._changed = changed_places(tracer)
        self._readings = tracer.recall.readings() if statements else {}

    def claim_memory(self, keep: object) -> tuple[Memory, list[Span]]:
        """Make sure that all which the ops point at will last. Also return the temporaries that outlive the call."""
        arena, arrays = self._recorder.arena, arrays_of(self._inputs)
        escaped, of_bodies = arena.end_call(), self._bodies.spans() if self._bodies else []
        older = [array.span for array in arrays]
        ownership.check_owned(self._ops, self._script, [*older, *arena.spans(), *escaped, *of_bodies])
        ownership.check_addresses(self._ops, self._script, older, self._tracer.access.pointers)
        extra_bytes = sum(end - start for start, end in (*escaped, *Spans(of_bodies).all()))
        return Memory(arena, arrays, extra_bytes, [self._inputs.scope.names, keep, self._bodies]), escaped

    def rebuild_effects(self, result: object, memory: Memory, escaped: list[Span]) -> PythonEffects:
        if result is UNFINISHED:
            return PythonEffects(None, [], [], [], False, None)
        # An array whose memory has been released may be kept, and then points at what it would point at eagerly: junk.
        known = Spans([*(array.span for array in memory.arrays), *memory.arena.spans()])
        reuses = self._options.outputs == "reuse"
        results = Results(
            self._tracer.access,
            self._script,
            self._device,
            known,
            Spans(escaped),
            reuses,
            self._setting.ledger.note_loss,
        )
        effects = build_effects(self._tracer, results, result, self._changed)
        if not results.kept >= set(escaped):
            raise Unrepeatable(Code.KEEPS_UNSEEN)
        return effects

    def complete_checks(self, effects: PythonEffects, stays_frozen: StaysFrozen) -> list[Check]:
        """Add the checks that only the whole call shows to be needed, and return those that this path must make."""
        tracer, inputs, changed = self._tracer, self._inputs, self._changed
        if self._statements:
            guarding.guard_host_work(tracer)
        guarding.unplace_idle_arrays(tracer, ops := [*self._ops, *self._recorder.sealed_ops], changed)
        guarding.guard_modules(tracer, ops)
        inputs.require_distinct(tracer.access.written_owners())
        are_counters = all(
            variable.ref is not None and variable.ref.place in changed for variable in tracer.variables.read
        )
        if stays_frozen(None if has_host_work(self._statements) else effects.writes) and are_counters:
            own = leading_through(changed, inputs.refs)
            return [check for check in inputs.checks if check.ref in own]
        if not self._statements:
            return inputs.checks
        return guarding.checks_of_path(
            inputs.checks, self._script, self._span, self._traced_checks, self._joins.shared.unplaced
        )

    def list_wanted(self, effects: PythonEffects, checks: list[Check]) -> list[Ref]:
        """Return the values that the guard must find: first those of the effects, and then those of the steps.

        The numbers that the step has read come last, so that a replay can tell when one has changed.
        """
        statements, span, variables = self._statements, self._span, self._tracer.variables
        bound = {binding.variable for op in flatten(self._own_ops) for binding in op.bindings}
        loans = (loan.source for item in statements[span.start : span.stop + 1] for loan in item.progress.loans)
        used = {*(name for index in span for name in statements[index].inputs), *(n for n in loans if type(n) is str)}
        checked = {check.ref for check in checks} if statements else set()
        return [
            *(() if self._joins.cut else effects.wanted),
            *(item.ref for at, item in enumerate(variables.packed) if item.ref is not None and at in bound),
            *map(self._script.refs.__getitem__, sorted(used)),
            *(value for value in self._readings.values() if type(value) is Ref),
            *(item.ref for item in variables.read if item.ref is not None and item.ref in checked),
        ]

    def build_path(self, checks: list[Check], wanted: list[Ref], effects: PythonEffects, memory: Memory) -> Path:
        scope, variables, joined = self._inputs.scope, self._tracer.variables, self._joins.cut
        guard = build_guard(scope, checks, wanted, self._changed, self._tracer.access.touched(self._changed))
        masked, parts, drops = self._cut()
        codegen, target = Codegen(scope, masked, wanted, variables.packed), self._target()
        maker, runs = StepMaker(codegen, masked, drops, target), [part for part in parts if isinstance(part, Run)]
        steps, extra = list[PathStep](), defaultdict[int, Price](Price)
        crossed = {index for run in runs for index in run.numbers}  # no other path can come in at a join among these
        for part in parts:
            steps += (own := list(maker.steps_for(part)))
            for step in own[:1]:
                extra[step.start] = extra[step.start].plus(pricing.of_part(part, isinstance(step.graphs, Program)))
        copies = prices.of_a_copy(memory.extra_bytes) * effects.copies_arrays
        overhead = prices.REPLAY + len(checks) * prices.CHECK + copies
        extra[self._span.start] = extra[self._span.start].plus(Price(0, overhead))
        python = self._tracer.instructions_seen * prices.INSTRUCTION
        if joined is not None:
            leaving = Exit(self._span.stop)
            steps.append(PathStep(lambda *_: leaving, leaving.at))
        points = {state: place for state, place in self._joins.points.items() if place[1] not in crossed}
        readings, is_stale = readings_from(self._readings, wanted), staleness_test(scope, guard, checks, wanted)
        return Path(
            guard,
            self._statements,
            self._span,
            steps,
            drops,
            first_test=codegen.function([self._span.start], {}) if self._span.start < len(self._statements) else None,
            ways={self._span.stop: [joined[1]]} if joined else {},
            effects=effects,
            ops=self._own_ops,
            packer=None if self._statements else codegen.packer(self._ops),
            memory=memory,
            streams=target.streams,
            reruns=Reruns(scope.names, variables.labels, readings, is_stale, points),
            uses_torch=bool(self._script.loans) or bool(self._recorder.torch and self._recorder.torch.is_used),
            changing=variables.changing,
            trusted_calls=self._tracer.trusted.calls,
            prices=pricing.remaining(self._statements, maker.prices, self._span, python, extra),
            seconds=codegen.seconds,
        )

    def _cut(self) -> tuple[Sequence[Statement], list[masks.Part], Drops]:
        """Return the statements as the steps are to make them, the parts of the path, and where results are dropped."""
        statements, span, facts = self._statements, self._span, self._facts_for_the_cut()
        picks = masks.picks_in(statements, span, drops_in(statements, span))
        picks, masked, parts = masks.cut_with_masks(statements, picks, lambda each: cut(each, span, self._ops, facts))
        for index in (at for pick in picks for at in pick.members if type(statements[at]) is HostCall):
            self._script.amend(index, remark=None, reads_back=False)  # once it has a graph, the host does not wait
        behind = (index for part in parts if isinstance(part, Run) for index in part.behind)
        drops = drops_in(statements, span, {at for index in behind for at in statements[index].reads})
        return masked, parts, moved(drops, statements, {at: end for pick in picks for at, end in pick.ends.items()})

    def _target(self) -> Target:
        schedules = self._options.schedule == "auto"
        program_of = functools.partial(
            Program, self._device, streams=self._recorder.pending.streams, schedules=schedules
        )
        scratch = Spans(self._bodies.made if self._bodies else ())
        return Target(program_of(()), program_of, schedules, scratch, self._setting.ledger)

    def _facts_for_the_cut(self) -> CutFacts:
        if not self._statements or not _torch.usable():
            return CutFacts(False, lambda op: False, None)
        makes_graphs, packed = _torch.capturer.has_pools(), self._tracer.variables.packed
        takes_ops = makes_graphs and _torch.capturer.takes_ops_of(self._device)
        # A graph for autograd writes its inputs where they are, so a new tensor in each call would leave it unused.
        is_recorded = any(autograd_of(statement).retains for statement in self._statements)
        lent = Spans(self._script.loans.spans() if is_recorded else ())

        def may_join(op: Op) -> bool:
            """A graph is patched before its launch, so with nothing that its own statements compute."""
            inner = list(flatten([op]))
            is_early = all(packed[binding.variable].ref is not None for each in inner for binding in each.bindings)
            writes_a_loan = any(lent.overlaps(span) for each in inner for span in each.primitive.may_write(each))
            return takes_ops and is_early and is_checkable(op) and not writes_a_loan

        unsteady, joined = self._tracer.planner.hints.unsteady, self._joins.cut
        entry = None if joined is None else joined[1].start
        return CutFacts(makes_graphs, may_join, self._setting.outer_casts, unsteady, self._is_at_a_check, entry)

    def _is_at_a_check(self, index: int) -> bool:
        if not isinstance(join := self._statements[index], Join):
            return False
        position: Any = join.point.position
        return leads_to_a_raise((code.value, offset) for code, offset in position or ())
