"""Updates with more in them than one forward and one backward pass. Graphs must serve both passes of each."""

import functools
import warnings

import numpy as np
import pytest
from support import plain, segments_of, twins
from training_support import Learner, assert_callers_backward_in_graphs, assert_in_graphs, launches_of, steps

import graphcap

torch = pytest.importorskip("torch")
nn, func = torch.nn, torch.func
checkpoint = functools.partial(pytest.importorskip("torch.utils.checkpoint").checkpoint, use_reentrant=False)


def updates(device, loss_of, prepare=lambda learner: None, calls=40, **options):
    """``loss_of(learner, batch)`` is the forward pass. The learner has a ``number`` and a ``gain`` that change."""

    def make():
        learner = Learner(device)
        prepare(learner)

        def step(batch):
            loss = loss_of(learner, batch)
            learner.optimiser.zero_grad()
            loss.backward()
            learner.optimiser.step()
            return loss.detach()

        def call(step, number):
            learner.number, learner.gain = number, 1 + number / 7
            return step(learner.batch(number)), plain(learner.tolist())

        return step, call, ()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.RecaptureWarning)
        return twins(make, calls, **{"last": 10} | options)


def assert_in_graphs_around_a_break(stage):
    assert launches_of(stage)[0] >= 10 and not any(segment.refusal for segment in segments_of(stage))
    return assert_callers_backward_in_graphs(stage)


@pytest.fixture
def one_thread():
    """With autograd's threads on, the order of a second derivative's terms depends on all that the process has run."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


# Sampling


def with_a_buffer(learner):
    learner.rows = torch.randn(200, 4, device=learner.device)
    learner.on_host = np.random.rand(200, 4).astype(np.float32)


SAMPLERS = {
    "torch": lambda learner: learner.rows[torch.randint(20 + learner.number, (6,), device=learner.device)],
    "upload": lambda learner: torch.as_tensor(
        learner.on_host[np.random.randint(0, 20 + learner.number, size=6)], device=learner.device
    ),
    "from_numpy": lambda learner: torch.from_numpy(learner.on_host[np.random.choice(20 + learner.number, 6)]).to(
        learner.device
    ),
    "numpy's indices": lambda learner: learner.rows[np.random.randint(0, 20 + learner.number, size=6)],
    "two sizes": lambda learner: torch.tensor(learner.on_host[: np.random.randint(5, 7)], device=learner.device),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_an_update_samples_a_growing_buffer(torch, device, name):
    def loss_of(learner, batch):
        return learner.net(SAMPLERS[name](learner)).square().mean()

    assert_in_graphs(updates(device, loss_of, with_a_buffer, calls=60))


def test_an_upload_whose_size_keeps_changing_costs_no_trace_for_each_size(torch, device):
    def loss_of(learner, batch):
        rows = torch.tensor(learner.on_host[: np.random.randint(1, 30)], device=learner.device)
        return (learner.net(batch).sum() * rows).square().mean()

    assert graphcap.stats(updates(device, loss_of, with_a_buffer, calls=60)).captures <= 3


def test_gradients_that_the_caller_clears_now_and_then(torch, device):
    """``zero_grad`` lies between the two passes of one graph, and its tests keep having other outcomes."""

    def make():
        learner = Learner(device)
        learner.cleared = 0

        def step(batch):
            loss = learner.net(batch).square().mean()
            for weight in learner.net.parameters():
                if weight.grad is not None:
                    weight.grad, learner.cleared = None, learner.cleared + 1
            loss.backward()
            learner.optimiser.step()

        def call(step, number):
            if number > 12 and number % 3:
                learner.net[2].weight.grad = None
            return step(learner.batch(number)), learner.cleared, plain(learner.tolist())

        return step, call, ()

    assert graphcap.stats(assert_in_graphs(twins(make, 50))).in_graphs > 0.8


def test_the_step_asks_whether_two_gradients_are_one_tensor(torch, device):
    def make():
        learner = Learner(device, "SGD", lr=0.01)
        first, second = learner.net[0].bias, learner.net[2].bias

        def step(batch):
            is_shared = first.grad is second.grad
            return learner.update(batch), is_shared

        def call(step, number):
            if number == 25:
                first.grad = second.grad
            return step(learner.batch(number)), plain(learner.tolist())

        return step, call, ()

    assert_in_graphs(twins(make, 40, last=10))


def test_a_weight_of_a_loss_follows_a_schedule(torch, device):
    def loss_of(learner, batch):
        out = learner.net(batch)
        return (out - learner.gain).square().mean() + learner.gain * out.abs().sum() * (1 / learner.gain + 1)

    assert_in_graphs(updates(device, loss_of))


# Checks


@pytest.mark.parametrize("bad", [5, 6, 7, 25])
@pytest.mark.parametrize("trains", [False, True])
def test_checks_that_only_raise_share_one_wait(torch, device, bad, trains):
    def make():
        learner = Learner(device)

        def step(batch, spread):
            with torch.set_grad_enabled(trains):
                noisy = batch + torch.randn_like(batch)
                policy = torch.distributions.Normal(learner.net(noisy), spread.tanh(), validate_args=True)
                loss = policy.log_prob(policy.rsample() * 2).mean()
            if trains:
                learner.optimiser.zero_grad()
                loss.backward()
                learner.optimiser.step()
            return loss.detach()

        def call(step, number):
            return step(learner.batch(number), torch.full((2,), -1.0 if number == bad else 1.0, device=learner.device))

        return step, call, list(learner.net.parameters())

    stage = twins(make, 40, last=10)
    (first,) = [segment for segment in segments_of(stage) if segment.facts.span.start == 0]
    assert [graph._expected for graph in first.graphs.values()] == [[True, True]]


def test_a_check_may_be_read_back_in_a_helper(torch, device):
    def holds(flags):
        return bool(flags.all())

    def step(values):
        squares = values.sin().cos().square()
        if not holds(values < 10):
            raise ValueError("too large")
        return squares.exp().tanh().sqrt().sum().item()

    def call(step, number):
        return step(torch.full((3,), 11.0 if number == 20 else number / 9, device=str(device)))

    (segment,) = segments_of(twins(lambda: (step, call, ()), 40, last=10))
    assert [graph._expected for graph in segment.graphs.values()] == [[True]]


def test_no_graph_goes_past_a_check_to_an_index(torch, device):
    def make():
        table = torch.randn(5, device=str(device))

        def step(places):
            places = places.abs().mul(2).sub(1).div(2, rounding_mode="floor").add(1)
            if not (places < 5).all():
                raise IndexError
            return table[places].sin().cos().exp().sum().item()

        return step, lambda step, number: step(torch.tensor([1, 10**6 if number == 20 else 2], device=table.device)), ()

    assert graphcap.stats(twins(make, 40, last=10)).in_graphs > 0.9


# Derivatives within the step


def slope(value, wanted):
    return torch.autograd.grad(value.sum(), wanted, create_graph=True)[0]


def test_second_and_third_derivatives(torch, device, one_thread):
    def loss_of(learner, batch):
        first = slope(learner.net(points := batch.detach().requires_grad_()), points)
        return (first[:, 1] + slope(first[:, 0], points)[:, 0]).square().mean()

    assert_in_graphs(updates(device, loss_of))


def test_an_inner_step_of_the_weights_is_differentiated(torch, device, one_thread):
    def loss_of(learner, batch):
        weights = dict(learner.net.named_parameters())
        slopes = torch.autograd.grad(learner.net(batch).square().mean(), list(weights.values()), create_graph=True)
        moved = [weight - 0.1 * own for weight, own in zip(weights.values(), slopes, strict=True)]
        return nn.functional.linear(batch.cos(), *moved[:2]).square().mean()

    assert_in_graphs(updates(device, loss_of))


@pytest.mark.parametrize("late", [8, 30])
def test_a_side_exit_after_a_first_derivative(torch, device, one_thread, late):
    def loss_of(learner, batch):
        first = slope(learner.net(points := batch.detach().requires_grad_()).square(), points)
        if (batch[0, 1] - np.sin(late + 1)).abs() < 1e-4:
            return (first * slope(first.square(), points)).sum()
        return first.square().mean()

    assert_in_graphs(updates(device, loss_of, calls=50))


def through_vjp(learner, batch):
    out, pullback = func.vjp(learner.net, batch)
    return pullback(out.cos())[0].square().mean() + out.mean()


TRANSFORMS = {
    "vjp": through_vjp,
    "jacrev": lambda learner, batch: func.vmap(func.jacrev(learner.net))(batch).square().mean(),
    "grad": lambda learner, batch: func.grad(lambda rows: learner.net(rows).sum())(batch).square().mean(),
    "vmap": lambda learner, batch: func.vmap(learner.net)(batch).square().mean(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_update_through_a_transform_of_the_model(torch, device, one_thread, name):
    assert_in_graphs(updates(device, TRANSFORMS[name]))


def test_a_pullback_that_outlives_its_graph_is_called_on_the_host(torch, device, one_thread):
    def loss_of(learner, batch):
        out, pullback, extra = func.vjp(lambda rows: (learner.net(rows), rows.sin()), batch, has_aux=True)
        seed = out.cos() if batch[0, 1] > 0.9 else out.sin()
        return pullback(seed)[0].square().mean() * extra.mean()

    updates(device, loss_of, calls=50)


def test_a_pullback_that_is_read_by_its_name_is_kept(torch, device):
    def make():
        learner = Learner(device)

        def step(batch):
            out, pullback = func.vjp(learner.net, batch)
            pullback(out)[0].sum().backward()
            return callable(locals()["pullback"])

        return step, lambda step, number: step(learner.batch(number)), ()

    with pytest.warns(graphcap.FallbackWarning, match="locals"):
        twins(make, 14, last=10, bodies=10)


# Python in the backward pass

CHECKPOINTS = {
    "module": lambda learner, batch: checkpoint(learner.net, batch),
    "method": lambda learner, batch: checkpoint(learner.net.forward, batch * 2),
    "closure": lambda learner, batch: learner.net[4](checkpoint(lambda x: learner.net[:4](x) * batch[0, 1], batch)),
    "two": lambda learner, batch: checkpoint(learner.net[4], checkpoint(learner.net[2], learner.net[0](batch)).sin()),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints(torch, device, name):
    assert_in_graphs(updates(device, lambda learner, batch: CHECKPOINTS[name](learner, batch).square().mean()))


def test_a_checkpoint_draws_and_counts_as_it_does_eagerly(torch, device):
    def prepare(learner):
        learner.net.insert(1, nn.BatchNorm1d(8, device=learner.device)).insert(2, nn.Dropout())

    stage = updates(device, lambda learner, batch: checkpoint(learner.net, batch).square().mean(), prepare)
    assert device.is_cpu or assert_in_graphs(stage)  # a draw on the CPU is the host's


def test_a_checkpoint_sees_a_variable_that_is_bound_again(torch, device):
    def loss_of(learner, batch):
        hidden = learner.net(batch)
        for scale in (2.0, 3.0):
            hidden = checkpoint(lambda x: (x * scale).sin(), hidden)  # noqa: B023
        return hidden.sum()

    with pytest.warns(graphcap.FallbackWarning, match="a hook or a checkpoint"):
        updates(device, loss_of, calls=14, bodies=10)


def test_a_hook_on_a_result(torch, device):
    def loss_of(learner, batch):
        hidden, weight = learner.net[:4](batch), batch[:, :1].cos()
        hidden.register_hook(lambda gradient: (gradient * weight).clamp(-learner.limit, learner.limit))
        learner.limit = learner.limit
        return learner.net[4](hidden).square().mean()

    assert_in_graphs_around_a_break(updates(device, loss_of, lambda learner: setattr(learner, "limit", 0.01)))


@pytest.mark.parametrize("keeps_nodes", [False, True])
def test_hooks_on_weights_follow_what_they_read(torch, device, keeps_nodes):
    def make():
        learner, handles, kept = Learner(device), [], []
        learner.limit = 0.01

        def call(step, number):
            if number in (0, 15):
                weight = learner.net[2 if number else 0].weight
                handles.append(weight.register_hook(lambda gradient: 3 * gradient.clamp(max=learner.limit)))
                kept.append(weight.sin() if keeps_nodes else None)
            learner.limit = 0.001 if number >= 30 else 0.01
            if number == 45:
                handles[0].remove()
            return step(learner.batch(number)), plain(learner.tolist())

        return learner.update, call, ()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.RecaptureWarning)
        assert_in_graphs(twins(make, 65, last=10))


def test_a_hook_that_gathers_gradients_keeps_the_python_running(torch, device):
    def loss_of(learner, batch):
        out = learner.net(batch)
        out.register_hook(lambda gradient: learner.seen.append(1))
        return out.sum()

    with pytest.warns(graphcap.FallbackWarning, match="changes an older object"):
        updates(device, loss_of, lambda learner: setattr(learner, "seen", []), calls=14, bodies=10)


# Breaks in the forward pass


def masked(learner, batch):
    return learner.net(batch)[batch[:, 1] > -0.5].square().sum()


def with_hidden_results(learner, batch):
    first = learner.net[:2](batch)
    second = learner.net[2:4](first) + first * learner.net[0].bias
    out = learner.net[4](second)
    mask = batch[:, 1] > -0.5
    return out[mask].square().sum() + first.sum() * second[mask].sum()


def with_two_heads(learner, batch):
    mean, spread = learner.net[4](learner.net[:4](batch)).chunk(2, 1)
    value = learner.net[:3](batch.cos()).sum(1, keepdim=True).flatten()
    return (mean / learner.gain * spread).sum() + value.square().sum()


def with_layers_after_the_mask(learner, batch):
    hidden, mask = learner.net[:2](batch).sin(), batch[:, 1] > -0.5
    hidden = hidden.index_put((mask,), hidden[mask] * 2)
    return learner.net[2:](hidden).sin().cos().exp().square().mean()


def with_a_frozen_part(learner, batch):
    hidden = learner.net[:2](batch).sin()
    learner.net[2].requires_grad_(False)
    out = learner.net[2:](hidden).sin().cos().exp()
    learner.net[2].requires_grad_(True)
    return out.square().mean()


def with_a_derivative_for_a_hidden_result(learner, batch):
    hidden = learner.net[:2](batch).sin()
    out = learner.net[2:](hidden).sin()
    loss = out[batch[:, 1] > -0.5].square().sum()
    return loss + (torch.autograd.grad(loss, hidden, retain_graph=True)[0] * hidden).sum()


class Positive(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(mask := value > 0)
        ctx.is_large = value.abs().max().item() > 0.3
        return value[mask]

    @staticmethod
    def backward(ctx, gradient):
        (mask,) = ctx.saved_tensors
        whole = torch.zeros(mask.shape, device=mask.device)
        whole[mask] = gradient * 2 if ctx.is_large else gradient
        return whole


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


BREAKS = {
    "mask": masked,
    "hidden results": with_hidden_results,
    "two heads and a changing divisor": with_two_heads,
    "layers after the mask": with_layers_after_the_mask,
    "a frozen part": with_a_frozen_part,
    "a derivative for a hidden result": with_a_derivative_for_a_hidden_result,
    "a function that reads back": lambda learner, batch: Positive.apply(learner.net(batch)).square().sum(),
    "a function of a masked tensor": lambda learner, batch: Twice.apply(learner.net(batch)[batch[:, 1] > 0]).sum(),
}


@pytest.mark.parametrize("name", BREAKS)
def test_only_the_calls_at_a_break_stay_out_of_graphs(torch, device, name):
    assert_in_graphs_around_a_break(updates(device, BREAKS[name]))


def test_a_mean_that_is_logged_after_one_backward_pass_does_not_keep_the_next_out_of_graphs(torch, device):
    def update(learner, batch):
        total = 0  # it becomes a float, so the first pass has statements of its own, whose graphs come later
        for part in (batch + number for number in range(20)):
            outputs = learner.net(part)
            errors, first = outputs.square(), outputs[:3]
            if errors.detach().sum() < 0:
                total += 1
            loss = errors.exp().mean() + first.mean() + outputs.sum()
            learner.optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(learner.net.parameters(), 1.0)
            learner.optimiser.step()
            total += errors.mean().item()
        return total

    stage = steps(update, 10, functools.partial(Learner, device), last=2)
    assert graphcap.stats(stage).in_graphs > 0.8


def test_sizes_that_come_back_have_graphs_of_both_passes(torch, device):
    def loss_of(learner, batch):
        return learner.net(batch[batch[:, 1] > 0]).square().sum()

    assert_in_graphs(updates(device, loss_of, calls=80))


def test_results_are_changed_in_place_across_read_backs(torch, device, tier_1):
    def loss_of(learner, batch):
        states, state = torch.empty(3, 6, 2, device=batch.device), learner.net(batch)
        for at in range(3):
            if batch[0, 1] > 0.99 - at / 50:
                state = state.sin()
            states[at] = state
            state = state * states[at].clone().cos()
            state += learner.net(batch * at)
        return states.square().mean() + state.sum()

    assert_in_graphs(updates(device, loss_of, calls=70, bodies=2))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module(torch, device):
    def prepare(learner):
        learner.scripted = torch.jit.script(learner.net)
        for _ in range(4):  # it tunes its kernels in its first calls
            learner.scripted(learner.batch(0)).sum().backward()

    assert_in_graphs(updates(device, lambda learner, batch: learner.scripted(batch).square().mean(), prepare))


def test_a_detached_view_of_a_weight_gets_a_new_history_in_each_call(torch, device):
    def loss_of(learner, batch):
        row = learner.net[0].weight.detach()[:1]
        scale = batch.sin().mul(2).tanh().cos().sum().item()
        row.add_(learner.net[2].bias[:4], alpha=0.01)
        return row.sin().mul(scale).tanh().cos().square().sum()

    assert any(segment.graphs for segment in segments_of(updates(device, loss_of)))
