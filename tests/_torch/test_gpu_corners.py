"""Corners of the CUDA-only paths. Each test holds a decorated step against its plain twin.

Values are compared first, so a failure on ``replays`` or ``reason`` means an unexpected mode and not a wrong result.
"""

import functools
import sys
from types import SimpleNamespace

import pytest
import warp as wp
from support import add, add_array, bump, flag, flag_below, full, keep_python, torch_twins, zeros

import graphcap
from graphcap import LaunchContext, captured

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")
twins = functools.partial(torch_twins, calls=10)


def nothing(number):
    return ()


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel()), device="cuda").view(shape)


# Skips


def test_skip_that_swaps_buffers(cuda):
    def make():
        env, reset = SimpleNamespace(x=full(5), y=zeros()), flag(0)

        def body(ctx):
            wp.copy(env.y, env.x)
            env.x, env.y = env.y, env.x

        def step():
            bump(env.x)
            LaunchContext.for_call(cuda).skip_unless(reset, body)
            return wp.clone(env.x)

        return step, nothing

    twins(make, replays=7)


def test_masked_reset_that_rebinds_a_tensor(cuda):
    def make():
        env, reset = SimpleNamespace(pos=ramp(4) + 100), flag(0)
        mask = torch.zeros(4, dtype=torch.bool, device="cuda")

        def body(ctx):
            env.pos = torch.where(mask, 0.0, env.pos)

        def step():
            env.pos.add_(1.0)
            LaunchContext.for_call(cuda).skip_unless(reset, body)
            return env.pos + 0

        return step, nothing

    twins(make, replays=7)


# Random numbers


@pytest.mark.parametrize("kind", ["randn_like", "uniform_", "multinomial"])
def test_draw_inside_inference_mode(cuda, kind):
    def make():
        mean = ramp(4, 3) + 1
        draw = {
            "randn_like": lambda: mean + torch.randn_like(mean),
            "uniform_": lambda: torch.empty_like(mean).uniform_(),
            "multinomial": lambda: torch.multinomial(mean.softmax(1), 1),
        }[kind]

        def step():
            with torch.inference_mode():
                return draw()

        return step, nothing

    twins(make, replays=6)


def test_generator_reseeded_after_a_draw(cuda):
    def make():
        own = torch.Generator("cuda").manual_seed(1)

        def step():
            first = torch.rand(4, device="cuda", generator=own)
            own.manual_seed(7)
            return first, torch.rand(4, device="cuda", generator=own)

        return step, nothing

    twins(make, replays=7)


def test_generator_state_read_after_a_draw(cuda):
    def make():
        own = torch.Generator("cuda").manual_seed(1)
        return lambda: (torch.rand(4, device="cuda", generator=own), own.get_state()), nothing

    twins(make, replays=7)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_recurrent_policy(cuda, training, mode):
    def make():
        net = torch.nn.LSTM(4, 8).cuda().requires_grad_(False).train(training)
        obs, h, c = ramp(1, 2, 4) / 8, torch.zeros(1, 2, 8, device="cuda"), torch.zeros(1, 2, 8, device="cuda")

        def step():
            with mode():
                out, (new_h, new_c) = net(obs, (h, c))
                h.copy_(new_h)
                c.copy_(new_c)
                return out

        return step, nothing

    twins(make, replays=7)


def test_recurrent_op_without_the_module(cuda):
    def make():
        net = torch.nn.GRU(4, 8).cuda().requires_grad_(False)
        obs, h, weights = ramp(1, 2, 4) / 8, torch.zeros(1, 2, 8, device="cuda"), list(net.parameters())
        return lambda: torch.gru(obs, h, weights, True, 1, 0.0, True, False, False)[0], nothing

    twins(make, replays=7)


# Stand-ins


def physics_graph(x):
    bump(x, 0.0)
    with wp.ScopedCapture() as capture:
        bump(x)
    return capture.graph


def test_fresh_view_of_what_the_users_graph_writes(cuda):
    def make():
        x = zeros(4)
        graph = physics_graph(x)

        def step(state):
            wp.capture_launch(graph)
            return state * 2

        return step, lambda number: (wp.to_torch(x),)

    twins(make, replays=6)


def test_fresh_view_is_written_before_the_users_graph(cuda):
    def make():
        x = zeros(4)
        graph = physics_graph(x)

        def step(control):
            control.mul_(2)
            wp.capture_launch(graph)

        def arguments(number):
            seen.append(x.numpy().tolist())
            return (wp.to_torch(x),)

        seen = []
        histories.append(seen)
        return step, arguments

    histories = []
    twins(make, replays=6)
    assert histories[1] == histories[0]


def test_many_state_tensors_are_rebound(cuda):
    def make():
        env = SimpleNamespace(**{f"t{i}": ramp(4) for i in range(6)})
        x = zeros()

        def step(action):
            bump(x)
            env.t0, env.t1, env.t2 = env.t0 + action, env.t1 * 0.5, env.t2 + 1
            env.t3, env.t4, env.t5 = env.t3 - 1, env.t4 + env.t0, env.t5 + env.t1
            return env.t2 + env.t3 + env.t4 + env.t5

        return step, lambda number: (ramp(4) * number,)

    twins(make, calls=30, replays=20)


def test_fresh_action_that_is_a_column_slice(cuda):
    def make():
        state, outputs = ramp(4, 3), ramp(16, 4, 6)
        return lambda action: state.add_(action).sum(1), lambda number: (outputs[number, :, :3],)

    found = twins(make, calls=16, replays=12)
    assert found.captures <= 2, found


def test_fresh_action_given_to_a_warp_reduction(cuda):
    def make():
        total, actions = zeros(), ramp(16, 4)

        def step(action):
            wp.utils.array_sum(wp.from_torch(action), out=total)
            return wp.to_torch(total) * 2 + 1 + action

        return step, lambda number: (actions[number],)

    twins(make, calls=16, replays=11)


def test_observation_is_fed_back_as_the_argument(cuda):
    def make():
        env = SimpleNamespace(obs=ramp(4))

        def step(obs):
            env.obs = obs * 0.5 + env.obs + 1
            return env.obs

        return step, lambda number: (env.obs,)

    twins(make, calls=14, replays=8)


def test_exception_after_writing_a_fresh_action(cuda):
    x, actions = zeros(4), torch.ones(6, 4, device="cuda")

    @captured
    def step(action):
        action.mul_(3)
        wp.launch(add_array, 4, [x, wp.from_torch(action)])
        return action[torch.zeros(1, 1, 1, dtype=torch.bool, device="cuda")]

    for number in range(6):
        with pytest.raises(IndexError):
            step(actions[number])
    assert (x.numpy().tolist(), actions.unique().tolist()) == ([18] * 4, [3])
    assert graphcap.stats(step).replays == 0


# Torch past the dispatcher


@pytest.mark.parametrize("how", ["tensor", "ctype"])
def test_followed_launches_of_short_lived_tensors(cuda, how):
    def make():
        x = zeros()
        wrap = (lambda t: t) if how == "tensor" else (lambda t: wp.from_torch(t, return_ctype=True))

        def step(now):
            keep_python()
            for k in range(3):
                wp.launch(add_array, 1, [x, wrap(torch.tensor([now + 10.0**k], device="cuda"))])
                for _ in range(4):
                    bump(x)
            return wp.clone(x)

        return step, lambda number: (float(number),)

    twins(make, calls=20, reason="get_count")


def test_index_list_that_holds_tensors(cuda):
    def make():
        table, cursor = ramp(2, 16), torch.zeros((), dtype=torch.long, device="cuda")

        def step():
            cursor.add_(1)
            return table[:, [cursor, cursor]]

        return step, nothing

    twins(make, replays=8)


# Everyday torch that should stay on the graph


@pytest.mark.parametrize("how", ["indices", "element"])
def test_assigning_a_number(cuda, how):
    def make():
        state, ids = ramp(4, 3), torch.tensor([0, 2], device="cuda")

        def step():
            state.add_(1.0)
            if how == "indices":
                state[ids] = 0.0
            else:
                state[0, 0] = 1.5
            return state + 0

        return step, nothing

    twins(make, replays=8)


def test_library_ops(cuda):
    def make():
        image, conv = ramp(2, 1, 8, 8) / 64, torch.nn.Conv2d(1, 2, 3).cuda().requires_grad_(False)

        def step():
            image.mul_(0.9)
            flat = conv(image).flatten(1)
            return flat.sort(1)[0], flat.topk(3)[1], flat.cumsum(1), torch.einsum("ij,kj->ik", flat, flat)

        return step, nothing

    twins(make, replays=8)


def test_linear_solve_that_checks_on_the_host(cuda):
    def make():
        matrix, x = torch.eye(3, device="cuda") * 2, full(1, 3)
        return lambda: (bump(x), torch.linalg.solve(matrix, wp.to_torch(x)), bump(x))[1], nothing

    twins(make, replays=7)


def test_outer_autocast_with_trainable_weights(cuda):
    def run(decorate):
        torch.manual_seed(0)
        net, obs, results = torch.nn.Linear(8, 8).cuda(), ramp(2, 8), []
        step = decorate(lambda: net(obs).float())
        for _ in range(4):
            with torch.no_grad(), torch.autocast("cuda"):
                results += [step() for _ in range(3)]
            with torch.no_grad():
                net.weight.mul_(0.5)
        return results, step

    results, step = run(captured)
    torch.testing.assert_close(results, run(lambda step: step)[0], rtol=0, atol=0)
    assert graphcap.stats(step).replays >= 8


# Warp natives and streams


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("what", ["strided", "wide"])
def test_native_fill_in_a_loop_body(cuda, what, fresh):
    def make():
        x, active, grid, wide = zeros(), flag(), zeros(8), wp.zeros(3, dtype=wp.mat44d)
        target, pattern = (grid[::2], 3.0) if what == "strided" else (wide, wp.mat44d(*map(float, range(16))))

        @graphcap.bounded_loop(9, active=active)
        def iterate():
            target.fill_(pattern)
            bump(x)
            wp.launch(flag_below, 1, [x, 4.0, active])

        def step(start):
            if fresh:
                keep_python()
            for array in (x, grid, wide):
                array.zero_()
            wp.launch(add, 1, [x, start])
            active.fill_(1)
            iterate()
            return wp.clone(grid if what == "strided" else wide)

        return step, lambda number: (0.01 * number if fresh else 0.0,)

    mode = {"reason": "get_count"} if fresh else {"replays": 12}
    found = twins(make, calls=16, **mode)
    assert found.eager <= 4, found


def test_callers_stream_changes_between_replays(cuda):
    def run(decorate):
        x, results = zeros(4), []
        state, sides = wp.to_torch(x), [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        step = decorate(lambda action: state.add_(action) * 2)
        for number in range(12):
            torch.cuda.synchronize()
            with torch.cuda.stream(sides[number // 2 % 3]):
                torch.cuda._sleep(2_000_000)
                results.append(step(torch.full((4,), float(number), device="cuda")).tolist())
        return results, step

    results, step = run(captured)
    assert results == run(lambda step: step)[0]
    assert graphcap.stats(step).replays >= 6, graphcap.stats(step)


def test_stream_made_inside_the_step(cuda):
    """Last, as a replay that waits on the destroyed stream may crash the process."""

    def make():
        x = zeros()

        def step():
            with wp.ScopedStream(wp.Stream(), sync_exit=True):
                bump(x)
            bump(x)
            return wp.clone(x)

        return step, nothing

    twins(make, reason="stream_create")


def test_measuring_a_pool_does_not_free_the_numbers_of_its_id(cuda):
    pools = pytest.importorskip("graphcap._torch.pools")
    while torch.cuda.graph_pool_handle()[1] < 300:  # Python caches the smaller numbers
        pass
    pool = pools.GraphPool(cuda)
    holders = [pool._id[1]] * 8
    before = sys.getrefcount(holders[0])
    for _ in range(4):
        pool.measure()
    assert sys.getrefcount(holders[0]) >= before
