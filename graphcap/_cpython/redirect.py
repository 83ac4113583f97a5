"""Redirect a Python function for a while, however it was imported, by exchanging its code object."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

_PLACEHOLDER = 0x5EED
_FILENAME = "<graphcap>"


def is_redirected(function: FunctionType) -> bool:
    return function.__code__.co_filename == _FILENAME


class Redirect:
    """While ``function.__code__`` is ``detour``, calls go to the handler with every parameter filled in."""

    def __init__(self, function: Any, handler: Callable[..., Any]) -> None:
        self.function = function = inspect.unwrap(function)
        self.code = code = function.__code__
        self.original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        simple = not code.co_kwonlyargcount and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        parameters = ", ".join(code.co_varnames[: code.co_argcount]) if simple else "*args, **kwargs"
        source = f"def redirect({parameters}):\n    handler_ = {_PLACEHOLDER}\n    return handler_({parameters})"
        scope: dict[str, Any] = {}
        exec(compile(source, _FILENAME, "exec"), scope)
        made = scope["redirect"].__code__
        self.detour = made.replace(
            co_consts=tuple(handler if constant == _PLACEHOLDER else constant for constant in made.co_consts),
            co_name=code.co_name,
            co_qualname=code.co_qualname,
            co_freevars=code.co_freevars,
        )
