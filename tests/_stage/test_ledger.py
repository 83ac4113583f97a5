"""The ledger bounds what a stage loses. On the CPU, and in these tests on a GPU, costs are prices and not times."""

import random
import sys
import types
import warnings

import numpy as np
import pytest
import warp as wp
from support import bump, keep_python, paths_of, twins, value, zeros

import graphcap
from graphcap import captured, stats
from graphcap._ir import ledger
from graphcap._ir.ledger import Ledger
from graphcap._ir.prices import Price
from graphcap._report.stats import select

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")


def ledger_of(step):
    return select(step)[0].caches[0].ledger


def after_a_trace(cost):
    account = Ledger()
    account.note_trace(cost, 0.0, is_a_capture=True, was_cut_short=False)
    return account


def test_the_first_trace_is_always_allowed_and_its_graphs_too():
    assert Ledger().affords(1000)
    account = after_a_trace(30)
    assert (account.affords(10, is_for_a_graph=True), account.affords(1), account.affords_a_capture(14)) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("by_the_clock", "paid"),
    [(Price(0.5, 0.2), 0.34), (Price(9, 0.1), 4 * 0.108), (Price(0.5, 0.9), 0.108), (None, 0.108)],
)
def test_the_clock_may_show_a_few_times_the_saving_that_prices_do(by_the_clock, paid):
    account = after_a_trace(4)
    account.is_timed = True
    account.earn(Price(plain=0.1, served=0), by_the_clock)
    assert account.debt == pytest.approx(4 - paid)


def test_graphs_can_be_paid_for_whenever_a_replay_can():
    account = after_a_trace(4)
    account.reserve = ledger.MOST_DEBT - 4
    assert account.affords(account.reserve)
    assert account.affords(account.reserve + 0.3, is_for_a_graph=True)


def test_calls_pay_the_debt_off_and_gains_are_not_saved_up():
    account = after_a_trace(4)
    assert not account.affords(1)
    account.earn(Price(plain=10, served=10))
    assert account.debt == pytest.approx(3.2)
    account.earn(Price(plain=1000, served=1))
    account.spend(4, 0.0)
    assert (account.debt, account.affords(1)) == (4, False)


def test_captures_are_repaid_at_half_the_rate_of_the_debt():
    account = after_a_trace(4)
    account.earn(Price(plain=2, served=1))
    assert (account.debt, account.unpaid_captures) == pytest.approx((4 - 1.16, 4 - 0.58))


def test_misses_have_an_account_of_their_own_which_cannot_grow_without_end():
    account = Ledger()
    for _ in range(1000):
        account.note_miss(0.01)
    assert (account.affords_a_miss, account.debt) == (False, 0)
    account.earn(Price(plain=1.1, served=1.1))
    assert account.affords_a_miss


@pytest.mark.parametrize(("seconds", "cost"), [(0.05, 0.05), (0.2, 0.2), (60, 0.4)])
def test_the_clock_counts_only_up_to_a_few_times_the_price(seconds, cost):
    account = after_a_trace(1)
    account.is_timed = True
    assert account.cost(0.1, seconds) == pytest.approx(cost)


def test_graphs_that_are_replayed_a_few_times_and_die_have_not_paid(device):
    state = types.SimpleNamespace(x=zeros())
    step, kept = captured(lambda: bump(state.x)), []
    for _ in range(150):
        kept.append(state.x)
        state.x = zeros()
        for _ in range(4):
            step()
        assert value(state.x) == 4
    assert stats(step).captures <= 18
    assert stats(step).follows >= 450


def test_graphs_that_live_long_are_captured_without_end(device):
    state = types.SimpleNamespace(x=zeros())
    step, kept = captured(lambda: [bump(state.x) for _ in range(20)] and None), []
    for _ in range(20):
        kept.append(state.x)
        state.x = zeros()
        for _ in range(100):
            step()
    assert (stats(step).captures, stats(step).replays) == (20, 1979)


def test_a_length_that_keeps_changing_costs_a_bounded_share(torch, device):
    weight = torch.ones(4, 4, device=str(device), requires_grad=True)
    step = captured(lambda x: (x @ weight).tanh().square().mean().backward())
    for number in range(600):
        step(torch.ones(4 + number // 10, 4, device=str(device)))
    assert stats(step).captures <= 18
    assert stats(step).replays >= 100


@pytest.mark.parametrize("is_affordable", [True, False])
def test_misses_between_hits_make_a_stage_rest_until_its_state_settles(monkeypatch, is_affordable):
    monkeypatch.setattr(ledger, "MOST_FOR_MISSES", 100 if is_affordable else 0.001)
    with wp.ScopedDevice("cpu"):
        usual, others = zeros(), [zeros() for _ in range(600)]
        step = captured(lambda x: bump(x))
        for _ in range(3):
            step(usual)
        for at, other in enumerate(others):
            step(other)
            if at % 10 == 0:
                step(usual)
        assert stats(step).replays == 61 if is_affordable else stats(step).replays < 10
        for _ in range(200):
            step(usual)
        before = stats(step).replays
        step(usual)
    assert stats(step).replays == before + 1
    assert (value(usual), {value(other) for other in others}) == (264, {1})


def test_a_replay_that_could_not_pay_for_its_side_exit_waits(device, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_DEBT", 0.05)
    x, flags, draw, expected = zeros(), np.zeros(12, bool), random.Random(0), 0

    def call(step):
        nonlocal expected
        flags[:] = [draw.random() < 0.2 for _ in flags]
        expected += flags.sum()
        step(x, flags)

    step = captured(lambda x, flags: [flags[at] and bump(x) for at in range(12)] and None)
    for _ in range(20):
        call(step)
        assert ledger_of(step).debt <= 1.3 * 0.05
    assert "behind plain calls" in stats(step).reason
    assert "[in-debt]" in str(graphcap.explain(step))
    insisting = captured(step.__wrapped__, strict=True)
    for _ in range(20):
        call(insisting)
    assert stats(insisting).eager == 1
    assert value(x) == expected


def test_a_trace_that_outgrows_the_ledger_is_cut_short(device, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_DEBT", 0.1)
    x = zeros()
    step = captured(lambda passes: [bump(x, value(x) * 0 + 1) for _ in passes] and None)
    for passes in ([0], [0], [0], [0] * 2000):
        step(passes)
    assert value(x) == 2003
    assert ledger_of(step).debt < 0.3
    assert "behind plain calls" in stats(step).reason


SPELLINGS = {
    "item of an array": lambda near, at: near[at],
    "comparison": lambda near, at: near.astype(float)[at] > 0.5,
    "any": lambda near, at: near[at[0], at[1] : at[1] + 1].any(),
    "tensor": lambda near, at: sys.modules["torch"].from_numpy(near)[at],
    "item of a tensor": lambda near, at: sys.modules["torch"].from_numpy(near)[at].item(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_many_rare_branches_settle(torch, device, spelling):
    size = 13 if spelling == "item of an array" else 7
    pairs, is_near = [(first, second) for first in range(size) for second in range(first)], SPELLINGS[spelling]

    def make():
        near, x = np.zeros((15, 15), bool), zeros()
        tensor, draw = torch.zeros(15, device=str(device)), random.Random(0)

        def step():
            for first, second in pairs:
                if is_near(near, (first, second)):
                    bump(x, first) if first % 2 else tensor[first].add_(tensor[second].cos())

        def call(step, number):
            near[:] = False
            near[pairs[number % len(pairs) if number < 100 else draw.randrange(len(pairs))]] = True
            near[draw.choice(pairs)] |= number > 100
            step()

        return step, call, (x, tensor)

    step = twins(make, 140, last=30)
    assert len(paths_of(step)) <= len(pairs) + 1
    assert all(len(path.statements) <= path.span.stop + 1 for path in paths_of(step))  # none is traced past its join


def by_number(s):
    for at in range(300):
        if s.near[at]:
            bump(s.x, float(at))


def by_pair(s):
    for first in range(25):
        for second in range(first):
            if s.near[first * (first - 1) // 2 + second]:
                bump(s.x, float(first - second))


def counting(s):
    for is_near in s.near.tolist():
        if is_near:
            s.count += 1
            bump(s.x)


def by_object(s):
    """Each pass has an object of its own, so they cannot be one body."""
    for at in range(300):
        if s.near[at]:
            bump(s.x, s.bodies[at].mass)


@pytest.mark.parametrize("body", [by_number, by_pair, counting, by_object])
def test_a_long_loop_of_rare_branches_becomes_one_body(device, body):
    def make():
        s, draw = types.SimpleNamespace(near=np.zeros(300, bool), x=zeros(), count=0), random.Random(0)
        s.bodies = [types.SimpleNamespace(mass=float(at)) for at in range(300)]

        def call(step, _):
            s.near[:] = False
            s.near[draw.randrange(300)] = s.near[draw.randrange(300)] = True
            step(s)
            return s.count

        return body, call, (s.x,)

    if body is by_object:
        step = twins(make, 30, last=1, bodies=1)
        assert select(step)[0].caches[0].feedback.hints.crowded is None
    else:
        assert len(paths_of(twins(make, 70, last=20))) < 20


@pytest.mark.parametrize("is_followed", [False, True])
def test_calls_that_lose_by_their_prices_are_debt_where_no_trial_is_made(monkeypatch, is_followed):
    monkeypatch.setattr(ledger, "MOST_DEBT", 0.4)
    x, made, shares = wp.zeros(1, device="cpu"), np.zeros(1, int), set()

    def step():
        if is_followed:
            keep_python()
        bump(x)
        made[0] = 0
        while made[0] < 100:
            made[0] += 1

    with wp.ScopedDevice("cpu"):
        step = captured(step)
        for _ in range(900):
            before = stats(step)
            step()
            if before.eager > 1 and stats(step).eager > before.eager:
                shares.add(stats(step).in_graphs)
    assert value(x) == 900
    assert shares == {0}, "a call that ran eagerly had no kernel in a graph"
    assert (stats(step).follows if is_followed else stats(step).replays) > 20
    assert stats(step).eager > 200
    assert ledger_of(step).debt < 0.6


@pytest.mark.parametrize("keeps_them", [False, True])
def test_instances_that_never_pay_for_their_captures_share_one_debt(monkeypatch, keeps_them):
    monkeypatch.setattr(ledger, "MOST_DEBT", 0.05)
    x, kept = wp.zeros(1, device="cpu"), []

    class Solver:
        @captured
        def step(self):
            bump(x)

    def live(calls):
        solver = Solver()
        kept.append(solver) if keeps_them else None
        for _ in range(calls):
            solver.step()
        return stats(solver.step)

    with wp.ScopedDevice("cpu"):
        lives = [live(3) for _ in range(200)]
        assert (lives[0].replays, lives[1].replays) == (1, 1)
        assert sum(each.captures for each in lives) < 50
        assert any("behind plain calls" in (each.reason or "") for each in lives)
        assert live(5000).replays > 1000, "one that lives long pays the debt off"
        while live(3).captures:
            pass
        graphcap.invalidate(Solver.step)
        assert live(3).replays == 1
    assert value(x) == stats(Solver.step).calls


def test_instances_that_start_together_take_turns_without_a_warning(device, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_DEBT", 0.05)
    x = zeros()

    class Solver:
        @captured
        def step(self):
            for _ in range(30):
                bump(x)

    warnings.simplefilter("error", graphcap.FallbackWarning)
    solvers = [Solver() for _ in range(12)]
    for _ in range(200):
        for solver in solvers:
            solver.step()
    assert stats(solvers[-1].step).eager > 1, "it has had to wait"
    assert all(stats(solver.step).replays for solver in solvers)
    assert value(x) == 200 * 12 * 30


def test_the_gains_of_some_instances_pay_for_the_captures_of_others():
    shared = ledger.SharedAccount()
    first, second, third = (Ledger(shared) for _ in range(3))
    for account in first, second:
        assert account.affords_a_capture(14)
        account.note_trace(5, 0.0, is_a_capture=True, was_cut_short=False)
    first.earn(Price(plain=4, served=0))
    assert not third.affords_a_capture(14)
    first.earn(Price(plain=4, served=0))
    assert third.affords_a_capture(14)


def test_a_side_exit_is_finished_untraced_once_it_has_joined(device):
    x, flags = zeros(), np.zeros(2, bool)

    def step():
        if flags[0]:
            bump(x)
        if flags[1]:
            bump(x, 2.0)
        return [value(x) for _ in range(300)][-1]

    step = captured(step)
    assert [step(), step(), step()] == [0, 0, 0]
    before, flags[0] = ledger_of(step).debt, True
    assert [step(), step()] == [1, 2]
    assert ledger_of(step).debt - before < before / 20
    assert stats(step).replays == 2


def test_the_time_of_side_exits_and_graphs_is_counted(torch, device):
    x = torch.zeros(4, device=str(device))
    step = captured(lambda: x.neg_().sum().item() if x.add_(1).mul_(1).sub_(0).sum() > 40 else None)
    seconds = []
    for _ in range(12):
        step()
        seconds.append(stats(step).capture_seconds)
    grew = [number for number in range(1, 12) if seconds[number] > seconds[number - 1]]
    assert grew == [1, 2, 5, 10]  # the trace, the first replay, the graph and the side exit
