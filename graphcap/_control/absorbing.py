"""Under ``verify()``: the check that an absorbing loop's further iterations really change nothing."""

from graphcap._backend.ops import flatten, issue_all
from graphcap._backend.runtime import handle_of
from graphcap._control.loop import Loop
from graphcap._graphs.splice import aside
from graphcap._observe.hazards import Hazard
from graphcap._observe.snapshots import Snapshot, arrays_of, writer_of
from graphcap._observe.watcher import Watcher
from graphcap.errors import VerificationError


def check_absorbing(loop: Loop, stopped_at: int) -> None:
    """Run the remaining iterations, compare, and put everything back."""
    call = loop.call(range(stopped_at, loop.shape.n_iters))
    watcher = Watcher()
    with aside(loop.device) as recorder:
        outcome = watcher.watch(loop.roots, lambda: recorder.rehearse(call))
    claim = f"loop {loop.name!r} is declared absorbing, but after its flag dropped"
    if isinstance(outcome, Hazard):
        if outcome.changes_state:
            raise VerificationError(f"{claim} {outcome}.")
        return  # a body that needs the host cannot be undone, so it is not run
    before = Snapshot(arrays_of(watcher.inputs))
    issue_all(outcome, handle_of(loop.stream))
    difference = before.first_difference(Snapshot(before.arrays))
    before.restore()
    if difference is not None:
        raise VerificationError(f"{claim} {difference}{writer_of(list(flatten(outcome)), difference.span)}.")
