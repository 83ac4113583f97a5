"""Spells reductions of short rows, by combining the elements in the order of ATen's kernel (``Reduce.cuh``).

That kernel deals a row's elements out to some threads in turn. Each thread deals its own out to four accumulators, and
then adds those up in order. Last, the upper half of the threads is added to the lower half until one is left.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphcap._ir.heard import TorchOp, View
from graphcap._lower.fuse.expressions import (
    FLOATS,
    Assignment,
    Expression,
    assign,
    fma,
    load,
    number,
    picked,
    require,
    step,
    where,
    wide,
)
from graphcap._lower.fuse.formulas import is_nan
from graphcap._lower.fuse.pointwise import Rule

LONGEST_ROW = 63
"""ATen may divide a longer row in further ways, and one thread would be slow at it."""
_ACCUMULATORS, _WARP, _BLOCK = 4, 32, 512

Combine = Callable[[Expression, Expression], Expression]


def axes_of(name: str, arguments: Sequence[Any]) -> list[int]:
    """Return the axes that a reduction removes. Most take them as their second argument, and without any remove all."""
    rank, at = len(arguments[0].shape), 2 if name == "linalg_vector_norm" else 1
    given = arguments[at] if len(arguments) > at else None
    axes = (given,) if type(given) is int else given if type(given) is tuple and given else range(rank)
    return sorted(axis % rank for axis in axes) if rank else []


def is_short(name: str, arguments: Sequence[Any]) -> bool:
    tensor = arguments[0]
    return isinstance(tensor, View) and math.prod(tensor.shape[at] for at in axes_of(name, arguments)) <= LONGEST_ROW


def threads_for(length: int, rows: int) -> int:
    """Return among how many threads ATen divides each row, if the rows are closer in memory than they are apart."""
    most, high = 1 << length.bit_length() - 1, min(1 << rows.bit_length() - 1, _BLOCK)
    return min(most, _BLOCK // min(high, _BLOCK // min(most, _WARP)))


def _row(op: TorchOp, dtype: str) -> list[list[Expression]]:
    """Return the elements of each row, as they are dealt out to the threads."""
    require(len(op.outputs) == 1 and () not in op.arguments[1:2] * (op.name in ("any", "all")))
    tensor, (target,), axes = op.arguments[0], op.outputs, axes_of(op.name, op.arguments)
    kept = [at for at in range(len(tensor.shape)) if at not in axes or len(target.shape) == len(tensor.shape)]
    first = tensor._replace(shape=target.shape, strides=tuple([tensor.strides[at] for at in kept]))
    inner = sorted((tensor.strides[at], tensor.shape[at]) for at in axes if tensor.shape[at] > 1)
    require(all(stride for stride, _ in inner) and len(kept) == len(target.shape))
    require(target.size * math.prod(extent for _, extent in inner) == tensor.size)
    offsets = map(sum, itertools.product(*(range(0, extent * stride, stride) for stride, extent in reversed(inner))))
    row = [load(tensor, first._replace(address=first.address + at * tensor.itemsize)).to(dtype) for at in offsets]
    outer = [stride for stride, extent in zip(first.strides, first.shape, strict=True) if extent > 1]
    threads = threads_for(len(row), target.size) if inner and (not outer or inner[0][0] < outer[-1]) else 1
    return [[item.to(wide(dtype)) for item in row[thread::threads]] for thread in range(threads)]


def _fold(
    threads: list[list[Expression]],
    combine: Combine,
    accumulate: Callable[[list[Expression]], Expression] | None = None,
) -> Expression:
    reduce = functools.partial(functools.reduce, combine)
    accumulators = ([own[at::_ACCUMULATORS] for at in range(min(len(own), _ACCUMULATORS))] for own in threads)
    values: list[Expression] = [reduce(map(accumulate or reduce, own)) for own in accumulators]
    while (half := len(values) // 2) > 0:
        values = list(map(combine, values[:half], values[half:]))
    return values[0]


def _sum(op: TorchOp) -> Expression:
    """Torch begins at zero, which matters only if all elements are negative zeros."""
    require(op.outputs[0].dtype != "bool")
    return _fold(_row(op, op.outputs[0].dtype), operator.add) + 0


def _mean(op: TorchOp) -> Expression:
    total = _sum(op)
    require(total.dtype in FLOATS and op.arguments[0].size < 1 << 24)
    return total * number(op.outputs[0].size / op.arguments[0].size, total.dtype)


def _sum_of_squares(items: list[Expression]) -> Expression:
    return functools.reduce(lambda total, x: fma(x, x, total), items[1:], items[0] * items[0])


def _norm(op: TorchOp) -> Expression:
    order, row = op.arguments[1], _row(op, op.outputs[0].dtype)
    require(order in (1, 2) and op.arguments[0].size > op.outputs[0].size and op.outputs[0].dtype in FLOATS)
    if order == 1:
        return _fold([[step("fabs", item) for item in own] for own in row], operator.add)
    return step("sqrt", _fold(row, operator.add, _sum_of_squares))


def _extreme(wins: Combine, op: TorchOp) -> Expression:
    require(not any(isinstance(item, View) for item in op.arguments[1:]))
    row = _row(op, dtype := op.outputs[0].dtype)
    require(dtype != "bfloat16" or len(row) == 1)  # some NaNs lose their bits on the way from thread to thread
    return picked(_fold(row, lambda a, b: where(is_nan(a) | wins(a, b), a, b)), dtype)


def _rule(spell: Callable[[TorchOp], Expression]) -> Rule:
    def rule(op: TorchOp) -> list[Assignment]:
        require(is_short(op.name, op.arguments) and not op.writes_operands)
        return [assign(op.outputs[0], spell(op))]

    return rule


RULES: dict[str, Rule] = {
    "sum": _rule(_sum),
    "mean": _rule(_mean),
    "linalg_vector_norm": _rule(_norm),
    "any": _rule(lambda op: _fold(_row(op, "bool"), operator.or_)),
    "all": _rule(lambda op: _fold(_row(op, "bool"), operator.and_)),
    **dict.fromkeys(("amax", "max"), _rule(functools.partial(_extreme, operator.gt))),
    **dict.fromkeys(("amin", "min"), _rule(functools.partial(_extreme, operator.lt))),
}
