"""A step may define a kernel on each call and get the old one back. That needs a guard on what its source names."""

import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any

import warp as wp

from graphcap._cpython.bytecode import codes_in
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code, Severity
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python


def define(access: Access, decorator: Any, function: types.FunctionType) -> Any:
    is_guarded = _guard_names(access, function)
    kernel = decorator(function)
    if not is_guarded or kernel.func is function:
        needs_python(Code.DEFINES, severity=Severity.PASSING)
    return kernel


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in codes_in(code):
        yield from _names_in(inner)


def _guard_names(access: Access, first: types.FunctionType) -> bool:
    """Guard what the source of a kernel and its ``wp.func``s names. Return False if any has state of its own."""
    functions, seen = [first], set[int]()
    for function in functions:
        names, values = set(_names_in(function.__code__)), []
        for name in sorted(names):  # a global that is missing now may hide a built-in later
            access.global_name(function.__globals__, {}, name)
            values += [function.__globals__[name]] if name in function.__globals__ else []
        for cell in function.__closure__ or ():
            if function is not first:
                access.inputs.root(cell, "a variable of a wp.func")
            access.cell(cell)
            values.append(places.get(cell, "cell_contents"))
        access.variables.pin_within(values)
        owners = set[int]()
        for value in values:
            if isinstance(value, types.ModuleType | type) and value is not wp and id(value) not in owners:
                owners.add(id(value))
                for name in sorted(names):
                    if (found := inspect.getattr_static(value, name, places.MISSING)) is not places.MISSING:
                        access.attribute(value, name)
                        values.append(found.__func__ if type(found) in (staticmethod, classmethod) else found)
                    elif places.is_overridden(type(value), "__getattr__") and not isinstance(value, enum.EnumType):
                        return False
            elif type(value) is property:
                return False
            elif isinstance(value, wp.Function) and id(value) not in seen:
                seen.add(id(value))
                functions += [
                    other.func for other in (value, *getattr(value, "user_overloads", {}).values()) if other.func
                ]
            elif kind_of(value) not in (Kind.VALUE, Kind.CONSTANT, Kind.ARRAY, Kind.BYTES):
                return False
    return True
