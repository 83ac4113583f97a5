"""Spells the ops that move elements: joining, padding, the cross product, gathers and indexed writes."""

import itertools
from collections.abc import Sequence
from typing import Any

from graphcap._ir.heard import TorchOp, View
from graphcap._lower.fuse.expressions import (
    FLOATS,
    HALVES,
    INTEGERS,
    Access,
    Assignment,
    Expression,
    Gathered,
    assign,
    broadcast,
    choice,
    fma,
    load,
    narrowed,
    number,
    operand,
    replaced_axes,
    require,
    wide,
    zero,
)
from graphcap._lower.fuse.pointwise import Rule, select

_MOST_PIECES = 128


def _join(target: View, axis: int, pieces: Sequence[tuple[View, View]]) -> list[Assignment]:
    require(len(pieces) <= _MOST_PIECES)
    values = [(view.shape[axis], load(tensor, view).to(target.dtype)) for tensor, view in pieces]
    return [assign(target, choice(axis, values))]


def _cat(op: TorchOp) -> list[Assignment]:
    (tensors, axis), (target,) = op.arguments, op.outputs
    require(not op.writes_operands or all(tensor.dtype == target.dtype for tensor in tensors))
    return _join(target, axis % len(target.shape), [(tensor, tensor) for tensor in tensors if tensor.size])


def _stack(op: TorchOp) -> list[Assignment]:
    (tensors, axis), (target,) = op.arguments, op.outputs
    axis %= len(target.shape)
    require(all(isinstance(tensor, View) and tensor.dtype == target.dtype for tensor in tensors))
    return _join(target, axis, [(tensor, replaced_axes(tensor, axis, axis, [1])) for tensor in tensors])


def _among_zeros(target: View, axis: int, start: int, grad: View, view: View) -> list[Assignment]:
    length, nothing = view.shape[axis], zero(target.dtype)
    require(view.shape == narrowed(target, axis, 0, length).shape and 0 <= start <= target.shape[axis] - length)
    pieces = (start, nothing), (length, load(grad, view)), (target.shape[axis] - start - length, nothing)
    return [assign(target, choice(axis, pieces))]


def _select_backward(op: TorchOp) -> list[Assignment]:
    (grad, _, axis, index), (target,) = op.arguments, op.outputs
    require(len(grad.shape) == len(target.shape) - 1)
    axis %= len(target.shape)
    return _among_zeros(target, axis, index % target.shape[axis], grad, replaced_axes(grad, axis, axis, [1]))


def _slice_backward(op: TorchOp) -> list[Assignment]:
    (grad, _, axis, start, stop, stride), (target,) = op.arguments, op.outputs
    axis %= len(target.shape)
    taken = range(target.shape[axis])[start:stop]
    require(stride == 1)
    return _among_zeros(target, axis, taken.start, grad, broadcast(grad, narrowed(target, axis, 0, len(taken)).shape))


def _cross(op: TorchOp) -> list[Assignment]:
    (*both, axis), (target,) = op.arguments, op.outputs
    axis, dtype = axis % len(target.shape), target.dtype
    require(dtype in FLOATS)
    a, b = (
        [load(tensor, narrowed(broadcast(tensor, target.shape), axis, at, 1)).to(wide(dtype)) for at in range(3)]
        for tensor in both
    )

    def component(i: int, j: int) -> Expression:
        if dtype in HALVES:
            return (a[i] * b[j]).to(dtype).to(wide(dtype)) - (a[j] * b[i]).to(dtype).to(wide(dtype))
        return fma(a[i], b[j], -(a[j] * b[i]))

    pieces = [(1, component(i, j).to(dtype)) for i, j in ((1, 2), (2, 0), (0, 1))]
    return [assign(target, choice(axis, pieces))]


def _arange(op: TorchOp) -> list[Assignment]:
    numbers, (target,) = list(itertools.takewhile(lambda item: type(item) is int, op.arguments)), op.outputs
    require(target.dtype in INTEGERS and numbers and len(target.shape) == 1)
    require(not {float, bool} & {*map(type, op.arguments[:3])})
    start, _, stride = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return [
        assign(target, fma(Expression("position", "int64", (), 0), number(stride, "int64"), number(start, "int64")))
    ]


# Indices from data


def _check(index: View, extent: int, may_be_negative: bool) -> Assignment:
    """Fail as torch's kernel does. That holds for all indices, also for those whose elements nothing goes on to use."""
    require(isinstance(index, View) and index.dtype in ("int32", "int64") and index.size)
    value, low = load(index).to("int64"), -extent * may_be_negative
    is_inside = (value >= low) & (value < extent)
    return Assignment(index.shape, Expression("check", "bool", (is_inside,), (index, low, extent)), None)


def _indexed(tensor: View, indices: Sequence[Any], may_be_negative: bool) -> tuple[Access, list[Assignment]]:
    """Return the elements of ``tensor[indices]``, where an index is a tensor of integers or None, and their checks."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    require(axes and axes[-1] < len(tensor.shape))
    checks = [_check(indices[axis], tensor.shape[axis], may_be_negative) for axis in axes]
    shapes = itertools.zip_longest(*(indices[axis].shape[::-1] for axis in axes), fillvalue=1)
    block, view = [max(extents) for extents in shapes][::-1], tensor
    for axis in reversed(axes):
        view = replaced_axes(view, axis, axis + 1)
    first = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0  # indices that are apart move to the front
    view = replaced_axes(view, first, first, block)
    after = view.shape[first + len(block) :]
    gathered = []
    for axis in axes:
        index = indices[axis]
        spread = broadcast(replaced_axes(index, len(index.shape), len(index.shape), after), view.shape)
        gathered.append(Gathered(load(index, spread).to("int64"), tensor.shape[axis], tensor.strides[axis]))
    return Access(tensor, view, tuple(gathered)), checks


def _along(tensor: View, axis: int, index: View) -> tuple[Access, list[Assignment]]:
    """Return the elements that ``index_select`` picks."""
    require(tensor.shape and isinstance(index, View))
    vector = index if index.shape else replaced_axes(index, 0, 0, [1])
    return _indexed(tensor, [*[None] * (axis % len(tensor.shape)), vector], False)


def _elementwise(tensor: View, axis: int, index: View) -> tuple[Access, list[Assignment]]:
    """Return the elements that ``gather`` picks."""
    require(tensor.shape and len(index.shape) == len(tensor.shape))
    axis %= len(tensor.shape)
    view = replaced_axes(tensor, axis, axis + 1, [1])._replace(shape=index.shape)
    gathered = Gathered(load(index).to("int64"), tensor.shape[axis], tensor.strides[axis])
    return Access(tensor, view, (gathered,)), [_check(index, tensor.shape[axis], False)]


def _gather(op: TorchOp, access: Access, checks: list[Assignment]) -> list[Assignment]:
    require(access.view.shape == op.outputs[0].shape)
    return [*checks, assign(op.outputs[0], load(*access))]


def _scatter(op: TorchOp, access: Access, checks: list[Assignment], source: object) -> list[Assignment]:
    """An index may occur twice. So the value must not depend on which of them is written last."""
    shape, tensor = access.view.shape, access.tensor
    require(tensor.is_nested)
    if isinstance(source, View):
        pairs = zip(access.view.strides, broadcast(source, shape).strides, strict=True)
        require(source.dtype == tensor.dtype and all(ours or not theirs for ours, theirs in pairs))
    copy = [] if op.name.endswith("_") else [assign(tensor, operand(op.arguments[0], tensor.shape, tensor.dtype))]
    return [*checks, *copy, Assignment(shape, operand(source, shape, tensor.dtype), access)]


def _index_put(op: TorchOp) -> list[Assignment]:
    tensor, indices, values, accumulates, *_ = op.arguments
    require(not accumulates and indices)
    if len(indices) == 1 and isinstance(mask := indices[0], View) and mask.dtype == "bool":
        require(not isinstance(values, View) or not values.shape)
        mask = replaced_axes(mask, len(mask.shape), len(mask.shape), tensor.shape[len(mask.shape) :])
        return select(op.outputs[0], mask, values, tensor)
    return _scatter(op, *_indexed(op.outputs[0], indices, True), values)


def _scatter_a_number(op: TorchOp) -> list[Assignment]:
    require(len(op.arguments) == 4 and not isinstance(op.arguments[3], View))
    return _scatter(op, *_elementwise(op.outputs[0], *op.arguments[1:3]), op.arguments[3])


RULES: dict[str, Rule] = {
    "cat": _cat,
    "stack": _stack,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "linalg_cross": _cross,
    "arange": _arange,
    "index": lambda op: _gather(op, *_indexed(op.arguments[0], op.arguments[1], True)),
    "index_select": lambda op: _gather(op, *_along(*op.arguments)),
    "embedding": lambda op: _gather(op, *_indexed(op.arguments[0], op.arguments[1:2], False)),
    "gather": lambda op: _gather(op, *_elementwise(*op.arguments[:3])),
    "index_put": _index_put,
    "index_copy": lambda op: _scatter(op, *_along(op.outputs[0], *op.arguments[1:3]), op.arguments[3]),
    "scatter": _scatter_a_number,
}
