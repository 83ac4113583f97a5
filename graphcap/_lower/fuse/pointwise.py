"""Turns the ops whose elements do not depend on each other into assignments: formulas, fills, copies and selections."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphcap._ir.footprints import Spans
from graphcap._ir.heard import TorchOp, View, views_in
from graphcap._lower.fuse import formulas
from graphcap._lower.fuse.expressions import (
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    Assignment,
    Expression,
    assign,
    broadcast,
    number,
    operand,
    picked,
    require,
    where,
    wide,
)
from graphcap._lower.fuse.formulas import Formula

Rule = Callable[[TorchOp], Sequence[Assignment]]


def promoted(items: Sequence[Any]) -> str:
    """Return the dtype in which torch combines these. A scalar counts only if it is of a higher kind than the rest."""
    tensors = [item for item in items if isinstance(item, View)]
    numbers = [{bool: "bool", int: "int64", float: "float32"}.get(type(item)) for item in items]
    ranks = [t.dtype for t in tensors if t.shape], [t.dtype for t in tensors if not t.shape], filter(None, numbers)
    found: str | None = None
    for dtypes in map(set, ranks):
        require(not dtypes >= {*HALVES} and not dtypes >= {"uint8", "int8"})
        if dtypes and (found is None or _kind(max(dtypes, key=DTYPES.index)) > _kind(found)):
            found = max(dtypes, key=DTYPES.index)
    assert found is not None
    return found


def _kind(dtype: str) -> int:
    return 2 if dtype in FLOATS else dtype in INTEGERS


def apply(formula: Formula, arguments: Sequence[Any], target: View, dtype: str, picks: bool = False) -> Assignment:
    """Assign a formula of these arguments, which are first converted to ``dtype``. A number keeps its precision."""

    def given(item: Any) -> Any:
        if isinstance(item, View):
            return operand(item, target.shape, dtype).to(wide(dtype))
        return item if item is None or isinstance(item, str) else number(item, wide(dtype))

    def rounded(value: Expression) -> Expression:
        return value.to(dtype).to(wide(dtype))

    code = getattr(formula, "__code__", None)
    result = formula(*map(given, arguments), **({"rounded": rounded} if code and code.co_kwonlyargcount else {}))
    return assign(target, result if result.dtype == "bool" else picked(result, dtype) if picks else result.to(dtype))


def _by_formula(formula: Formula, dtypes: Sequence[str], is_a_test: bool, op: TorchOp) -> list[Assignment]:
    (target,) = op.outputs
    dtype = promoted(op.arguments) if (is_promoted := is_a_test or op.writes_operands) else target.dtype
    if is_promoted and dtype in FLOATS and not any(view.dtype in FLOATS for view in views_in(op.arguments)):
        # Torch takes its default dtype, which is not known here. Only some numbers compare alike in all dtypes.
        require(is_a_test and all(abs(item) < 128 and not item % 0.5 for item in op.arguments if type(item) is float))
    require(dtype in dtypes)
    return [apply(formula, op.arguments, target, dtype, op.name.removesuffix("_") in formulas.SELECTIONS)]


def _on_lists(formula: Formula, op: TorchOp) -> list[Assignment]:
    """Torch goes through the lists one op at a time unless their tensors are all alike, and then rounds otherwise."""
    (dtype, *others), lists = {view.dtype for view in views_in(op.arguments)}, op.arguments
    require(dtype in FLOATS and not others and type(lists[0]) is tuple and _are_independent(op))
    if op.name.startswith("_foreach_div") and isinstance(lists[1], int | float):
        formula = formulas.times_reciprocal
    found = []
    for at, target in enumerate(op.outputs):
        listed = [item[at] for item in lists if type(item) is tuple]
        require(all(view.is_dense and _layout(view) == _layout(target) for view in views_in(listed)))
        require(all(not item.shape for item in lists if isinstance(item, View)))
        found.append(apply(formula, [item[at] if type(item) is tuple else item for item in lists], target, dtype))
    return found


def _are_independent(op: TorchOp) -> bool:
    """Tell whether no item of an op on lists writes what another uses. Torch's kernel takes them in no fixed order."""
    written = Spans(target.span for target in op.outputs)
    if not len(written.all()) == len(op.outputs) == len(op.arguments[0]):
        return False
    for at, target in enumerate(op.outputs):
        used = views_in([item[at] if type(item) is tuple else item for item in op.arguments])
        if any(span != target.span for view in used for span in written.meeting(view.span)):
            return False
    return True


def _layout(view: View) -> object:
    return view.shape, broadcast(view, view.shape).strides


def _copy(target: View, source: object) -> Assignment:
    return assign(target, operand(source, target.shape, target.dtype))


def _copying(at: int) -> Rule:
    """Return the rule for an op that gives its output this argument, which is a tensor or a number."""
    return lambda op: [_copy(op.outputs[0], op.arguments[at])]


def _filling(value: int) -> Rule:
    return lambda op: [_copy(target, value) for target in op.outputs]


def select(target: View, condition: View, chosen: object, otherwise: object) -> list[Assignment]:
    both = (operand(item, target.shape, target.dtype) for item in (chosen, otherwise))
    return [assign(target, where(operand(condition, target.shape, "bool"), *both))]


def _squared_error_backward(op: TorchOp) -> list[Assignment]:
    (grad, given, wanted, reduction), (target,) = op.arguments, op.outputs

    def formula(grad: Expression, a: Expression, b: Expression, scale: Expression, *, rounded: Any) -> Expression:
        return rounded(rounded(scale) * rounded(a - b)) * grad  # type: ignore[no-any-return]

    require(target.dtype in FLOATS)
    return [apply(formula, (grad, given, wanted, 2 / given.size if reduction == 1 else 2), target, target.dtype)]


RULES: dict[str, Rule] = {
    **{name: functools.partial(_by_formula, f, DTYPES, False) for name, f in formulas.OF_ANY_DTYPE.items()},
    **{name: functools.partial(_by_formula, f, FLOATS, False) for name, f in formulas.OF_FLOATS.items()},
    **{name: functools.partial(_by_formula, f, DTYPES, True) for name, f in formulas.TESTS.items()},
    **dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), _copying(0)),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), _copying(1)),
    "new_full": _copying(2),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _filling(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filling(1)),
    "where": lambda op: select(op.outputs[0], *op.arguments),
    "masked_fill": lambda op: select(op.outputs[0], op.arguments[1], op.arguments[2], op.arguments[0]),
}
ON_LISTS: dict[str, Rule] = {
    **{f"_foreach_{name}": functools.partial(_on_lists, formula) for name, formula in formulas.ON_LISTS.items()},
    "_foreach_zero": _filling(0),
}
OF_THE_SIZE: dict[str, Rule] = {"mse_loss_backward": _squared_error_backward}
"""The results of these depend on how many elements there are."""
