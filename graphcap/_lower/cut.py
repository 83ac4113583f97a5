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
    OF_SHAPES,
    VJP,
    Compute,
    DeviceCall,
    Join,
    Statement,
    autograd_of,
    effects_of,
)
from graphcap._lower.bridges import across_a_check, bridged
from graphcap._lower.runs import FEWEST_IN_A_GRAPH, QUESTIONS, Item, Ops, Run, is_by_sizes, runs_of, variation_of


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
    is_at_a_check: Callable[[int], bool] = lambda _: False
    """This tells whether a join comes just before a test that only ever raises."""
    entry: int | None = None
    """The path ends by coming in at the join with this number."""


def cut(
    statements: Sequence[Statement], span: range, ops: Sequence[Op], facts: CutFacts
) -> Iterator[Run | OnHost | Ops]:
    """Yield the parts for a span of statements, in order. A part begins at each join that no run holds."""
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

    crossable = set() if recorded else _joins_to_cross(statements, facts)
    for runs in _runs_of_blocks(statements, _in_order(statements, span, ops), facts, crossable):
        if isinstance(runs, Ops):
            yield runs
            continue
        for is_graph, group in itertools.groupby(_up_to_last_joins(statements, runs), is_worth_a_graph):
            alike = list(group)
            yield from alike if is_graph else _one_by_one(statements, [item for run in alike for item in run.items])


def _joins_to_cross(statements: Sequence[Statement], facts: CutFacts) -> set[int]:
    """Return the joins before tests of a size that are unlikely to fail: checks, and further tests of the same size.

    A run has a graph for each size, and none for a size that fails its tests. So a launch need not make them.
    """
    found, decided = set[int](), None
    for index, (join, test) in enumerate(itertools.pairwise(statements)):
        if type(join) is Join:
            is_of_sizes = type(test) is Compute and bool(test.varies_with) and is_by_sizes(test.varies_with)
            if is_of_sizes and index != facts.entry and (test.varies_with == decided or facts.is_at_a_check(index)):
                found.add(index)
            else:
                decided = test.varies_with
    return found


def _up_to_last_joins(statements: Sequence[Statement], runs: Sequence[Run]) -> Iterator[Run]:
    """End each run before a join that none of its work follows, so that other paths can come in there."""
    for run in runs:
        stop = len(run.items)
        for at, item in reversed(list(enumerate(run.items))):
            if isinstance(item, Ops) or not isinstance(statements[item], (*QUESTIONS, Join)):
                break
            stop = at if type(statements[item]) is Join else stop
        yield run._replace(items=run.items[:stop])
        yield from [Run(run.items[stop:], None, 0)] if stop < len(run.items) else []


def _runs_of_blocks(
    statements: Sequence[Statement], items: Iterator[Item], facts: CutFacts, crossable: Container[int]
) -> list[list[Run] | Ops]:
    found: list[list[Run] | Ops] = []
    for block in _blocks(statements, items, facts.may_join, _passes_that_may_break(statements), crossable):
        if isinstance(block, Ops):
            found.append(block)
            continue
        alone, runs = set[int](), runs_of(statements, block)
        while not (split := _split_casts(statements, runs, facts.outer_casts)) <= alone:
            runs = runs_of(statements, block, alone := alone | split)
        runs = bridged(statements, runs, facts.unsteady)
        if loose := _split_tokens(statements, runs):
            runs = bridged(statements, runs_of(statements, block, alone | loose), facts.unsteady)
        before = found[-1] if found and isinstance(found[-1], list) else []
        join = block[0] - 1 if before and len(runs) > 1 and isinstance(block[0], int) else None
        may_cross = join is not None and join != facts.entry and facts.is_at_a_check(join)
        if may_cross and (whole := across_a_check(statements, before[-1], runs[0], runs[1])) is not None:
            before[-1:] = whole, *runs[2:]
        else:
            found.append(runs)
    return found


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
            # The items of its result belong to its graph.
            later = (at for at in range(index + 1, len(statements)) if not isinstance(statements[at], QUESTIONS))
            cuts.update((start, next(later, len(statements))) if may_break else ())
            if statement.name == ACCUMULATES:
                has_begun = may_break = False
        elif autograd_of(statement).records:
            may_break |= variation_of(statement) != frozenset() and (has_begun or not _only_sets_flags(statement))
            has_begun |= not _only_sets_flags(statement)
    return cuts


def _only_sets_flags(statement: Statement) -> bool:
    return "requires_grad" in statement.name


def _blocks(
    statements: Sequence[Statement],
    items: Iterator[Item],
    may_join: Callable[[Op], bool],
    cuts: Container[int],
    crossable: Container[int],
) -> Iterator[list[Item] | Ops]:
    """Cut at joins, before the statements in ``cuts``, and around the ops that cannot share a graph with torch's."""
    block: list[Item] = []
    for item in items:
        if isinstance(item, int) and item in cuts:
            yield block
            block = []
        if isinstance(item, int) and type(statements[item]) is Join and item not in crossable:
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


def _one_by_one(statements: Sequence[Statement], items: Sequence[Item]) -> Iterator[OnHost | Ops]:
    def kind_of(item: Item) -> type:
        return Join if isinstance(item, int) and type(statements[item]) is Join else type(item)

    for first, *rest in (list(group) for kind, group in itertools.groupby(items, kind_of) if kind is not Join):
        if isinstance(first, Ops):
            yield Ops(first.before, [op for item in (first, *rest) if isinstance(item, Ops) for op in item.ops])
        else:
            yield OnHost(range(first, first + 1 + len(rest)))


def _split_casts(statements: Sequence[Statement], runs: Sequence[Run], outer_depth: int | None) -> set[int]:
    """Return the statements that share autocast's cache with another that is not in their run. No graph may hold those.

    A graph can read the cache that the caller's own scope keeps, if neither autograd nor a scope of the step's has a
    part in that.
    """
    run_of = {at: number for number, run in enumerate(runs) for at in run.numbers}
    own = {at: statements[at] for at in run_of}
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
            is_whole = bool(sharing) and index in own and run_of.get(sharing[0]) == run_of[index]
            if not is_whole or runs[run_of[index]].varies_with not in (frozenset(), OF_SHAPES):
                split.update([*sharing, index])
            sharing = []
    return split.union(sharing)


def _split_tokens(statements: Sequence[Statement], runs: Sequence[Run]) -> set[int]:
    """Return all calls of ``vjp`` and of its pullbacks, unless each token both begins and ends in one run."""
    found, is_split = set[int](), False
    for own in (set(run.numbers) for run in runs):
        calls = {index for index in own if statements[index].name == VJP}
        later = statements[min(own) : max(own) + 2] if calls else ()
        dead = {index for statement in later for index in statement.progress.dead}
        tokens = {index for index in own if statements[index].result.is_a_token} if calls else set()
        used = {at for index in calls for at in statements[index].reads if statements[at].result.is_a_token}
        found, is_split = found | calls, is_split or not used <= tokens <= dead
    return found if is_split else set()
