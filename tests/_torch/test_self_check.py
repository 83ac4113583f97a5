"""Graphs are damaged on purpose. Each must be caught and dropped, and every call must still give eager's results."""

import gc
import importlib
import itertools
import warnings
import weakref

import pytest
import warp as wp
from support import bump, has_graphs, plain, run_python, square, twins, zeros
from training_support import Learner, function_of, steps

import graphcap
from graphcap._cuda import cuda_graph

torch = pytest.importorskip("torch")
results = importlib.import_module("graphcap._torch.results")
self_check = importlib.import_module("graphcap._torch.self_check")
watchers = importlib.import_module("graphcap._torch.watchers")
capturer = importlib.import_module("graphcap._torch.capturer")
aten = torch.ops.aten

DAMAGES = {
    "dropped op": lambda op, operand, elsewhere: torch.empty_like(operand),
    "wrong address": lambda op, operand, elsewhere: op(elsewhere[: operand.numel()].view(operand.shape)),
}


@pytest.fixture(params=DAMAGES)
def sabotage(request, torch, device, monkeypatch):
    """``sabotage(op)`` damages that op in every capture of torch calls, and nowhere else."""
    elsewhere, capture = torch.full((256,), 0.25, device=str(device)), capturer.current().capture

    class Saboteur(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is self.op:
                return DAMAGES[request.param](func, args[0], elsewhere)
            return func(*args, **kwargs or {})

    def damaged(self, work, *rest):
        def damaged_work():
            with Saboteur():
                work()

        return capture(self, damaged_work, *rest)

    monkeypatch.setattr(capturer.current(), "capture", damaged)
    return lambda op: setattr(Saboteur, "op", op)


def assert_dropped(stage, culprit):
    assert f"other results than eager execution for {culprit}" in " ".join(str(graphcap.explain(stage)).split())


def with_a_read_back(device, body):
    def make():
        state = torch.linspace(0, 1, 16, device=str(device))
        return (
            lambda x: (body(state, x), x.sum().item()),
            lambda step, number: step(torch.rand(16, device=str(device))),
            state,
        )

    return twins(make, 30, last=10)


def noisy_update(state, x):
    return state.add_((x * 2 + torch.rand_like(x)).sin().mul(3).exp()).square()


def test_a_sound_graph_stays(torch, device):
    assert has_graphs(with_a_read_back(device, noisy_update))


def test_a_run_of_calls_that_draws_and_writes(device, sabotage):
    sabotage(aten.sin.default)
    before = set(results.owned)
    stage = with_a_read_back(device, noisy_update)
    assert not has_graphs(stage)
    assert_dropped(stage, "sin")
    gc.collect()
    assert set(results.owned) <= before  # or a later tensor at such an address would be taken for a graph's


def update(learner, batch):
    learner.optimiser.zero_grad()
    learner.net(batch).sin().square().sum().backward()
    learner.optimiser.step()


def test_a_backward_pass_of_the_steps(device, sabotage):
    sabotage(aten.cos.default)  # the derivative of sin
    assert_dropped(steps(update, 30, lambda: Learner(device), last=10), "backward")


def test_a_backward_pass_of_the_callers(device, sabotage):
    def make():
        learner = Learner(device)

        def call(step, number):
            learner.optimiser.zero_grad()
            step(learner.batch(number)).sum().backward()
            learner.optimiser.step()
            return plain(learner.tolist())

        return lambda batch: learner.net(batch).sin(), call, ()

    sabotage(aten.cos.default)
    assert_dropped(twins(make, 30, last=10), "the backward pass")


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.x = wp.clone(wp.from_torch(value.detach().flatten()), requires_grad=True)
        ctx.y = wp.zeros(len(ctx.x), requires_grad=True)
        with wp.Tape() as ctx.tape:
            wp.launch(square, len(ctx.x), [ctx.x, ctx.y])
        return wp.to_torch(ctx.y, requires_grad=False).clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.tape.backward(grads={ctx.y: wp.from_torch(gradient.contiguous())})
        return wp.to_torch(ctx.x.grad).view(6, 2).clone()


@pytest.mark.parametrize("loses_the_adjoint", [False, True])
def test_a_tape_in_a_function(torch, device, monkeypatch, loses_the_adjoint):
    append, launches = cuda_graph.append_to_capture, itertools.count()

    def lossy(device, stream, nodes):
        is_adjoint = "square" in nodes[0].ops[0].primitive.name and next(launches) % 2
        if not (is_adjoint and loses_the_adjoint):
            append(device, stream, nodes)

    def body(learner, batch):
        learner.optimiser.zero_grad()
        Squares.apply(learner.net(batch)).sum().backward()
        learner.optimiser.step()

    monkeypatch.setattr(cuda_graph, "append_to_capture", lossy)
    stage = steps(body, 30, lambda: Learner(device), last=10)
    if loses_the_adjoint:
        assert_dropped(stage, "backward")
    else:
        assert "one by one" not in str(graphcap.explain(stage))


def beside_warp():
    view = wp.to_torch(x := zeros(8))
    return lambda: (bump(x), view.add_(view.sin() * 2), bump(x), view.cos())[-1], lambda step, number: step(), x


def test_a_graph_that_has_lost_warps_ops_is_not_used(torch, device, monkeypatch):
    take_ops = watchers.Pieces.take_ops
    monkeypatch.setattr(watchers.Pieces, "take_ops", lambda self, ops: take_ops(self, ()))
    stage = twins(beside_warp, 40, last=5)
    assert not has_graphs(stage) and "other results" in str(graphcap.explain(stage))


def refuse_memory(*_):
    raise torch.OutOfMemoryError


def test_without_room_for_the_check_there_is_no_graph(torch, device, monkeypatch):
    monkeypatch.setattr(self_check.MemorySnapshot, "__init__", refuse_memory)
    with pytest.warns(graphcap.FallbackWarning, match="run out of device memory"):
        stage = with_a_read_back(device, noisy_update)
    assert not has_graphs(stage) and "no room" in str(graphcap.explain(stage))


@pytest.mark.parametrize("tail", ["", ".item()"], ids=["one graph", "host work"])
def test_a_device_that_is_really_full(cuda, tmp_path, tail):
    program = f"""
        import warnings
        import torch
        import graphcap

        warnings.simplefilter("ignore")
        torch.cuda.set_per_process_memory_fraction(400e6 / torch.cuda.mem_get_info()[1])
        big = torch.zeros(64_000_000, device="cuda")
        step = graphcap.captured(lambda: big.add_(1).mul_(2).sub_(1).div_(2)[:4].sum(){tail})
        assert [float(step()) for _ in range(30)] == [2.0 * number for number in range(1, 31)]
        print(graphcap.explain(step))
        """
    assert "no room" in run_python(tmp_path, program)


def test_its_copies_do_not_stay(torch, device, monkeypatch):
    made, take = [], self_check.MemorySnapshot.__init__
    monkeypatch.setattr(
        self_check.MemorySnapshot, "__init__", lambda self, *args: made.append(weakref.ref(self)) or take(self, *args)
    )
    gc.disable()
    try:
        stage = with_a_read_back(device, noisy_update)
        assert has_graphs(stage) and {snapshot() for snapshot in made} == {None}
    finally:
        gc.enable()


def test_a_warning_that_was_shown_once_is_not_shown_again(torch, device):
    step = graphcap.captured(lambda x: (x * 2).sin().cos().exp().sum().item())
    for _ in range(4):
        step(torch.ones(4, device=str(device)))
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(12):
            warnings.warn("once", stacklevel=1)
            step(torch.ones(4, device=str(device)))
    assert has_graphs(step) and len(shown) == 1


def test_python_that_torch_calls_has_no_second_effect_on_older_memory(torch, device):
    def make():
        learner, counts = Learner(device), (zeros(), torch.zeros((), device=str(device)))
        function = function_of(lambda _, value: (bump(counts[0]), counts[1].add_(1), value * 1)[-1])

        def step(batch):
            learner.optimiser.zero_grad()
            function.apply(learner.net(batch), None).sum().backward()

        return step, learner.call, counts

    assert has_graphs(twins(make, 30, last=10))


@pytest.mark.parametrize("tail", [lambda total: total, lambda total: total.sum().item()], ids=["flat", "host work"])
def test_atomics_keep_their_graph(cuda, tail):
    places, terms = torch.randint(4, (1 << 20,), device="cuda"), torch.randn(1 << 20, device="cuda")
    step = graphcap.captured(lambda: tail(terms.new_zeros(4).index_add_(0, places, terms * 2 + 1).abs().sqrt()))
    for _ in range(30):
        step()
    assert graphcap.stats(step).replays >= 25 and "one by one" not in str(graphcap.explain(step))


@pytest.mark.parametrize(
    ("noise", "error", "is_kept"), [(0, 0, True), (0, 1e-6, False), (1e-4, 2e-4, True), (1e-4, 0.1, False)]
)
def test_a_difference_is_judged_against_the_references_own(noise, error, is_kept):
    memory, signs = torch.ones(4), itertools.cycle((1, -1))
    written = [self_check.Written((memory.data_ptr(), memory.data_ptr() + memory.nbytes), memory.dtype)]
    found = self_check.differences(
        memory.device,
        lambda: (memory.add_(1 + noise * next(signs)), [])[1],
        lambda: (memory.add_(1 + error), [])[1],
        written,
    )
    assert found == ([] if is_kept else [0])
    assert memory[0].item() == pytest.approx(2 + error if is_kept else 1, abs=1e-6)
