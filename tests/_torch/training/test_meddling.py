"""Steps and callers that change things between a forward pass and its backward pass, or lean on what aliases what."""

import itertools
import types

import pytest
import warp as wp
from support import plain, scale, square, twins
from training_support import Learner, function_of, launches_of, records_of

torch = pytest.importorskip("torch")


def run(device, body, use=None, calls=24, bodies=0):
    """``body(world, x)`` is the step, and ``use(step, world, x)`` the caller. Torch's errors count as results."""

    def make():
        learner, kept = Learner(device), []
        a, b = (torch.linspace(low, 2, 4, device=str(device), requires_grad=True) for low in (0.1, 1))
        world = types.SimpleNamespace(a=a, b=b, buffer=torch.ones_like(a), array=wp.zeros(4))

        def call(step, number):
            a.grad = b.grad = None
            kept.append(learner.batch(number))  # so each is at a new address
            try:
                return plain([use(step, world, kept[-1]) if use else step(kept[-1]), a.grad, b.grad])
            except RuntimeError as error:
                return str(error)[:40]

        return lambda x: body(world, x), call, ()

    return twins(make, calls, last=8, bodies=bodies)


def forward(world, x):
    return (x * world.a).sin().mul(world.b).cos().tanh()


def double_in_warp(tensor):
    wp.launch(scale, tensor.numel(), [wp.from_torch(tensor.detach().view(-1)), 2.0])


MEDDLERS = {
    "output in place": lambda world, x, out: out.mul_(2),
    "output through data": lambda world, x, out: out.data.clamp_(0, 0.5),
    "input through data": lambda world, x, out: x.data.mul_(2),
    "input in a kernel": lambda world, x, out: double_in_warp(x),
    "weight with other data": lambda world, x, out: setattr(world.b, "data", world.b.data.flip(0)),
}


@pytest.mark.parametrize("name", MEDDLERS)
def test_the_caller_changes_what_was_saved(torch, device, launches, name):
    def use(step, world, x):
        out = step(x)
        version = out._version
        MEDDLERS[name](world, x, out)
        return version, torch.autograd.grad(out.sum(), (world.a, world.b))

    run(device, forward, use)
    assert launches


def test_the_step_overwrites_a_saved_input_in_a_kernel(torch, device):
    def body(world, x):
        out = forward(world, x)
        double_in_warp(x)
        out.sum().backward()

    assert launches_of(run(device, body))[1] > 0


def test_a_weight_is_frozen_after_the_forward_pass(torch, device):
    def body(world, x):
        out = forward(world, x)
        world.a.requires_grad_(False)
        return out

    def use(step, world, x):
        out = step(x)
        world.a.requires_grad_(True)
        out.sum().backward()

    run(device, body, use)


def test_a_frozen_weight_gets_no_gradient(torch, device):
    def body(world, x):
        world.a.requires_grad = True
        out = forward(world, x)
        world.a.requires_grad = False
        out.sum().backward()

    run(device, body)


def test_the_gradient_of_a_row_of_an_expanded_input(torch, device, launches):
    def use(step, world, x):
        out, row = step(wide := x[:1].expand(6, 4).requires_grad_())
        (out.sum() + row.sum()).backward()
        return wide.grad, row.data_ptr() == wide.data_ptr()

    run(device, lambda world, x: (forward(world, x), x[1]), use)
    assert launches


def test_a_real_view_of_a_complex_output(torch, device, launches):
    def body(world, x):
        return (whole := torch.complex(forward(world, x), x)), torch.view_as_real(whole)

    def use(step, world, x):
        whole, parts = step(x)
        parts.mul_(world.b[0])
        whole.abs().sum().backward()

    run(device, body, use)
    assert launches


def test_batched_gradients(torch, device, launches):
    run(device, forward, lambda step, world, x: torch.autograd.functional.jacobian(step, x, vectorize=True))
    assert launches


@pytest.mark.filterwarnings("ignore:Anomaly", "ignore:Error detected", "ignore::graphcap.GraphcapWarning")
def test_anomaly_detection_finds_a_nan(torch, device):
    def use(step, world, x):
        step(x)
        with torch.autograd.detect_anomaly():
            step(x * 0)

    run(device, lambda world, x: (x * world.a).abs().sqrt().sum().backward(), use, bodies=8)


def test_a_dropped_output_holds_no_graph(torch, device):
    def body(world, x):
        out = forward(world, x)
        (loss := out.square().mean()).backward()
        return loss, out.abs().mean()

    log = []
    assert 1 <= len(records_of(run(device, body, lambda step, world, x: log.append(step(x)[0])))) <= 2


def test_a_function_overwrites_the_term_that_a_leaf_shares(torch, device):
    function = function_of(lambda world, value: value * 1, lambda world, gradient: gradient.mul_(3))
    stage = run(device, lambda world, x: (function.apply(world.a * 1, world) + world.b).mul(x).sin().sum().backward())
    assert launches_of(stage)[1] > 0


def test_a_functions_writes_to_an_older_tensor_are_counted(torch, device):
    function = function_of(lambda world, value: value * world.buffer.add_(1))

    def use(step, world, x):
        return step(x), world.buffer._version

    stage = run(device, lambda world, x: function.apply(forward(world, x), world).sum().backward(), use)
    assert launches_of(stage)[1] > 0


def test_a_function_gives_an_older_array_for_a_gradient(torch, device):
    def backward(world, gradient):
        wp.launch(square, 4, [wp.from_torch(gradient.contiguous()), world.array])
        return wp.to_torch(world.array)

    def use(step, world, x):
        step(x)
        world.array.zero_()

    function = function_of(lambda world, value: value * 1, backward)
    run(device, lambda world, x: function.apply(world.a, world).mul(x).sin().sum().backward(), use)


@pytest.mark.parametrize("callers", [False, True])
def test_a_view_is_used_after_its_sibling_is_written(torch, device, callers, tier_1):
    def body(world, x):
        whole = x * world.a + world.b
        left, right = whole[:, :2], whole[:, 2:]
        left *= 0.5  # so torch makes the other view's node anew, after that of its user
        loss = (left @ right.T).tanh().sum()
        return loss if callers else loss.backward()

    stage = run(device, body, (lambda step, world, x: step(x).backward()) if callers else None)
    assert launches_of(stage)[not callers] > 10


def test_the_hook_of_a_result_that_has_died_gets_the_terms_of_second_order(torch, device, launches):
    calls = itertools.count()

    def use(step, world, x):
        seen, out = [], step(x)
        out.register_hook(lambda gradient: seen.append(gradient.round(decimals=4).tolist()))
        (slope,) = torch.autograd.grad(out.sum(), world.a, create_graph=next(calls) % 24 > 12)
        del out
        if slope.requires_grad:
            torch.autograd.grad(slope.square().sum(), world.b)
        return seen

    run(device, forward, use)
    assert launches


def test_a_function_that_has_saved_nothing_serves_a_second_backward_pass(torch, device, launches):
    function = function_of(lambda world, value: value * 2, lambda world, gradient: gradient * 2)

    def body(world, x):
        (loss := function.apply(world.a + x + x + x, world).sum()).backward()
        return loss

    run(device, body, lambda step, world, x: step(x).backward())
    assert launches


def test_one_of_several_views_may_not_be_changed_in_place(torch, device, launches):
    run(device, lambda world, x: forward(world, x).unbind(1)[0], lambda step, world, x: step(x).mul_(2))
    assert launches


def test_the_leaves_before_an_overwritten_tensor_have_their_gradients(torch, device, launches):
    def use(step, world, x):
        out = step(x)
        x.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()

    run(device, forward, use)
    assert launches
