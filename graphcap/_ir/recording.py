"""The ops of one call while they are being recorded, with the conditional bodies that are open."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from graphcap._ir.ops import Op


class Body(enum.Enum):
    REHEARSED = enum.auto()
    """Eager code might run it any number of times, so it is given up if it needs the host."""
    OPTIONAL = enum.auto()
    """Eager code runs it once, so if it needs the host it becomes ordinary work."""
    CAPTURED = enum.auto()
    """Eager code would record it too, so it may not need the host."""


class Recording:
    def __init__(self) -> None:
        self.top: list[Op] = []
        """The ops outside any open body."""
        self.ops = self.top
        """Where the next op goes: the top, or the innermost open body."""
        self.bodies: list[tuple[Body, list[Op]]] = []

    def is_in(self, kind: Body) -> bool:
        return any(other is kind for other, _ in self.bodies)

    @property
    def may_leave_bodies(self) -> bool:
        return all(kind is Body.OPTIONAL for kind, _ in self.bodies)

    @contextmanager
    def body(self, kind: Body) -> Iterator[list[Op]]:
        ops = self.begin_body(kind)
        try:
            yield ops
        finally:
            self.end_body(ops)

    def begin_body(self, kind: Body) -> list[Op]:
        self.ops = []
        self.bodies.append((kind, self.ops))
        return self.ops

    def end_body(self, ops: list[Op]) -> bool:
        """False if the body has become ordinary work."""
        if not self.bodies or self.ops is not ops:
            return False
        self.bodies.pop()
        self.ops = self.bodies[-1][1] if self.bodies else self.top
        return True

    def make_unconditional(self, start: int) -> None:
        """Move the open body's ops from ``start`` on ahead of the conditional."""
        self.top += self.ops[start:]
        del self.ops[start:]

    def leave_bodies(self) -> None:
        """Turn the open bodies into ordinary work, if all of them allow it."""
        if self.bodies and self.may_leave_bodies:
            for _, ops in self.bodies:
                self.top += ops
            self.bodies, self.ops = [], self.top
