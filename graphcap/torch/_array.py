"""Tensors over Warp memory, whose operations are ordered with Warp's stream."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from numbers import Integral
from typing import Any, NoReturn, Self, SupportsIndex

import torch
import warp as wp

from graphcap._ir.listener import active, is_recording
from graphcap._torch import side_stream
from graphcap._torch.pools import torch_stream
from graphcap._torch.tensors import (
    alias_as,
    is_shared_by_worlds,
    outside_modes,
    scalar_dtype,
    shares_storage,
    subclasses_disabled,
    tensor_over,
)
from graphcap.errors import CaptureError

_FIELDS = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_leaf is_sparse grad grad_fn _base _version"
_QUERIES = "size dim numel stride storage_offset element_size data_ptr is_contiguous is_floating_point __len__"

# These touch no element and make no view, so they need no ordering.
_METADATA = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _FIELDS.split()]
    + [getattr(torch.Tensor, name) for name in _QUERIES.split()]
)
# These treat subclasses differently: f"{t[0]:.2f}" would raise.
_NEEDS_PLAIN = frozenset([torch.Tensor.__repr__, torch.Tensor.__format__])


class Ordering(Enum):
    """Says what one torch operation needs so that it runs between Warp's earlier and later work."""

    NOTHING = auto()
    EVENTS = auto()
    WARP_STREAM = auto()


def torch_is_capturing(device: wp.Device) -> bool:
    """Return whether torch's current stream on ``device`` is capturing."""
    # The default stream never is, and asking about it is an error while a blocking stream captures.
    if side_stream(device.ordinal) == 0:
        return False
    with torch.cuda.device(device.ordinal):
        return torch.cuda.is_current_stream_capturing()


def choose_ordering(device: wp.Device) -> Ordering:
    """Choose the ordering for the current streams of a CUDA device, asking the cheap questions first."""
    if is_recording():
        return Ordering.NOTHING
    handle = side_stream(device.ordinal)
    if handle == (device.stream.cuda_stream or 0):
        return Ordering.NOTHING
    if device.captures and device.stream.is_capturing:  # in that order, the driver is asked only if it must be
        # A stage that another thread is recording must not receive this thread's work.
        if active.thread or torch_is_capturing(device):
            return Ordering.NOTHING
        return Ordering.WARP_STREAM
    if handle == 0 and device.stream.is_blocking:
        return Ordering.NOTHING
    return Ordering.NOTHING if torch_is_capturing(device) else Ordering.EVENTS


class SharedTensor(torch.Tensor):
    """A tensor that looks into Warp memory: a `TorchArray`, or a view of one."""

    _warp_cuda_device: wp.Device | None = None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # torch.compile cannot trace stream work, and should see the operations of a plain tensor.
        if torch.compiler.is_dynamo_compiling() or func in _METADATA:
            return _call(func, args, kwargs)

        tensors: list[torch.Tensor] = []
        _collect_tensors(args, tensors)
        if kwargs:
            _collect_tensors(kwargs.values(), tensors)
        call = _call_with_plain if func in _NEEDS_PLAIN or _has_other_subclass(types) else _call
        needed = _needed_orderings(tensors)
        if not needed:
            result = call(func, args, kwargs)
            _adopt_views(result, tensors)
            return result

        with ExitStack() as stack:
            for device, ordering in needed:
                _order(stack, device, ordering)
            result = call(func, args, kwargs)
        allocated = _adopt_views(result, tensors)
        if allocated and any(ordering is Ordering.WARP_STREAM for _, ordering in needed):
            raise CaptureError(
                f"torch's {getattr(func, '__name__', func)} made a new tensor from a TorchArray inside a Warp capture, "
                "whose graph would not own that memory. Write in place, or record the step with @graphcap.captured."
            )
        return result

    def __copy__(self) -> Self:
        alias = alias_as(type(self), self)
        vars(alias).update(vars(self))
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._snapshot()

    def __reduce_ex__(self, proto: SupportsIndex) -> Any:
        return self._snapshot().__reduce_ex__(proto)  # type: ignore[no-untyped-call]

    def _snapshot(self) -> torch.Tensor:
        """Return a plain tensor with the same values, as a copy shares nothing with Warp."""
        return self.detach().clone().requires_grad_(self.requires_grad)


class TorchArray(SharedTensor):
    """A tensor that shares the memory of a Warp array, and orders its reads and writes with Warp's stream.

    Views of it are ordered too. Every other result of an operation is a plain tensor, and so is a deep copy or a
    pickled one. ``set_()`` and assigning ``.data`` raise, as they would part it from the array.

    Args:
        array: The Warp array. Vector and matrix dtypes become trailing dimensions.
        nworld: The length to which a leading dimension of size 1 expands, if its stride is 0 or MuJoCo Warp
            has marked the array as batched.

    Raises:
        TypeError: Torch has no dtype for the array's, as with a struct.
        ValueError: The array has negative strides.

    Examples:
        >>> import warp as wp
        >>> from graphcap.torch import TorchArray
        >>> positions = wp.zeros(2, dtype=wp.vec3)
        >>> tensor = TorchArray(positions)
        >>> tensor[:, 2] = 1.0
        >>> positions.numpy().tolist()
        [[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]]
    """

    _array: wp.array

    def __new__(cls, array: wp.array, nworld: int | None = None) -> Self:
        _check_array(array)
        check_nworld(nworld)
        with outside_modes():
            tensor = tensor_over(array)
            grad = None
            if array.requires_grad and array.grad is not None and tensor.is_floating_point():
                grad = tensor.requires_grad_().grad = TorchArray(array.grad)
            if nworld is not None and nworld > 1 and is_shared_by_worlds(array):
                tensor = tensor.expand(nworld, *tensor.shape[1:])
            self = alias_as(cls, tensor)
            if grad is not None and self.is_leaf:
                self.grad = grad
        self._array = array
        self._warp_cuda_device = array.device if array.device.is_cuda else None
        return self

    def __init__(self, array: wp.array, nworld: int | None = None) -> None:
        """A tensor gets its memory in ``__new__``; this only keeps the arguments from ``Tensor.__init__``."""

    @property
    def wp_array(self) -> wp.array:
        """The Warp array whose memory this tensor shares."""
        return self._array

    @property
    def _tensor(self) -> torch.Tensor:
        """The plain tensor that code written for mjlab takes from this attribute."""
        return alias_as(torch.Tensor, self)

    def detach(self) -> Self:
        # nn.Parameter accepts a subclass only if detach() keeps the type.
        alias: Any = super().detach()
        alias.__class__ = type(self)
        alias._array = self._array
        alias._warp_cuda_device = self._warp_cuda_device
        return alias  # type: ignore[no-any-return]

    def set_(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_move("set_()")

    def share_memory_(self) -> Self:
        if not self.is_cuda:
            _refuse_move("share_memory_()")
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # Module.to() assigns .data even where it converts nothing.
        if name == "data" and not is_same_view(self, value):
            _refuse_move("assigning .data")
        super().__setattr__(name, value)


_OWN_TYPES = frozenset([torch.Tensor, SharedTensor, TorchArray])


def is_same_view(a: torch.Tensor, b: object) -> bool:
    """Return whether ``b`` is a tensor that shows exactly the elements of ``a``."""
    return isinstance(b, torch.Tensor) and b.layout is torch.strided and _placement(a) == _placement(b)


def check_nworld(nworld: object) -> None:
    if nworld is None:
        return
    if isinstance(nworld, bool) or not isinstance(nworld, Integral):
        raise TypeError(f"nworld must be an integer or None, not {nworld!r}")
    if int(nworld) < 1:
        raise ValueError(f"nworld must be at least 1, not {nworld}")


def _check_array(array: wp.array) -> None:
    if not isinstance(array, wp.array):
        raise TypeError(f"TorchArray needs a wp.array, not {type(array).__name__}")
    if array.device is None:
        raise ValueError("TorchArray needs an allocated array, but this one has no device: it is a type annotation")
    if scalar_dtype(array) is None:
        raise TypeError(f"torch has no dtype for an array of {wp.types.type_repr(array.dtype)}")
    if array.size and min(array.strides) < 0:
        raise ValueError(f"torch cannot view an array with negative strides {array.strides}; use array.contiguous()")


def _refuse_move(action: str) -> NoReturn:
    raise RuntimeError(f"{action} would part a TorchArray from its Warp array. Write into it: tensor[:] = value")


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _needed_orderings(tensors: list[torch.Tensor]) -> list[tuple[wp.Device, Ordering]]:
    needed: list[tuple[wp.Device, Ordering]] = []
    seen: list[int] = []
    for tensor in tensors:
        device = tensor._warp_cuda_device if isinstance(tensor, SharedTensor) else None
        if device is not None and id(device) not in seen:
            seen.append(id(device))
            ordering = choose_ordering(device)
            if ordering is not Ordering.NOTHING:
                needed.append((device, ordering))
    return needed


def _order(stack: ExitStack, device: wp.Device, ordering: Ordering) -> None:
    warp_stream = torch_stream(device.ordinal, device.stream.cuda_stream)
    if ordering is Ordering.WARP_STREAM:
        stack.enter_context(torch.cuda.stream(warp_stream))
        return
    current = torch.cuda.current_stream(device.ordinal)
    current.wait_stream(warp_stream)
    # After a read as well: Warp must not overwrite what torch has yet to read.
    stack.callback(warp_stream.wait_stream, current)


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with subclasses_disabled():
        return func(*args, **kwargs)


def _call_with_plain(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Hide our own type, so that another tensor subclass among the arguments still gets its turn."""
    return func(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, SharedTensor):
        with subclasses_disabled():
            return value.as_subclass(torch.Tensor)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return tuple(_plain(item) for item in value) if isinstance(value, tuple) else value


def _has_other_subclass(types: Iterable[type]) -> bool:
    return not _OWN_TYPES.issuperset(types) and any(
        kind is not torch.Tensor and not issubclass(kind, SharedTensor) for kind in types
    )


def _collect_tensors(values: Iterable[Any], found: list[torch.Tensor]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            _collect_tensors(value, found)


def _adopt_views(result: Any, arguments: list[torch.Tensor]) -> bool:
    """Make the new views of Warp memory in ``result`` ordered too. Return whether it holds a newly allocated tensor."""
    if type(result) is not torch.Tensor:
        if isinstance(result, (list, tuple)) and result and isinstance(result[0], torch.Tensor):
            return sum(_adopt_views(item, arguments) for item in result) > 0
        return False
    source = None
    for argument in arguments:
        if argument is result:
            return False
        if not isinstance(source, SharedTensor) and shares_storage(result, argument):
            source = argument
    if isinstance(source, SharedTensor):
        # Unlike as_subclass, this adds no operation for autograd or a dispatch mode to see.
        result.__class__ = SharedTensor
        result.__dict__["_warp_cuda_device"] = source._warp_cuda_device
    return source is None
