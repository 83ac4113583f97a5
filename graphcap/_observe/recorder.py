"""The recorder: notes a call's device work instead of running it, and runs it the moment that it has to."""

import enum
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from graphcap._backend import intercept, torch_state
from graphcap._backend.footprint import Span
from graphcap._backend.gate import site_of
from graphcap._backend.listener import slot
from graphcap._backend.ops import If, Op, Site, While, issue_all
from graphcap._backend.runtime import Array, Device, Stream, current_stream, handle_of, run_joined, stream_of
from graphcap._memory.arena import Arena
from graphcap._observe.hazards import Abandon, Hazard, Severity, here
from graphcap._observe.rehearsals import Rehearsals
from graphcap._observe.watcher import Call, Watcher, active_watcher, visibly
from graphcap.errors import NotCapturableError

Runner = Callable[[Sequence[Op], int | None], object]

claim = threading.Lock()
"""Held by whoever is about to record. The recorder releases it."""


class Body(enum.Enum):
    REHEARSED = enum.auto()
    """Eager code might run it any number of times, so it is given up if it needs the host."""
    OPTIONAL = enum.auto()
    """Eager code runs it once, so if it needs the host it becomes ordinary work."""
    CAPTURED = enum.auto()
    """Eager code would record it too, so it may not need the host."""


class _Open(NamedTuple):
    kind: Body
    ops: list[Op]


class Recorder:
    defers = True
    """False for a listener that runs each op at once."""

    def __init__(self, arena: Arena, sites: dict[Any, Site], device: Device | None = None) -> None:
        self.arena, self.sites = arena, sites
        self.packers: dict[Any, Any] = {}
        self.wants_packers = False
        self.runner: Runner = issue_all
        self.splits_on_cpu = False
        self.rehearsals = Rehearsals()
        self.stand_ins: Any = None
        self.torch: Any = None
        self.drafts: Any = None
        self.lock = threading.RLock()
        self.device: Device | None = None
        self.stream: Stream | None = None
        self.streams: set[int | None] = set()
        self.record: list[Op] = []
        self.ops = self.record
        """Where the next op goes: the record, or an open body."""
        self.done = 0
        self.hazard: Hazard | None = None
        self.splits: list[Hazard] = []
        self.loops: list[Any] = []
        self.escaped: list[Span] = []
        self.is_open = False
        self._bodies: list[_Open] = []
        self._releases: list[Callable[[], object]] = []
        self._swaps = intercept.SWAPS
        self._abandoned: Hazard | None = None
        self._stopped = False
        if device is not None:
            self._adopt(device)

    def _adopt(self, device: Device) -> None:
        self.device, self.stream = device, current_stream(device)
        self.streams.add(handle_of(self.stream))

    def restart(self) -> None:
        """Forget a finished call, to note the next."""
        self.ops = self.record = []
        self.done, self.hazard, self.splits, self.escaped = 0, None, [], []
        self.streams = {handle_of(self.stream)}

    def open(self, records_torch: bool) -> None:
        """Start noting. The caller has acquired ``claim``."""
        self.is_open, self._stopped = True, False
        if torch_state.uses_cuda() or (records_torch and torch_state.loaded()):
            if self.torch is None:
                self.torch = torch_state.support("ops").TorchOps(self, records_torch)
                self._swaps = intercept.SWAPS + self.torch.swaps
            self.torch.enter()
        intercept.install(self, self._swaps)

    def close(self) -> None:
        """Run what is pending, and stop noting."""
        if self.is_open:
            drafted = self.drafts is not None and self.drafts.any
            try:
                with self.lock:
                    self._stopped, slot.thread = True, 0
                    if self._bodies or self.stand_ins is not None:
                        self._unwrap()
                        self.flush()
                    self._run(self.runner)
                    if drafted:
                        self.drafts.realize()
            finally:
                self.is_open = False
                intercept.uninstall(self._swaps)
                claim.release()
                self.end_allocations()
                self._release()
                if drafted:
                    self.drafts.take_memory(self.arena)
        if self.torch is not None:
            self.torch.leave()

    def end_allocations(self) -> None:
        self.escaped += self.arena.end_call()

    # Noting

    def note(self, site: Site, data: Any, stream: int | None, bodies: tuple[tuple[Op, ...], ...] = ()) -> bool:
        """False if the op was not noted, and must be run by the caller now."""
        if not self.takes(site.device, stream, site.name):
            return False
        op = Op(site, data, bodies, "" if self.wants_packers else here())
        if self.stand_ins is not None:
            op = self.stand_ins.redirect(op)
        if not site.in_body and self._bodies:
            if site.hoisted and self.may_leave_bodies():
                self.record.append(op)
                return True
            if not self.may_leave_bodies():
                cause = "allocates scratch memory" if site.in_graph else "cannot be part of a graph"
                if not site.in_graph or self.drafts is None or not self.drafts.is_innermost(self.ops):
                    self.interrupt(f"calls {site.name}, which {cause},")
                    return False
            else:
                self._unwrap()
        if not self._stopped:
            self.ops.append(op)
        return not self._stopped

    def takes(self, device: Device, stream: int | None, what: str) -> bool:
        """Whether work on this device and stream can be noted."""
        if self.device is None:
            self._adopt(device)
            if self.hazard is not None and not self._bodies:  # it was judged before the device was known
                self._report(self.hazard, splits=False)
        if self._stopped:
            return False
        if device is not self.device:
            self.interrupt(f"runs {what} on {device} beside its work on {self.device}")
            return False
        self.streams.add(stream)
        return True

    def join_streams(self, *handles: int | None) -> bool:
        """False if the caller must order the streams itself, as there is nothing noted to order."""
        self.streams.update(handles)
        return self.drafts is not None and self.drafts.is_open

    def after_pending(self, release: Callable[[], object]) -> None:
        self._releases.append(release)

    def hold(self, thing: object) -> None:
        """Keep the owner of some memory until the pending work has run. A capture knows all owners by itself."""
        if self.wants_packers or self.hazard is not None:
            self._releases.append(lambda: thing)

    def unnoted(self, function: Callable[..., Any], *args: Any) -> Any:
        thread = slot.thread
        if not self.is_open or slot.listener is not self:
            return function(*args)
        slot.thread = 0
        try:
            return function(*args)
        finally:
            if slot.listener is self and not self._stopped:
                slot.thread = thread

    # Conditionals

    @property
    def is_rehearsing(self) -> bool:
        return any(body.kind is Body.REHEARSED for body in self._bodies)

    @property
    def is_in_capture(self) -> bool:
        """Whether plain code would be inside a capture here, where the host cannot read a flag."""
        return any(body.kind is Body.CAPTURED for body in self._bodies)

    def may_leave_bodies(self) -> bool:
        return all(body.kind is Body.OPTIONAL for body in self._bodies)

    @contextmanager
    def body(self, kind: Body) -> Iterator[list[Op]]:
        ops = self.begin_body(kind)
        try:
            yield ops
        finally:
            self.end_body(ops)

    def begin_body(self, kind: Body) -> list[Op]:
        self.ops = []
        self._bodies.append(_Open(kind, self.ops))
        return self.ops

    def end_body(self, ops: list[Op]) -> bool:
        """False if the body has become ordinary work."""
        if not self._bodies or self._bodies[-1].ops is not ops:
            return False
        self._bodies.pop()
        self.ops = self._bodies[-1].ops if self._bodies else self.record
        return True

    def make_unconditional(self, start: int) -> None:
        """Move the open body's ops from ``start`` on ahead of the conditional."""
        self.record += self.ops[start:]
        del self.ops[start:]

    def _unwrap(self) -> None:
        if self._bodies and self.may_leave_bodies():
            for body in self._bodies:
                self.record += body.ops
            self._bodies, self.ops = [], self.record

    def rehearse(self, call: Call, roots: Call | None = None) -> tuple[Op, ...] | Hazard:
        """The ops of a body that the device may skip or repeat, or the reason why it may not.

        ``roots`` is the user's own call within ``call``, whose parameter names make the better messages.
        """
        watcher = active_watcher()
        with self.body(Body.REHEARSED) as ops:
            hazard = watcher.rehearse(*call) if watcher else self.rehearsals.watch(Watcher.rehearse, call, roots)
        hazard, self._abandoned = hazard or self._abandoned, None  # the body may have swallowed the Abandon
        return hazard or tuple(ops)

    def changes_state(self, call: Call) -> bool:
        """Call a body for real, and tell whether it has left Python state changed."""
        watcher = active_watcher()
        return bool(watcher.perform(*call) if watcher else self.rehearsals.watch(Watcher.perform, call, None))

    def note_conditional(self, flag: Array, stream: Stream | None, calls: Sequence[Call | None]) -> bool:
        """The user's own ``wp.capture_while`` (one body) or ``wp.capture_if`` (two)."""
        handle = handle_of(stream or current_stream(flag.device))
        if not self.takes(flag.device, handle, "a conditional"):
            self.refuse("uses two devices", Severity.EAGER)
            return False
        bodies = []
        for call in calls:
            if call is not None and self.is_in_capture:
                with self.body(Body.CAPTURED) as ops:
                    visibly(*call)
                bodies.append(tuple(ops))
            elif isinstance(outcome := () if call is None else self.rehearse(call), Hazard):
                self.give_up(outcome)
                return False
            else:
                bodies.append(outcome)
        if len(bodies) == 1:
            return self.note(site_of(While, flag.device), (flag.ptr, 0, 0), handle, tuple(bodies))
        return self.note(site_of(If, flag.device), (flag.ptr,), handle, tuple(bodies))

    # The step's own graphs

    def begin_draft(self, stream: Stream, begin: Callable[[], None]) -> bool:
        return self.drafts is not None and bool(self.drafts.begin(stream, begin))

    def end_draft(self) -> Any:
        return None if self.drafts is None else self.drafts.end()

    def is_drafting(self, stream: int | None) -> bool:
        return self.drafts is not None and self.drafts.is_open

    def note_graph(self, graph: Any, site: Site, stream: int | None) -> bool:
        ops = None if self.drafts is None else self.drafts.ops_of(graph)
        if ops is None:
            return self.note(site, (graph,), stream)
        if not self.takes(site.device, stream, site.name):
            return False
        if self._bodies and not all(op.site.in_body for op in ops):
            self.interrupt("launches a graph that allocates", eager=True)
            return False
        self.ops += ops
        return True

    # Hazards

    def refuse(self, what: str, severity: Severity = Severity.HOST) -> None:
        """The call cannot be replayed. On CUDA, work stays pending unless the hazard could touch it."""
        self._report(Hazard(what, here(), severity), splits=False)

    def interrupt(self, what: str, eager: bool = False) -> None:
        """The call cannot be replayed, and the pending work must run now."""
        self._report(Hazard(what, here(), Severity.EAGER if eager else Severity.HOST), splits=True)

    def give_up(self, hazard: Hazard) -> None:
        """A body cannot be conditional on the device, so the host will read its flag."""
        self._report(hazard._replace(error=None), splits=True)  # a traceback would keep the instance alive

    def _report(self, hazard: Hazard, splits: bool) -> None:
        lasting = hazard.severity > Severity.PASSING
        if lasting and self.is_rehearsing:
            self._abandoned = hazard._replace(what=hazard.what.removesuffix(" in a conditional body"))
            raise Abandon(self._abandoned)
        on_cuda = self.device.is_cuda if self.device is not None else True
        stops = hazard.severity is Severity.EAGER or (lasting and not on_cuda and not self.splits_on_cpu)
        if self.is_in_capture and (splits or stops):
            if self.drafts is None or not self.drafts.is_innermost(self.ops):
                if splits:
                    raise NotCapturableError(f"A conditional body cannot be recorded: {hazard}.")
                return
            hazard, stops = hazard._replace(severity=Severity.EAGER), True
        if self.hazard is None or self.hazard.severity is Severity.PASSING:
            self.hazard = hazard
        elif hazard.severity > self.hazard.severity:
            self.hazard = hazard._replace(what=f"{str(self.hazard).removeprefix('it ')}, and it {hazard.what}")
        if lasting and (watcher := active_watcher()) is not None:
            watcher.note_hazard(stops)
        if splits:
            self.splits.append(hazard)
        if stops and not (self.drafts is not None and self.drafts.any):
            self.close()
        elif stops or splits:
            self._unwrap()
            self.flush()
            if stops:  # the hooks stay, but only so that the arena hears of arrays that the step's own graph needs
                self._stopped, slot.thread = True, 0
                self.drafts.realize()

    # Running

    def flush(self) -> None:
        with self.lock:
            if self.stand_ins is not None:
                self.stand_ins, stand_ins = None, self.stand_ins
                self.record += stand_ins.copies_back()
            self.unnoted(self._run, self.runner)
            if not self._bodies and not (self.drafts is not None and self.drafts.any):
                self.unnoted(self._release)

    def make_way(self) -> None:
        """Another thread has work that may rely on ours. The caller holds the lock."""
        self._run(issue_all)

    def take_pending(self) -> list[Op]:
        end = len(self.record)
        pending, self.done = self.record[self.done : end], end
        return pending

    def _run(self, runner: Runner) -> None:
        if self.done < len(self.record):
            pending = self.take_pending()
            if len(self.streams) == 1 and stream_of(self.device) is self.stream:
                runner(pending, handle_of(self.stream))
            else:
                run_joined(self.device, tuple(self.streams), lambda stream: runner(pending, stream))

    def _release(self) -> None:
        while self._releases:
            self._releases.pop(0)()
            # A stream among them may be gone now. Later work names its streams again.
            self.streams = {handle_of(self.stream)} if self.hazard is not None or self.wants_packers else self.streams
