"""Makes a call of a function that the user has listed in ``host=``, in a trace and in each replay.

The function may change its arguments, where a plan counts on all that the step reads staying as it is. So each call is
watched. If it does something that the plan cannot keep up with, its result is a ``Surprise``. That fails the test which
follows every result, and the rerun after the side exit finishes the call with what the surprise holds.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import warp as wp

from graphcap import _torch
from graphcap._cpython.interrupts import Undoing
from graphcap._cpython.references import count_of, is_held_only_by
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.listener import Call
from graphcap._trace.access import Access
from graphcap._trace.journal import same_items

_HOLDERS = (list, dict, set, collections.deque, collections.defaultdict, collections.OrderedDict)
_MOST_ITEMS = 4096
"""No replay copies a longer container in case a host function changes it."""


class Auditor(Protocol):
    """Under ``verify()``, this checks that the host functions of one replay keep the user's word."""

    def make(self, name: str, call: Call) -> Any: ...
    def note_change(self, name: str) -> None: ...
    def compare(self, access: Access) -> None:
        """The rerun has come to the next call that ``make`` has made."""


class _Current(threading.local):
    has_changed: Callable[[], bool] = bool
    """This tells whether the Python state that the running replay relies on has changed since it began."""
    auditor: Auditor | None = None


current = _Current()


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """Set a field of ``current`` for a while."""
    with Undoing(functools.partial(setattr, current, name, getattr(current, name))):
        setattr(current, name, value)
        yield


class Surprise:
    """Holds the outcome of a call that rules out a replay."""

    def __init__(
        self, code: Code, result: Any, error: Exception | None, parts: Sequence[Any] = (), states: Sequence[Any] = ()
    ) -> None:
        """The call was given these ``parts``, and has left them in these ``states`` if it has changed any."""
        self.code, self._result, self._error, self._parts, self._states = code, result, error, parts, states
        self._held_back: list[tuple[Any, list[Any]]] = []

    def hold_back(self, holders: Sequence[Any], before: Sequence[list[Any]]) -> None:
        """Undo the changes to older containers until the rerun comes to the call, so it reads what the replay did."""
        for holder, contents in zip(holders, before, strict=True):
            if not same_items(contents, after := places.snapshot(holder)):
                self._held_back.append((holder, after))
                places.restore(holder, contents)

    def deliver(self, parts: Sequence[Any]) -> Any:
        """Repeat the outcome with the step's own parts, of which the call may have had copies."""
        own = {id(copy): part for copy, part in zip(self._parts, parts, strict=False) if copy is not part}
        while self._held_back:
            places.restore(*self._held_back.pop())
        for part, state in zip(parts, self._states, strict=False):
            _restore(part, [_exchanged(item, own) for item in state])
        error, self._error = self._error, None
        if error is not None:
            raise error
        return _exchanged(self._result, own)


def _exchanged(value: Any, own: dict[int, Any], depth: int = 8) -> Any:
    """Return a value in which the objects with these ids have been replaced. Lists and dicts are edited in place."""
    if id(value) in own or not (own and depth and _is_a_nest(value)):
        return own.get(id(value), value)
    before = places.snapshot(value)
    if same_items(before, after := [_exchanged(item, own, depth - 1) for item in before]):
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), after)
    places.restore(value, after)
    return value


def _is_a_nest(value: object) -> bool:
    return type(value) in (list, dict, tuple) or (issubclass(type(value), tuple) and hasattr(type(value), "_make"))


class HostFunction(NamedTuple):
    function: Any
    name: str
    keywords: tuple[str, ...]
    """The last arguments go by these names."""
    uses_result: bool
    routes: Sequence[tuple[int, ...]]
    """These lead from the arguments to the step's own lists and dicts, of which a replay has only copies."""
    takes_objects: bool
    """It is given an older object or container, through which it may change what the step reads."""
    given_back: set[int]
    """The traced call has returned the tensors at these positions of ``parts_in``."""

    def __call__(self, older: Sequence[Any], *given: Any) -> Any:
        """Make the call for a replay. The step has met the ``older`` objects before it, and the call can reach them."""
        auditor, holders = current.auditor, [holder for holder in map(_holder_of, older) if len(holder) <= _MOST_ITEMS]
        before = list(map(places.snapshot, holders))
        try:
            result = self._watched(given, auditor, False)
        except Exception as error:
            if not (self.takes_objects and current.has_changed()):
                raise
            result = Surprise(Code.HOST_CHANGES, None, error)
        else:
            if not ((self.takes_objects or auditor is not None) and current.has_changed()):
                return result
        if auditor is not None and not self.takes_objects:
            auditor.note_change(self.name)
        surprise = result if type(result) is Surprise else Surprise(Code.HOST_CHANGES, result, None)
        surprise.hold_back(holders, before)
        return surprise

    def traced(self, *given: Any) -> Any:
        """Make the call for a trace, on which no replay relies."""
        return self._watched(given, None, True)

    def containers_in(self, given: Sequence[Any]) -> list[Any]:
        return [functools.reduce(_item, route, given) for route in self.routes]

    def parts_in(self, given: Sequence[Any]) -> list[Any]:
        """List what the call is watched for changing: the step's own containers, and the tensors."""
        items = _items_of(given, containers := self.containers_in(given))
        return containers + [item for item in items if kind_of(item) is Kind.TENSOR and _torch.tensors.is_plain(item)]

    def _watched(self, given: Sequence[Any], auditor: Auditor | None, is_traced: bool) -> Any:
        parts, split = self.parts_in(given), len(given) - len(self.keywords)
        call = self.function, tuple(given[:split]), dict(zip(self.keywords, given[split:], strict=True))
        items, before = _items_of(given, parts[: len(self.routes)]), list(map(_state_of, parts))
        try:
            result = [call[0](*call[1], **call[2]) if auditor is None else auditor.make(self.name, call)]
        except Exception as error:
            if after := _undo_changes(parts, before):
                return Surprise(Code.HOST_CHANGES, None, error, parts, after)
            raise
        if not self.uses_result:
            result[0] = None
        if after := _undo_changes(parts, before):
            return Surprise(Code.HOST_CHANGES, result[0], None, parts, after)
        tensors = list(enumerate(parts))[len(self.routes) :]
        if is_traced:
            self.given_back.update(at for at, tensor in tensors if _holds_any(result[0], {id(tensor)}))
        apart = {id(tensor) for _, tensor in tensors} - {id(tensor) for at, tensor in tensors if at in self.given_back}
        if _shares_a_dict(result) or _holds_any(result[0], apart | {id(item) for item in items if type(item) is list}):
            return Surprise(Code.HOST_GIVES, result[0], None, parts)
        return result[0]


def _holder_of(older: Any) -> Any:
    """Return the container that has an object's state, which is empty if there is none to copy."""
    return older if type(older) in _HOLDERS else () if (names := places.instance_dict(older)) is None else names


def _items_of(values: Sequence[Any], containers: Sequence[Any]) -> list[Any]:
    """List the arguments, and all that their tuples and the step's own containers hold."""
    items = [item for container in (values, *containers) for item in places.snapshot(container)]
    for item in items:
        items += item if type(item) is tuple else ()
    return items


def _holds_any(value: Any, ids: set[int], depth: int = 8) -> bool:
    items = places.snapshot(value) if ids and depth and _is_a_nest(value) else ()
    return id(value) in ids or any(_holds_any(item, ids, depth - 1) for item in items)


def _item(container: Any, at: int) -> Any:
    return places.snapshot(container)[at]


def _state_of(part: Any) -> list[Any]:
    """A tensor's state is its layout, its flag and its attributes. Its contents are no Python state."""
    if type(part) in (list, dict):
        return places.snapshot(part)
    return [part.data, _torch.tensors.kind_and_shape(part), part.requires_grad, *places.snapshot(vars(part))]


def _is_unchanged(part: Any, before: list[Any], after: list[Any]) -> bool:
    if type(part) in (list, dict):
        return same_items(before, after)
    return before[1] == after[1] and same_items(before[3:], after[3:])


def _restore(part: Any, state: list[Any]) -> None:
    if type(part) in (list, dict):
        places.restore(part, state)
        return
    data, _, requires_grad, *attributes = state
    if _torch.tensors.extent(data) != _torch.tensors.extent(part):
        part.data = data
    if part.is_leaf and part.requires_grad != requires_grad:
        part.requires_grad = requires_grad
    places.restore(vars(part), attributes)


def _undo_changes(parts: Sequence[Any], before: Sequence[list[Any]]) -> list[list[Any]]:
    """Return the new states if any has changed. A rerun may get these very parts from the log, as they were."""
    after = list(map(_state_of, parts))
    if all(map(_is_unchanged, parts, before, after)):
        return []
    for part, state in zip(parts, before, strict=True):
        _restore(part, state)
    return after


def _shares_a_dict(holder: Any, is_shared: bool = False, depth: int = 8) -> bool:
    """The step gets a copy of each dict in a result, which will only do if nothing else can reach the original."""
    keys = holder if type(holder) is dict else range(len(holder))
    for key in keys if depth else ():
        cls: Any = type(holder[key])
        if cls in (list, dict) or issubclass(cls, tuple):
            is_held = is_shared or not is_held_only_by(functools.partial(holder.__getitem__, key), [holder])
            if (is_held and type(holder[key]) is dict) or _shares_a_dict(holder[key], is_held, depth - 1):
                return True
    return False


def routes_in(values: Any, older: Container[int], varying: Container[int], depth: int = 9) -> Iterator[tuple[int, ...]]:
    """Yield the way to each new list and dict in these values, without entering one whose items vary."""
    for at, value in enumerate(places.snapshot(values) if depth else ()):
        is_own = type(value) in (list, dict) and id(value) not in older
        if is_own:
            yield (at,)
        if (is_own or type(value) is tuple) and id(value) not in varying:
            yield from ((at, *route) for route in routes_in(value, older, varying, depth - 1))


def holders_of(values: Sequence[Any], containers: Sequence[Any], older: Container[int]) -> list[int]:
    """Count the references to the step's own containers and Warp arrays, to tell whether a call keeps one."""
    items = _items_of(values, containers)
    own = [*containers, *(item for item in items if type(item) is wp.array and id(item) not in older)]
    return [count_of(functools.partial(own.__getitem__, at)) for at in range(len(own))]
