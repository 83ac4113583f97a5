"""Whole training iterations of mjlab with rsl-rl: stock, beside the decorators of ``docs/mjlab_training.py``.

    python benchmarks/rl_training.py [--task TASK] [--worlds N] [--iterations N] [--seeds N]

It needs mjlab 1.6.0, whose pins differ from those of the other benchmarks.
"""

import argparse
import contextlib
import dataclasses
import gc
import io
import runpy
import statistics
import time
from pathlib import Path

import torch
import warp as wp
from harness import MIB, Row, hardware, mode_of, most_lost, reason_of, silence_warp
from mjlab.utils.torch import configure_torch_backends
from run import table

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "mjlab_training.py"))


def make(task, worlds, seed, decorates):
    with contextlib.redirect_stdout(io.StringIO()):
        runner = EXAMPLE["make_runner"](task, worlds, seed)
    if decorates:
        EXAMPLE["decorate"](runner)
    return runner


def timed(work, samples):
    def run(*args):
        wp.synchronize()
        began = time.perf_counter()
        result = work(*args)
        wp.synchronize()
        samples.append((time.perf_counter() - began) * 1e6)
        return result

    return run


def train(task, worlds, seed, decorates, iterations):
    """The figures are of the last third of the run, but for the total."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.is_available() and torch.cuda.reset_peak_memory_stats()
    runner, wholes, updates, rewards = make(task, worlds, seed, decorates), [], [], []
    update = runner.alg.update
    runner.alg.update, learn = timed(update, updates), timed(runner.learn, wholes)
    for number in range(iterations):
        learn(1, number == 0)
        rewards.append(runner.alg.storage.rewards.mean().item())
    late = slice(-max(iterations // 3, 1), None)
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    return {
        "wholes": wholes,
        "peak": peak,
        "held": torch.cuda.memory_reserved(),
        "iteration": statistics.median(wholes[late]),
        "update": statistics.median(updates[late]),
        "total": sum(wholes),
        "reward": statistics.mean(rewards[late]),
        "served": (mode_of(update), reason_of(update)) if decorates else None,
    }


def measure(task, worlds, iterations, seeds):
    runs = {"stock": [], "graphcap": []}
    for seed in range(seeds):
        for name, found in runs.items():
            found.append(train(task, worlds, seed, name == "graphcap", iterations))
    mode, reason = runs["graphcap"][-1]["served"]
    for title, key, least in (
        ("PPO.update", "update", 2),
        ("An iteration", "iteration", 2),
        ("The run", "total", 0),
    ):
        times = {name: statistics.median(run[key] for run in found) for name, found in runs.items()}
        target = (">=", least) if least else None
        yield Row(f"{title}, faster than stock", times["stock"] / times["graphcap"], "x", target, mode, times, reason)
    stock, ours = runs["stock"][-1], runs["graphcap"][-1]  # only the first run of all has loaded kernels
    yield Row("Time lost until it has settled", most_lost(ours["wholes"], stock["wholes"], 1) / 1e6, "s", ("<=", 8))
    most, note = 1.25 * stock["peak"] / MIB + 128, f"stock peaks at {stock['peak'] / MIB:.0f} MiB"
    yield Row("Torch's memory held", ours["held"] / MIB, "MiB", ("<=", most), note=note)
    stock, ours = ([run["reward"] for run in found] for found in runs.values())
    gap = abs(statistics.mean(ours) - statistics.mean(stock)) / statistics.stdev(stock)
    yield Row("Gap in the mean reward, in deviations between seeds", gap, "", ("<=", 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", default="Mjlab-Velocity-Flat-Unitree-Go1")
    parser.add_argument("--worlds", type=int, default=4096)
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11), metavar="2..10")
    args = parser.parse_args()
    silence_warp()
    configure_torch_backends()
    found = list(measure(args.task, args.worlds, args.iterations, args.seeds))
    rows = [{"benchmark": args.task, **dataclasses.asdict(row), "met": row.met} for row in found]
    device = wp.get_device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(table({"hardware": hardware(device), "quick": False, "rows": rows, "errors": {}}))


if __name__ == "__main__":
    main()
