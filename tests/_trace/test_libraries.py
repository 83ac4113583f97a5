"""Harmless calls into the standard library, NumPy and Warp's own Python, as solvers make them."""

import bisect
import collections
import contextvars
import ctypes
import functools
import heapq
import operator
import re
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
import warp.fem
import warp.optim.linear
import warp.sparse
from support import add_array, bump, on_graphs, repeat, square, twins, value, zeros

from graphcap import captured, stats
from graphcap._report.stats import select

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]
SETTING = contextvars.ContextVar("setting", default=1)


class Named:
    def __init__(self, number):
        self.number = number

    @functools.cached_property
    def twice(self):
        return 2 * self.number


EXPRESSIONS = {
    "bound function": lambda s: (lambda first: first).__get__(s.items[0])(),
    "operator": lambda s: operator.countOf(operator.concat(s.items, s.items), 1),
    "pattern": lambda s: int(re.fullmatch(r"a(\d+)", s.text).group(1)),
    "bound pattern": lambda s: s.match("a12").end(),
    "packing": lambda s: s.packer.unpack_from(struct.Struct("i").pack(s.items[0]))[0],
    "heap": lambda s: heapq.nsmallest(2, s.items)[0],
    "older heap": lambda s: (heapq.heappush(s.items, 0), heapq.heappop(s.items), s.items[0])[2],
    "insort": lambda s: (bisect.insort(items := [*s.items], 2), items[1])[1],
    "counter": lambda s: collections.Counter(s.items)[1],
    "checksum": lambda s: zlib.crc32(s.text.encode()) % 100,
    "context variable": lambda s: SETTING.get(),
    "cached property": lambda s: Named(s.items[0]).twice,
    "ctypes": lambda s: (ctypes.c_int * 1).from_buffer_copy(struct.pack("i", s.items[0]))[0],
    "numpy": lambda s: float(np.fromiter(s.items, np.promote_types("f4", "f8")).sum()),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_harmless_call_is_skipped_and_guarded(name):
    def make():
        s = SimpleNamespace(x=zeros(), items=[1, 3, 5], text="a12", packer=struct.Struct("i"))

        def call(step, number):
            s.items[0], s.text = (1, "a12") if number < 20 else (2, "a7")
            s.match = re.compile("a1" if number < 20 else "a12").match
            SETTING.set(1 + (number >= 20))
            return step()

        return lambda: bump(s.x, float(EXPRESSIONS[name](s))), call, s.x

    twins(make, 50)


def test_only_warp_may_make_pointers():
    numbers, x = np.ones(1, np.float32), zeros()
    address = numbers.ctypes.data
    step = captured(lambda: bump(x, ctypes.cast(address, ctypes.POINTER(ctypes.c_float))[0]))
    for numbers[0] in range(6):
        step()
    assert (value(x), stats(step).replays) == (15, 0)


def test_an_option_that_is_set_and_restored():
    x = zeros()

    @captured
    def step():
        old, wp.config.deterministic_max_records = wp.config.deterministic_max_records, 7
        bump(x)
        wp.config.deterministic_max_records = old

    repeat(step, 5)
    assert (value(x), stats(step).replays, wp.config.deterministic_max_records) == (5, 3, 0)


def test_a_pybind_enum():
    mujoco = pytest.importorskip("mujoco")

    def make():
        s = SimpleNamespace(x=zeros(), cone=None)

        def call(step, number):
            s.cone = mujoco.mjtCone(number // 20 % 2)
            step()

        return (
            lambda: bump(s.x, s.cone.value + int(s.cone) + 4.0 * (s.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL)),
            call,
            s.x,
        )

    twins(make)


@pytest.mark.parametrize("has_store", [False, True])
def test_a_finite_element_integral(has_store):
    fem = pytest.importorskip("warp.fem")

    @fem.integrand
    def mass(s: fem.Sample, u: fem.Field, v: fem.Field):
        return u(s) * v(s)

    def make():
        space = fem.make_polynomial_space(fem.Grid2D(res=wp.vec2i(1)))
        fields, out = {"u": space.make_field(), "v": fem.make_test(space)}, zeros(4)
        options = {"temporary_store": fem.TemporaryStore() if has_store else None, "output": out}

        def call(step, number):
            fields["u"].dof_values.fill_(float(number))
            step()

        return (
            lambda: fem.integrate(mass, fields=fields, kernel_options={"enable_backward": False}, **options),
            call,
            out,
        )

    twins(make, 12, last=8)


def test_sparse_assembly_and_a_product_whose_size_is_read_back():
    def make():
        values, y, ones = wp.full(4, 2.0), zeros(4), wp.ones(4)
        rows = wp.array([0, 1, 2, 3], dtype=int)

        def step():
            matrix = wp.sparse.bsr_zeros(4, 4, wp.float32)
            wp.sparse.bsr_set_from_triplets(matrix, rows, rows, values)
            wp.sparse.bsr_mv(wp.sparse.bsr_mm(matrix, wp.sparse.bsr_transposed(matrix)), ones, y, beta=1.0)

        def call(step, number):
            values.assign([2.0 + number, 1.0, float(number != 9), 3.0])
            step()

        return step, call, y

    twins(make, 24, last=8)


def test_a_solver_with_host_checks(device):
    def make():
        size = 24
        matrix = wp.array(np.diag(np.linspace(1, 9, size)), dtype=float)
        b, x = zeros(size), zeros(size)

        def step():
            x.zero_()
            return warp.optim.linear.cg(matrix, b, x, tol=1e-4, check_every=2, use_cuda_graph=device.is_cuda)[0]

        def call(step, number):
            b.assign((np.arange(size) <= number % 7).astype(np.float32))
            return step()

        return step, call, x

    # Host calls after a capture of the step's own keep its Python running.
    assert on_graphs(twins(make, 56, last=14, bodies=14 if device.is_cuda else 0)) > 0.8


def view_of_a_temporary(s):
    made = wp.clone(s.x)
    view = made.numpy()[1:]
    if s.rare.numpy()[0] > 0:
        bump(made, 5.0)
    bump(s.x)
    return float(view[0])


def host_temporary(s):
    bump(s.x)
    staging = wp.empty(3, dtype=float, device="cpu")
    wp.copy(dest=staging, src=s.x)
    if s.rare.numpy()[0] > 0:
        bump(s.x)
    return float(staging.numpy()[0])


@pytest.mark.parametrize("body", [view_of_a_temporary, host_temporary])
def test_host_memory_of_a_temporary_across_branches(body):
    def make():
        s = SimpleNamespace(x=zeros(3), rare=zeros())

        def call(step, number):
            s.rare.fill_(float(number % 9 == 8))
            return step()

        return lambda: body(s), call, s

    twins(make)


def test_a_kept_tape_with_a_copy_can_be_run_again():
    def make():
        s = SimpleNamespace(x=wp.ones(1, requires_grad=True), loss=wp.zeros(1, requires_grad=True), tapes=[None])

        def step():
            with wp.Tape() as s.tapes[0], wp.ScopedTimer("forward", print=False, active=False):
                wp.launch(square, 1, [wp.clone(s.x), s.loss])
            s.tapes[0].backward(s.loss)

        def call(step, number):
            s.x.fill_(float(number))
            step()
            s.tapes[0].backward(s.loss)
            grad = s.x.grad.numpy().tolist()
            s.tapes[0].zero()
            return grad

        return step, call, s.loss

    twins(make, 12, last=8)


def test_a_kept_closure_is_made_again():
    x, kept = zeros(), []

    @captured
    def step():
        bump(x)
        made, uses = wp.clone(x), 0

        def use(by=1):
            nonlocal uses
            uses += by
            return value(made), uses

        kept.append(use)

    repeat(step, 5)
    assert [use() for use in kept] == [(number, 1) for number in range(1, 6)]
    assert (kept[-1].__qualname__, stats(step).replays) == (kept[0].__qualname__, 3)


def test_a_rebuilt_bvh():
    lowers, uppers, x = wp.zeros(2, dtype=wp.vec3), wp.ones(2, dtype=wp.vec3), zeros()
    tree = wp.Bvh(lowers, uppers)

    @wp.kernel
    def count(tree: wp.uint64, x: wp.array(dtype=float)):
        query, index = wp.bvh_query_aabb(tree, wp.vec3(2.5), wp.vec3(2.6)), int(0)  # noqa: RUF046, UP018
        while wp.bvh_query_next(query, index):
            x[0] += 1.0

    step = captured(lambda: (tree.rebuild(), wp.launch(count, 1, [tree.id, x]))[0])
    for number in range(6):
        uppers.fill_(float(number))
        step()
    assert (value(x), stats(step).replays) == (6, 4)


def test_a_rebuilt_volume():
    if not hasattr(wp.Volume, "rebuild"):
        pytest.skip("this Warp cannot rebuild a volume")

    def make():
        points, voxels = wp.zeros(4, dtype=wp.vec3i), wp.zeros((4, 3), dtype=int)
        sizes = dict.fromkeys(("max_active_voxels", "max_leaf_nodes", "max_lower_nodes", "max_upper_nodes"), 4)
        volume = wp.Volume.allocate_by_voxels(points, 1.0, rebuildable=True, **sizes)

        def call(step, number):
            points.assign([[number + 9 * index, index, 0] for index in range(4)])
            step()

        return lambda: (volume.rebuild(points), volume.get_voxels(voxels))[0], call, voxels

    twins(make, 10, last=8)


def test_a_temporary_that_is_kept_after_its_release():
    def make():
        x, kept, store = zeros(), SimpleNamespace(), warp.fem.TemporaryStore()

        def step():
            kept.scratch = warp.fem.borrow_temporary(store, shape=1, dtype=float)
            kept.scratch.fill_(2.0)
            wp.launch(add_array, 1, [x, kept.scratch])
            kept.scratch.release()

        return step, lambda step, _: step(), x

    twins(make, 12, last=8)


@pytest.mark.parametrize(
    ("use", "bodies"),
    [
        (lambda old, x: None, 0),
        (lambda old, x: wp.launch(add_array, 1, [x, old]), 8),
        (lambda old, x: wp.copy(x, old[:1]), 8),
        (lambda old, x: wp.utils.array_scan(old, x), 8),
        (lambda old, x: wp.copy(x, wp.array(ptr=old.ptr, dtype=float, shape=1)), 8),
    ],
    ids=["unused", "launch", "view", "native", "address"],
)
def test_last_calls_array_gives_the_size_of_the_next(use, bodies):
    def make():
        x, kept = zeros(), SimpleNamespace(array=zeros())

        def step():
            old, kept.array = kept.array, wp.zeros(kept.array.shape[0])
            use(old, x)
            bump(x)
            wp.launch(add_array, 1, [kept.array, x])
            return old

        return step, lambda step, _: step(), (x, kept)

    twins(make, 16, last=8, bodies=bodies)


def test_streams_that_fork_and_join_by_events_share_one_graph(device):
    if device.is_cpu:
        pytest.skip("the CPU has no streams")
    parts, total = [zeros(), zeros()], zeros()
    streams, events = [wp.Stream(device) for _ in parts], [wp.Event(device) for _ in parts]

    @captured
    def step():
        main = wp.get_stream()
        for _ in range(3):
            start = main.record_event()
            for part, stream, event in zip(parts, streams, events, strict=True):
                stream.wait_event(start)
                with wp.ScopedStream(stream):
                    bump(part)
                stream.record_event(event)
            for part, event in zip(parts, events, strict=True):
                wp.wait_event(event)
                wp.launch(add_array, 1, [total, part])

    repeat(step, 6)
    wp.synchronize_event(events[1])
    assert (value(total), stats(step).replays) == (18 * 19, 4)
    (state,) = select(step)[0].caches[0].states.all()
    assert (state.plan.paths[0].statements, len(state.plan.paths[0].programs[0].graphs)) == ([], 1)


def test_a_returned_event_is_the_callers_own(device):
    if device.is_cpu:
        pytest.skip("the CPU has no streams")
    x = zeros()
    step = captured(lambda: (bump(x), wp.record_event())[1])
    assert len(set(repeat(step, 6))) == value(x) == 6
    assert stats(step).replays == 0
