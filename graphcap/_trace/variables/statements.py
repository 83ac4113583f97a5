"""Lists the statements of a trace as they are made or, in the rerun after a side exit, answered from the log."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from graphcap._context.arena import Arena
from graphcap._context.caller import here
from graphcap._cpython.interrupts import Undoing
from graphcap._cpython.warning_hook import Origin
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import same_value
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.listener import PendingWork
from graphcap._ir.ops import Op, Recording
from graphcap._ir.statements import (
    Blocks,
    Branch,
    Compute,
    Dead,
    DynamicSet,
    DynamicValue,
    HostCall,
    Join,
    Point,
    Progress,
    Result,
    Settled,
    Site,
    Statement,
)
from graphcap._ir.temporaries import Temporaries
from graphcap._trace.variables.loans import Loans
from graphcap._trace.variables.log import Log, Repeated
from graphcap._trace.variables.variables import Variable, Variables

MOST_STATEMENTS = 50_000
_THE_END, _A_DECISION = "the end", "a decision"


class RecorderInterface(Protocol):
    """Statements need this much of the recorder. See ``_trace/record/recorder.py``."""

    cause: Cause | None
    splits: list[Cause]
    arena: Arena
    recording: Recording

    @property
    def pending(self) -> PendingWork: ...
    def catch_up(self) -> None: ...
    def perform(self, work: Callable[[], Any], hears_torch: bool) -> tuple[Any, Any]: ...
    def unheard(self, work: Callable[[], Any]) -> Any: ...
    def sealed(self, work: Callable[[], Any]) -> tuple[Any, list[Op] | None]: ...
    def take_over(self, old: Blocks, new: Blocks) -> None: ...
    def refuse(self, code: Code, *data: object, severity: Severity = ...) -> None: ...


class StatementList:
    """Lists the statements of a trace, and keeps those of a rerun in step with the replay's log.

    A rerun must make the replay's calls again in their order, or work would be lost or doubled.

    Its tests and computations may differ, as they depend on which objects are the same. It then *strays*: it finishes
    the call, but leaves no path behind.
    """

    def __init__(self, inputs: Inputs, variables: Variables, recorder: RecorderInterface, log: Log | None) -> None:
        self._inputs, self._variables, self.recorder, self._log = inputs, variables, recorder, log
        self.statements: list[Statement] = []
        self.refs: dict[str, Ref] = {}
        self._views: list[Variable] = []
        self.loans = Loans(inputs, variables)
        self._progress = Progress()
        """This is how things stood when a statement last had the pending work run."""
        self._has_strayed = False
        self.changed_meanwhile: str | None = None
        """A rerun has found that the place with this label does not hold what the replay saw there."""
        self.is_in_a_try: Callable[[], bool] = bool
        self.on_arrival: Callable[[], object] = bool
        self.on_progress: Callable[[], object] = bool
        """This is called now and then, before a call is made a statement."""
        self.made = 0
        """So many statements have been listed, including those that a rerun has put aside at a join."""
        self.gradients: dict[int, Any] = {}
        """This maps a tensor's id to its ``grad``, if a statement has read that since it could last change."""
        self.is_sealed = False
        """Python is running inside a statement, so what it does can be no statement."""
        self._placeholders: dict[int, object] = {}
        """A rerun keeps these for as long as the trace had the results, which a ``grad`` may have held for it."""
        self._unused: list[int] = []
        """The step never gets the results of these statements, such as a tuple that has been unpacked."""
        self._kept_bytes = 0
        """The results for which there is no placeholder take up so much."""
        self.required: list[Statement] = []
        """These branches pin a variable to one of many values."""
        self.start = 0
        """This is the index of the first statement that is not answered from a log."""
        self.shared_checks: int | None = None
        """A rerun has so many checks in common with the plan's first path."""
        self._labels = variables.labels
        if log is not None:
            variables.labels = log.entry.labels

    @property
    def is_catching_up(self) -> bool:
        return self._log is not None

    @property
    def is_open(self) -> bool:
        """Return whether statements are still being listed, which a lasting cause ends."""
        cause = self.recorder.cause
        return self._log is not None or cause is None or cause.severity is Severity.PASSING

    @property
    def holds_a_fixed_view(self) -> bool:
        """Return whether the step has a view of a temporary that cannot follow it into another path's memory."""
        self._views = [view for view in self._views if view.value() is not None]
        return bool(self._views)

    def sealing(self) -> Undoing:
        self.is_sealed = True
        return Undoing(lambda: setattr(self, "is_sealed", False))

    def _run_pending(self) -> None:
        self.recorder.catch_up()
        ops, temporaries = self.recorder.pending.recorded, self.recorder.arena.in_use()
        self._progress = Progress(ops, 0, temporaries, self.loans.listed(self.refs))
        if not self.recorder.recording.bodies:
            self.loans.end_unreachable()

    @property
    def _temporaries(self) -> Temporaries:
        return self._progress.temporaries

    @property
    def has_work(self) -> bool:
        """Tell whether a replay has more to do than to launch the ops as they were recorded."""
        return bool(self.loans) or any(type(statement) is not Settled for statement in self.statements)

    def amend(self, index: int, **fields: Any) -> None:
        """Put a statement with other values for these fields in the place of one that has been listed."""
        self.statements[index] = dataclasses.replace(self.statements[index], **fields)

    def amend_result(self, index: int, **fields: Any) -> None:
        self.amend(index, result=self.statements[index].result._replace(**fields))

    def _logged(self) -> Statement | None:
        """Return what the replay did next, or None unless a rerun is catching up."""
        return None if self._log is None else self._log.statement(len(self.statements))

    def logged_call(self) -> str | None:
        """Return the name of the call that the replay made next, if a rerun is catching up and that is known."""
        return old.name if (old := self._logged()) is not None and type(old) is not Branch else None

    def _lines_up(self, name: str, waits: bool, is_optional: bool) -> bool:
        """Bring the log to a statement that is about to be made. Return False if the replay has made none such.

        With ``is_optional``, the step's own call will do as well, as it has no effect or is recorded as ops.
        """
        while self._log is not None and (old := self._logged()) is not None:
            is_in_step = not waits or self._log.ops_before(len(self.statements)) == self.recorder.pending.recorded
            if type(old) is not Branch and old.name == name and old.site.line in (None, here()) and is_in_step:
                break
            if type(old) is Branch or (_has_no_effect(old) and not is_optional):
                self._skip(old)
            elif is_optional:
                self._has_strayed = True
                return False
            else:
                error, self._log = self._log.error_at(len(self.statements)), None
                self.recorder.refuse(Code.STRAYS, severity=Severity.EAGER)
                raise error
        return True

    def pass_tests(self) -> None:
        """The rerun has not made the tests that come next in the log, and will not. It may end at one of them."""
        while (old := self._logged()) is not None and type(old) is Branch:
            self._skip(old)

    def _skip(self, old: Statement) -> None:
        self._has_strayed = True
        self._arrives(self._append(type(old), old.name, old.source, ()))

    def _append(
        self, kind: type[Statement], name: str, source: str, variables: Sequence[Variable], refs: Sequence[Ref] = ()
    ) -> int:
        if self._log is not None and self._log.turns_at(len(self.statements)) is not None:
            self._turn(self._log)
        refs = [*refs, *(variable.ref for variable in variables if variable.ref is not None)]
        self.refs.update((ref.name, ref) for ref in refs)
        reads = frozenset(variable.index for variable in variables if variable.ref is None)
        varies_with = DynamicSet().union(*(variable.varies_with for variable in variables))
        index, inputs, checks = len(self.statements), frozenset(ref.name for ref in refs), len(self._inputs.checks)
        site = Site(None if kind is Settled else here(), Origin.of(self._inputs.frame), self.is_in_a_try())
        ops, _, temporaries, loans, _ = self._progress
        progress = Progress(ops, checks, temporaries, loans, self._take_dead())
        statement = kind(name, source, reads, inputs, varies_with, site, progress)
        self.statements.append(statement)
        self.made += 1
        if (log := self._log) is not None:
            old = log.entry.statements[index]
            for dead in old.progress.dead:
                self._placeholders.pop(dead, None)
            if isinstance(old, Join) and kind is Join:
                self.amend(index, point=old.point)
            self._has_strayed |= reads != old.reads and not log.ends_at(index)
            if log.verifies and not self._has_strayed:
                log.repeated.append(Repeated(statement, self._inputs.scope.names, old, log.entry.constants))
        elif index == MOST_STATEMENTS:
            self.recorder.refuse(Code.TOO_MANY_CALLS, MOST_STATEMENTS, severity=Severity.EAGER)
        return index

    def _take_dead(self) -> Sequence[int]:
        """Return the results that have died since the last statement, as far as a rerun could do without them."""
        died, late = self._variables.died, self._variables.late
        if not died and not self._unused:
            return ()
        dead, self._unused = self._unused, []
        while died:
            if late.get((variable := died.popitem()[0]).index) is variable:
                dead.append(variable.index)
        results = ((index, self.statements[index].result) for index in dead)
        return [index for index, result in results if result.when_dead and not result.views_temporary]

    def _turn(self, log: Log) -> None:
        """Go on as the next path of the replay was traced. After a join, that has its own numbers for all results."""
        entry, variables = log.turn(), self._variables
        self._leave_first_path()
        variables.labels = entry.labels
        if entry.moves is None:
            return
        join, statements = entry.statements[entry.span.start], list(entry.statements[: entry.span.start])
        assert isinstance(join, Join)
        point = join.point
        varies_with, moves = dict(point.slots), entry.moves.variables
        self._placeholders = {moves[at]: item for at, item in self._placeholders.items() if at in moves}
        for key, variable in list(variables.live.items()):
            if variable.ref is None and variable.index not in moves:
                variables.drop(key)
            elif variable.ref is None:
                storage, variable.index = self.statements[variable.index].result.storage, moves[variable.index]
                theirs = statements[variable.index]
                statements[variable.index] = dataclasses.replace(theirs, result=theirs.result._replace(storage=storage))
                variable.varies_with = varies_with[variable.index]
        variables.late = {variable.index: variable for variable in variables.live.values() if variable.ref is None}
        self.statements[:], variables.steps, self._unused = statements, point.steps, []
        self.recorder.arena.renumber(entry.moves.temporaries, point.allocations)
        self._progress = self._progress._replace(temporaries=self.recorder.arena.in_use(), loans=())
        self.loans.end_unreachable()
        self._inputs.reset_limit()

    def _leave_first_path(self) -> None:
        if self.shared_checks is None:
            self.shared_checks = len(self._inputs.checks)

    def _arrives(self, index: int) -> BaseException | None:
        """End the rerun's catching up, if this is where the replay stopped. Return what it raised there."""
        log = self._log
        if log is None or not log.ends_at(index):
            return None
        self._log, self.start, self._variables.labels = None, index, self._labels
        self._leave_first_path()
        self.recorder.take_over(log.entry.statements[index].progress.temporaries, self._temporaries)
        log.release()
        self._placeholders.clear()
        self.on_arrival()
        if self.changed_meanwhile is not None:
            self.recorder.refuse(Code.CHANGED_MEANWHILE, self.changed_meanwhile, severity=Severity.EAGER)
        elif not log.goes_on or self._has_strayed:
            self.recorder.refuse(Code.STRAYS if log.goes_on else Code.TOO_MANY_PATHS, severity=Severity.EAGER)
        elif self.holds_a_fixed_view:
            self.recorder.refuse(Code.VIEWS_TEMPORARY)
        if log.error is not None and log.is_interrupted:
            raise log.error
        return log.error

    def end(self) -> None:
        """The body has returned. A last statement lets a replay stop here, as it does for ``verify()``."""
        self._lines_up(_THE_END, waits=True, is_optional=False)
        if self.is_catching_up or (self.is_open and self.has_work):
            self._run_pending()
            self._arrives(self._append(Settled, _THE_END, "None", ()))

    def join(self, position: Hashable) -> int | None:
        """Mark a place at which paths may meet. Return the statement's number, unless it repeats one from the log."""
        self.gradients.clear()  # another path may not have read them
        if not self._lines_up(_A_DECISION, waits=True, is_optional=True) or not self.is_open:
            return None
        is_new = self._log is None
        self._run_pending()
        self._arrives(index := self._append(Join, _A_DECISION, "True", ()))
        if is_new:
            self.amend(index, point=Point(position))
        elif isinstance(join := self.statements[index], Join) and join.point.state is not None:
            self.keep_only(join.point)
        return index if is_new else None

    def keep_only(self, point: Point) -> None:
        """A path that comes in has no other variables. The step may meet one again, as it does a ``grad``."""
        live, kept = self._variables.live, dict(point.slots)
        for key, variable in list(live.items()):
            if variable.ref is None and variable.index not in kept:
                self._variables.drop(key)
        self.loans.end_unreachable()

    def compute(
        self, name: str, source: str, variables: Sequence[Variable], is_dynamic: bool = False
    ) -> Variable | None:
        """Add a statement that stands for no call of the step's. Return None if the replay has made none such.

        A result that ``is_dynamic`` may have any value, whatever it is computed from.
        """
        if not self._lines_up(name, waits=False, is_optional=True):
            return None
        index = self._append(Compute, name, source, variables)
        self._arrives(index)
        varies_with: DynamicSet = frozenset({DynamicValue(index)}) if is_dynamic else self.statements[index].varies_with
        self.amend(index, result=Result(varies_with))
        return Variable(name, varies_with, index=index)

    def logged_result(self, variable: Variable, otherwise: Any) -> Any:
        """Return what the replay got for a variable that ``compute`` has just made, if a rerun is catching up."""
        return otherwise if self._log is None else self._result_from(self._log, variable.index)

    def _result_from(self, log: Log, index: int) -> Any:
        if type(result := log.result(index)) is Dead:
            result = self._placeholders[index] = self.recorder.perform(result.placeholder, False)[0]
        return result

    def branch(self, variable: Variable, differs: str) -> bool:
        """Add a test that fails if ``differs`` is true. Return False if the replay has made no such test."""
        if (old := self._logged()) is not None and (type(old) is not Branch or old.site.line != here()):
            self._has_strayed = True
            return False
        if self.is_open:
            self._test(variable.label, differs, [variable])
        return True

    def _test(self, name: str, differs: str, variables: Sequence[Variable], refs: Sequence[Ref] = ()) -> None:
        self._arrives(self._append(Branch, name, differs, variables, refs))

    def require(self, variable: Variable, value: object) -> bool:
        constant, name = self._inputs.scope.constant, variable.source
        if value is None or type(value) is bool:
            return self.branch(variable, f"{name} is not {value}")
        is_tested = self.branch(variable, f"not {constant(same_value)}({name}, {constant(value)})")
        self.required += self.statements[-1:] if self._log is None and type(value) is not np.bool_ else ()
        return is_tested


def _has_no_effect(statement: Statement) -> bool:
    return statement.only_asks if isinstance(statement, HostCall) else isinstance(statement, Compute | Settled | Join)
