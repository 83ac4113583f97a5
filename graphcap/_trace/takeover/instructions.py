"""Decides what an instruction other than a call does with variables: it is taken over, moves them, or pins them."""

import dis
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, GeneratorType, MethodDescriptorType
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._cpython.bytecode import function_of_operator
from graphcap._cpython.liveness import pass_after
from graphcap._cpython.stack import Stack
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, SIMPLE, Kind, kind_of, same_value
from graphcap._guards.places import MISSING
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code, Severity
from graphcap._ir.statements import DynamicSize, Role
from graphcap._rules.attributes import is_getter
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python
from graphcap._trace.reads import NUMPY_LAYOUT
from graphcap._trace.takeover import batches, gradients, locks, plain_forms, read_backs, uploads
from graphcap._trace.takeover.calls import PlannedCalls
from graphcap._trace.takeover.iterators import Cursor, is_self_contained
from graphcap._trace.takeover.passing import Passing
from graphcap._trace.takeover.pile_uses import PilePlanner
from graphcap._trace.takeover.planner import PURE, How, Operation, Work, is_data
from graphcap._trace.variables.piles import NESTED, Piled, kinds_among
from graphcap._trace.variables.variables import Variable, is_scalar, is_warp_value
from graphcap._warp.warp_types import STRUCT_MEMORY, STRUCT_VALUE

_COMPARISONS = dict(zip(dis.cmp_op, "lt le eq ne gt ge".split(), strict=True))
_UNARY: dict[str, tuple[str, Any]] = {"UNARY_NEGATIVE": ("-", operator.neg), "UNARY_INVERT": ("~", operator.invert)}
_VIEWS_OF_TENSORS = frozenset("T H mT mH data real imag".split())
_SIZES_OF_TENSORS = frozenset({"shape", "ndim", "nbytes"})


class Operators:
    """A method is named after a family of instructions, and returns True if it has taken the instruction over."""

    def __init__(self, access: Access, planner: PilePlanner, passing: Passing, arrive: Callable[[], None]) -> None:
        """``arrive`` is called before each decision on a late variable."""
        self._access, self._planner, self._variables = access, planner, access.variables
        self._passing, self._calls, self._arrive = passing, PlannedCalls(access, planner), arrive
        self._live = access.variables.live
        self._pin, self._pin_itself = access.variables.pin_within, access.variables.pin_itself
        self._use_key = passing.addresses.use_key
        self.shows_frames = False
        """The step has read a frame's ``f_locals``, which shows variables that a join takes for dead."""

    def _decides(self, *values: object) -> None:
        if any((variable := self._live.get(id(value))) is not None and variable.ref is None for value in values):
            self._arrive()

    def _takes_a_flag(self, callee: Any, args: Sequence[Any]) -> bool:
        """Tell whether a call brings one boolean of an array or a tensor to the host."""
        if callee is bool:
            return len(args) == 1 and is_data(args[0])
        name = callee.__name__ if type(callee) in (MethodDescriptorType, BuiltinFunctionType) else None
        data = args[0] if args else callee.__self__ if name and type(callee) is BuiltinFunctionType else None
        return (name == "item" and _holds_flags(data)) or (name in ("any", "all") and _holds_flags(data, np.ndarray))

    def _take(self, stack: Stack, work: Work | None) -> bool:
        if work is not None:
            stack.answer(work)
        return work is not None

    def _operator(
        self, stack: Stack, name: str, form: str, operands: Sequence[Any], work: Work, how: How = PURE
    ) -> bool:
        """Return True if the operator is taken over. Otherwise C code may compute with the operands."""
        read_backs.refuse_if_sealed(self._planner, "bool" if form.startswith("bool(") else name, operands, how)
        if any(map(is_data, operands)) or next(self._variables.within(operands), None) is not None:
            if self._take(stack, self._planner.operation(Operation(name, form, operands, work), how)):
                return True
            if not any(kind_of(item) is Kind.OBJECT or _is_hooked(item) for item in operands):  # Python will get them
                self._pin(operands)
        return False

    def load_attribute(self, stack: Stack) -> bool:
        return self._attribute(stack, stack.peek(), stack.instruction.name)

    def _attribute(self, stack: Stack, owner: Any, name: str) -> bool:
        variable = self._live.get(id(owner))
        if name == "f_locals":
            self._pin([variable.value() for variable in list(self._live.values())])
            self.shows_frames = True
        if name == STRUCT_MEMORY and isinstance(owner, STRUCT_VALUE):
            self._pin([owner])
        if variable is None and kind_of(owner) is Kind.OPAQUE and self._take(stack, self._calls.getter(owner, name)):
            return True
        if variable is None and not is_data(owner):
            return False
        found = places.lookup(type(owner), name)
        if kind_of(owner) is Kind.TENSOR:
            if name in _torch.autograd.HELD or name in _torch.autograd.FLAGS:
                return self._take(stack, gradients.read(self._planner, owner, name))
            if name not in _VIEWS_OF_TENSORS and not (variable and variable.varies_with and name in _SIZES_OF_TENSORS):
                return False
        elif callable(found) or (variable is None and (found is MISSING or name in NUMPY_LAYOUT)):
            return False
        elif kind_of(owner) is Kind.OPAQUE and type(owner) is not np.ndarray and not is_getter(owner, found):
            self._pin([owner])
            return False
        form = self._access.inputs.scope.attribute("{}", name)
        work = functools.partial(getattr, owner, name)
        return self._operator(stack, name, form, [owner], work, How(is_optional=True))

    def store_attribute(self, stack: Stack) -> bool:
        value, owner, name = stack.peek(1), stack.peek(), stack.instruction.name
        is_autograd = kind_of(owner) is Kind.TENSOR and name in _torch.autograd.SETTABLE
        if is_autograd and self._take(stack, gradients.store(self._planner, owner, name, value)):
            return True
        if kind_of(owner) is not Kind.TENSOR or hasattr(type(owner), name):
            self._pin_itself(owner)
        elif (script := self._planner.script) is not None and script.hides_tensors and id(owner) in self._live:
            script.refuse_use(self._live[id(owner)].label)  # a replay sets attributes only on what the call leaves
        if kind_of(owner) not in (Kind.OBJECT, Kind.FUNCTION, Kind.CONSTANT, *CONTAINERS):
            self._pin([value])
        return False

    def _load(self, stack: Stack, container: Any, key: Any) -> bool:
        if id(container) not in self._live and not is_data(container) and not is_warp_value(container):
            is_table = type(container) in (tuple, list) and id(key) in self._live and len(container) <= 256
            is_table = is_table and self._live[id(key)].keeps_changing and all(map(is_scalar, container))
            if kind_of(container) not in (Kind.MAPPING, Kind.OBJECT):
                read_backs.refuse_if_sealed(self._planner, "getitem", [container, key])
            if not is_table and not (type(container) is range and id(key) in self._live):
                self._use_key(container, key) if kind_of(container) is not Kind.OBJECT else None
                return False
        if kind_of(container) is Kind.TENSOR:
            key = uploads.index_for(self._planner, container, key)
        work = functools.partial(operator.getitem, container, key)
        return self._operator(stack, "getitem", "{}[{}]", [container, key], work)

    def load_item(self, stack: Stack) -> bool:
        container = stack.peek(1)
        if _holds_flags(container, np.ndarray) or (
            type(container) is list and type(self._live.get(id(container))) is Variable
        ):
            self._arrive()  # a flag can be no variable, so to take it is to decide
        return self._load(stack, stack.peek(1), stack.peek())

    def load_slice(self, stack: Stack) -> bool:
        return self._load(stack, stack.peek(2), slice(stack.peek(1), stack.peek()))

    def _store(self, stack: Stack, container: Any, key: Any, value: Any) -> bool:
        if kind_of(container) is Kind.TENSOR:
            if self._take(stack, uploads.store(self._planner, container, key, value)):
                return True
            if _torch.calls.has_python_hook(value) or _is_hooked(container):
                return False
        elif type(container) is np.ndarray:
            form = f"{self._access.inputs.scope.constant(operator.setitem)}({{}}, {{}}, {{}})"
            work = functools.partial(operator.setitem, container, key, value)
            return self._operator(stack, "setitem", form, [container, key, value], work)
        if kind_of(container) not in (Kind.MAPPING, Kind.OBJECT, Kind.TENSOR):
            read_backs.refuse_if_sealed(self._planner, "getitem", [container, key])
        self._pin_itself(container)
        if kind_of(container) in CONTAINERS:
            self._use_key(container, key)
            if type(key) is slice:  # it takes the value's items
                self._pin_itself(value)
        elif kind_of(container) is not Kind.OBJECT:
            self._pin([key, value])
        return False

    def store_item(self, stack: Stack) -> bool:
        return self._store(stack, stack.peek(1), stack.peek(), stack.peek(2))

    def store_slice(self, stack: Stack) -> bool:
        return self._store(stack, stack.peek(2), slice(stack.peek(1), stack.peek()), stack.peek(3))

    def delete_item(self, stack: Stack) -> bool:
        if kind_of(stack.peek(1)) is Kind.SEQUENCE:
            read_backs.refuse_if_sealed(self._planner, "getitem", [stack.peek(1), stack.peek()])
        self._pin_itself(stack.peek(1))
        self._use_key(stack.peek(1), stack.peek())
        return False

    def binary(self, stack: Stack) -> bool:
        left, right = operands = stack.peek(1), stack.peek()
        if type(left) in SIMPLE and type(right) in SIMPLE and not self._live:
            return False
        symbol = stack.instruction.name
        plain, in_place = symbol.rstrip("="), symbol.endswith("=")
        if (
            plain in "+*"
            and any(issubclass(type(item), list | tuple) for item in operands)
            and not any(map(is_data, operands))
        ):
            for item in operands[symbol == "+=" and self._planner.may_add_to(left) :]:
                self._pin_itself(item)
            return False
        if symbol == "*" and self._take(stack, uploads.scaled(self._planner, left, right)):
            return True
        function = function_of_operator(symbol)
        if (
            plain == "@"
            and Kind.TENSOR in map(kind_of, operands)
            and _torch.calls.differs_under_modes(function, operands)
        ):
            if not in_place and self._take(stack, self._product(left, right)):
                return True
            needs_python(Code.CALLS, "matmul", "the @ of one matrix and a batch", severity=Severity.EAGER)
            return False
        if in_place and not is_scalar(left) and type(left) is not bool and not is_data(left):
            read_backs.refuse_if_sealed(self._planner, symbol, operands)
            self._pin([] if kind_of(left) is Kind.OBJECT else operands)
            return False
        form = (
            f"{self._access.inputs.scope.constant(function)}({{}}, {{}})"
            if in_place and is_data(left)
            else f"{{}} {plain} {{}}"
        )
        is_taken = self._operator(stack, symbol, form, operands, functools.partial(function, left, right))
        if is_taken and symbol in ("+=", "-=") and (before := self._live.get(id(left))) and before.counter:
            self._passing.after = functools.partial(self._note_count, stack, before.counter)
        return is_taken

    def _product(self, left: Any, right: Any) -> Work | None:
        is_expanded = self._planner.may_add_statements() and _torch.calls.expands_a_batch_of_one(left, right)
        return functools.partial(plain_forms.product, left, right) if is_expanded else None

    def _note_count(self, stack: Stack, counter: Ref) -> None:
        if is_scalar(stack.result()) and (variable := self._live.get(id(stack.result()))) is not None:
            variable.counter = counter

    def compare(self, stack: Stack) -> bool:
        if not self._live and type(stack.peek()) in SIMPLE and type(stack.peek(1)) in SIMPLE:
            return False
        if stack.instruction.opname == "COMPARE_OP" and not is_data(stack.peek(1)) and not is_data(stack.peek()):
            self._decides(stack.peek(1), stack.peek())
        left, right = stack.peek(1), stack.peek()
        if stack.instruction.opname == "FORMAT_WITH_SPEC":
            return self._format(stack, left, right)
        if stack.instruction.opname != "COMPARE_OP":
            self._pin([left, right])
            return False
        symbol = stack.instruction.name
        function = getattr(operator, _COMPARISONS[symbol])
        if stack.instruction.gives_bool and (is_data(left) or is_data(right)):
            self._arrive()
            left, right = stack.peek(1), stack.peek()
            form = f"bool({{}} {symbol} {{}})"
            return self._operator(stack, symbol, form, [left, right], lambda: bool(function(left, right)))
        work = functools.partial(function, left, right)
        return self._operator(stack, symbol, f"{{}} {symbol} {{}}", [left, right], work)

    def contains(self, stack: Stack) -> bool:
        key, container = stack.peek(1), stack.peek()
        if kind_of(container) in (Kind.MAPPING, Kind.SET, Kind.OBJECT):
            self._use_key(container, key)
            return False
        work = functools.partial(operator.contains, container, key)
        return self._operator(stack, "in", "{} in {}", [key, container], work)

    def truth(self, stack: Stack) -> bool:
        if id(stack.peek()) not in self._live and not is_data(stack.peek()):
            return False
        self._arrive() if is_data(stack.peek()) else self._decides(stack.peek())
        value = stack.peek()
        read_backs.refuse_if_sealed(self._planner, "bool", [value])
        work = self._planner.operation(Operation("bool", "bool({})", [value], functools.partial(bool, value)))
        if work is not None and is_scalar(value):  # the value may stay on the stack, as that of "a or b"
            if (answer := work()) is not bool(value):  # a rerun that skips passes has the value of a later one
                stack.replace(0, answer)
                if stack.instruction.keeps_operand and answer is ("TRUE" in stack.instruction.opname):
                    self._passing.after = functools.partial(stack.replace, 0, value)
            return True
        if not stack.instruction.keeps_operand and self._take(stack, work):
            return True
        self._pin_itself(value)
        return False

    def use(self, stack: Stack) -> bool:
        value = stack.peek()
        if stack.instruction.opname in _UNARY:
            symbol, function = _UNARY[stack.instruction.opname]
            return self._operator(stack, symbol, f"{symbol}{{}}", [value], functools.partial(function, value))
        self._pin_itself(value)
        return False

    def iterate(self, stack: Stack) -> bool:
        """The instruction takes all the items at once, or they are views."""
        value = stack.peek()
        if type(value) is itertools.islice and stack.instruction.opname == "LIST_EXTEND":
            self._passing.moves = GeneratorType in map(type, gc.get_referents(value))
        is_yielded = stack.instruction.opname == "GET_YIELD_FROM_ITER"
        is_folded = is_yielded and batches.feeds_a_loop(self._planner, stack.instruction)
        if is_folded and (cursor := batches.cursor_over(self._planner, value)) is not None:
            return self._take(stack, lambda: cursor)
        is_lazy = is_yielded and type(value) is np.ndarray
        if is_data(value) and not is_lazy and (work := self._planner.call("iter", tuple, value)):
            return self._take(stack, lambda: iter(work()))
        self._pin_itself(value)
        return False

    def _cursor_over(self, value: Any, is_folded: bool) -> Cursor | None:
        """Return a cursor if the sequence's length may depend on data, or its items may change meanwhile.

        ``is_folded`` says that the loop is to fold, for which any sequence of batches needs one.
        """
        if is_folded and (cursor := batches.cursor_over(self._planner, value)) is not None:
            return cursor
        variable = self._live.get(id(value))
        if kind_of(value) is Kind.TENSOR:
            fits = variable is not None and DynamicSize in map(type, variable.varies_with) and value.ndim > 0
        elif type(value) is np.ndarray:
            fits = value.ndim > 0 and not value.dtype.hasobject and (variable or id(value) in self._access.known)
        elif isinstance(variable, Piled):
            fits = NESTED not in variable.kinds | kinds_among(variable.rest())
        else:
            fits = variable is not None and type(value) in (range, list)
        return Cursor(self._planner, value, 0) if fits and self._planner.may_add_statements() else None

    def get_iterator(self, stack: Stack) -> bool:
        value, planner = stack.peek(), self._planner
        if (cursor := self._cursor_over(value, batches.feeds_a_loop(planner, stack.instruction))) is not None:
            return self._take(stack, lambda: cursor)
        if kind_of(value) is Kind.OPAQUE and planner.may_add_statements() and is_self_contained(self._access, value):
            return self._take(stack, functools.partial(Cursor, planner, value, None))
        return self.iterate(stack)

    def advance(self, stack: Stack) -> bool:
        if type(stack.peek()) is Cursor or (type(stack.peek()) in (GeneratorType, zip) and self._is_folded(stack)):
            self._arrive()  # paths cannot join inside a generator, so each would need branches of its own there
        self._pin_itself(stack.peek())
        return False

    def _is_folded(self, stack: Stack) -> bool:
        """Return whether the ``for`` loop that is about to advance has a join at the start of each pass."""
        frame, loops = self._access.inputs.frame, self._planner.hints.loops
        if frame is None or not loops:
            return False
        return (id(frame.f_code), pass_after(frame.f_code, stack.instruction.offset)) in loops

    def merge(self, stack: Stack) -> bool:
        self._passing.addresses.pin_keys(stack.peek())
        self._pin([stack.peek()]) if stack.instruction.opname == "SET_UPDATE" else self._pin_itself(stack.peek())
        return False

    def enter(self, stack: Stack) -> bool:
        frame = self._access.inputs.frame
        if type(stack.peek()) in locks.TYPES and frame is not None and frame.f_globals is vars(functools):
            stack.replace(0, locks.Unseen(stack.peek()))  # that of a cached_property, in Python 3.11
        elif type(stack.peek()) in locks.TYPES and self._planner.may_add_statements():
            stack.replace(0, locks.Scope(stack.peek()))
        self._pin_itself(stack.peek())
        return False

    load_special = enter

    def _format(self, stack: Stack, value: object, spec: str) -> bool:
        return self._operator(stack, "format", "format({}, {})", [value, spec], functools.partial(format, value, spec))

    def format(self, stack: Stack) -> bool:
        value, spec, *_ = *stack.operands(), ""
        if stack.instruction.conversion:
            self._pin([value, spec])
            return False
        return self._format(stack, value, spec)

    def join(self, stack: Stack) -> bool:
        parts = tuple(stack.top(stack.instruction.arg))
        if any(id(part) in self._live for part in parts):
            work = self._planner.operation(Operation("join", '"".join({})', [parts], functools.partial("".join, parts)))
            if work is None:
                self._pin(parts)
            else:
                self._passing.after = functools.partial(stack.replace_result, work())
        return False

    def hash_keys(self, stack: Stack) -> bool:
        for key in map(stack.peek, stack.instruction.key_depths):
            self._pin([] if kind_of(key) is Kind.TENSOR else [key])
        return False

    def identical(self, stack: Stack) -> bool:
        pair = stack.peek(1), stack.peek()
        may_be_one = not any(item is None or kind_of(item) is Kind.CONSTANT for item in pair)
        if self._planner.script is not None and may_be_one and any(map(self._variables.borrowed_as, pair)):
            self._planner.script.refuse_use("a batch")
        if all(map(is_data, pair)) and pair[0] is not pair[1] and any(id(item) in self._live for item in pair):
            for item in pair:
                self._access.on_identity(item)
            # A call such as ``contiguous`` may give its argument back on another call.
            what = self._planner.operation_of("is", operator.is_, pair, {})
            what = what._replace(work=functools.partial(operator.is_, *map(self._variables.original_of, pair)))
            is_held = any(map(self._is_held, pair))
            how = How(Role.HOST if is_held else Role.COMPUTE, only_looks=is_held, is_optional=True)
            if (work := self._planner.operation(what, how)) is not None and work():
                stack.replace(0, pair[0])
            return work is not None
        if all(map(is_scalar, pair)) and pair[0] is not pair[1]:
            self._pin(pair)
            originals = list(map(self._variables.original_of, pair))
            is_shared = type(pair[0]) is int and -5 <= pair[0] <= 256
            is_replaced = originals[0] is not pair[0] or originals[1] is not pair[1]
            if is_replaced and not is_shared and same_value(*pair):  # a guard compares only their values
                needs_python(Code.COMPARES_IDENTITY)
            stack.replace(1, originals[0])
            stack.replace(0, originals[1])
        return False

    def _is_held(self, value: object) -> bool:
        """Tell whether the step has read a tensor from another, as a ``grad``. No guard covers which object that is."""
        variable, script = self._live.get(id(value)), self._planner.script
        if variable is None or variable.ref is not None or script is None or kind_of(value) is not Kind.TENSOR:
            return False
        return script.statements[variable.index].name in _torch.autograd.HELD

    def match_class(self, stack: Stack) -> bool:
        self._pin_itself(stack.peek(2))
        return False


def _holds_flags(value: Any, cls: type | None = None) -> bool:
    """Tell whether a value is an array or a tensor of booleans, and of this class if one is given."""
    if type(value) is np.ndarray:
        return bool(value.dtype == np.bool_)
    return cls is None and kind_of(value) is Kind.TENSOR and _torch.tensors.kind(value)[0] is _torch.loaded().bool


def _is_hooked(value: object) -> bool:
    return kind_of(value) is Kind.TENSOR and _torch.calls.has_python_hook(value)
