"""The phase machine: what to do with a call that no graph fits. Pure."""

import enum
from typing import NamedTuple

REST_AFTER = 24
PATIENCE = 3
FOLLOWS_BEFORE_VARIABLES = 16
"""A stage that is called only a few times should not pay for one more capture."""
MISSES_BEFORE_VARIABLES = 4
"""A number that only takes a few values is served best by a graph for each."""
_HITS_TO_BEAT_FOLLOWING = 64


class Action(enum.Enum):
    WARM_UP = enum.auto()
    CAPTURE = enum.auto()
    RUN_PYTHON = enum.auto()
    """Follow where that is possible, else eager."""


class History(NamedTuple):
    warmups: int
    """Eager calls still to make."""
    unpaid: int = 0
    """Captures since one was last followed by a hit."""
    wasted: int = 0
    """Graphs evicted before they had paid for themselves."""
    misses: int = 0
    """Calls since the last hit."""


class Recurrence(NamedTuple):
    """Whether the value that made the guard miss was met before."""

    lately: bool = False
    in_a_row: int = 0


def decide(history: History, recurrence: Recurrence, patience: int, max_graphs: int) -> Action:
    """A capture costs some twenty eager calls, so after a few in vain only a state that comes back earns another."""
    if history.warmups:
        return Action.WARM_UP
    if history.wasted >= max_graphs + PATIENCE:  # more states than graphs: only one that stays is worth an eviction
        return (
            Action.CAPTURE if recurrence.in_a_row >= min(2 ** (history.wasted - max_graphs), 64) else Action.RUN_PYTHON
        )
    if history.unpaid < patience:
        return Action.CAPTURE
    if recurrence.lately and (
        history.unpaid < patience + max_graphs or recurrence.in_a_row >= 2 ** min(history.unpaid, 16)
    ):
        return Action.CAPTURE
    return Action.RUN_PYTHON


def makes_variable(action: Action, python_calls: int, follows: bool, misses: int) -> bool:
    """Whether to make a variable of a number that has caused so many recent misses.

    That costs a capture, unless one is due anyway. Where the other choice is eager, it is spent at once.
    """
    if action is Action.CAPTURE:
        return misses >= MISSES_BEFORE_VARIABLES
    return action is Action.RUN_PYTHON and (python_calls >= FOLLOWS_BEFORE_VARIABLES or not follows)


def before_variables(history: History) -> History:
    """The captures that took the number to be fixed say nothing about those that will not."""
    return history._replace(unpaid=PATIENCE - 1, wasted=0)


def rest(python_calls: int) -> int:
    """How many calls may skip the guards, after so many tries in a row have ended with Python running.

    The periods are prime, so that the tries do not keep meeting the same phase of a cycle.
    """
    return 0 if python_calls < REST_AFTER else (6, 30, 126)[min((python_calls - REST_AFTER) // 8, 2)]


def after_miss(history: History, action: Action) -> History:
    if action is Action.WARM_UP:
        return history._replace(warmups=history.warmups - 1)
    if action is Action.CAPTURE:
        return history._replace(unpaid=history.unpaid + 1, misses=0)
    return history._replace(misses=history.misses + 1)


def after_first_hit(history: History) -> History:
    return history._replace(unpaid=0, misses=0)


def after_eviction(history: History, hits: int, in_rotation: bool = False, has_variables: bool = False) -> History:
    """``in_rotation``: the graph was used only just now, so its state is likely to come back.

    ``has_variables``: it was captured to save calls that would have been followed, and so were cheap already.
    """
    paid = hits >= (_HITS_TO_BEAT_FOLLOWING if has_variables else 8 if in_rotation else 1)
    return history._replace(wasted=max(history.wasted - 1, 0) if paid else history.wasted + (4 if has_variables else 1))
