"""``verify()`` holds a replay against the step's body, in one of two ways.

A plan without statements can be undone as a whole. So its graph is launched and undone, the plain body then does the
call for real, and the arrays are compared.

Host calls cannot be undone. So a plan with statements is replayed for real, each graph being checked where it stands
(see ``verify_steps.py``). The body then runs against the replay's log, and must ask for the same work.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphcap._context.options import Vouched
from graphcap._cpython.interrupts import Undoing
from graphcap._guards import places
from graphcap._guards.guards import describe
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of, same_value
from graphcap._guards.refs import NAMES
from graphcap._ir.causes import Cause, Code
from graphcap._ir.footprints import Spans
from graphcap._ir.listener import Call
from graphcap._ir.ops import Op, Primitive, Runner, bound, flatten
from graphcap._ir.statements import Statement
from graphcap._lower.path import Path
from graphcap._lower.snapshots import Snapshot, labelled, writer_of, writes
from graphcap._messages import placed
from graphcap._plan.verify_steps import checked_launch
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.takeover.trusted_calls import TrustedCalls, first_breach
from graphcap._trace.tracer import Tracer
from graphcap._trace.variables.log import Repeated
from graphcap._warp.ops.basic import UserGraph
from graphcap._warp.ops.kernels import Kernel
from graphcap.errors import VerificationError

_ADVICE = "Check its frozen=, ignore=, trust= and host= settings."
_OUTCOME = "The arrays now hold the eager result."

_Leaves = list[tuple[str, Any]]
"""This lists the parts of a result, each with its label."""


def _error(name: str, text: str) -> VerificationError:
    return VerificationError(f"stage {name!r} differs from eager execution{text}")


def error_for(name: str, fault: Cause) -> VerificationError:
    return _error(name, f" at {placed(str(fault.data[0]), fault.where)}. {_OUTCOME}")


class _EagerRecorder(Recorder):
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
        """No cause matters, as no work is pending."""


def replay(name: str, path: Path, found: list[Any], call: Call, vouched: Sequence[Vouched]) -> Any:
    """Verify a call of a plan that has no statements, and return its eager result."""
    if any(isinstance(op.primitive, UserGraph) for op in flatten(path.ops)):
        return _compare_launches(name, path, found, call, vouched)
    arrays = path.memory.arrays
    before = Snapshot(arrays)
    for step in path.steps:
        step.run(found, [])
    on_graph, returned = Snapshot(arrays), _leaves_of(path.effects.model)
    before.restore()

    result, ops, unplanned = _run_eagerly(name, path, found, call, vouched)
    # Atomics make the very same ops round differently from run to run.
    differences = [d for d in on_graph.differences(Snapshot(arrays)) if unplanned or not d.is_rounding]
    if differences:
        ops = [*unplanned, *ops, *flatten(path.ops)]
        first = next((d for op in ops for d in differences if writes(op, d.span)), differences[0])
        culprit = (
            f"; kernel {unplanned[0].primitive.name} is the first to get other arguments ({unplanned[0].where})"
            if unplanned
            else writer_of(ops, first.span)
        )
        raise _error(name, f": {first.against_eager}{culprit}. {_ADVICE} {_OUTCOME}")
    _compare_leaves(name, returned, _leaves_of(result))
    return result


def _compare_launches(name: str, path: Path, found: list[Any], call: Call, vouched: Sequence[Vouched]) -> Any:
    """A graph of the user's may write any memory, so its launch cannot be undone. Only the launches are compared."""
    result, _, unplanned = _run_eagerly(name, path, found, call, vouched)
    has_loops = any(op.bodies for op in path.ops)  # which eager execution runs with other kernels
    if not has_loops and (stale := [op for op in unplanned if isinstance(op.primitive, Kernel)]):
        raise error_for(name, Cause(Code.GRAPH_DIFFERS, (f"kernel {stale[0].primitive.name}",), stale[0].where))
    check_constants(name, path.effects.model, result)
    return result


def _run_eagerly(
    name: str, path: Path, found: list[Any], call: Call, vouched: Sequence[Vouched]
) -> tuple[Any, list[Op], list[Op]]:
    """Return the body's result, its ops, and those of them that the plan does not have."""
    recorder = _EagerRecorder(path.streams.device)
    with recorder.opened(records_torch=False):
        if path.trusted_calls:  # only a tracer can tell what they give
            tracer = Tracer(vouched=vouched)
            with Undoing(tracer.release):
                result = tracer.trace(call)
            check_trust(name, path.trusted_calls, tracer.trusted.calls, in_order=True)
        else:
            result = call[0](*call[1], **call[2])
    ops, values = recorder.recording.top, path.packer(found, []) if path.packer else []
    return result, ops, _unplanned(ops, list(flatten([bound(op, values) for op in path.ops])), [path])


def check_rerun(name: str, paths: Sequence[Path], ops: Sequence[Op], repeated: Sequence[Repeated]) -> None:
    """Check that the ops and statements of a body that has run against a log are those of the plan's paths."""
    planned = [_unbound(op) for path in paths for op in flatten(path.ops)]
    unplanned = _unplanned([_unbound(op) for op in flatten(ops)], planned, paths)
    stale = [(f"kernel {op.primitive.name}", op.where) for op in unplanned]
    stale += [
        (new.name, new.site.line)
        for new, names, old, old_names in repeated
        if _constants(new, names) != _constants(old, old_names)
    ]
    if stale:
        raise _error(name, f": {stale[0][0]} would get other arguments ({stale[0][1]}). {_ADVICE}")


def _unbound(op: Op) -> Op:
    """Return the op with zeros in place of its variables."""
    if not op.bindings:
        return op
    data = bytearray(op.data)
    for start, stop, _ in op.bindings:
        data[start:stop] = bytes(stop - start)
    return op._replace(data=bytes(data))


def _constants(statement: Statement, constants: Mapping[str, object]) -> list[str]:
    values = (constants.get(name, statement) for name in NAMES.findall(statement.source))
    return [repr(value) for value in values if kind_of(value) is Kind.VALUE]


def _unplanned(ops: Sequence[Op], planned: Sequence[Op], paths: Sequence[Path]) -> list[Op]:
    """Return the ops that are like none of the planned ones."""
    lasting = Spans(array.span for path in paths for array in path.memory.arrays)
    known = {_fingerprint(op, lasting) for op in planned}
    return [op for op in ops if _fingerprint(op, lasting) not in known]


def _fingerprint(op: Op, lasting: Spans) -> tuple[str, str]:
    """Describe an op without the addresses of temporaries, which differ between any two runs."""
    data = op.primitive.relocated(op, lambda address: address if lasting.around((address, address + 1)) else 0).data
    if isinstance(data, tuple):  # of some of these, only size tells an address from a number
        data = [word for word in data if not isinstance(word, int) or word < 2**32 or lasting.around((word, word + 1))]
    return op.primitive.name, repr(data)


def check_trust(name: str, before: TrustedCalls, now: TrustedCalls, in_order: bool) -> None:
    if (breach := first_breach(before, now, in_order)) is not None:
        call, wrong = breach
        raise _error(name, f": the trusted {call.name}() {wrong} ({call.where}). Take it out of trust=.")


def check_constants(name: str, planned: object, real: object, label: str = "the result") -> None:
    """Compare two results, but for their arrays and variables. A variable may stand for a whole list."""
    if kind_of(planned) in CONTAINERS and (kind_of(real) in CONTAINERS or isinstance(real, tuple)):
        for at, (ours, theirs) in enumerate(zip(places.snapshot(planned), places.snapshot(real), strict=False)):
            check_constants(name, ours, theirs, f"item {at} of {label}")
    else:
        _compare_leaves(name, _leaves_of(planned, False, label), _leaves_of(real, False, label))


def _compare_leaves(name: str, planned: _Leaves, real: _Leaves) -> None:
    for (label, ours), (_, theirs) in zip(planned, real, strict=False):
        if not _agree(ours, theirs):
            raise _error(name, f": {label} would have been stale.")


def _leaves_of(value: Any, reads_arrays: bool = True, label: str = "the result") -> _Leaves:
    kind = kind_of(value)
    if value is places.MISSING or (kind in (Kind.ARRAY, Kind.TENSOR) and not reads_arrays):
        return [(label, places.MISSING)]
    if kind in CONTAINERS:
        items = enumerate(places.snapshot(value))
        return [leaf for i, item in items for leaf in _leaves_of(item, reads_arrays, f"item {i} of {label}")]
    if kind in (Kind.ARRAY, Kind.TENSOR):
        array = labelled(label, value)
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
