"""Paths join, so that branches do not multiply and a loop is one body. At its bounds a plan goes on correctly."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import add_array, bump, twins, value, zeros

import graphcap
from graphcap._plan import plan
from graphcap._report.stats import select


def on_state(body, fill=None):
    def make():
        s = SimpleNamespace(x=zeros(), y=zeros(), flags=zeros(5), parts=[zeros() for _ in range(5)], n=0, last=0)
        draws = np.random.default_rng(0)

        def call(step, number):
            if fill is not None:
                fill(s, draws)
            return step()

        return lambda: body(s), call, s

    return make


def set_flags(s, draws):
    s.flags.assign((draws.random(5) < 0.3).astype(np.float32))


def branches_in_a_loop(s):
    flags = s.flags.numpy()
    for index in range(5):
        if flags[index] > 0:
            bump(s.parts[index])
    bump(s.x)


def branches_in_callees(s):
    def maybe(part):
        if random.random() < 0.3:
            amount = value(s.x)
            bump(part, amount)

    s.n += 1
    for part in s.parts:
        maybe(part)
        bump(s.x, float(s.n))
    return value(s.x)


def branches_beside_a_temporary(s):
    fresh = wp.clone(s.x)
    for index, part in enumerate(s.parts):
        if random.random() < 0.3:
            bump(fresh, float(index))
        wp.launch(add_array, 1, [part, fresh])
    wp.copy(s.x, fresh)


@pytest.mark.parametrize("body", [branches_in_a_loop, branches_in_callees, branches_beside_a_temporary])
def test_five_independent_branches_take_six_paths(device, body):
    assert graphcap.stats(twins(on_state(body, set_flags), 300, last=200)).captures <= 6


def flag_in_a_local(s):
    first = False
    if random.random() < 0.5:
        first = True
    if random.random() < 0.5:
        bump(s.x, 2.0 if first else 3.0)


def flag_in_a_new_list(s):
    taken = [[]]
    for amount in (1.0, 2.0, 4.0):
        if random.random() < 0.5:
            taken[0].append(amount)
    bump(s.x, sum(taken[0]))


def flag_in_a_closure(s):
    amount = 1.0

    def double():
        nonlocal amount
        if random.random() < 0.5:
            amount *= 2

    double(), double(), double()
    bump(s.x, amount)


def flag_in_an_attribute(s):
    s.last = 0
    for bit in (1, 2, 4):
        if random.random() < 0.5:
            s.last |= bit
    bump(s.x, float(s.last))


def flag_on_the_stack(s):
    bump(s.x, (1.0 if random.random() < 0.5 else 2.0) + (4.0 if random.random() < 0.5 else 8.0))


def flag_in_a_handler(s):
    amount = 1.0
    if random.random() < 0.5:
        amount = 2.0
    try:
        if random.random() < 0.5:
            raise KeyError
    except KeyError:
        bump(s.x, amount)


def flag_inside_sum(s):
    bump(s.x, sum(1.0 if random.random() < 0.5 else 0.0 for _ in range(3)))


def swapped_arrays(s):
    a, b = s.x, s.y
    for _ in range(3):
        if random.random() < 0.5:
            a, b = b, a
        bump(a)


def swapped_variables(s):
    a, b = random.random(), random.random()
    for _ in range(3):
        if random.random() < 0.5:
            a, b = b, a
        bump(s.x, a - b)
    return a, b


@pytest.mark.parametrize(
    "body",
    [
        *(flag_in_a_local, flag_in_a_new_list, flag_in_a_closure, flag_in_an_attribute, flag_on_the_stack),
        *(flag_in_a_handler, flag_inside_sum, swapped_arrays, swapped_variables),
    ],
)
def test_paths_with_another_state_stay_apart(device, body):
    twins(on_state(body), 200, last=50)


def set_trips(s, draws):
    s.y.fill_(float(draws.integers(0, 150)))


def while_loop(s):
    while value(s.y) > 0:
        bump(s.y, -1.0)
        bump(s.x)


def counted_in_a_local(s):
    trips = 0
    while value(s.y) > 0 and trips < 140:
        bump(s.y, -1.0)
        trips += 1
        bump(s.x, float(trips))
    return trips


def counted_in_an_attribute(s):
    while value(s.y) > 0:
        bump(s.y, -1.0)
        s.n += 1


def for_with_a_break(s):
    for trip in range(140):
        bump(s.y, -1.0)
        if s.y.numpy()[0] <= 0:
            return trip
    return None


def range_of_a_read_back(s):
    for trip in range(int(value(s.y))):
        bump(s.x, 0.5 * trip)


def decided_in_a_callee(s):
    def is_done():
        return value(s.y) <= 0

    trips = 0
    while not is_done():
        bump(s.y, -1.0)
        trips += 1
    s.last = trips


def loop_with_a_branch_and_temporaries(s):
    total = wp.zeros(1)
    while value(s.y) > 0:
        step = wp.clone(s.y)
        if random.random() < 0.1:
            bump(step)
        wp.launch(add_array, 1, [total, step])
        del step
        bump(s.y, -1.0)
    wp.copy(s.x, total)


def counted_in_a_generator(s):
    def amounts(rounds):
        for lap in range(rounds):
            yield 0.5 * lap

    def forwarded():
        yield from amounts(160)

    for amount in forwarded():
        bump(s.x, amount)
        bump(s.y, -1.0)
        if value(s.y) <= 0:
            break


def nested_loops(s):
    while value(s.y) > 0:
        bump(s.y, -20.0)
        while random.random() < 0.7:
            bump(s.x)


@pytest.mark.parametrize(
    "body",
    [
        *(while_loop, counted_in_a_local, counted_in_an_attribute, for_with_a_break, range_of_a_read_back),
        *(decided_in_a_callee, loop_with_a_branch_and_temporaries, nested_loops, counted_in_a_generator),
    ],
)
def test_a_loop_of_any_trip_count_is_one_body(device, body):
    assert graphcap.stats(twins(on_state(body, set_trips), 100, last=50, bodies=1)).captures <= 9


def test_a_loop_is_left_by_an_exception(device):
    def body(s):
        for trip in range(int(value(s.y))):
            print(trip)
            bump(s.x, 1.0 / (trip - 145 + value(s.flags)))

    twins(on_state(body, set_trips), 100, last=50, bodies=5)


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
def test_a_path_that_is_joined_is_guarded(device):
    def body(s):
        if random.random() < 0.5:
            bump(s.x)
            if random.random() < 0.5:
                bump(s.y, float(s.last))
        if random.random() < 0.5:
            bump(s.y, float(s.n))

    def change(s, draws):
        if draws.random() < 0.03:
            s.n, s.last = s.last + 1, s.n

    twins(on_state(body, change), 400, last=100, bodies=10)


def by_bits(s):
    s.last = 0
    for bit in range(5):
        if random.random() < 0.1:
            s.last += 1 << bit
    bump(s.x, float(s.last))


def test_at_the_bound_calls_finish_in_python(device, monkeypatch):
    monkeypatch.setattr(plan, "MOST_PATHS", 6)
    monkeypatch.setattr(plan, "_LOST_EXITS", 300)
    step = twins(on_state(by_bits), 300, last=100, bodies=40)
    assert [len(state.plan.paths) for state in select(step)[0].caches[0].states.all() if state.plan] == [6]
    assert "left the plan and added no path to it" in str(graphcap.explain(step))


def test_a_plan_that_is_mostly_left_is_given_up(device):
    step = twins(on_state(lambda s: bump(s.parts[hash(random.random()) % 5])), 200, bodies=20)
    counts = graphcap.stats(step)
    assert (counts.captures <= 20, counts.follows >= 150) == (True, True), counts
    assert "more paths than a plan holds" in counts.reason
