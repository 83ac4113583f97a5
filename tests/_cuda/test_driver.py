"""Graphs built through the driver's interface: on CUDA, and with the same tests on the stand-in."""

import inspect

import numpy as np
import pytest
import warp as wp
from stand_in_driver import StandInDriver
from support import add, add_array, bump, flag, flag_below, full, keep_python, plus_one, repeat, scale, value, zeros

from graphcap import captured, explain, stats
from graphcap._cuda.cuda_graph import CudaGraph
from graphcap._cuda.driver import CudaDriver
from graphcap._cuda.interface import Driver
from graphcap._cuda.marks import MarkedKernels, new_marks
from graphcap._ir.ops import Body, Op, flatten, serial
from graphcap._loops.splice import separate_recorder
from graphcap._lower import layout
from graphcap._lower.graph import Graph
from graphcap._warp.ops.basic import While, primitive_of
from graphcap._warp.runtime import current_stream, handle_of


def ops_of(device, work):
    """What ``work`` would launch."""
    with separate_recorder(device) as recorder, recorder.recording.body(Body.CAPTURED) as ops:
        work()
    return ops


def stream_of(device):
    return handle_of(current_stream(device))


def built(driver, device, nodes):
    return CudaGraph(driver, nodes, stream_of(device))


def kinds_in(driver, graph):
    return sorted(kind for _, kind in driver.nodes_of(graph.handle))


@pytest.mark.parametrize("cls", [StandInDriver, CudaDriver])
def test_both_drivers_have_the_whole_interface(cls):
    methods = {name: method for name, method in vars(Driver).items() if not name.startswith("_")}
    assert len(methods) > 10
    for name, method in methods.items():
        assert list(inspect.signature(getattr(cls, name)).parameters) == list(inspect.signature(method).parameters)


def test_building_runs_nothing_and_each_launch_runs_all(driver, device):
    x = full(1)
    graph = built(driver, device, serial(ops_of(device, lambda: (bump(x), wp.launch(scale, 1, [x, 3.0])))))
    assert (value(x), kinds_in(driver, graph)) == (1, ["KERNEL", "KERNEL"])
    repeat(graph.launch, 2, stream_of(device))
    assert value(x) == 21


def test_a_node_waits_for_each_branch_before_it(driver, device):
    source, left, right = (zeros(100_000) for _ in range(3))

    def diamond():
        bump(source)
        wp.launch(plus_one, source.shape, [source, left])
        wp.launch(plus_one, source.shape, [source, right])
        wp.launch(add_array, source.shape, [left, right])

    nodes = layout.scheduled(layout.analyse(ops_of(device, diamond)), width=4)
    assert [node.after for node in nodes] == [(), (0,), (0,), (1, 2)]
    built(driver, device, nodes).launch(stream_of(device))
    assert set(left.numpy()) == {4}


@pytest.mark.parametrize(("start", "size"), [(0, 16), (16, 8192), (4, 5000), (1, 4099), (3, 1)])
def test_fills_and_copies_share_a_node_and_keep_to_their_bytes(driver, device, start, size):
    source = wp.array(np.arange(9000) % 251, dtype=wp.uint8)
    filled, copied = wp.zeros_like(source), wp.zeros_like(source)
    ops = ops_of(device, lambda: (filled[start : start + size].fill_(7), wp.copy(copied, source, start, start, size)))
    graph = built(driver, device, layout.scheduled(layout.analyse(ops), width=1))
    graph.launch(stream_of(device))
    inside = (np.arange(9000) >= start) & (np.arange(9000) < start + size)
    assert kinds_in(driver, graph) == ["KERNEL"]
    np.testing.assert_array_equal(filled.numpy(), 7 * inside)
    np.testing.assert_array_equal(copied.numpy(), source.numpy() * inside)


def test_a_pattern_of_twelve_bytes(driver, device):
    v = wp.zeros(700, dtype=wp.vec3)
    built(driver, device, serial(ops_of(device, lambda: v[:699].fill_((1.0, 2.0, 3.0))))).launch(stream_of(device))
    assert v.numpy().tolist() == [[1, 2, 3]] * 699 + [[0, 0, 0]]


def test_a_native_call_keeps_its_place(driver, device):
    x, sums = zeros(4), zeros(4)
    step = captured(lambda: (bump(x), wp.utils.array_scan(x, sums), bump(sums)) and None)
    repeat(step, 4)
    assert (sums.numpy().tolist(), stats(step).replays) == ([5, 9, 13, 17], 2)


@pytest.mark.parametrize(("up", "expected"), [(1, 3), (0, 21)])
def test_a_conditional_runs_one_body(driver, device, up, expected):
    x, on = zeros(), flag(up)
    ops = ops_of(device, lambda: (wp.capture_if(on, lambda: bump(x, 2.0), lambda: bump(x, 20.0)), bump(x)))
    graph = built(driver, device, serial(ops))
    graph.launch(stream_of(device))
    assert (value(x), kinds_in(driver, graph)) == (expected, ["CONDITIONAL", "CONDITIONAL", "KERNEL", "KERNEL"])


@pytest.mark.parametrize(("limit", "cap", "passes"), [(5, 0, 5), (5, 3, 3), (2, 3, 2)])
def test_a_loop_ends_at_its_flag_or_its_cap(driver, device, limit, cap, passes):
    x, on, counter = zeros(), flag(), wp.zeros(2, dtype=int)
    body = ops_of(device, lambda: (bump(x), wp.launch(flag_below, 1, [x, float(limit), on])))
    loop = Op(primitive_of(While, device), (on.ptr, counter.ptr, cap), (tuple(body),))
    graph = built(driver, device, serial([loop]))
    for _ in range(2):  # the count starts again
        x.zero_()
        on.fill_(1)
        graph.launch(stream_of(device))
        assert value(x) == passes


def test_every_kind_of_node_can_be_patched(driver, device):
    x, y, z, down, up = zeros(3000), zeros(3000), zeros(), flag(0), flag(1)

    def work(size, number, on):
        wp.launch(add, size, [x, number])
        y[:size].fill_(number)
        wp.capture_if(on, lambda: bump(z, number))

    graph = Graph(device, ops_of(device, lambda: work(1, 1.0, down)), stream_of(device), schedules=False, follows=True)
    graph.launch(stream_of(device))
    graph.patch(list(flatten(ops_of(device, lambda: work(2999, 10.0, up)))))
    graph.launch(stream_of(device))
    assert x.numpy().tolist() == [11] + [10] * 2998 + [0]
    assert (y.numpy().tolist(), value(z)) == ([10] * 2999 + [0], 10)


def test_a_patch_leaves_earlier_launches_alone(driver, device):
    x = zeros()
    first, second = (ops_of(device, lambda number=number: bump(x, number)) for number in (1.0, 100.0))
    graph = Graph(device, first, stream_of(device), schedules=False, follows=True)
    for ops in (first, second) * 50:
        graph.patch(ops)
        graph.launch(stream_of(device))
    assert value(x) == 5050


def test_variables_reach_every_layout_during_and_after_the_race(driver):
    arrays = [zeros(1000) for _ in range(8)]

    @captured
    def step(number):
        for x in arrays * 3:
            bump(x, number)

    for number in range(100):
        step(float(number))
        wp.synchronize()
    assert all(set(x.numpy()) == {3 * 4950} for x in arrays)
    assert "for any number" in str(explain(step))
    assert "(chosen)" in str(explain(step))


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
def test_a_followed_graph_gains_branches_and_loses_them_when_memory_moves(driver):
    arrays = [zeros(1000) for _ in range(8)]

    @captured
    def step():
        keep_python()
        for x in arrays:
            bump(x)
            wp.launch(scale, x.shape, [x, 1.0])

    for _ in range(60):
        step()
        wp.synchronize()
    assert "Time for one launch" in str(explain(step))
    first = arrays[0]
    arrays[:] = [first] * 8  # branches would now race
    repeat(step, 200)
    assert "Layout: one chain" in str(explain(step))
    assert set(first.numpy()) == {60 + 8 * 200}
    assert stats(step).follows >= 250


def test_a_graph_gives_its_handles_back():
    driver, device = StandInDriver(), wp.get_device("cpu")
    x = wp.zeros(1, device=device)
    graph = built(driver, device, serial(ops_of(device, x.zero_)))
    assert len(driver.graphs) == len(driver.executables) == 1
    del graph
    assert not driver.graphs and not driver.executables


def test_a_mark_among_a_kernels_arguments_is_patched(driver, device):
    x, marks = full(1), new_marks(1)
    graph = built(driver, device, serial(ops_of(device, lambda: wp.launch(scale, 1, [x, *marks]))))
    with driver.current():
        kernels = MarkedKernels(driver, graph.handle, marks)
    kernels.connect(graph._executable)
    for number in (2.0, -3.0):
        assert kernels.patch([number])
        graph.launch(stream_of(device))
    assert value(x) == -6
