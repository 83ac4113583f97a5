"""The untyped view of a stack, which only the lookout and the survey still use. Delete it with their last use."""

from typing import Any

from graphcap._cpython._memory import ADDRESSES, OBJECTS, present
from graphcap._cpython.stack import Stack

__all__ = ["ADDRESSES", "OBJECTS", "Entry", "entry_of", "present", "result_depth"]

Entry = tuple[str, int, Any]


def entry_of(stack: Stack) -> tuple[Entry, int]:
    instruction = stack.instruction
    name, top = instruction.family.name, instruction.top
    argument: Any = (instruction.name,) if name == "load_attribute" else instruction.name
    if instruction.opname == "CALL_KW":
        name, argument = "call_keywords", instruction.arg
    elif name == "call":
        argument = instruction.arg, instruction.keywords
    elif name == "call_unpacked":
        argument = instruction.operands - 3
    elif name == "format":
        top -= instruction.operands - 1
    return (name, top, argument), stack._base


def result_depth(handler: str, argument: Any) -> int | None:
    if not handler.startswith("call"):
        return {"load_attribute": 0, "get_iterator": 0, "load_item": 1}.get(handler)
    return int(argument[0]) + 1 if handler == "call" else int(argument) + 2
