"""What an expression in a kernel may stand for, and what a function does to the arrays that reach it."""

from collections.abc import Iterable
from dataclasses import dataclass
from dataclasses import field as default
from enum import IntEnum
from typing import Any, NamedTuple

Fields = tuple[str | int, ...]
"""Struct fields and tuple positions lead to a part of a value."""


class ParameterArray(NamedTuple):
    """Stands for an array, or a reference to an element, that comes in through a parameter."""

    parameter: str
    fields: Fields
    ndim: int


Root = ParameterArray | str
"""A root is the memory that an alias points into. A string stands for unseen memory, and says how it is reached."""


class Alias(NamedTuple):
    """At ``fields`` in a value lies a view of ``root``, or with ``ndim`` 0 a reference to one of its elements."""

    fields: Fields
    root: Root
    ndim: int


Value = frozenset[Any]
"""A value is the aliases and Warp functions that an expression may stand for. Numbers, vectors and tiles have none."""

NOTHING: Value = frozenset()
STACK: Root = "the thread's own stack"
"""The stack is the one unseen root that no other op can reach."""
UNKNOWN_FUNCTION = "a function chosen by wp.static"


def aliases(value: Value) -> list[Alias]:
    return [item for item in value if type(item) is Alias]


def functions(value: Value) -> Value:
    return value.difference(aliases(value))


def loaded(value: Value) -> Value:
    """Return a copy of the value, which still holds the same arrays but is no longer a reference to an element."""
    return value and frozenset(item for item in value if type(item) is not Alias or item.ndim)


def nested(value: Value, key: str | int) -> Value:
    """Return a struct or tuple that holds the value at this key."""
    return value and functions(value).union(Alias((key, *fields), root, ndim) for fields, root, ndim in aliases(value))


def field(value: Value, key: str | int) -> Value:
    """Return what a struct or tuple holds at this key."""
    inside = (Alias(fields[1:], root, ndim) for fields, root, ndim in aliases(value) if fields and fields[0] == key)
    return functions(value).union(inside)


class Level(IntEnum):
    """Says how far the use of an array goes. Each level includes those before it."""

    READ = 1
    WRITE = 2
    ESCAPE = 3  # It reaches code that is not followed, which may write its gradient too.


@dataclass(eq=False)
class MemoryEffects:
    """Collects what a function, and all that it calls, may do to memory."""

    levels: dict[Root, Level] = default(default_factory=dict)
    returned: Value = NOTHING
    prints: bool = False
    custom_adjoint: str | None = None

    def mark(self, root: Root, level: Level) -> None:
        if self.levels.get(root, 0) < level and root is not STACK:
            self.levels[root] = level

    def touch(self, arrays: Iterable[Alias], level: Level) -> None:
        for alias in arrays:
            self.mark(alias.root, level)

    def escape(self, value: Value) -> None:
        if value:
            self.touch(aliases(value), Level.ESCAPE)
