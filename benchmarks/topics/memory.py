"""Memory stays flat, the arena stays small, and a steady step allocates nothing."""

import collections
import sys

import borrow
from harness import FLAT_MIB, MIB, Row, entries_of, memory_in_use, mode_of
from real_steps import pendulum, quiet_humanoid
from small_steps import WithTemporary

import graphcap


def growth(bench, label, action, count, stage):
    bench.take_turn()
    for _ in range(count // 5):  # fills the allocators' own caches
        action()
    before = memory_in_use(bench.device)
    for _ in range(count):
        action()
    grown = {kind: (used - before[kind]) / MIB for kind, used in memory_in_use(bench.device).items()}
    note = ", ".join(f"{kind} {amount:+.2f}" for kind, amount in grown.items())
    return Row(f"Growth over {count:,} {label}", max(grown.values()), "MiB", ("<=", FLAT_MIB), mode_of(stage), {}, note)


def many_calls(bench):
    stage = graphcap.captured(WithTemporary().step)
    yield growth(bench, "calls", stage, bench.size(100_000, 1_000), stage)


def many_instances(bench):
    class Decorated(WithTemporary):
        step = graphcap.captured(WithTemporary.step, stage="instances")

    def live_and_die():
        sim = Decorated()
        for _ in range(5):
            sim.step()

    yield growth(bench, "instances", live_and_die, bench.size(1_000, 20), "instances")


def many_captures(bench):
    stage = graphcap.captured(WithTemporary().step)

    def capture_and_invalidate():
        for _ in range(5):
            stage()
        graphcap.invalidate(stage)

    yield growth(bench, "captures", capture_and_invalidate, bench.size(1_000, 20), stage)


def allocations(step, calls):
    """Per call. Warp's allocators and the arena all take memory in a function named ``allocate``."""
    count, previous = 0, sys.getprofile()

    def hear(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_name == "allocate"

    sys.setprofile(hear)
    try:
        for _ in range(calls):
            step()
    finally:
        sys.setprofile(previous)
    return count / calls


def arena_of(bench, label, sim):
    stage = graphcap.captured(sim.step)
    bench.warm({label: stage})
    stats, mode = graphcap.stats(stage), mode_of(stage)
    held, peak = stats.bytes_held / MIB, stats.peak_bytes / MIB
    yield Row(f"{label}: arena", held, "MiB", ("<=", 2 * peak + 2), mode, note=f"eager peak {peak:.3f} MiB")
    steady, note = allocations(stage, 10), f"eager makes {allocations(sim.step, 1):g}"
    yield Row(f"{label}: allocations per step", steady, "", ("<=", 0), mode, note=note)
    if bench.device.is_cuda:
        graphs = [graph for entry in entries_of(stage) for graph in entry.plan.paths[0].programs[0].graphs]
        if not graphs:
            raise RuntimeError(f"{label} has no graph to inspect: {stats.reason}")
        nodes = collections.Counter(
            kind for graph in graphs for _, kind in graph.driver.nodes_of(graph.built[0].handle)
        )
        note = ", ".join(f"{count} {kind}" for kind, count in nodes.items())
        yield Row(f"{label}: allocation nodes", nodes["MEM_ALLOC"] + nodes["MEM_FREE"], "", ("<=", 0), mode, note=note)


def humanoid(bench):
    nworld = bench.size(4096, 4) if bench.device.is_cuda else 4
    yield from arena_of(bench, f"Humanoid, {nworld} worlds", quiet_humanoid(nworld))


def xpbd(bench):
    yield from arena_of(bench, "Newton XPBD", pendulum("xpbd", 4))


def borrowing(bench):
    bench.take_turn()
    times = borrow.measure(bench.device)
    yield Row("Borrow and release / warp.fem's", times["graphcap"] / times["warp.fem"], "x", ("<=", 1), times=times)


BENCHMARKS = (humanoid, xpbd, many_calls, many_instances, many_captures, borrowing)
