"""Torch ops in the op record: each is captured by itself into a small graph, or else kept as a call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import warp as wp
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Handle
from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Op, Primitive
from graphcap._torch import side_stream, tensors
from graphcap._torch.pools import Pool, torch_stream
from graphcap._torch.schemas import Arguments, Keywords, tensors_in
from graphcap._warp.ops.basic import Captured


class Memory(NamedTuple):
    touched: Sequence[Span]
    written: Sequence[Span]


class _Borrowed:
    """Describes a tensor without keeping its memory, which later ops may then use."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.span, self._storage = tensors.span_of(tensor), tensors.storage_span(tensor)
        self.dtype, self._device, self._needs_grad = tensors.kind(tensor)
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self) -> torch.Tensor:
        made = torch.empty(0, dtype=self.dtype, device=self._device)
        if self._storage[0]:
            made.set_(tensors.storage_at(self._device, self._storage), *self._layout)
        return (made if self._storage[0] else made.as_strided(*self._layout[1:])).requires_grad_(self._needs_grad)


class Call:
    """An op as the dispatcher was given it, which can be made again on the same memory."""

    def __init__(self, func: OpOverload, args: Arguments, kwargs: Keywords, result: object) -> None:
        with tensors.subclasses_disabled():
            given = {id(tensor): _Borrowed(tensor) for tensor in tensors_in(args, kwargs) if tensor.is_cuda}
            older = set(map(tensors.storage_span, tensors_in(args, kwargs)))
            made = ((at, tensor) for at, tensor in enumerate(tensors_in(result)) if tensor.is_cuda and tensor.numel())
            self._results = {at: _Borrowed(tensor) for at, tensor in made if tensors.storage_span(tensor) not in older}
        self._func, self._given = func, list(given.values())
        self._arguments = tree_map_only(torch.Tensor, lambda tensor: given.get(id(tensor), tensor), (args, kwargs))
        # It was heard below autograd and autocast, so those must not see it again.
        self._excluded, self._has_grad = torch._C._dispatch_tls_local_exclude_set(), torch.is_grad_enabled()
        self.results = [result.span for result in self._results.values()]
        self.dtypes = {tensor.span: tensor.dtype for tensor in (*self._given, *self._results.values())}

    def __call__(self) -> None:
        with tensors.outside_modes():
            given = {id(borrowed): borrowed.tensor() for borrowed in self._given}
            args, kwargs = tree_map_only(_Borrowed, lambda borrowed: given[id(borrowed)], self._arguments)
            with torch._C._ExcludeDispatchKeyGuard(self._excluded), torch.set_grad_enabled(self._has_grad):
                results = tensors_in(self._func(*args, **kwargs))
            for at, target in self._results.items():
                if results[at].is_cuda:  # attention keeps its seed on the device only in a capture
                    target.tensor().detach().copy_(results[at].detach())


class TorchOp(Captured):
    is_torch = True

    def __init__(self, name: str, pool: Pool, graph: Handle, memory: Memory, call: Call) -> None:
        super().__init__(pool.device)
        self._driver = driver_of(pool.device)
        self.name, self.pool, self.graph, self._memory, self.call = name, pool, graph, memory, call
        self.is_empty = not self._driver.nodes_of(graph)
        self.certain: Footprint | None = None

    def issue(self, op: Op, stream: int | None) -> None:
        with on_stream(self.device, stream):
            self.call()

    def footprint(self, op: Op) -> Footprint:
        return self.certain or Footprint(writes_all=f"torch op {self.name}")

    def spans(self, op: Op) -> Sequence[Span]:
        return self._memory.touched

    def may_write(self, op: Op) -> Sequence[Span]:
        return self._memory.written

    def __del__(self) -> None:
        if "graph" in vars(self):
            self._driver.destroy(self.graph)


class Reissued(Primitive):
    """An op that no graph may hold. It has run once already, and each replay runs it again into the same tensors.

    So a random draw gives eager's own numbers, for any generator and any seed.
    """

    in_graph = in_body = patchable = False

    def __init__(self, device: wp.Device, name: str, work: Callable[[], object], memory: Memory, hoisted: bool) -> None:
        super().__init__(device)
        self.name, self.hoisted, self._work, self._memory = name, hoisted, work, memory
        self._is_done = True
        # It was heard below autograd and autocast, so those must not see it again.
        self._excluded = torch._C._dispatch_tls_local_exclude_set()

    def issue(self, op: Op, stream: int | None) -> None:
        if self._is_done:
            self._is_done = False
            return
        with on_stream(self.device, stream), torch._C._ExcludeDispatchKeyGuard(self._excluded):
            self._work()

    def spans(self, op: Op) -> Sequence[Span]:
        return self._memory.touched

    def may_write(self, op: Op) -> Sequence[Span]:
        return self._memory.written


def on_stream(device: wp.Device, stream: int | None) -> contextlib.AbstractContextManager[object]:
    """Have torch work in order with a stream."""
    current = device.is_cuda and side_stream(device.ordinal)
    if device.is_cpu or current == (stream or 0) or (not current and device.stream.is_blocking):
        return contextlib.nullcontext()
    return torch.cuda.stream(torch_stream(device.ordinal, stream))
