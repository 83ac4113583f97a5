"""Turns the calls that the user has listed in ``host=`` into statements, which each replay makes again."""

import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._context.caller import here, site
from graphcap._cpython.frames import untraced
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._guards.places import MISSING
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import Autograd, DynamicSize, DynamicValue, Effects, Role
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python
from graphcap._trace.takeover.host_functions import HostFunction, Surprise, current, holders_of, routes_in
from graphcap._trace.takeover.planner import How, Operation, Planner, Work
from graphcap._trace.takeover.vouched import Listed, parts_of
from graphcap._trace.variables.script import Script

_MOST_PARTS, _MOST_WATCHED = 200_000, 256
_MOST_RECALLED = 64
"""A rerun cannot be handed the earlier contents of a longer container. See ``_trace/recall.py``."""
_DATA = (Kind.VALUE, Kind.CONSTANT, Kind.TENSOR, Kind.ARRAY)
_MOST_LOOKS = 16
"""A trace looks for changed state after so many calls, as each look takes as long as a guard."""


def name_of_statement(callee: Any) -> str:
    """Return a name that none of torch's or Python's own calls has, as some of those get special treatment."""
    return f"{places.name_of(callee)} (in host=)"


def obstacle_in(access: Access, given: Sequence[Any]) -> tuple[Code, str] | None:
    """Return why no replay could give a host function these arguments, with the name of the guilty one."""
    if (odd := next(_unsupplied(access, given, 0), None)) is not None:
        return Code.HOST_TAKES, type(odd).__name__
    for name in ("stdout", "stderr"):  # any function may print, and a replay would not have redirected that
        if (place := (id(vars(sys)), name)) in access.written and access.first_read.get(place) is not vars(sys)[name]:
            return Code.HOST_READS, f"sys.{name}"
    changed = access.written_owners() | {holder for holder, _ in access.written}
    changed |= {key for key, items in access.inputs.listed.items() if len(items) > _MOST_RECALLED}
    for count, value in enumerate(_reachable(given) if changed else ()):
        if id(value) in changed or count > _MOST_PARTS:
            return Code.HOST_READS, getattr(access.known.get(id(value)), "label", type(value).__name__)
    return None


def _reachable(given: Sequence[Any]) -> Iterator[Any]:
    """Yield each object with Python state to which the arguments lead, beginning with the nearest."""
    todo, seen = list(given), set[int]()
    for value in todo:
        if id(value) in seen or ((kind := kind_of(value)) in _DATA and kind is not Kind.TENSOR):
            continue
        yield value
        seen.add(id(value))
        if kind is Kind.TENSOR:  # its attributes are Python state
            todo += vars(value).values()
        else:
            todo += (value.__closure__ or ()) if type(value) is types.FunctionType else gc.get_referents(value)


def _met_before(access: Access, given: Sequence[Any]) -> list[Ref]:
    """List the older objects and containers that the step has met so far, and to which the arguments lead."""
    live, borrowed = access.variables.live, access.variables.borrowed
    ids = (
        key
        for key in map(id, itertools.islice(_reachable(given), _MOST_PARTS))
        if key not in live and key not in borrowed
    )
    refs = (ref for ref in map(access.known.get, ids) if ref is not None and not ref.is_ignored)
    return list(itertools.islice((ref for ref in refs if ref.kind in (Kind.OBJECT, *CONTAINERS)), _MOST_WATCHED))


def _unsupplied(access: Access, values: Sequence[Any], depth: int) -> Iterator[Any]:
    """Yield the parts of the arguments that are neither data, nor variables, nor older objects."""
    for value in values:
        cls, kind = type(value), kind_of(value)
        if kind in _DATA or (id(value) in access.variables.live and kind is not Kind.BYTES):
            continue
        if id(value) in access.known and cls is not tuple:
            yield from [value] if depth and cls not in (list, dict, np.ndarray) else ()
        elif cls in (list, dict, tuple) and depth < 8:
            yield from _unsupplied(access, places.snapshot(value), depth + 1)
        else:
            yield value


def _is_an_object(ref: Ref) -> bool:
    """Tell whether the step may read state of an older object that a host function could change."""
    is_plain = ref.kind is Kind.OPAQUE and places.instance_dict(ref.value) is None
    return ref.kind not in _DATA and not is_plain


class HostCalls:
    def __init__(self, access: Access, planner: Planner) -> None:
        self._access, self._planner, self._looks = access, planner, 0

    def work_for(
        self, listed: Listed, callee: Any, args: Sequence[Any], kwargs: dict[str, Any], uses_result: bool
    ) -> Work | None:
        """Return work that makes the call a statement, or else rule out a replay and return None.

        A replay must not skip it as a traced call, as other calls of it may change the state that this one reads.
        """
        access, script, receiver = self._access, self._planner.script, parts_of(callee)[1]
        if script is None or not script.is_open:
            return None
        name, given = places.name_of(callee), [*([] if receiver is MISSING else [receiver]), *args, *kwargs.values()]
        if not self._planner.may_add_statements():
            needs_python(Code.HOST_INSIDE, name)
            return None
        if not script.is_catching_up and (obstacle := obstacle_in(access, given)) is not None:
            needs_python(obstacle[0], name, obstacle[1])
            return None
        for ref in filter(None, map(access.known.get, map(id, listed[:2]))):  # the user has listed this very object
            access.inputs.require_identity(ref)
        routes = list(routes_in(given, access.known, access.variables.live))
        function = HostFunction(listed.function, name, tuple(kwargs), uses_result, routes, False, set())
        containers = function.containers_in(given)
        if len(set(map(id, containers))) < len(containers):  # a replay would build one for each mention
            needs_python(Code.HOST_TAKES, name, "repeated list or dict")
            return None
        nests = [given, *containers, *(item for item in given if type(item) is tuple)]
        older = filter(None, (access.known.get(id(item)) for nest in nests for item in places.snapshot(nest)))
        function = function._replace(takes_objects=any(map(_is_an_object, older)))
        if (work := self._statement(script, function, given)) is None:
            needs_python(Code.HOST_TAKES, name, "object")
        return work

    def _statement(self, script: Script, function: HostFunction, given: list[Any]) -> Work | None:
        access, planner = self._access, self._planner
        refs = [self._container_ref(value) for value in given]
        older = _met_before(access, given) if function.takes_objects else []
        holes = ", ".join("{}" if ref is None else ref.name for ref in refs)
        operands = [value for value, ref in zip(given, refs, strict=True) if ref is None]
        make = functools.partial(self._make, script, function, given, [*filter(None, refs), *older])
        form = f"{access.inputs.scope.constant(function)}([{', '.join(ref.name for ref in older)}], {holes})"
        what = Operation(name_of_statement(function.function), form, operands, make)
        # A call that `retains` runs without the dispatch mode, and so its ops do not decide what statement it is.
        how = How(Role.HOST, True, retains=bool(_torch.usable()), takes_objects=True, keeps_objects=True)
        if (run := planner.operation(what, how._replace(may_use_torch=True))) is None:
            return None
        access.uncacheable_effects += 1

        def work() -> Any:
            if script.is_catching_up and current.auditor is not None:
                current.auditor.compare(access)
            result = run()
            script.writes_host_memory = True  # so a getter that is read from here on is asked in its turn
            if type(result) is not Surprise:
                return result
            _refuse(script, result.code, function.name)
            return result.deliver(function.parts_in(given))

        return work

    def _container_ref(self, value: Any) -> Ref | None:
        """The function gets an older container itself, where a call of torch's would get a copy."""
        ref = self._access.known.get(id(value))
        return (
            ref if ref is not None and ref.kind in CONTAINERS and id(value) not in self._access.variables.live else None
        )

    def _make(self, script: Script, function: HostFunction, given: list[Any], refs: list[Ref]) -> Any:
        """Make the call untraced, and complete its statement, which is the last one."""
        access, index, containers = self._access, len(script.statements) - 1, function.containers_in(given)
        script.refs.update((ref.name, ref) for ref in refs)
        script.amend(index, inputs=script.statements[index].inputs | {ref.name for ref in refs})
        self._looks += 1
        looks = self._looks <= _MOST_LOOKS and access.changed_by_others() is None
        holders, began = holders_of(given, containers, access.known), perf_counter()
        result = untraced(function.traced, *given)
        cause = Cause(Code.HOST_CALL, (script.statements[index].name,), here())
        script.amend(index, remark=Remark(cause, site(), True, 1, perf_counter() - began))
        if type(result) is Surprise:
            return result
        if looks and access.changed_by_others() is not None:
            return Surprise(Code.HOST_CHANGES if function.takes_objects else Code.HOST_IS_WRONG, result, None)
        if holders != holders_of(given, containers, access.known):
            return Surprise(Code.HOST_KEEPS, result, None)
        _describe(script, index, given, result)
        return result


def _describe(script: Script, index: int, given: Sequence[Any], result: Any) -> None:
    """Say of a statement that it may write and keep its tensors, and that its result may differ in each call."""
    taken = [part for part in _leaves(given) if kind_of(part) is Kind.TENSOR]
    made = [part for part in _leaves([result]) if kind_of(part) is Kind.TENSOR]
    ordinary = (tensor for tensor in taken if _torch.tensors.is_ordinary(tensor))
    written = frozenset(_torch.tensors.storage_span(tensor)[0] for tensor in ordinary)
    with_graphs = bool(taken or made) and _torch.loaded().is_grad_enabled()
    records = with_graphs and any(map(_torch.tensors.needs_grad, (*taken, *made)))
    varies_with: set[DynamicSize | DynamicValue] = {DynamicSize(index) for tensor in made if tensor.ndim}
    if type(result) is list or not made or len(made) < len(list(_leaves([result]))):
        varies_with.add(DynamicValue(index))
    script.amend(
        index,
        effects=Effects(written, draws=True, is_sealed=True),
        autograd=Autograd(records, records, records and _torch.casts.is_on()),
        varies_with=script.statements[index].varies_with | varies_with,
        keeps_operands=True,
        is_listed=True,
    )


def _leaves(values: Sequence[Any], depth: int = 9) -> Iterator[Any]:
    for value in values:
        if depth and (type(value) in (list, dict) or issubclass(type(value), tuple)):
            yield from _leaves(list(value.values()) if type(value) is dict else value, depth - 1)
        else:
            yield value


def _refuse(script: Script, code: Code, name: str) -> None:
    """Name the cause, in place of the one that the surprise itself has given where a result was expected."""
    recorder = script.recorder
    severity = max(Severity.HOST, recorder.cause.severity if recorder.cause else Severity.HOST)
    recorder.refuse(code, name)
    recorder.cause = Cause(code, (name,), here(), severity)
