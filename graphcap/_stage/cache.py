"""A cache holds all that a stage knows of one instance, and keeps its graphs within ``max_graphs``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap._context.options import Options
from graphcap._context.scopes import CaptureClass, settings
from graphcap._cpython.interrupts import Claim
from graphcap._guards.guards import Guarded
from graphcap._ir.causes import Cause
from graphcap._ir.listener import Call
from graphcap._ir.remarks import Remark
from graphcap._plan.capture import Trace
from graphcap._plan.feedback import Feedback
from graphcap._plan.follow import Follower
from graphcap._stage import modes
from graphcap._stage.counts import Counts
from graphcap._stage.embedded import Embedding
from graphcap._stage.modes import Facts, History, MissFacts, Mode
from graphcap._stage.pace import Pace
from graphcap._stage.states import Misses, State, States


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


class Cache:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.lock = Claim()
        self.counts = Counts()
        self.cause: Cause | None = None
        """This says why the last call was not replayed."""
        self.embedding = Embedding()
        self.findings = Findings()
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
        self.frozen_writes: frozenset[str] | None = frozenset() if self.options.frozen else None
        """Every call has written these paths. It is None if the guards are not frozen."""

    def recover(self) -> None:
        """Clean up after an interrupt. A plan is kept only once it is whole, but a follower may be torn."""
        self.follower, self.resting = None, 0
        self.history = self.history._replace(unpaid=0)
        self.states.lose_track()

    @property
    def graphs(self) -> int:
        followed = len(self.follower.matcher.graphs) if self.follower is not None else 0
        return followed + sum(state.plan is not None for state in self.states.all())

    def look_up(self, call: Call) -> tuple[Facts, State | None, Any]:
        """Return the facts for ``pick``, with a state and what its guard found, or with None and the miss, if any."""
        state, found = self.states.find(settings().variant, call)
        findings, missed = self.findings, None
        if state is not None:
            self._note_hit(state)
            return Facts(known=state.mode, is_stuck=findings.stuck is not None), state, found
        self.states.lose_track()
        if found is not None:
            missed, found = self._note_miss(*found), self.misses.latest[-1]
        is_frozen = self.frozen_writes is not None and bool(self.states.by_id)
        facts = Facts(None, None, self.history, missed, findings.follows, findings.stuck is not None, is_frozen)
        return facts, None, found

    def _note_miss(self, about: Guarded, value: object) -> MissFacts:
        counters = self.feedback.counters
        counters.note_miss(about, value)
        is_new = any(label in counters.labels and label not in self.variables for label in about.numbers)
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
        self.history, self.resting = self.history._replace(unpaid=self.history.unpaid + 1, misses=0), 0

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
        while states.by_id and (len(states.by_id) >= most or self.graphs >= most):
            oldest = min(states.all(), key=lambda other: other.used)
            self._evict(oldest, oldest.hits, states.clock - oldest.used <= 2 * most, bool(self.variables))
        states.by_id[id(state)] = state
        states.note_use(state)

    def _evict(self, state: State, hits: int, in_rotation: bool = False, has_variables: bool = False) -> None:
        del self.states.by_id[id(state)]
        self.history = modes.after_eviction(self.history, hits, in_rotation, has_variables)

    def forget(self, state: State) -> None:
        self.states.by_id.pop(id(state), None)
        self.states.lose_track()

    def give_up_on(self, state: State, cause: Cause | None) -> None:
        """Let the calls that fit this state run their Python from now on."""
        self.forget(state)
        mode = Mode.FOLLOW if self.findings.follows else Mode.FALL_BACK
        self.keep(State(state.trace._replace(path=None, plan=None, cause=cause), state.variant, mode))

    def stand_aside(self) -> None:
        """Let the coming plain calls skip the guards, unless a guard might find a plan without host work."""
        if all(state.plan is None or state.plan.has_host_work for state in self.states.all()):
            self.resting, self.pace.plain_calls = self.pace.plain_calls, 0
            self.states.expected, self.rests_following = None, False

    def drop_unused(self, keep: int) -> None:
        """Evict the states that have never hit. The newest ``keep`` stay, to tell when the step's state settles."""
        unused = [state for state in self.states.all() if not state.hits]
        for state in unused[: max(len(unused) - keep, 0)]:
            self._evict(state, 0)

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
                self._evict(min(self.states.all(), key=lambda state: state.hits), 0, has_variables=True)
                self.states.lose_track()
        matcher.most_graphs = max(most - (self.graphs - len(matcher.graphs)), 1)
        return follower
