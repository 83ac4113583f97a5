"""Every primitive but the kernel launch: fills, copies, conditionals, native calls and ready-made graphs."""

import ctypes
import re
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, SupportsInt, cast

import warp as wp

from graphcap._ir.footprints import Footprint, Span
from graphcap._ir.ops import Op, Primitive, bound, issue_all
from graphcap._ir.statements import Blocks
from graphcap._warp.blocks import CURRENT_STREAM
from graphcap._warp.natives import NativeRole, role_of
from graphcap._warp.runtime import check, core, current_stream, handle_of, read_int32

_LOWEST_ADDRESS = 1 << 20

_primitives: dict[tuple[object, ...], Primitive] = {}


def primitive_of(kind: Callable[..., Primitive], device: wp.Device, *details: object) -> Primitive:
    """Return the one primitive of this kind on this device. Ops match only if their primitives are the same object."""
    key = (kind, device.alias, details)
    return _primitives.get(key) or _primitives.setdefault(key, kind(device, *details))


def issue_with(ops: Sequence[Op], values: Sequence[bytes] | None) -> None:
    """Run ops one by one on Warp's current stream, with these values for their variables."""
    ops = ops if values is None else [bound(op, values) for op in ops]
    issue_all(ops, handle_of(current_stream(ops[0].primitive.device)))


class Fill(Primitive):
    """Fills memory. ``data`` holds the address, the size in bytes, and the pattern that repeats over them."""

    name = "fill"

    def issue(self, op: Op, stream: int | None) -> None:
        address, size, pattern = op.data
        if self.device.is_cpu:
            core().wp_memtile_host(address, pattern, len(pattern), size // len(pattern))
        elif len(pattern) == 1:
            check(core().wp_memset_device(self.device.context, address, pattern[0], size, stream), "fill")
        else:
            core().wp_memtile_device(self.device.context, address, pattern, len(pattern), size // len(pattern))

    def footprint(self, op: Op) -> Footprint:
        address, size, _ = op.data
        return Footprint(writes=((address, address + size),))

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        address, size, pattern = op.data
        return op._replace(data=(move(address), size, pattern))


class WideFill(Fill):
    """Fills with a pattern that does not divide eight bytes. That takes another kernel than a ``Fill``'s node has."""


class Copy(Primitive):
    """Copies memory. ``data`` holds the destination, the size in bytes, and the source."""

    name = "copy"

    def issue(self, op: Op, stream: int | None) -> None:
        address, size, source = op.data
        if self.device.is_cpu:
            check(core().wp_memcpy_h2h(address, source, size), "copy")
        else:
            check(core().wp_memcpy_d2d(self.device.context, address, source, size, stream), "copy")

    def footprint(self, op: Op) -> Footprint:
        address, size, source = op.data
        return Footprint(reads=((source, source + size),), writes=((address, address + size),))

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        address, size, source = op.data
        return op._replace(data=(move(address), size, move(source)))


def carry_over(old: Blocks, new: Blocks) -> None:
    """Copy each temporary into the block that has its number."""
    for number in old.keys() & new.keys():
        (source, size, context), (target, room, _) = old[number], new[number]
        if context is None:
            ctypes.memmove(target, source, min(size, room))
        elif source != target:
            check(core().wp_memcpy_d2d(context, target, source, min(size, room), CURRENT_STREAM), "copy")


class Conditional(Primitive):
    """The ``data`` of a conditional begins with the address of its flag, or with 0 if it has none."""

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        return op._replace(data=(move(op.data[0]), *op.data[1:]))


class If(Conditional):
    """Runs its first body if the flag is nonzero or there is no flag, and otherwise its second."""

    name = "if"

    def issue(self, op: Op, stream: int | None) -> None:
        flag = op.data[0]
        issue_all(op.bodies[0 if not flag or read_int32(self.device, flag, stream) else 1], stream)

    def footprint(self, op: Op) -> Footprint:
        return Footprint(reads=((op.data[0], op.data[0] + 4),))


class While(Conditional):
    """Repeats its body. ``data`` goes on with the address of two spare int32, and the most passes (0 for no limit)."""

    name = "while"

    def issue(self, op: Op, stream: int | None) -> None:
        flag, _, cap = op.data
        passes = 0
        while (not cap or passes < cap) and (not flag or read_int32(self.device, flag, stream)):
            issue_all(op.bodies[0], stream)
            passes += 1

    def footprint(self, op: Op) -> Footprint:
        flag, counter, _ = op.data
        return Footprint(((flag, flag + 4),) if flag else (), ((counter, counter + 8),) if counter else ())

    def scratch(self, op: Op) -> Sequence[Span]:
        return self.footprint(op).writes


class UserGraph(Primitive):
    """Launches the user's ``wp.Graph`` in ``data``. That stays a launch of its own, because the user may update it."""

    name = "wp.capture_launch"
    in_graph = in_body = patchable = False

    def __init__(self, device: wp.Device, launch: Callable[[wp.Graph], object]) -> None:
        super().__init__(device)
        self._launch = launch

    def issue(self, op: Op, stream: int | None) -> None:
        graph = op.data[0]
        if self.device.is_cuda and graph.graph_exec is not None:
            check(core().wp_cuda_graph_launch(graph.graph_exec, stream), "launching a graph")
        else:
            self._launch(graph)


class EventRecord(Primitive):
    """Records one event, after all the work around it. Nothing can wait for one that has died."""

    name = "record_event"
    in_graph = in_body = patchable = False
    deferred = True

    def __init__(self, event: wp.Event) -> None:
        super().__init__(event.device)
        self.event = weakref.ref(event)

    def issue(self, op: Op, stream: int | None) -> None:
        if (event := self.event()) is not None:
            core().wp_cuda_event_record(event.cuda_event, stream, False)


class Captured(Primitive):
    """This primitive brings its nodes with it, in a small graph of their own."""

    patchable = False

    def graph_of(self, op: Op) -> SupportsInt:
        raise NotImplementedError


class _Address(int):
    """Holds a typed pointer to memory that is not Python's, and compares as the address."""

    _as_parameter_: Any


class _Numbers(bytes):
    """Holds a copy of a ctypes array, and compares as its bytes."""

    _as_parameter_: Any


def by_value(arg: Any) -> object:
    """Return a native function's argument in a form that lasts, copying what a pointer into Python's memory shows."""
    if isinstance(arg, ctypes._Pointer):
        if "1" in cast(Any, arg._objects or ()):  # where ctypes keeps the object that it points at
            return bytes(arg.contents)
        address = _Address.from_bytes(bytes(arg), "little")
        address._as_parameter_ = type(arg).from_buffer_copy(arg)
        return address or None
    if isinstance(arg, ctypes.Array):
        numbers = _Numbers(arg)
        numbers._as_parameter_ = type(arg).from_buffer_copy(arg)
        return numbers
    if isinstance(arg, ctypes._SimpleCData):
        return arg.value
    return bytes(arg._obj) if hasattr(arg, "_obj") else arg


class Native(Primitive):
    """Calls a native function that works on Warp's current stream. ``data`` holds its arguments, by value."""

    patchable = False

    def __init__(self, device: wp.Device, symbol: str) -> None:
        super().__init__(device)
        self.name = re.sub(r"^wp_|_(device|host)$", "", symbol)
        self.in_graph = role_of(symbol) is not NativeRole.BETWEEN
        self.sorts = role_of(symbol) is NativeRole.SORT
        self.in_body = role_of(symbol) in (NativeRole.NODE, NativeRole.STREAM_NODE, NativeRole.SORT)
        self.symbol, self._function = symbol, getattr(core(), symbol)

    def issue(self, op: Op, stream: int | None) -> None:
        result = self._function(*op.data)
        check(result or self._function.restype is not ctypes.c_bool, self.name)

    def addresses(self, op: Op) -> list[int]:
        words: list[int] = []
        for arg in op.data:
            words += _words_of(arg) if isinstance(arg, bytes) else [arg] if isinstance(arg, int) else []
        return words

    def relocated(self, op: Op, move: Callable[[int], int]) -> Op:
        """Move every word that looks like an address. The types do not tell, but no other number is as large."""
        return op._replace(data=tuple(_moved(arg, move) for arg in op.data))


def _words_of(data: bytes) -> list[int]:
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def _moved(arg: Any, move: Callable[[int], int]) -> object:
    """Return an argument by value, with ``move`` applied to each of its words that is large enough to be an address."""
    if not isinstance(arg, int | bytes):
        return arg
    words = [arg] if isinstance(arg, int) else _words_of(arg)
    if (moved := [move(word) if word >= _LOWEST_ADDRESS else word for word in words]) == words:
        return arg
    data = struct.pack(f"<{len(moved)}Q", *moved) + (b"" if isinstance(arg, int) else arg[8 * len(moved) :])
    if isinstance(arg, _Address | _Numbers):
        return by_value(type(arg._as_parameter_).from_buffer_copy(data))
    return moved[0] if isinstance(arg, int) else data
