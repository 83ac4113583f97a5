"""Counts the calls that each mode has served, and keeps the times of the latest."""

import statistics
from collections import deque

_SAMPLES = 15


class Counts:
    __slots__ = ("captures", "capturing", "eager", "first", "follows", "latest", "plain", "replays")

    def __init__(self) -> None:
        self.eager = self.captures = self.replays = self.follows = 0
        self.capturing = 0.0
        """The ledgers of dead instances have counted so many seconds."""
        self.first: float | None = None
        """The first plain call, which may have compiled kernels, has taken so many seconds."""
        self.plain: deque[float] = deque(maxlen=_SAMPLES)
        self.latest: deque[float] = deque(maxlen=_SAMPLES)
        """These are the seconds of the latest calls in any mode but warm-up and capture."""

    @property
    def calls(self) -> int:
        return self.eager + self.captures + self.replays + self.follows

    def note_plain(self, seconds: float) -> None:
        if self.first is None:
            self.first = seconds
        else:
            self.plain.append(seconds)

    def add(self, other: "Counts") -> None:
        for name in ("eager", "captures", "replays", "follows", "capturing"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.first = min(filter(None, (self.first, other.first)), default=None)
        self.plain += other.plain
        self.latest += other.latest


def typical(samples: deque[float]) -> float | None:
    return statistics.median_low(samples.copy()) if samples else None
