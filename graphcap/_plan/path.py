"""A path: the steps that a replay takes for one trace with host work."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from graphcap._guards.guards import Guard
from graphcap._ir.listener import Call
from graphcap._ir.ops import Op
from graphcap._ir.statements import ORDER_STREAMS, Exit, Role, Statement, Way
from graphcap._lower.graph import Program
from graphcap._lower.steps import Compiler, Step
from graphcap._plan.spares import bulky
from graphcap._trace.recall import Readings


class Path:
    """The steps of one trace, from the statement at which it parts from an earlier one."""

    guard: Guard
    """Of what it reads after the plan's first path was left."""
    apply: Callable[..., Any] | None
    first_test: Step
    """On a path that parts from another: whether a replay may come in."""
    readings: Callable[[list[Any]], Readings]
    """Of what the guard found: the values that a rerun must read. See ``_trace/recall.py``."""
    is_stale: Callable[[Call, list[Any]], bool]
    """Of a call and what the guard found: whether something else has changed the step's Python state since."""

    def __init__(self, statements: Sequence[Statement], span: range, labels: frozenset[str]) -> None:
        self.statements, self.span, self.labels = statements, span, labels
        self.escaping: Sequence[int] = ()
        """The statements whose results the call returns or keeps."""
        self.steps: list[Step] = []
        self.starts: dict[Step, int] = {}
        """For each step: its first statement, or for a graph the one that follows."""
        self.orders_streams = any(
            item.is_on_side_stream or (item.role is Role.HOST and item.name.startswith(ORDER_STREAMS))
            for item in statements[span.start : span.stop]
        )
        self.copies_results = False
        self.in_order: Callable[..., Any] | None = None
        """If it has temporaries: makes a call in order with earlier replays, whichever streams they were on."""
        self.joins: dict[int, int] = {}
        """For each statement at which it can be joined: the step."""
        self.first_wait = 0
        """The step in which the host first waits for the device."""
        self.segments: list[Any] = []
        self.ways: dict[int, list[Way]] = {}
        """By the statement at which a replay leaves it."""
        self.points: dict[Hashable, tuple[int, int, Statement]] = {}
        """See ``Meetings``."""
        self.bulky = [index for index in bulky(statements) if index in span]
        self.ends = 0
        """How many replays have ended on it."""
        self.entries, self.exits = Counter[int](), Counter[int]()
        """By statement: how often a replay has come in there, and how often one has left there."""

    def visits(self) -> Iterator[tuple[Statement, int]]:
        """Each of its own statements, and how often replays have got past it."""
        passing = 0
        for index in self.span:
            passing += self.entries[index] - self.exits[index]
            yield self.statements[index], passing

    def build(self, compiler: Compiler, ops: Sequence[Op], program_of: Callable[[Sequence[Op]], Program]) -> Program:
        """Returns all of its device work as one program, for reports."""
        statements, whole, steps = self.statements, program_of(()), self.steps
        done = statements[self.span.start].ops if self.span.start else 0
        starts = [
            index
            for index in self.span
            if index == self.span.start
            or statements[index].role is Role.JOIN
            or statements[index].ops != statements[index - 1].ops
        ]
        firsts = {}
        for start, stop in itertools.pairwise([*starts, self.span.stop, self.span.stop]):
            ready = statements[start].ops if start < len(statements) else len(ops)
            if ready > done:
                whole.extend(program := program_of(ops[done:ready]))
                steps.append(compiler.launcher(program))
                self.starts[steps[-1]] = min(start, len(statements) - 1)
            firsts[start], done = len(steps), ready
            for span, step in compiler.steps_for(range(start, stop)):
                if not self.first_wait and any(statements[index].reads_back for index in span):
                    self.first_wait = len(steps)
                steps.append(step)
                self.starts[step] = span.start
        if self.span.stop < len(statements):
            leaving = Exit(self.span.stop)
            steps.append(lambda *_: leaving)
            self.starts[steps[-1]] = leaving.at
        self.joins = {at: firsts[at] for at in starts if statements[at].role is Role.JOIN}
        self.segments, self.first_test = compiler.segments, compiler.test(self.span.start)
        return whole
