"""Describes a call in one form, however Python makes it, and names the callables that a rule covers."""

import functools
import re
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from graphcap._guards.kinds import C_FUNCTIONS, MAY_BE_BOUND, WRAPPERS, Kind, receiver_of
from graphcap._guards.places import MISSING, is_overridden, lookup

Form = Literal["python", "function", "method", "unbound", "class_method", "class", "object"]
"""The sorts of callable. All but "python" are native, and "unbound" is a method whose receiver is not known."""

Owner = str | type | Kind | Callable[[Any], bool]
"""Patterns for the name of a module, an exact class, a kind of class, or a test of the class or the function."""


@dataclass(slots=True)
class Call:
    function: Any
    args: Sequence[Any]
    """A method's receiver comes first, and the values of the keyword arguments come last."""
    names: tuple[str, ...]
    """The names of the keyword arguments."""
    is_complete: bool
    """This is False if native code will make the call, with arguments that are not known."""
    has_receiver: bool
    """This is True for a native method whose receiver is known."""

    @property
    def positional(self) -> Sequence[Any]:
        return self.args[: len(self.args) - len(self.names)]

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(zip(self.names, self.args[len(self.args) - len(self.names) :], strict=True))


def describe(function: Any, args: Sequence[Any] | None, names: tuple[str, ...] = ()) -> Call:
    """Return the same description whether a method is called bound or unbound. ``args`` is None if unknown."""
    cls, is_complete = type(function), args is not None
    if cls is types.MethodType:
        function, args = function.__func__, [function.__self__, *(args or ())]
        cls = type(function)
    if cls in MAY_BE_BOUND and (receiver := receiver_of(function)) is not None:
        return Call(function, [receiver, *(args or ())], names, is_complete, True)
    is_method = cls is types.MethodDescriptorType or cls is types.WrapperDescriptorType
    return Call(function, args or (), names, is_complete, is_method and bool(args))


def split(function: Any) -> tuple[Any, Any]:
    """Return a bound method's function and its receiver. Any other callable has ``MISSING`` as its receiver."""
    if type(function) is types.MethodType:
        return function.__func__, function.__self__
    if type(function) in C_FUNCTIONS and not isinstance(receiver := receiver_of(function), type | None):
        found = getattr(type(receiver), function.__name__, function)
        if type(found) is types.FunctionType:  # it has come through super(), from the override
            inherited = (vars(base).get(function.__name__) for base in type(receiver).__mro__)
            found = next((item for item in inherited if type(item) in C_FUNCTIONS), function)
        return found, receiver
    return function, MISSING


def runs_python(function: Any) -> bool:
    """Return True if a call goes straight to Python code, whose frame an observer will see start."""
    cls = type(function)
    if cls is types.MethodType:
        return runs_python(function.__func__)
    if cls is type or cls in C_FUNCTIONS:
        return False
    return cls is types.FunctionType or issubclass(cls, WRAPPERS) or is_overridden(cls, "__call__")


def has_computed_call(cls: type) -> bool:
    """Return True if a class's ``__call__`` is a property, whose Python gives what is to be called."""
    getter = found.fget if type(found := lookup(cls, "__call__")) is property else None
    return type(getter) is types.FunctionType and getter.__code__.co_name == "__call__"


class Callee(NamedTuple):
    """These facts about a callable are all that decides which rows cover it, so the answer can be cached."""

    form: Form
    subject: Any
    """This is the class of a method's receiver or of a callable object, a function's code, or else the callable."""
    module: str
    name: str
    kind: Kind | None = None


class Callables(NamedTuple):
    """A set of callables. ``names`` holds regular expressions, with white space between them."""

    forms: tuple[Form, ...]
    owners: tuple[Owner, ...]
    names: str

    def include(self, callee: Callee) -> bool:
        if callee.form not in self.forms or not any(_owns(owner, callee) for owner in self.owners):
            return False
        return _pattern(self.names).fullmatch(callee.name) is not None


def _owns(owner: Owner, callee: Callee) -> bool:
    if isinstance(owner, str):
        return _pattern(owner).fullmatch(callee.module) is not None
    if isinstance(owner, type | Kind):
        return owner is callee.subject or owner is callee.kind
    return owner(callee.subject)


@functools.cache
def _pattern(alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives.split()))


def _selector(*forms: Form) -> Callable[..., Callables]:
    def select(owners: Owner | tuple[Owner, ...], names: str = ".*") -> Callables:
        return Callables(forms, owners if isinstance(owners, tuple) else (owners,), names)

    return select


python = _selector("python")  # by the module and the qualified name of the function's code
functions = _selector("function")  # by module
methods = _selector("method")  # by the receiver's class
class_methods = _selector("class_method")
classes = _selector("class")
instances = _selector("object")  # callable objects, by their class
native = _selector("function", "method", "unbound", "class_method", "object")  # by module


def subclass_of(*bases: type) -> Callable[[type], bool]:
    return lambda cls: issubclass(cls, bases)


def has_args(count: int) -> Callable[[Call], bool]:
    """Return a test that at least ``count`` arguments are known, a receiver included."""
    return lambda call: len(call.args) >= count
