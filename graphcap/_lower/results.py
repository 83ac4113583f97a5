"""Writes source that builds again the objects that a call has made and left behind, by returning or storing them."""

import collections
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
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
from graphcap._trace.takeover.addresses import Address
from graphcap._trace.variables.piles import Piled
from graphcap._trace.variables.script import Script
from graphcap._trace.variables.variables import Variable
from graphcap._warp import blocks, warp_types
from graphcap._warp.structs import is_a_view

_MOST_LINES = 400_000
_OF_AN_ARRAY = ("ctype", "deleter", "device", "dtype")
_OF_A_FUNCTION = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __annotations__ __dict__".split()
_NEED_ARGUMENTS = (collections.deque, types.MappingProxyType)
_FACTORY = vars(collections.defaultdict)["default_factory"]


class Results:
    """The arrays that the recorded call made stay with the graph. Each call gets copies, unless they are reused."""

    def __init__(
        self,
        access: Access,
        script: Script,
        device: wp.Device,
        known: Spans,
        escaped: Spans,
        reuse: bool,
        on_shortage: Callable[[], object],
    ) -> None:
        """``known`` is the memory of the older arrays and of the arena. The ``escaped`` blocks have left the arena.

        ``on_shortage`` is called if a call has to be given one of those itself.
        """
        self._on_shortage = on_shortage
        self._access, self._inputs, self._variables = access, access.inputs, access.variables
        self._script, self.device, self._reuse = script, device, reuse
        self._known_memory, self._escaped, self._constant = known, escaped, access.inputs.scope.constant
        self.escaping: list[int] = []
        """The call returns or keeps the results of these statements."""
        self.lines: list[str] = []
        self.wanted: dict[str, Ref] = {}
        self.kept: set[Span] = set()
        """Each of these blocks holds some result."""
        self._built: dict[Any, str] = {}
        self._struct_views: set[int] = set()
        """These are the ids of the views into new structs. A copy of one would no longer be a view."""
        self._met_again: set[str] = set()
        self.taped = Taped(device, escaped)
        self.tapes: dict[int, range] = {}
        """This maps the id of each tape that is in no other to the numbers of the lines that build it."""
        self.copiers: dict[str, blocks.BlockCopier] = {}
        """Each name here is given a copy of a block."""
        self._settled: dict[int, str] = {}
        """This has the source of each constant and older array by its id. A tape mentions a few again and again."""
        self._has_made: dict[tuple[int, int], bool] = {}
        self._alive: list[Any] = []  # keeps the ids in _built valid

    def name_of(self, ref: Ref) -> str:
        if ref.name != ref.source or ref.name not in self._inputs.scope.names:
            self.wanted[ref.name] = ref
        return ref.name

    def _define(self, key: Hashable, source: str) -> str:
        _limit(len(self.lines))
        name = self._built[key] = f"r{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        return name

    def source(self, value: Any) -> str:
        """Return an expression for a value, and add the lines that build it if it is new."""
        if (settled := self._settled.get(id(value))) is not None:
            return settled
        kind, known = kind_of(value), self._inputs.known.get(id(value))
        variable = self._variables.live.get(id(value)) or self._variables.borrowed_as(value)
        if variable is not None and not (isinstance(variable, Piled) and type(value) is list):
            return self._variable(variable)
        if kind is Kind.VALUE and self._variables.holds_any(value):
            kind = Kind.SEQUENCE
        is_new_token = type(value) is object and known is None
        if self._cannot_be_built(value) or (
            kind is Kind.CONSTANT and known is None and _is_a_number_with_attributes(value)
        ):
            raise Unrepeatable(Code.KEEPS_OBJECT, type(value).__name__)
        if (kind is Kind.VALUE or kind is Kind.CONSTANT or value is places.MISSING) and not is_new_token:
            return self._settled.setdefault(id(value), self._constant(value))
        if known is not None and kind is Kind.ARRAY:
            return self._settled.setdefault(id(value), self.name_of(known))
        if known is not None:
            return self.name_of(known)
        if kind is Kind.FUNCTION and not self._is_new(value) and _goes_by_its_name(value):
            return self._constant(value)
        if self._access.is_addressed(id(value)) and not self._reuse:
            raise Unrepeatable(Code.KEEPS_ADDRESS, type(value).__name__)
        if id(value) in self._built:
            self._met_again.add(self._built[id(value)])
        else:
            self._alive.append(value)
            self.taped.depth += (is_tape := type(value) is wp.Tape)
            first = len(self.lines)
            self._build(value, kind)
            self.taped.depth -= is_tape
            if is_tape and not self.taped.depth:
                self.tapes[id(value)] = range(first, len(self.lines))
        if kind is Kind.ARRAY:
            self.taped.meet(value)
        return self._built[id(value)]

    def _is_new(self, function: types.FunctionType) -> bool:
        if (key := (id(function.__code__), id(function.__globals__))) not in self._has_made:
            self._has_made[key] = self._access.has_made(function)
        return self._has_made[key]

    def _cannot_be_built(self, value: object) -> bool:
        new_classes = self._access.new_classes
        is_of_a_new_class = type(value) in new_classes or (isinstance(value, type) and value in new_classes)
        is_a_new_event = type(value) is wp.Event and self._access.is_addressed(id(value))
        return is_of_a_new_class or is_a_new_event or id(value) in self._struct_views

    def _variable(self, variable: Variable) -> str:
        if type(variable) is Address and (address := variable.value()) not in self._inputs.known:
            self._access.fixed_addresses.add(address)
            if address in self._built and not self._reuse:
                raise Unrepeatable(Code.KEEPS_ADDRESS, "object")
        if variable.ref is not None:
            return self.name_of(variable.ref)
        view, result = variable.value(), self._script.statements[variable.index].result
        is_fixed = not variable.varies_with and not variable.moves_with
        if result.views_temporary and is_fixed and kind_of(view) is Kind.TENSOR and not _torch.tensors.needs_grad(view):
            if id(view) not in self._built:
                self._attributes(self._define(id(view), self._tensor_over_a_block(view)), view)
            return self._built[id(view)]
        if result.views_temporary:  # it would go on looking into the graph's memory
            raise Unrepeatable(Code.KEEPS_UNSEEN)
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
        """Return a replay's result for ``verify()``. It has the graph's own arrays, and nothing that is older."""
        if id(value) in self._inputs.known or self._variables.holds_any(value) or self._variables.borrowed_as(value):
            return places.MISSING
        if kind_of(value) in CONTAINERS:
            return [self.model(item) for item in places.snapshot(value)]
        return value if kind_of(value) in (Kind.VALUE, Kind.ARRAY) else places.MISSING

    def listing(self, values: Sequence[Any]) -> str:
        if len(values) > 16 and self._are_fixed(values):
            return self._constant(list(values))
        _limit(len(values))
        settled = self._settled.get
        return f"[{', '.join([settled(id(value)) or self.source(value) for value in values])}]"

    def _mapping(self, mapping: dict[Any, Any]) -> str:
        _limit(2 * len(mapping))
        items = places.snapshot(mapping)
        if self._are_fixed(items):
            return self._constant(dict(dict.items(mapping)))
        sources = [self.source(item) for item in items]
        return f"{{{', '.join(map('{}: {}'.format, sources, sources[len(mapping) :]))}}}"

    def _are_fixed(self, values: Sequence[Any]) -> bool:
        return all(kind_of(value) is Kind.VALUE and not self._variables.holds_any(value) for value in values)

    def _build(self, value: Any, kind: Kind) -> None:
        """Make an object first and fill it afterwards, as it may hold itself."""
        name, cls = self._define(id(value), self._maker(value, kind)), type(value)
        if cls in (tuple, weakref.ref, types.MethodType) or kind_of(value) is Kind.VALUE:
            return
        if isinstance(value, warp_types.STRUCT_VALUE):
            self._fill_struct(name, value)
        elif kind is Kind.FUNCTION:
            self._fill_function(name, value)
        elif cls is functools.partial:
            state = ", ".join(map(self.source, (value.func, value.args, value.keywords, vars(value))))
            self.lines.append(f"{name}.__setstate__(({state}))")
        elif cls is list and isinstance(pile := self._variables.live.get(id(value)), Piled):
            self.lines.append(f"{name} += [*{pile.source}, *{self.listing(pile.rest())}]")
        elif cls is list:
            self._fill_in(name, "+=", self.listing(value) if value else None)
        elif cls is dict:
            self._fill_in(name, "|=", self._mapping(value) if value else None)
        elif kind in CONTAINERS or kind is Kind.OBJECT:
            if kind in CONTAINERS and not isinstance(value, tuple | frozenset):
                self.lines.append(self._call(places.restore, name, self.listing(places.snapshot(value))))
            self._attributes(name, value)
        elif kind is Kind.ARRAY and not self._reuse:  # it has a copy of the model's attributes, the user's own included
            for key, item in vars(value).items():
                if not key.startswith("_") and key not in _OF_AN_ARRAY and kind_of(item) is not Kind.VALUE:
                    self.lines.append(f"{name}.__dict__[{self._constant(key)}] = {self.source(item)}")

    def _fill_struct(self, name: str, struct: Any) -> None:
        for field, item in warp_types.struct_fields(struct).items():
            if is_a_view(item) and id(item) in self._built:
                raise Unrepeatable(Code.KEEPS_OBJECT, type(item).__name__)
            self.lines.append(self._call(setattr, name, self._constant(field), self.source(item)))
            if is_a_view(item):
                self._struct_views.add(id(item))

    def _fill_function(self, name: str, function: types.FunctionType) -> None:
        for cell in (cell for cell in function.__closure__ or () if id(cell) not in self._inputs.known):
            if (content := places.get(cell, "cell_contents")) is not places.MISSING:
                self.lines.append(f"{self._built[id(cell)]}.cell_contents = {self.source(content)}")
        bare = types.FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
        for part in _OF_A_FUNCTION:
            if (item := getattr(function, part)) not in (None, {}) and item is not getattr(bare, part):
                self.lines.append(f"{name}.{part} = {self.source(item)}")

    def _fill_in(self, name: str, operator: str, items: str | None) -> None:
        """A list or dict that nothing has met meanwhile is made in one go, which is quicker."""
        if items is not None and name not in self._met_again:
            if items[0] not in "[{":  # a constant, which must not be handed out
                items = f"{items}.copy()"
            self.lines[int(name[1:])] = "pass"
            self.lines.append(f"{name} = {items}")
        elif items is not None:
            self.lines.append(f"{name} {operator} {items}")

    def _maker(self, value: Any, kind: Kind) -> str:
        """Return an expression that makes an object, which is still empty if it can be filled later."""
        cls, constant = type(value), self._constant
        if kind is Kind.ARRAY:
            return self._array(value)
        if kind is Kind.TENSOR:
            raise Unrepeatable(Code.KEEPS_ODD_TENSOR)  # no statement has made it
        if kind in CONTAINERS or isinstance(value, tuple | frozenset | slice):
            return self._container_maker(value)
        if isinstance(value, warp_types.SCALAR):
            return self._call(cls, constant(value.value))
        if kind is Kind.BYTES and warp_types.is_vector_or_matrix(cls):
            return self._call(cls.from_buffer_copy, constant(bytes(value)))
        if isinstance(value, warp_types.STRUCT_VALUE):
            return self._call(warp_types.struct_type(value))
        if cls is np.ndarray and value.base is None and value.flags.writeable and not value.dtype.hasobject:
            return self._call(np.copy, constant(np.copy(value)))
        if kind is Kind.FUNCTION and self._is_new(value):
            cells = "".join(f"{self._empty_cell(cell)}, " for cell in value.__closure__ or ())
            return self._call(cls, constant(value.__code__), constant(value.__globals__), None, None, f"({cells})")
        if (
            cls is weakref.ref
            and value.__callback__ is None
            and (id(value()) in self._built or id(value()) in self._inputs.known)
        ):
            return self._call(cls, self.source(value()))
        if cls is functools.partial:
            return self._call(cls, self._constant(bool))
        if cls is types.MethodType:
            return self._call(cls, self.source(value.__func__), self.source(value.__self__))
        if cls is object or (kind is Kind.OBJECT and _is_only_attributes(cls)):
            return self._call(cls.__new__ if is_native(cls) else object.__new__, constant(cls))
        raise Unrepeatable(Code.KEEPS_OBJECT, cls.__name__)

    def _container_maker(self, value: Any) -> str:
        cls = type(value)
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
            return self._call(base_of(value).__new__, self._constant(cls), self.listing(contents(value)))
        if issubclass(cls, collections.defaultdict):
            return self._call(_empty_defaultdict, self._constant(cls), self.source(_FACTORY.__get__(value)))
        if cls is collections.deque:
            return self._call(cls, (), value.maxlen)
        if issubclass(cls, _NEED_ARGUMENTS):
            raise Unrepeatable(Code.KEEPS_OBJECT, cls.__name__)
        return self._call(base_of(value).__new__, self._constant(cls))

    def _empty_cell(self, cell: Any) -> str:
        if id(cell) in self._inputs.known or id(cell) in self._built:
            return self.source(cell)
        return self._define(id(cell), self._call(types.CellType))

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
        if (block := self._escaped.around(span)) is not None:
            self.kept.add(block)
        elif span != (0, 0) and not self._known_memory.around(span):
            raise Unrepeatable(Code.KEEPS_FOREIGN_MEMORY)
        return block

    def _copy_of(self, block: Span, device: wp.Device, owner: object) -> str:
        """Return the name of a Warp array that owns a fresh copy of a block."""
        if block not in self._built:
            copier = blocks.BlockCopier(device, block, owner, self._on_shortage)
            self.copiers[self._define(block, self._call(copier))] = copier
        return self._built[block]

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
        owner = self._copy_of(block, array.device, array)
        maker, offset = self._constant(blocks.view_maker(array)), array.ptr - block[0]
        self.taped.add(block, len(self.lines), maker, offset, grad)
        return f"{maker}({owner}.ptr + {offset}, {owner}, {grad})"

    def _tensor_over_a_block(self, tensor: Any) -> str:
        """Rebuild what ``wp.to_torch`` has made of a temporary. All other tensors are results of statements."""
        tensors, span = _torch.tensors, _torch.tensors.span_of(tensor)
        if (block := self._block_of(span)) is None or self._reuse:
            return self._constant(tensor)
        self._constant(tensor)  # the path keeps its constants, and so the block that its ops write
        self.taped.expose(block)
        as_bytes = self._call(tensors.bytes_of, self._copy_of(block, self.device, tensor))
        return self._call(tensors.view_maker(tensor, span[0] - block[0]), as_bytes)


def _empty_defaultdict(cls: Any, factory: object) -> Any:
    made = dict.__new__(cls)
    _FACTORY.__set__(made, factory)
    return made


def _limit(lines: int) -> None:
    if lines > _MOST_LINES:
        raise Unrepeatable(Code.KEEPS_TOO_MUCH, _MOST_LINES // 2)


def _is_a_number_with_attributes(value: object) -> bool:
    """Return whether a number or a string has attributes, so that all calls must not share it as a constant."""
    has_state = type(value).__dictoffset__ and not isinstance(value, enum.Enum)
    return bool(has_state) and isinstance(value, int | float | complex | str | bytes)


def _is_only_attributes(cls: type) -> bool:
    natives = [base for base in cls.__mro__ if is_native(base) and base is not object]
    return (not natives or cls is types.SimpleNamespace) and not hasattr(cls, "__del__")


def _goes_by_its_name(function: types.FunctionType) -> bool:
    """Return whether a function is the one that its module has defined, as a static method without a ref is."""
    module, names = sys.modules.get(function.__module__), function.__qualname__.split(".")
    found: Any = functools.reduce(lambda owner, name: getattr(owner, "__dict__", {}).get(name), names, module)
    return (found.__func__ if type(found) in (staticmethod, classmethod) else found) is function
