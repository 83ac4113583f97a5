"""Stands in for torch's CUDA graphs on the CPU. Like them, it does no work in a capture, and fixes addresses."""

import contextlib
import ctypes
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from graphcap._torch import tensors
from graphcap._torch.schemas import Way, counting_writes, tensors_in, way_of, written_by


class _Node:
    def __init__(self, work, after):
        self.work, self.after = work, after

    def __int__(self):
        return id(self)


def _frozen(tensor):
    """The same memory, whatever becomes of the tensor."""
    start, end = tensors.span_of(tensor)
    if start == end:
        return tensor.clone()
    flat = torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=tensor.dtype)
    frozen = flat.as_strided(tensor.shape, tensor.stride())
    torch._C._set_conj(frozen, tensor.is_conj())
    torch._C._set_neg(frozen, tensor.is_neg())
    return frozen


class _Capture(TorchDispatchMode):
    def __init__(self, workshop):
        super().__init__()
        self.workshop, self.nodes, self.memory, self.draws = workshop, [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace != "aten":  # a custom op, whose own calls are captured
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if torch.Tag.inplace_view in func.tags and way_of(func) is Way.CAPTURED:
            return func(*args, **kwargs)
        if way_of(func) is not Way.CAPTURED:
            raise RuntimeError("operation not permitted when stream is capturing")
        written, state = written_by(func, args, kwargs), torch.get_rng_state()
        saved = [tensor.clone() for tensor in written]
        run = functools.partial(func, *args, **kwargs)
        result = counting_writes(run, func, args, kwargs) if func.__name__.startswith("_foreach_") else run()
        torch.set_rng_state(state)
        for tensor, old in zip(written, saved, strict=True):
            _frozen(tensor).copy_(old)
        older = set(map(tensors.storage_span, tensors_in(args, kwargs)))
        made = {at: t for at, t in enumerate(tensors_in(result)) if tensors.storage_span(t) not in older}
        lifted = args if func is torch.ops.aten.lift_fresh.default else ()
        self.memory += [tensor.untyped_storage() for tensor in (*made.values(), *lifted)]
        for tensor in made.values():
            tensor.fill_(0.375 if tensor.is_floating_point() else 0)  # wrong, but fit for any op
        if made or written:
            self._add(func, *tree_map_only(torch.Tensor, _frozen, (args, kwargs, made)))
        return result

    def _add(self, func, args, kwargs, made):
        is_training = torch.is_grad_enabled()  # some kernels keep more for a backward pass then

        def work():
            with torch.set_grad_enabled(is_training):
                results = tensors_in(func(*args, **kwargs))
            for at, tensor in made.items():
                tensor.copy_(results[at])

        # A real graph gives each draw its offset in advance.
        is_draw = torch.Tag.nondeterministic_seeded in func.tags
        self.nodes.append(_Node(work, [*self.workshop.ends, *(self.draws[-1:] if is_draw else ())]))
        self.draws += self.nodes[-1:] if is_draw else []
        self.workshop.ends = self.nodes[-1:]


class StandInWorkshop:
    device = torch.device("cpu")

    def __init__(self, beside=None):
        self.pool, self.stream = [], self

    def capture(self, work, uses_library, differentiates):
        self.ends = []
        with _Capture(self) as graph:
            self.graph = graph
            work()
        self.pool.append(graph)
        order = []
        while len(order) < len(graph.nodes):  # the latest that is ready, so that a missing edge shows
            done = set(order)
            order.append(next(n for n in reversed(graph.nodes) if n not in done and done.issuperset(n.after)))

        def launch():
            with torch.inference_mode():
                for node in order:
                    node.work()

        return launch

    def append(self, nodes):
        for op in (op for node in nodes for op in node.ops):
            self.graph.nodes.append(_Node(functools.partial(op.primitive.issue, op, None), self.ends))
            self.ends = self.graph.nodes[-1:]

    def lending_stream(self):
        return contextlib.nullcontext()

    def disown(self, tensor):
        pass

    def frontier(self):
        return self.ends

    def set_frontier(self, nodes):
        self.ends = nodes

    def frees(self):
        return 0
