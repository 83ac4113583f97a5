"""Reads the function, the arguments and the slots of a live frame, which Python itself shows only in part."""

import ctypes
import functools
import gc
import operator
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType
from typing import Any

from graphcap._cpython._memory import ADDRESSES, OBJECTS, first_local, function_slot, present, replace


class Slot:
    """A slot is a local variable or a place on the stack, in a frame that is running or suspended."""

    __slots__ = ("_frame", "number")

    def __init__(self, frame: FrameType, number: int) -> None:
        self._frame = frame
        self.number = number
        """Slots are numbered from the frame's first local variable."""

    def get(self, if_empty: object = None) -> Any:
        slot = first_local(self._frame) + self.number
        return OBJECTS[slot] if ADDRESSES[slot] else if_empty

    def replace(self, value: object) -> None:
        """Exchange the object in the slot, which must not be empty."""
        replace(first_local(self._frame) + self.number, value)


def function_of(frame: FrameType) -> FunctionType:
    function: FunctionType = OBJECTS[function_slot(frame)]
    return function


def arguments_in(frame: FrameType) -> list[Any]:
    """Return what a frame's parameters hold, with ``*args`` and ``**kwargs`` as one value each."""
    code, base = frame.f_code, first_local(frame)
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
