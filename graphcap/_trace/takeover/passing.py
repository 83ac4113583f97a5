"""Follows variables into a call that is no statement. The call passes them on, binds them, or else pins them."""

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
from graphcap._guards.kinds import WRAPPERS, Kind, kind_of, package_of
from graphcap._ir.causes import Code
from graphcap._ir.listener import own_listener
from graphcap._ir.ops import Binding, Op
from graphcap._rules.callables import Call, describe
from graphcap._rules.table import rule_for
from graphcap._trace import structs
from graphcap._trace.access import Access
from graphcap._trace.observer import is_traced, needs_python
from graphcap._trace.operands import looks_at_items
from graphcap._trace.takeover import plain_forms
from graphcap._trace.takeover.addresses import Addresses
from graphcap._trace.takeover.pile_uses import PilePlanner
from graphcap._trace.takeover.planner import is_data
from graphcap._trace.variables.variables import Variable
from graphcap._warp import warp_types
from graphcap._warp.ops.kernels import Kernel
from graphcap._warp.ops.packers import PACKING_ERRORS, Field, value_parameter
from graphcap._warp.runtime import runtime
from graphcap._warp.structs import leaves, type_of

_LAUNCH_PARAMETERS = tuple(inspect.signature(wp.launch).parameters)
_MAPPINGS = (dict, collections.OrderedDict)
_ITEMS: tuple[type, ...] = (type({}.items()), type(collections.OrderedDict().items()))
_GIVE_NUMBERS = frozenset("__len__ __bool__ __index__ __hash__ __int__ __float__ __str__ __repr__ __format__".split())


class Passing:
    def __init__(self, access: Access, planner: PilePlanner) -> None:
        self._access = access
        self._planner, self._variables = planner, planner.variables
        self._pin, self._pin_itself = planner.variables.pin_within, planner.variables.pin_itself
        self.addresses = Addresses(access)
        self.after: Callable[[], None] | None = None
        """This is called once the instruction has ended well."""
        self.moves = False
        """The call that is about to be made only passes on what it is given."""
        self.packed: dict[tuple[Variable, object], tuple[int, bytes]] = {}
        """This maps a variable and a type of parameter to its place among the packed values, and to its bytes."""
        self._launching: Sequence[Any] = ()

    def give(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Pin the variables among the arguments that the call may look at, as its rule says."""
        if issubclass(type(callee), functools.partial):
            self.give(callee.func, [*callee.args, *args], callee.keywords | kwargs)
            return
        call = describe(callee, [*args, *kwargs.values()], tuple(kwargs))
        if _goes_to_traced_python(call):
            return
        rule, values = rule_for(call), call.args
        if self._edits_a_pile(call):
            return
        match rule.variables:
            case "pins":
                self._pin(values)
            case "binds":
                self._bind_after(args, kwargs)
            case "packs":
                self.moves = True
            case "name":
                self._pin(values[1:])
            case "moves":
                self._move(values, values)
            case "attribute":
                self._move(values, values[1:2] if rule.writes is None and is_data(values[0]) else values[:2])
            case "pairs":
                self._move(values, args, hashes=True)
                self._mix_keys(args)
                self._pin([self._keys_among(item) for item in args if type(item) not in _MAPPINGS])
            case "appends" | "stores":
                self._move(values[1:], values[:1])
                if rule.variables == "stores" and len(values) > 1:
                    self.addresses.use_key(values[0], values[1])
            case "merges":
                kind = kind_of(values[0])
                self._mix_keys(values)
                self._move(values[1:], values[:1], hashes=kind is not Kind.SEQUENCE)
                for value in call.positional[1:] if kind is Kind.MAPPING else values[1:]:  # a keyword is only stored
                    is_moved = type(value) in _MAPPINGS or (type(value) in (list, tuple) and kind is Kind.SEQUENCE)
                    self._pin_itself(value) if is_moved and kind is not Kind.SET else self._pin([value])

    def _mix_keys(self, mappings: Sequence[Any]) -> None:
        for mapping in mappings:
            self.addresses.pin_keys(mapping)

    def _edits_a_pile(self, call: Call) -> bool:
        """Return True if the call adds to a list whose first items are a pile, or empties it. It reads none of them."""
        items, *others = call.args if call.has_receiver else (None,)
        if not self._planner.may_add_to(items):
            return False
        name = call.function.__name__
        if name == "clear":
            self._variables.drop(id(items))
        elif name == "extend" and len(others) == 1:
            self._move(others, others)
            self._pin([] if type(others[0]) in (list, tuple) else others)
        return name in ("append", "clear", "extend")

    def _move(self, values: Sequence[Any], looked_at: Sequence[Any], hashes: bool = False) -> None:
        """Note whether the items that Python gives to the iterators among ``values`` are only passed on."""
        is_lazy = (kind_of(value) in (Kind.OPAQUE, Kind.OBJECT) for value in values)
        self.moves = not any(map(looks_at_items, values)) and not (hashes and any(is_lazy))
        for value in looked_at:
            self._pin_itself(value)

    def _keys_among(self, pairs: Any) -> Any:
        """Return the keys of what is plainly a list of pairs, and else the whole argument."""
        if type(pairs) in _ITEMS:  # whose keys were pinned when they were stored
            return ()
        is_listed = type(pairs) in (list, tuple) and id(pairs) not in self._variables.live
        is_plain = is_listed and all(type(pair) is tuple and len(pair) == 2 for pair in pairs)
        return [key for key, _ in pairs] if is_plain else pairs

    def trusted(self, arguments: list[Any]) -> None:
        """Pin the variables in the arguments of a function that is not traced, unless a launch binds them."""
        spared, self._launching = self._launching, ()
        for variable in self._variables.within(arguments):
            if not any(variable.value() is value for value in spared):
                self._variables.pin(variable)

    def returned(self, value: object, name: str, is_passed_on: bool) -> None:
        """Pin the result of a function, as native code may look at it, unless it is only passed on."""
        caller = self._access.inputs.frame
        is_for_len = caller is not None and caller.f_code is plain_forms.length.__code__
        if not is_passed_on or (name in _GIVE_NUMBERS and not is_for_len):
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


def _goes_to_traced_python(call: Call) -> bool:
    function, cls = call.function, type(call.function)
    if cls is types.FunctionType:
        return is_traced(function)
    if package_of(function) == "torch" and _torch.usable():
        flat = [item for value in call.args for item in (value if type(value) in (list, tuple) else (value,))]
        if any(map(_torch.calls.has_python_hook, flat)):
            return True
    hook = places.lookup(cls, "__call__")
    return issubclass(cls, WRAPPERS) or (type(hook) is types.FunctionType and is_traced(hook))
