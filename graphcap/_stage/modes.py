"""Decides how a call is served. ``pick`` goes by facts alone, and the rest keeps its history. All is pure."""

import enum
from typing import NamedTuple

REST_AFTER = 24
PATIENCE = 3
_RESTS = 6, 30, 126


class Mode(enum.Enum):
    INLINE = enum.auto()
    """The call is part of the stage that is being recorded around it."""
    EMBED = enum.auto()
    """The call is part of the user's own capture."""
    EAGER = enum.auto()
    """The call is plain for now, as something around it is in the way."""
    WARM_UP = enum.auto()
    CAPTURE = enum.auto()
    THAW = enum.auto()
    """The call is captured, after the frozen guards have been dropped."""
    REPLAY = enum.auto()
    FOLLOW = enum.auto()
    FALL_BACK = enum.auto()
    """The call is plain because graphs cannot help, which the user is told."""
    REFUSE = enum.auto()
    """The step does more than its declared class allows."""


class History(NamedTuple):
    warmups: int
    """So many eager calls are still to be made."""
    in_vain: int = 0
    """So many captures have been made since one was last followed by a hit."""
    misses: int = 0
    """So many calls have been made since the last hit."""
    python_calls: int = 0
    """So many calls since the last replay were followed, or fell back to eager."""


class MissFacts(NamedTuple):
    """These facts are about the value that made the nearest guard miss."""

    lately: bool = False
    """The value has been met before."""
    is_endless: bool = False
    """The value is of a kind that hardly ever comes back, such as a clock's."""
    is_new_variable: bool = False
    """The value follows from a number that has been found to change since the last capture."""


class Facts(NamedTuple):
    forced: Mode | None = None
    """The surroundings demand this mode, if they leave no choice."""
    known: Mode | None = None
    """An earlier capture has found this mode for this very state, if a guard holds."""
    history: History = History(0)
    miss: MissFacts | None = None
    follows: bool = False
    """Following gains something, by the latest capture."""
    is_stuck: bool = False
    """Following has been tried and given up."""
    is_frozen: bool = False
    """There are guards that check only what the step itself changes."""
    is_affordable: bool = True
    """The ledger allows another capture."""


def pick(facts: Facts, max_graphs: int) -> Mode:
    if facts.forced is not None:
        return facts.forced
    if facts.known is not None:
        return Mode.FALL_BACK if facts.known is Mode.FOLLOW and facts.is_stuck else facts.known
    if facts.history.warmups:
        return Mode.WARM_UP
    if _is_worth_a_capture(facts, max_graphs):
        return Mode.CAPTURE
    if facts.is_frozen:
        return Mode.THAW
    return Mode.FOLLOW if facts.follows and not facts.is_stuck else Mode.FALL_BACK


def _is_worth_a_capture(facts: Facts, max_graphs: int) -> bool:
    """After a few captures in vain, only a state that has come back is likely to do so again."""
    miss = facts.miss or MissFacts(is_endless=True)
    patience = PATIENCE if facts.follows or miss.is_endless else max(max_graphs, PATIENCE)
    is_promising = facts.history.in_vain < patience or miss.lately or miss.is_new_variable
    return is_promising and facts.is_affordable


def rest(python_calls: int, affords_a_miss: bool = True) -> int:
    """Return how many calls may skip the guards, after so many tries in a row have ended with Python running.

    The periods are prime, so that the tries do not keep meeting the same phase of a cycle.
    """
    if not affords_a_miss:
        return _RESTS[-1]
    return 0 if python_calls < REST_AFTER else _RESTS[min((python_calls - REST_AFTER) // 8, 2)]


def after_hit(history: History, is_first: bool, is_replay: bool) -> History:
    return History(history.warmups, 0 if is_first else history.in_vain, 0, 0 if is_replay else history.python_calls)
