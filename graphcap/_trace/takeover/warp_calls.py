"""Decides whether a call of Warp's is recorded as ops, or has to be a statement that each replay makes again."""

from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.statements import Role
from graphcap._rules.of_warp import works_on_the_cpu
from graphcap._trace.takeover.planner import How, Planner, is_data
from graphcap._warp.runtime import process_state, runtime

_ALLOCATE = (wp.array, wp.empty, wp.zeros, wp.ones, wp.full)


class WarpCalls:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._state_at_start = planner, process_state()

    def how(self, function: Any, code: Code | None, given: list[Any], kwargs: dict[str, Any]) -> How | None:
        """Return None if the call is to be recorded as ops. ``code`` says why it always needs the host, if it does."""
        planner = self._planner
        values = [*given, *kwargs.values()]
        flat = [item for value in values for item in (value if type(value) in (list, tuple) else (value,))]
        has_data = code is None and not self._lend(list(filter(is_data, flat)), kwargs)
        pairs = zip(self._state_at_start, process_state(), strict=True)
        if runtime().tape is not None or not all(old is None or old == new for old, new in pairs):
            return None
        if code is not None or function is wp.to_torch:
            return How(Role.HOST, waits=True, reads_back=code)
        if planner.is_beside_a_gpu and works_on_the_cpu(function, given, kwargs):
            return How(Role.HOST, waits=True)
        if not has_data and function in (wp.launch, wp.launch_tiled):  # numbers are bound into the graph
            flat = [item for item in flat if kind_of(item) is Kind.ARRAY]
            flat.append(given[1] if len(given) > 1 else kwargs.get("dim"))
        numbers = planner.variables.within(item for item in flat if not is_data(item))
        is_needed = has_data or any(variable.keeps_changing for variable in numbers)
        if is_needed and not has_data and function in _ALLOCATE:
            planner.has_sized = True
            is_needed = not planner.hints.fixes_sizes
        return How(Role.HOST, waits=True, is_optional=True) if is_needed else None

    def _lend(self, data: list[Any], kwargs: dict[str, Any]) -> bool:
        """Let ops point into these tensors. Return False if the call must be made again with each replay's own."""
        planner, script = self._planner, self._planner.script
        if not data or script is None or script.is_sealed or not planner.hints.lends:
            return not data
        for tensor in data:
            if kind_of(tensor) is not Kind.TENSOR or not _torch.tensors.is_ordinary(tensor):
                return False
            _, device, needs_grad = _torch.tensors.kind(tensor)
            # Warp gives a tensor that requires a gradient a ``grad``, and takes that along.
            takes_grad = needs_grad if kwargs.get("requires_grad") is None else kwargs["requires_grad"]
            if takes_grad or (device.type == "cpu") != planner.is_on_cpu:
                return False
        return all(map(script.loans.lend, data))
