"""Decodes bytecode into instructions, each with the depth of the stack on which it works."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from graphcap._cpython.frames import VERSION

_LEAVES = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_JUMPS = frozenset(dis.hasjrel)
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
            name = dis.opname[op]
            run.append(Instruction(name, arg, top, start if _ANNOUNCES_PREFIX else at, range(start, at + 1, 2)))
            at += _WIDTHS[op]
            if op in _JUMPS:
                self._reach(at + (-2 if "BACKWARD" in name else 2) * arg, top + _effect(name, op, arg, True))
                if name not in _ALWAYS_JUMPS:
                    self._reach(at, top + _effect(name, op, arg, False))
            if op in _JUMPS or name in _LEAVES:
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


def _handlers(code: CodeType) -> Iterator[tuple[int, int]]:
    for entry in dis.Bytecode(code).exception_entries if code.co_exceptiontable else ():  # type: ignore[attr-defined]
        yield entry.target, entry.depth + 1 + entry.lasti
