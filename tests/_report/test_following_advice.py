"""Each case is a program in two forms: as it gets a topic's advice, and after following it to the letter."""

import collections
import contextlib
import ctypes
import importlib
import itertools
import pkgutil
import random
import re
import sys
import textwrap
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import warp as wp
from support import add_array, bump, flag, full, square, value, zeros

import graphcap
from graphcap._ir.causes import Cause, Code, Line
from graphcap._ir.remarks import Remark
from graphcap._report.advice import in_brief
from graphcap._report.topics import _CAUSES, TOPICS, topic_of

CASES = {}
LIBC = ctypes.CDLL(None)


def case(code):
    return lambda make: CASES.setdefault(code, make)


def codes_in(step):
    return re.findall(r"^ +\d+\. \[([a-z-]+)\]", str(graphcap.explain(step)), re.MULTILINE)


@case("unknown-call")
def unknown_call(follows, x):
    def step():
        bump(x, float(LIBC.abs(-2)))

    return graphcap.captured(step, host=[LIBC.abs] * follows), lambda step: step()


@case("host-function")
def host_function(follows, x):
    def measure(out):
        out[0] = 2.0

    def measured():
        return 2.0

    def step():
        out = [measured()] if follows else [0.0]
        if not follows:
            measure(out)
        bump(x, out[0])

    return graphcap.captured(step, host=[measure, measured]), lambda step: step()


@case("opaque-object")
def opaque_object(follows, x):
    settings = memoryview(bytearray([2]))

    def step(amount):
        bump(x, float(settings[0]) if amount is None else amount)

    return step, lambda step: step(float(settings[0]) if follows else None)


@case("identity")
def identity(follows, x):
    clock = types.SimpleNamespace(now=0.5, last=0.5)

    def step():
        bump(x, float(clock.last == clock.now if follows else clock.last is clock.now))
        clock.last = clock.now = clock.now + 1.0

    return step, lambda step: step()


@case("iterator")
def iterator(follows, x):
    state = types.SimpleNamespace(amount=1.0)

    def amounts():
        while True:
            yield state.amount

    items = amounts()

    def step(amount):
        bump(x, next(items) if amount is None else amount)

    return step, lambda step: step(next(items) if follows else None)


@case("loop-body")
def loop_body(follows, x):
    active, seen = flag(), []

    @graphcap.bounded_loop(4, active="active")
    def iterate(active):
        bump(x)
        if not follows:
            seen.append(value(x))

    def step():
        iterate(active)
        if follows:
            seen.append(value(x))

    return step, lambda step: step()


@case("raises")
def raises(follows, x):
    table = {}

    def step():
        bump(x)
        return table["gain"] if not follows or "gain" in table else None

    def call(step):
        with contextlib.suppress(KeyError):
            step()

    return step, call


@case("host-result")
def host_result(follows, x):
    def step():
        bump(x)
        first = x.numpy()[:1]
        return {float(first[0]) > 0: 1} if follows else hash(first.data.tobytes()) > 0

    return step, lambda step: step()


@case("many-paths")
def many_paths(follows, x):
    draws, table = random.Random(0), dict.fromkeys(range(1000), 1.0)

    def step():
        bump(x)
        key = draws.randrange(1000)
        return key if follows else table[key]

    return step, lambda step: step()


@case("too-large")
def too_large(follows, x):
    def body():
        bump(x)

    def step():
        gains = [[number] for number in range(200_001)]
        body()
        return gains

    return (body if follows else step), lambda step: step()


@case("lock")
def lock(follows, x):
    guard, state = threading.Lock(), types.SimpleNamespace(count=0)

    def step(guard):
        with guard:
            state.count += 1
            bump(x)

    def around(step):
        with guard:
            step(contextlib.nullcontext())

    return step, around if follows else lambda step: step(guard)


@case("warns")
def warns(follows, x):
    sim = types.SimpleNamespace(mass=np.float64(1.0 if follows else 1e-300))
    return lambda: bump(x, float(sim.mass * sim.mass)), lambda step: step()


@case("set-up")
def set_up(follows, x):
    def make():
        @wp.struct
        class Gains:
            gain: float

        return Gains

    made = make()

    def step():
        bump(x)
        return made if follows else make()

    return step, lambda step: step()


@case("settings")
def settings(follows, x):
    def call(step):
        wp.config.print_launches = not follows
        try:
            step()
        finally:
            wp.config.print_launches = False

    return lambda: bump(x), call


@case("tape")
def tape(follows, x):
    x.requires_grad = True
    loss = wp.zeros(1, requires_grad=True)

    def forward():
        wp.launch(square, 1, [x, loss])

    def learn(forward):
        with wp.Tape() as tape:
            forward()
        tape.backward(loss)

    return (lambda: learn(forward), lambda step: step()) if follows else (forward, learn)


@case("outside-graphs")
def outside_graphs(follows, x):
    context = graphcap.LaunchContext.for_call()

    def before():
        bump(x)

    def step():
        before()
        context.host().read(x)

    return (before if follows else step), lambda step: step()


@case("foreign-memory")
def foreign_memory(follows, x):
    memory = full(1)
    pointer = memory.ptr
    made = wp.array(ptr=pointer, shape=1, dtype=float)

    def step():
        wp.launch(add_array, 1, [x, made if follows else wp.array(ptr=pointer, shape=1, dtype=float)])

    return step, lambda step: (step(), memory)


@case("new-object")
def new_object(follows, x):
    def step():
        bump(x)
        return [1, 2] if follows else (number for number in [1, 2])

    return step, lambda step: iter(step())


@case("changing-input")
def changing_input(follows, x):
    own, made = zeros(), collections.deque(maxlen=200)

    def call(step):
        made.append(full(1))
        if follows:
            own.assign(made[-1])
        step(own if follows else made[-1])

    return lambda gain: wp.launch(add_array, 1, [x, gain]), call


@case("surroundings")
def surroundings(follows, x):
    def call(step):
        with contextlib.nullcontext() if follows else graphcap.disabled():
            step()

    return lambda: bump(x), call


@case("read-back")
def read_back(follows, x):
    def step():
        bump(x)
        return x if follows else value(x)

    return step, lambda step: step()


@case("upload")
def upload(follows, x):
    gain, numbers = full(2), np.full(1, 2, np.float32)

    def step():
        if not follows:
            gain.assign(numbers)
        wp.launch(add_array, 1, [x, gain])

    return step, lambda step: step()


@case("wait")
def wait(follows, x):
    def step():
        bump(x)
        if not follows:
            wp.synchronize()

    return step, lambda step: step()


@case("host-call")
def host_call(follows, x):
    def step():
        bump(x)
        if not follows:
            print("stepped")

    return step, lambda step: step()


TORCH_CASES = {}


def torch_case(code):
    return lambda make: TORCH_CASES.setdefault(code, make)


@torch_case("reshape")
def reshape(follows, torch, weight):
    def step():
        made = weight.detach() * weight.sum().item()
        return made.unsqueeze(0) if follows else made.unsqueeze_(0)

    return step, lambda step: step()


@torch_case("backward-hook")
def backward_hook(follows, torch, weight):
    if not follows:
        weight.register_post_accumulate_grad_hook(lambda leaf: (leaf.grad.mul_(2), None)[1])

    def step():
        weight.grad = None
        weight.square().sum().backward()
        return weight.grad.mul_(2) if follows else weight.grad

    return step, lambda step: step()


@torch_case("older-graph")
def older_graph(follows, torch, weight):
    def step(hidden):
        weight.grad = None
        (hidden * weight).sum().backward()

    return step, lambda step: step((weight * 2).detach() if follows else weight * 2)


@torch_case("function-state")
def function_state(follows, torch, weight):
    state = types.SimpleNamespace(uses=0)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            if not follows:
                state.uses += 1
            return given * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def step():
        weight.grad = None
        Double.apply(weight).sum().backward()
        if follows:
            state.uses += 1

    return step, lambda step: step()


@torch_case("function-argument")
def function_argument(follows, torch, weight):
    checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint

    def step():
        weight.grad, scales = None, (2.0, 3.0) if follows else [2.0, 3.0]
        checkpoint(lambda given, by: (given * by[0]).sin(), weight, scales, use_reentrant=False).sum().backward()

    return step, lambda step: step()


@torch_case("compiled")
def compiled(follows, torch, weight):
    def whole(given):
        return (given * 2).sin()

    def broken(given):
        doubled = given * 2
        torch._dynamo.graph_break()
        return doubled.sin()

    policy = torch.compile(whole if follows else broken, backend="eager", fullgraph=follows)
    return lambda: policy(weight.detach()), lambda step: step()


@torch_case("varies")
def varies(follows, torch, weight):
    state = types.SimpleNamespace(power=weight.new_ones(()) if follows else 1.0)

    def step():
        weight.grad = None
        (weight.sin() ** state.power).sum().backward()

    def call(step):
        state.power += 0.1
        step()

    return step, call


@torch_case("varying-size")
def varying_size(follows, torch, weight):
    lengths = itertools.count(2)

    def call(step):
        batch = weight.new_ones(next(lengths))
        step(torch.nn.functional.pad(batch, (0, 16 - len(batch))) if follows else batch)

    return lambda batch: batch.sin().mul(2).add(1).tanh().sum(), call


@torch_case("growing-size")
def growing_size(follows, torch, weight):
    state = types.SimpleNamespace(cache=weight.new_zeros(16 if follows else 2), end=weight.new_full((1,), 2).long())

    def step():
        if follows:
            state.cache.index_copy_(0, state.end, weight.detach()[:1])
            state.end += 1
        else:
            state.cache = torch.cat([state.cache, weight.detach()[:1]])
        return state.cache.sin().mul(2).tanh().sum()

    return step, lambda step: step()


def check(code, make, calls):
    for follows in (False, True):
        step, call = make(follows)
        step = step if hasattr(step, "__wrapped__") else graphcap.captured(step)
        with warnings.catch_warnings(action="ignore", category=graphcap.GraphcapWarning):
            for _ in range(calls):
                call(step)
            replays = graphcap.stats(step).replays
            call(step)
        assert (code in codes_in(step)) != follows, graphcap.explain(step)
    assert graphcap.stats(step).replays == replays + 1, graphcap.explain(step)


@pytest.mark.parametrize("code", CASES)
def test_the_advice_works(code, device):
    check(
        code,
        lambda follows: CASES[code](follows, zeros()),
        {"many-paths": 150, "changing-input": 12, "identity": 12}.get(code, 5),
    )


@pytest.mark.parametrize("code", TORCH_CASES)
def test_the_advice_on_torch_works(code, torch, device):
    weight = lambda: torch.ones(4, device=wp.device_to_torch(device), requires_grad=True)  # noqa: E731
    check(code, lambda follows: TORCH_CASES[code](follows, torch, weight()), 10)


def test_the_advice_on_an_array_that_the_step_renews_works(device):
    def make(follows):
        state, kept = types.SimpleNamespace(force=zeros()), []

        def step():
            wp.launch(add_array, 1, [made := full(1), state.force])
            if follows:
                state.force.assign(made)
            else:
                state.force = made

        stages.append(stage := graphcap.captured(step))
        return stage, lambda step: (kept.append(state.force), step())

    stages = []
    check("changing-input", make, 12)
    assert "rebinds this itself" in str(graphcap.explain(stages[0]))


LIBRARY = """
    import ctypes, zlib

    _libc, _packer = ctypes.CDLL(None), zlib.compressobj()

    def by_a_global(work):
        work(float(_libc.abs(-2)))

    def by_a_method(work):
        _packer.compress(b"step")
        work(2.0)

    class Driver:
        def __init__(self):
            self._lib = ctypes.CDLL(None)

        def by_an_attribute(self, work):
            work(float(self._lib.abs(-2)))

    def by_a_callback(work):
        work(float(eval("2")))

    def reading_back(array):
        return array.numpy()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package, which its user does not edit."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "vendored.py").write_text(textwrap.dedent(LIBRARY))
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("vendored")
    del sys.modules["vendored"]


def advice_after_calls(step):
    with warnings.catch_warnings(action="ignore", category=graphcap.GraphcapWarning):
        for _ in range(5):
            step()
    return " ".join(str(graphcap.explain(step)).split())


def assert_replays(step):
    advice = advice_after_calls(step)
    assert graphcap.stats(step).replays == 3, advice


@pytest.mark.parametrize("function", ["by_a_global", "by_a_method"])
def test_a_call_in_a_library_is_named_as_it_can_be_imported(device, library, function):
    x = zeros()

    def step():
        getattr(library, function)(lambda amount: bump(x, amount))

    (name,) = re.findall(r"captured\(host=\[(.*?)\]\)", advice_after_calls(graphcap.captured(step)))
    assert_replays(graphcap.captured(step, host=[pkgutil.resolve_name(name)]))


def test_a_callable_without_a_name_is_said_to_have_none(device, library):
    x, driver = zeros(), library.Driver()

    def step():
        driver.by_an_attribute(lambda amount: bump(x, amount))

    advice = advice_after_calls(graphcap.captured(step))
    assert "no name to import: pass the very object that this code knows as driver._lib.abs." in advice
    assert_replays(graphcap.captured(step, host=[driver._lib.abs]))


def test_a_line_in_a_library_is_not_the_users_to_change(device, library):
    x = zeros()

    def work(amount=2.0):
        bump(x, amount)

    advice = advice_after_calls(graphcap.captured(lambda: library.by_a_callback(work)))
    assert "host=" not in advice
    assert "outside the step, or decorate a smaller function" in advice
    assert "one of yours that vendored calls" in advice
    inner = graphcap.captured(work)
    for _ in range(5):
        library.by_a_callback(inner)
    assert graphcap.stats(inner).replays == 3
    advice = advice_after_calls(graphcap.captured(lambda: (work(), library.reading_back(x))[0]))
    assert "This is inside vendored, and needs no change of yours" in advice


def test_host_is_not_advised_for_an_argument_that_no_replay_could_supply(device):
    x = zeros()
    advice = advice_after_calls(graphcap.captured(lambda: bump(x, float(LIBC.abs(ctypes.c_int(-2))))))
    assert "[unknown-call] it calls ctypes.abs()" in advice
    assert "LIBC.abs]" not in advice


def test_the_advice_on_keywords_works(device):
    x = zeros()
    stages = [graphcap.captured(lambda **gains: bump(x, len(gains) * 1.0)) for _ in range(2)]
    with warnings.catch_warnings(action="ignore", category=graphcap.GraphcapWarning):
        for number in range(5):
            stages[0](**{f"gain{number}": 1.0})
            stages[1](gain=1.0)
    assert "it is called with other keywords. Each form of the call" in str(graphcap.explain(stages[0]))
    assert graphcap.stats(stages[1]).replays == 3


def test_every_topic_that_a_step_can_act_on_has_a_case():
    assert {topic.code for topic in TOPICS} - {*CASES, *TORCH_CASES} == {
        "no-gain",
        "in-debt",
        "unsupported",
        "dropped-graph",
    }


@pytest.mark.parametrize("code", [Code.NO_ROOM, Code.NO_GRAPH, Code.GRAPH_DIFFERS])
def test_a_dropped_graph_is_blamed_on_memory_only_if_that_is_short(code):
    topic = topic_of(Remark(Cause(code), (), True))
    assert topic.code == "dropped-graph"
    assert ("memory" in topic.advice, "bug" in topic.advice) == (code is Code.NO_ROOM, code is Code.GRAPH_DIFFERS)


@pytest.mark.parametrize("folder", ["site-packages/vendored", "project"])
def test_a_size_that_varies_in_a_library_is_said_to_be_there(folder):
    remark = Remark(Cause(Code.VARIES, ("getitem",)), (Line(f"/opt/{folder}/graphs.py", 1),), True)
    assert ("This is inside vendored" in in_brief([remark])) == (folder != "project")


def test_every_cause_has_one_topic():
    assert sorted(name for topic in _CAUSES for name in topic.causes.split()) == sorted(code.name for code in Code)


def test_every_topic_has_an_entry_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "errors.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == sorted(topic.code for topic in TOPICS)
