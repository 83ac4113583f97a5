"""CUDA graphs, built node by node from ops, so that no capture is open while the user's Python runs."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphcap._backend import driver
from graphcap._backend.device_kernels import decide_op, moves_op
from graphcap._backend.driver import call, cuda
from graphcap._backend.holes import Holes, OpenNode
from graphcap._backend.kernels import Kernel
from graphcap._backend.ops import Copy, Fill, If, Op, Site, While
from graphcap._backend.runtime import Device, check, core, native_stream
from graphcap.errors import CaptureError


class Step(NamedTuple):
    """One node of a planned graph."""

    ops: tuple[Op, ...]
    """One op, or several fills and copies that share the node."""
    after: tuple[int, ...]
    """The earlier steps that it waits for."""
    bodies: tuple[tuple["Step", ...], ...] = ()


class Recorded(Site):
    """An op that brings its nodes with it, in a small graph of their own."""

    patchable = False

    def add_nodes(self, graph: Any, after: list[Any]) -> list[Any]:
        raise NotImplementedError


Patch = Callable[[Any, Op], None]


class _KernelNode:
    """A kernel node, with the buffer that its parameters point into."""

    __slots__ = ("_bounds", "_buffer", "_params", "_pointers", "_set", "_site", "_view", "node")

    def __init__(self, graph: Any, after: list[Any], op: Op) -> None:
        site = op.site
        assert isinstance(site, Kernel)
        self._site = site
        self._buffer = ctypes.create_string_buffer(op.data, len(op.data))
        self._view = memoryview(self._buffer).cast("B")
        self._pointers = site.pointers(self._buffer)
        self._set = cuda().cuGraphExecKernelNodeSetParams
        self._params = params = cuda().CUDA_KERNEL_NODE_PARAMS()
        params.func = site.function
        params.blockDimX, params.blockDimY, params.blockDimZ = site.block_dim, 1, 1
        params.sharedMemBytes = site.shared_bytes
        params.kernelParams = ctypes.addressof(self._pointers)
        self._resize(op.data)
        self.node = call("cuGraphAddKernelNode", graph, after or None, len(after), params)

    def _resize(self, data: bytes) -> None:
        self._bounds = data[: self._site.bounds_size]
        self._params.gridDimX, self._params.gridDimY, self._params.gridDimZ = self._site.grid(data)

    def opened(self, executable: Any, op: Op) -> OpenNode:
        return op, self._view, functools.partial(self._set, executable, self.node, self._params)

    def patch(self, executable: Any, op: Op) -> None:
        self._view[:] = data = op[1]
        if not data.startswith(self._bounds):
            self._resize(data)
        (status,) = self._set(executable, self.node, self._params)
        if status:
            raise CaptureError(f"patching {self._site.name} failed: {status.name}")


class _Builder:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.patches: list[Patch | None] = []
        """For each step, each conditional followed by its bodies: how to give it another op's operands."""
        self.with_holes: list[tuple[_KernelNode, Op]] = []

    def add(self, graph: Any, steps: Sequence[Step], start: list[Any]) -> list[Any]:
        """Add steps after the nodes ``start``, and return the nodes that nothing waits for yet."""
        ends: list[list[Any]] = []
        for step in steps:
            after = [node for index in step.after for node in ends[index]] if step.after else start
            ends.append(self._add_step(graph, step, _distinct(after)))
        awaited = {index for step in steps for index in step.after}
        return _distinct([node for i, nodes in enumerate(ends) if i not in awaited for node in nodes]) or start

    def _add_step(self, graph: Any, step: Step, after: list[Any]) -> list[Any]:
        op = step.ops[0]
        site = op.site
        if isinstance(site, Kernel):
            node = _KernelNode(graph, after, op)
            self.patches.append(node.patch)
            if op.holes:
                self.with_holes.append((node, op))
            return [node.node]
        if isinstance(site, Fill | Copy):
            node = _KernelNode(graph, after, moves_op(step.ops))
            self.patches.append(lambda executable, new: node.patch(executable, moves_op([new])))
            return [node.node]
        if isinstance(site, If | While):
            return self._add_conditional(graph, step, after)
        self.patches.append(None)
        if isinstance(site, Recorded):
            return site.add_nodes(graph, after)
        frontier: list[Any] = []
        with driver.capture_into(self.device, graph, after, frontier) as stream, native_stream(self.device, stream):
            site.issue(op, stream)
        return frontier

    def _add_conditional(self, graph: Any, step: Step, after: list[Any]) -> list[Any]:
        op = step.ops[0]
        repeats = isinstance(op.site, While)
        context = cuda().CUcontext(self.device.context)
        handles = [
            call("cuGraphConditionalHandleCreate", graph, context, 0, 0) if body or repeats else None
            for body in step.bodies
        ]
        values = [None if handle is None else int(handle) for handle in handles]
        deciders = [_KernelNode(graph, after, decide_op(op, False, *values))]

        def patch(executable: Any, new: Op) -> None:
            for again, decider in enumerate(deciders):
                decider.patch(executable, decide_op(new, bool(again), *values))

        self.patches.append(patch)
        last = [deciders[0].node]
        for handle, body in zip(handles, step.bodies, strict=True):
            if handle is None:
                continue
            kinds = cuda().CUgraphConditionalNodeType
            params = cuda().CUgraphNodeParams()
            params.type = cuda().CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
            params.conditional.handle, params.conditional.ctx, params.conditional.size = handle, context, 1
            params.conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if repeats else kinds.CU_GRAPH_COND_TYPE_IF
            last = [call("cuGraphAddNode", graph, last, None, 1, params)]
            inner = params.conditional.phGraph_out[0]
            ends = self.add(inner, body, [])
            if repeats:
                deciders.append(_KernelNode(inner, ends, decide_op(op, True, *values)))
        return last


def _distinct(nodes: list[Any]) -> list[Any]:
    return list({int(node): node for node in nodes}.values()) if len(nodes) > 1 else nodes


class CudaGraph:
    """An instantiated graph. Warp destroys it, because Warp knows to wait while a capture is open."""

    def __init__(self, device: Device, steps: Sequence[Step], stream: int | None) -> None:
        self._core, self._context = core(), device.context
        self._graph = self._handle = None
        self._steps = steps  # their sites keep the compiled kernels loaded
        self._launch = core().wp_cuda_graph_launch
        builder = _Builder(device)
        with device.context_guard:
            graph = call("cuGraphCreate", 0)
            self._graph = int(graph)
            builder.add(graph, steps, [])
            handle = ctypes.c_void_p()
            created = core().wp_cuda_graph_create_exec(device.context, stream, self._graph, ctypes.byref(handle))
            check(created, "instantiating a graph")
        self._handle = handle
        self.executable = cuda().CUgraphExec(handle.value)
        self.patches = builder.patches
        self.fill = Holes([node.opened(self.executable, op) for node, op in builder.with_holes]).fill

    def launch(self, stream: int | None) -> None:
        if not self._launch(self._handle, stream):
            check(False, "launching a graph")

    def node_types(self) -> list[str]:
        return [kind for _, kind in driver.nodes_of(self._graph)]

    def __del__(self) -> None:
        if self._handle is not None:
            self._core.wp_cuda_graph_exec_destroy(self._context, self._handle)
        if self._graph is not None:
            self._core.wp_cuda_graph_destroy(self._context, self._graph)


def append_to_capture(device: Device, stream: int, steps: Sequence[Step]) -> None:
    """Add steps to whatever graph a stream is capturing into."""
    with device.context_guard, driver.relaxed():
        graph, frontier = driver.capture_frontier(stream)
        driver.set_capture_frontier(stream, _Builder(device).add(graph, steps, frontier))


def fill_user_graph(user_graph: Any, steps: Sequence[Step]) -> None:
    """Give an empty ``wp.Graph`` the nodes of these steps."""
    with user_graph.device.context_guard:
        graph = call("cuGraphCreate", 0)
        user_graph.graph = ctypes.c_void_p(int(graph))
        _Builder(user_graph.device).add(graph, steps, [])
