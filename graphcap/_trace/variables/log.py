"""A log says what a replay had done when it left its plan. The rerun that finishes the call reads it in order."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._cpython.interrupts import has_handlers, is_interrupt
from graphcap._ir.statements import Moves, Statement
from graphcap.errors import GraphcapError, VerificationError


class LogEntry(NamedTuple):
    """A replay has gone through this span of one path."""

    statements: Sequence[Statement]
    """These are all the statements of the path, and not only those of the span."""
    constants: Mapping[str, object]
    """The statements' sources use these names."""
    labels: frozenset[str]
    """The numbers with these labels were variables when the path was traced."""
    span: range
    results: list[Any]
    """The statements of the span gave these."""
    moves: Moves | None
    """This is None unless the replay came in by a join."""

    @property
    def ops(self) -> int:
        first = self.statements[self.span.start].progress.ops if self.span.start or self.moves is not None else 0
        return self.statements[self.span.stop].progress.ops - first


class GuardedState(NamedTuple):
    """One path of a replay has relied on this Python state. See ``_trace/recall.py``."""

    readings: Mapping[Hashable, object]
    is_stale: Callable[[], bool]


class Repeated(NamedTuple):
    """Pairs a statement of a rerun with the one that the replay made in its place, each with its constants."""

    new: Statement
    new_constants: Mapping[str, object]
    old: Statement
    old_constants: Mapping[str, object]


class Log:
    def __init__(
        self,
        entries: Sequence[LogEntry],
        states: Mapping[int, GuardedState],
        error: BaseException | None = None,
        goes_on: bool = False,
        verifies: bool = False,
    ) -> None:
        """``goes_on`` says that the rest of the call is worth tracing.

        ``states`` goes by the id of a path's statements, as each path's guard was asked at a moment of its own.
        """
        self.states = states
        self.is_stale = any(state.is_stale() for state in states.values())
        """Something else has changed what the step reads since the replay began."""
        self.has_other_writers = self.is_stale or threading.active_count() > 1 or has_handlers()
        """Another thread or a handler may change what the step reads during the rerun."""
        self.verifies, self.repeated = verifies, list[Repeated]()
        self._entries, self.error, self.goes_on = list(entries)[::-1], error, goes_on
        self.locks: set[Any] = set()
        """The rerun of an interrupted replay has taken these locks."""
        self.launched = sum(entry.ops for entry in entries)
        self._results = [entry.results for entry in entries]
        self.entry = self._entries.pop()
        self._offset = 0
        """The rerun has met so many more ops than the path of the current entry had at the same place."""

    def turns_at(self, index: int) -> LogEntry | None:
        """Return the next entry, if it begins in place of this statement."""
        return self._entries[-1] if self._entries and index == self.entry.span.stop else None

    def turn(self) -> LogEntry:
        before, self.entry = self.entry, self._entries.pop()
        self._offset += (
            before.statements[before.span.stop].progress.ops - self.entry.statements[self.entry.span.start].progress.ops
        )
        return self.entry

    def ends_at(self, index: int) -> bool:
        return not self._entries and index == self.entry.span.stop

    def statement(self, index: int) -> Statement:
        """Return what the replay did here. Where it turned to another path, that is the new path's first test."""
        entry = self.turns_at(index)
        return (self.entry if entry is None or entry.moves is not None else entry).statements[index]

    @property
    def is_interrupted(self) -> bool:
        return self.error is not None and is_interrupt(self.error)

    @property
    def readings(self) -> Mapping[Hashable, object]:
        return self.states[id(self.entry.statements)].readings

    def ops_before(self, index: int) -> int:
        return self.entry.statements[index].progress.ops + self._offset

    def result(self, index: int) -> Any:
        return self.entry.results[index - self.entry.span.start]

    def release(self) -> None:
        """Let the results die when the step drops them, now that the rerun has caught up."""
        for results in self._results:
            results.clear()

    def error_at(self, index: int) -> GraphcapError:
        """Return the error for a rerun that has come to another call than the replay made here."""
        old = self.statement(index)
        return (VerificationError if self.verifies else GraphcapError)(
            f"the step did not reach {old.name} ({old.site.line}) again when it was run a second time to finish a "
            "replay, so something that it reads has changed unguarded. Either its ignore= or trust= is wrong, or "
            "another thread has replaced an object that it uses without taking a lock."
        )
