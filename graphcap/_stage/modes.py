"""Decides how a call is served. ``pick`` goes by facts alone, and the rest keeps its history. All is pure."""

import enum
from typing import NamedTuple

REST_AFTER = 24
PATIENCE = 3
_HITS_TO_BEAT_FOLLOWING = 64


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
    unpaid: int = 0
    """So many captures have been made since one was last followed by a hit."""
    wasted: int = 0
    """So many graphs were evicted before they had paid for themselves."""
    misses: int = 0
    """So many calls have been made since the last hit."""
    python_calls: int = 0
    """So many calls since the last replay were followed, or fell back to eager."""


class MissFacts(NamedTuple):
    """These facts are about the value that made the nearest guard miss."""

    lately: bool = False
    """The value has been met before."""
    in_a_row: int = 0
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
    """A capture costs some twenty eager calls, so after a few in vain only a state that comes back earns another."""
    history, miss = facts.history, facts.miss or MissFacts(is_endless=True)
    if miss.is_new_variable:  # the captures that took it to be fixed say nothing about the next
        return True
    if history.wasted >= max_graphs + PATIENCE:  # more states than graphs: only one that stays is worth an eviction
        return miss.in_a_row >= min(1 << (history.wasted - max_graphs), 64)
    patience = PATIENCE if facts.follows or miss.is_endless else max(max_graphs, PATIENCE)
    if history.unpaid < patience:
        return True
    return miss.lately and (history.unpaid < patience + max_graphs or miss.in_a_row >= 1 << min(history.unpaid, 16))


def rest(python_calls: int) -> int:
    """Return how many calls may skip the guards, after so many tries in a row have ended with Python running.

    The periods are prime, so that the tries do not keep meeting the same phase of a cycle.
    """
    return 0 if python_calls < REST_AFTER else (6, 30, 126)[min((python_calls - REST_AFTER) // 8, 2)]


def after_hit(history: History, is_first: bool, is_replay: bool) -> History:
    unpaid, python_calls = 0 if is_first else history.unpaid, 0 if is_replay else history.python_calls
    return History(history.warmups, unpaid, history.wasted, 0, python_calls)


def after_eviction(history: History, hits: int, in_rotation: bool = False, has_variables: bool = False) -> History:
    """Return the history after the eviction of a graph that has had so many hits.

    ``in_rotation`` says that the graph was used only just now, so its state is likely to come back. ``has_variables``
    says that it was captured to save calls that would have been followed, and so were cheap already.
    """
    paid = hits >= (_HITS_TO_BEAT_FOLLOWING if has_variables else 8 if in_rotation else 1)
    return history._replace(wasted=max(history.wasted - 1, 0) if paid else history.wasted + (4 if has_variables else 1))
