"""A call of a function in Warp's native library, such as a sort or a refit."""

import ctypes
import re
from typing import Any

import warp as wp

from graphcap._ir.ops import Op, Primitive
from graphcap._warp.natives import Role, role_of
from graphcap._warp.runtime import check, core


def frozen(arg: Any) -> object:
    """An argument by value: what a pointer into Python's memory shows now is copied."""
    if isinstance(arg, ctypes._Pointer):
        return bytes(arg.contents)
    if isinstance(arg, ctypes._SimpleCData):
        return arg.value
    return bytes(arg._obj) if hasattr(arg, "_obj") else arg


class Native(Primitive):
    """``data``: the frozen arguments of a native function that works on Warp's current stream."""

    patchable = False

    def __init__(self, device: wp.Device, symbol: str) -> None:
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
