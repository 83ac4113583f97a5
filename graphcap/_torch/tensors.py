"""Treats tensors as memory: what a guard compares, how a replay makes fresh ones, and views of Warp's arrays."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.footprints import Span

TensorT = TypeVar("TensorT", bound=torch.Tensor)

subclasses_disabled = torch._C.DisableTorchFunctionSubclass
dispatch_modes_disabled = torch._C._DisableTorchDispatch
set_versions = torch._C._autograd._unsafe_set_version_counter
count_writes = torch._C._increment_version
PLAIN_CLASSES = frozenset({torch.Tensor, torch.nn.Parameter})

# wp.dtype_to_torch maps these to signed types, but wp.to_torch keeps them unsigned.
_UNSIGNED = {wp.uint16: torch.uint16, wp.uint32: torch.uint32, wp.uint64: torch.uint64}


_NO_OPERATORS = frozenset(
    f"__{name}__"
    for name in """torch_function new init repr module doc dict weakref deepcopy reduce_ex annotations firstlineno
    static_attributes""".split()
)


@contextmanager
def outside_modes() -> Iterator[None]:
    """Make tensors that outlive the caller's modes.

    A default device would turn a view into a copy, and a tensor made in inference mode could not be written later.
    """
    with torch._C.DisableTorchFunction(), dispatch_modes_disabled(), torch.inference_mode(False):
        yield


def device_of(tensor: torch.Tensor) -> wp.Device:
    with subclasses_disabled():
        return wp.get_device(str(tensor.device))


def scalar_dtype(array: wp.array) -> torch.dtype | None:
    """Return the dtype of a tensor over ``array``, or None if torch has none for it."""
    scalar = getattr(array.dtype, "_wp_scalar_type_", array.dtype)
    try:
        dtype: torch.dtype = _UNSIGNED.get(scalar) or wp.dtype_to_torch(scalar)
    except TypeError:
        return None
    return dtype


def tensor_over(array: wp.array) -> torch.Tensor:
    """Return a plain tensor, without a gradient, over the memory of ``array``. The tensor keeps the array alive."""
    if array.size == 0:
        # An empty array has no address from which torch could tell its device.
        shape = (*array.shape, *getattr(array.dtype, "_shape_", ()))
        return torch.empty(shape, dtype=scalar_dtype(array), device=wp.device_to_torch(array.device))
    tensor: torch.Tensor = wp.to_torch(array, requires_grad=False)
    return tensor


def is_shared_by_worlds(array: wp.array) -> bool:
    """Return True if the only row of ``array`` stands for every world. MuJoCo Warp marks that in one of two ways."""
    return bool(array.shape[0] == 1 and (array.strides[0] == 0 or getattr(array, "_is_batched", False)))


def alias_as(cls: type[TensorT], tensor: torch.Tensor) -> TensorT:
    """Return an instance of ``cls`` over the same memory, which is a leaf if ``tensor`` is one."""
    with subclasses_disabled():
        if tensor.is_leaf:
            return torch.Tensor._make_subclass(cls, tensor, tensor.requires_grad)
        return tensor.as_subclass(cls)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return True if two tensors look into one allocation. Sparse tensors and those of ``torch.func`` have none."""
    has_storage = torch._C._has_storage
    return has_storage(a) and has_storage(b) and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def without_subclasses(function: Callable[[torch.Tensor], Any]) -> Callable[[Any], Any]:
    """Decorate a question about a tensor, so that torch answers it and not a subclass's ``__torch_function__``."""

    @functools.wraps(function)
    def ask(tensor: "torch.Tensor") -> Any:
        if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
            return function(tensor)
        with subclasses_disabled():
            return function(tensor)

    return ask


@without_subclasses
def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return True if a tensor is a plain strided view of memory."""
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    if tensor.layout is not torch.strided or wrapped or special:
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a transform such as vmap or functionalize has wrapped it
        return False
    return True


def runs_no_hook(tensor: torch.Tensor) -> bool:
    """Return True if torch's ops on this tensor run none of the user's Python just now."""
    cls = type(tensor)
    if cls is torch.Tensor or cls is torch.nn.Parameter or cls.__module__ == "graphcap.torch._array":
        return True
    is_off = (
        not torch._C._is_torch_function_enabled() or cls.__torch_function__ is torch._C._disabled_torch_function_impl
    )
    own = (name for base in cls.__mro__[: cls.__mro__.index(torch.Tensor)] for name in vars(base))
    return is_off and not any(
        name.startswith("__") and name not in _NO_OPERATORS and hasattr(torch.Tensor, name) for name in own
    )


def is_plain(tensor: torch.Tensor) -> bool:
    return runs_no_hook(tensor) and is_ordinary(tensor)


@without_subclasses
def needs_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


@without_subclasses
def facts_of_a_result(tensor: torch.Tensor) -> tuple[int, Callable[[], torch.Tensor] | None]:
    """Return the address of a tensor's storage, and a way to make a placeholder for it."""
    is_view, placeholder = tensor._is_view(), None
    if type(tensor) is torch.Tensor and not (tensor.is_cpu and _is_pinned(tensor)):
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        flags = tensor.requires_grad, tensor.is_inference(), is_view
        placeholder = functools.partial(_zeros_like, place, tensor.dtype, tensor.device, *flags)
    return tensor.untyped_storage().data_ptr(), placeholder


def _is_pinned(tensor: torch.Tensor) -> bool:
    if not torch.cuda._initialized:
        return False
    with torch._C.DisableTorchFunction(), dispatch_modes_disabled():  # the question is an op
        return tensor.is_pinned()


def _zeros_like(
    place: Any, dtype: torch.dtype, device: torch.device, needs_grad: bool, is_inference: bool, is_view: bool
) -> torch.Tensor:
    shape, strides, offset = place
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with torch._C.DisableTorchFunction(), dispatch_modes_disabled(), torch._C._InferenceMode(is_inference):
        flat = torch.zeros(offset + (last + 1 if all(shape) else 0), dtype=dtype, device=device)
        made = flat.as_strided(*place)
        made = made if is_view else made.data
        made.requires_grad = needs_grad  # vmap forbids the method
        return made


@without_subclasses
def kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.requires_grad


@without_subclasses
def kind_and_shape(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.requires_grad, tensor.shape, tensor.stride()


@without_subclasses
def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    flags = tensor.requires_grad, tensor.is_inference(), tensor.is_conj(), tensor.is_neg()
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, flags, tensor.device


@without_subclasses
def extent(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


@without_subclasses
def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    flags = tensor.requires_grad, tensor.is_inference(), tensor.is_conj(), tensor.is_neg()
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, flags, tensor.data_ptr() or tensor.device


@without_subclasses
def address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr()


@without_subclasses
def describe(tensor: torch.Tensor) -> str:
    return f"a tensor of shape {tuple(tensor.shape)} at {tensor.data_ptr():#x}" if is_ordinary(tensor) else "a tensor"


@without_subclasses
def version(tensor: torch.Tensor) -> int:
    """Return a tensor's version, which is autograd's count of the writes to it."""
    return 0 if tensor.is_inference() else tensor._version


@without_subclasses
def span_of(tensor: torch.Tensor) -> Span:
    if not tensor.numel():
        return 0, 0
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@without_subclasses
def storage(tensor: torch.Tensor) -> Any:
    """Return a tensor's storage, which keeps the memory even if the tensor is resized or given other data."""
    return tensor.untyped_storage()


@without_subclasses
def storage_span(tensor: torch.Tensor) -> Span:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@without_subclasses
def is_view(tensor: torch.Tensor) -> bool:
    """Return True if other tensors or arrays may refer to this tensor's memory."""
    return not tensor.untyped_storage().resizable() or span_of(tensor) != storage_span(tensor)


def bytes_held_alone(tensor: torch.Tensor) -> int:
    """Return the size of a tensor's storage, or 0 if another tensor has that storage too."""
    if not is_ordinary(tensor):
        return 0
    own = storage(tensor)
    return int(own.nbytes()) if torch._C._storage_Use_Count(own._cdata) <= 2 else 0  # ``own`` is one holder


def bytes_of(owner: "torch.Tensor | wp.array") -> torch.Tensor:
    """Return as bytes all the memory of a tensor's storage, or of a Warp array that owns its block."""
    with outside_modes():
        if isinstance(owner, torch.Tensor):
            return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner.untyped_storage())
        if owner.device.is_cpu:
            memory: Any = (ctypes.c_uint8 * owner.capacity).from_address(owner.ptr)
            memory.owner = owner
            return torch.frombuffer(memory, dtype=torch.uint8)
        return torch.as_tensor(_Bytes(owner), device=owner.device.alias)


def storage_at(device: torch.device, span: Span) -> torch.UntypedStorage:
    """Return a storage over memory that something else keeps alive."""
    return torch._C._construct_storage_from_data_pointer(span[0], device, span[1] - span[0])  # type: ignore[return-value]


def bytes_at(device: torch.device, span: Span) -> torch.Tensor:
    """Return a tensor of bytes over memory that something else keeps alive. Autograd counts no write through it."""
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage_at(device, span))


class _Bytes:
    """Shows torch a Warp array's whole block as bytes. The tensor that is made of it keeps the array alive."""

    def __init__(self, array: wp.array) -> None:
        self.array = array
        self.__cuda_array_interface__ = {
            "data": (array.ptr, False),
            "shape": (array.capacity,),
            "typestr": "|u1",
            "version": 2,
        }


def offset_of(tensor: torch.Tensor) -> int:
    """Return where a tensor begins in its storage, in bytes. Its address would not tell, as an empty one has none."""
    return int(tensor.storage_offset()) * tensor.element_size()


def view_maker(model: torch.Tensor, offset: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that makes a tensor like ``model``, ``offset`` bytes after the start of another tensor."""
    with subclasses_disabled():
        dtype, shape, strides, size = model.dtype, model.shape, model.stride(), model.element_size()

    def make(base: torch.Tensor) -> torch.Tensor:
        start = offset_of(base) + offset
        return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start // size, shape, strides)

    return make


def move_to(tensor: torch.Tensor, storage: Any) -> None:
    """Point a tensor at the same place in another storage, unseen by autograd."""
    with torch._C.DisableTorchFunction(), dispatch_modes_disabled(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def keeping_versions(written: Sequence[torch.Tensor]) -> Undoing:
    """Open a block whose writes to these tensors autograd does not count."""
    counted = tuple([tensor for tensor in written if not tensor.is_inference()])
    return Undoing(functools.partial(set_versions, counted, tuple([tensor._version for tensor in counted])))


def host_random_state() -> bytes:
    with outside_modes():
        return torch.get_rng_state().numpy().tobytes()
