"""CUDA graphs, built node by node from ops, so that no capture is open while the user's Python runs."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence

import warp as wp

from graphcap._cuda.driver import driver_of
from graphcap._cuda.exclusive import exclusively
from graphcap._cuda.interface import Driver, Handle
from graphcap._cuda.spatial import GridBuild
from graphcap._ir.footprints import Footprint
from graphcap._ir.ops import Node, Op, Patch, Primitive, flatten
from graphcap._warp.ops.basic import Captured, Conditional, Copy, Fill, Native, While
from graphcap._warp.ops.device_kernels import decide_op, moves_op
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.runtime import check
from graphcap.errors import CaptureError


class _KernelNode:
    """A kernel node, with the buffer that its parameters point into."""

    __slots__ = ("_bounds", "_buffer", "_kernel", "_pointers", "_view", "handle", "params", "update")
    update: Callable[[], Sequence[object]]

    def __init__(self, driver: Driver, graph: Handle, after: list[Handle], op: Op) -> None:
        assert isinstance(op.primitive, Kernel)
        self._kernel = op.primitive
        self._buffer = ctypes.create_string_buffer(op.data, len(op.data))
        self._view = memoryview(self._buffer).cast("B")
        self._pointers = self._kernel.pointers(self._buffer)
        self.params = driver.kernel_params(self._kernel, ctypes.addressof(self._pointers))
        self._resize(op.data)
        self.handle = driver.add_kernel(graph, after, self.params)

    def _resize(self, data: bytes) -> None:
        self._bounds = data[: self._kernel.bounds_size]
        self.params.gridDimX, self.params.gridDimY, self.params.gridDimZ = self._kernel.grid(data)

    def patch(self, data: bytes) -> None:
        self._view[:] = data
        if not data.startswith(self._bounds):
            self._resize(data)
        if error := self.update()[0]:
            raise CaptureError(f"patching {self._kernel.name} failed: {error!r}")


class Piece(Primitive):
    """The nodes that a stream capture has made for some ops. They are in the graph already, but wait for nothing."""

    patchable = False

    def __init__(
        self,
        device: wp.Device,
        name: str,
        nodes: list[Handle],
        first: list[Handle],
        last: list[Handle],
        footprint: Footprint,
    ) -> None:
        super().__init__(device)
        self.name, self.nodes, self.first, self.last, self._footprint = name, nodes, first, last, footprint
        self.writes = list(footprint.writes)

    def in_a_copy(self, find: Callable[[Handle], Handle]) -> "Piece":
        """Return the same piece in a copy of its graph, where ``find`` gives each node."""
        copies = {int(node): find(node) for node in self.nodes}
        nodes, first, last = ([copies[int(node)] for node in own] for own in (self.nodes, self.first, self.last))
        return Piece(self.device, self.name, nodes, first, last, self._footprint._replace(writes=tuple(self.writes)))

    def footprint(self, op: Op) -> Footprint:
        return self._footprint._replace(writes=tuple(self.writes))


class Builder:
    """Adds nodes to a graph, and keeps what is needed to patch them."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._depth = 0
        self.kernels: list[_KernelNode] = []
        self.patches: list[Patch] = []
        """Each node has a patch here, in the order of ``flatten``."""

    def add(self, graph: Handle, nodes: Sequence[Node], start: list[Handle]) -> list[Handle]:
        """Add nodes after those in ``start``, and return the ones that nothing waits for yet."""
        ends: list[list[Handle]] = []
        for node in nodes:
            after = [end for index in node.after for end in ends[index]] if node.after else start
            ends.append(self._add_node(graph, node, _distinct(after)))
        awaited = {index for node in nodes for index in node.after}
        return _distinct([end for i, last in enumerate(ends) if i not in awaited for end in last]) or start

    def root(self, graph: Handle, nodes: Sequence[Node]) -> list[Handle]:
        """Drivers before R580 may start a first node that is no kernel ahead of the stream's earlier work."""
        firsts = [node.ops[0].primitive for node in nodes if not node.after]
        odd = next((primitive for primitive in firsts if isinstance(primitive, Captured | Native)), None)
        if odd is None or (wp.get_cuda_driver_version() or (13,)) >= (13,):
            return []
        return [self._add_kernel(graph, [], decide_op(Op(odd, (0,)), False)).handle]  # it sets nothing

    def connect(self, executable: Handle) -> None:
        """Have the patches go to this instance of the graph."""
        for kernel in self.kernels:
            kernel.update = self._driver.updater(executable, kernel.handle, kernel.params)

    def _add_kernel(self, graph: Handle, after: list[Handle], op: Op) -> _KernelNode:
        self.kernels.append(_KernelNode(self._driver, graph, after, op))
        return self.kernels[-1]

    def _add_node(self, graph: Handle, node: Node, after: list[Handle]) -> list[Handle]:
        op = node.ops[0]
        primitive = op.primitive
        if isinstance(primitive, Kernel):
            kernel = self._add_kernel(graph, after, op)
            self.patches.append(kernel.patch)
            return [kernel.handle]
        if isinstance(primitive, Fill | Copy):
            kernel = self._add_kernel(graph, after, moves_op(node.ops))
            self.patches.append(lambda data: kernel.patch(moves_op([Op(primitive, data)]).data))
            return [kernel.handle]
        if isinstance(primitive, Conditional):
            return [self._add_conditional(graph, node, after)]
        self.patches.append(lambda data: None)  # its operands are part of the graph's shape, so they are the same
        if isinstance(primitive, Piece):
            self._driver.add_edges(graph, list(itertools.product(after, primitive.first)))
            return primitive.last
        if isinstance(primitive, Captured):
            return [self._driver.add_graph(graph, after, primitive.graph_of(op))]
        in_body = self._depth > 0 and isinstance(primitive, Native) and primitive.sorts
        ends = self._driver.add_work(graph, after, functools.partial(primitive.issue, op), in_body)
        if isinstance(primitive, GridBuild):
            self._driver.move_upload(ends[0], primitive.keep)
        return ends

    def _add_conditional(self, graph: Handle, node: Node, after: list[Handle]) -> Handle:
        """A kernel sets the conditions, and a node for each body tests one. A loop's body ends by setting it again."""
        op = node.ops[0]
        repeats = isinstance(op.primitive, While)
        conditions = [self._driver.new_condition(graph) if body or repeats else None for body in node.bodies]
        deciders = [self._add_kernel(graph, after, decide_op(op, False, *conditions))]

        def patch(data: object) -> None:
            for again, decider in enumerate(deciders):
                decider.patch(decide_op(Op(op.primitive, data), bool(again), *conditions).data)

        self.patches.append(patch)
        last = deciders[0].handle
        for condition, body in zip(conditions, node.bodies, strict=True):
            if condition is not None:
                last, inner = self._driver.add_conditional(graph, last, condition, repeats)
                self._depth += 1
                ends = self.add(inner, body, [])
                self._depth -= 1
                if repeats:
                    deciders.append(self._add_kernel(inner, ends, decide_op(op, True, *conditions)))
        return last


def _distinct(handles: list[Handle]) -> list[Handle]:
    return list({int(handle): handle for handle in handles}.values()) if len(handles) > 1 else handles


class CudaGraph:
    handle: Handle | None = None
    _executable: Handle | None = None

    def __init__(self, driver: Driver, nodes: Sequence[Node], stream: int | None) -> None:
        self._driver = driver
        self._nodes = nodes  # their primitives keep the compiled kernels loaded
        builder = Builder(driver)
        # A native call is captured, which another thread's wait for the device would break.
        captures = any(isinstance(node.ops[0].primitive, Native) for node in flatten(nodes))
        with driver.current(), exclusively() if captures else contextlib.nullcontext():
            self.handle = driver.new_graph()
            builder.add(self.handle, nodes, builder.root(self.handle, nodes))
            self._executable = driver.instantiate(self.handle, stream)
        builder.connect(self._executable)
        self.patches, self._launch = builder.patches, driver.launcher(self._executable)

    def launch(self, stream: int | None) -> None:
        if not self._launch(stream):
            check(False, "launching a graph")

    def __del__(self) -> None:
        if self.handle is not None:
            self._driver.destroy(self.handle, self._executable)


def append_to_capture(driver: Driver, stream: object, nodes: Sequence[Node]) -> None:
    """Add nodes to whatever graph a stream is capturing into."""
    with driver.relaxed(), driver.current():
        graph, frontier = driver.frontier(stream)
        driver.set_frontier(stream, Builder(driver).add(graph, nodes, frontier))


def fill_user_graph(user_graph: wp.Graph, nodes: Sequence[Node]) -> None:
    """Give an empty ``wp.Graph`` these nodes."""
    with (driver := driver_of(user_graph.device)).current():
        graph = driver.new_graph()
        user_graph.graph = ctypes.c_void_p(int(graph))
        Builder(driver).add(graph, nodes, [])
