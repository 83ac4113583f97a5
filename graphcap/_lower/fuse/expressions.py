"""The fuser's language. An op is a few *assignments*, each of which gives every element of a tensor by one expression.

Each arithmetic step of an expression rounds once, and no compiler may join two of them. So an expression fixes the
bits of its result.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._ir.heard import View

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)


class Unfusable(Exception):
    """The table has no spelling for this use of an op, so torch's own kernel does it."""


def require(condition: object) -> None:
    if not condition:
        raise Unfusable


class Gathered(NamedTuple):
    """A dimension of a tensor whose index comes from data. A negative index counts from the end."""

    position: "Expression"
    extent: int
    stride: int


class Access(NamedTuple):
    """Says which element of a tensor belongs to each element of an assignment."""

    tensor: View
    view: View
    """This part of the tensor has the assignment's dimensions."""
    gathered: tuple[Gathered, ...] = ()
    """These add to the address that the view gives."""


@dataclasses.dataclass(eq=False, slots=True)
class Expression:
    """A value for each element of an assignment.

    Its kind is a step of ``source.STEPS``, or one of these, with this ``data``:

    - ``load``: an ``Access``.
    - ``number``: a value that the kernel takes as an argument. A ``literal`` stands in the source instead.
    - ``position``: an axis, along which it counts the elements.
    - ``choice``: an axis, and the length of each operand's piece of it. An operand counts from the start of its piece.
    """

    kind: str
    dtype: str
    operands: tuple["Expression", ...] = ()
    data: Any = None

    def __add__(self, other: "Term") -> "Expression":
        return step("add", self, other)

    def __radd__(self, other: float) -> "Expression":
        return step("add", other, self)

    def __sub__(self, other: "Term") -> "Expression":
        return step("sub", self, other)

    def __rsub__(self, other: float) -> "Expression":
        return step("sub", other, self)

    def __mul__(self, other: "Term") -> "Expression":
        return step("mul", self, other)

    def __rmul__(self, other: float) -> "Expression":
        return step("mul", other, self)

    def __truediv__(self, other: "Term") -> "Expression":
        return step("div", self, other)

    def __rtruediv__(self, other: float) -> "Expression":
        return step("div", other, self)

    def __neg__(self) -> "Expression":
        return step("neg", self)

    def __and__(self, other: "Term") -> "Expression":
        return step("and", self, other)

    def __or__(self, other: "Term") -> "Expression":
        return step("or", self, other)

    def __xor__(self, other: "Term") -> "Expression":
        return step("xor", self, other)

    def __invert__(self) -> "Expression":
        return equal(self, 0) if self.dtype == "bool" else step("not", self)

    def __lt__(self, other: "Term") -> "Expression":
        return step("lt", self, other, dtype="bool")

    def __le__(self, other: "Term") -> "Expression":
        return step("le", self, other, dtype="bool")

    def __gt__(self, other: "Term") -> "Expression":
        return step("lt", other, self, dtype="bool")

    def __ge__(self, other: "Term") -> "Expression":
        return step("le", other, self, dtype="bool")

    @property
    def is_a_number(self) -> bool:
        return self.kind == "number"

    def to(self, dtype: str) -> "Expression":
        """Convert as torch does: to and from a half by way of float32, and from a float to uint8 by way of int64."""
        if dtype == self.dtype:
            return self
        if (dtype in HALVES or self.dtype in HALVES) and "float32" not in (dtype, self.dtype):
            return self.to("float32").to(dtype)
        if dtype == "uint8" and self.dtype in FLOATS:
            return self.to("int64").to(dtype)
        return Expression("cast", dtype, (self,))

    def walk(self) -> Iterator["Expression"]:
        """Yield each of its parts once, with those that compute indices."""
        parts, seen = [self], {self}
        for part in parts:
            yield part
            inner = [item.position for item in part.data.gathered] if part.kind == "load" else part.operands
            parts += (new := [item for item in dict.fromkeys(inner) if item not in seen])
            seen.update(new)


Term = Expression | float


class Assignment(NamedTuple):
    shape: tuple[int, ...]
    value: Expression
    target: Access | None
    """Without a target, the value is a ``check``."""

    def parts(self) -> Iterator[Expression]:
        indices = [item.position for item in self.target.gathered] if self.target else []
        return (part for whole in (self.value, *indices) for part in whole.walk())


def step(kind: str, *terms: Term, dtype: str | None = None) -> Expression:
    """Apply one step to terms of one dtype, which is also that of the result unless ``dtype`` says otherwise."""
    operands = _alike(terms)
    return Expression(kind, dtype or operands[0].dtype, operands)


def _alike(terms: Sequence[Term]) -> tuple[Expression, ...]:
    (dtype,) = {term.dtype for term in terms if isinstance(term, Expression)}
    return tuple([term if isinstance(term, Expression) else Expression("literal", dtype, (), term) for term in terms])


def equal(left: Term, right: Term) -> Expression:
    return step("eq", left, right, dtype="bool")


def where(condition: Expression, chosen: Term, otherwise: Term) -> Expression:
    both = _alike((chosen, otherwise))
    return Expression("where", both[0].dtype, (condition, *both))


def picked(value: Expression, dtype: str) -> Expression:
    """Convert a selection among widened halves back, as if it had picked them as they were. A NaN keeps its bits."""
    if dtype in HALVES and value.kind == "where":
        return where(value.operands[0], *(picked(each, dtype) for each in value.operands[1:]))
    return value.operands[0] if value.kind == "cast" and value.operands[0].dtype == dtype else value.to(dtype)


def fma(left: Term, right: Term, addend: Term) -> Expression:
    """Multiply and add, with one rounding."""
    first, second, third = _alike((left, right, addend))
    return step("fma", first, second, third) if first.dtype in FLOATS else first * second + third


def number(value: object, dtype: str) -> Expression:
    """Return a kernel's argument. One that does not fit its dtype is left to torch, which may wrap it or refuse it."""
    if not isinstance(value, int | float):
        raise Unfusable
    if dtype in HALVES:
        return number(value, "float32").to(dtype)
    if dtype in INTEGERS:
        bits = int(dtype.lstrip("uint")) - (dtype != "uint8")
        require(-(1 << bits) * (dtype != "uint8") <= value < 1 << bits)
    require(not math.isnan(value) and (dtype != "float32" or abs(value) <= 3.4028235e38 or math.isinf(value)))
    return Expression("number", dtype, (), value)


def zero(dtype: str) -> Expression:
    return Expression("literal", dtype, (), 0)


def wide(dtype: str) -> str:
    """Return the dtype in which torch computes with this one."""
    return "float32" if dtype in HALVES else dtype


def broadcast(view: View, shape: Sequence[int]) -> View:
    added = len(shape) - len(view.shape)
    require(added >= 0 and all(old in (1, new) for old, new in zip(view.shape, shape[added:], strict=True)))
    strides = [stride * (extent > 1) for extent, stride in zip(view.shape, view.strides, strict=True)]
    return view._replace(shape=tuple(shape), strides=(*[0] * added, *strides))


def narrowed(view: View, axis: int, start: int, length: int) -> View:
    shape = (*view.shape[:axis], length, *view.shape[axis + 1 :])
    return view._replace(shape=shape, address=view.address + start * view.strides[axis] * view.itemsize)


def replaced_axes(view: View, start: int, stop: int, extents: Sequence[int] = ()) -> View:
    """Return a view that has other axes in place of these, along which it does not move."""
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=(*shape[:start], *extents, *shape[stop:]),
        strides=(*strides[:start], *[0] * len(extents), *strides[stop:]),
    )


def load(tensor: View, view: View | None = None, gathered: Sequence[Gathered] = ()) -> Expression:
    return Expression("load", tensor.dtype, (), Access(tensor, tensor if view is None else view, tuple(gathered)))


def operand(item: object, shape: Sequence[int], dtype: str) -> Expression:
    """Return an op's argument, which is a tensor or a number, in this shape and dtype."""
    return load(item, broadcast(item, shape)).to(dtype) if isinstance(item, View) else number(item, dtype)


def choice(axis: int, pieces: Sequence[tuple[int, Expression]]) -> Expression:
    lengths, values = zip(*(piece for piece in pieces if piece[0]), strict=True)
    return values[0] if len(values) == 1 else Expression("choice", values[0].dtype, values, (axis, lengths))


def assign(target: View, value: Expression) -> Assignment:
    require(target.is_nested)
    return Assignment(target.shape, value.to(target.dtype), Access(target, target))
