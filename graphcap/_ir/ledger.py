"""The ledger keeps one instance's account: what tracing and capturing have cost, what has been won back, and memory.

A stage may take a tenth longer than plain calls, and five seconds more. So all that is speculative asks the ledger
first. Spending adds to a debt, and each call pays some of that off. Gains are not saved up, so the bound holds for
every stretch of a run.

A program may make instances without end, and drop each before it has paid. So those after the first also share a debt.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any, Protocol

from graphcap._cpython.weak import private
from graphcap._ir.causes import Cause, Code
from graphcap._ir.prices import Price

MOST_DEBT = 4.6
"""This leaves some of the five seconds for prices that are too low."""
_WITH_GRAPHS = 1.08
"""Graphs may have that margin too. They cost little beside traces, and only they can pay those back."""
_FIRST_CAPTURE = 1.5
"""A first capture is always made. With its graphs, it may cost so many times its trace."""
_SHARE_OF_PLAIN = 0.08
"""So much of a plain call's time may be spent on traces and graphs."""
MOST_FOR_MISSES = 0.1
_SHARE_FOR_MISSES = 0.01
"""Guards that miss may take that long, and this share of all calls besides."""
_CALLS_IN_A_TRACE = 200
"""Without the clock, a plain call is priced by this. It is at the high end, so that no debt is repaid too early."""
_CAUTION_WHILE_GAINING = 1.5
"""A stage that gains is in no hurry for a further plan, so it waits until that could cost so many times the last."""
_EXITS_BEFORE_TIER_2 = 0.5
"""A first graph saves more than a faster one, so a promotion is priced as if it cost this share of a side exit too."""
_MOST_TO_PROMOTE = 0.5
"""Graphs that cost so much to capture are promoted at a time."""
_FADING = 0.8
_RERUN_SHARE = 0.6
"""The first side exit is expected to cost this share of a capture, which has set much up."""
_MOST_WINDFALL = 4
"""A replay that the clock shows to save more than its price says is credited up to so many times that."""
_MOST_OVERRUN, _SET_UP = 4, 0.3
"""The clock counts up to so many times a price, and so much more at first.

Beyond that, kernels were being compiled or the machine was busy.
"""


class GraphHolder(Protocol):
    """Holds graphs of torch's work."""

    @property
    def is_waiting(self) -> bool:
        """Tell whether its first graph is due, and the ledger has yet to pay for that."""

    def hot_graphs(self) -> dict[object, float]:
        """Return the price of each graph that is ready for tier 2."""

    def promote(self, variant: object) -> None:
        """Drop one of those graphs, so that the next run captures it for tier 2."""

    def drop_graphs(self, room: object = None) -> None:
        """Drop the graphs that need this room's memory, or all."""

    def own_bytes(self) -> int:
        """Count the memory that it holds outside any room."""


@dataclasses.dataclass
class SharedAccount:
    """This is what the instances of a stage owe together, leaving out the first that has captured."""

    debt: float = 0.0
    has_a_first: bool = False
    is_timed: bool = False
    trace: float = 0.0
    """An instance that waits for its first capture prices its calls by these two, which are the latest trace's."""


class Ledger:
    def __init__(self, shared: SharedAccount | None = None) -> None:
        self._shared = shared or SharedAccount()
        self._is_first = False
        self.is_timed = False
        """Costs are taken from the clock. Otherwise they are their prices, as on the CPU."""
        self.is_waived = False
        """The user insists on graphs, whatever they cost."""
        self.seconds = 0.0
        """By the clock, all the spending so far has taken this long."""
        self.holders: weakref.WeakSet[GraphHolder] = private(weakref.WeakSet())
        self.rooms: weakref.WeakSet[Any] = private(weakref.WeakSet())
        """These pools hold the memory of its graphs. See ``_torch/rooms.py``."""
        self.open_rooms: weakref.WeakValueDictionary[Hashable, Any] = private(weakref.WeakValueDictionary())
        """New graphs are captured into these."""
        self.first_blocks: dict[Hashable, int] = {}
        """The next room with each of these keys begins with a block of so many bytes."""
        self.tuning: Any = None
        """This says what tier 2 may do with the stage's graphs, if anything. See ``_lower/tuning.py``."""
        self.has_contexts = False
        """A graph runs an ``autograd.Function``, whose context may hold tensors that nothing can find."""
        self.has_run_short = False
        """Memory has run short for a graph, or for the step beside them, since the stage last looked."""
        self.has_lost_a_block = False
        """A caller has been given memory that some plan writes, so none may be replayed again."""
        self.forgive()

    def forgive(self) -> None:
        """Start afresh, as the user has asked for new graphs."""
        self.debt = 0.0
        self.unpaid_captures = 0.0
        """This part of the debt is for traces of whole calls."""
        self.unpaid_misses = 0.0
        """Guards that missed have cost this much. It is not debt, which would delay the capture that ends them."""
        self.capture = self.trace = 0.0
        """The next capture is likely to cost the first, and the latest traces have cost up to the second."""
        self.exit = 0.0
        """The next side exit is likely to cost this much."""
        self.reserve = 0.0
        """This much is kept for a side exit, which a replay cannot decline once it has begun."""
        self._first, self._has_gained = 0.0, False

    def cost(self, price: float, seconds: float) -> float:
        return min(seconds, _MOST_OVERRUN * price + _SET_UP * (not self._first)) if self.is_timed else price

    def spend(self, price: float, seconds: float) -> float:
        """Enter something with this price that has taken so long, and return its cost."""
        cost = self.cost(price, seconds)
        self.debt, self.seconds = self.debt + cost, self.seconds + seconds
        self._first = self._first or cost
        if not self._shared.has_a_first:
            self._shared.has_a_first = self._is_first = True
        self._shared.debt += 0 if self._is_first else cost
        return cost

    def note_trace(self, price: float, seconds: float, is_a_capture: bool, was_cut_short: bool) -> None:
        """Enter a trace: of a whole call if it ``is_a_capture``, and else of a side exit."""
        cost = self.spend(price, seconds)
        whole = cost * (1 + was_cut_short)
        if is_a_capture:
            self.unpaid_captures, self.capture = self.unpaid_captures + cost, whole
        self.trace = max(whole, self.trace * _FADING)
        self._shared.is_timed, self._shared.trace = self.is_timed, self.trace
        self.exit = whole * _RERUN_SHARE if is_a_capture else max(whole, self.exit * _FADING)

    @property
    def waits_for_others(self) -> bool:
        """Tell whether its first capture must wait until other instances have paid for theirs."""
        return not self._first and not self._is_first and self._shared.debt > MOST_DEBT and not self.is_waived

    def affords_a_capture(self, most_ahead: int) -> bool:
        """Tell whether a call may be traced. No more than so many captures may be unpaid.

        The reserve stays, or the plans that are paying the debt off would have to stop.
        """
        if self.waits_for_others:
            return False
        is_ahead = self.unpaid_captures > (most_ahead - 0.5) * self.trace > 0
        cost = self.capture * (_CAUTION_WHILE_GAINING if self._has_gained else 1)
        return self.affords(cost + self.reserve) and (self.is_waived or not is_ahead)

    def earn(self, calls: Price, timed: Price | None = None) -> None:
        """Enter calls that have been served. ``timed`` has the clock's figures for them, if those are known."""
        self.charge(calls.served - calls.plain)
        self._has_gained |= calls.served < calls.plain / 2
        if self._owes:
            share, saved = _SHARE_OF_PLAIN * calls.plain, max(calls.plain - calls.served, 0)
            if timed is not None and self.is_timed:
                real = (1 + _SHARE_OF_PLAIN) * timed.plain - timed.served
                saved = min(max(real, share + saved), _MOST_WINDFALL * (share + saved)) - share
            for_others = max(share + saved - self.debt, 0) if self._is_first else share + saved
            self._shared.debt = max(self._shared.debt - for_others, 0)
            self.debt = max(self.debt - share - saved, 0)
            # Only half goes to captures. Each brings a slow first replay as well, and a stage with more states than
            # graphs would spend on them all that it gains.
            self.unpaid_captures = max(self.unpaid_captures - (share + saved) / 2, 0)
            self.unpaid_misses = max(self.unpaid_misses - _SHARE_FOR_MISSES * calls.plain - saved / 2, 0)

    @property
    def _owes(self) -> bool:
        return bool(self.debt or self.unpaid_captures or self.unpaid_misses or self._shared.debt)

    def note_miss(self, price: float) -> None:
        """Enter a call that has fitted no guard. Beyond the limit a stage rests, so that is the most it can owe."""
        self.unpaid_misses = min(self.unpaid_misses, MOST_FOR_MISSES) + price

    @property
    def affords_a_miss(self) -> bool:
        return self.unpaid_misses <= MOST_FOR_MISSES or self.is_waived

    def charge(self, loss: float) -> None:
        """Enter what served calls have lost by their prices, unless a trial can tell whether they really do."""
        if loss > 0 and not self.is_timed:
            self.debt += loss

    def affords_to_lose(self, loss: float) -> bool:
        """Tell whether such a call may be served. It must leave room for the trace that may end the loss."""
        return loss <= 0 or self.is_timed or self.affords(loss + max(self.capture, self.exit))

    def note_python_call(self, seconds: float) -> None:
        """Enter a call whose body has run, plainly or followed."""
        if self._owes:
            known = self if self.trace or self.is_timed else self._shared
            plain = seconds if known.is_timed else known.trace / _CALLS_IN_A_TRACE
            self.earn(Price(plain, plain))

    def affords(self, cost: float, is_for_a_graph: bool = False) -> bool:
        """Tell whether so much may be spent now. The first trace may cost anything."""
        limit = max(_WITH_GRAPHS * MOST_DEBT, _FIRST_CAPTURE * self._first) if is_for_a_graph else MOST_DEBT
        return self.debt + cost <= limit or not self.debt or self.is_waived

    def refusal(self) -> Cause:
        """Say why something that it cannot afford has to wait."""
        return Cause(Code.IN_DEBT, (self.debt or self._shared.debt,))

    @property
    def owes_graphs(self) -> bool:
        return any(holder.is_waiting for holder in list(self.holders))

    @property
    def bytes_held(self) -> int:
        return sum(room.held for room in list(self.rooms)) + self.bytes_outside_rooms

    @property
    def bytes_outside_rooms(self) -> int:
        return sum(holder.own_bytes() for holder in list(self.holders))

    def affords_tuning(self, price: float) -> bool:
        """Tell whether a step of tier 2 may be taken. However long it takes, no plan must have to stop for the debt."""
        return self.affords((_MOST_OVERRUN if self.is_timed else 1) * price + max(self.reserve, self.exit))

    def promote(self) -> None:
        """Move the hot graphs to tier 2, dearest first."""
        hot = [(price, holder, at) for holder in list(self.holders) for at, price in holder.hot_graphs().items()]
        total = 0.0
        for price, holder, variant in sorted(hot, key=lambda item: -item[0]):
            if total > _MOST_TO_PROMOTE or not self.affords_tuning(total + price + _EXITS_BEFORE_TIER_2 * self.reserve):
                break
            holder.promote(variant)
            total += price

    def drop_graphs(self, room: object = None) -> None:
        """Drop the graphs of torch's work. Their plans stay, and capture them again as they prove hot."""
        for holder in list(self.holders):
            holder.drop_graphs(room)

    def close(self, room: object = None) -> None:
        """Drop the graphs of a room that has grown too large, or of all, and capture no more there."""
        self.drop_graphs(room)
        for key in [key for key, other in self.open_rooms.items() if room is None or other is room]:
            del self.open_rooms[key]

    def note_shortage(self) -> None:
        self.has_run_short = True
        self.close()

    def note_loss(self) -> None:
        self.has_lost_a_block = self.has_run_short = True
