"""A guard tells whether a call would do just what a traced one did, and describes each of its checks."""

import functools
import reprlib
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphcap import _torch
from graphcap._context.caller import Position, line_of
from graphcap._guards import shortcut
from graphcap._guards.kinds import Kind, is_numeric, kind_of
from graphcap._guards.owners import owners_of
from graphcap._guards.places import MISSING
from graphcap._guards.refs import Check, GlobalScope, Ref, compile_checks, leading_through
from graphcap._ir.causes import Line
from graphcap._ir.statements import LEAST_FREE_SIZE


class Guarded(NamedTuple):
    """Describes what one check of a guard is about, without keeping the object alive."""

    label: str
    was: str
    """Messages show this description of the traced value. Decisions use the other fields."""
    position: Position | None
    kind: Kind
    written: bool
    """True if the step itself changes the value."""
    cls: type
    of_variable: bool
    """True if the value is a variable, or the pinned value of one."""
    number: object
    """This is the traced value if that is a number and no variable, and otherwise None."""
    of_call: bool
    """True if the check is about the number of the call's arguments, or about their names."""
    numbers: tuple[str, ...] = ()
    """The check might be needless if the numbers with these labels were variables."""
    shape: tuple[int | None, ...] | None = None
    """This is the shape of a tensor, with None for each dimension that is free."""

    @property
    def where(self) -> Line | None:
        return line_of(self.position)


class Miss(NamedTuple):
    """A miss names the first thing in which a call differs from the nearest traced state."""

    about: Guarded
    now: str
    shape: tuple[int | None, ...] | None = None
    """This is the shape of the tensor that the call has."""


class Guard(NamedTuple):
    check: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    """Given the callable and its arguments, this lists the wanted values, or on a miss gives (check, value found)."""
    about: Sequence[Guarded]
    owners: Mapping[int, int]
    """It can hit only while the program holds the objects with these ids. Each comes with its number of bytes."""


def build_guard(
    scope: GlobalScope,
    checks: Sequence[Check],
    wanted: Sequence[Ref],
    written: set[Any],
    touched: set[int] | None = None,
) -> Guard:
    """Build a guard that gives the values of the ``wanted`` refs on a hit.

    ``written`` holds the places that the step changes. ``touched`` holds the ids of all the objects that it wrote to,
    and without it the guard takes no shortcut.
    """
    changing = leading_through(written, (check.ref for check in checks))
    about = [_about(check.ref, check.position, check.ref in changing) for check in checks]
    if len(checks) < shortcut.FEWEST_CHECKS:
        check = compile_checks(scope, checks, wanted)
    elif touched is not None and shortcut.pays(checks):
        check = shortcut.Shortcut(scope, checks, wanted, touched).check
    else:
        check = _compiled_on_first_use(scope, checks, wanted)
    if any(ref.varies and isinstance(ref.value, np.generic) for ref, *_ in checks):
        # A miss in place of a warning, which the step then gives itself, and only once.
        check = np.errstate(divide="raise", over="raise", invalid="raise")(check)
    return Guard(check, about, owners_of(checks))


def _compiled_on_first_use(scope: GlobalScope, checks: Sequence[Check], wanted: Sequence[Ref]) -> Callable[..., Any]:
    compiled = functools.cache(functools.partial(compile_checks, scope, checks, wanted))
    return lambda function, args, kwargs: compiled()(function, args, kwargs)


def _about(ref: Ref, position: Position | None, written: bool) -> Guarded:
    value, of_variable = ref.value, ref.of_variable
    was = "any value" if ref.varies else describe(value)
    number = value if ref.kind is Kind.VALUE and is_numeric(value) and not ref.varies else None
    of_call = ref.name in ("args", "kwargs")
    numbers: tuple[str, ...] = () if number is None else (ref.label,)
    if of_variable and numbers:
        numbers = tuple(root.label for need in ref.needs for root in (need.needs if need.is_derived else (need,)))
    facts = ref.kind, written, type(value), of_variable, number, of_call, numbers
    return Guarded(ref.label, was, position, *facts, shape_of(value, ref.free_dims))


def shape_of(value: Any, free_dims: Container[int] = ()) -> tuple[int | None, ...] | None:
    if kind_of(value) is not Kind.TENSOR or not _torch.tensors.is_ordinary(value):
        return None
    return tuple(None if dim in free_dims else size for dim, size in enumerate(_torch.tensors.extent(value)[0]))


def takes_size(size: int | None, other: int | None) -> bool:
    """Tell whether a guard that has this size in a shape takes the other size too."""
    return size == other or (size is None and other is not None and other >= LEAST_FREE_SIZE)


def describe(value: Any) -> str:
    """Describe a value briefly, without running any of the user's code."""
    kind = kind_of(value)
    if value is MISSING or kind is Kind.VALUE:
        try:
            return reprlib.repr(value)
        except ValueError:  # Python refuses to print it
            return "a very large number"
    if kind is Kind.ARRAY:
        return f"an array of shape {value.shape} at {value.ptr or 0:#x}"
    if kind is Kind.TENSOR:
        return str(_torch.tensors.describe(value))
    if kind is Kind.BYTES and type(value).__module__.startswith("warp"):
        return str(value)
    if type(value) in (list, tuple, dict, set):
        return f"a {type(value).__name__} of {len(value)}"
    return f"function {value.__qualname__}" if kind is Kind.FUNCTION else f"a {type(value).__name__}"
