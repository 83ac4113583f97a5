"""Judges whether a stage gains, by the times of calls that happen anyway. It reads no clock itself."""

import statistics

SECONDS_BEFORE_A_TRIAL = 0.1
"""A stage that has cost less than this has lost next to nothing."""
_SERVED, _PLAIN = 9, 5
_CLEARLY = 1.1
_FIRST_PAUSE, _LONGEST_PAUSE = 1 << 10, 1 << 16


class Pace:
    """Now and then a few calls are made plainly. If they are clearly faster, so are all until the next trial."""

    def __init__(self) -> None:
        self.plain_calls = 0
        """So many of the next calls are to be plain."""
        self.loss: tuple[float, float] | None = None
        """While calls are plain because that is faster, this has the seconds of a call on graphs and of a plain one."""
        self._served: list[float] = []
        self._plain: list[float] = []
        self._spent, self._wait, self._pause = 0.0, _SERVED, _FIRST_PAUSE

    def note_served(self, seconds: float) -> None:
        self._spent, self._wait, self.loss = self._spent + seconds, self._wait - 1, None
        if self._wait < _SERVED:
            self._served = [*self._served[1 - _SERVED :], seconds]
            if self._wait <= 0 and self._spent >= SECONDS_BEFORE_A_TRIAL:
                self.plain_calls, self._plain = _PLAIN, []

    def note_plain(self, seconds: float) -> None:
        self.plain_calls -= 1
        if self.loss is not None:
            return
        self._plain.append(seconds)
        if not self.plain_calls:
            served, plain = statistics.median(self._served), statistics.median(self._plain)
            if served > _CLEARLY * plain:
                self.loss, self.plain_calls, self._wait = (served, plain), self._pause, _SERVED
            else:
                self._wait = self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
