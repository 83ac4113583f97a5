"""Hears every torch op of the recording thread, and records it, or has the pending work run before it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import warp as wp
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from graphcap._cpython import warning_hook
from graphcap._cpython.events import called_back
from graphcap._cpython.interrupts import Undoing, is_interrupt, unlocking
from graphcap._cuda.driver import driver_of
from graphcap._cuda.exclusive import capture_streams
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Span
from graphcap._ir.listener import Listener, own_listener, run_in_order
from graphcap._ir.ops import Body, Op
from graphcap._torch import modes, pools, side_stream, tensors
from graphcap._torch.hearing import Heard
from graphcap._torch.primitives import Call, Memory, Reissued, TorchOp, on_stream
from graphcap._torch.schemas import (
    Arguments,
    Keywords,
    Way,
    counting_writes,
    footprint_of,
    is_composite,
    is_pure_view,
    may_use_a_library,
    tensors_in,
    way_of_call,
    written_by,
)
from graphcap._warp.hooks.patcher import split_at
from graphcap._warp.ops.basic import Copy, primitive_of
from graphcap._warp.runtime import current_stream, handle_of, runtime

aten = torch.ops.aten
_DRAWS_WITHOUT_DATA = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_MOST_KEPT_BYTES = 1 << 30
"""The results of reissued ops all stay alive, where eager code would reuse their memory."""
_MOST_SPARED_BYTES = 1 << 24
"""So much of the results' memory is not used a second time, which would make independent ops wait for each other."""
_DRAWS_IN_PLACE = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}

# These reach the device, or read from it, without passing the dispatcher.
split_at(torch._tensor_str._str, Code.TORCH_PRINTS)
split_at(torch.cuda.synchronize, Code.WAITS)
split_at(torch.accelerator.synchronize, Code.WAITS)
split_at(torch.cuda.Stream.synchronize, Code.WAITS)
split_at(torch.cuda.Event.record, Code.RECORDS_EVENT)
split_at(torch.cuda.CUDAGraph.replay, Code.TORCH_GRAPH)


class StandInTable(Protocol):
    """See ``_trace/record/stand_ins.py``."""

    def buffer_for(self, span: Span) -> tuple[wp.array, int] | None: ...


class TorchOps(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, listener: Listener, records: bool, stand_ins: StandInTable | None) -> None:
        self.listener: Listener = weakref.proxy(listener)
        self.records, self.stand_ins = records, stand_ins
        self.count, self.is_used = 0, False
        self.heard: Heard | None = None
        """While a statement runs: what has been heard of it."""
        self.outer_mode: str | None = None
        self.pool: pools.Pool | None = None
        self.made: list[Span] = []
        """The storage of every tensor that a recorded op made."""
        self.constants: list[torch.Tensor] = []
        self._scalars: set[int] = set()
        self._new: set[int] = set()
        self._draws_in_order = False
        self._kept_bytes = self._spared_bytes = 0
        self._spared: list[object] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import all of dynamo

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or dynamo would leave a function that it meets under this mode uncompiled, for good

    def enter(self) -> None:
        if not self.listener.is_following:
            pools.release_retired_pools()
            self.outer_mode = modes.outer_mode()
        torch._C._push_on_torch_dispatch_stack(self)

    def come_back(self) -> None:
        self.leave()
        torch._C._push_on_torch_dispatch_stack(self)

    def leave(self) -> None:
        stack = [torch._C._get_dispatch_stack_at(at) for at in range(torch._C._len_torch_dispatch_stack())]
        if self in stack:
            above = stack[stack.index(self) + 1 :]  # modes that the step has left open
            for _ in (self, *above):
                torch._C._pop_torch_dispatch_stack(None)
            for mode in above:
                torch._C._push_on_torch_dispatch_stack(mode)

    @called_back
    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if func.__name__.startswith("_foreach_"):
            return counting_writes(functools.partial(self._hear, func, args, kwargs or {}), func, args, kwargs or {})
        return self._hear(func, args, kwargs or {})

    def _hear(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        run = functools.partial(func, *args, **kwargs)
        if self.heard is not None and is_composite(func):
            with Undoing(self.leave):  # in inference mode it arrives whole, and would hide what it does
                torch._C._push_on_torch_dispatch_stack(self)
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if self.heard is not None:
            self.is_used, self.count = True, self.count + (not func.is_view)
            self.heard.note(func, args, kwargs)
            return run()
        listener = own_listener()
        if listener is None or listener.recording is not self.listener.recording:
            return run_in_order(run)
        self.is_used = True
        if self.outer_mode is not None and listener.cause is None and not listener.recording.is_in(Body.CAPTURED):
            listener.interrupt(Code.TORCH_MODE, self.outer_mode)
        recording = self.records and listener.cause is None
        if is_pure_view(func) and not (recording and (func is aten.lift_fresh.default or _needs_grad(args))):
            return run()
        self.count += 1
        code, data = Code.TORCH_OP, tuple[object, ...]()
        if recording:
            warning_hook.hear_earlier(sys._getframe())
            try:
                older = [(t, t.shape) for t in written_by(func, args, kwargs) if kwargs and not self._has_made(t)]
                result = self._record(func, args, kwargs)
                if any(tensor.shape != shape for tensor, shape in older):  # an out= of the wrong size
                    listener.interrupt(Code.TORCH_RESHAPES, func.__name__)
                self._new.update(tensor._cdata for tensor in tensors_in(result) if not func._schema.is_mutable)
                return result
            except Unrepeatable as refusal:
                code, data = refusal.cause[:2]
        listener.interrupt(code, *data, func.__name__.removesuffix(".default"))
        return listener.unrecorded(run)

    def _record(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """The op's result, which its recorded work will fill in. Raises ``Unrepeatable`` if it must run now."""
        given, name, way = tensors_in(args, kwargs), func.overloadpacket.__name__, way_of_call(func, args, kwargs)
        if _needs_grad(given):
            raise Unrepeatable(Code.TORCH_AUTOGRAD)
        if func is aten.lift_fresh.default:
            return self._lift(args[0])
        if way is Way.NEEDS_HOST:
            raise Unrepeatable(Code.TORCH_READS_BACK)
        if way is Way.UNCAPTURABLE or not all(map(tensors.is_ordinary, given)):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        if kwargs.get("layout") not in (None, torch.strided):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        device = self._device_of(given, kwargs)
        if device is None and name == "scalar_tensor":
            return self._lift(func(*args, **kwargs))
        if device is None:
            raise Unrepeatable(Code.TORCH_ON_CPU)
        if not self._joins(device, name):
            raise Unrepeatable(Code.TORCH_OP)
        if torch.Tag.inplace_view in func.tags and not all(tensors.storage_span(t) in self.made for t in given):
            raise Unrepeatable(Code.TORCH_RESHAPES)
        seeded = torch.Tag.nondeterministic_seeded in func.tags and not func.is_view
        recording = self.listener.recording
        if device.is_cpu or (way is Way.REISSUED and not recording.is_in(Body.CAPTURED)):
            return self._reissue(device, func, args, kwargs)
        if self.pool is None:
            if not tensors.has_pools() or not (pool := pools.Pool(device)).is_private():
                raise Unrepeatable(Code.TORCH_ALLOCATOR)
            self.pool = pool
        if seeded and not recording.is_in(Body.CAPTURED) and not self._is_capturable(device, func, args, kwargs):
            return self._draw(device, func, args, kwargs)
        if seeded and recording.is_in(Body.REHEARSED) and "attention" not in name and recording.is_in(Body.CAPTURED):
            raise Unrepeatable(Code.TORCH_DRAWS)
        return self._capture(device, func, args, kwargs)

    def _has_made(self, tensor: torch.Tensor) -> bool:
        return tensor._cdata in self._new

    def _device_of(self, given: list[torch.Tensor], kwargs: Keywords) -> wp.Device | None:
        """None if the op is not all on one device on which it can be recorded."""
        places = {tensor.device for tensor in given if tensor.data_ptr() not in self._scalars or tensor.is_cuda}
        places |= {torch.device(kwargs["device"])} if kwargs.get("device") is not None else set()
        kinds = {place.type for place in places}
        if kinds <= {"cpu"}:
            on_cpu = (self.listener.pending.device or runtime().default_device).is_cpu
            return runtime().cpu_device if on_cpu and tensors.holds_cpu_ops() else None
        ordinals = {torch.cuda.current_device() if p.index is None else p.index for p in places if p.type == "cuda"}
        return wp.get_cuda_device(ordinals.pop()) if kinds == {"cuda"} and len(ordinals) == 1 else None

    def _joins(self, device: wp.Device, name: str) -> bool:
        if device.is_cpu:
            return self.listener.takes(device, None, name)
        stream = side_stream(device.ordinal) or None
        if stream is None and device.stream.is_blocking:  # CUDA orders these two by itself
            stream = handle_of(device.stream)
        return self.listener.takes(device, stream, name)

    def _lift(self, tensor: torch.Tensor) -> object:
        """A tensor that torch has just built from Python values, past the dispatcher."""
        if not tensor.is_cuda and self._device_of([tensor], {}) is None:
            if tensor.dim() == 0 and tensor.untyped_storage().resizable():
                self._scalars.add(tensor.data_ptr())
                self.constants.append(tensor)
            return tensor
        if not tensor.untyped_storage().resizable():  # a view of someone else's memory
            return tensor
        self.constants.append(tensor)
        return self._record(aten.clone.default, (tensor,), {})

    def _is_capturable(self, device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> bool:
        """Some ops, such as attention, draw numbers only for some arguments."""
        if any(word in func.__name__ for word in ("attention", "dropout", "rnn", "lstm", "gru")):
            with contextlib.suppress(Unrepeatable):
                return bool(self._try(device, func, args, kwargs))
        return False

    def _try(self, device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> tuple[Any, TorchOp]:
        pool, listener = self.pool, self.listener
        assert pool is not None
        frees = pool.frees()
        try:
            # Another thread's wait for the device would break the capture. Its hook takes the lock.
            with unlocking(listener.pending.lock), listener.pending.lock, capture_streams():
                if may_use_a_library(func):
                    listener.unrecorded(pool.make_workspaces)
                result, graph = listener.unrecorded(pool.capture, functools.partial(func, *args, **kwargs))
        except RuntimeError as error:  # it needs the host, or it is wrong; run eagerly, it shows which
            if is_interrupt(error):
                raise
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE) from None
        memory, call = _memory_of(device, func, args, kwargs), Call(func, args, kwargs, result)
        primitive = TorchOp(func.overloadpacket.__name__, pool, graph, memory, call)
        if not driver_of(device).is_self_contained(graph) or not all(
            t.is_cuda or not t.dim() or not t.numel() for t in tensors_in(result)
        ):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        if frees == pool.frees():  # else its own temporaries may be memory that any other op uses
            primitive.certain = footprint_of(func, args, kwargs, result)
        return result, primitive

    def _capture(self, device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        if func.is_view and (outcome := self._try(device, func, args, kwargs))[1].is_empty:
            return outcome[0]
        originals: dict[int, torch.Tensor] = {}
        moved = self._redirect((args, kwargs), originals)
        try:
            result, primitive = self._try(device, func, *moved)
        except Unrepeatable:
            if func.is_view or all(tensor.is_cuda for tensor in tensors_in(moved)):
                raise
            # In x[i] = 0.0 torch uploads the number and waits, unless the number is on the device already.
            moved = self.listener.unrecorded(tree_map_only, torch.Tensor, lambda t: self._upload(t, device), moved)
            result, primitive = self._try(device, func, *moved)
        inputs = {tensors.storage_span(tensor) for tensor in tensors_in(moved)}
        for tensor in tensors_in(result):
            if tensor.is_cuda and (span := tensors.storage_span(tensor)) not in inputs:
                self.made.append(span)
                self._spared_bytes += span[1] - span[0]
                self._spared += [tensors.storage_of(tensor)] if self._spared_bytes < _MOST_SPARED_BYTES else []
        # Our own copy is a kernel, which is quicker in a graph and can share a node with others.
        copy = primitive.certain and driver_of(device).copy_in(primitive.graph)
        op = Op(primitive_of(Copy, device), copy) if copy else Op(primitive, ())
        if not primitive.is_empty and not self.listener.record(op.primitive, op.data, handle_of(device.stream)):
            raise Unrepeatable(Code.TORCH_OP)
        if primitive.is_empty and func.overloadpacket is aten._unsafe_view:
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def _upload(self, tensor: torch.Tensor, device: wp.Device) -> torch.Tensor:
        if not tensor.is_cuda:
            self.constants.append(tensor := tensor.to(device.alias))
        return tensor

    def _redirect(self, tree: tuple[Arguments, Keywords], originals: dict[int, torch.Tensor]) -> Any:
        """The arguments with each changing input replaced by its stand-in."""

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            found = self.stand_ins and self.stand_ins.buffer_for(tensors.span_of(tensor))
            if not found:
                return tensor
            other = tensors.view_maker(tensor, found[1])(tensors.bytes_of(found[0]))
            originals[id(other)] = tensor
            return other

        moved = tree_map_only(torch.Tensor, replace, tree)
        if self.listener.cause is not None:  # the stand-ins have just had to be given up
            raise Unrepeatable(Code.SHARES_INPUT)
        return moved

    def _draw(self, device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """A draw that reads no tensor runs ahead of the graphs, so that it does not split them."""
        name, written, given = func.overloadpacket.__name__, written_by(func, args, kwargs), tensors_in(args, kwargs)
        overwrites = len(given) == 1 and len(written) == 1
        self._draws_in_order |= not (overwrites or not given or name in _DRAWS_WITHOUT_DATA)
        if self.listener.recording.is_in(Body.REHEARSED):
            raise Unrepeatable(Code.TORCH_DRAWS)
        if self._draws_in_order or not overwrites:
            return self._reissue(device, func, args, kwargs, hoisted=not self._draws_in_order)
        buffer = torch.empty_like(written[0])
        self.made.append(tensors.storage_span(buffer))
        args, kwargs = tree_map_only(torch.Tensor, lambda _: buffer, (args, kwargs))
        self._reissue(device, func, args, kwargs, hoisted=True)
        try:
            return self._capture(device, aten.copy_.default, (written[0], buffer), {})
        except Unrepeatable as refusal:  # the numbers are drawn already, so they must not be drawn again
            self.listener.interrupt(refusal.cause.code, name)
            return written[0].copy_(buffer)

    def _reissue(
        self, device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords, hoisted: bool = False
    ) -> object:
        listener, name, originals = self.listener, func.overloadpacket.__name__, dict[int, torch.Tensor]()
        if not listener.recording.may_leave_bodies or self._kept_bytes > _MOST_KEPT_BYTES:
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        if func is aten.index.Tensor and any(index.dtype is torch.bool for index in tensors_in(args[1])):
            raise Unrepeatable(Code.TORCH_READS_BACK)
        if torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor:
            raise Unrepeatable(Code.TORCH_READS_BACK)
        if not hoisted:
            args, kwargs = self._redirect((args, kwargs), originals)
            listener.catch_up()
        # The step may go on to reshape its own tensors in place.
        kept, stream = (
            tree_map_only(torch.Tensor, aten.alias.default, (args, kwargs)),
            handle_of(current_stream(device)),
        )
        shapes = [tensor.shape for tensor in tensors_in(kept)]
        with on_stream(device, stream):
            result = listener.unrecorded(functools.partial(func, *args, **kwargs))
        inputs = {tensors.storage_span(tensor) for tensor in tensors_in(args, kwargs)}
        results = tensors_in(result)
        if not all(map(tensors.is_ordinary, results)):
            listener.interrupt(Code.TORCH_UNCAPTURABLE, name)
            return result
        buffers = {at: aten.alias.default(t) for at, t in enumerate(results) if tensors.storage_span(t) not in inputs}
        self.made += [tensors.storage_span(buffer) for buffer in buffers.values()]
        self._kept_bytes += sum(buffer.nbytes for buffer in buffers.values())
        is_idle = torch.Tag.inplace_view in func.tags or name.removeprefix("new_").startswith("empty")
        if not is_idle and (buffers or written_by(func, args, kwargs)):
            if shapes != [tensor.shape for tensor in tensors_in(args, kwargs)]:  # an out= that it has resized
                kept = tree_map_only(torch.Tensor, aten.alias.default, (args, kwargs))
            memory = Memory((), ()) if hoisted else _memory_of(device, func, args, kwargs)
            listener.record(
                Reissued(device, name, _again(func, kept[0], kept[1], buffers), memory, hoisted), (), stream
            )
        return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _needs_grad(tree: object) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(tree))


def _memory_of(device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> Memory:
    touched = [tensors.span_of(tensor) for tensor in tensors_in(args, kwargs) if tensor.is_cuda == device.is_cuda]
    return Memory(touched, [tensors.span_of(tensor) for tensor in written_by(func, args, kwargs)])


def _again(
    func: OpOverload, args: Arguments, kwargs: Keywords, buffers: dict[int, torch.Tensor]
) -> Callable[[], object]:
    """A function that runs an op again, and puts its new results where the first ones are."""
    if (in_place := _DRAWS_IN_PLACE.get(func.overloadpacket.__name__)) is not None and buffers:
        return functools.partial(getattr(buffers[0], in_place), generator=kwargs.get("generator"))

    def work() -> None:
        results = tensors_in(func(*args, **kwargs))
        for index, buffer in buffers.items():
            buffer.copy_(results[index])

    return work
