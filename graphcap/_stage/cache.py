"""A cache holds all that a stage knows of one instance, and keeps its graphs within ``max_graphs``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap._context.options import Options
from graphcap._context.scopes import CaptureClass, settings
from graphcap._cpython.interrupts import Claim
from graphcap._guards.guards import Guarded
from graphcap._ir.causes import Cause, Code
from graphcap._ir.ledger import Ledger, SharedAccount
from graphcap._ir.listener import Call
from graphcap._ir.prices import Price, of_a_miss
from graphcap._ir.remarks import Remark
from graphcap._lower.tuning import Tuning
from graphcap._plan.capture import Context, Trace
from graphcap._plan.feedback import Feedback
from graphcap._plan.follow import Follower
from graphcap._plan.plan import Plan
from graphcap._stage import modes, pace
from graphcap._stage.counts import Counts
from graphcap._stage.embedded import Embedding
from graphcap._stage.modes import Facts, History, MissFacts, Mode
from graphcap._stage.pace import Outlook, Pace
from graphcap._stage.states import Misses, State, States

_HITS_OF_A_USUAL_SIZE = 4
"""A plan for one size that has served so many calls is kept beside the plan for any size."""


class Findings(NamedTuple):
    """The latest calls have shown this of the step as a whole."""

    device: wp.Device | None = None
    capture_class: CaptureClass | None = None
    splits: Sequence[Cause] = ()
    follows: bool = False
    """Following gains something."""
    stuck: Cause | None = None
    """This says why following has been given up."""
    remarks: Sequence[Remark] = ()
    """These are the remarks of the last trace that had a cause."""


def slower(served: float, plain: float) -> Cause:
    return Cause(Code.SLOWER, (round(served * 1e6), round(plain * 1e6)))


class Cache:
    def __init__(self, options: Options, shared: SharedAccount) -> None:
        self.options = options
        self.lock = Claim()
        self.counts = Counts()
        self.cause: Cause | None = None
        """This says why the last call was not replayed."""
        self.embedding = Embedding()
        self.findings = Findings()
        self.ledger = Ledger(shared)
        self.ledger.is_waived = options.strict
        if options.fuse or options.schedule == "auto":
            self.ledger.tuning = Tuning(options.fuse, options.schedule == "auto")
        self.reset()

    def reset(self) -> None:
        self.history = History(self.options.warmup)
        self.states, self.misses, self.feedback = States(), Misses(max(self.options.max_graphs, 2)), Feedback()
        self.variables: frozenset[str] = frozenset()
        """The last capture has treated the numbers with these labels as variables."""
        self.findings = Findings(capture_class=self.findings.capture_class)
        self.follower: Follower | None = None
        self.resting = 0
        """So many more calls are served as the last was, without asking a guard."""
        self.rests_following = False
        self.pace = Pace()
        """This is the follower's."""
        self.ledger.forgive()
        self.frozen_writes: frozenset[str] | None = frozenset() if self.options.frozen else None
        """Every call has written these paths. It is None if the guards are not frozen."""

    def recover(self) -> None:
        """Clean up after an interrupt. A plan is kept only once it is whole, but a follower may be torn."""
        self.follower, self.resting = None, 0
        self.history = self.history._replace(in_vain=0)
        self.states.lose_track()

    @property
    def graphs(self) -> int:
        followed = len(self.follower.matcher.graphs) if self.follower is not None else 0
        return followed + sum(state.plan is not None for state in self.states.all())

    def look_up(self, call: Call) -> tuple[Facts, State | None, Any]:
        """Return the facts for ``pick``, with a state and what its guard found, or with None and the miss, if any."""
        if self.ledger.has_lost_a_block:
            self.review()
        state, found = self.states.find(settings().variant, call)
        findings, missed = self.findings, None
        if state is not None:
            if state.objection is not None:
                self.review()
            if state.objection is not None:
                self.states.lose_track()
                is_followed = findings.follows and findings.stuck is None and state.objection.code is Code.IN_DEBT
                return Facts(known=Mode.FOLLOW if is_followed else Mode.FALL_BACK), state, found
            self._note_hit(state)
            return Facts(known=state.mode, is_stuck=findings.stuck is not None), state, found
        self.states.lose_track()
        if found is not None:
            missed, found = self._note_miss(*found), self.misses.latest[-1]
        is_frozen = self.frozen_writes is not None and bool(self.states.by_id)
        is_stuck = findings.stuck is not None
        facts = Facts(None, None, self.history, missed, findings.follows, is_stuck, is_frozen, self.affords_a_capture())
        return facts, None, found

    def _note_miss(self, about: Guarded, value: object) -> MissFacts:
        counters, states = self.feedback.counters, self.states.all()
        self.ledger.note_miss(of_a_miss(len(states), sum(len(state.trace.guard.about) for state in states)))
        counters.note_miss(about, value)
        is_new = any(
            label in counters.labels and label not in self.variables for label in about.numbers or [about.label]
        )
        return self.misses.note(about, value, self.options.strict)._replace(is_new_variable=is_new)

    def _note_hit(self, state: State) -> None:
        self.history = modes.after_hit(self.history, not state.hits, state.plan is not None)
        if self.variables and self.follower is not None and not any(other.hits for other in self.states.all()):
            self.follower.matcher.graphs.clear()  # the plans do their work from now on
        self.misses.in_a_row = self.resting = 0
        state.hits += 1
        self.states.note_use(state)

    def prepare(self, mode: Mode) -> None:
        """Get ready for a capture."""
        if mode is Mode.THAW:
            self.stays_frozen(None)
        self.variables = frozenset(self.feedback.counters.labels)
        self.history, self.resting = self.history._replace(in_vain=self.history.in_vain + 1, misses=0), 0

    def learn(self, trace: Trace) -> None:
        before = self.findings
        # With variables, this may have been a rare branch, which says nothing about the other calls.
        follows = trace.follows or (before.follows and (trace.follows is None or bool(self.variables)))
        remarks = before.remarks if trace.remarks is None else trace.remarks
        device = trace.device or before.device
        self.findings = Findings(device, trace.capture_class, trace.splits, follows, before.stuck, remarks)
        self.cause = trace.cause

    def keep(self, state: State) -> None:
        states, most = self.states, self.options.max_graphs
        free = self.variables - state.required_numbers
        for other in states.all():
            if not other.hits and not free.isdisjoint(other.required_numbers):  # the new state serves any value
                self.forget(other)
        narrower = [other for other in states.all() if state.plan is not None and state.takes_the_sizes_of(other)]
        state.give_way_to([other for other in narrower if other.hits >= _HITS_OF_A_USUAL_SIZE])
        for other in narrower:
            if other.hits < _HITS_OF_A_USUAL_SIZE:
                self.forget(other)
        while states.by_id and (len(states.by_id) >= most or self.graphs >= most):
            self.forget(min(states.all(), key=lambda other: other.used))
        states.by_id[id(state)] = state
        states.note_use(state)

    def forget(self, state: State) -> None:
        if self.states.by_id.pop(id(state), None) is not None and state.plan is not None:
            self.ledger.earn(state.plan.tally(state.hits).plus(state.tallied, -1))
        if state in (self.states.last, self.states.expected):
            self.states.lose_track()

    def give_up_on(self, state: State, cause: Cause | None) -> None:
        """Let the calls that fit this state run their Python from now on."""
        self.forget(state)
        mode = Mode.FOLLOW if self.findings.follows else Mode.FALL_BACK
        self.keep(State(state.trace._replace(path=None, plan=None, cause=cause), state.variant, mode))

    # The ledger

    @property
    def context(self) -> Context:
        return Context(self.options, self.feedback, self.ledger)

    def review(self) -> None:
        """Enter the latest replays in the ledger, and decide anew which plans may be used."""
        if self.ledger.has_lost_a_block:
            self.states, self.ledger.has_lost_a_block = States(), False
        ledger, planned = self.ledger, [(state, state.plan) for state in self.states.all() if state.plan is not None]
        for state, plan in planned:
            tally, timed = plan.tally(state.hits), None
            if self.counts.plain and state.seconds is not None:
                timed = Price().plus(Price(min(self.counts.plain), state.seconds), state.hits - state.tallied_hits)
            ledger.earn(tally.plus(state.tallied, -1), timed)
            state.tallied, state.tallied_hits = tally, state.hits
        ledger.reserve = ledger.exit * max((plan.exit_share for _, plan in planned), default=0)
        ledger.promote()
        for state, plan in planned:
            state.objection = self._objection_to(state, plan)
        if self.states.expected is not None and not self.states.expected.is_quick:
            self.states.expected = None

    def _objection_to(self, state: State, plan: Plan) -> Cause | None:
        ledger, loss = self.ledger, (state.tallied.served - state.tallied.plain) / max(state.hits, 1)
        if (plan.may_leave and not ledger.affords(ledger.exit * plan.exit_share)) or not ledger.affords_to_lose(loss):
            return ledger.refusal()
        if not self.may_step_aside or not state.hits:
            return None
        outlook = pace.outlook(state.tallied, runs_python=not plan.is_straight)
        if outlook is Outlook.LOSES and state.tallied.served >= pace.SECONDS_BEFORE_A_TRIAL:
            return slower(state.tallied.served / state.hits, state.tallied.plain / state.hits)
        if outlook is Outlook.UNCLEAR and not ledger.owes_graphs:
            state.pace.consider(self.counts.calls, state.hits, state.tallied.served)
        return state.pace.loss and slower(*state.pace.loss)

    @property
    def may_step_aside(self) -> bool:
        return self.ledger.is_timed and not self.options.strict

    def affords_a_capture(self) -> bool:
        if not self.ledger.affords_a_capture(most := self.options.max_graphs + 2 * modes.PATIENCE):
            self.review()
        return self.ledger.affords_a_capture(most)

    def drop_unused(self, keep: int) -> None:
        """Evict the states that have never hit. The newest ``keep`` stay, to tell when the step's state settles."""
        unused = [state for state in self.states.all() if not state.hits]
        for state in unused[: max(len(unused) - keep, 0)]:
            self.forget(state)

    def stays_frozen(self, writes: Sequence[str] | None) -> bool:
        """Tell whether guards stay frozen after a call that ran Python and wrote these paths, or unknown ones if None.

        A frozen guard holds only what its own call wrote, which is enough while every call writes the same paths.
        """
        if self.frozen_writes is None:
            return False
        now = frozenset({""} if writes is None else writes)
        if self.states.by_id and (writes is None or now != self.frozen_writes):
            self.frozen_writes, self.states = None, States()
            self.history = History(0, python_calls=self.history.python_calls)
            return False
        self.frozen_writes = now
        return True

    def ready_follower(self) -> Follower:
        """Return the follower, with as many graphs to its name as the plans leave."""
        follower, most = self.follower, self.options.max_graphs
        if follower is None or follower.device is not self.findings.device:
            follower = self.follower = Follower(self.findings.device, self.options.schedule == "auto")
        matcher = follower.matcher
        if matcher.is_crowded:
            matcher.is_crowded = False
            self.drop_unused(keep=most // 4 or 1)
            if self.variables and len(self.states.by_id) > (most // 2 or 1):  # more branches than graphs
                self.forget(min(self.states.all(), key=lambda state: state.hits))
        matcher.most_graphs = max(most - (self.graphs - len(matcher.graphs)), 1)
        return follower
