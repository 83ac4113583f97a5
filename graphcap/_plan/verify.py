"""``verify()``: each launch of a graph is tried first and undone, and then eager execution does the call for real."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcap._cpython.interrupts import Undoing
from graphcap._guards import places
from graphcap._guards.guards import describe
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of, same_value
from graphcap._ir.causes import Cause, Code
from graphcap._ir.footprints import Spans
from graphcap._ir.listener import Call
from graphcap._ir.ops import Op, Primitive, Runner, bound, flatten
from graphcap._lower.path import Path
from graphcap._lower.snapshots import Difference, Snapshot, named, writer_of, writes
from graphcap._messages import placed
from graphcap._plan.verify_steps import checked_launch
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.takeover.trusted_calls import TrustedCalls, first_breach
from graphcap._trace.tracer import Tracer
from graphcap._warp.ops.basic import UserGraph
from graphcap._warp.ops.kernels import Kernel
from graphcap.errors import VerificationError


class _Logbook(Recorder):
    """Lists the ops of an eager call, each of which runs at once."""

    defers = False

    def record(self, primitive: Primitive, data: object, stream: int | None, bodies: object = ()) -> bool:
        recorded = super().record(primitive, data, stream)
        self.flush()
        return recorded

    def record_conditional(self, *_: object, **__: object) -> bool:
        return False

    def begin_capture(self, *_: object, **__: object) -> bool:
        self.close()
        return False

    def _meet(self, cause: Cause, splits: bool) -> None:
        """Nothing is pending, so nothing is at risk."""


def replay(name: str, path: Path, found: list[Any], call: Call, trust: Sequence[Any]) -> Any:
    """Verify a call of a plan that has no statements."""
    if any(isinstance(op.primitive, UserGraph) for op in flatten(path.ops)):
        return _without_trial(name, path, found, call, trust)
    arrays = path.memory.arrays
    before = Snapshot(arrays)
    for step in path.steps:
        step.run(found, [])
    on_graph, returned = Snapshot(arrays), leaves_of(path.effects.model)
    before.restore()

    result, ops, unlike = _run_eagerly(name, path, found, call, trust)
    # Atomics make the very same ops round differently from run to run.
    differences = [d for d in on_graph.differences(Snapshot(arrays)) if unlike or not d.is_rounding]
    if differences:
        ops = [*unlike, *ops, *flatten(path.ops)]
        first = next((d for op in ops for d in differences if writes(op, d.span)), differences[0])
        culprit = (
            f"; kernel {unlike[0].primitive.name} is the first to get other arguments ({unlike[0].where})"
            if unlike
            else ""
        )
        raise VerificationError(_message(name, first, culprit or writer_of(ops, first.span)))
    check_result(name, returned, leaves_of(result))
    return result


def _run_eagerly(
    name: str, path: Path, found: list[Any], call: Call, trust: Sequence[Any]
) -> tuple[Any, list[Op], list[Op]]:
    """The body's result, its ops, and those of them that the plan does not have."""
    logbook = _Logbook(path.streams.device)
    with logbook.opened(records_torch=False):
        result = _with_trusted_calls(name, path, call, trust) if path.trusted_calls else call[0](*call[1], **call[2])
    lasting, ops = Spans(array.span for array in path.memory.arrays), logbook.recording.top
    values = path.packer(found, []) if path.packer else []
    graph_ops = {fingerprint(op, lasting) for op in flatten([bound(op, values) for op in path.ops])}
    return result, ops, [op for op in ops if fingerprint(op, lasting) not in graph_ops]


def _without_trial(name: str, path: Path, found: list[Any], call: Call, trust: Sequence[Any]) -> Any:
    """A graph of the user's may write any memory, so its launch cannot be undone. Only the launches are compared."""
    result, _, unlike = _run_eagerly(name, path, found, call, trust)
    has_loops = any(op.bodies for op in path.ops)  # which eager execution runs with other kernels
    if not has_loops and (stale := [op for op in unlike if isinstance(op.primitive, Kernel)]):
        raise error_for(name, Cause(Code.GRAPH_DIFFERS, (f"kernel {stale[0].primitive.name}",), stale[0].where))
    check_constants(name, path.effects.model, result)
    return result


def check_constants(name: str, planned: object, real: object) -> None:
    """Compare two results, but for their arrays and variables."""
    check_result(name, leaves_of(planned, False), leaves_of(real, False))


def check_result(name: str, planned: Sequence[tuple[str, Any]], real: Sequence[tuple[str, Any]]) -> None:
    for (label, ours), (_, theirs) in zip(planned, real, strict=False):
        if not _agree(ours, theirs):
            raise VerificationError(f"stage {name!r} differs from eager execution: {label} would have been stale.")


def _with_trusted_calls(name: str, path: Path, call: Call, trust: Sequence[Any]) -> Any:
    """Only a tracer can tell what they give."""
    tracer = Tracer(trust=trust)
    with Undoing(tracer.release):
        result = tracer.trace(call)
    check_trust(name, path.trusted_calls, tracer.trusted.calls)
    return result


def check_trust(name: str, before: TrustedCalls, now: TrustedCalls, in_order: bool = True) -> None:
    if (breach := first_breach(before, now, in_order)) is not None:
        call, wrong = breach
        raise VerificationError(
            f"stage {name!r} differs from eager execution: the trusted {call.name}() {wrong} ({call.where}). "
            "Take it out of trust=."
        )


def _message(name: str, difference: Difference, kernel: str) -> str:
    return (
        f"stage {name!r} differs from eager execution: number {difference.position} of {difference.label} is "
        f"{difference.ours} on the graph and {difference.theirs} eagerly{kernel}. "
        "Check its frozen=, ignore= and trust= settings. The arrays now hold the eager result."
    )


def fingerprint(op: Op, lasting: Spans) -> tuple[str, str]:
    """The op without the addresses of temporaries, which differ between any two runs."""
    data = op.primitive.relocated(op, lambda address: address if lasting.around((address, address + 1)) else 0).data
    if isinstance(data, tuple):  # of some of these, only size tells an address from a number
        data = [word for word in data if not isinstance(word, int) or word < 2**32 or lasting.around((word, word + 1))]
    return op.primitive.name, repr(data)


def leaves_of(value: Any, reads_arrays: bool = True, label: str = "the result") -> list[tuple[str, Any]]:
    kind = kind_of(value)
    if value is places.MISSING or (kind in (Kind.ARRAY, Kind.TENSOR) and not reads_arrays):
        return [(label, places.MISSING)]
    if kind in CONTAINERS:
        return [
            leaf
            for i, item in enumerate(places.snapshot(value))
            for leaf in leaves_of(item, reads_arrays, f"item {i} of {label}")
        ]
    if kind in (Kind.ARRAY, Kind.TENSOR):
        array = named(label, value)
        return [(label, Snapshot([array]).contents[0].view(array.scalar) if array.span != (0, 0) else None)]
    return [(label, value if kind is Kind.VALUE else describe(value))]


def _agree(ours: Any, theirs: object) -> bool:
    if ours is places.MISSING:
        return True
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
    return same_value(ours, theirs)


def run_checked(name: str, run: Runner, ops: Sequence[Op], stream: int | None) -> None:
    """Hold a followed call's patched graph against its ops launched one by one."""
    if not all(op.primitive.patchable for op in flatten(ops)):
        run(ops, stream)
    elif (fault := checked_launch(functools.partial(run, ops), ops, stream, None)) is not None:
        raise error_for(name, fault)


def error_for(name: str, fault: Cause) -> VerificationError:
    culprit = placed(str(fault.data[0]), fault.where)
    return VerificationError(
        f"stage {name!r} differs from eager execution at {culprit}. The arrays now hold the eager result."
    )
