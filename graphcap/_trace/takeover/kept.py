"""Watches the step's new functions that autograd keeps for a backward pass, as hooks or to compute a checkpoint again.

A replay makes such a function afresh, with copies of its cells. So the step must leave those cells as they are.
"""

import functools
import types
from collections.abc import Container, Iterator
from typing import Any

from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._trace.observer import needs_python

_DEEPEST = 8
_EDITABLE = (list, dict, set)


class KeptFunctions:
    def __init__(self, known: Container[int]) -> None:
        """``known`` has the ids of the older objects."""
        self._known = known
        self.functions: list[object] = []
        """These wait for a backward pass, and so are a part of the step's state."""
        self._cells: list[tuple[types.CellType, object]] = []
        self.any = False

    def add(self, function: object) -> bool:
        """Return False if the function holds a new container, of which a replay would give it only a copy."""
        parts = list(self._parts_of(function, 0))
        if any(type(part) in _EDITABLE for part in parts):
            return False
        self._cells += [(part, places.get(part, "cell_contents")) for part in parts if type(part) is types.CellType]
        self.functions.append(function)
        self.any = True
        return True

    def _parts_of(self, value: Any, depth: int) -> Iterator[Any]:
        if id(value) in self._known or kind_of(value) is Kind.CONSTANT or depth > _DEEPEST:
            return
        yield value
        inner: list[Any] = []
        if type(value) is types.FunctionType:
            inner = [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif type(value) is functools.partial:
            inner = [value.func, *value.args, *value.keywords.values()]
        elif type(value) is types.CellType:
            inner = [places.get(value, "cell_contents")]
        elif type(value) is tuple:
            inner = list(value)
        for item in inner:
            yield from self._parts_of(item, depth + 1)

    def check(self) -> None:
        if any(places.get(cell, "cell_contents") is not held for cell, held in self._cells):
            needs_python(Code.SEALED_READS, "a hook or a checkpoint")

    def clear(self) -> None:
        self.functions, self._cells = [], []
