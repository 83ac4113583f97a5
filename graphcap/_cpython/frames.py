"""The operands of the instruction that a traced frame is about to run.

Python's trace hook says *which* instruction is next, but not what it works on. Its operands lie on the frame's value
stack, whose place is fixed for each minor version and whose depth follows from the bytecode.
"""

import ctypes
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from graphcap.errors import GraphcapError

VERSION = sys.version_info[:2]

# All of memory as words, and as references. Indexing these is several times faster than a cast per frame.
WORDS: Any = (ctypes.c_size_t * 2**54).from_address(0)
OBJECTS: Any = (ctypes.py_object * 2**54).from_address(0)

# Word offsets in PyFrameObject and _PyInterpreterFrame (Include/internal/pycore_frame.h).
_INTERPRETER_FRAME = 3
_LOCALS = 9
_FUNCTION = 0 if VERSION == (3, 11) else 2


def locals_of(frame: FrameType) -> int:
    """Index in ``OBJECTS`` of the frame's first local variable. Its cells and its stack follow."""
    return int(WORDS[(id(frame) >> 3) + _INTERPRETER_FRAME] >> 3) + _LOCALS


def function_of(base: int) -> FunctionType:
    function: FunctionType = OBJECTS[base - _LOCALS + _FUNCTION]
    return function


def present(first: int, last: int) -> list[Any]:
    """The objects in a run of slots, without the empty slots that calls and unbound locals leave."""
    return [OBJECTS[slot] for slot in range(first, last + 1) if WORDS[slot]]


def arguments_in(frame: FrameType) -> list[Any]:
    """The arguments of a frame that has just started, with ``*args`` and ``**kwargs`` as one value each."""
    code, base = frame.f_code, locals_of(frame)
    count = code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & 0x0C).count("1")
    values = present(base, base + count - 1)
    if code.co_cellvars:
        names = code.co_varnames
        return [v.cell_contents if names[i] in code.co_cellvars else v for i, v in enumerate(values)]
    return values


# Between these two, this thread reports nothing to a trace function.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{name}Tracing", ctypes.pythonapi))
    for name in ("Enter", "Leave")
)


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function at full speed although a trace function is set."""
    state = _thread_state()
    _suspend(state)
    try:
        return function(*args)
    finally:
        _resume(state)


def _check_layout(witness: object) -> None:
    if (3, 11) <= VERSION <= (3, 13) and "t" not in getattr(sys, "abiflags", ""):
        base = locals_of(sys._getframe())
        if WORDS[base] == id(witness) and WORDS[base - _LOCALS + _FUNCTION] == id(_check_layout):
            return
    raise GraphcapError(f"graphcap needs 64-bit CPython 3.11, 3.12 or 3.13 with the GIL; this is {sys.version}")


_check_layout(object())
