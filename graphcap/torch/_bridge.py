"""An object's Warp arrays, shown as tensors.

Stages trace this module like user code, which is how their guards notice a rebound field. So a read that hits the
cache, and the write-back of ``+=``, only read attributes, look up keys and compare identities.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np
import torch
import warp as wp

from graphcap.torch._array import TorchArray, check_nworld, is_same_view

T = TypeVar("T")

# Shown as they are and never searched, although some of them lead to arrays.
_OPAQUE = (
    *(int, float, NoneType, str, bytes, complex, np.generic, np.ndarray, Enum, torch.Tensor),
    *(MethodType, FunctionType, BuiltinFunctionType, type, ModuleType),
    *(wp.Device, wp.Stream, wp.Event, wp.Graph, wp.Tape, wp.Kernel, wp.Function, wp.Module, wp.indexedarray),
)

# For each field or key, pairs of a value that it has held and what was shown for it.
_Cache = dict[Any, tuple[tuple[Any, Any], ...]]


class WarpBridge(Generic[T]):
    """Shows the Warp arrays of an object, at any depth, as cached ``TorchArray`` tensors. Nothing is copied.

    Other fields come back unchanged. Assigning a field raises ``AttributeError``: write into it with
    ``bridge.field[:] = value``, or rebind it on ``bridge.struct``, which the bridge notices.

    Args:
        struct: Any object with attributes, such as a dataclass or an instance of a ``wp.struct``.
        nworld: Passed to each ``TorchArray``.

    Examples:
        >>> import types, warp as wp
        >>> from graphcap.torch import WarpBridge
        >>> data = types.SimpleNamespace(time=0.5, qpos=wp.zeros(2))
        >>> bridge = WarpBridge(data)
        >>> bridge.qpos += 1
        >>> data.qpos.numpy().tolist(), bridge.time
        ([1.0, 1.0], 0.5)
    """

    _struct: T
    _nworld: int | None
    _cache: _Cache

    def __init__(self, struct: T, nworld: int | None = None) -> None:
        if isinstance(struct, wp.array):
            raise TypeError("WarpBridge needs an object that holds arrays; for one array use TorchArray(array)")
        check_nworld(nworld)
        object.__setattr__(self, "_struct", struct)
        object.__setattr__(self, "_nworld", nworld)
        object.__setattr__(self, "_cache", {})

    @property
    def struct(self) -> T:
        """The object whose arrays the bridge shows."""
        return self._struct

    def clear_cache(self) -> None:
        """Drop every cached view. A field that was rebound is noticed without this."""
        self._cache.clear()

    def __getattr__(self, name: str) -> Any:
        # Protocols such as __deepcopy__ and __array_interface__ are questions about the bridge.
        if name.startswith("__") or name in ("_struct", "_nworld", "_cache"):
            raise AttributeError(f"'WarpBridge' object has no attribute {name!r}")
        field = _field(name)
        shown = field.__get__(self)
        # Python comes here only after a failed lookup, which alone costs more than a whole read of a property.
        # The property holds nothing but the name, so all bridges can share it.
        setattr(WarpBridge, name, field)
        return shown

    def __setattr__(self, name: str, value: Any) -> None:
        if not _is_write_back(getattr(self, name, None), value):
            raise AttributeError(
                f"Cannot set attribute {name!r} on WarpBridge: a graph would go on using the old value. "
                f"Write into an array with bridge.{name}[:] = value, or rebind it with bridge.struct.{name} = value."
            )

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Cannot delete attribute {name!r} through a WarpBridge; use del bridge.struct.{name}")

    def __dir__(self) -> Iterable[str]:
        return {"struct", "clear_cache", *(name for name in dir(self._struct) if not name.startswith("_"))}

    def __repr__(self) -> str:
        return f"WarpBridge({self._struct!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._struct, self._nworld)


def _field(name: str) -> property:
    def read(bridge: WarpBridge[Any]) -> Any:
        return _shown(bridge, name, getattr(bridge._struct, name))

    return property(read)


class _Items:
    """Shows a list or dict that holds arrays. Each read goes to the container, because its items can be rebound."""

    def __init__(self, struct: Any, nworld: int | None) -> None:
        self._struct = struct
        self._nworld = nworld
        self._cache: _Cache = {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self[index] for index in range(len(self))[key]]
        return _shown(self, key, self._struct[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if not _is_write_back(self[key], value):
            raise TypeError(
                f"Cannot set item {key!r} through a WarpBridge. Write into it with bridge.field[{key!r}][:] = value."
            )

    def __len__(self) -> int:
        return len(self._struct)

    def __repr__(self) -> str:
        return f"WarpBridge({self._struct!r})"


class _ListItems(_Items, Sequence[Any]):
    def __iter__(self) -> Iterator[Any]:
        for index in range(len(self._struct)):
            yield self[index]


class _DictItems(_Items, Mapping[Any, Any]):
    def __iter__(self) -> Iterator[Any]:
        yield from self._struct


def _is_write_back(current: Any, value: Any) -> bool:
    """Return whether an assignment is only the second half of ``+=``."""
    # A property that slices an array gives a new TorchArray each time, so identity is not enough.
    return isinstance(current, TorchArray) and (current is value or is_same_view(current, value))


def _shown(owner: WarpBridge[Any] | _Items, key: Hashable, value: object) -> Any:
    for source, shown in owner._cache.get(key, ()):
        if source is value:
            return shown
    if isinstance(value, _OPAQUE) or (isinstance(value, (list, dict)) and not value):  # that may be given arrays later
        return value
    try:
        shown = _show(value, owner._nworld)
    except (TypeError, ValueError) as error:
        error.add_note(f"It is {key!r} of a {type(owner._struct).__name__}; bridge.struct leads to the Warp array.")
        raise
    # A value that moved to another field is half of a swap and will be back; any other must be free to die.
    earlier = owner._cache.get(key, ())
    held = {id(member) for member in _members(owner._struct)} if earlier else set()
    owner._cache[key] = ((value, shown), *(pair for pair in earlier if id(pair[0]) in held))
    return shown


def _show(value: Any, nworld: int | None) -> Any:
    if isinstance(value, wp.array):
        return TorchArray(value, nworld)
    if not _holds_arrays(value):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_show(item, nworld) for item in value)
    if isinstance(value, list):
        return _ListItems(value, nworld)
    if isinstance(value, dict):
        return _DictItems(value, nworld)
    return WarpBridge(value, nworld)


def _holds_arrays(root: Any) -> bool:
    pending, seen = [root], {}
    while pending:
        value = pending.pop()
        if isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        # The array fields of a wp.struct start as None.
        if isinstance(value, wp.array) or wp.types.is_struct(value):
            return True
        seen[id(value)] = value
        pending.extend(_members(value))
    return False


def _members(value: Any) -> Iterator[Any]:
    """Yield what ``value`` stores, without running its properties."""
    if isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, dict):
        yield from value.values()
    else:
        yield from getattr(value, "__dict__", {}).values()
        for cls in type(value).__mro__[:-1]:
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType):
                    yield getattr(value, name, None)
                elif isinstance(member, wp.array):
                    yield member
