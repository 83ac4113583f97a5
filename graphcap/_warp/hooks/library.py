"""Stands in for Warp's native library while work is recorded, so that no native call can overtake that work."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from graphcap._ir.listener import Listener, active, own_listener, run_in_order
from graphcap._ir.ops import Primitive
from graphcap._warp import natives
from graphcap._warp.blocks import CURRENT_STREAM
from graphcap._warp.natives import NativeRole
from graphcap._warp.ops.basic import Copy, Fill, Native, WideFill, by_value, primitive_of
from graphcap._warp.ops.device_kernels import LONGEST_PATTERN
from graphcap._warp.runtime import core, device_of, runtime

_FREES = ("wp_free_host", "wp_free_device_async", "wp_free_device_default")

_Function = Callable[..., Any]
_Arguments = tuple[Any, ...]


class _Library:
    def __getattr__(self, symbol: str) -> Any:
        real = getattr(core(), symbol)
        handler = _HANDLERS.get(symbol) or _BY_ROLE.get(natives.role_of(symbol))
        if handler is None:
            function = real
        elif symbol in _FREES:
            function = functools.partial(_free, symbol, real)
        else:
            function = functools.partial(_route, handler, symbol, real)
        setattr(self, symbol, function)
        return function

    @contextmanager
    def handling(self, handlers: Mapping[str, _Function]) -> Iterator[None]:
        """Give the recording thread's calls of some symbols to other handlers for a while."""
        try:
            for symbol, handler in handlers.items():
                setattr(self, symbol, functools.partial(_route, handler, symbol, getattr(core(), symbol)))
            yield
        finally:
            for symbol in handlers:
                vars(self).pop(symbol, None)


def _route(handler: _Function, symbol: str, real: _Function, *args: Any) -> Any:
    if (listener := own_listener()) is not None:
        return handler(listener, symbol, real, args)
    return run_in_order(real, *args)


def _free(symbol: str, real: _Function, *args: Any) -> None:
    listener = active.listener  # any thread may drop a temporary
    if listener is None or not listener.arena.give_back(args[0 if symbol == "wp_free_host" else 1]):
        _route(_release, symbol, real, *args)


def _release(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> bool:
    listener.pending.after(functools.partial(real, *args))
    return True


def _unknown(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    listener.interrupt(natives.code_for(symbol), symbol.removeprefix("wp_"))
    return real(*args)


def _allocate(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    context, size = (None, args[0]) if symbol == "wp_alloc_host" else args[:2]
    return listener.arena.take((symbol, context), size)


def _record(
    listener: Listener,
    real: _Function,
    args: _Arguments,
    primitive: Primitive,
    data: object,
    stream: Any = CURRENT_STREAM,
) -> Any:
    stream = getattr(stream, "value", stream)
    if primitive.device.is_cpu:
        stream = None
    elif stream == CURRENT_STREAM.value:
        stream = primitive.device.stream.cuda_stream
    return listener.record(primitive, data, stream) or real(*args)


def _native(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    if symbol.endswith("_host"):
        device = runtime().cpu_device
    elif natives.role_of(symbol) is NativeRole.NODE:
        device = device_of(args[0])
    elif not natives.takes_a_handle(symbol) or len(runtime().cuda_devices) == 1:
        device = device_of(None)
    else:  # only the handle knows which of several devices it is on
        return _unknown(listener, symbol, real, args)
    return _record(listener, real, args, primitive_of(Native, device, symbol), tuple(map(by_value, args)))


def _memset(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    if symbol.endswith("_host"):
        device, (address, value, size), stream = runtime().cpu_device, args, None
    else:
        device, (_, address, value, size, stream) = device_of(args[0]), args
    return not size or _record(
        listener, real, args, primitive_of(Fill, device), (address, size, bytes([value & 255])), stream
    )


def _memtile(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    on_host = symbol.endswith("_host")
    address, source, length, count = args[-4:]
    pattern = ctypes.string_at(source, length)
    if pattern == pattern[:4] * (length // 4):
        pattern = pattern[:4]
    if len(pattern) > LONGEST_PATTERN:
        return _native(listener, symbol, real, (*args[:-3], pattern, length, count))
    device = runtime().cpu_device if on_host else device_of(args[0])
    primitive = primitive_of(WideFill if 8 % len(pattern) else Fill, device)
    return not count or _record(listener, real, args, primitive, (address, length * count, pattern))


def _memcpy(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    if symbol == "wp_memcpy_h2h":
        device, (address, source, size), stream = runtime().cpu_device, args, None
    else:
        device, (_, address, source, size, stream) = device_of(args[0]), args
    return not size or _record(listener, real, args, primitive_of(Copy, device), (address, size, source), stream)


def _wait_stream(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> None:
    # Recorded work keeps the order of the program, so a fork or join only says which streams must be kept in step.
    listener.pending.streams.update(args[:2])
    if not listener.captures.is_open:
        real(*args)


def _is_capturing(listener: Listener, symbol: str, real: _Function, args: _Arguments) -> Any:
    return listener.captures.is_open or real(*args)


_BY_ROLE: dict[NativeRole, _Function] = {
    NativeRole.RELEASE: _release,
    NativeRole.NODE: _native,
    NativeRole.STREAM_NODE: _native,
    NativeRole.SCRATCH: _native,
    NativeRole.SORT: _native,
    NativeRole.BETWEEN: _native,
    NativeRole.UNKNOWN: _unknown,
}
_HANDLERS: dict[str, _Function] = {
    "wp_alloc_host": _allocate,
    "wp_alloc_device_async": _allocate,
    "wp_alloc_device_default": _allocate,
    "wp_memset_host": _memset,
    "wp_memset_device": _memset,
    "wp_memtile_host": _memtile,
    "wp_memtile_device": _memtile,
    "wp_memcpy_h2h": _memcpy,
    "wp_memcpy_d2d": _memcpy,
    "wp_cuda_stream_wait_stream": _wait_stream,
    "wp_cuda_stream_is_capturing": _is_capturing,
}

library = _Library()
