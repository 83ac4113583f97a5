"""Differentiable stages: the caller runs the backward pass."""

import gc
import weakref

import pytest
from support import plain, twins
from training_support import Learner, assert_callers_backward_in_graphs, launches_of, learners, records_of

import graphcap

torch = pytest.importorskip("torch")


def callers(device, body, use, calls=40, dtype=torch.float32):
    """``body(net, batch)`` is the step, and ``use(stage, net, batch)`` what the caller does with it in one update."""

    def make():
        learner = Learner(device)
        learner.net.to(dtype)

        def call(step, number):
            learner.optimiser.zero_grad()
            result = plain(use(step, learner.net, learner.batch(number)))
            learner.optimiser.step()
            return result, plain(learner.tolist())

        return lambda *args: body(learner.net, *args), call, ()

    return twins(make, calls, last=10, bodies=0)


def assert_given_up(stage, launches):
    """Graphs have served some calls, whose results then needed eager's own nodes. That costs more than it saves."""
    assert launches and not records_of(stage)
    assert "keep being needed outside the graphs" in str(graphcap.explain(stage))


def forward(net, batch):
    return net(batch)


def with_hidden(net, batch):
    hidden = net[:4](batch)
    return hidden, net[4](hidden).sin().mul(2).cos()


def test_one_call_has_one_graph(torch, device):
    stage = callers(device, forward, lambda step, net, batch: step(batch).sum().backward())
    assert len(records_of(assert_callers_backward_in_graphs(stage))) == 1


def test_outstanding_calls_share_one_graph(torch, device):
    def use(step, net, batch):
        outs = [step(batch * scale) for scale in (1, 2, 3)]
        (outs[0] * outs[1] * outs[2] * net(batch)).sum().backward()
        return outs

    stage = callers(device, lambda net, batch: net(batch) * net(batch.cos()), use)
    assert len(records_of(assert_callers_backward_in_graphs(stage))) == 1


def test_outputs_that_are_dropped_free_their_graph(torch, device, tier_1):
    stage = callers(device, forward, lambda step, net, batch: step(batch).tolist())
    assert (len(records_of(stage)), launches_of(stage)[0] > 25) == (1, True)


def test_an_output_is_the_next_calls_input(torch, device):
    def use(step, net, batch):
        state = net[0](batch)
        for _ in range(4):
            state = step(state)
        state.sum().backward()

    assert_callers_backward_in_graphs(callers(device, lambda net, state: net[2](state).tanh().mul(state).sin(), use))


def test_an_output_that_another_is_computed_from(torch, device, launches):
    def use(step, net, batch):
        hidden, out = step(batch)
        (slope,) = torch.autograd.grad(out.sum(), hidden, retain_graph=True)
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: gradient * 3)
        (out.sum() + hidden.square().sum()).backward()
        return slope, hidden.grad

    assert_given_up(callers(device, with_hidden, use), launches)


def test_independent_outputs_are_differentiated_one_after_the_other(torch, device, launches):
    def use(step, net, batch):
        first, second = step(batch, net[0](batch).tanh())
        first.sum().backward()
        unreached = net[2].weight.grad is None
        second.sum().backward()
        return unreached

    def body(net, batch, hidden):
        return net[0](batch).sin().cos().exp(), net[2](hidden).sin().cos()

    assert_given_up(callers(device, body, use), launches)


def test_parts_of_one_output_are_differentiated_one_after_the_other(torch, device):
    def use(step, net, batch):
        out = step(batch).sum()
        return [torch.autograd.grad(out, net[at].weight) for at in (0, 2)]

    def body(net, batch):
        return net[0](batch).sin().cos() + net[2](batch.repeat(1, 2)).sin().cos()

    assert_callers_backward_in_graphs(callers(device, body, use))


def test_views_of_an_output_follow_its_changes(torch, device, launches):
    def body(net, batch):
        column = (out := net(batch) + 1)[:, 0]
        return out, column, column[1:3], out.t(), net[4].bias.expand(6, 2)

    def use(step, net, batch):
        out, column, part, turned, bias = step(batch)
        (slope,) = torch.autograd.grad(part.sum(), column, retain_graph=True)
        column.mul_(3)
        (out.square().sum() + turned.sin().sum() + (bias * out).sum()).backward()
        return out, slope, bias.data_ptr() == net[4].bias.data_ptr()

    assert_given_up(callers(device, body, use), launches)


def test_a_second_backward_pass_needs_a_retained_graph(torch, device):
    def use(step, net, batch):
        out = step(batch).sum()
        out.backward(retain_graph=True)
        other = step(batch.cos())
        out.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            out.backward()
        other.sum().backward()

    assert_callers_backward_in_graphs(callers(device, forward, use))


def test_a_weight_that_changes_before_the_backward_pass_raises(torch, device):
    def use(step, net, batch):
        out = step(batch).sum()
        with torch.no_grad():
            net[0].bias.add_(0.01)  # which nothing has saved
            out.backward(retain_graph=True)
            net[4].weight.add_(0.01)
        kept = [weight.grad.clone() for weight in net.parameters()]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward()
        net.zero_grad()
        return kept

    assert_callers_backward_in_graphs(callers(device, forward, use))


def test_what_an_earlier_graph_makes_lasts_until_the_backward_pass(torch, device):
    def body(net, batch):
        batch = batch.mul(2).sin().add(1).cos()
        return net(batch) if batch.sum().item() < 1e9 and net[0](batch).sum().item() < 1e9 else None

    def use(step, net, batch):
        (step(batch) * step(batch.exp())).sum().backward()

    assert_callers_backward_in_graphs(callers(device, body, use))


def test_third_derivatives_with_respect_to_an_input_and_an_output(torch, device, launches):
    def use(step, net, batch):
        hidden, out = step(batch := batch.double().requires_grad_())
        found = []
        for wanted in (batch, hidden):
            value = out
            for _ in range(3):
                (value,) = torch.autograd.grad(value.square().sum(), wanted, create_graph=True)
            found.append(value.detach().float())
        return found

    callers(device, with_hidden, use, dtype=torch.float64)
    assert not launches  # its first replays have shown what the caller does


def test_the_graphs_die_with_the_stage(torch, device):
    stage = callers(device, forward, lambda step, net, batch: step(batch).sum().backward())
    records = list(map(weakref.ref, records_of(stage)))
    graphcap.invalidate(stage)
    gc.collect()
    assert [record() for record in records] == [None]


def test_messages_along_picked_edges_are_summed_into_new_zeros(torch, device):
    def make():
        learner = Learner(device)
        edges = torch.tensor([[0, 1, 2, 3, 3, 5], [1, 1, 4, 0, 2, 2]], device=str(device))

        def step(batch):
            learner.optimiser.zero_grad()
            source, target = edges[:, edges[0] != edges[1]]
            messages = learner.net(batch).index_select(0, source).tanh()
            if messages.shape[0] > 0:
                index = target.view(-1, 1).expand_as(messages)
                sums = messages.new_zeros(6, 2).scatter_add_(0, index, messages)
                (sums + 1).relu().square().mean().backward()
            learner.optimiser.step()

        return learner, step

    assert "dropped-graph" not in str(graphcap.explain(learners(make, 40)))
