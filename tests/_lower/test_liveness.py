"""A replay keeps a result only as long as eager code does, and a side exit does without the others."""

import sys
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import warp as wp
from support import bump, paths_of, twins, zeros

import graphcap


def dropped_by(step):
    return {path.statements[at].name for path in paths_of(step) for dead in path.drops.values() for at in dead}


def test_intermediates_die_in_a_replay(torch, device, monkeypatch):
    monkeypatch.setattr("graphcap._torch.capturer.has_pools", lambda: False)
    x, made, most = torch.ones(64, device=str(device)), [], []

    @graphcap.captured
    def step():
        y = x[x > 0]
        for _ in range(30):
            y = y.sin() * 1.01
        return y.sum()

    expected = [step() for _ in range(3)]

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            most.append(sum(ref() is not None for ref in made))
            made.append(weakref.ref(result) if torch.is_tensor(result := function(*args, **(kwargs or {}))) else bool)
            return result

    (state,) = graphcap._report.stats.select(step)[0].caches[0].states.all()
    found = state.check(step.__wrapped__, (), {})
    with Watch():
        result = state.plan.replay(found, (step.__wrapped__, (), {}))
    assert result == expected[0]
    assert len(most) > 60
    assert max(count - sum(ref is bool for ref in made) for count in most) <= 3


def through_a_view(s):
    whole = s.x * 2
    part = whole[1:3]
    del whole
    part += 1
    return part if s.rare() else part.sum()


def through_a_tuple(s):
    values, indices = (s.x.view(2, 4) * 3).max(1)
    del values
    return s.x[indices] if s.rare() else None


def through_a_tuple_with_none(s):
    torch = sys.modules["torch"]
    with torch.enable_grad():
        leaf, unused = s.x.detach().requires_grad_(), s.x.detach().requires_grad_()
        slope, nothing = torch.autograd.grad((leaf * leaf).sum(), (leaf, unused), allow_unused=True)
    y = slope + 1
    del slope
    return (y, nothing) if s.rare() else y.sum()


def in_place(s):
    y = (s.x + 1).mul_(2).add_(s.x).sub_(1)
    z = y.contiguous().float()
    del y
    return z * 2 if s.rare() else s.x + 1


def unused_on_the_first_path(s):
    y, z = (s.x + 1).sin().cos(), (s.x * 2).exp().sqrt()
    return y if s.rare() else z


def asked_for_its_layout(s):
    y = s.x.view(2, 4).t() * 2
    rows, is_dense = len(y), y.is_contiguous()
    offset, views = y[1:].storage_offset(), [y._is_view(), y[1:]._is_view()]
    del y
    return (s.x[:rows] + is_dense, offset, views) if s.rare() else None


def of_another_class_later(s):
    s.weight.grad = s.x * 2 if s.x[0] > 1 else None
    if (gradient := s.weight.grad) is not None:
        s.x.add_(gradient.sum() * 0)
    s.weight.grad = gradient = None
    return s.x * 3 if s.rare() else s.x.sum()


def coming_out_empty(s):
    y = s.x[s.x > 100]
    for _ in range(4):
        y = y[1:]
    return y + 1 if s.rare() else (y * 2).sum()


def lent_to_warp(s):
    y = s.x * 2
    wp.copy(s.array, wp.from_torch(y))
    del y
    if s.rare():
        bump(s.array)
    return (s.x + 1).sum()


def lent_one_after_another(s):
    y = s.x * 2
    for _ in range(6):
        y = y.cos()
        bump(wp.from_torch(y)[1:])
        wp.copy(s.array, wp.from_torch(y * 3))
    if s.rare():
        bump(wp.from_torch(y))
    return y


def in_a_handler(s):
    y = (s.x + 1).sin().cos().exp()
    try:
        z = y * 2
        return z.sum().item() / (0 if s.rare() else 1)
    except ZeroDivisionError:
        return y


@pytest.mark.parametrize(
    "body",
    [
        through_a_view,
        through_a_tuple,
        through_a_tuple_with_none,
        in_place,
        unused_on_the_first_path,
        asked_for_its_layout,
        of_another_class_later,
        coming_out_empty,
        lent_to_warp,
        lent_one_after_another,
        in_a_handler,
    ],
)
def test_a_late_side_exit_finds_all_that_is_alive(torch, device, tight, body):
    def make():
        flag = np.zeros(1, bool)
        s = types.SimpleNamespace(x=torch.arange(8.0, device=str(device)), array=zeros(8), rare=lambda: bool(flag[0]))
        s.weight = s.x.clone()

        def call(step, number):
            flag[0] = number in (12, 17, 25)
            s.x.add_(0.125)
            return step(s)

        return body, call, (s.x, s.array)

    assert dropped_by(twins(make, 30, last=10, bodies=1))


def grown_in_place(x):
    x = x.cpu().numpy() * 2
    x += 1
    return np.asarray(x)


def given_to_warp(x):
    bump(wp.from_torch(x := x * 2))
    return x


@pytest.mark.parametrize("make", [grown_in_place, given_to_warp])
def test_every_name_of_a_result_is_dropped(torch, device, make):
    x = torch.ones(8, device=str(device))
    step = graphcap.captured(lambda: sum(float(make(x).sum()) for _ in range(5)))
    assert [step() for _ in range(4)] == [120 if make is grown_in_place else 5 * float(make(x).sum())] * 4
    (path,) = paths_of(step)
    dropped = {at for dead in path.drops.values() for at in dead}
    assert {at for at, statement in enumerate(path.statements) if statement.name in ("*", "+=", "asarray")} <= dropped
    assert graphcap.stats(step).replays == 2


WITHOUT_A_PLACEHOLDER = {
    "list": lambda values: len(values.tolist()),
    "bytes": lambda values: len((values * 0).tobytes()),
    "views in a list": lambda values: len(np.split(values * 2, 2)),
    "mixed tuple": lambda values: len(np.linspace(values, 2 * values, 2, retstep=True)) + len(values.tolist()),
    "array of Warp's": lambda values: len(wp.array(values * 2, dtype=float).numpy()),
}


@pytest.mark.parametrize("name", WITHOUT_A_PLACEHOLDER)
@pytest.mark.filterwarnings("ignore::graphcap.GraphcapWarning")
def test_results_that_cannot_be_dropped_do_not_pile_up(device, monkeypatch, name):
    monkeypatch.setattr("graphcap._trace.variables.adoption._MOST_KEPT_BYTES", 1 << 20)
    x, measure = zeros(1 << 13), WITHOUT_A_PLACEHOLDER[name]
    for passes in (1, 40):
        step = graphcap.captured(lambda passes=passes: [bump(x) or measure(x.numpy()) for _ in range(passes)])
        assert [step() for _ in range(4)] == [[measure(x.numpy())] * passes] * 4
        assert bool(graphcap.stats(step).replays) == (passes == 1)
    assert "keep to its end" in graphcap.stats(step).reason


def test_views_of_an_older_array_keep_nothing(device, monkeypatch):
    monkeypatch.setattr("graphcap._trace.variables.adoption._MOST_KEPT_BYTES", 1 << 20)
    x, start = zeros(1 << 16), np.zeros(1, int)
    step = graphcap.captured(lambda: [x[int(start[0]) :].numpy()[0] for _ in range(20)])
    assert [step() for _ in range(5)] == [[0] * 20] * 5
    assert graphcap.stats(step).replays


def test_many_temporaries_and_read_backs_take_linear_memory(device):
    x = zeros(4)

    def peak(count):
        @graphcap.captured
        def step():
            for array in [wp.clone(x) for _ in range(count)]:
                bump(array)
                array.numpy()

        step()
        tracemalloc.start()
        try:
            step()
            size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        step()
        assert graphcap.stats(step).replays == 1
        return size

    peak(10)
    assert min(peak(240), peak(240)) < 5 * peak(60)  # one of the interpreter's own tables may grow during a try


def test_to_ask_whether_a_result_is_pinned_is_no_op_of_the_steps(torch, device, monkeypatch):
    x = torch.ones(4, device=str(device))
    monkeypatch.setattr("graphcap._torch.tensors.torch", Initialised(torch))
    step = graphcap.captured(lambda: (x * 2).cpu() + 1)
    assert [step().tolist() for _ in range(4)] == [[3] * 4] * 4
    assert graphcap.stats(step).replays == 2


class Initialised:
    """Stands for torch in a process that has used CUDA."""

    cuda = types.SimpleNamespace(_initialized=True)

    def __init__(self, torch):
        self._torch = torch

    def __getattr__(self, name):
        return getattr(self._torch, name)
