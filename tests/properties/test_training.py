"""Generated models and updates, with read-backs and rare branches anywhere, beside an undecorated twin."""

import collections
import math
import os
import warnings
from types import SimpleNamespace

import pytest
from hypothesis import Phase, given, note, reject, seed, settings
from hypothesis import strategies as st
from support import first_difference, plain

import graphcap

torch = pytest.importorskip("torch")
nn = torch.nn
pytest.importorskip("torch.utils.checkpoint")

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
{a} = {b} * 1; q, k = {a}[:, :2], {a}[:, 2:]; q *= 0.5; {a} = (q @ k.T).tanh()[:, :4] + {a}
{a} = {b}.exp().log1p(); row = {a}[{n}]; {a}.mul_(s.scale + 1); {a} = {a} * row
{a} = {b}.clone(); {a}.t()[{n}].add_({b}[:, 0]); {a}.view(-1)[::2].sigmoid_()
{a} = {b} @ s.layers[{n}].weight + s.layers[{n}]({a})
{a} = s.tied({b}).tanh()
{a} = s.encoder({b}[None])[0]
{a} = nn.functional.scaled_dot_product_attention(*[t.view(1, 1, 6, 4) for t in ({a} + 0, {b} + 0, x + 0)]).view(6, 4)
{a} = s.recurrent({b})[0]
{a} = {a} * s.calls if switch == {n} else {a}
s.seen = {b}.sum().item()
s.kept = {b}.detach()
s.kept = {b}.mean()
with torch.no_grad(): s.running.lerp_({b}.mean(0), 0.1)
if s.switch.item() == {n}: {a} = s.layers[{n}]({b}).cos()
if s.switch.item() == {n}: {b}.square().sum().backward(retain_graph=True) if {b}.requires_grad else None
if s.switch.item() == {n}: raise ValueError
""".strip().splitlines()
RARE_LINES = [
    "",
    "{a} = s.tied({b}); {a}.register_hook(lambda gradient: gradient * 2)",
    "{a} = torch.utils.checkpoint.checkpoint(s.encoder, {b}, use_reentrant=False)",
    "{b} = s.tied({b}); {a} = torch.autograd.grad(s.layers[{n}]({b}).tanh().sum(), {b}, create_graph=True)[0]",
]
"""Each keeps most of a step out of graphs."""
MEDDLERS = [
    "pass",
    "s.scale.register_hook(lambda gradient: gradient + s.calls)",
    "s.tied.bias.register_post_accumulate_grad_hook(lambda bias: s.log.append(bias.grad.tolist()))",
    "s.hooks_results = True",
    "s.penalises = True",
]
"""What the caller starts to do once the graphs are there."""
UPDATE = "loss.backward(); nn.utils.clip_grad_norm_(s.weights, 0.5); s.optimiser.step(); s.optimiser.zero_grad({}); "
ENDS = [UPDATE.format(True) + "return loss", UPDATE.format(False) + "return x.detach()", "return loss, x, y"]
ENDS += ["return (x * y + z + s.scale).tanh(),"]
NAMES = st.sampled_from("xyz")


def lines_of(lines):
    return st.builds(str.format, st.sampled_from(lines), a=NAMES, b=NAMES, n=st.integers(0, 2))


PROGRAMS = st.tuples(
    st.lists(lines_of(LINES), min_size=3, max_size=10),
    lines_of(RARE_LINES[:1] * 8 + RARE_LINES),
    st.sampled_from(ENDS),
    st.sampled_from(MEDDLERS),
    st.sampled_from(["Adam", "SGD", "RMSprop"]),
)


def make_state(optimiser, device):
    parts = {"layers": nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), "cell": nn.GRUCell(4, 4)}
    parts |= {"tied": nn.Linear(4, 4), "encoder": nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)}
    parts |= {"norm": nn.LayerNorm(4), "statistics": nn.BatchNorm1d(4), "recurrent": nn.GRU(4, 4)}
    model = nn.ModuleDict(parts).to(device)
    model["tied"].weight = model["layers"][0].weight
    s = SimpleNamespace(**model, scale=torch.zeros(4, device=device, requires_grad=True), calls=2, kept=None, seen=0.0)
    s.running, s.switch = torch.zeros(4, device=device), torch.zeros((), device=device)
    s.weights, s.buffers, s.log = [*model.parameters(), s.scale], list(model.buffers()), []
    s.optimiser = getattr(torch.optim, optimiser)(s.weights, 0.01)
    s.hooks_results = s.penalises = False
    return s


def finish_update(s, outstanding):
    """The caller's own backward pass, through two calls of the step."""
    if s.hooks_results:
        outstanding[0][0].register_hook(lambda gradient: gradient * 3)
    loss = math.prod(sum(result.sum() for result in results[:2]) for results in outstanding)
    if s.penalises:
        loss = loss + torch.autograd.grad(loss, s.scale, create_graph=True)[0].square().sum()
    loss.backward()
    nn.utils.clip_grad_norm_(s.weights, 0.5)
    s.optimiser.step()
    s.optimiser.zero_grad()
    outstanding.clear()


def history(source, meddler, optimiser, decorate, device):
    torch.manual_seed(0)
    s = make_state(optimiser, device)
    exec(source, scope := {"torch": torch, "nn": nn})
    step, results, outstanding = decorate(scope["step"]), [], []
    for number in range(48):
        s.switch.fill_(number % 4 if number > 14 and number % 5 < 2 else 3)
        if number == (0 if "penalises" in meddler else 36):
            exec(meddler, {"s": s})
        with warnings.catch_warnings(action="ignore"):
            try:
                result = step(s, torch.randn(6, 4, device=device), 3)
            except ValueError:
                result = None
            outstanding += [result] if type(result) is tuple else []
            if len(outstanding) == 2:
                finish_update(s, outstanding)
        state = [(weight, weight.grad, weight._version) for weight in s.weights], s.optimiser.state_dict()
        results.append((result, s.kept, plain([state, s.buffers, s.running, s.seen, s.log])))
    return plain(results), step


@pytest.mark.parametrize("part", range(3))
def test_training_equals_eager(torch, device, launches, monkeypatch, part):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    served = collections.Counter()

    @settings(max_examples=int(os.environ.get("GRAPHCAP_EXAMPLES", 10)), phases=[Phase.generate])
    @seed(part)
    @given(PROGRAMS)
    def check(program):
        lines, rare, end, meddler, optimiser = program
        lines = ["x, y, z = s.layers[0](batch), batch, batch.cos()", *lines, rare]
        lines += ["loss = (x * y + z + s.scale).mean()", end]
        note(source := "def step(s, batch, switch):\n" + "".join(f" {line}\n" for line in lines))
        # With autograd's threads, two plain runs need not add a second derivative's terms in one order.
        with torch.autograd.set_multithreading_enabled("create_graph" not in rare and "penalises" not in meddler):
            try:
                expected, _ = history(source, meddler, optimiser, lambda step: step, str(device))
            except RuntimeError:  # an op has no second derivative, or a line overwrites what autograd has saved
                reject()
            launches.clear()
            seen, _ = history(source, meddler, optimiser, graphcap.captured, str(device))
        for number, (ours, theirs) in enumerate(zip(seen, expected, strict=True)):
            assert ours == theirs, f"call {number}: {first_difference(ours, theirs)}"
        served.update(programs=1, in_graphs=len(launches) >= 8)

    check()
    assert served["in_graphs"] >= 0.4 * served["programs"], served
