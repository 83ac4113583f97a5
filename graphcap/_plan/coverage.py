"""Counts the kernels of a plan's replays that graphs launch, and finds the statements that keep the others out.

Each op of torch's or Warp's that does work counts as one kernel. A backward pass is not heard, and counts as two for
each that it differentiates.
"""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._ir.causes import Cause, Code
from graphcap._ir.ops import flatten
from graphcap._ir.statements import (
    BACKWARD_PASSES,
    OF_SHAPES,
    DynamicSize,
    DynamicValue,
    HostCall,
    Statement,
    autograd_of,
    effects_of,
)
from graphcap._lower.graph import Program
from graphcap._lower.path import Path
from graphcap._plan.plan import Plan

_BACKWARD_KERNELS = 2
_WORTH_PADDING = 0.05
"""Sizes that keep a smaller share of the kernels out of graphs are not worth a change of the results."""


class Coverage(NamedTuple):
    """These counts are of all the replays of a plan, as if each had had today's graphs."""

    kernels: float
    in_graphs: float
    kept_out: Counter[Cause]
    """Each cause names a line, and has the kernels that are launched one by one because of that."""


class _Visit(NamedTuple):
    path: Path
    index: int  # type: ignore[assignment]
    times: int
    segment: Any

    @property
    def statement(self) -> Statement:
        return self.path.statements[self.index]

    @property
    def share(self) -> float:
        """Return the share of this statement's runs that graphs serve."""
        return float(self.segment.share) if self.segment and self.index not in self.segment.facts.ahead else 0.0


def coverage_of(plan: Plan, hits: int) -> Coverage:
    """``hits`` counts the replays, which only a plan with statements does itself."""
    visits = [visit for path in plan.paths for visit in _visits_of(path)]
    passes = [visit for visit in visits if visit.statement.name in BACKWARD_PASSES]
    backward = sum(visit.times * visit.share for visit in passes) / max(sum(visit.times for visit in passes), 1)
    kernels = in_graphs = 0.0
    kept_out, of_sizes = Counter[Cause](), _free_dimension(plan)
    for visit in visits:
        own = visit.times * effects_of(visit.statement).kernels
        behind = _BACKWARD_KERNELS * own * bool(passes and autograd_of(visit.statement).records)
        routes = [other.share for other in visit.segment.family()[1:]] if behind and visit.segment else []
        served = visit.share * (own + behind * max(backward, *routes, 0))
        kernels, in_graphs = kernels + own + behind, in_graphs + served
        if served < own + behind and (cause := _cause_for(visit, of_sizes)) is not None:
            kept_out[cause] += own + behind - served  # type: ignore[assignment]
    for times, count, share in (ops for path in plan.paths for ops in _ops_of(path, hits)):
        kernels, in_graphs = kernels + times * count, in_graphs + times * count * share
    if kept_out[of_sizes] < _WORTH_PADDING * kernels:
        del kept_out[of_sizes]
    return Coverage(kernels, in_graphs, kept_out)


def _visits_of(path: Path) -> Iterator[_Visit]:
    starts = [segment.facts.span.start for segment in path.segments]
    for index, times in path.visits():
        segment = path.segments[at - 1] if (at := bisect.bisect_right(starts, index)) else None
        if times:
            yield _Visit(path, index, times, segment if segment and index in segment.facts.span else None)


def _ops_of(path: Path, hits: int) -> Iterator[tuple[int, int, float]]:
    """Yield how often each group of Warp's ops has been launched, its size, and the share of it in graphs."""
    visits = dict(path.visits())
    for step in path.steps:
        times = visits.get(step.start, path.ends) if path.statements else hits
        if isinstance(step.graphs, Program):
            yield from ((times, len(list(flatten(part.ops))), part in step.graphs.graphs) for part in step.graphs.parts)
        elif step.graphs is not None:
            yield from ((times, len(list(flatten(each.ops))), step.graphs.share) for each in step.graphs.facts.launches)


def _free_dimension(plan: Plan) -> Cause:
    """Name a free dimension of the plan's inputs. One that the step itself resizes is the likely source of the rest."""
    free = [about for path in plan.paths for about in path.guard.about if about.shape and None in about.shape]
    if (about := max(free, key=lambda about: about.written, default=None)) is None or about.shape is None:
        return Cause(Code.VARIES, ("the strides of its inputs",))
    code = Code.SIZE_GROWS if about.written else Code.SIZE_VARIES
    return Cause(code, (about.shape.index(None), about.label), about.where)


def _cause_for(visit: _Visit, of_sizes: Cause) -> Cause | None:
    """Blame a statement's line for its own kernels, or else the line that has kept it from a graph."""
    statement, statements = visit.statement, visit.path.statements
    if isinstance(statement, HostCall):
        return _host_call(statement)
    if visit.segment is not None and visit.segment.refusal is not None:
        refusal: Cause = visit.segment.refusal
        return refusal._replace(where=refusal.where or statement.site.line)
    if visit.share < 1 and statement.varies_with == OF_SHAPES:
        return of_sizes
    if visit.share < 1 and statement.varies_with:
        origin = _origin_of(statement, statements)
        return Cause(Code.VARIES, (origin.name,), origin.site.line)
    if visit.segment is not None and not visit.share and not autograd_of(statement).records:
        return None  # its graph is yet to come
    around = (*statements[visit.index :], *reversed(statements[: visit.index]))
    breaks = (other for other in around if isinstance(other, HostCall) and other.remark is not None)
    return next((_host_call(other) for other in breaks if other.autograd.records or visit.segment is None), None)


def _host_call(statement: HostCall) -> Cause | None:
    return None if statement.remark is None else statement.remark.cause


def _origin_of(statement: Statement, statements: Sequence[Statement]) -> Statement:
    """Return the first call of torch's that has any of what a statement varies with."""
    made = {item.statement for item in statement.varies_with if isinstance(item, DynamicSize | DynamicValue)}
    calls = ((index, other) for index, other in enumerate(statements) if effects_of(other).kernels)
    sharing = (other for index, other in calls if index in made or other.varies_with & statement.varies_with)
    return next(sharing, statement)
