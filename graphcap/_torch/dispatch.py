"""Hears every torch op of the recording thread, and records it, or has the pending work run before it."""

import contextlib
import functools
import weakref
from typing import Any, Protocol

import torch
import warp as wp
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphcap._cuda.driver import driver_of
from graphcap._hooks.patcher import split_at
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Span
from graphcap._ir.listener import Listener, own_listener, run_in_order
from graphcap._ir.ops import Body
from graphcap._torch import primitives, side_stream, tensors
from graphcap._torch.primitives import TorchOp
from graphcap._warp.runtime import handle_of

aten = torch.ops.aten
_DEPENDS_ON_DATA = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount", "item")
_DRAWS_WITHOUT_DATA = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_DRAWS_IN_PLACE = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}

# These reach the device, or read from it, without passing the dispatcher.
split_at(torch._tensor_str._str, Code.TORCH_PRINTS)
split_at(torch.cuda.synchronize, Code.WAITS)
split_at(torch.cuda.set_stream, Code.TORCH_STREAM)
split_at(torch.cuda.Stream.synchronize, Code.WAITS)
split_at(torch.cuda.Event.record, Code.RECORDS_EVENT)
split_at(torch.cuda.CUDAGraph.replay, Code.TORCH_GRAPH)

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class StandInTable(Protocol):
    """See ``_record/stand_ins.py``."""

    def buffer_for(self, span: Span) -> tuple[wp.array, int] | None: ...


@functools.cache
def _is_pure_view(func: OpOverload) -> bool:
    """In inference mode ``reshape`` and its like arrive whole: they are marked as views, but may copy."""
    return bool(func.is_view) and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _tensors_in(*trees: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _written(func: OpOverload, args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    writes = [a.name for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in func.__name__:  # their schemas do not admit to updating the running statistics
        writes += ["running_mean", "running_var"]
    return _tensors_in([given.get(name) for name in writes])


class TorchOps(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, listener: Listener, records: bool, stand_ins: StandInTable | None) -> None:
        self.listener: Listener = weakref.proxy(listener)
        self.records, self.stand_ins = records, stand_ins
        self.count = 0
        self.pool: primitives.Pool | None = None
        self.made: list[Span] = []
        """The storage of every tensor that a recorded op made."""
        self.constants: list[torch.Tensor] = []
        self._scalars: set[int] = set()
        self._draws_in_order = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import all of dynamo

    def enter(self) -> None:
        if self.records:
            primitives.release_retired_pools()
        torch._C._push_on_torch_dispatch_stack(self)

    def leave(self) -> None:
        depth = torch._C._len_torch_dispatch_stack()
        if depth and torch._C._get_dispatch_stack_at(depth - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        run = functools.partial(func, *args, **kwargs)
        listener = own_listener()
        if listener is None or listener.recording is not self.listener.recording:
            return run_in_order(run)
        recording = self.records and listener.cause is None
        if _is_pure_view(func) and not (recording and (func is aten.lift_fresh.default or _needs_grad(args))):
            return run()
        self.count += 1
        code = Code.TORCH_OP
        if recording:
            try:
                return self._record(func, args, kwargs)
            except Unrepeatable as refusal:
                code = refusal.cause.code
        listener.interrupt(code, func.__name__.removesuffix(".default"))
        return listener.unrecorded(run)

    def _record(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        """The op's result, which its recorded work will fill in. Raises ``Unrepeatable`` if it must run now."""
        given, name = _tensors_in(args, kwargs), func.overloadpacket.__name__
        if _needs_grad(given):
            raise Unrepeatable(Code.TORCH_AUTOGRAD)
        if func is aten.lift_fresh.default:
            return self._lift(args[0])
        if torch.Tag.data_dependent_output in func.tags or name in _DEPENDS_ON_DATA:
            raise Unrepeatable(Code.TORCH_READS_BACK)
        if not all(map(tensors.is_ordinary, given)) or func.namespace != "aten" or name.startswith(("resize", "set_")):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        places = {tensor.device for tensor in given if tensor.data_ptr() not in self._scalars or tensor.is_cuda}
        places |= {torch.device(kwargs["device"])} if kwargs.get("device") is not None else set()
        ordinals = {torch.cuda.current_device() if p.index is None else p.index for p in places if p.type == "cuda"}
        if len(ordinals) != 1 or any(place.type != "cuda" for place in places):
            if name == "scalar_tensor":
                return self._lift(func(*args, **kwargs))
            raise Unrepeatable(Code.TORCH_ON_CPU)
        device = wp.get_cuda_device(ordinals.pop())
        if not self._joins(device, name):
            raise Unrepeatable(Code.TORCH_OP)
        if torch.Tag.inplace_view in func.tags and not all(tensors.storage_span(t) in self.made for t in given):
            raise Unrepeatable(Code.TORCH_RESHAPES)
        seeded = torch.Tag.nondeterministic_seeded in func.tags and not func.is_view
        recording = self.listener.recording
        if seeded and not recording.is_in(Body.CAPTURED) and not self._is_capturable(device, func, args, kwargs):
            return self._draw(device, func, args, kwargs)
        if seeded and recording.is_in(Body.REHEARSED) and "attention" not in name and recording.is_in(Body.CAPTURED):
            raise Unrepeatable(Code.TORCH_DRAWS)
        return self._capture(device, func, args, kwargs)

    def _joins(self, device: wp.Device, name: str) -> bool:
        stream = side_stream(device.ordinal) or None
        if stream is None and device.stream.is_blocking:  # CUDA orders these two by itself
            stream = handle_of(device.stream)
        return self.listener.takes(device, stream, name)

    def _lift(self, tensor: torch.Tensor) -> object:
        """A tensor that torch has just built from Python values, past the dispatcher."""
        if not tensor.is_cuda:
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
        self.pool = self.pool or primitives.Pool(device)
        try:
            result, graph = self.listener.unrecorded(self.pool.capture, functools.partial(func, *args, **kwargs))
        except RuntimeError:  # it needs the host, or it is wrong; run eagerly, it shows which
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE) from None
        touched = [tensors.span_of(tensor) for tensor in _tensors_in(args, kwargs) if tensor.is_cuda]
        written = [tensors.span_of(tensor) for tensor in _written(func, args, kwargs)]
        primitive = TorchOp(func.overloadpacket.__name__, self.pool, graph, touched, written)
        if not driver_of(device).is_self_contained(graph):
            raise Unrepeatable(Code.TORCH_UNCAPTURABLE)
        return result, primitive

    def _capture(self, device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> object:
        if func.is_view and (outcome := self._try(device, func, args, kwargs))[1].is_empty:
            return outcome[0]
        originals: dict[int, torch.Tensor] = {}
        moved = self._redirect((args, kwargs), originals)
        try:
            result, primitive = self._try(device, func, *moved)
        except Unrepeatable:
            if func.is_view or all(tensor.is_cuda for tensor in _tensors_in(moved)):
                raise
            # In x[i] = 0.0 torch uploads the number and waits, unless the number is on the device already.
            moved = self.listener.unrecorded(tree_map_only, torch.Tensor, lambda t: self._upload(t, device), moved)
            result, primitive = self._try(device, func, *moved)
        inputs = {tensors.storage_span(tensor) for tensor in _tensors_in(moved)}
        self.made += {tensors.storage_span(tensor) for tensor in _tensors_in(result) if tensor.is_cuda} - inputs
        if not primitive.is_empty and not self.listener.record(primitive, (), handle_of(device.stream)):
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
        name = func.overloadpacket.__name__
        written, given = _written(func, args, kwargs), _tensors_in(args, kwargs)
        overwrites = len(given) == 1 and len(written) == 1
        independent = overwrites or not given or name in _DRAWS_WITHOUT_DATA
        self._draws_in_order |= not independent
        if self.listener.recording.is_in(Body.REHEARSED) or (written and not overwrites):
            raise Unrepeatable(Code.TORCH_DRAWS)
        moved = (args, kwargs) if independent else self._redirect((args, kwargs), {})
        if overwrites:
            buffers = _buffer_like(written[0], device)
            args, kwargs = tree_map_only(torch.Tensor, lambda _: buffers, (args, kwargs))
            draw = functools.partial(func, *args, **kwargs)
        else:
            try:
                buffers = _empty_results(device, func, args, kwargs)
            except RuntimeError:
                raise Unrepeatable(Code.TORCH_DRAWS) from None
            draw = functools.partial(_draw_into, _tensors_in(buffers), func, *moved)
            if name in _DRAWS_IN_PLACE:
                draw = functools.partial(getattr(buffers, _DRAWS_IN_PLACE[name]), generator=kwargs.get("generator"))
        self.made += [tensors.storage_span(buffer) for buffer in _tensors_in(buffers)]
        primitive = primitives.Draw(device, name, not self._draws_in_order)
        if not self.listener.record(primitive, (draw,), handle_of(device.stream)):
            raise Unrepeatable(Code.TORCH_DRAWS)
        if not overwrites:
            return tree_map_only(torch.Tensor, torch.Tensor.detach, buffers)
        try:
            return self._capture(device, aten.copy_.default, (written[0], buffers), {})
        except Unrepeatable as refusal:  # the numbers are drawn already, so they must not be drawn again
            self.listener.interrupt(refusal.cause.code, name)
            return written[0].copy_(buffers)


def _needs_grad(tree: object) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors_in(tree))


def _buffer_like(tensor: torch.Tensor, device: wp.Device) -> torch.Tensor:
    with torch.inference_mode(False):  # it is written after the step's own inference mode has ended
        return torch.empty_like(tensor, device=device.alias)


def _empty_results(device: wp.Device, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), (args, kwargs))
    kwargs = {
        name: None if name == "generator" else "meta" if name == "device" else value for name, value in kwargs.items()
    }
    return tree_map_only(torch.Tensor, lambda meta: _buffer_like(meta, device), func(*args, **kwargs))


def _draw_into(buffers: list[torch.Tensor], func: OpOverload, args: Arguments, kwargs: Keywords) -> None:
    for buffer, drawn in zip(buffers, _tensors_in(func(*args, **kwargs)), strict=True):
        buffer.copy_(drawn)
