"""Sizes that vary between calls are variables of one plan."""

import contextlib

import pytest
import support
import warp as wp
from support import plain, segments_of
from training_support import Learner

import graphcap
from graphcap._report.stats import select

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]
LENGTHS = [3 + number * 5 % 7 for number in range(42)]


def rows(length, device, width=4):
    return torch.arange(length * width, device=str(device)).view(length, width).add(length).sin()


def compare(make, device, lengths=LENGTHS, *, captures, verified=False):
    """``make()`` gives a step, and a function that calls it on a batch. Return the stage."""
    found = []
    for decorate in (lambda step: step, graphcap.captured):
        torch.manual_seed(0)
        step, call = make()
        step = decorate(step)
        with graphcap.verify() if verified else contextlib.nullcontext():
            found.append(plain([call(step, rows(length, device)) for length in lengths]))
    assert found[0] == found[1]
    counts = graphcap.stats(step)
    assert counts.captures <= captures, graphcap.explain(step)
    assert counts.replays >= len(lengths) - captures - 1, graphcap.explain(step)
    return step


def directly(step, batch):
    return step(batch)


def busy(x):
    return (x.sin() * 2 + 1).tanh().cos()


BODIES = {
    "pointwise": busy,
    "a reduction": lambda x: busy(busy(x).sum(0)),
    "the shape": lambda x: (busy(x).view(x.shape[0], 2, x.shape[1] // 2), x.shape, x.size(0), len(x), x.ndim),
    "a size as a number": lambda x: busy(x) / len(x) + x.numel(),
    "a size that makes a tensor": lambda x: busy(x)[:, :1] + torch.arange(x.size(0), device=x.device),
    "the last row": lambda x: busy(busy(x)[-1]),
    "a view of the input": lambda x: (busy(x), x[1:], x.t().contiguous(), x.contiguous()),
    "a write to the input": lambda x: x.mul_(2).add_(busy(x)),
    "a draw": lambda x: busy(x) + torch.rand_like(x),
    "a read-back": lambda x: busy(x) * busy(x).sum().item(),
    "a dict of them": lambda x: dict({"a": busy(x), "b": x}.items()),
}


@pytest.mark.parametrize("verified", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_one_more_trace_serves_all_sizes(device, launches, name, verified):
    compare(lambda: (BODIES[name], directly), device, captures=2, verified=verified)
    assert len(launches) >= 10 or verified


SURPRISES = {
    "a slice that stops growing": lambda x: busy(busy(x)[:7].sum(1)[:6]),
    "a size that is rounded": lambda x: busy(x.new_ones(len(x) // 9 + 2)).cumsum(0) * x.sum(),
    "its shape is read": lambda x: x.new_ones(busy(x)[:8].repeat(2, 1)[:10].shape).sum() + busy(x),
    "a rank that changes": lambda x: busy(x)[8:9].squeeze(0).dim() + busy(x),
    "a branch": lambda x: busy(x) if len(x) % 3 else busy(-x).flip(0),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_a_size_that_stayed_the_same_at_first_may_still_vary(device, launches, name):
    lengths = [7, 7, 8, 7, 8, 7, 8, 7, 8, *LENGTHS]
    compare(lambda: (SURPRISES[name], directly), device, lengths, captures=4)
    assert len(launches) >= 10


def test_the_sizes_zero_and_one_have_plans_of_their_own(device):
    compare(lambda: (lambda x: busy(x).squeeze(), directly), device, [4, 4, 5, 1, 0, 6, 1, 0, 2, 3, 1], captures=4)


def test_a_second_dimension_and_other_strides_become_free_too(device):
    def call(step, x):
        return step(x[:, : 2 + len(x) % 3] if len(x) > 5 else x)

    compare(lambda: (busy, call), device, [3, 3, 4, 5, *LENGTHS], captures=3)


class Decoder:
    def __init__(self, device):
        self.layers = nn.ModuleList(nn.Linear(4, 12) for _ in range(3)).to(str(device)).requires_grad_(False)
        self.keys = [rows(2, device)] * 3
        self.values = [rows(2, device).cos() for _ in range(3)]

    def step(self, x):
        for at, layer in enumerate(self.layers):
            query, key, value = layer(busy(busy(x))).chunk(3, 1)
            self.keys[at], self.values[at] = torch.cat([self.keys[at], key]), torch.cat([self.values[at], value])
            x = x + (query @ self.keys[at].t()).softmax(1) @ self.values[at]
        return busy(busy(x))


def test_around_a_growing_cache_each_layer_is_one_graph_for_all_sizes(device, launches):
    def make():
        decoder = Decoder(device)
        return decoder.step, lambda step, x: (step(x[:1]), decoder.keys[:], decoder.values[:])

    step = compare(make, device, [2] * 30, captures=2)
    assert [len(segment.graphs) for segment in segments_of(step) if segment.graphs] == [1] * 4
    assert len(launches) >= 4 * 20


@pytest.mark.parametrize("casts", [False, True])
def test_an_update_has_graphs_for_each_size_that_comes_back(device, launches, casts):
    def make():
        learner = Learner(device)

        def update(x):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=casts):
                loss = learner.net(x).square().sum() / len(x)
            learner.optimiser.zero_grad()
            loss.backward()
            learner.optimiser.step()
            return loss.detach()

        return update, lambda step, x: (step(x), plain(learner.tolist()))

    compare(make, device, captures=2)
    assert sum(facts.differentiates for facts in launches) >= 14


@pytest.mark.parametrize("is_a_leaf", [False, True])
def test_the_caller_differentiates_through_any_size(device, launches, is_a_leaf):
    def make():
        learner = Learner(device)

        def call(step, x):
            result = step(x.requires_grad_() if is_a_leaf else x.requires_grad_() * 2)
            result.square().sum().backward()
            return result, x.grad, plain(learner.tolist())

        return lambda x: busy(learner.net(x)), call

    compare(make, device, captures=2)
    assert len(launches) >= 14


def test_a_usual_size_keeps_its_own_plan(device):
    step = compare(lambda: (busy, directly), device, ([8] * 9 + [5]) * 4, captures=2)
    (cache,) = select(step)[0].caches
    assert [state.hits for state in cache.states.all()] == [34, 3]


def test_only_the_calls_that_need_fixed_sizes_have_them(device):
    def step(x):
        return torch.func.vmap(busy)(x) if step.is_special else busy(x)

    def call(stage, x):
        step.is_special = len(x) > 7
        return stage(x)

    compare(lambda: (step, call), device, captures=6)


def test_a_few_sizes_that_are_given_to_warp_have_a_graph_each(device):
    def step(x):
        y = busy(x).flatten()
        wp.launch(support.add, len(y), [wp.from_torch(y), 1.0])
        return busy(y)

    assert graphcap.stats(compare(lambda: (step, directly), device, [3, 5] * 15, captures=2)).graphs == 2
    compare(lambda: (step, directly), device, captures=5)


def test_explain_names_the_dimension_and_the_line_that_needs_it_fixed(device):
    step = graphcap.captured(lambda batch: torch.func.vmap(busy)(batch))
    for length in (4, 4, 5, 6, 6):
        step(rows(length, device))
    assert "dimension 0 of batch was 4 and is 5" in (text := str(graphcap.explain(step)))
    assert "[varying-size] a line needs tensors of a fixed size" in text


@pytest.mark.parametrize("twice", [False, True])
def test_the_results_of_autograd_grad_are_handed_over(device, launches, twice):
    def make():
        weight = rows(1, device).requires_grad_()

        def step(x):
            (slope,) = torch.autograd.grad(busy(busy(x * weight).mean(0)).sum(), x, create_graph=twice)
            if twice:
                slope.square().sum().backward()
            return slope.detach()

        return step, lambda stage, x: (stage(x.requires_grad_()), plain(weight.grad))

    compare(make, device, [5, 5, *[6, 7] * 8], captures=2)
    assert any(facts.differentiates for facts in launches)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_call_may_resize_its_output_only_for_other_sizes_than_the_traced_one(device):
    def step(x):
        out = torch.zeros(6, 4, device=x.device)
        torch.add(busy(x), 1, out=out)
        return busy(out), out.shape

    stage = graphcap.captured(step)
    for length in [5, 5, *[6] * 6, *[6, 7] * 3]:
        assert plain(stage(rows(length, device))) == plain(step(rows(length, device)))
    assert graphcap.stats(stage).replays >= 4


@pytest.mark.parametrize("lengths", [[5] * 14, LENGTHS], ids=["fixed", "varying"])
def test_a_view_of_an_input_that_lies_in_a_buffer_has_that_input_for_its_base(device, launches, lengths):
    def call(stage, x):
        _, row, shape = stage(x)
        row.add_(1)
        return shape, row._base is x, x._version

    def step(x):
        y, row = busy(x), x[-1]
        return y, row, row._base.shape

    compare(lambda: (step, call), device, lengths, captures=2)
    assert len(launches) >= 8


class Scaled(torch.autograd.Function):
    """This is a closed function, which runs untraced once its input varies in size."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(weight)
        return x * weight * x.scale

    @staticmethod
    def backward(context, gradient):
        return None, gradient.sum(0) * context.saved_tensors[0].scale


@pytest.mark.parametrize("tagged", ["nothing", "the input", "a result", "the weight"])
def test_a_closed_function_sees_the_attributes_that_the_step_gives_to_tensors(device, tagged):
    def step(x):
        if tagged in ("the input", "a result"):
            x = busy(x) if tagged == "a result" else x
            x.scale = 2.0
        y = Scaled.apply(x, weight)
        if tagged == "the weight":
            weight.scale = 3.0
        y.sum().backward()
        return y.detach()

    found, weight = [], rows(1, device)[0].clone().requires_grad_()
    for function in (step, stage := graphcap.captured(step)):
        for length in LENGTHS[:16]:
            x = rows(length, device)
            x.scale, weight.scale, weight.grad = 1.0, 1.0, None
            found.append(plain([function(x), weight.grad]))
    assert found[:16] == found[16:]
    assert graphcap.stats(stage).replays >= 5 or tagged != "nothing"


def detached_after(y, weight):
    y.mul_(weight).add_(1)
    return busy(y), y, y.detach()


def both_written(y, weight):
    other = y.detach()
    y.add_(weight)
    other.add_(weight)
    return busy(other), busy(y)


def under_a_view(y, weight):
    row = y[0]
    y.add_(weight)
    return row, busy(y)


def through_a_view(y, weight):
    row, other = y[0], y[1]
    row.add_(weight[0])
    return y, other, busy(row)


def after_detaching(y, weight):
    y = busy(y * weight)
    row = (other := y.detach())[0]
    other.add_(weight)
    return row, y + 0


WRITERS = [detached_after, both_written, under_a_view, through_a_view, after_detaching]


@pytest.mark.parametrize("write", WRITERS)
def test_a_write_in_place_gives_a_history_to_the_same_tensors_as_in_plain_calls(device, launches, write):
    def make():
        weight = rows(1, device).requires_grad_()

        def call(stage, x):
            results = stage(x)
            sum(result.square().sum() for result in results if result.requires_grad).backward()
            return results, [result.requires_grad for result in results], plain(weight.grad)

        return lambda x: write(busy(x), weight), call

    compare(make, device, [4] * 14, captures=1)
    assert len(launches) >= 6


@pytest.mark.parametrize("is_older", [False, True])
def test_a_write_to_what_an_earlier_graph_has_detached_gives_its_source_no_history(device, launches, is_older):
    def make():
        weight, older = rows(1, device).requires_grad_(), rows(4, device)

        def step(x):
            y = busy(x)
            other = (older if is_older else y).detach()
            x.sum().item()
            other.add_(weight)
            return busy(y), busy(other)

        def call(stage, x):
            first, second = stage(x)
            second.sum().backward()
            return first, first.requires_grad, plain(weight.grad)

        return step, call

    compare(make, device, [4] * 14, captures=1)
    assert len(launches) >= 6


def test_a_rerun_scales_a_tensor_as_the_replay_did_before_that_needed_a_gradient(device):
    def make():
        weight = rows(1, device).requires_grad_()

        def step(x):
            y = busy(x)
            z = y * x.sum().item()
            y.add_(weight)
            return z, busy(y) if len(x) > 4 else y

        return step, directly

    compare(make, device, [5, 5, 6, 7, 6, 7, 3, 6, 3], captures=3)
