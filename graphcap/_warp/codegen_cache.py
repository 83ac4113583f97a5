"""Kernels, functions and structs, each made once per key, under a name that every process spells alike.

An entry never changes, so a stage needs no guard on this cache.
"""

import ast
import ctypes
import hashlib
import inspect
import keyword
import re
import textwrap
import threading
from collections.abc import Callable, Hashable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import warp as wp

from graphcap._cpython.interrupts import unlocking
from graphcap._warp import internals
from graphcap._warp.internals import Struct, StructInstance

_KERNEL_ONLY_OPTIONS = frozenset(
    {"cluster_dim", "cuda_max_registers", "enable_cuda_smem_spilling", "grid_stride", "launch_bounds"}
)

_definitions: dict[Any, Any] = {}
_names: set[str] = set()
_lock = threading.RLock()


def kernel_for(key: Hashable, func: FunctionType, options: Mapping[str, Any]) -> wp.Kernel:
    def make(name: str) -> wp.Kernel:
        inherited = wp.get_module(func.__module__).options
        known = inherited.keys() | _KERNEL_ONLY_OPTIONS
        if unknown := options.keys() - known:
            raise ValueError(
                f"kernel '{func.__name__}' has unknown kernel_options {sorted(unknown)}; Warp knows {sorted(known)}"
            )
        module = _own_module(func, name)
        module.options.update(inherited | {option: options[option] for option in options.keys() & inherited.keys()})
        return _define(wp.Kernel, func, key=name, module=module, options=dict(options))

    return _once(key, func.__name__, make)


def function_for(key: Hashable, func: FunctionType) -> wp.Function:
    def make(name: str) -> wp.Function:
        return _define(wp.Function, func, key=name, module=_own_module(func, name), namespace="", scope_locals={})

    return _once(key, func.__name__, make)


def struct_for(key: Hashable, cls: type) -> Any:
    def make(name: str) -> Any:
        # Warp names a struct after its class, and the class that was passed may serve other keys too.
        namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__}
        fields = inspect.get_annotations(cls, eval_str=True)
        _check_fields(fields)
        return wp.struct(type(name, (cls,), namespace | {"__annotations__": fields}), module=_own_module(cls, name))

    return _once(key, cls.__name__, make)


def argument_struct_for(key: Hashable, fields: Mapping[str, Any]) -> Any:
    def make(name: str) -> Any:
        _check_fields(fields)
        cls = type(name, (), {"__module__": "graphcap", "__annotations__": dict(fields)})
        return wp.struct(cls, module=_own_module(cls, name))

    return _once(key, "Arguments", make)


def function_parts(function: wp.Function) -> tuple[str, Any]:
    """Return a Warp function's name and, unless that name says everything, all the source that Warp compiles for it."""
    if function.key in _names:
        return function.key, None
    overloads = (*getattr(function, "user_overloads", {}).values(), *getattr(function, "user_templates", {}).values())
    # Warp adds an overload for each set of types with which a generic function is called. Those share its source.
    return function.key, tuple(dict.fromkeys(map(_sources_of, (function, *overloads))))


def _sources_of(function: wp.Function) -> tuple[Any, ...]:
    customs = (function.custom_grad_func, function.custom_replay_func)
    snippets = (function.native_snippet, function.adj_native_snippet, function.replay_snippet)
    return function.func, *snippets, *(custom and custom.func for custom in customs)


def as_struct_instance(struct: Any) -> Any:
    """Return ``struct`` itself, or a new instance if it is a struct type."""
    if isinstance(struct, Struct):
        return struct()
    if isinstance(struct, StructInstance):
        return struct
    raise TypeError(f"expected a Warp struct or an instance of one, not {type(struct).__name__}")


def field_names(instance: internals.StructInstance) -> tuple[str, ...]:
    return tuple(instance._cls.vars)


def check_field_value(instance: internals.StructInstance, name: str, value: Any) -> None:
    """Refuse what Warp would take without complaint: ctypes turns any object into a bool."""
    is_truth_value = value is None or isinstance(value, (int, np.bool_, np.integer, wp.bool))
    if not is_truth_value and instance._cls.vars[name].type is wp.bool:
        raise TypeError("that is not a truth value")


def field_type_name(instance: internals.StructInstance, name: str) -> str:
    return str(wp.types.type_repr(instance._cls.vars[name].type))


def _once(key: Hashable, prefix: str, make: Callable[[str], Any]) -> Any:
    definition = _definitions.get(key)
    if definition is not None:
        return definition
    with unlocking(_lock), _lock:
        if key not in _definitions:
            name = stable_name(prefix, key)
            # Distinct keys are spelled alike when they hold two classes of one qualified name.
            while name in _names:
                name = stable_name(prefix, name)
            _definitions[key] = make(name)
            _names.add(name)
        return _definitions[key]


def _own_module(definition: FunctionType | type, name: str) -> wp.Module:
    """Return a module for one definition. Adding to a shared module would unload it, and recompile its kernels."""
    return wp.get_module(f"{definition.__module__}.dynamic.{name}")


def _check_fields(fields: Mapping[str, Any]) -> None:
    for name, field_type in fields.items():
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"struct field {name!r} needs a name that is a Python identifier")
        problem = f"struct field '{name}' needs a concrete Warp type, not {field_type!r}"
        try:
            code = internals.get_type_code(field_type)
        except TypeError:
            raise TypeError(problem) from None
        if "?" in code or field_type is str:
            raise TypeError(problem)


def _define(constructor: Callable[..., Any], func: FunctionType, **arguments: object) -> Any:
    func = _with_private_closure(func)
    source = _source_with_structs_spread(func)
    definition = constructor(func=func, source=source, **arguments)
    if source is not None:
        definition.adj.fun_lineno = func.__code__.co_firstlineno
    definition.__doc__ = func.__doc__
    return definition


def _with_private_closure(func: FunctionType) -> FunctionType:
    """Copy a function and its closure. Warp reads that only as it compiles, when a loop may have rebound variables."""
    cells = tuple(map(_copy_cell, func.__closure__ or ()))
    copy = FunctionType(func.__code__, func.__globals__, func.__name__, func.__defaults__, cells)
    copy.__annotations__ = func.__annotations__
    copy.__kwdefaults__ = func.__kwdefaults__
    copy.__qualname__ = func.__qualname__
    copy.__module__ = func.__module__
    copy.__doc__ = func.__doc__
    return copy


def _copy_cell(cell: CellType) -> CellType:
    try:
        return CellType(cell.cell_contents)
    except ValueError:
        # Not assigned yet, so it must stay shared.
        return cell


def _source_with_structs_spread(func: FunctionType) -> str | None:
    """Return the source with each ``*args`` written out as ``args.a, args.b``, or None if no struct is starred.

    The text is edited because Warp rebuilds the overloads of generic code from it, without any tree transformers.
    """
    parameters = internals.get_full_arg_spec(func).annotations
    if not any(isinstance(annotation, Struct) for annotation in parameters.values()):
        return None
    source, _, tree = internals.extract_function_source(func)
    starred = [node for node in ast.walk(tree) if isinstance(node, ast.Starred)]
    # Columns count bytes, and editing from the end keeps the earlier ones valid.
    text = original = textwrap.dedent(source).encode()
    lines = text.splitlines(keepends=True)
    for node in sorted(starred, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        struct = _type_of(node.value, parameters)
        if isinstance(struct, Struct):
            start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
            end = sum(map(len, lines[: (node.end_lineno or node.lineno) - 1])) + (node.end_col_offset or 0)
            fields = ", ".join(f"{ast.unparse(node.value)}.{field}" for field in struct.vars)
            if not fields:
                end = _past_comma(text, end)
            text = text[:start] + fields.encode() + text[end:]
    return None if text == original else text.decode()


def _past_comma(text: bytes, position: int) -> int:
    rest = text[position:].lstrip()
    return len(text) - len(rest) + 1 if rest.startswith(b",") else position


def _type_of(node: ast.expr, parameters: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return parameters.get(node.id)
    if isinstance(node, ast.Attribute):
        parent = _type_of(node.value, parameters)
        if isinstance(parent, Struct) and node.attr in parent.vars:
            return parent.vars[node.attr].type
    return None


_ALIASES = {float: wp.float32, int: wp.int32, bool: wp.bool}


def warp_key(value: Any) -> tuple[Any, ...] | None:
    """Return a key for a Warp type, device or small value, or None for anything else.

    Warp makes a new object for each ``wp.array(dtype=...)`` and has several classes for one vector type, so
    identity would tell equal types apart.
    """
    if isinstance(value, type):
        value = _ALIASES.get(value, value)
        if hasattr(value, "_wp_generic_type_str_"):
            return (value._wp_generic_type_str_, value._shape_, type_key(value._wp_scalar_type_))
        return ("scalar", value.__name__) if value in internals.scalar_and_bool_types else None
    if isinstance(value, Struct):
        return ("struct", value.native_name)
    if wp.types.is_array(value) and getattr(value, "device", None) is None:
        return (internals.concrete_array_type(value).__name__, type_key(value.dtype), type_key(value.ndim))
    if isinstance(value, ctypes.Array) and hasattr(value, "_wp_generic_type_str_"):
        return (warp_key(type(value)), bytes(value))
    if type(value) in internals.scalar_and_bool_types:
        return (warp_key(type(value)), repr(value.value))
    if isinstance(value, wp.Device):
        return ("device", value.alias)
    return None


def type_key(value: Any) -> Any:
    """Return an annotation's key. What is no Warp type or class, such as Any or a tile, prints as it is written."""
    return warp_key(value) or (value if isinstance(value, type) else repr(value))


def stable_name(prefix: str, key: Hashable) -> str:
    """Return a C identifier that depends on no address and no salted hash."""
    digest = hashlib.blake2b(_spell(key).encode(), digest_size=6).hexdigest()
    return f"{re.sub(r'[^0-9A-Za-z_]', '_', prefix)}_{digest}"


def _spell(key: Hashable) -> str:
    if isinstance(key, tuple):
        return f"({','.join(map(_spell, key))})"
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(_spell, key)))}}}"
    if isinstance(key, type):
        return f"{key.__module__}.{key.__qualname__}"
    if isinstance(key, CodeType):
        # No file or line, so that moving a definition keeps its compiled code.
        return _spell((key.co_code, key.co_names, key.co_varnames, key.co_consts))
    return repr(key)
