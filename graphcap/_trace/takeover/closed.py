"""Recognises a *closed* ``autograd.Function``: one whose Python can reach nothing but its arguments and torch.

Such Python needs no guard, whichever way it takes. So it may read back, and a replay simply calls it again.
"""

import dis
import itertools
import types
from collections.abc import Iterable
from typing import Any

from graphcap._cpython.bytecode import codes_in
from graphcap._guards.kinds import Kind, kind_of
from graphcap._trace.access import Access

_MODULES = ("torch", "torch.nn.functional", "torch.linalg", "math", "numpy")
_BUILTINS = (abs, all, any, bool, enumerate, float, int, isinstance, len, list, max, min, range, sum, tuple, zip)
_REACH_OUT = frozenset("STORE_GLOBAL DELETE_GLOBAL DELETE_ATTR IMPORT_NAME LOAD_BUILD_CLASS".split())


def are_closed(access: Access, functions: Iterable[Any]) -> bool:
    """Return True if these functions reach nothing else. The globals that this depends on are guarded."""
    todo, seen = [(function, True) for function in functions], set[int]()
    while todo:
        function, has_context = todo.pop()
        if id(function) in seen:
            continue
        seen.add(id(function))
        if type(function) is not types.FunctionType or function.__closure__ or function.__kwdefaults__:
            return False
        if not all(map(_is_inert, function.__defaults__ or ())):
            return False
        if (names := _globals_in(function.__code__, has_context)) is None:
            return False
        for name in names:
            access.global_name(function.__globals__, function.__builtins__, name)
            value = function.__globals__.get(name, function.__builtins__.get(name))
            todo += [] if _is_inert(value) else [(value, False)]
    return True


def _is_inert(value: Any) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__ in _MODULES
    is_an_error = isinstance(value, type) and issubclass(value, Exception) and value.__module__ == "builtins"
    return kind_of(value) is Kind.VALUE or is_an_error or any(value is builtin for builtin in _BUILTINS)


def _globals_in(code: types.CodeType, has_context: bool) -> set[str] | None:
    """Return the globals that code reads, or None if it may set an attribute of anything but its context."""
    names, context = set[str](), code.co_varnames[:1] if has_context and code.co_argcount else ()
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        loaded = before.argval[-1] if type(before.argval) is tuple and before.argval else before.argval
        is_on_context = "LOAD_FAST" in before.opname and loaded in context
        if instruction.opname in _REACH_OUT or (instruction.opname == "STORE_ATTR" and not is_on_context):
            return None
        names.update([instruction.argval] if instruction.opname == "LOAD_GLOBAL" else ())
    for inner in codes_in(code):
        if (found := _globals_in(inner, False)) is None:
            return None
        names |= found
    return names
