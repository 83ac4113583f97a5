import importlib
import math
import os
import sys
from pathlib import Path

import pytest
import warp as wp
from hypothesis import HealthCheck, settings
from stand_in_driver import StandInDriver
from support import latest_twin

from graphcap._cuda.driver import driver_for, drivers
from graphcap._ir.listener import active
from graphcap._trace.record.recorder import claim
from graphcap._warp.runtime import any_warp_capture, core, runtime

wp.config.log_level = wp.LOG_WARNING
settings.register_profile(
    "graphcap", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("graphcap")


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="build the CPU's graphs as CUDA's, on a stand-in driver")
    parser.addoption("--tier-2", action="store_true", help="move each graph of torch's to tier 2 at once")
    parser.addoption("--tight", action="store_true", help="treat small tensors as large ones, whose memory is reused")
    parser.addoption("--check-bounds", action="store_true", help="crash where a Warp kernel indexes past an array")


def pytest_configure(config):
    if config.getoption("check_bounds"):
        wp.config.mode = "debug"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name != "real")  # they compile for minutes, so they start first
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "cuda" in item.fixturenames or parameters.get("device") == "cuda:0":
            item.add_marker("gpu")


def use_stand_in(monkeypatch):
    monkeypatch.setitem(drivers, "cpu", StandInDriver())


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request, monkeypatch):
    """Each device in turn, as Warp's default device."""
    if request.param != "cpu" and not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    if request.config.getoption("stand_in"):
        use_stand_in(monkeypatch)
    with wp.ScopedDevice(request.param) as device:
        yield device


@pytest.fixture
def driver(device, monkeypatch):
    """The driver that builds the device's graphs: CUDA's, or for the CPU the stand-in."""
    use_stand_in(monkeypatch)
    return driver_for(device)


@pytest.fixture
def torch(device, monkeypatch):
    """Torch, on each device in turn."""
    module = pytest.importorskip("torch")
    if device.is_cpu:
        importlib.import_module("stand_in_capturer").register(monkeypatch.setitem, monkeypatch.setattr)
    return module


@pytest.fixture
def launches(torch, monkeypatch):
    """Lists each launch of a graph of torch calls, also of one that is given up later."""
    graph, seen = importlib.import_module("graphcap._torch.captured_graph").CapturedGraph, []
    launched = graph.launched
    monkeypatch.setattr(graph, "launched", lambda self, *args: (seen.append(self.facts), launched(self, *args))[1])
    return seen


@pytest.fixture
def cuda():
    if not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice("cuda:0") as device:
        yield device


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """Or a busy GPU would change the modes that tests expect, here and in the processes that they start."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "startup"), prepend=os.pathsep)
    monkeypatch.setattr("graphcap._plan.capture.is_timed", lambda device: False)


@pytest.fixture
def tight(monkeypatch):
    """Has graphs treat small tensors as they do large ones: none that is dead is kept, and spent chains make way."""
    pytest.importorskip("torch")
    monkeypatch.setattr("graphcap._torch.watchers._SMALL", 0)
    monkeypatch.setattr("graphcap._torch.training.segments.LARGE_CHAIN", 0)


@pytest.fixture
def tier_1(monkeypatch):
    """Keeps each graph of torch's in tier 1, for a test that counts the launches of one and the same graph."""
    pytest.importorskip("torch")
    monkeypatch.setattr("graphcap._torch.promotion.HOT", math.inf)


@pytest.fixture
def tier_2(monkeypatch):
    """Has each graph of torch's move to tier 2 after its second launch, on the CPU too."""
    pytest.importorskip("torch")
    monkeypatch.setattr("stand_in_capturer.StandInCapturer.has_tier_2", True)
    monkeypatch.setattr("graphcap._torch.promotion.HOT", 1)
    monkeypatch.setattr("graphcap._torch.promotion.FEWEST_CALLS", 0)


@pytest.fixture(autouse=True)
def nothing_left_open(request):
    if request.config.getoption("tier_2"):
        request.getfixturevalue("tier_2")
    if request.config.getoption("tight"):
        request.getfixturevalue("tight")
    yield
    latest_twin.clear()
    assert active.listener is None
    assert not claim
    assert not any_warp_capture()
    assert runtime().core is core()
    if (torch := sys.modules.get("torch")) is not None:
        assert not torch._C._len_torch_dispatch_stack()
        assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
