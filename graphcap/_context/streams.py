"""Decides which stream work goes to. No other module does."""

import dataclasses
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import warp as wp

from graphcap import _torch
from graphcap._context import scopes
from graphcap._cpython.interrupts import unlocking
from graphcap._warp.runtime import core, is_capturing


class StreamPolicy(Protocol):
    """The type of a function that chooses a stream, for ``register_stream_policy``.

    It takes a CUDA ``wp.Device``, and returns a ``wp.Stream`` of that device, or None for Warp's current stream.

    Examples:
        >>> import graphcap, warp as wp
        >>> def null_stream(device: wp.Device) -> wp.Stream:
        ...     return device.null_stream
        >>> policy: graphcap.StreamPolicy = null_stream
        >>> graphcap.register_stream_policy("null", policy)
        >>> print(graphcap.LaunchContext.for_call("cpu", "null").stream)  # the CPU has no streams
        None
    """

    def __call__(self, device: wp.Device, /) -> wp.Stream | None: ...


@dataclasses.dataclass(eq=False)
class _Scope:
    device: wp.Device
    stream: wp.Stream
    before: wp.Stream


_wrappers: dict[tuple[str, int], wp.Stream] = {}
_open_scopes: list[_Scope] = []
_lock = threading.RLock()


def wrapper_of(device: wp.Device, handle: int) -> wp.Stream:
    """Return the ``wp.Stream`` for a raw handle. It is kept for good, as collecting one unregisters the handle."""
    if not handle:
        return device.null_stream
    if handle == device.stream.cuda_stream:
        return device.stream
    key = (device.alias, handle)
    if key not in _wrappers:
        # Warp keeps no list of its streams, and one that it owns must not be wrapped again
        with unlocking(_lock), _lock:
            known = (s for s in gc.get_referrers(wp.Stream) if type(s) is wp.Stream and s.cuda_stream == handle)
            _wrappers[key] = _wrappers.get(key) or next(known, None) or wp.Stream(device, cuda_stream=handle)
    return _wrappers[key]


def warp_stream(device: wp.Device) -> wp.Stream:
    """Return Warp's current stream, as it would be without the scopes of other threads and tasks."""
    stream, mine = device.stream, scopes.settings().streams
    for scope in reversed(_open_scopes):
        if scope.stream is stream and scope not in mine:
            stream = scope.before
    return stream


def torch_stream(device: wp.Device) -> wp.Stream:
    if _torch.loaded() is None:
        raise ValueError("the stream policy 'torch' needs torch to be imported")
    return wrapper_of(device, _torch.side_stream(device.ordinal))


def ambient_stream(device: wp.Device) -> wp.Stream | None:
    """Return the stream of this thread's or task's innermost scope on the device, if it has one."""
    return next((scope.stream for scope in reversed(scopes.settings().streams) if scope.device is device), None)


def capturing_torch_stream(device: wp.Device) -> wp.Stream | None:
    handle = _torch.side_stream(device.ordinal)
    return wrapper_of(device, handle) if handle and core().wp_cuda_stream_is_capturing(handle) else None


def _auto(device: wp.Device) -> wp.Stream | None:
    return ambient_stream(device) or capturing_torch_stream(device)


_BUILT_IN: dict[str, StreamPolicy] = {"auto": _auto, "warp": warp_stream, "torch": torch_stream}
_policies = dict(_BUILT_IN)


def register_stream_policy(name: str, policy: StreamPolicy) -> None:
    """Give a name to a way of choosing a stream, which ``stream=`` of ``captured`` and ``LaunchContext`` then accepts.

    The names "auto", "warp" and "torch" are built in. The last two stand for those libraries' current streams.

    Args:
        name: The name, for the whole process. An earlier policy of this name is replaced.
        policy: It is asked for the stream on every call, for CUDA devices only.

    Raises:
        ValueError: The name is built in.

    Examples:
        >>> import graphcap, warp as wp
        >>> side = {device.alias: wp.Stream(device) for device in wp.get_cuda_devices()}
        >>> graphcap.register_stream_policy("side", lambda device: side[device.alias])
        >>> x, clear = wp.ones(2), graphcap.captured(lambda x: x.zero_(), stream="side")
        >>> clear(x)
        >>> x.numpy().tolist()
        [0.0, 0.0]
    """
    if not isinstance(name, str) or not callable(policy):
        raise TypeError(f"register_stream_policy takes a name and a callable, not {name!r} and {policy!r}")
    if name in _BUILT_IN:
        raise ValueError(f"the stream policy {name!r} is built in; choose another name")
    _policies[name] = policy


def check_choice(choice: object, what: str = "stream") -> None:
    if isinstance(choice, str):
        if choice not in _policies:
            raise ValueError(f"unknown stream policy {choice!r}; the known ones are {', '.join(map(repr, _policies))}")
    elif choice is not None and not isinstance(choice, wp.Stream):
        hint = "; for torch's current stream, pass 'torch'" if type(choice).__module__.startswith("torch") else ""
        raise TypeError(f"{what} must be a wp.Stream, a policy name or None, not {type(choice).__name__}{hint}")


def choose(
    device: wp.Device, stream: wp.Stream | str | None, default: wp.Stream | str | None = None
) -> wp.Stream | None:
    """Take the first of ``stream``, an enclosing scope, ``default``, torch's capturing stream and Warp's stream."""
    check_choice(stream)
    check_choice(default, "default")
    choice = None if stream == "auto" else stream
    if choice is None:
        choice = (device.is_cuda and ambient_stream(device)) or default or "auto"
    if isinstance(choice, str):
        if device.is_cpu:
            return None
        name, choice = choice, _policies[choice](device) or warp_stream(device)
        if not isinstance(choice, wp.Stream):
            raise TypeError(f"the stream policy {name!r} returned {type(choice).__name__}, not a wp.Stream")
    if choice.device != device:
        raise ValueError(f"the stream belongs to {choice.device}, but the work is on {device}")
    return choice


def enter(device: wp.Device, stream: wp.Stream, undos: list[Callable[[], object]]) -> None:
    """Make a stream Warp's current one, in step with the one before, now and when ``undos`` are called."""
    with unlocking(_lock), _lock:
        scope = _Scope(device, stream, device.stream)
        # A capture cannot wait for work outside it; the other way round the stream becomes a branch of the capture.
        ordered = stream is not scope.before and (
            not is_capturing(device, stream) or is_capturing(device, scope.before)
        )
        undos += [functools.partial(_leave, scope, ordered), scopes.restorer()]
        _open_scopes.append(scope)
        device.set_stream(stream, ordered)
    scopes.change(streams=(*scopes.settings().streams, scope))


@contextmanager
def using(device: wp.Device, stream: wp.Stream | None) -> Iterator[None]:
    undos: list[Callable[[], object]] = []  # no ``Undoing``, as the scopes of tasks need not nest
    try:
        if stream is not None:
            enter(device, stream, undos)
        yield
    finally:
        for undo in reversed(undos):
            undo()


def _leave(scope: _Scope, ordered: bool) -> None:
    """End a scope. The scopes of different threads or tasks may end in any order."""
    with unlocking(_lock), _lock:
        on_device = [other for other in _open_scopes if other.device is scope.device]
        if scope not in on_device:
            return
        if ordered and is_capturing(scope.device, scope.stream) == is_capturing(scope.device, scope.before):
            scope.before.wait_stream(scope.stream)
        if on_device[-1] is scope:
            scope.device.set_stream(scope.before, False)
        else:
            on_device[on_device.index(scope) + 1].before = scope.before
        _open_scopes.remove(scope)
