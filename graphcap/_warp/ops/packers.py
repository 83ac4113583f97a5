"""Generated functions that check and pack a launch's arguments, several times faster than Warp does."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import warp as wp

from graphcap._ir.listener import active
from graphcap._ir.ops import Op
from graphcap._warp import internals, warp_types
from graphcap._warp.ops.kernels import Kernel

_MOST_BOUNDS = 64

_SCALAR_CODES = {wp.float32: "f", wp.float64: "d", wp.int32: "i", wp.uint32: "I", wp.int64: "q", wp.uint64: "Q"}

_SCALAR_PACKERS = {kind: struct.Struct("<" + code).pack for kind, code in _SCALAR_CODES.items()}


Field = tuple[Any, int]
"""A field is the type and the offset of a number in a struct."""


class UnusualArguments(Exception):
    """A packer does not cover these arguments, so Warp must look at them."""


def is_foreign_array(kind: Any, value: object) -> bool:
    """Return whether an array argument is memory, such as NumPy's, that its owner may touch or free unobserved."""
    if value is None or type(value) is wp.array or not wp.types.is_array(kind):
        return False
    package = type(value).__module__.partition(".")[0]
    return not wp.types.is_array(value) and package not in ("warp", "torch", "graphcap")


@functools.cache
def _converter(kind: Any) -> Callable[[Any], bytes]:
    """Return a packer that converts as Warp and C do: an integer wraps around, and too large a float is infinite."""
    pack = _SCALAR_PACKERS[kind]

    def convert(value: Any) -> bytes:
        try:
            return pack(value)
        except (struct.error, OverflowError):
            return bytes(kind._type_(value))

    return convert


def value_parameter(
    primitive: Kernel, index: int, given: type, field: Field | None
) -> tuple[slice, Any, Callable[[Any], bytes]] | None:
    """Say how to put a value of type ``given`` into a launch's parameter, or into a field of that parameter.

    The result is the slice of the op's data, the Warp type, and a function that packs the value. It is None if the
    parameter cannot take a variable.
    """
    parameter = primitive.kernel.adj.args[index]
    kind, start = parameter.type, primitive.offsets[index + 1]
    where = slice(start, start + ctypes.sizeof(primitive.types[index + 1]))
    if field is not None:
        kind, start = field[0], start + field[1]
        if primitive.adjoint or kind not in _SCALAR_CODES:
            return None
        return slice(start, start + ctypes.sizeof(kind._type_)), kind, _converter(kind)
    if primitive.adjoint or not (kind is wp.bool or wp.types.type_is_value(kind)):
        return None
    if kind in _SCALAR_CODES and given in (int, float):
        return where, kind, _converter(kind)
    pack = functools.partial(internals.pack_arg, primitive.kernel, kind, parameter.label)
    return where, kind, lambda value: bytes(pack(value, primitive.device, False))


def make_packer(primitive: Kernel, lists: Sequence[Sequence[Any]]) -> Callable[..., Op] | None:
    """Generate a function of ``dim`` and the four argument lists, which checks and packs them like ``wp.launch``."""
    if primitive.cluster_dim > 1 or wp.config.launch_array_access_mode != wp.config.LaunchArrayAccessMode.RELAXED:
        return None
    kernel = primitive.kernel
    bounds: dict[Any, bytes] = {}
    parameters = list(kernel.adj.args) * (2 if primitive.adjoint else 1)
    sample = [value for values in lists for value in values]
    if len(sample) != len(parameters):
        return None
    lengths = tuple(map(len, lists))
    variant = (lengths, kernel.generic_parent and tuple(map(type, sample)))
    if variant in primitive.packers:
        return primitive.packers[variant]

    def new_bounds(dim: Hashable) -> bytes:
        made = internals.build_kernel_launch_bounds(dim, kernel, primitive.block_dim)
        if not 0 < made.size < 2**31:
            raise UnusualArguments
        if len(bounds) >= _MOST_BOUNDS:
            bounds.clear()
        bounds[dim] = bytes(made)
        return bytes(made)

    def general(index: int, value: object) -> Any:
        parameter = parameters[index]
        if is_foreign_array(parameter.type, value):
            raise UnusualArguments
        if wp.types.is_array(parameter.type) and not isinstance(value, wp.array) and active.listener is not None:
            active.listener.hold(value)
        return internals.pack_arg(
            kernel, parameter.type, parameter.label, value, primitive.device, index >= len(kernel.adj.args)
        )

    seen, unchanged = warp_types.module_watch(kernel.module, primitive.block_dim)
    scope: dict[str, Any] = {"primitive": primitive, "bounds": bounds, "new_bounds": new_bounds, "general": general}
    scope |= {"module": kernel.module, "seen": seen, "unchanged": unchanged}
    scope |= {"array": wp.array, "Op": Op, "UnusualArguments": UnusualArguments, "new": tuple.__new__, "join": b"".join}
    parts, refusals = [], ["(module.hashers is not seen[0] and not unchanged())"]
    for index, (parameter, value) in enumerate(zip(parameters, sample, strict=True)):
        parts.append(_packing(index, parameter.type, scope))
        if kernel.generic_parent is not None:  # another type would select another overload
            scope[f"sample{index}"] = type(value)
            refusals.append(f"type(a{index}) is not sample{index}")
    names = iter(f"a{index}" for index in range(len(parts)))
    unpacking = [
        f"[{', '.join(itertools.islice(names, length))}] = list{i}" for i, length in enumerate(lengths) if length
    ]
    refusals += [f"list{i}" for i, length in enumerate(lengths) if not length]
    exec(
        f"def pack(dim, list0, list1, list2, list3):\n"
        f"    {'; '.join(unpacking) or 'pass'}\n"
        f"    if {' or '.join(refusals)}: raise UnusualArguments\n"
        f"    if type(dim) is list: dim = tuple(dim)\n"
        f"    data = join((bounds.get(dim) or new_bounds(dim), {', '.join(parts)}))\n"
        f"    return new(Op, (primitive, data, (), None, ()))",
        scope,
    )
    primitive.packers[variant] = scope.pop("pack")
    return primitive.packers[variant]


def _packing(index: int, kind: Any, scope: dict[str, Any]) -> str:
    """Return an expression that packs one argument of the usual type directly, and any other through Warp."""
    value, otherwise = f"a{index}", f"general({index}, a{index})"
    if wp.types.is_array(kind):
        if not internals.matches_array_class(kind, wp.array) or not isinstance(kind.ndim, int):
            return otherwise
        scope[f"dtype{index}"], scope[f"null{index}"] = kind.dtype, bytes(kind.__ctype__())
        usual = f"type({value}) is array and {value}.dtype is dtype{index} and {value}.ndim == {kind.ndim}"
        return f"({value}.ctype or {value}.__ctype__()) if {usual} else null{index} if {value} is None else {otherwise}"
    if kind in _SCALAR_PACKERS:
        scope[f"pack{index}"] = _SCALAR_PACKERS[kind]
        return f"pack{index}({value}) if type({value}) is float or type({value}) is int else {otherwise}"
    if isinstance(kind, type) and issubclass(kind, ctypes.Array):
        scope[f"type{index}"] = kind
        return f"{value} if type({value}) is type{index} else {otherwise}"
    return otherwise


PACKING_ERRORS = (KeyError, UnusualArguments, TypeError, ValueError, RuntimeError, OverflowError, struct.error)
"""After one of these errors the launch goes through Warp, which either takes it or raises its own error."""
