"""The statements of a trace, as they are made or, in the rerun after a side exit, answered from the replay's log."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from graphcap._context.caller import here
from graphcap._cpython.interrupts import Undoing
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import same_value
from graphcap._guards.paths import Ref
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.ops import Op
from graphcap._ir.statements import Blocks, Kept, Point, Role, Statement
from graphcap._variables.log import Log
from graphcap._variables.variables import Variable, Variables

MOST_STATEMENTS = 50_000


class Stagehand(Protocol):
    """What statements need of the recorder. See ``_record/recorder.py``."""

    cause: Cause | None
    splits: list[Cause]

    def catch_up(self) -> None: ...
    def progress(self) -> tuple[int, Blocks]: ...
    def perform(self, work: Callable[[], Any], hears_torch: bool) -> tuple[Any, Any]: ...
    def unheard(self, work: Callable[[], Any]) -> Any: ...
    def sealed(self, work: Callable[[], Any]) -> tuple[Any, list[Op] | None]: ...
    def take_over(self, temporaries: Blocks) -> None: ...
    def refuse(self, code: Code, *data: object, severity: Severity = ...) -> None: ...


class Statements:
    def __init__(self, inputs: Inputs, variables: Variables, stagehand: Stagehand, log: Log | None) -> None:
        self._inputs, self._variables, self.stagehand, self._log = inputs, variables, stagehand, log
        self.statements: list[Statement] = []
        self.refs: dict[str, Ref] = {}
        self._views: list[Variable] = []
        self.gradients: dict[int, Any] = {}
        """By a tensor's id: its ``grad``, if a statement has read that since it could last change."""
        self.is_sealed = False
        """Python is running inside a statement, so what it does can be no statement."""
        self.kept = Kept()
        self.required: list[Statement] = []
        """The branches that pin a variable to a value."""
        self.start = 0
        """The first statement that is not answered from a log."""
        self.shared_checks: int | None = None
        """In a rerun: how many checks it has in common with the plan's first path."""
        self._labels = variables.labels
        if log is not None:
            variables.labels = log.leg.labels

    @property
    def is_catching_up(self) -> bool:
        return self._log is not None

    @property
    def is_open(self) -> bool:
        cause = self.stagehand.cause
        return self._log is not None or cause is None or cause.severity is Severity.PASSING

    def sealing(self) -> Undoing:
        self.is_sealed = True
        return Undoing(lambda: setattr(self, "is_sealed", False))

    def _append(
        self, role: Role, name: str, source: str, variables: Sequence[Variable], refs: Sequence[Ref] = ()
    ) -> int:
        while self._log is not None and (leg := self._log.turns_at(len(self.statements))) is not None:
            if leg.moves is not None and role is not Role.JOIN:
                break
            self._turn(self._log)
        refs = [*refs, *(variable.ref for variable in variables if variable.ref is not None)]
        self.refs.update((ref.name, ref) for ref in refs)
        reads = frozenset(variable.index for variable in variables if variable.ref is None)
        roots = frozenset[int]().union(*(variable.roots for variable in variables))
        index, (ops, temporaries) = len(self.statements), self.stagehand.progress()
        inputs, checks = frozenset(ref.name for ref in refs), len(self._inputs.checks)
        where = None if role is Role.IDLE else here()
        statement = Statement(role, name, source, reads, inputs, roots, where, ops, checks, temporaries)
        statement.names = self._inputs.scope.names
        self.statements.append(statement)
        if (log := self._log) is not None:
            self._log = None  # should it not fit
            statement.point, self._log = log.expect(index, statement).point, log
        elif index == MOST_STATEMENTS:
            self.stagehand.refuse(Code.TOO_MANY_CALLS, MOST_STATEMENTS, severity=Severity.EAGER)
        return index

    def _turn(self, log: Log) -> None:
        """Go on as the next path of the replay was traced. After a join, that has its own numbers for all results."""
        leg, variables = log.turn(), self._variables
        self._leave_first_path()
        variables.labels = leg.labels
        if leg.moves is None:
            return
        point, statements = leg.statements[leg.span.start].point, list(leg.statements[: leg.span.start])
        assert point is not None
        roots = dict(point.slots)
        for key, variable in list(variables.live.items()):
            if variable.ref is None and variable.index not in leg.moves:
                variables.live.pop(key, None)
            elif variable.ref is None:
                storage, variable.index = self.statements[variable.index].storage, leg.moves[variable.index]
                statements[variable.index] = dataclasses.replace(statements[variable.index], storage=storage)
                variable.roots = roots[variable.index]
        self.statements[:], variables.steps, self.kept = statements, point.steps, point.kept
        self._inputs.make_room()

    def _leave_first_path(self) -> None:
        if self.shared_checks is None:
            self.shared_checks = len(self._inputs.checks)

    def _arrives(self, index: int) -> BaseException | None:
        """End the rerun's catching up, if this is where the replay stopped. Returns what it raised there."""
        log = self._log
        if log is None or not log.ends_at(index):
            return None
        self._log, self.start, self._variables.labels = None, index, self._labels
        self._leave_first_path()
        self.stagehand.take_over(log.leg.statements[index].temporaries)
        if not log.goes_on:
            self.stagehand.refuse(Code.TOO_MANY_PATHS, severity=Severity.EAGER)
        return log.error

    def end(self) -> None:
        """The body has returned. A last statement lets a replay stop here, as it does for ``verify()``."""
        if self.is_catching_up or (self.is_open and any(item.role is not Role.IDLE for item in self.statements)):
            self.stagehand.catch_up()
            self._arrives(self._append(Role.IDLE, "the end", "None", ()))

    def join(self, position: Hashable) -> Statement | None:
        """Mark a place at which paths may meet. Returns the statement, unless it repeats one from the log."""
        is_new = self._log is None
        self.gradients.clear()  # another path may not have read them
        self.stagehand.catch_up()
        self._arrives(index := self._append(Role.JOIN, "a decision", "True", ()))
        if is_new:
            self.statements[index].point = Point(position)
        elif (point := self.statements[index].point) is not None and point.state is not None:
            self.keep_only(point)
        return self.statements[index] if is_new else None

    def keep_only(self, point: Point) -> None:
        """A path that comes in has no other variables. The step may meet one again, as it does a ``grad``."""
        live, kept = self._variables.live, dict(point.slots)
        for key, variable in list(live.items()):
            if variable.ref is None and variable.index not in kept:
                live.pop(key, None)

    def compute(self, name: str, source: str, variables: Sequence[Variable]) -> Variable:
        """A statement that stands for no call of the step's."""
        index = self._append(Role.COMPUTE, name, source, variables)
        self._arrives(index)
        self.statements[index].result_roots = roots = self.statements[index].roots
        return Variable(name, roots, index=index)

    def branch(self, variable: Variable, differs: str, *others: Variable, refs: Sequence[Ref] = ()) -> None:
        if not self.is_open:
            return
        self._arrives(self._append(Role.BRANCH, variable.label, differs, [variable, *others], refs))
        self._views = [view for view in self._views if view.value() is not None]
        if differs.startswith("type(") or not self._views:
            return
        if any(view is not variable for view in self._views):  # another path would have its temporaries elsewhere
            self.stagehand.refuse(Code.VIEWS_TEMPORARY)

    def require(self, variable: Variable, value: object) -> None:
        constant, name = self._inputs.scope.constant, variable.source
        if value is None or type(value) is bool:
            self.branch(variable, f"{name} is not {value}")
        else:
            self.branch(variable, f"not {constant(same_value)}({name}, {constant(value)})")
            self.required += self.statements[-1:] if self._log is None else ()
