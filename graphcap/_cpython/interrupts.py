"""Keeps graphcap sound when a signal handler runs, and perhaps raises, between any two instructions.

``try`` and ``finally`` cannot do that, as the exception may land just before the one or inside the other. So whatever
changes shared state first lists how to undo it, and each enclosing block finishes what the inner ones have not.
"""

import inspect
import itertools
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from graphcap._cpython import frames
from graphcap._cpython._memory import WORDS, first_local


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Undoing] = []


_open = _Open()


class Undoing:
    """This block calls its functions at the end, last first. Each must do no harm if called early or twice.

    One with no functions, around all the others, makes up for an interrupt in the outermost of those.
    """

    __slots__ = ("_blocks", "undos")

    def __init__(self, *undos: Callable[[], object]) -> None:
        self.undos, self._blocks = list(undos), _open.blocks

    def __enter__(self) -> "Undoing":
        self._blocks.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        blocks = self._blocks
        while self in blocks:  # it is not, if it lay in a generator that is only being collected now
            undos = blocks[-1].undos
            while undos:
                try:
                    undos[-1]()
                except Exception as error:
                    del undos[len(undos) - (not is_interrupt(error)) :]
                    self.__exit__()
                    raise
                undos.pop()
            blocks.pop()


def let_go(lock: "threading.RLock") -> None:
    while lock._is_owned():  # type: ignore[attr-defined]
        lock.release()


def unlocking(lock: "threading.RLock") -> Undoing:
    """Put this around ``with lock``. In Python 3.14 a handler can raise once that has the lock, before its block."""
    return Undoing() if lock._is_owned() else Undoing(lambda: let_go(lock))  # type: ignore[attr-defined]


class Claim(dict[int, object]):
    """This lock is taken and names its holder in one step, so that it is never unknown who must release it."""

    def take(self, holder: object) -> bool:
        return self.setdefault(0, holder) is holder

    def wait_for(self, holder: object) -> None:
        while not self.take(holder):
            time.sleep(1e-4)

    def is_held_by(self, holder: object) -> bool:
        return self.get(0) is holder

    def release(self, holder: object) -> None:
        if self.get(0) is holder:
            del self[0]


_FRAME_OR_TUPLE = frozenset({id(FrameType), id(tuple)})


def is_handler(frame: FrameType) -> bool:
    """Return whether a running frame is a signal handler's, which is given the frame that it interrupts."""
    code = frame.f_code
    if not code.co_cellvars and not code.co_flags & inspect.CO_VARARGS:
        base, caller = first_local(frame), id(frame.f_back)
        slots = WORDS[base : base + code.co_argcount]
        if caller not in slots and caller | 1 not in slots:  # the bit marks a borrowed reference
            return False
    return is_signal_handler(frames.arguments_in(frame))


def is_signal_handler(arguments: list[object]) -> bool:
    """Python hands a handler the signal's number and a frame, after anything that is bound to it."""
    if _FRAME_OR_TUPLE.isdisjoint(map(id, map(type, arguments))):
        return False
    given = [item for value in arguments for item in (value[-2:] if type(value) is tuple else (value,))]
    return any(type(frame) is FrameType and type(number) is int for number, frame in itertools.pairwise(given))


def has_handlers() -> bool:
    """Return whether a signal may run any of the program's Python."""
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(callable(handler) and handler is not signal.default_int_handler for handler in handlers)


def came_from_a_handler(error: BaseException) -> bool:
    return any(_ran_as_a_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _ran_as_a_handler(frame: FrameType) -> bool:
    if arguments := frames.arguments_in(frame):
        return is_signal_handler(arguments)
    # Under a trace function, Python 3.11 now and then clears the variables of a handler that has raised.
    handlers = map(signal.getsignal, signal.valid_signals() if frame.f_code.co_argcount else ())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception came from outside the code in which it was raised."""
    return isinstance(error, KeyboardInterrupt) or came_from_a_handler(error)
