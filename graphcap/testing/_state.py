"""Copies to the host every array and plain value that can be reached from some objects."""

import contextlib
import ctypes
import enum
import fnmatch
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import warp as wp

from graphcap._guards.kinds import WRAPPERS, Kind, contents, kind_of, values_of

State = dict[str, Any]
"""A state maps paths such as ``self.x`` to NumPy arrays and immutable Python values."""

_Children = Iterator[tuple[str, Any]]
_MEMORY = (Kind.ARRAY, Kind.TENSOR)


def state_of(roots: Mapping[str, Any], ignore: Sequence[str] = ()) -> State:
    """Copy all that the roots lead to. The walk is breadth first, so each object is listed under its shortest path."""
    state: State = {}
    seen: dict[int, tuple[str, Any]] = {}
    queue = deque(roots.items())
    while queue:
        path, value = queue.popleft()
        path = path.removeprefix(".")
        if any(path == pattern or fnmatch.fnmatchcase(path, pattern) for pattern in ignore):
            continue
        kind = kind_of(value)
        if (numbers := _numbers(value, kind)) is not None:
            if numbers.dtype.names:
                queue.extend((f"{path}.{name}", numbers[name]) for name in numbers.dtype.names)
            elif numbers.dtype.hasobject:
                queue.append((path, numbers.tolist()))
            else:
                state[path] = numbers
            if (gradient := _gradient(value, kind)) is not None:
                queue.append((f"{path}.grad", gradient))
        elif isinstance(value, tuple) and value:
            queue.extend((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif kind is Kind.VALUE or isinstance(value, enum.Enum):
            state[path] = value
        elif kind is Kind.SET:
            state[path] = frozenset(item for item in value if kind_of(item) is Kind.VALUE)
        elif kind is not Kind.CONSTANT and id(value) in seen:
            state[path] = f"<the same object as {seen[id(value)][0] or 'the root'}>"
        elif kind is not Kind.CONSTANT:
            seen[id(value)] = path, value  # held, so that its id is not used again
            queue.extend((path + suffix, child) for suffix, child in _children(value, kind))
    return state


def _numbers(value: Any, kind: Kind) -> np.ndarray[Any, Any] | None:
    if kind is Kind.TENSOR:
        tensor = value.detach().cpu().to_dense().resolve_conj()
        narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks most of these types
        return np.array((tensor.float() if narrow else tensor).numpy())
    if kind is Kind.ARRAY or isinstance(value, wp.indexedarray):
        return np.array(value.numpy())
    if isinstance(value, np.ndarray | bytearray):
        return np.array(value)
    if kind is Kind.BYTES and not isinstance(value, ctypes.Structure):  # a structure holds addresses
        return np.array(np.ctypeslib.as_array(value) if isinstance(value, ctypes.Array) else value.value)
    return None


def _gradient(value: Any, kind: Kind) -> Any:
    return value.grad if kind is Kind.ARRAY or (kind is Kind.TENSOR and value.is_leaf) else None


def _children(value: Any, kind: Kind) -> _Children:
    if kind is Kind.SEQUENCE:
        yield from ((f"[{index}]", item) for index, item in enumerate(contents(value)))
    elif kind is Kind.MAPPING:
        for index, (key, item) in enumerate(zip(contents(value), values_of(value), strict=True)):
            yield f"[{key!r}]" if kind_of(key) is Kind.VALUE else f"[<key {index}>]", item
    elif isinstance(value, types.MethodType):  # also a decorated method, which passes for what it wraps
        yield ".self", value.__self__
    elif issubclass(type(value), WRAPPERS):
        yield "", value.__wrapped__
    elif kind is Kind.FUNCTION:
        yield from _variables(value)
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind is Kind.OBJECT and _holds_user_state(type(value)):
        yield from _attributes(value)


def _holds_user_state(cls: type) -> bool:
    """Return False for loggers, threads, graphcap's own caches and the like, which differ between any two runs."""
    package = cls.__module__.partition(".")[0]
    if package == "graphcap":
        return cls.__module__.startswith("graphcap.torch")
    return package not in sys.stdlib_module_names or package in ("types", "argparse", "abc", "builtins", "collections")


def _variables(function: types.FunctionType) -> _Children:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield f".{name}", cell.cell_contents
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from ((f".{name}", value) for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()))
    for name in code.co_names:
        if kind_of(function.__globals__.get(name)) in _MEMORY:
            yield f".{name}", function.__globals__[name]


def _attributes(value: Any) -> _Children:
    yield from ((f".{name}", item) for name, item in list(getattr(value, "__dict__", {}).items()))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__"):
                with contextlib.suppress(AttributeError):  # not assigned yet
                    yield f".{name}", slot.__get__(value)
