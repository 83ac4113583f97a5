"""``torch.func`` in a stage."""

import types

import pytest
from support import twins
from training_support import Learner, assert_in_graphs, launches_of, steps

import graphcap

torch = pytest.importorskip("torch")
func = torch.func


def energy(row, gain=2.0):
    return (row * gain).sin().square().sum()


FORCES = func.vmap(func.grad(energy))


def per_sample(state, batch):
    def loss(weights, row):
        return func.functional_call(state.net, weights, (row,)).square().sum() * state.gain

    weights = {name: weight.detach() for name, weight in state.net.named_parameters()}
    return func.vmap(func.grad(loss), in_dims=(None, 0))(weights, batch)


BODIES = {
    "older": lambda state, batch: FORCES(batch) * state.gain,
    "new closure": lambda state, batch: func.vmap(lambda row: (row * batch[0]).sum() * state.gain)(batch),
    "older tensor": lambda state, batch: func.vmap(lambda row: row * state.offset)(batch),
    "older transform of a module": lambda state, batch: state.mapped(batch),
    "nested": lambda state, batch: func.vmap(lambda row: func.grad(energy)(row, state.gain))(batch),
    "jacobian": lambda state, batch: func.jacrev(lambda row: state.net(row) * state.gain)(batch[0]),
    "hessian": lambda state, batch: func.hessian(energy)(batch[0], state.gain),
    "jvp": lambda state, batch: func.jvp(lambda x: (x * state.gain).sin(), (batch,), (batch.cos(),)),
    "per sample": per_sample,
}


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("name", BODIES)
def test_a_transform_follows_what_its_function_reads(torch, device, name):
    def make():
        learner = Learner(device)
        state = types.SimpleNamespace(net=learner.net.requires_grad_(False), gain=2.0)
        state.offset, state.mapped = torch.ones(4, device=str(device)), func.vmap(state.net)

        def call(step, number):
            if number == 14:
                state.gain, state.offset, state.net[1].alpha = 3.0, state.offset + 1, 0.5
            state.net[0].weight.mul_(0.99)
            return step(state, learner.batch(number))

        return BODIES[name], call, ()

    launches, _ = launches_of(twins(make, 34, last=10))
    assert launches >= 10 or name in ("jvp", "hessian")  # no stand-in holds the zeros of forward mode


def test_an_update_through_a_mapped_call(torch, device):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        weights = dict(learner.net.named_parameters())
        mapped = func.vmap(lambda weights, row: func.functional_call(learner.net, weights, (row,)), in_dims=(None, 0))
        mapped(weights, batch).square().sum().backward()
        learner.optimiser.step()

    assert_in_graphs(steps(body, 30, lambda: Learner(device), last=10))


def test_a_function_that_changes_an_older_object_keeps_running(torch, device):
    def make():
        seen, learner = [], Learner(device)

        def step(batch):
            return func.vmap(lambda row: (seen.append(1), row * 2)[1])(batch)

        return step, learner.call, seen

    with pytest.warns(graphcap.FallbackWarning, match="in vmap changes an older object"):
        twins(make, 12, last=6, bodies=6)
