"""Each of Warp's native helpers is repeated by a graph. Which ones a CPU graph can hold depends on the version."""

import gc

import numpy as np
import pytest
import warp as wp
from support import assert_modes, assert_same_arrays, bump, value

from graphcap import captured, stats
from graphcap._warp import cpu_graph

HELPERS = {
    "strided fill": lambda a, b, c, n: (b[::2].fill_(7), wp.utils.array_scan(b, c)),
    "indexed fill": lambda a, b, c, n: wp.indexedarray(b, [n]).fill_(7),
    "strided copy": lambda a, b, c, n: wp.copy(b[::2], a[1::2]),
    "scan": lambda a, b, c, n: wp.utils.array_scan(a, b),
    "sort": lambda a, b, c, n: wp.utils.radix_sort_pairs(a, b, 8),
    "segmented sort": lambda a, b, c, n: wp.utils.segmented_sort_pairs(a, b, 8, n),
    "run lengths": lambda a, b, c, n: wp.utils.runlength_encode(a, b, c, c[15:], 8),
    "sum": lambda a, b, c, n: wp.utils.array_sum(a.view(wp.float32), out=b[:1].view(wp.float32)),
    "inner": lambda a, b, c, n: wp.utils.array_inner(*[a.view(wp.float32)] * 2, out=b[:1].view(wp.float32)),
}


@pytest.mark.parametrize("name", HELPERS)
def test_a_helper_is_repeated(device, name):
    ours, theirs = ({key: wp.zeros(16, dtype=int) for key in "abc"} for _ in range(2))
    bounds, step = wp.array([0, 3, 8], dtype=int), captured(HELPERS[name])
    for seed in range(5):
        # As floats these bits are 1.0, 2.0 and 4.0, and a scan of 16 of them wraps alike everywhere.
        numbers = np.random.default_rng(seed).integers(127, 130, (3, 16), dtype=np.int32) << 23
        for call, arrays in ((step, ours), (HELPERS[name], theirs)):
            for array, row in zip(arrays.values(), numbers, strict=True):
                array.assign(row)
            call(*arrays.values(), bounds)
        if "sort" in name:  # the second half is scratch
            assert_same_arrays(*({key: array[:8] for key, array in each.items()} for each in (ours, theirs)))
        else:
            assert_same_arrays(ours, theirs)
    assert_modes(step, eager=1, captures=1, replays=3)


def test_garbage_that_is_collected_while_a_graph_is_recorded_changes_nothing(monkeypatch):
    (count, total), record = (wp.zeros(1, device="cpu") for _ in range(2)), cpu_graph.record

    def record_among_garbage(*args):
        cycle = [garbage.pop()]
        cycle.append(cycle)
        del cycle
        if gc.isenabled():
            gc.collect()
        record(*args)

    garbage = [wp.zeros(1, device="cpu")]
    monkeypatch.setattr(cpu_graph, "record", record_among_garbage)
    with wp.ScopedDevice("cpu"):
        step = captured(lambda: (bump(count), wp.copy(total, count))[0])
        totals = [(step(), value(total))[1] for _ in range(4)]
    assert totals == [1, 2, 3, 4]
    assert stats(step).replays == 2
