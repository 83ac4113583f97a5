"""Kernels, functions and structs that are defined inside a step, yet are the same objects on every call.

Stages trace this module as they do the user's code, and so guard whatever it reads. Where nothing has to be made,
it must therefore stay plain Python: reads and look-ups, with no lock, counter or write. See docs/concepts/memory.md.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from enum import Enum
from types import CellType, FunctionType, ModuleType
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import warp as wp

from graphcap._warp import codegen_cache
from graphcap._warp.codegen_cache import type_key, warp_key
from graphcap.errors import GraphcapWarning

__all__ = [
    "argument_struct",
    "cached_arg_value",
    "dynamic_func",
    "dynamic_kernel",
    "dynamic_struct",
    "populate_argument_struct",
    "setup_dynamic_attributes",
]

_Value_co = TypeVar("_Value_co", covariant=True)

# Keys stop here, so that objects which refer to each other have one.
_MAX_DEPTH = 12

_shared_attributes: dict[Any, dict[str, Any]] = {}


def dynamic_kernel(
    suffix: Any, kernel_options: Mapping[str, Any] | None = None, allow_overloads: bool = False
) -> Callable[[Callable[..., Any]], wp.Kernel]:
    """Define a kernel as ``@wp.kernel`` does, but get the same kernel back whenever its definition is the same.

    A ``@wp.kernel`` inside a function is a new kernel on every call. This one is made once for each code, closure,
    suffix and set of options, and has the same name in every process, so that Warp's disk cache finds it.

    Args:
        suffix: A value that tells the variants of one definition apart: a number, string, enum, class, function or
            Warp type, or a container or dataclass of those. Put in it any changing global or property that the
            kernel reads.
        kernel_options: Warp's kernel and module options, on top of those of the defining module.
        allow_overloads: Whether different annotations also make a different kernel.

    Raises:
        TypeError: The suffix holds an object that has only an identity, and no value.

    Examples:
        >>> import warp as wp
        >>> from graphcap.dynamic import dynamic_kernel
        >>> def scaling(factor):
        ...     @dynamic_kernel(suffix=factor)
        ...     def scale(x: wp.array(dtype=float)):
        ...         x[wp.tid()] *= factor
        ...     return scale
        >>> scaling(3.0) is scaling(3.0), scaling(3.0) is scaling(4.0)
        (True, False)
        >>> x = wp.ones(2)
        >>> wp.launch(scaling(3.0), dim=2, inputs=[x])
        >>> x.numpy().tolist()
        [3.0, 3.0]
    """
    options = {} if kernel_options is None else kernel_options
    if not isinstance(options, dict) and not isinstance(options, Mapping):
        raise TypeError(f"kernel_options must be a dict or None, not {type(options).__name__}")
    variant = ("kernel", _key(suffix, "suffix"), _key(dict(options), "kernel_options"))

    def decorate(func: Any) -> wp.Kernel:
        return codegen_cache.kernel_for((variant, _definition_key(func, allow_overloads)), func, options)

    return decorate


def dynamic_func(suffix: Any, allow_overloads: bool = False) -> Callable[[Callable[..., Any]], wp.Function]:
    """Define a function as ``@wp.func`` does, but get the same one back for the same code, closure and suffix.

    Args:
        suffix: A value that tells the variants of one definition apart, as for ``dynamic_kernel``.
        allow_overloads: Whether different annotations also make a different function.

    Examples:
        >>> from graphcap.dynamic import dynamic_func
        >>> def spring(stiffness):
        ...     @dynamic_func(suffix=stiffness)
        ...     def force(stretch: float):
        ...         return -stiffness * stretch
        ...     return force
        >>> spring(2.0) is spring(2.0), spring(2.0) is spring(5.0)
        (True, False)
    """
    variant = ("func", _key(suffix, "suffix"))

    def decorate(func: Any) -> wp.Function:
        return codegen_cache.function_for((variant, _definition_key(func, allow_overloads)), func)

    return decorate


def dynamic_struct(suffix: Any) -> Callable[[type], Any]:
    """Define a struct as ``@wp.struct`` does, but get the same one back for the same name, fields and suffix.

    Args:
        suffix: A value that tells the variants of one definition apart, as for ``dynamic_kernel``.

    Examples:
        >>> import warp as wp
        >>> from graphcap.dynamic import dynamic_struct
        >>> def particle(scalar):
        ...     @dynamic_struct(suffix=scalar)
        ...     class Particle:
        ...         mass: scalar
        ...     return Particle
        >>> particle(wp.float32) is particle(wp.float32), particle(wp.float32) is particle(wp.float64)
        (True, False)
    """
    variant = ("struct", _key(suffix, "suffix"))

    def decorate(cls: type) -> Any:
        if not isinstance(cls, type):
            raise TypeError(f"@dynamic_struct(suffix) goes on a plain class, not on {type(cls).__name__}")
        key = (variant, cls.__module__, cls.__qualname__, _annotations_key(cls.__annotations__))
        return codegen_cache.struct_for(key, cls)

    return decorate


def argument_struct(types: Mapping[str, Any]) -> Any:
    """Return the struct type with these fields, which is the same type on every call.

    A dynamic kernel or function that takes one as ``args`` can spread it in a call: ``f(x, *args)``.

    Args:
        types: The name and the Warp type of each field, in order.

    Examples:
        >>> import warp as wp
        >>> from graphcap.dynamic import argument_struct, dynamic_kernel, populate_argument_struct
        >>> Limits = argument_struct({"low": float, "high": float})
        >>> @dynamic_kernel(suffix="limits")
        ... def limit(x: wp.array(dtype=float), limits: Limits):
        ...     x[wp.tid()] = wp.clamp(x[wp.tid()], *limits)
        >>> x = wp.array([-1.0, 9.0], dtype=float)
        >>> wp.launch(limit, dim=2, inputs=[x, populate_argument_struct(Limits, {"low": 0.0, "high": 5.0})])
        >>> x.numpy().tolist()
        [0.0, 5.0]
    """
    if not isinstance(types, dict) and not isinstance(types, Mapping):
        raise TypeError(f"argument_struct needs a dict of field names and types, not {type(types).__name__}")
    return codegen_cache.argument_struct_for(("arguments", _annotations_key(types)), types)


def populate_argument_struct(struct: Any, values: Mapping[str, Any] | None) -> Any:
    """Set the fields of a struct from a mapping, and check their names and types.

    Args:
        struct: A struct instance, or a struct type of which to make a new instance.
        values: The value of each field. One that is left out keeps its value, with a ``GraphcapWarning``.

    Returns:
        The instance.

    Raises:
        ValueError: The struct has no field of a given name.
        TypeError: A value does not fit its field.

    Examples:
        >>> from graphcap.dynamic import argument_struct, populate_argument_struct
        >>> Limits = argument_struct({"low": float, "high": float})
        >>> populate_argument_struct(Limits, {"low": 0.0, "high": 5.0}).high
        5.0
    """
    instance = codegen_cache.as_struct_instance(struct)
    fields = codegen_cache.field_names(instance)
    values = {} if values is None else values
    for name in values:
        if name not in fields:
            raise ValueError(f"the struct has no field {name!r}; its fields are {list(fields)}")
    for name, value in values.items():
        try:
            codegen_cache.check_field_value(instance, name, value)
            setattr(instance, name, value)
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            expected = codegen_cache.field_type_name(instance, name)
            raise TypeError(f"field '{name}' is a {expected}, but got {type(value).__name__}: {error}") from error
    if len(values) < len(fields):
        missing = [name for name in fields if name not in values]
        message = f"no value was given for the fields {missing}; they keep the one they have, zero in a new struct"
        warnings.warn(message, GraphcapWarning, stacklevel=2)
    return instance


class _CachedMethod(Protocol[_Value_co]):
    def __call__(self, *args: Any, **kwargs: Any) -> _Value_co: ...

    def invalidate(self, obj: Any, device: wp.DeviceLike = None) -> None: ...


def cached_arg_value(method: Callable[[Any, wp.Device], _Value_co]) -> _CachedMethod[_Value_co]:
    """Cache a method's result on its object, once for each device. This suits a struct that kernels are given.

    Args:
        method: A method that takes ``self`` and a ``wp.Device``.

    Returns:
        A method whose device is optional, and defaults to Warp's current one. Its ``invalidate(obj, device=None)``
            forgets the result for one device, or for all.

    Examples:
        >>> import warp as wp
        >>> from graphcap.dynamic import cached_arg_value
        >>> class Grid:
        ...     @cached_arg_value
        ...     def weights(self, device):
        ...         return wp.ones(4, device=device)
        >>> grid = Grid()
        >>> first = grid.weights()
        >>> grid.weights() is first
        True
        >>> grid.weights.invalidate(grid)
        >>> grid.weights() is first
        False
    """
    # Qualified, so that an override and the method it extends do not share results.
    attribute = f"_cached_{method.__module__}_{method.__qualname__}".replace(".", "_")

    # The dict is replaced and never changed: a copy of the object shares it.
    def store(obj: Any, values: dict[str, Any]) -> None:
        try:
            setattr(obj, attribute, values)
        except AttributeError as error:
            raise TypeError(
                f"@cached_arg_value keeps the result of {method.__name__} on the object, "
                f"but {type(obj).__name__} takes no new attributes"
            ) from error

    def cached(obj: Any, device: wp.DeviceLike = None) -> Any:
        device = wp.get_device(device)
        values = getattr(obj, attribute, None)
        if values is not None and device.alias in values:
            return values[device.alias]
        value = method(obj, device)
        # Read again, since the method may have asked for another device's value.
        store(obj, {**getattr(obj, attribute, {}), device.alias: value})
        return value

    def invalidate(obj: Any, device: wp.DeviceLike = None) -> None:
        values = getattr(obj, attribute, {})
        stale = values if device is None else (wp.get_device(device).alias,)
        kept = {alias: value for alias, value in values.items() if alias not in stale}
        if len(kept) < len(values):
            store(obj, kept)

    functools.update_wrapper(cached, method)
    vars(cached)["invalidate"] = invalidate
    return cast("_CachedMethod[_Value_co]", cached)


def setup_dynamic_attributes(obj: Any, constructors: Mapping[str, Callable[[Any], Any]], key: Any) -> None:
    """Give an object attributes, such as generated kernels, that are made once for all objects of its class and key.

    Args:
        obj: The object whose attributes are set.
        constructors: For each attribute, a function that makes it from ``obj``. They run in order, so each may read
            the attributes before it.
        key: A value, like a suffix of ``dynamic_kernel``, that covers all that the constructors depend on.

    Examples:
        >>> from graphcap.dynamic import setup_dynamic_attributes
        >>> class Basis:
        ...     def __init__(self, degree):
        ...         self.degree = degree
        ...         setup_dynamic_attributes(self, {"nodes": lambda basis: list(range(basis.degree + 1))}, key=degree)
        >>> Basis(2).nodes is Basis(2).nodes, Basis(3).nodes
        (True, [0, 1, 2, 3])
    """
    makers = tuple([(name, getattr(make, "__code__", None)) for name, make in constructors.items()])
    group = (type(obj), _key(key, "key"), makers)
    shared = _shared_attributes.get(group)
    if shared is None:
        made = {}
        for name, make in constructors.items():
            made[name] = make(obj)
            setattr(obj, name, made[name])
        # Of two threads that got here together, both take the first one's values.
        shared = _shared_attributes.setdefault(group, made)
    for name, value in shared.items():
        if not hasattr(obj, name) or getattr(obj, name) is not value:
            setattr(obj, name, value)


def _definition_key(func: Any, with_signature: bool) -> Any:
    if not isinstance(func, FunctionType):
        raise TypeError(
            f"expected a plain Python function, not {type(func).__name__}; "
            "the dynamic decorators replace @wp.kernel and @wp.func, and are called with a suffix"
        )
    return (_function_key(func, 0), _annotations_key(func.__annotations__) if with_signature else None)


def _annotations_key(annotations: Mapping[str, Any]) -> Any:
    return tuple([(name, type_key(annotation)) for name, annotation in annotations.items()])


def _function_key(func: FunctionType, depth: int) -> Any:
    """Return a key for the code, and for the constants that Warp would compile into it from closure and defaults."""
    code = func.__code__
    closure = tuple([_key(_contents(cell), None, code.co_names, depth + 1) for cell in func.__closure__ or ()])
    return (func.__module__, func.__qualname__, code, closure, _key(func.__defaults__, None, (), depth + 1))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _key(value: Any, role: str | None, names: tuple[str, ...] = (), depth: int = 0) -> Any:
    """Return a hashable key for ``value``, made of plain values, code and classes only.

    ``role`` names an argument that must be a value throughout. Without one, ``value`` comes from a closure, where
    any object may turn up; of such an object only the attributes in ``names``, which the code mentions, count.
    """
    kind = type(value)
    # The type is part of the key because 1, 1.0 and True are equal, but do not generate the same code.
    if value is None or kind is str or kind is int or kind is bool or kind is bytes:
        return (kind, value)
    if kind is float or kind is complex or kind is range:
        return (kind, repr(value))
    if depth > _MAX_DEPTH:
        if role is not None:
            raise ValueError(f"{role} contains itself, or is nested more than {_MAX_DEPTH} deep")
        return None
    depth += 1
    if isinstance(value, (tuple, list)):
        return (kind, tuple([_key(item, role, names, depth) for item in value]))
    if isinstance(value, (set, frozenset)):
        return (frozenset, frozenset([_key(item, role, names, depth) for item in value]))
    if isinstance(value, dict):
        return (dict, frozenset([_key(item, role, names, depth) for item in value.items()]))
    if (key := warp_key(value)) is not None:
        return key
    if isinstance(value, Enum):
        return (kind, value.name, _key(value.value, None, (), depth))
    if isinstance(value, (np.generic, np.dtype)):
        return (kind, str(value))
    if isinstance(value, wp.Function):
        name, func = codegen_cache.function_parts(value)
        return (name, _key(func, None, (), depth))
    if isinstance(value, FunctionType):
        return _function_key(value, depth)
    if isinstance(value, ModuleType):
        return (ModuleType, value.__name__)
    if role is None:
        return _mentioned_attributes_key(value, names, depth)
    return value if isinstance(value, type) else _value_object_key(value, role, depth)


def _mentioned_attributes_key(value: Any, names: tuple[str, ...], depth: int) -> Any:
    # Not getattr: a property could run the very factory that is being keyed.
    attributes = getattr(value, "__dict__", {})
    slots = getattr(type(value), "__slots__", ())
    found = [(name, attributes[name]) for name in names if name in attributes]
    found = found + [(name, getattr(value, name, None)) for name in names if name in slots]
    # The class's name stands for its methods and properties, but not for its constants, inherited ones included.
    owner = value if isinstance(value, type) else type(value)
    inherited = [(name, vars(base)[name]) for base in owner.__mro__[:-1] for name in names if name in vars(base)]
    found = found + [(name, item) for name, item in inherited if not hasattr(type(item), "__get__")]
    # Larger steps, because objects branch and refer back to each other.
    return (owner.__qualname__, tuple([(name, _key(item, None, names, depth + 2)) for name, item in found]))


def _value_object_key(value: Any, role: str, depth: int) -> Any:
    kind: Any = type(value)
    fields = getattr(kind, "__dataclass_fields__", None)
    if fields is None and kind.__eq__ is not object.__eq__:
        fields = getattr(value, "__dict__", None) or None
    if fields is None:
        raise TypeError(
            f"{role} holds a {kind.__qualname__}, which has no value that another process would recognise; "
            "use strings, numbers, enums, Warp types, or tuples and dataclasses of them"
        )
    return (kind, tuple([(name, _key(getattr(value, name), role, (), depth)) for name in sorted(fields)]))
