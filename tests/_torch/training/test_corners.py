"""Rare ways to reach into a forward pass, its backward pass or what lies between them."""

import functools
import weakref

import pytest
from support import first_difference, plain

import graphcap

LATE = 18


@pytest.fixture
def compare(torch, device, launches):
    """``body(net, x)`` is the step. ``use(step, net, x)`` calls it from call ``late`` on, after plain training."""

    def compare(body, use, late=LATE, calls=26, has_graphs=True):
        nn, outcomes = torch.nn, []
        for decorate in (lambda step: step, graphcap.captured):
            torch.manual_seed(0)
            net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 4))
            net.register_buffer("total", torch.zeros(()))
            net.to(str(device))
            step, seen = decorate(lambda x, net=net: body(net, x)), []
            for number in range(calls):
                net.zero_grad()
                x = torch.arange(24.0, device=str(device)).view(6, 4).mul(number + 1).sin().requires_grad_()
                try:
                    result = use(step, net, x) if number >= late else step(x * 1).sum().backward()
                except (RuntimeError, AttributeError, ZeroDivisionError) as error:
                    result = type(error).__name__, str(error)
                seen.append(plain([result, x.grad, net.total, [p.grad for p in net.parameters()]]))
            outcomes.append(seen)
        for number, (theirs, ours) in enumerate(zip(*outcomes, strict=True)):
            assert ours == theirs, f"call {number}: {first_difference(ours, theirs)}"
        assert bool(launches) == has_graphs

    return compare


def forward(net, x):
    return net(x)


# The self-check


@pytest.mark.parametrize("saves", [False, True])
def test_a_backward_function_writes_its_operand_once(torch, compare, saves):
    class Meter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, total):
            if saves:
                ctx.save_for_backward(total)
            else:
                ctx.total = total
            return value * 1

        @staticmethod
        def backward(ctx, gradient):
            (ctx.saved_tensors[0].data if saves else ctx.total).add_(gradient.sum())
            return gradient, None

    compare(
        lambda net, x: Meter.apply(net(x), net.total).square().sum().backward(),
        lambda step, net, x: step(x.detach()),
        late=0,
    )


def test_a_backward_function_writes_an_argument_that_moves(torch, compare):
    class Tap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, out):
            ctx.out = out
            return value * 1

        @staticmethod
        def backward(ctx, gradient):
            ctx.out.copy_(gradient)
            return gradient, None

    kept = []

    def use(step, net, x):
        kept.append(out := x.detach().clone())
        step(out)
        return out

    compare(lambda net, out: Tap.apply(net(out + 1), out).square().sum().backward(), use, late=0, has_graphs=False)


def test_an_input_is_written_through_data_after_a_read_on_the_host(compare):
    def body(net, x):
        loss = net(x).sum()
        number = loss.item()
        x.data.mul_(2)
        loss.backward()
        return number

    def use(step, net, x):  # two buffers take turns
        buffers = vars(net).setdefault("pair", [x.detach().clone(), x.detach().clone()])
        buffers.reverse()
        return step(buffers[0].copy_(x.detach()))

    compare(body, use, late=0)


# Autocast's cache


def test_a_weight_is_written_before_its_first_cast(torch, device, compare):
    def body(net, x):
        net[0].weight.mul_(0.9)
        return net(x)

    def use(step, net, x):
        with torch.autocast(torch.device(str(device)).type), torch.no_grad():
            return step(x.detach())

    compare(body, use, late=0, has_graphs=False)


def test_the_steps_autocast_inside_a_disabled_scope(torch, device, compare):
    autocast = functools.partial(torch.autocast, kind := torch.device(str(device)).type)

    def body(net, x):
        with torch.autocast(kind):
            return net(x)

    def use(step, net, x):
        with autocast(enabled=False), torch.no_grad():
            first = step(x.detach())
            net[0].weight.mul_(0.9)
            return first, step(x.detach())

    compare(body, use, late=0, has_graphs=False)


# Other ``data`` between the two passes


def test_a_weight_gets_other_data_before_the_backward_pass(compare):
    def use(step, net, x):
        y = step(x * 1)
        net[2].weight.data = net[2].weight.data * 0.9
        y.sum().backward()

    compare(forward, use, late=0)


@pytest.mark.parametrize("change", [lambda data: data * 2, lambda data: data.new_empty(0)], ids=["other", "empty"])
def test_a_sliced_input_gets_other_data_before_the_backward_pass(compare, change):
    def use(step, net, x):
        y = step(h := x * 1)
        h.data = change(h.data)
        y.sum().backward()

    compare(lambda net, x: net(x[1:]), use)


def test_a_rebuilt_result_gets_other_data_before_the_backward_pass(compare):
    def body(net, x):
        h = net[:2](x)
        return h, net[2:](h)

    def use(step, net, x):
        h, y = step(x.detach())
        h.data = h.data * 2
        y.sum().backward()

    compare(body, use, late=0)


# Second derivatives


@pytest.mark.parametrize("written", ["output", "input", "bias"])
def test_create_graph_after_a_write_to_what_eager_has_not_saved(torch, compare, written):
    def use(step, net, x):
        y = step(h := x * 1)
        with torch.no_grad():
            {"output": y, "input": h, "bias": net[4].bias}[written].add_(1)
        return torch.autograd.grad(y.sum(), x, create_graph=True)

    compare(lambda net, x: net(x + 1), use)


def test_a_gradient_penalty_has_eagers_bits(torch, compare):
    def use(step, net, x):
        y = step(x * 1)
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        (gradient.square().sum() + y.sum()).backward()

    compare(forward, use, late=0, has_graphs=False)


def test_weights_that_are_frozen_while_a_gradient_is_taken(torch, compare):
    def use(step, net, x):
        y = step(x * 1)
        net.requires_grad_(False)
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        net.requires_grad_(True)
        gradient.square().sum().backward()
        return [p.grad is None for p in net.parameters()]

    compare(forward, use)


# Hooks that are added between the two passes


def test_the_order_of_late_hooks_on_leaves(compare):
    def use(step, net, x):
        y, log = step(x * 1), []
        handles = [p.register_hook(lambda _, name=name: log.append(name)) for name, p in net.named_parameters()]
        y.sum().backward()
        for handle in handles:
            handle.remove()
        return log

    compare(forward, use, late=0, has_graphs=False)


def test_a_late_hook_writes_a_weight_that_is_yet_to_be_read(compare):
    def use(step, net, x):
        def shrink(_):
            net[2].weight.data.mul_(0.5)

        y = step(x * 1)
        with net[4].bias.register_post_accumulate_grad_hook(shrink):
            y.sum().backward()

    compare(forward, use, late=0, has_graphs=False)


def test_a_late_hook_raises(compare):
    def use(step, net, x):
        y = step(x * 1)
        with net[2].bias.register_hook(lambda _: 1 / 0):
            y.sum().backward()

    compare(forward, use, late=0, has_graphs=False)


def test_a_hook_on_the_results_node(compare):
    def use(step, net, x):
        y, log = step(x * 1), []
        y.grad_fn.register_hook(lambda made, _: log.append([term.shape for term in made]))
        y.sum().backward()
        return log

    compare(forward, use, late=0, has_graphs=False)


# Results that are views


def test_a_hook_on_a_view_that_is_then_written(compare):
    def use(step, net, x):
        y = step(x * 1)
        y.register_hook(lambda gradient: gradient * 3)
        y.mul_(2).sum().backward()

    compare(lambda net, x: net(x)[1:], use)


def test_a_column_of_an_expanded_result_is_written(compare):
    def use(step, net, x):
        y = step(x * 1)
        y[:, 0].mul_(2)
        y.square().sum().backward()

    compare(lambda net, x: net(x).sum(1, keepdim=True).expand(6, 4), use)


def test_a_view_has_a_base(compare):
    compare(lambda net, x: net(x)[1:], lambda step, net, x: step(x * 1)._base is None)


# Memory, messages and small things


@pytest.mark.parametrize("which", ["input", "output"])
def test_what_eager_does_not_save_is_freed_before_the_backward_pass(compare, which):
    def use(step, net, x):
        y = step(h := x * 1)
        loss, storage = y.sum(), weakref.ref((h if which == "input" else y).untyped_storage())
        del y, h
        is_freed = storage() is None
        loss.backward()
        return is_freed

    compare(lambda net, x: net(x + 1), use)


def test_the_message_for_a_second_backward_pass(compare):
    def use(step, net, x):
        y = step(x * 1)
        y.sum().backward()
        y.sum().backward()

    compare(forward, use)


def test_the_version_of_a_gradient(compare):
    compare(forward, lambda step, net, x: (step(x * 1).sum().backward(), [p.grad._version for p in net.parameters()]))


def test_a_reshaped_result_keeps_its_graphs(compare, launches):
    def use(step, net, x):
        y = step(x * 1)
        y.register_hook(lambda gradient: gradient * 3)
        y.mul_(2).square().sum().backward()
        return y, y._base

    compare(lambda net, x: net(x.view(2, 3, 4)), use)
    assert len(launches) > 30
