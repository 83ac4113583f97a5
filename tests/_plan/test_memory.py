"""Each block has one owner, which outlives all work on it, and its contents follow a call from path to path."""

import gc
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import Params, add_array, bump, full, has_graphs, paths_of, repeat, twins, value, zeros

import graphcap
from graphcap._warp import blocks


def with_draws(body, **options):
    def make():
        s = SimpleNamespace(x=zeros(2), y=zeros(2), calls=zeros())
        return lambda: body(s), lambda step, number: (bump(s.calls), step())[1], s

    return twins(make, 90, **options)


def test_a_plan_frees_none_of_its_blocks(device, monkeypatch):
    freed, free, total = [], blocks.free, zeros()

    @graphcap.captured
    def step():
        for size in range(100_000, 900_000, 40_000):  # no dead block fits the next, so the arena passes its bound
            wp.launch(add_array, 1, [total, full(1, size)])

    step()
    monkeypatch.setattr(blocks, "free", lambda *block: (freed.append(block), free(*block)))
    repeat(step, 4)
    assert (freed, value(total), graphcap.stats(step).replays) == ([], 100, 3)


def dies_before_the_exit(s):
    def look():
        before = wp.clone(s.calls)
        is_late = value(s.calls) > 40
        wp.launch(add_array, 1, [s.x, before])
        return is_late

    bump(s.y, {False: 1.0, True: 2.0}[look()])


def held_by_a_dead_variable(s):
    first, second = wp.clone(s.calls), full(-1)
    chosen = first if random.random() < 0.5 else second
    kept = wp.clone(chosen)
    if random.random() < 0.5:
        bump(kept)
    first = full(5)
    if random.random() < 0.1:
        bump(first)
    return kept, first


def swapped_in_a_loop(s):
    old, new = wp.clone(s.calls), zeros()
    while random.random() < 0.7:
        bump(old)
        old, new = new, old
    return old, new


def viewed_across_three_outcomes(s):
    fresh = wp.clone(s.calls)
    view = fresh.numpy()
    bump(s.x, {0: 1.0, 1: 2.0, 2: 3.0}[random.randrange(3)])
    bump(fresh)
    return float(view[0])


@pytest.mark.parametrize(
    "body", [dies_before_the_exit, held_by_a_dead_variable, swapped_in_a_loop, viewed_across_three_outcomes]
)
def test_temporaries_follow_the_call(device, body):
    assert len(paths_of(with_draws(body, bodies=1))) > 1


def test_a_dead_temporary_keeps_no_paths_apart(device):
    def body(s):
        for _ in range(4):
            if random.random() < 0.5:
                scratch = wp.clone(s.calls)
                wp.launch(add_array, 1, [s.x, scratch])

    assert len(paths_of(with_draws(body))) <= 5


def test_a_tensor_over_a_temporary_outlasts_an_exception(device, torch):
    def body(s):
        fresh = wp.clone(s.calls)
        view = wp.to_torch(fresh)[:1]
        try:
            1.0 / (value(s.calls) - 50)
        except ZeroDivisionError:
            bump(fresh, 0.5)
        return view.sum().item()

    with_draws(body)


def test_another_stream_reads_a_result(cuda):
    torch = pytest.importorskip("torch")
    other, square = torch.cuda.Stream(), torch.ones(2048, 2048, device="cuda")
    given, seen, kept = torch.arange(30.0, device="cuda")[:, None], torch.zeros(30, 1, device="cuda"), []

    @graphcap.captured
    def step(number, place):
        kept.append((number * 4 - number - number) / 2 + 0)
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            square @ square @ square
            place.copy_(kept[-1])

    for pair in zip(given, seen, strict=True):
        step(*pair)
    torch.cuda.synchronize()
    assert (seen.tolist(), has_graphs(step)) == (given.tolist(), True)


def test_the_callers_stream_reads_a_result_that_the_step_has_waited_for(cuda):
    torch = pytest.importorskip("torch")
    other, x = torch.cuda.Stream(), torch.zeros(1 << 23, device="cuda")

    @graphcap.captured
    def step():
        x.add_(1)
        y = x - 30
        for _ in range(30):  # or the copy of the result would cost more than a graph saves
            y = y + 1
        other.wait_stream(torch.cuda.current_stream())
        return y

    for number in range(1, 16):
        y = step()
        with torch.cuda.stream(other):
            assert y[-1].item() == number
    assert has_graphs(step), graphcap.explain(step)


@pytest.mark.parametrize("reads_a_clock", [False, True])
def test_calls_on_two_streams_do_not_share_a_result(cuda, reads_a_clock):
    streams, x = [wp.Stream(), wp.Stream()], zeros(1 << 24)

    @graphcap.captured
    def step():
        bump(x)
        if reads_a_clock:
            random.random()
        return wp.clone(x)

    results = repeat(step, 3)
    for number in range(8):
        with wp.ScopedStream(streams[number % 2], sync_enter=False):
            results.append(step())
    wp.synchronize()
    assert [np.unique(result.numpy()).tolist() for result in results] == [[number] for number in range(1, 12)]
    assert graphcap.stats(step).replays == 9


def test_a_stage_of_torch_calls_joins_the_callers_graph(cuda):
    torch = pytest.importorskip("torch")
    x, graph = torch.zeros(4, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    step = graphcap.captured(lambda: (x + 1).sin().cos() * 2)
    for _ in range(12):
        step().sum().backward()
    assert has_graphs(step)
    with torch.cuda.graph(graph):
        y = step()
    x.data.fill_(3)
    graph.replay()
    assert torch.equal(y, (x + 1).sin().cos() * 2)


@pytest.mark.parametrize("is_temporary", [False, True])
@pytest.mark.parametrize("wrap", [lambda view: view.flat, lambda view: view.data, lambda view: view.view(np.matrix)])
def test_other_views_than_plain_arrays_see_later_work(device, wrap, is_temporary):
    def body(s):
        array = wp.clone(s.calls) if is_temporary else s.x
        view = wrap(array.numpy())
        if random.random() < 0.3:
            bump(s.y)
        bump(array)
        return np.asarray(view[0]).tolist()

    with warnings.catch_warnings(action="ignore"):
        with_draws(body, bodies=20)


@wp.struct
class Padded:
    kind: wp.int8
    depth: float


def cut_by_what_it_holds(s):
    used = np.trim_zeros(wp.clone(s.calls).numpy())
    if value(s.calls) == 40:
        bump(s.x)
    return len(used)


def of_padded_structs(s):
    records = wp.zeros(2, dtype=Padded).numpy()
    if random.random() < 0.5:
        bump(s.x)
    return records.tolist()


def test_a_copy_that_is_a_view_for_other_bounds(device):
    def make():
        x, rows = zeros(6), np.zeros(1, int)

        def body():
            bump(x)
            return wp.clone(x).numpy().reshape(2, 3)[: rows[0], :2].ravel()

        return body, lambda step, number: (rows.fill(1 if number in (9, 20) else 2), step())[1], x

    twins(make)


@pytest.mark.parametrize("body", [cut_by_what_it_holds, of_padded_structs])
def test_a_view_keeps_its_bounds_and_type(device, body):
    with_draws(body)


@wp.kernel
def keep_source(table: wp.array(dtype=Params), source: wp.array(dtype=float)):
    table[0].source = source


@wp.kernel
def add_source(x: wp.array(dtype=float), table: wp.array(dtype=Params)):
    x[0] += table[0].source[0]


@wp.kernel
def add_at_address(x: wp.array(dtype=float), table: wp.array(dtype=wp.uint64)):
    x[0] += wp.array(ptr=table[0], shape=(1,), dtype=float)[0]


def stored_by_a_fill(fresh):
    params = Params()
    params.source = fresh
    return add_source, wp.full(1, params, dtype=Params)


def stored_by_a_kernel(fresh):
    wp.launch(keep_source, 1, [table := wp.zeros(1, dtype=Params), fresh])
    return add_source, table


def stored_as_a_number(fresh):
    return add_at_address, wp.array([fresh.ptr], dtype=wp.uint64)


@pytest.mark.parametrize("store", [stored_by_a_fill, stored_by_a_kernel, stored_as_a_number])
def test_a_temporary_whose_address_is_stored_does_not_move(device, store):
    def body(s):
        kernel, table = store(fresh := wp.clone(s.calls))
        if value(s.calls) > 30:
            bump(fresh)
        wp.launch(kernel, 1, [s.x, table])

    assert "may hold the address" in graphcap.stats(with_draws(body, bodies=20)).reason


@pytest.mark.parametrize("reads_back", [False, True])
def test_without_memory_for_a_copy_the_result_leaves_with_the_plan(device, monkeypatch, reads_back):
    x = zeros(4)
    step = graphcap.captured(lambda: (bump(x), reads_back and value(x), wp.clone(x))[2])
    returned = [step() for _ in range(4)]

    def refuse(*_):
        raise RuntimeError("Failed to allocate")

    with monkeypatch.context() as patch, pytest.warns(graphcap.FallbackWarning, match="run out of device memory"):
        patch.setattr(type(device.get_allocator()), "allocate", refuse)
        returned.append(step())
    returned += [step() for _ in range(4)]
    gc.collect()
    assert list(map(value, returned)) == list(range(1, 10))
    assert (graphcap.stats(step).captures, graphcap.stats(step).replays) == (2, 6)
