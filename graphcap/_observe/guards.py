"""Guards: whether a call would do just what a recorded one did, and what each check is about."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphcap._backend import cpython_state
from graphcap._observe import shortcut
from graphcap._observe.hazards import Position, line_of
from graphcap._observe.kinds import NUMBERS, Kind, kind_of
from graphcap._observe.paths import Check, Ref, Scope, compile_checks
from graphcap._observe.places import MISSING


class Guarded(NamedTuple):
    """What one check is about, for explanations."""

    label: str
    was: str
    position: Position | None
    kind: Kind
    written: bool
    """The step itself changes this."""
    cls: type = object
    of_variable: bool = False
    """It is a variable, or the pinned value of one."""

    @property
    def where(self) -> str:
        return line_of(self.position)

    @property
    def is_fixed_number(self) -> bool:
        """Whether it is a number that is not followed as a variable."""
        return self.cls in NUMBERS and not self.of_variable


class Guard(NamedTuple):
    check: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    """Of the callable and its arguments: a list of the wanted values on a hit, else (check number, value found)."""
    about: Sequence[Guarded]


def build_guard(
    scope: Scope, checks: Sequence[Check], wanted: Sequence[Ref], written: set[Any], touched: set[int] | None = None
) -> Guard:
    """``written``: the places that the step changes. ``touched``: the ids of all that it wrote to, if that is known."""
    about = [
        Guarded(ref.label, _was(ref), position, ref.kind, ref.leads_through(written), type(ref.value), ref.of_variable)
        for ref, _, _, position in checks
    ]
    if touched is None or len(checks) < shortcut.FEWEST_CHECKS or not cpython_state.AVAILABLE:
        check = compile_checks(scope, checks, wanted)
    else:
        check = shortcut.Shortcut(scope, checks, wanted, touched).check
    if any(ref.varies and isinstance(ref.value, np.generic) for ref, *_ in checks):
        # A miss in place of a warning, which the step then gives itself, and only once.
        check = np.errstate(divide="raise", over="raise", invalid="raise")(check)
    return Guard(check, about)


def _was(ref: Ref) -> str:
    return "any value" if ref.varies else describe(ref.value)


def describe(value: Any) -> str:
    """A short description that runs none of the user's code."""
    kind = kind_of(value)
    if value is MISSING or kind is Kind.VALUE:
        try:
            return reprlib.repr(value)
        except ValueError:  # Python refuses to print it
            return "a very large number"
    if kind is Kind.ARRAY:
        return f"an array of shape {value.shape} at {value.ptr or 0:#x}"
    if kind is Kind.TENSOR:
        return "a tensor" if value.is_sparse else f"a tensor of shape {tuple(value.shape)} at {value.data_ptr():#x}"
    if kind is Kind.BYTES and type(value).__module__.startswith("warp"):
        return str(value)
    if type(value) in (list, tuple, dict, set):
        return f"a {type(value).__name__} of {len(value)}"
    return f"function {value.__qualname__}" if kind is Kind.FUNCTION else f"a {type(value).__name__}"
