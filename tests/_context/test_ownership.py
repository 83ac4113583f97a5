"""``obj.step = captured(obj.step)`` serves the object that holds it, or says that it cannot."""

import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
from support import bump, repeat, value, zeros

from graphcap import SharedStageError, bounded_loop, captured, stats
from graphcap._context import ownership

CLONES = [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


class Sim:
    def __init__(self, gain=1.0):
        self.gain, self.steps = gain, 0

    def step(self, x):
        self.steps += 1
        bump(x, self.gain)

    def frame(self, x):
        self.step(x)


class Doubled(Sim):
    def step(self, x):
        bump(x, 2 * self.gain)


def with_a_stage(name="step"):
    sim = Sim()
    setattr(sim, name, captured(sim.step))
    return sim


def restore(clone, saved, into):
    """As Stable-Baselines3 does, this saves each attribute on its own."""
    vars(into).update({name: clone(attribute) for name, attribute in vars(saved).items()})
    return into


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("name", ["step", "fast_step"])
def test_a_stage_that_is_restored_into_another_object_serves_that_one(device, clone, name):
    first, x = with_a_stage(name), zeros()
    second = restore(clone, restore(clone, first, Sim()), Sim())
    second.gain = 10.0
    repeat(getattr(second, name), 5, x)
    assert (value(x), second.steps, first.steps, stats(getattr(second, name)).replays) == (50, 5, 0, 3)


@pytest.mark.parametrize("clone", CLONES)
def test_all_attributes_may_be_saved_together(device, clone):
    second, x = Sim(), zeros()
    vars(second).update(clone(vars(with_a_stage())))
    repeat(second.step, 4, x)
    assert (second.steps, stats(second.step).replays) == (4, 2)


@pytest.mark.parametrize("clone", CLONES)
def test_a_subclass_gets_its_own_method(device, clone):
    second, x = restore(clone, with_a_stage(), Doubled()), zeros()
    repeat(second.step, 4, x)
    assert (value(x), stats(second.step).replays) == (8, 2)


@pytest.mark.parametrize("clone", CLONES)
def test_a_whole_object_keeps_its_stage(device, clone):
    first, x = with_a_stage(), zeros()
    second = clone(first)
    repeat(second.step, 4, x)
    assert (second.steps, first.steps, stats(second.step).replays) == (4, 0, 2)


@pytest.mark.parametrize("clone", CLONES)
def test_a_stage_on_its_own_takes_its_object_along_as_a_method_does(device, clone):
    task, x = SimpleNamespace(step=clone(with_a_stage().step)), zeros()
    repeat(task.step, 4, x)
    assert (task.step.__self__.steps, stats(task.step).replays) == (4, 2)


def test_a_stage_may_move_while_an_outer_one_is_traced(device):
    second, x = restore(CLONES[1], with_a_stage(), Sim()), zeros()
    frame = captured(second.frame, warmup=0)
    with pytest.warns(match="has moved to another object"):
        frame(x)
    repeat(frame, 5, x)
    assert (value(x), second.steps) == (6, 6)


def test_a_stage_replays_within_another(device):
    sim, x = with_a_stage(), zeros()
    frame = captured(sim.frame, warmup=0)
    repeat(frame, 6, x)
    assert (value(x), sim.steps, stats(frame).replays) == (6, 6, 5)


def test_a_loop_that_is_restored_into_another_object_serves_that_one(device):
    first = Sim()
    first.step = bounded_loop(3)(first.step)
    second = restore(CLONES[1], first, Sim())
    second.step(zeros())
    assert (second.steps, first.steps) == (3, 0)


@pytest.mark.parametrize("calls", [0, 5])
def test_a_shallow_copy_is_refused_before_any_work(device, calls):
    first, x = with_a_stage(), zeros()
    for _ in range(calls):
        first.step(x)
    second = copy.copy(first)
    with pytest.raises(SharedStageError, match=r"2 Sim objects share .* Sim.step = graphcap.captured\(Sim.step\)"):
        second.step(x)
    assert (value(x), first.steps, second.steps) == (calls, calls, calls)
    del second.step
    second.step(x), first.step(x)
    assert (first.steps, second.steps) == (calls + 1, calls + 1)


def test_a_dead_copy_and_a_delegate_do_no_harm(device):
    sim, x = with_a_stage(), zeros()
    gc.disable()
    try:
        dead = copy.copy(sim)
        dead.cycle, delegate, saved = dead, SimpleNamespace(step=sim.step), dict(vars(sim))
        del dead
        repeat(delegate.step, 4, x)
    finally:
        gc.enable()
    assert (sim.steps, stats(saved["step"]).replays) == (4, 2)


@pytest.mark.parametrize("cls", [Sim, Doubled])
def test_objects_with_one_dict_between_them_are_one_holder(device, cls):
    sim, view, x = with_a_stage(), cls(), zeros()
    view.__dict__ = vars(sim)
    repeat(view.step, 4, x)
    assert (value(x), sim.steps, stats(sim.step).replays) == (4, 4, 2)


def test_ordinary_calls_search_nothing_and_others_only_so_often(device, monkeypatch):
    searches, search = [], ownership._holders
    monkeypatch.setattr(ownership, "_holders", lambda *args: searches.append(1) or search(*args)[:1])
    sim, x, kept = with_a_stage(), zeros(), []
    for _ in range(10):
        sim.step(x)
    assert not searches
    monkeypatch.setattr(ownership, "_MOST_SEARCHES", 3)
    for _ in range(10):
        kept.append(sim.step)
        sim.step(x)
    assert (len(searches), sim.steps) == (2, 20)


@pytest.mark.parametrize("clone", [copy.copy, *CLONES, lambda sim: restore(CLONES[1], sim, type(sim)())])
def test_a_decorated_class_survives_every_kind_of_copy(device, clone, monkeypatch):
    monkeypatch.setattr(Sim, "step", captured(Sim.step))
    first, x = Sim(), zeros()
    repeat(first.step, 4, x)
    second = clone(first)
    repeat(second.step, 4, x)
    assert (first.steps, second.steps, stats(second.step).replays) == (4, 8, 2)


def test_a_stage_that_version_0_1_pickled_has_its_options():
    """This is ``captured(len, warmup=2, trust=[abs])``."""
    stage = pickle.loads(
        b"cgraphcap._stage.decorator\n_wrap\n(c__builtin__\nlen\ncgraphcap._context.options\nOptions\n"
        b"(NI2\nI01\nNVauto\nI8\nI00\n(tI00\nVfresh\nNVauto\n(c__builtin__\nabs\ntt\x81tR."
    )
    options = stage._self_again[1]
    assert (options.warmup, options.trust, options.host, options.fuse) == (2, (abs,), (), True)
