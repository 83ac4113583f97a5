"""Runs the Python of a conditional body once, to get its ops and to learn whether the device may skip or repeat it.

Only a trace can tell that a body leaves Python state alone, and tracing is slow. So in a followed call, a body that
has passed keeps a guard, and runs untraced while that holds. The guard leaves out arrays' addresses, which decide
nothing in Python. Once a number has made it miss, the body's numbers are treated as variables.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from graphcap._guards.guards import Guard, build_guard
from graphcap._guards.kinds import NUMBERS
from graphcap._ir.causes import Abandon, Cause
from graphcap._ir.listener import Call
from graphcap._ir.ops import Body, Op, Recording
from graphcap._trace import conditional_bodies
from graphcap._trace.observer import visibly
from graphcap._trace.tracer import Tracer, current_tracer

_MOST_MISSES = 3
_MOST_BODIES = 4096


class _EveryLabel(frozenset[str]):
    def __contains__(self, label: object) -> bool:
        return True


_EVERY_LABEL = _EveryLabel()


class Rehearsals:
    def __init__(self, recording: Recording, remembers: bool) -> None:
        self._recording, self._remembers = recording, remembers
        self._abandoned: Cause | None = None
        self._guards: dict[Any, list[Guard]] = {}
        self._misses: dict[Any, int] = {}

    def ops_of(self, call: Call) -> tuple[Op, ...] | Cause:
        """Return the ops of a body of the user's own conditional. In a capture, plain code also runs it just once."""
        if not self._recording.is_in(Body.CAPTURED):
            return self.rehearse(call)
        with self._recording.body(Body.CAPTURED) as ops:
            visibly(*call)
        return tuple(ops)

    def rehearse(self, call: Call, users_call: Call | None = None) -> tuple[Op, ...] | Cause:
        """Return the ops of a body that the device may skip or repeat, or the reason why it may not.

        ``users_call`` is the user's own call within ``call``, to which a loop's ``call`` adds the iteration numbers.
        """
        with self._recording.body(Body.REHEARSED) as ops:
            cause = self._trace(conditional_bodies.rehearse, call, users_call)
        cause, self._abandoned = cause or self._abandoned, None  # the body may have swallowed the Abandon
        return cause or tuple(ops)

    def abandon(self, cause: Cause) -> NoReturn:
        self._abandoned = cause
        raise Abandon(cause)

    def changes_state(self, call: Call) -> bool:
        """Call a body for real, and tell whether it has left Python state changed."""
        return self._trace(conditional_bodies.perform, call, None) is not None

    def _trace(self, method: Callable[..., Cause | None], call: Call, users_call: Call | None) -> Cause | None:
        if (outer := current_tracer()) is not None:
            return method(outer, *call)
        numbers, users_call = users_call and call[1][3:], users_call or call
        key = (getattr(users_call[0], "__code__", type(users_call[0])), method, numbers)
        misses, number_changed = self._misses.get(key, 0), False
        for guard in self._guards.get(key, ()):
            if type(found := guard.check(*users_call)) is list:
                self._misses[key] = 0
                visibly(*call)
                return None
            number_changed |= guard.about[found[0]].cls in NUMBERS
        tracer = Tracer(varying=_EVERY_LABEL if number_changed and misses < _MOST_MISSES else frozenset())
        tracer.inputs.guards_array_addresses = False
        try:
            cause: Cause | None = tracer.trace(users_call, lambda: method(tracer, *call))
            if self._remembers and cause is None and tracer.is_complete and misses < _MOST_MISSES:
                self._remember(key, tracer)
                self._misses[key] = misses + 1
            return cause
        finally:
            tracer.release()

    def _remember(self, key: object, tracer: Tracer) -> None:
        if len(self._guards) >= _MOST_BODIES:
            self._guards, self._misses = {}, {}
        tracer.inputs.require_distinct(tracer.access.written_owners())
        guard = build_guard(tracer.inputs.scope, tracer.inputs.checks, (), set())
        self._guards[key] = [guard, *self._guards.get(key, ())][:_MOST_MISSES]
