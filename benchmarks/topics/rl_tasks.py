"""mjlab's ``env.step`` with the decorator beside the stock one, with random actions and staggered episodes."""

import torch
from harness import Row, Times, mode_of, most_lost, named
from rl_tasks import TASKS, make
from torch_trial import note_on

import graphcap

TARGETS = {"go1": 1.8, "g1": 1.6, "cartpole": 1.7}
STEPS = 800
"""A rare event is traced when it first happens, so a short run would look settled too early."""


@torch.inference_mode()
def measure(bench, name):
    """Both variants step the same environment, so they meet the same states."""
    env = make(TASKS[name], bench.size(4096, 4), str(bench.device))
    stage, shape = graphcap.captured(env.step), (env.num_envs, env.action_manager.total_action_dim)
    steps = {
        "stock": lambda: env.step(torch.rand(shape, device=env.device) * 2 - 1),
        "graphcap": lambda: stage(torch.rand(shape, device=env.device) * 2 - 1),
    }
    for _ in range(bench.size(40, 2)):
        steps["stock"]()
    bench.take_turn()
    start, seconds = bench.settle(steps["graphcap"], bench.size(STEPS, 8), bench.memory(), patience=20)
    times = Times(bench.race(steps, rounds=7, seconds=0.25), {"graphcap": start})
    ratio, target = times["stock"] / times["graphcap"], bench.on_gpu(">=", TARGETS[name])
    yield Row(f"{TASKS[name]}: faster than stock", ratio, "x", target, mode_of(stage), times, note_on(stage))
    stock, counts = [times["stock"] / 1e6] * len(seconds), graphcap.stats(stage)
    yield Row("  Time lost on the way", most_lost(seconds, stock), "s", ("<=", 5))
    yield Row("  Calls whose body has run", counts.calls - counts.replays, "", note=f"of {counts.calls:,}")
    gain = max(times["stock"] - times["graphcap"], 1e-9) / 1e6
    paid_back = (sum(seconds) - len(seconds) * times["graphcap"] / 1e6) / gain
    yield Row("  Calls until capturing is paid back", paid_back, "", bench.on_gpu("<=", 2000))


BENCHMARKS = tuple(named(name, measure, name) for name in TARGETS)
