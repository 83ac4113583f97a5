"""Steps that launch Triton's kernels. On the CPU these run in its interpreter."""

import importlib.util
import pathlib

import pytest
from support import run_python

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")

START = """
import os
import sys
import types
import warnings

DEVICE = "{device}"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))
sys.path.insert(0, {tests!r})

import pytest
import torch
import triton
import triton.language as tl
import warp as wp
from support import add, twins
from training_support import Learner, learners

import graphcap

wp.config.log_level = wp.LOG_WARNING
wp.set_device(DEVICE)
warnings.simplefilter("error", graphcap.GraphcapWarning)

def scale(x, out, gain, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < size) * gain + BLOCK, mask=at < size)

def worlds(launch, kernel=triton.jit, between=lambda world, number: None, **options):
    def make():
        world = types.SimpleNamespace(kernel=kernel(scale), size=12, gain=0.5, x=wp.zeros(12), calls=0)
        state = wp.to_torch(world.x)

        def step(x):
            wp.launch(add, 1, [world.x, 1.0])
            out = x.sin().cos().exp().sqrt()
            launch(world, out.clone(), state)
            launch(world, state, out)
            world.calls += 1
            return out.sin().cos().exp().sum()

        def call(step, number):
            between(world, number)
            return step(torch.arange(12.0, device=DEVICE) + number)

        return step, call, world.x

    return twins(make, 30, last=8, **options)
"""

LAUNCHES = """
worlds(lambda world, x, out: world.kernel[(3,)](x, out, world.gain, 12, BLOCK=4))
worlds(lambda world, x, out: world.kernel[(3,)](x, out, 1.0 / (1 + world.calls), 12, BLOCK=4))

def by_a_grid(world, x, out, **options):
    world.kernel[lambda meta: (triton.cdiv(world.size, meta["BLOCK"]),)](x, out, world.gain, x.numel(), **options)

def shrink(world, number):
    world.size, world.gain = (12, 0.5) if number < 12 else (4, 0.25)

def guessed(function):
    return triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["size"]) // 4})(triton.jit(function))

def tuned(function):
    configs, times = [triton.Config({"BLOCK": size}) for size in (2, 4)], iter(range(1000, 0, -1))
    bench = lambda run, quantiles: [next(times)] * 3
    return triton.autotune(configs, key=["gain"], do_bench=bench)(triton.jit(function))

worlds(lambda world, x, out: by_a_grid(world, x, out, BLOCK=4), between=shrink)
worlds(by_a_grid, guessed, shrink)
worlds(by_a_grid, tuned, shrink)

def resizes(world, x, out):
    world.size = 4
    by_a_grid(world, x, out, BLOCK=4)

def counts(world, x, out):
    def grid(meta):
        world.size += 1
        return (3,)

    world.kernel[grid](x, out, world.gain, 12, BLOCK=4)

for launch, reason in ((resizes, "reads something that the step has changed"), (counts, "changes an older object")):
    with pytest.warns(graphcap.FallbackWarning, match=rf"{reason}.*program.py:\\d+"):
        worlds(launch, between=lambda world, number: setattr(world, "size", 12), bodies=8)

class Binaries:
    \"""As on a GPU, a launch gives the binary that it has picked.\"""

    def __init__(self, function):
        self.fn, self.binary = triton.jit(function), types.SimpleNamespace(registers=2.0)
        self.arg_names = self.fn.arg_names

    def run(self, *args, **kwargs):
        self.fn.run(*args, **kwargs)
        return self.binary

def uses_the_binary(world, x, out):
    out *= world.kernel[(3,)](x, out, 0.25, 12).registers

worlds(uses_the_binary, lambda function: triton.heuristics({"BLOCK": lambda given: 4})(Binaries(function)))

kernel = triton.jit(scale)

def scaled(x, gain):
    x, out = x.contiguous(), torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, gain, x.numel(), BLOCK=8)
    return out

class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: scaled(x, 0.5))
    backward = staticmethod(lambda ctx, gradient: scaled(gradient, 0.25))

def make():
    learner = Learner(DEVICE)

    def update(x):
        learner.optimiser.zero_grad()
        Scale.apply(learner.net(x)).square().mean().backward()
        learner.optimiser.step()

    return learner, update

learners(make, 30)
"""

IN_GRAPHS = """
import stand_in_capturer

stand_in_capturer.register()
"""


def test_launches(device, tmp_path):
    start = START.format(device=device, tests=str(pathlib.Path(__file__).parents[1]))
    run_python(tmp_path, start, IN_GRAPHS * device.is_cpu, LAUNCHES)
