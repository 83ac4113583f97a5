"""Which of a function's local variables may still be read from an instruction on."""

import dis
import weakref
from types import CodeType
from typing import NamedTuple

from graphcap._cpython.bytecode import ALWAYS_JUMPS, LEAVES, slot_names


class _Step(NamedTuple):
    reads: int
    """Local variables as bits."""
    overwrites: int
    after: tuple[int, ...]
    handlers: tuple[int, ...]


_live: "weakref.WeakKeyDictionary[CodeType, dict[int, int]]" = weakref.WeakKeyDictionary()


def live_slots(code: CodeType, offset: int) -> list[int]:
    """Cells count as live, and so does the first argument, which ``super()`` and a class's call take unseen."""
    if code not in _live:
        _live[code] = _solve(_steps_of(code))
    bits, cells = _live[code][offset] | 1, (*code.co_cellvars, *code.co_freevars)
    return [index for index, name in enumerate(slot_names(code)) if bits >> index & 1 or name in cells]


def _steps_of(code: CodeType) -> dict[int, _Step]:
    listing = dis.Bytecode(code)
    instructions, steps = list(listing), {}
    entries = listing.exception_entries  # type: ignore[attr-defined]
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        name, offset = instruction.opname, instruction.offset
        after = [instruction.argval] if instruction.opcode in dis.hasjrel else []
        if following is not None and name not in LEAVES and name not in ALWAYS_JUMPS:
            after.append(following.offset)
        handlers = tuple(entry.target for entry in entries if entry.start <= offset < entry.end)
        steps[offset] = _Step(*_uses(name, instruction.arg or 0), tuple(after), handlers)
    return steps


def _uses(name: str, arg: int) -> tuple[int, int]:
    """What an instruction reads, and what it overwrites."""
    if name.count("_FAST") == 2:
        first, second = 1 << (arg >> 4), 1 << (arg & 15)
        if name.startswith("LOAD"):
            return first | second, 0
        return (second & ~first, first) if "LOAD" in name else (0, first | second)
    if "_FAST" in name:
        return (0, 1 << arg) if name == "STORE_FAST" else (1 << arg, 0)
    return 0, 0


def _solve(steps: dict[int, _Step]) -> dict[int, int]:
    live, is_settled = dict.fromkeys(steps, 0), False
    while not is_settled:
        is_settled = True
        for offset, step in reversed(steps.items()):
            bits = step.reads
            for other in step.after:
                bits |= live[other] & ~step.overwrites
            for other in step.handlers:
                bits |= live[other]
            is_settled &= bits == live[offset]
            live[offset] = bits
    return live
