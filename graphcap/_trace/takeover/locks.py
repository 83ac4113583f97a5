"""A lock lets other threads see and change the step's state in mid-call, so the step's Python has to run.

Those of ``logging`` only keep records from mixing, and are taken and released by host calls. A replay that is
interrupted lets go of those that it holds.
"""

import _thread
import logging
import threading
from types import FrameType
from typing import Any

from graphcap._trace.observer import traced

TYPES = (_thread.RLock, _thread.LockType)


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks: list[Any] = []


held = _Held()


def is_of_logging(frame: FrameType | None) -> bool:
    """Return whether it is the ``logging`` module that takes or releases a lock in this frame."""
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame is not None and frame.f_globals is vars(logging)


def acquire(lock: Any, *args: object, **kwargs: object) -> bool:
    is_taken: bool = lock.acquire(*args, **kwargs)
    held.locks += [lock] if is_taken else []
    return is_taken


def release(lock: Any) -> None:
    if lock in held.locks:
        held.locks.remove(lock)
    lock.release()


def release_all() -> None:
    while held.locks:
        held.locks.pop().release()


class Scope:
    """Takes a lock's place in a ``with`` statement, so that the tracer sees its two calls."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock

    @traced
    def __enter__(self) -> object:
        return self.lock.acquire()

    @traced
    def __exit__(self, *_: object) -> None:
        self.lock.release()


class Unseen:
    """Hides a lock from the tracer. It only keeps two threads from filling one cache, so a replay has no need of it."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> object:
        return self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
