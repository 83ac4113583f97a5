"""Installs and removes every hook. While no call is being recorded, Warp and torch are as their makers left them."""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

from graphcap._cpython.redirect import Redirect
from graphcap._hooks.library import library
from graphcap._ir.causes import Code
from graphcap._ir.listener import Listener, active, own_listener, run_in_order
from graphcap._warp.runtime import core, runtime

Handler = Callable[..., Any]

HOOKS: list[Redirect] = []
"""Every redirected function. Torch's join the list when ``_torch/dispatch.py`` is first used."""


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
