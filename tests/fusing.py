"""Runs a function of tensors in tier 2, beside plain calls. No tracer is involved, so each case is quick."""

import torch

from graphcap._ir.ledger import Ledger
from graphcap._ir.runs import FromGuard, RunFacts
from graphcap._lower.tuning import Tuning
from graphcap._torch.schemas import tensors_in
from graphcap._torch.segments import Segment

_MOST_CALLS = 24


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist()


def assert_equal(ours, theirs):
    assert [at for at, (a, b) in enumerate(zip(ours, theirs, strict=True)) if bits(a) != bits(b)] == []


def twin_of(tensor):
    """A tensor with the same values, layout and alignment."""
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return copy.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def tuned(work, inputs, refill=None):
    """Call ``work(*inputs)`` until its graph has settled, and once more. Each call must equal a plain one.

    Each call starts from the same inputs, or from those that ``refill`` leaves. Returns the graph's tuner.
    """
    ledger, first = Ledger(), list(map(twin_of, inputs))
    ledger.is_waived, ledger.tuning = True, Tuning(True, True)
    count, places = len(tensors_in(work(*map(twin_of, inputs)))), range(len(inputs))

    def run(found, results, watcher=None):
        results[:] = tensors_in(work(*found))

    segment = Segment(run, RunFacts(range(count), 100, list(map(FromGuard, places)), written=places, price=1), ledger)
    for _ in range(_MOST_CALLS):
        tuner = next((graph.tuner for graph in segment.graphs.values()), None)
        is_last, launches = tuner and tuner.findings.is_settled, segment.saved
        for tensor, old in zip(inputs, first, strict=True):
            tensor.untyped_storage().copy_(old.untyped_storage())
        refill and refill()
        expected = tensors_in(work(*(twins := list(map(twin_of, inputs)))))
        results = [None] * count
        assert segment(list(inputs), results) is None
        assert_equal([*results, *inputs], [*expected, *twins])
        assert segment.refusal is segment.promotion.refusal is None, segment.refusal or segment.promotion.refusal
        if is_last:
            assert segment.saved > launches
            assert tuner.findings.refusal is None
            return tuner
        ledger.promote()
    raise AssertionError("the graph has not settled")
