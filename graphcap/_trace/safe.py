"""The C code that is known to be safe to skip, listed by what it reads. Torch's is in ``_torch/calls.py``."""

import collections
import functools
import itertools
import operator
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
    | _names("or_ pos pow rshift sub truediv truth xor is_ is_not"),
    "_functools": _names("reduce"),
    "_struct": _names("pack unpack calcsize"),
    "_bisect": _names("bisect_left bisect_right"),
    "_ctypes": _names("sizeof"),
    "sys": _names("intern"),
    "posix": _names("fspath"),
    "numpy": _names("array asarray asanyarray ascontiguousarray arange zeros"),
}

# Types that pass the items of their arguments on without looking at them.
MOVING_TYPES = (list, tuple, zip, enumerate, reversed, collections.deque, itertools.chain, itertools.islice)

# Types that compute with their arguments, and may call them.
COMPUTING_TYPES = (map, filter, operator.attrgetter, operator.itemgetter)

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
