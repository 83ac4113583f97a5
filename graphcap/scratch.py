"""Temporary arrays from a pool that is safe to use next to graphs. See docs/memory.md."""

import weakref
from collections import deque
from collections.abc import Sequence
from math import prod
from operator import index
from typing import Any

import warp as wp

from graphcap._context.pool import BlockPool
from graphcap._context.temporary import Temporary, borrow_from
from graphcap._cpython.weak import private
from graphcap._ir.causes import Code
from graphcap._ir.listener import is_recording, needs_host

__all__ = [
    "Temporary",
    "TemporaryStore",
    "borrow_temporary",
    "borrow_temporary_like",
    "capture_event",
    "set_default_temporary_store",
    "synchronize_event",
]

_MAX_DIMENSIONS = 4
_MAX_EXTENT = 2**31 - 1


class TemporaryStore:
    """A thread-safe pool of memory for temporary arrays, on any number of devices."""

    def __init__(self) -> None:
        self._pools: dict[tuple[str, bool], BlockPool] = {}

    def borrow(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        device: wp.DeviceLike = None,
        pinned: bool = False,
        requires_grad: bool = False,
    ) -> Temporary:
        """Lend an uninitialised array, whose gradient, if it has one, is zero.

        It uses the smallest free buffer that fits. If none does, the new one is at least 1.5 times the largest.
        """
        shape = _as_shape(shape)
        nbytes = prod(shape) * _item_size(dtype)
        # A stage that is recording gives its allocations memory that its graph owns.
        if nbytes == 0 or is_recording():
            return Temporary(shape=shape, dtype=dtype, device=device, pinned=pinned, requires_grad=requires_grad)
        device = wp.get_device(device)
        key = (device.alias, bool(pinned) and device.is_cpu)
        pool = self._pools.get(key) or self._pools.setdefault(key, BlockPool(device, pinned=key[1]))
        if not requires_grad:
            return borrow_from(pool, nbytes, shape, dtype)
        grad = borrow_from(pool, nbytes, shape, dtype)
        grad.zero_()
        return borrow_from(pool, nbytes, shape, dtype, grad)

    def clear(self) -> None:
        """Free every buffer that is neither lent nor part of a live graph."""
        for pool in list(self._pools.values()):
            pool.clear()

    @property
    def bytes_held(self) -> int:
        """The total size of the store's buffers, free or not."""
        return sum(pool.usage()[0] for pool in list(self._pools.values()))

    @property
    def bytes_lent(self) -> int:
        """The size of the buffers that are with a borrower or belong to a live graph."""
        return sum(pool.usage()[1] for pool in list(self._pools.values()))


_default_store: TemporaryStore | None = None


def set_default_temporary_store(store: TemporaryStore | None) -> None:
    """Choose the store that serves the whole process where ``None`` is passed for one. ``None`` means no pooling."""
    global _default_store
    _check_store(store)
    _default_store = store


def borrow_temporary(
    store: TemporaryStore | None,
    shape: int | Sequence[int],
    dtype: Any,
    *,
    device: wp.DeviceLike = None,
    pinned: bool = False,
    requires_grad: bool = False,
) -> Temporary:
    """Borrow from ``store``, or else from the default store. With neither, allocate plainly."""
    _check_store(store)
    if store is None:
        store = _default_store
    if store is not None:
        return store.borrow(shape, dtype, device=device, pinned=pinned, requires_grad=requires_grad)
    _item_size(dtype)
    return Temporary(shape=_as_shape(shape), dtype=dtype, device=device, pinned=pinned, requires_grad=requires_grad)


def borrow_temporary_like(array: wp.array, store: TemporaryStore | None = None) -> Temporary:
    """Borrow a contiguous array with the shape, type, device, pinning and ``requires_grad`` of ``array``."""
    if not wp.types.is_array(array):
        raise TypeError(f"borrow_temporary_like(array, store) needs a Warp array first, not {type(array).__name__}")
    return borrow_temporary(
        store,
        array.shape,
        array.dtype,
        device=array.device,
        # Indexed and Fabric arrays lack these two.
        pinned=getattr(array, "pinned", False),
        requires_grad=getattr(array, "requires_grad", False),
    )


_idle_events: dict[str, deque[wp.Event]] = {}
_lent_events: weakref.WeakKeyDictionary[wp.Event, deque[wp.Event]] = private(weakref.WeakKeyDictionary())


def capture_event(device: wp.DeviceLike = None) -> wp.Event | None:
    """Record a pooled event on the device's current stream. On the CPU, where work is synchronous, return None."""
    device = wp.get_device(device)
    if not device.is_cuda:
        return None
    needs_host(Code.RECORDS_EVENT)
    idle = _idle_events.setdefault(device.alias, deque())
    try:
        event = idle.pop()
    except IndexError:
        event = wp.Event(device)
    _lent_events[event] = idle
    return device.stream.record_event(event)


def synchronize_event(event: wp.Event | None) -> None:
    """Wait for an event and, if it came from ``capture_event``, give it back. ``None`` is ignored."""
    if event is None:
        return
    if not isinstance(event, wp.Event):
        raise TypeError(f"expected the wp.Event or None that capture_event returned, not {type(event).__name__}")
    needs_host(Code.WAITS)
    wp.synchronize_event(event)
    # Only once per loan, or two callers would later share the event.
    idle = _lent_events.pop(event, None)
    if idle is not None:
        idle.append(event)


def _check_store(store: object) -> None:
    if store is not None and not isinstance(store, TemporaryStore):
        kind = type(store)
        raise TypeError(
            f"store must be a graphcap.scratch.TemporaryStore or None, not {kind.__module__}.{kind.__qualname__}"
        )


def _as_shape(shape: Any) -> tuple[int, ...]:
    """Check a shape before any memory is set aside for it."""
    try:
        extents = tuple(map(index, shape)) if hasattr(shape, "__iter__") else (index(shape),)
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of integers, not {shape!r}") from None
    if not 0 < len(extents) <= _MAX_DIMENSIONS:
        raise ValueError(f"shape must have 1 to {_MAX_DIMENSIONS} dimensions, not {shape!r}")
    for extent in extents:
        if not 0 <= extent <= _MAX_EXTENT:
            raise ValueError(f"each dimension of shape must be between 0 and {_MAX_EXTENT}, not {shape!r}")
    return extents


def _item_size(dtype: Any) -> int:
    if dtype is float or dtype is int:
        return 4
    if dtype is bool:
        return 1
    try:
        size: int = wp.types.type_size_in_bytes(dtype)
    except (TypeError, AttributeError):
        raise TypeError(f"dtype must be a concrete Warp type, such as float or wp.vec3, not {dtype!r}") from None
    return size
