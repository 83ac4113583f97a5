"""Runs a loop's windows in one of four ways. ``while_`` and ``if_`` return a cause if they turn out impossible."""

from collections.abc import Sequence

import warp as wp

from graphcap._context.caller import here
from graphcap._ir.causes import Cause, Code
from graphcap._ir.ops import Op, flatten, issue_all
from graphcap._loops.choice import MOST_LAUNCHES, groups
from graphcap._loops.loop import Loop
from graphcap._loops.splice import separate_recorder
from graphcap._lower.snapshots import Snapshot, arrays_of, writer_of
from graphcap._messages import words_for
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.tracer import Tracer
from graphcap._warp.ops.basic import If, While, primitive_of
from graphcap._warp.runtime import handle_of, read_int32
from graphcap.errors import LoweringError, VerificationError


def poll(loop: Loop) -> int | None:
    """Read the flag before each window. If it stops the loop, return the first iteration that did not run."""
    for start in loop.shape.starts:
        if loop.flag is not None and not read_int32(loop.device, loop.flag.ptr, handle_of(loop.stream)):
            return start
        loop.run(loop.shape.window(start))
    return None


def unroll(loop: Loop, numbers: range, recorder: Recorder | None, limited: bool) -> None:
    if limited:
        check_size(loop, len(numbers))
    before = None if recorder is None else (recorder.recording.ops, len(recorder.recording.ops))
    loop.run(numbers[:1])
    if before is not None:
        check_size(loop, len(numbers) * _count(before[0][before[1] :]))
    loop.run(numbers[1:])


def check_size(loop: Loop, launches: int) -> None:
    if launches > MOST_LAUNCHES:
        raise LoweringError(
            f"loop {loop.name!r} would record {launches:,} launches or more, and the limit is {MOST_LAUNCHES:,}. "
            "Lower its bound, or give it a flag and a body without an index, which is recorded only once."
        )


def _count(ops: Sequence[Op]) -> int:
    return sum(1 for op in flatten(ops) if not op.bodies)


def while_(loop: Loop, recorder: Recorder) -> Cause | None:
    shape = loop.shape
    passes, rest = divmod(shape.n_iters - len(shape.head), shape.check_every)
    check_size(loop, (shape.check_every if passes else 0) + rest)
    # Made first, so that it cannot share a block with a temporary of the body.
    counter = wp.empty(2, dtype=wp.int32, device=loop.device)
    bodies = []
    for length in (shape.check_every if passes else 0, rest):
        outcome = recorder.rehearsals.rehearse(loop.call(range(length)), loop.body_call) if length else ()
        if isinstance(outcome, Cause):
            return outcome
        bodies.append(outcome)
        check_size(loop, sum(map(_count, bodies)))
    flag, stream = 0 if loop.flag is None else loop.flag.ptr, handle_of(loop.stream)
    if bodies[0]:
        recorder.record(primitive_of(While, loop.device), (flag, counter.ptr, passes), stream, (bodies[0],))
    if bodies[1]:
        # Nothing runs between a check that reads 0 and this one, so a loop that has stopped stays stopped.
        recorder.record(primitive_of(If, loop.device), (flag,), stream, (bodies[1], ()))
    return None


def if_(loop: Loop, recorder: Recorder) -> Cause | None:
    shape, primitive, where = loop.shape, primitive_of(If, loop.device), here()
    check_size(loop, shape.n_iters - len(shape.head))
    windows: list[tuple[Op, ...]] = []
    for start in shape.starts:
        outcome = recorder.rehearsals.rehearse(loop.call(shape.window(start)), loop.body_call)
        if isinstance(outcome, Cause):
            return outcome
        if not windows:
            check_size(loop, len(shape.starts) * _count(outcome))
        windows.append(outcome)
    data = (0 if loop.flag is None else loop.flag.ptr,)
    rest: tuple[Op, ...] = ()
    for group in reversed(groups(len(windows))):
        later = [Op(primitive, data, (windows[index], ()), where) for index in group[1:]]
        rest = (Op(primitive, data, ((*windows[group[0]], *later, *rest), ()), where),)
    for op in rest:
        recorder.record(primitive, op.data, handle_of(loop.stream), op.bodies)
    return None


def check_absorbing(loop: Loop, stopped_at: int) -> None:
    """Run the iterations after the flag dropped, raise if they change anything, and put everything back."""
    call = loop.call(range(stopped_at, loop.shape.n_iters))
    tracer = Tracer()
    with separate_recorder(loop.device) as recorder:
        outcome = tracer.trace(loop.body_call, lambda: recorder.rehearsals.rehearse(call))
    claim = f"loop {loop.name!r} is declared absorbing, but after its flag dropped"
    if isinstance(outcome, Cause):
        if outcome.code is Code.CHANGES:
            raise VerificationError(f"{claim} {words_for(outcome)}.")
        return  # a body that needs the host cannot be undone, so it is not run
    before = Snapshot(arrays_of(tracer.inputs))
    issue_all(outcome, handle_of(loop.stream))
    difference = next(iter(before.differences(Snapshot(before.arrays))), None)
    before.restore()
    if difference is not None:
        raise VerificationError(f"{claim} {difference}{writer_of(list(flatten(outcome)), difference.span)}.")
