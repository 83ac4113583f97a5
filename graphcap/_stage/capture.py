"""The two kinds of call in which Python runs while its device work is noted: capture and follow."""

import gc
from typing import Any, NamedTuple

from graphcap._backend import torch_state
from graphcap._backend.ops import Op, flatten, issue_all
from graphcap._backend.runtime import Device, handle_of, process_state, run_joined, runtime, stream_of, wait
from graphcap._graphs import follow
from graphcap._graphs.drafts import Drafts
from graphcap._launch.scopes import CaptureClass
from graphcap._memory.arena import Arena
from graphcap._observe.effects import changed_places
from graphcap._observe.hazards import Hazard, Severity
from graphcap._observe.recorder import Recorder
from graphcap._observe.results import Unrepeatable
from graphcap._observe.stand_ins import StandIns
from graphcap._observe.watcher import Call, Watcher
from graphcap._stage.cache import Cache, Entry
from graphcap._stage.plan import Made, guard_for_hazard, make_plan
from graphcap.errors import CaptureError

_TORCH_OPS_PER_LAUNCH = 1
"""Hearing a torch op costs about what noting a launch saves, so a step with more of them gains nothing by following."""


class Captured(NamedTuple):
    entry: Entry
    result: Any
    capture_class: CaptureClass
    on_graph: bool


def capture_call(cache: Cache, variant: Any, call: Call, device: Device | None) -> Captured:
    """Run the step once, watched. Its work is done exactly once, whatever happens. The caller holds ``claim``."""
    options = cache.options
    recorder = Recorder(Arena(), {}, device)
    recorder.drafts = Drafts(recorder)
    recorder.stand_ins = stand_ins = StandIns(recorder, lambda label, tensor: _changes(cache, call, label, tensor))
    recorder.splits_on_cpu = follow.builder_for(runtime().cpu_device) is not None
    watcher = Watcher(options.ignore, stand_ins.offer, cache.varying)
    made = None
    try:
        recorder.open(records_torch=True)
        before = _surroundings()
        result = watcher.run(*call)
        if _surroundings() != before:
            recorder.refuse("leaves the current device, stream, tape or a torch mode changed")
        if recorder.hazard is None:
            gc.collect(0)  # temporaries in cycles must not look as if the step had kept them
            with recorder.lock:
                made = recorder.unnoted(_plan_and_launch, watcher, recorder, result, cache, before)
        guard = guard_for_hazard(watcher, cache.stays_frozen(None)) if made is None else made.guard
    finally:
        recorder.close()
        watcher.release()
        recorder.drafts = recorder.stand_ins = None
    if made is not None and made.copies_results and made.plan.apply is not None:
        result = made.plan.apply(made.found, True)
    if made is None and stand_ins.items and "memory" in str(recorder.hazard):  # try again with the tensors in place
        cache.fixed.update(item.ref.label for item in stand_ins.items)
        recorder.hazard = recorder.hazard and recorder.hazard._replace(severity=Severity.PASSING)
    entry = Entry(guard, variant, made and made.plan, recorder.hazard)
    entry.loops, entry.follows = recorder.loops, _gains_by_following(recorder, cache.follows_misses)
    cache.device, cache.splits = recorder.device or cache.device, recorder.splits
    recorder.torch = None
    return Captured(entry, result, _class_of(recorder), made is not None)


def _surroundings() -> tuple[Any, ...]:
    return process_state(), torch_state.loaded() and torch_state.support("tensors").state()


def _changes(cache: Cache, call: Call, label: str, tensor: Any) -> bool:
    """Whether a tensor is expected at a new address next time.

    It is if it has moved since a capture that never hit, or if it is an argument that the warm-up call did not get.
    """
    address, before = tensor.data_ptr(), cache.addresses.get(label)
    cache.addresses[label] = address
    if before not in (None, address) and cache.history.unpaid > 1:
        cache.floating.add(label)
    elif before is None and any(tensor is value for value in (*call[1], *call[2].values())):
        earlier = cache.last_tensors.get(address)
        # At the same address there is either the same memory, or a new tensor in a block that torch has reused.
        if earlier is None or (earlier() is not tensor and not torch_state.support("tensors").is_view(tensor)):
            cache.floating.add(label)
    return label in cache.floating and label not in cache.fixed


def _plan_and_launch(watcher: Watcher, recorder: Recorder, result: Any, cache: Cache, state: Any) -> Made | None:
    disturbed = recorder.done > 0  # another thread's work has made some of ours run already
    ops, pending = list(recorder.record), recorder.take_pending()
    recorder.end_allocations()
    made = None
    try:
        made = make_plan(watcher, recorder, ops, result, cache.options, state, cache.stays_frozen)
    except Unrepeatable as reason:
        # A call that has changed what it read may only have been setting something up.
        sets_up = not changed_places(watcher).isdisjoint(watcher.access.first_read)
        recorder.hazard = Hazard(str(reason), "", Severity.PASSING if sets_up else Severity.HOST)
    except RecursionError:
        recorder.hazard = Hazard("returns or keeps objects that are nested too deeply", "")
    except CaptureError as error:
        recorder.hazard = Hazard(f"does work that CUDA refuses in a graph: {error}", "", Severity.EAGER)
    finally:
        if made is not None and not disturbed:
            recorder.stand_ins = None
            made.plan.launch(made.found)
        elif pending:
            run_joined(recorder.device, recorder.streams, lambda stream: issue_all(pending, stream))
    if recorder.stand_ins is not None:
        recorder.flush()
    return made


def _gains_by_following(recorder: Recorder, before: bool) -> bool:
    """A call without any device work leaves the verdict as it was ``before``."""
    if recorder.hazard and recorder.hazard.severity is Severity.EAGER:
        return False
    ops: list[Op] = list(flatten(recorder.record))
    launches = sum(op.site.patchable for op in ops)
    torch_ops = recorder.torch.count if recorder.torch else 0
    if not ops and not torch_ops:
        return before
    return (
        follow.builder_for(recorder.device) is not None
        and launches > 0
        and torch_ops <= _TORCH_OPS_PER_LAUNCH * launches
    )


def _class_of(recorder: Recorder) -> CaptureClass:
    if any("conditional body" not in split.what and "torch op" not in split.what for split in recorder.splits):
        return CaptureClass.HOST
    decides = any(op.bodies for op in recorder.record) or any(loop.has_flag for loop in recorder.loops)
    return CaptureClass.BOUNDED if decides else CaptureClass.STATIC


def follow_call(cache: Cache, follower: follow.Follower, call: Call, runner: Any) -> Any:
    """Run the step with its work gathered into graphs. The caller holds ``claim``."""
    recorder: Recorder | None = follower.recorder
    if recorder is not None and recorder.stream is stream_of(follower.device):
        recorder.restart()
    else:
        earlier, recorder = recorder, Recorder(follower.arena, follower.sites, follower.device)
        recorder.packers, recorder.drafts, follower.recorder = follower.packers, Drafts(recorder), recorder
        recorder.wants_packers = recorder.splits_on_cpu = recorder.rehearsals.remembers = True
        if earlier is not None:  # the last call's temporaries may still be in use on its stream
            wait(earlier.stream, handle_of(recorder.stream), handle_of(earlier.stream))
    recorder.runner = runner
    follower.calls += 1
    try:
        recorder.open(records_torch=False)
        return call[0](*call[1], **call[2])
    finally:
        recorder.close()
        recorder.runner = issue_all  # it leads back to the follower, and a cycle would delay the release of its graphs
        if follower.last_hit == follower.calls:
            cache.follows += 1
        else:
            cache.eager += 1
        if recorder.hazard is not None and recorder.hazard.severity is Severity.EAGER:
            cache.stuck = str(recorder.hazard)
        elif follower.failure is not None:
            cache.stuck = f"CUDA refuses its graph: {follower.failure}"
        elif min(follower.calls - follower.last_hit - 1, cache.python_calls) >= follow.MOST_CALLS_WITHOUT_A_GRAPH:
            cache.stuck = "it never launches the same sequence of ops twice"
        if cache.stuck is not None:
            cache.resting = 0  # so that the next call says so
