import contextlib
import functools
import gc
import warnings
import weakref
from types import SimpleNamespace

import pytest
import warp as wp
from support import (
    add,
    add_array,
    add_while_below,
    bump,
    flag,
    flag_below,
    full,
    keep_python,
    repeat,
    torch_twins,
    value,
    zeros,
)

import graphcap
from graphcap import LaunchContext, captured, stats

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("graphcap.torch")
twins = functools.partial(torch_twins, calls=12, replays=10)


def nothing(number):
    return ()


@pytest.mark.parametrize("side_stream", [False, True])
def test_warp_and_torch_in_turn(device, side_stream):
    x = zeros()
    tensor = wp.to_torch(x)

    @captured
    def step():
        bump(x)
        tensor.mul_(2)
        bump(x)

    on_side = torch.cuda.stream(torch.cuda.Stream()) if side_stream and device.is_cuda else contextlib.nullcontext()
    with on_side:
        repeat(step, 16)
        assert tensor.item() == 196605
    assert stats(step).replays == 14


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cuda")])
def test_policy_with_a_fresh_action(cuda, mode):
    def make():
        net = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.ELU(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 8)
        )
        net, x = net.cuda().requires_grad_(False), zeros(64)
        state = wp.to_torch(x)

        def step(action):
            with mode():
                out = net(action + state.reshape(8, 8)).float()
                wp.launch(add_array, 64, [x, wp.from_torch(out.t().reshape(-1))])
                wp.launch(add_array, 64, [x, wp.from_torch(action.view(-1))])
                return {"obs": torch.cat([state, out[0]]), "row": out[1], "sum": wp.to_torch(wp.clone(x)).sum()}

        return step, lambda number: (torch.full((8, 8), 0.1 * number, device="cuda"),)

    assert twins(make).captures == 1


def test_fresh_argument_is_written_back_and_may_be_kept(device):
    def make():
        batch = torch.arange(80.0, device=str(device)).view(20, 4)
        env = SimpleNamespace(last=batch.new_zeros(4))

        def step(action):
            action.clamp_(max=30.0)
            wp.launch(add, 2, [wp.from_torch(action), 0.5])
            rate, env.last = action - env.last, action
            return action, action[1:], rate, wp.to_torch(wp.zeros(2))

        return step, lambda number: (batch[number],)

    twins(make, replays=8)


def test_fresh_argument_that_aliases_the_state(cuda):
    def make():
        state = torch.zeros(12, 4, device="cuda")

        def step(row):
            row += 1
            state.mul_(2)
            return row + 0

        return step, lambda number: (state[number % 2],)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.GraphcapWarning)
        twins(make, replays=6)


def test_random_ops_draw_eagers_numbers(cuda):
    def make():
        noise, own = torch.zeros(3, 5, device="cuda"), torch.Generator("cuda").manual_seed(1)

        def step():
            a = torch.randn(5, device="cuda") + torch.rand_like(noise) + torch.randint(9, (5,), device="cuda")
            noise[1].uniform_(-1, 1, generator=own)
            b = torch.bernoulli(torch.sigmoid(a)) + torch.nn.functional.dropout(a, 0.5)
            return a, b, noise + torch.randn(5, device="cuda")

        def arguments(number):
            if number == 6:
                torch.manual_seed(11)
            return ()

        return step, arguments

    twins(make)


def test_constants_masks_and_indexing(cuda):
    def make():
        state = torch.arange(12.0, device="cuda").view(4, 3)

        def step():
            state[:, 0] = 1.5
            state[state[:, 1] > 8] = 0.0
            state.add_(torch.tensor([1.0, 2.0, 3.0], device="cuda"))
            return torch.where(state > 4, 1.0, state)[[0, 2]], state.norm(dim=1), state.argmax()

        return step, nothing

    twins(make)


def test_training_flag_grad_mode_and_moved_storage(cuda):
    def make():
        norm, x = torch.nn.BatchNorm1d(2).cuda().requires_grad_(False), torch.arange(6.0, device="cuda").view(3, 2)

        def arguments(number):
            norm.train(number < 4)
            if number == 8:
                x.data = x * 2
            if number == 12:
                x.resize_(300, 2).fill_(1.0)
            return ()

        return lambda: norm(x).sum(0), arguments

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.RecaptureWarning)
        twins(make, calls=16, replays=8)


@pytest.mark.parametrize(
    "act",
    [
        lambda t, w: t.sum().item(),
        lambda t, w: t[t > 2].shape[0],
        lambda t, w: t.nonzero().shape[0],
        lambda t, w: torch.autograd.grad((t * w).sum(), w)[0].tolist(),
        lambda t, w: str(t),
        lambda t, w: repr([t]),
        lambda t, w: t.cpu().tolist(),
    ],
)
def test_what_needs_the_host_gives_eagers_results(device, act):
    def run(decorate):
        x, w = zeros(3), torch.ones(3, device=str(device), requires_grad=True)
        t = wp.to_torch(x)
        step = decorate(lambda: (bump(x), t.mul_(1.5), bump(x), act(t, w), bump(x), bump(x))[3])
        return repeat(step, 8), step

    results, step = run(captured)
    assert results == run(lambda step: step)[0]
    assert stats(step).replays == 6


def test_torch_op_that_first_appears_in_a_followed_call(cuda):
    x = zeros()
    tensor = wp.to_torch(x)

    @captured
    def step(n):
        keep_python()
        return (bump(x, n), n == 15 and tensor.mul_(2) is None, bump(x, 0.0), n == 17 and str(tensor))[3]

    results = [step(n) for n in range(20)]
    assert value(x) == 240 + 16 + 17 + 18 + 19
    assert "273." in results[17]
    assert stats(step).follows >= 10


def test_temporaries_in_conditional_bodies_corrupt_nothing(cuda):
    x, active, reset = zeros(), flag(), flag(0)
    tensor = wp.to_torch(x)

    @graphcap.bounded_loop(20, active=active)
    def iterate():
        tensor.add_(torch.ones(1000, device="cuda").mean())
        wp.launch(flag_below, 1, [x, 5.0, active])

    @captured
    def step():
        x.zero_()
        active.fill_(1)
        iterate()
        mask = wp.to_torch(reset).float()
        LaunchContext.for_call(cuda).skip_unless(
            reset, lambda ctx: tensor.add_(mask * (100 + torch.rand(1, device="cuda")))
        )

    repeat(step, 3)
    bystanders = [torch.full((1000,), 7.0, device="cuda") for _ in range(16)]
    step()
    assert value(x) == 5
    reset.fill_(1)
    step()
    assert 105 <= value(x) <= 106
    assert all(bool((other == 7).all()) for other in bystanders)
    assert stats(step).replays == 3


def test_step_that_reads_through_a_bridge(device):
    data = SimpleNamespace(x=zeros(), inner=SimpleNamespace(y=full(1)))
    view = bridge.WarpBridge(data)

    @captured
    def step():
        wp.launch(add_array, 1, [view.x.wp_array, view.inner.y.wp_array])
        view.x += view.inner.y[0] * 0

    repeat(step, 5)
    data.inner.y = full(100)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", graphcap.GraphcapWarning)
        repeat(step, 5)
    assert value(data.x) == 505
    assert stats(step).replays >= 5


@pytest.mark.parametrize("how", ["plain", "conditional", "joined"])
def test_recorded_into_the_users_torch_graph(cuda, how):
    x, active = zeros(), flag()
    tensor = wp.to_torch(x)
    iterate = graphcap.bounded_loop(8, active=active, absorbing=True)(
        lambda: wp.launch(add_while_below, 1, [x, 5.0, active])
    )
    step = captured(lambda: (x.zero_(), active.fill_(1), iterate()) and None)
    repeat(step, 3)
    g = torch.cuda.CUDAGraph()
    capture = bridge.graph(g) if how == "joined" else torch.cuda.graph(g)
    with graphcap.conditional(how == "conditional"), capture:
        step()
        tensor.mul_(2)
        LaunchContext.for_call(cuda).launch(add, 1, [x, 1.0])
        recorded = LaunchContext.for_call(cuda).skip_unless(active, lambda ctx: tensor.add_(wp.to_torch(active) * 1.0))
    x.fill_(-1.0)
    repeat(g.replay, 2)
    torch.cuda.synchronize()
    assert (value(x), stats(step).calls, recorded) == (11, 3, how != "plain")


def test_joined_graph_keeps_its_arrays(cuda):
    x, gain, g = zeros(), full(2), torch.cuda.CUDAGraph()
    with bridge.graph(g):
        wp.launch(add_array, 1, [x, gain])
    ref = weakref.ref(gain)
    del gain
    g.replay()
    assert (value(x), ref() is not None) == (2, True)
    del g
    gc.collect()
    assert ref() is None


def test_nccl_collective_is_never_dropped(cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    distributed = torch.distributed
    distributed.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    x, gathered = zeros(), torch.zeros(1, device="cuda")
    tensor = wp.to_torch(x)
    step = captured(lambda: (bump(x), distributed.all_gather_into_tensor(gathered, tensor), bump(x)) and None)
    try:
        repeat(step, 6)
        assert (gathered.item(), value(x), stats(step).replays) == (11, 12, 4)
    finally:
        distributed.destroy_process_group()
