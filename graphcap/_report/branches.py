"""Describes a plan with host work as a tree of plain records, with how often replays have taken each path."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcap._ir.statements import DeviceCall, HostCall
from graphcap._lower.path import Path
from graphcap._messages import placed, words_for
from graphcap._plan.plan import MOST_PATHS, Plan
from graphcap._report.guarded import count
from graphcap._report.outline import Outline, outlines_of_path

_MOST_CALLS = 12


class PathSummary(NamedTuple):
    number: int
    parent: int | None
    taken: str
    """This says where the path leaves its parent, and how often."""
    end: str
    joins: int | None
    work: Sequence[str]
    outlines: Sequence[Outline]


def branches_of(plan: Plan) -> list[PathSummary]:
    paths = plan.paths
    ways = ((number, way) for number, path in enumerate(paths) for ways in path.ways.values() for way in ways)
    parents = {way.path: number for number, way in ways if way.moves is None}
    return [_summary(paths, number, parents.get(number)) for number in range(len(paths))]


def _summary(paths: Sequence[Path], number: int, parent: int | None) -> PathSummary:
    path = paths[number]
    start, stop = path.span.start, path.span.stop
    taken = f"taken {count(path.entries[start], 'time')}"
    if parent is not None:
        older, first = paths[parent], path.statements[start]
        came = sum(older.entries[at] - older.exits[at] for at in range(older.span.start, start)) + older.entries[start]
        test = placed(f"on another outcome of {first.name.removeprefix('the result of ')}", first.site.line)
        taken = f"{test}, taken {path.entries[start]:,} of {count(came, 'time')}"
    joins = path.ways[stop][0].path if stop < len(path.statements) else None
    if joins is None:
        end = f"ends the call {count(path.ends, 'time')}"
    else:
        end = placed(f"joins path {joins}", path.statements[stop].site.line)
    return PathSummary(number, parent, taken, end, joins, list(_work(path)), outlines_of_path(path))


def _work(path: Path) -> Iterator[str]:
    own = [path.statements[index] for index in path.span]
    if calls := sum(type(statement) is DeviceCall for statement in own):
        graphs = sum(len(segment.graphs) for segment in path.segments)
        yield f"{count(calls, 'torch call')} in {count(graphs, 'graph')}"
    # Those that may come early are torch's bookkeeping, such as a profiler's ranges.
    host_calls = (statement for statement in own if type(statement) is HostCall and not statement.may_come_early)
    on_host = Counter(placed(statement.name, statement.site.line) for statement in host_calls)
    for call, times in list(on_host.items())[:_MOST_CALLS]:
        yield f"host call {call}" + (f" [{times} times]" if times > 1 else "")
    if len(on_host) > _MOST_CALLS:
        yield f"and {len(on_host) - _MOST_CALLS} more host calls"


def as_text(branches: Sequence[PathSummary], number: int = 0) -> Iterator[str]:
    branch, children = branches[number], [other.number for other in branches if other.parent == number]
    yield f"Path {number}, {branch.taken}; {branch.end}"
    yield from (f"{'|' if children else ' '}   {line}" for line in branch.work)
    for child in children:
        first, *rest = as_text(branches, child)
        yield f"+-- {first}"
        yield from (f"{' ' if child == children[-1] else '|'}   {line}" for line in rest)


def bounds_of(plan: Plan) -> Iterator[str]:
    if any(segment.is_full for path in plan.paths for segment in path.segments):
        yield "A run of torch calls has as many graphs as it may. For further sizes its calls are made one by one."
    segments = (segment for path in plan.paths for outer in path.segments for segment in outer.family())
    for words in dict.fromkeys(words_for(segment.refusal) for segment in segments if segment.refusal is not None):
        yield f"A run of torch calls has been made one by one, as {words}."
    if plan.lost_exits:
        bound = f", as a plan holds at most {MOST_PATHS}" if len(plan.paths) >= MOST_PATHS else ""
        yield f"{count(plan.lost_exits, 'call')} left the plan and added no path to it{bound}."
