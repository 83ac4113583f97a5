"""Tells whether anything else holds an object, and whether the program could notice its death.

What ``sys.getrefcount`` adds for its own argument, and for the local variables on the way, differs between versions of
Python. So the object comes from a function, and the share of the question itself is measured.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable, Sized
from types import GeneratorType


def count_of(fetch: Callable[[], object]) -> int:
    """Count the references to ``fetch()``, with those of the question. So compare it only with another such count."""
    return sys.getrefcount(fetch())


_OF_THE_QUESTION = count_of(object)


def is_held_only_by(fetch: Callable[[], object], holders: Sized) -> bool:
    """Return whether these holders, with one reference each, are all that keep ``fetch()`` alive.

    A local variable of the caller counts as a holder like any other.
    """
    return count_of(fetch) - _OF_THE_QUESTION <= len(holders)


def lend(value: object) -> None:
    """Add a reference that nothing owns, for C code that drops one too many. At worst the object never dies."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def death_can_be_noticed(value: object) -> bool:
    """Return whether a finalizer would run, or a weak reference be cleared, if the object died now."""
    has_finalizer = value.gi_suspended if type(value) is GeneratorType else hasattr(type(value), "__del__")
    return has_finalizer or weakref.getweakrefcount(value) > 0


raw_count: Callable[[object], int] = sys.getrefcount
"""This is quick enough for every call of a stage. Its result includes the reference that is passed to it."""
