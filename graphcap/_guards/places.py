"""A place holds one value: an item, an attribute or a cell. Reading or writing it here runs no code of the user's."""

import collections
import contextlib
import contextvars
import gc
import itertools
import threading
import types
from typing import Any, NamedTuple

from graphcap._guards.kinds import base_of, contents, is_native, values_of


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
IN_CONTEXT = "its value"
"""This is the key of the one place that a context variable has."""


class SlotName(str):
    """Marks a key as the name of a slot, which a subclass of dict or set must not take for an item."""


class Place(NamedTuple):
    """A place says where a value is kept. An attribute and its item in the owner's ``__dict__`` are the same place."""

    owner: Any
    holder: Any
    key: Any
    is_attribute: bool

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key


def slot(owner: Any, name: str) -> Place:
    return Place(owner, owner, SlotName(name) if issubclass(type(owner), dict | set | frozenset) else name, True)


def lookup(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in (names := base.__dict__):
            return names[name]
    return MISSING


def name_of(function: Any) -> str:
    """Return a callable's name without asking a ``__getattr__`` of the user's."""
    for attribute in ("__qualname__", "__name__"):
        with contextlib.suppress(AttributeError):
            return str(lookup(type(function), "__getattribute__")(function, attribute))
    return type(function).__name__


def instance_dict(owner: Any) -> dict[str, Any] | None:
    cls = type(owner)
    if issubclass(cls, threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    return object.__getattribute__(owner, "__dict__") if cls.__dictoffset__ else None


def is_overridden(cls: type, name: str) -> bool:
    """Return whether a special method is written in Python, so that the tracer will see it run."""
    return type(lookup(cls, name)) is types.FunctionType


def borrowed_c_method(cls: type, name: str) -> Any:
    """Return a special method that a Python class has taken from C, as in ``__getattr__ = dict.get``, or else None."""
    for base in cls.__mro__:
        if name in (names := base.__dict__):
            return None if is_native(base) or type(names[name]) is types.FunctionType else names[name]
    return None


def get(holder: Any, key: Any) -> Any:
    cls = type(holder)
    if cls is dict and type(key) is str:
        return holder.get(key, MISSING)
    if cls is contextvars.ContextVar and key == IN_CONTEXT:
        return holder.get(MISSING)
    if cls is collections.defaultdict and type(key) is not SlotName:
        return holder.get(key, MISSING)
    if type(key) is not SlotName and issubclass(cls, (dict, types.MappingProxyType)):
        return base_of(holder).get(holder, key, MISSING)
    if type(key) is not SlotName and issubclass(cls, (set, frozenset)):
        return base_of(holder).__contains__(holder, key) or MISSING
    if issubclass(cls, type) and not isinstance(
        lookup(cls, key), types.GetSetDescriptorType | types.MemberDescriptorType
    ):
        return holder.__dict__.get(key, MISSING)
    try:
        return lookup(cls, key).__get__(holder, cls)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return MISSING


def put(holder: Any, key: Any, value: object) -> None:
    """Store a value in a place, or empty the place if the value is ``MISSING``."""
    if value is MISSING and get(holder, key) is MISSING:
        return
    if type(key) is not SlotName and isinstance(holder, dict):
        base = base_of(holder)
        base.__delitem__(holder, key) if value is MISSING else base.__setitem__(holder, key, value)
    elif type(key) is not SlotName and isinstance(holder, set):
        (set.remove if value is MISSING else set.add)(holder, key)
    elif type(holder) is contextvars.ContextVar:
        holder.set(value)
    else:
        base = type if isinstance(holder, type) else object
        base.__delattr__(holder, key) if value is MISSING else base.__setattr__(holder, key, value)


def unproxied(container: Any) -> Any:
    """Return the mapping behind a read-only proxy, such as a class's ``__dict__``, or any other container itself."""
    while type(container) is types.MappingProxyType:
        (container,) = gc.get_referents(container)
    return container


def nth(container: Any, index: int) -> Any:
    """Return the item that iteration gives at an index, or ``MISSING``. A negative index counts from the end."""
    base = base_of(container)
    if base is tuple:
        return tuple.__getitem__(container, index) if -len(container) <= index < len(container) else MISSING
    items = base.__iter__(container) if index >= 0 else base.__reversed__(container)
    return next(itertools.islice(items, max(index, ~index), None), MISSING)


def snapshot(container: Any) -> list[Any]:
    """List a container's contents in order. A mapping gives its keys and then its values."""
    if type(container) is list or type(container) is tuple:
        return list(container)
    if type(container) is dict:
        return [*container, *container.values()]
    mapping = isinstance(container, (dict, types.MappingProxyType))
    return contents(container) + (values_of(container) if mapping else [])


def restore(container: Any, saved: list[Any]) -> None:
    """Give a container the contents of a snapshot again.

    Another thread may be looking, so items that stay are never missing meanwhile, unless their order changes.
    """
    base = base_of(container)
    if base is list:
        list.__setitem__(container, slice(None), saved)
    elif base is set:
        set.intersection_update(container, saved)
        set.update(container, saved)
    elif base is collections.deque:
        base.clear(container)
        base.extend(container, saved)
    else:
        keys, values = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        staying = 0
        for key in contents(container):
            if staying < len(keys) and (
                key is keys[staying] or (type(key) is type(keys[staying]) is str and key == keys[staying])
            ):
                staying += 1
            else:
                base.__delitem__(container, key)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(container, key, value)
