"""Source that builds again what a call made and left behind: its return value, and what it stored."""

import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, base_of, contents, is_native, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Span, Spans
from graphcap._lower.slab import Taped
from graphcap._trace.access import Access
from graphcap._trace.variables.script import Script
from graphcap._trace.variables.variables import Variable
from graphcap._warp import blocks, warp_types
from graphcap._warp.structs import is_a_view

_MOST_LINES = 400_000
_OF_AN_ARRAY = ("ctype", "deleter", "device", "dtype")
_OF_A_FUNCTION = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __annotations__ __dict__".split()
_NEED_ARGUMENTS = (collections.defaultdict, collections.deque, types.MappingProxyType)


class Results:
    """The arrays that the recorded call made stay with the graph. Each call gets copies, unless they are reused."""

    def __init__(
        self, access: Access, script: Script, device: wp.Device, known: Spans, escaped: Spans, reuse: bool
    ) -> None:
        """``known`` is the memory of the older arrays and of the arena, which the ``escaped`` blocks have left."""
        inputs, self._addressed, self._new_classes = access.inputs, access.addressed, access.new_classes
        self._has_made = access.has_made
        self._inputs, self._constant, self._device = inputs, inputs.scope.constant, device
        self._known_memory, self._warp_blocks = known, escaped
        self._script, self._reuse, self._variables = script, reuse, access.variables
        self.escaping: list[int] = []
        """The statements whose results the call returns or keeps."""
        self.lines: list[str] = []
        self.wanted: dict[str, Ref] = {}
        self.kept: set[Span] = set()
        """The blocks that some result lies in."""
        self._built: dict[Any, str] = {}
        self._parts: set[int] = set()
        """The views into new structs, which a copy would not be."""
        self._met_again: set[str] = set()
        self.taped = Taped(device, self._warp_blocks)
        self._alive: list[Any] = []  # keeps the ids in _built valid

    def name_of(self, ref: Ref) -> str:
        if ref.name != ref.source or ref.name not in self._inputs.scope.names:
            self.wanted[ref.name] = ref
        return ref.name

    def _define(self, key: Hashable, source: str) -> str:
        if len(self.lines) > _MOST_LINES:
            raise Unrepeatable(Code.KEEPS_TOO_MUCH, _MOST_LINES // 2)
        name = self._built[key] = f"r{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        return name

    def source(self, value: Any) -> str:
        kind, known = kind_of(value), self._inputs.known.get(id(value))
        if (variable := self._variables.live.get(id(value))) is not None:
            return self._variable(variable)
        if kind is Kind.VALUE and self._variables.holds_any(value):
            kind = Kind.SEQUENCE
        is_new_token = type(value) is object and known is None
        is_new_class = type(value) in self._new_classes or (isinstance(value, type) and value in self._new_classes)
        is_new_event = type(value) is wp.Event and id(value) in self._addressed
        if (
            is_new_class
            or is_new_event
            or id(value) in self._parts
            or (kind is Kind.CONSTANT and known is None and _is_a_number_with_attributes(value))
        ):
            raise Unrepeatable(Code.KEEPS_OBJECT, type(value).__name__)
        if (kind is Kind.VALUE or kind is Kind.CONSTANT or value is places.MISSING) and not is_new_token:
            return self._constant(value)
        if known is not None:
            return self.name_of(known)
        if kind is Kind.FUNCTION and not self._has_made(value) and _goes_by_its_name(value):
            return self._constant(value)
        if id(value) in self._addressed and not self._reuse:
            raise Unrepeatable(Code.KEEPS_ADDRESS, type(value).__name__)
        if id(value) in self._built:
            self._met_again.add(self._built[id(value)])
        else:
            self._alive.append(value)
            self.taped.depth += (is_tape := type(value) is wp.Tape)
            self._build(value, kind)
            self.taped.depth -= is_tape
        if kind is Kind.ARRAY:
            self.taped.meet(value)
        return self._built[id(value)]

    def _variable(self, variable: Variable) -> str:
        if variable.ref is not None:
            return self.name_of(variable.ref)
        view, is_a_view = variable.value(), self._script.statements[variable.index].result.views_temporary
        if (
            is_a_view
            and not variable.varies_with
            and kind_of(view) is Kind.TENSOR
            and not _torch.tensors.needs_grad(view)
        ):
            return self._built.get(id(view)) or self._define(id(view), self._tensor_over_a_block(view))
        if variable.index not in self.escaping:
            self.escaping.append(variable.index)
            if kind_of(value := variable.value()) is Kind.TENSOR:
                self._attributes(variable.source, value)
        return variable.source

    @property
    def copies_arrays(self) -> bool:
        return bool(self.kept) and not self._reuse

    def has_built(self, value: object) -> bool:
        return id(value) in self._built

    def _call(self, function: object, *arguments: object) -> str:
        return f"{self._constant(function)}({', '.join(map(str, arguments))})"

    def model(self, value: Any) -> Any:
        """What a replay would return, for ``verify()``: the graph's own arrays, and nothing that existed before."""
        if id(value) in self._inputs.known or self._variables.holds_any(value):
            return places.MISSING
        if kind_of(value) in CONTAINERS:
            return [self.model(item) for item in places.snapshot(value)]
        return value if kind_of(value) in (Kind.VALUE, Kind.ARRAY) else places.MISSING

    def listing(self, values: Sequence[Any]) -> str:
        if len(values) > 16 and self._are_fixed(values):
            return self._constant(list(values))
        if len(values) > _MOST_LINES:
            raise Unrepeatable(Code.KEEPS_TOO_MUCH, _MOST_LINES // 2)
        return f"[{', '.join([self.source(value) for value in values])}]"

    def _mapping(self, mapping: dict[Any, Any]) -> str:
        if len(mapping) > _MOST_LINES // 2:
            raise Unrepeatable(Code.KEEPS_TOO_MUCH, _MOST_LINES // 2)
        items = places.snapshot(mapping)
        if self._are_fixed(items):
            return self._constant(dict(dict.items(mapping)))
        sources = [self.source(item) for item in items]
        return f"{{{', '.join(map('{}: {}'.format, sources, sources[len(mapping) :]))}}}"

    def _are_fixed(self, values: Sequence[Any]) -> bool:
        return all(kind_of(value) is Kind.VALUE and not self._variables.holds_any(value) for value in values)

    def _build(self, value: Any, kind: Kind) -> None:
        """What may hold itself is made first and filled afterwards."""
        name = self._define(id(value), self._maker(value, kind))
        if isinstance(value, warp_types.STRUCT_VALUE):
            for field, item in warp_types.struct_fields(value).items():
                if is_a_view(item) and id(item) in self._built:
                    raise Unrepeatable(Code.KEEPS_OBJECT, type(item).__name__)
                self.lines.append(self._call(setattr, name, self._constant(field), self.source(item)))
                self._parts.update([id(item)] if is_a_view(item) else [])
        elif kind_of(value) is Kind.VALUE:
            pass
        elif type(value) is types.CellType:
            self._fill(value)
        elif kind is Kind.FUNCTION:
            for cell in value.__closure__ or ():
                if id(cell) not in self._inputs.known:
                    self._fill(cell)
            bare = types.FunctionType(value.__code__, value.__globals__, None, None, value.__closure__)
            for part in _OF_A_FUNCTION:
                if getattr(value, part) not in (None, {}) and getattr(value, part) is not getattr(bare, part):
                    self.lines.append(f"{name}.{part} = {self.source(getattr(value, part))}")
        elif type(value) is list:
            self._fill_in(name, f"{name} += ", self.listing(value) if value else None)
        elif type(value) is dict:
            self._fill_in(name, f"{name} |= ", self._mapping(value) if value else None)
        elif type(value) in (tuple, weakref.ref):
            pass
        elif kind in CONTAINERS or (kind is Kind.OBJECT and type(value) is not types.MethodType):
            if kind in CONTAINERS and not isinstance(value, tuple | frozenset):
                self.lines.append(self._call(places.restore, name, self.listing(places.snapshot(value))))
            self._attributes(name, value)
        elif kind is Kind.ARRAY and not self._reuse:  # it has a copy of the model's attributes, the user's own included
            for key, item in vars(value).items():
                if not key.startswith("_") and key not in _OF_AN_ARRAY and kind_of(item) is not Kind.VALUE:
                    self.lines.append(f"{name}.__dict__[{self._constant(key)}] = {self.source(item)}")

    def _fill_in(self, name: str, update: str, items: str | None) -> None:
        """A list or dict that nothing has met meanwhile is made in one go, which is quicker."""
        if items is not None and items[0] in "[{" and name not in self._met_again:
            self.lines[int(name[1:])] = "pass"
            self.lines.append(f"{name} = {items}")
        elif items is not None:
            self.lines.append(update + items)

    def _maker(self, value: Any, kind: Kind) -> str:
        cls, constant = type(value), self._constant
        if kind is Kind.ARRAY:
            return self._array(value)
        if kind is Kind.TENSOR:
            raise Unrepeatable(Code.KEEPS_ODD_TENSOR)  # no statement has made it
        if cls is list or cls is dict:
            return repr(cls())
        if cls is slice:
            return self._call(slice, *map(self.source, (value.start, value.stop, value.step)))
        if kind_of(value) is Kind.VALUE and cls is not tuple:
            return self._call(cls, self.listing(contents(value)))
        if isinstance(value, tuple) and cls is not tuple and any(map(is_native, cls.__mro__[:-2])):
            if getattr(cls, "n_fields", None) != len(value):  # else a named tuple written in C, as torch returns
                raise Unrepeatable(Code.KEEPS_OBJECT, cls.__name__)
            return self._call(cls, self.listing(contents(value)))
        if isinstance(value, tuple | frozenset):
            return self._call(base_of(value).__new__, constant(cls), self.listing(contents(value)))
        if cls is collections.defaultdict:
            return self._call(cls, self.source(value.default_factory))
        if cls is collections.deque:
            return self._call(cls, (), value.maxlen)
        if kind in CONTAINERS and not issubclass(cls, _NEED_ARGUMENTS):
            return self._call(base_of(value).__new__, constant(cls))
        if isinstance(value, warp_types.SCALAR):
            return self._call(cls, constant(value.value))
        if kind is Kind.BYTES and warp_types.is_vector_or_matrix(cls):
            return self._call(cls.from_buffer_copy, constant(bytes(value)))
        if isinstance(value, warp_types.STRUCT_VALUE):
            return self._call(warp_types.struct_type(value))
        if cls is np.ndarray and value.base is None and value.flags.writeable and not value.dtype.hasobject:
            return self._call(np.copy, constant(np.copy(value)))
        if cls is types.CellType:
            return self._call(cls)
        if kind is Kind.FUNCTION and self._has_made(value):
            cells = "".join(f"{self._empty_cell(cell)}, " for cell in value.__closure__ or ())
            return self._call(cls, constant(value.__code__), constant(value.__globals__), None, None, f"({cells})")
        if (
            cls is weakref.ref
            and value.__callback__ is None
            and (id(value()) in self._built or id(value()) in self._inputs.known)
        ):
            return self._call(cls, self.source(value()))
        if cls is types.MethodType:
            return self._call(cls, self.source(value.__func__), self.source(value.__self__))
        if cls is object or (kind is Kind.OBJECT and _is_only_attributes(cls)):
            return self._call(cls.__new__ if is_native(cls) else object.__new__, constant(cls))
        raise Unrepeatable(Code.KEEPS_OBJECT, cls.__name__)

    def _empty_cell(self, cell: Any) -> str:
        if id(cell) in self._inputs.known or id(cell) in self._built:
            return self.source(cell)
        return self._define(id(cell), self._call(types.CellType))

    def _fill(self, cell: Any) -> None:
        content = self.source(places.get(cell, "cell_contents"))
        if places.get(cell, "cell_contents") is not places.MISSING:
            self.lines.append(f"{self._built[id(cell)]}.cell_contents = {content}")

    def _attributes(self, name: str, value: Any) -> None:
        state = places.instance_dict(value)
        if state is value:
            self.lines.append(self._call(object.__setattr__, name, "'__dict__'", name))
        elif state:
            self.lines.append(self._call(dict.update, self._call(places.instance_dict, name), self._mapping(state)))
        for cls in type(value).__mro__:
            for slot, descriptor in () if is_native(cls) else vars(cls).items():
                if type(descriptor) is types.MemberDescriptorType:
                    item = self.source(places.get(value, places.SlotName(slot)))
                    self.lines.append(self._call(places.put, name, self._constant(places.SlotName(slot)), item))

    def _block_of(self, span: Span) -> Span | None:
        """Return the new block that a result lies in, or None if it is a view of memory that was there before."""
        if (block := self._warp_blocks.around(span)) is not None:
            self.kept.add(block)
        elif span != (0, 0) and not self._known_memory.around(span):
            raise Unrepeatable(Code.KEEPS_FOREIGN_MEMORY)
        return block

    def _copy_of(self, block: Span, device: wp.Device) -> str:
        """Return the name of a Warp array that owns a fresh copy of a block."""
        return self._built.get(block) or self._define(block, f"{self._constant(blocks.BlockCopier(device, block))}()")

    def _array(self, array: wp.array) -> str:
        grad = self.source(array.grad)
        if (tensor := self._script.loans.tensor_under(array)) is not None:
            return self._call(blocks.tensor_viewer(array, _torch.tensors.address(tensor)), self.source(tensor), grad)
        block = self._block_of(blocks.span_of(array))
        if self._reuse:
            return self._constant(array)
        if block is None:
            return self._call(blocks.view_maker(array), array.ptr, self._constant(array), grad)
        if block not in self._built:
            self.taped.begin(block, array.device, len(self.lines))
        owner = self._copy_of(block, array.device)
        self.taped.add(block, len(self.lines), array, grad)
        return self._call(blocks.view_maker(array), f"{owner}.ptr + {array.ptr - block[0]}", owner, grad)

    def _tensor_over_a_block(self, tensor: Any) -> str:
        """This is for what ``wp.to_torch`` has made of a temporary. All other tensors are results of statements."""
        tensors, span = _torch.tensors, _torch.tensors.span_of(tensor)
        if (block := self._block_of(span)) is None or self._reuse:
            return self._constant(tensor)
        self._constant(tensor)  # the path keeps its constants, and so the block that its ops write
        self.taped.expose(block)
        as_bytes = self._call(tensors.bytes_of, self._copy_of(block, self._device))
        return self._call(tensors.view_maker(tensor, span[0] - block[0]), as_bytes)


def _is_a_number_with_attributes(value: object) -> bool:
    """Or such a string. Every call would share the one."""
    has_state = type(value).__dictoffset__ and not isinstance(value, enum.Enum)
    return bool(has_state) and isinstance(value, int | float | complex | str | bytes)


def _is_only_attributes(cls: type) -> bool:
    natives = [base for base in cls.__mro__ if is_native(base) and base is not object]
    return (not natives or cls is types.SimpleNamespace) and not hasattr(cls, "__del__")


def _goes_by_its_name(function: types.FunctionType) -> bool:
    """Whether it is the one that its module has defined, as a static method is that no path has led to."""
    module, names = sys.modules.get(function.__module__), function.__qualname__.split(".")
    found: Any = functools.reduce(lambda owner, name: getattr(owner, "__dict__", {}).get(name), names, module)
    return (found.__func__ if type(found) in (staticmethod, classmethod) else found) is function
