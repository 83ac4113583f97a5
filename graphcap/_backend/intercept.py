"""Warp's entry points, redirected to the listener. Other threads' calls pass through unchanged."""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import warp as wp
import warp._src.context as context

from graphcap._backend import cpython, kernels, warp_api
from graphcap._backend.gate import gate, site_of
from graphcap._backend.listener import run_in_order, slot
from graphcap._backend.ops import UserGraph
from graphcap._backend.runtime import Stream, core, current_stream, handle_of, internal, runtime
from graphcap._backend.swap import Swap

_normalize_dim = internal(context, "_normalize_launch_dim")


def _launch(
    kernel: Any,
    dim: Any,
    inputs: Any,
    outputs: Any,
    adj_inputs: Any,
    adj_outputs: Any,
    device: Any,
    stream: Any,
    adjoint: Any,
    record_tape: Any,
    record_cmd: Any,
    max_blocks: Any,
    block_dim: Any,
) -> Any:
    if slot.thread == get_ident() and not record_cmd:
        listener = slot.listener
        try:
            pack = listener.packers[kernel, block_dim, max_blocks, adjoint]
            state = context.runtime
            where = stream or (state.default_device if device is None else state.get_device(device))._stream
            if where is listener.stream:
                op = pack(dim, inputs, outputs, adj_inputs, adj_outputs)
                listener.ops.append(op)
                if state.tape is None:
                    return None
            else:
                op = None
        except kernels.PACKING_ERRORS:
            op = None
        head = (kernel, dim, inputs, outputs, adj_inputs, adj_outputs, device, stream, adjoint, record_tape)
        site = op.site if op is not None else cpython.untraced(_note_launch, listener, head, max_blocks, block_dim)
        if site is not None and record_tape and context.runtime.tape:
            _record_on_tape(context.runtime.tape, site, dim, inputs, outputs)
        return None
    head = (kernel, dim, inputs, outputs, adj_inputs, adj_outputs, device, stream, adjoint, record_tape)
    return run_in_order(_LAUNCH.original, *head, record_cmd, max_blocks, block_dim)


def _note_launch(listener: Any, head: tuple[Any, ...], max_blocks: Any, block_dim: Any) -> kernels.Kernel | None:
    """Through Warp's own checks. None if Warp has dealt with the launch, tape and all."""
    kernel, _, *arguments, _, stream, adjoint, _ = head
    command = _LAUNCH.original(*head, True, max_blocks, block_dim)
    site = None if command is None else _note_command(listener, command, stream)
    if site is None and command is not None:
        listener.unnoted(_LAUNCH.original, *head, False, max_blocks, block_dim)
    elif site is not None and listener.wants_packers and (packer := kernels.make_packer(site, arguments)) is not None:
        listener.packers[kernel, block_dim, max_blocks, adjoint] = packer
    return site


def _note_command(listener: Any, command: Any, stream: Stream | None) -> kernels.Kernel | None:
    if not kernels.is_plain(command):
        listener.interrupt(f"launches {command.kernel.key}, which Warp expands into several steps", eager=True)
        return None
    if kernels.has_foreign_array(command):
        listener.interrupt(f"gives {command.kernel.key} an array that is neither Warp's nor torch's")
        return None
    listener.hold([value for value in command.fwd_args or () if not isinstance(value, (wp.array, *warp_api.BUNDLES))])
    key = kernels.site_key(command)
    site: kernels.Kernel = listener.sites.get(key) or listener.sites.setdefault(key, kernels.Kernel(command))
    if not command.bounds.size:
        return site
    where = handle_of(stream or current_stream(site.device))
    return site if listener.note(site, kernels.packed(command), where) else None


def _record_on_tape(tape: Any, site: kernels.Kernel, dim: Any, inputs: Any, outputs: Any) -> None:
    frame = sys._getframe(3)
    caller = {"file": frame.f_code.co_filename, "lineno": frame.f_lineno, "func": frame.f_code.co_name}
    dim, _ = _normalize_dim(dim)
    tape.record_launch(
        site.kernel, dim, site.max_blocks, inputs, outputs, site.device, site.block_dim, {"caller": caller}
    )
    if wp.config.verify_autograd_array_access:
        tape._check_kernel_array_access(site.kernel, [*inputs, *outputs])


def _hook(function: Any) -> Callable[[Callable[..., Any]], Swap]:
    """Have the noting thread's calls of ``function`` go to ``handler(listener, original, *arguments)``."""

    def make(handler: Callable[..., Any]) -> Swap:
        def route(*args: Any, **kwargs: Any) -> Any:
            if slot.thread == get_ident():
                return handler(slot.listener, swap.original, *args, **kwargs)
            return run_in_order(functools.partial(swap.original, *args, **kwargs))

        swap = Swap(function, route)
        return swap

    return make


def splitting(function: Any, what: str) -> Swap:
    """Have ``function`` run at once and unnoted, after the pending work."""

    def handler(listener: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        listener.interrupt(what)
        return listener.unnoted(functools.partial(original, *args, **kwargs))

    return _hook(function)(handler)


@_hook(wp.Launch.launch)
def _launch_command(listener: Any, original: Any, command: Any, stream: Stream | None) -> None:
    if _note_command(listener, command, stream) is None:
        listener.unnoted(original, command, stream)


@_hook(internal(wp, "array._init_from_data"))
def _from_data(listener: Any, original: Any, array: Any, data: Any, *rest: Any) -> None:
    device = runtime().get_device(rest[2])
    if device.is_cuda and hasattr(data, "__cuda_array_interface__"):  # a view, not a copy
        original(array, data, *rest)
    else:
        listener.interrupt("uploads host data")
        listener.unnoted(original, array, data, *rest)


def _finalize(array: Any) -> None:
    """Any allocator but Warp's own may hand memory on at once, so its arrays outlive the pending work."""
    deleter = getattr(array, "deleter", None)
    foreign = deleter is not None and type(getattr(deleter, "__self__", None)).__module__ != context.__name__
    if (foreign or hasattr(array, "_tensor")) and slot.thread == get_ident():
        slot.listener.after_pending(functools.partial(_FINALIZE.original, array))
    else:
        _FINALIZE.original(array)


def _is_flag(condition: Any) -> bool:
    return isinstance(condition, wp.array) and condition.dtype is wp.int32 and bool(condition.ptr)


def _branch(body: Any, stream: Stream | None, kwargs: dict[str, Any]) -> Any:
    if isinstance(body, wp.Graph):
        return wp.capture_launch, (body, stream), {}
    return None if body is None else (body, (), kwargs)


@_hook(wp.capture_if)
def _capture_if(
    listener: Any,
    original: Any,
    /,
    condition: Any,
    on_true: Any = None,
    on_false: Any = None,
    stream: Any = None,
    **kw: Any,
) -> None:
    branches = [_branch(on_true, stream, kw), _branch(on_false, stream, kw)]
    if not (any(branches) and _is_flag(condition) and listener.note_conditional(condition, stream, branches)):
        original(condition, on_true, on_false, stream, **kw)


@_hook(wp.capture_while)
def _capture_while(
    listener: Any, original: Any, /, condition: Any, while_body: Any, stream: Any = None, **kw: Any
) -> None:
    body = _branch(while_body, stream, kw)
    if not (body and _is_flag(condition) and listener.note_conditional(condition, stream, [body])):
        original(condition, while_body, stream, **kw)


@_hook(wp.capture_launch)
def _capture_launch(listener: Any, original: Any, graph: Any, stream: Stream | None) -> None:
    where = handle_of(stream or current_stream(graph.device))
    if not listener.note_graph(graph, site_of(UserGraph, graph.device, original), where):
        listener.unnoted(original, graph, stream)


@_hook(wp.capture_begin)
def _capture_begin(listener: Any, original: Any, device: Any, stream: Any, *options: Any) -> None:
    chosen = stream.device if stream is not None else runtime().get_device(device)
    _, external, savable, _ = options
    begin = functools.partial(original, device, stream, *options)
    if chosen.is_cpu or external or savable or not listener.begin_draft(stream or chosen.stream, begin):
        listener.interrupt("opens a capture of its own", eager=True)
        begin()


@_hook(wp.capture_end)
def _capture_end(listener: Any, original: Any, device: Any, stream: Any) -> Any:
    return listener.end_draft() or original(device, stream)


_LAUNCH = Swap(wp.launch, _launch)
_FINALIZE = Swap(wp.array.__del__, _finalize)
SWAPS = [
    *(_LAUNCH, _FINALIZE, _launch_command, _from_data),
    *(_capture_if, _capture_while, _capture_launch, _capture_begin, _capture_end),
    splitting(wp.array.numpy, "reads an array on the host with .numpy()"),
]


def install(listener: Any, swaps: list[Swap]) -> None:
    state, _ = runtime(), core()  # core() must first see the library itself
    slot.listener, slot.thread = listener, get_ident()
    state.core = gate
    state.cpu_device.memset, state.cpu_device.memtile = gate.wp_memset_host, gate.wp_memtile_host
    for swap in swaps:
        swap.function.__code__ = swap.redirect


def uninstall(swaps: list[Swap]) -> None:
    library, state = core(), runtime()
    for swap in swaps:
        swap.function.__code__ = swap.code
    state.core = library
    state.cpu_device.memset, state.cpu_device.memtile = library.wp_memset_host, library.wp_memtile_host
    slot.listener, slot.thread = None, 0
