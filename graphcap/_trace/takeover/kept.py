"""Watches the step's new functions that autograd keeps for a backward pass, as hooks or to compute a checkpoint again.

A replay makes such a function afresh, with copies of its cells. So nothing may bind those variables again. The
code is asked about that, as a side exit would come too late: autograd has the copy by then.
"""

import functools
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

from graphcap._cpython.bytecode import codes_in
from graphcap._cpython.liveness import cells_bound_after, nonlocals_of
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.statements import ACCUMULATES
from graphcap._trace.observer import is_entrance, needs_python
from graphcap._trace.variables.operands import has_attributes

_DEEPEST = 8
_EDITABLE = (list, dict, set)
_KEPT = "a hook or a checkpoint"


class KeptFunctions:
    def __init__(self, known: Container[int], made_code: Iterable[types.CodeType]) -> None:
        """``known`` has the ids of the older objects, and ``made_code`` the code of the step's new functions."""
        self._known, self._made_code = known, made_code
        self.functions: list[object] = []
        """These wait for a backward pass, and so are a part of the step's state."""
        self._cells: list[tuple[types.CellType, object]] = []
        self._tensors: list[weakref.ref[Any]] = []
        """A backward pass may find these tensors of the step's, to which a replay has not given their attributes."""
        self.any = False

    def add(self, function: object, frame: types.FrameType | None, arguments: tuple[Any, ...] = ()) -> bool:
        """Return False if the function takes or holds a new container, of which a replay would give it only a copy."""
        parts = [*self._parts_of(function, 0), *self._parts_of(arguments, 0)]
        if any(type(part) in _EDITABLE for part in parts):
            return False
        if any(self._may_be_rebound(part, frame) for part in parts if type(part) is types.FunctionType):
            needs_python(Code.SEALED_READS, _KEPT)
        self._cells += [(part, places.get(part, "cell_contents")) for part in parts if type(part) is types.CellType]
        self._watch_tensors(parts)
        self.functions.append(function)
        self.any = True
        return True

    def add_context(self, context: object, arguments: tuple[Any, ...]) -> None:
        """Refuse a replay if a context keeps a new container that it was given, as the step may go on changing that."""
        given = list(self._parts_of(arguments, 0))
        self._watch_tensors(given)
        editable = {id(part) for part in given if type(part) in _EDITABLE}
        if editable and not editable.isdisjoint(map(id, self._parts_of(tuple(vars(context).values()), 0))):
            needs_python(Code.SEALED_READS, ACCUMULATES)

    def _watch_tensors(self, parts: Iterable[Any]) -> None:
        self._tensors += [weakref.ref(part) for part in parts if kind_of(part) is Kind.TENSOR]

    def _may_be_rebound(self, function: types.FunctionType, frame: types.FrameType | None) -> bool:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        names = {name for name, cell in cells if id(cell) not in self._known}
        sharing = (other for other in (code, *self._made_code) if not names.isdisjoint(other.co_freevars))
        bound = {name for other in sharing if other.co_filename == code.co_filename for name in nonlocals_of(other)}
        while names and frame is not None and not is_entrance(frame):
            if _encloses(frame.f_code, code):
                bound |= cells_bound_after(frame.f_code, frame.f_lasti)
            frame = frame.f_back
        return not names.isdisjoint(bound)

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
        elif type(value) in (tuple, list, dict):
            inner = list(places.snapshot(value))
        for item in inner:
            yield from self._parts_of(item, depth + 1)

    def check(self) -> None:
        if any(places.get(cell, "cell_contents") is not held for cell, held in self._cells):
            needs_python(Code.SEALED_READS, _KEPT)
        if any((tensor := ref()) is not None and has_attributes(tensor) for ref in self._tensors):
            needs_python(Code.SEALED_READS, ACCUMULATES)

    def clear(self) -> None:
        self.functions, self._cells, self._tensors = [], [], []


def _encloses(outer: types.CodeType, code: types.CodeType) -> bool:
    return any(inner is code or _encloses(inner, code) for inner in codes_in(outer))
