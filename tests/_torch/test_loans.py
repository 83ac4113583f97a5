"""Warp's launches and conditional bodies point into tensors, and share one graph with torch's calls."""

import time
from types import SimpleNamespace

import pytest
import warp as wp
from support import add_array, bump, flag, flag_below, paths_of, segments_of, twins, zeros

import graphcap
from graphcap._ir.statements import HostCall


def on_an_action(torch, device, body):
    """Each call's action is kept, and so has an address of its own."""

    def make():
        s = SimpleNamespace(x=zeros(8), state=torch.zeros(8, device=str(device)), actions=[], active=flag())

        def call(step, number):
            s.actions.append(torch.rand(8, device=str(device)))
            return step(s.actions[-1])

        return lambda action: body(torch, s, action), call, s

    return make


def graphs_of(stage):
    """Count the graphs that one replay launches."""
    (path,) = paths_of(stage)
    assert not any(type(statement) is HostCall and statement.name != "perf_counter" for statement in path.statements)
    assert all(segment.graphs for segment in path.segments)
    return len(path.segments) + len(path.programs)


def in_turn(torch, s, action):
    for _ in range(5):
        s.state.copy_(torch.tanh(s.state + action))
        bump(wp.from_torch(s.state))
    return s.state.sum()


def with_a_clock(torch, s, action):
    time.perf_counter()
    return in_turn(torch, s, action)


def reads_the_argument(torch, s, action):
    wp.launch(add_array, 8, [s.x, wp.from_torch(action)])
    return (wp.to_torch(s.x) * action).sin() + 1


def writes_the_argument(torch, s, action):
    bump(wp.from_torch(action[2:6]), 3.0)
    s.state.add_(action.cos() * 2)
    return action


def writes_an_intermediate(torch, s, action):
    hidden = action.exp()
    bump(wp.from_torch(hidden))
    wp.launch(add_array, 4, [s.x, hidden[4:]])
    return hidden.log(), wp.from_torch(hidden)


def returns_a_temporary(torch, s, action):
    made = wp.zeros(8)
    wp.launch(add_array, 8, [made, wp.from_torch(action.square() + s.state.add_(1))])
    return wp.to_torch(made)


def loops_over_torch(torch, s, action):
    hidden = action * 2 + 1
    array = wp.from_torch(hidden)

    @graphcap.bounded_loop(20, active=s.active)
    def iterate():
        hidden.add_(action.sqrt() + 0.5)
        wp.launch(flag_below, 1, [array, 6.0, s.active])

    s.active.fill_(1)
    iterate()
    return hidden.neg()


def draws_in_a_skip(torch, s, action):
    wp.to_torch(s.active).copy_(action[:1] > 0.5)
    mask = wp.to_torch(s.active).float()
    noise = lambda context: s.state.add_(mask * torch.rand(8, device=action.device))  # noqa: E731
    graphcap.LaunchContext.for_call(s.x.device).skip_unless(s.active, noise)
    return s.state + torch.rand_like(action)


BODIES = [
    in_turn,
    with_a_clock,
    reads_the_argument,
    writes_the_argument,
    writes_an_intermediate,
    returns_a_temporary,
    loops_over_torch,
    draws_in_a_skip,
]


@pytest.mark.parametrize("body", BODIES)
def test_one_graph_has_the_work_of_both(torch, device, body):
    assert graphs_of(twins(on_an_action(torch, device, body), 30)) == 1


@pytest.mark.parametrize("body", [body for body in BODIES if body not in (returns_a_temporary, writes_an_intermediate)])
def test_a_read_back_and_a_side_exit_after_it(torch, device, body):
    def deciding(torch, s, action):
        result = body(torch, s, action)
        return result, action[0].item() > 0.7 and body(torch, s, action)

    stage = twins(on_an_action(torch, device, deciding), 50)
    assert len(paths_of(stage)) == 2 and any(segment.graphs for segment in segments_of(stage))


def test_an_update_needs_no_buffers_for_its_gradients(torch, device):
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4)).to(str(device))
    x, optimiser = torch.rand(8, 4, device=str(device)), torch.optim.Adam(net.parameters(), foreach=True)

    @graphcap.captured
    def update():
        optimiser.zero_grad()
        net(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0, foreach=True)
        optimiser.step()

    for _ in range(16):
        update()
    graphs = [graph for segment in segments_of(update) for graph in segment.graphs.values()]
    assert len(graphs) > 1 and not any(graph.buffers.by_input for graph in graphs)


def chain(x):
    return ((x * 2 + 1).sin() - 3).abs()


def writes_what_it_lends_later(torch, s, action):
    bump(s.x)
    hidden = chain(action)
    wp.launch(add_array, 8, [wp.from_torch(hidden), wp.from_torch(wp.to_torch(s.x))])
    return hidden


def joins_a_view_with_a_copy(torch, s, action):
    first = action * 2
    second = first[:] if action[0] > 0.5 else first + 100
    bump(wp.from_torch(second))
    if action[1] > 0.5:
        s.state += 1
    bump(wp.from_torch(first), 10.0)
    return first, second


def returns_a_row_of_a_temporary(torch, s, action):
    return wp.to_torch(wp.clone(wp.from_torch(action)))[int(action.argmax())]


def returns_a_tensor_over_a_slice(torch, s, action):
    return wp.to_torch(wp.from_torch(chain(action))[2:])


def returns_an_array_that_borrows(torch, s, action):
    return wp.array(action, dtype=float, copy=False)


def marks_a_temporary(torch, s, action):
    made = wp.to_torch(wp.clone(wp.from_torch(action)))
    made.mark = 3
    return SimpleNamespace(made=made, mark=vars(made))


def gives_a_lent_tensor_other_memory(torch, s, action):
    hidden = action * 2
    array, view = wp.from_torch(hidden), hidden[:]
    hidden.set_(action * 3)
    bump(array)
    return hidden * 1, view * 1


def branches_on_a_temporary(torch, s, action):
    made = wp.to_torch(wp.clone(wp.from_torch(action)))
    if action[0] > 0.5:
        made += 1
    return made * 2


def reshapes_in_place(torch, s, action):
    return chain(chain(action).unsqueeze_(0).t_())


@pytest.mark.parametrize(
    "body",
    [
        writes_what_it_lends_later,
        joins_a_view_with_a_copy,
        returns_a_row_of_a_temporary,
        returns_a_tensor_over_a_slice,
        returns_an_array_that_borrows,
        marks_a_temporary,
        gives_a_lent_tensor_other_memory,
        branches_on_a_temporary,
        reshapes_in_place,
    ],
)
def test_memory_that_is_reached_in_two_ways(torch, device, body):
    twins(on_an_action(torch, device, body), 50, last=15)


def test_a_reshape_in_place_before_a_side_exit_is_not_replayed(torch, device):
    def body(torch, s, action):
        rank = (hidden := chain(action)).dim()
        return hidden.unsqueeze_(0), action[0].item() > 0.7 and rank

    with pytest.warns(graphcap.FallbackWarning, match="unsqueeze_"):
        twins(on_an_action(torch, device, body), 30, bodies=20)


def test_each_result_of_to_torch_counts_its_own_writes(torch, device):
    x, weight = zeros(8), torch.ones(8, device=str(device), requires_grad=True)
    step = graphcap.captured(lambda: wp.to_torch(x).clamp_(1, 5))
    for _ in range(8):
        loss = (step() * weight).sum()
        step()
        assert torch.autograd.grad(loss, weight)[0].tolist() == [1] * 8
    assert graphcap.stats(step).replays == 14


def test_verify_undoes_the_writes_to_this_calls_argument(torch, device):
    step = graphcap.captured(lambda x: x.add_(1).mul_(2).sub_(0.5).mul_(3).add_(2) is None)
    arguments = [torch.zeros(8, device=str(device)) for _ in range(14)]
    for x in arguments[:12]:
        step(x)
    with graphcap.verify():
        step(arguments[12]), step(arguments[13])
    assert [x[0].item() for x in arguments] == [6.5] * 14
    assert any(graph.buffers.by_input for segment in segments_of(step) for graph in segment.graphs.values())


@wp.struct
class Holder:
    values: wp.array(dtype=float)


@wp.kernel
def bump_held(holders: wp.array(dtype=Holder)):
    values = holders[0].values
    values[wp.tid()] += 1.0


def test_a_kernel_may_reach_an_argument_through_an_array_of_structs(torch, device):
    def make():
        state, holder, kept = torch.zeros(8, device=str(device)), Holder(), []
        holder.values = wp.from_torch(state)
        holders = wp.array([holder], dtype=Holder)

        def step(x):
            bump(wp.from_torch(x))
            wp.launch(bump_held, 8, [holders])

        def call(step, number):
            kept.append(state if number % 8 == 7 else torch.ones_like(state))
            step(kept[-1])

        return step, call, state

    wp.load_module(__name__, device)  # or only the first twin would print that
    twins(make, 30)
