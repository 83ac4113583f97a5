"""Beside a torch whose internals differ, only the stages that use torch run eagerly."""

import pytest
from support import run_python

from graphcap import _torch

pytest.importorskip("torch")

DOCTORED = {
    "as 2.8": ("del torch._C._get_fp32_precision_getter", "it has no torch._C._get_fp32_precision_getter"),
    "as 2.3": (
        "del torch._C._get_fp32_precision_getter, torch._C._has_storage, torch.get_autocast_dtype\n"
        "del torch._C.TensorBase, torch._C.DisableTorchFunctionSubclass, torch._C._InferenceMode\n"
        "torch.is_autocast_enabled = lambda: False",
        "and 5 more, which `graphcap doctor` lists",
    ),
    "another signature": (
        "trees = torch.utils._pytree; real = trees.tree_leaves; trees.tree_leaves = lambda root: real(root)",
        "takes (root), not (tree)",
    ),
    "only its number": ("", "it knows versions 2.11 to"),
    "a hook is native": ("torch.cuda.synchronize = print", "torch.cuda.synchronize is not a Python function"),
}

START = """
import sys
import warnings

import torch
import warp as wp

import graphcap

wp.config.log_level = wp.LOG_WARNING
wp.set_device("{device}")

@wp.kernel
def add(x: wp.array(dtype=float), amount: float):
    x[0] += amount

x = wp.zeros(1)
tensor = wp.to_torch(x)
torch.__version__ = "2.0.99"

def bump():
    wp.launch(add, 1, [x, 1.0])

def served(step, calls=6, **options):
    x.zero_()
    stage = graphcap.captured(step, **options)
    for _ in range(calls):
        stage()
    found = graphcap.stats(stage)
    return x.numpy()[0], found.eager + found.captures, found.replays, found.follows, found.reason
"""

STEPS = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", graphcap.GraphcapWarning)
    assert served(bump) == (6, 2, 4, 0, None)
    with graphcap.verify():
        assert served(bump) == (6, 2, 4, 0, None)
    assert served(lambda: (bump(), bump(), x.numpy(), sys.getallocatedblocks()))[3] >= 3
    assert not caught
    assert not {"graphcap._torch.dispatch", "graphcap._torch.calls", "graphcap._torch.tensors"} & sys.modules.keys()

    ways = [
        (lambda: (bump(), tensor.mul_(2.0)), 126),
        (lambda: (bump(), tensor.__setitem__(0, (tensor * 2.0)[0])), 126),
        (lambda: wp.launch(add, 1, [tensor, 1.0]), 6),
        (lambda: wp.launch(add, 1, [x, float(torch.is_grad_enabled())]), 6),
        (lambda: wp.launch(add, 1, [x, torch.ones(()).item()]), 6),
    ]
    for step, expected in ways:
        *found, reason = served(step)
        assert found == [expected, 6, 0, 0] and "torch 2.0.99" in reason, (found, reason)

    # A stage that has begun to follow meets torch in a rare branch, with work pending.
    calls = iter(range(99))
    assert served(lambda: (x.numpy(), bump(), bump(), next(calls) == 7 and tensor.mul_(2.0)), 10)[0] == 36
assert torch._C._len_torch_dispatch_stack() == 0
(warning,) = caught
print("warning:", warning.category.__name__, warning.message)
try:
    served(ways[0][0], strict=True)
except graphcap.NotCapturableError as error:
    print("strict:", error)

from graphcap.__main__ import main
assert main(["doctor"]) == 0
"""


def test_this_version_is_supported():
    assert _torch.mismatch() is None


@pytest.mark.parametrize("case", DOCTORED)
def test_only_stages_that_use_torch_run_eagerly(tmp_path, device, case):
    edit, difference = DOCTORED[case]
    output = run_python(tmp_path, START.format(device=device), edit, STEPS)
    warning, strict, doctor = output[output.index("warning:") :].split("\n", 2)
    assert "FallbackWarning" in warning and "does not support torch 2.0.99" in warning and difference in warning
    assert strict.startswith("strict:") and difference in strict
    assert ", not supported" in doctor and "A stage that uses torch runs eagerly" in doctor


def test_if_its_ops_cannot_be_heard_every_stage_runs_eagerly(tmp_path):
    steps = """
        del torch.utils._python_dispatch._get_current_dispatch_mode
        print(served(bump))
        """
    output = run_python(tmp_path, START.format(device="cpu"), steps)
    assert ", 6, 0, 0, 'graphcap does not support torch 2.0.99" in output
