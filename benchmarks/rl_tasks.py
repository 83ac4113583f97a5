"""mjlab's ``env.step`` with the decorator beside the stock one, with random actions and staggered episodes.

    python benchmarks/rl_tasks.py [TASK ...] [--worlds N] [--steps N]

It needs mjlab 1.6.0, whose pins differ from those of the other benchmarks.
"""

import argparse
import contextlib
import dataclasses
import io
import statistics
import time

import mjlab.tasks  # noqa: F401  (it registers them)
import torch
import warp as wp
from harness import MIB, Row, hardware, memory_in_use, mode_of, reason_of, silence_warp
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg
from run import table

import graphcap

TARGETS = {
    "Mjlab-Velocity-Flat-Unitree-Go1": 1.8,
    "Mjlab-Velocity-Flat-Unitree-G1": 1.6,
    "Mjlab-Cartpole-Balance": 1.7,
}
BATCH, ROUNDS = 20, 7


def make(task, worlds, device):
    """An environment whose episodes end at different steps."""
    config = load_env_cfg(task)
    config.scene.num_envs, config.seed = worlds, 0
    with contextlib.redirect_stdout(io.StringIO()):
        env = ManagerBasedRlEnv(config, device=device)
        env.reset()
    env.episode_length_buf[:] = torch.randint_like(env.episode_length_buf, int(env.max_episode_length))
    return env


def seconds(env, step, calls):
    shape, began = (env.num_envs, env.action_manager.total_action_dim), time.perf_counter()
    for _ in range(calls):
        step(torch.rand(shape, device=env.device) * 2 - 1)
    wp.synchronize()
    return time.perf_counter() - began


def bodies(stage):
    counts = graphcap.stats(stage)
    return counts.calls - counts.replays


def measure(task, worlds, steps, device):
    """Both variants step the same environment, so they meet the same states."""
    env = make(task, worlds, str(device))
    stock, stage = env.step, graphcap.captured(env.step)
    seconds(env, stock, 5 * BATCH)
    place = "device" if device.is_cuda else "host"
    before, spent, ran, held = memory_in_use(device)[place], 0.0, {}, {}
    for done, until in zip((0, 100, 1000, 5000), (100, 1000, 5000, 20_000), strict=True):
        if done < steps:
            spent += seconds(env, stage, min(until, steps) - done)
            ran[min(until, steps)], held[min(until, steps)] = bodies(stage), memory_in_use(device)[place]
    samples = {"stock": [], "graphcap": []}
    for _ in range(ROUNDS):
        for name, step in (("stock", stock), ("graphcap", stage)):
            samples[name].append(seconds(env, step, BATCH) / BATCH * 1e6)
    times = {name: statistics.median(values) for name, values in samples.items()}
    target = (">=", TARGETS[task]) if task in TARGETS else (">", 1)
    ratio = times["stock"] / times["graphcap"]
    yield Row("Faster than stock", ratio, "x", target, mode_of(stage), times, reason_of(stage))
    for first, most in ((100, 10), (1000, 1)):
        if steps > first:
            share = 100 * (ran[steps] - ran[first]) / (steps - first)
            yield Row(f"Calls after the {first:,}th whose body runs", share, "%", ("<", most))
    lost = spent * 1e6 - steps * times["graphcap"]
    gain = max(times["stock"] - times["graphcap"], 1e-9)
    yield Row("Calls until capturing is paid back", lost / gain, "", ("<=", 2000), note=f"{lost / 1e6:.1f} s")
    extra = held[steps] - before
    yield Row("Extra memory", 100 * extra / before, "%", ("<", 15), note=f"{extra / MIB:.0f} MiB")
    if steps > 5000:
        yield Row("Growth after call 5,000", (held[steps] - held[5000]) / MIB, "MiB", ("<=", 4))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TARGETS))
    parser.add_argument("--worlds", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20_000, choices=range(1, 20_001), metavar="1..20000")
    args = parser.parse_args()
    silence_warp()
    device, rows = wp.get_device(), []
    for task in args.tasks:
        with torch.inference_mode():
            found = list(measure(task, args.worlds, args.steps, device))
        rows += [{"benchmark": task, **dataclasses.asdict(row), "met": row.met} for row in found]
    print(table({"hardware": hardware(device), "quick": False, "rows": rows, "errors": {}}))


if __name__ == "__main__":
    main()
