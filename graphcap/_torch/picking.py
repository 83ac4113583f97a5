"""Picks the same items from a replay's lists in each call, several times as fast as a loop would."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphcap._ir.runs import FromStatement, Operand

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def items_at(places: Iterable[int]) -> Picker:
    """Return a function that gives the items at these places of a sequence."""
    match list(places):
        case []:
            return lambda _: ()
        case [only]:
            return lambda items: (items[only],)
        case several:
            return operator.itemgetter(*several)


def operands_at(operands: Iterable[Operand]) -> Callable[[list[Any], list[Any]], list[Any]]:
    """Return a function that takes the two lists of ``Values``, and lists these operands."""
    listed = ", ".join(f"{'r' if type(operand) is FromStatement else 'f'}[{operand.index}]" for operand in operands)
    return eval(compile(f"lambda f, r: [{listed}]", "<graphcap pick>", "eval"), {})  # type: ignore[no-any-return]
