"""Learns the refs from which all others start: the step and its arguments."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from graphcap._cpython import objects
from graphcap._cpython.liveness import unread_parameters
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import WRAPPERS
from graphcap._ir.listener import Call
from graphcap._trace.variables.variables import Variables


def learn_call(inputs: Inputs, variables: Variables, call: Call) -> None:
    """Guard the callable and the arguments that it may read. A variable gets an equal number to stand for it."""
    function, args, kwargs = call
    names, inner, source = _parameter_names(function), function, "fn"
    while issubclass(type(inner), WRAPPERS):
        inner, source = inner.__wrapped__, f"{source}.__wrapped__"
    if type(inner) is types.MethodType:
        inputs.learn(inner.__self__, f"{source}.__self__", (), names.pop(0) if names else "self")
    if inner is function and type(inner) is types.MethodType:
        inputs.learn(inner.__func__, "fn.__func__", (), "the step")
    else:
        inputs.learn(function, "fn", (), "the step" if inspect.isroutine(inner) else "self")
    inputs.require(inputs.given(args, "args", "the number of arguments"), f"len(args) != {len(args)}")
    same_keywords = f"list(kwargs) != {inputs.scope.constant(list(kwargs))}" if kwargs else "kwargs"
    inputs.require(inputs.given(kwargs, "kwargs", "the keyword arguments"), same_keywords)

    is_unread = _unread_test(function)

    def learn(value: Any, source: str, label: str, place: int | str) -> Any:
        if is_unread(place):
            inputs.unread.append((value, source, label))
            return None
        if (made := variables.for_input(value, source, (), label)) is None:
            inputs.learn(value, source, (), label)
        return made

    for index, value in enumerate(args):
        label = names[index] if index < len(names) else f"args[{index}]"
        if (made := learn(value, f"args[{index}]", label, index)) is not None:
            objects.replace_item(args, index, made)
    for name, value in kwargs.items():
        if (made := learn(value, f"kwargs[{inputs.scope.constant(name)}]", name, name)) is not None:
            kwargs[name] = made


def _unread_test(function: Any) -> Callable[[int | str], bool]:
    """Return a test for whether the argument at a position, or with a name, goes to a parameter that is never read."""
    is_bound = type(function) is types.MethodType
    function = function.__func__ if is_bound else function
    if type(function) is not types.FunctionType or not (unread := unread_parameters(code := function.__code__)):
        return lambda place: False
    named = code.co_argcount + code.co_kwonlyargcount
    rest = iter(code.co_varnames[named:])
    more = next(rest) if code.co_flags & inspect.CO_VARARGS else None
    keywords = next(rest) if code.co_flags & inspect.CO_VARKEYWORDS else None

    def is_unread(place: int | str) -> bool:
        if isinstance(place, str):
            return (place if place in code.co_varnames[code.co_posonlyargcount : named] else keywords) in unread
        return (code.co_varnames[place + is_bound] if place + is_bound < code.co_argcount else more) in unread

    return is_unread


def _parameter_names(function: Any) -> list[str]:
    """Return names for the positional arguments, with the receiver's first if ``function`` is a bound method."""
    while not isinstance(function, functools.partial) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return list(code.co_varnames[: code.co_argcount]) if isinstance(code, types.CodeType) else []
