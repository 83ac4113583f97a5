"""Bounded loops, beside the ways of writing one into a graph by hand."""

import functools

import numpy as np
import warp as wp
from harness import Row, State, hand_capture, joined, mode_of, reason_of

import graphcap

wp.set_module_options({"enable_backward": False})


@wp.kernel
def begin(count: wp.array(dtype=int), active: wp.array(dtype=int)):
    count[0] = 0
    active[0] = 1


@wp.kernel
def advance(x: wp.array(dtype=float), active: wp.array(dtype=int)):
    if active[0] != 0:
        x[wp.tid()] += 1.0


@wp.kernel
def stop_at(limit: int, count: wp.array(dtype=int), active: wp.array(dtype=int)):
    if active[0] != 0:
        count[0] += 1
        active[0] = wp.where(count[0] < limit, 1, 0)


@wp.kernel
def sweep(
    source: wp.array2d(dtype=float),
    old: wp.array2d(dtype=float),
    active: wp.array(dtype=int),
    fresh: wp.array2d(dtype=float),
    change: wp.array(dtype=float),
):
    row, column = wp.tid()
    i, j = row + 1, column + 1
    if active[0] != 0:
        value = (source[i, j] + old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]) / 4.5
        fresh[i, j] = value
        wp.atomic_max(change, 0, wp.abs(value - old[i, j]))


@wp.kernel
def stop_below(
    tolerance: float, change: wp.array(dtype=float), count: wp.array(dtype=int), active: wp.array(dtype=int)
):
    if active[0] != 0:
        count[0] += 1
        active[0] = wp.where(change[0] > tolerance, 1, 0)
        change[0] = 0.0


class Loop:
    """Each way to run ``iteration``. One after the flag has dropped changes nothing, so all give the same result."""

    def __init__(self, bound):
        self.bound = bound
        self.count, self.active = wp.zeros(1, dtype=int), wp.zeros(1, dtype=int)

    def begin(self):
        wp.launch(begin, dim=1, inputs=[self.count, self.active])

    @graphcap.bounded_loop("self.bound", active="self.active")
    def iterate(self):
        self.iteration()

    def bounded(self):
        self.begin()
        self.iterate()

    def eager(self):
        self.begin()
        for _ in range(self.bound):
            if not self.active.numpy()[0]:
                break
            self.iteration()

    def unrolled(self):
        self.begin()
        for _ in range(self.bound):
            self.iteration()

    def flat_ifs(self):
        self.begin()
        for _ in range(self.bound):
            wp.capture_if(self.active, self.iteration)

    def uncapped_while(self):
        self.begin()
        wp.capture_while(self.active, self.iteration)


class Counting(Loop):
    def __init__(self, bound, stop):
        super().__init__(bound)
        self.stop, self.x = stop, wp.zeros(256, dtype=float)

    def iteration(self):
        wp.launch(advance, dim=self.x.shape, inputs=[self.x, self.active])
        wp.launch(stop_at, dim=1, inputs=[self.stop, self.count, self.active])


class Jacobi(Loop):
    """One implicit diffusion step on a square grid, solved from zero to a tolerance."""

    def __init__(self, bound, size):
        super().__init__(bound)
        self.inner = (size - 2, size - 2)
        self.source = wp.array(np.random.default_rng(0).random((size, size)), dtype=float)
        self.x, self.spare = wp.zeros_like(self.source), wp.zeros_like(self.source)
        self.change = wp.zeros(1, dtype=float)

    def begin(self):
        super().begin()
        self.x.zero_()

    def iteration(self):
        for old, fresh in ((self.x, self.spare), (self.spare, self.x)):
            wp.launch(sweep, dim=self.inner, inputs=[self.source, old, self.active, fresh, self.change])
        wp.launch(stop_below, dim=1, inputs=[1.0e-4, self.change, self.count, self.active])


def with_ifs(stage):
    with graphcap.lowering("if"):
        stage()


def stops_early(bench):
    bound = bench.size(200, 20)
    loop, longer = Counting(bound, 10), Counting(5 * bound, 10)
    longer.x, longer.count = loop.x, loop.count
    loop.eager()
    steps = {"eager": loop.eager, "unrolled": hand_capture(loop.unrolled), "flat ifs": hand_capture(loop.flat_ifs)}
    steps["hand while"] = hand_capture(loop.uncapped_while)
    stages = {}
    for suffix, sim in (("", loop), (f" at {longer.bound}", longer)):
        steps[f"default{suffix}"] = stages[f"default{suffix}"] = graphcap.captured(sim.bounded)
        stages[f"if{suffix}"] = graphcap.captured(sim.bounded)
        steps[f"if{suffix}"] = functools.partial(with_ifs, stages[f"if{suffix}"])
    state = State([loop.x, loop.count])
    times = bench.compare(steps, 50, state)
    times.starts["graphcap"] = times.starts["default"]
    details = {"times": times, "note": joined(state.agreement("default", "if"), *map(reason_of, stages.values()))}
    for ours, theirs, least in (("default", "flat ifs", 8), ("default", "unrolled", 5), ("if", "flat ifs", 5)):
        name, ratio = f"10 of {bound}: {ours} faster than {theirs}", times[theirs] / times[ours]
        yield Row(name, ratio, "x", bench.on_gpu(">=", least), mode_of(stages[ours]), **details)
        details = {}
    for ours in ("default", "if"):
        far = f"{ours} at {longer.bound}"
        yield Row(f"{far} / at {bound}", times[far] / times[ours], "x", bench.on_gpu("<=", 1.15), mode_of(stages[far]))


def against_while(bench, label, loop, target):
    loop.eager()
    stage = graphcap.captured(loop.bounded)
    steps = {"eager": loop.eager, "unrolled": hand_capture(loop.unrolled), "hand": hand_capture(loop.uncapped_while)}
    state = State([loop.x, loop.count])
    times = bench.compare({**steps, "graphcap": stage}, 10, state)
    note = joined(f"{loop.count.numpy()[0]} of {loop.bound} iterations", state.agreement("graphcap"), reason_of(stage))
    ratio = times["graphcap"] / times["hand"]
    yield Row(f"{label}: default / hand while", ratio, "x", target, mode_of(stage), times, note)


def runs_to_the_bound(bench):
    bound = bench.size(200, 20)
    yield from against_while(bench, f"All {bound}", Counting(bound, bound), bench.on_gpu("<=", 1.25))


def jacobi(bench):
    yield from against_while(bench, "Jacobi", Jacobi(200, bench.size(64, 8)), None)


BENCHMARKS = (stops_early, runs_to_the_bound, jacobi)
