"""Tells whether a call is of a callable that the user has listed in ``trust=`` or in ``host=``."""

import contextlib
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._context.options import Vouched
from graphcap._cpython.interrupts import Undoing
from graphcap._guards import places
from graphcap._guards.kinds import C_FUNCTIONS, receiver_of
from graphcap._guards.places import MISSING


class Listed(NamedTuple):
    function: Any
    receiver: Any
    """This is ``MISSING`` if the user has listed a function, or a method of all instances."""
    is_host: bool


class _Inner(threading.local):
    listed: tuple[Listed, ...] = ()


_inner = _Inner()


@contextlib.contextmanager
def vouching(callables: Sequence[Vouched]) -> Iterator[None]:
    """List these callables too, for a stage that runs inline in another's trace."""
    before = _inner.listed
    with Undoing(lambda: setattr(_inner, "listed", before)):
        _inner.listed = (*before, *_listed(callables))
        yield


def _listed(callables: Sequence[Vouched]) -> list[Listed]:
    return [Listed(*parts_of(each.function), each.is_host) for each in callables]


def parts_of(function: Any) -> tuple[Any, Any]:
    """Return what every look-up of a method gives alike, and its receiver."""
    if type(function) in C_FUNCTIONS and (receiver := receiver_of(function)) is not None:
        owner = receiver if isinstance(receiver, type) else type(receiver)
        return places.lookup(owner, function.__name__), receiver
    if type(function).__name__ == "instancemethod":  # which is how pybind11 keeps a method
        return function.__func__, MISSING
    return (function.__func__, function.__self__) if type(function) is types.MethodType else (function, MISSING)


class VouchedCallables:
    def __init__(self, callables: Sequence[Vouched]) -> None:
        self._listed = _listed(callables)

    def __bool__(self) -> bool:
        return bool(self._listed or _inner.listed)

    def match(self, callee: Any, args: Sequence[Any]) -> Listed | None:
        """Return the entry that covers a call. Of several, one of ``host=`` wins, as to make a call assumes less."""
        if not self:
            return None
        function, receiver = parts_of(callee)
        receiver = args[0] if receiver is MISSING and args else receiver
        same = (each for each in (*self._listed, *_inner.listed) if each.function is function)
        fitting = (each for each in same if each.receiver is MISSING or each.receiver is receiver)
        return max(fitting, key=lambda each: each.is_host, default=None)
