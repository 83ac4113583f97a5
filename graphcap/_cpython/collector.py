"""Helps the garbage collector with a case that it cannot express: an entry that is needed only while its keys live.

A class holds its stage, the stage holds a cache for each instance, and the cache holds arrays. If an array refers to
its instance, all of that is reachable, though nobody can call the stage with that instance again. So before each full
collection, reference counts are compared with the references found below the stages, as the collector itself would.
"""

import collections
import ctypes
import functools
import gc
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from graphcap._cpython.interrupts import is_interrupt

_MOST_OBJECTS = 300_000
_raise_soon = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def unneeded(
    roots: Iterable[object],
    entries: Mapping[int, Collection[int]],
    leaves: tuple[type, ...] = (),
    parts: tuple[type, ...] = (),
) -> set[int]:
    """Return the entries of which a key is reachable only through entries that are not needed themselves.

    ``entries`` maps the id of an object below the roots to the ids of its keys. The search enters no module, no class
    and no instance of ``leaves``. What it leaves out counts as a holder from outside, so it can only find too few.
    Instances of ``parts`` also have a holder in C that cannot be seen, and count as belonging to those that can.
    """
    found = {id(root): root for root in roots}
    held = _held_from_outside(found, _search(found, (type, types.ModuleType, *leaves)))
    held -= {key for key in held if issubclass(type(found[key]), parts)}
    if all(key in held or key not in found for keys in entries.values() for key in keys):
        return set()
    unreached, waiting, met = set(found), set[int](), held
    while True:
        waiting |= met & entries.keys()
        level = met - waiting or {entry for entry in waiting if unreached.isdisjoint(entries[entry])}
        if not level:
            return waiting
        waiting -= level
        unreached -= level
        met = unreached.intersection(map(id, gc.get_referents(*map(found.__getitem__, level))))


def _search(found: dict[int, object], leaves: tuple[type, ...]) -> Mapping[int, int]:
    """Add all that these objects lead to, short of leaves and modules' globals, and count the references in it."""
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType))
    left_out = set(map(id, gc.get_referents(*modules)))
    counts, level = collections.Counter[int](), list(found.values())
    while level and len(found) < _MOST_OBJECTS:
        children = list(filter(gc.is_tracked, gc.get_referents(*level)))
        counts.update(ids := list(map(id, children)))
        met = dict(zip(ids, children, strict=True))
        level = [
            item
            for key, item in met.items()
            if key not in found and key not in left_out and not issubclass(type(item), leaves)
        ]
        found.update(zip(map(id, level), level, strict=True))
    return counts


def _held_from_outside(found: dict[int, object], inner: Mapping[int, int]) -> set[int]:
    (of_the_search,) = map(sys.getrefcount, {0: object()}.values())
    counts = zip(found, map(sys.getrefcount, found.values()), strict=True)
    return {key for key, count in counts if count - of_the_search > inner.get(key, 0)}


def before_full_collections(work: Callable[[], None]) -> Callable[..., object]:
    """Have some work done before each collection of the oldest generation. Return the function that starts it.

    No Python may run for the other collections, as threads could switch there and an interrupt would be lost. So the
    callback is made of C functions. It assigns the details of a collection to the attribute that is named after the
    phase. The setter of ``start`` compares them with a dict, and gets to the second item only if the first is equal.
    """

    class Trigger:
        __hash__ = None  # type: ignore[assignment]

        def __eq__(self, other: object) -> Any:
            try:
                work()
            except BaseException as error:
                if not is_interrupt(error):
                    raise
                return _raising_when_dropped(type(error))
            return False

    class Phases(dict[str, object]):
        start = property(fset=dict.__eq__)  # type: ignore[arg-type]

    gc.callbacks.append(functools.partial(setattr, Phases(generation=2, collected=Trigger(), uncollectable=0)))
    return Trigger.__eq__


def _raising_when_dropped(error: type[BaseException]) -> object:
    """The collector ignores an exception in a callback, so this has it raised once the callback has returned."""
    return type(
        "Reminder", (), {"__del__": staticmethod(functools.partial(_raise_soon, threading.get_ident(), error))}
    )()
