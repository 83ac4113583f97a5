"""Fills the holes of a graph's kernel nodes with this call's values."""

from collections.abc import Callable, Sequence
from typing import Any

from graphcap._backend.ops import Op
from graphcap.errors import CaptureError

OpenNode = tuple[Op, memoryview, Callable[[], Sequence[Any]]]
"""An op with holes, its node's copy of the op's data, and a call that hands that to CUDA and returns a status."""


def filled(op: Op, values: Sequence[bytes]) -> Op:
    if not op.holes:
        return op
    data = bytearray(op.data)
    for start, end, slot in op.holes:
        data[start:end] = values[slot]
    return op._replace(data=bytes(data))


class Holes:
    def __init__(self, nodes: Sequence[OpenNode]) -> None:
        self._nodes = [
            (data, [(slice(hole.start, hole.end), hole.slot) for hole in op.holes], commit, op.site.name)
            for op, data, commit in nodes
        ]
        self._values: list[bytes] | None = None

    def fill(self, values: list[bytes]) -> None:
        old, self._values = self._values or [b""] * len(values), None  # unknown, should this be interrupted
        for data, holes, commit, name in self._nodes:
            is_stale = False
            for where, slot in holes:
                if values[slot] != old[slot]:
                    data[where], is_stale = values[slot], True
            if is_stale and (status := commit()[0]):
                raise CaptureError(f"patching {name} failed: {status.name}")
        self._values = values
