"""Random programs on tensors whose sizes vary between calls leave what plain calls leave."""

import random
import types

import pytest
from support import first_difference, plain

import graphcap

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]

SEEDS = 12
NAMES = ("x", "y", "z")
VALUES = """
    busy({a})
    busy({a}) * s.weight
    busy({a} * s.weight[0]).mean(0, keepdim=True)
    {a} @ {b}.t() @ {b}
    {a} + {b}.sum(0)
    {a} / len({b})
    {a} * {b}.size(0) + {b}.shape[1] + {b}.stride(1)
    {a} + {b}[-1]
    {a} + torch.rand_like({a})
    {a} * {b}.sum().item()
    {a}[:5]
    {a}[-2:]
    {a}[-1][None]
    {a}[::2]
    {a}[len({a}) // 2 :]
    {a}[: len({b})]
    {a}.t().contiguous().t()
    {a}.contiguous()
    {a}.reshape(-1).view(-1, 4)
    {a}[-1:].expand(len({b}), 4)
    {a}.chunk(2)[-1]
    {a}.sort(0).values
    {a}.detach()
    busy({a}).mul_(s.weight)
    {a}.new_ones({b}.shape)
    torch.cat([{a}, {b}])
    torch.cat([{a}[{a}[:, 0] > 0.55], {b}[:1]])
    {a} if s.flag else {b}
    {a} if len({b}) > 6 else busy({b})
    s.fixed
    s.other
    s.cache
"""
ACTIONS = """
    {a}.detach().mul_(0.5).add_(1).sin_()
    {a}.detach()[-1].add_({b}.detach().mean(0))
    s.fixed.add_({a}.detach().mean(0)).sin_()
    s.cache = torch.cat([s.cache, {a}[:1].detach()])[-7:]
    s.cache = {a}.detach()
    s.count += len({a})
    s.shape = {a}.shape
    s.count += 1 if s.late_flag else 0
    s.count += 1 if {a}.sum() > 3 * len({a}) * 0.7 else 0
    (busy({a} * s.weight).sum() + {b}.detach().sum()).backward(retain_graph=True)
    {a} = {a} * torch.autograd.grad(busy({b} * s.weight).sum(), s.weight, create_graph=True)[0]
    {a} = {a} * torch.autograd.grad(busy({b} * s.weight).sum(), s.weight, retain_graph=True)[0]
    s.weight.grad = None
    {a}.add_(s.weight)
    {a}[-1] = s.weight[0]
"""


def busy(x):
    return (x.sin() * 2 + 1).tanh().cos()


def program(choices):
    values, actions = ([line.strip() for line in text.strip().splitlines()] for text in (VALUES, ACTIONS))
    lines = ["def step(s, x, y):", "z = busy(x)"]
    for _ in range(choices.randint(3, 9)):
        is_a_value = choices.random() < 0.7
        line = f"{choices.choice(NAMES)} = {choices.choice(values)}" if is_a_value else choices.choice(actions)
        lines.append(line.format(a=choices.choice(NAMES), b=choices.choice(NAMES)))
    lines.append(choices.choice(["return x, y, z", "return busy(z)", "return busy(y), z.shape", "return busy(x), y"]))
    return "\n    ".join(lines)


def seen(value):
    if isinstance(value, torch.Tensor):
        return plain(value), value.stride(), value.requires_grad
    return list(map(seen, value)) if isinstance(value, list | tuple) else plain(value)


def history(step, device, sizes):
    def rows(length, start):
        return torch.arange(start, start + 4 * length, device=str(device)).view(length, 4).sin()

    torch.manual_seed(0)
    s = types.SimpleNamespace(weight=rows(1, 1).requires_grad_(), fixed=rows(6, 2), cache=rows(2, 3), count=0, shape=())
    found, result = [], None
    for number, (first, second) in enumerate(sizes):
        x, y, earlier = rows(first, number), rows(second, -number), result
        s.other = x if number % 8 == 7 else rows(first, 5)
        s.flag, s.late_flag = (torch.tensor(flag, device=str(device)) for flag in (number % 3 == 0, number % 16 > 13))
        try:
            result = step(s, x, y)
            parts = result if type(result) is tuple else [result]
            if terms := [part.square().sum() for part in parts if getattr(part, "requires_grad", False)]:
                sum(terms).backward()
        except RuntimeError as error:
            result = type(error).__name__
        found.append(seen([result, earlier, x, y, s.weight.grad, s.fixed, s.cache, s.count, s.shape, torch.rand(1)]))
    return found


def check(seed, device):
    """Compare the program of this seed with its stage, and return how many calls were replayed."""
    choices, names = random.Random(seed), {"torch": torch, "busy": busy}
    exec(source := program(choices), names)
    usual, rare = ([(choices.randint(2, 9), choices.choice([4, 4, 7])) for _ in range(2)] for _ in range(2))
    sizes = [usual[0], *usual * 7, *choices.choices(usual + rare, k=12), (1, 4), *rare]
    stage = graphcap.captured(names["step"])
    ours, theirs = history(stage, device, sizes), history(names["step"], device, sizes)
    assert ours == theirs, f"seed {seed}, {first_difference(ours, theirs)}, for\n{source}"
    return graphcap.stats(stage).replays


def test_random_programs_on_varying_sizes(device, launches):
    assert sum(check(seed, device) for seed in range(SEEDS)) >= 15 * SEEDS
    assert len(launches) >= 10 * SEEDS
