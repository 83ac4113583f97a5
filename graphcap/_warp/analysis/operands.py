"""Find the arrays in the packed arguments of a kernel launch."""

import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import warp as wp

from graphcap._ir.footprints import CONSOLE, Footprint, Span
from graphcap._warp import internals
from graphcap._warp.analysis.builtins import is_plain
from graphcap._warp.analysis.proof import kernel_access
from graphcap._warp.internals import Struct

_DIMS = internals.ARRAY_MAX_DIMS
_ARRAY = struct.Struct(f"=QQ{_DIMS}i{_DIMS}iH")
_INDICES = struct.Struct(f"={_DIMS}Q{_DIMS}i")
_INDICES_AT = internals.INDICES_AT
_INDEX_SIZE = ctypes.sizeof(ctypes.c_int32)
_POINTER_SIZE = ctypes.sizeof(ctypes.c_uint64)


@functools.lru_cache(4096)  # a step gives the same few arrays to launch after launch
def _extents(descriptor: bytes, item_size: int) -> tuple[Span | None, Span | None]:
    """Return the bytes from an array's lowest element to its highest, of the values and of the gradient."""
    values, gradient, *layout, ndim = _ARRAY.unpack(descriptor)
    low, high = 0, item_size
    for length, stride in zip(layout[:ndim], layout[_DIMS:], strict=False):
        if length <= 0:
            return None, None
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    of_values = (values + low, values + high) if values else None
    return of_values, (gradient + low, gradient + high) if gradient else None


class _Array(NamedTuple):
    """Locates an array's descriptor in the packed arguments."""

    path: str
    offset: int
    item_size: int
    indexed: bool
    holds_pointers: bool

    def where(self) -> slice:
        return slice(
            self.offset, self.offset + ctypes.sizeof(internals.indexedarray_t if self.indexed else internals.array_t)
        )

    def pointers(self) -> Iterator[int]:
        yield from (self.offset, self.offset + _POINTER_SIZE)
        if self.indexed:
            yield from (self.offset + _INDICES_AT + _POINTER_SIZE * axis for axis in range(_DIMS))

    def indices(self, data: bytes) -> Iterator[tuple[int, Span]]:
        if self.indexed:
            fields = _INDICES.unpack_from(data, self.offset + _INDICES_AT)
            for axis, (address, length) in enumerate(zip(fields[:_DIMS], fields[_DIMS:], strict=True)):
                if address and length > 0:
                    yield axis, (address, address + length * _INDEX_SIZE)


class KernelOperands:
    """Knows the layout of one kernel's packed arguments: bounds, arguments and, in an adjoint launch, adjoints.

    ``sizes`` holds the length in bytes of each. An instance stands for the kernel as it is compiled now: once the
    kernel or a function that it calls is redefined, its footprints are barriers.
    """

    def __init__(self, kernel: wp.Kernel, sizes: Sequence[int], adjoint: bool) -> None:
        self._kernel = kernel
        self._version = kernel.hash
        self._adjoint = adjoint
        self._adjoints_at = sum(sizes[: 1 + len(kernel.adj.args)])
        self._arrays: list[_Array] = []
        self._opaque: str | None = None

        parameters = [(parameter.label, parameter.type) for parameter in kernel.adj.args]
        count = len(parameters)
        if adjoint:
            parameters += [(f"adj_{name}", kind) for name, kind in parameters]
        # Warp packs whatever adjoint arguments it is given, even in a forward launch, which ignores them.
        if len(sizes) - 1 < len(parameters) or len(sizes) - 1 > 2 * count:
            self._opaque = f"has {len(sizes) - 1} packed arguments for {len(parameters)} parameters"
        for (name, kind), offset, size in zip(parameters, accumulate(sizes), sizes[1:], strict=False):
            self._add(name, kind, offset, size)

        self.pointers = tuple(offset for array in self._arrays for offset in array.pointers())
        """Each pointer to values, a gradient or indices takes eight bytes at one of these offsets."""
        self.arrays = tuple(array.where() for array in self._arrays)
        """Each array's whole descriptor lies in one of these slices."""
        ends = [0, *(array.offset + _ARRAY.size for array in self._arrays)]
        fields = (f"{array.offset - end}x{_ARRAY.size}s" for array, end in zip(self._arrays, ends, strict=False))
        self._descriptors = struct.Struct("=" + "".join(fields)).unpack_from
        self._item_sizes = [array.item_size for array in self._arrays]
        self._indexed = [array for array in self._arrays if array.indexed]

    def _add(self, path: str, kind: Any, offset: int, size: int) -> None:
        if isinstance(kind, Struct) and size == ctypes.sizeof(kind.ctype):
            for name, member in kind.vars.items():
                place = getattr(kind.ctype, name)
                self._add(f"{path}.{name}", member.type, offset + place.offset, place.size)
        elif wp.types.is_array(kind):
            # The adjoint of an indexed array is an ordinary one, so the size decides which descriptor this is.
            ordinary = internals.concrete_array_type(kind) in (wp.array, wp.indexedarray)
            indexed = size == ctypes.sizeof(internals.indexedarray_t)
            if ordinary and (indexed or size == ctypes.sizeof(internals.array_t)):
                item_size = wp.types.type_size_in_bytes(kind.dtype)
                self._arrays.append(_Array(path, offset, item_size, indexed, not is_plain(kind.dtype)))
            else:
                self._opaque = f"{path} is a {internals.concrete_array_type(kind).__name__}"
        elif isinstance(kind, Struct) or not is_plain(kind):
            self._opaque = f"{path} is a {wp.types.type_repr(kind)}, whose memory cannot be seen"

    def _extents(self, data: bytes) -> Iterator[tuple[Span | None, Span | None]]:
        return map(_extents, self._descriptors(data), self._item_sizes)

    def memory(self, data: bytes) -> list[Span]:
        """List the same bytes as ``spans`` does, but without their paths, which is several times quicker."""
        indices = [span for array in self._indexed for _, span in array.indices(data)]
        return [*filter(None, chain.from_iterable(self._extents(data))), *indices]

    def spans(self, data: bytes) -> list[tuple[str, Span]]:
        """List the path and bytes of each array that is not empty. ``.grad`` and ``.indices[axis]`` count as arrays."""
        found = []
        for array, (values, gradient) in zip(self._arrays, self._extents(data), strict=True):
            if values:
                found.append((array.path, values))
            if gradient:
                found.append((f"{array.path}.grad", gradient))
            if array.indexed:
                found.extend((f"{array.path}.indices[{axis}]", span) for axis, span in array.indices(data))
        return found

    def footprint(self, data: bytes) -> Footprint:
        """Return what a launch with these arguments may read and write."""
        access = kernel_access(self._kernel)
        writes_all = self._opaque or access.writes_all
        if self._kernel.hash != self._version:
            writes_all = "was redefined after its launch was recorded"
        if self._adjoint:
            # The adjoint of a query by id adds to gradients that cannot be seen.
            writes_all = writes_all or access.custom_adjoint or access.reads_all

        reads: list[Span] = []
        writes: list[Span] = [CONSOLE] if access.prints else []
        for array, (values, gradient) in zip(self._arrays, self._extents(data), strict=True):
            anything = writes_all is not None or array.path in access.gradients or array.offset >= self._adjoints_at
            written = anything or array.path in access.writes
            if not written and not self._adjoint and array.path not in access.reads:
                continue
            if values:
                (writes if written else reads).append(values)
                if array.holds_pointers:
                    writes_all = writes_all or f"the elements of {array.path} hold arrays or handles"
            if gradient and (anything or self._adjoint):
                writes.append(gradient)
            if array.indexed:
                (writes if anything else reads).extend(span for _, span in array.indices(data))
        return Footprint(tuple(reads), tuple(writes), access.reads_all, writes_all)
