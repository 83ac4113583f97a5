"""Lists the arrays that a call has reached, and copies their contents to compare and restore them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.footprints import Span, Spans
from graphcap._ir.ops import Op
from graphcap._warp import blocks


class LabelledArray(NamedTuple):
    label: str
    device: wp.Device
    span: Span
    scalar: Any
    """This is the NumPy type of the array's numbers, or ``uint8`` if they are compared as bytes."""


def labelled(label: str, value: Any) -> LabelledArray:
    if kind_of(value) is Kind.ARRAY:
        scalar = getattr(value.dtype, "_wp_scalar_type_", value.dtype)
        numeric = scalar in (wp.float32, wp.float64, wp.int32, wp.uint32, wp.int64, wp.uint64)
        return LabelledArray(
            label, value.device, blocks.span_of(value), wp.dtype_to_numpy(scalar) if numeric else np.uint8
        )
    name = str(value.dtype).removeprefix("torch.")
    scalar = getattr(np, name) if name in ("float32", "float64", "int32", "int64") else np.uint8
    return LabelledArray(label, wp.get_device(str(value.device)), _torch.tensors.span_of(value), scalar)


def arrays_of(inputs: Inputs) -> list[LabelledArray]:
    kinds = (Kind.ARRAY, Kind.TENSOR) if inputs.guards_tensor_addresses else (Kind.ARRAY,)
    found = (labelled(ref.label, ref.value) for ref in inputs.known.values() if ref.kind in kinds)
    return [array for array in found if array.span != (0, 0)]


class Difference(NamedTuple):
    label: str
    span: Span
    position: int
    ours: Any
    theirs: Any
    is_rounding: bool

    def __str__(self) -> str:
        return f"{self.label} changes at number {self.position}, from {self.ours} to {self.theirs}"

    @property
    def against_eager(self) -> str:
        return f"number {self.position} of {self.label} is {self.ours} on the graph and {self.theirs} eagerly"


class Snapshot:
    def __init__(self, arrays: Sequence[LabelledArray]) -> None:
        self.arrays = arrays
        wp.synchronize()
        self.contents = [np.array(blocks.bytes_over(array.device, array.span).numpy()) for array in arrays]

    def restore(self) -> None:
        for array, content in zip(self.arrays, self.contents, strict=True):
            blocks.bytes_over(array.device, array.span).assign(content)
        wp.synchronize()

    def differences(self, other: "Snapshot") -> list[Difference]:
        found = []
        for array, ours, theirs in zip(self.arrays, self.contents, other.contents, strict=True):
            if not np.array_equal(ours, theirs):
                at = int(np.flatnonzero(ours != theirs)[0]) // np.dtype(array.scalar).itemsize
                a, b = ours.view(array.scalar), theirs.view(array.scalar)
                close = a.dtype.kind == "f" and np.allclose(a, b, 1e-4, 1e-5 * float(np.abs(b).max()), equal_nan=True)
                found.append(Difference(array.label, array.span, at, a[at], b[at], bool(close)))
        return found


def writes(op: Op, span: Span) -> bool:
    return Spans(op.primitive.may_write(op)).overlaps(span)


def writer_of(ops: Sequence[Op], span: Span) -> str:
    op = next((op for op in ops if writes(op, span)), None)
    return "" if op is None else f"; kernel {op.primitive.name} writes it ({op.where})"
