"""Whole training updates, beside eager, torch.compile and a hand-written graph."""

import gc
import itertools

import torch
import warp as wp
from harness import MIB, Row, joined, mode_of, own_device_memory, reason_of
from learners import Controller, Ppo, compiled, hand_graph

import graphcap


def held(device):
    """Bytes that stay reserved between calls. For a graph that is its peak too."""
    gc.collect()
    if device.is_cpu:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() + own_device_memory(device)


def measure(bench, cls, with_compile):
    """Times and bytes by variant, and a row's mode and note. Each variant trains a model of its own."""
    device, on_gpu = wp.device_to_torch(bench.device), bench.device.is_cuda
    batches = [cls.batch(bench.size(4096, 8), device) for _ in range(5)]
    learners = {name: cls(device, capturable=on_gpu) for name in ("eager", "graphcap", "hand")}
    learners |= {name: cls(device) for name in ("eager, default Adam", "graphcap, default Adam", "compile")}
    makers = {name: lambda learner: learner.update for name in learners if name.startswith("eager")}
    makers |= {"hand": lambda learner: hand_graph(learner.update, batches[0])} if on_gpu else {}
    makers |= {name: lambda learner: graphcap.captured(learner.update) for name in learners if "graphcap" in name}
    makers |= {"compile": compiled} if on_gpu and with_compile else {}
    updates, steps, memory = {}, {}, {}
    for name, make in makers.items():
        before, cycle = held(bench.device), itertools.cycle(batches)
        update = updates[name] = make(learners[name])
        steps[name] = lambda update=update, cycle=cycle: update(*next(cycle))
        bench.warm({name: steps[name]})
        memory[name] = held(bench.device) - before
    times = bench.compare(steps, 20)
    notes = []
    for ours, theirs in (("graphcap", "eager"), ("graphcap, default Adam", "eager, default Adam")):
        is_equal = all(map(torch.equal, learners[ours].weights, learners[theirs].weights))
        notes += [f"{ours} {'equals' if is_equal else 'DIFFERS from'} eager", reason_of(updates[ours])]
    return times, memory, mode_of(updates["graphcap"]), joined(*notes)


def rows(bench, label, cls, most, with_compile):
    times, memory, mode, note = measure(bench, cls, with_compile)
    if "hand" not in times:
        yield Row(f"{label}: faster than eager", times["eager"] / times["graphcap"], "x", None, mode, times, note)
        return
    yield Row(f"{label} / hand graph", times["graphcap"] / times["hand"], "x", ("<=", most), mode, times, note)
    yield Row("The same with default Adam", times["graphcap, default Adam"] / times["hand"], "x", ("<=", 1.2))
    note = ", ".join(f"{name} {memory[name] / MIB:.0f} MiB" for name in ("hand", "graphcap"))
    yield Row("Its memory / the hand graph's", memory["graphcap"] / memory["hand"], "x", ("<=", 1.25), note=note)


def simulation(bench):
    yield from rows(bench, "Differentiable simulation", Controller, 1.1, with_compile=False)


def ppo(bench):
    yield from rows(bench, "PPO update", Ppo, 1.0, with_compile=True)


BENCHMARKS = (simulation, ppo)
