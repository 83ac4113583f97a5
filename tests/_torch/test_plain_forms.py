"""Calls of torch's that a trace makes in another form, with eager's bits."""

import functools
import operator

import pytest
from support import bump, has_graphs, keep_python, torch_twins, twins, zeros
from training_support import Learner, assert_in_graphs, steps

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("torch")

PRODUCTS = {"operator": lambda a, b: a @ b, "function": torch.matmul, "method": lambda a, b: a.matmul(b)}


def factors(device, number, sizes):
    return [torch.randn(size, 40, 40, device=str(device)) + number for size in sizes]


@pytest.mark.parametrize("sizes", [(1, 6), (6, 1)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_broadcasts_a_batch_of_one(device, name, sizes):
    def step(a, b):
        product = PRODUCTS[name](a.sin(), b.cos().mT)
        return product.tanh(), torch.tensor(product.stride())

    torch_twins(lambda: (step, lambda number: factors(device, number, sizes)), 12, replays=9)


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
def test_either_factor_of_a_product_may_be_the_batch_of_one(device):
    sizes = [(1, 6), (1, 5), (1, 4), (3, 1), (2, 1), (3, 3), (1, 1)]

    def make():
        return lambda a, b: (a * 2) @ (b + 1), lambda number: factors(device, number, sizes[number % len(sizes)])

    torch_twins(make, 42, replays=14)


def test_gradients_pass_through_a_product_with_a_batch_of_one(device):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        (batch[None, :2, :2] @ learner.net(batch).view(3, 2, 2)).square().mean().backward()
        learner.optimiser.step()

    assert has_graphs(assert_in_graphs(steps(body, 30, lambda: Learner(device), last=10)))


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
@pytest.mark.parametrize("autocasts", [False, True])
def test_a_batch_of_one_that_takes_gradients_or_is_cast_is_not_replayed(device, autocasts):
    def step(a, b):
        with torch.autocast(torch.device(str(device)).type, torch.bfloat16, enabled=autocasts):
            return (a @ b).detach()

    def arguments(number):
        a, b = factors(device, number, (1, 6))
        return a.requires_grad_(not autocasts), b

    torch_twins(lambda: (step, arguments), 6, reason="matmul")


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
def test_a_product_in_a_step_whose_python_must_run(device):
    def make():
        x = zeros()

        def step(a, b):
            bump(x)
            product = b @ a
            keep_python()
            return product

        return step, lambda step, number: step(*factors(device, number, (1, 6))), x

    twins(make, 8, last=4, bodies=4)


FOLDS = {
    "operator": lambda terms: functools.reduce(operator.add, terms),
    "torch": lambda terms: functools.reduce(torch.mul, tuple(terms)),
    "initial": lambda terms: functools.reduce(operator.sub, terms, 0.5),
    "none first": lambda terms: functools.reduce(lambda a, b: b if a is None else b - 2 * a, terms, None),
    "one item": lambda terms: functools.reduce(operator.add, terms[:1]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_reduce_over_differentiable_tensors(device, tier_1, name):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        out = learner.net(batch)
        FOLDS[name]([out.sin(), out.square(), out + 1]).mean().backward()
        learner.optimiser.step()

    assert_in_graphs(steps(body, 20, lambda: Learner(device), last=10))
