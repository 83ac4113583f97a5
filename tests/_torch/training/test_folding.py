"""A loop over minibatches is one body, whatever its passes branch on."""

import sys
import weakref

import pytest
from folding_support import learn
from support import paths_of, segments_of
from training_support import Learner, assert_in_graphs, records_of, steps

import graphcap
from graphcap._ir.ledger import Ledger
from graphcap._plan.replay import Replay


def plain_learner(device):
    return lambda: Learner(device, "SGD", lr=0.01)


def windows(learner, batch):
    total = 0
    for start in range(0, 6, 1):
        total += learn(learner, batch.repeat(2, 1)[start : start + 3]).item()
    return total


def epochs(learner, batch):
    for epoch in range(3):
        order = batch.new_empty(6).uniform_().argsort()
        for start in range(0, 6, 2):
            last = learn(learner, batch[order[start : start + 2]])
        print(epoch, last.item())
    return last.detach()


def shared_iterator(learner, batch):
    starts = iter(range(12))
    for start in starts:
        learn(learner, batch * start)
        if start == 5:
            break
    return list(starts)


def counts_in_a_tuple(learner, batch):
    last = (0, 0)
    for number in range(6):
        learn(learner, batch * (last[1] + 1))
        last = (number, last[0])
    return last


def minibatches(batch):
    order = batch.new_empty(6).uniform_().argsort()
    for _ in range(4):
        for number in range(2):
            yield batch[order[number * 3 : (number + 1) * 3]]


def from_a_generator(learner, batch):
    for part in minibatches(batch):
        learn(learner, part)


def with_an_adaptive_rate(learner, batch):
    group = learner.optimiser.param_groups[0]
    for part in minibatches(batch):
        learner.optimiser.zero_grad()
        out = learner.net(part)
        if part.sum() > 0.5:
            group["lr"] = max(1e-4, group["lr"] / 1.5)
        elif part.sum() < -0.5:
            group["lr"] = min(1e-1, group["lr"] * 1.5)
        out.square().mean().backward()
        learner.optimiser.step()
    return group["lr"]


def stopping_early(learner, batch):
    for number in range(8):
        if learn(learner, batch * (number + 1)) > 1e9 or batch[0, 1] * number > 4:
            return number
    return None


def accumulating(learner, batch):
    learner.optimiser.zero_grad()
    for row in range(6):
        learner.net(batch[row]).square().mean().backward()
    learner.optimiser.step()


@pytest.mark.parametrize(
    "body", [windows, epochs, from_a_generator, with_an_adaptive_rate, stopping_early, accumulating]
)
def test_the_passes_share_their_graphs(device, torch, body):
    stage = assert_in_graphs(steps(body, 50, plain_learner(device), last=10))
    assert max(record.launches for record in records_of(stage)) > 1.5 * graphcap.stats(stage).replays
    assert graphcap.stats(stage).captures <= 20


@pytest.mark.parametrize(("seed", "quiet_calls"), [(0, 0), (2, 0), (4, 2), (5, 6)])
def test_an_adaptive_rate_settles_whichever_call_first_changes_it(device, torch, seed, quiet_calls):
    class Quiet(Learner):
        def batch(self, number):
            torch.manual_seed(100 * seed + number)
            return super().batch(number) * (number >= quiet_calls)

    stage = steps(with_an_adaptive_rate, 40, lambda: Quiet(device, "SGD", lr=0.01), last=10, bodies=1)
    assert graphcap.stats(stage).captures <= 22


def in_a_scope(learner, batch):
    group, torch = learner.optimiser.param_groups[0], sys.modules["torch"]
    for part in minibatches(batch):
        out = learner.net(part)
        with torch.inference_mode():
            if part.sum() > 0.5:
                group["lr"] = max(1e-4, group["lr"] / 1.5)
            elif part.sum() < -0.5 and part.mean() < 0:
                group["lr"] = min(1e-1, group["lr"] * 1.5)
        learner.optimiser.zero_grad()
        out.square().mean().backward()
        learner.optimiser.step()
    return group["lr"]


@pytest.mark.parametrize("body", [with_an_adaptive_rate, in_a_scope])
def test_the_arms_of_a_branch_share_the_backward_pass(device, torch, monkeypatch, body):
    def in_order(batch):  # so that each device takes the same branches
        for epoch in range(4):
            for number in range(2):
                yield batch.roll(epoch + number, 0)[:3]

    monkeypatch.setitem(globals(), "minibatches", in_order)
    paths = paths_of(assert_in_graphs(steps(body, 50, plain_learner(device), last=10)))
    passes = [sum(path.statements[at].name == "backward" for at in path.span) for path in paths]
    assert len(paths) >= 5
    assert sum(passes) <= 4  # the first pass may have one for each arm


def test_graphs_that_wait_for_the_ledger_do_not_cost_the_earlier_ones(device, torch, monkeypatch):
    affords, asked = Ledger.affords, []

    def stingy(ledger, cost, is_for_a_graph=False):
        asked.extend([cost] * is_for_a_graph)
        has_one = any(type(holder).__name__ == "AutogradSegment" and holder.graphs for holder in ledger.holders)
        return affords(ledger, cost, is_for_a_graph) and not (is_for_a_graph and has_one and len(asked) < 300)

    def body(learner, batch):
        for part in minibatches(batch):
            out = learner.net(part).tanh().sin().cos()
            learner.optimiser.zero_grad()
            (out * (1.0 if out.sum() < 1e9 else 2.0)).square().mean().backward()
            learner.optimiser.step()

    monkeypatch.setattr(Ledger, "affords", stingy)
    assert_in_graphs(steps(body, 60, plain_learner(device), last=10))
    assert len(asked) >= 300


def test_a_logged_mean_does_not_shift_the_next_pass_into_other_rooms(device, torch, tight):
    def body(learner, batch):
        total = 0
        for part in minibatches(batch):
            out = learner.net(part)
            scale = 1.0 if out.sum() < 1e9 else 2.0
            learner.optimiser.zero_grad()
            (out * scale).square().mean().backward()
            learner.optimiser.step()
            total += out.mean().item()
        return total

    stage = assert_in_graphs(steps(body, 30, plain_learner(device), last=10))
    forward = [segment for segment in segments_of(stage) if "linear" in names_in(segment)]
    assert len(forward) == 2
    assert {len(graph.record.chain()) for segment in forward for graph in segment.graphs.values()} == {1}


def names_in(segment):
    return {call.statement.name for call in segment.facts.calls.values()}


def looks_its_number_up(learner, batch):
    for number in range(20):
        learn(learner, batch * {at: at / 9 for at in range(20)}[number])


def piles_up_in_a_tuple(learner, batch):
    losses = ()
    for number in range(8):
        losses += (learn(learner, batch * number).item(),)
    return losses


@pytest.mark.parametrize("body", [looks_its_number_up, piles_up_in_a_tuple])
def test_passes_that_are_not_alike_stay_unrolled(device, torch, body):
    stage = steps(body, 16, plain_learner(device), last=8)
    assert len(paths_of(stage)) == 1


@pytest.mark.parametrize("body", [shared_iterator, counts_in_a_tuple])
def test_counts_that_something_else_holds_too_stay_right(device, torch, body):
    assert graphcap.stats(steps(body, 20, plain_learner(device), last=8)).replays >= 8


def test_an_exception_in_a_late_pass_leaves_eagers_state(device, torch):
    def body(learner, batch):
        learner.passes = 0
        for part in minibatches(batch):
            learn(learner, part)
            learner.passes += 1
            if learner.passes == 6 and batch[0, 1] > 0.99:
                raise ValueError(part.sum().item(), learner.passes)

    assert_in_graphs(steps(body, 60, plain_learner(device), last=20, bodies=1))


@pytest.mark.parametrize("leaves", [False, True])
def test_the_tensors_of_earlier_passes_are_let_go(device, torch, monkeypatch, leaves):
    """Without graphs, each pass has tensors of its own. A side exit must still get those that are alive."""
    monkeypatch.setattr("graphcap._torch.capturer.has_pools", lambda: False)
    made, alive = [], []

    def body(learner, batch):
        before = batch.tile(200, 1)
        for number in range(30):
            now = batch.tile(200, 1) * number
            learn(learner, now)
            if leaves and number == 25 and batch[0, 1] > 0.98:
                return before.sum()
            before = now
        return before.sum()

    log_stretches = Replay._log_stretches

    def watch(replay):
        made.extend(
            weakref.ref(item) for item in replay._results if isinstance(item, torch.Tensor) and len(item.shape) == 2
        )
        log_stretches(replay)
        alive.append(len({id(ref()) for ref in made if ref() is not None and len(ref()) == 1200}))

    monkeypatch.setattr(Replay, "_log_stretches", watch)
    steps(body, 16, plain_learner(device), last=4, bodies=1)
    assert len(alive) > 100
    assert 0 < max(alive) < 8  # of the 30 or more that a call makes
