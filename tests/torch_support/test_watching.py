"""Torch's own Python, under the watcher. On CUDA these steps replay only if it finds nothing to object to."""

import pytest

from graphcap._observe import watcher as watching
from graphcap._observe.guards import build_guard

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def watch(monkeypatch, step, *args):
    hazards = []
    monkeypatch.setattr(watching, "needs_python", lambda what, severity=None: hazards.append(what))
    monkeypatch.setattr(watching, "needs_host", hazards.append)
    step(*args)
    watcher = watching.Watcher()
    watcher.run(step, args, {})
    return hazards, build_guard(watcher.inputs.scope, watcher.inputs.checks, (), set())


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

    hazards, guard = watch(monkeypatch, step, x)
    assert hazards == []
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
    hazards, guard = watch(monkeypatch, step, x)
    assert hazards == []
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
def test_what_bypasses_the_dispatcher_is_a_hazard(monkeypatch, act):
    assert watch(monkeypatch, act, torch.ones(()))[0]
