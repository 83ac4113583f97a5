"""A path: all that a replay does for one trace, and all that its graphs point at."""

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from graphcap._context.arena import Arena
from graphcap._guards.guards import Guard
from graphcap._ir.listener import Call
from graphcap._ir.ops import Op
from graphcap._ir.prices import TURN, Price
from graphcap._ir.runs import Step
from graphcap._ir.statements import ORDER_STREAMS, HostCall, Join, Statement, Way
from graphcap._lower.effects import PythonEffects
from graphcap._lower.graph import Program
from graphcap._lower.liveness import Drops
from graphcap._lower.snapshots import LabelledArray
from graphcap._lower.steps import PathStep
from graphcap._trace.recall import Readings
from graphcap._trace.takeover.trusted_calls import TrustedCalls


@dataclasses.dataclass
class Memory:
    """What a path's graphs point at."""

    arena: Arena
    arrays: Sequence[LabelledArray]
    """These are the older arrays."""
    extra_bytes: int
    """It holds this much beside the arena, for its results and for torch's ops in conditional bodies."""
    owners: Sequence[object]


@dataclasses.dataclass
class Reruns:
    """What a rerun after a side exit needs of a path."""

    constants: Mapping[str, object]
    labels: frozenset[str]
    """These numbers were variables when it was traced."""
    readings: Callable[[list[Any]], Readings]
    """This picks the values that a rerun must read from what the guard found. See ``_trace/recall.py``."""
    is_stale: Callable[[Call, list[Any]], bool]
    """Given a call and what the guard found, this tells whether something else has changed the step's state."""
    points: Mapping[Hashable, tuple[int, int, Join]]
    """A later path may join it in these states."""


@dataclasses.dataclass(eq=False)
class Path:
    """The steps of one trace, from the statement at which it parts from an earlier one.

    A trace that has only Warp's ops leaves no statements, and at most one step.
    """

    guard: Guard
    """On any but a plan's first path, this checks only what is read after that was left."""
    statements: Sequence[Statement]
    span: range
    steps: Sequence[PathStep]
    drops: Drops
    first_test: Step | None
    """On a path that parts from another, this tells whether a replay may come in."""
    ways: dict[int, list[Way]]
    """A replay that leaves it at a statement may go on in these ways."""
    effects: PythonEffects
    ops: Sequence[Op]
    packer: Callable[[list[Any], list[Any]], list[bytes]] | None
    """On a path without statements, this gives the bytes of the ops' variables."""
    memory: Memory
    streams: Program
    reruns: Reruns
    uses_torch: bool
    changing: Sequence[str]
    """It serves any value of the numbers with these labels."""
    trusted_calls: TrustedCalls
    """It leaves out these trusted calls."""
    prices: Sequence[Price]
    """For each statement of its span and for the end, this is the price from there on, without any graph of torch's."""
    seconds: Mapping[int, Sequence[float]]
    """Replays have spent this long in each host call that has a remark."""

    def __post_init__(self) -> None:
        own = {index: self.statements[index] for index in self.span}
        host_calls = [statement for statement in own.values() if isinstance(statement, HostCall)]
        self.orders_streams = any(call.is_on_side_stream or call.name.startswith(ORDER_STREAMS) for call in host_calls)
        self.joins = {index: self._step_after(index) for index, statement in own.items() if type(statement) is Join}
        """For each statement at which it can be joined, this gives the step."""
        waits = (index for index, item in own.items() if isinstance(item, HostCall) and item.reads_back)
        self.first_wait = next((self._step_after(index) - 1 for index in waits), 0)
        """The host first waits for the device in this step."""
        apply = self.effects.apply
        is_copying = apply is not None and self.effects.copies_arrays and not self.statements
        self.apply = self.streams.joined(apply) if apply is not None and is_copying else apply
        self.ends = 0
        """So many replays have ended on it."""
        self.entries, self.exits = Counter[int](), Counter[int]()
        """These count, by statement, how often a replay has come in and has left."""

    def _step_after(self, index: int) -> int:
        return bisect.bisect_right(self.steps, index, key=lambda step: step.start)

    @property
    def programs(self) -> list[Program]:
        return [step.graphs for step in self.steps if isinstance(step.graphs, Program)]

    @functools.cached_property
    def segments(self) -> list[Any]:
        return [step.graphs for step in self.steps if not isinstance(step.graphs, Program | None)]

    def share_statements(self, other: "Path") -> None:
        """Use those of the path that it parts from for all that comes before, so that memory grows with spans alone."""
        assert isinstance(self.statements, list)
        self.statements[: self.span.start] = other.statements[: self.span.start]

    def tally(self) -> Price:
        """Price all that replays have done on it so far."""
        total = Price(0, TURN * self.exits.total() - sum(segment.saved for segment in self.segments))
        for counts, sign in ((self.entries, 1), (self.exits, -1)):
            for index, count in counts.items():
                total = total.plus(self.prices[index - self.span.start], sign * count)
        return total

    def visits(self) -> Iterator[tuple[int, int]]:
        """Yield the number of each of its own statements, and how often replays have got past it."""
        passing = 0
        for index in self.span:
            passing += self.entries[index] - self.exits[index]
            yield index, passing
