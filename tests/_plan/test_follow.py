import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import (
    Params,
    add,
    add_array,
    add_params,
    add_vector,
    bump,
    flag,
    flag_below,
    full,
    keep_python,
    repeat,
    scale,
    value,
    zeros,
)
from warp import launch as early_alias

import graphcap
from graphcap import captured, stats
from graphcap._plan import matching
from graphcap._plan.counters import Counters
from graphcap._report.stats import select
from graphcap._trace.tracer import Tracer
from graphcap._warp.hooks.patcher import HOOKS

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")


@pytest.fixture(autouse=True)
def python_always_runs(monkeypatch):
    """The steps that could skip it are in test_variables.py."""
    for name in ("note_trace", "note_miss"):
        monkeypatch.setattr(Counters, name, lambda *_: None)


def twins(make, calls=30, least=0.7):
    """``make()`` gives a step of the call's number, and the arrays to compare after each call."""
    (plain, expected), (step, arrays) = make(), make()
    step = captured(step)
    for number in range(calls):
        assert step(number) == plain(number)
        for ours, theirs in zip(arrays, expected, strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), err_msg=f"call {number}")
    assert stats(step).follows >= least * calls
    assert stats(step).graphs <= 8
    return stats(step)


def test_patches_scalars_vectors_and_structs(device):
    def make():
        x, p = zeros(), Params()
        p.source = full(1)

        def step(n):
            p.gain = float(n)
            early_alias(add, 1, [x, n])
            wp.launch(add_vector, 1, [x, wp.vec3(1.0, float(n), 0.0)], device=x.device.alias)
            wp.launch(add_vector, 1, [x, (float(n), 0.0, 0.0)])
            wp.launch(add_params, 1, [x, p])

        return step, [x]

    assert "n was" in twins(make).reason


def test_patches_addresses_shapes_and_sizes(device):
    def make():
        x, y, v = zeros(5000), zeros(5000), wp.zeros(50, dtype=wp.vec3)

        def step(n):
            size = 1 + 157 * n
            wp.launch(add_array, [size], [x[n:], full(n, size)])
            wp.copy(y, x, n, 2 * n, size)
            x[: n + 1].fill_(float(n))
            v[: n + 1].fill_(wp.vec3(n + 1.0, n + 2.0, 0.0))

        return step, [x, y, v]

    twins(make)


def test_patches_inside_conditional_bodies(device):
    def make():
        x = zeros()

        def step(n):
            active = flag()
            x.zero_()

            @graphcap.bounded_loop(5 + n, active=active)
            def iterate():
                bump(x, 1.0 + n)
                wp.launch(flag_below, 1, [x, 200.0, active])

            iterate()
            wp.capture_if(active, lambda: bump(x, 0.5 * n), lambda: x.fill_(-n))

        return step, [x]

    twins(make)


def test_body_is_traced_again_only_when_what_it_reads_changes(device, monkeypatch):
    x, on, model, traced = zeros(), flag(), SimpleNamespace(counts=False, passes=0), []
    trace = Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *args: traced.append(1) or trace(*args))

    def body(gain):
        wp.launch(add_array, 1, [x, gain])
        if model.counts:
            model.passes += 1

    step = captured(lambda n: wp.capture_if(on, body, gain=full(n)))
    for number in range(20):
        step(number)
    assert (value(x), len(traced), stats(step).follows) == (190, 4, 15)
    model.counts = True
    on.zero_()
    with pytest.warns(graphcap.FallbackWarning, match=r"model\.passes"):
        step(1.5), step(2.5)
    assert (value(x), model.passes) == (190, 0)


def test_body_that_takes_a_new_number_is_not_traced_on_every_call(device, monkeypatch):
    x, on, model, traced = zeros(), flag(), SimpleNamespace(time=0.0, passes=0), []
    trace = Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *args: traced.append(1) or trace(*args))

    def body(gain):
        bump(x, gain * model.time)
        if model.time > 30:
            model.passes += 1

    @captured
    def step():
        keep_python()
        model.time += 1.0
        wp.capture_if(on, body, gain=2.0 * model.time)

    repeat(step, 30)
    assert (value(x), len(traced), stats(step).follows) == (2 * 9455, 3, 27)
    on.zero_()
    with pytest.warns(graphcap.FallbackWarning, match=r"model\.passes"):
        repeat(step, 2)
    assert (value(x), model.passes) == (2 * 9455, 0)


def test_branches_are_other_graphs(device):
    def make():
        x = zeros()
        return lambda n: (bump(x, n), n % 5 or wp.launch(scale, 1, [x, 0.5])), [x]

    twins(make, 40)


def test_host_reads_split_the_step(device):
    def make():
        x = zeros()

        def step(n):
            bump(x, n)
            seen = value(x)
            wp.launch(scale, 1, [x, 0.5])
            wp.synchronize_device()
            bump(x, seen)
            return seen

        return step, [x]

    assert twins(make).capture_class is graphcap.CaptureClass.HOST


def test_recorded_and_tiled_launches(device):
    def make():
        x = zeros(256)
        command = wp.launch(add, 4, [x, 0.0], record_cmd=True)

        def step(n):
            command.set_param_at_index(1, float(n))
            command.launch()
            wp.launch(scale, 4, [x, 0.5])
            wp.launch_tiled(add, dim=[2], inputs=[x, 0.0], block_dim=32)
            wp.launch(add, 0, [x, 1.0])

        return step, [x]

    twins(make)


@wp.kernel(enable_backward=False)
def count_neighbours(grid: wp.uint64, points: wp.array(dtype=wp.vec3), counts: wp.array(dtype=float)):
    for other in wp.hash_grid_query(grid, points[wp.tid()], 1.0):
        if wp.length(points[other] - points[wp.tid()]) < 1.0:
            counts[wp.tid()] += 1.0


@wp.kernel(enable_backward=False)
def spread(points: wp.array(dtype=wp.vec3), gap: float):
    points[wp.tid()] = wp.vec3(gap * float(wp.tid()), 0.0, 0.0)


@pytest.mark.parametrize("varies", [True, False])
def test_two_hash_grids(device, varies):
    def make():
        points, counts = wp.zeros(32, dtype=wp.vec3), zeros(32)
        grids = [wp.HashGrid(8, 8, 8), wp.HashGrid(16, 4, 4)]

        def step(n):
            for index, grid in enumerate(grids):
                wp.launch(spread, 32, [points, 0.11 * (index + 1) + (0.01 * n if varies else 0.0)])
                grid.build(points, 1.0 + index)
                wp.launch(count_neighbours, 32, [grid.id, points, counts])

        if varies:
            return step, [counts]
        inner = captured(lambda: step(0))
        inners.append(inner)
        return (lambda n: inner()) if len(inners) == 2 else step, [counts]

    inners = []
    if varies:
        twins(make)
        return
    (plain, (expected,)), (step, (counts,)) = make(), make()
    for number in range(6):
        plain(number), step(number)
    assert counts.numpy().tolist() == expected.numpy().tolist()
    assert stats(inners[1]).replays == 4


def test_capture_that_the_step_opens_itself(cuda):
    def make():
        x, kept = zeros(), []

        def step(n):
            bump(x)
            with wp.ScopedCapture() as capture:
                assert cuda.is_capturing
                wp.launch(add_array, 1, [x, full(n)])
            wp.launch(scale, 1, [x, 0.5])
            repeat(wp.capture_launch, 2, capture.graph)
            if n % 10 == 9:
                kept.append(capture.graph)
            for graph in kept[:1]:
                wp.capture_launch(graph)

        return step, [x]

    twins(make)


def test_own_capture_with_an_op_that_cannot_be_recorded(cuda):
    x = zeros()

    @captured
    def step():
        with wp.ScopedCapture() as capture:
            one = full(1)
            wp.record_event()
            wp.launch(add_array, 1, [x, one])
            del one
        repeat(wp.capture_launch, 2, capture.graph)

    with pytest.warns(graphcap.FallbackWarning):
        repeat(step, 4)
    assert value(x) == 8


def test_exception_runs_the_pending_work_and_restores_everything(device):
    x = zeros()

    @captured
    def step(n):
        bump(x, n)
        if n == 20:
            raise KeyError(n)
        bump(x, 1000.0)

    for number in range(20):
        step(number)
    with pytest.raises(KeyError):
        step(20)
    assert value(x) == 210 + 20_000
    assert stats(step).follows >= 14
    assert all(hook.function.__code__ is hook.code for hook in HOOKS)


def test_graph_that_cannot_be_built_loses_no_work(device, monkeypatch):
    def refuse(*_):
        raise graphcap.CaptureError("out of memory")

    monkeypatch.setattr(matching, "ShapeGraph", refuse)
    x = zeros()
    step = captured(lambda n: (bump(x, n), keep_python(), bump(x))[1])
    with pytest.warns(graphcap.FallbackWarning, match="out of memory"):
        repeat(step, 8, 1.0)
    assert value(x) == 16


def test_bad_argument_gives_warps_own_error(device):
    x = zeros()
    step = captured(lambda array, n: wp.launch(add, 1, [array, n]))
    for number in range(10):
        step(x, number)
    assert stats(step).follows
    with pytest.raises(RuntimeError, match="expects an array with dtype"):
        step(flag(), 1.0)
    with pytest.raises(RuntimeError, match="unable to pack"):
        step(x, "one")
    assert value(x) == 45


def test_step_that_never_repeats_settles_on_eager(device):
    x = zeros()
    step = captured(lambda n: [bump(x) for _ in range(n)] and None)
    with pytest.warns(graphcap.FallbackWarning, match="never launches the same"):
        for number in range(1, 41):
            step(number)
    assert value(x) == 820


def test_value_that_settles_is_replayed_again(device):
    x = zeros()
    step = captured(lambda gain: bump(x, gain))
    for number in range(100):
        step(float(min(number, 50)))
    assert value(x) == sum(min(number, 50) for number in range(100))
    assert stats(step).replays >= 30
    assert stats(step).reason is None


def test_new_overlap_keeps_the_order(cuda):
    """Eight chains run side by side until a patched address makes them one."""

    def make():
        arrays = [zeros(100_000) for _ in range(8)]

        def step(n):
            for array in arrays:
                target = array if n < 50 else arrays[0]
                for _ in range(3):
                    wp.launch(scale, target.shape, [target, 0.75])
                    bump(target, n)

        return step, arrays

    twins(make, 60)


def test_unknown_native_code_keeps_the_step_eager(cuda):
    cupy = pytest.importorskip("cupy")
    x = zeros()
    view = cupy.asarray(x)
    step = captured(lambda: (bump(x), view.__imul__(2), bump(x, random.random() * 0)) and None)
    with pytest.warns(graphcap.FallbackWarning):
        repeat(step, 16)
    assert value(x) == 2**17 - 2
    assert sys.gettrace() is None or stats(step).follows == 0


def test_a_numpy_temporary_outlives_the_work_that_reads_it(device):
    x, ones = zeros(2), np.ones(2, np.float32)
    step = captured(lambda: (keep_python(), bump(x), x.assign(ones * 0.5), np.full(2, 9, np.float32), bump(x)))
    assert [step() and value(x) for _ in range(10)] == [1.5] * 10
    assert stats(step).follows >= 5


def test_small_graphs_make_way_for_a_loop(device):
    x, level, active = zeros(), zeros(), flag()

    def iterate():
        bump(level)
        wp.launch(flag_below, 1, [level, 5.0, active])

    @graphcap.captured(max_graphs=2)
    def step():
        keep_python()
        for count in (1, 2, 3):
            repeat(lambda: bump(x), count)
            x.numpy()
        level.zero_()
        active.fill_(1)
        wp.capture_while(active, iterate)

    repeat(step, 10)
    (cache,) = select(step)[0].caches
    assert any(op.bodies for shape in cache.follower.matcher.graphs.values() for op in shape.graph.ops)
    assert (value(x), value(level)) == (60, 5)
