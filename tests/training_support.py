"""A small learner, and its comparison with an undecorated twin."""

import pytest
from support import plain, segments_of, twins

torch = pytest.importorskip("torch")
nn = torch.nn


class Learner:
    def __init__(self, device, optimiser="Adam", net=None, **options):
        self.device, bias = str(device), optimiser != "Muon"
        layers = nn.Linear(4, 8, bias), nn.ELU(), nn.Linear(8, 8, bias), nn.Tanh(), nn.Linear(8, 2, bias)
        self.net = (net or nn.Sequential(*layers)).to(self.device)
        self.optimiser = getattr(torch.optim, optimiser)(self.net.parameters(), **options)

    def batch(self, number):
        return torch.arange(24.0, device=self.device).view(6, 4).mul(number + 1).sin()

    def call(self, step, number):
        return step(self.batch(number))

    def tolist(self):
        """All that a checkpoint holds, with the gradients and the counts of writes."""
        weights = [(p, p.grad, p._version, p.requires_grad) for p in self.net.parameters()]
        return weights, list(self.net.buffers()), self.optimiser.state_dict()

    def update(self, batch):
        self.optimiser.zero_grad()
        loss = self.net(batch).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimiser.step()
        return loss.detach()


def learners(make, calls=60, **options):
    """``make()`` gives a learner, and its step if that is not ``update``. Each result comes with the whole state."""

    def twin():
        made = make()
        learner, step = made if isinstance(made, tuple) else (made, made.update)
        return step, lambda step, number: (learner.call(step, number), plain(learner.tolist())), ()

    return twins(twin, calls, **options)


def steps(body, calls=60, learner=Learner, **options):
    """``body(learner, batch)`` is the step."""

    def make():
        made = learner()
        return made, lambda batch: body(made, batch)

    return learners(make, calls, **options)


def records_of(stage):
    graphs = (graph for segment in segments_of(stage) for graph in segment.graphs.values())
    return [graph.record for graph in graphs if hasattr(graph, "record")]


def launches_of(stage):
    """Of forward graphs, and of those backward passes that are in graphs of the stage's."""
    graphs = [graph for segment in segments_of(stage) for graph in segment.graphs.values() if hasattr(graph, "record")]
    whole = (graph for graph in graphs if graph.backwards.passes)
    return sum(graph.record.launches for graph in graphs), sum(graph.record.launches for graph in whole)


def assert_in_graphs(stage):
    """The stage's own backward passes are, and so the forward passes before them."""
    assert launches_of(stage)[1] >= 10, launches_of(stage)
    return stage


def assert_callers_backward_in_graphs(stage):
    assert any(other.graphs for segment in segments_of(stage) for other in segment.family()[1:])
    return stage


def function_of(forward, backward=lambda world, gradient: gradient):
    """An ``autograd.Function`` of a tensor and of a world, which both of these are given."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, world):
            ctx.world = world
            return forward(world, value)

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx.world, gradient), None

    return Function
