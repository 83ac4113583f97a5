"""What lies around a stage: torch's settings, generators, scopes and allocator, its compiler, and other threads."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import has_graphs, plain, run_python, torch_twins, twins
from training_support import Learner, assert_callers_backward_in_graphs, assert_in_graphs, learners, steps

import graphcap

torch = pytest.importorskip("torch")
nn = torch.nn


# State that a graph would freeze


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_dropout_follows_a_new_seed(cuda, kind):
    def make():
        learner = Learner(cuda, net=kind(4, 8, 2, dropout=0.5))

        def step(batch):
            learner.optimiser.zero_grad()
            learner.net(batch)[0].square().mean().backward()

        def call(step, number):
            if number % 13 == 0:
                torch.manual_seed(number)
            return step(learner.batch(number)), plain(learner.tolist())

        return step, call, ()

    twins(make, 30, last=10)


@pytest.mark.parametrize("reads_back", [False, True])
def test_the_default_generator_is_given_another_state(cuda, reads_back):
    torch.cuda.init()
    default = torch.cuda.default_generators[0]
    own = default.graphsafe_get_state()

    def make():
        x, states = torch.ones(8, device="cuda"), [torch.Generator("cuda").manual_seed(seed) for seed in (5, 6)]

        def step():
            noise = (x + torch.rand_like(x)).sin().mul(torch.randn_like(x))
            return noise.tolist() if reads_back else noise

        def call(step, number):
            default.graphsafe_set_state(states[number > 12 and number % 3 == 0])
            return step(), [state.get_offset() for state in states]

        return step, call, ()

    try:
        assert has_graphs(twins(make, 30, last=10))
    finally:
        default.graphsafe_set_state(own)


def test_tf32_around_the_callers_backward_pass(cuda, monkeypatch):
    def make():
        learner = Learner(cuda, net=nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()))

        def call(step, number):
            learner.optimiser.zero_grad()
            loss = step(torch.randn(64, 128, device="cuda")).sum()
            with monkeypatch.context() as patch:
                patch.setattr(torch.backends.cuda.matmul, "allow_tf32", number > 15 and number % 2 == 0)
                loss.backward()
            return learner.net[0].weight.grad[:4].clone()

        return lambda x: learner.net(x), call, ()

    assert_callers_backward_in_graphs(twins(make, 40))


def test_attention_with_dropout_and_the_callers_backward_pass(torch, device, tier_1):
    def make():
        learner = Learner(device, net=nn.TransformerEncoderLayer(16, 2, 16, batch_first=True))

        def call(step, number):
            learner.optimiser.zero_grad()
            step(torch.randn(2, 8, 16, device=str(device))).square().sum().backward()
            return [weight.grad for weight in learner.net.parameters()]

        return lambda x: learner.net(x), call, ()

    assert_callers_backward_in_graphs(twins(make, 20, last=5))


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
def test_a_product_that_torch_computes_otherwise_while_it_is_heard(torch, device):
    def make():
        matrix = torch.randn(1, 5, 5, device=str(device))
        return lambda x: x @ matrix, lambda step, number: step(torch.randn(5, 5, 5, device=str(device))), ()

    twins(make, 10, last=2, bodies=2)


# Settings under which there must still be graphs


def test_bfloat16_autocast_in_an_update(torch, device):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = learner.net(batch).square().mean()
        loss.backward()
        learner.optimiser.step()

    assert_in_graphs(steps(body, 30, lambda: Learner(device), last=10))


def test_cudnn_benchmark(cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def make():
        learner = Learner(cuda, net=nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3)))
        learner.batch = lambda number: torch.randn(4, 2, 19, 19, device="cuda")
        return learner

    assert "one by one" not in str(graphcap.explain(assert_in_graphs(learners(make, 30, last=10))))


@pytest.mark.parametrize("reads_back", [False, True])
@pytest.mark.parametrize("outer", ["no_grad", "autocast", "both"])
def test_scopes_around_a_loop_of_calls(torch, device, outer, reads_back):
    """Autocast keeps a weight's first cast until its scope ends, even if the weight changes."""

    def make():
        learner = Learner(device)

        def step(batch):
            out = learner.net(batch).float()
            return (out, batch.sum().item()) if reads_back else out

        def call(step, number):
            with contextlib.ExitStack() as scopes:
                if outer != "autocast":
                    scopes.enter_context(torch.no_grad())
                if outer != "no_grad":
                    scopes.enter_context(torch.autocast(torch.device(str(device)).type, torch.bfloat16))
                results = []
                for turn in range(4):
                    results.append(step(learner.batch(number + turn)))
                    learner.net[0].weight.data.mul_(0.9)
            return results

        return step, call, ()

    stage = twins(make, 12, last=3, bodies=-9)
    assert outer == "autocast" or not reads_back or has_graphs(stage)


# The allocator


def test_graphs_are_made_and_dropped_inside_a_pool_of_the_users(cuda):
    x, pool = torch.ones(8, device="cuda"), torch.cuda.MemPool()
    step = graphcap.captured(lambda: (x * 2).add(1).square())
    with torch.cuda.use_mem_pool(pool):
        for _ in range(2):
            assert [step()[0].item() for _ in range(6)] == [9] * 6
            graphcap.invalidate(step)
            gc.collect()
    assert graphcap.stats(step).replays >= 6


def test_the_allocators_cache_is_off(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    program = """
        import warnings
        import torch
        import graphcap

        warnings.simplefilter("ignore")
        torch.autograd.set_multithreading_enabled(False)  # torch's thread may abort an exit that follows a pass closely
        weight = torch.ones(8, device="cuda", requires_grad=True)

        def infer(x):
            return (x * 2).add(1).square().sum()

        def train(x):
            return torch.autograd.grad(infer(x * weight), weight)[0].sum()

        for step in (infer, train):
            stage = graphcap.captured(step)
            for number in range(14):
                x, bystander = torch.full((8,), float(number), device="cuda"), torch.ones(8, device="cuda")
                assert (stage(x).item(), bystander.sum().item()) == (step(x).item(), 8)
        print("alike")
        """
    assert "alike" in run_python(tmp_path, program)


# Other threads


@pytest.mark.parametrize("work", ["draws", "synchronises", "trains"])
def test_another_thread_uses_the_device_during_captures(torch, device, work):
    other, stop = Learner(device), threading.Event()
    again = {
        "draws": lambda: torch.rand(4, device=str(device)),
        "synchronises": torch.cuda.synchronize if device.is_cuda else bool,
        "trains": lambda: other.update(other.batch(0)),
    }[work]

    def loop():
        while not stop.wait(1e-4):
            again()

    def make():
        learner = Learner(device)
        learner.net.load_state_dict(start)
        return learner

    start = Learner(device).net.state_dict()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            assert_in_graphs(learners(make, 40))
        finally:
            stop.set()
        running.result()


def test_two_threads_capture_their_updates_at_once(torch, device):
    made, gate = [Learner(device) for _ in range(4)], threading.Barrier(2, timeout=60)
    for learner in made[1:]:
        learner.net.load_state_dict(made[0].net.state_dict())
    stages = [graphcap.captured(learner.update) for learner in made[:2]]

    def train(learner, step, numbers, wait=bool):
        for number in numbers:
            wait()
            learner.call(step, number)

    for learner, stage in zip(made, stages, strict=False):
        train(learner, stage, range(4))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, made, stages, [range(4, 30)] * 2, [gate.wait] * 2))
    train(made[2], made[2].update, range(30))
    for learner, stage in zip(made, stages, strict=False):
        assert plain(list(learner.net.parameters())) == plain(list(made[2].net.parameters()))
        assert_in_graphs(stage)


# Torch's compiler and transforms


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning", "ignore::UserWarning")
@pytest.mark.parametrize("around", ["module", "function", "functionalize"])
def test_a_stage_inside_compiled_or_functionalised_code(torch, device, around):
    torch.compiler.reset()
    net = nn.Linear(4, 4).to(str(device)).requires_grad_(False)
    forward = net.forward
    net.forward = stage = graphcap.captured(lambda x: forward(x) + x.sum().item())
    outer = {
        "module": lambda: torch.compile(net, backend="eager"),
        "function": lambda: torch.compile(lambda x: stage(x * 1) * 1, backend="eager"),
        "functionalize": lambda: torch.func.functionalize(stage),
    }[around]()
    for number in range(16):
        x = torch.full((2, 4), float(number), device=str(device))
        assert torch.equal((stage if 3 < number < 10 else outer)(x), forward(x) + 8 * number)
    assert graphcap.stats(stage).replays >= 3


@pytest.mark.parametrize("sets_priority", [False, True])
def test_the_step_chooses_its_kernel_for_attention(torch, device, launches, sets_priority):
    attention, x = torch.nn.attention, torch.randn(2, 2, 16, 32, device=str(device))

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos())

    def make():
        def step(x):
            with attention.sdpa_kernel([attention.SDPBackend.MATH], set_priority=sets_priority):
                inner = attend(x)
            return inner, attend(x)

        return step, lambda number: (x * number,)

    torch_twins(make, 12, replays=10)
    assert launches


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
@pytest.mark.parametrize("in_an_op", [False, True])
def test_python_sees_that_the_step_has_ordered_the_kernels_for_attention(torch, device, in_an_op):
    attention, x = torch.nn.attention, torch.ones(4, device=str(device))
    if not hasattr(attention, "_is_sdp_priority_order_active"):
        pytest.skip("this version of torch keeps no such note")

    def add_note(x: torch.Tensor) -> torch.Tensor:
        return x + attention._is_sdp_priority_order_active()

    if in_an_op:
        add_note = torch.library.custom_op(f"tests::add_note_{x.device.type}", add_note, mutates_args=())

    @graphcap.captured
    def step(x):
        with attention.sdpa_kernel([attention.SDPBackend.MATH], set_priority=True):
            inner = add_note(x)
        return inner, add_note(x)

    for number in range(12):
        assert [result[0].item() for result in step(x * number)] == [number + 1, number]
    assert (graphcap.stats(step).replays >= 8) is not in_an_op
