"""Every call of the real driver fits the installed cuda-bindings. No GPU is needed, and none is touched."""

import contextlib
import ctypes
import inspect
import re
import types
from unittest import mock

import pytest

from graphcap._cuda import driver

bindings = pytest.importorskip("cuda.bindings.driver")


def load_failure():
    """What each function raises on a machine without a driver, once it has accepted its arguments."""
    try:
        bindings.cuDriverGetVersion()
    except (RuntimeError, OSError) as error:
        return type(error)
    return None


def outputs_of(function):
    """The names of what a function returns after its status."""
    lines = re.search(r"Returns\n *-+\n(.*?)(\n *\n|$)", function.__doc__, re.DOTALL)[1].splitlines()
    indent = min(len(line) - len(line.lstrip()) for line in lines)
    return [line.split()[0] for line in lines if line[indent] != " "][1:]


class Bindings:
    """The real types, and functions that check their arguments as the real ones do and return made-up handles."""

    def __init__(self):
        self.calls = {}
        self.kind = bindings.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
        self._failure = load_failure()
        self._argument = ctypes.create_string_buffer(b"abcd")
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._argument))

    def __getattr__(self, name):
        real = getattr(bindings, name)
        if not re.match("cu[A-Z]", name):
            return real

        def function(*args):
            self.calls[re.sub(r"_v\d$", "", name)] = inspect.signature(real).bind(*args).arguments
            if self._failure is not None:
                with pytest.raises(self._failure, match=r"libcuda|nvcuda|driver library|Function .* not found"):
                    real(*args)
            if name == "cuFuncGetParamInfo":  # a kernel has one parameter, of four bytes
                return (bindings.CUresult.CUDA_ERROR_INVALID_VALUE if args[1] else bindings.CUresult.CUDA_SUCCESS), 0, 4
            return (bindings.CUresult.CUDA_SUCCESS, *map(self._made_up, outputs_of(real)))

        return function

    def _made_up(self, output):
        copy, launch = bindings.CUDA_MEMCPY3D(), bindings.CUDA_KERNEL_NODE_PARAMS()
        launch.kernelParams = ctypes.addressof(self._arguments)
        copy.Height = copy.Depth = 1
        copy.srcMemoryType = copy.dstMemoryType = bindings.CUmemorytype.CU_MEMORYTYPE_DEVICE
        return {
            "phStream": bindings.CUstream(1),
            "phGraph": bindings.CUgraph(2),
            "phGraphClone": bindings.CUgraph(10),
            "phNode": bindings.CUgraphNode(11),
            "module": bindings.CUmodule(12),
            "hfunc": bindings.CUfunction(13),
            "phEvent": bindings.CUevent(14),
            "phGraphNode": bindings.CUgraphNode(3),
            "pHandle_out": bindings.CUgraphConditionalHandle(4),
            "graph_out": bindings.CUgraph(5),
            "dependencies_out": [bindings.CUgraphNode(6), bindings.CUgraphNode(7)],
            "nodes": [bindings.CUgraphNode(8)],
            "numNodes": 1,
            "dependencies": [bindings.CUgraphNode(9)],
            "numDependencies": 1,
            "typename": self.kind,
            "nodeParams": copy if "MEMCPY" in self.kind.name else launch,
        }.get(output)


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(driver, "cuda", lambda made=Bindings(): made)  # noqa: B008
    library = mock.Mock()
    library.wp_cuda_graph_create_exec = lambda *args: ctypes.memset(args[-1], 1, 1)
    monkeypatch.setattr(driver, "core", lambda: library)
    monkeypatch.setattr(driver, "native_stream", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(driver.wp, "Stream", lambda device, cuda_stream: types.SimpleNamespace(cuda_stream=cuda_stream))
    return driver.cuda()


def test_every_call_fits(checked):
    real = driver.CudaDriver(types.SimpleNamespace(context=9, context_guard=contextlib.nullcontext()))
    graph, kernel = real.new_graph(), types.SimpleNamespace(function=10, shared_bytes=11, block_dim=12)
    params = real.kernel_params(kernel, 4096)
    assert (int(params.func), params.sharedMemBytes, params.blockDimX, params.kernelParams) == (10, 11, 12, 4096)
    node = real.add_kernel(graph, [], params)
    assert int(real.add_kernel(graph, [node, node], params)) == 3
    assert list(map(bytes, real.copy_of_params(node)[1])) == [b"abcd"]

    # The body's handle lies behind a pointer that only the driver fills in, so it is not read.
    conditional, body = real.add_conditional(graph, node, real.new_condition(graph), True)
    given = checked.calls["cuGraphAddNode"]
    assert (int(conditional), type(body), given["numDependencies"]) == (3, bindings.CUgraph, 1)
    assert (int(given["nodeParams"].conditional.handle), int(given["nodeParams"].conditional.ctx)) == (4, 9)

    streams = []
    assert list(map(int, real.add_work(graph, [node, node], streams.append))) == [6, 7]
    assert (streams, checked.calls["cuStreamUpdateCaptureDependencies"]["numDependencies"]) == ([1], 2)
    assert list(map(int, real.add_work(graph, [node], streams.append, in_body=True))) == [3]
    assert int(real.frontier(1)[0]) == 5
    assert int(real.add_graph(graph, [node], graph)) == 3
    checked.kind = bindings.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY
    assert int(real.add_graph(graph, [node], graph)) == 3
    assert real.is_self_contained(graph)
    assert real.take_copy(graph, node) == (0, 0, 0)
    assert list(map(int, real.dependencies_of(node))) == [9]
    real.add_edges(graph, [(node, node)])
    real.move_upload(node, lambda data: 4096)
    assert checked.calls["cuGraphMemcpyNodeSetParams"]["nodeParams"].srcHost == 4096

    copy, find = real.clone(graph)
    real.remove_node(copy, find(node))
    assert (int(copy), int(checked.calls["cuGraphDestroyNode"]["hNode"])) == (10, 11)
    assert int(real.load(b"binary", "fused")) == 13
    real.order(1, 2)
    assert (checked.calls["cuEventRecord"]["hStream"], checked.calls["cuStreamWaitEvent"]["hStream"]) == (1, 2)

    assert not real.updater(real.instantiate(graph, None), node, params)()[0]
    assert real.capture(lambda: "result", real.new_stream())[0] == "result"
    with pytest.raises(ZeroDivisionError):
        real.capture(lambda: 1 / 0, real.new_stream())

    named = {re.sub(r"_v\d$", "", name) for name in re.findall(r"\bcu[A-Z]\w+", inspect.getsource(driver))}
    assert checked.calls.keys() == named
