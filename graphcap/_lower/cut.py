"""Cuts a trace into the parts of a path, and only where the host needs the device. This pass is pure.

Torch's calls and Warp's ops that follow each other form a *run*, which one graph can serve. The statements between
runs stay on the host.
"""

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import NamedTuple

from graphcap._ir.ops import Op, has_torch
from graphcap._ir.statements import (
    ACCUMULATES,
    BACKWARD_PASSES,
    CLEARS_CASTS,
    FINDS_HOOKS,
    VJP,
    Branch,
    Compute,
    DeviceCall,
    DynamicSet,
    DynamicSize,
    HostCall,
    Join,
    Settled,
    Statement,
    autograd_of,
    effects_of,
)

FEWEST_IN_A_GRAPH = 4
"""Launching a graph costs about as much as three calls."""
_MOST_TO_REPEAT = 24
"""So many calls of a fixed size may be repeated in the graph for each size around them, to save a launch."""
_QUESTIONS = (Compute, Branch, Settled)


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

    @property
    def has_ops(self) -> bool:
        return any(isinstance(item, Ops) for item in self.items)


class OnHost(NamedTuple):
    """Statements that a replay makes one by one."""

    span: range


class CutFacts(NamedTuple):
    """What the cut depends on, beside the trace."""

    makes_graphs: bool
    """Torch's calls can go into graphs."""
    may_join: Callable[[Op], bool]
    """This tells whether an op can share a graph with them."""
    outer_casts: int | None
    """If a scope of the caller's keeps autocast's cache, this is the depth of that scope."""
    unsteady: Container[Hashable] = ()
    """The tests at these lines have had other outcomes, so no graph is to reach across them."""


def cut(
    statements: Sequence[Statement], span: range, ops: Sequence[Op], facts: CutFacts
) -> Iterator[Run | OnHost | Ops]:
    """Yield the parts for a span of statements, in order. A part begins at each join."""
    recorded = [item for item in statements if type(item) is DeviceCall and item.autograd.retains]
    is_recorded = any(item.autograd.records or item.effects.is_sealed for item in recorded)
    # Calls that autograd records go into graphs all together, or each short run would break them up.
    together = sum(FEWEST_IN_A_GRAPH if item.effects.is_sealed else 1 for item in recorded) if is_recorded else None

    def is_worth_a_graph(run: Run) -> bool:
        if any(isinstance(item, Ops) and has_torch(item.ops) for item in run.items):
            return True
        has_calls = any(isinstance(item, int) and type(statements[item]) is DeviceCall for item in run.items)
        size = together if run.retains and together is not None else run.size
        return facts.makes_graphs and run.varies_with is not None and has_calls and size >= FEWEST_IN_A_GRAPH

    apart = _passes_that_may_break(statements)
    for block in _blocks(statements, _in_order(statements, span, ops), facts.may_join, apart):
        if isinstance(block, Ops):
            yield block
            continue
        alone = _split_casts(statements, block, facts.outer_casts)
        runs = _bridged(statements, runs_of(statements, block, alone), facts.unsteady)
        if loose := _split_tokens(statements, runs):
            runs = _bridged(statements, runs_of(statements, block, alone | loose), facts.unsteady)
        for is_graph, group in itertools.groupby(runs, is_worth_a_graph):
            alike = list(group)
            yield from alike if is_graph else _one_by_one([item for run in alike for item in run.items])


def _in_order(statements: Sequence[Statement], span: range, ops: Sequence[Op]) -> Iterator[Item]:
    """Merge the two lists of a trace. A path that ends by a join launches the ops that come before that."""
    done = statements[span.start].progress.ops if span.start else 0
    for index in range(span.start, span.stop + 1):
        ready = statements[index].progress.ops if index < len(statements) else len(ops)
        if ready > done:
            yield Ops(index, ops[done:ready])
        yield from [index] if index in span else []
        done = ready


def _passes_that_may_break(statements: Sequence[Statement]) -> set[int]:
    """Return the cuts around each backward pass that may meet nodes which no graph has made.

    Such a pass is not captured, which must not keep the calls beside it out of their graphs.
    """
    cuts, start, has_begun, may_break = set[int](), 0, False, False
    for index, statement in enumerate(statements):
        if statement.name == FINDS_HOOKS:
            start = index
        elif statement.name in BACKWARD_PASSES:
            cuts.update((start, index + 1) if may_break else ())
            if statement.name == ACCUMULATES:
                has_begun = may_break = False
        elif autograd_of(statement).records:
            may_break |= _varies_with(statement) != frozenset() and (has_begun or not _only_sets_flags(statement))
            has_begun |= not _only_sets_flags(statement)
    return cuts


def _only_sets_flags(statement: Statement) -> bool:
    return "requires_grad" in statement.name


def _blocks(
    statements: Sequence[Statement], items: Iterator[Item], may_join: Callable[[Op], bool], cuts: Container[int]
) -> Iterator[list[Item] | Ops]:
    """Cut at joins, before the statements in ``cuts``, and around the ops that cannot share a graph with torch's."""
    block: list[Item] = []
    for item in items:
        if isinstance(item, int) and item in cuts:
            yield block
            block = []
        if isinstance(item, int) and type(statements[item]) is Join:
            yield block
            block = []
            continue
        if isinstance(item, int):
            block.append(item)
            continue
        # Warp's own ops stay together, as they are scheduled best that way.
        for is_torch, group in itertools.groupby(item.ops, lambda op: has_torch([op])):
            alike = list(group)
            for ops in [[op] for op in alike] if is_torch else [alike]:
                if all(map(may_join, ops)):
                    block.append(Ops(item.before, ops))
                else:
                    yield from (block, Ops(item.before, ops))
                    block = []
    yield block


def _one_by_one(items: Sequence[Item]) -> Iterator[OnHost | Ops]:
    for first, *rest in (list(group) for _, group in itertools.groupby(items, type)):
        if isinstance(first, Ops):
            yield Ops(first.before, [op for item in (first, *rest) if isinstance(item, Ops) for op in item.ops])
        else:
            yield OnHost(range(first, first + 1 + len(rest)))


def _varies_with(statement: Statement) -> DynamicSet | None:
    """Return what a statement's graphs differ by, or None if it can have none.

    With autograd, a graph for each value of a number would need all the later graphs of its chain once more.
    """
    if not isinstance(statement, DeviceCall):
        return statement.varies_with if statement.name == CLEARS_CASTS else None
    if statement.is_patchable:
        return frozenset()
    return None if statement.autograd.retains and statement.takes_values else statement.varies_with


def _split_casts(statements: Sequence[Statement], block: Sequence[Item], outer_depth: int | None) -> set[int]:
    """Return the statements that share autocast's cache with another that is not in their run. No graph may hold those.

    A graph can read the cache that the caller's own scope keeps, if neither autograd nor a scope of the step's has a
    part in that.
    """
    own = {item: statements[item] for item in block if isinstance(item, int)}
    if not any(autograd_of(item).casts or item.name == CLEARS_CASTS for item in own.values()):
        return set()
    if outer_depth is not None:
        casting = ((at, item, autograd_of(item)) for at, item in own.items() if autograd_of(item).casts)
        users = (
            at
            for at, item, part in casting
            if part.records or effects_of(item).is_sealed or part.cast_depth != outer_depth
        )
        return {*users, *(at for at, item in own.items() if item.name == CLEARS_CASTS)}
    split, sharing = set[int](), list[int]()
    for index, statement in enumerate(statements):
        sharing += [index] if autograd_of(statement).casts or sharing else []
        if statement.name == CLEARS_CASTS:
            calls = (statements[at] for at in sharing if not isinstance(statements[at], _QUESTIONS))
            is_whole = bool(sharing) and sharing[0] in own and index in own
            if not is_whole or any(statements[at].varies_with for at in sharing) or None in map(_varies_with, calls):
                split.update([*sharing, index])
            sharing = []
    return split.union(sharing)


def _split_tokens(statements: Sequence[Statement], runs: Sequence[Run]) -> set[int]:
    """Return all calls of ``vjp`` and of its pullbacks, unless each token both begins and ends in one run."""
    found, is_split = set[int](), False
    for own in ({item for item in run.items if isinstance(item, int)} for run in runs):
        calls = {index for index in own if statements[index].name == VJP}
        later = statements[min(own) : max(own) + 2] if calls else ()
        dead = {index for statement in later for index in statement.progress.dead}
        tokens = {index for index in own if statements[index].result.is_a_token} if calls else set()
        used = {at for index in calls for at in statements[index].reads if statements[at].result.is_a_token}
        found, is_split = found | calls, is_split or not used <= tokens <= dead
    return found if is_split else set()


def runs_of(statements: Sequence[Statement], block: Sequence[Item], alone: Container[int] = ()) -> list[Run]:
    """Group items by what they vary with. Statements that only ask about a run's own tensors stay in it."""
    runs: list[Run] = []
    for item in block:
        if isinstance(item, Ops):
            runs.append(Run([item], frozenset(), len(item.ops)))
        else:
            statement, last = statements[item], runs[-1] if runs else None
            varies_with = None if item in alone else _varies_with(statement)
            if last is not None and last.varies_with is not None and isinstance(statement, _QUESTIONS):
                is_covered = statement.varies_with <= last.varies_with and not last.is_closed
                varies_with = last.varies_with if is_covered else None
            closes = statement.name == ACCUMULATES and varies_with is not None
            runs.append(Run([item], varies_with, type(statement) is DeviceCall, autograd_of(statement).retains, closes))
        _merge_last(runs, _are_alike)
    merged: list[Run] = []
    for run in runs:
        merged.append(run)
        while _merge_last(merged, _are_better_as_one):
            pass
    return merged


def _are_alike(first: Run, second: Run) -> bool:
    """The calls that pick a batch may take numbers, whose every value would then have graphs for autograd."""
    begins_autograd = second.retains and not first.retains
    return first.varies_with == second.varies_with and not (first.varies_with and begins_autograd)


def _are_better_as_one(first: Run, second: Run) -> bool:
    if first.varies_with is None or second.varies_with is None:
        return False
    if first.retains or second.retains:  # the rest of a chain has graphs for each size anyway
        is_short = second.size <= _MOST_TO_REPEAT and not second.has_ops
        return first.retains and bool(first.varies_with) and (is_short or bool(second.varies_with))
    fixed, other = (first, second) if not first.varies_with else (second, first)
    is_by_sizes = all(type(item) is DynamicSize for item in other.varies_with or ())
    is_short = not fixed.varies_with and fixed.size <= _MOST_TO_REPEAT and not fixed.has_ops
    return first.varies_with == second.varies_with or (is_short and is_by_sizes)


def _merge_last(runs: list[Run], belong: Callable[[Run, Run], bool]) -> bool:
    if len(runs) < 2 or runs[-2].is_closed or not belong(*runs[-2:]):
        return False
    second, first = runs.pop(), runs.pop()
    first.items.extend(second.items)  # a copy would take quadratic time
    varies_with = None if first.varies_with is None else first.varies_with.union(second.varies_with or ())
    retains, ahead = first.retains or second.retains, first.ahead | second.ahead
    runs.append(Run(first.items, varies_with, first.size + second.size, retains, second.is_closed, ahead))
    return True


def _bridged(statements: Sequence[Statement], runs: Sequence[Run], unsteady: Container[Hashable]) -> list[Run]:
    """Make one run of two that are parted only by what the host can do before both.

    That is so for an optimiser's arithmetic, and for ``zero_grad`` between a forward and a backward pass.
    """
    merged: list[Run] = []
    for run in runs:
        is_worth_it = len(merged) > 1 and _are_worth_bridging(merged[-2], merged[-1], run)
        if is_worth_it and (ahead := _to_go_ahead(statements, merged[-2], merged[-1], unsteady)) is not None:
            merged.append(run._replace(items=[*merged.pop().items, *run.items], ahead=ahead))
            _merge_last(merged, lambda *_: True)
        else:
            merged.append(run)
    return merged


def _are_worth_bridging(first: Run, host: Run, second: Run) -> bool:
    """A graph for autograd takes longer to launch, and may be given up, so a run that is long enough stays apart."""
    are_fixed = first.varies_with == second.varies_with == frozenset() and host.varies_with is None
    stays_apart = second.retains and not first.retains and first.size >= FEWEST_IN_A_GRAPH
    return are_fixed and not first.is_closed and not stays_apart


def _to_go_ahead(
    statements: Sequence[Statement], run: Run, host: Run, unsteady: Container[Hashable]
) -> frozenset[int] | None:
    """Return the host's statements but for the questions about the run's own tensors, or None if one must wait."""
    first, last, ahead = run.items[0], host.items[-1], set(run.ahead)
    if not isinstance(first, int) or not isinstance(last, int):
        return None
    if statements[first].progress.ops != statements[last].progress.ops:
        return None
    for index in (item for item in host.items if isinstance(item, int)):
        statement = statements[index]
        is_a_question = isinstance(statement, _QUESTIONS)
        if any(at >= first and at not in ahead for at in statement.reads):
            if not is_a_question or statement.varies_with or not ahead.isdisjoint(statement.reads):
                return None
        elif statement.may_come_early if isinstance(statement, HostCall) else is_a_question:
            if type(statement) is Branch and statement.site.line in unsteady:
                return None
            ahead.add(index)
        else:
            return None
    return frozenset(ahead)
