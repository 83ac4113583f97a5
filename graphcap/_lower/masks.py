"""Lets a graph work on all rows under a mask, where the step picks some rows, computes with them and writes them back.

Such a step waits for the number of rows, which nothing needs. Without that wait, the calls on both sides share a graph,
and it serves every number. Calls that are made one by one stay as they are, so a side exit among them finds eager's
results. The notes come from ``_trace/takeover/rows.py``. This pass is pure.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphcap._ir.statements import (
    Branch,
    CallStatement,
    Compute,
    DeviceCall,
    Join,
    OnAllRows,
    Statement,
    as_kind,
)
from graphcap._lower.cut import OnHost
from graphcap._lower.liveness import Drops
from graphcap._lower.runs import Ops, Run

Part = Run | OnHost | Ops


class Pick(NamedTuple):
    """Describes all that a trace does with the rows that one mask has picked."""

    members: Sequence[int]
    """These statements use them."""
    ends: Mapping[int, int]
    """This maps each result among those to the statement after which no path can need it."""

    @property
    def span(self) -> range:
        return range(self.members[0], max(self.members[-1], *self.ends.values()) + 1)


def picks_in(statements: Sequence[Statement], span: range, drops: Drops) -> list[Pick]:
    """Return the picks whose every use can be made on all rows, and none of whose results is kept."""
    origins, members, spoilt = dict[int, int](), dict[int, list[int]](), set[int]()
    for index in span:
        statement, note = statements[index], _note_of(statements[index])
        used = {origins[at] for at in statement.reads if at in origins}
        if note is not None and note.origin in span and used <= {note.origin}:
            origins[index] = note.origin
        elif len(used) == 1 and (type(statement) is Branch or _unpacks(statements, statement)):
            origins[index] = min(used)
        else:
            spoilt |= used
            continue
        members.setdefault(origins[index], []).append(index)
    dropped = {dead: after for after, marks in drops.items() for dead in marks}
    picks = []
    for origin, own in members.items():
        results = (at for at in own if statements[at].result.storage is not None or statements[at].result.when_dead)
        ends = {at: _end_of(statements, at, range(own[-1], dropped.get(at, span.stop)), dropped) for at in results}
        if origin == own[0] and origin not in spoilt and ends and None not in ends.values():
            picks.append(Pick(own, {at: end for at, end in ends.items() if end is not None}))
    return picks


def _note_of(statement: Statement) -> OnAllRows | None:
    return statement.on_all_rows if isinstance(statement, CallStatement) else None


def _unpacks(statements: Sequence[Statement], statement: Statement) -> bool:
    """Tell whether a statement takes the indices out of the tuple that ``nonzero`` may give."""
    at = min(statement.reads)
    return type(statement) is Compute and statement.source == f"r[{at}][0]" and statements[at].result.storage is None


def _end_of(statements: Sequence[Statement], result: int, later: range, dropped: Mapping[int, int]) -> int | None:
    """A local variable may hold a result long after its last use. A join shows that nothing will read it again."""
    if statements[result].result.when_dead is None:
        return None
    for index, join in enumerate(statements[later.start : later.stop + 1], later.start):
        if isinstance(join, Join) and join.point.state is not None and result not in dict(join.point.slots):
            return index - 1
    return dropped.get(result)


def with_masks(statements: Sequence[Statement], picks: Iterable[Pick]) -> list[Statement]:
    """Return the statements as graphs are to have them. A run has a ``watcher`` while it is captured or checked."""
    found = list(statements)
    for index in (index for pick in picks for index in pick.members):
        old = statements[index]
        new = dataclasses.replace(old, varies_with=frozenset(), result=old.result._replace(varies_with=frozenset()))
        if (note := _note_of(old)) is not None:
            new = as_kind(DeviceCall, new, source=f"({note.source}) if watcher else ({old.source})")
        elif type(old) is Branch:
            new = dataclasses.replace(new, source=f"not watcher and ({old.source})")
        found[index] = new
    return found


def cut_with_masks(
    statements: Sequence[Statement], picks: list[Pick], cut: Callable[[Sequence[Statement]], Iterable[Part]]
) -> tuple[list[Pick], Sequence[Statement], list[Part]]:
    """Return the picks that can each lie within one run, the statements with those masked, and the parts."""
    while True:
        parts = list(cut(masked := with_masks(statements, picks) if picks else statements))
        runs = (part for part in parts if isinstance(part, Run) and not part.retains)
        run_of = {at: number for number, run in enumerate(runs) for at in run.numbers}
        whole = [pick for pick in picks if run_of.get(pick.span[0], -1) == run_of.get(pick.span[-1])]
        if len(whole) == len(picks):
            return picks, masked, parts
        picks = whole
