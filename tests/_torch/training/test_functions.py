"""Gradients through Python that torch calls: an ``autograd.Function``, a custom op, and Warp's tape in them."""

import gc
import types
import weakref

import pytest
import warp as wp
from support import plain, segments_of, square, twins
from training_support import Learner, assert_in_graphs, function_of, launches_of, learners, records_of

import graphcap

torch = pytest.importorskip("torch")


@wp.kernel
def spring(
    x: wp.array(dtype=float),
    force: wp.array(dtype=float),
    rest: wp.array(dtype=float),
    dt: float,
    out: wp.array(dtype=float),
):
    i = wp.tid()
    out[i] = x[i] + dt * (force[i] - wp.sin(x[i] - rest[i]))


class Simulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, force, world):
        ctx.tape, ctx.states = wp.Tape(), [wp.clone(wp.from_torch(x.detach()), requires_grad=True)]
        ctx.force = wp.from_torch(force.detach().contiguous(), requires_grad=True)
        with ctx.tape:
            for _ in range(3):
                ctx.states.append(wp.zeros(len(x), requires_grad=True))
                wp.launch(spring, len(x), [ctx.states[-2], ctx.force, world.rest, world.dt], [ctx.states[-1]])
        return wp.to_torch(ctx.states[-1], requires_grad=False)

    @staticmethod
    def backward(ctx, gradient):
        ctx.tape.backward(grads={ctx.states[-1]: wp.from_torch(gradient.contiguous())})
        return wp.to_torch(ctx.states[0].grad), wp.to_torch(ctx.force.grad), None


def rollout(learner, world, batch):
    state = batch[:, 0].clone()
    for _ in range(3):
        state = Simulate.apply(state, learner.net(batch * state[:, None])[:, 0], world)
    return state


def simulations(device, body, change=None, calls=40, **options):
    """``body(learner, world, batch)`` gives the loss, and ``change(world, number)`` comes before each call."""

    def make():
        learner, world = Learner(device), types.SimpleNamespace(rest=wp.ones(6), dt=0.1, calls=0, log=[])
        world.gain, world.flag = torch.ones(2, device=str(device)), torch.zeros((), device=str(device))

        def step(batch):
            learner.optimiser.zero_grad()
            (loss := body(learner, world, batch)).backward()
            learner.optimiser.step()
            return loss

        def call(step, number):
            change and change(world, number)
            return step(learner.batch(number)), plain(learner.tolist())

        return step, call, world

    return twins(make, calls, **{"last": 8} | options)


def simulated_loss(learner, world, batch):
    return rollout(learner, world, batch).square().sum()


def test_a_tape_in_a_function(torch, device):
    stage = assert_in_graphs(simulations(device, simulated_loss))
    records = list(map(weakref.ref, records_of(stage)))
    graphcap.invalidate(stage)
    gc.collect()
    assert [record() for record in records] == [None]


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
@pytest.mark.parametrize("name", ["dt", "rest", "contents"])
def test_what_a_function_reads_is_guarded(torch, device, name):
    def change(world, number):
        if number == 15 and name == "contents":
            world.rest.fill_(2.0)
        elif number == 15:
            setattr(world, name, 0.2 if name == "dt" else wp.zeros(6))

    assert_in_graphs(simulations(device, simulated_loss, change))


def test_a_read_back_before_the_backward_pass(torch, device):
    def body(learner, world, batch):
        loss = simulated_loss(learner, world, batch)
        return loss * 2 if world.flag.item() else loss

    simulations(device, body, lambda world, number: world.flag.fill_(number > 12 and number % 3 == 0))


def test_the_caller_runs_the_backward_pass(torch, device):
    def make():
        learner, world = Learner(device), types.SimpleNamespace(rest=wp.ones(6), dt=0.1)

        def call(step, number):
            learner.optimiser.zero_grad()
            (step(learner.batch(number)) * step(learner.batch(-number))).sum().backward()
            learner.optimiser.step()
            return plain(learner.tolist())

        return lambda batch: rollout(learner, world, batch), call, ()

    twins(make, 20, last=8)


class Scale(torch.autograd.Function):
    """Its backward pass reads an older tensor, and it has outputs that get no gradient."""

    @staticmethod
    def forward(value, world, fills=True):
        return value * 2, value.sin(), value > 0, 3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.world = inputs[1]
        if not inputs[2]:
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, first, second, *_):
        other = 7 if second is None else second * ctx.saved_tensors[0].cos()
        return first * ctx.world.gain + other, None, None


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
@pytest.mark.parametrize("fills", [True, False])
def test_missing_gradients_and_a_tensor_that_only_the_backward_pass_reads(torch, device, fills):
    def change(world, number):
        world.gain = world.gain + 1 if number == 15 else world.gain.add_(0.1)

    stage = simulations(
        device, lambda learner, world, batch: Scale.apply(learner.net(batch), world, fills)[0].sum(), change
    )
    assert_in_graphs(stage)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.slope = value.cos()
        return (value > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


def spiking(device, after, calls=30):
    """The loss uses the potentials alone, so no backward pass runs the last function."""

    def make():
        learner, kept = Learner(device), []

        def step(batch):
            learner.optimiser.zero_grad()
            potential = learner.net[2:](Spike.apply(learner.net[0](batch)))
            spikes = Spike.apply(potential)
            potential.square().mean().backward()
            learner.optimiser.step()
            return potential, spikes

        def call(step, number):
            kept[:] = [*kept[-1:], step(learner.batch(number))]
            return plain(after(kept, number)), plain(learner.tolist())

        return step, call, ()

    return twins(make, calls, last=8)


def test_a_function_that_the_loss_has_not_used(torch, device):
    assert_in_graphs(spiking(device, lambda kept, number: kept.pop()[1].detach()))


@pytest.mark.parametrize("age", [0, 1])
def test_the_caller_differentiates_a_function_that_the_loss_has_not_used(torch, device, age):
    def after(kept, number):
        if number < 14 or len(kept) <= age:
            return kept.pop()[1].detach() if number < 14 else None
        potential, spikes = kept.pop(0)
        return torch.autograd.grad(spikes.sum(), potential)

    spiking(device, after)


@pytest.mark.parametrize("last", [Spike.apply, torch.sin, torch.neg], ids=["function", "saves", "saves nothing"])
def test_the_caller_takes_second_derivatives_of_a_result_that_the_loss_has_not_used(torch, device, last):
    def make():
        learner = Learner(device)

        def step(batch):
            learner.optimiser.zero_grad()
            potential = learner.net(batch)
            spikes = last(potential)
            potential.square().mean().backward()
            learner.optimiser.step()
            return potential, spikes

        def call(step, number):
            potential, spikes = step(learner.batch(number))
            if number < 14:
                return None
            (slope,) = torch.autograd.grad(spikes.square().sum(), potential, create_graph=True)
            return plain([slope, torch.autograd.grad(slope.square().sum(), potential)])

        return step, call, ()

    twins(make, 20, last=6, bodies=5)


def counts(world, value):
    world.calls += 1
    return value * 1


def logs(world, value):
    world.log.append(1)
    return value * 1


def by_calls(world, value):
    return value * world.calls


@pytest.mark.parametrize(
    ("forward", "backward", "reason"),
    [
        (counts, None, "in Function changes an older object"),
        (logs, None, "in Function changes an older object"),
        (None, counts, "in backward changes an older object"),
        (by_calls, None, "in Function reads something that the step has changed"),
        (None, by_calls, "in backward reads something that the step has changed"),
        (lambda world, value: value * value.sum().item(), None, "item"),
    ],
)
def test_python_that_a_replay_could_not_repeat(torch, device, forward, backward, reason):
    function = function_of(*(part or (lambda world, value: value * 1) for part in (forward, backward)))

    def body(learner, world, batch):
        if by_calls in (forward, backward):
            world.calls = 1 + world.calls % 2
        return function.apply(learner.net(batch), world).square().sum()

    with pytest.warns(graphcap.FallbackWarning, match=rf"{reason}.*test_functions.py:\d+"):
        simulations(device, body, calls=16, bodies=8)


def test_a_function_that_follows_torchs_stream(torch, device):
    def squares(world, value):
        out = torch.empty_like(value)
        with wp.ScopedStream(wp.stream_from_torch(value.device) if value.is_cuda else None):
            wp.launch(square, value.numel(), [wp.from_torch(value.detach().view(-1))], [wp.from_torch(out.view(-1))])
        return out

    function = function_of(squares, lambda world, gradient: squares(world, gradient.contiguous()))
    assert_in_graphs(simulations(device, lambda learner, world, batch: function.apply(learner.net(batch), world).sum()))


def test_a_draw_on_the_host_is_made_each_time(torch, device):
    function = function_of(lambda world, value: value * torch.rand((), device="cpu"))
    simulations(device, lambda learner, world, batch: function.apply(learner.net(batch), world).square().sum())


def test_batches_that_a_tape_only_reads_share_one_graph(torch, device):
    controller = pytest.importorskip("learners").Controller(str(device))
    stage = graphcap.captured(controller.update, strict=True)  # which waives the ledger
    for batch in [controller.batch(8, str(device)) for _ in range(5)] * 5:
        stage(*batch)
    assert {len(segment.graphs) for segment in segments_of(stage)} == {1}


def test_a_kernel_writes_the_steps_argument(torch, device):
    class Squares(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, batch):
            flat = wp.from_torch(batch.view(-1))
            wp.launch(square, flat.size, [flat, flat])
            return value + batch[:, :2]

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    def make():
        learner = Learner(device)

        def step(batch):
            learner.optimiser.zero_grad()
            Squares.apply(learner.net(batch * 1), batch).square().sum().backward()
            learner.optimiser.step()

        def call(step, number):
            step(batch := learner.batch(number))
            return batch, plain(learner.tolist())

        return step, call, ()

    twins(make, 30, last=8)


@torch.library.custom_op("graphcap_tests::square", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    wp.launch(square, len(x), [wp.from_torch(x, requires_grad=False)], [wp.from_torch(out, requires_grad=False)])
    return out


@torch.library.custom_op("graphcap_tests::square_backward", mutates_args=())
def squared_backward(x: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    term, arrays = torch.zeros_like(x), [wp.from_torch(t, requires_grad=False) for t in (x, gradient.contiguous())]
    adjoints = {"adj_inputs": [wp.from_torch(term)], "adj_outputs": arrays[1:]}
    wp.launch(square, len(x), arrays[:1], [wp.zeros(len(x))], **adjoints, adjoint=True)
    return term


squared.register_autograd(
    lambda ctx, gradient: squared_backward(*ctx.saved_tensors, gradient.clone()),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize("op", [squared, torch.ops.graphcap_tests.square], ids=["object", "namespace"])
def test_a_kernel_as_a_custom_op(torch, device, op):
    assert_in_graphs(simulations(device, lambda learner, world, batch: op(learner.net(batch).flatten()).sum()))


def test_a_custom_op_without_gradients(torch, device):
    def make():
        learner = Learner(device)
        return learner, lambda batch: squared(batch.flatten().sin()).cos()

    assert launches_of(learners(make, 30, last=8))[0] > 10
