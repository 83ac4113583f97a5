"""Training where only a GPU can go wrong: its streams, its libraries' own state, and the graphs' memory."""

import gc
import importlib
from unittest import mock

import pytest
from support import first_difference, plain, segments_of

import graphcap

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
Graph = importlib.import_module("graphcap._torch.captured_graph").CapturedGraph


def batch(number, *shape):
    shape = shape or (32, 16)
    return torch.arange(float(torch.Size(shape).numel()), device="cuda").view(shape).mul(number + 1).sin()


def mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.ELU(), nn.Linear(64, 16))


def train(net, x):
    (loss := net(x).float().square().mean()).backward()
    return loss.detach()


def forward(net, x):
    return net(x)


def history(decorate, body, use, make):
    torch.manual_seed(0)
    net, seen = make().cuda(), []
    step = decorate(lambda *args: body(net, *args))
    for number in range(24):
        net.zero_grad()
        result = use(step, net, number)
        torch.cuda.synchronize()
        offset = torch.cuda.default_generators[0].get_offset()
        seen.append(plain([result, [weight.grad for weight in net.parameters()], list(net.buffers()), offset]))
    return seen


def compare(body, use, make=mlp):
    """``body(net, x)`` is the step, and ``use(step, net, number)`` its caller."""
    with mock.patch.object(Graph, "launched", autospec=True, side_effect=Graph.launched) as launched:
        expected, seen = (history(decorate, body, use, make) for decorate in (lambda step: step, graphcap.captured))
    assert seen == expected, first_difference(seen, expected)
    assert launched.called


def attend(net, x):
    q = net(x).view(1, 2, 16, 16)
    return F.scaled_dot_product_attention(q, q.sin(), q.cos(), dropout_p=0.3).tanh()


def test_attentions_seed_with_passes_outstanding(cuda):
    """The seed lies in the graph's memory, and has to move out and in with the lease."""
    compare(attend, lambda step, _, n: sum(step(batch(n + k)).square().sum() for k in range(3)).backward())


def test_attentions_seed_in_rebuilt_nodes(cuda):
    """Rebuilding pairs a seed on the device with one on the host, and draws again."""

    def use(step, net, number):
        a, b = step(batch(number))
        (a.sum() + b.square().sum()).backward()

    compare(lambda net, x: (y := attend(net, x), y.sin()), use)


def test_two_backward_passes_through_cudnns_reserve(cuda):
    """Its backward pass writes the reserve, of which it makes a copy only if the graph is kept."""

    def use(step, net, number):
        a, b = step(batch(number, 4, 2, 16)), step(batch(number + 1, 4, 2, 16))
        a.sum().backward(retain_graph=True)
        (a * b).sum().backward()

    compare(lambda net, x: net(x)[0].tanh().sin().cos() * 2, use, lambda: nn.LSTM(16, 16, 2))


def test_the_forward_pass_on_a_side_stream(cuda):
    side = torch.cuda.Stream()

    def use(step, net, number):
        x = batch(number)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            y = step(x)
        torch.cuda.current_stream().wait_stream(side)
        y.square().sum().backward()

    compare(forward, use)


def test_passes_outstanding_on_two_streams(cuda):
    streams = torch.cuda.Stream(), torch.cuda.Stream()

    def use(step, net, number):
        xs, ys = [batch(number), batch(number + 1)], []
        torch.cuda.synchronize()
        for at, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000 if at == 0 else 1)
                ys.append(step(xs[at]))
        torch.cuda.synchronize()
        (ys[0] * ys[1]).sum().backward()

    compare(forward, use)


def test_graphs_on_two_streams_share_no_memory(cuda, tier_1):
    streams, x = (torch.cuda.Stream(), torch.cuda.Stream()), batch(0)
    step = graphcap.captured(lambda x: x.sin().cos().exp().sqrt().sum().item())
    for stream in streams * 8:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step(x)
    graphs = [graph for segment in segments_of(step) for graph in segment.graphs.values()]
    assert len({graph.results[graph.own[0]].data_ptr() for graph in graphs}) == 2


def test_a_backward_pass_without_a_graph_waits_for_its_seed(cuda):
    """Autocast sends it through the captured nodes, which run on the capture's stream."""

    def use(step, net, number):
        y = step(batch(number))
        y.register_hook(lambda gradient: (torch.cuda._sleep(5_000_000), gradient * 2)[1])
        with torch.autocast("cuda", enabled=number > 14):
            y.square().sum().backward()
        return step(batch(number + 1)).detach()

    compare(forward, use)


def test_terms_from_the_cpu_and_the_gpu(cuda):
    """The engine has two queues, and a node on the CPU lies behind the stage."""

    def use(step, net, number):
        x = batch(number).cpu().requires_grad_()
        step(step(x.cuda()).cpu().sin().cuda()).square().sum().backward()
        return x.grad

    compare(forward, use)


def test_the_layout_of_gradients_for_channels_last(cuda):
    def make():
        net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 4, 1))
        return net.to(memory_format=torch.channels_last)

    def use(step, net, number):
        step(batch(number, 2, 4, 8, 8).contiguous(memory_format=torch.channels_last))
        return [p.grad.stride() for p in net.parameters()]

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        compare(train, use, make)


def test_the_stage_dies_between_the_passes(cuda):
    torch.manual_seed(0)
    net = mlp().cuda()
    step = graphcap.captured(lambda x: net(x))
    for number in range(20):
        step(batch(number)).sum().backward()
    y = step(batch(0))
    del step
    gc.collect()
    other = graphcap.captured(lambda x: net(x * 3).sin())
    for number in range(12):
        other(batch(number)).sum().backward()
        torch.cuda.empty_cache()
    assert graphcap.stats(other).replays >= 8
    ours, theirs = (torch.autograd.grad(item.square().sum(), list(net.parameters())) for item in (y, net(batch(0))))
    assert plain(ours) == plain(theirs)


def test_memory_does_not_grow_with_stages_or_calls(cuda):
    net, marks = mlp().cuda(), []
    for _ in range(6):
        step = graphcap.captured(lambda x: net(x))
        for number in range(20):
            (step(batch(number, 8192, 16)) * step(batch(number + 1, 8192, 16))).sum().backward()
        assert graphcap.stats(step).replays >= 30
        del step
        gc.collect()
        torch.cuda.empty_cache()
        marks.append(torch.cuda.memory_reserved())
    assert marks[-1] <= marks[2] + (4 << 20), marks
