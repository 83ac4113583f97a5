"""Changing numbers are patched into graphs, and the host's arithmetic on them does not part a run."""

import contextlib
import types

import pytest
from support import plain, segments_of, twins
from training_support import Learner

import graphcap

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")

ARITHMETIC = {
    "+": lambda x, y, n: x + n,
    "-": lambda x, y, n: x - n,
    "reflected -": lambda x, y, n: n - x,
    "*": lambda x, y, n: n * x,
    "/": lambda x, y, n: x / n,
    "reflected /": lambda x, y, n: n / x,
    "alpha": lambda x, y, n: x.sub(y, alpha=n),
    "addcmul": lambda x, y, n: x.addcmul(x, y, value=n),
    "addcdiv": lambda x, y, n: x.addcdiv(x, y, value=n),
    "lerp": lambda x, y, n: x.lerp(y, n),
    "foreach": lambda x, y, n: torch.add(*torch._foreach_mul([x, y], n)),
    "foreach with a list": lambda x, y, n: torch.add(*torch._foreach_div([x, y], [n, n + 1])),
    "foreach by one": lambda x, y, n: torch.add(*torch._foreach_div([x, y], n)),
}
ROUNDED = {
    "clamp": lambda x, y, n: x.clamp(-n, n),
    "<": lambda x, y, n: (x < n) * y,
    "fill": lambda x, y, n: y.fill_(n) * x,
    "full": lambda x, y, n: torch.full_like(x, n) * y,
}
CALLS = ARITHMETIC | ROUNDED
CASES = [
    *((name, dtype) for name in CALLS for dtype in ("float32", "float64")),
    *((name, dtype) for name in ARITHMETIC for dtype in ("bfloat16", "float16")),
]


def with_a_number(device, work, number_of, dtype="float32", calls=30):
    def make():
        state, given = types.SimpleNamespace(), torch.randn(300, device=str(device)).to(getattr(torch, dtype))

        def step():
            x = given.sin()
            return work(x, x.cos() + 1, state.number).tanh() * x

        def call(step, number):
            state.number = number_of(number)
            return step()

        return step, call, ()

    return twins(make, calls, last=10)


def assert_one_patched_graph(stage):
    (segment,) = segments_of(stage)
    assert len(segment.graphs) == 1 and segment.facts.patched and graphcap.stats(stage).in_graphs > 0.5
    return segment


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_number_is_patched(torch, device, name, dtype):
    stage = with_a_number(device, CALLS[name], lambda number: 0.1 + number / 27, dtype)
    assert assert_one_patched_graph(stage).share == 1


@pytest.mark.parametrize("name", CALLS)
def test_special_numbers_give_eagers_bits(torch, device, name):
    special = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-30, float("nan"), float("inf"), 3e38]
    numbers = [0.1 + at / 27 for at in range(12)] + special
    assert_one_patched_graph(with_a_number(device, CALLS[name], numbers.__getitem__, calls=len(numbers)))


def test_an_integer_is_patched_into_work_on_floats(torch, device):
    assert_one_patched_graph(with_a_number(device, lambda x, y, n: x / n + y * n, lambda number: 7**number % 10**9 + 2))


def test_a_number_that_also_picks_a_kernel_is_not_patched(torch, device):
    stage = with_a_number(device, lambda x, y, n: y**n * n, lambda number: number % 4 / 2 + number // 20)
    assert graphcap.stats(stage).in_graphs < 1


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_a_division_that_rounds_is_not_patched(torch, device, mode):
    stage = with_a_number(device, lambda x, y, n: x.div(n, rounding_mode=mode), lambda number: 3 - number / 8)
    assert graphcap.stats(stage).replays and not any(segment.facts.patched for segment in segments_of(stage))


def test_arithmetic_that_raises_leaves_the_work_before_it_done(torch, device):
    def make():
        total = torch.zeros(4, device=str(device))

        def step(numbers):
            total.add_(1).mul_(0.5).sin_()
            total.add_(1 / (numbers.pop() + 0.0)).cos_()

        return lambda number: step([number]), lambda step, number: step(number % 17), total

    twins(make, 60, bodies=2)


@pytest.mark.parametrize("optimiser", ["Adam", "AdamW", "SGD", "RMSprop"])
def test_an_optimiser_with_a_schedule_is_all_in_graphs(torch, device, optimiser):
    def make():
        learner = Learner(device, optimiser)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(learner.optimiser, 100)

        def call(step, number):
            return step(learner.batch(number)), schedule.step(), plain(learner.tolist())

        return learner.update, call, ()

    stage = twins(make, 40)
    assert any(segment.facts.patched and segment.graphs for segment in segments_of(stage))
    assert graphcap.stats(stage).in_graphs > (0.9 if device.is_cpu else 0.999)


def test_a_number_that_torch_refuses_is_refused_in_a_replay(torch, device):
    def make():
        state, total = types.SimpleNamespace(), torch.zeros(4, device=str(device))

        def step():
            total.sin_().add_(1).cos_().add_(total.clone(), alpha=state.number).tanh_()

        def call(step, number):
            state.number = 1e300 if number == 20 else number / 9
            with pytest.raises(RuntimeError, match="overflow") if number == 20 else contextlib.nullcontext():
                step()

        return step, call, total

    assert_one_patched_graph(twins(make, 40, last=10))


def test_scalar_tensors_of_the_cpu_do_not_part_a_run(cuda):
    def make():
        given = torch.randn(8, device="cuda")

        def step(flag):
            scale = torch.tensor(2.0).exp() if flag.item() else torch.tensor(3.0).exp()
            if flag.item():
                given.neg_()
            return (given.sin().cos() * torch.tensor(0.5).sqrt()).tanh().mul(scale).sin()

        return step, lambda step, number: step(torch.tensor(number % 3 == 0, device="cuda")), ()

    assert graphcap.stats(twins(make)).in_graphs > 0.8
