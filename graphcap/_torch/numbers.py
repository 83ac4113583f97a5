"""Says what a torch call does with a changing number: whether that sizes its result, and whether it can be patched."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

_SIZED_BY_FLOATS = re.compile(r"a?range|_?upsample\w+")
_TAKE_INTEGERS_AS_VALUES = re.compile(r"randint\w*|random_|(new_)?full\w*|(masked_)?fill_?|_foreach_\w+")

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "<": "lt", ">": "gt", "<=": "le", ">=": "ge"}
_ARITHMETIC = re.compile(r"(_foreach_)?(add|sub|rsub|mul|div|addcmul|addcdiv|lerp|reciprocal)_?")
"""These kernels get the number, its negative or its reciprocal as a float or a double, whatever its value."""
_IN_THE_TENSORS_TYPE = re.compile(r"clamp(_min|_max)?_?|clip_?|[lg][te]|fill_|full|full_like|new_full")
"""These get it rounded to the type of their tensors, and half of a word is too little to find."""
_WIDE = (torch.float32, torch.float64)
_INTEGERS, _MOST_EXACT = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 1 << 53


def sizes_in(args: Iterable[Any]) -> Iterable[int]:
    """Yield the integers in the lists among an op's arguments, which is where shapes are."""
    return (item for arg in args if isinstance(arg, list | tuple) for item in arg if type(item) is int)


def is_a_value(number: object, ops: Sequence[OpOverload], sizes: set[int]) -> bool:
    """Return True if these ops are likely just to compute with a number, so that it sizes and places nothing."""
    names = [func.overloadpacket.__name__ for func in ops]
    if not ops or not isinstance(number, int | float) or any(map(_SIZED_BY_FLOATS.fullmatch, names)):
        return False
    if isinstance(number, float):
        return True
    others = (name for name, func in zip(names, ops, strict=True) if torch.Tag.pointwise not in func.tags)
    return number not in sizes and all(map(_TAKE_INTEGERS_AS_VALUES.fullmatch, others))


def is_scaled_exactly(tensor: torch.Tensor) -> bool:
    """Return True if autograd records a product of this tensor, which takes a number in the tensor's own precision."""
    return torch.is_grad_enabled() and tensor.requires_grad and tensor.dtype in _WIDE


def exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    """Return the least and the greatest integer that a double carries into an integer dtype. Others get no range."""
    if dtype not in _INTEGERS:
        return 1, 0
    return max(torch.iinfo(dtype).min, -_MOST_EXACT), min(torch.iinfo(dtype).max, _MOST_EXACT)


def exactly_as_float(number: int, least: int, most: int) -> float:
    """A guard calls this, so an integer that is out of range makes it miss."""
    if not least <= number <= most:
        raise OverflowError(number)
    return float(number)


def can_be_patched(name: str, ops: Sequence[OpOverload], used: Sequence[torch.Tensor], records: bool) -> bool:
    """Return True if a call launches the same kernels for any finite numbers, and they get those as arguments.

    ``used`` has its operands and results. A node of autograd's would keep a number, unless that is only added.
    """
    if records and name not in ("+", "-", "+=", "-="):
        return False
    is_comparison = name in ("<", ">", "<=", ">=", "lt", "gt", "le", "ge")
    dtypes = {tensor.dtype for tensor in (used[:1] if is_comparison else used)}
    names = [_OPERATORS.get(name, _OPERATORS.get(name[:-1], name)), *(func.overloadpacket.__name__ for func in ops)]
    rounds = any(str(func).endswith("_mode") for func in ops)  # such a kernel also gets a reciprocal
    if rounds or not all(tensor.numel() for tensor in used):
        return False
    if all(map(_ARITHMETIC.fullmatch, names)):
        return dtypes <= {*_WIDE, torch.float16, torch.bfloat16}
    return all(map(_IN_THE_TENSORS_TYPE.fullmatch, names)) and dtypes <= {*_WIDE}
