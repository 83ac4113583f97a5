import contextlib
import ctypes
import dataclasses
import gc
import itertools
import math
import os
import pickle
import random
import resource
import types

import numpy as np
import pytest
import warp as wp
from support import add_array, assert_modes, bump, full, repeat, twins, value, zeros

import graphcap


@pytest.fixture
def libc():
    return ctypes.CDLL(None)


def test_a_trusted_call_is_skipped_by_a_replay(device):
    x = zeros()

    def step():
        bump(x, float(resource.getpagesize()))

    doubted, trusted = graphcap.captured(step), graphcap.captured(step, trust=[resource.getpagesize])
    repeat(doubted, 5), repeat(trusted, 5)
    assert value(x) == 10 * resource.getpagesize()
    assert graphcap.stats(doubted).replays == 0
    assert_modes(trusted, eager=1, captures=1, replays=3)


def test_what_a_trusted_function_is_given_stays_guarded(device, libc):
    def make():
        x, state = zeros(), types.SimpleNamespace(number=-2)

        def call(step, number):
            state.number = -2 - number // 20 % 2
            step()

        return lambda: bump(x, float(libc.abs(state.number))), call, x

    twins(make, trust=[libc.abs])


@pytest.mark.parametrize("whose", ["its own", "the class's"])
def test_a_method_can_be_trusted(device, whose):
    x, view = zeros(), memoryview(b"\2")
    trust = [view.tolist if whose == "its own" else memoryview.tolist]
    step = graphcap.captured(lambda: bump(x, float(view.tolist()[0])), trust=trust)
    repeat(step, 5)
    assert value(x) == 10
    assert_modes(step, eager=1, captures=1, replays=3)


def test_trust_in_one_objects_method_does_not_cover_another(device):
    x, view, other = zeros(), memoryview(b"\2"), memoryview(bytearray([3]))
    step = graphcap.captured(lambda given: bump(x, float(given.tolist()[0])), trust=[view.tolist])
    repeat(step, 4, view)
    for other[0] in range(4):
        step(other)
    assert value(x) == 8 + 6
    assert graphcap.stats(step).replays == 2


def test_what_the_step_reads_of_an_older_result_is_guarded(device):
    def make():
        x = zeros()
        table["gain"] = full(1)

        def call(step, number):
            if number == 10:
                table["gain"] = full(5)
            step()

        return lambda: wp.launch(add_array, 1, [x, lookup()["gain"]]), call, x

    def lookup():
        gc.get_count()
        return table

    table = {}
    twins(make, trust=[lookup])


@pytest.mark.parametrize("reads_back", [False, True])
def test_verify_finds_a_result_that_has_changed(device, reads_back, tmp_path):
    x, file = zeros(), tmp_path / "gain"
    file.write_text("1")
    name = str(file)

    @graphcap.captured(trust=[os.path.getsize])
    def step():
        bump(x, float(os.path.getsize(name)))
        return value(x) if reads_back else None

    with graphcap.verify():
        repeat(step, 4)
        assert graphcap.stats(step).replays == 2
        file.write_text("12")
        with pytest.raises(graphcap.VerificationError, match=r"trusted getsize\(\) gave 1, and now gives 2 \(test_tr"):
            step()


def test_verify_finds_a_write(device):
    x, history = zeros(), np.zeros(1)

    def count(numbers):
        numbers += 1

    @graphcap.captured(trust=[count])
    def step():
        count(history)
        bump(x)

    with graphcap.verify(), pytest.raises(graphcap.VerificationError, match=r"count\(\) writes to an array"):
        repeat(step, 4)


@pytest.mark.parametrize("trust", [["print"], [print, 3], "print", None])
def test_anything_but_a_list_of_callables_is_refused(trust):
    with pytest.raises(TypeError, match="trust"):
        graphcap.captured(bump, trust=trust)


@graphcap.captured(trust=[resource.getpagesize])
def at_the_top(x):
    bump(x, float(resource.getpagesize()))


def test_a_stage_with_trust_can_be_pickled():
    assert pickle.loads(pickle.dumps(at_the_top)) is at_the_top


@dataclasses.dataclass
class Gain:
    amount: float

    def get(self):
        return self.amount


GAINS = [Gain(1.0), Gain(2.0)]


@pytest.mark.parametrize(
    ("trusted", "argument"),
    [
        pytest.param(Gain.get, lambda k: GAINS[k], id="an older object"),
        pytest.param(Gain.get, lambda k: Gain(k), id="a new object"),
        pytest.param(lambda v: v[0][0][0][0][0], lambda k: [[[[[k]]]]], id="deep data"),
        pytest.param(lambda v: v.sum(), lambda k: np.full(2, k), id="a NumPy array"),
        pytest.param(lambda v: v(), lambda k: lambda: k, id="a closure"),
        pytest.param(math.fsum, lambda k: (k for _ in range(2)), id="a generator"),
    ],
)
@pytest.mark.parametrize("source", ["an argument", "a read-back"])
def test_the_result_keeps_up_with_what_the_call_is_given(device, trusted, argument, source):
    def make():
        x, given = zeros(), zeros()

        def step(k):
            bump(x, float(trusted(argument(int(value(given)) if k is None else k))))

        def call(step, number):
            given.fill_(k := number // 10 % 2)
            step(k if source == "an argument" else None)

        return step, call, x

    twins(make, trust=[trusted], bodies=20 * (trusted is math.fsum))


def test_a_new_result_may_hold_older_objects_and_the_steps_own(device):
    def wrap(given):
        shared = []
        return types.SimpleNamespace(state=states[-1], given=given, pair=(shared, shared))

    def make():
        x = zeros()
        states.append(state := types.SimpleNamespace(amount=1.0))

        def step():
            made = wrap([])
            made.given.append(1), made.pair[0].append(2)
            bump(x, made.state.amount)
            return made.given, made.pair[1]

        def call(step, number):
            state.amount = float(number // 30)
            return [items.append(number) or items for items in step()]

        return step, call, x

    states = []
    twins(make, trust=[wrap])


@pytest.mark.parametrize("verifies", [False, True])
def test_a_side_exit_does_not_ask_again_about_arrays_that_have_moved_on(device, verifies):
    def make():
        x, scratch = zeros(), zeros()

        def step():
            scratch.fill_(1.0)
            start = value(scratch)
            scratch.fill_(2.0), bump(x)
            if x.numpy()[0] > 6:
                x.fill_(start)
                value(x)
            bump(scratch, random.random())

        def call(step, _):
            with graphcap.verify() if verifies else contextlib.nullcontext():
                step()

        return step, call, x

    twins(make, 30, last=10, trust=[value])


def test_an_inner_stages_trust_holds_in_the_outer(device):
    x = zeros()
    step = graphcap.captured(lambda: at_the_top(x))
    repeat(step, 5)
    assert value(x) == 5 * resource.getpagesize()
    assert_modes(step, eager=1, captures=1, replays=3)


@pytest.mark.parametrize(
    "gives",
    [lambda n: wp.vec3(float(n)), Gain, lambda n: (1, 2, 2, 1)[n % 4], lambda n: 1 // (n < 6)],
    ids=["a vector", "an object", "in another order", "an exception"],
)
def test_verify_finds_any_other_result(device, gives):
    x, numbers = zeros(), itertools.count()

    def ask():
        return gives(next(numbers))

    @graphcap.captured(trust=[ask])
    def step():
        bump(x)
        for _ in range(2):
            with contextlib.suppress(ZeroDivisionError):
                _ = ask()

    with graphcap.verify(), pytest.raises(graphcap.VerificationError, match="now gives"):
        repeat(step, 6)


def test_a_callable_object_is_not_asked_for_attributes(device):
    class Tree(dict):
        def __getattr__(self, name):
            return self.setdefault(name, Tree())

        def __call__(self):
            return 1.0

    x, tree = zeros(), Tree()
    for trust in ([], [tree]):
        repeat(step := graphcap.captured(lambda: bump(x, tree()), trust=trust), 4)
        assert (graphcap.stats(step).replays, list(tree)) == (2, [])


@pytest.mark.parametrize("verifies", [False, True])
@pytest.mark.parametrize("differs", ["shape", "keyword", "callee"])
def test_a_side_exit_tells_the_calls_on_one_line_apart(device, differs, verifies):
    first, second = (lambda a=0, b=0: len(a) if isinstance(a, wp.array) else a - b), (lambda a: a + 5)

    def make():
        x, total = zeros(), zeros()

        def ask(odd):
            args, kwargs = (
                ([zeros(2 + odd)], {}) if differs == "shape" else ([], {"ab"[odd and differs == "keyword"]: 1})
            )
            return (second if odd and differs == "callee" else first)(*args, **kwargs)

        def step():
            bump(x)
            amount = ask(1 if value(x) % 2 else 0)
            bump(total, float(amount) * (2 if value(x) % 7 == 0 else 1))

        def call(step, _):
            with graphcap.verify() if verifies else contextlib.nullcontext():
                step()

        return step, call, total

    twins(make, 40, last=10, trust=[first, second])


def test_a_new_result_with_a_cycle_is_new_on_each_call(device):
    def tree():
        root = types.SimpleNamespace(count=0)
        root.child = types.SimpleNamespace(parent=root)
        return root

    x = zeros()

    @graphcap.captured(trust=[tree])
    def step():
        bump(x)
        root = tree()
        root.count += 1
        return root.child.parent.count

    assert repeat(step, 6) == [1] * 6
    assert graphcap.stats(step).replays >= 3


@pytest.mark.parametrize(
    ("older", "view"),
    [(wp.vec3, lambda v: v), (lambda: np.zeros(3), lambda v: v[:1]), (lambda: {0: 0.0}, types.MappingProxyType)],
    ids=["a vector", "a NumPy view", "a proxy"],
)
def test_a_result_that_shows_older_data_keeps_up_with_it(device, older, view):
    data, x = older(), zeros()

    def look():
        return view(data)

    step = graphcap.captured(lambda: bump(x, float(look()[0])), trust=[look])
    for data[0] in [1.0] * 4 + [2.0] * 4:
        step()
    assert value(x) == 12
    assert graphcap.stats(step).replays >= 4 or "returns a new" in graphcap.stats(step).reason
