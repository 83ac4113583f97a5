import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st
from support import add_array, bump, plus_one, scale, zeros

from graphcap import captured, stats
from graphcap._ir.ops import Op, issue_all
from graphcap._lower import layout
from graphcap._lower.graph import differences
from graphcap._lower.race import Lap, winner
from graphcap._plan.matching import same_memory, shape_of
from graphcap._report.stats import select
from graphcap._warp.ops.basic import Copy, Fill

CELLS = 12
moves = st.lists(st.tuples(st.booleans(), *[st.integers(0, CELLS - 1)] * 2), min_size=2, max_size=40)


@given(moves, st.sampled_from([1, 2, 16]), st.randoms())
def test_merged_and_reordered_moves_equal_the_recorded_order(program, width, random):
    device, memory = wp.get_device("cpu"), np.zeros(CELLS, np.uint8)
    fill, copy, base = Fill(device), Copy(device), memory.ctypes.data
    ops = [
        Op(copy, (base + to, 1, base + source)) if copies and to != source else Op(fill, (base + to, 1, bytes([i + 1])))
        for i, (copies, to, source) in enumerate(program)
    ]
    issue_all(ops, None)
    expected, memory[:] = memory.copy(), 0
    steps, done = layout.scheduled(layout.analyse(ops), width), set()
    while len(done) < len(steps):
        index = random.choice([i for i, step in enumerate(steps) if i not in done and done >= set(step.after)])
        issue_all(random.sample(steps[index].ops, len(steps[index].ops)), None)
        done.add(index)
    assert memory.tolist() == expected.tolist()
    assert sum(len(step.ops) for step in steps) == len(ops)


@pytest.mark.parametrize(("chains", "lengths"), [(1, [4]), (16, [64, 16, 4])])
def test_independent_chains_get_branches(device, chains, lengths):
    arrays = [zeros(1000) for _ in range(chains)]
    step = captured(lambda: [bump(x) for x in arrays for _ in range(4)] and None)
    for _ in range(40):
        step()
        wp.synchronize()
    (entry,) = select(step)[0].caches[0].states.all()
    found = [layout.length(steps) for steps in layout.candidates(entry.plan.paths[0].programs[0].ops)]
    assert (found[0], found[-1]) == (lengths[0], lengths[-1])
    assert all(set(x.numpy()) == {160} for x in arrays)
    assert stats(step).replays == 38


@pytest.mark.parametrize("schedule", ["auto", "serial"])
def test_branches_that_meet_equal_eager(device, schedule):
    def run(decorate):
        arrays, total = [zeros(200_000) for _ in range(6)], zeros(200_000)

        def step():
            for index, x in enumerate(arrays):
                temporary = wp.empty_like(x)
                wp.launch(plus_one, x.shape, [x, temporary])
                wp.launch(scale, x.shape, [temporary, 0.1 * index])
                wp.copy(x, temporary)
                wp.launch(add_array, 100_000, [total[index * 10_000 :], x])
            wp.copy(arrays[0], total, count=50_000)

        step = decorate(step)
        for _ in range(30):
            step()
        return total.numpy(), step

    total, step = run(captured(schedule=schedule))
    np.testing.assert_array_equal(total, run(lambda step: step)[0])
    assert stats(step).replays == 28


@pytest.mark.parametrize(
    ("samples", "expected"), [([[10, 11, 90], [5, 6, 5]], 1), ([[10, 10], [9.9, 9.9]], 0), ([[10], [6], [7]], 1)]
)
def test_winner(samples, expected):
    assert winner([[Lap(0, seconds, seconds) for seconds in own] for own in samples]) == expected


@pytest.mark.parametrize(
    ("chain", "branches", "expected"),
    [
        pytest.param([Lap(0.1, 8, 13)] * 6, [Lap(6, 6.5, 19)] * 6, 0, id="the host has other work"),
        pytest.param([Lap(0.1, 8, 8.2)] * 6, [Lap(6, 6.5, 6.7)] * 6, 1, id="the host waits"),
        pytest.param([Lap(0.1, 8, 0.2)] * 6, [Lap(6, 6.5, 6.1)] * 6, 1, id="the host runs ahead"),
        pytest.param([Lap(0.1, 8, 500)] * 6, [Lap(1, 4, 600)] * 6, 1, id="the launch is too cheap to blame"),
        pytest.param([Lap(0.1, 8, 9)] * 6, [Lap(6, 6.5, 7), Lap(6, 6.5, 90)] * 3, 1, id="the program has pauses"),
    ],
)
def test_branches_lose_if_their_launch_slows_the_program(chain, branches, expected):
    assert winner([chain, branches]) == expected


def test_a_large_graph_is_scheduled_only_once_it_is_hot(driver, monkeypatch):
    arrays, scheduled, candidates = [zeros() for _ in range(40)], [], layout.candidates
    monkeypatch.setattr(layout, "candidates", lambda *args: (scheduled.append(1), candidates(*args))[1])

    @captured
    def step():
        for array in arrays:
            bump(array)

    counts = [(step(), len(scheduled))[1] for _ in range(12)]
    assert counts == [0] * 9 + [1] * 3
    assert stats(step).replays == 10
    assert {array.numpy()[0] for array in arrays} == {12}


def test_matching_and_diffing():
    fill = Fill(wp.get_device("cpu"))
    old = [Op(fill, (8, 4, b"a")), Op(fill, (16, 4, b"a")), Op(fill, (24, 4, b"a"))]
    new = [old[0], Op(fill, (16, 4, b"b")), Op(fill, (32, 4, b"a"))]
    assert shape_of(old) == shape_of(new) != shape_of(new[:2])
    assert differences(old, new) == [1, 2]
    assert [same_memory(*pair) for pair in zip(old, new, strict=True)] == [True, True, False]
