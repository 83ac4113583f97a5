"""A stage keeps alive neither an instance nor memory that the program has let go of, and keeps all else."""

import copy
import gc
import importlib
import types
import weakref

import pytest
import warp as wp
from support import assert_modes, bump, has_graphs, keep_python, repeat, run_python, value, zeros

from graphcap import captured, stats
from graphcap._cpython.weak import private

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]

LARGE = 1 << 17


class Sim:
    def __init__(self, size=1):
        self.x = zeros(size)

    @captured
    def step(self):
        bump(self.x)

    @captured
    def other(self):
        bump(self.x)
        value(self.x)

    @captured
    def with_a_cause(self):
        bump(self.x)
        keep_python()


def point_back(sim):
    sim.x.owner = sim


def through_a_method(sim):
    sim.x.callbacks = [{"on_reset": sim.step}]


def through_a_view(sim):
    sim.x.owner = sim
    sim.x = sim.x[:1]


def with_a_stage_of_its_own(sim):
    sim.x.owner, sim.own = sim, captured(lambda: bump(sim.x))
    repeat(sim.own, 3)


@pytest.mark.parametrize("tie", [point_back, through_a_method, through_a_view, with_a_stage_of_its_own])
def test_an_array_that_leads_to_its_instance_does_not_keep_it(tie):
    sim = Sim()
    tie(sim)
    names = set(vars(sim))
    for _ in range(4):
        sim.step(), sim.other(), sim.with_a_cause()
        gc.collect()
    assert_modes(sim.step, eager=1, captures=1, replays=2)
    assert_modes(sim.other, eager=1, captures=1, replays=2)
    assert set(vars(sim)) == set(vars(copy.copy(sim))) == names
    sim = weakref.ref(sim)
    gc.collect()
    assert sim() is None


def test_an_instance_that_only_its_array_holds_keeps_its_graph():
    x = (sim := Sim()).x
    point_back(sim)
    repeat(sim.step, 3)
    del sim
    gc.collect()
    x.owner.step()
    assert_modes(x.owner.step, eager=1, captures=1, replays=2)
    assert value(x) == 4


@pytest.mark.parametrize("name", ["step", "other", "with_a_cause"])
@pytest.mark.parametrize("is_a_view", [False, True])
def test_a_dropped_array_is_freed(name, is_a_view):
    sim = Sim(LARGE)
    old, sim.x = weakref.ref(sim.x), sim.x[1:] if is_a_view else sim.x
    repeat(getattr(sim, name), 4)
    assert stats(getattr(sim, name)).replays == (0 if name == "with_a_cause" else 2)
    sim.x = zeros(LARGE)
    gc.collect()
    assert old() is None
    repeat(getattr(sim, name), 3)
    assert value(sim.x) == 3


def test_rebinding_a_large_array_again_and_again_needs_no_collection():
    sim, olds = Sim(), []
    for _ in range(4):
        sim.x = zeros(5 << 20)
        olds.append(weakref.ref(sim.x))
        repeat(sim.step, 3)
        assert value(sim.x) == 3
    assert stats(sim.step).replays == 7
    assert [old() is None for old in olds] == [True, True, True, False]


def test_a_view_that_is_made_for_each_call_keeps_its_graph():
    x, step = zeros(2 * LARGE), captured(bump)
    for _ in range(5):
        step(x[:LARGE])
        gc.collect()
    assert_modes(step, eager=1, captures=1, replays=3)


def test_an_array_that_another_plan_hands_out_keeps_its_graph():
    make, use = captured(lambda: zeros(LARGE), outputs="reuse"), captured(bump)
    for _ in range(6):
        use(make())
        gc.collect()
    assert_modes(use, eager=1, captures=1, replays=4)


def test_a_dropped_mesh_is_freed():
    def mesh():
        return wp.Mesh(wp.array([(0, 0, 0), (1, 0, 0), (0, 1, 0)], wp.vec3), wp.array([0, 1, 2], int))

    scene = types.SimpleNamespace(mesh=mesh(), x=zeros())
    step = captured(lambda: bump(scene.x, float(scene.mesh.points.shape[0])))
    repeat(step, 3)
    assert_modes(step, eager=1, captures=1, replays=1)
    old, scene.mesh = weakref.ref(scene.mesh), None
    gc.collect()
    assert old() is None


def test_an_alias_of_a_tensor_keeps_its_graph_until_the_tensor_is_dropped(torch, device):
    tensors, step = [torch.zeros(LARGE, device=str(device))], captured(bump)
    for _ in range(5):
        step(wp.from_torch(tensors[0].detach()))
        gc.collect()
    assert_modes(step, eager=1, captures=1, replays=3)
    tensors[0] = torch.zeros(LARGE, device=str(device))
    step(wp.from_torch(tensors[0])), step(wp.from_torch(tensors[0]))
    old = weakref.ref(tensors.pop())
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("use", ["view", "backward inside", "backward outside"])
def test_weights_that_have_moved_are_freed(torch, device, use):
    net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256)).to(str(device))
    net.requires_grad_(use != "view")
    x = torch.ones(4, 256, device=str(device))

    @captured
    def step():
        loss = (net(x) @ net[0].weight.t()).sum()
        return loss.backward() if use == "backward inside" else loss

    def calls():
        for _ in range(10):
            net.zero_grad()
            step().backward() if use == "backward outside" else step()
        return [weight.grad.clone() for weight in net.parameters() if weight.grad is not None]

    before = calls()
    assert has_graphs(step)
    old = torch.multiprocessing.reductions.StorageWeakRef(net[0].weight.untyped_storage())
    net.double()
    gc.collect()
    assert old.expired()
    net.float()
    assert all(map(torch.equal, calls(), before))
    assert has_graphs(step)
    assert stats(step).captures == 1


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_function_that_puts_the_instance_on_its_context_does_not_keep_it(torch, device, where):
    class Learner:
        def __init__(self):
            self.weight = torch.ones(4, device=str(device), requires_grad=True)

        @captured
        def step(self):
            loss = Double.apply(self.weight.sin(), self).cos().sum()
            return loss.backward() if where == "inside" else loss

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, owner):
            ctx.owner = owner
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad, None

    learner = Learner()
    for _ in range(12):
        learner.step() if where == "inside" else learner.step().backward()
    assert stats(learner.step).replays >= 8
    learner = weakref.ref(learner)
    gc.collect()
    assert learner() is None


def test_a_collection_while_torch_is_being_imported(tmp_path):
    pytest.importorskip("torch")
    program = """
        import gc, sys, warp as wp, graphcap

        class Collecting:
            def find_spec(self, name, *_):
                if name.startswith("torch.autograd") or name in ("torch._C", "torch.cuda"):
                    gc.collect()

        x = wp.zeros(1)
        step = graphcap.captured(lambda: x.fill_(1.0))
        step(), step(), step()
        sys.unraisablehook = lambda report: print("raised", report.exc_value)
        sys.meta_path.insert(0, Collecting())
        import torch
        step()
        print("replays", graphcap.stats(step).replays)
    """
    output = run_python(tmp_path, program)
    assert "raised" not in output
    assert "replays 2" in output


def test_a_step_may_drop_what_graphcap_refers_to_weakly(torch, device, monkeypatch):
    x, tensors = torch.ones(4, device=str(device)), importlib.import_module("graphcap._torch.tensors")
    seen, facts_of = private(weakref.WeakValueDictionary()), tensors.facts_of_a_result
    monkeypatch.setattr(tensors, "facts_of_a_result", lambda tensor: facts_of(seen.setdefault(id(tensor), tensor)))

    @captured
    def step():
        y = x * 2
        y = y + 1
        return y.sum().item()

    assert repeat(step, 5) == [12] * 5
    assert stats(step).replays == 3
