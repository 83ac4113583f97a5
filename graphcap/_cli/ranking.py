"""Decides, in pure functions, which functions of a profile are worth a stage."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

LEAST_CALLS = 5
"""With ``--capture``, the fifth call is the first that can be a replay."""
MANY = 20
MOST_LAUNCHES = 20_000
"""A call with more takes very long to trace, so a function within it is the better stage."""
MOST_SECONDS_PER_LAUNCH = 1e-3
"""A function that takes longer between its launches spends its time on something else."""
LEAST_SHARE, LEAST_SHARE_TO_REMARK = 0.05, 0.1
LEAST_SHARE_OF_PARTS, LEAST_LAUNCHES_OF_A_PART = 0.5, 100
"""The parts of a step that cannot be a stage must have that share together, or so many launches a call each."""
MOST_ROWS = 8


class Function(NamedTuple):
    """This function, or body of a module, was running during a launch. The times are those of a typical call."""

    name: str
    where: str
    calls: int
    launches_per_call: int
    seconds: float
    seconds_between_launches: float
    target: str | None = None
    """``--capture`` names the function so, if it can."""
    objection: str = ""
    """This says why ``--capture`` cannot name the function, and what to write instead."""
    is_stage: bool = False
    is_tried: bool = True
    obstacle: str = ""
    """A trace has shown that the function would not replay. This says why, and what to change."""
    period: tuple[int, int] = (0, 0)
    """The function's first and last launches have these numbers among the program's."""


class LaunchSite(NamedTuple):
    stack: tuple[Function, ...]
    """The outermost function comes first."""
    line: str
    """The innermost function was at this line."""
    is_small: bool


class Ranking(NamedTuple):
    """Each list has the most launches first."""

    suggested: list[tuple[Function, int]]
    stages: list[Function]
    """These are decorated already."""
    unnamed: list[Function]
    """These would be suggested if ``--capture`` could name them."""
    loops: list[tuple[Function, str]]
    """These run too rarely for a stage, and launch again and again at this line."""
    large: list[Function]
    """These would be suggested if their launches were small."""
    blocked: list[Function]
    """These would be suggested if they replayed."""
    fragments: list[tuple[Function, int]]
    """These would replay, but are so small a part of a step that cannot that they would cost more than they save."""


def rank(launches: Mapping[LaunchSite, int]) -> Ranking:
    total = sum(launches.values())
    within = _tally((function, count) for site, count in launches.items() for function in set(site.stack))
    small = _tally((each, count) for site, count in launches.items() if site.is_small for each in set(site.stack))
    often = {function for function in within if _is_hot(function)}
    hot = {function for function in often if 2 * small[function] >= within[function]}
    named = {function for function in hot if function.target is not None}
    named -= {function for function in named if _only_drives(function, named, launches)}
    blocked = {function for function in named if function.obstacle}
    named -= blocked
    stages = {function for function in within if function.is_stage}

    served = _by_outermost(launches, named | stages)
    rest = {site: count for site, count in launches.items() if (named | stages).isdisjoint(site.stack)}
    suggested = [(each, count) for each, count in served if each in named - stages and count >= LEAST_SHARE * total]
    suggested = [(each, count) for each, count in suggested if not _only_sets_up(each, count, suggested[0])]

    def notable(counts: Iterable[tuple[Function, int]]) -> list[Function]:
        return [function for function, count in counts if count >= LEAST_SHARE_TO_REMARK * total]

    unnamed = {function for function in hot if function.target is None and function.objection}
    repeated = {site: count for site, count in rest.items() if site.is_small and count >= LEAST_CALLS and site.stack}
    repeated = {site: count for site, count in repeated.items() if often.isdisjoint(site.stack)}
    drivers = notable(_tally((site.stack[-1], count) for site, count in repeated.items()).most_common())
    lines = {site.stack[-1]: site.line for site in reversed(repeated)}
    loops = [(function, lines[function]) for function in drivers if function.calls < LEAST_CALLS]
    obstacles = [each for each in notable(_by_outermost(launches, blocked | named | stages)) if each in blocked]
    covered = sum(count for _, count in suggested) + sum(count for each, count in served if each in stages)
    are_parts = bool(obstacles or loops) and covered < LEAST_SHARE_OF_PARTS * total
    fragments = [pair for pair in suggested if are_parts and pair[0].launches_per_call < LEAST_LAUNCHES_OF_A_PART]
    return Ranking(
        [pair for pair in suggested if pair not in fragments][:MOST_ROWS],
        [function for function, _ in _by_outermost(launches, stages)],
        notable(_by_outermost(rest, unnamed)),
        loops,
        notable(_by_outermost(rest, often - hot)),
        obstacles,
        fragments,
    )


def _tally(counts: Iterable[tuple[Function, int]]) -> collections.Counter[Function]:
    tally: collections.Counter[Function] = collections.Counter()
    for function, count in counts:
        tally[function] += count
    return tally


def _by_outermost(launches: Mapping[LaunchSite, int], among: set[Function]) -> Sequence[tuple[Function, int]]:
    firsts = ((next((each for each in site.stack if each in among), None), count) for site, count in launches.items())
    return _tally((function, count) for function, count in firsts if function is not None).most_common()


def _is_hot(function: Function) -> bool:
    is_busy = function.seconds_between_launches <= MOST_SECONDS_PER_LAUNCH * function.launches_per_call
    return function.calls >= LEAST_CALLS and is_busy


def _only_sets_up(function: Function, count: int, busiest: tuple[Function, int]) -> bool:
    """In a short run, a function that builds a model may seem a minor step. It is done before the real one starts."""
    return function.period[1] < busiest[0].period[0] and LEAST_CALLS * count < busiest[1]


def _only_drives(outer: Function, named: set[Function], launches: Mapping[LaunchSite, int]) -> bool:
    """Return whether a function is like an epoch: rare or very long, with its launches in far more frequent calls."""
    if outer.calls >= MANY and outer.launches_per_call <= MOST_LAUNCHES:
        return False
    steps = {function for function in named if function.calls >= MANY * outer.calls}
    inner = [(site.stack[site.stack.index(outer) :], count) for site, count in launches.items() if outer in site.stack]
    return sum(count for stack, count in inner if not steps.isdisjoint(stack)) >= 0.9 * sum(count for _, count in inner)
