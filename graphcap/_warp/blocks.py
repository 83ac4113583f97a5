"""Raw blocks of memory from Warp's own allocators, and arrays over them."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import warp as wp

from graphcap._ir.footprints import Span
from graphcap._ir.listener import Space
from graphcap._warp.runtime import check, core, relaxed

CURRENT_STREAM = ctypes.c_void_p(-1)


def allocate(space: Space, size: int, stream: int | None = None) -> int | None:
    """Allocate a block that ``free``, or the array that comes to own it, gives back. Return None if memory is short.

    With a ``stream``, the block is made there and exists at once. On a captured stream it would become a node.
    """
    symbol, context = space
    function: Callable[..., int | None] = getattr(core(), symbol)
    if context is None:
        return function(size, None)
    arguments = (context, size, *([stream or CURRENT_STREAM] if symbol.endswith("async") else []), None)
    if stream is None:
        return function(*arguments)
    with relaxed():
        address = function(*arguments)
        core().wp_cuda_stream_synchronize(stream)
    return address


def owned_block(size: int, device: wp.Device, pinned: bool, capturing: bool) -> wp.array:
    """Return an array that owns ``size`` bytes, which exist at once even if a capture is open.

    A stream-ordered allocation would become a node of the graph: illegal in a conditional body, and
    unusable once the graph is gone.
    """
    allocator = device.default_allocator if capturing and device.is_cuda else device.get_allocator(pinned)
    with device.context_guard, relaxed() if capturing and (pinned or device.is_cuda) else nullcontext():
        ptr = allocator.allocate(size)
    # The shape is empty because a dimension cannot count 2 GiB of bytes.
    return wp.array(
        ptr=ptr, dtype=wp.uint8, shape=0, capacity=size, device=device, pinned=pinned, deleter=allocator.deallocate
    )


def free(space: Space, address: int) -> None:
    symbol, context = space
    function = getattr(core(), symbol.replace("alloc", "free"))
    function(*([] if context is None else [context]), address, *([None] if symbol.endswith("async") else []))


def span_of(array: wp.array) -> Span:
    """Return the bytes that an array's elements lie in."""
    if not array.ptr or not array.size:
        return 0, 0
    reach = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    return array.ptr + low, array.ptr + high + wp.types.type_size_in_bytes(array.dtype)


def bytes_over(device: wp.Device, span: Span) -> wp.array:
    """Return an array of bytes that views raw memory without owning it."""
    return wp.array(ptr=span[0], dtype=wp.uint8, shape=(span[1] - span[0],), device=device)


def view_like(array: wp.array, address: int | None, owner: object, grad: wp.array | None) -> wp.array:
    """Return an array like this one at another address, which keeps ``owner`` alive."""
    return view_maker(array)(address, owner, grad)


def view_maker(array: wp.array) -> Callable[[int | None, object, wp.array | None], wp.array]:
    """Return a faster ``view_like`` for many views of an array that does not change. It keeps that array alive."""
    model = dict(array.__dict__, ctype=None, deleter=None, _array_interface=None, _ref=array)
    model.update(_storage_base_ptr=None, _storage_nbytes=None)
    model.pop("_tensor", None)
    cls = type(array)

    def make(address: int | None, owner: object, grad: wp.array | None) -> wp.array:
        state = model.copy()
        state["ptr"], state["_ref"], state["_grad"] = address, owner, grad
        view: wp.array = object.__new__(cls)
        view.__dict__ = state  # in one step: a half-made view would free the model's memory
        return view

    return make


def tensor_viewer(array: wp.array, start: int) -> Callable[[Any, wp.array | None], wp.array]:
    """Return a function that views a tensor as ``array`` views the one at ``start``. It also takes a gradient."""
    make, offset = view_maker(view_like(array, array.ptr, None, None)), array.ptr - start
    return lambda tensor, grad: make(tensor.data_ptr() + offset, tensor, grad)


class BlockCopier:
    """Makes fresh copies of one block, on Warp's current stream."""

    def __init__(self, device: wp.Device, span: Span, owner: object, on_shortage: Callable[[], object]) -> None:
        """``owner`` keeps the block. Without memory for a copy it hands the block itself out, after ``on_shortage``."""
        self._device, self._address, self._size = device, span[0], span[1] - span[0]
        self._owner, self._on_shortage = owner, on_shortage

    @functools.cached_property
    def _model(self) -> dict[str, Any]:
        # Warp limits a dimension to 2**31, and nothing but the size of this array is ever used.
        return dict(vars(wp.empty(0, dtype=wp.uint8, device=self._device)), capacity=self._size)

    def __call__(self) -> Any:
        device, model = self._device, self._model
        allocator = device.get_allocator()
        owner = object.__new__(wp.array)
        try:
            if device.is_cuda:
                with device.context_guard:
                    address = allocator.allocate(self._size)
            else:
                address = allocator.allocate(self._size)
        except RuntimeError:
            self._on_shortage()
            owner.__dict__ = dict(model, ptr=self._address, deleter=None, _ref=self._owner)
            return owner
        owner.__dict__ = dict(model, ptr=address, deleter=allocator.deallocate, _allocator=allocator)
        self.refill(address)
        return owner

    def refill(self, address: int) -> None:
        if self._device.is_cuda:
            copied = core().wp_memcpy_d2d(self._device.context, address, self._address, self._size, CURRENT_STREAM)
        else:
            copied = core().wp_memcpy_h2h(address, self._address, self._size)
        check(copied, "copying a result")


def tensor_under(array: wp.array) -> Any:
    """Return the tensor that an array, or the array that it is a view of, was made from."""
    while isinstance(array, wp.array):
        array = getattr(array, "_tensor", array._ref)
    return array
