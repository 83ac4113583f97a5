"""An RL environment that mixes torch and Warp, and the cost of the bridge between them."""

import collections
import functools

import bridge
import torch
from environment import Environment, OneGraph, PhysicsGraph, Plain
from harness import Row, State, joined, mode_of, reason_of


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
    label, mode = f"RL environment, {env.d.nworld} worlds", mode_of(env.step)
    note = joined(state.agreement("usual", "graphcap"), reason_of(env.step), f"torch {torch.__version__}")
    ratio = times["usual"] / times["graphcap"]
    yield Row("Environment: faster than the usual way", ratio, "x", bench.on_gpu(">", 1), mode, times, note)
    if "hand" in times:
        ratio = times["graphcap"] / times["hand"]
        shown, note = {name: times[name] for name in ("eager", "hand", "graphcap")}, state.agreement("hand")
        yield Row("Environment / one hand-built graph", ratio, "x", ("<=", 1.05), mode, shown, note, label)


def bridging(bench):
    times = bridge.measure(bench.device)
    yield Row("A cached bridge attribute", times["cached attribute"], "µs", ("<", 0.5), times=times)


BENCHMARKS = (environment, bridging)
