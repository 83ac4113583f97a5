"""Tells graphcap's own weak containers from the step's.

A container forgets an object by a Python callback, which runs in the midst of the step if that drops the object.
"""

import weakref
from types import CodeType
from typing import Any, TypeVar

T = TypeVar("T")

_CONTAINERS = weakref.WeakSet[Any](), weakref.WeakKeyDictionary[Any, Any](), weakref.WeakValueDictionary[Any, Any]()
_CALLBACKS = frozenset(id(vars(container)["_remove"].__code__) for container in _CONTAINERS)


def private(container: T) -> T:
    """Mark a weak container as one that no step can read."""
    vars(container)["is_graphcaps"] = True
    return container


def is_tidying(code: CodeType, arguments: list[Any]) -> bool:
    """Tell whether a call only takes a dead object out of a private container."""
    if id(code) not in _CALLBACKS:
        return False
    return (container := arguments[1]()) is None or hasattr(container, "is_graphcaps")
