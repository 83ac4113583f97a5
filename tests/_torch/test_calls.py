"""Torch's own Python, under the tracer. On CUDA these steps replay only if it finds nothing to object to."""

import pytest

from graphcap._guards.guards import build_guard
from graphcap._trace.tracer import Tracer

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def trace(monkeypatch, step, *args):
    causes = []
    for module in ("access", "reads", "operands", "calls", "instructions", "tracer"):
        for name in ("needs_python", "needs_host"):
            monkeypatch.setattr(
                f"graphcap._trace.{module}.{name}", lambda *cause, **_: causes.append(cause), raising=False
            )
    step(*args)
    tracer = Tracer()
    tracer.trace((step, args, {}))
    return causes, build_guard(tracer.inputs.scope, tracer.inputs.checks, (), set())


MODULES = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Dropout(), nn.LayerNorm(8), nn.Tanh(), nn.Flatten()),
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 2, 3), nn.BatchNorm1d(2), nn.ReLU(), nn.MaxPool1d(2), nn.Softmax(-1)),
    "gru": lambda: nn.GRU(4, 4),
    "lstm": lambda: nn.LSTM(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", enabled=False)])
@pytest.mark.parametrize("name", MODULES)
def test_modules_are_guarded_down_to_their_parameters(monkeypatch, name, mode):
    net, x = MODULES[name]().eval(), torch.ones(2, 3, 4)

    def step(x):
        with mode():
            return net(x)

    causes, guard = trace(monkeypatch, step, x)
    assert causes == []
    assert guard.check(step, (x,), {}) == []
    parameter = next(net.parameters())
    parameter.data = parameter.data.clone()
    assert "weight" in guard.about[guard.check(step, (x,), {})[0]].label


def test_tensor_code(monkeypatch):
    sizes = [1, 3]

    @torch.no_grad()
    def step(x):
        a, b = x.split(sizes, dim=-1)
        y = torch.cat([1 - a, b**2, 2 / b], -1).to(torch.float64).clamp(min=0).reshape(len(x), -1)
        y[:, :1] += torch.linalg.norm(y, dim=1, keepdim=True) + F.normalize(y).T.sum() + torch.ops.aten.sin(y).mean()
        normal = torch.distributions.Normal(y, 1.0, validate_args=False)
        return normal.log_prob(normal.sample()), torch.einsum("ij,ij->i", y, y), torch.zeros(x.shape, device=x.device)

    x = torch.ones(2, 4)
    causes, guard = trace(monkeypatch, step, x)
    assert causes == []
    sizes.reverse()
    assert guard.check(step, (x,), {}) != []


@pytest.mark.parametrize(
    "act",
    [
        lambda x: x.item(),
        lambda x: x.numpy(),
        lambda x: torch.manual_seed(0),
        lambda x: x.grad,
        lambda x: torch.tensor([x]),
    ],
)
def test_what_bypasses_the_dispatcher_rules_out_a_replay(monkeypatch, act):
    assert trace(monkeypatch, act, torch.ones(()))[0]
