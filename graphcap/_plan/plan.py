"""A plan: the tree of paths that serves the calls for which its guard holds. Each path comes from a trace of its own.

A step that never takes another way has a tree of one path. A path may end by joining another.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphcap import _torch
from graphcap._cpython.warning_hook import redirecting
from graphcap._ir.hints import Hints
from graphcap._ir.ledger import Ledger
from graphcap._ir.listener import Call
from graphcap._ir.prices import Price
from graphcap._ir.statements import BACKWARD_PASSES, HostCall, Join, Way, autograd_of, has_host_work
from graphcap._lower.path import Path
from graphcap._plan.replay import Replay, SideExit
from graphcap._plan.verify_steps import Verifier
from graphcap._trace.takeover import locks
from graphcap._trace.takeover.joins import JoinTable
from graphcap._trace.takeover.planner import STATEMENTS_BETWEEN_LOOKS
from graphcap._trace.takeover.trusted_calls import TrustedCalls, merged

MOST_PATHS = 1024
_MOST_OUTCOMES = 16
_UNPROVEN_PATHS = 12
_LOST_EXITS = 4
NOT_READY = object()


class Plan:
    def __init__(self, first: Path, join_table: JoinTable, hints: Hints, ledger: Ledger) -> None:
        self.device, self.join_table, self.hints, self.ledger = first.streams.device, join_table, hints, ledger
        self.paths: list[Path] = []
        self.labels: set[str] = set()
        """The next path is to treat these numbers as variables."""
        self.trusted_calls: TrustedCalls = {}
        self.lost_exits = 0
        self.likely: Sequence[int] = ()
        """The last replay took these paths."""
        self.has_host_work = self.uses_torch = self.differentiates = self.orders_streams = False
        self.has_host_functions = False
        """It calls a function that the user has listed in ``host=``."""
        self._in_order: Callable[..., Any] | None = None
        self._caller: Any = None
        self.is_straight = not first.statements
        """It has only Warp's ops."""
        self.may_leave = False
        """It makes decisions, so any replay may end in a side exit."""
        self.shortcut: Callable[[list[Any]], Any] | None = None
        """If one graph does all of the plan's work, this launches it. It returns ``NOT_READY`` if it cannot."""
        self.add(first)

    def add(self, path: Path, side: SideExit | None = None) -> None:
        """Add a path that begins at a side exit. The way to it comes last, should this be interrupted."""
        self.has_host_work |= side is not None or has_host_work(path.statements)
        self.may_leave |= side is not None or any(type(statement) is Join for statement in path.statements)
        self.has_host_functions |= any(type(item) is HostCall and item.is_listed for item in path.statements)
        self.uses_torch |= path.uses_torch
        self.differentiates |= any(autograd_of(statement).retains for statement in path.statements)
        if self.differentiates and self._caller is None:
            self._caller = _torch.training.passes.CallerHistory()
        if any(item.name in BACKWARD_PASSES and autograd_of(item).records for item in path.statements):
            self._caller.differentiates_twice = True
        self.orders_streams |= path.orders_streams
        if path.memory.arena.held or path.memory.extra_bytes:  # which each stream's replay would use
            self._in_order = self._in_order or path.streams.joined(operator.call)
        self.shortcut = None if self.has_host_work or self.differentiates else self._shortcut_through(path)
        self.paths.append(path)
        self.labels |= path.reruns.labels
        self.trusted_calls = merged(self.trusted_calls, path.trusted_calls)
        self.join_table.points.update(path.reruns.points)
        if side is not None:
            path.share_statements(side.path)
            side.path.ways.setdefault(side.exit.at, []).append(Way(len(self.paths) - 1, side.exit.at))

    def _shortcut_through(self, path: Path) -> Callable[[list[Any]], Any] | None:
        """A graph raises nothing, warns of nothing and makes no test, so its replay needs no log."""
        if self.is_straight:
            return _straight(path)
        if len(path.steps) != 1 or path.steps[0].run is not path.steps[0].graphs:
            return None
        if path.segments[0].facts.ahead:
            return None
        if any(statement.site.is_in_a_try for statement in path.statements):  # the step may catch an interrupt
            return None
        launch, length, device = path.segments[0].launch_if_ready, path.span.stop, self.device
        escaping, apply, is_cpu = path.effects.escaping, path.apply, device.is_cpu
        copy, ledger, out_of_memory = _torch.results.copies_of, self.ledger, _torch.loaded().OutOfMemoryError

        def shortcut(found: list[Any]) -> Any:
            results: list[Any] = [None] * length
            if not (is_cpu or device.stream.is_blocking) or not launch(found, results):
                return NOT_READY
            path.entries[0] += 1
            path.ends += 1
            if escaping:
                try:
                    copies = copy(values := [results[at] for at in escaping])
                except out_of_memory:
                    _torch.shortage.give_away(values, ledger)
                    copies = copy(values)
                for at, value in zip(escaping, values, strict=True):
                    results[at] = copies.get(id(value), value)
            return None if apply is None else apply(found, False, results)

        return shortcut if self._in_order is None else functools.partial(self._in_order, shortcut)

    def replay(self, found: list[Any], call: Call, verifier: Verifier | None = None) -> Any:
        """Return the call's result, or a ``SideExit``."""
        grad = self.uses_torch and _torch.loaded().is_grad_enabled()
        locks.held.locks.clear()
        try:
            run = Replay(self, found, call, verifier).run
            run = functools.partial(
                redirecting, run if self._in_order is None else functools.partial(self._in_order, run)
            )
            if self.differentiates:
                run = functools.partial(
                    _torch.training.handover.replaying, self._caller, verifier.faults if verifier else None, run
                )
            outcome = run() if self._is_in_order_with_torch() else self._on_warps_stream(run)
            if type(outcome) is SideExit and outcome.exit.error is not None and self.uses_torch:
                _torch.loaded().set_grad_enabled(grad)  # an interrupt may have left a scope open
            return outcome
        except BaseException:
            locks.release_all()
            if self.uses_torch:
                _torch.modes.recover(grad)
            raise

    def _is_in_order_with_torch(self) -> bool:
        """CUDA orders torch's default stream with Warp's, unless that is of the kind that does not block."""
        return not self.uses_torch or bool(self.device.is_cpu or self.device.stream.is_blocking)

    def _on_warps_stream(self, run: Callable[[], Any]) -> Any:
        with _torch.pools.on_stream(self.device, self.device.stream.cuda_stream):
            return run()

    def tally(self, hits: int) -> Price:
        """Price all the replays so far. Only a plan with statements counts them itself."""
        if self.is_straight:
            return Price().plus(self.paths[0].prices[0], hits)
        return functools.reduce(Price.plus, (path.tally() for path in self.paths))

    def _traces_saved(self) -> float:
        """Return how many traces half of its savings would pay for."""
        plain, served = self.tally(0)
        return max(plain - served, 0) / 2 / self.ledger.trace if self.ledger.trace else 0

    @property
    def exit_share(self) -> float:
        """Return the share of a rerun that a side exit cannot do without, as a trace may stop once it has caught up."""
        if not self.may_leave or len(self.paths) > 1 or self.lost_exits:
            return float(self.may_leave)
        return min((max(self.paths[0].joins, default=0) + STATEMENTS_BETWEEN_LOOKS) / self.paths[0].span.stop, 1.0)

    def may_grow(self, side: SideExit) -> bool:
        """Paths that join no other may multiply without end, so only a few may be waiting for their first replay."""
        is_crowded = len(side.path.ways.get(side.exit.at, ())) >= _MOST_OUTCOMES or len(self.paths) >= MOST_PATHS
        unproven = sum(not path.entries and path.span.stop not in path.ways for path in self.paths)
        return side.is_at_a_test and not is_crowded and unproven < _UNPROVEN_PATHS + self._traces_saved()

    @property
    def is_a_loss(self) -> bool:
        """Each exit that leaves no path behind has cost a trace for nothing."""
        return self.lost_exits > _LOST_EXITS + self._traces_saved()


def _straight(path: Path) -> Callable[[list[Any]], Any]:
    launch, apply = path.steps[0].run if path.steps else lambda *_: None, path.apply
    nothing: list[Any] = []

    def run(found: list[Any]) -> Any:
        launch(found, nothing)
        return None if apply is None else apply(found, False)

    return run
