"""Keeps a followed call on the CPU from seeing arrays before its pending work has run.

There, any NumPy array, tensor or buffer may be a view of a Warp array, and reading it passes no hook. So each
instruction that is not known to be blind to such memory has the pending work run first.
"""

import gc
import types
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

from graphcap._cpython import frames
from graphcap._cpython.bytecode import Entry, Table, result_depth
from graphcap._guards import places
from graphcap._guards.kinds import WRAPPERS, Kind, is_native, kind_of, package_of, receiver_of
from graphcap._trace.observer import Events, Observer
from graphcap._warp import warp_types

_OPERANDS = {
    **dict.fromkeys(("load_global", "load_cell", "load_super", "store_global", "store_cell", "identical"), 0),
    **dict.fromkeys(("make_function", "raise_error", "import_module"), 0),
    **dict.fromkeys(("load_attribute", "store_attribute", "truth", "get_iterator", "advance", "iterate"), 1),
    "load_item": 2,
    "store_item": 3,
    "load_slice": 3,
}
"""Instructions that look at so many operands, but not at the objects in those."""
_COMPUTES = {"binary": 2, "compare": 2, "contains": 2, "use": 1, "format": 1}
_BLIND_CALLS = frozenset(map(id, (len, isinstance, getattr, hasattr, type, range, enumerate, zip, super, list.append)))


def _is_blind(value: object) -> bool:
    """Whether C code that is given the value finds no array's memory in it, short of looking into its items."""
    kind, cls = kind_of(value), type(value)
    if kind is Kind.OPAQUE:
        iterates = cls.__module__ == "builtins" and hasattr(cls, "__next__") and cls not in (map, filter)
        return cls is types.GeneratorType or (iterates and all(map(_is_blind, gc.get_referents(value))))
    return kind is not Kind.TENSOR and (kind is not Kind.BYTES or warp_types.owns_its_bytes(value))


def _is_plain(value: object) -> bool:
    """The same, however deep it looks."""
    return kind_of(value) is Kind.VALUE or (kind_of(value) is Kind.BYTES and _is_blind(value))


def _is_blind_call(function: Any, args: list[object]) -> bool:
    function = function.__func__ if type(function) is types.MethodType else function
    cls = type(function)
    is_python = cls is types.FunctionType or issubclass(cls, WRAPPERS) or places.is_overridden(cls, "__call__")
    if is_python or id(function) in _BLIND_CALLS or (issubclass(cls, type) and not is_native(function)):
        # The function may be trusted, and then nobody sees what it does with a list.
        items = [item for arg in args if type(arg) in (list, tuple) for item in cast("list[object]", arg)]
        return all(map(_is_blind, [*args, *items]))
    is_builtin = package_of(function) in ("builtins", "math") and receiver_of(function) is None
    return is_builtin and all(map(_is_plain, args))


def may_see_memory(entry: Entry, base: int) -> bool:
    name, top, argument = entry
    top += base
    if name in _OPERANDS:
        return not all(map(_is_blind, frames.present(top + 1 - _OPERANDS[name], top)))
    if name in _COMPUTES:
        return not all(map(_is_plain, frames.present(top + 1 - _COMPUTES[name], top)))
    if (depth := result_depth(name, argument)) is None:
        return True
    function, *args = frames.present(top - depth, top)
    return not _is_blind_call(function, args)


class Lookout(Observer):
    def __init__(self, expose: Callable[[], None]) -> None:
        super().__init__()
        self._expose = expose
        self.instructions = 0

    def events_of(self, frame: FrameType, base: int, table: Table) -> Events:
        def events(frame: FrameType, event: str, arg: object) -> None:
            if event == "opcode" and (entry := table[frame.f_lasti]) is not None:
                self.instructions += 1
                if may_see_memory(entry, base):
                    self._expose()

        return events
