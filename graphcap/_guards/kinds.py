"""An object's type decides how a guard compares it. A type that is not known to be simple is opaque."""

import collections
import contextvars
import ctypes
import enum
import functools
import inspect
import operator
import pathlib
import re
import struct
import sys
import threading
import types
import typing
import weakref
from typing import Any, ClassVar

import numpy as np
import warp as wp
import wrapt

from graphcap import _torch
from graphcap._cpython.memos import Memo, keep
from graphcap._ir.causes import Severity
from graphcap._warp import warp_types


class Kind:
    """A kind says how objects are guarded. It is no ``Enum``, whose members cost Python 3.11 three calls to look up."""

    VALUE: ClassVar["Kind"]
    """A value is immutable all the way down, and is compared by equality."""
    CONSTANT: ClassVar["Kind"]
    """Modules, classes and Warp's handles are compared by identity."""
    FUNCTION: ClassVar["Kind"]
    ARRAY: ClassVar["Kind"]
    TENSOR: ClassVar["Kind"]
    BYTES: ClassVar["Kind"]
    """Warp's scalars, vectors and matrices are small and mutable, and are compared by their contents."""
    SEQUENCE: ClassVar["Kind"]
    MAPPING: ClassVar["Kind"]
    SET: ClassVar["Kind"]
    OBJECT: ClassVar["Kind"]
    """An ordinary object keeps all its state in attributes."""
    OPAQUE: ClassVar["Kind"]
    """An opaque object has state that Python cannot see. A step may pass it around, but not use it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"Kind.{self._name}"


for _name in inspect.get_annotations(Kind):
    setattr(Kind, _name, Kind(_name))

CONTAINERS = (Kind.SEQUENCE, Kind.MAPPING, Kind.SET)
NUMBERS = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})
SIMPLE = frozenset({int, float, bool, str, type(None)})
WRAPPERS = (wrapt.FunctionWrapper, wrapt.BoundFunctionWrapper)
LRU_CACHE = type(functools.cache(len))
MAY_BE_BOUND = (types.BuiltinFunctionType, type(re.compile("").match), types.MethodWrapperType)
"""C functions of these types may have a receiver. The methods of newer C modules have the second type."""
C_FUNCTIONS = (*MAY_BE_BOUND, types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)

_VALUES = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
_CONSTANTS = (
    *(type, enum.Enum, types.ModuleType, types.CodeType, property, staticmethod, classmethod, re.Pattern),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType, np.ufunc),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType, type(np.prod)),
    *(operator.attrgetter, operator.itemgetter, struct.Struct, contextvars.ContextVar, *warp_types.HANDLES),
)
_PLAIN_BASES = (
    *(object, types.SimpleNamespace, threading.local, typing.Generic, functools.partial, weakref.ref, slice),
    *(types.MethodType, types.CellType, *MAY_BE_BOUND),
)
_MOST_ITEMS_IN_A_VALUE = 256
_BASES = (collections.OrderedDict, dict, types.MappingProxyType, list, tuple, collections.deque, set, frozenset)
_OWN_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_NESTS = {id(tuple): Kind.SEQUENCE, id(frozenset): Kind.SET, id(slice): Kind.OBJECT}
"""An object of these classes has this kind unless it holds only values."""
_kinds: Memo[Kind] = {}
_natives: Memo[bool] = {}
_bases: Memo[type] = {}
_builtin_kinds: dict[type, Kind] = {**dict.fromkeys(_VALUES, Kind.VALUE), types.FunctionType: Kind.FUNCTION}
_builtin_kinds |= {list: Kind.SEQUENCE, dict: Kind.MAPPING, wp.array: Kind.ARRAY, type: Kind.CONSTANT}


def kind_of(value: Any) -> Kind:
    if found := _kinds.get(id(type(value))):
        return found[0]
    if (kind := _NESTS.get(id(type(value)))) is None:
        return kind_of_type(type(value))
    return Kind.VALUE if _is_small_and_plain(value) else kind


def known_kind_of(value: object) -> Kind | None:
    """Return the kind of an object if its class has been classified before, which runs no code of the user's."""
    return found[0] if (found := _kinds.get(id(type(value)))) else None


def _is_small_and_plain(value: Any) -> bool:
    """Return whether a tuple counts as a value. A larger one is a sequence, whose items cost a check only when read."""
    items = [value]
    for item in items:
        cls = type(item)
        if cls is int or cls is str:
            continue
        if cls is slice:
            items += (item.start, item.stop, item.step)
        elif cls is tuple or cls is frozenset:
            if len(items) + len(item) > _MOST_ITEMS_IN_A_VALUE:
                return False
            items += item
        elif kind_of(item) is not Kind.VALUE:
            return False
    return True


def is_numeric(value: Any) -> bool:
    """Return whether a value is a number that could be a variable, or a tuple of a few floats, like Adam's betas."""
    is_few = type(value) is tuple and 0 < len(value) <= 8
    return type(value) in NUMBERS or (is_few and all(type(item) is float for item in value))


def kind_of_type(cls: type) -> Kind:
    return found[0] if (found := _kinds.get(id(cls))) else _NESTS.get(id(cls)) or keep(_kinds, cls, _classify(cls))


def _classify(cls: type) -> Kind:
    torch = _torch.usable()
    if type(cls).__hash__ is None:
        return Kind.OPAQUE
    if cls in _builtin_kinds:
        return _builtin_kinds[cls]
    if issubclass(cls, _CONSTANTS) or cls is object:
        return Kind.CONSTANT
    if issubclass(cls, (np.number, np.bool_, np.str_, np.dtype, pathlib.PurePath)) or is_native_enum(cls):
        return Kind.VALUE
    if issubclass(cls, _VALUES):
        return Kind.CONSTANT
    if torch is not None and (kind := _classify_for_torch(cls, torch)) is not None:
        return kind
    if issubclass(cls, wp.array):
        return Kind.ARRAY
    if issubclass(cls, (*warp_types.SCALAR, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)):
        return Kind.BYTES
    if issubclass(cls, (dict, types.MappingProxyType)):
        return Kind.MAPPING
    if issubclass(cls, (list, tuple, collections.deque)):
        return Kind.SEQUENCE
    if issubclass(cls, (set, frozenset)):
        return Kind.SET
    if issubclass(cls, (*WRAPPERS, BaseException, LRU_CACHE)) or all(
        b in _PLAIN_BASES or not is_native(b) for b in cls.__mro__
    ):
        return Kind.OBJECT
    return Kind.OPAQUE


def _classify_for_torch(cls: type, torch: Any) -> Kind | None:
    if issubclass(cls, (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)):
        return Kind.VALUE
    if issubclass(cls, (torch.Generator, torch.Stream, torch.cuda.Event, type(torch._VF.vf), torch.ScriptFunction)):
        return Kind.CONSTANT
    return Kind.TENSOR if issubclass(cls, torch.Tensor) else None


def is_native(cls: type) -> bool:
    """Return whether a class is written in C. No class statement gives a class C methods of its own."""
    if found := _natives.get(id(cls)):
        return found[0]
    methods = (entry for entry in vars(cls).values() if type(entry) in _OWN_NATIVE_METHODS)
    return keep(_natives, cls, is_immutable(cls) or any(entry.__objclass__ is cls for entry in methods))


def is_native_enum(cls: type) -> bool:
    """Return whether a class is an enum that pybind11 has made."""
    return "__entries" in vars(cls) and type(cls).__name__ == "pybind11_type"


def is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def is_immutable(cls: type) -> bool:
    return bool(cls.__flags__ & 256)  # Py_TPFLAGS_IMMUTABLETYPE


def base_of(container: Any) -> Any:
    """Return the builtin class of a container, whose methods run none of a subclass's code."""
    if found := _bases.get(id(cls := type(container))):
        return found[0]
    return keep(_bases, cls, next(base for base in _BASES if issubclass(cls, base)))


def contents(container: Any) -> list[Any]:
    """List the items of a sequence or set, or the keys of a mapping."""
    return list(base_of(container).__iter__(container))


def values_of(mapping: Any) -> list[Any]:
    return list(mapping.values() if type(mapping) is dict else base_of(mapping).values(mapping))


def same_value(a: Any, b: Any) -> bool:
    """Return whether no kernel could tell two values apart: 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple or type(a) is list:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_value, a, b)))
    if isinstance(a, float | complex | np.inexact):
        return bool(a == b and a) or repr(a) == repr(b)
    return repr(a) == repr(b) if type(a) is range else bool(a == b)


def _names_its_module(value: Any) -> bool:
    return isinstance(value, type) or type(value) in C_FUNCTIONS or "cython_function" in type(value).__name__


def receiver_of(function: Any) -> Any:
    """Return the object that a C method is bound to, or None. pybind11 keeps its own data in ``__self__``."""
    if type(function) is types.BuiltinFunctionType and function.__module__ is not None:
        return None
    receiver = getattr(function, "__self__", None)
    return (
        None if isinstance(receiver, types.ModuleType) and type(function) is not types.MethodWrapperType else receiver
    )


def package_of(value: Any) -> str:
    """Name the top-level package that defines a callable, or an object's class."""
    if type(value) is types.BuiltinFunctionType and value.__module__ is not None:
        return value.__module__.partition(".")[0]
    if type(value) in C_FUNCTIONS and hasattr(value, "__objclass__"):
        value = value.__objclass__
    elif type(value) in C_FUNCTIONS and (receiver := receiver_of(value)) is not None:
        bases = (*(receiver.__mro__ if isinstance(receiver, type) else ()), *type(receiver).__mro__)
        value = next((base for base in bases if is_native(base) and value.__name__ in vars(base)), bases[0])
    named = value if _names_its_module(value) else type(value)
    return (getattr(named, "__module__", None) or "").partition(".")[0]


def severity_of(value: object) -> Severity:
    """Return how much a step loses by using an object that the tracer cannot see into."""
    return Severity.HOST if stays_on_host(value) else Severity.EAGER


def stays_on_host(value: Any) -> bool:
    """Return whether using an object is known not to give a GPU work that graphcap cannot see."""
    package = package_of(value)
    if issubclass(type(value), ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return any(value is entry for entry in vars(ctypes).values()) or warp_types.is_warp_function(value)
    if package not in sys.stdlib_module_names and not _names_its_module(value):
        natives = [base.__module__.partition(".")[0] for base in type(value).__mro__ if is_native(base)]
        return all(name in sys.stdlib_module_names or name == "numpy" for name in natives)
    return package in sys.stdlib_module_names or package == "numpy"
