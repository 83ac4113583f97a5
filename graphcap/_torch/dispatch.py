"""Hears the torch ops of the recording thread.

In a statement it only notes what they do. In a conditional body it records them as ops. Any other op becomes a
statement of its own if it can, and otherwise has the pending work run before it.
"""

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

from graphcap._cpython import warning_hook
from graphcap._cpython.events import called_back
from graphcap._cpython.interrupts import Undoing, unlocking
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.listener import Listener, own_listener, run_in_order
from graphcap._ir.ops import Body
from graphcap._torch import capturer, modes, pools, shortage, side_stream, tensors
from graphcap._torch.body_ops import BodyOps
from graphcap._torch.observed import ObservedOps
from graphcap._torch.schemas import (
    Arguments,
    Keywords,
    OpKind,
    counting_writes,
    is_composite,
    is_pure_view,
    kind_of_call,
    tensors_in,
    written_by,
)
from graphcap._warp.hooks.patcher import split_at
from graphcap._warp.runtime import current_stream, handle_of, runtime

aten = torch.ops.aten

_DRAW_FOR_SOME_ARGUMENTS = ("attention", "dropout", "rnn", "lstm", "gru")
_DRAW_WITHOUT_DATA = ("rand_like", "randn_like", "randint_like")

# These reach the device, or read from it, without passing the dispatcher.
split_at(torch._tensor_str._str, Code.TORCH_PRINTS)
split_at(torch.cuda.synchronize, Code.WAITS)
split_at(torch.accelerator.synchronize, Code.WAITS)
split_at(torch.cuda.Stream.synchronize, Code.WAITS)
split_at(torch.cuda.Event.record, Code.RECORDS_EVENT)
split_at(torch.cuda.CUDAGraph.replay, Code.TORCH_GRAPH)


class Statements(Protocol):
    """What a trace does about the ops that reach the dispatcher. See ``_trace/takeover/torch_ops.py``."""

    def work_for(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Callable[[], Any] | None: ...

    def lend(self, tensor: torch.Tensor) -> bool: ...


class TorchOps(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, listener: Listener, records: bool) -> None:
        self.listener: Listener = weakref.proxy(listener)
        self.records = records
        self.statements: Statements | None = None
        self.count, self.is_used = 0, False
        self.heard: ObservedOps | None = None
        """While a statement runs, this notes its ops."""
        self.outer_mode: str | None = None
        self.bodies: BodyOps | None = None
        self._scalars: dict[int, torch.Tensor] = {}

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
            return run() if func.__name__.startswith("_foreach_") else shortage.with_room(run)
        listener = own_listener()
        if listener is None or listener.recording is not self.listener.recording:
            return run_in_order(run)
        self.is_used = True
        if self.outer_mode is not None and listener.cause is None and not listener.recording.is_in(Body.CAPTURED):
            listener.interrupt(Code.TORCH_MODE, self.outer_mode)
        code = Code.TORCH_OP
        if is_pure_view(func) and not listener.recording.bodies:
            return run()
        if self.records and listener.cause is None:
            warning_hook.hear_earlier(sys._getframe())
            try:
                return self._take(func, args, kwargs)
            except Unrepeatable as refusal:
                code = refusal.cause.code
        if is_pure_view(func) and code is not Code.TORCH_AUTOGRAD:
            return run()
        self.count += 1
        listener.interrupt(code, func.__name__.removesuffix(".default"))
        return listener.unrecorded(run)

    def _take(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """Return the result of an op that no statement is making. Raises ``Unrepeatable`` if it must just be run."""
        given, kind, recording = tensors_in(args, kwargs), kind_of_call(func, args, kwargs), self.listener.recording
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
            raise Unrepeatable(Code.TORCH_AUTOGRAD)
        if kind is OpKind.NEEDS_HOST:
            raise Unrepeatable(Code.TORCH_READS_BACK)
        if not all(map(tensors.is_ordinary, given)) or kwargs.get("layout") not in (None, torch.strided):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        is_by_mask = func is aten.index.Tensor and any(index.element_size() == 1 for index in tensors_in(args[1]))
        if is_by_mask or (torch.Tag.dynamic_output_shape in func.tags and func is not aten.index.Tensor):
            raise Unrepeatable(Code.TORCH_READS_BACK)  # code that is not traced is about to see the size
        if recording.bodies:
            try:
                return self._record(func, args, kwargs, kind)
            except Unrepeatable:
                if not recording.may_leave_bodies:
                    raise
                recording.leave_bodies()
        return self._as_a_statement(func, args, kwargs)

    def _as_a_statement(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        with Undoing(self.leave):
            torch._C._push_on_torch_dispatch_stack(self)  # it is off the stack while it hears an op
            if self.statements is None or (work := self.statements.work_for(func, args, kwargs)) is None:
                raise Unrepeatable(Code.TORCH_OP)
            return work()

    def _record(self, func: OpOverload, args: Arguments, kwargs: Keywords, kind: OpKind) -> object:
        """Record an op of a conditional body, and return the result that its work will fill in."""
        given, name, recording = tensors_in(args, kwargs), func.overloadpacket.__name__, self.listener.recording
        if func is aten.lift_fresh.default or (name == "scalar_tensor" and self._device_of([], kwargs) is None):
            return self._lift(func(*args, **kwargs))
        if self.statements is not None and not all(map(self.statements.lend, given)):
            raise Unrepeatable(Code.TORCH_OP)
        if is_pure_view(func):
            return func(*args, **kwargs)
        if kind is OpKind.UNCAPTURABLE or (kind is OpKind.BETWEEN_GRAPHS and not recording.is_in(Body.CAPTURED)):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        bodies = self._bodies_on(self._device_of(given, kwargs), name)
        resizes = kwargs and any(not tensor.numel() for tensor in written_by(func, args, kwargs))  # as an out= may
        is_reshaped = torch.Tag.inplace_view in func.tags or resizes
        if is_reshaped and not all(tensors.storage_span(tensor) in bodies.made for tensor in given):
            raise Unrepeatable(Code.TORCH_RESHAPES)
        is_in_users_graph = recording.is_in(Body.CAPTURED) and not recording.is_in(Body.REHEARSED)
        if torch.Tag.nondeterministic_seeded not in func.tags or func.is_view or is_in_users_graph:
            return self._capture(bodies, func, args, kwargs)
        if any(word in name for word in _DRAW_FOR_SOME_ARGUMENTS):
            with contextlib.suppress(Unrepeatable):  # torch refuses to draw in this capture
                return self._capture(bodies, func, args, kwargs)
        return self._draw(bodies, func, args, kwargs)

    def _capture(self, bodies: BodyOps, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        listener, self.count = self.listener, self.count + 1
        # Another thread's wait for the device would break the capture. Its hook takes the lock.
        with unlocking(listener.pending.lock), listener.pending.lock:
            result, op = listener.unrecorded(bodies.capture, func, args, kwargs)
        if op is not None and not listener.record(op.primitive, op.data, handle_of(current_stream(bodies.device))):
            raise Unrepeatable(Code.TORCH_OP)
        return func(*args, **kwargs) if func.overloadpacket is aten._unsafe_view else result

    def _draw(self, bodies: BodyOps, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """Eager code always runs the body of a skip, so a draw in it is a statement, which comes before the skip."""
        given, written = tensors_in(args, kwargs), written_by(func, args, kwargs)
        overwrites = len(given) == len(written) == 1 and given[0] is args[0]
        needs_no_data = overwrites or not given or func.overloadpacket.__name__ in _DRAW_WITHOUT_DATA
        if not needs_no_data or not self.listener.recording.may_leave_bodies:
            raise Unrepeatable(Code.TORCH_DRAWS)
        if given:
            model, options = given[0], {"dtype": given[0].dtype, "device": given[0].device}
            blank = self._as_a_statement(aten.empty_strided.default, (list(model.shape), list(model.stride())), options)
            args = (blank, *args[1:])
        drawn = self._as_a_statement(func, args, kwargs)
        return self._record(aten.copy_.default, (written[0], drawn), {}, OpKind.CAPTURABLE) if overwrites else drawn

    def _device_of(self, given: list[torch.Tensor], kwargs: Keywords) -> wp.Device | None:
        """Return None unless the op is all on one device whose work goes into graphs."""
        places = {tensor.device for tensor in given if id(tensor) not in self._scalars}
        places |= {torch.device(kwargs["device"])} if kwargs.get("device") is not None else set()
        kinds = {place.type for place in places}
        ordinals = {torch.cuda.current_device() if p.index is None else p.index for p in places if p.type == "cuda"}
        if kinds <= {"cpu"}:
            device = runtime().cpu_device
        elif kinds == {"cuda"} and len(ordinals) == 1:
            device = wp.get_cuda_device(ordinals.pop())
        else:
            return None
        return device if capturer.takes_ops_of(device) else None

    def _bodies_on(self, device: wp.Device | None, name: str) -> BodyOps:
        if device is None:
            raise Unrepeatable(Code.TORCH_ON_CPU)
        stream = side_stream(device.ordinal) or None if device.is_cuda else None
        if device.is_cuda and stream is None and device.stream.is_blocking:  # CUDA orders these two by itself
            stream = handle_of(device.stream)
        if not self.listener.takes(device, stream, name):
            raise Unrepeatable(Code.TORCH_OP)
        if not capturer.has_pools():
            raise Unrepeatable(Code.TORCH_ALLOCATOR)
        self.bodies = self.bodies or self.listener.unrecorded(BodyOps, device)
        return self.bodies

    def _lift(self, tensor: torch.Tensor) -> object:
        """Take a tensor that torch has just built from Python values, past the dispatcher."""
        if not tensor.untyped_storage().resizable():  # it is a view of someone else's memory
            return tensor
        if (device := self._device_of([tensor], {})) is None:
            self._scalars.update({id(tensor): tensor} if tensor.dim() == 0 else {})
            return tensor
        (bodies := self._bodies_on(device, "tensor")).constants.append(tensor)
        return self._capture(bodies, aten.clone.default, (tensor,), {})
