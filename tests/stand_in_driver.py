"""A stand-in for the CUDA driver, which runs a graph's nodes on the CPU. tests/_cuda holds it to the real one.

It is as unkind as CUDA may be: of the nodes that are ready it runs the latest first, so a missing edge shows.
"""

import contextlib
import copy
import ctypes
import io
import itertools
import types

from stand_in_compiler import CpuFunction

from graphcap._ir.ops import Op

_numbers = itertools.count(1)


class _Handle:
    def __init__(self, kind, after=(), **fields):
        self.kind, self.after, self.number = kind, list(after), next(_numbers)
        self.after_draw = []
        vars(self).update(fields)

    def __int__(self):
        return self.number


class _Generated:
    """Stands for the primitive of a generated kernel, which has none."""

    def __init__(self, shape, blocks):
        self.types, self._shape, self._blocks = shape.function.types, shape, blocks

    def issue(self, op, stream):
        self._shape.function.launch(op.data, self._blocks, self._shape.block_dim)


def _primitive_of(params):
    is_generated = isinstance(getattr(params.kernel, "function", None), CpuFunction)
    return _Generated(params.kernel, params.gridDimX) if is_generated else params.kernel


def _copy_of(params):
    """The launch as it is now. The driver does not look at the caller's buffers again."""
    kernel = _primitive_of(params)
    pointers = (ctypes.c_void_p * len(kernel.types)).from_address(params.arguments)
    data = b"".join(ctypes.string_at(at, ctypes.sizeof(kind)) for at, kind in zip(pointers, kernel.types, strict=True))
    if kernel is not params.kernel:
        return Op(kernel, data)
    threads = params.gridDimX * params.gridDimY * params.gridDimZ * kernel.block_dim
    assert threads > 0
    assert threads >= kernel.threads(data) or kernel.max_blocks > 0
    return Op(kernel, data)


class StandInDriver:
    def __init__(self):
        self.graphs, self.executables = set(), set()
        self._conditions = {}
        self._depth = 0

    def current(self):
        return contextlib.nullcontext()

    relaxed = current

    def new_graph(self):
        self.graphs.add(graph := _Handle("GRAPH", nodes=[]))
        return graph

    def clone(self, graph):
        copies = {node: _Handle(**{**vars(node), "number": next(_numbers)}) for node in graph.nodes}
        for node in copies.values():
            node.after = [copies[other] for other in node.after]
            node.after_draw = [copies[other] for other in node.after_draw]
        (twin := self.new_graph()).nodes = list(copies.values())
        return twin, copies.__getitem__

    def remove_node(self, graph, node):
        graph.nodes.remove(node)

    def load(self, binary, name):
        return CpuFunction(binary)

    def _add(self, graph, kind, after, **fields):
        assert len(set(after)) == len(after), "a node waits for another twice"
        assert all(node in graph.nodes for node in after), "an edge leaves its graph"
        graph.nodes.append(_Handle(kind, after, **fields))
        return graph.nodes[-1]

    def kernel_params(self, kernel, arguments):
        return types.SimpleNamespace(kernel=kernel, arguments=arguments, gridDimX=0, gridDimY=0, gridDimZ=0)

    def add_kernel(self, graph, after, params):
        return self._add(graph, "KERNEL", after, op=_copy_of(params), params=copy.copy(params))

    def copy_of_params(self, node):
        params, data = copy.copy(node.params), io.BytesIO(node.op.data)
        arguments = [
            ctypes.create_string_buffer(data.read(size), size) for size in map(ctypes.sizeof, node.op.primitive.types)
        ]
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        params.arguments = ctypes.addressof(addresses)
        return params, arguments, (addresses, arguments)

    def new_condition(self, graph):
        cell = ctypes.c_int32()
        self._conditions[ctypes.addressof(cell)] = cell, graph
        return ctypes.addressof(cell)

    def add_conditional(self, graph, after, condition, repeats):
        cell, owner = self._conditions.pop(condition)  # one node for each condition
        assert owner is graph
        body = _Handle("GRAPH", nodes=[])
        return self._add(graph, "CONDITIONAL", [after], cell=cell, repeats=repeats, body=body), body

    def add_work(self, graph, after, work, in_body=False):
        return [self._add(graph, "WORK", after, work=work)]

    def move_upload(self, node, keep):
        raise AssertionError("only a GPU's grid builds upload from the host")

    def add_graph(self, graph, after, child):
        return self._add(graph, "GRAPH", after, body=child)

    def nodes_of(self, graph):
        return [(node, node.kind) for node in graph.nodes]

    def dependencies_of(self, node):
        return list(node.after)

    def add_edges(self, graph, edges):
        for earlier, later in edges:
            assert earlier in graph.nodes and later in graph.nodes and earlier not in later.after
            later.after.append(earlier)

    def take_copy(self, graph, node):
        if (copy := getattr(node, "copy", None)) is not None:
            graph.nodes.remove(node)
        return copy

    def frontier(self, stream):
        return stream.graph, list(stream.frontier)

    def set_frontier(self, stream, nodes):
        stream.frontier = list(nodes)

    def instantiate(self, graph, stream):
        self.executables.add(executable := _Handle("EXECUTABLE", graph=graph, updates={}))
        return executable

    def launcher(self, executable):
        def launch(stream):
            assert executable in self.executables
            self._depth = self._run(executable.graph, executable.updates)
            return True

        return launch

    def _run(self, graph, updates):
        """Returns the length of the longest path."""
        depths, todo = {}, graph.nodes[::-1]
        while todo:
            node = next(node for node in todo if all(other in depths for other in (*node.after, *node.after_draw)))
            todo.remove(node)
            depths[node] = 1 + max(map(depths.get, node.after), default=0)
            if node.kind == "KERNEL":
                op = updates.get(node, node.op)
                op.primitive.issue(op, None)
            elif node.kind == "WORK":
                node.work(None)
            elif node.kind == "GRAPH":
                self._run(node.body, updates)
            else:
                while node.cell.value:
                    self._run(node.body, updates)
                    if not node.repeats:
                        break
        return max(depths.values(), default=0)

    def updater(self, executable, node, params):
        def update():
            executable.updates[node] = _copy_of(params)
            return (0,)

        return update

    def timed(self, work):
        """Each node on the longest path takes a minute, so that no clock decides a test."""
        work()
        return lambda seconds=60.0 * self._depth: seconds

    def destroy(self, graph, executable=None):
        for handle, live in ((graph, self.graphs), (executable, self.executables)):
            if handle is not None:
                live.remove(handle)
