"""Tracks variables through the frames of a traced call: which slot of locals or stack holds which.

Only what is listed here passes a variable on. Any other instruction pins the variables that it could see.
"""

import dis
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from graphcap._cpython.bytecode import Instruction, Table, comparison_of, loads_method
from graphcap._cpython.frames import ADDRESSES, OBJECTS
from graphcap._guards import places
from graphcap._variables import flow_calls
from graphcap._variables.flow_calls import Bundle, Shadow
from graphcap._variables.variables import Operand, Variable, VariablePlaces, Variables

_OPERAND_COUNTS = {
    0: """NOP RESUME PRECALL KW_NAMES PUSH_NULL LOAD_CONST RETURN_CONST JUMP_FORWARD JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT LOAD_CLOSURE""",
    1: """LOAD_METHOD GET_ITER FOR_ITER LIST_EXTEND UNARY_POSITIVE UNARY_INVERT CALL_INTRINSIC_1 LIST_TO_TUPLE
    BEFORE_WITH LOAD_SPECIAL""",
    2: "IS_OP CONTAINS_OP",
    3: "BINARY_SLICE BUILD_SLICE LOAD_SUPER_ATTR",
}
_TAKES = {name: count for count, names in _OPERAND_COUNTS.items() for name in names.split()}
"""How many slots from the top an instruction may look at. One that is missing may look at the whole stack."""
_SEES_LOCALS = ("FAST", "CELL", "LOCALS", "YIELD_VALUE", "RETURN_GENERATOR")
_ALIASES = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "BUILD_TUPLE": "BUILD_LIST",
    "CALL_KW": "CALL",
    **dict.fromkeys((name for name in dis.opname if name.startswith("POP_JUMP") and "NONE" in name), "POP_TOP"),
    **dict.fromkeys((name for name in dis.opname if "JUMP" in name and ("TRUE" in name or "FALSE" in name)), "TO_BOOL"),
    "UNARY_NOT": "TO_BOOL",
}


class Flow:
    """The frames of one call."""

    def __init__(self, variables: Variables, held: VariablePlaces, is_counter: Callable[[int], bool]) -> None:
        self.variables, self.places, self.is_counter = variables, held, is_counter
        self._callee: tuple[CodeType, dict[int, Shadow], Callable[[Shadow], None]] | None = None
        self.root: tuple[Any, list[Shadow | None], tuple[str, ...]] | None = None
        """The step and the variables among its arguments, until it is about to be called."""

    def pin(self, shadows: Iterable[Shadow | None]) -> None:
        for shadow in shadows:
            for variable in shadow.items.values() if isinstance(shadow, Bundle) else (shadow,):
                if variable is not None:
                    self.variables.pin(variable)

    def expect(
        self, function: Any, given: list[Shadow | None], names: tuple[str, ...], on_return: Callable[[Shadow], None]
    ) -> None:
        """The next frame will be that of a call with these arguments. If it is not, they are pinned."""
        self.settle()
        code, bound, lost = flow_calls.bind(function, given, names)
        self.pin(lost)
        self._callee = None if code is None else (code, bound, on_return)

    def settle(self) -> None:
        if self._callee is not None:
            self.pin(self._callee[1].values())
            self._callee = None

    def enter(self, frame: FrameType, base: int, table: Table) -> "FrameFlow":
        entered = FrameFlow(self, base, table)
        if self._callee is not None and self._callee[0] is frame.f_code:
            (_, bound, entered.on_return), self._callee = self._callee, None
            entered.shadows.update((base + index, shadow) for index, shadow in bound.items())
        self.settle()
        if self.root is not None:  # this frame only forwards the call
            root, self.root = self.root, None
            self.expect(*root, self._returned)
        return entered

    def _returned(self, shadow: Shadow) -> None:
        if flow_calls.is_number(shadow):
            self.variables.result = shadow
        else:
            self.pin([shadow])


class FrameFlow:
    """A method in capitals stands for the instruction of that name, and is called before it runs."""

    def __init__(self, flow: Flow, base: int, table: Table) -> None:
        self._flow, self._variables, self._places = flow, flow.variables, flow.places
        self._base, self._table = base, table
        self.shadows: dict[int, Shadow] = {}
        """By index in ``OBJECTS``."""
        self.on_return: Callable[[Shadow], None] = lambda shadow: flow.pin([shadow])
        self._then: Callable[[], object] | None = None
        """What to do once the running instruction has ended well."""
        self._at_stake: list[Shadow | None] = []
        """What to pin if it raises, as that may depend on their values."""
        self._loads_into: int | None = None

    def before(self, frame: FrameType) -> None:
        if self._then is not None:
            then, self._then, self._at_stake = self._then, None, []
            then()
        entry = self._table[frame.f_lasti]
        instruction = self._table.instructions.get(frame.f_lasti)
        if instruction is None:
            return
        top = self._base + instruction.top
        for slot in [slot for slot, shadow in self.shadows.items() if slot > top or ADDRESSES[slot] != shadow.address]:
            self._flow.pin([self.shadows.pop(slot)])
        handler = getattr(self, _ALIASES.get(instruction.name, instruction.name), None)
        if handler is None:
            self._unlisted(instruction, top)
        else:
            handler(frame, top, instruction.arg if entry is None else entry[2], instruction)

    def after_tracer(self) -> None:
        """The tracer has resolved the instruction's place, if it has one."""
        loaded = self._places.end_instruction()
        if loaded is not None and self._loads_into is not None:
            self.shadows[self._loads_into] = loaded
        self._loads_into = None

    def on_exception(self) -> None:
        self._flow.settle()
        self._flow.pin(self._at_stake)
        self._then, self._at_stake = None, []
        self._pin_from(self._base + self._table.first_stack_slot)

    def _pin_from(self, first: int) -> None:
        self._flow.pin([self.shadows.pop(slot) for slot in [slot for slot in self.shadows if slot >= first]])

    def _unlisted(self, instruction: Instruction, top: int) -> None:
        if instruction.name in _TAKES:
            self._pin_from(top + 1 - _TAKES[instruction.name])
        else:
            sees_locals = any(part in instruction.name for part in _SEES_LOCALS)
            self._pin_from(self._base + (0 if sees_locals else self._table.first_stack_slot))

    def _put(self, slot: int, shadow: Shadow | None) -> None:
        if shadow is None:
            self.shadows.pop(slot, None)
        else:
            self.shadows[slot] = shadow

    def _take(self, first: int, last: int) -> list[Shadow | None]:
        taken = [self.shadows.pop(slot, None) for slot in range(first, last + 1)]
        return [None if isinstance(shadow, Variable) and shadow.is_pinned else shadow for shadow in taken]

    # Moves

    def LOAD_FAST(self, frame: FrameType, top: int, index: int, _: object = None) -> None:
        self._put(top + 1, self.shadows.get(self._base + index))

    def STORE_FAST(self, frame: FrameType, top: int, index: int, _: object = None) -> None:
        self._put(self._base + index, self.shadows.pop(top, None))

    def DELETE_FAST(self, frame: FrameType, top: int, index: int, _: object) -> None:
        self._put(self._base + index, None)

    def LOAD_FAST_AND_CLEAR(self, frame: FrameType, top: int, index: int, _: object) -> None:
        self._put(top + 1, self.shadows.pop(self._base + index, None))

    def LOAD_FAST_LOAD_FAST(self, frame: FrameType, top: int, pair: int, _: object) -> None:
        self.LOAD_FAST(frame, top, pair >> 4)
        self.LOAD_FAST(frame, top + 1, pair & 15)

    def STORE_FAST_LOAD_FAST(self, frame: FrameType, top: int, pair: int, _: object) -> None:
        self.STORE_FAST(frame, top, pair >> 4)
        self.LOAD_FAST(frame, top - 1, pair & 15)

    def STORE_FAST_STORE_FAST(self, frame: FrameType, top: int, pair: int, _: object) -> None:
        self.STORE_FAST(frame, top, pair >> 4)
        self.STORE_FAST(frame, top - 1, pair & 15)

    def POP_TOP(self, frame: FrameType, top: int, *_: object) -> None:
        self._put(top, None)

    def COPY(self, frame: FrameType, top: int, depth: int, _: object) -> None:
        self._put(top + 1, self.shadows.get(top + 1 - depth))

    def SWAP(self, frame: FrameType, top: int, depth: int, _: object) -> None:
        upper, lower = self.shadows.get(top), self.shadows.get(top + 1 - depth)
        self._put(top, lower)
        self._put(top + 1 - depth, upper)

    def RETURN_VALUE(self, frame: FrameType, top: int, *_: object) -> None:
        if top in self.shadows:
            self.on_return(self.shadows.pop(top))

    # Lists and tuples

    def _as_items(self, first: int, last: int) -> dict[int, Variable]:
        taken = self._take(first, last)
        self._flow.pin(shadow for shadow in taken if isinstance(shadow, Bundle))
        return {index: shadow for index, shadow in enumerate(taken) if isinstance(shadow, Variable)}

    def BUILD_LIST(self, frame: FrameType, top: int, count: int, _: object) -> None:
        slot = top + 1 - count
        if items := self._as_items(slot, top):
            self._at_stake = [*items.values()]
            self._then = lambda: self._put(slot, Bundle(ADDRESSES[slot], items))

    def LIST_APPEND(self, frame: FrameType, top: int, depth: int, _: object) -> None:
        slot = top - depth
        for variable in self._as_items(top, top).values():
            bundle = self.shadows.setdefault(slot, Bundle(ADDRESSES[slot], {}))
            assert isinstance(bundle, Bundle)
            bundle.items[len(OBJECTS[slot])] = variable

    def UNPACK_SEQUENCE(self, frame: FrameType, top: int, count: int, _: object) -> None:
        bundle = self.shadows.pop(top, None)
        if not isinstance(bundle, Bundle) or type(OBJECTS[top]) is not tuple or len(OBJECTS[top]) != count:
            self._flow.pin([bundle])
            return
        for index, variable in bundle.items.items():
            self.shadows[top + count - 1 - index] = variable

    # Places

    def _load(self, slot: int, owner: Any, key: object) -> None:
        self._places.expect(owner, key)
        self._loads_into = slot

    def _store(self, slot: int, owner: Any, key: object) -> None:
        (shadow,) = self._take(slot, slot)
        if flow_calls.is_number(shadow):
            self._places.expect(owner, key, shadow)
        else:
            self._flow.pin([shadow])

    def LOAD_ATTR(self, frame: FrameType, top: int, argument: tuple[str, bool], instruction: Instruction) -> None:
        self._pin_from(top)
        owner, name = OBJECTS[top], argument[0]
        cls = type(owner)
        if name == "f_locals":
            self._variables.pin_all()
        if loads_method(instruction) or places.is_overridden(cls, "__getattribute__"):
            return
        descriptor = places.lookup(cls, name)
        if type(descriptor) is property and not isinstance(owner, type):
            self._call_python(top, descriptor.fget, [None], ())
        else:
            self._load(top, owner, name)

    def LOAD_GLOBAL(self, frame: FrameType, top: int, argument: tuple[str, bool], instruction: Instruction) -> None:
        if not instruction.arg & 1:  # else it is about to be called
            self._load(top + 1, frame.f_globals, argument[0])

    def LOAD_DEREF(self, frame: FrameType, top: int, argument: tuple[int, bool], _: object) -> None:
        self._load(top + 1, OBJECTS[self._base + argument[0]], "cell_contents")

    def BINARY_SUBSCR(self, frame: FrameType, top: int, *_: object) -> None:
        self._pin_from(top - 1)
        if type(OBJECTS[top - 1]) is dict:
            self._load(top - 1, OBJECTS[top - 1], OBJECTS[top])

    def STORE_ATTR(self, frame: FrameType, top: int, name: str, _: object) -> None:
        self._pin_from(top)
        self._store(top - 1, OBJECTS[top], name)

    def STORE_GLOBAL(self, frame: FrameType, top: int, name: str, _: object) -> None:
        self._store(top, frame.f_globals, name)

    def STORE_DEREF(self, frame: FrameType, top: int, index: int, _: object) -> None:
        self._store(top, OBJECTS[self._base + index], "cell_contents")

    def STORE_SUBSCR(self, frame: FrameType, top: int, *_: object) -> None:
        self._pin_from(top - (1 if type(OBJECTS[top - 1]) is dict else 2))
        self._store(top - 2, OBJECTS[top - 1], OBJECTS[top])

    # Arithmetic

    def _operands(self, first: int, last: int) -> list[Operand] | None:
        """None if there is no variable among them, or one that has had to be pinned."""
        taken = self._take(first, last)
        if not any(taken):
            return None
        operands: list[Operand] = []
        for slot, shadow in enumerate(taken, first):
            operand = shadow or self._variables.fixed(OBJECTS[slot])
            if operand is None or isinstance(operand, Bundle) or self._flow.is_counter(slot):
                self._flow.pin(taken)
                return None
            operands.append(operand)
        self._at_stake = taken
        return operands

    def _compute(self, slot: int, form: str, operands: list[Operand] | None, function: Any = None) -> None:
        if operands is not None:
            self._then = lambda: self._put(slot, self._variables.derive(OBJECTS[slot], form, operands, function))

    def BINARY_OP(self, frame: FrameType, top: int, operator: str, _: object) -> None:
        if operator.endswith("=") and not flow_calls.is_immutable_number(OBJECTS[top - 1]):
            self._pin_from(top - 1)
        self._compute(top - 1, f"{{}} {operator.rstrip('=')} {{}}", self._operands(top - 1, top))

    def COMPARE_OP(self, frame: FrameType, top: int, _: object, instruction: Instruction) -> None:
        operator, as_bool = comparison_of(instruction)
        self._compute(top - 1, f"{{}} {operator} {{}}", self._operands(top - 1, top), bool if as_bool else None)

    def UNARY_NEGATIVE(self, frame: FrameType, top: int, *_: object) -> None:
        self._compute(top, "-{}", self._operands(top, top))

    def TO_BOOL(self, frame: FrameType, top: int, _: object, instruction: Instruction) -> None:
        (shadow,) = self._take(top, top)
        if flow_calls.is_number(shadow):
            self._variables.derive(truth := bool(OBJECTS[top]), "{}", [shadow], bool)
            if instruction.name == f"JUMP_IF_{truth}_OR_POP".upper():  # it stays, as the value of "a or b"
                self._put(top, shadow)
        else:
            self._flow.pin([shadow])

    # Calls

    def _call_python(self, slot: int, function: Any, given: list[Shadow | None], names: tuple[str, ...]) -> None:
        self._flow.expect(function, given, names, lambda shadow: self._put(slot, shadow))
        self._then = self._flow.settle

    def CALL(self, frame: FrameType, top: int, argument: Any, instruction: Instruction) -> None:
        if instruction.name == "CALL_KW":
            top, argument = top - 1, (argument, OBJECTS[top])
        count, names = argument[:2]
        first = top + 1 - count
        self._flow.pin(self._take(first - 2, first - 1))
        function, *implicit = (OBJECTS[slot] for slot in (first - 2, first - 1) if ADDRESSES[slot])
        if flow_calls.is_pure(function, count) and not names and not implicit:
            self._compute(first - 2, ", ".join(["{}"] * count), self._operands(first, top), function)
            return
        given = self._take(first, top)
        if flow_calls.is_launch(function) and not implicit:
            values = [OBJECTS[slot] for slot in range(first, top + 1)]
            self._at_stake = given
            self._then = flow_calls.note_launch(self._variables, self._flow.pin, values, given, names)
        else:
            self._call_python(first - 2, function, [*(None for _ in implicit), *given], names)
