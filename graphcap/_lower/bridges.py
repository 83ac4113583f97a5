"""Joins runs of device work across statements of the host's, which are then made before the graph or after it.

Should one of those not go as it did in the trace, the graph is left out or its work thrown away, and all statements
are made one by one in their own order. This pass is pure.
"""

from collections.abc import Container, Hashable, Sequence

from graphcap._ir.statements import DIFFERENTIATES, Branch, DeviceCall, HostCall, Join, Statement
from graphcap._lower.runs import FEWEST_IN_A_GRAPH, QUESTIONS, Run, merged

# Before the graph


def bridged(statements: Sequence[Statement], runs: Sequence[Run], unsteady: Container[Hashable]) -> list[Run]:
    """Make one run of two that are parted only by what the host can do before both.

    That is so for an optimiser's arithmetic, and for ``zero_grad`` between a forward and a backward pass.
    """
    found: list[Run] = []
    for run in runs:
        is_worth_it = len(found) > 1 and _are_worth_bridging(found[-2], found[-1], run)
        if is_worth_it and (ahead := _to_go_ahead(statements, found[-2], found[-1], unsteady)) is not None:
            host = found.pop()
            found[-1] = merged(found[-1], run._replace(items=[*host.items, *run.items], ahead=ahead))
        else:
            found.append(run)
    return found


def _are_worth_bridging(first: Run, host: Run, second: Run) -> bool:
    """A graph for autograd takes longer to launch, and may be given up, so a run that is long enough stays apart."""
    stays_apart = second.retains and not first.retains and first.size >= FEWEST_IN_A_GRAPH
    return _are_fixed_around(first, host, second) and not stays_apart


def _are_fixed_around(first: Run, host: Run, second: Run) -> bool:
    return first.varies_with == second.varies_with == frozenset() and host.varies_with is None and not first.is_closed


def _to_go_ahead(
    statements: Sequence[Statement], run: Run, host: Run, unsteady: Container[Hashable]
) -> frozenset[int] | None:
    """Return the host's statements but for the questions about the run's own tensors, or None if one must wait."""
    first, last, ahead = run.items[0], host.items[-1], set(run.ahead)
    if not isinstance(first, int) or not isinstance(last, int):
        return None
    if statements[first].progress.ops != statements[last].progress.ops:
        return None
    for index in host.numbers:
        statement = statements[index]
        is_a_question = isinstance(statement, QUESTIONS)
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


# After the graph


def across_a_check(statements: Sequence[Statement], first: Run, host: Run, second: Run) -> Run | None:
    """Make one run of two that are parted by a check which only ever raises, if a wait follows the second anyway.

    The caller knows that a join before ``host`` is at such a check. The graph goes on as if that had passed, so all of
    its work must be of a kind that can be thrown away.
    """
    if not _are_fixed_around(first, host, second) or first.has_ops or second.has_ops or second.ahead:
        return None
    check, *rest = (statements[at] for at in host.numbers)
    is_plain = [statements[at].result.when_dead is not None for at in check.reads] == [True] and not check.inputs
    is_a_flag = isinstance(check, HostCall) and check.name == "bool" and check.reads_back and is_plain
    if not is_a_flag or not rest or type(rest[0]) is not Branch or len(host.numbers) != len(host.items):
        return None
    if not all(isinstance(other, QUESTIONS) and not other.varies_with for other in rest[1:]):
        return None
    later = [statements[at] for at in second.numbers if not isinstance(statements[at], QUESTIONS)]
    if not all(isinstance(each, DeviceCall) and each.effects.takes_any_values for each in later):
        return None
    earlier = [statement for at in first.numbers if isinstance(statement := statements[at], DeviceCall)]
    if not _is_a_wait(statements[second.numbers[-1] + 1 :][:2]) or not _write_only_their_own([*earlier, *later]):
        return None
    checks = {host.numbers[0]: rest[0].source.endswith("True")}
    return merged(first, second._replace(items=[host.numbers[0] - 1, *host.items, *second.items], checks=checks))


def _is_a_wait(statements: Sequence[Statement]) -> bool:
    following = next((statement for statement in statements if type(statement) is not Join), None)
    return isinstance(following, HostCall) and following.reads_back


def _write_only_their_own(calls: Sequence[Statement]) -> bool:
    own = set[int | None]()
    for call in calls:
        assert isinstance(call, DeviceCall)
        effects = call.effects
        if effects.is_sealed or not effects.written <= own or call.name == DIFFERENTIATES:
            return False
        if (effects.kernels or effects.is_blank) and not effects.written:
            own.add(call.result.storage)
    return True
