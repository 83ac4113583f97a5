"""Groups torch's calls and Warp's ops into *runs*, each of which one graph can serve. This pass is pure."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from graphcap._ir.ops import Op
from graphcap._ir.statements import (
    ACCUMULATES,
    CLEARS_CASTS,
    OF_SHAPES,
    Branch,
    Compute,
    DeviceCall,
    DynamicSet,
    DynamicSize,
    Join,
    Settled,
    Statement,
    autograd_of,
)

FEWEST_IN_A_GRAPH = 4
"""Launching a graph costs about as much as three calls."""
_MOST_TO_REPEAT = 24
"""So many calls of a fixed size may be repeated in the graph for each size around them, to save a launch."""
QUESTIONS = (Compute, Branch, Settled)


class Ops(NamedTuple):
    """Ops that are launched just before the statement with this number."""

    before: int
    ops: Sequence[Op]


Item = int | Ops
"""A statement, by its number, or ops."""


class Run(NamedTuple):
    """Device work that one graph can serve, with the questions that it asks about its own tensors."""

    items: list[Item]
    varies_with: DynamicSet | None
    """Its graphs differ by these. It is None for statements that no graph can stand for."""
    size: int
    retains: bool = False
    """Autograd records some of it."""
    is_closed: bool = False
    """Nothing may follow in its graph."""
    ahead: frozenset[int] = frozenset()
    """These of its statements are the host's. They need nothing of the others, and so are made first."""
    checks: Mapping[int, bool] = {}
    """These of its statements read a flag back, and are expected to give these values. A graph reads them last."""
    behind: frozenset[int] = frozenset()
    """These of its statements read back a number that the others do not need, and so wait until after the graph."""

    @property
    def numbers(self) -> list[int]:
        """List its statements."""
        return [item for item in self.items if isinstance(item, int)]

    @property
    def has_ops(self) -> bool:
        return any(isinstance(item, Ops) for item in self.items)


def variation_of(statement: Statement) -> DynamicSet | None:
    """Return what a statement's graphs differ by, or None if it can have none.

    With autograd, a graph for each value of a number would need all the later graphs of its chain once more.
    """
    if not isinstance(statement, DeviceCall):
        return statement.varies_with if statement.name == CLEARS_CASTS else None
    if statement.is_patchable:
        return frozenset()
    return None if statement.autograd.retains and statement.takes_values else statement.varies_with


def is_by_sizes(varies_with: DynamicSet | None) -> bool:
    """Tell whether something varies with nothing but sizes that depend on data."""
    return varies_with is not None and all(type(item) is DynamicSize for item in varies_with)


def runs_of(statements: Sequence[Statement], block: Sequence[Item], alone: Container[int] = ()) -> list[Run]:
    """Group items by what they vary with. Statements that only ask about a run's own tensors stay in it."""
    runs: list[Run] = []
    for item in block:
        if isinstance(item, Ops):
            runs.append(Run([item], frozenset(), len(item.ops)))
        else:
            statement, last = statements[item], runs[-1] if runs else None
            varies_with = None if item in alone else variation_of(statement)
            if last is not None and last.varies_with is not None and isinstance(statement, (*QUESTIONS, Join)):
                is_covered = statement.varies_with <= last.varies_with and not last.is_closed
                varies_with = last.varies_with if is_covered else None
            closes = statement.name == ACCUMULATES and varies_with is not None
            runs.append(Run([item], varies_with, type(statement) is DeviceCall, autograd_of(statement).retains, closes))
        _merge_last(runs, lambda *pair: _are_alike(*pair) or _fills_a_result(statements, *pair))
    fewer: list[Run] = []
    for run in runs:
        fewer.append(run)
        if len(fewer) > 2 and _enclose(*fewer[-3:]):
            fewer[-3:] = [functools.reduce(merged, fewer[-3:])]
        while _merge_last(fewer, are_better_as_one):
            pass
    return fewer


def _are_alike(first: Run, second: Run) -> bool:
    """The calls that pick a batch may take numbers, whose every value would then have graphs for autograd."""
    begins_autograd = second.retains and not first.retains
    return first.varies_with == second.varies_with and not (first.varies_with and begins_autograd)


def _fills_a_result(statements: Sequence[Statement], first: Run, second: Run) -> bool:
    """Recognise ``zeros(n).scatter_add_(0, index, rows)``. Apart, a graph's input would join autograd in place."""
    if first.varies_with != second.varies_with or not is_by_sizes(first.varies_with) or not second.numbers:
        return False
    call = statements[second.numbers[0]]
    return type(call) is DeviceCall and bool(call.effects.written) and not set(call.reads).isdisjoint(first.numbers)


def _enclose(first: Run, middle: Run, last: Run) -> bool:
    """A few fixed calls get no graph of their own, and must not part two runs that vary alike."""
    is_plain = not any(run.retains or run.is_closed for run in (first, middle, last))
    is_short = middle.varies_with == frozenset() and middle.size < FEWEST_IN_A_GRAPH and not middle.has_ops
    return is_plain and is_short and bool(first.varies_with) and first.varies_with == last.varies_with


def are_better_as_one(first: Run, second: Run) -> bool:
    if first.varies_with is None or second.varies_with is None:
        return False
    if first.retains or second.retains:  # the rest of a chain has graphs for each size anyway
        is_short = second.size <= _MOST_TO_REPEAT and not second.has_ops
        return first.retains and bool(first.varies_with) and (is_short or bool(second.varies_with))
    fixed, other = (first, second) if not first.varies_with else (second, first)
    is_short = not fixed.varies_with and fixed.size <= _MOST_TO_REPEAT and not fixed.has_ops
    # The sizes of a growing cache hardly come back, so it must not draw the layers around it into its graphs.
    is_minor = other.varies_with == OF_SHAPES and (fixed.size < FEWEST_IN_A_GRAPH or 2 * fixed.size <= other.size)
    return first.varies_with == second.varies_with or (is_short and (is_by_sizes(other.varies_with) or is_minor))


def _merge_last(runs: list[Run], belong: Callable[[Run, Run], bool]) -> bool:
    if len(runs) < 2 or runs[-2].is_closed or not belong(*runs[-2:]):
        return False
    runs[-2:] = [merged(*runs[-2:])]
    return True


def merged(first: Run, second: Run) -> Run:
    """Return one run for two. It takes over the list of the first, as a copy would take quadratic time."""
    first.items.extend(second.items)
    varies_with = None if first.varies_with is None else first.varies_with.union(second.varies_with or ())
    size, retains, checks = first.size + second.size, first.retains or second.retains, {**first.checks, **second.checks}
    ahead, behind = first.ahead | second.ahead, first.behind | second.behind
    return Run(first.items, varies_with, size, retains, second.is_closed, ahead, checks, behind)
