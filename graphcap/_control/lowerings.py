"""The four ways to run a loop's windows. ``while`` and ``if`` return the reason when they turn out to be impossible."""

from collections.abc import Sequence

import warp as wp

from graphcap._backend.gate import site_of
from graphcap._backend.ops import If, Op, While, flatten
from graphcap._backend.runtime import handle_of, read_int32
from graphcap._control.loop import Loop
from graphcap._control.plan import MOST_LAUNCHES, groups
from graphcap._observe.hazards import Hazard, here
from graphcap._observe.recorder import Recorder
from graphcap.errors import LoweringError


def poll(loop: Loop) -> int | None:
    """Returns the first iteration that did not run, if the flag stopped the loop."""
    for start in loop.shape.starts:
        if loop.flag is not None and not read_int32(loop.device, loop.flag.ptr, handle_of(loop.stream)):
            return start
        loop.run(loop.shape.window(start))
    return None


def unroll(loop: Loop, numbers: range, recorder: Recorder | None, limited: bool) -> None:
    if limited:
        check_size(loop, len(numbers))
    before = None if recorder is None else (recorder.ops, len(recorder.ops))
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


def while_(loop: Loop, recorder: Recorder) -> Hazard | None:
    shape = loop.shape
    passes, rest = divmod(shape.n_iters - len(shape.head), shape.check_every)
    check_size(loop, (shape.check_every if passes else 0) + rest)
    # Made first, so that it cannot share a block with a temporary of the body.
    counter = wp.empty(2, dtype=wp.int32, device=loop.device)
    bodies = []
    for length in (shape.check_every if passes else 0, rest):
        outcome = recorder.rehearse(loop.call(range(length)), loop.roots) if length else ()
        if isinstance(outcome, Hazard):
            return outcome
        bodies.append(outcome)
        check_size(loop, sum(map(_count, bodies)))
    flag, stream = 0 if loop.flag is None else loop.flag.ptr, handle_of(loop.stream)
    if bodies[0]:
        recorder.note(site_of(While, loop.device), (flag, counter.ptr, passes), stream, (bodies[0],))
    if bodies[1]:
        # Nothing runs between a check that reads 0 and this one, so a loop that has stopped stays stopped.
        recorder.note(site_of(If, loop.device), (flag,), stream, (bodies[1], ()))
    return None


def if_(loop: Loop, recorder: Recorder) -> Hazard | None:
    shape, site, where = loop.shape, site_of(If, loop.device), here()
    check_size(loop, shape.n_iters - len(shape.head))
    windows: list[tuple[Op, ...]] = []
    for start in shape.starts:
        outcome = recorder.rehearse(loop.call(shape.window(start)), loop.roots)
        if isinstance(outcome, Hazard):
            return outcome
        if not windows:
            check_size(loop, len(shape.starts) * _count(outcome))
        windows.append(outcome)
    data = (0 if loop.flag is None else loop.flag.ptr,)
    if recorder.stand_ins is not None:
        data = recorder.stand_ins.redirect(Op(site, data)).data
    rest: tuple[Op, ...] = ()
    for group in reversed(groups(len(windows))):
        later = [Op(site, data, (windows[index], ()), where) for index in group[1:]]
        rest = (Op(site, data, ((*windows[group[0]], *later, *rest), ()), where),)
    for op in rest:
        recorder.note(site, op.data, handle_of(loop.stream), op.bodies)
    return None
