"""Lets a replay tell whether another thread or a handler has changed the Python state that it began with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap._guards.guards import Guard
from graphcap._guards.kinds import Kind, kind_of, same_value
from graphcap._guards.refs import Check, GlobalScope, Ref, compile_checks, in_order
from graphcap._ir.listener import Call
from graphcap._trace.recall import Readings


def readings_from(readings: Readings, wanted: Sequence[Ref]) -> Callable[[list[Any]], Readings]:
    """Return a function that fills what the guard found into the readings, in place of their refs."""
    places = {ref: index for index, ref in enumerate(wanted)}
    return lambda found: {key: found[places[item]] if type(item) is Ref else item for key, item in readings.items()}


def staleness_test(
    scope: GlobalScope, whole: Guard, checks: Sequence[Check], wanted: Sequence[Ref]
) -> Callable[[Call, list[Any]], bool]:
    """Return a test that asks the guard again, and after a miss only the checks that a replay cannot affect."""

    @functools.cache
    def steady() -> tuple[list[Check], list[int]]:
        """List those checks, and where the guard puts the numbers and the arrays that Python state holds."""
        unsteady: set[Ref] = set()
        for ref in in_order((*wanted, *(ref for check in checks for ref in (check.ref, *check.needs))), set()):
            is_unsteady = ref.is_volatile or ref.is_derived or ref.kind in (Kind.TENSOR, Kind.OPAQUE)
            unsteady.update([ref] if is_unsteady or not unsteady.isdisjoint(ref.needs) else [])
        inputs = [
            at
            for at, ref in enumerate(wanted)
            if (ref.varies and not ref.is_derived) or (_may_be_an_array(ref) and unsteady.isdisjoint(ref.needs))
        ]
        return [check for check in checks if unsteady.isdisjoint((check.ref, *check.needs))], inputs

    @functools.cache
    def guard() -> Callable[..., Any]:
        return compile_checks(scope, steady()[0], [wanted[at] for at in steady()[1]])

    def is_stale(call: Call, found: list[Any]) -> bool:
        now, inputs = whole.check(*call), steady()[1]
        now = [now[at] for at in inputs] if type(now) is list else guard()(*call)
        return type(now) is not list or not all(map(_is_the_same, now, [found[at] for at in inputs]))

    return is_stale


def _may_be_an_array(ref: Ref) -> bool:
    """A guard takes any tensor or NumPy array that is like the traced one, so only its identity shows a change."""
    return not ref.is_volatile and ref.kind in (Kind.TENSOR, Kind.OPAQUE)


def _is_the_same(now: object, found: object) -> bool:
    if now is found or isinstance(found, np.ndarray) or kind_of(found) is Kind.TENSOR:
        return now is found
    return kind_of(found) is Kind.OPAQUE or same_value(now, found)
