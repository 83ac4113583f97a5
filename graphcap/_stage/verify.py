"""``verify()``: each launch of a graph is tried first and undone, and then eager execution does the call for real."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcap._backend import torch_state
from graphcap._backend.holes import filled
from graphcap._backend.kernels import Kernel
from graphcap._backend.ops import Op, Site, flatten, issue_all
from graphcap._memory.arena import Arena
from graphcap._memory.spans import Spans
from graphcap._observe import places
from graphcap._observe.guards import describe
from graphcap._observe.hazards import Hazard
from graphcap._observe.kinds import CONTAINERS, Kind, kind_of, same_value
from graphcap._observe.recorder import Recorder, Runner, claim
from graphcap._observe.snapshots import Difference, Named, Snapshot, named, writer_of, writes
from graphcap._observe.watcher import Call
from graphcap._stage.plan import Plan
from graphcap.errors import VerificationError


class _Logbook(Recorder):
    """Lists the ops of an eager call, each of which runs at once."""

    defers = False

    def note(self, site: Site, data: Any, stream: int | None, bodies: Any = ()) -> bool:
        noted = super().note(site, data, stream)
        self.flush()
        return noted

    def note_conditional(self, *_: Any) -> bool:
        return False

    def begin_draft(self, *_: Any) -> bool:
        self.close()
        return False

    def _report(self, hazard: Hazard, splits: bool) -> None:
        """Nothing is pending, so nothing is at risk."""


def replay(name: str, plan: Plan, found: list[Any], call: Call) -> Any:
    device = plan.program.device
    changing = found[len(found) - len(plan.stand_ins) :]
    arrays = [*plan.arrays, *(named("a tensor argument", tensor) for tensor in changing)]
    before = Snapshot(arrays)
    draws = device.is_cuda and torch_state.uses_cuda()
    rewind = torch_state.support("tensors").random_state(device.alias) if draws else lambda: None
    plan.launch(found)
    on_graph, returned = Snapshot(arrays), _returned(plan.result)
    before.restore()
    rewind()

    logbook = _Logbook(Arena(), {}, device)
    claim.acquire()
    try:
        logbook.open(records_torch=False)
        result = call[0](*call[1], **call[2])
    finally:
        logbook.close()

    lasting = Spans(array.span for array in plan.arrays)
    values = [] if plan.numbers is None else found[plan.numbers.packed]
    graph_ops = {_fingerprint(filled(op, values), lasting) for op in flatten(plan.program.ops)}
    unlike = [op for op in logbook.record if _fingerprint(op, lasting) not in graph_ops]
    # Atomics make the very same ops round differently from run to run.
    differences = [d for d in on_graph.differences(Snapshot(arrays)) if unlike or not d.is_rounding]
    if differences:
        ops = [*unlike, *logbook.record, *flatten(plan.program.ops)]
        first = next((d for op in ops for d in differences if writes(op, d.span)), differences[0])
        culprit = (
            f"; kernel {unlike[0].site.name} is the first to get other arguments ({unlike[0].where})" if unlike else ""
        )
        raise VerificationError(_message(name, first, culprit or writer_of(ops, first.span)))
    for (label, ours), (_, theirs) in zip(returned, _returned(result), strict=False):
        if not _agree(ours, theirs):
            raise VerificationError(f"stage {name!r} differs from eager execution: {label} would have been stale.")
    return result


def _message(name: str, difference: Difference, kernel: str) -> str:
    return (
        f"stage {name!r} differs from eager execution: number {difference.position} of {difference.label} is "
        f"{difference.ours} on the graph and {difference.theirs} eagerly{kernel}. "
        "Check its frozen= and ignore= settings. The arrays now hold the eager result."
    )


def _fingerprint(op: Op, lasting: Spans) -> tuple[str, Any]:
    """The op without the addresses of temporaries, which differ between any two runs."""
    if not isinstance(op.site, Kernel):
        words = [
            word for word in op.data if not isinstance(word, int) or word < 2**32 or lasting.around((word, word + 1))
        ]
        return op.site.name, repr(words)
    data = bytearray(op.data)
    for at in op.site.operands.pointers:
        address = int.from_bytes(data[at : at + 8], "little")
        if not lasting.around((address, address + 1)):
            data[at : at + 8] = bytes(8)
    return op.site.name, bytes(data)


def _returned(value: Any, label: str = "the result") -> list[tuple[str, Any]]:
    kind = kind_of(value)
    if value is places.MISSING:
        return [(label, value)]
    if kind in CONTAINERS:
        return [
            leaf for i, item in enumerate(places.snapshot(value)) for leaf in _returned(item, f"item {i} of {label}")
        ]
    if kind in (Kind.ARRAY, Kind.TENSOR):
        array = named(label, value)
        return [(label, Snapshot([array]).contents[0].view(array.scalar) if array.span != (0, 0) else None)]
    return [(label, value if kind is Kind.VALUE else describe(value))]


def _agree(ours: Any, theirs: Any) -> bool:
    if ours is places.MISSING:
        return True
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
    return same_value(ours, theirs)


def checking(name: str, run: Runner) -> Runner:
    """Follow mode's runner, with each patched graph held against its ops launched one by one."""
    return functools.partial(_check_piece, name, run)


def _check_piece(name: str, run: Runner, ops: Sequence[Op], stream: int | None) -> None:
    flat = list(flatten(ops))
    if any(not op.site.patchable or op.site.footprint(op).writes_all for op in flat):
        run(ops, stream)  # what they write cannot be known, so it could not be undone
        return
    spans = Spans(span for op in flat for span in op.site.footprint(op).writes if span[0] > 4)
    arrays = [
        Named("an array", ops[0].site.device, span, np.uint8 if (span[1] - span[0]) % 4 else np.float32)
        for span in spans.all()
    ]
    before = Snapshot(arrays)
    run(ops, stream)
    on_graph = Snapshot(arrays)
    before.restore()
    issue_all(ops, stream)
    for difference in on_graph.differences(Snapshot(arrays)):
        if not difference.is_rounding:
            raise VerificationError(_message(name, difference, writer_of(flat, difference.span)))
