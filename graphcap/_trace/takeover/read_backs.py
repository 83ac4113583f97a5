"""Recognises the operations by which the Python in a sealed call could decide by a tensor's values.

Elsewhere the dispatch mode hears those, and a branch tests each outcome. No mode is open in a sealed call, and a replay
could take a way through its Python that no trace has seen.
"""

import re
from collections.abc import Sequence
from typing import Any

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.statements import Role
from graphcap._trace.observer import needs_python
from graphcap._trace.takeover.planner import PURE, How, Planner

_STAYS_ON_DEVICE = re.compile(
    r"\W+|abs|len|iter|sum|prod|reduce|round|divmod|pow|[gs]etitem|is|is_(not)?|add|sub|mul|matmul|(true|floor)div|mod"
    r"|neg|pos|inv(ert)?|and_|or_|xor|[lr]shift|eq|ne|[lg][te]"
)
"""Python's operators and built-ins leave these to torch. Any other takes a number, a flag or a text from a tensor."""
_TESTS_ITEMS = frozenset("in any all max min sorted".split())
_GIVES_DATA = re.compile(
    r"equal|allclose|__(bool|int|float|index|complex)__|(is_)?nonzero|argwhere|masked_select|_?unique\w*|bincount"
)
"""The results of these calls of torch's, or the sizes of those, depend on data."""
_TAKES_SIZES = re.compile(
    r"(new_)?(zeros|ones|empty|full)|arange|eye|rand(n|perm)?|view|reshape|expand|repeat|narrow|split|chunk|topk"
)


def refuse_if_sealed(planner: Planner, name: str, operands: Sequence[Any], how: How = PURE) -> None:
    """Rule out a replay if this operation is in a sealed call, and reads back."""
    if not planner.is_in_a_sealed_call or how.is_optional or not operands:
        return
    if _in_torch(name, operands) if how.is_torch else how.role is Role.COMPUTE and _in_python(name, operands):
        needs_python(Code.SEALED_READS_BACK, name)


def _is_a_tensor(value: object) -> bool:
    return kind_of(value) is Kind.TENSOR


def _items_of(value: Any) -> Sequence[Any]:
    return value if type(value) in (list, tuple) else [value]


def _is_a_count(value: Any) -> bool:
    if not _is_a_tensor(value):
        return False
    with _torch.tensors.subclasses_disabled():
        return not value.ndim and not value.dtype.is_floating_point


def _picks_by_data(index: Any) -> bool:
    if type(index) is slice:
        return any(map(_is_a_tensor, (index.start, index.stop, index.step)))
    torch = _torch.loaded()
    return _is_a_tensor(index) and _torch.tensors.kind(index)[0] in (torch.bool, torch.uint8)


def _in_python(name: str, operands: Sequence[Any]) -> bool:
    if name in _TESTS_ITEMS:
        return operands[0] is not None and any(_is_a_tensor(item) for each in operands for item in _items_of(each))
    if not any(map(_is_a_tensor, operands)):
        return False
    if name == "getitem" and len(operands) == 2:
        return not _is_a_tensor(operands[0]) or any(map(_picks_by_data, _items_of(operands[1])))
    return not _STAYS_ON_DEVICE.fullmatch(name)


def _in_torch(name: str, operands: Sequence[Any]) -> bool:
    if name in ("where", "one_hot"):
        return len(operands) == 1
    if name == "repeat_interleave":
        return len(operands) == 1 or sum(map(_is_a_tensor, operands)) > 1
    if _TAKES_SIZES.fullmatch(name):
        is_a_method = hasattr(_torch.loaded().Tensor, name)
        return any(_is_a_count(item) for each in operands[is_a_method:] for item in _items_of(each))
    return _GIVES_DATA.fullmatch(name) is not None
