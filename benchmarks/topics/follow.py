"""Steps that do something new on every call. A hand-written graph of these would be wrong, so eager is the baseline."""

import contextlib
import functools
import gc
import io

import numpy as np
import warp as wp
import warp.optim
from harness import Row, agreement, hand_capture, joined, mode_of, reason_of, share_on_graphs
from small_steps import Clocked
from warp.examples.core import example_fluid, example_wave
from warp.optim import linear

import graphcap


@wp.kernel
def predict(weights: wp.array(dtype=float), inputs: wp.array(dtype=float), outputs: wp.array(dtype=float)):
    i = wp.tid()
    outputs[i] = wp.tanh(weights[i] * inputs[i])


@wp.kernel
def squared_error(outputs: wp.array(dtype=float), wanted: wp.array(dtype=float), loss: wp.array(dtype=float)):
    i = wp.tid()
    wp.atomic_add(loss, 0, (outputs[i] - wanted[i]) * (outputs[i] - wanted[i]))


@wp.kernel(enable_backward=False)
def diffuse(x: wp.array(dtype=float), y: wp.array(dtype=float), z: wp.array(dtype=float), alpha: float, beta: float):
    i = wp.tid()
    product = 2.05 * x[i]
    if i > 0:
        product -= x[i - 1]
    if i < x.shape[0] - 1:
        product -= x[i + 1]
    z[i] = alpha * product + wp.where(beta == 0.0, 0.0, beta * y[i])


class Training:
    """A tape, its backward pass and Adam, whose step number changes on every call."""

    def __init__(self, size=1024):
        inputs, wanted = np.random.default_rng(0).uniform(-1, 1, (2, size))
        self.inputs, self.wanted = wp.array(inputs, dtype=float), wp.array(wanted, dtype=float)
        self.weights, self.outputs, self.loss = (wp.zeros(n, dtype=float, requires_grad=True) for n in (size, size, 1))
        self.optimizer = warp.optim.Adam([self.weights], lr=0.01)

    def step(self):
        self.loss.zero_()
        with wp.Tape() as tape:
            wp.launch(predict, dim=self.weights.shape, inputs=[self.weights, self.inputs], outputs=[self.outputs])
            wp.launch(squared_error, dim=self.weights.shape, inputs=[self.outputs, self.wanted], outputs=[self.loss])
        tape.backward(self.loss)
        self.optimizer.step([self.weights.grad])
        tape.zero()


class Solving:
    """Warp's conjugate gradient solver on a tridiagonal system."""

    def __init__(self, size, **options):
        self.b = wp.array(np.random.default_rng(0).random(size), dtype=float)
        self.x, self.options = wp.zeros_like(self.b), options
        self.matrix = linear.LinearOperator((size, size), wp.float32, self.b.device, self.multiply)

    @staticmethod
    def multiply(x, y, z, alpha, beta):
        wp.launch(diffuse, dim=x.shape, inputs=[x, y, z, alpha, beta])

    def step(self):
        self.x.zero_()
        linear.cg(self.matrix, self.b, self.x, tol=1.0e-4, maxiter=200, **self.options)


def with_python(step):
    """The step beside a call that a replay cannot make, so that its Python must really run."""

    def counting():
        gc.get_count()
        step()

    return graphcap.captured(counting)


def against_eager(bench, label, make, result, calls, target, share=None, rounds=7):
    eager, ours, running = make(), make(), make()
    stage = graphcap.captured(ours.step)
    steps = {"eager": eager.step, "graphcap": stage, "Python runs": with_python(running.step)}
    times = bench.compare(steps, calls, rounds=rounds)
    note = joined(agreement([getattr(ours, result).numpy()], [getattr(eager, result).numpy()]), reason_of(stage))
    name, ratio = f"{label}: faster than eager", times["eager"] / times["graphcap"]
    yield Row(name, ratio, "x", target, mode_of(stage), times, note)
    if share is not None:
        yield Row(f"{label}: calls on graphs", 100 * share_on_graphs(stage), "%", bench.on_gpu(">=", share))


def fluid_without_its_graph():
    example = example_fluid.Example()
    example.use_graph_capture = False
    return example


def fluid(bench):
    target = bench.on_gpu(">=", 8)
    yield from against_eager(bench, "Fluid example", fluid_without_its_graph, "rho0", 20, target, 70)


def fluid_with_its_graph(bench):
    yield from against_eager(bench, "Fluid, own graph on", example_fluid.Example, "rho0", 40, bench.on_gpu(">", 1))


def wave(bench):
    def make():
        return example_wave.Example(stage_path=None)

    yield from against_eager(bench, "Wave example", make, "sim_verts", 30, bench.on_gpu(">=", 5), 70)


def wave_with_its_timer(bench):
    wp.ScopedTimer.enabled = True
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            make = functools.partial(example_wave.Example, stage_path=None)
            rows = list(against_eager(bench, "Wave, timer on", make, "sim_verts", 30, bench.on_gpu(">=", 10)))
    finally:
        wp.ScopedTimer.enabled = False
    yield from rows


def adam(bench):
    yield from against_eager(bench, "Tape and Adam", Training, "weights", 100, bench.on_gpu(">=", 2), 70)


def cg_on_the_device(bench):
    size = bench.size(4096, 64)
    yield from against_eager(bench, "cg, check_every=0", lambda: Solving(size, check_every=0), "x", 10, None, 70)


def cg_with_host_checks(bench):
    size = bench.size(4096, 64)
    target = bench.on_gpu(">", 1)  # the gain is smaller than the host's drift, so the batches are short and many
    yield from against_eager(bench, "cg, host checks", lambda: Solving(size), "x", 2, target, rounds=101)


def unchanged_launch(bench):
    """The slope between two lengths of chain, which leaves out the fixed cost of a call."""
    stages = {f"{count} launches": with_python(Clocked(1, count).step) for count in (10, 110)}
    times = bench.host_times(stages, 2, rounds=100)
    short, long = times.values()
    mode = mode_of(stages["110 launches"])
    yield Row("Host time per unchanged launch", (long - short) / 100, "µs", bench.on_gpu("<=", 2.5), mode, times)


def new_float(bench):
    eager, frozen, recaptured, ours = (Clocked(10) for _ in range(4))
    eager.step()
    ours.step()
    stage = graphcap.captured(ours.step)
    steps = {
        "eager": eager.step,
        "frozen graph": hand_capture(frozen.step),
        "recapture": lambda: hand_capture(recaptured.step)(),
        "graphcap": stage,
        "Python runs": with_python(Clocked(10).step),
    }
    times = bench.compare(steps, 200, rounds=21)
    note, mode = joined(agreement([ours.x.numpy()], [eager.x.numpy()]), reason_of(stage)), mode_of(stage)
    ratio = times["graphcap"] / times["frozen graph"]
    yield Row("New float to 10 kernels / frozen graph", ratio, "x", bench.on_gpu("<=", 2.5), mode, times, note)
    ratio = times["recapture"] / times["graphcap"]
    yield Row("New float: faster than recapturing", ratio, "x", bench.on_gpu(">=", 7), mode)


BENCHMARKS = (
    new_float,
    unchanged_launch,
    fluid,
    fluid_with_its_graph,
    wave,
    wave_with_its_timer,
    adam,
    cg_on_the_device,
    cg_with_host_checks,
)
