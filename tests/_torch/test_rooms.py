"""A stage's graphs share their memory, hold no more than they may, and give it back."""

import gc
import random
import weakref

import pytest
import warp as wp
from support import bump, has_graphs, run_python, segments_of, twins, value, zeros
from training_support import Learner, assert_in_graphs, learners, steps

import graphcap
from graphcap._report.stats import select
from graphcap._torch import rooms

MIB = 1 << 20


def rooms_of(step):
    return list(select(step)[0].caches[0].ledger.rooms)


def chain(x):
    return (x + 1).sin().cos().exp().sqrt()


@pytest.mark.parametrize("is_tight", [False, True])
def test_all_plain_graphs_share_one_room(torch, device, request, is_tight):
    is_tight and request.getfixturevalue("tight")

    def make():
        x = torch.arange(8.0, device=str(device))

        def step(rows):
            kept = []
            for number in range(4):
                kept.append(chain(x[:rows] * number)[1:])
                if kept[-1].sum() > 5 + rows:
                    x.mul_(0.9)
            return torch.cat(kept) * chain(x).sum()

        return step, lambda step, number: step(6 + number % 2), (x,)

    step = twins(make, 80, last=20, bodies=2)
    assert sum(len(segment.graphs) for segment in segments_of(step)) >= 8
    assert len(rooms_of(step)) == 1


def test_the_chains_of_several_shapes_share_their_rooms(torch, device, tight):
    class Varying(Learner):
        def batch(self, number):
            return super().batch(number)[: 2 + number % 4]

    step = assert_in_graphs(learners(lambda: Varying(device, "SGD", lr=0.01), 80))
    assert len(segments_of(step)[0].graphs) == 4
    assert len(rooms_of(step)) <= 3


def test_a_forward_pass_survives_the_launch_of_another_shape(torch, device, tight):
    def make():
        learner = Learner(device, "SGD", lr=0.01)

        def call(step, number):
            learner.optimiser.zero_grad()
            losses = [step(learner.batch(number)[:rows]) for rows in (3, 4, 5)]
            for loss in losses[:: 1 if number % 2 else -1]:
                loss.backward()
            learner.optimiser.step()
            return [weight.clone() for weight in learner.net.parameters()]

        return lambda batch: learner.net(batch).square().mean(), call, ()

    assert has_graphs(twins(make, 24, last=8))


def test_a_spent_chain_makes_way_for_the_next(torch, device, tight):
    def body(learner, batch):
        return learner.update(batch) + learner.update(batch * 2) + learner.update(batch * 3)

    step = assert_in_graphs(steps(body, 30, lambda: Learner(device, "SGD", lr=0.01), last=10))
    assert len(rooms_of(step)) <= 3


@pytest.mark.parametrize(("held", "need", "expected"), [(60, 20, False), (150, 100, False), (190, 120, True)])
def test_a_room_is_wasteful_beyond_a_quarter_and_the_slack(held, need, expected):
    assert rooms.is_wasteful(held * MIB, need * MIB) is expected


def test_a_wasteful_room_is_made_anew(torch, device, monkeypatch):
    verdicts = iter([False, True])
    monkeypatch.setattr(rooms, "is_wasteful", lambda *_: next(verdicts, False))
    x = torch.arange(8.0, device=str(device))
    step = twins(
        lambda: (lambda: chain(x) * chain(x + 1).sum().item() + chain(x).max().item(), lambda s, _: s(), ()), 20, last=8
    )
    assert all(segment.graphs for segment in segments_of(step))
    assert len(rooms_of(step)) == 1


def test_a_graph_beyond_the_budget_is_not_kept(torch, device, monkeypatch):
    monkeypatch.setattr(rooms, "_SLACK", 0)
    monkeypatch.setattr(rooms, "most_to_hold", lambda *_: 0)
    x = torch.arange(8.0, device=str(device))
    step = twins(lambda: (lambda: chain(x), lambda step, _: step(), ()), 12, last=8)
    assert (has_graphs(step), graphcap.stats(step).bytes_held) == (False, 0)
    assert "no room" in str(graphcap.explain(step))


def test_a_large_input_that_moves_has_a_graph_for_each_address(torch, device, monkeypatch):
    monkeypatch.setattr("graphcap._ir.prices.of_traffic", lambda size: size * 1e-7)
    batches = [torch.full((1024,), float(number), device=str(device)) for number in range(3)]
    step = twins(lambda: (lambda x: chain(x[:2]).sum(), lambda step, number: step(batches[number % 3]), ()), 30, last=9)
    (segment,) = segments_of(step)
    assert [graph.buffers.by_input for graph in segment.graphs.values()] == [{}] * 3


def test_results_that_cost_more_to_copy_than_their_launches_get_no_graph(torch, device, monkeypatch):
    monkeypatch.setattr("graphcap._ir.prices.of_traffic", lambda size: size * 1e-7)
    x = torch.ones(1024, device=str(device))
    step = twins(lambda: (lambda: (x + 1, x + 2, x + 3, x + 4), lambda step, _: step(), ()), 12, last=6)
    assert not has_graphs(step)
    assert "copy more than" in str(graphcap.explain(step))


@pytest.mark.parametrize("how", ["del", "invalidate", "weights"])
def test_the_memory_goes_without_a_collection(torch, device, how):
    learner = Learner(device, "SGD", lr=0.01)
    step = graphcap.captured(learner.update)
    for number in range(10):
        learner.call(step, number)
    assert graphcap.stats(step).bytes_held > 0
    held = [*map(weakref.ref, rooms_of(step)), weakref.ref(learner.net[0].weight.untyped_storage())]
    gc.disable()
    try:
        if how == "del":
            del step
        graphcap.invalidate(step) if how == "invalidate" else learner.net.double() if how == "weights" else None
        assert [ref() for ref in held[: None if how == "weights" else -1]] == [None] * (len(held) - (how != "weights"))
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backward", ["in the step", "by the caller"])
def test_rooms_that_were_renewed_or_refused_go_without_a_collection(torch, device, monkeypatch, backward, seed):
    chance = random.Random(seed).random
    monkeypatch.setattr(rooms, "is_wasteful", lambda *_: chance() < 0.1 * seed)
    monkeypatch.setattr("graphcap._torch.segments.is_over_budget", lambda _: chance() < 0.1 * (seed == 2))
    learner = Learner(device, "SGD", lr=0.01)

    def loss(batch):
        return learner.net(batch).square().mean()

    step = graphcap.captured(loss if backward == "by the caller" else lambda batch: loss(batch).backward())
    gc.disable()
    try:
        for number in range(60):
            result = step(learner.batch(number)[: 3 + number % 3])
            result = result if result is None else result.backward()
        assert has_graphs(step)
        held = list(map(weakref.ref, rooms_of(step)))
        del step
        assert [ref() for ref in held] == [None] * len(held)
    finally:
        gc.enable()


def test_the_room_of_a_failed_capture_goes_without_a_collection(torch, device):
    table = torch.nn.Embedding(8, 4, sparse=True, device=str(device))
    rows = torch.arange(4, device=str(device))
    step = graphcap.captured(lambda: chain(table(rows)).sum().backward())
    gc.disable()
    try:
        for _ in range(12):
            step()
        assert rooms_of(step) == []
        assert "no graph can stand for backward" in str(graphcap.explain(step))
    finally:
        gc.enable()


@pytest.mark.parametrize("tail", ["", " * x.sum().item()"], ids=["one graph", "host work"])
def test_without_memory_for_copies_the_results_leave_with_the_graphs(torch, device, monkeypatch, tail):
    x = torch.zeros(8, device=str(device))
    step = graphcap.captured(eval(f"lambda: (1{tail}, chain(x.add_(1)))[1]", {"x": x, "chain": chain}))
    returned = [step() for _ in range(10)]
    assert has_graphs(step)

    def refuse(*args):
        raise torch.OutOfMemoryError

    with (
        monkeypatch.context() as patch,
        pytest.warns(graphcap.FallbackWarning, match="run out of device memory") as said,
    ):
        patch.setattr("graphcap._torch.copying.Copier.copies_of", refuse)
        returned.append(step())
    returned += [step() for _ in range(10)]
    assert [tensor.tolist() for tensor in returned] == [chain(x * 0 + number).tolist() for number in range(1, 22)]
    assert (len(said), graphcap.stats(step).replays, has_graphs(step)) == (1, 19, True)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_call_that_needs_the_graphs_memory_gets_it(cuda, tmp_path, is_traced):
    program = f"""
        import warnings
        import torch
        import graphcap

        torch.cuda.set_per_process_memory_fraction(1200e6 / torch.cuda.mem_get_info()[1])
        x, count, size = torch.ones(20_000_000, device="cuda"), torch.zeros((), device="cuda"), torch.ones(1, dtype=int)

        @graphcap.captured
        def step(rows):
            count.add_(1)
            total = (x.sin() + x.cos() + x.exp()).sum() * 0 + count
            return torch.ones({"rows" if is_traced else "int(size)"}, device="cuda")[-1].item() * total.item()

        assert [step(1) for _ in range(10)] == list(range(1, 11))
        assert graphcap.stats(step).bytes_held > 200e6
        size[0] = 250_000_000
        with warnings.catch_warnings(record=True) as said:
            assert step({"250_000_000" if is_traced else 1}) == 11
        print(count.item(), *(warning.message for warning in said))
        """
    assert run_python(tmp_path, program).count("11.0 stage 'step' has run out of device memory") == 1


def test_sizes_that_grow_do_not_add_up(cuda, tmp_path):
    program = """
        import torch
        import graphcap

        net = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(6)))
        net.cuda()
        step = graphcap.captured(lambda x: net(x).square().mean().backward(), strict=True)
        rows = torch.ones(24576, 256, device="cuda")
        for call in range(90):
            step(rows[: 16384 + 2048 * (call % 5)])
        held = graphcap.stats(step).bytes_held
        del step
        before = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        print(150e6 < held < 520e6, before - torch.cuda.memory_reserved() >= 0.9 * held, held)
        """
    assert "True True" in run_python(tmp_path, program)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_stage_may_die_while_the_program_captures(torch, device, request, is_fused):
    if device.is_cpu:
        pytest.skip("only CUDA's captures can be invalidated")
    request.getfixturevalue("tier_2" if is_fused else "tier_1")
    x, counter = torch.ones(4, device="cuda"), zeros()
    bump(counter)
    stages = [graphcap.captured(lambda: chain(x)), graphcap.captured(lambda: chain(x + torch.rand_like(x)))]
    for step in stages:
        for number in range(40):
            x.fill_(number)
            step()
    assert all(map(has_graphs, stages))
    with wp.ScopedCapture(force_module_load=False) as capture:
        del stages, step
        gc.collect()
        bump(counter)
    wp.capture_launch(capture.graph)
    assert value(counter) == 2
