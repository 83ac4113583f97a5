"""Pauses the process's other Python threads for a moment, each at the next call that it makes.

Some state belongs to the whole process. While a stream is capturing, another thread's wait for the device fails, and
so does its random draw in torch. No lock can prevent that, as those threads know nothing of graphcap.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from graphcap._cpython._memory import VERSION, WORDS
from graphcap._cpython.interrupts import Undoing

_LONGEST_PAUSE = 10.0
"""A paused thread may hold a lock that the pausing one needs, so it goes on after so many seconds."""
_LONGEST_WAIT = 1.0
_GRACE = 0.02
"""A thread that stays at one instruction for so many seconds is asleep, or past the start of a long call."""

_Place = tuple[str, int, int]
_sleeps_at: dict[_Place, bool] = {}
"""This says, for each place at which a thread has been found, whether it has always stayed there."""
_turn_began = 0.0


def renew_turn() -> None:
    """Give other threads their turn now, so that none claims the GIL during the next few instructions.

    Python does not switch threads within ``n += 1``, unless a trace function runs between its instructions.
    """
    global _turn_began
    if time.perf_counter() - _turn_began > sys.getswitchinterval() / 2 and threading.active_count() > 1:
        time.sleep(0)
        _turn_began = time.perf_counter()


@contextlib.contextmanager
def pausing(is_busy: Callable[[FrameType], bool], is_exempt: Callable[[], bool]) -> Iterator[bool]:
    """Yield True if no other thread can start a call until the block ends.

    A thread whose innermost frame ``is_busy`` must leave that first. ``is_exempt`` is asked in each thread.
    """
    own, resumed, paused = threading.get_ident(), threading.Event(), set[int]()
    if len(sys._current_frames()) == 1:
        yield True
        return

    def pause(*_: object) -> None:
        if (thread := threading.get_ident()) != own and not is_exempt():
            paused.add(thread)
            resumed.wait(_LONGEST_PAUSE)
            resumed.set()

    with Undoing(resumed.set) as block:
        yield _call_in_all_threads(pause, block) and _wait_for_others(own, paused, is_busy)


def _wait_for_others(own: int, paused: set[int], is_busy: Callable[[FrameType], bool]) -> bool:
    """A thread may be in the middle of a call that it made before it could be paused."""
    began, first = time.monotonic(), dict[int, _Place]()
    while True:
        frames = {thread: frame for thread, frame in sys._current_frames().items() if thread != own}
        places = {thread: (f.f_code.co_filename, f.f_code.co_firstlineno, f.f_lasti) for thread, f in frames.items()}
        first = first or places
        _sleeps_at.update((place, False) for thread, place in first.items() if places.get(thread) != place)
        awake = [thread for thread in frames if thread not in paused]
        waited, is_any_busy = time.monotonic() - began, any(is_busy(frames[thread]) for thread in awake)
        if not is_any_busy and (waited > _GRACE or all(_sleeps_at.get(places[thread]) for thread in awake)):
            for thread in awake:
                _sleeps_at.setdefault(places[thread], first.get(thread) == places[thread])
            return True
        if waited > _LONGEST_WAIT:
            return False
        time.sleep(1e-4)


def _monitor_calls(callback: Callable[..., None], block: Undoing) -> bool:
    monitoring: Any = vars(sys)["monitoring"]
    tool = next((number for number in (3, 5, 2) if monitoring.get_tool(number) is None), None)
    if tool is None:
        return False

    def remove() -> None:
        if monitoring.get_tool(tool) == __name__:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.CALL, None)
            monitoring.free_tool_id(tool)

    block.undos.append(remove)
    monitoring.use_tool_id(tool, __name__)
    monitoring.register_callback(tool, monitoring.events.CALL, callback)
    monitoring.set_events(tool, monitoring.events.CALL)
    return True


def _api(name: str, arguments: int) -> Callable[..., Any]:
    """Return a function of the interpreter's that takes and gives pointers, and is called with the GIL held."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)((name, ctypes.pythonapi))


def _thread_states() -> Iterator[int]:
    """No bytecode runs while C code consumes this, so no thread can end meanwhile."""
    head = map(_api("PyInterpreterState_ThreadHead", 1), [_api("PyInterpreterState_Get", 0)()])
    following = _api("PyThreadState_Next", 2)  # it ignores the second argument
    return itertools.takewhile(bool, itertools.accumulate(itertools.chain(head, itertools.repeat(None)), following))


@functools.cache
def _profile_slot() -> tuple[int, int]:
    """Return the word of a thread's state for its C profile function, and what ``sys.setprofile`` puts there."""
    found: list[tuple[int, int]] = []

    def look() -> None:
        sys.setprofile(marker := lambda *_: None)
        start = _api("PyThreadState_Get", 0)() >> 3
        slot = WORDS[start : start + 32].index(id(marker)) - 2  # the trace function lies between
        found.append((slot, WORDS[start + slot]))

    (thread := threading.Thread(target=look)).start()  # so this one keeps any profiler that it has
    thread.join()
    return found[0]


def _profile_calls(callback: Callable[..., None], block: Undoing) -> bool:
    """Python 3.11 sets another thread's profile function only through its C interface."""
    (slot, trampoline), own = _profile_slot(), _api("PyThreadState_Get", 0)()
    others = set(_thread_states()) - {own}
    if any(WORDS[(state >> 3) + slot] for state in others):
        return False

    def install(function: int | None, argument: int | None) -> None:
        living = filter(others.__contains__, _thread_states())
        list(map(_api("_PyEval_SetProfile", 3), living, itertools.repeat(function), itertools.repeat(argument)))

    block.undos.append(functools.partial(install, None, None))
    install(trampoline, id(callback))
    return True


_call_in_all_threads = _monitor_calls if VERSION >= (3, 12) else _profile_calls
