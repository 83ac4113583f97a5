"""Sums up a guard, which may have thousands of checks, for a reader."""

import re
import types
from collections import Counter
from collections.abc import Sequence

import warp as wp

from graphcap._guards.guards import Guarded
from graphcap._guards.kinds import C_FUNCTIONS, LRU_CACHE, WRAPPERS, Kind
from graphcap._guards.places import MISSING
from graphcap._messages import placed
from graphcap._warp import warp_types

_MOST_IN_FULL = 30
_MOST_OWNERS = 12
_EXAMPLES = 3
_CODE = (
    *(types.ModuleType, types.FunctionType, types.MethodType, types.CellType, property, staticmethod, classmethod),
    *(*C_FUNCTIONS, *WRAPPERS, LRU_CACHE, *warp_types.DEFINITIONS, wp.Module),
)
_NOUNS = {Kind.ARRAY: "array", Kind.TENSOR: "tensor", Kind.VALUE: "value", Kind.BYTES: "value"}
_ABOUT_CODE = re.compile(r"^hasattr\(|^issubclass\(|^whether |\.__\w+__\b|\._self_")
_OWNER = re.compile(r"(?:the keys of |len\(|a number computed from |\(+)?((?:self\.)?[^.\[)]*)")
_ARITHMETIC = re.compile(r" (?:[-+*/%<>]|//|\*\*|[=!<>]=) ")


def duration(seconds: float | None) -> str:
    if not seconds:
        return ""
    factor, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * factor:,.0f} {unit}" if seconds * factor >= 99.95 else f"{seconds * factor:.3g} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def state_of(checks: Sequence[Guarded]) -> list[Guarded]:
    """Select the checks of the user's data, one for each path."""
    own = (about for about in checks if not _is_code(about) and not _is_internal(about))
    return list({about.label: about for about in own}.values())


def _is_internal(about: Guarded) -> bool:
    """Tell whether a path leads to an object by which ``typing`` or torch's compiler does its own work."""
    return about.kind is Kind.OBJECT and str(about.cls.__module__).startswith(("typing", "torch._dynamo"))


def _is_code(about: Guarded) -> bool:
    if about.cls is type(MISSING):  # a builtin that no global hides, unless it is an attribute or item that is absent
        return about.label.isidentifier()
    return about.of_call or issubclass(about.cls, _CODE) or _ABOUT_CODE.search(about.label) is not None


def line_for(about: Guarded) -> str:
    return placed(f"{about.label}: {about.was}", about.where)


def summary_of(state: Sequence[Guarded]) -> list[str]:
    """Return a line for each path if there are few, or else a line for each object that holds them."""
    if len(state) <= _MOST_IN_FULL:
        return [line_for(about) for about in state]
    by_owner: dict[str, list[Guarded]] = {}
    for about in state:
        owner = _OWNER.match(about.label)
        name = _ARITHMETIC.split(owner[1])[0] if owner else ""
        by_owner.setdefault(name, []).append(about)
    # Arrays are what a user rebinds, so their owners come before tables of constants.
    ranked = sorted(by_owner.items(), key=lambda item: (-sum(a.kind is Kind.ARRAY for a in item[1]), -len(item[1])))
    shown = [item for item in ranked if not item[0].startswith("_")][:_MOST_OWNERS]  # the rest are private globals
    lines = [_line_for_owner(*item) for item in shown]
    if rest := len(state) - sum(len(held) for _, held in shown):
        lines.append(f"and {count(rest, 'more path')}")
    return [*lines, "(the explanation's .guarded lists them all)"]


def _line_for_owner(owner: str, held: Sequence[Guarded]) -> str:
    if len(held) == 1:
        return line_for(held[0])
    kinds = Counter(_NOUNS.get(about.kind, "object") for about in held)
    examples = [about.label for about in held if about.kind in _NOUNS and about.label.startswith(f"{owner}.")]
    such_as = f", such as {', '.join(examples[:_EXAMPLES])}" if examples else ""
    return f"{owner}: {', '.join(count(number, noun) for noun, number in kinds.most_common())}{such_as}"
