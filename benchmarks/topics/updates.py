"""Updates with sampling, second derivatives, solvers and libraries in them, beside plain calls and a hand graph."""

import itertools
import statistics
import time

import frameworks
import torch
import updates
import warp as wp
from harness import Row, joined, mode_of, most_lost, reason_of, wait_for_the_compiler
from learners import hand_graph

import graphcap

_CALLS, _MOST_CALLS = 60, 600
_AGAINST_PLAIN = updates.AGAINST_PLAIN | frameworks.AGAINST_PLAIN


def by_hand(update):
    """Return a function that captures the update in its first call, and then launches that graph."""
    made = []

    def launch(*given):
        if not made:
            made.append(hand_graph(update, given))
        return made[0](*given)

    return launch


def start(bench, workload, wrap, calls):
    """Return the workload's step, and the results and the seconds of its first calls."""
    torch.manual_seed(0)
    step = workload(updates.Setup(wp.device_to_torch(bench.device), wrap, bench.quick, wrap is by_hand))
    numbers, results, seconds = itertools.count(), [], []
    for _ in range(calls):
        began = time.perf_counter()
        results.append(step(next(numbers)))
        bench.sync()
        seconds.append(time.perf_counter() - began)
        wait_for_the_compiler()
    return lambda: step(next(numbers)), results, seconds


def note_on(stage, expected, found, counts=None):
    return joined(
        f"{'equals' if all(map(torch.equal, expected, found)) else 'DIFFERS from'} eager",
        f"{(counts or graphcap.stats(stage)).in_graphs:.0%} in graphs",
        reason_of(stage),
    )


def measure(bench, workload):
    stages, calls = [], bench.size(_CALLS, 12)
    start(bench, workload, lambda update: update, 2)  # which loads the kernels
    plain, expected, plain_seconds = start(bench, workload, lambda update: update, calls)
    ours, found, seconds = start(bench, workload, lambda f: stages.append(graphcap.captured(f)) or stages[0], calls)
    while "behind plain calls" in reason_of(stages[0]) and calls < _MOST_CALLS:  # it has further paths to pay for
        bench.seconds(ours, _CALLS)
        calls += _CALLS
    steps = {"eager": plain, "graphcap": ours}
    if workload in updates.AGAINST_HAND and bench.device.is_cuda:
        steps["hand"] = start(bench, workload, by_hand, 1)[0]
    times = bench.compare(steps, max(round(0.05 / plain_seconds[-1]), 2), rounds=5)
    note = joined(note_on(stages[0], expected, found), f"timed after {calls} calls")
    peer, least = ("hand", 0.95) if "hand" in steps else ("eager", _AGAINST_PLAIN.get(workload, 1))
    name, ratio = workload.__name__.replace("_", " ").capitalize(), times[peer] / times["graphcap"]
    yield Row(f"{name}: faster than {peer}", ratio, "x", bench.on_gpu(">=", least), mode_of(stages[0]), times, note)
    yield Row("  Time lost on the way", most_lost(seconds, plain_seconds), "s", ("<=", 5))


def benchmark_of(workload):
    def benchmark(bench):
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield from measure(bench, workload)

    benchmark.__name__ = workload.__name__
    return benchmark


def lightning_step(bench):
    """The trainer owns the loop, so this times its batches: the step, the backward pass and the optimiser."""

    def fit(wrap):
        torch.manual_seed(0)
        setup = updates.Setup(wp.device_to_torch(bench.device), wrap, bench.quick)
        return frameworks.lightning_fit(setup, bench.size(200, 12))

    _, (expected, plain_seconds, _), (found, seconds, model) = map(fit, [lambda step: step] * 2 + [graphcap.captured])
    stage, both = model.training_step, {"eager": plain_seconds, "graphcap": seconds}
    times = {name: 1e6 * statistics.median(each[len(each) // 2 :]) for name, each in both.items()}
    ratio, note = times["eager"] / times["graphcap"], note_on(stage, expected, found, model.counts)
    yield Row("Lightning step: faster than eager", ratio, "x", bench.on_gpu(">=", 1), mode_of(stage), times, note)
    yield Row("  Time lost on the way", most_lost(seconds, plain_seconds), "s", ("<=", 5))


BENCHMARKS = (*map(benchmark_of, (updates.residual_network, *_AGAINST_PLAIN)), lightning_step)
"""The other updates that a hand graph can hold are in the topic ``fusion``."""
