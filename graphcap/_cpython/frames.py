"""The operands of the instruction that a traced frame is about to run.

Python's trace hook says *which* instruction is next, but not what it works on. Its operands lie on the frame's value
stack, whose place is fixed for each minor version and whose depth follows from the bytecode.
"""

import _ctypes
import ctypes
import functools
import gc
import operator
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType
from typing import Any

from graphcap.errors import GraphcapError

VERSION = sys.version_info[:2]

# All of memory as words, and as references. Indexing these is several times faster than a cast per frame.
WORDS: Any = (ctypes.c_size_t * 2**54).from_address(0)
OBJECTS: Any = (ctypes.py_object * 2**54).from_address(0)
ADDRESSES: Any = WORDS
"""For a slot of a frame: the address of its object, or 0."""

if VERSION >= (3, 14):  # a slot's two lowest bits are tags: 1 for a borrowed reference, 3 for a number of Python's own

    class _Addresses:
        def __getitem__(self, slot: int) -> int:
            word: int = WORDS[slot]
            return 0 if word & 2 else word & ~1

    class _Objects:
        _at = vars(_ctypes)["PyObj_FromPtr"]

        def __getitem__(self, slot: int) -> Any:
            return self._at(WORDS[slot] & ~1)

    ADDRESSES, OBJECTS = _Addresses(), _Objects()

# Word offsets in PyFrameObject and _PyInterpreterFrame (Include/internal/pycore_frame.h).
_INTERPRETER_FRAME = 3
_LOCALS = 9 if VERSION < (3, 14) else 10
_FUNCTION = 0 if VERSION == (3, 11) else 2


def locals_of(frame: FrameType) -> int:
    """Index in ``OBJECTS`` of the frame's first local variable. Its cells and its stack follow."""
    address: int = WORDS[(id(frame) >> 3) + _INTERPRETER_FRAME]
    return (address >> 3) + _LOCALS


def function_of(base: int) -> FunctionType:
    function: FunctionType = OBJECTS[base - _LOCALS + _FUNCTION]
    return function


def present(first: int, last: int) -> list[Any]:
    """The objects in a run of slots, without the empty slots that calls and unbound locals leave."""
    if ADDRESSES is WORDS:
        first += first <= last and not WORDS[first]
        if all(WORDS[first : last + 1]):
            return OBJECTS[first : last + 1]  # type: ignore[no-any-return]
    return [OBJECTS[slot] for slot in range(first, last + 1) if ADDRESSES[slot]]


_hold, _drop = (
    ctypes.PYFUNCTYPE(None, ctypes.c_size_t)((f"Py_{name}Ref", ctypes.pythonapi)) for name in ("Inc", "Dec")
)


def replace(slot: int, value: object) -> None:
    """Put another object into a slot of a frame or of a tuple."""
    _hold(id(value))
    old, WORDS[slot] = WORDS[slot], id(value)
    if not old & 1:  # else it was borrowed
        _drop(old)


def arguments_in(frame: FrameType) -> list[Any]:
    """What a frame's parameters hold, with ``*args`` and ``**kwargs`` as one value each."""
    code, base = frame.f_code, locals_of(frame)
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 0x0C).bit_count()
    values = present(base, base + count - 1)
    if code.co_cellvars:
        return [item for value in values for item in (gc.get_referents(value) if type(value) is CellType else (value,))]
    return values


_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function at full speed although a trace function is set."""
    # All in C: call_tracing ends the suspension whatever is raised, and other tools see no frame start without end.
    calls = map(operator.call, (functools.partial(_suspend, _thread_state()), functools.partial(function, *args)))
    return sys.call_tracing(list, (calls,))[1]


def _check_layout(witness: object) -> None:
    if (3, 11) <= VERSION <= (3, 14) and "t" not in getattr(sys, "abiflags", ""):
        base = locals_of(sys._getframe())
        if ADDRESSES[base] == id(witness) and ADDRESSES[base - _LOCALS + _FUNCTION] == id(_check_layout):
            return
    raise GraphcapError(f"graphcap needs 64-bit CPython 3.11 to 3.14 with the GIL; this is {sys.version}")


_check_layout(object())
