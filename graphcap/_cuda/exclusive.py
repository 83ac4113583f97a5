"""Gives one thread the device and torch's global state, for a capture or a self-check. It does not import torch."""

import contextlib
import functools
import gc
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType

from graphcap._cpython.interrupts import Undoing, unlocking
from graphcap._cpython.threads import pausing

_lock = threading.RLock()


class _Owner(threading.local):
    is_alone = False


_owner = _Owner()


@contextlib.contextmanager
def capture_streams() -> Iterator[None]:
    """Keep other threads off the streams on which graphcap captures, and off the autograd nodes made there."""
    with unlocking(_lock), _lock:
        yield


@contextlib.contextmanager
def exclusively() -> Iterator[bool]:
    """Pause other Python threads, and yield whether none of them can use the device until the block ends.

    The collector is held off, as a finalizer may wait for the device. Warnings are dropped: the work that is done in
    here gives its own when it is done for real.
    """
    if _owner.is_alone:
        yield True
        return
    with capture_streams(), Undoing(gc.enable if gc.isenabled() else gc.disable) as block:
        gc.disable()
        with pausing(_is_using_the_device, _is_in_a_backward_pass) as is_alone:
            block.undos.append(lambda: setattr(_owner, "is_alone", False))
            _owner.is_alone = is_alone
            with _without_warnings() if is_alone else contextlib.nullcontext():
                yield is_alone


def is_exclusive() -> bool:
    """Tell whether this thread has paused the others."""
    return _owner.is_alone


def _without_warnings() -> Undoing:
    """Drop all warnings. ``catch_warnings`` would make Python forget which it has shown, and so show them again."""
    block = Undoing(functools.partial(setattr, warnings, "filters", warnings.filters))
    warnings.filters = [("ignore", None, Warning, None, 0)]
    return block


def _is_in_a_backward_pass() -> bool:
    """Return whether autograd's engine runs this thread, which must go on as its pass may be the one being captured."""
    task = getattr(sys.modules.get("torch._C"), "_current_graph_task_id", None)
    return task is not None and task() != -1


def _is_using_the_device(frame: FrameType) -> bool:
    if frame.f_code.co_name == "_engine_run_backward":
        return not _is_in_a_backward_pass()  # or it waits for this very thread
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("torch", "warp") and frame.f_code.co_name.startswith("synchronize")
