"""Finds where a replay can let go of each result: where eager code would. This pass is pure.

A result is dead once the step's Python has dropped it. No later statement can need it then, on this path or any other.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from graphcap._ir.statements import Dead, Join, Statement

Drops = Mapping[int, Mapping[int, Dead]]
"""This maps a statement to the results that are dropped after it, each with what takes its place."""


def drops_in(statements: Sequence[Statement], span: range, kept: Container[int] = ()) -> Drops:
    """The results of the statements in ``kept`` are not dropped, as a replay reads them later than the step did."""
    last_use = _last_uses(statements, span)
    drops: defaultdict[int, dict[int, Dead]] = defaultdict(dict)
    for index, statement in enumerate(statements[: span.stop + 1]):
        for dead in statement.progress.dead:
            after = max(index - 1, last_use.get(dead, -1))
            while after in span and type(statements[after]) is Join:  # a path that comes in starts behind it
                after += 1
            if after in span and dead not in kept and (mark := statements[dead].result.when_dead) is not None:
                drops[after][dead] = mark
    return dict(drops)


def moved(drops: Drops, statements: Sequence[Statement], ends: Mapping[int, int]) -> Drops:
    """Return the drops with each result in ``ends`` dropped after the statement that it has there."""
    found = {after: {at: mark for at, mark in marks.items() if at not in ends} for after, marks in drops.items()}
    for result, after in ends.items():
        if (mark := statements[result].result.when_dead) is not None:
            found.setdefault(after, {})[result] = mark
    return {after: marks for after, marks in found.items() if marks}


def _last_uses(statements: Sequence[Statement], span: range) -> dict[int, int]:
    """Ops may be launched after a tensor that they point into has died, and count as a use by the next statement."""
    last_use, launched = dict[int, int](), statements[span.start].progress.ops if 0 < span.start < span.stop else 0
    for index, statement in enumerate(statements[span.start : span.stop + 1], span.start):
        last_use.update(dict.fromkeys(statement.reads, index))
        if statement.progress.ops > launched:
            last_use.update((loan.source, index) for loan in statement.progress.loans if isinstance(loan.source, int))
            launched = statement.progress.ops
    return last_use
