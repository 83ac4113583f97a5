"""Decoding, and other steps whose sizes vary, beside plain calls."""

import statistics

import decoders
from harness import Row, mode_of, most_lost

import graphcap
from topics.updates import note_on, start


def benchmark_of(workload, least, calls):
    def benchmark(bench):
        stages, count = [], bench.size(calls, 4)
        start(bench, workload, lambda step: step, count // 2)  # cuDNN makes a plan for each size that is new to it
        plain, expected, plain_seconds = start(bench, workload, lambda step: step, count)
        ours, found, seconds = start(bench, workload, lambda f: stages.append(graphcap.captured(f)) or stages[0], count)
        steps = {"eager": plain, "graphcap": ours}
        batch = max(round(0.1 / plain_seconds[-1]), 2)  # the first calls have warmed each step up
        rounds = [{name: bench.seconds(step, batch) / batch * 1e6 for name, step in steps.items()} for _ in range(3)]
        times = {name: statistics.median(each[name] for each in rounds) for name in steps}
        note = note_on(stages[0], expected, found)
        name, target = workload.__name__.replace("_", " ").capitalize(), bench.on_gpu(">=", least)
        ratio = times["eager"] / times["graphcap"]
        yield Row(f"{name}: faster than eager", ratio, "x", target, mode_of(stages[0]), times, note)
        yield Row("  Time lost on the way", most_lost(seconds, plain_seconds), "s", ("<=", 5))

    benchmark.__name__ = workload.__name__
    return benchmark


BENCHMARKS = tuple(benchmark_of(workload, *plan) for workload, plan in decoders.TARGETS.items())
