"""A ``vmap`` over objects is traced as a scope around ordinary statements."""

import dataclasses
from types import SimpleNamespace

import pytest
from support import has_graphs, twins

import graphcap

torch = pytest.importorskip("torch")
vmap = torch.vmap


@dataclasses.dataclass
class Pair:
    first: object
    second: object


torch.utils._pytree.register_pytree_node(
    Pair, lambda pair: ([*vars(pair).values()], None), lambda items, _: Pair(*items)
)


def mapped(device, body, calls=30, **options):
    """``body(pair, world)`` is the step. The pair has two new tensors of shape (3, 4) in each call."""

    def make():
        world = SimpleNamespace(weight=torch.eye(4, device=str(device)).add(0.5).requires_grad_(), count=0, number=0)

        def call(step, number):
            world.number = number
            return step(*torch.arange(24.0, device=str(device)).view(2, 3, 4).mul(number + 1).sin().clone().unbind())

        def step(first, second):
            return body(Pair(first * 2, second + 1), world)

        return step, call, vars(world)

    return twins(make, calls, **{"last": 10} | options)


def in_place(pair):
    same = pair.first.add_(pair.second)
    pair.second[0] = 3.0
    return (pair.second * (2 if same is pair.first else 3)).sin().exp().neg()


BODIES = {
    "arithmetic": lambda pair, _: vmap(lambda row: (row.first * row.second).tanh().sum())(pair),
    "an_object_as_result": lambda pair, _: vars(vmap(lambda row: Pair(row.second.exp(), row.first.neg()))(pair)),
    "other_dimensions": lambda pair, _: vmap(lambda row: row.first.cumsum(0) + row.second, 1, 1)(pair),
    "several_results": lambda pair, _: vmap(lambda row: row.first.max(0).values * row.second.chunk(2)[1])(pair),
    "a_result_without_a_batch": lambda pair, _: vmap(lambda row: pair.first.sum(0) * 2)(pair),
    "sizes": lambda pair, _: vmap(lambda row: row.first.view(row.first.shape[0] // 2, -1).T / len(row.second))(pair),
    "nested": lambda pair, _: vmap(lambda row: vmap(lambda cell: cell * row.second)(row.first))(pair),
    "in_chunks": lambda pair, _: vmap(lambda row: (row.first * row.second).exp().neg(), chunk_size=2)(pair),
    "in_place": lambda pair, _: (vmap(in_place)(pair), pair.first),
    "draws": lambda pair, _: vmap(lambda row: torch.randn_like(row.first), randomness="different")(pair),
    "one_draw": lambda pair, _: vmap(lambda row: row.first + torch.rand_like(pair.first), randomness="same")(pair),
    "a_changing_offset": lambda pair, world: vmap(
        lambda row: (row.second * row.first[world.number % 4].storage_offset()).sin().exp().neg()
    )(pair),
    "attributes": lambda pair, _: vmap(lambda row: (row.first * len(vars(row.first))).exp().neg())(pair),
    "a_changing_number": lambda pair, world: vmap(lambda row: row.first * world.number + 1)(pair),
}


@pytest.mark.parametrize("name", BODIES)
def test_graphs_hold_the_calls_in_a_vmap(torch, device, name):
    assert has_graphs(stage := mapped(device, BODIES[name])), graphcap.explain(stage)


def test_a_backward_pass_goes_through_it(torch, device):
    def body(pair, world):
        loss = vmap(lambda row: (row.first @ world.weight).tanh() @ row.second)(pair).square().sum()
        return torch.autograd.grad(loss, world.weight)

    assert graphcap.stats(mapped(device, body)).in_graphs == 1


def test_its_function_may_change_older_objects(torch, device):
    def body(pair, world):
        def function(row):
            world.count += 1
            return row.first * row.second

        return vmap(function)(pair)

    mapped(device, body)


def test_a_replay_may_leave_its_plan_inside_it(torch, device):
    def body(pair, _):
        def function(row):
            before = in_place(row).unsqueeze(0).T
            return before.exp() + row.first if pair.first[0, 1] > 0 else before - 1

        return vmap(function, 1)(pair)

    assert graphcap.stats(mapped(device, body, calls=40)).captures > 1


def test_an_error_inside_it_leaves_no_level_open(torch, device):
    def body(pair, world):
        return vmap(lambda row: row.first[world.number % 5] * 2)(pair)

    mapped(device, body, bodies=10)
    assert not torch._C._are_functorch_transforms_active()


def test_a_size_that_depends_on_data_is_not_taken_for_fixed(torch, device):
    def body(pair, _):
        chosen = pair.first[:, pair.second[0] > 0.7]
        return vmap(lambda row: row.first.sum() + row.first.shape[0])(Pair(chosen, chosen))

    mapped(device, body, bodies=10)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.filterwarnings("ignore::graphcap.errors.RecaptureWarning")
def test_an_arguments_size_may_vary(torch, device, dim):
    def make():
        def step(x):
            return vmap(lambda row: (row.first * row.second).tanh().sum() / row.first.shape[0], dim)(Pair(x, x + 1))

        return step, lambda step, n: step(torch.full((3 + n % 4, 5), n / 9, device=str(device))), ()

    twins(make, 40, last=8)


UNSUPPORTED = {
    "another_transform": lambda pair, _: vmap(torch.func.grad(lambda row: (row.first * row.second).sum()))(pair).first,
    "a_transform_inside": lambda pair, _: vmap(lambda row: torch.func.grad(torch.sum)(row.first) * row.second)(pair),
    "a_reshape_in_place": lambda pair, _: vmap(lambda row: row.first.clone().unsqueeze_(0) + 1)(pair),
}


@pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_other_forms_give_eagers_results(torch, device, name):
    mapped(device, UNSUPPORTED[name], calls=12, bodies=10)
