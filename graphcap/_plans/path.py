"""A path: the steps that a replay takes for one trace with host work."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from graphcap._graphs.graph import Program
from graphcap._guards.guards import Guard
from graphcap._ir.ops import Op
from graphcap._ir.statements import Exit, Role, Statement, Way
from graphcap._plans.spares import bulky
from graphcap._plans.steps import Compiler, Step


class Path:
    """The steps of one trace, from the statement at which it parts from an earlier one."""

    guard: Guard
    """Of what it reads after the plan's first path was left."""
    apply: Callable[..., Any] | None

    def __init__(self, statements: Sequence[Statement], span: range, labels: frozenset[str]) -> None:
        self.statements, self.span, self.labels = statements, span, labels
        self.escaping: Sequence[int] = ()
        """The statements whose results the call returns or keeps."""
        self.steps: list[Step] = []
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
            firsts[start], done = len(steps), ready
            for span, step in compiler.steps_for(range(start, stop)):
                if not self.first_wait and any(statements[index].reads_back for index in span):
                    self.first_wait = len(steps)
                steps.append(step)
        if self.span.stop < len(statements):
            leaving = Exit(self.span.stop)
            steps.append(lambda *_: leaving)
        self.joins = {at: firsts[at] for at in starts if statements[at].role is Role.JOIN}
        self.segments = compiler.segments
        return whole
