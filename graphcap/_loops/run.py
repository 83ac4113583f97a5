"""Runs a loop or a skip in whatever surrounds it: nothing, a stage that is recording, or the user's own capture."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import warp as wp

from graphcap._context import streams
from graphcap._context.caller import here
from graphcap._context.scopes import CaptureClass, is_verifying, settings
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.ops import Body
from graphcap._loops import lowerings
from graphcap._loops.choice import Choice, Situation, Where, choose
from graphcap._loops.loop import Loop, LoopRecord
from graphcap._loops.lowerings import check_absorbing
from graphcap._loops.splice import once, splicing
from graphcap._messages import words_for
from graphcap._trace.observer import visibly
from graphcap._trace.record.recorder import Recorder, own_recorder
from graphcap._warp.ops.basic import If, primitive_of
from graphcap._warp.runtime import handle_of, is_capturing, is_savable, open_capture
from graphcap._warp.support import mismatch
from graphcap.errors import FallbackWarning, LoweringError, NotCapturableError

warned: set[Any] = set()


def _recorder() -> Recorder | None:
    recorder = own_recorder()
    return recorder if recorder is not None and recorder.defers else None


def situation_of(device: wp.Device, stream: wp.Stream | None) -> Situation:
    recorder, scope = _recorder(), settings()
    obstacle = None
    if (unsupported := mismatch()) is not None:
        where = Where.CAPTURE if is_capturing(device, stream) else Where.EAGER
        return Situation(where, device.is_cuda, str(unsupported))
    if scope.unconditional:
        obstacle = "graphcap.unconditional(), or a torch capture without graphcap.conditional(), forbids conditionals"
    elif device.is_cuda and not wp.is_conditional_graph_supported():
        obstacle = "conditional nodes need a CUDA driver of 12.4 or later"
    if recorder is not None:
        where = Where.CAPTURE if recorder.recording.is_in(Body.CAPTURED) else Where.STAGE
        return Situation(where, device.is_cuda, obstacle, scope.unconditional or where is Where.CAPTURE)
    if not is_capturing(device, stream):
        return Situation(Where.EAGER, device.is_cuda, obstacle)
    graph = open_capture(device, stream)
    if graph is None and not scope.conditional:
        obstacle = obstacle or "Warp does not know this capture (graphcap.conditional() allows conditional nodes in it)"
    elif graph is not None and is_savable(graph):
        obstacle = obstacle or "the capture is meant for wp.capture_save"
    return Situation(Where.CAPTURE, device.is_cuda, obstacle)


@contextmanager
def _recording(where: Where, device: wp.Device, stream: wp.Stream | None) -> Iterator[Recorder]:
    recorder = _recorder()
    if recorder is not None:
        yield recorder
    else:
        with splicing(device, stream) if where is Where.CAPTURE else once(device) as recorder:
            yield recorder


def _on_stream(device: wp.Device, stream: wp.Stream | None) -> AbstractContextManager[None]:
    return streams.using(device, None if stream is None or stream is device.stream else stream)


def _check_declared(what: str) -> None:
    declared = settings().declared
    if declared is not None and declared[1] is CaptureClass.STATIC:
        raise NotCapturableError(
            f"stage {declared[0]!r} is declared STATIC but has {what} ({here()}). "
            "Declare it capture_class=CaptureClass.BOUNDED."
        )


def run_loop(loop: Loop) -> None:
    if loop.flag is not None:
        _check_declared("a loop that the device may end early")
    situation = situation_of(loop.device, loop.stream)
    facts = (loop.flag is not None, loop.index_at is not None, loop.absorbing)
    choice = choose(situation, settings().lowering, *facts)
    if loop.absorbing and loop.flag is not None and situation.where is Where.EAGER and is_verifying():
        choice = Choice("poll", "graphcap.verify() checks that it is absorbing")
    records = _log(loop, choice)
    with _on_stream(loop.device, loop.stream):
        recorded = situation.where is not Where.EAGER
        lowerings.unroll(loop, loop.shape.head, _recorder(), recorded)
        if not loop.shape.starts:
            return
        cause = None
        if choice.lowering in ("while", "if"):
            if (cause := _record_conditionals(loop, choice.lowering, situation.where)) is None:
                return
            if situation.where is not Where.STAGE or isinstance(cause.error, LoweringError):
                raise _error(loop, cause)
            choice = Choice(choose(situation._replace(where=Where.EAGER), None, *facts).lowering, words_for(cause))
            for listing, index in records:
                listing[index] = listing[index]._replace(lowering=choice.lowering, reason=choice.reason)
        if choice.lowering == "poll":
            _poll(loop, cause)
        else:
            if loop.flag is not None and not loop.absorbing:
                _warn_of_unrolling(loop, choice)
            lowerings.unroll(loop, range(len(loop.shape.head), loop.shape.n_iters), _recorder(), recorded)


def _record_conditionals(loop: Loop, lowering: str, where: Where) -> Cause | None:
    """Record the loop's windows behind a while node or if nodes, or return why that is impossible."""
    with _recording(where, loop.device, loop.stream) as recorder:
        if not recorder.takes(loop.device, handle_of(loop.stream), "a loop"):
            devices = str(loop.device), str(recorder.pending.device)
            return Cause(Code.SECOND_DEVICE, ("a loop", *devices), here(), Severity.EAGER)
        return (lowerings.while_ if lowering == "while" else lowerings.if_)(loop, recorder)


def _poll(loop: Loop, cause: Cause | None) -> None:
    if (recorder := _recorder()) is not None and loop.flag is not None:
        recorder.give_up(cause or Cause(Code.POLLS, (loop.name,), here(), Severity.EAGER))
    stopped_at = lowerings.poll(loop)
    if stopped_at is not None and loop.absorbing and is_verifying() and mismatch() is None:
        check_absorbing(loop, stopped_at)


def _log(loop: Loop, choice: Choice) -> list[tuple[list[LoopRecord], int]]:
    """Add a record of the loop to each probe and to the trace. Return where each is, so that it can be amended."""
    recorder = _recorder()
    listings = [*settings().probes, *([] if recorder is None or recorder.is_following else [recorder.loops])]
    for listing in listings:
        listing.append(LoopRecord(loop.name, *choice, loop.shape, loop.flag is not None, str(here() or "")))
    return [(listing, len(listing) - 1) for listing in listings]


def _error(loop: Loop, cause: Cause) -> BaseException:
    if cause.error is not None:
        return cause.error
    if cause.code is Code.CHANGES:
        return LoweringError(
            f"loop {loop.name!r} cannot be ended by the device: {words_for(cause)}, and Python would not learn how "
            "often that happened. Leave Python state as each window found it (an even check_every undoes a swap)."
        )
    return NotCapturableError(
        f"loop {loop.name!r} cannot be recorded: {words_for(cause)}. Move that out of the loop's body."
    )


def _warn_of_unrolling(loop: Loop, choice: Choice) -> None:
    key = getattr(loop.body, "__code__", loop.name)
    if key not in warned:
        warned.add(key)
        message = (
            f"loop {loop.name!r} ({here()}) runs all {loop.shape.n_iters} iterations whatever its flag says: "
            f"{choice.reason}. Pass absorbing=True if iterations after the flag drops change nothing."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)


def run_skip(
    device: wp.Device, stream: wp.Stream | None, flag: wp.array, body: Callable[[Any], object], context: Any
) -> bool:
    """Implement ``LaunchContext.skip_unless``."""
    _check_declared("a body that the device may skip")
    situation = situation_of(device, stream)
    with _on_stream(device, stream):
        always_runs = situation.where is Where.STAGE and (stage := _recorder()) is not None and not stage.skips
        if situation.where is Where.EAGER or situation.no_conditionals is not None or always_runs:
            visibly(body, (context,), {})
            return False
        with _recording(situation.where, device, stream) as recorder:
            if not recorder.takes(device, handle_of(stream), "a skip"):
                visibly(body, (context,), {})
                return False
            kind = Body.CAPTURED if situation.where is Where.CAPTURE else Body.OPTIONAL
            ops, skippable = recorder.recording.begin_body(kind), False
            try:
                # What a body has rebound must be filled in, so such a body runs whatever the flag says.
                skippable = not recorder.rehearsals.changes_state((body, (context,), {}))
            finally:  # after an exception too: the work before it is done, as it is eagerly
                recorded = recorder.recording.end_body(ops)
                if recorded and not skippable:
                    recorder.recording.ops += ops
                elif recorded and ops:
                    recorder.record(primitive_of(If, device), (flag.ptr,), handle_of(stream), (tuple(ops), ()))
            return recorded and skippable
