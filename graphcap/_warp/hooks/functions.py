"""Hooks for Warp's conditionals and captures, and for the making, reading and freeing of arrays."""

import functools
from collections.abc import Callable
from typing import Any

import warp as wp

from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import Call, Listener, own_listener
from graphcap._warp import internals
from graphcap._warp.hooks.patcher import Handler, hook, redirect, split_at
from graphcap._warp.ops.basic import UserGraph, primitive_of
from graphcap._warp.runtime import can_simulate_capture, current_stream, handle_of, runtime


@hook(internals.init_from_data)
def _from_data(listener: Listener, original: Handler, array: wp.array, data: object, *rest: object) -> None:
    device = runtime().get_device(rest[2])
    if device.is_cuda and hasattr(data, "__cuda_array_interface__"):  # a view, not a copy
        original(array, data, *rest)
    else:
        listener.interrupt(Code.UPLOADS)
        listener.unrecorded(original, array, data, *rest)


def _finalize(array: wp.array) -> None:
    """Free an array, but after the pending work if its allocator is not Warp's own and may reuse the memory at once."""
    deleter = getattr(array, "deleter", None)
    foreign = deleter is not None and type(getattr(deleter, "__self__", None)).__module__ != internals.CONTEXT
    is_borrowed = hasattr(array, "_tensor") or not isinstance(getattr(array, "_ref", None), wp.array | None)
    if (foreign or is_borrowed) and (listener := own_listener()) is not None and not listener.has_lent(array):
        listener.pending.after(functools.partial(_FINALIZE.original, array))
    else:
        _FINALIZE.original(array)


def _record_conditional(listener: Listener, flag: wp.array, stream: wp.Stream | None, calls: list[Call | None]) -> bool:
    if not isinstance(flag, wp.array) or flag.dtype is not wp.int32 or not flag.ptr:
        return False  # Warp has its own error for this
    return listener.record_conditional(flag.device, flag.ptr, handle_of(stream or current_stream(flag.device)), calls)


def _branch(
    body: Callable[..., object] | wp.Graph | None, stream: wp.Stream | None, kwargs: dict[str, Any]
) -> Call | None:
    if isinstance(body, wp.Graph):
        return wp.capture_launch, (body, stream), {}
    return None if body is None else (body, (), kwargs)


@hook(internals.capture_if)
def _capture_if(
    listener: Listener,
    original: Handler,
    /,
    condition: wp.array,
    on_true: Any = None,
    on_false: object = None,
    stream: wp.Stream | None = None,
    **kw: object,
) -> None:
    branches = [_branch(on_true, stream, kw), _branch(on_false, stream, kw)]
    if not (any(branches) and _record_conditional(listener, condition, stream, branches)):
        original(condition, on_true, on_false, stream, **kw)


@hook(internals.capture_while)
def _capture_while(
    listener: Listener,
    original: Handler,
    /,
    condition: wp.array,
    while_body: Callable[..., object] | wp.Graph | None,
    stream: wp.Stream | None = None,
    **kw: object,
) -> None:
    body = _branch(while_body, stream, kw)
    if not (body and _record_conditional(listener, condition, stream, [body])):
        original(condition, while_body, stream, **kw)


@hook(internals.capture_launch)
def _capture_launch(listener: Listener, original: Handler, graph: wp.Graph, stream: wp.Stream | None) -> None:
    where = handle_of(stream or current_stream(graph.device))
    if not listener.record_graph(graph, primitive_of(UserGraph, graph.device, original), where):
        listener.unrecorded(original, graph, stream)


@hook(internals.capture_begin)
def _capture_begin(
    listener: Listener, original: Handler, device: wp.DeviceLike, stream: wp.Stream | None, *options: Any
) -> None:
    chosen = stream.device if stream is not None else runtime().get_device(device)
    _, external, savable, _ = options
    begin = functools.partial(original, device, stream, *options)
    is_plain = can_simulate_capture(chosen) and not external and not savable
    if not is_plain or not listener.begin_capture(chosen, stream or current_stream(chosen), begin):
        listener.interrupt(Code.OPENS_CAPTURE, severity=Severity.EAGER)
        begin()


@hook(internals.capture_end)
def _capture_end(listener: Listener, original: Handler, device: wp.DeviceLike, stream: wp.Stream | None) -> Any:
    return listener.captures.end() or original(device, stream)


_FINALIZE = redirect(internals.finalize_array, _finalize)
split_at(internals.array_to_numpy, Code.READS_ARRAY, "numpy")
