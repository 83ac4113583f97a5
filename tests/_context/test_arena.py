import warnings

import numpy as np
import pytest
import warp as wp
import warp.fem as fem
from support import add_array, bump, flag, flag_below, full, repeat, value, zeros

import graphcap
from graphcap import captured, dynamic, scratch, stats
from graphcap._report.stats import select
from graphcap._warp import blocks


def test_dead_slots_are_reused_within_the_bound(device):
    x = zeros(250_000)

    @captured
    def step():
        for size in [250_000, 100_000, 180_000] * 10:
            wp.launch(add_array, size, [x, full(1, size)])

    repeat(step, 4)
    assert (x.numpy()[[0, 150_000, -1]].tolist(), stats(step).replays) == ([120, 80, 40], 2)
    assert stats(step).bytes_held <= 2 * 1_000_000 + 2 * 2**20


def test_no_allocation_in_a_replay_and_all_is_freed(device, monkeypatch):
    live, allocate, free = set(), blocks.allocate, blocks.free
    monkeypatch.setattr(blocks, "allocate", lambda *args: live.add(address := allocate(*args)) or address)
    monkeypatch.setattr(blocks, "free", lambda space, address: (live.remove(address), free(space, address)))
    x = zeros()
    step = captured(lambda: [wp.launch(add_array, 1, [x, full(1)]) for _ in range(3)] and None)
    repeat(step, 2)
    held = set(live)
    repeat(step, 5)
    assert live == held != set()
    if device.is_cuda:
        (entry,) = select(step)[0].caches[0].states.all()
        graph = entry.plan.paths[0].programs[0].graphs[0]
        assert {kind for _, kind in graph.driver.nodes_of(graph.built[0].handle)} == {"KERNEL"}
        del entry
    graphcap.invalidate(step)
    assert (live, value(x)) == (set(), 21)


def test_users_own_while_may_allocate(device):
    x, active = zeros(), flag()

    def body():
        wp.launch(add_array, 1, [x, full(1)])
        wp.launch(flag_below, 1, [x, 6.0, active])

    step = captured(lambda: (x.zero_(), active.fill_(1), wp.capture_while(active, body)) and None)
    repeat(step, 4)
    assert (value(x), stats(step).replays) == (6, 2)


def test_native_scratch_in_a_body_falls_back_and_names_the_line(device):
    x, total, on = full(1, 8), zeros(), flag()
    step = captured(lambda: wp.capture_if(on, lambda: wp.utils.array_sum(x, out=total)))
    with pytest.warns(graphcap.FallbackWarning, match=r"scratch memory.*test_arena\.py:\d+"):
        repeat(step, 3)
    assert value(total) == 8


def test_buffer_borrowed_in_a_step_is_not_lent_to_the_caller(device):
    store, x = scratch.TemporaryStore(), zeros(16)

    @captured
    def step():
        with store.borrow(16, float) as temporary:
            temporary.fill_(1.0)
            wp.launch(add_array, 16, [x, temporary])

    repeat(step, 3)
    mine = store.borrow(16, float)
    mine.fill_(77.0)
    step()
    assert (set(mine.numpy()), value(x), stats(step).replays) == ({77}, 4, 2)


def test_allocator_of_the_users(cuda):
    class Eager:
        """Hands a freed block straight to the next taker."""

        def __init__(self):
            self.block, self.free = wp.empty(64 * 256, dtype=wp.uint8), []
            self.free = [self.block.ptr + 256 * index for index in range(64)]

        def allocate(self, size):
            return self.free.pop()

        def deallocate(self, address, size):
            self.free.append(address)

    x = zeros()
    step = captured(lambda: [wp.launch(add_array, 1, [x, full(n)]) for n in (1, 10)] and None)
    with wp.ScopedAllocator(cuda, Eager()):
        repeat(step, 6)
        bystander = full(5)
        step()
        assert (value(x), value(bystander)) == (77, 5)


@fem.integrand
def height(s: fem.Sample, domain: fem.Domain, gain: wp.array(dtype=float)):
    return gain[0] * domain(s)[1]


def test_fem_with_a_store_that_eager_code_shares(device):
    def run(decorate):
        domain, store = fem.Cells(fem.Grid2D(res=wp.vec2i(4))), fem.TemporaryStore()
        quadrature, gain, total = fem.RegularQuadrature(domain, 1), full(1), zeros()
        points = zeros(quadrature.total_point_count())

        def step():
            bump(gain)
            options = {"values": {"gain": gain}, "temporary_store": store, "kernel_options": {"enable_backward": False}}
            fem.integrate(height, quadrature=quadrature, output=total, accumulate_dtype=wp.float64, **options)
            fem.interpolate(height, at=quadrature, dest=points, **options)

        step, seen = decorate(step), []
        for _ in range(8):
            borrowed = [fem.borrow_temporary(store, shape=1, dtype=wp.float64) for _ in range(2)]
            for temporary in borrowed:
                temporary.fill_(77.0)
            step()
            seen.append([value(total), float(points.numpy().sum()), *(value(temporary) for temporary in borrowed)])
            for temporary in borrowed:
                temporary.release()
        return seen, step

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.GraphcapWarning)
        seen, step = run(captured)
    np.testing.assert_allclose(seen, run(lambda step: step)[0], rtol=1e-6)
    assert stats(step).replays + stats(step).follows >= 4, stats(step)


def test_step_that_calls_the_factories_replays(device):
    class Model:
        gain = 1.0

        @dynamic.cached_arg_value
        def arguments(self, device):
            return dynamic.populate_argument_struct(dynamic.argument_struct({"gain": float}), {"gain": self.gain})

    model, x = Model(), zeros()

    @captured
    def step():
        arguments = dynamic.argument_struct({"gain": float})

        @dynamic.dynamic_struct("pair")
        class Pair:
            first: float

        @dynamic.dynamic_func("twice")
        def twice(number: float):
            return 2.0 * number

        @dynamic.dynamic_kernel(("grow", 1), {"enable_backward": False})
        def grow(x: wp.array(dtype=float), given: arguments, pair: Pair):
            x[0] += twice(given.gain) + pair.first

        wp.launch(grow, 1, [x, model.arguments(x.device), Pair()])

    repeat(step, 5)
    model.gain = 10.0
    step()
    assert stats(step).replays == 4
    model.arguments.invalidate(model)
    repeat(step, 5)
    assert value(x) == 112
    assert stats(step).replays >= 7
