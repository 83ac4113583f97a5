"""Chooses among graphs that do the same work, by timing them in turn on the calls that the user makes anyway."""

import statistics
import time
from collections.abc import Callable, Sequence

import warp as wp

from graphcap._backend.runtime import Device

_ROUNDS = 6
_MARGIN = 0.96
"""A wider graph must beat a narrower one by this factor, so that noise never costs speed."""


def winner(samples: Sequence[Sequence[float]]) -> int:
    """The index of the best candidate, given each one's times. They are listed from narrow to wide."""
    typical = [statistics.median(times) for times in samples]
    best = 0
    for index, value in enumerate(typical):
        if value < _MARGIN * typical[best]:
            best = index
    return best


class Race:
    def __init__(self, device: Device, count: int) -> None:
        self._device, self._count = device, count
        self._laps: list[tuple[float, wp.Event, wp.Event]] = []
        self.times: list[float] = []
        """Once it is decided, each candidate's median time in seconds."""
        self.decided: int | None = None

    def run(self, launch: Callable[[int], object]) -> None:
        """Have ``launch`` run the candidate whose turn it is, on the current stream."""
        turn, stream = len(self._laps) % self._count, self._device.stream
        if len(self._laps) < (_ROUNDS + 1) * self._count:
            start, end = (wp.Event(self._device, enable_timing=True) for _ in range(2))
            stream.record_event(start)
            began = time.perf_counter()
            launch(turn)
            host = time.perf_counter() - began
            stream.record_event(end)
            self._laps.append((host, start, end))
            return
        if all(end.is_complete for _, _, end in self._laps):  # the host never waits for the device
            # A launch costs the longer of its two times, as they overlap. The first round pays for first use.
            laps = [max(host, wp.get_event_elapsed_time(*events, False) / 1e3) for host, *events in self._laps]
            samples = [laps[self._count + index :: self._count] for index in range(self._count)]
            self.times, self.decided = [statistics.median(times) for times in samples], winner(samples)
        launch(self._count - 1 if self.decided is None else self.decided)
