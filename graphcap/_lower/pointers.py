"""Addresses of temporaries that the step may have stored in memory. Such a temporary cannot move to another path."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import warp as wp

from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Op, flatten
from graphcap._ir.statements import Statement
from graphcap._warp.ops.kernels import Kernel


def first_with_a_stored_address(
    statements: Sequence[Statement], ops: Sequence[Op], taken: Iterable[int]
) -> Statement | None:
    """The first statement at which one is alive. ``taken``: the addresses that the step's Python has read."""
    holding: dict[int, Statement] = {}  # statements share their mapping until work is launched again
    for statement in statements:
        if statement.temporaries:
            holding.setdefault(id(statement.temporaries), statement)
    if not holding:
        return None
    stored = Spans((address, address + 1) for address in (*taken, *_stored_by(ops)))
    for statement in holding.values():
        if any(stored.overlaps((at, at + size)) for at, size, _ in statement.temporaries.values()):
            return statement
    return None


def _stored_by(ops: Sequence[Op]) -> Iterator[int]:
    may_store: dict[Kernel, bool] = {}
    for op in flatten(ops):
        if isinstance(primitive := op.primitive, Kernel):
            if primitive not in may_store:
                may_store[primitive] = _may_store_an_address(primitive.kernel)
            yield from (start for start, _ in (primitive.spans(op) if may_store[primitive] else ()))
        elif type(op.data) is tuple:  # the pattern of a fill may be a struct
            patterns = (part for part in op.data if type(part) is bytes and not len(part) % 8)
            yield from (word for pattern in patterns for (word,) in struct.iter_unpack("Q", pattern))


def _may_store_an_address(kernel: wp.Kernel) -> bool:
    items = [parameter.type.dtype for parameter in kernel.adj.args if wp.types.is_array(parameter.type)]
    takes_addresses = "ptr" in kernel.func.__code__.co_names
    return any(_has_an_array(item) or (takes_addresses and item in (wp.uint64, wp.int64)) for item in items)


def _has_an_array(kind: Any) -> bool:
    fields = (field.type for field in kind.vars.values()) if wp.types.type_is_struct(kind) else ()
    return any(wp.types.is_array(field) or _has_an_array(field) for field in fields)
