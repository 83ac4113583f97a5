"""The table of the ops that can be fused. An op in place, or with ``out=``, has the rule of its plain form."""

from collections.abc import Sequence
from typing import Any

from graphcap._ir.heard import TorchOp, views_in
from graphcap._lower.fuse import formulas, movements, pointwise, reductions
from graphcap._lower.fuse.expressions import DTYPES, Assignment, Unfusable

RULES = pointwise.RULES | pointwise.ON_LISTS | pointwise.OF_THE_SIZE | reductions.RULES | movements.RULES
_MOST_ELEMENTS = 1 << 30
"""Kernels index with 32 bits."""
_MOST_TO_PROBE = 1 << 22
"""An op that is not pointwise is probed at its own size."""
_WIDEST_TO_PROBE = 1 << 26
"""That probe keeps the strides too, and so needs a few times the bytes that its operands span."""


def plain_name(name: str) -> str:
    return name.removesuffix("_")


def is_pointwise(name: str) -> bool:
    """Tell whether an op does the same to each element, whatever the shapes are."""
    return plain_name(name) in pointwise.RULES or plain_name(name) in pointwise.ON_LISTS


def is_a_formula(name: str) -> bool:
    """Tell whether an op is pointwise, and takes a tensor of any shape wherever it takes one at all."""
    return any(plain_name(name) in kind for kind in (formulas.OF_ANY_DTYPE, formulas.OF_FLOATS, formulas.TESTS))


def may_fuse(name: str, arguments: Sequence[Any]) -> bool:
    """Guess, before an op has run, whether it will have a spelling."""
    return reductions.is_short(name, arguments) if name in reductions.RULES else plain_name(name) in RULES


def spell(op: TorchOp) -> Sequence[Assignment] | None:
    """Return assignments that do what the op does, or None if it stays torch's."""
    if (rule := RULES.get(plain_name(op.name))) is None or not op.outputs:
        return None
    views = [*views_in(op.arguments), *op.outputs]
    if any(view.dtype not in DTYPES or view.buffer.end - view.buffer.start > _MOST_ELEMENTS for view in views):
        return None
    most = _MOST_ELEMENTS if is_pointwise(op.name) else _MOST_TO_PROBE
    if not all(0 < view.size <= most for view in (views if op.name != "cat" else op.outputs)):
        return None
    if not is_pointwise(op.name) and any(view.span[1] - view.span[0] > _WIDEST_TO_PROBE for view in views):
        return None
    try:
        return rule(op)
    except Unfusable:
        return None
