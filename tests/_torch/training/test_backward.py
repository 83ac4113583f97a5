"""Backward passes of the step's own, in graphs."""

import gc
import weakref

import pytest
from support import plain, twins
from training_support import Learner, assert_in_graphs, learners, records_of, steps

import graphcap

torch = pytest.importorskip("torch")
nn = torch.nn


def updates(device, body, calls=60, **options):
    """``body(learner, batch)`` makes the backward pass of an update."""

    def update(learner, batch):
        learner.optimiser.zero_grad()
        result = body(learner, batch)
        learner.optimiser.step()
        return result

    return steps(update, calls, lambda: Learner(device), **options)


def test_gradients_that_the_caller_keeps_are_not_overwritten(torch, device):
    def make():
        learner = Learner(device)

        def call(step, number):
            step(learner.batch(number))
            return [(weight.grad, weight.grad._version) for weight in learner.net.parameters()]

        return learner.update, call, ()

    assert_in_graphs(twins(make))


def test_a_gradient_that_the_step_returns_is_the_leafs_own(torch, device):
    def make():
        learner = Learner(device)
        weight = learner.net[0].weight

        def step(batch):
            learner.update(batch)
            return weight.grad, weight.grad.view(-1)

        def call(step, number):
            whole, flat = step(learner.batch(number))
            flat.mul_(2)
            return whole is weight.grad, whole

        return step, call, ()

    assert_in_graphs(twins(make))


def test_weights_that_are_used_many_times_and_get_the_same_term(torch, device):
    def body(learner, batch):
        net, state = learner.net, learner.net[0](batch)
        for _ in range(5):
            state = net[2](state).tanh() * state
        (state.sum() + (net[0].bias + net[2].bias).square().sum()).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.01)

    assert_in_graphs(updates(device, body))


def test_two_leaves_never_share_a_gradient(torch, device):
    def make():
        leaves = [torch.ones(3, device=str(device), requires_grad=True) for _ in range(2)]

        def step(value):
            leaves[0].grad = leaves[1].grad = None
            (leaves[0] + leaves[1]).mul(value).sin().sum().backward()
            leaves[0].grad.mul_(2)
            return [leaf.grad for leaf in leaves]

        return step, lambda step, number: step(torch.full((3,), float(number), device=str(device))), ()

    assert_in_graphs(twins(make))


def test_a_weight_that_is_laid_out_by_columns(torch, device):
    def make():
        weight = torch.ones(4, 3, device=str(device)).t().requires_grad_()

        def step(value):
            weight.grad = None
            (weight * value).sin().cos().sum().backward()
            return weight.grad, weight.grad.stride()

        return step, lambda step, number: step(torch.full((3, 4), float(number), device=str(device))), ()

    assert_in_graphs(twins(make))


def test_a_new_leaf_on_each_call(torch, device):
    def make():
        learner = Learner(device)

        def call(step, number):
            step(batch := learner.batch(number).requires_grad_())
            return batch.grad, plain(learner.tolist())

        return learner.update, call, ()

    assert_in_graphs(twins(make))


def test_two_backward_passes_and_some_of_the_leaves(torch, device):
    def body(learner, batch):
        out = learner.net(batch)
        out.square().sum().backward(retain_graph=True)
        out.sin().sum().backward(inputs=list(learner.net[2].parameters()))

    assert_in_graphs(updates(device, body))


def test_gradients_with_respect_to_an_intermediate_and_to_what_is_unused(torch, device):
    def body(learner, batch):
        hidden = learner.net[:2](batch)
        loss = learner.net[2](hidden).square().sum() + hidden.sum()
        wanted = hidden, learner.net[0].weight, learner.net[4].weight
        return torch.autograd.grad(loss, wanted, allow_unused=True)

    assert_in_graphs(updates(device, body))


def test_a_returned_loss_cannot_be_differentiated_again(torch, device):
    def make():
        learner = Learner(device)

        def step(batch):
            learner.optimiser.zero_grad()
            (loss := learner.net(batch).square().mean()).backward()
            return loss

        def call(step, number):
            loss = step(learner.batch(number))
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward()
            return loss, loss.requires_grad

        return step, call, ()

    assert len(records_of(assert_in_graphs(twins(make)))) == 1


def test_a_kept_loss_keeps_no_batch_alive(torch, device):
    batches = []

    def body(learner, batch):
        (loss := learner.net(batch).square().mean()).backward()
        return loss

    def make():
        learner = Learner(device)

        def call(step, number):
            batches.append(weakref.ref(batch := learner.batch(number)))
            loss = step(batch)
            del batch
            gc.collect(0)
            return loss, number > 20 and batches[-1]() is None

        return lambda batch: body(learner, batch), call, ()

    assert_in_graphs(twins(make))


@pytest.mark.parametrize("late", [8, 30])
def test_a_side_exit_between_forward_and_backward(torch, device, late):
    def make():
        learner, flag = Learner(device), torch.zeros((), device=str(device))

        def step(batch):
            learner.optimiser.zero_grad()
            hidden = learner.net[:2](batch)
            column, out = hidden[:, 0], learner.net[2:](hidden)
            loss = out.square().sum() + column.sum()
            if flag.item():
                (slope,) = torch.autograd.grad(loss, hidden, create_graph=True)
                loss = loss + slope.square().sum() + learner.net(batch.cos()).sum()
            loss.backward()
            learner.optimiser.step()

        def call(step, number):
            flag.fill_(number >= late and number % 7 == late % 7)
            step(learner.batch(number))
            return [weight.detach().round(decimals=4) for weight in learner.net.parameters()]

        return step, call, ()

    assert_in_graphs(twins(make))


def test_an_intermediate_is_changed_in_place_after_a_read_back(torch, device):
    def body(learner, batch):
        out = learner.net(batch) * 2
        if out.sum().item() < 1e9:
            out += learner.net(batch.cos())
        out.square().sum().backward()

    assert_in_graphs(updates(device, body))


def test_results_are_gathered_in_a_new_tensor(torch, device):
    def body(learner, batch):
        gathered = torch.zeros(3, 6, 2, device=batch.device)
        for at in range(3):
            gathered[at] = learner.net(batch * at)
        gathered.square().sum().backward()

    assert_in_graphs(updates(device, body))


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_a_leafs_node_still_runs(torch, device, register):
    def make():
        learner, seen, kept = Learner(device), [], []

        def call(step, number):
            if number == 30:
                kept.append(torch.autograd.graph.get_gradient_edge(learner.net[0].weight).node)
            if number == 40:
                getattr(kept[0], register)(lambda *_: seen.append(number))
            return step(learner.batch(number)), len(seen), plain(learner.tolist())

        return learner.update, call, ()

    with pytest.warns(graphcap.FallbackWarning, match="a hook on its node"):
        twins(make, bodies=20)


def test_sparse_gradients(torch, device):
    def make():
        learner = Learner(device, "SGD", net=nn.Embedding(6, 2, sparse=True))
        rows = torch.arange(6, device=str(device))

        def step(batch):
            learner.net.weight.grad = None
            (learner.net(rows) * batch[:, :2]).sin().sum().backward()

        return step, lambda step, number: (step(learner.batch(number)), learner.net.weight.grad.to_dense()), ()

    twins(make)


def test_an_update_of_several_minibatches(torch, device):
    def make():
        learner = Learner(device)
        return learner, lambda batch: [learner.update(rows) for rows in batch.chunk(3)]

    assert_in_graphs(learners(make))
