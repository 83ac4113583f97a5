"""Beside a Warp whose internals differ, graphcap imports, says so once, and gives eager's results."""

import pytest
from support import run_python

DOCTORED = {
    "a function is gone": ("del context._build_kernel_launch_bounds", "it has no warp._src.context._build_kernel_"),
    "a class is gone": ("del warp._src.apic.types.APICLaunchInfo", "it has no warp._src.apic.types.APICLaunchInfo"),
    "a base class is gone": ("del warp._src.types.scalar_base", "it has no warp._src.types.scalar_base"),
    "a hooked method is gone": ("del wp.array._init_from_data", "it has no warp._src.types.array._init_from_data"),
    "a hooked function takes more": (
        "context.capture_launch = lambda graph, stream=None, flags=0: None",
        "capture_launch takes (graph, stream, flags), not (graph, stream)",
    ),
    "a hooked function is native": ("context.capture_end = print", "capture_end is not a Python function"),
    "a called function needs more": (
        "context._build_cpu_args_structs = lambda kernel, hooks, params, adjoint, layout: None",
        "_build_cpu_args_structs takes (kernel, hooks, params, adjoint, layout)",
    ),
    "a field is gone": ("del warp._src.apic.types.APICLaunchInfo.kernel_dim", "APICLaunchInfo has no kernel_dim"),
    "a descriptor has moved": (
        "warp._src.types.indexedarray_t = warp._src.types.array_t",
        "is laid out differently",
    ),
    "a native takes more": (
        "wp.init(); context.runtime.core.wp_cuda_launch_kernel.argtypes += [ctypes.c_int]",
        "wp_cuda_launch_kernel takes 12 arguments, not 11",
    ),
    "it is too old": ("wp.__version__ = '1.16.0'", "Warp 1.16.0: it is older than 1.17"),
}

START = """
import ctypes
import warnings

import warp as wp
import warp._src.apic.types
from warp._src import context

wp.config.log_level = wp.LOG_WARNING

@wp.kernel
def count(x: wp.array(dtype=int), active: wp.array(dtype=int)):
    x[0] += 1
    active[0] = wp.where(x[0] % 5 == 0, 0, 1)

x, active = wp.zeros(1, dtype=int, device="cpu"), wp.zeros(1, dtype=int, device="cpu")
wp.launch(count, 1, [x, active], device="cpu")
x.zero_()
"""

STEPS = """
import graphcap
import graphcap.scratch

@graphcap.bounded_loop(n_iters=100, active=lambda: active)
def to_next_five():
    wp.launch(count, 1, [x, active], device="cpu")

def step():
    active.fill_(1)
    to_next_five()

first, second, off = graphcap.captured(step), graphcap.captured(lambda: step()), graphcap.captured(step, enabled=False)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", graphcap.GraphcapWarning)
    off()
    assert not caught
    for _ in range(4):
        first(), second()
    with graphcap.verify():
        first()
assert x.numpy()[0] == 50
assert [graphcap.stats(stage).eager for stage in (first, second)] == [5, 4]
(warning,) = caught
assert warning.category is graphcap.FallbackWarning and warning.filename == __file__
assert f"Warp {wp.__version__}" in graphcap.stats(second).reason
assert "does not support" in str(graphcap.explain(second))
print("warning:", warning.message)
try:
    graphcap.captured(step, strict=True)()
except graphcap.NotCapturableError as error:
    print("strict:", error)
assert x.numpy()[0] == 50

from graphcap.__main__ import main
assert main(["doctor"]) == 1
"""


@pytest.mark.parametrize("case", DOCTORED)
def test_stages_run_eagerly_with_one_warning(tmp_path, case):
    edit, difference = DOCTORED[case]
    output = run_python(tmp_path, START, "import sys; sys.modules['torch'] = None", edit, STEPS)
    warning, strict, doctor = output[output.index("warning:") :].split("\n", 2)
    assert "runs eagerly: graphcap does not support Warp 1." in warning and difference in warning
    assert strict.startswith("strict:") and difference in strict
    assert ", not supported" in doctor and "Every stage runs eagerly" in doctor
    assert difference.removeprefix("Warp 1.16.0: ") in doctor


def test_a_called_function_may_gain_an_optional_parameter(tmp_path):
    edit = """
        before = context._normalize_launch_dim
        context._normalize_launch_dim = lambda dim, strictly=False: before(dim)

        import graphcap
        step = graphcap.captured(lambda: wp.launch(count, 1, [x, active], device="cpu"), strict=True)
        for _ in range(4):
            step()
        print(x.numpy()[0], graphcap.stats(step).replays)
        """
    assert run_python(tmp_path, START, edit).split()[-2:] == ["4", "2"]
