"""What a replay had done when it left its plan, and the place in that which the step's rerun has reached."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._ir.statements import Role, Statement
from graphcap.errors import GraphcapError, VerificationError


class Leg(NamedTuple):
    """A stretch of one path."""

    statements: Sequence[Statement]
    """All of the path's."""
    labels: frozenset[str]
    """The numbers that were variables when the path was traced."""
    span: range
    results: list[Any]
    """Those of the span."""
    moves: Mapping[int, int] | None
    """If it was entered by a join: see ``Way``."""

    @property
    def ops(self) -> int:
        first = self.statements[self.span.start].ops if self.span.start or self.moves is not None else 0
        return self.statements[self.span.stop].ops - first


class Log:
    def __init__(self, legs: Sequence[Leg], error: BaseException | None, goes_on: bool, verifies: bool) -> None:
        """``goes_on``: False if the rest of the call is not worth tracing."""
        self.verifies, self.repeated = verifies, list[tuple[Statement, Statement]]()
        self._legs, self.error, self.goes_on = list(legs)[::-1], error, goes_on
        self.launched = sum(leg.ops for leg in legs)
        self.leg = self._legs.pop()
        self._offset = 0
        """How many more ops the rerun has met than the path of this leg had at the same place."""

    def turns_at(self, index: int) -> Leg | None:
        """The next leg, if it begins in place of this statement."""
        return self._legs[-1] if self._legs and index == self.leg.span.stop else None

    def turn(self) -> Leg:
        before, self.leg = self.leg, self._legs.pop()
        self._offset += before.statements[before.span.stop].ops - self.leg.statements[self.leg.span.start].ops
        return self.leg

    def ends_at(self, index: int) -> bool:
        return not self._legs and index == self.leg.span.stop

    def result(self, index: int) -> Any:
        return self.leg.results[index - self.leg.span.start]

    def expect(self, index: int, statement: Statement) -> Statement:
        """The old statement that this one repeats."""
        old = self.leg.statements[index]
        is_named_alike = old.name == statement.name or old.role in (Role.BRANCH, Role.COMPUTE)  # after their operands
        is_alike = is_named_alike and (old.role is Role.BRANCH) == (statement.role is Role.BRANCH)
        if not is_alike or (old.where, old.ops + self._offset) != (statement.where, statement.ops):
            raise (VerificationError if self.verifies else GraphcapError)(
                f"the step did not reach {old.name} ({old.where}) again when it was run a second time to finish "
                "a replay. Check its ignore=, frozen= and trust= settings, and that no other thread changes what it "
                "reads."
            )
        self.repeated += [(statement, old)] if self.verifies else []
        return old
