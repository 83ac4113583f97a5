"""Recognises the operations by which the Python in a sealed call could decide by a tensor's values.

Elsewhere the dispatch mode hears those, and a branch tests each outcome. No mode is open in a sealed call, and a replay
could take a way through its Python that no trace has seen. So Python's own C code may meet a tensor there only in ways
that are known to leave it on the device, and a call of torch's is judged by its op's schemas.
"""

import gc
import re
from collections.abc import Iterable, Sequence
from types import FrameType, FunctionType, GeneratorType, MethodType
from typing import Any

from graphcap import _torch
from graphcap._guards.kinds import CONTAINERS, Kind, contents, kind_of, package_of, values_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Code
from graphcap._ir.statements import Role
from graphcap._rules.callables import split
from graphcap._rules.rule import Rule
from graphcap._trace.observer import needs_python
from graphcap._trace.takeover.planner import PURE, How, Planner

_ARITHMETIC = re.compile(
    r"\W+|abs|divmod|pow|i?(add|sub|mul|matmul|(true|floor)div|mod|and_?|or_?|xor|[lr]shift)|neg|pos|inv(ert)?|eq|ne"
    r"|[lg][te]"
)
"""Python leaves these to torch, unless an operand is a container or a text."""
_LOOKS_INSIDE = re.compile(r"[<>]=?|[=!]=|%=?|eq|ne|[lg][te]|i?mod")
_STAYS_ON_DEVICE = re.compile(
    r"len|iter|sum|prod|setitem|is|is_(not)?|id|hash|dict|OrderedDict|defaultdict|(frozen)?set|update|__(new|init)__"
)
"""These only move their tensors, or add them up."""
_READS_VALUES = ("everything", "others", "repr", "str")
_VIEWS: tuple[type, ...] = (type({}.values()), type({}.items()), slice)


def refuse_if_sealed(planner: Planner, name: str, operands: Sequence[Any], how: How = PURE) -> None:
    """Rule out a replay if this operator is in a sealed call, and reads back."""
    if planner.is_in_a_sealed_call and not how.is_optional and how.role is Role.COMPUTE and _in_python(name, operands):
        needs_python(Code.SEALED_READS_BACK, name)


def refuse_call_if_sealed(
    planner: Planner, rule: Rule, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Do the same for a call."""
    if not planner.is_in_a_sealed_call or _torch.usable() is None or (rule.reads is None and rule.statement != "torch"):
        return
    function, receiver = split(callee)
    args = args if receiver is MISSING else [receiver, *args]
    name, operands = getattr(function, "__name__", ""), [*args, *kwargs.values()]
    if rule.statement in ("torch", "tensor", "range") or _torch.calls.is_op(function):
        reads_back = _in_torch(planner, name, args, kwargs)
    elif package_of(function) == "torch":
        reads_back = name == "Size" and _may_give_a_tensor(operands)
    elif _is_torchs_own(planner.inputs.frame):  # its generators and keys go over shapes and arguments
        given = [item for item in operands if not hasattr(type(item), "__next__")]
        reads_back = rule.replay == "compute" and name != "reduce" and _in_python(name, given)
    elif name in ("map", "reduce") and args:
        is_known = _is_in_python(args[0]) or _ARITHMETIC.fullmatch(getattr(args[0], "__name__", ""))
        reads_back = not is_known and _may_give_a_tensor(args[1:])
    elif rule.replay == "compute" or rule.reads in _READS_VALUES:
        has_a_key = any(map(_is_in_python, operands)) and not _STAYS_ON_DEVICE.fullmatch(name)
        reads_back = rule.variables not in ("passes", "packs") and (has_a_key or _in_python(name, operands))
    else:  # it moves objects, but may take a position as well
        only_moves = rule.variables in ("passes", "appends", "packs", "attribute", "name")
        reads_back = not only_moves and not _STAYS_ON_DEVICE.fullmatch(name) and any(map(_is_a_count, operands))
    if reads_back:
        needs_python(Code.SEALED_READS_BACK, name)


def _is_a_tensor(value: object) -> bool:
    return kind_of(value) is Kind.TENSOR


def _is_in_python(function: object) -> bool:
    return type(function) in (FunctionType, MethodType)


def _is_torchs_own(frame: FrameType | None) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.")


def _is_a_count(value: Any) -> bool:
    if not _is_a_tensor(value):
        return False
    with _torch.tensors.subclasses_disabled():
        return value.numel() == 1 and not value.dtype.is_floating_point


def _may_give_a_tensor(values: Iterable[Any]) -> bool:
    """Look into containers and iterators too. The Python that an iterator runs may give anything."""
    todo, seen = list(values), dict[int, object]()
    while todo:
        if id(value := todo.pop()) in seen:
            continue
        seen[id(value)], kind = value, kind_of(value)
        if kind is Kind.TENSOR or type(value) is GeneratorType:
            return True
        if kind in CONTAINERS:
            todo += contents(value) + (values_of(value) if kind is Kind.MAPPING else [])
        elif type(value) in _VIEWS or (kind is not Kind.OBJECT and hasattr(type(value), "__next__")):
            todo += (held := gc.get_referents(value))
            if any(map(_is_in_python, held)):
                return True
    return False


def _picks_by_data(key: Any) -> bool:
    torch = _torch.loaded()
    return any(
        _torch.tensors.kind(index)[0] in (torch.bool, torch.uint8)
        if _is_a_tensor(index)
        else type(index) is slice and _may_give_a_tensor([index])
        for index in (key if type(key) in (list, tuple) else [key])
    )


def _in_python(name: str, operands: Sequence[Any]) -> bool:
    if _torch.loaded() is None or _STAYS_ON_DEVICE.fullmatch(name) or (name == "in" and operands[0] is None):
        return False
    if name in ("getitem", "__getitem__") and len(operands) == 2:
        return _picks_by_data(operands[1]) if _is_a_tensor(operands[0]) else _may_give_a_tensor(operands[1:])
    if name != "bool" and not _ARITHMETIC.fullmatch(name):
        return _may_give_a_tensor(operands)
    if any(map(_is_a_tensor, operands)):
        return name == "bool" or any(issubclass(type(item), Sequence) for item in operands)
    return bool(_LOOKS_INSIDE.fullmatch(name)) and _may_give_a_tensor(operands)


def _in_torch(planner: Planner, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name == "__getitem__":
        return _in_python(name, args)
    assert planner.script is not None
    may_raise = not _torch.schemas.may_be_captured(name)  # as cholesky does, for a matrix that is not positive
    return _torch.schemas.shows_values(name, args, kwargs) or (may_raise and planner.script.is_in_a_try())
