"""Prices what graphcap does and saves, in nominal seconds, from counts alone.

The figures are rounded from a server's core beside an H200. Decisions that go by them do not depend on the clock, so
they are the same in each run, and a busy machine does not change them.
"""

from typing import NamedTuple

_US = 1e-6

INSTRUCTION = 0.05 * _US
"""This is one of Python's instructions that a tracer would look at, with those around it that it would not."""
CALL = 8 * _US
"""This is a call of torch's that launches a kernel."""
OPERAND = 0.5 * _US
"""A call on lists of tensors takes this much longer for each of those."""
OP = 15 * _US
"""This is a launch of Warp's."""
WATCHED = 2 * _US
"""Following adds this to each instruction that it watches."""
STATEMENT = 0.5 * _US
"""A replay adds this to each call that it makes."""
CHECK = 0.05 * _US
REPLAY = 4 * _US
TURN = 10 * _US
"""A replay takes this long to turn to another path, or to the next pass of a loop."""
GRAPH_LAUNCH = 5 * _US
SEGMENT = 12 * _US
"""A replay takes this long to find the graph for a run of torch's calls, or to find that there is none."""


class Price(NamedTuple):
    """Compares some work as plain calls do it and as replays do."""

    plain: float = 0.0
    served: float = 0.0

    def plus(self, other: "Price", times: float = 1) -> "Price":
        return Price(self.plain + times * other.plain, self.served + times * other.served)


def of_traffic(size: int) -> float:
    """Price the device's time for reading or writing so many bytes."""
    return size / 3e12


def of_a_copy(size: int) -> float:
    return of_traffic(2 * size)


def of_a_trace(instructions: int, statements: int, ops: int, checks: int) -> float:
    return (2000 + 8 * instructions + 300 * statements + 300 * ops + 60 * checks) * _US


def of_a_miss(guards: int, checks: int) -> float:
    """Price a call's search through so many guards, with so many checks in all, when none of them holds."""
    return (150 + 12 * guards + 0.2 * checks) * _US


def of_a_graph(calls: float) -> float:
    """Price the capture and the self-check of a run whose calls take so long."""
    return 2000 * _US + 20 * calls


def of_tuning(results: int) -> float:
    """Price one step of tuning a graph whose ops have so many results: fusing it, probing, building or a check."""
    return (10_000 + 300 * results) * _US


def are_copies_worth_it(copies: float, calls: float, kernels: float) -> bool:
    """Tell whether a graph gains although it needs copies, given the host's time for its calls and its kernels' time.

    Calls that are made one by one overlap with their kernels, so a graph saves only what the calls take beyond those.
    """
    return copies <= max(calls - kernels, 0) + kernels / 20
