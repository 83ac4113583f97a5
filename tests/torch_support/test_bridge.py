import copy
import gc
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import warp as wp

torch = pytest.importorskip("torch")

from graphcap.torch import TorchArray, WarpBridge, _bridge  # noqa: E402


@wp.struct
class Cloth:
    points: wp.array[wp.vec3]


@dataclass(slots=True)
class State:
    q: wp.array


class Pair(NamedTuple):
    low: wp.array
    count: int


class Sim:
    def __init__(self):
        self.q = wp.zeros(3, dtype=float)
        self.time = 0.5
        self.device = wp.get_device()
        self.config = SimpleNamespace(substeps=4)
        self.state = State(wp.zeros(2, dtype=float))
        self.next_state = State(wp.ones(2, dtype=float))
        self.buffers = [wp.zeros(1, dtype=float), wp.ones(1, dtype=float)]
        self.sensors = {"force": wp.zeros(1, dtype=float), "rate": 50}

    @property
    def tail(self):
        return self.q[1:]

    def swap(self):
        self.state, self.next_state = self.next_state, self.state
        self.buffers.reverse()


@pytest.fixture
def sim(device):
    return Sim()


@pytest.fixture
def bridge(sim):
    return WarpBridge(sim)


def test_arrays_are_cached_views(sim, bridge):
    assert isinstance(bridge.q, TorchArray)
    assert bridge.q is bridge.q
    assert bridge.state.q is bridge.state.q
    assert bridge.struct is sim
    bridge.q[:] = 2.0
    assert sim.q.numpy().tolist() == [2.0] * 3


def test_other_fields_come_back_unchanged(sim, bridge):
    sim.host, sim.names, sim.none = np.zeros(2), ["a"], None
    sim.picked = sim.q[wp.array([0], dtype=int)]
    for name in ("time", "device", "config", "host", "names", "none", "picked"):
        assert getattr(bridge, name) is getattr(sim, name)
    assert bridge.swap == sim.swap
    sim.time = 1.0
    assert bridge.time == 1.0


def test_arrays_at_any_depth_and_through_cycles(sim, bridge):
    sim.a = SimpleNamespace(b=SimpleNamespace(c=[{"d": (State(sim.q),)}]))
    sim.a.b.parent = sim.a
    sim.config.itself = sim.config
    assert bridge.a.b.parent.b.c[0]["d"][0].q.wp_array is sim.q
    assert bridge.config is sim.config


def test_containers(sim, bridge):
    sim.levels, sim.pair = tuple(sim.buffers), Pair(sim.q, 3)
    assert torch.cat(bridge.levels).tolist() == torch.cat(bridge.buffers[:]).tolist() == [0.0, 1.0]
    assert [buffer.wp_array for buffer in bridge.buffers] == sim.buffers
    assert (bridge.pair.low.wp_array, bridge.pair.count) == sim.pair
    assert (list(bridge.sensors), len(bridge.sensors), bridge.sensors.get("rate")) == (["force", "rate"], 2, 50)


def test_fields_that_get_their_arrays_later(sim, bridge):
    sim.cloth, sim.contacts = Cloth(), []
    assert (bridge.cloth.points, bridge.contacts) == (None, [])
    sim.cloth.points = wp.zeros(2, dtype=wp.vec3)
    sim.contacts.append(sim.q)
    assert bridge.cloth.points.shape == (2, 3)
    assert bridge.contacts[0].wp_array is sim.q


def test_rebinding_is_noticed_at_every_level(sim, bridge):
    def read():
        return [t.wp_array for t in (bridge.q, bridge.state.q, bridge.buffers[0], bridge.sensors["force"])]

    read()
    sim.q = sim.state.q = sim.buffers[0] = sim.sensors["force"] = new = wp.ones(5, dtype=float)
    assert read() == [new] * 4
    sim.state = sim.next_state
    assert bridge.state.struct is sim.next_state
    sim.q = None
    assert bridge.q is None
    del sim.q
    assert not hasattr(bridge, "q")


def test_a_replaced_array_is_released(sim, bridge):
    old = weakref.ref(bridge.q.wp_array)
    sim.q = wp.ones(3, dtype=float)
    assert bridge.q.wp_array is sim.q
    gc.collect()
    assert old() is None


def test_hits_call_nothing_but_lookups_even_across_swaps(sim, bridge):
    def step():
        sim.swap()
        bridge.q += bridge.time * bridge.config.substeps
        bridge.state.q += 1
        bridge.buffers[0] += 1

    def note(frame, event, callee):
        if frame.f_code.co_filename == _bridge.__file__ and event in ("call", "c_call"):
            called.add(frame.f_code.co_name if event == "call" else callee.__name__)

    step()
    step()
    called, previous = set(), sys.getprofile()
    sys.setprofile(note)
    try:
        step()
        step()
    finally:
        sys.setprofile(previous)
    own = {"read", "_shown", "__setattr__", "__getitem__", "__setitem__", "_is_write_back"}
    assert called - own == {"getattr", "isinstance", "get"}
    assert (sim.state.q.numpy()[0], sim.next_state.q.numpy()[0]) == (2.0, 3.0)


def test_clear_cache(sim, bridge):
    before, nested = bridge.q, bridge.state.q
    sim.config.gains = sim.q
    bridge.clear_cache()
    assert bridge.q is not before
    assert bridge.state.q is not nested
    assert isinstance(bridge.config.gains, TorchArray)


def test_augmented_assignment_is_in_place(sim, bridge):
    array = sim.q
    bridge.q += 1
    bridge.q[0] *= 5
    bridge.tail -= 3
    bridge.sensors["force"] += 2
    assert sim.q is array
    assert array.numpy().tolist() == [5.0, -2.0, -2.0]
    assert sim.sensors["force"].numpy().tolist() == [2.0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", lambda bridge: bridge.q + 1),
        ("q", lambda bridge: bridge.q[:1]),
        ("q", lambda bridge: bridge.state.q),
        ("q", lambda bridge: bridge.struct.q),
        ("time", lambda bridge: bridge.time),
        ("state", lambda bridge: bridge.next_state),
        ("unknown", lambda bridge: None),
    ],
)
def test_assignment_is_refused(sim, bridge, name, value):
    before = dict(vars(sim))
    with pytest.raises(AttributeError, match=rf"bridge\.{name}\[:\] = value"):
        setattr(bridge, name, value(bridge))
    assert vars(sim) == before


def test_deletion_and_item_assignment_are_refused(bridge):
    with pytest.raises(AttributeError, match="Cannot delete attribute 'q'"):
        del bridge.q
    with pytest.raises(TypeError, match=r"\[0\]\[:\] = value"):
        bridge.buffers[0] = bridge.buffers[1]


def test_dir_repr_and_missing_fields_are_those_of_the_struct(sim, bridge):
    assert bridge.time == 0.5
    assert dir(bridge.state) == ["clear_cache", "q", "struct"]
    assert repr(bridge) == f"WarpBridge({sim!r})"
    for name in ("time", "never_seen"):
        with pytest.raises(AttributeError, match=f"'State' object has no attribute '{name}'"):
            getattr(bridge.state, name)


def test_copying_and_subscripting(sim):
    assert copy.copy(WarpBridge[Sim](sim)).q.wp_array is sim.q


def test_bad_input(sim, bridge):
    with pytest.raises(TypeError, match="use TorchArray"):
        WarpBridge(sim.q)
    with pytest.raises(ValueError, match="nworld"):
        WarpBridge(sim, nworld=-1)
    sim.cloths = wp.zeros(1, dtype=Cloth)
    with pytest.raises(TypeError, match=r"(?s)no dtype.*'cloths' of a Sim"):
        bridge.cloths.sum()


def test_mujoco_warp_model_and_data(device):
    mujoco = pytest.importorskip("mujoco")
    mjw = pytest.importorskip("mujoco_warp")
    host = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><body><freejoint/><geom size=".1" mass="2"/></body></worldbody></mujoco>'
    )
    model, data = WarpBridge(mjw.put_model(host), nworld=4), WarpBridge(mjw.make_data(host, nworld=4), nworld=4)
    assert model.body_mass.tolist() == [[0.0, 2.0]] * 4
    assert model.opt.gravity.shape == (4, 3)
    assert model.jnt_type.shape == (1,)
    assert data.qpos.shape == (4, 7)
    for each in (model, model.opt, data, data.contact, data.efc):
        for name, value in vars(each.struct).items():
            assert isinstance(getattr(each, name), TorchArray) == isinstance(value, wp.array), name
