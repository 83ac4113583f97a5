"""Decodes bytecode: each instruction's place on the stack, and which of the tracer's handlers it needs.

One that is neither handled nor known to be inert rules out a replay.
"""

import dis
import functools
import inspect
import operator
import re
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from graphcap._cpython.frames import VERSION
from graphcap._cpython.interrupts import unlocking
from graphcap._cpython.memos import Memo, keep

LEAVES = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset(dis.hasjrel)
_SAME_AS = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": "LOAD_FAST_LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
    "NOT_TAKEN": "NOP",
    "POP_ITER": "POP_TOP",
}
"""Python 3.14's instructions that differ from older ones in nothing that matters here."""
_CACHES: Any = dis._inline_cache_entries  # type: ignore[attr-defined]
_WIDTHS = [2 + 2 * (_CACHES.get(dis.opname[op], 0) if VERSION >= (3, 13) else _CACHES[op]) for op in range(256)]
_ANNOUNCES_PREFIX = VERSION == (3, 11)
"""Python 3.11 announces an EXTENDED_ARG, and not the instruction that it extends."""


class Instruction(NamedTuple):
    name: str
    arg: int
    top: int
    """Index of the top of the stack before it runs, counted from the first local variable."""
    event: int
    """The value of ``frame.f_lasti`` when the trace hook announces it."""
    offsets: range
    """Its own offset, after those of its prefixes."""


def slot_names(code: CodeType) -> tuple[str, ...]:
    names = code.co_varnames
    return (*names, *(name for name in code.co_cellvars if name not in names), *code.co_freevars)


def is_only_argument(code: CodeType, call: Instruction) -> bool:
    """Whether the very next thing after this call is another, with its result alone."""
    after = call.offsets[-1] + _WIDTHS[code.co_code[call.offsets[-1]]]
    return dis.opname[code.co_code[after]] in ("PRECALL", "CALL") and code.co_code[after + 1] == 1


class Decoder:
    """Decodes a function one straight run of instructions at a time, as a call executes only a small part of it."""

    def __init__(self, code: CodeType) -> None:
        self._raw = code.co_code
        floor = len(slot_names(code)) - 1
        self._starts = {0: floor, **{target: floor + depth for target, depth in _handlers(code)}}
        """The runs that are known of but not decoded, each with the top of the stack at its start."""
        self._started: set[int] = set()

    def run_near(self, offset: int) -> list[Instruction]:
        """The undecoded run that is likeliest to hold or lead to ``offset``. Empty once all are decoded."""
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
            name = _SAME_AS.get(dis.opname[op], dis.opname[op])
            if name == "BINARY_OP" and _OPERATORS[arg] == "[]":
                name = "BINARY_SUBSCR"
            run.append(Instruction(name, arg, top, start if _ANNOUNCES_PREFIX else at, range(start, at + 1, 2)))
            at += _WIDTHS[op]
            if op in _JUMPS:
                self._reach(at + (-2 if "BACKWARD" in name else 2) * arg, top + _effect(name, op, arg, True))
                if name not in ALWAYS_JUMPS:
                    self._reach(at, top + _effect(name, op, arg, False))
            if op in _JUMPS or name in LEAVES:
                return run
            top += _effect(name, op, arg, False)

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


_INERT = frozenset(
    """NOP RESUME CACHE POP_TOP PUSH_NULL COPY SWAP LOAD_CONST LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR STORE_FAST
    DELETE_FAST LOAD_FAST_LOAD_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS
    RETURN_VALUE RETURN_CONST RETURN_GENERATOR YIELD_VALUE SEND END_SEND END_FOR CLEANUP_THROW PRECALL KW_NAMES
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    BUILD_TUPLE BUILD_LIST BUILD_CONST_KEY_MAP BUILD_SLICE LIST_APPEND LIST_TO_TUPLE
    SET_FUNCTION_ATTRIBUTE PUSH_EXC_INFO POP_EXCEPT RERAISE WITH_EXCEPT_START
    LOAD_ASSERTION_ERROR MATCH_MAPPING MATCH_SEQUENCE LOAD_BUILD_CLASS STORE_NAME SETUP_ANNOTATIONS
    LOAD_LOCALS""".split()
)

_GROUPS = {
    "load_attribute": "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
    "load_super": "LOAD_SUPER_ATTR",
    "load_global": "LOAD_GLOBAL LOAD_NAME",
    "load_cell": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    "store_attribute": "STORE_ATTR",
    "delete_attribute": "DELETE_ATTR",
    "store_global": "STORE_GLOBAL",
    "delete_global": "DELETE_GLOBAL",
    "store_cell": "STORE_DEREF",
    "delete_cell": "DELETE_DEREF",
    "load_item": "BINARY_SUBSCR",
    "load_slice": "BINARY_SLICE",
    "store_item": "STORE_SUBSCR",
    "store_slice": "STORE_SLICE",
    "delete_item": "DELETE_SUBSCR",
    "binary": "BINARY_OP",
    "compare": "COMPARE_OP MATCH_KEYS FORMAT_WITH_SPEC",
    "contains": "CONTAINS_OP",
    "truth": "TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE"
    " POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP",
    "get_iterator": "GET_ITER",
    "identical": "IS_OP",
    "join": "BUILD_STRING",
    "hash_keys": "BUILD_SET BUILD_MAP SET_ADD MAP_ADD CHECK_EXC_MATCH",
    "merge": "SET_UPDATE DICT_UPDATE",
    "import_module": "IMPORT_NAME",
    "advance": "FOR_ITER",
    "iterate": "GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_MERGE",
    "use": "GET_LEN UNARY_POSITIVE UNARY_NEGATIVE UNARY_INVERT CALL_INTRINSIC_1",
    "format": "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE",
    "enter": "BEFORE_WITH",
    "load_special": "LOAD_SPECIAL",
    "match_class": "MATCH_CLASS",
    "make_function": "MAKE_FUNCTION",
    "raise_error": "RAISE_VARARGS",
    "call": "CALL",
    "call_keywords": "CALL_KW",
    "call_unpacked": "CALL_FUNCTION_EX",
}
_HANDLER_OF = {opname: handler for handler, opnames in _GROUPS.items() for opname in opnames.split()}
_TAKE_A_NAME = frozenset(dis.opname[op] for op in dis.hasname)
_OPERATORS = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]
_BINARY = dict(
    zip(
        "+ - * / // % ** @ << >> & | ^".split(),
        "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor".split(),
        strict=True,
    )
)
_STORE_OF = {"LOAD_ATTR": "STORE_ATTR", "LOAD_GLOBAL": "STORE_GLOBAL", "LOAD_DEREF": "STORE_DEREF"}
_PUSHES = frozenset({"LOAD_CONST", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "PUSH_NULL"})
_OPERANDS = _PUSHES | {"LOAD_ATTR", "LOAD_METHOD", "BINARY_OP", "BINARY_SUBSCR", "UNARY_NEGATIVE", "PRECALL", "CALL"}

_decoding = threading.RLock()

Entry = tuple[str, int, Any]
"""The handler's name, the index of the top of the stack, and the instruction's argument."""


class Table(dict[int, Entry | None]):
    """By ``f_lasti``: what to do before the instruction there, or None. It fills itself as it is asked."""

    def __init__(self, code: CodeType) -> None:
        self._decoder, self._names = Decoder(code), code.co_names
        self._code: Any = weakref.ref(code)
        self._is_torn = False
        self.first_stack_slot = len(slot_names(code))
        self.instructions: dict[int, Instruction] = {}
        """By ``f_lasti`` too, for those that have been asked for."""
        entries = _exception_entries(code)
        self.in_a_try = frozenset(offset for entry in entries for offset in range(entry.start, entry.end, 2))
        """The offsets that an ``except``, a ``finally`` or a ``with`` covers."""
        self._keywords = {index: value for index, value in enumerate(code.co_consts) if type(value) is tuple}

    def __missing__(self, offset: int) -> Entry | None:
        with unlocking(_decoding), _decoding:
            if self._is_torn:  # an interrupt has left it half done
                self._decoder = Decoder(self._code())
            self._is_torn = True
            while offset not in self and (run := self._decoder.run_near(offset)):
                self._add(run)
            self._is_torn = False
        return self.setdefault(offset, ("unknown", 0, "at an unexpected place"))

    def _add(self, run: list[Instruction]) -> None:
        keywords: tuple[str, ...] = ()
        for index, instruction in enumerate(run):
            opname, arg, top, event, offsets = instruction
            self.update((offset, None) for offset in offsets if offset != event or opname in _INERT)
            self.instructions[event] = instruction
            if opname == "KW_NAMES":
                keywords = self._keywords[arg]
            if opname in _INERT:
                continue
            handler = _HANDLER_OF.get(opname, "unknown")
            argument = _operand(self._names, instruction)
            if opname == "CALL":
                argument, keywords = (arg, keywords, run[index + 1].name != "POP_TOP"), ()
            elif handler in ("load_attribute", "load_global", "load_cell"):
                argument = (argument, opname in _STORE_OF and _is_counter(self._names, run, index))
            elif opname == "BINARY_SUBSCR":
                copies = [earlier[:2] for earlier in run[max(index - 2, 0) : index]] == [("COPY", 2)] * 2
                argument = copies and _is_counter(self._names, run, index)
            elif opname == "BINARY_OP":
                argument = _OPERATORS[arg]
            elif opname == "FORMAT_VALUE" and arg & 4:  # a format specification lies on top of the value
                top -= 1
            elif opname == "CALL_FUNCTION_EX":  # whether there is a slot for keywords
                argument = int(VERSION >= (3, 14) or arg & 1)
            elif handler == "hash_keys":  # how far below the top each key lies
                argument = {"BUILD_SET": range(arg), "BUILD_MAP": range(1, 2 * arg, 2), "MAP_ADD": (1,)}.get(
                    opname, (0,)
                )
            elif opname == "LOAD_SPECIAL":
                argument = ("__enter__", "__exit__", "__aenter__", "__aexit__")[arg]
            elif handler == "unknown":
                argument = opname
            self[event] = (handler, top, argument)


_tables: Memo[Table] = {}


def table_of(code: CodeType) -> Table:
    return found[0] if (found := _tables.get(id(code))) else keep(_tables, code, Table(code))


def function_of_operator(symbol: str) -> Any:
    """The function of ``operator`` that a symbol such as ``+`` or ``+=`` stands for."""
    name = _BINARY[symbol.rstrip("=")]
    return getattr(operator, f"i{name.rstrip('_')}" if symbol.endswith("=") else name)


def loads_a_count(entry: Entry) -> bool:
    """Whether the instruction loads a number that the next few add to and store again."""
    name, _, argument = entry
    if name == "load_item":
        return bool(argument)
    return name in ("load_attribute", "load_global", "load_cell") and bool(argument[1])


def result_slot(handler: str, instruction: Instruction, top: int) -> int:
    """Where an instruction that loads or calls leaves its value."""
    if handler == "load_item":
        return top - 1
    effect = _effect(instruction.name, dis.opmap[instruction.name], instruction.arg, False)
    is_for_a_call = instruction.name in ("LOAD_ATTR", "LOAD_GLOBAL") and instruction.arg & 1
    return top + effect - bool(is_for_a_call and VERSION >= (3, 13))  # from then on, the call's empty slot comes second


def comparison_of(instruction: Instruction) -> tuple[str, bool]:
    """The operator of a COMPARE_OP, and whether its result is made a bool."""
    shift = {(3, 11): 0, (3, 12): 4}.get(VERSION, 5)
    return dis.cmp_op[instruction.arg >> shift], VERSION >= (3, 13) and bool(instruction.arg & 16)


def _operand(names: tuple[str, ...], instruction: Instruction) -> Any:
    opname, arg = instruction[:2]
    if opname == "LOAD_GLOBAL" or (opname == "LOAD_ATTR" and VERSION >= (3, 12)):
        return names[arg >> 1]
    if opname == "LOAD_SUPER_ATTR":
        return names[arg >> 2]
    return names[arg] if opname in _TAKE_A_NAME else arg


def _is_counter(names: tuple[str, ...], listed: list[Instruction], index: int) -> bool:
    """Whether this load begins ``x += y`` or ``x = x + y``, whose old value goes nowhere but back into ``x``."""
    load = listed[index]
    slot = listed[index + 1].top
    at = index + 1
    while listed[at].name in _OPERANDS and listed[at + 1].top > slot:
        if listed[at].top == slot and listed[at].name not in _PUSHES:
            return False
        at += 1
    operation = listed[at]
    if (
        operation.name != "BINARY_OP"
        or operation.top != slot + 1
        or _OPERATORS[operation.arg].rstrip("=") not in ("+", "-")
    ):
        return False
    if load.name == "BINARY_SUBSCR":
        return [after[:2] for after in listed[at + 1 : at + 3]] == [("SWAP", 3), ("SWAP", 2)]
    if load.name == "LOAD_ATTR":
        owner, again = listed[index - 1], listed[at + 1]
        augmented = (owner[:2], again[:2]) == (("COPY", 1), ("SWAP", 2))
        if not augmented and not (owner.name in ("LOAD_FAST", "LOAD_DEREF") and owner[:2] == again[:2]):
            return False
        at += 1
    store = listed[at + 1]
    return store.name == _STORE_OF[load.name] and _operand(names, store) == _operand(names, load)


def result_depth(handler: str, argument: Any) -> int | None:
    """How far below the top of the stack an instruction leaves its result."""
    if not handler.startswith("call"):
        return {"load_attribute": 0, "get_iterator": 0, "load_item": 1}.get(handler)
    if handler == "call":
        return int(argument[0]) + 1
    return int(argument) + 2 if handler == "call_keywords" else 2 + int(argument)


_AUGMENTS = re.compile(
    re.escape(bytes([dis.opmap["COPY"], 1]))
    + b"(?:%s(.))?%s(.)" % (re.escape(bytes([dis.EXTENDED_ARG])), re.escape(bytes([dis.opmap["LOAD_ATTR"]]))),
    re.DOTALL,
)
_counters: "weakref.WeakKeyDictionary[type, frozenset[str]]" = weakref.WeakKeyDictionary()


def counters_of(cls: type) -> frozenset[str]:
    """The attributes to which a method of the class seems to assign as in ``self.count += 1``. It is only a hint."""
    if cls not in _counters:
        methods = [item for base in cls.__mro__ for item in vars(base).values() if type(item) is FunctionType]
        codes = [item.__code__ for item in map(inspect.unwrap, methods) if type(item) is FunctionType]
        _counters[cls] = frozenset(
            name
            for code in codes
            for high, low in _AUGMENTS.findall(code.co_code)
            for name in code.co_names[int.from_bytes(high + low) >> (VERSION >= (3, 12)) :][:1]
        )
    return _counters[cls]
