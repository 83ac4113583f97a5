"""Finds the few words of memory that change whenever an object's own state does.

Python 3.11 and 3.12 give a dict a new version number, unique in the process, on every change. One word therefore
vouches for all of an object's attributes.
"""

import collections
import ctypes
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap._cpython._memory import VERSION, WORDS, replace
from graphcap._cpython.memos import Memo, keep

HAS_VERSIONS = VERSION <= (3, 12)

_TYPE, _SIZE, _ITEMS, _DICT_VERSION = 1, 2, 3, 3
_FROM_SECOND_WORD: Any = (ctypes.c_uint64 * 2**54).from_address(8)  # NumPy takes address 0 for "none"
_MEMORY = np.frombuffer(_FROM_SECOND_WORD, np.uint64)
_dict_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))
_MOST_ITEMS = 1024
_FUNCTION_DICT = 11
_FUNCTION_FIELDS = (_TYPE, 4, 6, 7, 8, 9, _FUNCTION_DICT, 13)  # name, code, both defaults, closure, module
_slotted: Memo[bool] = {}

Words = dict[int, int]
"""This is a snapshot of some words. It maps a key for each to the value that it had."""


def words_of(value: Any, is_plain_object: bool) -> tuple[Words, Words] | None:
    """Return the words that can be read while the object lives, and those that can be read while the first are equal.

    The result is None if the object may have other state. A plain object has only a ``__dict__`` and slots.
    """
    found = _places_of(value, is_plain_object)
    return found and (_snapshot(found[0]), _snapshot(found[1]))


def class_words(cls: type) -> Words:
    """Return the words that change with a class or its bases. They can be read while the class lives."""
    return _snapshot(_places_of_class(cls))


def _snapshot(places: list[int]) -> Words:
    return {place: WORDS[place] for place in places}


def _places_of_class(cls: type) -> list[int]:
    mutable = (base for base in cls.__mro__ if not base.__flags__ & 256)  # classes written in C cannot change
    return [(id(gc.get_referents(vars(base))[0]) >> 3) + _DICT_VERSION for base in mutable]


def _places_of(value: Any, is_plain_object: bool) -> tuple[list[int], list[int]] | None:
    cls, base = type(value), id(value) >> 3
    if cls is dict:
        return [base + _TYPE, base + _DICT_VERSION], []
    if cls is collections.defaultdict:  # its factory follows the dict's own fields
        return [base + _TYPE, base + _DICT_VERSION, base + (dict.__basicsize__ >> 3)], []
    if cls is collections.OrderedDict:  # no version shows a change of order
        attributes = base + (cls.__dictoffset__ >> 3)
        of_attributes = [(WORDS[attributes] >> 3) + _DICT_VERSION] if WORDS[attributes] else []
        return None if len(value) > 1 else ([base + _TYPE, base + _DICT_VERSION, attributes], of_attributes)
    if (cls is list or cls is tuple) and len(value) > _MOST_ITEMS:  # the step may have read only one
        return None
    if cls is list:
        first = WORDS[base + _ITEMS] >> 3
        return [base + _TYPE, base + _SIZE, base + _ITEMS], list(range(first, first + len(value)))
    if cls is tuple:
        return [base + _TYPE, base + _SIZE], list(range(base + _ITEMS, base + _ITEMS + len(value)))
    if cls is types.CellType or cls is types.MethodType:
        return list(range(base + 1, base + (3 if cls is types.CellType else 4))), []
    if cls is types.FunctionType:
        fields = [base + field for field in _FUNCTION_FIELDS]
        has_dict = WORDS[base + _FUNCTION_DICT]
        return fields, [(has_dict >> 3) + _DICT_VERSION] if has_dict else []
    if isinstance(value, type):
        return _places_of_class(value), []
    if not is_plain_object:
        return None
    if not cls.__dictoffset__ or (cls is not types.ModuleType and cls is not types.SimpleNamespace and _has_slots(cls)):
        return None
    state = object.__getattribute__(value, "__dict__")
    slot = _dict_slot(value) >> 3
    return ([base + _TYPE, slot], [(id(state) >> 3) + _DICT_VERSION]) if WORDS[slot] == id(state) else None


def _has_slots(cls: type) -> bool:
    if found := _slotted.get(id(cls)):
        return found[0]
    entries = (entry for base in cls.__mro__[:-1] for entry in vars(base).values())
    return keep(_slotted, cls, any(type(entry) is types.MemberDescriptorType for entry in entries))


def distinct(value: Any) -> Any:
    """Return an equal number or string that is a new object, even if Python keeps and shares such a value."""
    cls = type(value)
    if cls is int and -5 <= value <= 256:
        made = int("1000") + 1
        WORDS[(id(made) >> 3) + _SIZE] = WORDS[(id(value) >> 3) + _SIZE] & (~4 if VERSION >= (3, 12) else ~0)  # mortal
        ctypes.c_uint32.from_address(id(made) + 8 * _ITEMS).value = abs(value)
        return made
    if cls is int:
        return value + 1 - 1 if abs(value) > 257 else int(str(value))
    if cls is str:
        return "".join((value, ""))
    if cls is bytes:
        return b"".join((value, b""))
    return ctypes.c_double(value).value if cls is float else np.array(value)[()]


def _item_slot(items: tuple[Any, ...], index: int) -> int:
    return (id(items) >> 3) + (_ITEMS if VERSION < (3, 14) else _ITEMS + 1) + index


def replace_item(items: tuple[Any, ...], index: int, value: object) -> None:
    """Exchange an item of a tuple in place."""
    replace(_item_slot(items, range(len(items))[index]), value)


def version_of(mapping: dict[str, Any]) -> ctypes.c_size_t | None:
    """Return a view whose ``value`` changes whenever the dict does, or None. The caller must keep the dict alive."""
    return ctypes.c_size_t.from_address(id(mapping) + 8 * _DICT_VERSION) if HAS_VERSIONS else None


def comparison(levels: Sequence[Words]) -> Callable[[], Sequence[int]]:
    """Return a function that lists the keys of the words that have changed, from the first level in which any has.

    Later levels are then not read, as their objects may have been freed.
    """
    arrays = [
        (np.array(list(level), np.intp) - 1, np.array(list(level.values()), np.uint64)) for level in levels if level
    ]
    prepared = [(indices, values.tobytes()) for indices, values in arrays]
    take = _MEMORY.take

    def changed() -> Sequence[int]:
        for indices, expected in prepared:
            if take(indices).tobytes() != expected:
                found: list[int] = (indices + 1)[take(indices) != np.frombuffer(expected, np.uint64)].tolist()
                return found
        return ()

    return changed
