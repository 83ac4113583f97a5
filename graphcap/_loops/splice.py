"""Records a conditional's work inside a capture that graphcap did not start, and adds it to that capture."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import warp as wp

from graphcap._cuda import cuda_graph
from graphcap._cuda.driver import driver_of
from graphcap._ir.ops import Body, serial
from graphcap._lower.graph import Program
from graphcap._trace.record.recorder import Recorder, claim, own_recorder
from graphcap._warp import cpu_graph
from graphcap._warp.runtime import adopted_capture, keep_with, open_capture


def _collect_temporaries(recorder: Recorder) -> None:
    """Collect temporaries that only a cycle holds. They would leave the arena, and be freed under the graph later."""
    if recorder.arena.is_in_use:
        gc.collect()


@contextmanager
def splicing(device: wp.Device, stream: wp.Stream | None) -> Iterator[Recorder]:
    """Record the block's work, and add it to the open capture. An exception adds nothing and leaves that valid."""
    graph = open_capture(device, stream)
    recorder = Recorder(device, beside_capture=True)
    with adopted_capture(device, stream), recorder.opened(records_torch=True):
        with recorder.recording.body(Body.CAPTURED) as ops:
            yield recorder
        _collect_temporaries(recorder)
    if stream is None:
        cpu_graph.record(graph.apic_state, ops)
    else:
        cuda_graph.append_to_capture(driver_of(device), stream.cuda_stream, serial(ops))
    keep_with(graph, (ops, recorder.arena, recorder.torch and recorder.torch.bodies))


@contextmanager
def once(device: wp.Device) -> Iterator[Recorder]:
    """Record the block's work outside any capture, build a graph of it, and launch that once."""
    with separate_recorder(device) as recorder, recorder.recording.body(Body.CAPTURED) as ops:
        yield recorder
    Program(device, ops, recorder.pending.streams, schedules=False).launch()


@contextmanager
def separate_recorder(device: wp.Device) -> Iterator[Recorder]:
    """Open a recorder for bodies whose ops the caller takes. The recorder of an eager call pauses meanwhile."""
    recorder = Recorder(device)
    outer = own_recorder()
    if outer is not None:
        outer.end()
    try:
        with recorder.opened(records_torch=True):
            yield recorder
            _collect_temporaries(recorder)
    finally:
        if outer is not None:
            claim.wait_for(outer)
            outer.open(records_torch=False)
