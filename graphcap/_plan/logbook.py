"""Keeps the log of a replay, from which a rerun is answered if the replay leaves its plan.

The passes of a loop are left out. When a replay comes back to a join, the step is in the same state as it was there
before, but for the values of its variables. So the log goes back to that first visit, and gives the rerun the later
values in place of the earlier. Neither the log nor a rerun then grows with the number of passes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._ir.statements import Moves, Statement
from graphcap._trace.variables.log import LogEntry


class _Page(NamedTuple):
    """Holds one entry, and leads to those before it."""

    before: "_Page | None"
    entry: LogEntry
    carried: "_Carried | None"


class _Carried(NamedTuple):
    """The entry begins at a join to which the replay has come back, with these values in these variables."""

    indices: Sequence[int]
    values: list[Any]


class Logbook(NamedTuple):
    """Each change gives a new logbook, so that an interrupt can go back to an earlier one."""

    last: _Page | None = None
    first_settled: _Page | None = None
    """This page and those before it hold no living result that a graph could overwrite."""
    carried: _Carried | None = None
    """This is for the next entry."""

    def _pages(self, until: _Page | None = None) -> Iterator[_Page]:
        page = self.last
        while page is not None and page is not until:
            yield page
            page = page.before

    def extended(self, entries: Sequence[LogEntry]) -> "Logbook":
        last, carried = self.last, self.carried
        for entry in entries:
            last, carried = _Page(last, entry, carried), None
        return Logbook(last, self.first_settled, carried)

    def settled(self) -> "Logbook":
        return Logbook(self.last, self.last, self.carried)

    def unsettled(self) -> Iterator[list[Any]]:
        """Yield the lists of results that may lie in a graph's memory."""
        yield from [self.carried.values] if self.carried else []
        for page in self._pages(self.first_settled):
            yield from (page.entry.results, page.carried.values) if page.carried else (page.entry.results,)

    def without_cycle(
        self, statements: Sequence[Statement], join: int, carried: Mapping[int, Any]
    ) -> tuple["Logbook", Moves | None] | None:
        """Return the log up to an earlier visit of a join, and the moves of the entry that goes on from there.

        Return None if there was no such visit, or if a rerun would not take a variable's value from the log.
        """
        visits = (page for page in self._pages() if page.entry.statements is statements and join in page.entry.span)
        if (page := next(visits, None)) is None or any(statements[at].result.views_temporary for at in carried):
            return None
        entry, values = page.entry, _Carried(list(carried), list(carried.values()))
        if join == entry.span.start:
            return Logbook(page.before, None, values), entry.moves
        head = entry._replace(span=range(entry.span.start, join), results=entry.results[: join - entry.span.start])
        return Logbook(page._replace(entry=head), None, values), None

    def for_a_rerun(self) -> list[LogEntry]:
        """Return the entries, in which each carried value has replaced the result that first filled its variable."""
        pages = list(self._pages())[::-1]
        for page in pages:
            for index, value in zip(*page.carried, strict=True) if page.carried else ():
                _replace_origin(page, index, value)
        return [page.entry for page in pages]


def _replace_origin(page: _Page, index: int, value: object) -> None:
    while index < page.entry.span.start:
        if (moves := page.entry.moves) is not None:
            index = next(ours for ours, theirs in moves.variables.items() if theirs == index)
        assert page.before is not None
        page = page.before
    page.entry.results[index - page.entry.span.start] = value
