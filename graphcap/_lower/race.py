"""Times the layouts of one graph against each other, on launches that happen anyway."""

import statistics
import time
from collections.abc import Callable, Sequence

from graphcap._cuda.interface import Driver

_ROUNDS = 6
_MARGIN = 0.96
"""A wider graph must beat a narrower one by this factor, so that noise never costs speed."""

Launch = Callable[[int | None], object]


def winner(samples: Sequence[Sequence[float]]) -> int:
    """Return the index of the best candidate, given each one's times. They are listed from narrow to wide."""
    typical = [statistics.median(times) for times in samples]
    best = 0
    for index, value in enumerate(typical):
        if value < _MARGIN * typical[best]:
            best = index
    return best


class Race:
    def __init__(self, driver: Driver, count: int) -> None:
        self._driver, self._count = driver, count
        self._laps: list[tuple[float, Callable[[], float | None]]] = []
        self.times: list[float] = []

    def launch(self, launches: Sequence[Launch], stream: int | None) -> int | None:
        """Launch the layout whose turn it is. Returns the winner, once there is one."""
        count = self._count
        if len(self._laps) < (_ROUNDS + 1) * count:
            launch, host = launches[len(self._laps) % count], []

            def timed() -> None:
                began = time.perf_counter()
                launch(stream)
                host.append(time.perf_counter() - began)

            on_device = self._driver.timed(timed)
            self._laps.append((host[0], on_device))
            return None
        launches[-1](stream)
        if self._laps[-1][1]() is None:  # the host never waits for the device
            return None
        # A launch costs the longer of its two times, as they overlap. The first round pays for first use.
        laps = [max(host, on_device() or 0.0) for host, on_device in self._laps]
        samples = [laps[count + index :: count] for index in range(count)]
        self.times = list(map(statistics.median, samples))
        return winner(samples)
