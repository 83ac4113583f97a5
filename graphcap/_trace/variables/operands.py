"""Writes source for the operands of a call that a guard or a replay will make again."""

import datetime
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.guards import describe
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of, kind_of_type
from graphcap._guards.refs import Ref
from graphcap._ir.footprints import Span
from graphcap._trace.variables.loans import Loans
from graphcap._trace.variables.variables import Variable, Variables, is_warp_value
from graphcap._warp import blocks, warp_types

_MOST_ITEMS = 4096
_OBJECTS = (Kind.OBJECT, Kind.FUNCTION, Kind.BYTES, Kind.OPAQUE)


class NotPlain(Exception):
    """An operand could run Python, or a replay could not supply it."""


class Operands:
    """Gathers what the operands of one call need."""

    def __init__(self, inputs: Inputs, variables: Variables, use: Callable[[Any], None], loans: Loans | None) -> None:
        """``use`` guards the items of a container."""
        self._inputs, self._live, self._use = inputs, variables.live, use
        self._loans = loans
        self.variables: list[Variable] = []
        self.refs: list[Ref] = []
        self.spans: list[Span] = []
        """The Warp arrays that the step has made itself lie in this memory."""
        self.tensors: list[Any] = []
        self.batched: list[Any] = []
        """These are tensors of ``vmap``. The ordinary ones inside them are among ``tensors``."""
        self.sequences: list[Any] = []
        """These lists and tuples are operands themselves, and not parts of one."""
        self.has_numpy = self.has_arrays = self.has_inner_lists = False
        self.has_open_slice = False
        """Only one end of a slice is a variable."""
        self.are_kept = False
        """The user's Python gets the operands and may keep them, so no copy will do for an older list or dict."""

    @property
    def is_early(self) -> bool:
        return not self.refs and not self.spans and all(variable.ref is not None for variable in self.variables)

    def label(self, value: Any, in_expression: bool = False) -> str:
        variable = self._live.get(id(value))
        if variable is None:
            return describe(value)
        is_sum = in_expression and variable.operands and not variable.label.endswith(")")
        return f"({variable.label})" if is_sum else variable.label

    def receiver(self, value: Any) -> str:
        """Return source for an object with state of its own, which the caller knows to be safe to call."""
        if (ref := self._inputs.known.get(id(value))) is None or ref.kind is Kind.CONSTANT:
            return self.source(value)
        self.refs.append(ref)
        return ref.name

    def anything(self, value: Any, depth: int = 0) -> str:
        """Return source for an operand of a sealed call, which may also be an older object or a new function."""
        ref, constant = self._inputs.known.get(id(value)), self._inputs.scope.constant
        if ref is not None and ref.kind in _OBJECTS and type(value) is not np.ndarray:
            return self.receiver(value)
        if kind_of(value) is Kind.CONSTANT:
            return constant(value)
        if type(value) is types.MethodType and depth <= 8:
            function, receiver = self.anything(value.__func__, depth + 1), self.anything(value.__self__, depth + 1)
            return f"{constant(types.MethodType)}({function}, {receiver})"
        if type(value) is functools.partial and depth <= 8:
            given = [self.anything(item, depth + 1) for item in (value.func, *value.args)]
            given += (
                f"**{{{constant(key)}: {self.anything(item, depth + 1)}}}" for key, item in value.keywords.items()
            )
            return f"{constant(functools.partial)}({', '.join(given)})"
        if type(value) is not types.FunctionType or depth > 8:
            return self.source(value)
        cells = "".join(f"{self._cell(cell, depth + 1)}, " for cell in value.__closure__ or ())
        defaults = "".join(f"{self.anything(item, depth + 1)}, " for item in value.__defaults__ or ())
        if value.__kwdefaults__:
            raise NotPlain
        parts = constant(value.__code__), constant(value.__globals__), "None", f"({defaults})", f"({cells})"
        return f"{constant(types.FunctionType)}({', '.join(parts)})"

    def _cell(self, cell: Any, depth: int) -> str:
        if id(cell) in self._inputs.known:
            return self.receiver(cell)
        content = places.get(cell, "cell_contents")
        given = "" if content is places.MISSING else self.anything(content, depth)
        return f"{self._inputs.scope.constant(types.CellType)}({given})"

    def source(self, value: Any, depth: int = 0) -> str:
        cls, kind, constant = type(value), kind_of(value), self._inputs.scope.constant
        self.has_numpy |= cls is np.ndarray or cls is np.void
        self.has_arrays |= kind is Kind.ARRAY
        if cls in (list, tuple) and not depth:
            self.sequences.append(value)
        if kind is Kind.TENSOR:
            if not _torch.tensors.is_plain(value):
                return self._batched(value, depth)
            self.tensors.append(value)
            if self.are_kept and id(value) in self._live and has_attributes(value):
                raise NotPlain  # a replay gives its own tensors their attributes last
        if cls is np.ndarray and value.dtype.hasobject:
            raise NotPlain
        if (variable := self._live.get(id(value))) is not None:
            self.variables.append(variable)
            self.refs += [variable.ref] if variable.ref is not None and kind is Kind.TENSOR else []
            return variable.source
        if self.are_kept and cls in (list, dict) and id(value) in self._inputs.known:
            return self.receiver(value)
        if issubclass(cls, tuple) or cls in (list, slice, dict):
            return self._literal(value, depth)
        if kind is Kind.VALUE or (kind is Kind.CONSTANT and _is_inert(value)):
            return constant(value)
        if is_warp_value(value):  # a copy each time, as both the step and a built-in may edit it
            if isinstance(value, warp_types.SCALAR):
                return f"{constant(cls)}({constant(value.value)})"
            return f"{constant(cls.from_buffer_copy)}({constant(bytes(value))})"
        ref = self._inputs.known.get(id(value))
        if ref is not None and (kind in (Kind.TENSOR, Kind.ARRAY) or cls is np.ndarray):
            self.refs.append(ref)
            return ref.name
        if _is_a_plain_time(value) and (ref is not None or value is datetime.UTC):
            if ref is not None:
                self._inputs.require(ref, f"not {constant(_is_a_plain_time)}({ref.name})")
            return constant(value) if ref is None else self.receiver(value)
        if cls is wp.array and self._loans and (tensor := self._loans.tensor_under(value)) is not None:
            return self._view_of_tensor(value, tensor)
        if cls is wp.array:
            return constant(self._view_of(value))
        raise NotPlain

    def _batched(self, tensor: Any, depth: int) -> str:
        """Return source that wraps a tensor for ``vmap`` again."""
        batching, constant = _torch.batching, self._inputs.scope.constant
        if not batching.is_batched(tensor) or id(tensor) in self._inputs.known or self.are_kept:
            raise NotPlain
        self.batched.append(tensor)
        inside, dims = self.source(batching.inside(tensor), depth), batching.dims_of(tensor)
        return f"{constant(batching.batched)}({inside}, {constant(dims)})"

    def _view_of_tensor(self, array: wp.array, tensor: Any) -> str:
        if array.grad is not None:
            raise NotPlain
        owner = self._live.get(id(tensor)) or self._inputs.known[id(tensor)]
        self.variables.append(owner) if isinstance(owner, Variable) else self.refs.append(owner)
        maker = self._inputs.scope.constant(blocks.tensor_viewer(array, _torch.tensors.address(tensor)))
        return f"{maker}({owner.source if isinstance(owner, Variable) else owner.name}, None)"

    def _view_of(self, array: wp.array) -> wp.array:
        """Return a view that does not keep the step's own array alive."""
        if type(array) is not wp.array or id(array) in self._live:
            raise NotPlain
        self.spans.append(blocks.span_of(array))
        return blocks.view_like(array, array.ptr, None, None if array.grad is None else self._view_of(array.grad))

    def _literal(self, value: Any, depth: int) -> str:
        cls, constant = type(value), self._inputs.scope.constant
        items = (value.start, value.stop, value.step) if cls is slice else value
        if depth > 8 or len(items) > _MOST_ITEMS or (cls not in (tuple, list, slice, dict) and cls.__name__ != "Size"):
            raise NotPlain
        self._use(value)
        self.has_inner_lists |= depth > 0 and cls is list
        self.has_open_slice |= cls is slice and (id(value.start) in self._live) != (id(value.stop) in self._live)
        before = len(self.variables) + len(self.refs)
        if cls is dict:
            pairs = (f"{self.source(key, depth + 1)}: {self.source(item, depth + 1)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        listed = "".join(f"{self.source(item, depth + 1)}, " for item in items)
        if kind_of(value) is Kind.VALUE and before == len(self.variables) + len(self.refs):
            return constant(value)
        forms = {tuple: f"({listed})", list: f"[{listed}]", slice: f"slice({listed})"}
        return forms.get(cls) or f"{constant(cls)}(({listed}))"


def has_attributes(tensor: object) -> bool:
    """Tell whether a tensor has attributes other than the private ones that torch and Warp give it."""
    return any(name[:1] != "_" for name in vars(tensor))


def _is_a_plain_time(value: object) -> bool:
    """Return True for an object of ``datetime`` with which C code computes alone. None of those can change."""
    if type(value) is datetime.datetime:
        return value.tzinfo is None or type(value.tzinfo) is datetime.timezone
    return type(value) in (datetime.date, datetime.timedelta, datetime.timezone)


def _is_inert(value: object) -> bool:
    """Return whether C code that is given this constant runs no Python of the user's."""
    module = value.__module__ if isinstance(value, type) else type(value).__module__
    if isinstance(value, type) and kind_of_type(value) is Kind.TENSOR:
        return True
    package = module.partition(".")[0]
    if issubclass(type(value), int) and package in sys.stdlib_module_names:  # such as the default count of re.sub
        return True
    return package in ("builtins", "numpy", "torch", "warp") and type(value).__name__ != "module"
