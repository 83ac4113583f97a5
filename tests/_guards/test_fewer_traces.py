"""A change that cannot matter to a step costs it no capture, and one that can is still noticed."""

import copy
import types

import pytest
import warp as wp
from support import add_array, assert_modes, bump, repeat, run_python, twins, value, zeros

from graphcap import captured, stats

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")

CHANGING = [0, 1, 2.5, "three", None, [5], object(), (7,), {}, 9]


def ignoring(x):
    def deleted(amount, count):
        del count
        bump(x, amount)

    def overwritten(amount, count):
        count = None  # noqa: F841
        bump(x, amount)

    class Sim:
        def method(self, amount, count):
            bump(x, amount)

    return {
        "positional": lambda amount, count: bump(x, amount),
        "keyword": lambda amount, *, count: bump(x, amount),
        "args": lambda amount, *args: bump(x, amount),
        "keywords": lambda amount, **kwargs: bump(x, amount),
        "deleted": deleted,
        "overwritten": overwritten,
        "method": Sim().method,
    }


@pytest.mark.parametrize("form", ignoring(None))
def test_an_argument_that_is_never_read_costs_no_capture(device, form):
    step = captured(ignoring(x := zeros())[form])
    for count in CHANGING:
        step(2.0, count=count) if form.startswith("keyword") else step(2.0, count)
    assert_modes(step, eager=1, captures=1, replays=len(CHANGING) - 2)
    step(5.0, count=0) if form.startswith("keyword") else step(5.0, 0)
    assert value(x) == 2 * len(CHANGING) + 5


def reading(x):
    def closure(amount):
        (lambda: bump(x, amount))()

    def frame(amount):
        try:
            raise ValueError
        except ValueError as error:
            bump(x, error.__traceback__.tb_frame.f_locals["amount"])

    return {
        "closure": closure,
        "args": lambda *args: bump(x, args[0]),
        "locals": lambda amount: bump(x, locals()["amount"]),
        "frame": frame,
    }


@pytest.mark.parametrize("form", reading(None))
def test_an_argument_that_is_read_without_its_name_is_still_guarded(device, form):
    step = captured(reading(x := zeros())[form])
    amounts = [1.0] * 4 + [10.0] * 4
    for amount in amounts:
        step(amount)
    assert value(x) == sum(amounts)
    assert stats(step).replays or form in ("locals", "frame")


def test_a_keyword_with_the_name_of_a_positional_parameter_is_guarded(device):
    x = zeros()
    step = captured(lambda amount, /, **kwargs: bump(x, kwargs["amount"]))
    for amount in [1.0] * 4 + [10.0] * 4:
        step(0, amount=amount)
    assert (value(x), stats(step).replays) == (44, 5)


@pytest.mark.parametrize(
    ("name", "gained", "captures", "total"),
    [
        ("_note", 1, 1, 8),
        ("_helper", lambda self: None, 1, 8),
        ("__bool__", lambda self: False, 2, 4),
        ("_gain", property(lambda self: 3.0), 2, 16),
    ],
)
def test_a_class_that_gains_an_attribute_costs_a_capture_only_if_that_may_matter(device, name, gained, captures, total):
    class Sim:
        def __init__(self):
            self.x, self._gain = zeros(), 1.0

    sim = Sim()
    step = captured(lambda: bump(sim.x, sim._gain if sim else 0.0))
    repeat(step, 4)
    copy.copy(sim)  # which leaves a note on the class
    setattr(Sim, name, gained)
    repeat(step, 4)
    assert_modes(step, eager=1, captures=captures, replays=7 - captures)
    assert value(sim.x) == total


def test_compiling_another_model_costs_no_capture(tmp_path):
    pytest.importorskip("torch")
    program = """
        import torch, graphcap

        def run(decorate, compiles):
            torch.manual_seed(0)
            net, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
            optimiser = torch.optim.AdamW(net.parameters())

            @decorate
            def step():
                optimiser.zero_grad()
                net(x).square().sum().backward()
                optimiser.step()

            for number in range(10):
                if number == 5 and compiles:
                    torch.compile(torch.nn.Linear(3, 3), backend="eager")(torch.ones(3))
                step()
            return step, net.weight

        step, weight = run(graphcap.captured, True)
        print(graphcap.stats(step).replays, torch.equal(weight, run(lambda step: step, False)[1]))
    """
    assert run_python(tmp_path, program).split()[-2:] == ["8", "True"]


def test_an_array_that_is_only_measured_may_keep_being_rebound(device):
    def make():
        s = types.SimpleNamespace(x=zeros(), olds=[])

        def call(step, number):
            if not number % 4:
                s.olds.append(zeros(2))
                s.sized = s.olds[-1]
            step()

        return lambda: bump(s.x, float(s.sized.shape[0])), call, s.x

    assert stats(twins(make)).captures == 4


@pytest.mark.parametrize("form", ["found by a function", "overlapping"])
def test_a_tensor_that_keeps_being_rebound_stops_costing_captures(torch, device, form):
    def make():
        s = types.SimpleNamespace(x=zeros(4), olds=[])
        weight = torch.ones(8, device=str(device), requires_grad=True)

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * s.whole

        def overlapping():
            wp.launch(add_array, 4, [s.x, wp.from_torch(s.whole)])
            wp.launch(add_array, 4, [s.x, wp.from_torch(s.part)])

        def call(step, number):
            if not number % 6:
                s.olds.append(torch.arange(8.0, device=str(device)) + number)
                s.whole, s.part = s.olds[-1], s.olds[-1][number // 6 % 2 :][:4]
            with torch.no_grad():
                return step()

        return overlapping if form == "overlapping" else lambda: Scale.apply(weight), call, s.x

    assert stats(twins(make)).captures <= 5
