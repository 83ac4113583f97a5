"""Temporary arrays from a pool that is safe to use next to graphs. See docs/concepts/memory.md."""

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
    """A thread-safe pool of memory for temporary Warp arrays, on any number of devices.

    It does not lend memory that a graph, a stream or a tape may still use, and borrowing adds no allocation node to a
    graph. A ``captured`` step needs no store, as its temporaries come from memory that its graph owns.

    Examples:
        >>> from graphcap.scratch import TemporaryStore
        >>> store = TemporaryStore()
        >>> with store.borrow((64, 3), float) as forces:
        ...     forces.zero_()
        >>> store.bytes_held, store.bytes_lent
        (768, 0)
        >>> with store.borrow(100, int) as counts:  # this reuses the buffer
        ...     print(store.bytes_held, store.bytes_lent)
        768 768
    """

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
        """Lend an uninitialised array, in the smallest free buffer that fits or else in a new one.

        Args:
            shape: A length, or a sequence of one to four of them.
            dtype: A concrete Warp type, such as ``float`` or ``wp.vec3``.
            device: The device. None stands for Warp's current one.
            pinned: Whether memory on the CPU is pinned.
            requires_grad: Whether the array has a gradient, which starts at zero.

        Raises:
            TypeError: The shape does not consist of integers, or the type is not a concrete Warp type.
            ValueError: The shape has too few or too many dimensions, or a length that Warp cannot index.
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
    """Choose the store that ``borrow_temporary`` and ``borrow_temporary_like`` use when they are given none.

    Args:
        store: The default for the whole process. With None, as at the start, they allocate plainly.

    Examples:
        >>> from graphcap.scratch import TemporaryStore, borrow_temporary, set_default_temporary_store
        >>> store = TemporaryStore()
        >>> set_default_temporary_store(store)
        >>> with borrow_temporary(None, 16, float):
        ...     print(store.bytes_lent)
        64
        >>> set_default_temporary_store(None)
    """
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
    """Borrow an uninitialised array, in code for which a store is optional.

    The arguments after the first are those of ``TemporaryStore.borrow``.

    Args:
        store: The store to borrow from. None stands for the default store. Without one, the array is allocated plainly.

    Examples:
        >>> import warp as wp
        >>> from graphcap.scratch import borrow_temporary
        >>> with borrow_temporary(None, 8, wp.vec3) as forces:
        ...     print(forces.numpy().shape)
        (8, 3)
    """
    _check_store(store)
    if store is None:
        store = _default_store
    if store is not None:
        return store.borrow(shape, dtype, device=device, pinned=pinned, requires_grad=requires_grad)
    _item_size(dtype)
    return Temporary(shape=_as_shape(shape), dtype=dtype, device=device, pinned=pinned, requires_grad=requires_grad)


def borrow_temporary_like(array: wp.array, store: TemporaryStore | None = None) -> Temporary:
    """Borrow an uninitialised, contiguous array like another one.

    Args:
        array: The Warp array whose shape, type, device, pinning and ``requires_grad`` the new one gets.
        store: As for ``borrow_temporary``.

    Examples:
        >>> import warp as wp
        >>> from graphcap.scratch import TemporaryStore, borrow_temporary_like
        >>> x = wp.ones(2, requires_grad=True)
        >>> with borrow_temporary_like(x, TemporaryStore()) as y:
        ...     print(y.shape, y.grad.numpy().tolist())
        (2,) [0.0, 0.0]
    """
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
    """Record a pooled CUDA event on the device's current stream, to wait for with ``synchronize_event``.

    Args:
        device: The device. None stands for Warp's current one.

    Returns:
        The event, or None on the CPU, where work is synchronous.

    Examples:
        >>> from graphcap.scratch import capture_event
        >>> print(capture_event("cpu"))
        None
    """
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
    """Wait for an event and, if it came from ``capture_event``, give it back to the pool.

    Args:
        event: The event. None, which ``capture_event`` returns on the CPU, is ignored.

    Examples:
        >>> import warp as wp
        >>> from graphcap.scratch import capture_event, synchronize_event
        >>> x, on_host = wp.ones(2), wp.zeros(2, device="cpu", pinned=wp.is_cuda_available())
        >>> wp.copy(on_host, x)
        >>> copied = capture_event()
        >>> x.zero_()  # the wait does not include this
        >>> synchronize_event(copied)
        >>> on_host.numpy().tolist()
        [1.0, 1.0]
    """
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
