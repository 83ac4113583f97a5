"""Finds what a frame may still read from an instruction on, the loops that it is in, and where its branches end."""

import dis
import itertools
import weakref
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from graphcap._cpython.bytecode import codes_in, instruction_start, slot_names, table_of
from graphcap._cpython.frames import Slot
from graphcap._cpython.opcodes import ALWAYS_JUMPS, LEAVES

_BIND_CELLS = ("STORE_DEREF", "DELETE_DEREF")
_LONGEST_MESSAGE = 64
"""Within so many bytes of code, a branch may be a part of the expression that a ``raise`` is given."""


class Running(NamedTuple):
    """This is a frame that stands at the instruction with the given offset."""

    frame: FrameType
    offset: int
    stack: range
    """These are the numbers of the slots on its stack that the instruction does not use up."""

    @classmethod
    def at(cls, frame: FrameType, offset: int, used: int = 0) -> "Running":
        """The instruction uses up the ``used`` topmost slots."""
        table = table_of(frame.f_code)
        return cls(frame, offset, range(table.first_stack_slot, table.top_at(offset) + 1 - used))

    def slots(self) -> list[Slot]:
        """Return the slots that may still be read."""
        return [Slot(self.frame, number) for number in (*live_slots(self.frame.f_code, self.offset), *self.stack)]

    def dead_slots(self) -> list[Slot]:
        """Return the local variables that will not be read again."""
        live = live_slots(self.frame.f_code, self.offset)
        return [Slot(self.frame, number) for number in range(self.stack.start) if number not in live]


def suspended(generator: "GeneratorType[Any, Any, Any]") -> Running:
    """The top of a suspended generator's stack is left out, as it has been yielded or is yet to be sent."""
    assert generator.gi_frame is not None
    return Running.at(generator.gi_frame, generator.gi_frame.f_lasti, used=1)


class _Step(NamedTuple):
    reads: int
    """This and ``overwrites`` have one bit for each local variable."""
    overwrites: int
    after: tuple[int, ...]
    handlers: tuple[int, ...]


_live: "weakref.WeakKeyDictionary[CodeType, dict[int, int]]" = weakref.WeakKeyDictionary()
_loops: "weakref.WeakKeyDictionary[CodeType, dict[int, range]]" = weakref.WeakKeyDictionary()
_meetings: "weakref.WeakKeyDictionary[CodeType, dict[int, int | None]]" = weakref.WeakKeyDictionary()


def loops_around(code: CodeType, offset: int) -> list[int]:
    """Return the offset at which a pass starts, for each ``for`` loop that holds the instruction, innermost last."""
    if code not in _loops:
        pairs = itertools.pairwise(dis.get_instructions(code))
        heads = ((head, first) for head, first in pairs if head.opname == "FOR_ITER")
        _loops[code] = {first.offset: range(head.offset, head.argval) for head, first in heads}
    return [start for start, loop in _loops[code].items() if offset in loop]


def pass_after(code: CodeType, offset: int) -> int | None:
    """If the instruction at this offset advances a ``for`` loop, return the offset at which a pass of that starts."""
    instruction = table_of(code)[offset]
    if instruction is None or instruction.opname != "FOR_ITER":
        return None
    return loops_around(code, instruction.offsets[-1])[-1]


def where_arms_meet(code: CodeType, offset: int) -> int | None:
    """Return the offset at which the arms of the next branch have met again, if they do so within one pass.

    That is after any ``with`` block that the branch is in, unless the block holds the whole pass.
    """
    if offset not in (meetings := _meetings.setdefault(code, {})):
        steps, table, starts = _steps_of(code), table_of(code), loops_around(code, offset)
        floor = table.top_at(starts[-1]) - 1 if starts and table.announces(starts[-1]) else table.first_stack_slot - 1
        ahead, has_met = {offset}, False
        while ahead:
            if has_met and len(ahead) == 1 and table.announces(min(ahead)) and table.top_at(min(ahead)) <= floor:
                break
            ahead.remove(at := min(ahead))
            following = {other for other in steps[at].after if other > at}
            has_met, ahead = has_met or not ahead.isdisjoint(following), ahead | following
        meetings[offset] = min(ahead, default=None)
    return meetings[offset]


def leads_to_a_raise(places: Iterable[tuple[CodeType, int]]) -> bool:
    """Return True if one arm of the next branch goes straight to a ``raise``, as that of an ``assert`` does.

    ``places`` has the code and the offset of each frame, innermost first, as a helper may return before that branch.
    """
    for code, offset in places:
        steps = _steps_of(code)
        end = _end_of_stretch(steps, instruction_start(code, offset))
        if dis.opname[code.co_code[end]] != "RETURN_VALUE":
            return any(_raises(code, steps, arm) for arm in steps[end].after)
    return False


def _end_of_stretch(steps: Mapping[int, _Step], at: int) -> int:
    while len(steps[at].after) == 1 and steps[at].after[0] > at:
        (at,) = steps[at].after
    return at


def _raises(code: CodeType, steps: Mapping[int, _Step], at: int) -> bool:
    arms = steps[end := _end_of_stretch(steps, at)].after
    if len(arms) == 2 and min(arms) > end and arms[0] < end + _LONGEST_MESSAGE:  # it chooses the error's words
        return all(_raises(code, steps, arm) for arm in arms)
    return dis.opname[code.co_code[end]] == "RAISE_VARARGS"


def cells_bound_after(code: CodeType, offset: int) -> set[str]:
    """Return the variables in cells that may be bound after this instruction, by the code or by a function in it."""
    steps, reached = _steps_of(code), set[int]()
    todo = [instruction_start(code, offset)]
    while todo:
        step = steps[todo.pop()]
        todo += (new := {*step.after, *step.handlers} - reached)
        reached |= new
    stores = (item for item in dis.get_instructions(code) if item.opname in _BIND_CELLS and item.offset in reached)
    return {item.argval for item in stores}.union(*map(nonlocals_of, codes_in(code)))


def nonlocals_of(code: CodeType) -> set[str]:
    """Return the variables of the functions around it that this code, or a function in it, may bind."""
    own = {item.argval for item in dis.get_instructions(code) if item.opname in _BIND_CELLS}
    return own.union(*map(nonlocals_of, codes_in(code))).intersection(code.co_freevars)


def live_slots(code: CodeType, offset: int) -> list[int]:
    """Cells count as live, and so does the first argument, which ``super()`` and a class's call take unseen."""
    if code not in _live:
        _live[code] = _solve(_steps_of(code))
    bits, cells = _live[code][offset] | 1, (*code.co_cellvars, *code.co_freevars)
    return [index for index, name in enumerate(slot_names(code)) if bits >> index & 1 or name in cells]


def unread_parameters(code: CodeType) -> set[str]:
    """Return the parameters that no instruction loads. Closures and ``super()`` read theirs without one."""
    raw, loaded = code.co_code, int("__class__" in code.co_freevars)
    for op, arg in set(zip(raw[::2], raw[1::2], strict=True)):
        if dis.opname[op] != "DELETE_FAST":
            loaded |= _uses(dis.opname[op], arg)[0]
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0x0C).bit_count()
    names = code.co_varnames[: min(count, 256)]  # a later one needs a prefix, which is not decoded here
    return {name for index, name in enumerate(names) if not loaded >> index & 1 and name not in code.co_cellvars}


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
    """Return the local variables that an instruction reads, and those that it overwrites."""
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
