"""Torch around read-backs: each call is a statement, and runs of them become graphs, one for each size."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import warp as wp
from support import bump, segments_of, twins, zeros

import graphcap


@pytest.fixture
def env(torch, device):
    def on_state(body):
        def make():
            x, where = zeros(64), str(device)
            s = SimpleNamespace(x=x, view=wp.to_torch(x), age=torch.randint(0, 30, (64,), device=where), log={}, t=0)
            s.store, s.kept = torch.zeros(24, 64, device=where), torch.zeros(64, device=where)
            s.table = torch.rand(130, 4, device=where)
            return (
                lambda action: body(torch, s, action),
                lambda step, number: step(torch.rand(64, device=where)),
                s,
            )

        return make

    return on_state


def chain(x):
    return ((x * 2 + 1).sin() - x).square()


def reset_by_index(torch, s, action):
    s.view.add_(chain(action))
    bump(s.x)
    s.age += 1
    ids = (s.age > 29).nonzero().flatten()
    if len(ids) > 0:
        s.log["mean"] = s.view[ids].mean().item()
        s.age[ids] = 0
        s.view[ids] = chain(torch.rand(len(ids), device=action.device))
        s.kept[ids] += torch.randn_like(s.view[ids])
    return chain(s.view), s.age > 20


def masks(torch, s, action):
    chosen = action[action > 0.9]
    s.kept[action < 0.1] = 0.0
    s.kept += chain(chosen).sum()
    return chain(chosen), chosen.numel(), chosen.shape


def rollout(torch, s, action):
    bump(s.x)
    s.store[s.t].copy_(chain(s.view * (1 + s.t)))
    s.t = (s.t + 1) % 24
    return chain(action)


def schedule(torch, s, action):
    s.t += 1
    return chain(chain(s.table[s.t]) + s.table[s.t : s.t + 2].sum(0) * action[:4])


def tensor_that_comes_back(torch, s, action):
    s.kept = chain(s.kept * 0.5 + action)
    return s.kept if s.kept.max() > 0.5 else -s.kept


def aliased_results(torch, s, action):
    made = chain(action) * action.sum().item()
    made = chain(made).view(8, 8)
    s.log["row"] = made[1]
    made.t()[0].add_(1)
    return made, made.t(), s.view[:4], action[::2]


def writes_its_argument(torch, s, action):
    action.copy_(chain(action))
    if action.any():
        action[:8].mul_(2).add_(s.view[:8])
    return action


def tuples(torch, s, action):
    best, where = chain(action).view(8, 8).max(1)
    low, high = chain(best).chunk(2)
    if random.random() < 0.1:
        s.kept[where] = 1.5
    return low, high, where


def host_loop(torch, s, action):
    x, before, trips = action * 40, action, 0
    while x.max() > 1 + action[0]:
        x, before = (x * 0.5 + before * 0.125).abs().clamp(max=1e3), x * 0.5
        trips += 1
    return x, before, trips


def each_index(torch, s, action):
    for index in (action > 0.9).nonzero().flatten().tolist():
        s.kept[index] += 1
    for row in s.view[action > 0.95]:
        s.kept += row


def seen_by_warp(torch, s, action):
    made = chain(action) * action.max().item()
    made = chain(made)
    array = wp.from_torch(made)
    if random.random() < 0.1:
        bump(array)
    return made, array


def constants(torch, s, action):
    ids = (action > 0.8).nonzero()[:, 0]
    s.store[ids % 24, 3] = 0.25
    s.store[:, [1, 5]] += torch.tensor([1.0, 2.0], device=action.device)
    s.kept[ids] = random.random()
    return chain(s.store[ids % 24])


def scopes(torch, s, action):
    with torch.no_grad():
        first = chain(action)
    with torch.inference_mode():
        second = chain(first) * first.min().item()
    return first, second, second.is_inference()


def profiler_range(torch, s, action):
    with torch.profiler.record_function("reward"):
        return chain(chain(action))


def terms(torch, s, action):
    total = torch.zeros_like(action)
    for weight in range(12):
        total += chain(s.view * weight + action + torch.rand_like(action))
        s.store[weight] = total
    s.view[:32] *= 0.5
    s.kept.copy_(s.view)
    return total, total.sum().item()


@pytest.mark.parametrize("mode", ["plain", "inference"])
@pytest.mark.parametrize(
    "body",
    [
        *(reset_by_index, masks, rollout, schedule, tensor_that_comes_back, aliased_results, writes_its_argument),
        *(tuples, host_loop, seen_by_warp, constants, scopes, profiler_range, terms),
    ],
)
def test_runs_of_calls_become_graphs(torch, env, body, mode):
    with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        step = twins(env(body), 120, bodies=1)
    assert body is writes_its_argument or any(segment.graphs for segment in segments_of(step))


def test_a_loop_over_indices(env):
    assert graphcap.stats(twins(env(each_index), 120, bodies=1)).captures < 12


@pytest.mark.parametrize("body", [rollout, schedule])
def test_a_changing_number_needs_no_graph_of_its_own(env, body):
    assert max(len(segment.graphs) for segment in segments_of(twins(env(body), 120))) == 1


def test_sizes_past_the_bound_are_run_call_by_call(env, monkeypatch):
    monkeypatch.setattr("graphcap._torch.segments.MOST_GRAPHS", 2)
    step = twins(env(masks), 120)
    assert max(len(segment.graphs) for segment in segments_of(step)) in (1, 2)  # one may just have been dropped
    assert "For further sizes its calls are made one by one" in str(graphcap.explain(step))


def test_a_returned_view_is_the_callers_own(torch, device):
    state = torch.zeros(8, device=str(device))
    step = graphcap.captured(lambda: (state.sum().item(), state.add_(chain(state)), state[:4])[2])
    for _ in range(20):
        assert step().unsqueeze_(0).shape == (1, 4)
    assert graphcap.stats(step).replays >= 15


def test_replays_count_their_writes_for_autograd(torch, device):
    state, weight = torch.ones(8, device=str(device)), torch.ones(8, device=str(device), requires_grad=True)
    step = graphcap.captured(lambda: state.add_(chain(state)).sum().item())
    for _ in range(20):
        loss = (state * weight).sum()
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert graphcap.stats(step).replays >= 15


def test_a_torchscript_helper_gives_the_bits_of_its_hot_kernel(torch, env):
    helper = torch.jit.CompilationUnit("def f(a, b):\n    return (a * b + a).tanh() * 3 + b\n").f

    def body(torch, s, action):
        return chain(helper(chain(action), s.view))

    make = env(body)
    warm, call, _ = make()
    for number in range(5):
        call(warm, number)
    twins(make)


class Proxy:
    def __init__(self, tensor):
        self.tensor = tensor

    def __getattr__(self, name):
        return getattr(self.tensor, name)

    def __setitem__(self, key, item):
        self.tensor[key] = item

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(*(arg.tensor if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


def test_a_proxy_of_a_tensor(env):
    def body(torch, s, action):
        proxy, ids = Proxy(s.view), (action > 0.7).nonzero().squeeze(-1)
        proxy[ids] = chain(action[ids])
        return torch.add(proxy, chain(action)), proxy.sum()

    twins(env(body))


def test_a_tensor_subclass(torch, env):
    class Tagged(torch.Tensor):
        pass

    def body(torch, s, action):
        ids = (action > 0.7).nonzero().squeeze(-1)
        made = chain(s.log["tagged"][ids])
        return made, type(made).__name__

    def make():
        step, call, state = env(body)()
        state.log["tagged"] = state.view.as_subclass(Tagged)
        return step, call, state.x

    twins(make)


def test_side_streams_events_and_pinned_memory(cuda):
    torch = pytest.importorskip("torch")

    def make():
        x, host = torch.zeros(1 << 20, device="cuda"), torch.zeros(1, pin_memory=True)
        side, event = torch.cuda.Stream(), torch.cuda.Event()

        def body():
            x.add_(chain(x))
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                host.copy_(chain(x).sum(0, keepdim=True), non_blocking=True)
                event.record(side)
            torch.cuda.nvtx.range_push("wait")
            event.synchronize()
            torch.cuda.nvtx.range_pop()
            return host.item()

        return body, lambda step, number: step(), host

    twins(make)


def test_the_steps_own_graph_between_torch_calls(cuda):
    torch = pytest.importorskip("torch")

    def make():
        x = zeros(64)
        view, stream = wp.to_torch(x), torch.cuda.ExternalStream(cuda.stream.cuda_stream)
        bump(x)
        with wp.ScopedCapture() as capture:
            bump(x)

        def body(action):
            with torch.cuda.stream(stream):
                view[(action > 0.5).nonzero()[:, 0]] = 0.0
            wp.capture_launch(capture.graph)
            return chain(view)

        return body, lambda step, number: step(torch.rand(64, device="cuda")), x

    twins(make)


SIZED_BY_DATA = {
    "where": lambda torch, x: torch.where(x > 0.5)[0],
    "argwhere": lambda torch, x: torch.argwhere(x > 0.5),
    "as_tuple": lambda torch, x: (x > 0.5).nonzero(as_tuple=True)[0],
    "unique": lambda torch, x: torch.unique((x * 90).long()),
    "repeat_interleave": lambda torch, x: x.repeat_interleave((x > 0.5).long()),
    "masked_select": lambda torch, x: x.masked_select(x > 0.5),
    "slice": lambda torch, x: x[: (x > 0.5).sum()],
    "arange": lambda torch, x: torch.arange((x > 0.5).sum(), device=x.device),
    "zeros": lambda torch, x: x.new_zeros(int((x > 0.5).sum())),
    "one_hot": lambda torch, x: torch.nn.functional.one_hot((x[:2] * 9).long()).t(),
}


@pytest.mark.parametrize("mode", ["plain", "inference"])
@pytest.mark.parametrize("way", SIZED_BY_DATA)
def test_a_size_that_depends_on_data_is_never_stale(torch, env, way, mode):
    def body(torch, s, action):
        made = chain(SIZED_BY_DATA[way](torch, action))
        bump(s.x, float(len(made)))
        return made, made.shape[0]

    with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        twins(env(body))


def overlapping(torch, device):
    def call(step, number):
        whole = torch.rand(12, device=device)
        return step(whole[:8], whole[4:]), whole

    return lambda first, second: first.add_(chain(second) * 0 + 1) * second, call


def fed_back(torch, device):
    latest = [torch.zeros(8, device=device)]

    def call(step, number):
        latest.append(step(latest[-1], latest[max(number - 1, 0)]))
        return latest[-1].clone()

    return lambda now, before: chain(now + before), call


def beside_a_graph(torch, device):
    x, kept = zeros(8), []
    view = wp.to_torch(x)
    bump(x)
    with wp.ScopedCapture() as capture:
        bump(x)

    def body(action):
        view.add_(chain(action))
        wp.capture_launch(capture.graph)
        return chain(view) * action

    return body, lambda step, number: kept.append(torch.rand(8, device=device)) or step(kept[-1])


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
@pytest.mark.parametrize("make", [overlapping, fed_back, beside_a_graph])
def test_a_changing_tensor_for_which_no_copy_can_stand_in(torch, device, make):
    twins(lambda: (*make(torch, str(device)), None))
