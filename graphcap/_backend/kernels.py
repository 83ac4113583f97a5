"""Kernel launches as ops: the slow way through Warp's own checks, and a generated fast way."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import warp as wp
import warp._src.context as context
import warp._src.types as warp_types

from graphcap._backend.footprint import Footprint, Span
from graphcap._backend.listener import slot
from graphcap._backend.operands import KernelOperands
from graphcap._backend.ops import Op, Site
from graphcap._backend.runtime import check, core, internal

_pack_arg = internal(context, "pack_arg")
_launch_bounds = internal(context, "_build_kernel_launch_bounds")
_MOST_BOUNDS = 64
_SCALAR_CODES = {wp.float32: "f", wp.float64: "d", wp.int32: "i", wp.uint32: "I", wp.int64: "q", wp.uint64: "Q"}
_SCALAR_PACKERS = {kind: struct.Struct("<" + code).pack for kind, code in _SCALAR_CODES.items()}


class Unusual(Exception):
    """The fast way does not cover these arguments, so Warp must look at them."""


def _name_of(function: Any) -> str:
    """Factories tend to call every kernel that they make ``kernel``, so such a one goes by its factory's name."""
    *makers, _ = function.__qualname__.split(".<locals>.")
    return str(makers[-1] if makers and function.__name__.strip("_") == "kernel" else function.__name__)


class Kernel(Site):
    """``data``: the launch bounds and each argument, as the kernel receives them, back to back."""

    def __init__(self, command: Any) -> None:
        super().__init__(command.device)
        hooks = command.hooks
        self.kernel = command.kernel
        self.adjoint = command.adjoint
        self.name = _name_of(self.kernel.func) + (" (backward)" if self.adjoint else "")
        self.module_exec = command.module_exec  # keeps the compiled code loaded
        self.function = hooks.backward if self.adjoint else hooks.forward
        self.shared_bytes = hooks.backward_smem_bytes if self.adjoint else hooks.forward_smem_bytes
        self.block_dim, self.max_blocks = command.block_dim, command.max_blocks
        self.cluster_dim, self.grid_stride = hooks.cluster_dim, bool(command.grid_stride)
        self.types = [type(param) for param in command.params]
        sizes = [ctypes.sizeof(kind) for kind in self.types]
        self.offsets = [0, *itertools.accumulate(sizes[:-1])]
        self.bounds_size = sizes[0]
        self._size_at = self.types[0].size.offset
        self._sizes = sizes
        self.packers: dict[Any, Callable[..., Op]] = {}

    @functools.cached_property
    def operands(self) -> KernelOperands:
        return KernelOperands(self.kernel, self._sizes, self.adjoint)

    def threads(self, data: bytes) -> int:
        return int.from_bytes(data[self._size_at : self._size_at + 8], "little")

    def grid(self, data: bytes) -> tuple[int, int, int]:
        """The grid that Warp's own launch would use."""
        blocks = -(-self.threads(data) // self.block_dim)
        if self.grid_stride:
            most = self.max_blocks if self.max_blocks > 0 else 2**31 - 1
            return (blocks if blocks <= most else most - most % self.cluster_dim), 1, 1
        widest = 2**24 // self.block_dim
        x = min(blocks, max(widest - widest % self.cluster_dim, self.cluster_dim))
        rows = -(-blocks // x)
        y = min(rows, 65535)
        return x, y, -(-rows // y)

    def pointers(self, buffer: Any) -> Any:
        """CUDA's view of ``data`` held in a ctypes buffer: one pointer for each parameter."""
        base = ctypes.addressof(buffer)
        return (ctypes.c_void_p * len(self.offsets))(*[base + offset for offset in self.offsets])

    def cpu_arguments(self, data: bytes) -> list[Any]:
        """The bounds, and the one or two structs that a CPU kernel takes."""
        params = [kind.from_buffer_copy(data, offset) for kind, offset in zip(self.types, self.offsets, strict=True)]
        structs = context._build_cpu_args_structs(self.kernel, None, params, self.adjoint)
        return [params[0], *(entry for entry in structs if entry is not None)]

    def issue(self, op: Op, stream: int | None) -> None:
        if self.device.is_cpu:
            self.function(*map(ctypes.byref, self.cpu_arguments(op.data)))
            return
        buffer = ctypes.create_string_buffer(op.data)
        failure = core().wp_cuda_launch_kernel(
            *(self.device.context, self.function, self.threads(op.data), self.max_blocks, self.block_dim),
            *(self.grid_stride, self.cluster_dim, self.shared_bytes, self.pointers(buffer), stream, None),
        )
        check(not failure, f"launching {self.name}")

    def footprint(self, op: Op) -> Footprint:
        return self.operands.footprint(op.data)

    def spans(self, op: Op) -> Sequence[Span]:
        return [span for _, span in self.operands.spans(op.data)]


def site_key(command: Any) -> tuple[Any, ...]:
    return command.hooks, command.block_dim, command.max_blocks, command.adjoint, len(command.params)


def packed(command: Any) -> bytes:
    return b"".join(command.params)


def is_plain(command: Any) -> bool:
    """False for a launch that Warp expands into several, such as a deterministic one."""
    return type(command) is wp.Launch and not (command.device.is_cpu and command.block_dim > 1)


def is_foreign_array(kind: Any, value: Any) -> bool:
    """Whether an array argument is memory, such as NumPy's, that its owner may touch or free without being heard."""
    if value is None or type(value) is wp.array or not warp_types.is_array(kind):
        return False
    return not warp_types.is_array(value) and type(value).__module__.partition(".")[0] not in (
        "warp",
        "torch",
        "graphcap",
    )


def has_foreign_array(command: Any) -> bool:
    return any(map(is_foreign_array, (arg.type for arg in command.kernel.adj.args), command.fwd_args or ()))


def module_watch(module: Any, block_dim: int) -> tuple[list[Any], Callable[[], bool]]:
    """Tell cheaply whether a module's kernels still are what they are now.

    Warp replaces ``module.hashers`` on any edit. While it is the list's item nothing changed; else ask the function.
    """
    digest = module.get_module_hash(block_dim)
    seen = [module.hashers]

    def unchanged() -> bool:
        if module.get_module_hash(block_dim) != digest:
            return False
        seen[0] = module.hashers
        return True

    return seen, unchanged


def value_parameter(site: Kernel, index: int, given: type) -> tuple[slice, Any, Callable[[Any], bytes]] | None:
    """For a scalar, vector or matrix parameter: its place in the op's data, its type, and how to pack a ``given``."""
    parameter = site.kernel.adj.args[index]
    kind, start = parameter.type, site.offsets[index + 1]
    where = slice(start, start + ctypes.sizeof(site.types[index + 1]))
    if site.adjoint or not (kind is wp.bool or warp_types.type_is_value(kind)):
        return None
    if kind in _SCALAR_PACKERS and given in (int, float):
        return where, kind, _SCALAR_PACKERS[kind]
    return where, kind, lambda value: bytes(_pack_arg(site.kernel, kind, parameter.label, value, site.device, False))


def make_packer(site: Kernel, lists: Sequence[Sequence[Any]]) -> Callable[..., Op] | None:
    """A function of ``dim`` and the four argument lists, which checks and packs them as ``wp.launch`` would."""
    if site.cluster_dim > 1 or wp.config.launch_array_access_mode != wp.config.LaunchArrayAccessMode.RELAXED:
        return None
    kernel = site.kernel
    bounds: dict[Any, bytes] = {}
    parameters = list(kernel.adj.args) * (2 if site.adjoint else 1)
    sample = [value for values in lists for value in values]
    if len(sample) != len(parameters):
        return None
    lengths = tuple(map(len, lists))
    variant = (lengths, kernel.generic_parent and tuple(map(type, sample)))
    if variant in site.packers:
        return site.packers[variant]

    def new_bounds(dim: Any) -> bytes:
        made = _launch_bounds(dim, kernel, site.block_dim)
        if not 0 < made.size < 2**31:
            raise Unusual
        if len(bounds) >= _MOST_BOUNDS:
            bounds.clear()
        bounds[dim] = bytes(made)
        return bytes(made)

    def general(index: int, value: Any) -> Any:
        parameter = parameters[index]
        if is_foreign_array(parameter.type, value):
            raise Unusual
        if warp_types.is_array(parameter.type) and not isinstance(value, wp.array):
            slot.listener.hold(value)
        return _pack_arg(kernel, parameter.type, parameter.label, value, site.device, index >= len(kernel.adj.args))

    seen, unchanged = module_watch(kernel.module, site.block_dim)
    scope = {"site": site, "bounds": bounds, "new_bounds": new_bounds, "general": general, "module": kernel.module}
    scope |= {"seen": seen, "unchanged": unchanged, "array": wp.array, "Op": Op, "Unusual": Unusual}
    scope |= {"new": tuple.__new__, "join": b"".join}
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
        f"    if {' or '.join(refusals)}: raise Unusual\n"
        f"    if type(dim) is list: dim = tuple(dim)\n"
        f"    return new(Op, (site, join((bounds.get(dim) or new_bounds(dim), {', '.join(parts)})), (), '', ()))",
        scope,
    )
    site.packers[variant] = scope.pop("pack")
    return site.packers[variant]


def _packing(index: int, kind: Any, scope: dict[str, Any]) -> str:
    """Source that packs one argument of the usual type directly, and any other through Warp."""
    value, otherwise = f"a{index}", f"general({index}, a{index})"
    if warp_types.is_array(kind):
        if not warp_types.matches_array_class(kind, wp.array) or not isinstance(kind.ndim, int):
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


PACKING_ERRORS = (KeyError, Unusual, TypeError, ValueError, RuntimeError, OverflowError, struct.error)
"""After one of these the launch goes through Warp, which either takes it or raises its own error."""
