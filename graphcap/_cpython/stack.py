"""Reads and exchanges the operands of the instruction that a traced frame is about to run.

Python's trace hook says *which* instruction is next, but not what it works on. Its operands lie on the frame's value
stack, whose place is fixed for each minor version and whose depth follows from the bytecode.
"""

from collections.abc import Callable
from types import CellType, FrameType
from typing import Any

from graphcap._cpython._memory import ADDRESSES, OBJECTS, first_local, present, replace
from graphcap._cpython.bytecode import NOT_STARTED, table_of
from graphcap._cpython.events import called_back

_SPECIAL_METHODS = """call getitem setitem neg pos invert bool iter format contains lt le eq ne gt ge add sub mul matmul
    truediv floordiv mod pow lshift rshift and or xor getattribute setattr""".split()


class Stack:
    """This is a view of one frame's stack, valid until the frame returns or yields. Depth 0 is the top.

    It does not hold the frame: the frame holds its trace function, and a cycle would keep the step's locals alive.
    """

    __slots__ = ("_base", "instruction", "table")

    def __init__(self, frame: FrameType) -> None:
        self._base = first_local(frame)
        self.table = table_of(frame.f_code)
        self.instruction = NOT_STARTED
        """Before it asks for operands, an observer sets this to ``table[frame.f_lasti]``."""

    def peek(self, depth: int = 0) -> Any:
        return OBJECTS[self._base + self.instruction.top - depth]

    def top(self, count: int) -> list[Any]:
        """Return the objects in so many slots at the top, deepest first. Empty slots are left out."""
        top = self._base + self.instruction.top
        return present(top + 1 - count, top)

    def operands(self) -> list[Any]:
        """Return the operands that the instruction looks at, deepest first. Those of a call begin with the callee."""
        top = self._base + self.instruction.top
        return present(top + 1 - self.instruction.operands, top)

    def depths(self) -> list[int]:
        """Return the depth of each object that ``operands`` returns."""
        top = self._base + self.instruction.top
        return [depth for depth in reversed(range(self.instruction.operands)) if ADDRESSES[top - depth]]

    def cell(self) -> CellType:
        """Return the cell that the instruction loads, stores or deletes."""
        cell: CellType = OBJECTS[self._base + self.instruction.arg]
        return cell

    def callee(self) -> Any:
        slot = self._base + self.instruction.top + 1 - self.instruction.operands
        return OBJECTS[slot if ADDRESSES[slot] else slot + 1]

    def call(self) -> tuple[Any, list[Any], dict[str, Any]]:
        """Return the callee, the arguments and the keywords of a call. A method's receiver is its first argument.

        Where ``hides_arguments`` is true, the list of arguments is empty.
        """
        instruction = self.instruction
        top = self._base + instruction.top
        args = present(top + 1 - instruction.operands, top)
        callee = args.pop(0)
        if instruction.opname == "CALL_FUNCTION_EX":
            return callee, list(args[0]) if _is_listed(args[0]) else [], dict(*args[1:])
        names = args.pop() if instruction.opname == "CALL_KW" else instruction.keywords
        if not names:
            return callee, args, {}
        return callee, args[: -len(names)], dict(zip(names, args[-len(names) :], strict=True))

    def hides_arguments(self) -> bool:
        """Return whether the call is ``f(*items)``, where only running some code would tell what the items are."""
        return self.instruction.opname == "CALL_FUNCTION_EX" and not _is_listed(self.operands()[1])

    def outer_callee(self) -> Any:
        """Return ``f`` if this is the inner call of ``f(g(...))``, and ``f`` gets nothing else. Else return None."""
        if not self.instruction.is_only_argument:
            return None
        bottom = self._base + self.instruction.top + 1 - self.instruction.operands
        callee, *receiver = present(bottom - 2, bottom - 1)
        return None if receiver else callee

    def replace(self, depth: int, value: object) -> None:
        replace(self._base + self.instruction.top - depth, value)

    def answer(self, work: Callable[[], Any]) -> None:
        """Take the instruction over: it will call ``work`` in place of its receiver, and take that for its result."""
        stand_in = _Answer()
        object.__setattr__(stand_in, "work", work)
        depth = self.instruction.family.receiver
        self.replace(self.depths()[0] if depth is None else depth, stand_in)

    def result(self) -> Any:
        """Return what the instruction has left. It must have ended without an error, and the next not have begun."""
        slot = self._base + self.instruction.result
        return OBJECTS[slot] if ADDRESSES[slot] else None

    def replace_result(self, value: object) -> None:
        """Exchange what ``result`` would return."""
        replace(self._base + self.instruction.result, value)


def _is_listed(items: object) -> bool:
    cls = type(items)
    return issubclass(cls, list | tuple) and cls.__iter__ in (list.__iter__, tuple.__iter__)


class _Answer:
    """Whichever special method Python calls on this, it does its work and returns the result."""

    __slots__ = ("work",)
    work: Callable[[], Any]


@called_back
def _answer(self: _Answer, *_: object, **__: object) -> Any:
    return object.__getattribute__(self, "work")()


for _name in _SPECIAL_METHODS:
    setattr(_Answer, f"__{_name}__", _answer)
