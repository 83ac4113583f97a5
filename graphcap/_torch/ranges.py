"""Opens and closes the profiler's ranges in a replay. Each of torch's optimisers has two, which cost microseconds."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_ENTERS, _EXITS = "_record_function_enter_new", "_record_function_exit"
_closed: set[int] = set()


def for_a_replay(op: Any) -> Callable[..., Any]:
    """Return a function that acts as this op of the profiler does, and is quick while no profiler is running."""
    return _Enter(op) if op.__name__ == _ENTERS else functools.partial(_exit, op) if _EXITS in op.__name__ else op


class _Enter:
    def __init__(self, op: Any) -> None:
        self._op = op
        self._closed: object = None
        """This range has been closed, and stands for all that are opened while no profiler would see them."""

    def __call__(self, *args: object) -> object:
        if torch._C._autograd._profiler_enabled():
            return self._op(*args)
        if self._closed is None:
            getattr(torch.ops.profiler, _EXITS)(closed := self._op(*args))
            self._closed = closed
            _closed.add(id(closed))
        return self._closed

    def __del__(self, forget: Callable[[int], None] = _closed.discard) -> None:
        forget(id(self._closed))


def _exit(op: Any, handle: object) -> None:
    if id(handle) not in _closed:
        op(handle)
