"""How many calls each mode has served, and what the latest of them took."""

import statistics
from collections import deque

_SAMPLES = 15


class Counts:
    __slots__ = ("captures", "capturing", "eager", "first", "follows", "latest", "plain", "replays")

    def __init__(self) -> None:
        self.eager = self.captures = self.replays = self.follows = 0
        self.capturing = 0.0
        """The seconds of all traced calls, and of each graph's first replay, which schedules it."""
        self.first: float | None = None
        """Those of the first plain call, which may have compiled kernels."""
        self.plain: deque[float] = deque(maxlen=_SAMPLES)
        self.latest: deque[float] = deque(maxlen=_SAMPLES)
        """Those of calls in any mode, but for warm-up and capture."""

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
