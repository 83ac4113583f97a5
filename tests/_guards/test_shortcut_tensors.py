"""A guard's shortcut vouches for which tensors a step reaches, and still sees all that may change inside them."""

import collections
import types

import pytest
from support import has_graphs, twins

from graphcap._cpython import objects
from graphcap._guards import shortcut

pytestmark = pytest.mark.skipif(not objects.HAS_VERSIONS, reason="dicts have no version number in this Python")

PARTS, CHANGE_AT = 16, 12


@pytest.fixture
def full_runs(monkeypatch):
    """Lists the calls of a full guard behind a shortcut."""
    seen, interpret = [], shortcut.interpret_checks
    monkeypatch.setattr(shortcut, "_RUNS_BEFORE_COMPILING", 1000)
    monkeypatch.setattr(shortcut, "interpret_checks", lambda *args: (seen.append(None), interpret(*args))[1])
    return seen


def world_of(torch, device):
    parts = [torch.full((2, 2), at + 1.0, device=str(device)).triu() for at in range(PARTS)]
    gains = collections.defaultdict(dict, {part: {"gain": 0.5} for part in parts})
    world = types.SimpleNamespace(parts=parts, gains=gains, table=collections.OrderedDict(offset=1.0), given=None)
    world.total = torch.zeros(2, 2, device=str(device))
    parts[3].scale = world.table.scale = 2.0
    return world


def compare(torch, device, change):
    def make():
        world = world_of(torch, device)

        def step(given):
            facts = [given is world.total]
            for part in world.parts:
                world.total.add_(part.detach().mul(world.gains[part]["gain"]))
                facts.append((part.stride(), part.dtype, part.requires_grad, part is world.parts[0]))
            return given * world.parts[3].scale * world.table.scale + world.table["offset"], facts

        def call(step, number):
            if number == CHANGE_AT:
                change(torch, world)
            return step(torch.ones_like(world.total) if world.given is None else world.given)

        return step, call, world.total

    stage = twins(make, 40, last=10)
    assert has_graphs(stage)


def test_tensors_that_stay_need_no_full_guard(torch, device, full_runs):
    compare(torch, device, lambda *_: None)
    assert len(full_runs) == 1


def replace(world, at, part):
    world.parts[at], world.gains[part] = part, {"gain": 0.25}


CHANGES = {
    "another tensor": lambda torch, world: replace(world, 5, world.parts[5] + 1),
    "one tensor twice": lambda torch, world: world.parts.__setitem__(5, world.parts[0]),
    "an older tensor as the argument": lambda torch, world: setattr(world, "given", world.total),
    "strides": lambda torch, world: world.parts[-1].t_(),
    "dtype": lambda torch, world: setattr(world.parts[5], "data", world.parts[5].half()),
    "requires_grad": lambda torch, world: world.parts[5].requires_grad_(),
    "memory": lambda torch, world: setattr(world.parts[5], "data", world.parts[5] + 1),
    "swapped": lambda torch, world: torch.utils.swap_tensors(world.parts[5], world.parts[6].t().clone()),
    "attribute": lambda torch, world: setattr(world.parts[3], "scale", 3.0),
    "all attributes": lambda torch, world: setattr(world.parts[3], "__dict__", {"scale": 3.0}),
    "shadowed method": lambda torch, world: setattr(world.parts[5], "detach", world.parts[6].detach),
    "entry under a tensor": lambda torch, world: world.gains.__setitem__(world.parts[5], {"gain": 2.0}),
    "item of that entry": lambda torch, world: world.gains[world.parts[5]].update(gain=2.0),
    "attribute of an ordered dict": lambda torch, world: setattr(world.table, "scale", 3.0),
}


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(torch, device, full_runs, name):
    compare(torch, device, CHANGES[name])
    assert full_runs


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
def test_an_argument_that_turns_out_to_be_an_older_tensor(torch, device, full_runs):
    def make():
        world = world_of(torch, device)

        def step(given):
            given.scale = 5.0
            return sum(part.mul(world.gains[part]["gain"]) for part in world.parts) * world.parts[3].scale

        def call(step, number):
            result = step(world.parts[3] if number == CHANGE_AT else torch.ones_like(world.total))
            return result, world.parts[3].scale

        return step, call, ()

    assert has_graphs(twins(make, 40, last=10))
    assert 1 < len(full_runs) < 10
