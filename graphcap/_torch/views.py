"""What torch views of Warp memory need from the internals of both libraries."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

import torch
import warp as wp

from graphcap._torch import side_stream

TensorT = TypeVar("TensorT", bound=torch.Tensor)

subclasses_disabled = torch._C.DisableTorchFunctionSubclass

# wp.dtype_to_torch maps these to signed types, but wp.to_torch keeps them unsigned.
_UNSIGNED = {wp.uint16: torch.uint16, wp.uint32: torch.uint32, wp.uint64: torch.uint64}


@contextmanager
def outside_modes() -> Iterator[None]:
    """Make tensors that outlive the caller's modes.

    A default device would turn a view into a copy, and a tensor made in inference mode could not be written later.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        yield


def scalar_dtype(array: wp.array) -> torch.dtype | None:
    """The dtype of a tensor over ``array``, or None if torch has none for it."""
    scalar = getattr(array.dtype, "_wp_scalar_type_", array.dtype)
    try:
        dtype: torch.dtype = _UNSIGNED.get(scalar) or wp.dtype_to_torch(scalar)
    except TypeError:
        return None
    return dtype


def tensor_over(array: wp.array) -> torch.Tensor:
    """A plain tensor over the memory of ``array``, which it keeps alive. It has no gradient."""
    if array.size == 0:
        # An empty array has no address from which torch could tell its device.
        shape = (*array.shape, *getattr(array.dtype, "_shape_", ()))
        return torch.empty(shape, dtype=scalar_dtype(array), device=wp.device_to_torch(array.device))
    tensor: torch.Tensor = wp.to_torch(array, requires_grad=False)
    return tensor


def is_shared_by_worlds(array: wp.array) -> bool:
    """Whether the only row of ``array`` stands for every world. MuJoCo Warp marks such arrays in one of two ways."""
    return bool(array.shape[0] == 1 and (array.strides[0] == 0 or getattr(array, "_is_batched", False)))


def alias_as(cls: type[TensorT], tensor: torch.Tensor) -> TensorT:
    """A ``cls`` over the same memory, which is a leaf if ``tensor`` is one."""
    with subclasses_disabled():
        if tensor.is_leaf:
            return torch.Tensor._make_subclass(cls, tensor, tensor.requires_grad)
        return tensor.as_subclass(cls)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors look into one allocation. Sparse tensors and those of ``torch.func`` have none."""
    has_storage = torch._C._has_storage
    return has_storage(a) and has_storage(b) and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def torch_is_capturing(device: wp.Device) -> bool:
    """Whether torch's current stream on ``device`` is capturing."""
    # The default stream never is, and asking about it is an error while a blocking stream captures.
    if side_stream(device.ordinal) == 0:
        return False
    with torch.cuda.device(device.ordinal):
        return torch.cuda.is_current_stream_capturing()


def warp_stream_handle(device: wp.Device) -> int:
    """The handle of Warp's current stream on ``device``; 0 is the legacy default stream."""
    return device.stream.cuda_stream or 0


def warp_is_capturing(device: wp.Device) -> bool:
    """Whether Warp's current stream is in a capture that Warp knows of. Asks the driver only if there is one."""
    return bool(device.captures and device.stream.is_capturing)


def warp_stream_in_torch(device: wp.Device) -> torch.cuda.Stream:
    """Warp's current stream on ``device``, for use within one operation: the result does not keep it alive."""
    return torch_stream(device.ordinal, warp_stream_handle(device))


@lru_cache(maxsize=64)
def torch_stream(ordinal: int, handle: int | None) -> torch.cuda.Stream:
    if not handle:
        return torch.cuda.default_stream(ordinal)
    return torch.cuda.ExternalStream(handle, device=ordinal)  # type: ignore[no-untyped-call]
