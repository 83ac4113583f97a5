"""Whole training iterations of mjlab with rsl-rl: stock, beside the decorators of ``examples/mjlab_training.py``."""

import statistics

from harness import Row, Times, joined, mode_of, most_lost, named
from mjlab.utils.torch import configure_torch_backends
from rl_tasks import TASKS
from rl_training import make
from torch_trial import note_on

ITERATIONS = {"go1": 60, "cartpole": 50}
TIMED = 7
"""The times are the medians of so many iterations at the end of the run."""


def time_updates(bench, runner):
    """Return the list that will get the seconds of each ``PPO.update``."""
    update, samples = runner.alg.update, []

    def timed():
        results = []
        samples.append(bench.seconds(lambda: results.append(update())))
        return results[0]

    runner.alg.update = timed
    return samples


def measure(bench, name):
    configure_torch_backends()
    stock, ours = (make(TASKS[name], bench.size(4096, 4), 0, decorates) for decorates in (False, True))
    stock.learn(1, True)  # which loads the kernels
    stages = ours.env.unwrapped.step, ours.alg.update
    updates = {"stock": time_updates(bench, stock), "graphcap": time_updates(bench, ours)}
    wholes = {"stock": [bench.seconds(lambda: stock.learn(1)) for _ in range(bench.size(TIMED, 1))]}
    start, wholes["graphcap"] = bench.settle(
        lambda: ours.learn(1, not updates["graphcap"]), bench.size(ITERATIONS[name], 3), bench.memory(), patience=0
    )
    for title, samples, stage, starts in (
        ("an iteration", wholes, stages[0], {"graphcap": start}),
        ("PPO.update", updates, stages[1], {}),
    ):
        times = Times({variant: statistics.median(each[-TIMED:]) * 1e6 for variant, each in samples.items()}, starts)
        ratio, course = times["stock"] / times["graphcap"], " ".join(f"{each:.2f}" for each in samples["graphcap"][::3])
        note = joined(note_on(stage), f"every third takes {course} s")
        yield Row(f"{TASKS[name]}, {title}: faster", ratio, "x", bench.on_gpu(">=", 2), mode_of(stage), times, note)
    plain = [statistics.median(wholes["stock"])] * len(wholes["graphcap"])
    note = f"the run takes {sum(wholes['graphcap']):.1f} s against {sum(plain):.1f} s"
    yield Row("  Time lost on the way", most_lost(wholes["graphcap"], plain), "s", ("<=", 8), note=note)


BENCHMARKS = tuple(named(name, measure, name) for name in ITERATIONS)
