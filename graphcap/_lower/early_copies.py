"""Finds the results that a call returns or keeps, and that can leave their graphs' memory before the call ends.

At the end of a call the device has little left to do, and stands idle while the host copies. Just before a wait for
long work, the host has that time to spare. This pass is pure.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphcap._ir.statements import Branch, DeviceCall, HostCall, Join, Settled, Statement, autograd_of
from graphcap._lower.cut import OnHost
from graphcap._lower.liveness import Drops, last_uses
from graphcap._lower.runs import Ops, Run

_FEWEST_RESULTS = 4
_LONG_WORK = 64
"""So many calls of torch's keep the device busy for as long as the copies take. Any of Warp's ops may."""


class EarlyCopies(NamedTuple):
    results: Sequence[int]
    """No later statement of the path uses these."""
    others: Sequence[int]
    """These stay where they are, and so must each result that turns out to share memory with one."""


def early_copies(
    statements: Sequence[Statement], span: range, parts: Sequence[Run | OnHost | Ops], kept: Iterable[int], drops: Drops
) -> dict[int, EarlyCopies]:
    """Return the copies to make just before each part, by its place in the list. ``kept`` has the results to copy."""
    left = {at for at in kept if type(statements[at]) is DeviceCall and statements[at].result.storage is not None}
    if len(left) < _FEWEST_RESULTS or any(autograd_of(statement).retains for statement in statements):
        return {}
    found, work, last_use = {}, 0, last_uses(statements, span)
    for number, part in enumerate(parts):
        if isinstance(part, Ops):
            work += _LONG_WORK
        elif isinstance(part, Run):
            work = 0 if part.behind or part.checks else work + part.size + _LONG_WORK * part.has_ops
        elif any(isinstance(call := statements[at], HostCall) and call.reads_back for at in part.span):
            start = part.span.start
            ready = {at for at in left if last_use.get(at, at) < start}
            if work >= _LONG_WORK and len(ready) >= _FEWEST_RESULTS:
                gone = ready.union(*(dead for after, dead in drops.items() if after < start))
                made = (at for at in range(start) if type(statements[at]) not in (Branch, Join, Settled))
                found[number], left = EarlyCopies(sorted(ready), [at for at in made if at not in gone]), left - ready
            work = 0
    return found
