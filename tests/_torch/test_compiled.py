"""Steps that call what ``torch.compile`` has made."""

import gc
import random
import types
import warnings
import weakref

import pytest
import warp as wp
from support import add, keep_python, plain, run_python, twins
from training_support import Learner, function_of, learners

import graphcap

torch = pytest.importorskip("torch")
nn = torch.nn

GAIN = 2.0


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.set_stance("default")


def marked(module, inputs):
    """A backend whose results show that the compiled code has run, as inductor's do by their rounding."""
    graph, output = module.graph, module.graph.output_node()
    with graph.inserting_before(output):
        for node in output.all_input_nodes:
            if torch.is_tensor(node.meta["example_value"]):
                output.replace_input_with(node, graph.call_function(torch.add, (node, 0.125)))
    module.recompile()
    return module.forward


def in_python(module, inputs):
    return lambda *args: [result + GAIN for result in module(*args)]


def compiled(function, backend=marked, **options):
    return torch.compile(function, backend=backend, **options)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.ELU(), nn.Linear(8, 2))
        self.scale, self.limits, self.calls = 0.5, {"upper": [1.0, 2.0]}, 0

    def forward(self, x, shift=0.0):
        return (self.layers(x) * self.scale * GAIN + shift).clamp(max=self.limits["upper"][1])


def in_place(net, backend):
    net.compile(backend=backend)
    return net


def hooked(net):
    net.layers[0].register_forward_hook(lambda layer, given, result: result * net.scale)
    return net


WAYS = {
    "module": compiled,
    "in place": in_place,
    "method": lambda net, backend: compiled(net.forward, backend),
    "function": lambda net, backend: compiled(lambda x: net(x), backend, fullgraph=True),
    "torch's own": lambda net, backend: compiled(net.layers, backend),
    "torch's own in place": lambda net, backend: in_place(nn.Sequential(net, nn.Tanh()), backend),
    "a backend in Python": lambda net, backend: compiled(net, in_python),
    "with a hook": lambda net, backend: compiled(hooked(net), backend),
}


def batch(device, number, rows=6):
    return torch.arange(4.0 * rows, device=str(device)).view(rows, 4).mul(number + 1).sin()


def policies(device, body, between=None, way=compiled, backend=marked, calls=30, last=5, **options):
    """``body(world, x)`` is the step, and ``between(world, number)`` comes before each call."""

    def make():
        torch.compiler.reset()
        net = Policy().to(str(device))
        world = types.SimpleNamespace(net=net, policy=way(net, backend), x=wp.zeros(1), calls=0)

        def call(step, number):
            between and between(world, number)
            return step(batch(device, number)), net.calls, world.calls, plain(list(net.buffers()))

        return lambda x: body(world, x), call, world.x

    return twins(make, calls, last=last, **options)


def act(world, x):
    wp.launch(add, 1, [world.x, 1.0])
    with torch.no_grad():
        action = world.policy(x * wp.to_torch(world.x))
    world.calls += 1
    wp.to_torch(world.x).add_(action.sum())
    return action


def falls_back(reason):
    return pytest.warns(graphcap.FallbackWarning, match=rf"{reason}.*test_compiled.py:\d+")


@pytest.mark.parametrize("way", WAYS)
def test_inference_between_kernels(torch, device, way):
    policies(device, act, way=WAYS[way], last=24)


@pytest.mark.parametrize("scope", ["inference_mode", "autocast"])
def test_in_a_scope(torch, device, scope):
    def body(world, x):
        with torch.inference_mode() if scope == "inference_mode" else torch.autocast(x.device.type):
            return world.policy(x).detach().float()

    policies(device, body, last=20)


@pytest.mark.parametrize(("way", "backend"), [("module", "inductor"), ("in place", "aot_eager"), ("function", "eager")])
def test_a_whole_update(torch, device, way, backend):
    def make():
        learner = Learner(device, net=Policy())
        policy = WAYS[way](learner.net, backend)

        def update(x):
            learner.net.train()
            learner.optimiser.zero_grad()
            loss = (policy(x) + policy(x.cos())).square().mean()
            loss.backward()
            learner.optimiser.step()
            return loss.item()

        return learner, update

    learners(make, 30)


def test_the_callers_backward_pass(torch, device):
    def make():
        learner = Learner(device)
        policy = compiled(learner.net, "aot_eager")

        def call(step, number):
            learner.optimiser.zero_grad()
            losses = [step(learner.batch(number + more)) for more in range(2)]
            sum(losses).backward()
            learner.optimiser.step()
            return losses

        learner.call = call
        return learner, lambda x: policy(x.sin().cos().exp().sqrt()).tanh().square().exp().mean()

    learners(make, 30)


def test_inductor_draws_and_writes_its_operands(torch, device):
    @torch.compile
    def advance(state, x):
        state.mul_(0.9).add_(torch.randn_like(state) * x.sum(1).softmax(0))
        return {"state": state, "norm": state.norm()}

    def make():
        state = torch.ones(6, device=str(device))

        def step(x):
            return advance(state, x.sin().cos().exp().sqrt())["norm"] + state.sin().cos().sum()

        return step, lambda step, number: (step(batch(device, number)), state._version), state

    twins(make, 30)


CHANGES = {
    "an attribute": lambda world: setattr(world.net, "scale", 0.75),
    "an item": lambda world: world.net.limits["upper"].__setitem__(1, 0.0),
    "a global": lambda world: set_gain(3.0),
    "a mode": lambda world: world.net.eval(),
    "a layer": lambda world: world.net.layers.append(nn.Tanh()),
    "a weight": lambda world: setattr(world.net.layers[0], "bias", nn.Parameter(world.net.layers[0].bias * 2)),
    "the function": lambda world: setattr(world, "policy", compiled(world.net.layers)),
    "a reset": lambda world: torch.compiler.reset(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(torch, device, change, monkeypatch):
    def between(world, number):
        monkeypatch.setitem(globals(), "GAIN", 2.0) if number == 0 else number == 12 and CHANGES[change](world)

    policies(device, act, between)


def test_a_stance(torch, device):
    def between(world, number):
        torch.compiler.set_stance("force_eager" if 10 <= number < 16 else "default")

    with falls_back("leaves some of Policy to Python"):
        policies(device, act, between)


def test_paths_and_sizes_that_depend_on_data(torch, device):
    def body(world, x):
        with torch.no_grad():
            action = world.policy(x[x[:, 0] < 2.0 if random.random() < 0.5 else x[:, 0] <= x[:, 0].median()])
            return world.policy(x) if random.random() < 0.5 else action

    policies(device, body, calls=60, last=10)


def test_what_it_reads_may_be_written_afterwards(torch, device):
    def way(net, backend):
        net.last = batch(device, 0)
        return compiled(lambda x: net.last + x)

    def body(world, x):
        world.net.last = world.policy(x).sin()
        return world.net.last

    policies(device, body, way=way, last=20)


def counts(net, x):
    net.limits["seen"] = x
    return net(x)


def decides(net, x):
    if x.sum() > 0:
        net.calls += 1
    return net(x)


def decides_in_a_loop(net, x):
    for row in x:
        net.calls += int(row.sum() > 3)
    return net(x)


def picks(net, x):
    return net(x)[net.choice]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counts, "changes an older object"),
        (decides, "graph break"),
        (decides_in_a_loop, "graph break"),
        (picks, "cannot be told what the compiled picks reads"),
    ],
)
def test_python_that_a_replay_could_not_repeat(torch, device, function, reason):
    def body(world, x):
        with torch.no_grad():
            return world.policy(world.net, x) + world.net.calls

    def way(net, backend):
        net.choice = torch.tensor(0)
        return compiled(function)

    with falls_back(reason):
        policies(device, body, way=way, calls=10, bodies=5)


def set_gain(number):
    global GAIN
    GAIN = number


WRITES = {
    "an attribute": lambda net, x: setattr(net, "scale", 0.25),
    "an item": lambda net, x: net.limits["upper"].reverse(),
    "a global": lambda net, x: set_gain(3.0),
    "a mode": lambda net, x: net.eval(),
    "a buffer": lambda net, x: setattr(net.layers[1], "running_mean", x.sum(0).repeat(2)),
}


@pytest.mark.parametrize("write", WRITES)
def test_it_reads_what_the_step_has_written(torch, device, write, monkeypatch):
    def between(world, number):
        monkeypatch.setitem(globals(), "GAIN", 2.0)
        world.net.train().scale, world.net.limits["upper"][:] = 0.5, (0.0, 2.0)

    def body(world, x):
        WRITES[write](world.net, x)
        with torch.no_grad():
            return world.policy(x)

    with falls_back("reads something that the step has changed"):
        policies(device, body, between, calls=12, bodies=5)


def test_a_flag_that_turns_a_side_effect_on(torch, device):
    def way(net, backend):
        net.counts = False
        return compiled(lambda x: counts(net, x) if net.counts else net(x))

    with falls_back("changes an older object"):
        policies(device, act, lambda world, number: setattr(world.net, "counts", 8 <= number < 14), way, calls=24)


def test_a_step_that_keeps_its_python_runs_the_compiled_code(torch, device):
    def body(world, x):
        action = act(world, x)
        for _ in range(8):
            wp.launch(add, 1, [world.x, 1.0])
        keep_python()
        return action

    with pytest.warns(graphcap.FallbackWarning):
        policies(device, body, calls=10, bodies=5)


@pytest.mark.parametrize("scope", ["no_grad", "inference_mode"])
def test_it_first_compiles_in_a_trace(torch, device, scope):
    def way(net, backend):
        net.is_on = False
        return compiled(net), compiled(lambda x: x.sin())

    def body(world, x):
        with getattr(torch, scope)():
            return world.policy[1](world.policy[0](x)) if world.net.is_on else x.cos()

    policies(device, body, lambda world, number: setattr(world.net, "is_on", number > 6), way)


def test_a_followed_step_meets_it_later(torch, device):
    def body(world, x):
        keep_python()
        for _ in range(4):
            wp.launch(add, 1, [world.x, 1.0])
        world.calls += 1
        return world.policy(wp.to_torch(world.x)) if world.calls > 8 else None

    with warnings.catch_warnings(action="ignore", category=graphcap.FallbackWarning):
        stage = policies(device, body, way=lambda net, backend: compiled(lambda x: x.sin()), calls=14, bodies=5)
    assert graphcap.stats(stage).follows >= 4


def test_within_a_function_of_autograd(torch, device):
    def make():
        learner = Learner(device)
        world = types.SimpleNamespace(forward=compiled(lambda x: x.sin()), backward=compiled(lambda x: x * 0.5))
        function = function_of(lambda world, x: world.forward(x), lambda world, gradient: world.backward(gradient))

        def update(x):
            learner.optimiser.zero_grad()
            function.apply(learner.net(x), world).square().mean().backward()
            learner.optimiser.step()

        return learner, update

    learners(make, 30)


@torch.library.custom_op("graphcap_tests::compiled_gain", mutates_args=())
def gain(x: torch.Tensor) -> torch.Tensor:
    out = x.clone()
    wp.launch(add, 1, [wp.from_torch(out.view(-1)), GAIN])
    return out


gain.register_fake(torch.empty_like)


def test_a_custom_op_in_the_graph(torch, device, monkeypatch):
    def way(net, backend):
        return compiled(lambda x: gain(x.sin()).cos(), "aot_eager")

    def between(world, number):
        monkeypatch.setitem(globals(), "GAIN", 2.0 if number < 12 else 3.0)

    def writes(world, x):
        set_gain(5.0)
        return world.policy(x)

    policies(device, act, between, way)
    with falls_back("reads something that the step has changed"):
        policies(device, writes, between, way, calls=10, bodies=5)


def test_the_plan_does_not_keep_its_instance(torch, device):
    class Agent:
        def __init__(self):
            self.policy, self.bias = compiled(self.act), torch.ones(4, device=str(device))

        def act(self, x):
            return x + self.bias

        @graphcap.captured
        def step(self, x):
            return self.policy(x)

    agent = Agent()
    for number in range(8):
        agent.step(batch(device, number))
    assert graphcap.stats(agent.step).replays >= 4
    agent = weakref.ref(agent)
    gc.collect()
    assert agent() is None


def test_a_step_makes_modules_once_the_compiler_tags_each_new_one(device):
    x, net = torch.ones(4, device=str(device)), nn.Sequential(nn.Tanh(), nn.ELU(), nn.Sigmoid())
    torch.compile(lambda x: x.sin(), backend="eager")(x)
    step = graphcap.captured(lambda: net[:2](x))
    for _ in range(10):
        assert torch.equal(step(), net[:2](x))
    assert graphcap.stats(step).replays >= 6


LACKS_AN_INTERNAL = """
import sys
import warnings

import torch

import graphcap

x = torch.ones(3)
plain = graphcap.captured(lambda: x.sin().sum().item())
[plain() for _ in range(8)]
assert "torch._dynamo" not in sys.modules and "triton" not in sys.modules

function = torch.compile(lambda x: x.sin(), backend="eager")
function(x)
del torch._dynamo.eval_frame._debug_get_cache_entry_list
step, plain = graphcap.captured(lambda: function(x)), graphcap.captured(lambda: x.cos().sum().item())
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", graphcap.GraphcapWarning)
    assert all(torch.equal(step(), x.sin()) and plain() for _ in range(8))
assert "it has no torch._dynamo.eval_frame._debug_get_cache_entry_list" in str(caught[0].message)
assert graphcap.stats(step).replays == 0 and graphcap.stats(plain).replays >= 4
"""


def test_a_missing_internal_stops_only_compiled_calls(tmp_path):
    run_python(tmp_path, LACKS_AN_INTERNAL)
