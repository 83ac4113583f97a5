"""A call that stays the step's own is given variables. It only passes them on, or binds them, or else it pins them."""

import abc
import collections
import ctypes
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, WRAPPERS, Kind, kind_of, kind_of_type, package_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Code
from graphcap._ir.listener import own_listener
from graphcap._ir.ops import Binding, Op
from graphcap._trace import structs
from graphcap._trace.access import Access
from graphcap._trace.observer import is_traced, needs_python
from graphcap._trace.operands import looks_at_items
from graphcap._trace.takeover.calls import split
from graphcap._trace.takeover.planner import Planner, is_data
from graphcap._trace.variables.variables import Variable
from graphcap._warp import warp_types
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.ops.packers import PACKING_ERRORS, Field, value_parameter
from graphcap._warp.runtime import runtime
from graphcap._warp.structs import leaves, type_of

_LOOK_AT_CLASSES = frozenset(map(id, (isinstance, type, callable, hasattr, super, vars(abc)["_abc_instancecheck"])))
_KEEP_ALL = frozenset(map(id, (slice, types.SimpleNamespace, functools.partial, object.__new__)))
_MOVE_ITEMS = frozenset(map(id, (len, list, tuple, zip, enumerate, reversed, iter, next, bool, tuple.__new__)))
_STORE_LAST = frozenset("append appendleft insert __setitem__ setdefault get pop __setattr__".split())
_PASS_ALL = frozenset("items keys values copy extend update clear popleft __len__ __iter__ __init__".split())
_LAUNCH_PARAMETERS = tuple(inspect.signature(wp.launch).parameters)
_FORWARD = (wp.capture_if, wp.capture_while)
_GIVE_NUMBERS = frozenset("__len__ __bool__ __index__ __hash__ __int__ __float__ __str__ __repr__ __format__".split())


class Passing:
    def __init__(self, access: Access, planner: Planner) -> None:
        self._access = access
        self._planner, self._variables = planner, planner.variables
        self._pin, self._pin_itself = planner.variables.pin_within, planner.variables.pin_itself
        self.after: Callable[[], None] | None = None
        """What to do once the instruction has ended well."""
        self.moves = False
        """The call that is about to be made only passes on what it is given."""
        self.packed: dict[tuple[Variable, object], tuple[int, bytes]] = {}
        """By variable and type of parameter: its place among the packed values, and its bytes."""
        self._launching: Sequence[Any] = ()

    def give(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        function, receiver = split(callee)
        cls, name, values = type(function), places.name_of(function).rpartition(".")[2], [*args, *kwargs.values()]
        if receiver is MISSING and args and cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
            receiver, values = args[0], values[1:]
        if function is wp.launch or function is wp.launch_tiled:
            self._bind_after(args, kwargs)
        elif issubclass(cls, functools.partial):
            self.give(function.func, [*function.args, *args], function.keywords | kwargs)
        elif cls is types.FunctionType:
            self._pin([] if is_traced(function) or function in _FORWARD else [receiver, *values])
        elif (
            issubclass(cls, WRAPPERS)
            or id(function) in _LOOK_AT_CLASSES
            or _goes_to_python(function, [receiver, *values])
        ):
            self._pin(values[1:] if function is hasattr else ())
            self.moves = _is_a_named_tuple(function)
        elif (looked_at := _looked_at_by(function, args, values)) is not None:
            self.moves = _stay_unseen(values, function is dict or function is collections.OrderedDict)
            for value in looked_at:
                self._pin_itself(value)
            if function is dict or function is collections.OrderedDict:  # it hashes the keys of pairs
                self._pin([self._keys_among(item) for item in args if type(item) is not dict])
        elif (kind_of(receiver) in CONTAINERS or name == "__setattr__") and name in _STORE_LAST | _PASS_ALL:
            self.moves = _stay_unseen(values, kind_of(receiver) is not Kind.SEQUENCE and name in _PASS_ALL)
            self._pin_itself(receiver)
            self._pin(values[:1] if name in _STORE_LAST and not name.startswith("append") else [])
            for value in values if name in _PASS_ALL else ():
                is_moved = type(value) is dict or (type(value) in (list, tuple) and kind_of(receiver) is Kind.SEQUENCE)
                self._pin_itself(value) if is_moved and kind_of(receiver) is not Kind.SET else self._pin([value])
        else:
            self._pin([receiver, *values])

    def _keys_among(self, pairs: Any) -> Any:
        """All of it, unless it is plainly a list of pairs."""
        is_listed = type(pairs) in (list, tuple) and id(pairs) not in self._variables.live
        is_plain = is_listed and all(type(pair) is tuple and len(pair) == 2 for pair in pairs)
        return [key for key, _ in pairs] if is_plain else pairs

    def trusted(self, arguments: list[Any]) -> None:
        """A function that is not traced is about to read these."""
        spared, self._launching = self._launching, ()
        for variable in self._variables.within(arguments):
            if not any(variable.value() is value for value in spared):
                self._variables.pin(variable)

    def returned(self, value: object, name: str, is_passed_on: bool) -> None:
        """A function returns a value. Unless that is only passed on, C code may look at it."""
        if not is_passed_on or name in _GIVE_NUMBERS:
            self._pin([value])

    def _bind_after(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Have the launch's op say where it holds each variable among the kernel's arguments."""
        given, listener = dict(zip(_LAUNCH_PARAMETERS, args, strict=False)) | kwargs, own_listener()
        lists, live = [given.pop(name, ()) for name in ("inputs", "outputs")], self._variables.live
        # A tape keeps the lists for its backward pass, and a capture of the step's own may outlive the call.
        is_open = listener is not None and runtime().tape is None and not listener.captures.is_open
        if listener is None or not is_open or any(type(values) not in (list, tuple) for values in lists):
            return
        arguments: list[tuple[Variable, int, Field | None]] = []
        for index, value in enumerate([*lists[0], *lists[1]]):
            if id(value) in live and not is_data(value):
                arguments.append((live[id(value)], index, None))
            elif isinstance(value, warp_types.STRUCT_VALUE):
                structs.read(self._access, value)
                start = ctypes.addressof(warp_types.struct_memory(value))
                for owner, name, at in leaves(value):
                    if type(item := vars(owner)[name]) in (int, float) and id(item) in live:
                        arguments.append((live[id(item)], index, (type_of(owner, name), at - start)))
            elif type(value) is not wp.array:
                self._pin([value])
        self._pin(given.values())
        self._launching = [variable.value() for variable, *_ in arguments]
        ops, count = listener.recording.ops, len(listener.recording.ops)

        def after() -> None:
            is_one_kernel = len(ops) == count + 1 and type(ops[-1].primitive) is Kernel
            bindings = []
            for variable, index, field in arguments:
                if is_one_kernel and (binding := self._binding(variable, ops[-1], index, field)) is not None:
                    bindings.append(binding)
                else:
                    self._variables.pin(variable)
            if bindings:
                ops[-1] = ops[-1]._replace(bindings=tuple(bindings))

        self.after = after if arguments else None

    def _binding(self, variable: Variable, op: Op, index: int, field: Field | None) -> Binding | None:
        assert isinstance(op.primitive, Kernel)
        found, script = value_parameter(op.primitive, index, type(variable.value()), field), self._planner.script
        if found is None:
            return None
        where, kind, pack = found
        if (variable, kind) not in self.packed:
            source, made = f"{self._planner.inputs.scope.constant(pack)}({variable.source})", None
            if variable.ref is None and script is not None and script.is_open:
                made = script.compute("packing", source, [variable])  # first, as a replay may have stopped at it
            try:
                packed = pack(variable.value())
            except PACKING_ERRORS:
                if made is not None:  # each replay would stop there too
                    needs_python(Code.USES_RESULT, variable.label)
                return None
            if variable.ref is not None:
                made = self._variables.derive(packed, source, variable.label, [variable])
            if made is None:
                return None
            self.packed[variable, kind] = len(self._variables.packed), packed
            self._variables.packed.append(made)
        slot, packed = self.packed[variable, kind]
        return Binding(where.start, where.stop, slot) if op.data[where] == packed else None


def _stay_unseen(values: list[Any], hashes: bool) -> bool:
    """Whether the items that Python gives to the iterators among these are only passed on."""
    is_lazy = (kind_of(value) in (Kind.OPAQUE, Kind.OBJECT) for value in values)
    return not any(map(looks_at_items, values)) and not (hashes and any(is_lazy))


def _looked_at_by(function: object, args: list[Any], values: list[Any]) -> list[Any] | None:
    """For a built-in that only moves items and attributes: the arguments that it does more with than to keep them."""
    if id(function) in _KEEP_ALL:
        return []
    if id(function) in _MOVE_ITEMS:
        return values
    if function is getattr or function is setattr:
        return values[1:2] if function is getattr and values and is_data(values[0]) else values[:2]
    return args if function is dict or function is collections.OrderedDict else None


def _is_a_named_tuple(cls: object) -> bool:
    is_a_tuple = isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_make")
    return is_a_tuple and type(cls.__new__) is types.FunctionType


def _goes_to_python(function: Any, values: list[Any]) -> bool:
    if package_of(function) == "torch" and _torch.usable():
        flat = [item for value in values for item in (value if type(value) in (list, tuple) else (value,))]
        if _torch.calls.looks_at_classes(function) or any(map(_torch.calls.has_python_hook, flat)):
            return True
    hook = places.lookup(type(function), "__call__")
    if type(hook) is types.FunctionType:
        return is_traced(hook)
    if not isinstance(function, type) or issubclass(function, BaseException):
        return False
    return kind_of_type(function) is Kind.OBJECT or _is_a_named_tuple(function)
