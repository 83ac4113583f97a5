"""Small steps in torch, alone and with Warp, and the cost of the bridge between the two."""

import functools
import time

import bridge
import torch
import warp as wp
from harness import Row, mode_of

import graphcap


def bridging(bench):
    bench.take_turn()
    times = bridge.measure(bench.device)
    yield Row("A cached bridge attribute", times["cached attribute"], "µs", ("<", 0.5), times=times)


def one_stream_graph(step):
    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def reward_terms(bench):
    """Twelve independent terms, alone and before a read-back."""
    states = torch.rand(12, 4096, 3, device=str(bench.device)).unbind()
    rewards = torch.zeros(12, 4096, device=str(bench.device))

    def terms():
        for state, reward in zip(states, rewards.unbind(), strict=True):
            error = (state - 0.5).square().sum(1)
            reward.copy_((-error / 0.25).exp().clamp(max=0.9) * 0.02)

    def read_back(step):
        step()
        return rewards[0, 0].item()

    steps = {"eager": terms, "graphcap": graphcap.captured(terms)}
    steps |= {"hand": one_stream_graph(terms)} if bench.device.is_cuda else {}
    baseline = "hand" if "hand" in steps else "eager"
    times = bench.compare(steps, 100)
    ratio, mode = times[baseline] / times["graphcap"], mode_of(steps["graphcap"])
    yield Row("12 reward terms: faster than one stream", ratio, "x", bench.on_gpu(">=", 3), mode, times)
    steps = {name: functools.partial(read_back, step) for name, step in steps.items()}
    steps["graphcap"] = graphcap.captured(steps["eager"])
    times = bench.compare(steps, 100)
    yield Row(
        "The same with a read-back", times[baseline] / times["graphcap"], "x", None, mode_of(steps["graphcap"]), times
    )


@wp.kernel
def add_one(x: wp.array(dtype=float)):
    x[wp.tid()] += 1.0


def torch_and_warp(bench):
    """Torch's calls and Warp's launches take turns 30 times, with and without a host call before them."""
    state, action = torch.zeros(4096, device=str(bench.device)), torch.rand(4096, device=str(bench.device))
    array = wp.from_torch(state)

    def step():
        for _ in range(30):
            state.copy_(torch.tanh(state + action))
            wp.launch(add_one, len(state), [array], device=bench.device)

    def with_a_clock():
        time.perf_counter()
        step()

    def on_torchs_stream():
        with wp.ScopedStream(wp.stream_from_torch(torch.cuda.current_stream()), sync_enter=False):
            step()

    hand = {"hand": one_stream_graph(on_torchs_stream)} if bench.device.is_cuda else {}
    for name, function in (("Torch and Warp in turn", step), ("The same with a clock", with_a_clock)):
        stage = graphcap.captured(function)
        times = bench.compare({"eager": function, "graphcap": stage, **hand}, 100)
        ratio = times["graphcap"] / times["hand" if hand else "eager"]
        yield Row(f"{name} / hand", ratio, "x", bench.on_gpu("<=", 1.05), mode_of(stage), times)


def rollout(bench):
    """A policy whose results go into storage at a changing index."""
    policy = torch.nn.Sequential(*(layer for _ in range(6) for layer in (torch.nn.Linear(64, 64), torch.nn.ELU())))
    policy, seen = policy.to(str(bench.device)), torch.rand(bench.size(4096, 4), 64, device=str(bench.device))

    class Rollout:
        def __init__(self):
            self.t, self.storage = 0, seen.new_zeros(24, *seen.shape)

        def step(self):
            with torch.no_grad():
                self.storage[self.t].copy_(policy(seen))
            self.t = (self.t + 1) % 24

    stage = graphcap.captured(Rollout().step)
    times = bench.compare({"eager": Rollout().step, "graphcap": stage}, 96)
    ratio = times["eager"] / times["graphcap"]
    yield Row("storage[t].copy_: faster than eager", ratio, "x", bench.on_gpu(">", 1), mode_of(stage), times)


BENCHMARKS = (reward_terms, torch_and_warp, rollout, bridging)
