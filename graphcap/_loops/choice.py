"""Pure functions decide which iterations run between two checks of the flag, and which lowering runs them."""

import enum
import numbers
from typing import NamedTuple

from graphcap.errors import LoweringError

MOST_LAUNCHES = 100_000
_FIRST_GROUP = 4


class Shape(NamedTuple):
    n_iters: int
    first_check: int
    check_every: int

    @property
    def head(self) -> range:
        """Return the iterations that always run."""
        return range(min(self.first_check, self.n_iters))

    @property
    def starts(self) -> range:
        """Return the first iteration of each window. The flag is checked before each window."""
        return range(len(self.head), self.n_iters, self.check_every)

    def window(self, start: int) -> range:
        return range(start, min(start + self.check_every, self.n_iters))


def checked_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    least = 1 if name == "check_every" else 0
    if not least <= int(value) < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {value}")
    return int(value)


def groups(count: int) -> list[range]:
    """Put windows in groups that double in size. Each nests in the one before, so one check skips all the rest."""
    found, start, size = [], 0, _FIRST_GROUP
    while start < count:
        found.append(range(start, min(start + size, count)))
        start, size = start + size, 2 * size
    return found


class Where(enum.Enum):
    EAGER = enum.auto()
    STAGE = enum.auto()
    """graphcap is recording, and can still go back to eager."""
    CAPTURE = enum.auto()
    """The user's own capture is open."""


class Situation(NamedTuple):
    where: Where
    on_cuda: bool
    no_conditionals: str | None
    """If a conditional node cannot be recorded, this says why."""
    may_unroll: bool = True
    """False if the user has not asked for unrolling, and the host could read the flag instead."""


class Choice(NamedTuple):
    lowering: str
    reason: str


def choose(situation: Situation, forced: str | None, has_flag: bool, takes_index: bool, absorbing: bool) -> Choice:
    obstacle = situation.no_conditionals
    if forced is not None:
        if forced == "poll" and situation.where is Where.CAPTURE and has_flag:
            obstacle = "the host cannot read the flag inside an open capture"
        elif forced == "while" and takes_index:
            obstacle = "its body takes the iteration number, and a while node repeats one recording"
        elif forced in ("poll", "unroll"):
            obstacle = None
        if obstacle is not None:
            raise LoweringError(f"the loop cannot use the {forced!r} lowering: {obstacle}.")
        return Choice(forced, "it was forced with graphcap.lowering")
    if not has_flag:
        return Choice("unroll", "it has no flag, so every iteration runs")
    if situation.where is Where.EAGER:
        if absorbing and situation.on_cuda:
            return Choice("unroll", "it is absorbing, so an eager call need not wait for the device")
        return Choice("poll", "nothing is being recorded")
    if obstacle is not None:
        return Choice("unroll" if situation.may_unroll or absorbing else "poll", obstacle)
    if takes_index:
        return Choice("if", "its body takes the iteration number")
    return Choice("while", "its body takes no iteration number")
