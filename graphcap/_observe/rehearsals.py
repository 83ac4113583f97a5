"""Conditional bodies in a call that is not watched as a whole.

Only a watcher can tell that a body leaves Python state alone, and watching is slow. So a body that has passed keeps a
guard, and runs unwatched while that holds. The guard leaves out arrays' addresses, which decide nothing in Python.
Once a number has made it miss, the body's numbers are followed as variables.
"""

from collections.abc import Callable
from typing import Any

from graphcap._observe.guards import Guard, build_guard
from graphcap._observe.hazards import Hazard
from graphcap._observe.kinds import NUMBERS
from graphcap._observe.watcher import Call, Watcher, visibly

_MOST_MISSES = 3
_MOST_BODIES = 4096


class _EveryPath:
    def __contains__(self, label: object) -> bool:
        return True


_EVERY_PATH = _EveryPath()


class Rehearsals:
    def __init__(self) -> None:
        self.remembers = False
        self._guards: dict[Any, list[Guard]] = {}
        self._misses: dict[Any, int] = {}

    def watch(self, method: Callable[..., Hazard | None], call: Call, roots: Call | None) -> Hazard | None:
        """``roots`` is the user's own call within ``call``; a loop's ``call`` adds the iteration numbers."""
        numbers, roots = roots and call[1][3:], roots or call
        key = (getattr(roots[0], "__code__", type(roots[0])), method, numbers)
        misses, number_changed = self._misses.get(key, 0), False
        for guard in self._guards.get(key, ()):
            if type(found := guard.check(*roots)) is list:
                self._misses[key] = 0
                visibly(*call)
                return None
            number_changed |= guard.about[found[0]].cls in NUMBERS
        watcher = Watcher(varying=_EVERY_PATH if number_changed and misses < _MOST_MISSES else ())
        watcher.inputs.holds_arrays = False
        try:
            hazard: Hazard | None = watcher.watch(roots, lambda: method(watcher, *call))
            if self.remembers and hazard is None and watcher.is_complete and misses < _MOST_MISSES:
                self._remember(key, watcher)
                self._misses[key] = misses + 1
            return hazard
        finally:
            watcher.release()

    def _remember(self, key: Any, watcher: Watcher) -> None:
        if len(self._guards) >= _MOST_BODIES:
            self._guards, self._misses = {}, {}
        watcher.inputs.require_distinct(watcher.access.written_owners())
        guard = build_guard(watcher.inputs.scope, watcher.inputs.checks, (), set())
        self._guards[key] = [guard, *self._guards.get(key, ())][:_MOST_MISSES]
