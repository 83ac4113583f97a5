"""One replay: it takes the steps of a plan's first path, and turns to another path wherever a test fails."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import warp as wp

from graphcap import _torch
from graphcap._cpython.interrupts import is_interrupt
from graphcap._guards.guards import Guarded
from graphcap._ir.ledger import Ledger
from graphcap._ir.listener import Call
from graphcap._ir.runs import Exit, Release, Step
from graphcap._ir.statements import (
    BACKWARD_PASSES,
    Branch,
    CallStatement,
    Dead,
    Join,
    Settled,
    Statement,
    Way,
    effects_of,
)
from graphcap._ir.temporaries import Temporaries
from graphcap._lower.path import Path
from graphcap._lower.steps import PathStep
from graphcap._plan.logbook import Logbook
from graphcap._trace.takeover import host_functions, locks
from graphcap._trace.variables import views
from graphcap._trace.variables.log import GuardedState, LogEntry
from graphcap._warp.ops.basic import carry_over

_START, _NO_LOG = Way(0, 0), Logbook()
_SECONDS_BETWEEN_LOOKS = 0.1


class SideExit(NamedTuple):
    path: Path
    exit: Exit
    log: Sequence[LogEntry]
    misses: Sequence[Guarded]
    """These checks kept the call from the paths that go on from the exit."""
    states: Mapping[int, GuardedState]
    """``Log`` describes these."""

    @property
    def is_at_end(self) -> bool:
        return type(self.path.statements[self.exit.at]) is Settled and self.exit.error is None

    @property
    def has_polled(self) -> bool:
        """Tell whether a loop has ended for another thread's or a handler's sake, as it is likely to do again."""
        return self.exit.error is None and type(self.path.statements[self.exit.at]) is Join and not self.misses

    @property
    def may_try_again(self) -> bool:
        """Tell whether the call at the exit has had no effect, should it have run out of memory."""
        statement = self.path.statements[self.exit.at]
        effects, is_on_lists = effects_of(statement), statement.name.startswith("_foreach_")
        is_in_parts = effects.is_sealed or statement.name in BACKWARD_PASSES or (is_on_lists and bool(effects.written))
        return isinstance(statement, CallStatement) and not is_in_parts

    @property
    def wrong_guess(self) -> Statement | None:
        """Return the statement to blame if an upload has changed its size, or a test in a graph's run its outcome."""
        statements, at = self.path.statements, self.exit.at
        if not self.is_at_a_test:
            return None
        if any(at in segment.facts.ahead for segment in self.path.segments):
            return statements[at]
        return next((statements[read] for read in statements[at].reads if statements[read].result.is_an_upload), None)

    @property
    def is_at_a_test(self) -> bool:
        """Only there can another path begin."""
        return self.exit.error is None and type(self.path.statements[self.exit.at]) is Branch


class Paths(Protocol):
    """A replay needs this much of a ``Plan``."""

    device: wp.Device
    paths: list[Path]
    uses_torch: bool
    differentiates: bool
    orders_streams: bool
    has_host_functions: bool
    likely: Sequence[int]
    ledger: Ledger


class Replay:
    __slots__ = "_call _checked _found _log _looked_at _mark _reached _results _stretches _plan".split()

    def __init__(self, plan: Paths, found: list[Any], call: Call, checked: Callable[[PathStep], Step] | None) -> None:
        """Under ``verify()``, ``checked`` gives what to run for each step, and the replay ends in a side exit."""
        self._plan, self._call, self._checked = plan, call, checked
        self._found: dict[int, Any] = {0: found}
        """This maps the number of each path to what its guard has returned."""
        self._results: list[Any] = [None] * plan.paths[0].span.stop
        self._stretches: list[tuple[Way, int]] = []
        """This lists each way taken since the last join, with the statement at which the replay left that path."""
        self._log = _NO_LOG
        self._reached: dict[int, int] = {}
        """This maps each path to the furthest statement reached since the replay last copied its results."""
        self._mark: tuple[Way, int, list[Any], list[tuple[Way, int]], int, Logbook] | None = None
        """An interrupt between steps resumes here: the latest place up to which the log is sure to be whole."""
        self._looked_at = 0.0
        """A loop last made sure at this time that the step's Python state is as it was."""

    def run(self) -> Any:
        """Return the call's result, or a ``SideExit``."""
        try:
            if self._plan.has_host_functions:
                with host_functions.setting("has_changed", self._has_changed):
                    way, exit, misses = self._follow_paths()
            else:
                way, exit, misses = self._follow_paths()
        except BaseException as error:
            if self._mark is None or not is_interrupt(error):
                raise
            way, at, self._results, self._stretches, stretches, self._log = self._mark
            del self._stretches[stretches:]
            self._stretches.append((way, at))
            exit, misses = Exit(at, error), []
        path = self._plan.paths[way.path]
        if exit is None and self._checked is not None:
            self._stretches.append((way, (exit := Exit(len(path.statements) - 1)).at))
        if exit is not None:
            return self._leave(path, exit, misses)
        path.ends += 1
        self._take_out(path.effects.escaping, everywhere=False)
        result = None if path.apply is None else path.apply(self._found[way.path], False, self._results)
        if path.effects.copies_arrays and self._plan.orders_streams:
            self._wait_for_copies()
        return result

    def _follow_paths(self) -> tuple[Way, Exit | None, list[Guarded]]:
        """Go as far as the paths lead. Return the last way, and where and why the replay left that, if it did."""
        plan, way, taken = self._plan, _START, {0}
        path = plan.paths[0]
        path.entries[0] += 1
        exit = self._take(way, 0, path.first_wait) if path.first_wait else None
        if exit is None:
            for number in plan.likely:  # a guard reads only what was there at the start, so let it overlap the device
                self._found[number] = plan.paths[number].guard.check(*self._call)
            exit = self._take(way, path.first_wait)
        while exit is not None:
            self._mark = way, exit.at, self._results, self._stretches, len(self._stretches), self._log
            self._stretches.append((way, exit.at))
            self._reached[way.path] = max(exit.at, self._reached.get(way.path, 0))
            if not isinstance(outcome := self._way_on(plan.paths[way.path], exit), Way):
                return way, exit, outcome
            way = outcome
            is_at_a_join = type(plan.paths[way.path].statements[way.start]) is Join
            self._mark = way, way.start, self._results, self._stretches, len(self._stretches), self._log
            taken.add(way.path)
            exit = self._take(way, plan.paths[way.path].joins[way.start] if is_at_a_join else 0)
        plan.likely = list(taken - {0})
        return way, None, []

    def _take(self, way: Way, start: int, stop: int | None = None) -> Exit | None:
        """Run these steps of a path, and return the exit at which they stopped early, if they did."""
        path, found, results = self._plan.paths[way.path], self._found[way.path], self._results
        step, checked = None, self._checked
        try:
            for step in path.steps[start:stop]:
                if (outcome := (step.run if checked is None else checked(step))(found, results)) is not None:
                    while isinstance(outcome, Release):
                        self._release(outcome)
                        outcome = outcome.then(found, results)
                    if outcome is not None:
                        return outcome
        except BaseException as error:
            if step is None or not is_interrupt(error):
                raise
            return Exit(min(step.start, len(path.statements) - 1), error)
        return None

    def _release(self, release: Release) -> None:
        values = [self._results[at] for at in release.indices]
        if self._plan.differentiates and _torch.training.handover.is_needed(values, release.records):
            self._take_out(range(len(self._results)))
        elif values:
            self._exchange(self._copies_of(values, _torch.results.copies_of))

    def _way_on(self, path: Path, exit: Exit) -> Way | list[Guarded]:
        """Get ready for the way that fits. If none does, returns what the guards of the others have missed."""
        misses: list[Guarded] = []
        path.exits[exit.at] += 1
        for way in path.ways.get(exit.at, ()) if exit.error is None else ():
            other = self._plan.paths[way.path]
            if way.path not in self._found:
                self._found[way.path] = other.guard.check(*self._call)
            if type(found := self._found[way.path]) is not list:
                misses.append(other.guard.about[found[0]])
                continue
            if (
                way.moves is None
                and other.first_test
                and (failure := other.first_test(found, self._results)) is not None
            ):
                if isinstance(failure, Exit) and failure.error is not None and is_interrupt(failure.error):
                    raise failure.error
                continue
            comes_back = self._reached.get(way.path, -1) > way.start  # its graphs may be launched a second time
            if comes_back and self._is_stale():
                break
            if comes_back:
                self._take_out(range(exit.at) if way.moves is None else way.moves.variables)
            if temporaries := path.statements[exit.at].progress.temporaries:
                self._carry_over(
                    path.statements[: exit.at], temporaries, other.statements[way.start].progress.temporaries, way
                )
            if way.moves is None:
                self._results += [None] * (other.span.stop - len(self._results))
            else:
                way = self._renumber(way, other)
            if comes_back:
                self._log, self._reached = self._log.settled(), {}
            other.entries[way.start] += 1
            return way
        return misses

    def _is_stale(self) -> bool:
        """A loop may be waiting for another thread or a signal handler to change what it reads."""
        now = perf_counter()
        self._looked_at = self._looked_at or now
        if now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = now
        return self._has_changed()

    def _has_changed(self) -> bool:
        return any(path.reruns.is_stale(self._call, found) for path, found in self._admitted())

    def _admitted(self) -> list[tuple[Path, list[Any]]]:
        return [(self._plan.paths[at], found) for at, found in self._found.items() if type(found) is list]

    def _wait_for_copies(self) -> None:
        """The step has ordered another stream after its results, and so would not have that wait for their copies."""
        if self._plan.device.is_cuda:
            wp.synchronize_stream(self._plan.device.stream)
        if self._plan.uses_torch and _torch.uses_cuda():
            _torch.loaded().cuda.current_stream().synchronize()

    def _carry_over(self, made: Sequence[Statement], old: Temporaries, theirs: Temporaries, way: Way) -> None:
        """Another path has its temporaries elsewhere. NumPy's views of them move along."""
        new = theirs if way.moves is None else {ours: theirs[at] for ours, at in way.moves.temporaries.items()}
        carry_over(old, new)
        viewing = (
            view for view, statement in zip(self._results, made, strict=False) if statement.result.views_temporary
        )
        if moved := {id(view): views.moved(view, old, new) for view in viewing}:
            self._log_stretches()  # the log keeps each view as its statement made it
            self._results = list(map(moved.get, map(id, self._results), self._results))

    def _leave(self, path: Path, exit: Exit, misses: Sequence[Guarded]) -> SideExit:
        """An interrupt is the step's affair only where it may catch that, or clean up after it."""
        if (error := exit.error) is not None and is_interrupt(error):
            exit = Exit(self._past_the_drops(path, exit.at), error)
            if not path.statements[exit.at].site.is_in_a_try:
                raise error
            locks.release_all()  # the rerun takes them again, as far as it gets
        self._take_out(range(exit.at), leaves_the_plan=True)
        self._wait_for_copies()  # the rest of the step may use any stream
        self._log_stretches()
        states = {
            id(other.statements): GuardedState(
                other.reruns.readings(found), functools.partial(other.reruns.is_stale, self._call, found)
            )
            for other, found in self._admitted()
        }
        return SideExit(path, exit, self._log.for_a_rerun(), misses, states)

    def _past_the_drops(self, path: Path, at: int) -> int:
        """An interrupt may have come further on than is known. The step cannot resume where it would miss a result."""
        later = (after for after in path.drops if after >= at)
        done = [after + 1 for after in later if any(type(self._results[dead]) is Dead for dead in path.drops[after])]
        at = min(max(done, default=at), len(path.statements) - 1)
        self._stretches[-1] = self._stretches[-1][0], at
        return at

    def _log_stretches(self) -> None:
        entries = []
        for way, stop in self._stretches:
            path, span = self._plan.paths[way.path], range(way.start, stop)
            results, reruns = self._results[way.start : stop], path.reruns
            entries.append(LogEntry(path.statements, reruns.constants, reruns.labels, span, results, way.moves))
        self._log, self._stretches = self._log.extended(entries), []

    def _renumber(self, way: Way, other: Path) -> Way:
        """Come in at a join, and return the way that the log is to show for that."""
        assert way.moves is not None
        self._log_stretches()
        carried = {theirs: self._results[ours] for ours, theirs in way.moves.variables.items()}
        self._results = [None] * other.span.stop
        for index, value in carried.items():
            self._results[index] = value
        if self._checked is None and (shorter := self._log.without_cycle(other.statements, way.start, carried)):
            self._log, moves = shorter
            return way._replace(moves=moves)
        return way

    def _take_out(self, indices: Collection[int], everywhere: bool = True, leaves_the_plan: bool = False) -> None:
        """Exchange these results for copies, where a graph would overwrite them. No others are needed any more."""
        results, plan = self._results, self._plan
        if not plan.uses_torch:
            return
        values = [results[at] for at in indices]
        if plan.differentiates:
            copies = self._copies_of(values, _torch.training.handover.copies_of, everywhere, leaves_the_plan)
        else:
            copies = self._copies_of(values, _torch.results.copies_of)
        if everywhere:
            self._exchange(copies)
        elif copies:
            for at in indices:
                results[at] = copies.get(id(results[at]), results[at])
            if plan.orders_streams:
                self._wait_for_copies()

    def _copies_of(self, values: list[Any], copy: Callable[..., dict[int, Any]], *options: bool) -> dict[int, Any]:
        try:
            return copy(values, *options)
        except RuntimeError as error:
            if not _torch.is_out_of_memory(error):
                raise
            gradients = _torch.training.handover.gradients() if self._plan.differentiates else []
            _torch.shortage.give_away([*values, *gradients], self._plan.ledger)
        return copy(values, *options)

    def _exchange(self, copies: Mapping[int, Any]) -> None:
        """A rerun is given each result from wherever it first appeared."""
        for listed in (self._results, *self._log.unsettled()) if copies else ():
            listed[:] = map(copies.get, map(id, listed), listed)
        if copies and self._plan.orders_streams:
            self._wait_for_copies()
