"""The calls that the user has vouched for with ``trust=``. A trace makes them unseen, and a replay leaves them out."""

import hashlib
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._context.caller import here
from graphcap._context.scopes import is_verifying
from graphcap._cpython.frames import untraced
from graphcap._guards import places
from graphcap._guards.kinds import C_FUNCTIONS, CONTAINERS, Kind, kind_of, receiver_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Line
from graphcap._ir.listener import own_listener
from graphcap._trace.access import Access
from graphcap._trace.takeover.planner import Work

_DEEPEST = 4


class Vouched(NamedTuple):
    """What one call did, for ``verify()`` to compare."""

    name: str
    where: Line | None
    result: str
    writes: bool = False


def _parts(function: Any) -> tuple[Any, Any]:
    """What every look-up of a method gives alike, and its receiver."""
    if type(function) in C_FUNCTIONS and (receiver := receiver_of(function)) is not None:
        owner = receiver if isinstance(receiver, type) else type(receiver)
        return places.lookup(owner, function.__name__), receiver
    return (function.__func__, function.__self__) if type(function) is types.MethodType else (function, MISSING)


class Trusted:
    def __init__(self, access: Access, callables: Sequence[Any]) -> None:
        self._access, self._callables = access, list(map(_parts, callables))
        self.calls: set[Vouched] = set()

    def _match(self, callee: Any, args: Sequence[Any]) -> tuple[Any, Any] | None:
        function, receiver = _parts(callee)
        receiver = args[0] if receiver is MISSING and args else receiver
        same = (parts for parts in self._callables if parts[0] is function)
        return next((parts for parts in same if parts[1] is MISSING or parts[1] is receiver), None)

    def covers(self, callee: Any, args: Sequence[Any]) -> bool:
        return bool(self._callables) and self._match(callee, args) is not None

    def work_for(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any], uses_result: bool) -> Work | None:
        if not self._callables or (parts := self._match(callee, args)) is None:
            return None
        inputs = self._access.inputs
        for ref in filter(None, map(inputs.known.get, map(id, parts))):  # nothing has been said of its like
            inputs.require(ref, f"{ref.name} is not {inputs.scope.constant(ref.value)}")
        given, where = [*args, *kwargs.values()], here()
        name = getattr(callee, "__qualname__", None) or getattr(callee, "__name__", type(callee).__name__)
        for value in given if uses_result else ():
            self._guard(value, 0)
        self._access.upsets += 1

        def run() -> Any:
            listener = own_listener()
            if listener is not None and not listener.recording.bodies:
                listener.catch_up()
            before = _digest(given) if is_verifying() else None
            result = [callee(*args, **kwargs)]
            writes = before is not None and before != _digest(given)
            self.calls.add(Vouched(name, where, _text(result[0], 0) if uses_result else "", writes))
            if uses_result:
                self._adopt(result, f"{name}()", 0)
            return result.pop()

        return lambda: untraced(run) if (listener := own_listener()) is None else untraced(listener.unrecorded, run)

    def _guard(self, value: Any, depth: int) -> None:
        """The result may follow from the plain data that the call is given."""
        if kind_of(value) is Kind.VALUE:
            self._access.variables.pin_within([value])
        elif kind_of(value) in CONTAINERS and depth < _DEEPEST:
            self._access.variables.pin_itself(value)
            self._access.use(value)
            for item in places.snapshot(value):
                self._guard(item, depth + 1)

    def _adopt(self, holder: Any, label: str, depth: int) -> None:
        """An object that something else holds too is an older one, so what the step reads of it is guarded."""
        items = places.snapshot(holder)
        for at in range(len(items)):
            if kind_of(items[at]) is Kind.VALUE or id(items[at]) in self._access.known:
                continue
            if sys.getrefcount(items[at]) > 3:  # the holder, the listing and the argument
                self._access.inputs.root(items[at], label)
            elif kind_of(items[at]) in CONTAINERS and depth < _DEEPEST:
                self._adopt(items[at], f"an item of {label}", depth + 1)


def _text(value: Any, depth: int) -> str:
    kind = kind_of(value)
    if kind is Kind.VALUE:
        return repr(value)
    if kind in CONTAINERS and depth < _DEEPEST:
        return f"[{', '.join(_text(item, depth + 1) for item in places.snapshot(value))}]"
    if type(value) is np.ndarray:
        return f"an array with the hash {_digest([value])[:8]}"
    return f"the array at {value.ptr or 0:#x}" if type(value) is wp.array else f"a {type(value).__name__}"


def _digest(values: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        if kind_of(value) is Kind.TENSOR and _torch.usable() and _torch.tensors.is_ordinary(value):
            digest.update(repr(value.tolist()).encode())
        elif type(value) is wp.array or type(value) is np.ndarray:
            digest.update((value if type(value) is np.ndarray else value.numpy()).tobytes())
    return digest.hexdigest()
