"""Joins runs of device work across statements of the host's, which are then made before the graph or after it.

Should one of those not go as it did in the trace, the graph is left out or its work thrown away, and all statements
are made one by one in their own order. This pass is pure.
"""

from collections.abc import Container, Hashable, Sequence

from graphcap._ir.statements import DIFFERENTIATES, Branch, DeviceCall, HostCall, Join, Statement
from graphcap._lower.runs import FEWEST_IN_A_GRAPH, QUESTIONS, Run, are_better_as_one, is_by_sizes, merged

_READS_OF_A_NUMBER = ("item", "float")

# Within a block


def bridged(statements: Sequence[Statement], runs: Sequence[Run], unsteady: Container[Hashable]) -> list[Run]:
    """Make one run of two that are parted only by what the host can do before both, or after both.

    An optimiser's arithmetic can come before, and so can ``zero_grad`` between a forward and a backward pass. A number
    that is read back for a log can come after.
    """
    found: list[Run] = []
    for run in runs:
        is_worth_it = len(found) > 1 and _are_worth_bridging(found[-2], found[-1], run)
        if is_worth_it and (rest := _with_the_host(statements, found[-2], found[-1], run, unsteady)) is not None:
            found[-2:] = [merged(found[-2], rest)]
        else:
            found.append(run)
    return found


def _are_worth_bridging(first: Run, host: Run, second: Run) -> bool:
    """A graph for autograd takes longer to launch, and may be given up, so a run that is long enough stays apart."""
    if _are_fixed_around(first, host, second):
        return not (second.retains and not first.retains and first.size >= FEWEST_IN_A_GRAPH)
    are_plain = all(is_by_sizes(run.varies_with) and not run.retains for run in (first, second))
    return host.varies_with is None and are_plain and not first.is_closed and are_better_as_one(first, second)


def _are_fixed_around(first: Run, host: Run, second: Run) -> bool:
    return first.varies_with == second.varies_with == frozenset() and host.varies_with is None and not first.is_closed


def _with_the_host(
    statements: Sequence[Statement], run: Run, host: Run, second: Run, unsteady: Container[Hashable]
) -> Run | None:
    """Put the host's statements in front of the second run, or return None if one must be made where it stands.

    Each goes ahead of the graph or behind it, but for the questions that the graph's own sizes answer.
    """
    first, last, ahead, behind = run.items[0], host.items[-1], set(run.ahead), set(run.behind)
    if not isinstance(first, int) or not isinstance(last, int):
        return None
    if statements[first].progress.ops != statements[last].progress.ops:
        return None
    sizes = frozenset().union(run.varies_with or (), second.varies_with or ())
    for index in host.numbers:
        statement = statements[index]
        is_a_question = isinstance(statement, QUESTIONS)
        is_of_the_run = any(at >= first and at not in ahead for at in statement.reads)
        if index in behind:
            continue
        if _may_wait(statements, index, first):
            behind.update((index, index + 1))
        elif type(statement) is Join:
            if not statements[index + 1].varies_with <= sizes:
                return None
        elif is_of_the_run or (is_a_question and statement.varies_with & sizes):
            if not is_a_question or not statement.varies_with <= sizes or not ahead.isdisjoint(statement.reads):
                return None
        elif statement.may_come_early if isinstance(statement, HostCall) else is_a_question:
            if type(statement) is Branch and statement.site.line in unsteady:
                return None
            ahead.add(index)
        else:
            return None
    rest = second._replace(items=[*host.items, *second.items], ahead=frozenset(ahead), behind=frozenset(behind))
    if behind and (run.retains or not _leaves_alone(statements, rest) or not _waits_again(statements, rest)):
        return None
    return rest


def _may_wait(statements: Sequence[Statement], index: int, first: int) -> bool:
    """Tell whether a statement reads a number back from a new tensor of a run, which begins at ``first``.

    The test of the number's class comes next, and cannot fail, as the graph decides the tensor's dtype.
    """
    read, test = statements[index], statements[min(index + 1, len(statements) - 1)]
    if not (isinstance(read, HostCall) and read.reads_back and read.name in _READS_OF_A_NUMBER):
        return False
    if read.inputs or len(read.reads) != 1 or read.is_on_side_stream or read.autograd.retains:
        return False
    (made,) = read.reads
    result, between = statements[made].result, statements[made + 1 : index]
    is_own = made >= first and type(statements[made]) is DeviceCall and result.is_new and not result.is_older
    is_unshared = all(made not in other.reads or type(other) is Branch for other in between)
    is_of_the_class = type(test) is Branch and test.source.startswith(f"type(r[{index}])")
    return is_own and not result.varies_with and is_unshared and is_of_the_class


def _leaves_alone(statements: Sequence[Statement], run: Run) -> bool:
    """Tell whether the statements of a run that is to follow need no number that is read behind it, and change none.

    A step that catches an interrupt must not find that work has been done beyond a read that has not been made.
    """
    held = {*run.behind, *(at for index in run.behind for at in statements[index].reads)}
    numbers = run.numbers
    is_unused = all(held.isdisjoint(statements[at].reads) for at in numbers if at not in run.behind)
    may_catch = any(statement.site.is_in_a_try for statement in statements[numbers[0] : numbers[-1] + 3])
    return is_unused and not may_catch and not run.has_ops and not run.retains


def _waits_again(statements: Sequence[Statement], run: Run) -> bool:
    """Tell whether the host's next call after a run is a wait, so that it loses nothing by waiting for all of the run.

    At the end of a step it would, as the caller's own work overlaps with the device's.
    """
    later = (statements[at] for at in range(run.numbers[-1] + 1, len(statements)))
    call = next((each for each in later if isinstance(each, HostCall) and not each.may_come_early), None)
    return type(statements[-1]) is Join if call is None else call.reads_back


# Across a join


def across_a_check(statements: Sequence[Statement], first: Run, host: Run, second: Run) -> Run | None:
    """Make one run of two that are parted by a check which only ever raises, if a wait follows the second anyway.

    The caller knows that a join before ``host`` is at such a check. The graph goes on as if that had passed, so all of
    its work must be of a kind that can be thrown away.
    """
    if not _are_fixed_around(first, host, second) or first.has_ops or second.has_ops:
        return None
    if second.ahead or first.behind:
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
