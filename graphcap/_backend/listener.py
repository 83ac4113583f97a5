"""Who, if anyone, is noting device work instead of running it."""

from threading import get_ident
from typing import Any


class _Slot:
    """There is one listener at most, because Warp's current device and stream are process-wide."""

    __slots__ = ("listener", "thread")

    def __init__(self) -> None:
        self.listener: Any = None
        self.thread = 0


slot = _Slot()


def is_noting() -> bool:
    """Whether this thread's device work is being noted for a graph of graphcap's."""
    return slot.thread == get_ident()


def run_in_order(function: Any, *args: Any) -> Any:
    """Make a call that is not noted, after the noted work that another thread has pending.

    That thread's step may have started this one, and then expects its earlier launches to come first.
    """
    listener = slot.listener
    if listener is None:
        return function(*args)
    with listener.lock:
        listener.make_way()
        return function(*args)
