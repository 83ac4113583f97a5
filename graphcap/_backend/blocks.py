"""Raw blocks of memory from Warp's own allocators, and arrays over them."""

import ctypes
from collections.abc import Callable
from typing import Any

import warp as wp

from graphcap._backend import driver
from graphcap._backend.footprint import Span
from graphcap._backend.runtime import Array, Device, check, core, device_of

Space = tuple[str, int | None]
"""The native function that allocates, and the CUDA context."""

_CURRENT_STREAM = ctypes.c_void_p(-1)


def allocate(space: Space, size: int, beside_capture: bool = False) -> int | None:
    """A block that ``free``, or the array that comes to own it, gives back. None if memory is short."""
    symbol, context = space
    function: Callable[..., int | None] = getattr(core(), symbol)
    if context is None:
        address = function(size, None)
    elif not beside_capture:
        address = function(context, size, *([_CURRENT_STREAM] if symbol.endswith("async") else []), None)
    else:  # on the captured stream it would become an allocation node
        stream = driver.private_stream(device_of(context)).cuda_stream
        with driver.relaxed():
            address = function(context, size, *([stream] if symbol.endswith("async") else []), None)
            core().wp_cuda_stream_synchronize(stream)
    return address


def free(space: Space, address: int) -> None:
    symbol, context = space
    function = getattr(core(), symbol.replace("alloc", "free"))
    function(*([] if context is None else [context]), address, *([None] if symbol.endswith("async") else []))


def span_of(array: Array) -> Span:
    """The bytes that an array's elements lie in."""
    if not array.ptr or not array.size:
        return 0, 0
    reach = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    return array.ptr + low, array.ptr + high + wp.types.type_size_in_bytes(array.dtype)


def bytes_over(device: Device, span: Span) -> Array:
    """A borrowed view of raw memory."""
    return wp.array(ptr=span[0], dtype=wp.uint8, shape=(span[1] - span[0],), device=device)


def view_like(array: Array, address: int | None, owner: object, grad: Array | None) -> Array:
    """An array like this one at another address, which keeps ``owner`` alive."""
    view = object.__new__(type(array))
    state = view.__dict__
    state.update(array.__dict__)
    state.update(ptr=address, ctype=None, deleter=None, _ref=owner, _grad=grad, _array_interface=None)
    state.update(_storage_base_ptr=None, _storage_nbytes=None)
    state.pop("_tensor", None)
    return view


class BlockCopier:
    """Makes fresh copies of one block, on Warp's current stream."""

    def __init__(self, device: Device, span: Span) -> None:
        self._device, self._address, self._size = device, span[0], span[1] - span[0]
        # Warp limits a dimension to 2**31, and nothing but the size of this array is ever used.
        self._model = vars(wp.empty(0, dtype=wp.uint8, device=device)) | {"capacity": self._size}

    def __call__(self) -> Any:
        device = self._device
        allocator = device.get_allocator()
        if device.is_cuda:
            with device.context_guard:
                address = allocator.allocate(self._size)
            copied = core().wp_memcpy_d2d(device.context, address, self._address, self._size, _CURRENT_STREAM)
        else:
            address = allocator.allocate(self._size)
            copied = core().wp_memcpy_h2h(address, self._address, self._size)
        owner = object.__new__(wp.array)
        owner.__dict__.update(self._model, ptr=address, deleter=allocator.deallocate, _allocator=allocator)
        check(copied, "copying a result")
        return owner


def tensor_under(array: Array) -> Any:
    """The tensor that an array, or the array that it is a view of, was made from."""
    while isinstance(array, wp.array):
        array = getattr(array, "_tensor", array._ref)
    return array
