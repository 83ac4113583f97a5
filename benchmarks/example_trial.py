"""One example, decorated beside two eager twins and its own hand capture. examples.py gives it a process."""

import json
import numbers
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import warp as wp
from example_source import Blocks
from example_steps import RECORD_ONCE, maker, reason_to_leave_out
from harness import MIB, Bench, hardware, own_device_memory
from settling import WARM_CALLS
from turns import Turns

import graphcap

ROUNDS = 3
FEWEST_STEPS = 8
FEWEST_TO_SETTLE = 34
"""By then a stage has chosen its layout, and has tried whether plain calls are faster."""
SETTLING_SECONDS = 20
"""A stage that has not replayed yet gets this long to do so, or to step aside."""
NOISE_FACTOR = 10
"""Two eager runs give one sample of their difference, so another run is allowed this many times as much."""
NOT_STATE = ("id", "sim_timers", "tape")
"""Addresses, wall-clock times, and a second view of arrays that are compared anyway."""
PLAIN = ("warp.examples", "warp.optim", "warp._src.optim", "newton.examples", "newton._src.sim.state")
"""The modules whose objects hold the state. A solver's own arrays are scratch, and partly never written."""


def leaves(value, path, seen=()):
    """Each array, tensor and number that can be reached from an example, with its path."""
    if isinstance(value, wp.array):
        yield path, value
        if value.grad is not None:
            yield f"{path}.grad", value.grad
    elif isinstance(value, numbers.Number) or hasattr(value, "__dlpack__"):
        yield path, value
    elif id(value) not in seen:
        for key, child in children(value):
            if key not in NOT_STATE:
                yield from leaves(child, f"{path}.{key}", (*seen, id(value)))


def children(value):
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, wp.Mesh):
        return [("points", value.points)]
    if hasattr(value, "_cls") and not callable(value):  # an instance of a wp.struct, and no stand-in for a graph
        return [(field, getattr(value, field)) for field in value._cls.vars]
    if hasattr(type(value), "dof_values"):
        return [("dof_values", value.dof_values)]
    is_plain = type(value).__module__.startswith(PLAIN) and hasattr(value, "__dict__")
    return vars(value).items() if is_plain else ()


def on_host(value):
    if hasattr(value, "is_cuda"):  # a tensor
        return value.numpy(force=True)
    return value.numpy() if isinstance(value, wp.array) else value.get() if hasattr(value, "get") else np.asarray(value)


def gap(ours, theirs):
    """The distance between two arrays, relative to their size. Zero only if they are bitwise equal."""
    if ours is None or theirs is None:
        return np.inf
    ours, theirs = on_host(ours), on_host(theirs)
    if ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes():
        return 0.0
    if ours.dtype.names:  # an array of structs
        return max(gap(ours[name], theirs[name]) for name in ours.dtype.names)
    if ours.shape != theirs.shape or (np.isfinite(ours) != np.isfinite(theirs)).any():
        return np.inf
    ours, theirs = (array[np.isfinite(array)].astype(float) for array in (ours, theirs))
    tiny = np.finfo(float).tiny
    return max(float(np.linalg.norm(ours - theirs) / max(np.linalg.norm(ours), np.linalg.norm(theirs), tiny)), tiny)


def judge(eager, twin, ours):
    gaps = {path: gap(ours.get(path), eager.get(path)) for path in eager | ours}
    noise = {path: gap(twin.get(path), eager.get(path)) for path in gaps}
    if not any(gaps.values()):
        return "bitwise", ""
    # Where sums are not repeatable, a single sum can still come out the same in two runs by luck.
    floor = float(np.finfo(np.float32).eps) if any(noise.values()) else 0.0
    beyond = [path for path in gaps if gaps[path] > NOISE_FACTOR * max(noise[path], floor)]
    worst = max(beyond or gaps, key=gaps.get)
    text = f"{worst} differs by {gaps[worst]:.1e}, and between eager runs by {noise[worst]:.1e}"
    return "DIFFERS" if beyond else "within noise", text


class Twin:
    def __init__(self, make, blocks, decorate):
        """``decorate``: what to make of each block that the example captures by hand."""
        self._blocks, self._decorate, self.made, self.results = blocks, decorate, [], []
        self._take_turn()
        self.example, self.step = make()

    def _take_turn(self):
        self._blocks.decorate, self._blocks.made = self._decorate, self.made

    def __call__(self):
        self._take_turn()
        self.results.append(self.step())

    def state(self):
        return dict([*leaves(self.example, "self"), *leaves(self.results, "results")])

    def start_like(self, other):
        """Some arrays start uninitialised, or from a sum that is not repeatable."""
        theirs = other.state()
        for path, value in self.state().items():
            if isinstance(value, wp.array) and value.size and value.shape == theirs[path].shape:
                wp.copy(value, theirs[path])


def mode_between(before, after):
    """The mode of most calls between two readings of the stages' stats."""
    modes = {"eager": "eager", "capture": "captures", "follow": "follows", "replay": "replays"}
    return max(
        modes, key=lambda m: sum(getattr(s, modes[m]) for s in after) - sum(getattr(s, modes[m]) for s in before)
    )


def replays(twin):
    return sum(graphcap.stats(stage).replays for stage in twin.made)


def trial(name, turns, device, steps, seconds, timers):
    if (reason := reason_to_leave_out(name)) is not None:
        return {"verdict": "left out", "reason": reason}
    wp.config.log_level, wp.ScopedTimer.enabled = wp.LOG_WARNING, timers
    wp.set_device(wp.get_device(device))
    bench, blocks = Bench(wp.get_device(), quick=False), Blocks()

    def in_turn(step):
        turns.wait()
        return bench.seconds(step)

    try:
        make = maker(name, blocks)
        eager, twin = (Twin(make, blocks, lambda block: mock.Mock(side_effect=block)) for _ in range(2))
        ours = Twin(make, blocks, graphcap.captured)
        for each in (eager, twin, ours) if name in RECORD_ONCE else ():
            each.example.use_cuda_graph = False
        for block in eager.made:
            block.reset_mock()
        twin.start_like(eager)
        ours.start_like(eager)
        in_turn(eager)  # compiles
    except ImportError as error:
        missing = error.name or getattr(error.__cause__, "name", error)
        return {"verdict": "left out", "reason": f"needs {missing}, which is not installed"}
    except Exception as error:  # noqa: BLE001  # graphcap has had no part in it
        return {"verdict": "left out", "reason": f"fails by itself: {type(error).__name__}: {error}"}
    steps = max(min(steps, int(seconds / in_turn(eager))), FEWEST_STEPS)
    for step in (*[eager] * (steps - 2), *[twin] * steps):
        in_turn(step)
    timed, held = {"eager": eager, "graphcap": ours}, {}
    has_blocks = any(block.called for block in eager.made)
    if (has_blocks or name in RECORD_ONCE) and bench.device.is_cuda:
        timed["hand"] = Twin(make, blocks, None)
        before = own_device_memory(bench.device)
        for _ in range(steps):
            in_turn(timed["hand"])
        held["hand"] = (own_device_memory(bench.device) - before) / MIB
    if not has_blocks:
        ours.step = graphcap.captured(ours.step)
        ours.made[:] = [ours.step]
    before, calls = own_device_memory(bench.device), []
    while len(calls) < steps and not replays(ours):
        calls.append(in_turn(ours))
    with turns.alone():  # from its first replay on, a stage times its layouts
        calls += [bench.seconds(ours) for _ in range(steps - len(calls))]
    result = dict(zip(("verdict", "difference"), judge(eager.state(), twin.state(), ours.state()), strict=True))
    ends = time.perf_counter() + SETTLING_SECONDS
    while bench.device.is_cuda and len(calls) < WARM_CALLS and not replays(ours) and time.perf_counter() < ends:
        calls.append({label: in_turn(step) for label, step in timed.items()}["graphcap"])
    with turns.alone():
        result |= measure(bench, timed, calls, seconds)
    held["graphcap"] = (own_device_memory(bench.device) - before) / MIB
    stats = list(map(graphcap.stats, ours.made))
    return result | {
        "compared": len(eager.state()),
        "reason": next((item.reason for item in stats if item.reason), None),
        "explanation": "\n".join(str(graphcap.explain(stage)) for stage in ours.made),
        "calls": sum(item.calls for item in stats),
        "on_graphs": sum(item.replays + item.follows for item in stats),
        "call_seconds": calls,
        "capture_seconds": sum(item.capture_seconds for item in stats),
        "slowest_call": max(calls),
        "mebibytes": held,
        "hardware": hardware(bench.device),
    }


def measure(bench, timed, calls, seconds):
    """The steady state. The graphs stay level, as a step's cost depends on how far the simulation has come."""
    ours, budget = timed["graphcap"], seconds / 4
    graphs = {label: step for label, step in timed.items() if label != "eager"}
    began = time.perf_counter()
    while bench.device.is_cuda and len(calls) < WARM_CALLS:
        if time.perf_counter() - began > (budget if len(calls) >= FEWEST_TO_SETTLE else 4 * seconds):
            break
        calls.append({label: bench.seconds(step) for label, step in graphs.items()}["graphcap"])
    before, batch = list(map(graphcap.stats, ours.made)), min(max(int(budget / ROUNDS / 8 / min(calls)), 1), 20)
    rounds = [{label: bench.seconds(step, batch) / batch for label, step in graphs.items()} for _ in range(ROUNDS)]
    times = {label: statistics.median(times[label] for times in rounds) for label in graphs}
    plain = [bench.seconds(timed["eager"], pair := min(batch, 2)) / pair]  # a step's cost may alternate
    while len(plain) < ROUNDS * batch and sum(plain) < budget / 4:
        plain.append(bench.seconds(timed["eager"], pair) / pair)
    times["eager"] = statistics.median(plain)
    return {
        "mode": mode_between(before, list(map(graphcap.stats, ours.made))),
        "microseconds": {label: value * 1e6 for label, value in times.items()},
    }


if __name__ == "__main__":
    example_name, report, settings = sys.argv[1:]
    del sys.argv[1:]  # an example may parse them
    Path(report).write_text(json.dumps(trial(example_name, Turns(), **json.loads(settings))))
