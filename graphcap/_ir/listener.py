"""The seam between the hooks below and the recorder above, and the one place that says who is recording."""

import threading
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any, Protocol, TypeVar

from graphcap._cpython.interrupts import unlocking
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.ops import Device, Op, Primitive, Recording

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A callable of the user's, with its arguments."""
Space = tuple[str, int | None]
"""This pairs the native function that allocates with the CUDA context."""
T = TypeVar("T")


class Allocator(Protocol):
    def take(self, space: Space, size: int) -> int | None: ...
    def give_back(self, address: int) -> bool: ...


class PendingWork(Protocol):
    """The ops that have been recorded but not run. ``_trace/record/pending.py`` implements this."""

    lock: threading.RLock
    device: Any
    stream: Any
    streams: set[int | None]

    @property
    def recorded(self) -> int: ...
    def after(self, release: Callable[[], object]) -> None: ...
    def make_way(self) -> None: ...


class StepCaptures(Protocol):
    """The captures that the step has opened itself. ``_trace/record/inner_captures.py`` implements this."""

    @property
    def is_open(self) -> bool: ...
    @property
    def any(self) -> bool: ...
    def end(self) -> object: ...
    def ops_of(self, graph: Any) -> list[Op] | None: ...


class Listener(Protocol):
    """Takes one thread's device work in place of the device. See ``_trace/record/recorder.py``."""

    recording: Recording
    cause: Cause | None
    is_following: bool
    primitives: dict[Hashable, Any]
    packers: dict[Hashable, Callable[..., Op]]

    @property
    def arena(self) -> Allocator: ...
    @property
    def pending(self) -> PendingWork: ...
    @property
    def captures(self) -> StepCaptures: ...
    def takes(self, device: Device, stream: int | None, name: str) -> bool: ...
    def record(self, primitive: Primitive, data: object, stream: int | None) -> bool: ...
    def record_conditional(self, device: Device, flag: int, stream: int | None, calls: list[Call | None]) -> bool: ...
    def record_graph(self, graph: object, primitive: Primitive, stream: int | None) -> bool: ...
    def begin_capture(self, device: Device, stream: object, begin: Callable[[], None]) -> bool: ...
    def catch_up(self) -> None: ...
    def hold(self, thing: object) -> None: ...
    def has_lent(self, array: Any) -> bool: ...
    def unrecorded(self, function: Callable[..., T], *args: object) -> T: ...
    def refuse(self, code: Code, *data: object, severity: Severity = ...) -> None: ...
    def interrupt(self, code: Code, *data: object, severity: Severity = ...) -> None: ...


class _Active:
    """There is one listener at most, because Warp's current device and stream are process-wide."""

    __slots__ = ("listener", "thread")

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.thread = 0
        """The listener takes this thread's work. It is 0 while the listener itself runs work."""


active = _Active()


def is_recording() -> bool:
    """Tell whether this thread's device work is being recorded for a graph of graphcap's."""
    return active.thread == get_ident()


def own_listener() -> Listener | None:
    return active.listener if active.thread == get_ident() else None


def needs_host(code: Code, *data: object, severity: Severity = Severity.HOST) -> None:
    """Say that the running step is about to do something that its pending work must come before."""
    if (listener := own_listener()) is not None:
        listener.interrupt(code, *data, severity=severity)


def run_in_order(function: Callable[..., T], *args: object) -> T:
    """Make a call that is not recorded, after the work that another thread has pending.

    That thread's step may have started this one, and then expects its earlier launches to come first.
    """
    listener = active.listener
    if listener is None:
        return function(*args)
    with unlocking(listener.pending.lock), listener.pending.lock:
        listener.pending.make_way()
        return function(*args)
