import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

from graphcap._ir.listener import active
from graphcap.scratch import (
    TemporaryStore,
    borrow_temporary,
    borrow_temporary_like,
    capture_event,
    set_default_temporary_store,
    synchronize_event,
)


@wp.struct
class Particle:
    position: wp.vec3
    mass: float


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def slow_copy(source: wp.array[float], target: wp.array[float], spins: int):
    """Reads ``source`` only after a long while, so that a missing wait shows."""
    x = wp.float32(0.5)
    for _ in range(spins):
        x = wp.sin(x)
    target[0] = source[int(x)]


SPINS = 2_000_000


@pytest.fixture
def store():
    return TemporaryStore()


def usage(store):
    return store.bytes_held, store.bytes_lent


@pytest.mark.parametrize("dtype", [float, int, bool, wp.float64, wp.mat33, Particle])
@pytest.mark.parametrize("shape", [5, (2, 3), [np.int64(4)], np.int32(3), 0, (3, 0)])
def test_a_temporary_is_a_real_array(device, store, shape, dtype):
    expected = wp.zeros(np.empty(shape).shape, dtype)
    with store.borrow(shape, dtype) as array:
        array.zero_()
        assert isinstance(array, wp.array)
        assert (array.shape, array.dtype, array.device) == (expected.shape, expected.dtype, device)
        assert array.numpy().tobytes() == expected.numpy().tobytes()
        assert usage(store) == (expected.capacity, expected.capacity)
    assert store.bytes_lent == 0


def test_exit_release_and_collection_each_return_the_buffer(device, store):
    with pytest.raises(KeyError), store.borrow(8, float) as first:
        raise KeyError
    second = store.borrow(8, int)
    second.release()
    collected = {store.borrow(8, float).ptr for _ in range(2)}
    assert collected == {first.ptr} == {second.ptr}
    cycle = store.borrow(8, float)
    cycle.itself = cycle
    del cycle
    gc.collect()
    assert usage(store) == (32, 0)


def test_a_second_release_leaves_the_next_borrower_alone(device, store):
    first = store.borrow(8, float)
    first.release()
    second = store.borrow(8, float)
    first.release()
    del first
    assert store.borrow(8, float).ptr != second.ptr


def test_the_smallest_fit_is_reused_and_growth_is_geometric(device, store):
    arrays = [store.borrow(size, wp.uint8) for size in (1001, 100, 400)]
    for array in arrays:
        array.release()
    assert store.borrow(101, wp.uint8).ptr == arrays[2].ptr
    assert store.borrow(1002, wp.uint8).capacity == 1502
    assert store.borrow(9000, wp.uint8).capacity == 9000


@given(st.lists(st.one_of(st.integers(1, 300), st.sampled_from(["release", "drop", "detach", "clear"])), max_size=40))
def test_no_sequence_of_calls_lends_a_buffer_twice(calls):
    store, lent, detached = TemporaryStore(), [], []
    for mark, call in enumerate(calls):
        if isinstance(call, int):
            lent.append((store.borrow(call, int, device="cpu"), mark))
            lent[-1][0].fill_(mark)
        elif call == "clear":
            store.clear()
            assert store.bytes_held == store.bytes_lent
        elif lent and call == "release":
            lent.pop(0)[0].release()
        elif lent and call == "detach":
            detached.append((lent[0][0].detach(), lent.pop(0)[1]))
        elif lent:
            lent.pop()
        assert store.bytes_lent == sum(array.capacity for array, _ in lent)
    assert all((array.numpy() == mark).all() for array, mark in lent + detached)


def test_a_detached_array_leaves_the_store_for_good(device, store):
    with store.borrow(8, float, requires_grad=True) as array:
        array.fill_(3.0)
        assert array.detach() is array
    assert usage(store) == (0, 0)
    store.borrow(8, float, requires_grad=True).fill_(77.0)
    assert (array.numpy() == 3.0).all()
    assert array.detach() is array


def test_detaching_after_a_release_is_an_error(device, store):
    array = store.borrow(8, float)
    array.release()
    with pytest.raises(RuntimeError, match="was released"):
        array.detach()


def test_memory_is_freed_once_and_never_while_lent(monkeypatch):
    allocator, freed = wp.get_device("cpu").get_allocator(), []
    deallocate = allocator.deallocate
    monkeypatch.setattr(allocator, "deallocate", lambda ptr, size: (freed.append(size), deallocate(ptr, size)))
    store = TemporaryStore()
    lent, detached, free = (store.borrow(size, wp.uint8, device="cpu") for size in (1, 2, 3))
    detached.detach()
    free.release()
    store.clear()
    assert freed == [3]
    del store, free
    assert freed == [3]
    del detached
    lent.release()
    assert freed == [3, 2, 1]


def test_a_gradient_starts_at_zero_and_returns_with_its_array(device, store):
    with store.borrow(8, float, requires_grad=True) as array:
        array.fill_(1.0)
        array.grad.fill_(1.0)
    assert usage(store) == (64, 0)
    assert not store.borrow(8, float, requires_grad=True).grad.numpy().any()
    assert store.borrow(0, float, requires_grad=True).requires_grad


def test_a_tape_keeps_what_its_backward_pass_reads(device, store):
    x, y = wp.full(1, 3.0, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape, store.borrow(1, float, requires_grad=True) as middle:
        wp.launch(square, 1, [x], [middle])
        wp.launch(square, 1, [middle], [y])
    store.borrow(1, float, requires_grad=True).fill_(77.0)
    tape.backward(y)
    assert x.grad.numpy()[0] == 4 * 3.0**3


VIEWS = {
    "slice": lambda array: array[1:],
    "slice of a slice": lambda array: array[1:][:1],
    "indexed": lambda array: array[wp.zeros(1, int)],
    "flatten": lambda array: array.flatten(),
    "reshape": lambda array: array.reshape(-1),
    "view": lambda array: array.view(wp.uint32),
    "transpose": lambda array: array.transpose(),
    "numpy": lambda array: array.numpy(),
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_a_view_keeps_the_buffer_until_it_is_gone(device, store, make_view):
    with store.borrow((3, 2), int) as array:
        array.fill_(5)
        view = make_view(array)
    store.borrow((3, 2), int).fill_(77)
    assert ((view if isinstance(view, np.ndarray) else view.numpy()) == 5).all()
    del view
    assert store.bytes_lent == 0


def test_a_view_keeps_the_gradient_too(device, store):
    with store.borrow(4, float, requires_grad=True) as array:
        view = array[1:]
    assert store.bytes_lent == 32
    del view
    assert store.bytes_lent == 0


def test_the_functions_use_the_given_store_then_the_default_then_none(device, store):
    default = TemporaryStore()
    model = wp.zeros((2, 3), wp.vec2, requires_grad=True)
    set_default_temporary_store(default)
    try:
        borrow_temporary(store, 1, float)
        like = borrow_temporary_like(model, None)
    finally:
        set_default_temporary_store(None)
    assert (like.shape, like.dtype, like.device, like.requires_grad) == ((2, 3), wp.vec2, device, True)
    with borrow_temporary(None, 100, float) as plain:
        plain.fill_(2.0)
    assert (plain.detach().numpy() == 2.0).all()
    assert (store.bytes_held, default.bytes_held) == (4, 96)


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        (-1, float, "between 0"),
        ((-2, -2), float, "between 0"),
        (2**31, float, "between 0"),
        ((), float, "1 to 4 dimensions"),
        ((1,) * 5, float, "1 to 4 dimensions"),
        (2.5, float, "shape must be an integer"),
        (None, float, "shape must be an integer"),
        (3, "float", "dtype must be"),
        (3, np.float32, "dtype must be"),
    ],
)
def test_bad_requests_are_named_and_allocate_nothing(store, shape, dtype, cause):
    for source in (store, None):
        with pytest.raises((TypeError, ValueError), match=cause):
            borrow_temporary(source, shape, dtype)
    assert store.bytes_held == 0


def test_arguments_in_the_wrong_place_are_named(store):
    with pytest.raises(TypeError, match="store must be"):
        borrow_temporary(8, float, store)
    with pytest.raises(TypeError, match="store must be"):
        set_default_temporary_store(TemporaryStore)
    with pytest.raises(TypeError, match="Warp array first"):
        borrow_temporary_like(store, None)
    with pytest.raises(TypeError, match="capture_event returned"):
        synchronize_event("cuda:0")


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_buffer_borrowed_in_a_capture_belongs_to_the_graph(device, store, is_warm):
    out = wp.zeros(8)
    if is_warm:
        store.borrow(8, float).release()
    with wp.ScopedCapture() as capture, store.borrow(8, float) as inner:
        inner.fill_(3.0)
        wp.copy(out, inner)
    store.clear()
    mine = store.borrow(8, float)
    mine.fill_(77.0)
    wp.capture_launch(capture.graph)
    assert (mine.numpy() == 77.0).all()
    assert (out.numpy() == 3.0).all()
    assert usage(store) == (64, 64)
    del capture
    gc.collect()
    with store.borrow(8, float) as reused:
        reused.fill_(4.0)
        assert reused.ptr == inner.ptr
        assert (reused.numpy() == 4.0).all()


def test_a_buffer_released_in_a_capture_keeps_its_contents_for_the_graph(device, store):
    earlier, out = store.borrow(8, float), wp.zeros(8)
    earlier.fill_(3.0)
    with wp.ScopedCapture() as capture:
        wp.copy(out, earlier)
        earlier.release()
        store.borrow(8, float).fill_(5.0)
    store.borrow(8, float).fill_(77.0)
    for _ in range(2):
        wp.capture_launch(capture.graph)
    assert (out.numpy() == 3.0).all()


def test_a_buffer_that_outlives_its_graph_stays_lent(device, store):
    with wp.ScopedCapture() as capture:
        kept = store.borrow(8, float)
        kept.zero_()
    del capture
    gc.collect()
    assert store.borrow(8, float).ptr != kept.ptr


def test_one_capture_reuses_its_buffers_but_two_do_not_share(device, store):
    out, graphs = wp.zeros((3, 8)), []
    for _ in range(2):
        with wp.ScopedCapture() as capture:
            for row in range(3):
                with store.borrow(8, float) as inner:
                    inner.fill_(float(row))
                    wp.copy(out[row], inner)
        graphs.append(capture.graph)
    wp.capture_launch(graphs[0])
    assert out.numpy()[:, 0].tolist() == [0.0, 1.0, 2.0]
    assert store.bytes_held == 64


def test_a_graph_outlives_the_store(device):
    store, out = TemporaryStore(), wp.zeros(8)
    with wp.ScopedCapture() as capture, store.borrow(8, float) as inner:
        memory = weakref.ref(inner._loan.block.memory)
        inner.fill_(3.0)
        wp.copy(out, inner)
    del store, inner
    gc.collect()
    assert memory() is not None
    wp.capture_launch(capture.graph)
    assert (out.numpy() == 3.0).all()
    del capture
    gc.collect()
    assert memory() is None


def test_a_conditional_body_may_borrow(device, store):
    flag, out = wp.ones(1, int), wp.zeros(8)

    def body():
        with store.borrow(8, float) as inner:
            inner.fill_(3.0)
            wp.copy(out, inner)

    with wp.ScopedCapture() as capture:
        wp.capture_if(flag, body)
    wp.capture_launch(capture.graph)
    assert (out.numpy() == 3.0).all()


def test_memory_is_flat_over_many_captures(device, store):
    for _ in range(20):
        with wp.ScopedCapture() as capture:
            store.borrow(8, float).zero_()
        wp.capture_launch(capture.graph)
        del capture
        store.borrow(8, float).release()
    assert usage(store) == (32, 0)


def test_a_recording_stage_bypasses_the_store_and_hears_of_older_buffers(device, store, monkeypatch):
    earlier, lent_at_interrupt = store.borrow(8, float), []
    with monkeypatch.context() as patch:
        patch.setattr(
            active, "listener", SimpleNamespace(interrupt=lambda *_, **__: lent_at_interrupt.append(store.bytes_lent))
        )
        patch.setattr(active, "thread", threading.get_ident())
        with store.borrow(100, float) as inner:
            assert inner.detach() is inner
        earlier.release()
    assert lent_at_interrupt == [32]
    assert usage(store) == (32, 0)


def test_threads_never_share_a_buffer(device, store):
    lent, clashes = {}, []

    def work(mark):
        for size in range(1, 300):
            with store.borrow(size % 17 + 1, int, device=device) as array:
                if lent.setdefault(array.ptr, mark) != mark:
                    clashes.append(array.ptr)
                if size % 50 == 0:
                    store.clear()
                del lent[array.ptr]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert clashes == []
    assert store.bytes_lent == 0


def test_loans_may_be_open_when_the_interpreter_exits():
    script = "from graphcap.scratch import *; s = TemporaryStore(); a = s.borrow(4, float); a.me = a; v = a.numpy()"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0
    assert "Exception" not in run.stderr


def test_reuse_on_another_stream_waits_for_the_first(cuda, store):
    first, second, out = wp.Stream(), wp.Stream(), wp.zeros(1)
    with wp.ScopedStream(first), store.borrow(1, float) as early:
        early.fill_(3.0)
        wp.launch(slow_copy, 1, [early, out, SPINS])
    with wp.ScopedStream(second, sync_enter=False), store.borrow(1, float) as late:
        late.fill_(77.0)
    wp.synchronize_device()
    assert late.ptr == early.ptr
    assert out.numpy()[0] == 3.0


def test_a_dead_graphs_launch_finishes_before_its_buffer_is_reused(cuda, store):
    side, out = wp.Stream(), wp.zeros(1)
    with wp.ScopedCapture() as capture, store.borrow(1, float) as inner:
        inner.fill_(3.0)
        wp.launch(slow_copy, 1, [inner, out, SPINS])
    wp.synchronize_device()
    wp.capture_launch(capture.graph, stream=side)
    del capture
    with store.borrow(1, float) as late:
        assert late.ptr == inner.ptr
        assert side.is_complete


def test_pinned_memory_is_reused_only_after_its_copies(cuda, store):
    out, busy = wp.zeros(1), wp.zeros(1)
    with store.borrow(1, float, device="cpu", pinned=True) as early:
        early.fill_(3.0)
        wp.launch(slow_copy, 1, [busy, busy, SPINS])
        wp.copy(out, early)
    assert not store.borrow(1, float, device="cpu").pinned
    with store.borrow(1, float, device="cpu", pinned=True) as late:
        late.fill_(77.0)
    assert late.pinned
    assert late.ptr == early.ptr
    assert out.numpy()[0] == 3.0


def test_pinned_memory_borrowed_in_a_cuda_capture_belongs_to_the_graph(cuda, store):
    source = wp.full(1, 3.0)
    with wp.ScopedCapture() as capture, store.borrow(1, float, device="cpu", pinned=True) as inner:
        wp.copy(inner, source)
    mine = store.borrow(1, float, device="cpu", pinned=True)
    mine.fill_(77.0)
    wp.capture_launch(capture.graph)
    wp.synchronize_device()
    assert mine.numpy()[0] == 77.0


def test_there_are_no_events_on_the_cpu():
    assert capture_event("cpu") is None
    assert synchronize_event(None) is None


def test_events_wait_and_are_reused_once(cuda):
    busy = wp.zeros(1)
    wp.launch(slow_copy, 1, [busy, busy, SPINS])
    event = capture_event()
    synchronize_event(event)
    assert cuda.stream.is_complete
    synchronize_event(event)
    assert capture_event(cuda) is event
    assert capture_event(cuda) is not event


def test_a_second_loan_inherits_nothing_from_the_first(device):
    store = TemporaryStore()
    first = store.borrow((2, 3), wp.vec3, device=device)
    fresh = {name: value for name, value in vars(first).items() if name != "_loan"}
    first.label, first.requires_grad = "mine", True
    first.zero_()
    first.release()
    second = store.borrow((2, 3), wp.vec3, device=device)
    assert second is not first
    assert {name: value for name, value in vars(second).items() if name != "_loan"} == fresh
    second.release()
    other = store.borrow((3, 2), float, device=device)
    assert (other.ptr, other.shape, other.strides, other.dtype) == (first.ptr, (3, 2), (8, 4), wp.float32)
