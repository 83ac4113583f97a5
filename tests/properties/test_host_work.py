"""Generated steps that mix every kind of host work, with a side exit forced at each of their lines in turn."""

import collections
import contextlib
import io
import itertools
import os
import random
import warnings
from types import SimpleNamespace

import numpy as np
import support
import warp as wp
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import graphcap
from graphcap._plans import tree

NUMBERS = ["a", "b", "s.t", "0.5", "float(s.n)", "rng.random()", "value(s.x)", "float(next(ticks))", "float(v[0])"]
PLAIN = [
    *("bump(s.x, {0})", "bump(s.y, {0} - {1})", "a = {0} * 0.5", "b = min({0}, {1})", "a, b = b, a", "s.t = {0} % 7"),
    *("s.n += 1", "s.x, s.y = s.y, s.x", "print('at', {0})", "print(f'{{a:.2f}}', s.n)", "s.log['k'] = {0}"),
    *("s.seen.append({0})", "v = s.y.numpy().copy()", "s.y.assign(v * 0.5)", "v = gen.random(2, np.float32)"),
    *("w = wp.clone(s.x)", "bump(w, {0})", "wp.launch(add_array, 2, [s.y, w])", "s.x.fill_({0})", "s.kept = [a, v]"),
    *("wp.launch(add, 1 + int(rng.random() * 2), [s.x, {0}])", "a = halve({0})", "wp.synchronize()"),
]
TORCH = [
    *("p = (p * 0.5 + q).sin()", "q = torch.rand_like(q) - p.square() * {0}", "p, q = q, p", "s.u += p.tanh() * 0.5"),
    *("ids = (q + torch.rand_like(q) > 0.8).nonzero().flatten()", "s.u[ids] = {0}", "b = float(len(ids))"),
    *("s.u[ids] += torch.randn(len(ids), device=p.device).abs().sqrt()", "a = p.sum().item()", "p = p.flip(0) + s.u"),
    *(
        "s.view[:] = (p[:2] + s.view).cos()",
        "s.rows[s.n % 3] = q",
        "q = s.rows[s.n % 3] * 2 + 1",
        "s.u = s.u.clamp(-2, 2)",
    ),
    *("s.log['p'] = p[2:]", "s.u[q > 0.5] = 0.0", "q.mul_(0.5).add_(s.u[ids].sum())", "p = s.u"),
]
BLOCKS = [
    *("if rng.random() < 0.3:", "if {0} > {1}:", "if s.n % 2:", "while rng.random() < 0.5:", "for _ in range(2):"),
    *("for trip in range(rng.randint(0, 3)):", "with contextlib.suppress(ZeroDivisionError):"),
]
EXITS = ["bump(s.y, 3.0); print('exit')", "return a, v", "a = 1.0 / (switch[0].item() - {at})", "raise KeyError(b)"]
RESULTS = ["None", "a, b", "v, s.n", "w", "{'t': s.t}"]


def programs(with_torch):
    numbers = st.sampled_from(NUMBERS)

    def filled(forms):
        return st.builds(str.format, st.sampled_from(forms), numbers, numbers)

    line = filled(PLAIN + TORCH * 2 * with_torch).map(lambda text: [text])
    head = filled(BLOCKS + ["if len(ids) > 1:", "if (p > 0.9).any():"] * with_torch)

    def block(inner):
        return st.builds(
            lambda first, body: [first, *(f" {text}" for part in body for text in part)],
            head,
            st.lists(inner, min_size=1, max_size=3),
        )

    parts = st.lists(st.one_of(line, line, line, block(st.one_of(line, line, block(line)))), min_size=2, max_size=9)
    results = RESULTS + ["p, q", "p[1:], p, ids", "s.u"] * with_torch
    return st.tuples(parts, st.lists(st.sampled_from(EXITS), min_size=9, max_size=9), st.sampled_from(results))


def source_of(parts, exits, result, with_torch):
    lines = ["a, b, v, w = 1.0, 2.0, s.start.copy(), wp.zeros(2)", "switch = s.switch.numpy()"]
    lines += ["p, q, ids = action * 2, action.cos(), (action > 0.5).nonzero()[:, 0]"] * with_torch
    for at, (part, action) in enumerate(zip(parts, exits, strict=False), 1):
        lines += [*part, f"if switch[0] == {at}: {action.format(at=at)}"]
    return "def step(s, action):\n" + "".join(f" {line}\n" for line in (*lines, f"return {result}"))


def history(source, exits, decorate, torch, verifies):
    s = SimpleNamespace(x=support.zeros(2), y=support.zeros(2), switch=support.zeros(), t=0.0, n=0, log={}, seen=[])
    s.start, where = np.ones(2, np.float32), str(s.x.device)
    if torch:
        torch.manual_seed(0)
        s.view, s.u, s.rows = wp.to_torch(s.x), torch.zeros(8, device=where), torch.zeros(3, 8, device=where)
    scope = {**vars(support), "rng": random.Random(0), "gen": np.random.default_rng(0), "ticks": itertools.count()}
    scope |= {"torch": torch}
    exec("def halve(x): return x / 2 if x > 1 else x\n" + source, scope)
    step, results, states = decorate(scope["step"]), [], []
    switches = [*[0] * 14, *(at for at in range(1, exits + 1) for at in (at, 0, at)), *[0] * 10]
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(action="ignore"):
        for number, switch in enumerate(switches):
            s.switch.fill_(switch)
            try:
                with graphcap.verify() if verifies and number % 11 == 10 else contextlib.nullcontext():
                    results.append(step(s, torch and torch.rand(8, device=where)))
            except (ArithmeticError, KeyError, ValueError) as error:
                results.append(repr(error))
            states.append(support.plain(s))
    return (support.plain(results), states, printed.getvalue(), scope["rng"].random()), step


def check_programs(monkeypatch, torch, examples):
    monkeypatch.setattr(tree, "_FREE_PATHS", tree.MOST_PATHS)
    monkeypatch.setattr(tree, "_REPLAYS_PER_LOST_EXIT", 0.01)
    served = collections.Counter()

    @settings(max_examples=int(os.environ.get("GRAPHCAP_EXAMPLES", examples)), phases=[Phase.generate])
    @given(programs(torch is not None), st.booleans())
    def check(program, verifies):
        note(source := source_of(*program, torch is not None))
        expected, _ = history(source, len(program[0]), lambda step: step, torch, False)
        seen, step = history(source, len(program[0]), graphcap.captured, torch, verifies)
        for ours, theirs in zip(seen, expected, strict=True):
            assert ours == theirs
        served.update(calls=graphcap.stats(step).calls, replays=graphcap.stats(step).replays)

    check()
    assert served["replays"] > 0.4 * served["calls"], served


def test_host_work_equals_eager(device, monkeypatch):
    check_programs(monkeypatch, None, 40)


def test_host_work_with_torch_equals_eager(torch, monkeypatch):
    check_programs(monkeypatch, torch, 30)
