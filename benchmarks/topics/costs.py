"""Decorating is never a loss: whole runs of steps that suit graphs badly, with every call counted."""

import itertools
import random

import numpy as np
import torch
import warp as wp
from harness import MIB, Row, Times, joined, mode_of, most_lost, named, reason_of
from learners import Ppo, mlp

import graphcap

MOST_LOST = 5


def changing_length(wrap, device, size):
    """A batch has a new length every ten calls."""
    learner = Ppo(device)
    update, batch = wrap(learner.update), Ppo.batch(size(4096, 64), device)
    return update, lambda number: update(*(part[: 16 + number // 10] for part in batch))


def several_sizes(wrap, device, size):
    learner = Ppo(device)
    update, batches = wrap(learner.update), [Ppo.batch(size(8192 + 512 * at, 8 + at), device) for at in range(6)]
    return update, lambda number: update(*batches[number % 6])


def minibatches(wrap, device, size):
    """Twenty passes, each of which adapts the learning rate and keeps its loss in a list."""
    learner, batch = Ppo(device), Ppo.batch(size(4096, 16), device)

    @wrap
    def update():
        losses = []
        for _ in range(size(5, 1)):
            for rows in torch.randperm(len(batch[0]), device=device).chunk(4):
                losses.append(learner.update(*(part[rows] for part in batch)).item())
                learner.optimiser.param_groups[0]["lr"] *= 0.99 if losses[-1] > losses[0] else 1.01
        return sum(losses)

    return update, lambda _: update()


def adaptive_steps(wrap, device, size):
    """Heun's method with step size control, which reads its error back in each pass."""
    slope = mlp(2, 64, 2).to(device).requires_grad_(False)

    @wrap
    def solve(y):
        now, step = 0.0, 0.1
        while now < size(2, 0.3):
            first = slope(y)
            second = slope(y + step * first)
            error = (step * (second - first)).abs().max().item() / 1e-3
            if error <= 1:
                now, y = now + step, y + step / 2 * (first + second)
            step *= min(2.0, 0.9 / (error + 1e-9) ** 0.5)
        return y

    return solve, lambda _: solve(torch.randn(64, 2, device=device))


def rare_contacts(wrap, device, size):
    """One test for each pair of bodies, of which about two hold in a call."""
    count, draw = size(16, 4), random.Random(0)
    pairs, near = list(itertools.combinations(range(count), 2)), np.zeros((count, count), bool)
    speeds = torch.randn(count, 3, device=device)

    @wrap
    def step():
        for _ in range(20):
            speeds.sub_(0.01 * speeds.tanh())
        for first, second in pairs:
            if near[first, second]:
                speeds[first] += 0.1 * (speeds[second] - speeds[first]).clamp(-1, 1)

    def call(_):
        near[:] = False
        near[draw.choice(pairs)] = near[draw.choice(pairs)] = True
        step()

    return step, call


def large_inputs(wrap, device, size):
    """Each call has another input of 64 MiB, of which it reads little."""
    batches = [torch.ones(size(16 << 20, 256), device=device) for _ in range(12)]
    step = wrap(lambda x: (x[:256] + 1).sin().square().sum())
    return step, lambda number: step(batches[number % 12])


def large_kernels(wrap, device, size):
    """A few matrix products fill the device, so no launch is waited for."""
    width = size(2048, 16)
    network, x = mlp(width, width, width, width).to(device).requires_grad_(False), torch.randn(2 * width, width)
    step, x = wrap(lambda x: network(x).sum()), x.to(device)
    return step, lambda _: step(x)


def long_chain(wrap, device, size):
    """Eighty ops on 16 MiB each, with a read-back after every twenty."""
    x = torch.randn(size(4 << 20, 256), device=device)

    @wrap
    def step():
        total = 0.0
        for _ in range(4):
            y = x
            for _ in range(10):
                y = y.sin() * 1.01
            total += y.sum().item()
        return total

    return step, lambda _: step()


def whole_run(bench, make, wrap, calls):
    """Return the step, its ``Start``, each call's seconds, and the most mebibytes in tensors."""
    torch.manual_seed(0)
    before, numbers = bench.memory(), itertools.count()
    if bench.device.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    step, call = make(wrap, wp.device_to_torch(bench.device), bench.size)
    start, seconds = bench.settle(lambda: call(next(numbers)), calls, before, patience=0)
    return step, start, seconds, torch.cuda.max_memory_allocated() / MIB - before if bench.device.is_cuda else 0


def measure(bench, make, full_calls):
    calls, label = bench.size(full_calls, 8), make.__name__.replace("_", " ").capitalize()
    make(lambda step: step, wp.device_to_torch(bench.device), bench.size)[1](0)  # loads kernels and libraries
    _, own, plain, peak = whole_run(bench, make, lambda step: step, calls)
    stage, start, ours, _ = whole_run(bench, make, graphcap.captured, calls)
    times = {name: np.mean(run[-calls // 4 :]) * 1e6 for name, run in (("eager", plain), ("graphcap", ours))}
    times = Times(times, {"graphcap": start._replace(mebibytes=start.mebibytes - own.mebibytes)})
    note = joined(f"{calls:,} calls take {sum(ours):.1f} s against {sum(plain):.1f} s", reason_of(stage))
    lost, target = most_lost(ours, plain), bench.on_gpu("<=", MOST_LOST)
    yield Row(f"{label}: lost beyond a tenth", lost, "s", target, mode_of(stage), times, note)
    target, note = bench.on_gpu("<=", 1.25 * peak + 128), f"plain calls peak at {peak:.0f} MiB"
    yield Row("  All memory held", start.mebibytes, "MiB", target, note=note)


def scaling(bench):
    """A capture of many live temporaries, each of which is read back."""
    x, times = wp.zeros(4), {}

    def step(count):
        for array in [wp.clone(x) for _ in range(count)]:
            array.numpy()

    for count in bench.size((300, 3000), (3, 30)):
        stage = graphcap.captured(step)
        times[f"{count} temporaries"] = bench.seconds(lambda stage=stage, count=count: stage(count), 3) * 1e6
    small, large = times.values()
    yield Row("A capture of ten times the size", large / small, "x", bench.on_gpu("<=", 15), mode_of(stage), times)


_CALLS = {
    changing_length: 600,
    several_sizes: 240,
    minibatches: 24,
    adaptive_steps: 200,
    rare_contacts: 2000,
    large_inputs: 400,
    large_kernels: 200,
    long_chain: 100,
}
BENCHMARKS = (*(named(make.__name__, measure, make, calls) for make, calls in _CALLS.items()), scaling)
