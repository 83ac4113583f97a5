"""A decorated step against its undecorated twin, through any sequence of things that a caller can do."""

import collections
import contextlib

import numpy as np
import pytest
import warp as wp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support import add_array, add_while_below, bump, flag, full, plus_one, scale, zeros

import graphcap
from graphcap._plan import counters

pytestmark = pytest.mark.filterwarnings(
    "ignore::graphcap.errors.FallbackWarning", "ignore::graphcap.errors.RecaptureWarning"
)

SIZE = 4
ARRAYS = ("cur", "nxt", "force", "level")
HABITS = ("swaps", "loops", "returns", "ticks", "branches", "reads_back", "allocates", "keeps")
SCOPES = {
    "disabled": graphcap.disabled,
    "unconditional": graphcap.unconditional,
    "if": lambda: graphcap.lowering("if"),
    "poll": lambda: graphcap.lowering("poll"),
    "verify": graphcap.verify,
    "context": lambda: graphcap.LaunchContext.current().scope(),
    "stream": lambda: own_stream(wp.get_device()),
}
numbers = st.sampled_from([0.5, -1.0, 0.75, 0.0, -0.0, 1.25])


@contextlib.contextmanager
def own_stream(device):
    with wp.ScopedStream(wp.Stream(device) if device.is_cuda else None, sync_exit=True):
        yield


class Sim:
    def __init__(self, habits):
        self.cur, self.nxt, self.force, self.level = full(1, SIZE), zeros(SIZE), full(2, SIZE), zeros(SIZE)
        self.active, self.kept = flag(), zeros(SIZE)
        self.gains = {"damping": 0.5}
        self.time, self.frame, self.seen, self.fails = 0.0, 0, 0.0, False
        for habit in HABITS:
            setattr(self, habit, habit in habits)

    @graphcap.bounded_loop(5, active="self.active", check_every=2, absorbing=True)
    def settle(self):
        wp.launch(add_while_below, 1, [self.level, 3.0, self.active])

    def step(self, push, amount):
        wp.launch(plus_one, SIZE, [self.cur, self.nxt])
        wp.launch(add_array, SIZE, [self.nxt, self.force])
        wp.launch(add_array, SIZE, [self.nxt, push])
        wp.launch(scale, SIZE, [self.nxt, self.gains["damping"]])
        self.frame += 1
        if self.swaps:
            self.cur, self.nxt = self.nxt, self.cur
        if self.fails:
            raise ArithmeticError(f"diverged in frame {self.frame}")
        if self.ticks:
            self.time += 0.25
            bump(self.cur, self.time)
        if self.branches and self.frame % 3 == 0:
            wp.copy(self.level, self.cur)
        if self.reads_back:
            self.seen = float(self.nxt.numpy()[0])
            bump(self.level, 1.0 if self.seen > 4 else -1.0)
        if self.allocates:
            temporary = wp.zeros(SIZE, dtype=float)
            wp.launch(add_array, SIZE, [temporary, self.level])
            wp.launch(add_array, SIZE, [self.cur, temporary])
        if self.keeps:
            wp.launch(add_array, SIZE, [self.cur, self.kept])
            self.kept = wp.clone(self.force)
        if self.loops:
            self.active.fill_(1)
            wp.launch(scale, SIZE, [self.level, 0.25])
            self.settle()
        bump(self.cur, amount)
        return wp.clone(self.cur) if self.returns else None


def plain(value):
    return value.numpy().tobytes() if isinstance(value, wp.array) else repr(value)


class Twins(RuleBasedStateMachine):
    def __init__(self, served):
        super().__init__()
        self.served, self.sims, self.scope = served, (), contextlib.nullcontext
        self.results = collections.deque(maxlen=6)

    @initialize(
        habits=st.sets(st.sampled_from(HABITS), max_size=3), warmup=st.integers(0, 2), graphs=st.sampled_from([8, 2, 1])
    )
    def build(self, habits, warmup, graphs):
        class Decorated(Sim):
            step = graphcap.captured(warmup=warmup, max_graphs=graphs)(Sim.step)

        self.sims, self.pushes = (Decorated(habits), Sim(habits)), (full(1, SIZE), full(1, SIZE))
        self.call(4)

    def step(self, amount=1.0):
        outcomes = []
        for sim, push, scope in zip(self.sims, self.pushes, (self.scope, contextlib.nullcontext), strict=True):
            try:
                with scope():
                    outcomes.append(sim.step(push, amount))
            except ArithmeticError as error:
                outcomes.append(error)
        self.results.append(outcomes)
        self.twins_agree()

    @rule(times=st.integers(1, 6))
    def call(self, times):
        for _ in range(times):
            self.step()

    @rule(amounts=st.lists(numbers | st.floats(-2, 2, width=32), min_size=1, max_size=8))
    def call_with_changing_scalars(self, amounts):
        for amount in amounts:
            self.step(amount)

    @rule(values=st.lists(numbers, min_size=1, max_size=6))
    def call_with_fresh_arrays(self, values):
        for number in values:
            self.pushes = full(number, SIZE), full(number, SIZE)
            self.step()

    @rule(times=st.integers(1, 3))
    def call_and_raise(self, times):
        for fails, calls in ((True, times), (False, 1)):
            for sim in self.sims:
                sim.fails = fails
            self.call(calls)

    @rule(name=st.sampled_from(ARRAYS), number=numbers)
    def rebind(self, name, number):
        for sim in self.sims:
            setattr(sim, name, full(number, SIZE))
        self.call(2)

    @rule(name=st.sampled_from(ARRAYS), number=numbers)
    def edit_an_array(self, name, number):
        for sim in self.sims:
            getattr(sim, name).assign(np.arange(SIZE, dtype=np.float32) * number)
        self.call(1)

    @rule(number=numbers, in_place=st.booleans())
    def edit_a_number(self, number, in_place):
        for sim in self.sims:
            sim.gains = sim.gains if in_place else {}
            sim.gains["damping"] = number
        self.call(2)

    @rule(names=st.permutations(ARRAYS))
    def swap(self, names):
        for sim in self.sims:
            state = vars(sim)
            state[names[0]], state[names[1]] = state[names[1]], state[names[0]]
        self.call(2)

    @rule(habit=st.sampled_from(HABITS))
    def change_a_habit(self, habit):
        for sim in self.sims:
            setattr(sim, habit, not getattr(sim, habit))
        self.call(4)

    @rule()
    def invalidate(self):
        graphcap.invalidate(self.sims[0].step)
        assert graphcap.stats(self.sims[0].step).graphs == 0

    @rule(name=st.sampled_from(sorted(SCOPES)), times=st.integers(1, 4))
    def call_in_a_scope(self, name, times):
        self.scope = SCOPES[name]
        self.call(times)
        self.scope = contextlib.nullcontext

    @invariant()
    def twins_agree(self):
        ours, theirs = ({name: plain(value) for name, value in vars(sim).items()} for sim in self.sims)
        assert ours == theirs
        # Earlier results too: a later call must not write into them.
        for ours, theirs in (self.pushes, *self.results):
            assert plain(ours) == plain(theirs)

    @invariant()
    def every_call_is_counted_once(self):
        assert graphcap.stats(self.sims[0].step).calls == self.sims[1].frame

    def teardown(self):
        if self.sims:
            counts = graphcap.stats(self.sims[0].step)
            self.served.update({mode: getattr(counts, mode) for mode in ("calls", "captures", "replays", "follows")})


def explore():
    served = collections.Counter()
    run_state_machine_as_test(lambda: Twins(served), settings=settings(max_examples=25, stateful_step_count=12))
    return served


def test_a_stage_equals_its_twin(device):
    served = explore()
    assert served["replays"] >= 25, served


@pytest.mark.parametrize("values", [counters.MANY_VALUES, 20])
def test_a_stage_that_may_follow_equals_its_twin(device, monkeypatch, values):
    monkeypatch.setattr(counters, "MANY_VALUES", values)
    served = explore()
    assert min(served["replays"], served["follows"]) >= 25, served
