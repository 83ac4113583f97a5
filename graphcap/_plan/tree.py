"""A plan with host work is a tree of paths, each from a trace of its own. A path may end by joining another."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._cpython.warning_hook import redirecting
from graphcap._ir.listener import Call
from graphcap._ir.statements import Method, Way
from graphcap._plan.path import Path
from graphcap._plan.verify_steps import Verifier
from graphcap._plan.walk import SideExit, Walk
from graphcap._trace.takeover import locks
from graphcap._trace.takeover.joins import Meetings
from graphcap._trace.takeover.vouched import Vouched

MOST_PATHS = 64
_MOST_OUTCOMES = 16
_FREE_PATHS = 12
_REPLAYS_PER_PATH = 4
_REPLAYS_PER_LOST_EXIT = 50
_NOTHING = contextlib.nullcontext()


class Tree:
    def __init__(self, device: wp.Device, meetings: Meetings, method: Method) -> None:
        self.device, self.meetings, self.method = device, meetings, method
        self.paths: list[Path] = []
        self.plans: list[Any] = []
        """Those of all paths but the first."""
        self.labels: set[str] = set()
        """The numbers that the next path is to treat as variables."""
        self.replays = self.lost_exits = 0
        self.likely: Sequence[int] = ()
        """The paths that the last replay took."""
        self.uses_torch = method.by_calls and _torch.usable() is not None
        self.differentiates = self.orders_streams = False
        self._in_order: Callable[..., Any] | None = None
        self._caller: Any = None
        self.vouched: Vouched = {}

    def add(self, path: Path, side: SideExit | None = None) -> None:
        """The way to it comes last, should this be interrupted."""
        self.differentiates |= self.uses_torch and any(statement.retains for statement in path.statements)
        if self.differentiates and self._caller is None:
            self._caller = _torch.training.passes.Caller()
        self.orders_streams |= path.orders_streams
        self._in_order = self._in_order or path.in_order
        self.paths.append(path)
        self.labels |= path.labels
        self.meetings.points.update(path.points)
        if side is not None:
            side.path.ways.setdefault(side.exit.at, []).append(Way(len(self.paths) - 1, side.exit.at))

    def replay(self, found: list[Any], call: Call, verifier: Verifier | None) -> Any:
        """The call's result, or a ``SideExit``."""
        device = self.device
        is_ordered = not self.uses_torch or device.is_cpu or device.stream.is_blocking
        grad = self.uses_torch and _torch.loaded().is_grad_enabled()
        locks.held.locks.clear()
        try:
            with (
                _NOTHING if is_ordered else _torch.primitives.on_stream(device, device.stream.cuda_stream),
                _torch.training.handover.replaying(self._caller, verifier.faults if verifier else None)
                if self.differentiates
                else _NOTHING,
            ):
                run = Walk(self, found, call, verifier).run
                outcome = redirecting(run) if self._in_order is None else redirecting(self._in_order, run)
            if type(outcome) is SideExit and outcome.exit.error is not None and self.uses_torch:
                _torch.loaded().set_grad_enabled(grad)  # an interrupt may have left a scope open
            return outcome
        except BaseException:
            locks.release_all()
            if self.uses_torch:
                _torch.modes.recover(grad)
            raise

    def may_grow(self, side: SideExit) -> bool:
        """A trace costs tens of eager calls, so beyond the first few, paths must be earned by replays."""
        is_crowded = len(side.path.ways.get(side.exit.at, ())) >= _MOST_OUTCOMES
        most = min(_FREE_PATHS + self.replays // _REPLAYS_PER_PATH, MOST_PATHS)
        return side.is_at_a_test and not is_crowded and len(self.paths) < most

    @property
    def is_a_loss(self) -> bool:
        """Each exit that leaves no path behind has cost a trace for nothing."""
        return self.lost_exits > 4 + self.replays // _REPLAYS_PER_LOST_EXIT
