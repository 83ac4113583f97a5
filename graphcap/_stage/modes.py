"""How a call is served. ``pick`` decides it, from facts alone, and the rest keeps the history that it goes by. Pure."""

import enum
from typing import NamedTuple

REST_AFTER = 24
PATIENCE = 3
FOLLOWS_BEFORE_VARIABLES = 16
"""A stage that is called only a few times should not pay for one more capture."""
MISSES_BEFORE_VARIABLES = 4
"""A number that only takes a few values is served best by a graph for each."""
_HITS_TO_BEAT_FOLLOWING = 64


class Mode(enum.Enum):
    INLINE = enum.auto()
    """Part of the stage that is being recorded around it."""
    EMBED = enum.auto()
    """Part of the user's own capture."""
    EAGER = enum.auto()
    """A plain call for now, as something around it is in the way."""
    WARM_UP = enum.auto()
    CAPTURE = enum.auto()
    REPLAY = enum.auto()
    FOLLOW = enum.auto()
    FALL_BACK = enum.auto()
    """A plain call because graphs cannot help, which the user is told."""
    REFUSE = enum.auto()
    """The step does more than its declared class allows."""


class History(NamedTuple):
    warmups: int
    """Eager calls still to make."""
    unpaid: int = 0
    """Captures since one was last followed by a hit."""
    wasted: int = 0
    """Graphs evicted before they had paid for themselves."""
    misses: int = 0
    """Calls since the last hit."""
    python_calls: int = 0
    """Calls since the last replay that were followed, or fell back to eager."""


class MissFacts(NamedTuple):
    """About the value that made the nearest guard miss."""

    lately: bool = False
    """It was met before."""
    in_a_row: int = 0
    number_misses: int = 0
    """If it is a number that could become a variable: how many recent misses it has caused."""
    is_endless: bool = False
    """It is of a kind that hardly ever comes back, such as a clock."""


class Facts(NamedTuple):
    forced: Mode | None = None
    """What the surroundings demand, if they leave no choice."""
    known: Mode | None = None
    """What an earlier capture found for this very state, if a guard holds."""
    history: History = History(0)
    miss: MissFacts | None = None
    follows: bool = False
    """Following gains something, by the latest capture."""
    is_stuck: bool = False
    """Following has been tried and given up."""
    is_frozen: bool = False
    """There are guards that check only what the step itself changes."""


class Decision(NamedTuple):
    mode: Mode
    thaws: bool = False
    """Drop the frozen guards first."""
    makes_variables: bool = False
    starts_afresh: bool = False
    """Forget the captures that took those numbers to be fixed."""


def pick(facts: Facts, max_graphs: int) -> Decision:
    if facts.forced is not None:
        return Decision(facts.forced)
    if facts.known is not None:
        return Decision(Mode.FALL_BACK if facts.known is Mode.FOLLOW and facts.is_stuck else facts.known)
    if facts.history.warmups:
        return Decision(Mode.WARM_UP)
    number_misses = facts.miss.number_misses if facts.miss else 0
    if _is_worth_a_capture(facts, max_graphs):
        return Decision(Mode.CAPTURE, makes_variables=number_misses >= MISSES_BEFORE_VARIABLES)
    if facts.is_frozen:
        return Decision(Mode.CAPTURE, thaws=True)
    # Variables cost one more capture. Where the other choice is eager, it is spent at once.
    if number_misses and (facts.history.python_calls >= FOLLOWS_BEFORE_VARIABLES or not facts.follows):
        return Decision(Mode.CAPTURE, makes_variables=True, starts_afresh=True)
    return Decision(Mode.FOLLOW if facts.follows and not facts.is_stuck else Mode.FALL_BACK)


def _is_worth_a_capture(facts: Facts, max_graphs: int) -> bool:
    """A capture costs some twenty eager calls, so after a few in vain only a state that comes back earns another."""
    history, miss = facts.history, facts.miss or MissFacts(is_endless=True)
    if history.wasted >= max_graphs + PATIENCE:  # more states than graphs: only one that stays is worth an eviction
        return miss.in_a_row >= min(1 << (history.wasted - max_graphs), 64)
    patience = PATIENCE if facts.follows or miss.is_endless else max(max_graphs, PATIENCE)
    if history.unpaid < patience:
        return True
    return miss.lately and (history.unpaid < patience + max_graphs or miss.in_a_row >= 1 << min(history.unpaid, 16))


def before_variables(history: History) -> History:
    """The captures that took the number to be fixed say nothing about those that will not."""
    return history._replace(unpaid=PATIENCE - 1, wasted=0)


def rest(python_calls: int) -> int:
    """How many calls may skip the guards, after so many tries in a row have ended with Python running.

    The periods are prime, so that the tries do not keep meeting the same phase of a cycle.
    """
    return 0 if python_calls < REST_AFTER else (6, 30, 126)[min((python_calls - REST_AFTER) // 8, 2)]


def after_hit(history: History, is_first: bool, is_replay: bool) -> History:
    unpaid, python_calls = 0 if is_first else history.unpaid, 0 if is_replay else history.python_calls
    return History(history.warmups, unpaid, history.wasted, 0, python_calls)


def after_eviction(history: History, hits: int, in_rotation: bool = False, has_variables: bool = False) -> History:
    """``in_rotation``: the graph was used only just now, so its state is likely to come back.

    ``has_variables``: it was captured to save calls that would have been followed, and so were cheap already.
    """
    paid = hits >= (_HITS_TO_BEAT_FOLLOWING if has_variables else 8 if in_rotation else 1)
    return history._replace(wasted=max(history.wasted - 1, 0) if paid else history.wasted + (4 if has_variables else 1))
