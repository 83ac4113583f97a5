"""The C code that is known to be safe to skip, listed by what it reads. Torch's is in ``_torch/calls.py``."""

import collections
import ctypes
import functools
import itertools
import operator
import os
import re
import struct
import sys
import threading
import types
import weakref


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions whose result depends on classes alone.
LOOKS_AT_TYPES = _names("isinstance issubclass callable")

# By module: functions whose result depends on their arguments alone, which they may read to any depth.
COMPUTES = {
    "builtins": _names("abs all any ascii bin chr divmod format hash hex max min oct ord pow repr round sorted sum"),
    "_operator": _names("abs add and_ eq floordiv ge getitem gt index invert le lshift lt matmul mod mul ne neg not_")
    | _names("or_ pos pow rshift sub truediv truth xor is_ is_not concat contains countOf indexOf inv length_hint"),
    "_functools": _names("reduce"),
    "_struct": _names("pack unpack unpack_from calcsize"),
    "_bisect": _names("bisect_left bisect_right"),
    "_ctypes": _names("sizeof alignment POINTER"),
    "zlib": _names("crc32 adler32"),
    "sys": _names("intern"),
    "posix": _names("fspath"),
    "numpy": _names("array asarray asanyarray ascontiguousarray asfortranarray arange zeros fromiter promote_types"),
}

# The same, but they change the container that is their first argument.
EDITS_FIRST = {
    "_heapq": _names("heapify heappush heappop heapreplace heappushpop _heapify_max _heapreplace_max _heappop_max")
    | _names("heapify_max heapreplace_max heappop_max"),
    "_bisect": _names("insort_left insort_right"),
    "_collections": _names("_count_elements"),
}

# Functions that read a setting, which the guard can ask for again.
QUERIES = (threading.get_ident, sys.getrecursionlimit, os.cpu_count)

# Methods of classes that make an instance of what they read.
MAKERS = _names("__new__ fromkeys from_bytes from_iterable fromhex from_buffer_copy")

# Types that cannot change, with their methods that change nothing else.
IMMUTABLE = {
    re.Pattern: _names("match fullmatch search sub subn split findall"),
    re.Match: _names("group groups groupdict start end span"),
    struct.Struct: _names("pack unpack unpack_from"),
}

# They make pointers, which only Warp's own code is known not to follow.
POINTS = frozenset(map(id, (ctypes.byref, ctypes.pointer, ctypes.addressof, vars(ctypes)["_cast"])))

# Methods of classes whose result depends on classes alone.
OF_CLASSES = _names("__instancecheck__ __subclasscheck__ __subclasshook__ __class_getitem__ __init_subclass__ mro")

# Types that pass the items of their arguments on without looking at them.
MOVING_TYPES = (list, tuple, zip, enumerate, reversed, collections.deque, itertools.chain, itertools.islice)

# Types that compute with their arguments, and may call them.
COMPUTING_TYPES = (map, filter, operator.attrgetter, operator.itemgetter, struct.Struct)

# Types that only hold on to their arguments.
KEEPS_ARGUMENTS = (super, functools.partial, weakref.ref, types.SimpleNamespace, types.MethodType, slice, object)

# Methods of containers that read one item.
READS_ITEM = _names("get __getitem__ __contains__")

# Methods of containers that pass all items on unread, and change nothing.
MOVES_ALL = _names("items keys values copy __iter__ __reversed__ __add__ __getnewargs__")
# Methods of containers that read all to any depth, and change nothing.
READS_ALL = _names("index count __eq__ __ne__ __repr__ __or__")
READS_ALL |= _names("union intersection difference issubset issuperset isdisjoint __hash__")

# Methods of containers that store their arguments unread, or take an item out by its position.
STORES_ARGUMENTS = _names("append appendleft insert add __setitem__ __delitem__ pop rotate")
# Methods of mappings and sets that take one key out.
REMOVES_KEY = _names("pop __delitem__ discard remove")

# Packages whose objects Warp may be given without a guard on their insides.
OWN_STATE = _names("graphcap builtins typing warp torch")

VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
