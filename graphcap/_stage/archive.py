"""Keeps what reports need of an instance, in a form that can outlive the instance."""

from collections import Counter
from collections.abc import Iterator, Sequence

from graphcap import _torch
from graphcap._ir.causes import Cause, Code
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import HostCall
from graphcap._plan.coverage import coverage_of
from graphcap._plan.plan import Plan
from graphcap._stage.cache import Cache
from graphcap._stage.counts import Counts


class Archive:
    """Adds up the counts of instances that have died."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.cause: Cause | None = None
        """This cause, like the remarks, is that of the instance that died last."""
        self.remarks: Sequence[Remark] = ()
        self.in_graphs = 0.0

    def add(self, cache: Cache) -> None:
        self.counts.add(cache.counts)
        self.counts.capturing += cache.ledger.seconds
        if cache.counts.calls:
            self.cause, self.remarks = cache.cause, remarks_of(cache)
            self.in_graphs = share_in_graphs(cache)


def share_in_graphs(cache: Cache) -> float:
    """Return the share of a call's kernels that graphs launch, in the mode that has served the latest call."""
    if cache.cause is not None and cache.follower is not None and cache.rests_following:
        return min(cache.follower.matcher.ops_in_graphs / max(cache.follower.kernels, 1), 1.0)
    states = cache.states.all()
    if cache.cause is not None and not any(state.plan is None for state in states):
        return 0.0
    found = [
        (coverage_of(state.plan, state.hits), state.hits) for state in states if state.plan and not state.objection
    ]
    served = sum(hits * each.in_graphs / each.kernels for each, hits in found if each.kernels)
    return served / max(sum(state.hits for state in states), 1)


def remarks_of(cache: Cache) -> list[Remark]:
    states = cache.states.all()
    plans = [(state.plan, state.hits) for state in states if state.plan is not None]
    calls = sum(hits if plan.is_straight else plan.paths[0].entries[0] for plan, hits in plans)
    remarks = _with_shares([remark for plan, _ in plans for remark in _host_calls(plan, calls)], plans)
    lines = dict.fromkeys(cause.where for _, cause in cache.feedback.fixing_sizes if cause.where)
    remarks += (Remark(Cause(Code.NEEDS_SIZE, where=line), (line,), True) for line in lines)
    if cache.cause is None:
        return remarks
    if any(state.plan is None for state in states) or not states:
        remarks += cache.findings.remarks
    known = {remark.cause.code for remark in remarks if not remark.is_host_call}
    causes = [state.trace.cause for state in states]
    if cache.findings.stuck and cache.history.misses and cache.misses.latest and not any(causes):
        causes.append(Cause(Code.KEEPS_MISSING, (cache.misses.latest[-1],)))
    for cause in filter(None, (*causes, cache.cause, cache.findings.stuck)):
        if cause.code not in known and not (cause.earlier and known):
            known.add(cause.code)
            remarks.append(Remark(cause._replace(earlier=None), (cause.where,) if cause.where else ()))
    return remarks


def _with_shares(remarks: Sequence[Remark], plans: Sequence[tuple[Plan, int]]) -> list[Remark]:
    """Add how much each remark keeps out of graphs, and remarks for the other lines that keep some out."""
    found = [coverage_of(plan, hits) for plan, hits in plans]
    kept_out, kernels = sum((each.kept_out for each in found), Counter[Cause]()), sum(each.kernels for each in found)
    if not _torch.usable() or not _torch.capturer.makes_graphs():
        return list(remarks)  # on the CPU no change to the step would put a call of torch's into a graph
    known = [remark._replace(kept_out=kept_out.pop(remark.cause, 0) / (kernels or 1)) for remark in remarks]
    sites = ((cause, (cause.where,) if cause.where else (), count) for cause, count in kept_out.items())
    return [*known, *(Remark(cause, site, True, kept_out=count / kernels) for cause, site, count in sites)]


def _host_calls(plan: Plan, calls: int) -> Iterator[Remark]:
    for path in plan.paths:
        for index, visits in path.visits():
            if not isinstance(statement := path.statements[index], HostCall) or statement.remark is None:
                continue
            if not calls:
                yield statement.remark
            elif visits:
                yield statement.remark._replace(times=visits / calls, seconds=path.seconds[index][0] / calls)
