"""Shows that a structure of thousands of objects is still as it was made, and that nothing else holds any part of it.

The parts of a structure are the objects that only other parts refer to. Their reference counts, weak references and
contents are a few words of memory each, which one vectorised comparison checks. No part is kept alive by this.
"""

import ctypes
import gc
import types
from collections.abc import Callable, Collection, Iterable

from graphcap._cpython import objects
from graphcap._cpython._memory import WORDS
from graphcap._cpython.objects import Words

_ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None)})
_WITH_OWN_WORDS = (dict, types.CellType, types.MethodType, types.FunctionType)

# These are word offsets in PyObject, PyListObject, PyTupleObject, PyDictObject and PyDictKeysObject.
_TYPE, _SIZE, _ITEMS = 1, 2, 3
_KEYS, _SPLIT_VALUES = 4, 5
_SHAPE, _ENTRIES_IN_USE, _INDICES = 1, 3, 4
_dict_slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))

_Places = tuple[Iterable[int], Iterable[int]]
"""The first words can be read while an object lives, and the others while the first are unchanged."""


class Untouched:
    """Watches a dict that one other object holds, and all the parts below it. Only Python 3.11 and 3.12 allow this."""

    def __init__(self, address: int, is_plain: Callable[[type], bool]) -> None:
        """The dict has the id ``address``. ``is_plain`` tells whether a class has only attributes and slots."""
        self._address, self._is_plain = address, is_plain
        self.parts: set[int] = set()
        """These are the ids of the parts."""
        self.met: set[int] = set()
        """These are the ids of all that a part refers to."""
        self._atoms: list[object] = []  # so that no other number can take the address of one
        self._levels: list[Words] = []
        self._attribute_dicts: set[int] = set()
        is_watched = objects.HAS_VERSIONS and WORDS[address >> 3] == 1 and self._walk()
        self._changed = objects.comparison(self._levels) if is_watched else None
        self._levels, self._attribute_dicts = [], set()

    def covers(self, parts: Collection[int], met: Collection[int]) -> bool:
        """Return whether the structure can be watched, has these parts, and refers to these other objects."""
        found = self._changed is not None and self.parts.issuperset(parts) and self.met.issuperset(met)
        self.parts, self.met = set(), set()
        return found

    def holds(self, address: int) -> bool:
        """Return whether a live dict with this id is the watched one, and no part has been changed or shared."""
        return address == self._address and self._changed is not None and not self._changed()

    def _walk(self) -> bool:
        """Note the words level by level. An object is a part once all the references to it have been met."""
        references: dict[int, int] = {}
        level = [self._address]
        while level:
            direct: list[int] = []
            indirect: list[int] = []
            below = []
            self.parts.update(level)
            for address in level:
                if (places := self._places(_object_at(address))) is None:
                    return False
                direct += (address >> 3, *places[0])
                indirect += places[1]
                for child in self._children(address):
                    references[child] = count = references.get(child, 0) + 1
                    if count == WORDS[child >> 3]:
                        below.append(child)
            self._levels += ({place: WORDS[place] for place in places} for places in (direct, indirect))
            level = below
        self.met = {*references, *map(id, self._atoms)}
        self._atoms = list({id(atom): atom for atom in self._atoms}.values())
        return True

    def _children(self, address: int) -> list[int]:
        children = gc.get_referents(_object_at(address))
        self._atoms += [child for child in children if type(child) in _ATOMS]
        return [id(child) for child in children if type(child) not in _ATOMS]

    def _places(self, value: object) -> _Places | None:
        """Return where an object keeps its state and its weak references, or None if that is not known."""
        cls, base = type(value), id(value) >> 3
        if type(value) is list:
            first = WORDS[base + _ITEMS] >> 3
            return (base + _TYPE, base + _SIZE, base + _ITEMS), range(first, first + len(value))
        if type(value) is tuple:
            return (base + _TYPE, base + _SIZE), range(base + _ITEMS, base + _ITEMS + len(value))
        if id(value) in self._attribute_dicts and not WORDS[base + _SPLIT_VALUES]:
            return _entries_of(base)
        weak = [base + (cls.__weakrefoffset__ >> 3)] if cls.__weakrefoffset__ else []
        if cls in _WITH_OWN_WORDS:
            words = objects.words_of(value, False)
            return words and ([*words[0], *weak], words[1])
        fields = [*range(base + _TYPE, base + (cls.__basicsize__ >> 3)), *weak]
        if isinstance(value, ctypes.Array | ctypes.Structure):
            start = ctypes.addressof(value)
            data = range(start >> 3, (start + ctypes.sizeof(value) + 7) >> 3)
        elif self._is_plain(cls):
            data = range(0)
        else:
            return None
        if cls.__dictoffset__:  # the dict is a part with words of its own
            self._attribute_dicts.add(state := id(object.__getattribute__(value, "__dict__")))
            fields.append(slot := _dict_slot(value) >> 3)
            if WORDS[slot] != state or WORDS[state >> 3] != 1:
                return None
        return fields, data


def _object_at(address: int) -> object:
    return ctypes.cast(address, ctypes.py_object).value


def _entries_of(base: int) -> _Places:
    """Find a dict's keys and values. Storing an attribute changes the dict's version even if the value is the same."""
    keys = WORDS[base + _KEYS] >> 3
    shape = WORDS[keys + _SHAPE]
    first = keys + _INDICES + (1 << (shape >> 8 & 255) >> 3)
    words_per_entry = 2 if shape >> 16 & 255 else 3  # the keys of the first kind are all strings, and need no hash
    entries = range(first, first + words_per_entry * WORDS[keys + _ENTRIES_IN_USE])
    return (base + _TYPE, base + _SIZE, base + _KEYS), (keys + _ENTRIES_IN_USE, *entries)
