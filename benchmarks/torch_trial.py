"""Measures a torch workload, in the form that ``updates.py`` describes, beside the other ways to run it."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import updates
import warp as wp
from harness import Row, Times, entries_of, joined, mode_of, most_lost, named, reason_of
from learners import hand_graph

import graphcap

_PLAIN_CALLS_BY_HAND = 3
_CALLS_OF_COMPILE = 8


class Trial(NamedTuple):
    workload: Callable
    least: float
    """It is to be so many times as fast as a hand graph if it has one, and else as plain calls."""
    has_hand: bool = False
    has_compile: bool = False
    """``torch.compile`` and ``fuse=False`` are measured too."""
    calls: int = 120
    """The results of so many calls are compared with eager's."""


class Run:
    """A workload with weights of its own, which keeps the results of its first calls."""

    def __init__(self, bench, workload, wrap, kept):
        def remembered(step):
            self.wrapped = wrap(step)
            return self.wrapped

        torch.manual_seed(0)
        self._step = workload(updates.Setup(wp.device_to_torch(bench.device), remembered, bench.quick, wrap is by_hand))
        self._numbers, self._kept, self.results = itertools.count(), kept, []

    def __call__(self):
        result = self._step(next(self._numbers))
        if len(self.results) < self._kept:
            self.results.append(result.to("cpu", copy=True))

    def agreement(self, plain):
        return "equals eager" if all(map(torch.equal, self.results, plain.results)) else "differs from eager"


def plainly(step):
    return step


def by_hand(update):
    """Return a function that makes its first calls plainly, and from then on launches one graph."""
    calls, graph = itertools.count(), functools.cache(lambda: hand_graph(update, example))
    example = []

    def launch(*given):
        if next(calls) < _PLAIN_CALLS_BY_HAND:
            example[:] = given
            return update(*given)
        return graph()(*given)

    return launch


def by_compile(work):
    compiled = torch.compile(work, mode="reduce-overhead")

    def call(*given):
        torch.compiler.cudagraph_mark_step_begin()
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, compiled(*given))

    return call


def reference(bench, workload, calls):
    """Return a plain run after so many calls, and the device memory that it keeps. This needs no turn."""
    loads_the_kernels = Run(bench, workload, plainly, 0)
    loads_the_kernels(), loads_the_kernels()
    del loads_the_kernels
    before, plain = bench.memory(), Run(bench, workload, plainly, calls)
    for _ in range(calls):
        plain()
    return plain, bench.memory() - before


def tuners_of(stage):
    segments = (each for entry in entries_of(stage) for path in entry.plan.paths for each in path.segments)
    return [graph.tuner for segment in segments for graph in segment.graphs.values() if graph.tuner is not None]


def note_on(stage, counts=None):
    return joined(f"{(counts or graphcap.stats(stage)).in_graphs:.0%} in graphs", reason_of(stage))


def title_of(workload):
    return workload.__name__.replace("_", " ").capitalize()


def measure(bench, trial):
    calls = bench.size(trial.calls, min(trial.calls, 6))
    plain, own_memory = reference(bench, trial.workload, calls)
    wraps = {"graphcap": graphcap.captured}
    wraps |= {"fuse=False": functools.partial(graphcap.captured, fuse=False)} if trial.has_compile else {}
    wraps |= {"hand": by_hand} if trial.has_hand and bench.device.is_cuda else {}
    runs, starts, seconds = {"eager": plain}, {}, {}
    for name, wrap in wraps.items():
        before = bench.memory() + own_memory
        runs[name] = Run(bench, trial.workload, wrap, calls)
        starts[name], seconds[name] = bench.settle(runs[name], calls, before)
    times, stage = Times(bench.race(runs), starts), runs["graphcap"].wrapped
    peer = "hand" if "hand" in runs else "eager"
    notes = [f"{name} {runs[name].agreement(plain)}" for name in wraps if name != "fuse=False"]
    name, ratio = f"{title_of(trial.workload)}: faster than {peer}", times[peer] / times["graphcap"]
    yield Row(name, ratio, "x", bench.on_gpu(">=", trial.least), mode_of(stage), times, joined(*notes, note_on(stage)))
    lost = most_lost(seconds["graphcap"], [times["eager"] / 1e6] * len(seconds["graphcap"]))
    yield Row("  Time lost on the way", lost, "s", ("<=", 5))
    if trial.has_compile:
        tuners, ratio = tuners_of(stage), times["fuse=False"] / times["graphcap"]
        forms = [tuner.form for tuner in tuners]
        fused = f"{sum(form.fused_ops for form in forms)} ops in {sum(form.kernels for form in forms)} kernels"
        yield Row("  Faster than without fusion", ratio, "x", bench.on_gpu(">=", 0.97), note=fused)
        compiling = max((tuner.findings.compile_seconds for tuner in tuners), default=0)
        yield Row("  Compiling, with an empty cache", compiling, "s", ("<=", 3))


def measure_compile(bench, trial):
    """This has a process of its own, as ``torch.compile`` changes torch's own classes."""
    if not bench.device.is_cuda:
        return
    plain, own_memory = reference(bench, trial.workload, _CALLS_OF_COMPILE)
    before, began = bench.memory() + own_memory, time.perf_counter()
    run = Run(bench, trial.workload, by_compile, _CALLS_OF_COMPILE)
    try:
        for _ in range(_CALLS_OF_COMPILE):
            run()
    except RuntimeError as error:
        yield Row("  torch.compile", float("nan"), "µs", note=f"fails: {str(error).strip().splitlines()[0]}")
        return
    note = f"compiles in {time.perf_counter() - began:.0f} s, and holds {bench.memory() - before:,.0f} MiB"
    time_of_call = bench.race({"compile": run})["compile"]
    yield Row("  torch.compile", time_of_call, "µs", note=joined(run.agreement(plain), note))


def _deterministically(bench, work, trial):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield from work(bench, trial)


def benchmarks_of(*trials):
    for trial in trials:
        yield named(trial.workload.__name__, _deterministically, measure, trial)
        if trial.has_compile:
            yield named(f"{trial.workload.__name__}_by_compile", _deterministically, measure_compile, trial)
