"""Torch's ops that reach the dispatcher outside any statement, as those do that ``functools.reduce`` asks for."""

from typing import Any

from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import How, Planner, Work


class DispatchedOps:
    """Implements ``Statements`` of ``_torch/dispatch.py``."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def work_for(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work | None:
        what = self._planner.operation_of(func.overloadpacket.__name__, func, args, kwargs)
        return self._planner.operation(what, How(Role.TORCH, is_torch=True, precedes_bodies=True))

    def lend(self, tensor: Any) -> bool:
        return self._planner.script is not None and self._planner.script.loans.lend(tensor)
