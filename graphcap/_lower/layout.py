"""From a sequence of ops to the nodes and edges of a graph. Pure, so that every decision can be tested anywhere."""

from bisect import bisect_right
from collections.abc import Sequence

from graphcap._ir.ops import Node, Op, flatten, serial, whole_footprint
from graphcap._lower.edges import critical_path, dependencies, finish_times, limit_width
from graphcap._warp.ops.device_kernels import MOST_MOVES, is_move

WIDTHS = (4, 16)
MOST_SCHEDULED_OPS = 30_000
"""The edge analysis needs memory quadratic in this."""
_WORTH_TRYING = 0.95
FEWEST_FOR_BRANCHES, _CLEARLY = 12, 0.85
_MOVES_LOOKBACK = 64
_CHEAP_TO_SCHEDULE, _HOT = 32, 8


def launches_before_scheduling(ops: int) -> int:
    """Return how often a graph is launched as a chain first.

    Scheduling costs as much as several eager calls. A graph that is soon dropped would never earn that back.
    """
    return 1 if ops < _CHEAP_TO_SCHEDULE else _HOT


def analyse(ops: Sequence[Op]) -> tuple[Node, ...]:
    """Return one node for each op, with only the edges that the ops' memory demands."""
    needs = dependencies(map(whole_footprint, ops))
    return tuple(Node((op,), after, tuple(map(analyse, op.bodies))) for op, after in zip(ops, needs, strict=True))


def scheduled(analysis: Sequence[Node], width: int, merge: bool = True) -> tuple[Node, ...]:
    """Return a layout with at most ``width`` branches."""
    groups = _merge_moves(analysis, width > 1) if merge else [[i] for i in range(len(analysis))]
    bodies = [tuple(scheduled(body, width, merge) for body in analysis[group[0]].bodies) for group in groups]
    if width == 1:
        needs: list[tuple[int, ...]] = [(number - 1,) if number else () for number in range(len(groups))]
    else:
        group_of = {index: number for number, group in enumerate(groups) for index in group}
        demanded = [sorted({group_of[need] for index in group for need in analysis[index].after}) for group in groups]
        needs = limit_width(demanded, width, [1 + sum(map(length, inner)) for inner in bodies])
    return tuple(
        Node(tuple(analysis[index].ops[0] for index in group), after, inner)
        for group, after, inner in zip(groups, needs, bodies, strict=True)
    )


def _merge_moves(analysis: Sequence[Node], keep_depth: bool) -> list[list[int]]:
    """Let a fill or copy join an earlier one's node if all that it waits for comes before that node.

    With branches, only moves at the same depth join, so that no path grows longer.
    """
    groups: list[list[int]] = []
    group_of: list[int] = []
    depths: list[int] = []
    with_room: dict[int, list[int]] = {}
    for index, ((op,), needs, _) in enumerate(analysis):
        depths.append(1 + max(map(depths.__getitem__, needs), default=0) if keep_depth else 0)
        joined = len(groups)
        if is_move(op):
            open_groups = with_room.setdefault(depths[index], [])
            at = bisect_right(open_groups, max(map(group_of.__getitem__, needs), default=-1))
            if at == len(open_groups):
                open_groups.append(joined)
            elif len(groups[joined := open_groups[at]]) == MOST_MOVES - 1:
                del open_groups[at]
            del open_groups[:-_MOVES_LOOKBACK]
        if joined == len(groups):
            groups.append([])
        groups[joined].append(index)
        group_of.append(joined)
    return groups


def costs(nodes: Sequence[Node]) -> list[int]:
    return [1 + sum(map(length, node.bodies)) for node in nodes]


def longest_path(nodes: Sequence[Node]) -> list[int]:
    return critical_path([node.after for node in nodes], costs(nodes))


def length(nodes: Sequence[Node]) -> int:
    """Count the nodes on the longest path, with each conditional's bodies once."""
    return int(max(finish_times([node.after for node in nodes], costs(nodes)), default=0))


def is_a_chain(nodes: Sequence[Node]) -> bool:
    return length(nodes) == sum(1 for _ in flatten(nodes))


def candidates(ops: Sequence[Op], merge: bool = True) -> list[tuple[Node, ...]]:
    """Return the layouts that are worth timing against each other. The first is a single chain."""
    if not 1 < sum(1 for _ in flatten(ops)) <= MOST_SCHEDULED_OPS:
        return [serial(ops)]
    analysis = analyse(ops)
    layouts = [scheduled(analysis, 1, merge)]
    worth_trying = _WORTH_TRYING * length(layouts[0])
    for width in WIDTHS:
        layout = scheduled(analysis, width, merge)
        if length(layout) > worth_trying or layout == layouts[-1]:
            break
        layouts.append(layout)
    return layouts


def best_guess(ops: Sequence[Op]) -> tuple[Node, ...]:
    """Return one layout for a graph that cannot time several. It has branches only if they clearly shorten it."""
    chain, *wider = candidates(ops)
    is_worth_it = wider and length(chain) >= FEWEST_FOR_BRANCHES and length(wider[-1]) <= _CLEARLY * length(chain)
    return wider[-1] if is_worth_it else chain
