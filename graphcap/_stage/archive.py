"""Keeps what reports need of an instance, in a form that can outlive the instance."""

from collections.abc import Iterator, Sequence

from graphcap._ir.causes import Cause, Code
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import HostCall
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

    def add(self, cache: Cache) -> None:
        self.counts.add(cache.counts)
        self.counts.capturing += cache.ledger.seconds
        if cache.counts.calls:
            self.cause, self.remarks = cache.cause, remarks_of(cache)


def remarks_of(cache: Cache) -> list[Remark]:
    states = cache.states.all()
    plans = [(state.plan, state.hits) for state in states if state.plan is not None]
    calls = sum(hits if plan.is_straight else plan.paths[0].entries[0] for plan, hits in plans)
    remarks = [remark for plan, _ in plans for remark in _host_calls(plan, calls)]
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


def _host_calls(plan: Plan, calls: int) -> Iterator[Remark]:
    for path in plan.paths:
        for index, visits in path.visits():
            if not isinstance(statement := path.statements[index], HostCall) or statement.remark is None:
                continue
            if not calls:
                yield statement.remark
            elif visits:
                yield statement.remark._replace(times=visits / calls, seconds=path.seconds[index][0] / calls)
