"""Installs and removes every hook. While no call is being recorded, Warp and torch are as their makers left them."""

import functools
import inspect
from collections.abc import Callable
from threading import get_ident
from types import FunctionType
from typing import Any, cast

from graphcap._ir.causes import Code
from graphcap._ir.listener import Listener, active, own_listener, run_in_order
from graphcap._warp.hooks.library import library
from graphcap._warp.runtime import core, runtime

_PLACEHOLDER = 0x5EED
_FILENAME = "<graphcap>"


def is_redirected(function: FunctionType) -> bool:
    return function.__code__.co_filename == _FILENAME


class Redirect:
    """Redirects a function, however it was imported, by exchanging its code object.

    While ``function.__code__`` is ``detour``, calls go to the handler with every parameter filled in.
    """

    def __init__(self, function: Callable[..., object], handler: Callable[..., Any]) -> None:
        self.function = function = cast(FunctionType, inspect.unwrap(function))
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


Handler = Callable[..., Any]

HOOKS: list[Redirect] = []
"""This lists every redirected function. Torch's join the list when ``_torch/dispatch.py`` is first used."""


def redirect(function: Callable[..., object], handler: Handler) -> Redirect:
    """Have every thread's calls of ``function`` go to ``handler`` while the hooks are installed."""
    HOOKS.append(Redirect(function, handler))
    return HOOKS[-1]


def hook(function: Callable[..., object]) -> Callable[[Handler], Handler]:
    """Have the recording thread's calls of ``function`` go to ``handler(listener, original, *arguments)``."""

    def register(handler: Handler) -> Handler:
        def route(*args: object, **kwargs: object) -> object:
            if (listener := own_listener()) is not None:
                return handler(listener, original, *args, **kwargs)
            return run_in_order(functools.partial(original, *args, **kwargs))

        original = redirect(function, route).original
        return handler

    return register


def split_at(function: Callable[..., object], code: Code, *data: object) -> None:
    """Have ``function`` run at once and unrecorded, after the pending work."""

    @hook(function)
    def handler(listener: Listener, original: Handler, *args: object, **kwargs: object) -> object:
        listener.interrupt(code, *data)
        return listener.unrecorded(functools.partial(original, *args, **kwargs))


def install(listener: Listener) -> None:
    core()  # it must first see the library itself
    active.listener, active.thread = listener, get_ident()
    _use_library(library)
    for entry in HOOKS:
        entry.function.__code__ = entry.detour


def uninstall() -> None:
    for entry in HOOKS:
        entry.function.__code__ = entry.code
    _use_library(core())
    active.listener, active.thread = None, 0


def _use_library(chosen: Any) -> None:
    state = runtime()
    state.core = chosen
    state.cpu_device.memset, state.cpu_device.memtile = chosen.wp_memset_host, chosen.wp_memtile_host
