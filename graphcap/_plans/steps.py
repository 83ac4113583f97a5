"""From a trace's statements and ops to the steps of a replay: generated functions, and runs that become graphs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._cpython.interrupts import is_interrupt
from graphcap._graphs.graph import Program
from graphcap._guards.kinds import Kind
from graphcap._guards.paths import Ref, Scope
from graphcap._ir.ops import flatten
from graphcap._ir.statements import Exit, Release, Role, RunFacts, Slot, Statement, TorchCall
from graphcap._variables.variables import Variable

Step = Callable[[list[Any], list[Any]], Exit | Release | None]
"""Of what the guard found and of the statements' results so far."""

_FEWEST_IN_A_GRAPH = 4
"""Launching a graph costs about as much as three ops."""
_FEWEST_TO_SCHEDULE = 48
_MOST_TO_REPEAT = 24
"""So many ops of a fixed size may be repeated in the graph for each size around them, to save a launch."""


class Run(NamedTuple):
    span: range
    roots: frozenset[int] | None
    """What its graphs differ by. None if no graph can stand for it."""
    ops: int


def runs_of(statements: Sequence[Statement], span: range) -> list[Run]:
    """Cut statements into runs. Those that only ask about a run's own tensors stay in it."""
    runs: list[Run] = []
    for index in span:
        statement, last = statements[index], runs[-1] if runs else None
        roots = statement.roots if statement.role is Role.TORCH else None
        if last is not None and last.roots is not None and statement.role in (Role.COMPUTE, Role.BRANCH, Role.IDLE):
            roots = last.roots if statement.roots <= last.roots else None
        runs.append(Run(range(index, index + 1), roots, statement.role is Role.TORCH))
        _join_last(runs, lambda first, second: first.roots == second.roots)
    merged: list[Run] = []
    for run in runs:
        merged.append(run)
        while _join_last(merged, _are_better_as_one):
            pass
    return merged


def _are_better_as_one(first: Run, second: Run) -> bool:
    if first.roots is None or second.roots is None:
        return False
    fixed, other = (first, second) if not first.roots else (second, first)
    is_by_sizes = all(root >= 0 for root in other.roots or ())
    return first.roots == second.roots or (not fixed.roots and fixed.ops <= _MOST_TO_REPEAT and is_by_sizes)


def _join_last(runs: list[Run], belong: Callable[[Run, Run], bool]) -> bool:
    if len(runs) < 2 or not belong(*runs[-2:]):
        return False
    first, second = runs[-2:]
    runs[-2:] = [Run(range(first.span.start, second.span.stop), first.roots or second.roots, first.ops + second.ops)]
    return True


class Compiler:
    def __init__(
        self,
        scope: Scope,
        statements: Sequence[Statement],
        wanted: Sequence[Ref],
        packed: Sequence[Variable],
        schedules: bool,
    ) -> None:
        self._scope, self._statements, self._packed, self._schedules = scope, statements, packed, schedules
        self._found = {ref.name: (index, ref) for index, ref in enumerate(wanted)}
        self.segments: list[Any] = []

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
        return self._scope.function("step", ["def step(f, r):", *lines, f" {constant(program)}.launch()"])

    def steps_for(self, span: range) -> Iterator[tuple[range, Step]]:
        runs = runs_of(self._statements, span[1:] if span and self._statements[span.start].role is Role.JOIN else span)
        for is_graph, same in itertools.groupby(runs, self._is_worth_a_graph):
            alike = list(same)
            if is_graph:
                yield from ((run.span, self._segment(run)) for run in alike)
            else:
                whole = range(alike[0].span.start, alike[-1].span.stop)
                yield from ((whole[:0], step) for step in self._releases(whole))
                if any(self._statements[index].role is not Role.IDLE for index in whole):
                    yield whole, self._function(whole)

    def _releases(self, span: range) -> Iterator[Step]:
        """Autograd may read what it has saved after a graph's next launch, so it must get none of a graph's memory."""
        statements = self._statements
        if any(statements[index].retains for index in span):
            read = (statements[at] for index in span for at in statements[index].reads if at < span.start)
            storages = {statement.storage for statement in read if not statement.retains} - {None}
            release = Release([at for at in range(span.start) if statements[at].storage in storages])
            if release.indices:
                yield lambda found, results: release

    def _is_worth_a_graph(self, run: Run) -> bool:
        return run.roots is not None and run.ops >= _FEWEST_IN_A_GRAPH and _torch.tensors.has_pools()

    def _function(self, span: range, announces: bool = False) -> Callable[..., Exit | None]:
        """``announces``: it takes a function as well, which it tells of each torch call before it makes it."""
        constant = self._scope.constant
        live = [(index, self._statements[index]) for index in span if self._statements[index].role is not Role.IDLE]
        lines = ["def step(f, r, tell=None):", *self._loads(name for _, item in live for name in item.inputs), " try:"]
        at_line = {len(lines) + number: index for number, (index, _) in enumerate(live, 1)}
        for index, statement in live:
            if statement.role is Role.BRANCH:
                lines.append(f"  if {statement.source}: return {constant(Exit(index))}")
            else:
                told = f"tell and tell({index}); " if announces and statement.role is Role.TORCH else ""
                lines.append(f"  {told}r[{index}] = {statement.source}")
        lines += ["  pass", " except Exception as error:", f"  if {constant(is_interrupt)}(error): raise"]
        lines.append(f"  return {constant(Exit)}({constant(at_line)}[error.__traceback__.tb_lineno], error)")
        return self._scope.function("step", lines)

    def _operands(self, statement: Statement) -> Iterator[tuple[Slot, int | None]]:
        """Where each is found, and for a tensor the address that its memory had in the trace."""
        for index in sorted(statement.reads):
            yield (1, index), self._statements[index].storage
        for index, ref in (self._found[name] for name in sorted(statement.inputs)):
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
                statement.uses_library,
            )
            for index, statement in inside.items()
        }
        schedules = self._schedules and not run.roots and run.ops >= _FEWEST_TO_SCHEDULE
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
        )
        segment: Step = _torch.segments.Segment(self._function(run.span, schedules), facts)
        self.segments.append(segment)
        return segment
