"""Finds what the user could list in ``host=`` so that an unknown call no longer rules out a replay.

A name is only given if it leads to that very callable, and if a replay could supply the call's arguments.
"""

import contextlib
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphcap._context.caller import is_installed, is_of_a_library
from graphcap._cpython import frames
from graphcap._cpython.bytecode import RESUMABLE
from graphcap._cpython.opcodes import Looks
from graphcap._cpython.stack import Stack
from graphcap._guards import places
from graphcap._guards.kinds import Kind, is_native, kind_of, package_of
from graphcap._guards.places import MISSING
from graphcap._ir.remarks import HostName
from graphcap._trace.access import Access
from graphcap._trace.takeover.host_calls import obstacle_in
from graphcap._trace.takeover.vouched import parts_of

_OF_THE_STEP = frozenset(
    "builtins sys gc inspect _thread threading _contextvars contextvars _operator operator _functools functools "
    "itertools _weakref weakref copy asyncio _asyncio torch warp".split()
)
"""The native calls of these packages work on the step's own state, which a host function must leave alone."""


def host_name(access: Access) -> HostName | None:
    """Return the name for the call that is about to be made, or None if ``host=`` would not help."""
    if (frame := access.inputs.frame) is None or (access.journals or access.overwritten is not None):
        return None
    # One name covers all the native calls in a library's function. But a replay can take no object that it builds.
    entry = _entry_of_library(frame)
    outer = None if entry is None else _name_of_entry(access, entry)
    if entry is not None and outer is not None and not _may_build_an_object(entry):
        return outer
    return _name_of_callee(access, frame) or outer


def _may_build_an_object(frame: types.FrameType) -> bool:
    classes = (found for found in map(frame.f_globals.get, frame.f_code.co_names) if isinstance(found, type))
    return any(not is_native(cls) and not issubclass(cls, BaseException | tuple) for cls in classes)


def _name_of_callee(access: Access, frame: types.FrameType) -> HostName | None:
    if not _is_about_to_go_on(frame):
        return None
    stack = Stack(frame)
    if (instruction := stack.table[frame.f_lasti]) is None or instruction.family.looks is not Looks.AS_CALLEE:
        return None
    stack.instruction = instruction
    callee, args, kwargs = stack.call()
    function, receiver = parts_of(callee)
    if (
        receiver is MISSING
        and args
        and places.lookup(type(args[0]), places.name_of(callee).rpartition(".")[2]) is callee
    ):
        receiver, args = args[0], args[1:]
    is_opaque = kind_of(receiver) is Kind.OPAQUE and type(receiver) is not types.GeneratorType
    is_of_the_step = package_of(callee) in _OF_THE_STEP and callee is not open and callee is not input
    if is_of_the_step and (not is_opaque or package_of(callee) != "builtins"):
        return None
    given = [*([] if is_opaque or receiver is MISSING else [receiver]), *args, *kwargs.values()]
    return _name_of(access, frame, function, receiver) if _can_be_supplied(access, given) else None


def _is_about_to_go_on(frame: types.FrameType) -> bool:
    """Once a frame has called a Python function, its stack no longer holds the arguments."""
    callers = (caller for caller, _ in traceback.walk_stack(sys._getframe()))
    return next(each for each in callers if not str(each.f_globals.get("__name__")).startswith("graphcap.")) is frame


def _can_be_supplied(access: Access, given: Sequence[Any]) -> bool:
    """After a cause no variables are made, so a new NumPy array is taken for one."""
    return obstacle_in(access, [value for value in given if type(value) is not np.ndarray]) is None


def _entry_of_library(frame: types.FrameType | None) -> types.FrameType | None:
    """Return the frame by which other code has entered the standard library, NumPy or torch."""
    entry = None
    while frame is not None and is_of_a_library(module := frame.f_globals.get("__name__") or ""):
        if module.partition(".")[0] not in ("graphcap", "wrapt"):
            entry = frame
        frame = frame.f_back
    return entry


def _name_of_entry(access: Access, frame: types.FrameType) -> HostName | None:
    code, names, function = frame.f_code, frame.f_globals, frames.function_of(frame)
    package, is_method = names["__name__"].partition(".")[0], "." in code.co_qualname
    if code.co_flags & RESUMABLE or code.co_name.startswith("_"):
        return None
    given, named = frames.arguments_in(frame), code.co_argcount + code.co_kwonlyargcount
    given[named:] = (item for rest in given[named:] if type(rest) in (tuple, dict) for item in places.snapshot(rest))
    is_a_query = package == "torch" and not is_method and all(kind_of(value) is Kind.VALUE for value in given)
    if (package in _OF_THE_STEP and not is_a_query) or not _can_be_supplied(access, given):
        return None
    name = f"{names['__name__']}.{code.co_qualname}"
    return HostName(name, True) if _leads_to(_imported(name), function, MISSING) else None


def _name_of(access: Access, frame: types.FrameType, function: Any, receiver: Any) -> HostName | None:
    ref, method = access.known.get(id(function if receiver is MISSING else receiver)), getattr(function, "__name__", "")
    label = None if ref is None else ref.label if receiver is MISSING else f"{ref.label}.{method}"
    module = frame.f_globals.get("__name__") or ""
    is_own = not is_of_a_library(module) and not is_installed(frame.f_code.co_filename, module)
    if label and is_own and _leads_to(_found(label, frame.f_globals), function, receiver):
        return HostName(label, True)
    spellings = [*filter(None, [label]), *_full_names(function, receiver), *([f"{module}.{label}"] if label else [])]
    if name := next((name for name in spellings if _leads_to(_imported(name), function, receiver)), None):
        return HostName(name, True)
    if label is None or not all(map(str.isidentifier, label.split("."))):
        return None
    return HostName(label, is_own and label.partition(".")[0] in frame.f_code.co_freevars)


def _full_names(function: Any, receiver: Any) -> Iterator[str]:
    """Yield the names under which a callable says that it is defined, those in public modules first."""
    owner = function if receiver is MISSING else receiver if isinstance(receiver, type) else type(receiver)
    module, name = str(getattr(owner, "__module__", "")), places.name_of(owner)
    name = name if receiver is MISSING else f"{name}.{getattr(function, '__name__', '')}"
    public = "os" if module in ("posix", "nt") else module.lstrip("_")
    for home in (public, public.partition(".")[0], module):
        yield from (f"{home}.{tail}".removeprefix("builtins.") for tail in (name, name.rpartition(".")[2]))


def _imported(name: str) -> Any:
    """Return what a name stands for after an import of the longest module that it begins with."""
    words = name.split(".")
    for end in range(len(words) - 1, 0, -1):
        if (module := sys.modules.get(".".join(words[:end]))) is not None:
            return _found(".".join(words[end:]), vars(module))
    return _found(name, vars(sys.modules["builtins"]))


def _found(name: str, names: Mapping[str, Any]) -> Any:
    """Follow a dotted name without running any code."""
    head, *rest = name.split(".")
    with contextlib.suppress(AttributeError, KeyError):
        return functools.reduce(inspect.getattr_static, rest, names[head])
    return MISSING


def _leads_to(found: Any, function: Any, receiver: Any) -> bool:
    theirs, their_receiver = parts_of(found)
    return found is not MISSING and theirs is function and (their_receiver is MISSING or their_receiver is receiver)
