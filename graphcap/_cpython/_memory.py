"""Raw access to the memory of frames and objects. A wrong index crashes the process, so only this folder imports it."""

import _ctypes
import ctypes
import sys
from typing import Any

from graphcap.errors import GraphcapError

VERSION = sys.version_info[:2]

if not (3, 11) <= VERSION <= (3, 14) or "t" in getattr(sys, "abiflags", "") or sys.maxsize < 2**32:
    raise GraphcapError(f"graphcap needs 64-bit CPython 3.11 to 3.14 with the GIL; this is {sys.version}")

# These show all of memory as words, and as references. Indexing them is several times faster than a cast per frame.
WORDS: Any = (ctypes.c_size_t * 2**54).from_address(0)
OBJECTS: Any = (ctypes.py_object * 2**54).from_address(0)
ADDRESSES: Any = WORDS
"""This gives the address of the object in a slot of a frame, or 0 if the slot is empty."""
_object_at = vars(_ctypes)["PyObj_FromPtr"]

if VERSION >= (3, 14):  # a slot's two lowest bits are tags: 1 for a borrowed reference, 3 for a number of Python's own

    class _Addresses:
        def __getitem__(self, slot: int) -> int:
            word: int = WORDS[slot]
            return 0 if word & 2 else word & ~1

    class _Objects:
        def __getitem__(self, slot: int) -> Any:
            return _object_at(WORDS[slot] & ~1)

    ADDRESSES, OBJECTS = _Addresses(), _Objects()

# These are word offsets in PyFrameObject and _PyInterpreterFrame (Include/internal/pycore_frame.h).
_INTERPRETER_FRAME = 3
_LOCALS = 9 if VERSION < (3, 14) else 10
_FUNCTION = 0 if VERSION == (3, 11) else 2

_hold = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("Py_IncRef", ctypes.pythonapi))
_drop = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("Py_DecRef", ctypes.pythonapi))


def first_local(frame: object) -> int:
    """Return the slot of a frame's first local variable. Its cells and its stack follow."""
    address: int = WORDS[(id(frame) >> 3) + _INTERPRETER_FRAME]
    return (address >> 3) + _LOCALS


def function_slot(frame: object) -> int:
    return first_local(frame) - _LOCALS + _FUNCTION


def present(first: int, last: int) -> list[Any]:
    """Return the objects in a run of slots, without the empty slots that calls and unbound locals leave."""
    if ADDRESSES is not WORDS:
        return [_object_at(word & ~1) for word in WORDS[first : last + 1] if word > 1 and not word & 2]
    words = WORDS[first : last + 1]
    if all(words):
        return OBJECTS[first : last + 1]  # type: ignore[no-any-return]
    if words.count(0) == 1 and (gap := words.index(0)) < 2:  # that of a call is one of its first two slots
        return [OBJECTS[first], *OBJECTS[first + 2 : last + 1]] if gap else OBJECTS[first + 1 : last + 1]
    return [OBJECTS[slot] for slot in range(first, last + 1) if WORDS[slot]]


def replace(slot: int, value: object) -> None:
    """Put another object into a slot of a frame or of a tuple."""
    _hold(id(value))
    old, WORDS[slot] = WORDS[slot], id(value)
    if not old & 1:  # else it was borrowed
        _drop(old)
