"""Hears every torch op of the noting thread, and records it, or has the pending work run before it."""

import functools
import weakref
from threading import get_ident
from typing import Any

import torch
import warp as wp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphcap._backend import torch_sites
from graphcap._backend import torch_tensors as tensors
from graphcap._backend.footprint import Span
from graphcap._backend.intercept import splitting
from graphcap._backend.listener import run_in_order, slot
from graphcap._backend.runtime import Device, handle_of
from graphcap._backend.torch_state import side_stream

aten = torch.ops.aten
_DEPENDS_ON_DATA = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount", "item")
_DRAWS_WITHOUT_DATA = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_DRAWS_IN_PLACE = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}

# These reach the device, or read from it, without passing the dispatcher.
_SWAPS = [
    splitting(torch._tensor_str._str, "prints a tensor"),
    splitting(torch.cuda.synchronize, "waits for the device"),
    splitting(torch.cuda.set_stream, "changes torch's stream"),
    splitting(torch.cuda.Stream.synchronize, "waits for a stream"),
    splitting(torch.cuda.Event.record, "records a torch event"),
    splitting(torch.cuda.CUDAGraph.replay, "replays a torch graph"),
]


@functools.cache
def _is_pure_view(func: Any) -> bool:
    """In inference mode ``reshape`` and its like arrive whole: they are marked as views, but may copy."""
    return bool(func.is_view) and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    writes = [a.name for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in func.__name__:  # their schemas do not admit to updating the running statistics
        writes += ["running_mean", "running_var"]
    return _tensors_in([given.get(name) for name in writes])


class TorchOps(TorchDispatchMode):  # type: ignore[no-untyped-call]
    swaps = _SWAPS

    def __init__(self, listener: Any, records: bool) -> None:
        self.listener, self.records = weakref.proxy(listener), records
        self.count = 0
        self.pool: torch_sites.Pool | None = None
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
            torch_sites.release_retired_pools()
        torch._C._push_on_torch_dispatch_stack(self)

    def leave(self) -> None:
        depth = torch._C._len_torch_dispatch_stack()
        if depth and torch._C._get_dispatch_stack_at(depth - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = functools.partial(func, *args, **kwargs)
        if slot.thread != get_ident() or slot.listener.torch is not self:
            return run_in_order(run)
        listener = self.listener
        recording = self.records and listener.hazard is None
        if _is_pure_view(func) and not (recording and (func is aten.lift_fresh.default or self._needs_grad(args))):
            return run()
        self.count += 1
        problem = "runs a torch op"
        if recording:
            outcome = self._record(func, args, kwargs)
            if not isinstance(outcome, _Problem):
                return outcome
            problem = outcome.what
        listener.interrupt(f"{problem} ({func.__name__.removesuffix('.default')})")
        return listener.unnoted(run)

    @staticmethod
    def _needs_grad(*trees: Any) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors_in(*trees))

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        given, name = _tensors_in(args, kwargs), func.overloadpacket.__name__
        if self._needs_grad(given):
            return _Problem("takes part in torch's autograd")
        if func is aten.lift_fresh.default:
            return self._lift(args[0])
        if torch.Tag.data_dependent_output in func.tags or name in _DEPENDS_ON_DATA:
            return _Problem("needs a tensor's values on the host")
        if not all(map(tensors.is_ordinary, given)) or func.namespace != "aten" or name.startswith(("resize", "set_")):
            return _Problem("runs a torch op that a graph cannot hold")
        places = {tensor.device for tensor in given if tensor.data_ptr() not in self._scalars or tensor.is_cuda}
        places |= {torch.device(kwargs["device"])} if kwargs.get("device") is not None else set()
        ordinals = {torch.cuda.current_device() if p.index is None else p.index for p in places if p.type == "cuda"}
        if len(ordinals) != 1 or any(place.type != "cuda" for place in places):
            if name == "scalar_tensor":
                return self._lift(func(*args, **kwargs))
            return _Problem("runs a torch op on the CPU, which no graph records")
        device = wp.get_cuda_device(ordinals.pop())
        if not self._joins(device, name):
            return _Problem("runs a torch op on a second device")
        if torch.Tag.inplace_view in func.tags and not all(self._is_made(tensor) for tensor in given):
            return _Problem("changes the shape of a tensor in place")
        seeded = torch.Tag.nondeterministic_seeded in func.tags and not func.is_view
        if seeded and not self.listener.is_in_capture and not self._is_capturable(device, func, args, kwargs):
            return self._draw(device, func, args, kwargs)
        if seeded and self.listener.is_rehearsing and "attention" not in name and self.listener.is_in_capture:
            return _Problem("draws random numbers")
        return self._capture(device, func, args, kwargs)

    def _joins(self, device: Device, name: str) -> bool:
        stream = side_stream(device.ordinal) or None
        if stream is None and device.stream.is_blocking:  # CUDA orders these two by itself
            stream = handle_of(device.stream)
        return bool(self.listener.takes(device, stream, f"torch's {name}"))

    def _is_made(self, tensor: torch.Tensor) -> bool:
        return tensors.storage_span(tensor) in self.made

    def _lift(self, tensor: torch.Tensor) -> Any:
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

    def _is_capturable(self, device: Device, func: Any, args: Any, kwargs: Any) -> bool:
        """Some ops, such as attention, draw numbers only for some arguments."""
        if not any(word in func.__name__ for word in ("attention", "dropout", "rnn", "lstm", "gru")):
            return False
        return not isinstance(self._try(device, func, args, kwargs), _Problem)

    def _try(self, device: Device, func: Any, args: Any, kwargs: Any) -> Any:
        self.pool = self.pool or torch_sites.Pool(device)
        work = functools.partial(torch_sites.capture, self.pool, functools.partial(func, *args, **kwargs))
        try:
            result, graph = self.listener.unnoted(work)
        except RuntimeError:  # it needs the host, or it is wrong; run eagerly, it shows which
            return _Problem("runs a torch op that cannot be captured")
        touched = [tensors.span_of(tensor) for tensor in _tensors_in(args, kwargs) if tensor.is_cuda]
        written = [tensors.span_of(tensor) for tensor in _written(func, args, kwargs)]
        site = torch_sites.TorchOp(func.overloadpacket.__name__, self.pool, graph, touched, written)
        return (result, site) if site.is_self_contained() else _Problem("runs a torch op that uses the host")

    def _capture(self, device: Device, func: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view:
            outcome = self._try(device, func, args, kwargs)
            if isinstance(outcome, _Problem) or not outcome[1].nodes:
                return outcome if isinstance(outcome, _Problem) else outcome[0]
        originals: dict[int, torch.Tensor] = {}
        moved = self._redirect((args, kwargs), originals)
        outcome = _Problem("shares memory with a changing input") if moved is None else self._try(device, func, *moved)
        if isinstance(outcome, _Problem) and moved is not None and not all(t.is_cuda for t in _tensors_in(moved)):
            # In x[i] = 0.0 torch uploads the number and waits, unless the number is on the device already.
            moved = self.listener.unnoted(tree_map_only, torch.Tensor, lambda t: self._upload(t, device), moved)
            outcome = self._try(device, func, *moved) if not func.is_view else outcome
        if isinstance(outcome, _Problem):
            return outcome
        result, site = outcome
        inputs = {tensors.storage_span(tensor) for tensor in _tensors_in(moved)}
        self.made += {tensors.storage_span(tensor) for tensor in _tensors_in(result) if tensor.is_cuda} - inputs
        if site.nodes and not self.listener.note(site, (), handle_of(device.stream)):
            return _Problem("runs a torch op")
        if not site.nodes and func.overloadpacket is aten._unsafe_view:
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def _upload(self, tensor: torch.Tensor, device: Device) -> torch.Tensor:
        if not tensor.is_cuda:
            self.constants.append(tensor := tensor.to(device.alias))
        return tensor

    def _redirect(self, tree: Any, originals: dict[int, torch.Tensor]) -> Any:
        """The arguments with each changing input replaced by its stand-in; None if that has just become impossible."""
        stand_ins = self.listener.stand_ins
        if stand_ins is None or not stand_ins.items:
            return tree

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            span = tensors.span_of(tensor)
            item = stand_ins.holding(span)
            if item is None:
                return tensor
            other = tensors.view_maker(tensor, span[0] - item.span[0])(tensors.bytes_of(item.buffer))
            originals[id(other)] = tensor
            return other

        moved = tree_map_only(torch.Tensor, replace, tree)
        return moved if self.listener.stand_ins is stand_ins else None

    def _draw(self, device: Device, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        written, given = _written(func, args, kwargs), _tensors_in(args, kwargs)
        overwrites = len(given) == 1 and len(written) == 1
        independent = overwrites or not given or name in _DRAWS_WITHOUT_DATA
        self._draws_in_order |= not independent
        if self.listener.is_rehearsing or (written and not overwrites):
            return _Problem("draws random numbers")
        moved = (args, kwargs) if independent else self._redirect((args, kwargs), {})
        if moved is None:
            return _Problem("shares memory with a changing input")
        if overwrites:
            buffers = _buffer_like(written[0], device)
            args, kwargs = tree_map_only(torch.Tensor, lambda _: buffers, (args, kwargs))
            draw = functools.partial(func, *args, **kwargs)
        else:
            try:
                buffers = _empty_results(device, func, args, kwargs)
            except RuntimeError:
                return _Problem("draws random numbers")
            draw = functools.partial(_draw_into, _tensors_in(buffers), func, *moved)
            if name in _DRAWS_IN_PLACE:
                draw = functools.partial(getattr(buffers, _DRAWS_IN_PLACE[name]), generator=kwargs.get("generator"))
        self.made += [tensors.storage_span(buffer) for buffer in _tensors_in(buffers)]
        site = torch_sites.Draw(device, name, not self._draws_in_order)
        if not self.listener.note(site, (draw,), handle_of(device.stream)):
            return _Problem("draws random numbers")
        if overwrites:
            copied = self._capture(device, aten.copy_.default, (written[0], buffers), {})
            if isinstance(copied, _Problem):  # the numbers are drawn already, so they must not be drawn again
                self.listener.interrupt(copied.what)
                return written[0].copy_(buffers)
            return copied
        return tree_map_only(torch.Tensor, torch.Tensor.detach, buffers)


class _Problem:
    def __init__(self, what: str) -> None:
        self.what = what


def _buffer_like(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    with torch.inference_mode(False):  # it is written after the step's own inference mode has ended
        return torch.empty_like(tensor, device=device.alias)


def _empty_results(device: Device, func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), (args, kwargs))
    kwargs = {
        name: None if name == "generator" else "meta" if name == "device" else value for name, value in kwargs.items()
    }
    return tree_map_only(torch.Tensor, lambda meta: _buffer_like(meta, device), func(*args, **kwargs))


def _draw_into(buffers: list[torch.Tensor], func: Any, args: Any, kwargs: Any) -> None:
    for buffer, drawn in zip(buffers, _tensors_in(func(*args, **kwargs)), strict=True):
        buffer.copy_(drawn)
