"""Judges whether a way of serving calls gains. Prices decide where they are clear, and a trial does elsewhere.

This module is pure, and reads no clock itself.
"""

import enum
import statistics

from graphcap._ir.prices import Price

SECONDS_BEFORE_A_TRIAL = 0.1
"""A stage whose calls have taken less than this has lost next to nothing."""
CALLS_BEFORE_A_TRIAL = 8
"""By then its graphs have been captured."""
_CLEAR_GAIN, _CLEAR_LOSS = 0.6, 1.5
_MARGIN = 1.05
_PAIRS, _CALLS_IN_A_TURN, _SECONDS_IN_A_TURN, _LONG_TRIAL = 7, 3, 0.02, 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 2048
"""The pause after a trial is so many times as long as the trial."""


class Outlook(enum.Enum):
    GAINS = enum.auto()
    UNCLEAR = enum.auto()
    LOSES = enum.auto()


def outlook(price: Price, runs_python: bool) -> Outlook:
    """Judge by prices. Copies on the device do not show in the host's time, so no trial could tell of those."""
    if not runs_python:
        return Outlook.LOSES if price.served > _CLEAR_LOSS * price.plain else Outlook.GAINS
    return Outlook.GAINS if price.served < _CLEAR_GAIN * price.plain else Outlook.UNCLEAR


class Pace:
    """In a trial, served and plain calls take turns, so that whatever else slows the machine down meets both alike."""

    def __init__(self) -> None:
        self.is_on_trial = False
        self.loss: tuple[float, float] | None = None
        """If the last trial found plain calls to be faster, this has the seconds of a served and of a plain one."""
        self._due, self._pause, self._began = 0, _FIRST_PAUSE, 0
        self._turns: list[float] = []
        self._turn: list[float] = []
        self._spent = 0.0

    def consider(self, calls: int, served: int, seconds: float) -> None:
        """Begin a trial if one is due. Of the stage's ``calls``, so many have been ``served``, and taken so long."""
        is_ripe = served >= CALLS_BEFORE_A_TRIAL and seconds >= SECONDS_BEFORE_A_TRIAL
        if is_ripe and calls >= self._due and not self.is_on_trial:
            self.is_on_trial, self.loss, self._began = True, None, calls
            self._turns, self._turn, self._spent = [], [], 0.0

    @property
    def wants_plain(self) -> bool:
        return bool(len(self._turns) % 2)

    def note(self, calls: int, seconds: float) -> None:
        """Take the time of a call in a trial. The first of a turn may have waited for the other kind's work."""
        self._turn.append(seconds)
        self._spent += seconds
        if len(self._turn) < _CALLS_IN_A_TURN and sum(self._turn) < _SECONDS_IN_A_TURN:
            return
        self._turns.append(statistics.mean(self._turn[1:] or self._turn))
        served, plain, self._turn = self._turns[::2], self._turns[1::2], []
        if len(served) == len(plain) and (loses := _verdict(served, plain, self._spent)) is not None:
            self.is_on_trial, self._due = False, calls + self._pause * (calls - self._began)
            self.loss = (statistics.median(served), statistics.median(plain)) if loses else None
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)


def _verdict(served: list[float], plain: list[float], spent: float) -> bool | None:
    """Tell whether served calls lose, or return None for more turns. Plain ones must win nearly every pair."""
    ratios = sorted(ours / theirs for ours, theirs in zip(served, plain, strict=True))
    if len(ratios) > 1 and ratios[1] <= 1:
        return False
    if len(ratios) >= _PAIRS or (len(ratios) > 1 and spent > _LONG_TRIAL):
        return statistics.median_low(ratios) > _MARGIN
    return None
