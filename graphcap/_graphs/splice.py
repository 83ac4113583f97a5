"""Notes a conditional's work inside a capture that graphcap did not start, and adds it to that capture."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from graphcap._backend import cpu_graph, cuda_graph
from graphcap._backend.listener import is_noting, slot
from graphcap._backend.runtime import Device, Stream, joined, keep_with, open_capture
from graphcap._graphs import layout
from graphcap._graphs.program import Program
from graphcap._memory.arena import Arena
from graphcap._observe.recorder import Body, Recorder, claim


def _collect_temporaries(recorder: Recorder) -> None:
    """One that only a cycle holds would leave the arena now, and be freed under the graph later."""
    if recorder.arena.is_in_use:
        gc.collect()


@contextmanager
def splicing(device: Device, stream: Stream | None) -> Iterator[Recorder]:
    """On an exception nothing is added, and the capture stays open and valid."""
    graph = open_capture(device, stream)
    recorder = Recorder(Arena(beside_capture=True), {}, device)
    with joined(device, stream):
        claim.acquire()
        try:
            recorder.open(records_torch=True)
            with recorder.body(Body.CAPTURED) as ops:
                yield recorder
            _collect_temporaries(recorder)
        finally:
            recorder.close()
    if stream is None:
        cpu_graph.append_to_capture(graph, ops)
    else:
        cuda_graph.append_to_capture(device, stream.cuda_stream, layout.serial(ops))
    keep_with(graph, (ops, recorder.arena, recorder.torch and recorder.torch.constants))


@contextmanager
def once(device: Device) -> Iterator[Recorder]:
    """Outside any capture: build a graph of what is noted, and launch it once."""
    with aside(device) as recorder, recorder.body(Body.CAPTURED) as ops:
        yield recorder
    Program(device, ops, recorder.streams, schedules=False).launch()


@contextmanager
def aside(device: Device) -> Iterator[Recorder]:
    """A recorder for bodies only, whose ops the caller takes. An eager call that is being logged pauses for it."""
    recorder = Recorder(Arena(), {}, device)
    outer = slot.listener if is_noting() else None
    if outer is not None:
        outer.close()
    claim.acquire()
    try:
        recorder.open(records_torch=True)
        yield recorder
        _collect_temporaries(recorder)
    finally:
        recorder.close()
        if outer is not None:
            claim.acquire()
            outer.open(records_torch=False)
