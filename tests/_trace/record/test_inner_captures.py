"""Steps that capture and launch graphs of their own, as iterative solvers do, and then go on with host work."""

import gc

import numpy as np
import pytest
import warp as wp
from support import add_array, bump, scale, twins, value, zeros
from warp.optim.linear import cg

from graphcap._report.stats import select


@pytest.fixture(autouse=True)
def simulated_captures(device, monkeypatch):
    """No graph here outlives its call, so the CPU can record these captures as a GPU does."""
    monkeypatch.setattr("graphcap._warp.hooks.functions.can_simulate_capture", lambda device: True)


def graph_of(work):
    with wp.ScopedCapture(force_module_load=False) as capture:
        work()
    return capture.graph


def test_a_read_back_and_a_branch_after_the_steps_own_graph(device):
    def make():
        x = zeros()

        def step():
            wp.capture_launch(graph_of(lambda: bump(x)))
            if x.numpy()[0] % 3 == 0:
                wp.capture_launch(graph_of(lambda: bump(x, 10.0)))
            print(x.numpy()[0])

        return step, lambda step, _: step(), [x]

    twins(make)


def test_graphs_that_differ_do_not_make_paths_meet(device):
    def make():
        x, turn = zeros(), zeros()

        def step():
            bump(turn)
            graph = graph_of(lambda: bump(x)) if turn.numpy()[0] % 2 else graph_of(lambda: bump(x, 100.0))
            if turn.numpy()[0] % 3:
                bump(x, 0.5)
            wp.capture_launch(graph)

        return step, lambda step, _: step(), [x]

    twins(make)


def test_a_host_loop_that_launches_its_graph_any_number_of_times(device):
    def make():
        x, total = zeros(), zeros()

        def step():
            graph, passes, work = None, 0, wp.clone(x)
            while work.numpy()[0] > 1:
                graph = graph or graph_of(lambda: wp.launch(scale, 1, [work, 0.5]))
                wp.capture_launch(graph)
                passes += 1
            wp.launch(add_array, 1, [total, work])
            return passes

        def call(step, number):
            x.fill_(3.0 * 2 ** (number * 7 % 23))
            return step()

        return step, call, [total]

    twins(make, 80)


@pytest.mark.parametrize("check_every", [0, 2])
def test_warps_conjugate_gradient_with_its_own_graph(device, check_every):
    def make():
        size = 32
        matrix = wp.array(2.5 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1), dtype=float)
        b, x = wp.ones(size), zeros(size)

        def step():
            x.zero_()
            return cg(matrix, b, x, atol=1e-3, maxiter=60, check_every=check_every, use_cuda_graph=True)

        def call(step, number):
            b.fill_(10.0 ** (number * 3 % 5 - 2))
            return step()

        return step, call, [x]

    twins(make)


def test_the_collector_is_switched_as_in_a_plain_call(device):
    def make():
        x = zeros()

        def step():
            was_on = gc.isenabled()
            gc.disable()
            wp.capture_launch(graph_of(lambda: bump(x)))
            gc.enable()
            return was_on

        def call(step, number):
            (gc.disable if number % 3 else gc.enable)()
            return step(), gc.isenabled()

        return step, call, [x]

    twins(make)


def test_temporaries_are_reused_once_the_graph_has_died(device):
    def make():
        x = zeros()

        def step():
            wp.capture_launch(graph_of(lambda: bump(x)))
            for _ in range(20):
                wp.launch(add_array, 1, [x, wp.ones(1 << 18)])

        return step, lambda step, _: step(), [x]

    (state,) = select(twins(make, 6, last=3))[0].caches[0].states.all()
    assert state.plan.paths[0].memory.arena.held <= 4 << 20


@pytest.mark.parametrize("cpu_first", [False, True])
def test_work_for_the_cpu_beside_a_gpus_is_a_host_call(device, cpu_first):
    def make():
        x, tally = zeros(), wp.zeros(1, device="cpu")

        def step():
            if not cpu_first:
                bump(x)
            sizes = wp.empty(2, dtype=int, device="cpu")
            sizes.fill_(3)
            wp.launch(add_array, 1, [tally, wp.ones(1, device="cpu")], device="cpu")
            bump(x, float(sizes.numpy()[1] + tally.numpy()[0]))
            return np.float32(value(tally))

        return step, lambda step, _: step(), [x, tally]

    twins(make)
