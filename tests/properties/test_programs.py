"""Generated programs, under every lowering and in every surrounding, against a NumPy interpreter."""

import warnings
from typing import NamedTuple

import numpy as np
import pytest
import support
import warp as wp
from hypothesis import given, note, settings
from hypothesis import strategies as st

import graphcap

BUFFERS, FLAGS, SIZE = "abc", "fg", 3
START = {name: np.float32([0.1, -1.3, 2.7]) * np.float32(number + 1) for number, name in enumerate(BUFFERS)}


class Do(NamedTuple):
    """One line of ``SOURCE``."""

    what: str
    x: str
    y: str
    flag: str
    number: float


class Loop(NamedTuple):
    n_iters: int
    first_check: int
    check_every: int
    flag: str | None
    indexed: bool
    absorbing: bool
    body: list


class Skip(NamedTuple):
    flag: str
    body: list


SOURCE = {
    "add": "wp.launch(add, SIZE, [self.{x}, {number} + it])",
    "scale": "wp.launch(scale, SIZE, [self.{x}, {number}])",
    "add_array": "wp.launch(add_array, SIZE, [self.{x}, self.{y}])",
    "copy": "wp.copy(self.{x}, self.{y})",
    "copy_part": "wp.copy(self.{x}, self.{y}, 0, 1, 2)",
    "fill": "self.{x}.fill_({number})",
    "zero": "self.{x}.zero_()",
    "empty": "t = wp.empty(SIZE); wp.launch(plus_one, SIZE, [self.{y}, t]); wp.launch(add_array, SIZE, [self.{x}, t])",
    "zeros": "u = wp.zeros(SIZE); wp.launch(add_array, SIZE, [u, self.{y}]); wp.copy(self.{x}, u)",
    "clone": "v = wp.clone(self.{x}); wp.copy(self.{x}, self.{y}); wp.copy(self.{y}, v)",
    "test": "wp.launch(flag_below, 1, [self.{x}, {number} + 4.0, self.{flag}])",
    "raise_flag": "self.{flag}.fill_(1)",
    "count": "wp.launch(add_while_below, 1, [self.{x}, {number} + 4.0, self.{flag}])",
    "swap": "self.{x}, self.{y} = self.{y}, self.{x}",
}


def source_of(program, decorator=""):
    """The class that a user would have written."""
    methods = []

    def define(name, decorator, parameters, body):
        lines = ["it = 0"] if "it" not in parameters else []
        lines += [line_of(statement) for statement in body]
        header = [decorator] if decorator else []
        methods.append([*header, f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in lines)])
        return f"self.{name}"

    def line_of(s):
        if isinstance(s, Do):
            return SOURCE[s.what].format(**s._asdict())
        name = f"body{next(numbers)}"
        if isinstance(s, Skip):
            return f"self.ctx.skip_unless(self.{s.flag}, {define(name, '', ['self', 'ctx'], s.body)})"
        checks = f"first_check={s.first_check}, check_every={s.check_every}"
        if s.absorbing and s.indexed:
            body = define(name, "", ["self", "ctx", "it"], s.body)
            return f"self.ctx.bounded_loop({s.n_iters}, {body}, active=self.{s.flag}, {checks})"
        active, index = s.flag and f"self.{s.flag}", "it" if s.indexed else None
        loop = f"@graphcap.bounded_loop({s.n_iters}, {active=}, {checks}, {index=}, absorbing={s.absorbing})"
        return define(name, loop, ["self", "it"] if s.indexed else ["self"], s.body) + "()"

    numbers = iter(range(1000))
    define("step", decorator, ["self"], program)
    return "class Program:\n" + "\n".join(f"    {line}" for method in methods for line in method)


def build(program, decorator=""):
    source = source_of(program, decorator)
    note(source)
    names = {**vars(support), "SIZE": SIZE}
    exec(compile(source, "<program>", "exec"), names)
    built = names["Program"]()
    built.ctx = graphcap.LaunchContext.current()
    for name in BUFFERS:
        setattr(built, name, wp.array(START[name]))
    for name in FLAGS:
        setattr(built, name, support.flag())
    return built


class Interpreter:
    def __init__(self, lowering):
        self.unrolls = lowering == "unroll"
        self.arrays = {name: START[name].copy() for name in BUFFERS} | {name: np.int32([1]) for name in FLAGS}

    def run(self, body, it=0):
        for s in body:
            if isinstance(s, Do):
                with np.errstate(all="ignore"):
                    self.do(s, it)
            elif isinstance(s, Skip):
                if self.arrays[s.flag][0]:
                    self.run(s.body)
            else:
                for i in range(s.n_iters):
                    checks = s.flag and i >= s.first_check and (i - s.first_check) % s.check_every == 0
                    if checks and not self.unrolls and not self.arrays[s.flag][0]:
                        break
                    self.run(s.body, i if s.indexed else 0)

    def do(self, s, it):
        x, y, flag = self.arrays[s.x], self.arrays[s.y], self.arrays[s.flag]
        one, limit = np.float32(1), np.float32(s.number + 4.0)
        match s.what:
            case "add":
                x += np.float32(s.number + it)
            case "scale":
                x *= np.float32(s.number)
            case "add_array":
                x += y
            case "copy":
                x[:] = y
            case "copy_part":
                x[:2] = y[1:]
            case "fill":
                x[:] = s.number
            case "zero":
                x[:] = 0
            case "empty":
                x += y + one
            case "zeros":
                x[:] = np.float32(0) + y
            case "clone":
                x[:], y[:] = y.copy(), x.copy()
            case "test":
                flag[0] = x[0] < limit
            case "raise_flag":
                flag[0] = 1
            case "count":
                if flag[0]:
                    x[0] += one
                    flag[0] = not x[0] >= limit
            case "swap":
                self.arrays[s.x], self.arrays[s.y] = y, x

    def check(self, built):
        for name, expected in self.arrays.items():
            found = getattr(built, name).numpy()
            numbers = ~np.isnan(expected)  # the bits of a NaN depend on the device
            np.testing.assert_array_equal(found, expected, err_msg=name)
            assert found[numbers].tobytes() == expected[numbers].tobytes(), name


def lines(whats, flags=FLAGS):
    pairs = st.sampled_from([(x, y) for x in BUFFERS for y in BUFFERS if x != y])
    numbers = st.sampled_from([0.7, -1.0, 1.5, 0.3, 3.0])
    parts = st.sampled_from(whats), pairs, st.sampled_from(flags), numbers
    return st.builds(lambda what, pair, flag, number: Do(what, *pair, flag, number), *parts)


@st.composite
def bodies(draw, depth, indexed, real_skips=False, odd_swaps=False, gate=None):
    """With a ``gate``, a body that does nothing while that flag is 0."""

    def inner(gate):
        return draw(bodies(depth - 1, indexed, real_skips, odd_swaps, gate))

    kinds = ["line", "swapped", *(["loop", "loop", "absorbing", "skip"] if depth else ["line"])]
    body = []
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3)):
        flag = gate or draw(st.sampled_from(FLAGS))
        line = lines(["count"], gate) if gate else lines([what for what in SOURCE if what != "swap"])
        if kind == "line":
            body.append(draw(line))
        elif kind == "swapped":
            swap = draw(lines(["swap"]))
            body += [swap, draw(line)] if odd_swaps and not gate else [swap, draw(line), swap]
        elif kind == "skip":
            body.append(Skip(flag, inner(gate if real_skips else flag)))
        else:
            counts = draw(st.tuples(st.sampled_from([4, 3, 7, 1, 0]), st.sampled_from([0, 0, 1, 2]), st.integers(1, 3)))
            takes_index = indexed and draw(st.booleans())
            if kind == "absorbing" or gate:
                body.append(Loop(*counts, flag, takes_index, True, inner(flag)))
                continue
            # Left to chance, few flags would drop in the middle of a loop.
            progress = [draw(lines(["count", "test"], flag))]
            body += draw(st.lists(lines(["raise_flag"], flag), max_size=1))
            active = draw(st.sampled_from([flag, flag, flag, None]))
            body.append(Loop(*counts, active, takes_index, False, inner(None) + progress))
    return body


@st.composite
def programs(draw, lowering, **options):
    body = draw(bodies(2, lowering != "while", **options))
    return body + draw(st.lists(lines(["swap"]), max_size=1))


def run_and_check(built, program, lowering, calls):
    interpreter = Interpreter(lowering)
    for _ in range(calls):
        with graphcap.lowering(lowering):
            built.step()
        interpreter.run(program)
        interpreter.check(built)


quiet_unrolling = pytest.mark.filterwarnings("ignore:loop .* runs all:graphcap.errors.FallbackWarning")
quiet_polling = pytest.mark.filterwarnings("ignore:.*polls the flag:graphcap.errors.FallbackWarning")
UNROLL = pytest.param("unroll", marks=quiet_unrolling)


@pytest.mark.parametrize("lowering", [None, "poll", "if", "while", UNROLL])
@settings(max_examples=15)
@given(data=st.data())
def test_eagerly(device, lowering, data):
    program = data.draw(programs(lowering))
    run_and_check(build(program), program, lowering, calls=2)


@pytest.mark.parametrize("lowering", [None, pytest.param("poll", marks=quiet_polling), "if", "while", UNROLL])
@settings(max_examples=15)
@given(data=st.data())
def test_in_a_stage(device, lowering, data):
    program = data.draw(programs(lowering))
    built = build(program, "@graphcap.captured")
    run_and_check(built, program, lowering, calls=5)
    counts = graphcap.stats(built.step)
    if lowering == "poll" and counts.reason is not None:
        assert "polls the flag" in counts.reason, counts
    else:
        assert counts.eager == 1 and counts.replays >= 2, counts


@pytest.mark.parametrize("lowering", [None, "if", "while", UNROLL])
@settings(max_examples=15)
@given(data=st.data(), decorator=st.sampled_from(["", "@graphcap.captured"]))
def test_in_the_users_capture(device, lowering, data, decorator):
    program = data.draw(bodies(2, lowering != "while", real_skips=True))
    built, interpreter = build(program, decorator), Interpreter(lowering)
    wp.load_module(support, device=device)
    with graphcap.lowering(lowering), wp.ScopedCapture(force_module_load=False) as capture:
        built.step()
    interpreter.check(built)
    for _ in range(3):
        wp.capture_launch(capture.graph)
        interpreter.run(program)
        interpreter.check(built)


@settings(max_examples=20)
@given(program=programs(None, odd_swaps=True))
def test_a_swap_that_a_window_does_not_undo_is_never_wrong(device, program):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.GraphcapWarning)
        built = build(program, "@graphcap.captured")
        run_and_check(built, program, None, calls=5)
    counts = graphcap.stats(built.step)
    assert counts.replays >= 1 or "in a conditional body" in (counts.reason or ""), counts
