import pytest
import warp as wp
from hypothesis import HealthCheck, settings

from graphcap._backend.holes import Holes
from graphcap._backend.listener import slot
from graphcap._backend.ops import issue_all
from graphcap._backend.runtime import any_warp_capture, core, runtime
from graphcap._graphs import follow
from graphcap._observe.recorder import claim

wp.config.log_level = wp.LOG_WARNING
settings.register_profile(
    "graphcap", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("graphcap")


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    """Each device in turn, as Warp's default device."""
    if request.param != "cpu" and not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice(request.param) as device:
        yield device


@pytest.fixture
def cuda():
    if not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice("cuda:0") as device:
        yield device


class InterpretedGraph:
    """A graph that can be patched, for the CPU: it runs its own copy of each op's operands."""

    executable = None

    def __init__(self, device, steps, stream):
        self.patches = []
        self.open = []
        self.nodes = self._nodes(steps)
        self.fill = Holes(self.open).fill

    def _nodes(self, steps):
        nodes = []
        for step in steps:
            node = {"op": step.ops[0]}
            self.patches.append(lambda _, op, node=node: node.update(op=op))
            if node["op"].holes:
                self._open(node)
            node["bodies"] = [self._nodes(body) for body in step.bodies]
            nodes.append(node)
        return nodes

    def _open(self, node):
        op, data = node["op"], bytearray(node["op"].data)
        self.open.append((op, memoryview(data), lambda: [node.update(op=op._replace(data=bytes(data)))]))

    def _ops(self, nodes):
        return tuple(node["op"]._replace(bodies=tuple(map(self._ops, node["bodies"]))) for node in nodes)

    def launch(self, stream):
        issue_all(self._ops(self.nodes), stream)


@pytest.fixture
def following(device, monkeypatch):
    """Each device with follow mode. On the CPU an interpreter stands in for CUDA's patching."""
    if device.is_cpu:
        monkeypatch.setattr(follow, "builder_for", lambda device: InterpretedGraph)
        monkeypatch.setattr(follow, "_STEADY_LAUNCHES", 10**9)  # timing layouts needs CUDA events
    return device


@pytest.fixture(autouse=True)
def nothing_left_open():
    yield
    assert slot.listener is None
    assert not claim.locked()
    assert not any_warp_capture()
    assert runtime().core is core()
