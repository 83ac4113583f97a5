"""One of Warp's examples, captured beside two eager twins. examples.py runs this in a process of its own."""

import importlib
import json
import numbers
import statistics
import sys
from pathlib import Path

import numpy as np
import warp as wp
from example_steps import LEFT_OUT, NEEDS_CUDA, RECIPES, method
from harness import Bench, hardware

import graphcap

ROUNDS = 3
FEWEST_STEPS = 8
NOISE_FACTOR = 10
"""Two eager runs give one sample of their difference, so another run is allowed this many times as much."""
NOT_STATE = ("id", "sim_timers", "tape")
"""Addresses, wall-clock times, and a second view of arrays that are compared anyway."""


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
    if hasattr(value, "_cls"):  # an instance of a wp.struct
        return [(field, getattr(value, field)) for field in value._cls.vars]
    is_plain = type(value).__module__.startswith(("warp.examples", "warp.optim", "warp._src.optim"))
    return vars(value).items() if is_plain else ()


def on_host(value):
    if hasattr(value, "detach"):
        return value.numpy(force=True)
    return value.numpy() if isinstance(value, wp.array) else value.get() if hasattr(value, "get") else np.asarray(value)


def gap(ours, theirs):
    """The distance between two arrays, relative to their size. Zero only if they are bitwise equal."""
    if ours is None or theirs is None:
        return np.inf
    ours, theirs = on_host(ours), on_host(theirs)
    if ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes():
        return 0.0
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
    def __init__(self, example, step):
        self.example, self.step, self.results = example, step, []

    def __call__(self):
        self.results.append(self.step())

    def state(self):
        return dict([*leaves(self.example, "self"), *leaves(self.results, "results")])

    def start_like(self, other):
        """Some arrays start uninitialised, or from a sum that is not repeatable."""
        theirs = other.state()
        for path, value in self.state().items():
            if isinstance(value, wp.array) and value.size:
                wp.copy(value, theirs[path])


def trial(name, device, steps, seconds, timers):
    if name in LEFT_OUT:
        return {"verdict": "left out", "reason": LEFT_OUT[name]}
    wp.config.log_level, wp.ScopedTimer.enabled = wp.LOG_WARNING, timers
    if name in NEEDS_CUDA and not wp.is_cuda_available():
        return {"verdict": "left out", "reason": NEEDS_CUDA[name]}
    wp.set_device(wp.get_device(device))
    bench, recipe = Bench(wp.get_device(), quick=False), RECIPES.get(name, method())
    try:
        module = importlib.import_module("warp.examples.{}.example_{}".format(*name.split(".")))
        eager, twin, ours = twins = [Twin(*recipe(module)) for _ in range(3)]
    except ImportError as error:
        missing = error.name or getattr(error.__cause__, "name", error)
        return {"verdict": "left out", "reason": f"needs {missing}, which is not installed"}
    twin.start_like(eager)
    ours.start_like(eager)
    ours.step = stage = graphcap.captured(ours.step, stage=name)

    def advance(calls):
        return [bench.seconds(runner, calls) for runner in twins]

    advance(1)  # compiles
    steps = max(min(steps, int(seconds / advance(1)[0])), FEWEST_STEPS)
    batch = max(steps // (4 * ROUNDS), 1)
    for _ in range(steps - 2 - ROUNDS * batch):
        advance(1)
    before = graphcap.stats(stage)
    eager_times, _, our_times = zip(*(advance(batch) for _ in range(ROUNDS)), strict=True)
    stats = graphcap.stats(stage)
    modes = {"eager": "eager", "capture": "captures", "follow": "follows", "replay": "replays"}
    verdict, difference = judge(eager.state(), twin.state(), ours.state())
    return {
        "verdict": verdict,
        "difference": difference,
        "compared": len(eager.state()),
        "mode": max(modes, key=lambda mode: getattr(stats, modes[mode]) - getattr(before, modes[mode])),
        "reason": stats.reason,
        "calls": stats.calls,
        "on_graphs": stats.calls - stats.eager,
        "eager_microseconds": statistics.median(eager_times) / batch * 1e6,
        "speed_up": statistics.median(eager_times) / statistics.median(our_times),
        "hardware": hardware(bench.device),
    }


if __name__ == "__main__":
    example_name, report, settings = sys.argv[1:]
    Path(report).write_text(json.dumps(trial(example_name, **json.loads(settings))))
