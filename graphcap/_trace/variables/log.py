"""What a replay had done when it left its plan, and the place in that which the step's rerun has reached."""

import threading
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._cpython.interrupts import has_handlers, is_interrupt
from graphcap._ir.statements import Moves, Statement
from graphcap.errors import GraphcapError, VerificationError


class LogEntry(NamedTuple):
    """A stretch of one path."""

    statements: Sequence[Statement]
    """All of the path's."""
    constants: Mapping[str, object]
    """Their sources use these names."""
    labels: frozenset[str]
    """The numbers that were variables when the path was traced."""
    span: range
    results: list[Any]
    """Those of the span."""
    moves: Moves | None
    """If it was entered by a join."""

    @property
    def ops(self) -> int:
        first = self.statements[self.span.start].progress.ops if self.span.start or self.moves is not None else 0
        return self.statements[self.span.stop].progress.ops - first


class GuardedState(NamedTuple):
    """The Python state that one path of a replay has relied on. See ``_trace/recall.py``."""

    readings: Mapping[Hashable, object]
    is_stale: Callable[[], bool]


class Repeated(NamedTuple):
    """A statement of a rerun and the one that the replay made in its place, each with the constants of its source."""

    new: Statement
    new_constants: Mapping[str, object]
    old: Statement
    old_constants: Mapping[str, object]


class Log:
    def __init__(
        self,
        entries: Sequence[LogEntry],
        states: Mapping[int, GuardedState],
        spares: Container[int],
        error: BaseException | None = None,
        goes_on: bool = False,
        verifies: bool = False,
    ) -> None:
        """``goes_on``: whether the rest of the call is worth tracing.

        ``states``: by the id of a path's statements. Each has a guard of its own, asked at a moment of its own.
        ``spares``: the ids of the tensors that stand for several results. See ``_plan/spares.py``.
        """
        self.states, self.spares = states, spares
        self.is_stale = any(state.is_stale() for state in states.values())
        """Something else has changed what the step reads since the replay began."""
        self.has_other_writers = self.is_stale or threading.active_count() > 1 or has_handlers()
        """That may also happen during the rerun."""
        self.verifies, self.repeated = verifies, list[Repeated]()
        self._entries, self.error, self.goes_on = list(entries)[::-1], error, goes_on
        self.locks: set[Any] = set()
        """Those that the rerun of an interrupted replay has taken."""
        self.launched = sum(entry.ops for entry in entries)
        self.entry = self._entries.pop()
        self._offset = 0
        """How many more ops the rerun has met than the path of this entry had at the same place."""

    def turns_at(self, index: int) -> LogEntry | None:
        """The next entry, if it begins in place of this statement."""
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
        """What the replay did in this place. Where it went on by another path, that is this path's first test."""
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

    def error_at(self, index: int) -> GraphcapError:
        """For a rerun that has come to another call than this one."""
        old = self.statement(index)
        return (VerificationError if self.verifies else GraphcapError)(
            f"the step did not reach {old.name} ({old.site.line}) again when it was run a second time to finish a "
            "replay, so something that it reads has changed unguarded. Either its ignore= or trust= is wrong, or "
            "another thread has replaced an object that it uses without taking a lock."
        )
