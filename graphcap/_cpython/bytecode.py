"""Decodes bytecode: it finds each instruction's family, its argument and the depth of the stack before it."""

import dis
import functools
import inspect
import operator
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import wrapt

from graphcap._cpython._memory import VERSION
from graphcap._cpython.interrupts import unlocking
from graphcap._cpython.memos import Memo, keep
from graphcap._cpython.opcodes import ALWAYS_JUMPS, FAMILY_OF, INERT, LEAVES, SAME_AS, UNKNOWN, Family

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset(dis.hasjrel)
_CACHES: Any = dis._inline_cache_entries  # type: ignore[attr-defined]
_WIDTHS = [2 + 2 * (_CACHES.get(dis.opname[op], 0) if VERSION >= (3, 13) else _CACHES[op]) for op in range(256)]
_ANNOUNCES_PREFIX = VERSION == (3, 11)
"""Python 3.11 announces an EXTENDED_ARG, and not the instruction that it extends."""
_TAKE_A_NAME = frozenset(dis.opname[op] for op in dis.hasname)
_OPERATORS = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]
_BINARY = dict(
    zip(
        "+ - * / // % ** @ << >> & | ^".split(),
        "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor".split(),
        strict=True,
    )
)


@dataclass(slots=True, eq=False)
class Instruction:
    """The decoder fills in the fields up to ``family``, and ``Table`` the others if the instruction is not inert."""

    opname: str
    arg: int
    top: int
    """This is the slot at the top of the stack before it runs, counted from the first local variable."""
    result: int
    """This is the slot in which it leaves its value, if it has one."""
    offset: int
    """This is the value of ``frame.f_lasti`` when the trace hook announces it."""
    offsets: range
    """These are the offsets of its prefixes, and its own."""
    family: Family
    operands: int = 0
    """It looks at so many slots from the top of the stack."""
    name: str = ""
    """This is the attribute, global or module that it names, or the symbol of its operator."""
    keywords: tuple[str, ...] = ()
    """Before Python 3.13, the names of a call's keywords are not on the stack."""
    loads_a_counter: bool = False
    """It loads a number that the next few instructions add to and store again."""
    uses_result: bool = True
    """This is False for a call whose result is dropped at once."""
    is_only_argument: bool = False
    """It is a call, and the very next thing is another call that gets its result and nothing else."""

    @property
    def form(self) -> tuple[str, int]:
        return self.opname, self.arg

    @property
    def keeps_operand(self) -> bool:
        """Return whether it is the test in ``a or b`` that may leave ``a`` on the stack."""
        return "OR_POP" in self.opname

    @property
    def gives_bool(self) -> bool:
        """Return whether it is a comparison that also takes the truth of its result."""
        return VERSION >= (3, 13) and self.opname == "COMPARE_OP" and bool(self.arg & 16)

    @property
    def conversion(self) -> str:
        """Return the letter after the ``!`` in the field of an f-string that it formats, if there is one."""
        return ("", "s", "r", "a")[self.arg & 3]

    @property
    def key_depths(self) -> Sequence[int]:
        """Return how far below the top of the stack each key lies that it hashes."""
        if self.opname == "BUILD_SET":
            return range(self.arg)
        if self.opname == "BUILD_MAP":
            return range(1, 2 * self.arg, 2)
        return (1,) if self.opname == "MAP_ADD" else (0,)


NOT_STARTED = Instruction("NOP", 0, 0, 0, -1, range(0), INERT)


def slot_names(code: CodeType) -> tuple[str, ...]:
    names = code.co_varnames
    return (*names, *(name for name in code.co_cellvars if name not in names), *code.co_freevars)


def codes_in(code: CodeType) -> list[CodeType]:
    """Return the code of the functions and classes that this code defines itself."""
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def instruction_start(code: CodeType, offset: int) -> int:
    """Return where the instruction at an offset starts. A frame that is making a call may stand in its inline cache."""
    raw = code.co_code
    while dis.opname[raw[offset]] == "CACHE":
        offset -= 2
    return offset


class _Decoder:
    """Decodes a function one straight run of instructions at a time, as a call executes only a small part of it."""

    def __init__(self, code: CodeType) -> None:
        self._raw = code.co_code
        floor = len(slot_names(code)) - 1
        self._starts = {0: floor, **{target: floor + depth for target, depth in _handlers(code)}}
        """These runs are known of but not decoded. Each has the top of the stack at its start."""
        self._started: set[int] = set()

    def run_near(self, offset: int) -> list[Instruction]:
        """Decode the run that is likeliest to hold or lead to ``offset``. It is empty once all are decoded."""
        if not self._starts:
            return []
        at = max((start for start in self._starts if start <= offset), default=next(iter(self._starts)))
        raw, top, run = self._raw, self._starts.pop(at), []
        self._started.add(at)
        while True:
            start, arg = at, 0
            while raw[at] == dis.EXTENDED_ARG:
                arg = (arg | raw[at + 1]) << 8
                at += 2
            op, arg = raw[at], arg | raw[at + 1]
            name = SAME_AS.get(dis.opname[op], dis.opname[op])
            if name == "BINARY_OP" and _OPERATORS[arg] == "[]":
                name = "BINARY_SUBSCR"
            after, offset = top + _effect(name, op, arg, False), start if _ANNOUNCES_PREFIX else at
            family = FAMILY_OF.get(name, UNKNOWN)
            run.append(Instruction(name, arg, top, after, offset, range(start, at + 1, 2), family))
            at += _WIDTHS[op]
            if op in _JUMPS:
                self._reach(at + (-2 if "BACKWARD" in name else 2) * arg, top + _effect(name, op, arg, True))
                if name not in ALWAYS_JUMPS:
                    self._reach(at, after)
            if op in _JUMPS or name in LEAVES:
                return run
            top = after

    def _reach(self, at: int, top: int) -> None:
        if at not in self._started:
            self._starts[at] = top


@functools.cache
def _effect(name: str, op: int, arg: int, jump: bool) -> int:
    # The compiler's accounting differs from what really lies on the stack in these three.
    if name == "RETURN_GENERATOR":
        return 1
    if name == "PRECALL":
        return 0
    if name == "CALL":
        return -arg - 1
    return dis.stack_effect(op, arg if op >= dis.HAVE_ARGUMENT else None, jump=jump)


def _exception_entries(code: CodeType) -> Any:
    return dis.Bytecode(code).exception_entries if code.co_exceptiontable else ()  # type: ignore[attr-defined]


def _handlers(code: CodeType) -> Iterator[tuple[int, int]]:
    for entry in _exception_entries(code):
        yield entry.target, entry.depth + 1 + entry.lasti


_decoding = threading.RLock()


class Table(dict[int, Instruction | None]):
    """This maps ``f_lasti`` to the instruction there, or to None if that is inert. It fills itself as it is asked."""

    def __init__(self, code: CodeType) -> None:
        self._decoder, self._names = _Decoder(code), code.co_names
        self._code: Any = weakref.ref(code)
        self._is_torn = False
        self._tops: dict[int, int] = {}
        self.first_stack_slot = len(slot_names(code))
        entries = _exception_entries(code)
        self.in_a_try = frozenset(offset for entry in entries for offset in range(entry.start, entry.end, 2))
        """An ``except``, a ``finally`` or a ``with`` covers these offsets."""
        self._keywords = {index: value for index, value in enumerate(code.co_consts) if type(value) is tuple}

    def top_at(self, offset: int) -> int:
        """Return the slot at the top of the stack before any instruction, even an inert one."""
        self[offset]  # which decodes it
        return self._tops[offset]

    def announces(self, offset: int) -> bool:
        """Tell whether the trace hook comes at this offset, as it does at only one of an instruction's."""
        self[offset]
        return offset in self._tops

    def instructions(self) -> list[Instruction]:
        """Return all that are not inert."""
        self[-1]  # no instruction is there, so the search decodes them all
        return list(filter(None, list(self.values())))

    def __missing__(self, offset: int) -> Instruction | None:
        with unlocking(_decoding), _decoding:
            if self._is_torn:  # an interrupt has left it half done
                self._decoder = _Decoder(self._code())
            self._is_torn = True
            while offset not in self and (run := self._decoder.run_near(offset)):
                self._add(run)
            self._is_torn = False
        return self.setdefault(offset, Instruction("at an unexpected place", 0, 0, 0, offset, range(0), UNKNOWN))

    def _add(self, run: list[Instruction]) -> None:
        keywords: tuple[str, ...] = ()
        for index, instruction in enumerate(run):
            if instruction.opname == "KW_NAMES":
                keywords = self._keywords[instruction.arg]
            elif instruction.opname == "CALL":
                instruction.keywords, keywords = keywords, ()
            if instruction.family is not INERT:
                self._complete(instruction, run, index)
            self._tops[instruction.offset] = instruction.top
            for offset in instruction.offsets:
                self[offset] = instruction if offset == instruction.offset and instruction.family is not INERT else None

    def _complete(self, instruction: Instruction, run: list[Instruction], index: int) -> None:
        opname, arg = instruction.opname, instruction.arg
        height = instruction.top + 1 - self.first_stack_slot  # an unknown instruction may find the stack empty
        instruction.operands = min(instruction.family.operands + _further_operands(opname, arg), height)
        instruction.name = _name_in(self._names, instruction)
        if opname in _STORE_OF:
            instruction.loads_a_counter = _is_counter(self._names, run, index)
        elif instruction.family.name == "call":
            instruction.uses_result = run[index + 1].opname != "POP_TOP"
            instruction.is_only_argument = run[index + 1].form in (("PRECALL", 1), ("CALL", 1))
        if VERSION >= (3, 13) and opname in ("LOAD_ATTR", "LOAD_GLOBAL") and arg & 1:
            instruction.result -= 1  # the empty slot for a call lies above the callee


_tables: Memo[Table] = {}


def table_of(code: CodeType) -> Table:
    return found[0] if (found := _tables.get(id(code))) else keep(_tables, code, Table(code))


def function_of_operator(symbol: str) -> Any:
    """Return the function of ``operator`` that a symbol such as ``+`` or ``+=`` stands for."""
    name = _BINARY[symbol.rstrip("=")]
    return getattr(operator, f"i{name.rstrip('_')}" if symbol.endswith("=") else name)


def _further_operands(opname: str, arg: int) -> int:
    """Return how many slots an instruction looks at beyond those that its whole family does."""
    if opname in ("CALL", "CALL_KW"):
        return arg + (opname == "CALL_KW")
    if opname == "CALL_FUNCTION_EX":  # there may be a slot for keywords
        return VERSION >= (3, 14) or arg & 1
    return opname == "FORMAT_VALUE" and bool(arg & 4)  # a format specification lies on top of the value


def _name_in(names: tuple[str, ...], instruction: Instruction) -> str:
    opname, arg = instruction.opname, instruction.arg
    if opname == "LOAD_GLOBAL" or (opname == "LOAD_ATTR" and VERSION >= (3, 12)):
        return names[arg >> 1]
    if opname in _TAKE_A_NAME:
        return names[arg >> 2 if opname == "LOAD_SUPER_ATTR" else arg]
    if opname == "BINARY_OP":
        return str(_OPERATORS[arg])
    if opname == "COMPARE_OP":
        return dis.cmp_op[arg >> {(3, 11): 0, (3, 12): 4}.get(VERSION, 5)]
    return ("__enter__", "__exit__", "__aenter__", "__aexit__")[arg] if opname == "LOAD_SPECIAL" else ""


_STORE_OF = {
    "LOAD_ATTR": "STORE_ATTR",
    "LOAD_GLOBAL": "STORE_GLOBAL",
    "LOAD_DEREF": "STORE_DEREF",
    "BINARY_SUBSCR": "STORE_SUBSCR",
}
_PUSHES = frozenset({"LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "PUSH_NULL"})
_IN_AN_ADDEND = _PUSHES | {
    "LOAD_ATTR",
    "LOAD_METHOD",
    "BINARY_OP",
    "BINARY_SUBSCR",
    "UNARY_NEGATIVE",
    "PRECALL",
    "CALL",
}


def _is_counter(names: tuple[str, ...], run: list[Instruction], index: int) -> bool:
    """Return whether this load begins ``x += y`` or ``x = x + y``, whose old value goes nowhere but back into ``x``."""
    load = run[index]
    slot = run[index + 1].top
    at = index + 1
    while run[at].opname in _IN_AN_ADDEND and run[at + 1].top > slot:
        if run[at].top == slot and run[at].opname not in _PUSHES:
            return False
        at += 1
    operation = run[at]
    if operation.opname != "BINARY_OP" or operation.top != slot + 1:
        return False
    if _OPERATORS[operation.arg].rstrip("=") not in ("+", "-"):
        return False
    if load.opname == "BINARY_SUBSCR":
        around = [*run[max(index - 2, 0) : index], *run[at + 1 : at + 3]]
        return [other.form for other in around] == [("COPY", 2), ("COPY", 2), ("SWAP", 3), ("SWAP", 2)]
    if load.opname == "LOAD_ATTR":
        owner, again = run[index - 1], run[at + 1]
        augmented = (owner.form, again.form) == (("COPY", 1), ("SWAP", 2))
        if not augmented and not (owner.opname in ("LOAD_FAST", "LOAD_DEREF") and owner.form == again.form):
            return False
        at += 1
    store = run[at + 1]
    is_same_place = store.arg == load.arg if load.opname == "LOAD_DEREF" else _name_in(names, store) == load.name
    return store.opname == _STORE_OF[load.opname] and is_same_place


def adds_to(cls: type, name: str) -> bool:
    """Return whether a method of the class, other than ``__init__``, counts with an attribute of this name."""
    for method in (item for base in cls.__mro__ for item in list(vars(base).values())):
        while issubclass(type(method), wrapt.FunctionWrapper):  # as a stage is
            method = method.__wrapped__
        method = inspect.unwrap(method) if type(method) is FunctionType and method.__dict__ else method
        if type(method) is not FunctionType or name not in (code := method.__code__).co_names:
            continue
        instructions = table_of(code).instructions() if _may_store(code, name) else ()
        if any(item.loads_a_counter and item.name == name for item in instructions):
            return True
    return False


def _may_store(code: CodeType, name: str) -> bool:
    """Search the raw bytes for a store to the attribute, which is far quicker than decoding them."""
    return (
        code.co_name != "__init__" and bytes((dis.opmap["STORE_ATTR"], code.co_names.index(name) & 255)) in code.co_code
    )
