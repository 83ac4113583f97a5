"""Decides whether a call of Warp's is recorded as ops, or has to be a statement that each replay makes again."""

from typing import Any

import warp as wp

from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.statements import Role
from graphcap._trace import host_calls
from graphcap._trace.takeover.planner import How, Planner, is_data
from graphcap._warp.runtime import process_state, runtime

_ALLOCATE = (wp.array, wp.empty, wp.zeros, wp.ones, wp.full)


class WarpCalls:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._state_at_start = planner, process_state()

    def how(self, function: Any, code: Code | None, given: list[Any], kwargs: dict[str, Any]) -> How | None:
        """Return None if the call is to be recorded as ops. ``code`` says why it always needs the host, if it does."""
        planner = self._planner
        pairs = zip(self._state_at_start, process_state(), strict=True)
        if runtime().tape is not None or not all(old is None or old == new for old, new in pairs):
            return None
        if code is not None or function is wp.to_torch:
            return How(Role.HOST, waits=True, reads_back=code)
        if planner.is_beside_a_gpu and host_calls.works_on_the_cpu(function, given, kwargs):
            return How(Role.HOST, waits=True)
        values = [*given, *kwargs.values()]
        flat = [item for value in values for item in (value if type(value) in (list, tuple) else (value,))]
        has_data = any(map(is_data, flat))
        if not has_data and function in (wp.launch, wp.launch_tiled):  # numbers are bound into the graph
            flat = [item for item in flat if kind_of(item) is Kind.ARRAY]
            flat.append(given[1] if len(given) > 1 else kwargs.get("dim"))
        is_needed = has_data or any(variable.is_restless for variable in planner.variables.within(flat))
        if is_needed and not has_data and function in _ALLOCATE:
            planner.has_sized = True
            is_needed = not planner.method.fixes_sizes
        return How(Role.HOST, waits=True, is_optional=True) if is_needed else None
