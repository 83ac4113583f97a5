"""The process's settings for warnings, NumPy's errors, the collector and debuggers act on a stage as on its body."""

import bdb
import functools
import gc
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import add, bump, flag, has_graphs, repeat, value, zeros

import graphcap

ON_CONSTANTS = {
    "operator": lambda s: 1 / s.zero,
    "its method": lambda s: s.zero.__rtruediv__(1),
    "ufunc": lambda s: np.log(float(s.zero)),
    "cast": lambda s: np.float32(s.huge),
    "new array": lambda s: (np.ones(2) / s.zero)[0],
    "method": lambda s: np.full(2, s.huge).prod(),
    "underflow": lambda s: s.zero + np.exp(-s.huge),
}


@pytest.mark.parametrize("kind", ON_CONSTANTS)
@pytest.mark.parametrize("at_first", ["ignore", "warn"])
def test_numpy_is_told_to_raise_later(device, kind, at_first):
    s, x = SimpleNamespace(zero=np.float64(0), huge=1e300), zeros()
    step = graphcap.captured(lambda: (bump(x), ON_CONSTANTS[kind](s)))
    with np.errstate(all=at_first), warnings.catch_warnings(action="once"):
        repeat(step, 6)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        step()
    assert value(x) == 7


def said_by(step, calls, action="always"):
    with warnings.catch_warnings(record=True, action=action) as said:
        repeat(step, calls)
    return [(str(item.message), item.category, item.filename, item.lineno) for item in said]


@pytest.mark.parametrize("action", ["always", "default"])
@pytest.mark.parametrize("function", [np.log, np.nanmean])
def test_a_host_calls_warning_names_the_steps_line(device, action, function):
    x = wp.full(2, np.nan if function is np.nanmean else 0.0)

    def body():
        bump(x, 0.0)
        return function(x.numpy())

    step = graphcap.captured(body)
    assert said_by(step, 6, action) == said_by(body, 6, action) != []
    assert graphcap.stats(step).replays >= 3


def test_a_filter_for_the_steps_module_holds(device):
    x = zeros()
    step = graphcap.captured(lambda: 1 / x.numpy())
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", module=__name__)
        filters = list(warnings.filters)
        repeat(step, 5)
        assert (graphcap.stats(step).replays, warnings.filters) == (3, filters)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        step()


def test_a_warning_for_the_steps_caller_names_that(device):
    x = zeros()

    def body():
        bump(x)
        warnings.warn("old", DeprecationWarning, stacklevel=2)

    assert said_by(graphcap.captured(body), 6) == said_by(body, 6)


@pytest.mark.parametrize("reads_back", [False, True])
def test_no_graph_loses_a_warning_of_torchs(device, torch, reads_back):
    x, y = torch.ones(4, device=device.alias), torch.zeros(4, device=device.alias)

    def body():
        if reads_back:
            y.add_(x.cos().sin() * 2 + 1).sum().item()
        return (x * 2 + 1).sin()[:1].var() + 1

    step = graphcap.captured(body)
    said_by(step, 10, "ignore")
    assert (graphcap.stats(step).replays > 5, has_graphs(step)) == (True, reads_back)
    with warnings.catch_warnings(action="ignore", category=graphcap.RecaptureWarning):
        ours = [item for item in said_by(step, 10) if item[1] is UserWarning]
    assert ours == said_by(body, 10) != []


def test_the_step_reads_and_sets_the_collectors_thresholds(device, request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    x = zeros()

    @graphcap.captured
    def step():
        bump(x)
        first, second, _ = gc.get_threshold()
        gc.set_threshold(first + 1, second + 1)

    gc.set_threshold(900, 10)
    repeat(step, 8)
    assert (gc.get_threshold()[:2], graphcap.stats(step).follows > 3) == ((908, 18), True)


def test_a_debugger_sees_each_line_once_with_its_work_done(device):
    x, seen = zeros(), []

    class Watching(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is step.__wrapped__.__code__ and "before" in frame.f_locals:
                seen.append(value(x))

    @graphcap.captured
    def step():
        before = value(x)
        bump(x)
        if value(x) == 6:
            bump(x, before)

    repeat(step, 5)
    before = sys.gettrace()
    Watching().runcall(step)
    sys.settrace(before)
    assert (seen, value(x), graphcap.stats(step).replays) == ([5, 6, 6], 11, 3)


def in_an_lru_cache(s, x):
    gain = functools.lru_cache(lambda: s.gain)
    return lambda: bump(x, gain())


def copied_into_an_lru_cache(s, x):
    source = wp.full(1, s.gain)
    s.change = lambda: source.fill_(s.gain)
    copy = functools.lru_cache(lambda array=source: wp.clone(array))
    return lambda: wp.copy(x, copy())


def in_a_kernel(s, x):
    def made_for(gain):
        def push(x: wp.array(dtype=float)):
            x[0] += gain

        return wp.Kernel(push, key=f"push_{int(gain)}", module=wp.get_module(f"push_{int(gain)}"))

    kernels = {gain: made_for(gain) for gain in (1.0, 5.0)}

    def body():
        if s.kernel is None:
            s.kernel = kernels[s.gain]
        wp.launch(s.kernel, 1, [x])

    return body


@pytest.mark.parametrize("cached", [in_an_lru_cache, copied_into_an_lru_cache, in_a_kernel])
def test_a_body_that_is_skipped_fills_no_cache(device, cached):
    s, x, on = SimpleNamespace(gain=1.0, kernel=None, change=bool), zeros(), flag(0)
    body = cached(s, x)
    step = graphcap.captured(lambda: wp.capture_if(on, body))
    with pytest.warns(graphcap.FallbackWarning):
        repeat(step, 4)
    s.gain = 5.0
    s.change(), on.fill_(1), step()
    assert value(x) == 5
    repeat(step, 5)
    assert graphcap.stats(step).replays >= 3


def test_a_cache_of_its_arguments_alone_may_be_filled(device):
    x, on, twice = zeros(), flag(0), functools.cache(lambda number: 2.0 * number)
    step = graphcap.captured(lambda: wp.capture_if(on, lambda: wp.launch(add, 1, [x, twice(3)])))
    repeat(step, 5)
    on.fill_(1), step()
    assert (value(x), graphcap.stats(step).replays) == (6, 3)


def test_a_guard_does_not_fill_a_cache_that_was_cleared(device):
    x = zeros()
    first_seen = functools.cache(lambda name: value(x))
    step = graphcap.captured(lambda: (bump(x), first_seen("x"))[1])
    assert (repeat(step, 6), graphcap.stats(step).replays) == ([1] * 6, 4)
    first_seen.cache_clear(), first_seen("y")
    assert step() == 7


def test_a_python_ufunc_is_called_once(device):
    x, calls = zeros(), []
    noted = np.frompyfunc(calls.append, 1, 1)
    step = graphcap.captured(lambda: (bump(x), noted(2.0)))
    repeat(step, 4)
    assert calls == [2.0] * 4


def test_a_warning_of_a_class_with_a_constructor(device):
    class UnstableWarning(UserWarning):
        def __init__(self, low, high):
            super().__init__(f"from {low} to {high}")

    x = zeros()
    step = graphcap.captured(lambda: (bump(x), warnings.warn(UnstableWarning(1, 2), stacklevel=2)))
    assert [item[:2] for item in said_by(step, 4)] == [("from 1 to 2", UnstableWarning)] * 4


def test_numpys_callback_for_errors_is_seen(device):
    s, x = SimpleNamespace(errors=0), wp.ones(1)
    step = graphcap.captured(lambda: (bump(x, 0.0), 1 / x.numpy(), s.errors)[2])
    assert (repeat(step, 4), graphcap.stats(step).replays) == ([0] * 4, 2)
    x.zero_()
    with np.errstate(divide="call", call=lambda *_: setattr(s, "errors", s.errors + 1)):
        assert repeat(step, 3) == [1, 2, 3]
