"""Stands in for Warp's native library while work is noted, so that no native call can overtake that work."""

import ctypes
import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

from graphcap._backend import natives
from graphcap._backend.device_kernels import LONGEST_PATTERN
from graphcap._backend.listener import run_in_order, slot
from graphcap._backend.natives import Native, Role
from graphcap._backend.ops import Copy, Fill, Site
from graphcap._backend.runtime import Device, core, device_of, runtime

_CURRENT_STREAM = ctypes.c_void_p(-1).value
_FREES = {
    "wp_alloc_host": "wp_free_host",
    "wp_alloc_device_async": "wp_free_device_async",
    "wp_alloc_device_default": "wp_free_device_default",
}
_sites: dict[tuple[Any, ...], Site] = {}


def site_of(kind: Callable[..., Site], device: Device, *details: Any) -> Site:
    """The one site of this kind on this device. Ops match only if their sites are the same object."""
    key = (kind, device.alias, details)
    return _sites.get(key) or _sites.setdefault(key, kind(device, *details))


class Gate:
    def __getattr__(self, symbol: str) -> Any:
        real = getattr(core(), symbol)
        handler = _HANDLERS.get(symbol) or _BY_ROLE.get(natives.role_of(symbol))
        if handler is None:
            function = real
        elif symbol in _FREES.values():
            function = functools.partial(_free, symbol, real)
        else:
            function = functools.partial(_route, handler, symbol, real)
        setattr(self, symbol, function)
        return function


def _route(handler: Callable[..., Any], symbol: str, real: Any, *args: Any) -> Any:
    if slot.thread == get_ident():
        return handler(slot.listener, symbol, real, *args)
    return run_in_order(real, *args)


def _free(symbol: str, real: Any, *args: Any) -> None:
    listener = slot.listener  # any thread may drop a temporary
    if listener is None or not listener.arena.give_back(args[0 if symbol == "wp_free_host" else 1]):
        _route(_release, symbol, real, *args)


def _release(listener: Any, symbol: str, real: Any, *args: Any) -> bool:
    listener.after_pending(functools.partial(real, *args))
    return True


def _unknown(listener: Any, symbol: str, real: Any, *args: Any) -> Any:
    listener.interrupt(natives.describe(symbol))
    return real(*args)


def _allocate(listener: Any, symbol: str, real: Any, *args: Any) -> Any:
    context, size = (None, args[0]) if symbol == "wp_alloc_host" else args[:2]
    return listener.arena.take((symbol, context), size)


def _note(listener: Any, real: Any, args: tuple[Any, ...], site: Site, data: Any, stream: Any = _CURRENT_STREAM) -> Any:
    stream = getattr(stream, "value", stream)
    if site.device.is_cpu:
        stream = None
    elif stream == _CURRENT_STREAM:
        stream = site.device.stream.cuda_stream
    return listener.note(site, data, stream) or real(*args)


def _native(listener: Any, symbol: str, real: Any, *args: Any) -> Any:
    if symbol.endswith("_host"):
        device = runtime().cpu_device
    elif natives.role_of(symbol) is Role.NODE:
        device = device_of(args[0])
    elif natives.role_of(symbol) is Role.SCRATCH or len(runtime().cuda_devices) == 1:
        device = device_of(None)
    else:  # only the handle knows which of several devices it is on
        return _unknown(listener, symbol, real, *args)
    return _note(listener, real, args, site_of(Native, device, symbol), natives.freeze(args))


def _memset(listener: Any, symbol: str, real: Any, *args: Any) -> Any:
    if symbol.endswith("_host"):
        device, (address, value, size), stream = runtime().cpu_device, args, None
    else:
        device, (_, address, value, size, stream) = device_of(args[0]), args
    return not size or _note(listener, real, args, site_of(Fill, device), (address, size, bytes([value & 255])), stream)


def _memtile(listener: Any, symbol: str, real: Any, *args: Any) -> Any:
    on_host = symbol.endswith("_host")
    address, source, length, count = args[-4:]
    pattern = ctypes.string_at(source, length)
    if pattern == pattern[:4] * (length // 4):
        pattern = pattern[:4]
    if len(pattern) > LONGEST_PATTERN and not on_host:
        return _native(listener, symbol, real, *args)
    device = runtime().cpu_device if on_host else device_of(args[0])
    # The pattern's length is part of the site, because it decides which kernel a graph uses.
    site = site_of(Fill, device) if 8 % len(pattern) == 0 else site_of(_wide_fill, device)
    return not count or _note(listener, real, args, site, (address, length * count, pattern))


def _wide_fill(device: Device) -> Site:
    return Fill(device)


def _memcpy(listener: Any, symbol: str, real: Any, *args: Any) -> Any:
    if symbol == "wp_memcpy_h2h":
        device, (address, source, size), stream = runtime().cpu_device, args, None
    else:
        device, (_, address, source, size, stream) = device_of(args[0]), args
    return not size or _note(listener, real, args, site_of(Copy, device), (address, size, source), stream)


def _wait_stream(listener: Any, symbol: str, real: Any, *args: Any) -> None:
    # Noted work keeps the order of the program, so a fork or join only says which streams must be kept in step.
    if not listener.join_streams(args[0], args[1]):
        real(*args)


def _is_capturing(listener: Any, symbol: str, real: Any, stream: Any) -> Any:
    return listener.is_drafting(stream) or real(stream)


_BY_ROLE: dict[Role, Callable[..., Any]] = {
    Role.RELEASE: _release,
    Role.NODE: _native,
    Role.SCRATCH: _native,
    Role.BETWEEN: _native,
    Role.UNKNOWN: _unknown,
}
_HANDLERS: dict[str, Callable[..., Any]] = {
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

gate = Gate()
