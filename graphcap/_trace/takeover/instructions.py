"""What each instruction but a call does with variables. It is taken over, or moves them, or pins them."""

import dis
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._cpython import frames
from graphcap._cpython.answers import answer
from graphcap._cpython.bytecode import Instruction, comparison_of, function_of_operator
from graphcap._cpython.frames import OBJECTS
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, SIMPLE, Kind, kind_of, same_value
from graphcap._guards.paths import Ref
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Code, Severity
from graphcap._trace.access import Access
from graphcap._trace.host_calls import is_getter
from graphcap._trace.observer import needs_python
from graphcap._trace.reads import NUMPY_LAYOUT
from graphcap._trace.takeover import gradients, locks, uploads
from graphcap._trace.takeover.calls import PlannedCalls
from graphcap._trace.takeover.iterators import Cursor, is_self_contained
from graphcap._trace.takeover.passing import Passing
from graphcap._trace.takeover.planner import PURE, How, Operation, Planner, Work, is_data
from graphcap._trace.variables.variables import is_scalar, is_warp_value
from graphcap._warp.warp_types import STRUCT_MEMORY, STRUCT_VALUE

_COMPARISONS = dict(zip(dis.cmp_op, "lt le eq ne gt ge".split(), strict=True))
_UNARY: dict[str, tuple[str, Any]] = {"UNARY_NEGATIVE": ("-", operator.neg), "UNARY_INVERT": ("~", operator.invert)}
_VIEWS_OF_TENSORS = frozenset("T H mT mH data real imag".split())
_SIZES_OF_TENSORS = frozenset({"shape", "ndim", "nbytes"})


class Operators:
    """A method stands for the tracer's handler of that name, and returns True if it has taken the instruction over."""

    def __init__(self, access: Access, planner: Planner, passing: Passing, arrive: Callable[[], None]) -> None:
        """``arrive`` is called before each decision on a late variable."""
        self._access, self._planner, self._variables = access, planner, access.variables
        self._passing, self._calls, self._arrive = passing, PlannedCalls(access, planner), arrive
        self._live, self._pin, self._pin_itself = (
            access.variables.live,
            access.variables.pin_within,
            access.variables.pin_itself,
        )
        self.shows_frames = False

    def _decides(self, *values: object) -> None:
        if any((variable := self._live.get(id(value))) is not None and variable.ref is None for value in values):
            self._arrive()

    def _take(self, slot: int, work: Work | None) -> bool:
        if work is not None:
            answer(slot, work)
        return work is not None

    def _operator(self, slot: int, name: str, form: str, operands: Sequence[Any], work: Work, how: How = PURE) -> bool:
        """True if taken over. Otherwise C code may compute with the operands."""
        if any(map(is_data, operands)) or next(self._variables.within(operands), None) is not None:
            if self._take(slot, self._planner.operation(Operation(name, form, operands, work), how)):
                return True
            if not any(kind_of(item) is Kind.OBJECT or _is_hooked(item) for item in operands):  # Python will get them
                self._pin(operands)
        return False

    def load_attribute(self, top: int, argument: tuple[str, bool], _: Instruction) -> bool:
        return self._attribute(top, OBJECTS[top], argument[0])

    def _attribute(self, slot: int, owner: Any, name: str) -> bool:
        variable = self._live.get(id(owner))
        if name == "f_locals":
            self._pin([variable.value() for variable in list(self._live.values())])
            self.shows_frames = True
        if name == STRUCT_MEMORY and isinstance(owner, STRUCT_VALUE):
            self._pin([owner])
        if variable is None and kind_of(owner) is Kind.OPAQUE and self._take(slot, self._calls.getter(owner, name)):
            return True
        if variable is None and not is_data(owner):
            return False
        found = places.lookup(type(owner), name)
        if kind_of(owner) is Kind.TENSOR:
            if name in _torch.autograd.HELD or name in _torch.autograd.FLAGS:
                return self._take(slot, gradients.read(self._planner, owner, name))
            if name not in _VIEWS_OF_TENSORS and not (variable and variable.roots and name in _SIZES_OF_TENSORS):
                return False
        elif callable(found) or (variable is None and (found is MISSING or name in NUMPY_LAYOUT)):
            return False
        elif kind_of(owner) is Kind.OPAQUE and type(owner) is not np.ndarray and not is_getter(owner, found):
            self._pin([owner])
            return False
        form = self._access.inputs.scope.attribute("{}", name)
        return self._operator(slot, name, form, [owner], functools.partial(getattr, owner, name), How(is_optional=True))

    def store_attribute(self, top: int, name: str, _: Instruction) -> bool:
        is_autograd = kind_of(OBJECTS[top]) is Kind.TENSOR and name in _torch.autograd.SETTABLE
        if is_autograd and self._take(top, gradients.store(self._planner, OBJECTS[top], name, OBJECTS[top - 1])):
            return True
        if kind_of(OBJECTS[top]) is not Kind.TENSOR or hasattr(type(OBJECTS[top]), name):
            self._pin_itself(OBJECTS[top])
        if kind_of(OBJECTS[top]) not in (Kind.OBJECT, Kind.FUNCTION, Kind.CONSTANT, *CONTAINERS):
            self._pin([OBJECTS[top - 1]])
        return False

    def _load(self, slot: int, container: Any, key: Any) -> bool:
        if id(container) not in self._live and not is_data(container) and not is_warp_value(container):
            is_table = type(container) in (tuple, list) and id(key) in self._live and len(container) <= 256
            if not (is_table and self._live[id(key)].is_restless and all(map(is_scalar, container))):
                self._pin([] if kind_of(container) is Kind.OBJECT else [key])
                return False
        if kind_of(container) is Kind.TENSOR:
            key = uploads.index_for(self._planner, container, key)
        return self._operator(
            slot, "getitem", "{}[{}]", [container, key], functools.partial(operator.getitem, container, key)
        )

    def load_item(self, top: int, *_: object) -> bool:
        return self._load(top - 1, OBJECTS[top - 1], OBJECTS[top])

    def load_slice(self, top: int, *_: object) -> bool:
        return self._load(top - 2, OBJECTS[top - 2], slice(OBJECTS[top - 1], OBJECTS[top]))

    def _store(self, slot: int, container: Any, key: Any, value: Any) -> bool:
        if kind_of(container) is Kind.TENSOR:
            if self._take(slot, uploads.store(self._planner, container, key, value)):
                return True
            if _torch.calls.has_python_hook(value) or _is_hooked(container):
                return False
        elif type(container) is np.ndarray:
            form = f"{self._access.inputs.scope.constant(operator.setitem)}({{}}, {{}}, {{}})"
            return self._operator(
                slot,
                "setitem",
                form,
                [container, key, value],
                functools.partial(operator.setitem, container, key, value),
            )
        self._pin_itself(container)
        if kind_of(container) in CONTAINERS:
            self._pin([key])
            if type(key) is slice:  # it takes the value's items
                self._pin_itself(value)
        elif kind_of(container) is not Kind.OBJECT:
            self._pin([key, value])
        return False

    def store_item(self, top: int, *_: object) -> bool:
        return self._store(top - 1, OBJECTS[top - 1], OBJECTS[top], OBJECTS[top - 2])

    def store_slice(self, top: int, *_: object) -> bool:
        return self._store(top - 2, OBJECTS[top - 2], slice(OBJECTS[top - 1], OBJECTS[top]), OBJECTS[top - 3])

    def delete_item(self, top: int, *_: object) -> bool:
        self._pin_itself(OBJECTS[top - 1])
        self._pin([OBJECTS[top]])
        return False

    def binary(self, top: int, symbol: str, _: Instruction) -> bool:
        left, right = operands = OBJECTS[top - 1], OBJECTS[top]
        if type(left) in SIMPLE and type(right) in SIMPLE and not self._live:
            return False
        plain, in_place = symbol.rstrip("="), symbol.endswith("=")
        if (
            plain in "+*"
            and any(issubclass(type(item), list | tuple) for item in operands)
            and not any(map(is_data, operands))
        ):
            for item in operands:
                self._pin_itself(item)
            return False
        function = function_of_operator(symbol)
        if plain == "@" and Kind.TENSOR in map(kind_of, operands) and _torch.calls.minds_modes(function, operands):
            needs_python(Code.CALLS_LIBRARY, "matmul", "the @ of one matrix and a batch", severity=Severity.EAGER)
            return False
        if in_place and not is_scalar(left) and type(left) is not bool and not is_data(left):
            self._pin([] if kind_of(left) is Kind.OBJECT else operands)
            return False
        form = (
            f"{self._access.inputs.scope.constant(function)}({{}}, {{}})"
            if in_place and is_data(left)
            else f"{{}} {plain} {{}}"
        )
        is_taken = self._operator(top - 1, symbol, form, operands, functools.partial(function, left, right))
        if is_taken and symbol in ("+=", "-=") and (before := self._live.get(id(left))) and before.counter:
            self._passing.after = functools.partial(self._note_count, top - 1, before.counter)
        return is_taken

    def _note_count(self, slot: int, counter: Ref) -> None:
        if is_scalar(OBJECTS[slot]) and (variable := self._live.get(id(OBJECTS[slot]))) is not None:
            variable.counter = counter

    def compare(self, top: int, _: object, instruction: Instruction) -> bool:
        if not self._live and type(OBJECTS[top]) in SIMPLE and type(OBJECTS[top - 1]) in SIMPLE:
            return False
        if instruction.name == "COMPARE_OP" and not is_data(OBJECTS[top - 1]) and not is_data(OBJECTS[top]):
            self._decides(OBJECTS[top - 1], OBJECTS[top])
        left, right = OBJECTS[top - 1], OBJECTS[top]
        if instruction.name == "FORMAT_WITH_SPEC":
            return self._format(top - 1, left, right)
        if instruction.name != "COMPARE_OP":
            self._pin([left, right])
            return False
        symbol, as_bool = comparison_of(instruction)
        function = getattr(operator, _COMPARISONS[symbol])
        if as_bool and (is_data(left) or is_data(right)):
            self._arrive()
            left, right = OBJECTS[top - 1], OBJECTS[top]
            return self._operator(
                top - 1, symbol, f"bool({{}} {symbol} {{}})", [left, right], lambda: bool(function(left, right))
            )
        return self._operator(
            top - 1, symbol, f"{{}} {symbol} {{}}", [left, right], functools.partial(function, left, right)
        )

    def contains(self, top: int, *_: object) -> bool:
        key, container = OBJECTS[top - 1], OBJECTS[top]
        if kind_of(container) in (Kind.MAPPING, Kind.SET, Kind.OBJECT):
            self._pin([key])
            return False
        return self._operator(
            top, "in", "{} in {}", [key, container], functools.partial(operator.contains, container, key)
        )

    def truth(self, top: int, _: object, instruction: Instruction) -> bool:
        if id(OBJECTS[top]) not in self._live and not is_data(OBJECTS[top]):
            return False
        self._arrive() if is_data(OBJECTS[top]) else self._decides(OBJECTS[top])
        value = OBJECTS[top]
        work = self._planner.operation(Operation("bool", "bool({})", [value], functools.partial(bool, value)))
        if work is not None and is_scalar(value):  # the value may stay on the stack, as that of "a or b"
            work()
            return True
        if "OR_POP" not in instruction.name and self._take(top, work):
            return True
        self._pin([value])
        return False

    def use(self, top: int, _: object, instruction: Instruction) -> bool:
        value = OBJECTS[top]
        if instruction.name in _UNARY:
            symbol, function = _UNARY[instruction.name]
            return self._operator(top, symbol, f"{symbol}{{}}", [value], functools.partial(function, value))
        self._pin_itself(value)
        return False

    def iterate(self, top: int, _: object, instruction: Instruction) -> bool:
        """It takes all the items at once, or they are views."""
        value = OBJECTS[top]
        is_lazy = instruction.name == "GET_YIELD_FROM_ITER" and type(value) is np.ndarray
        if is_data(value) and not is_lazy and (work := self._planner.call("iter", tuple, value)):
            return self._take(top, lambda: iter(work()))
        self._pin_itself(value)
        return False

    def _cursor_over(self, value: Any) -> Cursor | None:
        """For a sequence whose length may depend on data, or whose items may change meanwhile."""
        variable = self._live.get(id(value))
        if kind_of(value) is Kind.TENSOR:
            fits = variable is not None and any(root >= 0 for root in variable.roots) and value.ndim > 0
        elif type(value) is np.ndarray:
            fits = value.ndim > 0 and not value.dtype.hasobject and (variable or id(value) in self._access.known)
        else:
            fits = variable is not None and type(value) in (range, list)
        return Cursor(self._planner, value, 0) if fits and self._planner.may_add_statements() else None

    def get_iterator(self, top: int, _: object, instruction: Instruction) -> bool:
        value, planner = OBJECTS[top], self._planner
        if (cursor := self._cursor_over(value)) is not None:
            return self._take(top, lambda: cursor)
        if kind_of(value) is Kind.OPAQUE and planner.may_add_statements() and is_self_contained(self._access, value):
            return self._take(top, functools.partial(Cursor, planner, value, None))
        return self.iterate(top, None, instruction)

    def advance(self, top: int, *_: object) -> bool:
        if type(OBJECTS[top]) is Cursor:
            self._arrive()
        self._pin_itself(OBJECTS[top])
        return False

    def merge(self, top: int, _: object, instruction: Instruction) -> bool:
        self._pin([OBJECTS[top]]) if instruction.name == "SET_UPDATE" else self._pin_itself(OBJECTS[top])
        return False

    def enter(self, top: int, *_: object) -> bool:
        frame = self._access.inputs.frame
        if type(OBJECTS[top]) in locks.TYPES and frame is not None and frame.f_globals is vars(functools):
            frames.replace(top, locks.Unseen(OBJECTS[top]))  # that of a cached_property, in Python 3.11
        elif type(OBJECTS[top]) in locks.TYPES and self._planner.may_add_statements():
            frames.replace(top, locks.Scope(OBJECTS[top]))
        self._pin_itself(OBJECTS[top])
        return False

    load_special = enter

    def _format(self, slot: int, value: object, spec: str) -> bool:
        return self._operator(slot, "format", "format({}, {})", [value, spec], functools.partial(format, value, spec))

    def format(self, top: int, flags: int, instruction: Instruction) -> bool:
        spec = OBJECTS[top + 1] if instruction.name == "FORMAT_VALUE" and flags & 4 else ""
        if instruction.name == "CONVERT_VALUE" or (instruction.name == "FORMAT_VALUE" and flags & 3):
            self._pin([OBJECTS[top], spec])
            return False
        return self._format(top, OBJECTS[top], spec)

    def join(self, top: int, count: int, _: Instruction) -> bool:
        parts = tuple(frames.present(top + 1 - count, top))
        if any(id(part) in self._live for part in parts):
            work = self._planner.operation(Operation("join", '"".join({})', [parts], functools.partial("".join, parts)))
            if work is None:
                self._pin(parts)
            else:
                joined = work()
                self._passing.after = lambda: frames.replace(top + 1 - count, joined)
        return False

    def hash_keys(self, top: int, depths: Sequence[int], _: Instruction) -> bool:
        for key in (OBJECTS[top - depth] for depth in depths):
            self._pin([] if kind_of(key) is Kind.TENSOR else [key])
        return False

    def identical(self, top: int, *_: object) -> bool:
        pair = OBJECTS[top - 1], OBJECTS[top]
        if all(map(is_data, pair)) and pair[0] is not pair[1] and any(id(item) in self._live for item in pair):
            # A call such as ``contiguous`` may give its argument back on another call.
            what = self._planner.operation_of("is", operator.is_, pair, {})
            what = what._replace(work=functools.partial(operator.is_, *map(self._variables.original_of, pair)))
            if (work := self._planner.operation(what, How(is_optional=True))) is not None and work():
                frames.replace(top, pair[0])
            return work is not None
        if all(map(is_scalar, pair)) and pair[0] is not pair[1]:
            self._pin(pair)
            originals = list(map(self._variables.original_of, pair))
            is_shared = type(pair[0]) is int and -5 <= pair[0] <= 256
            is_replaced = originals[0] is not pair[0] or originals[1] is not pair[1]
            if is_replaced and not is_shared and same_value(*pair):  # a guard compares only their values
                needs_python(Code.COMPARES_IDENTITY)
            frames.replace(top - 1, originals[0])
            frames.replace(top, originals[1])
        return False

    def match_class(self, top: int, *_: object) -> bool:
        self._pin_itself(OBJECTS[top - 2])
        return False


def _is_hooked(value: object) -> bool:
    return kind_of(value) is Kind.TENSOR and _torch.calls.has_python_hook(value)
