"""Times the layouts of one graph against each other, on launches that happen anyway.

Branches shorten a graph on the device, but cost the host time for each node when it is launched. That is a loss for a
program whose host has other work to do while the graph runs. So the program's own pace is timed as well.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphcap._cuda.interface import Timer

_ROUNDS = 6
_MARGIN = 0.96
"""A wider graph must beat a narrower one by this factor, so that noise never costs speed."""

Launch = Callable[[int | None], object]


class Lap(NamedTuple):
    """The seconds that one launch has taken."""

    host: float
    device: float
    period: float
    """This is the time on the host from the start of this launch to the start of the next."""

    @property
    def alone(self) -> float:
        """Return what a program that does nothing else pays for the launch. The two times overlap."""
        return max(self.host, self.device)

    @property
    def in_the_program(self) -> float:
        """Return what the whole program has taken. A host that never waits runs ahead of the device."""
        return max(self.period, self.device)


def winner(laps: Sequence[Sequence[Lap]]) -> int:
    """Return the index of the best layout, given each one's laps. The layouts are listed from narrow to wide."""
    typical = [statistics.median(lap.alone for lap in own) for own in laps]
    best = 0
    for index, value in enumerate(typical):
        if value < _MARGIN * typical[best] and not _holds_up_the_host(laps[index], laps[best]):
            best = index
    return best


def _holds_up_the_host(wide: Sequence[Lap], narrow: Sequence[Lap]) -> bool:
    """Return whether the program is slower with the wide layout, and its launch is costly enough to be the reason."""
    rounds = list(zip(wide, narrow, strict=True))
    losses = [ours.in_the_program - theirs.in_the_program for ours, theirs in rounds]
    extra_on_host = statistics.median(ours.host - theirs.host for ours, theirs in rounds)
    noise = (1 - _MARGIN) * statistics.median(lap.in_the_program for lap in narrow)
    return min(statistics.median(losses), extra_on_host) > noise and sum(loss <= 0 for loss in losses) <= 1


class _Started(NamedTuple):
    layout: int
    began: float
    host: float
    device: Callable[[], float | None]


class Race:
    def __init__(self, timer: Timer, count: int) -> None:
        self._timer, self._count = timer, count
        self._started: list[_Started] = []
        self._ended: float | None = None
        self.times: list[float] = []

    def launch(self, launches: Sequence[Launch], stream: int | None) -> int | None:
        """Launch the layout whose turn it is. Returns the winner, once there is one."""
        count, began = self._count, time.perf_counter()
        if len(self._started) < (_ROUNDS + 1) * count:
            # The order changes with each round, so that no layout always comes before the same pause of the program's.
            layout, host = sum(divmod(len(self._started), count)) % count, []

            def timed() -> None:
                before = time.perf_counter()
                launches[layout](stream)
                host.append(time.perf_counter() - before)

            on_device = self._timer.timed(timed)
            self._started.append(_Started(layout, began, host[0], on_device))
            return None
        self._ended = self._ended or began
        launches[-1](stream)
        if self._started[-1].device() is None:  # the host never waits for the device
            return None
        timed_rounds = self._started[count:]  # the first round pays for first use
        ends = [*(started.began for started in timed_rounds[1:]), self._ended]
        laps: list[list[Lap]] = [[] for _ in range(count)]
        for started, end in zip(timed_rounds, ends, strict=True):
            laps[started.layout].append(Lap(started.host, started.device() or 0.0, end - started.began))
        self.times = [statistics.median(lap.alone for lap in own) for own in laps]
        return winner(laps)
