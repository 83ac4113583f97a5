"""Generated models and updates, with read-backs and rare branches anywhere, beside an undecorated twin."""

import collections
import os
import warnings
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st
from support import plain
from training_support import launches_of

import graphcap

torch = pytest.importorskip("torch")
nn = torch.nn

LINES = """
{a} = s.layers[{n}]({b})
{a} = s.layers[{n}]({b}).tanh()
{a} = torch.relu_(s.layers[{n}]({b}))
{a} = s.norm({b})
{a} = s.statistics({b})
{a} = torch.nn.functional.dropout({b}, 0.2)
{a} = s.cell({a}, {b})
{a} = ({a} * {b}).sin() + s.scale
{a} = {a} + {b}.detach()
{a} = {b}.softmax(1) * s.scale.exp()
{a} = torch.cat([{a}[:, :2], {b}[:, 2:]], 1)
{a} = torch.stack({b}.unbind(1)[::-1], 1)
{a} = {a} - {b}.mean(0)
{a} = ({a}.double() * {b}).float().clamp(-2, 2)
{a} = torch.where({a} > 0, {b}, s.scale)
{a} = {b} + 1; {a}[:, 1] = {b}[:, 0] * 2
{a} = torch.distributions.Normal({a}, s.scale.exp(), validate_args=True).log_prob({b}).tanh()
{a} = {a} * s.calls if switch == {n} else {a}
s.seen = {b}.sum().item()
s.kept = {b}.detach()
s.kept = {b}.mean()
with torch.no_grad(): s.running.lerp_({b}.mean(0), 0.1)
if s.switch.item() == {n}: {a} = s.layers[{n}]({b}).cos()
if s.switch.item() == {n}: {b}.square().sum().backward(retain_graph=True) if {b}.requires_grad else None
if s.switch.item() == {n}: raise ValueError
""".strip().splitlines()
UPDATE = "loss.backward(); nn.utils.clip_grad_norm_(s.weights, 0.5); s.optimiser.step(); s.optimiser.zero_grad({}); "
ENDS = [UPDATE.format(True) + "return loss", UPDATE.format(False) + "return x.detach()", "return loss, x, y"]
NAMES = st.sampled_from("xyz")
PROGRAMS = st.tuples(
    st.lists(
        st.builds(str.format, st.sampled_from(LINES), a=NAMES, b=NAMES, n=st.integers(0, 2)), min_size=3, max_size=10
    ),
    st.sampled_from(ENDS),
    st.sampled_from(["Adam", "SGD", "RMSprop"]),
)


def history(source, optimiser, decorate, device):
    torch.manual_seed(0)
    parts = {"layers": nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), "cell": nn.GRUCell(4, 4)}
    model = nn.ModuleDict(parts | {"norm": nn.LayerNorm(4), "statistics": nn.BatchNorm1d(4)}).to(device)
    s = SimpleNamespace(**model, scale=torch.zeros(4, device=device, requires_grad=True), calls=2, kept=None, seen=0.0)
    s.running, s.switch = torch.zeros(4, device=device), torch.zeros((), device=device)
    s.weights = [*model.parameters(), s.scale]
    s.optimiser = getattr(torch.optim, optimiser)(s.weights, 0.01)
    exec(source, scope := {"torch": torch, "nn": nn})
    step, results, outstanding = decorate(scope["step"]), [], []
    for number in range(48):
        s.switch.fill_(number % 4 if number > 14 and number % 5 < 2 else 3)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = step(s, torch.randn(6, 4, device=device), 3)
        except ValueError:
            result = None
        outstanding += [result[0] + result[1].sum()] if type(result) is tuple else []
        if len(outstanding) == 2:
            (outstanding.pop() * outstanding.pop()).backward()
            s.optimiser.step()
            s.optimiser.zero_grad()
        state = [(weight, weight.grad, weight._version) for weight in s.weights], s.optimiser.state_dict()
        results.append((result, s.kept, plain([state, list(model.buffers()), s.running, s.seen])))
    return plain(results), step


def test_training_equals_eager(torch, device):
    served = collections.Counter()

    @settings(max_examples=int(os.environ.get("GRAPHCAP_EXAMPLES", 20)), phases=[Phase.generate])
    @given(PROGRAMS)
    def check(program):
        lines, end, optimiser = program
        lines = ["x, y, z = s.layers[0](batch), batch, batch.cos()", *lines, "loss = (x * y + z + s.scale).mean()", end]
        note(source := "def step(s, batch, switch):\n" + "".join(f" {line}\n" for line in lines))
        expected, _ = history(source, optimiser, lambda step: step, str(device))
        seen, step = history(source, optimiser, graphcap.captured, str(device))
        for number, (ours, theirs) in enumerate(zip(seen, expected, strict=True)):
            assert ours == theirs, f"call {number}"
        served.update(calls=graphcap.stats(step).calls, launches=launches_of(step)[0])

    check()
    assert served["launches"] > 0.4 * served["calls"], served
