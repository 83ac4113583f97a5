"""Handles the calls that the user has listed in ``trust=``. A trace makes them unseen, and a replay skips them."""

import functools
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap._context.caller import here
from graphcap._context.options import Vouched
from graphcap._context.scopes import is_verifying
from graphcap._cpython.frames import untraced
from graphcap._cpython.references import is_held_only_by
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._guards.places import MISSING
from graphcap._ir.causes import Code
from graphcap._ir.listener import own_listener
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python
from graphcap._trace.takeover import trusted_calls
from graphcap._trace.takeover.host_calls import HostCalls
from graphcap._trace.takeover.planner import Planner, Work
from graphcap._trace.takeover.trusted_calls import TrustedCall, TrustedCalls, TrustedOutcome
from graphcap._trace.takeover.vouched import VouchedCallables, parts_of
from graphcap._trace.variables.variables import is_scalar, is_warp_value

_MOST_PARTS = 20_000
_GUARDED_ALREADY = (Kind.VALUE, Kind.CONSTANT, Kind.BYTES, Kind.ARRAY, Kind.TENSOR)


class Trusted:
    """Handles the calls that the user has vouched for. It passes those of ``host=`` on to ``HostCalls``."""

    def __init__(self, access: Access, planner: Planner, callables: Sequence[Vouched]) -> None:
        self._access, self._script, self._callables = access, planner.script, VouchedCallables(callables)
        self._host_calls = HostCalls(access, planner)
        self.calls: TrustedCalls = {}
        self.before: TrustedCalls = {}
        """These are the trusted calls of the plan whose replay this trace repeats."""

    def has_any(self) -> bool:
        return bool(self._callables)

    def covers(self, callee: Any, args: Sequence[Any]) -> bool:
        return self._callables.match(callee, args) is not None

    def work_for(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any], uses_result: bool) -> Work | None:
        """Return work that makes a trusted call. None treats the call as not trusted, which is always right."""
        if (listed := self._callables.match(callee, args)) is None:
            return None
        if listed.is_host:
            return self._host_calls.work_for(listed, callee, args, kwargs, uses_result)
        inputs, parts, receiver = self._access.inputs, listed[:2], parts_of(callee)[1]
        given = [*([] if receiver is MISSING else [receiver]), *args, *kwargs.values()]
        if uses_result and not self._guard(given):
            return None
        for ref in filter(None, map(inputs.known.get, map(id, parts))):  # the user trusts this very object
            inputs.require_identity(ref)
        text = f"{trusted_calls.text_of(given, inputs.known)} {list(kwargs)}" if uses_result else ""
        call = TrustedCall(places.name_of(callee), here(), text, id(parts[0]))
        self._access.uncacheable_effects += 1

        def run() -> Any:
            if self._script is not None and self._script.is_catching_up and self._has_known_result(call, given):
                return self.before[call][0].value
            before, outcomes = is_verifying() and trusted_calls.digest(given), self.calls.setdefault(call, [])
            try:
                result = [callee(*args, **kwargs)]
            except Exception as error:
                outcomes.append(TrustedOutcome(f"the exception {type(error).__name__}"))
                raise
            writes = bool(before) and before != trusted_calls.digest(given)
            if not uses_result:
                outcomes.append(TrustedOutcome("no exception", None, writes))
                return None
            if (made := self._adopt(result, given, call.name)) is not None:
                refusals.append(made)
            value = result[0] if kind_of(result[0]) is Kind.VALUE else MISSING
            outcomes.append(TrustedOutcome(trusted_calls.text_of(result, inputs.known), value, writes))
            return result.pop()

        def work() -> Any:
            if (listener := own_listener()) is not None and not listener.recording.bodies:
                untraced(listener.catch_up)
            result = untraced(run) if listener is None else untraced(listener.unrecorded, run)
            for made in refusals:
                needs_python(Code.TRUSTED_MAKES, call.name, made)
            return result

        refusals: list[str] = []
        return work

    def _has_known_result(self, call: TrustedCall, given: Sequence[Any]) -> bool:
        """The replay has gone past this call, so the arrays no longer hold what it would have met."""
        outcomes = self.before.get(call, [])
        is_certain = len({outcome.text for outcome in outcomes}) == 1 and outcomes[0].value is not MISSING
        return is_certain and (not is_verifying() or trusted_calls.has_device_data(given))

    def _guard(self, given: Sequence[Any]) -> bool:
        """The result may follow from what the call is given: data by its value, and an older object by its identity."""
        access, known = self._access, self._access.known
        parts, todo = dict[int, Any](), list(given)
        for value in todo:
            kind, variable = kind_of(value), access.variables.live.get(id(value))
            is_fixed_tensor = kind is Kind.TENSOR and variable is not None and not variable.varies_with
            if variable is not None and not (is_scalar(value) or is_warp_value(value) or is_fixed_tensor):
                return False
            if id(value) in parts:
                continue
            parts[id(value)] = value
            if kind in CONTAINERS or (kind not in _GUARDED_ALREADY and id(value) not in known):
                if (inside := trusted_calls.insides(value)) is None:
                    return False
                access.use(value)
                todo += inside
            elif type(value) in (np.ndarray, bytearray):
                return False
        for value in parts.values():
            kind, ref = kind_of(value), known.get(id(value))
            if kind in (Kind.VALUE, Kind.BYTES):
                access.variables.pin_within([value])
            elif ref is not None and kind not in (*_GUARDED_ALREADY, *CONTAINERS):
                access.inputs.require_identity(ref)
        return True

    def _adopt(self, result: list[Any], given: Sequence[Any], name: str) -> str | None:
        """An object that something else holds too is an older one, so what the step reads of it is guarded.

        Returns the kind of a new object that no replay could stand in for.
        """
        inputs = self._access.inputs
        own = {id(part) for part in trusted_calls.parts_of(given, inputs.known)}
        new, older = _sorted_by_age(result, lambda key: key in own or key in inputs.known)
        for value in older:
            label = f"{name}()" if value is result[0] else f"a part of {name}()"
            if kind_of(value) is Kind.BYTES:
                inputs.learn(value, inputs.scope.constant(value), (), label)
            else:
                inputs.root(value, label)
        return next((type(part).__name__ for part in new if not _shows_all(part)), None)


def _shows_all(value: Any) -> bool:
    """Return whether a new object is known to be no view of anything older."""
    if type(value) is np.ndarray:
        return value.base is None and not value.dtype.hasobject
    is_plain = trusted_calls.insides(value) is not None and type(value) is not types.MappingProxyType
    return is_plain or kind_of(value) is Kind.ARRAY or is_warp_value(value)


def _sorted_by_age(result: list[Any], is_known: Callable[[int], bool]) -> tuple[list[Any], list[Any]]:
    """Return what only the result holds, cycles included, and the older objects that those hold."""
    found: dict[int, Any] = {}
    edges, todo = {id(result): _note_insides(result, found, is_known)}, list(found)
    for key in todo:
        if key not in edges and len(edges) < _MOST_PARTS:
            edges[key] = _note_insides(found[key], found, is_known)
            todo += edges[key]
    holders = defaultdict[int, list[int]](list)
    for holder, keys in edges.items():
        for key in keys:
            holders[key].append(holder)
    held = [key for key in holders if not is_held_only_by(functools.partial(found.get, key), [found, *holders[key]])]
    old = set[int]()
    for key in held:
        if key not in old:
            old.add(key)
            held += edges.get(key, ())
    new = [key for key in holders if key not in old]
    border = dict.fromkeys(key for holder in (id(result), *new) for key in edges.get(holder, ()) if key in old)
    return [found[key] for key in new], [found[key] for key in border]


def _note_insides(holder: Any, found: dict[int, Any], is_known: Callable[[int], bool]) -> list[int]:
    """Only ``found`` keeps them, so that their references can be counted."""
    items = [item for item in trusted_calls.insides(holder) or () if kind_of(item) not in (Kind.VALUE, Kind.CONSTANT)]
    found.update((id(item), item) for item in items if not is_known(id(item)))
    return [id(item) for item in items if id(item) in found]
