"""Solvers in Warp, and environments and dynamics in torch, beside plain calls and a hand graph."""

import collections
import functools

import rewards
import torch
import updates
from environment import Environment, OneGraph, PhysicsGraph, Plain
from harness import Row, State, joined, mode_of, reason_of
from real_steps import pendulum, quiet_humanoid
from torch_trial import Trial, benchmarks_of

from topics.replay import NEVER_SLOWER, against_hand


def warm_start(sim):
    return [sim.d.qacc_warmstart]


def humanoid(bench):
    yield from against_hand(bench, "Humanoid, 1 world", quiet_humanoid, 40, 1.5, warm_start, ("<=", 1.6))


def humanoids(bench):
    nworld = bench.size(4096, 4) if bench.device.is_cuda else 4
    yield from against_hand(bench, f"Humanoid, {nworld} worlds", lambda: quiet_humanoid(nworld), 40, 1.15, warm_start)


def xpbd(bench):
    yield from against_hand(bench, "Newton XPBD", pendulum, 40, NEVER_SLOWER, cpu_target=("<=", 1.6))


def environment(bench):
    env = Environment(bench.size(4096, 4) if bench.device.is_cuda else 4)
    action = torch.rand(env.data.ctrl.shape, generator=torch.Generator().manual_seed(0)).to(env.data.ctrl.device) - 0.5
    recent = collections.deque(maxlen=3)  # kept alive, so that a new action is at another address too

    def with_a_fresh_action(step):
        recent.append(action.clone())
        step(recent[-1])

    plain = Plain(env)
    for _ in range(bench.size(15, 1)):  # until the worlds have drifted apart
        plain.step(action)
    state = State([env.d.qpos, env.d.qvel, env.d.qacc_warmstart, env.d.time])
    steps = {"eager": plain.step, "usual": PhysicsGraph(env).step, "graphcap": env.step}
    if bench.device.is_cuda:
        steps["hand"] = OneGraph(env, action).step
    times = bench.compare(
        {name: functools.partial(with_a_fresh_action, step) for name, step in steps.items()}, 12, state
    )
    times.starts.pop("hand", None)  # its graph was made beforehand
    mode = mode_of(env.step)
    note = joined(state.agreement("usual", "graphcap"), reason_of(env.step), f"torch {torch.__version__}")
    ratio = times["usual"] / times["graphcap"]
    yield Row("Environment: faster than the usual way", ratio, "x", bench.on_gpu(">", 1), mode, times, note)
    if "hand" in times:
        ratio = times["graphcap"] / times["hand"]
        yield Row("Environment / one hand-built graph", ratio, "x", ("<=", 1.05), mode, note=state.agreement("hand"))


BENCHMARKS = (
    *(humanoid, humanoids, xpbd, environment),
    *benchmarks_of(
        Trial(rewards.legged_rewards, 8, has_hand=True, has_compile=True),
        Trial(updates.molecular_dynamics, 1.5, has_hand=True, has_compile=True),
    ),
)
