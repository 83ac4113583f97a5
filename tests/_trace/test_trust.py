import ctypes
import gc
import os
import pickle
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

    step = graphcap.captured(lambda: (count(history), bump(x))[1], trust=[count])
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
