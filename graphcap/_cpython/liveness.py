"""What a frame may still read from an instruction on, and the loops that it is in."""

import dis
import itertools
import weakref
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from graphcap._cpython import frames
from graphcap._cpython.bytecode import ALWAYS_JUMPS, LEAVES, slot_names, table_of


class Running(NamedTuple):
    frame: FrameType
    offset: int
    """That of its instruction."""
    stack: range
    """The slots of its stack that the instruction does not use up, counted from its first local variable."""

    @classmethod
    def at(cls, frame: FrameType, used: int = 0) -> "Running":
        """Before its current instruction, without the ``used`` topmost slots."""
        table = table_of(frame.f_code)
        table[frame.f_lasti]  # which decodes it
        return cls(
            frame, frame.f_lasti, range(table.first_stack_slot, table.instructions[frame.f_lasti].top + 1 - used)
        )

    def slots(self) -> list[int]:
        """Those that may still be read, as indices in ``frames.OBJECTS``."""
        base = frames.locals_of(self.frame)
        return [base + slot for slot in (*live_slots(self.frame.f_code, self.offset), *self.stack)]

    def dead_slots(self) -> list[int]:
        """The local variables that it will not read again."""
        base, live = frames.locals_of(self.frame), live_slots(self.frame.f_code, self.offset)
        return [base + slot for slot in range(table_of(self.frame.f_code).first_stack_slot) if slot not in live]


def suspended(generator: "GeneratorType[Any, Any, Any]") -> Running:
    """The top of its stack has been yielded, or is yet to be sent."""
    assert generator.gi_frame is not None
    return Running.at(generator.gi_frame, used=1)


class _Step(NamedTuple):
    reads: int
    """Local variables as bits."""
    overwrites: int
    after: tuple[int, ...]
    handlers: tuple[int, ...]


_live: "weakref.WeakKeyDictionary[CodeType, dict[int, int]]" = weakref.WeakKeyDictionary()
_loops: "weakref.WeakKeyDictionary[CodeType, list[range]]" = weakref.WeakKeyDictionary()


def loops_around(code: CodeType, offset: int) -> list[int]:
    """For each ``for`` loop that holds the instruction: the offset at which a pass starts."""
    if code not in _loops:
        pairs = itertools.pairwise(dis.get_instructions(code))
        _loops[code] = [range(first.offset, head.argval) for head, first in pairs if head.opname == "FOR_ITER"]
    return [body.start for body in _loops[code] if offset in body]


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
