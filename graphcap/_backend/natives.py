"""What each function of Warp's native library means for noted work. Any that is not listed splits the step."""

import ctypes
import enum
import functools
import re
from typing import Any

from graphcap._backend.ops import Op, Site
from graphcap._backend.runtime import Device, check, core


class Role(enum.Enum):
    HARMLESS = enum.auto()
    """Neither reads nor writes array memory."""
    RELEASE = enum.auto()
    """Destroys something that noted work may still need, so it waits for that work."""
    NODE = enum.auto()
    """Only enqueues work, which a graph can hold anywhere."""
    SCRATCH = enum.auto()
    """The same, but it allocates scratch memory, which a conditional body may not."""
    BETWEEN = enum.auto()
    """Can wait its turn but not be frozen into a graph, as it reads or keeps state on the host."""
    UNKNOWN = enum.auto()


_ROLES = {
    Role.HARMLESS: r"builtin_.*|\w+_bits_to_float|float_to_\w+_bits|get_error_string|is_\w+|alloc_tracker_.*"
    r"|cuda_context_(get_\w+|is_primary|push_current|pop_current|set_current|set_stream)|cuda_get_.*"
    r"|cuda_device_(get|is)_.*|cuda_driver_.*|cuda_stream_(is_\w+|get_\w+|create|register)|cuda_event_create"
    r"|cuda_(load_module|compile_\w+|configure_\w+|set_kernel_\w+|is_\w+|pointer_get_memory_kind)|cuda_toolkit_version"
    r"|\w+_temp_storage_size|nvrtc_.*|take_cpu_block_error|apic_(get|register)_.*|alloc_pinned|alloc_device_managed",
    Role.RELEASE: r"free_.*|\w+_destroy(_device|_host)?|cuda_unload_module|apic_destroy_.*",
    Role.NODE: r"array_fill_(device|host)|array_copy_device|memtile_device",
    Role.SCRATCH: r"(array_(scan|sum|inner)|(radix|segmented)_sort_pairs|runlength_encode)_[a-z0-9]+_(device|host)",
    # A hash grid uploads its descriptor from one static variable, so two grids in graphs would get the same one.
    Role.BETWEEN: r"(hash_grid_update|mesh_refit|bvh_refit)_(device|host)|array_copy_host",
}


@functools.cache
def role_of(symbol: str) -> Role:
    name = symbol.removeprefix("wp_")
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), Role.UNKNOWN)


def describe(symbol: str) -> str:
    """What the step does by calling this function, to finish the sentence 'the step ...'."""
    if "synchronize" in symbol or "query" in symbol:
        return "waits for the device"
    if symbol in ("wp_memcpy_d2h", "wp_memcpy_h2d"):
        return "reads device data on the host" if symbol.endswith("h") else "uploads host data"
    return f"calls Warp's {symbol.removeprefix('wp_')}"


def freeze(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments by value: what a pointer into Python's memory shows now is copied."""
    return tuple(_frozen(arg) for arg in args)


def _frozen(arg: Any) -> Any:
    if isinstance(arg, ctypes._Pointer):
        return bytes(arg.contents)
    if isinstance(arg, ctypes._SimpleCData):
        return arg.value
    return bytes(arg._obj) if hasattr(arg, "_obj") else arg


class Native(Site):
    """``data``: the frozen arguments of a native function that works on Warp's current stream."""

    patchable = False

    def __init__(self, device: Device, symbol: str) -> None:
        super().__init__(device)
        self.name = re.sub(r"^wp_|_(device|host)$", "", symbol)
        self.in_graph = role_of(symbol) is not Role.BETWEEN
        self.in_body = role_of(symbol) is Role.NODE
        self._function = getattr(core(), symbol)

    def issue(self, op: Op, stream: int | None) -> None:
        result = self._function(*op.data)
        check(result or self._function.restype is not ctypes.c_bool, self.name)

    def addresses(self, op: Op) -> list[int]:
        """Every word among the arguments that could be an address."""
        words: list[int] = []
        for arg in op.data:
            if isinstance(arg, bytes):
                words += memoryview(arg[: len(arg) // 8 * 8]).cast("Q")
            elif isinstance(arg, int):
                words.append(arg)
        return words
