"""Puts the first difference between the states of two runs into words."""

import dataclasses
from typing import Any

import numpy as np

from graphcap._guards.kinds import same_value
from graphcap.testing._state import State

_Numbers = np.ndarray[Any, Any]
_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    """A message calls the two runs by these names, such as "on graphs" and "eagerly"."""
    starts: tuple[State, State]
    """Whatever both runs have left as in these first states is not compared, as addresses and ``wp.empty`` differ."""
    rtol: float = 0.0
    atol: float = 0.0

    def first_difference(self, ours: State, theirs: State) -> str | None:
        paths = sorted({**theirs, **ours}, key=lambda path: not isinstance(theirs.get(path), np.ndarray))
        for path in paths:
            now = ours.get(path, _ABSENT), theirs.get(path, _ABSENT)
            start = self.starts[0].get(path, _ABSENT), self.starts[1].get(path, _ABSENT)
            differs = self._differs(*now)
            if not differs.any():
                continue
            from_start = ~_identical(*start)
            differs = differs & ~(
                _fit(_identical(now[0], start[0]), differs) & _fit(_identical(now[1], start[1]), differs)
            )
            if differs.any():
                hint = "; it differed before the first step too, so make() must build the same state each time"
                return self._describe(path, now, differs) + (hint if from_start.any() else "")
        return None

    def _differs(self, ours: Any, theirs: Any) -> _Numbers:
        inexact = isinstance(ours, float | complex | np.inexact) and type(ours) is type(theirs)
        if (self.rtol or self.atol) and (inexact or (_alike(ours, theirs) and ours.dtype.kind in "fc")):
            return np.asarray(~np.isclose(ours, theirs, self.rtol, self.atol, equal_nan=True))
        return np.asarray(~_identical(ours, theirs))

    def _describe(self, path: str, now: tuple[Any, Any], differs: _Numbers) -> str:
        shown, count = [_show(value) for value in now], ""
        if _alike(*now):
            index = tuple(int(i) for i in np.unravel_index(int(differs.argmax()), differs.shape))
            path += str(list(index)) if index else ""
            shown = [str(value[index]) for value in now]
            count = f" ({np.count_nonzero(differs)} of {differs.size} numbers differ)"
        return f"{path} is {shown[0]} {self.names[0]} and {shown[1]} {self.names[1]}{count}"


def _alike(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _identical(a: Any, b: Any) -> _Numbers:
    """Compare like arrays number by number, and other values whole. A zero's sign counts, but a NaN's bits do not."""
    if not _alike(a, b):
        return np.asarray(not isinstance(a, np.ndarray) and same_value(a, b))
    same = a == b
    if a.dtype.kind == "f":
        same &= np.signbit(a) == np.signbit(b)
    return np.asarray(same | ((a != a) & (b != b)))


def _fit(mask: _Numbers, like: _Numbers) -> _Numbers:
    return mask if mask.shape == like.shape else np.asarray(mask.all())


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return "absent" if value is _ABSENT else repr(value)
