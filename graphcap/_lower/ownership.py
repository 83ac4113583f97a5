"""Makes sure that all the memory which a path's ops point at is the path's own, and stays where they expect it."""

import struct
from collections.abc import Iterable, Iterator, Sequence

import warp as wp

from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import CONSOLE, Span, Spans
from graphcap._ir.ops import Op, flatten
from graphcap._ir.statements import Join, has_host_work
from graphcap._trace.variables.script import Script
from graphcap._warp.ops.kernels import Kernel


def check_owned(ops: Sequence[Op], script: Script, memory: Sequence[Span]) -> None:
    """Refuse work that points outside ``memory``. Only ops may also point into lent tensors, as they follow those."""
    fixed = [*memory, CONSOLE, (0, 4)]
    for_ops, for_calls = Spans([*fixed, *script.loans.spans()]), Spans(fixed)
    for op in flatten(ops):
        if not all(span[0] >= span[1] or for_ops.around(span) for span in op.primitive.spans(op)):
            raise Unrepeatable(Code.UNOWNED_MEMORY, op.primitive.name, where=op.where)
    if not all(span[0] >= span[1] or for_calls.around(span) for span in script.spans):
        raise Unrepeatable(Code.UNOWNED_MEMORY, "a host call")


def check_addresses(ops: Sequence[Op], script: Script, arrays: Sequence[Span], taken: Iterable[int]) -> None:
    """Refuse memory that may move if the step may have stored its address. Its Python has read those in ``taken``.

    A temporary moves when a replay turns to another path, and a lent tensor may move with each call.
    """
    statements = script.statements if has_host_work(script.statements) else []
    holding = [statement for statement in statements if statement.progress.temporaries]
    if not holding and not script.loans:
        return
    stored = {*taken, *_stored_by(ops)}
    fixed = Spans([*((address, address + 1) for address in stored), *arrays])
    script.loans.guard_overlaps(fixed, Join in map(type, script.statements))
    histories = {statement.progress.temporaries.lifetimes for statement in holding}
    suspects = [address for address in stored if any(lifetimes.at(address) for lifetimes in histories)]
    for statement in holding if suspects else ():
        if any(map(statement.progress.temporaries.place_of, suspects)):
            raise Unrepeatable(Code.STORES_ADDRESS, where=statement.site.line)


def _stored_by(ops: Sequence[Op]) -> Iterator[int]:
    may_store: dict[Kernel, bool] = {}
    for op in flatten(ops):
        if isinstance(primitive := op.primitive, Kernel):
            if primitive not in may_store:
                may_store[primitive] = primitive.has_nested_arrays or _may_store_an_address(primitive.kernel)
            yield from (start for start, _ in (primitive.spans(op) if may_store[primitive] else ()))
        elif type(op.data) is tuple:  # the pattern of a fill may be a struct
            patterns = (part for part in op.data if type(part) is bytes and not len(part) % 8)
            yield from (word for pattern in patterns for (word,) in struct.iter_unpack("Q", pattern))


def _may_store_an_address(kernel: wp.Kernel) -> bool:
    items = [parameter.type.dtype for parameter in kernel.adj.args if wp.types.is_array(parameter.type)]
    takes_addresses = "ptr" in kernel.func.__code__.co_names
    return takes_addresses and any(item in (wp.uint64, wp.int64) for item in items)
