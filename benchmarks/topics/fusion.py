"""Fused graphs beside plain calls, a hand graph, ``torch.compile`` and graphcap without fusion."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import decoders
import torch
import updates
from harness import Row, entries_of, in_a_fresh_process, joined, mode_of, most_lost
from learners import Ppo
from rewards import legged_rewards

import graphcap
from graphcap._cuda import compiler
from topics.updates import by_hand, note_on, start

_CALLS = 200
"""The results of so many calls are compared, and about half of those come from fused graphs."""


def ppo_update(setup, rows=4096):
    learner = Ppo(setup.device, capturable=setup.is_by_hand)
    batch = Ppo.batch(setup.size(rows, 8), setup.device)
    update = setup.wrap(lambda: learner.update(*batch))
    return lambda number: update()


def large_ppo_update(setup):
    """Its kernels fill the device, so fusing has little to give, and must cost nothing."""
    return ppo_update(setup, 24_576)


TARGETS = {
    legged_rewards: 8,
    ppo_update: 1.4,
    large_ppo_update: 1,
    updates.soft_actor_critic: 1.5,
    updates.physics_informed: 1.5,
    updates.molecular_dynamics: 1.5,
    decoders.one_token: 1.3,
}
"""Each is to be so many times as fast as a hand graph."""


def by_compile(work):
    compiled = torch.compile(work, mode="reduce-overhead")

    def call(*given):
        torch.compiler.cudagraph_mark_step_begin()
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, compiled(*given))

    return call


def tuners_of(stage):
    segments = (each for entry in entries_of(stage) for path in entry.plan.paths for each in path.segments)
    return [graph.tuner for segment in segments for graph in segment.graphs.values() if graph.tuner is not None]


def beside_compile(bench, workload, expected, times):
    """Add the time of ``torch.compile``, and return a note on it. It comes last, as it changes torch's own classes."""
    try:
        step, found, seconds = start(bench, workload, by_compile, 8)
    except RuntimeError as error:
        return f"compile fails: {str(error).strip().splitlines()[0][:50]}"
    times |= bench.compare({"compile": step}, 10, rounds=3)
    results = "equal" if all(map(torch.equal, expected, found)) else "other"
    return f"compile takes {sum(seconds):.0f} s, with {results} results"


def measure(bench, workload):
    stages, calls = [], bench.size(_CALLS, 12)
    start(bench, workload, lambda step: step, 2)  # which loads the kernels
    plain, expected, plain_seconds = start(bench, workload, lambda step: step, calls)
    ours, found, seconds = start(bench, workload, lambda f: stages.append(graphcap.captured(f)) or stages[0], calls)
    unfused = start(bench, workload, functools.partial(graphcap.captured, fuse=False), calls)[0]
    steps = {"graphcap": ours, "fuse=False": unfused}
    if bench.device.is_cuda:
        steps["hand"] = start(bench, workload, by_hand, 1)[0]
    times = bench.compare(steps, 100, rounds=5)
    times["eager"] = bench.seconds(plain, count := bench.size(10, 1)) / count * 1e6
    of_compile = beside_compile(bench, workload, expected, times) if bench.device.is_cuda else ""
    forms = [tuner.form for tuner in tuners_of(stages[0])]
    fused = f"{sum(form.fused_ops for form in forms)} ops in {sum(form.kernels for form in forms)} kernels"
    peer, name = "hand" if "hand" in times else "eager", workload.__name__.replace("_", " ").capitalize()
    ratio, note = times[peer] / times["graphcap"], joined(note_on(stages[0], expected, found), fused, of_compile)
    target = bench.on_gpu(">=", TARGETS[workload])
    yield Row(f"{name}: faster than {peer}", ratio, "x", target, mode_of(stages[0]), times, note)
    yield Row("  Faster than without fusion", times["fuse=False"] / times["graphcap"], "x", bench.on_gpu(">=", 0.97))
    compiling = max((tuner.findings.compile_seconds for tuner in tuners_of(stages[0])), default=0)
    yield Row("  Compiling, with an empty cache", compiling, "s", ("<=", 3))
    yield Row("  Time lost on the way", most_lost(seconds, plain_seconds), "s", ("<=", 5))


def benchmark_of(workload):
    @in_a_fresh_process
    def benchmark(bench):
        with tempfile.TemporaryDirectory() as empty, mock.patch.object(compiler, "cache_folder", lambda: Path(empty)):
            yield from measure(bench, workload)

    benchmark.__name__ = workload.__name__
    return benchmark


BENCHMARKS = tuple(map(benchmark_of, TARGETS))
