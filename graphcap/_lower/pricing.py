"""Prices a trace's statements and ops, as plain calls make them and as a replay does. This pass is pure."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from graphcap._ir import prices
from graphcap._ir.ops import Op, flatten
from graphcap._ir.prices import Price
from graphcap._ir.statements import BACKWARD_PASSES, CallStatement, DeviceCall, HostCall, Settled, Statement
from graphcap._lower.cut import OnHost
from graphcap._lower.runs import Ops, Run


def of_ops(ops: Iterable[Op]) -> float:
    return prices.OP * sum(1 for _ in flatten(list(ops)))


def of_calls(statements: Sequence[Statement]) -> list[float]:
    """Price each statement's call. A backward pass makes about two calls for each that autograd has recorded."""
    found, recorded = [], 0
    for statement in statements:
        if statement.name in BACKWARD_PASSES:
            found.append(prices.CALL * (4 + 2 * recorded))
            recorded = 0
        elif isinstance(statement, CallStatement):
            is_work = type(statement) is DeviceCall or statement.result.storage is not None
            is_wait = isinstance(statement, HostCall) and statement.reads_back
            price = prices.CALL if is_work or is_wait or statement.effects.written else prices.STATEMENT
            is_on_lists = statement.name.startswith("_foreach_")
            found.append(price + prices.OPERAND * (len(statement.reads) + len(statement.inputs)) * is_on_lists)
            recorded += statement.autograd.records
        else:
            found.append(0.0)
    return found


def remaining(
    statements: Sequence[Statement], calls: Sequence[float], span: range, python: float, extra: Mapping[int, Price]
) -> list[Price]:
    """List, for each statement of a span and for its end, the price from there on, without any graph of torch's.

    ``python`` is the time of all the traced instructions, which is spread evenly over the statements. ``extra`` has the
    price of what comes just before a statement, or before the end.
    """
    share, each = python / max(len(statements), 1), []
    for index in reversed(span):
        own = 0.0 if type(statements[index]) is Settled else prices.STATEMENT
        each.append(Price(calls[index] + share, calls[index] + own).plus(extra.get(index, Price())))
    last = Price(0 if statements else python, 0).plus(extra.get(span.stop, Price()))
    return list(itertools.accumulate(each, Price.plus, initial=last))[::-1]


def of_part(part: Run | OnHost | Ops, has_a_program: bool) -> Price:
    """Price a part's ops, and what a replay adds to its calls. A segment counts what its own graphs save."""
    if isinstance(part, OnHost):
        return Price(0, 2 * prices.STATEMENT)
    items = part.items if isinstance(part, Run) else [part]
    ops = sum(of_ops(item.ops) for item in items if isinstance(item, Ops))
    return Price(ops, prices.GRAPH_LAUNCH if has_a_program else ops + prices.SEGMENT)
