"""From a trace's statements and ops to the steps of a replay: generated functions, and runs that become graphs."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._guards.kinds import Kind
from graphcap._guards.paths import Ref, Scope
from graphcap._ir.ops import flatten
from graphcap._ir.statements import (
    ACCUMULATES,
    BACKWARD_PASSES,
    CLEARS_CASTS,
    Exit,
    Release,
    Role,
    RunFacts,
    Slot,
    Statement,
    TorchCall,
)
from graphcap._lower.graph import Program
from graphcap._trace.record.issuing import Issuing
from graphcap._trace.variables.variables import Variable

Step = Callable[[list[Any], list[Any]], Exit | Release | None]
"""Of what the guard found and of the statements' results so far."""

_FEWEST_IN_A_GRAPH = 4
"""Launching a graph costs about as much as three ops."""
_FEWEST_TO_SCHEDULE = 48
_MOST_TO_REPEAT = 24
"""So many ops of a fixed size may be repeated in the graph for each size around them, to save a launch."""
_ASK = (Role.COMPUTE, Role.BRANCH, Role.IDLE)


class Run(NamedTuple):
    span: range
    roots: frozenset[int] | None
    """What its graphs differ by. None if no graph can stand for it."""
    ops: int
    retains: bool = False
    """Autograd records some of it."""
    is_closed: bool = False
    """Nothing may follow in its graph."""


def _roots_of(statement: Statement) -> frozenset[int] | None:
    """A graph for autograd has memory of its own, so there is none for each size."""
    is_held = statement.role is Role.TORCH or statement.name == CLEARS_CASTS
    return statement.roots if is_held and not (statement.retains and statement.roots) else None


def _split_casts(statements: Sequence[Statement], span: range, outlasts: bool) -> set[int]:
    """The statements that share autocast's cache with another that is not in their run. No graph may hold those.

    ``outlasts``: the caller's own scope keeps the cache. A graph can then read it, if neither autograd nor a scope
    of the step's has a part in that.
    """
    if outlasts:
        depth, casting = _torch.modes.autocast_nesting(), ((at, statements[at]) for at in span if statements[at].casts)
        users = (at for at, item in casting if item.records or item.is_sealed or item.cast_depth != depth)
        return {*users, *(at for at in span if statements[at].name == CLEARS_CASTS)}
    split, sharing = set[int](), list[int]()
    for index, statement in enumerate(statements):
        sharing += [index] if statement.casts or sharing else []
        if statement.name == CLEARS_CASTS:
            calls = (statements[at] for at in sharing if statements[at].role not in _ASK)
            is_whole = bool(sharing) and sharing[0] in span and index in span
            if not is_whole or any(statements[at].roots for at in sharing) or None in map(_roots_of, calls):
                split.update([*sharing, index])
            sharing = []
    return split.union(sharing)


def runs_of(statements: Sequence[Statement], span: range, alone: Container[int] = ()) -> list[Run]:
    """Cut statements into runs. Those that only ask about a run's own tensors stay in it."""
    runs: list[Run] = []
    for index in span:
        statement, last = statements[index], runs[-1] if runs else None
        roots = None if index in alone else _roots_of(statement)
        if last is not None and last.roots is not None and statement.role in _ASK:
            roots = last.roots if statement.roots <= last.roots else None
        is_call, closes = statement.role is Role.TORCH, statement.name == ACCUMULATES and roots is not None
        runs.append(Run(range(index, index + 1), roots, is_call, statement.retains, closes))
        _join_last(runs, lambda first, second: first.roots == second.roots)
    merged: list[Run] = []
    for run in runs:
        merged.append(run)
        while _join_last(merged, _are_better_as_one):
            pass
    return merged


def _are_better_as_one(first: Run, second: Run) -> bool:
    if first.roots is None or second.roots is None or first.retains or second.retains:
        return False
    fixed, other = (first, second) if not first.roots else (second, first)
    is_by_sizes = all(root >= 0 for root in other.roots or ())
    return first.roots == second.roots or (not fixed.roots and fixed.ops <= _MOST_TO_REPEAT and is_by_sizes)


def _join_last(runs: list[Run], belong: Callable[[Run, Run], bool]) -> bool:
    if len(runs) < 2 or runs[-2].is_closed or not belong(*runs[-2:]):
        return False
    first, second = runs[-2:]
    span, roots = range(first.span.start, second.span.stop), first.roots or second.roots
    runs[-2:] = [Run(span, roots, first.ops + second.ops, first.retains or second.retains, second.is_closed)]
    return True


class Compiler:
    def __init__(
        self,
        scope: Scope,
        statements: Sequence[Statement],
        wanted: Sequence[Ref],
        packed: Sequence[Variable],
        schedules: bool,
        device: wp.Device,
    ) -> None:
        self._device = device
        self._scope, self._statements, self._packed, self._schedules = scope, statements, packed, schedules
        self._found = {ref.name: (index, ref) for index, ref in enumerate(wanted)}
        self.segments: list[Any] = []
        self._casts = any(statement.name == CLEARS_CASTS or statement.casts for statement in statements)
        recorded = [statement for statement in statements if statement.retains and statement.role is Role.TORCH]
        self._records = any(statement.records or statement.is_sealed for statement in recorded)
        self._recorded = sum(_FEWEST_IN_A_GRAPH if statement.is_sealed else 1 for statement in recorded)

    def _loads(self, names: Iterable[str]) -> list[str]:
        return [f" {name} = f[{self._found[name][0]}]" for name in sorted(set(names))]

    def launcher(self, program: Program) -> Step:
        constant, packed = self._scope.constant, self._packed
        used = {binding.variable for op in flatten(program.ops) for binding in op.bindings}
        lines = self._loads(packed[index].source for index in used if packed[index].ref is not None)
        values = ", ".join(
            packed[index].source if index in used else "b''" for index in range(max(used, default=-1) + 1)
        )
        lines += [f" {constant(graph)}.bind([{values}])" for graph in program.graphs if used]
        step = self._scope.function(
            "step", [f"def step(f, r, program={constant(program)}):", *lines, " program.launch()"]
        )
        vars(step)["program"] = program
        return step

    def steps_for(self, span: range) -> Iterator[tuple[range, Step]]:
        span = span[1:] if span and self._statements[span.start].role is Role.JOIN else span
        alone = _split_casts(self._statements, span, _torch.casts.outlasts_the_call()) if self._casts else ()
        runs = runs_of(self._statements, span, alone)
        for is_graph, same in itertools.groupby(runs, self._is_worth_a_graph):
            alike = list(same)
            if is_graph:
                yield from ((run.span, self._segment(run)) for run in alike)
            else:
                whole = range(alike[0].span.start, alike[-1].span.stop)
                if any(self._statements[index].role is not Role.IDLE for index in whole):
                    yield whole, self._releasing(whole)

    def test(self, index: int) -> Step:
        return self._function(range(index, index + 1))

    def _releasing(self, span: range) -> Step:
        function, indices = self._function(span), self._released_for(span)
        statements = (self._statements[index] for index in span)
        release = Release(indices, function, any(item.records or item.name in BACKWARD_PASSES for item in statements))
        return (lambda found, results: release) if indices or release.records else function

    def _released_for(self, span: range) -> list[int]:
        """Autograd and other streams may read operands after a graph's next launch, so get none of its memory."""
        statements = self._statements
        keepers = (
            statements[index] for index in span if statements[index].retains or statements[index].is_on_side_stream
        )
        reads = {at for statement in keepers for at in statement.reads}
        for index in reversed(span):  # through the views that the run makes
            if index in reads:
                reads |= statements[index].reads
        storages = {statements[at].storage for at in reads if at < span.start} - {None}
        return [at for at in range(span.start) if statements[at].storage in storages] if storages else []

    def _is_worth_a_graph(self, run: Run) -> bool:
        """Calls that autograd records go into graphs all together, or each short run would break them up."""
        ops = self._recorded if run.retains and self._records else run.ops
        return run.roots is not None and ops >= _FEWEST_IN_A_GRAPH and _torch.tensors.has_pools()

    def _function(self, span: range, announces: bool = False) -> Callable[..., Exit | None]:
        """``announces``: it takes a function as well, which it tells of each torch call before it makes it."""
        return self._scope.function("step", self._lines(span, announces))

    def _lines(self, span: range, announces: bool = False) -> list[str]:
        constant = self._scope.constant
        live = [(index, self._statements[index]) for index in span if self._statements[index].role is not Role.IDLE]
        lines = ["", *self._loads(name for _, item in live for name in item.inputs), " try:"]
        at_line = {len(lines) + number: index for number, (index, _) in enumerate(live, 1)}
        origins = {line: self._statements[index].origin for line, index in at_line.items()}
        lines[0] = f"def step(f, r, tell=None, origins={constant(origins)}):"
        for index, statement in live:
            if statement.role is Role.BRANCH:
                lines.append(f"  if {statement.source}: return {constant(Exit(index))}")
            elif statement.spent is not None:
                spent, clock = constant(statement.spent), constant(perf_counter)
                lines.append(f"  began = {clock}(); r[{index}] = {statement.source}; {spent}[0] += {clock}() - began")
            else:
                told = f"tell and tell({index}); " if announces and statement.role is Role.TORCH else ""
                lines.append(f"  {told}r[{index}] = {statement.source}")
        lines += ["  pass", " except BaseException as error:"]
        lines.append(f"  if (at := {constant(at_line)}.get(error.__traceback__.tb_lineno)) is None: raise")
        lines.append(f"  return {constant(Exit)}(at, error)")
        return lines

    def _operands(self, statement: Statement) -> Iterator[tuple[Slot, int | None]]:
        """Where each is found, and for a tensor the address that its memory had in the trace."""
        for index in sorted(statement.reads):
            yield (1, index), self._statements[index].storage
        for index, ref in (self._found[name] for name in sorted(statement.inputs)):
            if ref.kind is Kind.TENSOR or ref.varies:  # the guard has settled the rest
                yield (0, index), _torch.tensors.storage_span(ref.value)[0] if ref.kind is Kind.TENSOR else None

    def _segment(self, run: Run) -> Step:
        inside = {index: self._statements[index] for index in run.span if self._statements[index].role is not Role.IDLE}
        operands = {index: dict(self._operands(statement)) for index, statement in inside.items()}
        older = {slot: at for found in operands.values() for slot, at in found.items() if slot < (1, run.span.start)}
        given = [slot for slot, storage in older.items() if storage is not None]
        # The address of a tensor that has died may come back in the run, so it is followed through its views.
        of_given, written = set(given), set()
        for index, statement in inside.items():
            storages = {storage for slot, storage in operands[index].items() if slot in of_given}
            written |= storages & statement.written
            of_given |= {(1, index)} if statement.storage in storages else set()
        calls = {
            index: TorchCall(
                [slot for slot, storage in operands[index].items() if storage is not None],
                [slot for slot, storage in operands[index].items() if storage in statement.written],
                [slot for slot, storage in operands[index].items() if storage in statement.cast],
                statement,
            )
            for index, statement in inside.items()
        }
        schedules = self._schedules and not run.roots and run.ops >= _FEWEST_TO_SCHEDULE and not run.retains
        facts = RunFacts(
            run.span,
            run.ops,
            given,
            numbers=[slot for slot, storage in older.items() if storage is None],
            varying=[
                at for at, (is_late, index) in enumerate(given) if is_late and self._statements[index].result_roots
            ],
            written=[at for at, slot in enumerate(given) if older[slot] in written],
            calls=calls,
            schedules=schedules,
            uses_library=run.retains or any(statement.uses_library for statement in inside.values()),
            differentiates=any(statement.name in BACKWARD_PASSES for statement in inside.values()),
        )
        function = self._function(run.span, announces=True)
        segment: Step
        if run.retains:
            is_sealed = any(statement.is_sealed for statement in inside.values())
            issuing = functools.partial(Issuing, self._device) if is_sealed else None
            released = self._released_for(run.span)
            sources = {at: self._lines(range(at, at + 1)) for at, statement in inside.items() if statement.records}
            alone = functools.cache(functools.partial(_compile, self._scope, sources))
            segment = _torch.training.segments.AutogradSegment(function, facts, released, alone, issuing)
        else:
            segment = _torch.segments.Segment(function, facts)
        self.segments.append(segment)
        return segment


def _compile(scope: Scope, sources: Mapping[int, Sequence[str]], index: int) -> Callable[..., Exit | None]:
    return scope.function("step", sources[index])
