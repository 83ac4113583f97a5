"""Other people's steps, unmodified."""

import importlib
import warnings

import numpy as np
import pytest
import warp as wp
import warp.optim
import warp.optim.linear
import warp.sparse
from support import on_graphs, square

import graphcap

mujoco_warp = pytest.importorskip("mujoco_warp")
real_steps = pytest.importorskip("real_steps")


def assert_like_eager(device, make, decorate=lambda sim: graphcap.captured(sim.step), steps=40, noise=None):
    """Bitwise, or on CUDA within what two eager runs differ by. ``noise``: by array, what they can differ by."""
    plain, again, sim = make(), make() if device.is_cuda else None, make()
    step = decorate(sim)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.FallbackWarning)
        for _ in range(steps):
            plain.step(), step()
            if again is not None:
                again.step()
    for name, array in plain.arrays().items():
        expected = array.numpy()
        assert np.isfinite(expected).all()
        spread = 0.0 if again is None else np.abs(again.arrays()[name].numpy() - expected).max()
        if noise is not None and device.is_cuda:
            spread = max(spread, noise[name])
        np.testing.assert_allclose(sim.arrays()[name].numpy(), expected, rtol=0, atol=10 * spread, err_msg=name)
    return step


def humanoid(solver, is_ordered=False):
    sim = real_steps.Humanoid(solver=solver)
    sim.m.opt.warn_overflow = 0
    if is_ordered:
        sim.m.opt.deterministic = mujoco_warp.DeterminismType.CONTACTS | mujoco_warp.DeterminismType.CONSTRAINT
    return sim


@pytest.mark.parametrize("solver", ["newton", "cg"])
def test_mujoco_warp(device, solver):
    step = graphcap.captured(stage="physics")(mujoco_warp.step)
    assert_like_eager(device, lambda: humanoid(solver), lambda sim: lambda: step(sim.m, sim.d))
    assert graphcap.stats(step).replays >= 37


def test_mujoco_warp_stays_equal(device):
    """With its contacts sorted: their order otherwise comes from atomics, and varies between two plain runs too."""
    step, steps = graphcap.captured(mujoco_warp.step), 1000 if device.is_cuda else 40
    assert_like_eager(device, lambda: humanoid("newton", True), lambda sim: lambda: step(sim.m, sim.d), steps)
    assert on_graphs(step) >= 0.9


@pytest.mark.parametrize("substeps", [1, 3, 4])
@pytest.mark.parametrize("solver", ["xpbd", "semi_implicit"])
def test_newton(device, solver, substeps):
    steps = 1000 if device.is_cuda and (solver, substeps) == ("xpbd", 1) else 40
    step = assert_like_eager(device, lambda: real_steps.pendulum(solver, substeps), steps=steps)
    assert graphcap.stats(step).replays >= steps - 4


def test_newton_cloth(device):
    """Its springs add by atomics. Eager runs end up to 3e-6 apart, but any two of them often agree by chance."""
    noise = {"particle_q": 1e-6, "particle_qd": 1e-3}
    assert on_graphs(assert_like_eager(device, real_steps.cloth, noise=noise)) >= 0.7


def test_featherstone(device):
    step = assert_like_eager(device, lambda: real_steps.pendulum("featherstone"))
    assert device.is_cpu or on_graphs(step) >= 0.5


class Example:
    def __init__(self, name, own_graph, **arguments):
        self.example = importlib.import_module(f"warp.examples.core.example_{name}").Example(**arguments)
        self.example.use_graph_capture = own_graph
        self.step = self.example.step

    def arrays(self):
        return {name: array for name, array in vars(self.example).items() if isinstance(array, wp.array)}


@pytest.mark.parametrize(
    ("name", "own_graph"), [("fluid", True), ("fluid", False), ("wave", False), ("dem", True), ("dem", False)]
)
def test_warp_examples(device, monkeypatch, name, own_graph):
    monkeypatch.setattr(wp.ScopedTimer, "enabled", device.is_cuda)
    arguments = {} if name == "fluid" else {"stage_path": None}
    steps = 40 if device.is_cuda else 3 if name == "dem" else 8
    step = assert_like_eager(device, lambda: Example(name, own_graph, **arguments), steps=steps)
    # With its own graph, DEM launches nothing else that a graph could hold.
    assert device.is_cpu or (name, own_graph) == ("dem", True) or on_graphs(step) >= 0.7


class Fit:
    def __init__(self):
        self.x, self.loss = wp.full(1, 3.0, requires_grad=True), wp.zeros(1, requires_grad=True)
        self.adam = warp.optim.Adam([self.x], lr=0.05)

    def step(self):
        self.tape = wp.Tape()
        with self.tape:
            wp.launch(square, 1, [self.x], [self.loss])
        self.tape.backward(self.loss)
        self.adam.step([self.x.grad])
        self.tape.zero()

    def arrays(self):
        return {"x": self.x, "loss": self.loss}


def test_tape_with_adam(device):
    assert on_graphs(assert_like_eager(device, Fit)) >= 0.7


class Solve:
    def __init__(self, check_every):
        size, self.check_every = 64, check_every
        matrix = 2.5 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)
        self.a, self.b, self.x = wp.array(matrix, dtype=float), wp.ones(size, dtype=float), wp.zeros(size)

    def step(self):
        self.x.zero_()
        warp.optim.linear.cg(self.a, self.b, self.x, tol=1e-5, maxiter=60, check_every=self.check_every)
        wp.copy(self.b, self.x, count=8)

    def arrays(self):
        return {"x": self.x}


@pytest.mark.parametrize("check_every", [0, 10])
def test_conjugate_gradient(device, check_every):
    step = assert_like_eager(device, lambda: Solve(check_every))
    assert device.is_cpu or on_graphs(step) >= 0.7
