"""Tensors as memory: what a guard compares, and how a replay makes fresh ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from graphcap._ir.footprints import Span
from graphcap._torch.views import outside_modes, subclasses_disabled


def _plainly(function: Callable[[torch.Tensor], Any]) -> Callable[[Any], Any]:
    """Ask the tensor itself, not a subclass's Python."""

    @functools.wraps(function)
    def ask(tensor: "torch.Tensor") -> Any:
        if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
            return function(tensor)
        with subclasses_disabled():
            return function(tensor)

    return ask


@_plainly
def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a plain strided view of memory."""
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not wrapped and not special and torch._C._has_storage(tensor)


@_plainly
def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.get_device()


@_plainly
def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.data_ptr()


@_plainly
def span_of(tensor: torch.Tensor) -> Span:
    if not tensor.numel():
        return 0, 0
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@_plainly
def storage_of(tensor: torch.Tensor) -> Any:
    """Holding this keeps the memory even if the tensor is resized or given other data."""
    return tensor.untyped_storage()


@_plainly
def storage_span(tensor: torch.Tensor) -> Span:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@_plainly
def can_float(tensor: torch.Tensor) -> bool:
    """Whether a copy can stand in for this tensor."""
    start, end = span_of(tensor)
    is_compact = 0 < end - start <= 16 * tensor.numel() * tensor.element_size()
    return tensor.is_cuda and is_compact and not tensor.requires_grad


@_plainly
def is_view(tensor: torch.Tensor) -> bool:
    """Whether others may know the tensor's memory under another name."""
    return not tensor.untyped_storage().resizable() or span_of(tensor) != storage_span(tensor)


def state() -> tuple[Any, ...]:
    """The settings that decide which kernels a torch op launches."""
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    precision = (
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
    )
    modes = torch._C._len_torch_function_stack(), torch._C._get_deterministic_algorithms()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast,
        torch.get_default_dtype(),
        precision,
        modes,
    )


def bytes_of(owner: Any) -> torch.Tensor:
    """All the memory of a tensor's storage, or of a Warp array that owns its block, as bytes."""
    with outside_modes():
        if isinstance(owner, torch.Tensor):
            return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner.untyped_storage())
        if owner.device.is_cpu:
            raise TypeError("tensors over Warp's CPU memory are not copied")
        return torch.as_tensor(_Bytes(owner), device=owner.device.alias)


class _Bytes:
    def __init__(self, array: Any) -> None:
        self.array = array
        self.__cuda_array_interface__ = {
            "data": (array.ptr, False),
            "shape": (array.capacity,),
            "typestr": "|u1",
            "version": 2,
        }


def view_maker(model: torch.Tensor, offset: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that makes a tensor like ``model``, ``offset`` bytes after the start of another tensor."""
    dtype, shape, strides, size = model.dtype, model.shape, model.stride(), model.element_size()

    def make(base: torch.Tensor) -> torch.Tensor:
        start = base.storage_offset() * base.element_size() + offset
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start // size, shape, strides)

    return make


def fills_its_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_contiguous() and span_of(tensor) == storage_span(tensor)


def random_state(alias: str) -> Callable[[], None]:
    """A function that puts the device's default generator back where it is now."""
    return functools.partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(alias), alias)
