"""Calls of code that the tracer cannot see into. Each is known to be safe, or it rules out a replay."""

import abc
import builtins
import collections
import contextvars
import enum
import functools
import inspect
import operator
import re
import sys
import time
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._context.caller import entry_of_library
from graphcap._guards import places
from graphcap._guards.kinds import (
    C_FUNCTIONS,
    CONTAINERS,
    LRU_CACHE,
    WRAPPERS,
    Kind,
    is_native,
    kind_of,
    kind_of_type,
    package_of,
    receiver_of,
    severity_of,
    stays_on_host,
)
from graphcap._ir.causes import Code
from graphcap._ir.listener import needs_host
from graphcap._trace import safe
from graphcap._trace.access import Access
from graphcap._trace.caches import Caches
from graphcap._trace.expected import UNKNOWN
from graphcap._trace.floating_point import try_arithmetic
from graphcap._trace.host_calls import is_native_ufunc
from graphcap._trace.observer import needs_python, note_torch_call, note_unknown_call


class Calls(Caches):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self.uses_result, self._has_keywords = True, False
        self.asked_torch = False
        access.judge = self.judge
        self._is_in_a_handler = sys.exception() is not None
        self._special: dict[Any, Callable[..., Any]] = {
            getattr: lambda owner, name, *_: access.attribute(owner, name),
            hasattr: access.attribute,
            setattr: access.store_attribute,
            delattr: lambda owner, name: self._delete_attribute(owner, name),
            vars: lambda owner: access.attribute(owner, "__dict__"),
            len: access.size,
            id: self._pin,
            **{query: functools.partial(self.ask_again, query, ()) for query in safe.QUERIES},
            sys.exc_info: self._no_outer_exception,
            vars(abc)["_abc_instancecheck"]: lambda cls, value: self.ask_again(issubclass, (type(value), cls)),
            vars(abc)["_abc_subclasscheck"]: lambda cls, other: self.ask_again(issubclass, (other, cls)),
            iter: self._iter,
            next: self._next,
            builtins.__build_class__: lambda *_: setattr(self, "on_result", access.new_classes.append),
        }

    def judge(self, function: Any, args: Sequence[Any] | None, names: tuple[str, ...] = ()) -> bool:
        """Account for a call. ``args`` is None if they are not known. True if C code will run the call."""
        cls = type(function)
        if cls is types.FunctionType:
            if function.__code__.co_flags & inspect.CO_GENERATOR and self.access.journals:
                self.access.journals[-1].iterators.add(function.__code__)
            return False
        if cls is types.MethodType:
            return self.judge(function.__func__, None if args is None else [function.__self__, *args], names)
        if cls is staticmethod or cls.__name__ == "instancemethod":  # the latter is how pybind11 keeps a method
            return self.judge(function.__func__, args, names)
        if issubclass(cls, enum.EnumType):
            self.access.hashed(*args or ())
        if issubclass(cls, WRAPPERS) or places.is_overridden(cls, "__call__"):
            return False
        if issubclass(cls, functools.partial):
            self.access.log.append(id(function.keywords))
            given = None if args is None else [*function.args, *args, *function.keywords.values()]
            return self.judge(function.func, given, (*names, *function.keywords))
        if package_of(function) == "torch" and _torch.refuses():
            return True
        if issubclass(cls, type):
            if issubclass(function, np.number):
                try_arithmetic(function, args or (), names)
            elif function is types.SimpleNamespace:
                self.move((args or ())[: len(args or ()) - len(names)])
            return self._construct(function, args or ())
        if not (id(function) in safe.POINTS and self.access.is_in_warp()) and not self._is_safe(function, args, names):
            self._refuse(function, args)
        return True

    def _as_written(self, function: Any, args: Sequence[Any] | None) -> str | None:
        """How the user would name it."""
        is_unbound = type(function) is types.MethodDescriptorType and args
        receiver = args[0] if args and is_unbound else receiver_of(function) if type(function) in C_FUNCTIONS else None
        if (owner := self.known.get(id(receiver))) is not None and receiver is not None:
            return f"{owner.label}.{function.__name__}"
        if receiver is not None and not isinstance(receiver, type):
            return f"{type(receiver).__module__}.{function.__qualname__}".removeprefix("builtins.")
        return ref.label if (ref := self.known.get(id(function))) is not None else None

    def _refuse(self, function: Any, args: Sequence[Any] | None = None) -> None:
        note_unknown_call(function)
        if function is time.sleep:
            needs_python(Code.SLEEPS)
            return
        name, package = places.name_of(function), package_of(function)
        name = function.__name__ if name.startswith(("pybind11", "PyCapsule")) else name
        name = name if package in ("builtins", "") or "." in name else f"{package.lstrip('_')}.{name}"
        code = Code.CALLS_LIBRARY if package in ("torch", "numpy") else Code.CALLS
        written = entry_of_library() or self._as_written(function, args)
        if package == "torch" and _torch.calls.is_seen(function):
            needs_host(code, name, written or name)
        else:
            needs_python(code, name, written or name, severity=severity_of(function))

    def _construct(self, cls: type, args: Sequence[Any]) -> bool:
        kind = kind_of_type(cls)
        if cls is type and len(args) == 1:
            return False
        if cls is bool and args:
            self.access.size(args[0], truth=True)
        elif cls is reversed and len(args) == 1 and self.skim(args[0], backwards=True):
            pass
        elif cls in safe.MOVING_TYPES:
            self.move(args)
        elif cls in safe.KEEPS_ARGUMENTS or issubclass(cls, BaseException):
            pass
        elif kind is Kind.VALUE or kind in CONTAINERS or cls in safe.COMPUTING_TYPES or cls.__module__ == "itertools":
            if not places.is_overridden(cls, "__init__") and type(cls.__new__) is not types.FunctionType:
                self.read(args)
                self.show(args if cls is str else (), by_str=True)
            self.note_iterator()
        elif package_of(cls) == "torch" and _torch.calls.is_safe(cls):
            self.read(args)
        elif kind is Kind.OPAQUE or cls is type or (kind is Kind.CONSTANT and is_native(cls)):
            self._refuse(cls)
        else:
            if kind is Kind.OBJECT and type(cls.__new__) is types.FunctionType:
                self.access.class_attribute(cls, "__new__")
            return False
        return True

    def _is_safe(self, function: Any, args: Sequence[Any] | None, names: tuple[str, ...]) -> bool:
        cls, self._has_keywords = type(function), bool(names)
        if cls is LRU_CACHE and args is not None:
            self._await_cached(function, args, names)
        elif issubclass(cls, weakref.ref):
            if (ref := self.known.get(id(function))) is not None:
                self.inputs.learn(function(), f"{ref.name}()", [ref], f"{ref.label}()")
        elif is_native_ufunc(function) or (cls is type(np.prod) and not function.__name__.startswith("save")):
            self.read(args or ())
            if cls is np.ufunc:
                try_arithmetic(function, args or (), names)
            if cls is not np.ufunc or "out" in names or len(args or ()) - len(names) > function.nin:
                for array in (arg for arg in args or () if isinstance(arg, np.ndarray)):
                    self.access.mutate(array)
        elif cls in (operator.attrgetter, operator.itemgetter) and args:
            self._get(function, args[0])
        elif package_of(function) == "torch":
            note_torch_call(function, args)
            if _torch.calls.is_query(function, args):
                self.ask_again(function, args or ())
            elif not _torch.calls.is_safe(function, args):
                return False
            self.asked_torch = True
            self.read(args or ())
        elif cls not in C_FUNCTIONS:
            return False
        elif cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
            is_safe = bool(args) and self._method(args[0], function.__name__, args[1:])  # type: ignore[index]
            if is_safe and package_of(function) == "numpy":
                try_arithmetic(function, args or (), names)
            return is_safe
        elif receiver_of(function) is None:
            return self._function(function, args)
        else:
            is_safe = self._method(receiver := function.__self__, function.__name__, args)
            if is_safe and package_of(function) == "numpy" and not isinstance(receiver, type):
                try_arithmetic(getattr(type(receiver), function.__name__), [receiver, *(args or ())], names)
            return is_safe
        return True

    def _function(self, function: Any, args: Sequence[Any] | None) -> bool:
        package, name = package_of(function), function.__name__
        special = self._special.get(function)
        if special is not None:
            if args is None:
                return function is len
            try:
                special(*args)
            except TypeError:  # a form of the call that is not covered, such as iter(callable, sentinel)
                return False
        elif (package, name) == ("_asyncio", "current_task") and not args:  # logging asks; without a loop it raises
            self.ask_again(running_loop := sys.modules["_asyncio"]._get_running_loop, ())
            return running_loop() is None
        elif package in ("math", "cmath") or name in safe.COMPUTES.get(package, ()):
            self.read(args or ())
            if function is hash and args:
                self._pin(args[0])
            self.show((args or ()) if name in ("repr", "ascii", "format") else (), by_str=name == "format")
        elif args and name in safe.EDITS_FIRST.get(package, ()):
            self.read(args)
            self.access.mutate(args[0])
        else:
            self.access.hashed(*(args or ())[1:2])
            return name in safe.LOOKS_AT_TYPES and stays_on_host(function)
        return True

    def _method(self, receiver: Any, name: str, args: Sequence[Any] | None) -> bool:
        access, kind = self.access, kind_of(receiver)
        if args and type(args[0]) is str and name in ("__getattribute__", "__setattr__", "__delattr__"):
            if name != "__setattr__":
                access.attribute(receiver, args[0])
            if name != "__getattribute__":
                access.store_attribute(receiver, args[0], args[1] if args[1:] else places.MISSING, past_hook=True)
        elif isinstance(receiver, type):
            if name == "__call__":
                self._construct(receiver, args or ())
            elif name in safe.MAKERS:
                self.read(args or ())
                self.note_iterator()
            else:
                return name in safe.OF_CLASSES
        elif name == "__get__":  # it binds a function
            return type(receiver) in (types.FunctionType, classmethod, staticmethod)
        elif kind in CONTAINERS:
            self._container_method(receiver, name, args)
        elif type(receiver) is str and name.startswith("format") and re.search(r"{[^}:!]*\.", receiver):
            return False  # it reads attributes
        elif kind is Kind.VALUE or isinstance(receiver, int | float | str) or is_native_ufunc(receiver):
            self.read(args or ())
            self.show((args or ()) if name.startswith("format") else ())
        elif kind in (Kind.OBJECT, Kind.TENSOR) and name in ("__eq__", "__ne__"):
            self.read([receiver, *(args or ())])
        elif kind in (Kind.OBJECT, Kind.TENSOR) and name in ("__init__", "with_traceback"):
            return id(receiver) not in self.known or (name == "__init__" and not args)
        elif isinstance(receiver, property) and name == "__init__":
            return receiver.fget is None  # so it is new
        elif kind is Kind.OBJECT and name == "__reduce_ex__" and not hasattr(type(receiver), "__slots__"):
            access.attribute(receiver, "__dict__")
            access.use(places.instance_dict(receiver))
        elif name in safe.IMMUTABLE.get(type(receiver), ()):
            self.read([receiver, *(args or ())])
        elif type(receiver) is contextvars.ContextVar and name == "get" and args is not None:
            if not all(kind_of(arg) in (Kind.VALUE, Kind.CONSTANT) or id(arg) in self.known for arg in args):
                return False
            self.ask_again(receiver.get, args)
        elif type(receiver) is np.ndarray and name not in ("tofile", "dump"):
            access.mutate(receiver) if access.journals and name in ("fill", "sort", "put") else access.use(receiver)
            self.read(args or ())
        elif type(receiver) is types.GeneratorType or type(receiver) in safe.VIEWS:
            self.iterate(receiver)
        else:
            return False
        return True

    def _container_method(self, container: Any, name: str, args: Sequence[Any] | None) -> None:
        access, is_mapping = self.access, isinstance(container, dict | types.MappingProxyType)
        if name == "__len__":
            access.size(container)
        elif args and name in safe.READS_ITEM and (name != "__contains__" or kind_of(container) is not Kind.SEQUENCE):
            self.subscript(container, args[0]) if name == "__getitem__" else access.item(container, args[0])
        elif args and is_mapping and name in ("__setitem__", "setdefault"):
            if name == "setdefault":
                access.item(container, args[0])
            if name == "__setitem__" or not dict.__contains__(container, args[0]):
                access.store_item(container, args[0], args[1] if args[1:] else None)
        elif args and kind_of(container) is not Kind.SEQUENCE and name in ("add", *safe.REMOVES_KEY):
            access.store_item(container, args[0], True if name == "add" else places.MISSING)
        elif name == "__reduce_ex__" and not hasattr(type(container), "__slots__"):
            self.move([container])
            if (attributes := places.instance_dict(container)) is not None:
                access.attribute(container, "__dict__")
                access.use(attributes)
        elif name in safe.MOVES_ALL or name in safe.READS_ALL or name in safe.READS_ITEM:
            (self.move if name in safe.MOVES_ALL else self.read)([container, *(args or ())])
            self.show([container] if name == "__repr__" else ())
        else:
            if (
                name == "update"
                and args
                and all(type(arg) is dict for arg in args)
                and isinstance(container, dict)
                and len(args) == 1
                and not self._has_keywords
            ):
                for other in args:
                    self.move([other])
                    for key, value in other.items():
                        access.store_item(container, key, value)
                return
            if name in ("extend", "__iadd__"):
                self.move(args or ())
            elif name in ("update", "__init__"):
                self.read(args or ())
            elif name not in safe.STORES_ARGUMENTS and (args or name == "sort"):
                self.read([container, *(args or ())])
            access.call_method(container, name, None if args is None else tuple(args), self.uses_result)

    def subscript(self, container: Any, key: object) -> None:
        kind = kind_of(container)
        self.access.item(container, key)
        if kind is Kind.TENSOR:
            self.index_tensor(key)
        if kind is Kind.OBJECT and (hook := places.borrowed(type(container), "__getitem__")) is not None:
            self.judge(hook, [container, key])
        elif kind is Kind.TENSOR or kind is Kind.OPAQUE or type(key) is slice:
            self.read([key])
        elif kind is not Kind.MAPPING:
            self.access.use(key)
        elif isinstance(container, collections.defaultdict) and key not in container:
            self.access.attribute(container, "default_factory")
            self.judge(container.default_factory, ())
            self.access.store_item(container, key, UNKNOWN)

    def index_tensor(self, key: Any) -> None:
        if _torch.calls.has_listed_tensor(key if type(key) is tuple else (key,)):
            needs_host(Code.TORCH_LISTED)

    def _get(self, getter: Any, owner: object) -> None:
        for key in getter.__reduce__()[1]:
            if type(getter) is operator.itemgetter:
                self.subscript(owner, key)
            elif "." in key:
                self._refuse(getter)
            else:
                self.access.attribute(owner, key)

    def _iter(self, iterable: object) -> None:
        if not self.skim(iterable, backwards=False):
            self.move([iterable])

    def _next(self, iterator: object, *_: object) -> None:
        if not self.access.sequences.advance(iterator):
            self.iterate(iterator)

    def _delete_attribute(self, owner: Any, name: str) -> None:
        self.access.attribute(owner, name)
        self.access.store_attribute(owner, name, places.MISSING)

    def _no_outer_exception(self) -> None:
        """The answer is the step's own affair, unless its caller is handling an exception."""
        self.access.uncacheable_effects += 1
        if self._is_in_a_handler:
            needs_python(Code.CALLS, "sys.exc_info")
        self.inputs.learn(None, f"{self.inputs.scope.constant(sys.exception)}()", (), "the exception being handled")
