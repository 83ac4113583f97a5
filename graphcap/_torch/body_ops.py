"""Torch's ops in a conditional body, which cannot be made while they are traced, as the device may skip the body.

Each is captured by itself into a small graph, and recorded as an op like one of Warp's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import warp as wp
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from graphcap._cpython.interrupts import is_interrupt
from graphcap._cuda.exclusive import capture_streams
from graphcap._cuda.interface import Handle
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Op
from graphcap._torch import capturer, pools, tensors
from graphcap._torch.schemas import WORKSPACE, Arguments, Keywords, may_use_a_library, tensors_in, written_by
from graphcap._warp.ops.basic import Captured, Copy, primitive_of

_MOST_SPARED_BYTES = 1 << 24
"""So much of the results' memory is not used a second time, which would make independent ops wait for each other."""


class _Layout(NamedTuple):
    """Describes a tensor without keeping its memory, which later ops may then use."""

    dtype: torch.dtype
    device: torch.device
    needs_grad: bool
    shape: torch.Size
    strides: tuple[int, ...]
    size: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        start, end = tensors.span_of(tensor)
        return cls(*tensors.kind_and_shape(tensor), end - start)  # type: ignore[call-arg]

    def at(self, address: int) -> torch.Tensor:
        made = torch.empty(0, dtype=self.dtype, device=self.device)
        if self.size:
            made.set_(tensors.storage_at(self.device, (address, address + self.size)), 0, self.shape, self.strides)
        return (made if self.size else made.as_strided(self.shape, self.strides)).requires_grad_(self.needs_grad)


class _Number(int):
    """Takes a tensor's place among an op's arguments."""


class TorchOp(Captured):
    """``data`` holds the address of each tensor that it is given. Its results never move."""

    is_torch = True

    def __init__(self, owner: "BodyOps", func: OpOverload, args: Arguments, kwargs: Keywords, result: object) -> None:
        super().__init__(owner.device)
        self.name, self._owner, self._func = func.overloadpacket.__name__, owner, func
        given = list({id(t): t for t in tensors_in(args, kwargs) if capturer.is_on_device(t)}.values())
        numbers, older = {id(t): _Number(at) for at, t in enumerate(given)}, set(map(tensors.storage_span, given))
        self.data, self._layouts = tuple(tensors.span_of(tensor)[0] for tensor in given), list(map(_Layout.of, given))
        self._arguments = tree_map_only(torch.Tensor, lambda tensor: numbers.get(id(tensor), tensor), (args, kwargs))
        self.written = [numbers[id(tensor)] for tensor in written_by(func, args, kwargs)]
        self._results = {
            at: (_Layout.of(tensor), tensors.address(tensor))
            for at, tensor in enumerate(tensors_in(result))
            if capturer.is_on_device(tensor) and tensor.numel() and tensors.storage_span(tensor) not in older
        }
        # It was heard below autograd and autocast, so those must not see it again.
        self._excluded, self._has_grad = torch._C._dispatch_tls_local_exclude_set(), torch.is_grad_enabled()
        self.graphs: dict[tuple[int, ...], Handle] = {}
        self.has_scratch = True

    def _call(self, addresses: Sequence[int]) -> None:
        with tensors.outside_modes():
            given = [layout.at(address) for layout, address in zip(self._layouts, addresses, strict=True)]
            targets = {at: layout.at(address).detach() for at, (layout, address) in self._results.items()}
        args, kwargs = tree_map_only(_Number, given.__getitem__, self._arguments)
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            with torch._C._ExcludeDispatchKeyGuard(self._excluded), torch.set_grad_enabled(self._has_grad):
                results = tensors_in(self._func(*args, **kwargs))
            for at, target in targets.items():
                if results[at].device == target.device:  # attention keeps its seed on the device only in a capture
                    target.copy_(results[at].detach())

    def issue(self, op: Op, stream: int | None) -> None:
        with pools.on_stream(self.device, stream), tensors.dispatch_modes_disabled():
            self._call(op.data)

    def graph_of(self, op: Op) -> Handle:
        if op.data not in self.graphs:
            self.graphs[op.data] = self._owner.capture_again(self._func, functools.partial(self._call, op.data))
        return self.graphs[op.data]

    def spans(self, op: Op) -> list[Span]:
        return [(address, address + layout.size) for layout, address in zip(self._layouts, op.data, strict=True)]

    def may_write(self, op: Op) -> list[Span]:
        return [*map(self.spans(op).__getitem__, self.written)]

    def footprint(self, op: Op) -> Footprint:
        if self.has_scratch:  # which may be memory that any other op uses
            return Footprint(writes_all=f"torch op {self.name}")
        results = [(address, address + layout.size) for layout, address in self._results.values()]
        shared = [WORKSPACE] if may_use_a_library(self._func) or op.data != self.data else []
        return Footprint(tuple(self.spans(op)), (*self.may_write(op), *results, *shared))

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        return op._replace(data=tuple(map(move, op.data)))

    def __del__(self) -> None:
        for graph in vars(self).get("graphs", {}).values():
            self._owner.driver.destroy(graph)


class BodyOps:
    """Captures the ops of one call's bodies, and owns the memory of their results."""

    def __init__(self, device: wp.Device) -> None:
        self.device, self._capturer = device, capturer.current()()
        self.driver = self._capturer.driver
        self.made: list[Span] = []
        """This lists the storage of every result."""
        self.constants: list[torch.Tensor] = []
        self._spared: list[object] = []
        self._spared_bytes = 0

    def capture(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> tuple[Any, Op | None]:
        """Return the op's result, and the op that will fill it in if it has any work. Raises ``Unrepeatable``."""
        try:
            result, graph, has_scratch = self._capture(func, args, kwargs)
        except Unrepeatable:
            if func.is_view or all(map(capturer.is_on_device, tensors_in(args, kwargs))):
                raise
            # In x[i] = 0.0 torch uploads the number and waits, unless the number is on the device already.
            args, kwargs = tree_map_only(torch.Tensor, self._upload, (args, kwargs))
            result, graph, has_scratch = self._capture(func, args, kwargs)
        primitive = TorchOp(self, func, args, kwargs, result)
        primitive.graphs[primitive.data], primitive.has_scratch = graph, has_scratch
        if not all(capturer.is_on_device(t) or not t.dim() or not t.numel() for t in tensors_in(result)):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        self._note_results(tensors_in(result), set(map(tensors.storage_span, tensors_in(args, kwargs))))
        nodes = self.driver.nodes_of(graph)
        # graphcap's own copy is a kernel, which is quicker in a graph and can share a node with others.
        if len(nodes) == 1 and not primitive.written and (copy := self.driver.take_copy(graph, nodes[0][0])):
            return result, Op(primitive_of(Copy, self.device), copy)
        return result, Op(primitive, primitive.data) if nodes else None

    def _capture(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> tuple[Any, Handle, bool]:
        try:
            with capture_streams():
                self._capturer.prepare(may_use_a_library(func))
                frees = self._capturer.frees()
                result, graph = self._capturer.capture_op(functools.partial(func, *args, **kwargs))
        except RuntimeError as error:  # it needs the host, or it is wrong; run eagerly, it shows which
            if is_interrupt(error):
                raise
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE) from None
        return result, graph, frees != self._capturer.frees()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if not capturer.is_on_device(tensor):
            self.constants.append(tensor := tensor.to(self.device.alias))
        return tensor

    def _note_results(self, results: Sequence[torch.Tensor], older: set[Span]) -> None:
        for tensor in filter(capturer.is_on_device, results):
            if (span := tensors.storage_span(tensor)) not in older:
                self.made.append(span)
                self._spared_bytes += span[1] - span[0]
                self._spared += [tensors.storage(tensor)] if self._spared_bytes < _MOST_SPARED_BYTES else []

    def capture_again(self, func: OpOverload, work: Callable[[], object]) -> Handle:
        """Capture an op whose operands have moved. Its scratch must not lie where other ops keep their results."""
        self._for_moved_ops.prepare(may_use_a_library(func))
        return self._for_moved_ops.capture_op(work)[1]

    @functools.cached_property
    def _for_moved_ops(self) -> capturer.Capturer:
        return capturer.current()()

    def spans(self) -> list[Span]:
        """Return all the memory that it owns."""
        return [*self.made, *map(tensors.span_of, self.constants)]
