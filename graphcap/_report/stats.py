"""``stats`` and ``invalidate``, and finding the stages that a name or a callable stands for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphcap._context.scopes import CaptureClass
from graphcap._context.wrappers import handler_of
from graphcap._ir.causes import Code
from graphcap._messages import words_for
from graphcap._stage.cache import Cache, Counts
from graphcap._stage.stage import Stage, stages
from graphcap._trace.observer import needs_python


@dataclasses.dataclass(frozen=True)
class Stats:
    """How a stage's calls were served so far."""

    stage: str
    eager: int
    captures: int
    replays: int
    follows: int
    graphs: int
    reason: str | None
    """Why calls are not replayed, if they are not."""
    capture_class: CaptureClass | None
    """As declared, or as inferred from the last capture."""
    bytes_held: int
    """The memory that the graphs own for temporaries and results."""
    peak_bytes: int
    """The most that the temporaries of one eager call need at once."""

    @property
    def calls(self) -> int:
        return self.eager + self.captures + self.replays + self.follows


class Selection(NamedTuple):
    """A stage, and the one instance that is meant, if only one is."""

    stage: Stage
    only: Cache | None

    @property
    def caches(self) -> list[Cache]:
        return list(self.stage.caches.values()) if self.only is None else [self.only]


def select(target: object, missing_ok: bool = False) -> list[Selection]:
    """The stages with this label, this decorated callable's stage, or with None all of them."""
    needs_python(Code.ASKS_GRAPHCAP)
    if target is None or isinstance(target, str):
        found = [Selection(stage, None) for stage in list(stages) if target in (None, stage.name)]
        if not found and target is not None and not missing_ok:
            known = ", ".join(sorted({repr(stage.name) for stage in list(stages)})) or "none"
            raise ValueError(f"there is no stage {target!r}; the stages are: {known}")
        return found
    stage, instance = handler_of(target)
    if not isinstance(stage, Stage):
        raise TypeError(f"expected a stage's name or a function decorated with @captured, not {target!r}")
    return [Selection(stage, None if instance is None else stage.cache_of(instance))]


def summarise(selections: Sequence[Selection]) -> Stats:
    total = Counts()
    caches = [cache for selection in selections for cache in selection.caches]
    for counts in (*(c.counts for c in caches), *(s.stage.retired for s in selections if s.only is None)):
        total.add(counts)
    causes = [cache.cause for cache in caches] or [selection.stage.last_cause for selection in selections]
    classes = [cache.findings.capture_class for cache in caches] + [s.stage.options.capture_class for s in selections]
    plans = [state.plan for cache in caches for state in cache.states.all() if state.plan is not None]
    plans += [other for plan in plans if plan.tree is not None for other in plan.tree.plans]
    followed = [cache.follower.recorder.arena for cache in caches if cache.follower is not None]
    return Stats(
        selections[0].stage.name,
        *(total.eager, total.captures, total.replays, total.follows),
        graphs=sum(cache.graphs for cache in caches),
        reason=next((words_for(cause) for cause in reversed(causes) if cause), None),
        capture_class=max((found for found in classes if found), key=list(CaptureClass).index, default=None),
        bytes_held=sum(plan.arena.held + plan.extra_bytes for plan in plans) + sum(arena.held for arena in followed),
        peak_bytes=max((arena.peak for arena in (*followed, *(plan.arena for plan in plans))), default=0),
    )


def stats(stage: str | Callable[..., object] | None) -> Stats:
    """The counts of all stages with this label, of a decorated function, or of one instance's bound method."""
    if stage is None:
        raise TypeError("stats needs a stage's name or a decorated function; report() covers all stages")
    return summarise(select(stage))


def invalidate(stage: str | Callable[..., object] | None = None) -> None:
    """Drop the graphs of a stage, or of all. The next calls warm up and capture again. Counts are kept."""
    for selection in select(stage):
        selection.stage.invalidate(selection.only)
