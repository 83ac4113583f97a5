"""Follows the rows that a mask picks through a trace, and notes how each call on them could be made on all rows.

That is possible for as long as no row depends on another, on its place among those picked, or on their number.
``_lower/masks.py`` decides whether to use these notes.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import CallStatement, DeviceCall, DynamicSize, HostCall, OnAllRows
from graphcap._trace.variables.script import Script
from graphcap._trace.variables.variables import Variable, Variables

_INDEXES, _FINDS = ("getitem", "setitem"), ("nonzero", "where")
_EVERY_ROW = slice(None)


class Made(NamedTuple):
    """Describes a call that has just become a statement."""

    at: int
    operands: Sequence[Any]
    sources: Sequence[str]
    """Each operand has this source."""
    source: str
    """This is the call's source, without any scope around it."""
    result: Any


class _Rows(NamedTuple):
    """A tensor has one row for each element that is set in the mask of the statement ``origin``."""

    origin: int
    shape: tuple[int, ...]
    """The mask has this shape."""
    are_indices: bool = False


class PickedRows:
    def __init__(self, script: Script, variables: Variables, constant: Callable[[Any], str]) -> None:
        self._script, self._live, self._constant = script, variables.live, constant
        self._rows: dict[Variable | None, _Rows] = {}
        self._masks: dict[int, weakref.ref[Any]] = {}
        """The statements with these numbers have indexed a tensor with these masks."""

    def may_concern(self, name: str, variables: Sequence[Variable]) -> bool:
        return name in _INDEXES or name in _FINDS or any(variable in self._rows for variable in variables)

    def _of(self, value: object) -> _Rows | None:
        return self._rows.get(self._live.get(id(value)))

    def note(self, call: Made) -> None:
        statement = self._script.statements[call.at]
        if not isinstance(statement, CallStatement) or statement.effects.draws or statement.autograd.retains:
            return
        if isinstance(statement, HostCall) and statement.is_on_side_stream:
            return
        if statement.name in _INDEXES and len(call.operands) > 1 and self._of(call.operands[0]) is None:
            found = self._indexing(call, statement)
        elif statement.varies_with:
            found = self._on_rows(call, statement)
        else:
            found = self._finding(call, statement)
        if found is None or not statement.varies_with <= {DynamicSize(found[0].origin)}:
            return
        rows, source = found
        self._script.amend(call.at, on_all_rows=OnAllRows(rows.origin, statement.source.replace(call.source, source)))
        tensor = call.result[0] if type(call.result) is tuple else call.result
        if (variable := self._live.get(id(tensor))) is not None:
            self._rows[variable] = rows

    def _finding(self, call: Made, statement: CallStatement) -> tuple[_Rows, str] | None:
        """Match ``mask.nonzero()`` and ``torch.where(mask)``."""
        mask, *flags = call.operands or [None]
        if statement.name not in _FINDS or not _torch.rows.is_a_mask(mask) or mask.dim() != 1:
            return None
        if any(type(flag) is not bool for flag in flags) or statement.result.varies_with != {DynamicSize(call.at)}:
            return None
        source = f"{self._constant(_torch.rows.pick)}({call.sources[0]}, {type(call.result) is tuple})"
        return _Rows(call.at, tuple(mask.shape), are_indices=True), source

    def _indexing(self, call: Made, statement: CallStatement) -> tuple[_Rows, str] | None:
        """Match ``tensor[rows, ...]`` and ``tensor[rows, ...] = value``, where ``rows`` is indices or a mask."""
        tensor, key, *values = call.operands
        first, *rest = key if type(key) is tuple and key else (key,)
        rows, module = self._picked_by(first, call, values), _torch.rows
        if rows is None or not module.is_simple(tensor) or not self._is_fixed(tensor):
            return None
        if tensor.shape[: len(rows.shape)] != rows.shape or not all(map(module.is_basic, rest)):
            return None
        rank, size = module.layout_of_all(tensor, len(rows.shape), tuple(rest))
        if not 0 < size <= module.MOST_BYTES:
            return None
        if not values:
            self._masks.update({call.at: weakref.ref(first)} if rows.origin == call.at else {})
            return rows, f"{self._constant(module.take)}({', '.join(call.sources)})"
        (value,) = values
        if not self._fits(value, rows, rank) or value.dtype is not tensor.dtype or not statement.effects.written:
            return None
        if _torch.tensors.shares_storage(value, tensor) or _torch.tensors.shares_storage(first, tensor):
            return None
        return rows, f"{self._constant(module.put)}({', '.join(call.sources)}, {self._of(value) is not None})"

    def _picked_by(self, index: Any, call: Made, values: Sequence[Any]) -> _Rows | None:
        if (rows := self._of(index)) is not None:
            return rows._replace(are_indices=False) if rows.are_indices and index.dim() == 1 else None
        if kind_of(index) is not Kind.TENSOR or not _torch.rows.is_a_mask(index) or not self._is_fixed(index):
            return None
        if not values:
            return _Rows(call.at, tuple(index.shape))
        if (rows := self._of(values[0])) is None or self._masks.get(rows.origin, bool)() is not index:
            return None
        return rows if self._has_written_only_rows(rows.origin, call.at) else None

    def _has_written_only_rows(self, start: int, stop: int) -> bool:
        """Tell whether a mask must still be as it was, whichever tensors share its memory in a later call."""
        statements = self._script.statements
        calls = (call for call in statements[start:stop] if isinstance(call, CallStatement))
        writers = (call for call in calls if call.effects.written or call.effects.is_sealed)
        is_quiet = all(call.on_all_rows is not None and call.effects.is_pointwise for call in writers)
        return is_quiet and statements[start].progress.ops == statements[stop].progress.ops

    def _on_rows(self, call: Made, statement: CallStatement) -> tuple[_Rows, str] | None:
        """Match a call whose own source does for all rows too."""
        first, *rest = call.operands or [None]
        rows, result = next(filter(None, map(self._of, call.operands)), None), call.result
        if rows is None or type(statement) is not DeviceCall or not _torch.rows.is_simple(result):
            return None
        if rows.are_indices:
            is_flat = (statement.name, rest) in _FLATTENINGS if all(map(_is_a_key, rest)) else False
            return (rows, call.source) if is_flat and self._of(first) is rows and first.dim() == 2 else None
        size = math.prod((*rows.shape, *result.shape[1:], result.itemsize))
        if statement.name == "getitem" and self._of(first) is not None:
            key = rest[0] if type(rest[0]) is tuple and rest[0] else (rest[0],)
            return (rows, call.source) if _is_a_key(key) and key[0] == _EVERY_ROW else None
        if not statement.effects.is_pointwise or size > _torch.rows.MOST_BYTES:
            return None
        given = (item for item in call.operands if not (item is None or type(item) in (bool, int, float, str)))
        is_own = not statement.effects.written or self._of(result) is not None
        return (rows, call.source) if is_own and all(self._fits(item, rows, result.dim()) for item in given) else None

    def _fits(self, value: Any, rows: _Rows, rank: int) -> bool:
        """Tell whether a tensor gives each row of one with this rank a part of its own, or all of them the same."""
        if not _torch.rows.is_simple(value):
            return False
        if (own := self._of(value)) is None:
            return self._is_fixed(value) and value.dim() < rank
        return own == rows and value.dim() == rank

    def _is_fixed(self, tensor: Any) -> bool:
        return (variable := self._live.get(id(tensor))) is None or not variable.varies_with


_FLATTENINGS: list[tuple[str, list[Any]]] = [
    ("flatten", []),
    ("squeeze", [-1]),
    ("squeeze", [1]),
    ("getitem", [(_EVERY_ROW, 0)]),
]
"""These calls make a vector of the column that ``nonzero`` gives, however long that is."""


def _is_a_key(key: Any) -> bool:
    return all(map(_torch.rows.is_basic, key if type(key) is tuple else (key,)))
