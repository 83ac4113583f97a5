import subprocess
import sys

import pytest
import warp as wp
from hypothesis import find, given, settings
from support import bump, flag, flag_below, repeat, value, zeros

import graphcap
from graphcap.testing import loop_shapes, probe_loops


def test_the_probe_lists_lowerings_and_windows(device):
    x = zeros()
    loop = graphcap.bounded_loop(6, active=flag(), first_check=1, check_every=2)(bump)
    step = graphcap.captured(lambda: loop(x))
    with probe_loops() as outer:
        step()
        with probe_loops() as inner:
            repeat(step, 3)
    loop(x)
    assert [(record.name, record.lowering) for record in outer] == [("bump", "poll"), ("bump", "while")]
    assert inner == outer[1:]
    assert inner[0].windows == [range(1, 3), range(3, 5), range(5, 6)]


@settings(max_examples=40)
@given(shape=loop_shapes())
def test_a_shape_predicts_the_iterations(device, shape):
    x, active = zeros(), flag(int(shape.stop_after > 0))

    @graphcap.bounded_loop(**shape.options, active=active)
    def iterate():
        bump(x)
        wp.launch(flag_below, 1, [x, float(shape.stop_after), active])

    iterate()
    assert value(x) == shape.iterations


@pytest.mark.parametrize(
    "corner",
    [
        lambda shape: shape.n_iters == 0,
        lambda shape: shape.first_check > shape.n_iters,
        lambda shape: shape.stop_after < shape.iterations < shape.n_iters,
        lambda shape: shape.iterations == 5 and shape.first_check == 0 and shape.check_every == 2,
    ],
    ids=["empty", "no check", "stops within a window", "short last window"],
)
def test_the_shapes_reach_the_corners(corner):
    assert find(loop_shapes(5), corner, settings=settings(max_examples=2000)).n_iters <= 5


def test_only_the_strategies_need_hypothesis():
    script = "import sys; sys.modules.update(hypothesis=None, pytest=None)\n"
    script += "from graphcap.testing import *\nprint('imported')\nloop_shapes()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "imported" in result.stdout
    assert "loop_shapes needs Hypothesis" in result.stderr
