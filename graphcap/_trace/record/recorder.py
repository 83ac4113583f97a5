"""The recorder takes a call's device work as ops instead of running it, and runs them the moment that it has to."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import warp as wp

from graphcap import _torch
from graphcap._context.arena import Arena
from graphcap._context.caller import here
from graphcap._cpython.interrupts import Claim, Undoing, let_go
from graphcap._cpython.stack import Stack
from graphcap._cuda import spatial_hooks  # noqa: F401  (it registers its hooks)
from graphcap._ir.causes import Cause, Code, Severity, worst
from graphcap._ir.listener import Call, T, active, own_listener
from graphcap._ir.ops import Body, Device, Op, Primitive, Recording, Runner
from graphcap._ir.statements import Blocks
from graphcap._messages import words_for
from graphcap._trace.lookout import may_overtake
from graphcap._trace.observer import Observer, current_observer
from graphcap._trace.record.inner_captures import InnerCaptures
from graphcap._trace.record.pending import Pending
from graphcap._trace.record.rehearsals import Rehearsals
from graphcap._trace.tracer import Tracer, current_tracer
from graphcap._warp.hooks import patcher
from graphcap._warp.ops.basic import If, While, carry_over, primitive_of
from graphcap._warp.runtime import handle_of
from graphcap.errors import NotCapturableError

if TYPE_CHECKING:
    from graphcap._torch.dispatch import TorchOps
    from graphcap._torch.tripwire import Tripwire

claim = Claim()
"""The recorder that is open, or about to be, holds this claim."""


class Phase(enum.Enum):
    CLOSED = enum.auto()
    RECORDING = enum.auto()
    STOPPED = enum.auto()
    """Work runs as it comes. The hooks stay only so that the arena hears of arrays that the step's own graph needs."""


class Recorder:
    """Implements ``Listener``."""

    defers = True
    """This is False for a recorder that runs each op at once."""

    def __init__(self, device: wp.Device | None, is_following: bool = False, beside_capture: bool = False) -> None:
        self.is_following = is_following
        self.primitives: dict[Hashable, Any] = {}
        self.packers: dict[Hashable, Callable[..., Op]] = {}
        self.arena = Arena(beside_capture)
        self.recording = Recording()
        self.pending = Pending(self.recording, device)
        self.captures = InnerCaptures(self.recording, self.pending, self.arena)
        self.rehearsals = Rehearsals(self.recording, remembers=is_following)
        self.skips = True
        """If this is False, the body of each ``skip_unless`` is recorded as ordinary work."""
        self.tracer: Tracer | None = None
        """This is the tracer of a capture. Recording begins before tracing does, and ends after it."""
        self.torch: TorchOps | None = None
        self._mode: TorchOps | Tripwire | None = None
        self.cause: Cause | None = None
        """This cause rules out a replay of the call."""
        self.splits: list[Cause] = []
        """The host has needed the pending work for each of these."""
        self.loops: list[Any] = []
        self.sealed_ops: list[Op] = []
        """Sealed calls have launched these ops, which are in none of the plan's own graphs."""
        self._is_sealed = self._has_missed_work = False
        self._phase = Phase.CLOSED

    def restart(self, runner: Runner) -> None:
        """Forget a finished call, to record the next."""
        self.pending.restart(runner)
        self.arena.recycle()
        self.cause, self.splits = None, []

    def open(self, records_torch: bool) -> None:
        """Start recording. The caller has taken ``claim`` for this recorder."""
        self._phase = Phase.RECORDING
        if _torch.uses_cuda() or (records_torch and _torch.loaded()):
            if _torch.usable():
                self._mode = self.torch = self.torch or _torch.dispatch.TorchOps(self, records_torch)
            else:
                self._mode = self._mode or _torch.tripwire.Tripwire()  # type: ignore[no-untyped-call]
            self._mode.enter()
        patcher.install(self)

    @contextmanager
    def opened(self, records_torch: bool) -> Iterator[None]:
        with Undoing(self.end):
            claim.wait_for(self)
            self.open(records_torch)
            yield

    def close(self) -> None:
        """Run what is pending, and stop recording. Called again after an interrupt, it finishes the job."""
        if claim.is_held_by(self):
            try:
                if self._phase is not Phase.CLOSED:
                    with self.pending.lock:
                        self._stop()
            finally:
                self._phase = Phase.CLOSED
                patcher.uninstall()
                self.arena.end_call()
                self.pending.release(self._is_unplanned)
                self.captures.take_memory()
                claim.release(self)

    def end(self) -> None:
        """Close the recorder, and let go of the call's tracer and of torch's dispatch mode."""
        try:
            self.close()
        finally:
            self.tracer = None
            if self.torch is not None:
                self.torch.statements = None
            let_go(self.pending.lock)  # an interrupt may have left it taken
            if self._mode is not None:
                self._mode.leave()

    def _stop(self) -> None:
        self._phase, active.thread = Phase.STOPPED, 0
        if self.recording.bodies:
            self.flush()
        self.pending.run()
        self.captures.realize()

    @property
    def _is_unplanned(self) -> bool:
        """Return whether no plan will come of this call, and take over its memory and streams."""
        return self.is_following or self.cause is not None

    # Recording

    def takes(self, device: Device, stream: int | None, name: str) -> bool:
        """Return whether work on this device and stream can be recorded."""
        pending = self.pending
        if pending.device is None:
            pending.adopt(device)
        if self._phase is not Phase.RECORDING:
            return False
        if device is not pending.device:
            self.interrupt(Code.SECOND_DEVICE, name, str(device), str(pending.device))
            return False
        pending.streams.add(stream)
        self._has_missed_work |= self._is_sealed
        return not self._is_sealed

    def record(
        self, primitive: Primitive, data: object, stream: int | None, bodies: tuple[tuple[Op, ...], ...] = ()
    ) -> bool:
        """Record an op. Return False if the caller must run it now instead."""
        if self._is_sealed and primitive.device is (self.pending.device or primitive.device):
            self.sealed_ops.append(Op(primitive, data, bodies))
            return False
        if not self.takes(primitive.device, stream, primitive.name):
            return False
        if not self.is_following and (tracer := current_tracer() or self.tracer) and tracer.is_interrupted():
            self.refuse(Code.INTERRUPTED, severity=Severity.PASSING)
        op = Op(primitive, data, bodies, None if self.is_following else here())
        recording = self.recording
        if not primitive.in_body and recording.bodies:
            recording.leave_bodies()
            if recording.bodies and not (primitive.in_graph and self.captures.is_innermost):
                self.interrupt(Code.ALLOCATES if primitive.in_graph else Code.OUTSIDE_GRAPHS, primitive.name)
                return False
        if self._phase is Phase.RECORDING:
            recording.ops.append(op)
        return self._phase is Phase.RECORDING

    def record_conditional(self, device: Device, flag: int, stream: int | None, calls: list[Call | None]) -> bool:
        """Record the user's own ``wp.capture_while``, which has one of ``calls``, or ``wp.capture_if``, with two."""
        if self._is_sealed:
            self.interrupt(Code.READS_BACK, severity=Severity.EAGER)
            return False
        if not self.takes(device, stream, "a conditional"):
            self.refuse(
                Code.SECOND_DEVICE, "a conditional", str(device), str(self.pending.device), severity=Severity.EAGER
            )
            return False
        bodies = []
        for call in calls:
            body = () if call is None else self.rehearsals.ops_of(call)
            if isinstance(body, Cause):
                self.give_up(body)
                return False
            bodies.append(body)
        kind, data = (While, (flag, 0, 0)) if len(bodies) == 1 else (If, (flag,))
        return self.record(primitive_of(kind, device), data, stream, tuple(bodies))

    def begin_capture(self, device: Device, stream: wp.Stream, begin: Callable[[], None]) -> bool:
        """Begin to record a capture of the step's own. Return False if it has to be a real one."""
        if self.recording.bodies or not self.takes(device, handle_of(stream), "a capture"):
            return False
        self.captures.begin(device, stream, begin)
        return True

    def record_graph(self, graph: object, primitive: Primitive, stream: int | None) -> bool:
        ops = self.captures.ops_of(graph)
        if ops is None:
            return self.record(primitive, (graph,), stream)
        if not self.takes(primitive.device, stream, primitive.name):
            return False
        if self.recording.bodies and not all(op.primitive.in_body for op in ops):
            self.interrupt(Code.ALLOCATES, primitive.name, severity=Severity.EAGER)
            return False
        self.recording.ops += ops
        return True

    def hold(self, thing: object) -> None:
        """Keep the owner of some memory until the pending work has run. A plan knows all owners by itself."""
        if self._is_unplanned:
            self.pending.after(lambda: thing)

    def has_lent(self, array: wp.array) -> bool:
        """Tell whether an array is over a tensor whose memory the trace keeps for as long as ops need it."""
        script = None if self.tracer is None else self.tracer.script
        return script is not None and not self._is_unplanned and script.loans.tensor_under(array) is not None

    def unrecorded(self, function: Callable[..., T], *args: object) -> T:
        if active.listener is not self:
            return function(*args)
        thread, active.thread = active.thread, 0
        try:
            return function(*args)
        finally:
            if active.listener is self and self._phase is Phase.RECORDING:
                active.thread = thread

    # Causes

    def refuse(self, code: Code, *data: object, severity: Severity = Severity.HOST) -> None:
        """Rule out a replay of the call. Its work may stay pending."""
        self._meet(Cause(code, data, here(), severity), splits=False)

    def interrupt(self, code: Code, *data: object, severity: Severity = Severity.HOST) -> None:
        """Rule out a replay of the call, and run the pending work now."""
        self._meet(Cause(code, data, here(), severity), splits=True)

    def give_up(self, cause: Cause) -> None:
        """Rule out a replay, as a body cannot be conditional on the device, and so the host will read its flag."""
        self._meet(cause._replace(error=None), splits=True)  # a traceback would keep the instance alive

    def stop_tracing(self, cause: Cause) -> None:
        """Let the rest of the call run as a plain one, for a reason that says nothing about the step."""
        observer, self.cause = current_observer(), cause
        if isinstance(observer, Tracer):
            observer.note_cause(True, self._look_out)
        self._close_for_good(observer)

    def _close_for_good(self, observer: Observer | None) -> None:
        self.close()
        # Some ops take another path under any mode. But the end of an open scope would bring half of it back.
        if self._mode is not None and observer is not None and not observer.torch_scopes:
            self._mode.leave()

    def _meet(self, cause: Cause, splits: bool) -> None:
        lasting, device, observer = cause.severity > Severity.PASSING, self.pending.device, current_observer()
        if (lasting or splits) and self.tracer is not None and self.tracer.script is not None:
            self.tracer.script.pass_tests()  # no work may run before a rerun has its temporaries
        if lasting and self.recording.is_in(Body.REHEARSED):
            self.rehearsals.abandon(cause)
        stops = cause.severity is Severity.EAGER
        if self.recording.is_in(Body.CAPTURED) and (splits or stops):
            if not self.captures.is_innermost:
                if splits:
                    raise NotCapturableError(f"A conditional body cannot be recorded: {words_for(cause)}.")
                return
            cause, stops = cause._replace(severity=Severity.EAGER), True
        self._keep(cause)
        if lasting and isinstance(observer, Tracer):
            observer.note_cause(stops, self._look_out)
        if splits:
            self.splits.append(cause)
        if stops and not self.captures.any:
            self._close_for_good(observer)
        elif stops:
            with self.pending.lock:
                self._stop()
        elif splits:
            self.flush()
        elif lasting and device is not None and device.is_cpu:
            self.expose()

    def _keep(self, cause: Cause) -> None:
        """Keep the worst cause, and list each one for ``explain``."""
        survey = self.tracer and self.tracer.survey
        if survey and survey.excused is not None and self.cause is not None and not cause.in_body:
            self.cause = self.cause._replace(severity=max(self.cause.severity, cause.severity))  # it only follows
        else:
            self.cause = worst(self.cause, cause)
        if survey:
            survey.note(cause)

    def _look_out(self, stack: Stack) -> None:
        device = self.pending.device
        if device is not None and may_overtake(stack, device.is_cpu):
            self.expose()

    def expose(self) -> None:
        """Run the pending work, as something that passes no hook may be about to look at an array."""
        if self._phase is not Phase.RECORDING or self.pending.device is None:
            return
        if self.recording.may_leave_bodies:
            self.flush()
        elif self.recording.is_in(Body.REHEARSED) and current_tracer() is not None:
            self.interrupt(Code.READS_BACK)

    def catch_up(self) -> None:
        """Run the pending work now, but go on recording for a plan. Open bodies stay as they are."""
        with self.pending.lock:
            self.unrecorded(self.pending.run)

    def perform(self, work: Callable[[], T], hears_torch: bool) -> tuple[T, Any]:
        """Make a call at once and unrecorded. With ``hears_torch``, also return the torch ops that it has made."""
        mode = self.torch
        if not hears_torch or mode is None:
            return self.unrecorded(work), None
        if mode.outer_mode is not None:
            self.refuse(Code.TORCH_MODE, mode.outer_mode)
        with Undoing(functools.partial(setattr, mode, "heard", None)):
            mode.heard = heard = _torch.observed.ObservedOps()
            return self.unrecorded(work), heard

    def unheard(self, work: Callable[[], T]) -> T:
        """Make a call at once, and without the dispatch mode, under which some derivatives round in another way."""
        return self._without_mode(functools.partial(self.unrecorded, work))

    def sealed(self, work: Callable[[], T]) -> tuple[T, list[Op] | None]:
        """Make a call as ``unheard`` does, but note causes. Also return Warp's ops, or None if some work was no op."""
        first, self._has_missed_work = len(self.sealed_ops), False
        with Undoing(functools.partial(self._seal, False)):
            self._seal(True)
            return self._without_mode(work), None if self._has_missed_work else self.sealed_ops[first:]

    def _seal(self, is_on: bool) -> None:
        self._is_sealed = self.arena.is_bypassed = is_on

    def _without_mode(self, work: Callable[[], T]) -> T:
        if (mode := self.torch) is None:
            return work()
        if mode.outer_mode is not None:
            self.refuse(Code.TORCH_MODE, mode.outer_mode)
        mode.is_used = True
        with Undoing(mode.come_back) as block:
            mode.leave()
            result = work()
            if self._phase is Phase.CLOSED and self.tracer is not None and not self.tracer.torch_scopes:
                block.undos.clear()  # the call has met a cause, and the rest of the step is eager's
            return result

    def take_over(self, old: Blocks, new: Blocks) -> None:
        """Fill this call's temporaries from those of the replay that it finishes."""
        self.unrecorded(carry_over, old, new)
        self.pending.is_held_back = False

    def flush(self) -> None:
        """Run the pending work now."""
        with self.pending.lock:
            self.recording.leave_bodies()
            self.unrecorded(self.pending.run)
            if not self.recording.bodies and not self.captures.any:
                self.unrecorded(self.pending.release, self._is_unplanned)


def own_recorder() -> Recorder | None:
    """Return the recorder of this thread's work."""
    return cast("Recorder | None", own_listener())
