"""Kernels and helpers that many tests share. One module, so that Warp compiles once."""

import contextlib
import functools
import gc
import io
import random
import re
import shutil
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
import warp as wp

import graphcap
from graphcap._report.stats import select

wp.set_module_options({"enable_backward": True})

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz's dot program")


@wp.kernel
def add(x: wp.array(dtype=float), amount: float):
    x[wp.tid()] += amount


@wp.kernel
def add_array(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    i = wp.tid()
    x[i] += y[i]


@wp.kernel
def plus_one(cur: wp.array(dtype=float), nxt: wp.array(dtype=float)):
    i = wp.tid()
    nxt[i] = cur[i] + 1.0


@wp.kernel
def scale(x: wp.array(dtype=float), factor: float):
    i = wp.tid()
    x[i] = x[i] * factor


@wp.kernel
def square(x: wp.array(dtype=float), loss: wp.array(dtype=float)):
    i = wp.tid()
    loss[i] = x[i] * x[i]


@wp.kernel
def add_vector(x: wp.array(dtype=float), v: wp.vec3):
    x[wp.tid()] += v[0] + 10.0 * v[1] + 100.0 * v[2]


@wp.struct
class Params:
    gain: float
    offset: wp.vec3
    source: wp.array(dtype=float)


@wp.kernel
def add_params(x: wp.array(dtype=float), p: Params):
    x[wp.tid()] += p.gain * p.source[0] + p.offset[0]


@wp.kernel
def add_while_below(x: wp.array(dtype=float), limit: float, active: wp.array(dtype=int)):
    """Absorbing: once the flag is down it changes nothing."""
    if active[0] != 0:
        x[0] += 1.0
        if x[0] >= limit:
            active[0] = 0


@wp.kernel
def flag_below(x: wp.array(dtype=float), limit: float, active: wp.array(dtype=int)):
    active[0] = wp.where(x[0] < limit, 1, 0)


def zeros(size=1):
    return wp.zeros(size, dtype=float)


def full(number, size=1):
    return wp.full(size, float(number), dtype=float)


def flag(number=1):
    return wp.full(1, number, dtype=int)


def bump(x, amount=1.0):
    wp.launch(add, dim=x.shape[0], inputs=[x, amount])


def value(array):
    return array.numpy()[0].item()


def repeat(step, times, *args):
    return [step(*args) for _ in range(times)]


def on_graphs(step):
    counts = graphcap.stats(step)
    return (counts.replays + counts.follows + (counts.captures if counts.graphs else 0)) / counts.calls


def paths_of(step):
    plans = [state.plan for cache in select(step)[0].caches for state in cache.states.all() if state.plan]
    return [path for plan in plans for path in plan.paths if path.statements]


def segments_of(step):
    return [segment for path in paths_of(step) for segment in path.segments]


def tuners_of(step):
    graphs = (graph for outer in segments_of(step) for segment in outer.family() for graph in segment.graphs.values())
    return [graph.tuner for graph in graphs if graph.tuner is not None]


def has_graphs(step):
    """Of torch calls, or of its caller's backward passes through those."""
    return any(segment.graphs for outer in segments_of(step) for segment in outer.family())


def assert_modes(step, *, eager=0, captures=0, replays=0, follows=0, reason=None):
    """Exactly these calls in each mode. ``reason`` is a pattern; without it, the stage must give no reason."""
    found = graphcap.stats(step)
    assert (found.eager, found.captures, found.replays, found.follows) == (eager, captures, replays, follows), found
    assert found.reason is None if reason is None else re.search(reason, found.reason or ""), found


def assert_same_arrays(ours, theirs):
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name].numpy(), array.numpy(), err_msg=name)


def run_python(folder, *parts):
    """The output of a program, made of these pieces of source, in a process of its own."""
    (script := folder / "program.py").write_text("\n".join(map(textwrap.dedent, parts)))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torch_twins(make, calls, *, replays=None, reason=None):
    """``make()`` gives a step, and its arguments for a call's number. Results are compared last, so must be fresh.

    Either at least ``replays`` calls are replayed, or none is, for a reason that matches the pattern ``reason``.
    """
    assert bool(replays) != bool(reason), "state the expected mode: either replays or reason"
    torch = pytest.importorskip("torch")
    outcomes = []
    for decorate in (lambda step: step, graphcap.captured):
        torch.manual_seed(3)
        step, arguments = make()
        step = decorate(step)
        results = [step(*arguments(number)) for number in range(calls)]
        wp.synchronize()
        outcomes.append([torch.tensor(r.numpy()) if isinstance(r, wp.array) else r for r in results])
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)
    found = graphcap.stats(step)
    if reason:
        assert found.replays == 0 and re.search(reason, found.reason or ""), found
    else:
        assert found.replays >= replays, found
    return found


def plain(result):
    """Whatever a step gives, as data that is equal only for the same bits."""
    if isinstance(result, wp.array):
        return plain(result.numpy())
    if hasattr(result, "tolist") and hasattr(result, "shape"):
        return type(result).__name__, str(result.dtype), tuple(result.shape), repr(result.tolist())
    if isinstance(result, dict):
        return plain(list(result.items()))
    if isinstance(result, types.SimpleNamespace):
        return plain(vars(result))
    return [plain(item) for item in result] if isinstance(result, list | tuple) else repr(result)


def first_difference(ours, theirs, place=()):
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        at = next(at for at in range(len(ours)) if ours[at] != theirs[at])
        return first_difference(ours[at], theirs[at], (*place, at))
    return f"at {place}, {str(ours)[:300]} in place of {str(theirs)[:300]}"


latest_twin = []
"""This keeps what ``twins`` has made, as a stage drops its graphs when the weights that they read die."""


def twins(make, calls=60, *, last=20, bodies=0, **options):
    """Holds a stage against its plain function, and returns it.

    ``make()`` gives a step, a function that calls it for a call's number, and the state to compare after each call.
    The body may run in only ``bodies`` of the ``last`` calls.
    """
    outcomes = []
    for decorate in (lambda step: step, functools.partial(graphcap.captured, **options)):
        random.seed(1), np.random.seed(2)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(3)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            body, call, state = make()
            step, results, states = decorate(body), [], []
            for number in range(calls):
                if step is not body and number == calls - last:
                    replays = graphcap.stats(step).replays
                try:
                    results.append(call(step, number))
                except (ArithmeticError, LookupError, ValueError, StopIteration, AssertionError) as error:
                    results.append(error.with_traceback(None))
                states.append(plain(state))
        # Results are looked at last, so they must be fresh.
        outcomes.append((list(zip(plain(results), states, strict=True)), printed.getvalue()))
    for number, (theirs, ours) in enumerate(zip(outcomes[0][0], outcomes[1][0], strict=True)):
        assert ours == theirs, f"call {number}: {first_difference(ours, theirs)}"
    latest_twin[:] = body, call
    assert outcomes[1][1] == outcomes[0][1]
    assert graphcap.stats(step).replays - replays >= last - bodies, str(graphcap.explain(step))[:3000]
    return step


def keep_python():
    """A call that no replay makes, so that the body runs every time."""
    gc.get_count()
