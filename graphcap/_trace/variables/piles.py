"""A pile stands for any number of items of a sequence, so that the passes of a loop look alike while it grows.

The step's own list always holds all its items. Those at its start are *covered* by one late variable, and those that
have been appended since are variables of their own. A pile never changes, so a log can hand a rerun any one of them.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._trace.variables.variables import Variable, is_scalar

NESTED = "containers"
_DEEPEST_BATCH = 4
_MOST_PARTS = 64


class Pile:
    """This is an immutable sequence. It shares its memory with the longer ones that have been made from it."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[Any]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._items, self._length)

    def __getitem__(self, index: int) -> Any:
        if not -self._length <= index < self._length:
            raise IndexError("list index out of range")
        return self._items[index % self._length]

    def extended(self, more: list[Any]) -> "Pile":
        items = self._items if len(self._items) == self._length else self._items[: self._length]
        items += more
        return Pile(items)


class Piled(Variable):
    """This variable covers the first items of a list, or all those of a tuple or of a ``Pile``."""

    __slots__ = ("kinds", "length")

    length: int
    kinds: frozenset[Hashable]
    """This has ``NESTED`` if an item is a container, and a description of each sort of tensor among the items."""

    def rest(self) -> Sequence[Any]:
        """Return the items that have been appended since."""
        items = self.value()
        return items[self.length :] if type(items) is list else ()


def kinds_among(items: Sequence[Any]) -> frozenset[Hashable]:
    tensors = (item for item in items if kind_of(item) is Kind.TENSOR)
    is_nested = any(type(item) in (list, tuple, dict) for item in items)
    return frozenset([*((type(item), *_torch.tensors.kind(item)) for item in tensors), *[NESTED] * is_nested])


class Borrowed:
    """A cursor has taken this container out of a sequence of batches. Its tensors are variables.

    The step reads it as it does a container of its own making. That is right as long as the step neither changes it
    nor asks which object it is. This record is the object of the variable by which a replay knows the container.
    """

    __slots__ = ("apart_from", "container", "contents")

    def __init__(self, container: Any) -> None:
        self.container, self.contents = container, places.snapshot(container)
        self.apart_from: set[Ref] = set()
        """Tests have shown that it is none of these, which the step changes."""


def parts_of(batch: Any) -> list[tuple[Any, Any]] | None:
    """Return the keys and the items of a container that may be a batch, and None for any other value."""
    cls = type(batch)
    if cls is dict:
        return list(batch.items()) if all(type(key) in (str, int) for key in batch) else None
    is_named = cls.__bases__ == (tuple,) and hasattr(cls, "_fields") and not cls.__dictoffset__
    is_listed = (cls in (list, tuple) or is_named) and kind_of(batch) is not Kind.VALUE
    return list(enumerate(batch)) if is_listed else None


def form_of(batch: Any, depth: int = 0) -> Hashable:
    """Describe all that a trace takes for granted about a batch. Return None if the value is no batch."""
    if kind_of(batch) is Kind.TENSOR:
        is_plain = type(batch) is _torch.loaded().Tensor and _torch.tensors.is_ordinary(batch)
        return _torch.tensors.layout(batch) if is_plain and not batch.requires_grad and not vars(batch) else None
    if type(batch) is np.ndarray:
        return None if batch.dtype.hasobject else np.ndarray
    if kind_of(batch) is Kind.VALUE:
        return type(batch).__qualname__, None if is_scalar(batch) and not depth else repr(batch)
    if depth > _DEEPEST_BATCH or (parts := parts_of(batch)) is None or len(parts) > _MOST_PARTS:
        return None
    forms = [(key, form_of(part, depth + 1)) for key, part in parts]
    return None if any(form is None for _, form in forms) else (type(batch), *forms)


def holds_one_of(batch: Any, owners: tuple[Any, ...]) -> bool:
    """Tell whether a batch, or a container in it, is one of these or the ``__dict__`` of one."""
    if not issubclass(type(batch), list | tuple | dict):
        return False
    if any(batch is owner or (type(batch) is dict and batch is places.instance_dict(owner)) for owner in owners):
        return True
    return any(holds_one_of(part, owners) for _, part in parts_of(batch) or ())
