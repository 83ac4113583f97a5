"""Defines ``stats`` and ``invalidate``, and finds the stages that a name or a callable stands for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphcap import _torch
from graphcap._context.scopes import CaptureClass
from graphcap._context.wrappers import handler_of
from graphcap._ir.causes import Code
from graphcap._messages import words_for
from graphcap._stage.archive import Archive, share_in_graphs
from graphcap._stage.cache import Cache
from graphcap._stage.counts import Counts, typical
from graphcap._stage.stage import Stage, archived, stages
from graphcap._trace.observer import needs_python


@dataclasses.dataclass(frozen=True)
class Stats:
    """Says how a stage's calls have been served so far."""

    stage: str
    eager: int
    captures: int
    replays: int
    follows: int
    graphs: int
    reason: str | None
    """This says why calls are not replayed, if they are not."""
    capture_class: CaptureClass | None
    """This is the declared class, or the one inferred from the last capture."""
    bytes_held: int
    """The graphs own so many bytes for temporaries, results and copies of inputs, Warp's and torch's together."""
    peak_bytes: int
    """The temporaries of one eager call need at most so many bytes at once."""
    seconds: float | None = dataclasses.field(default=None, compare=False)
    """One of the latest calls typically takes so long on the host."""
    plain_seconds: float | None = dataclasses.field(default=None, compare=False)
    """A plain call, other than an instance's first, typically takes so long on the host."""
    first_seconds: float | None = dataclasses.field(default=None, compare=False)
    """The first call took so long. It is plain, but may have compiled kernels."""
    capture_seconds: float = dataclasses.field(default=0.0, compare=False)
    """Tracing, side exits, and making and checking graphs have taken so long together."""
    in_graphs: float = 0.0
    """Graphs launch this share of a call's kernels, from 0 to 1. It leaves out the calls from before they were made."""

    @property
    def calls(self) -> int:
        return self.eager + self.captures + self.replays + self.follows


class Selection(NamedTuple):
    """Holds the selected instances of one stage, and the archive of those that have died."""

    name: str
    caches: Sequence[Cache]
    archive: Archive
    stage: Stage | None = None
    """This is None if the stage itself has died."""

    @classmethod
    def of(cls, stage: Stage) -> "Selection":
        return cls(stage.name, list(stage.caches.values()), stage.archive, stage)


def select(target: object) -> list[Selection]:
    """Select the stages with this label, this decorated callable's stage, or with None all stages."""
    needs_python(Code.ASKS_GRAPHCAP)
    if target is None or isinstance(target, str):
        living = list(map(Selection.of, list(stages)))
        every = [*living, *(Selection(name, (), archive) for name, archive in archived.copy().items())]
        found = [selection for selection in every if target in (None, selection.name)]
        if not found and target is not None:
            known = ", ".join(sorted({repr(selection.name) for selection in every})) or "none"
            raise ValueError(f"there is no stage {target!r}; the stages are: {known}")
        return found
    stage, instance = handler_of(target)
    if not isinstance(stage, Stage):
        raise TypeError(f"expected a stage's name or a function decorated with @captured, not {target!r}")
    return [
        Selection.of(stage) if instance is None else Selection(stage.name, [stage.cache_of(instance)], Archive(), stage)
    ]


def summarise(selections: Sequence[Selection]) -> Stats:
    total = Counts()
    caches = [cache for selection in selections for cache in selection.caches]
    for counts in (*(s.archive.counts for s in selections), *(cache.counts for cache in caches)):
        total.add(counts)
    causes = [cache.cause for cache in caches] or [selection.archive.cause for selection in selections]
    classes = [cache.findings.capture_class for cache in caches]
    classes += [selection.stage.options.capture_class for selection in selections if selection.stage is not None]
    plans = [state.plan for cache in caches for state in cache.states.all() if state.plan is not None]
    held = [path.memory for plan in plans for path in plan.paths]
    followed = [cache.follower.recorder.arena for cache in caches if cache.follower is not None]
    shares = [(share_in_graphs(cache), cache.counts.calls) for cache in caches]
    shares = shares or [(each.archive.in_graphs, each.archive.counts.calls) for each in selections]
    return Stats(
        selections[0].name,
        *(total.eager, total.captures, total.replays, total.follows),
        graphs=sum(cache.graphs for cache in caches),
        reason=next((words_for(cause) for cause in reversed(causes) if cause), None),
        capture_class=max((found for found in classes if found), key=list(CaptureClass).index, default=None),
        bytes_held=sum(memory.arena.held + memory.extra_bytes for memory in held)
        + sum(arena.held for arena in followed)
        + sum(cache.ledger.bytes_held for cache in caches),
        peak_bytes=max((arena.peak for arena in (*followed, *(memory.arena for memory in held))), default=0),
        in_graphs=sum(share * calls for share, calls in shares) / max(sum(calls for _, calls in shares), 1),
        seconds=typical(total.latest),
        plain_seconds=typical(total.plain),
        first_seconds=total.first,
        capture_seconds=total.capturing + sum(cache.ledger.seconds for cache in caches),
    )


def stats(stage: str | Callable[..., object] | None) -> Stats:
    """Return the counts of all stages with this label, of a decorated function, or of one instance's bound method."""
    if stage is None:
        raise TypeError("stats needs a stage's name or a decorated function; report() covers all stages")
    return summarise(select(stage))


def invalidate(stage: str | Callable[..., object] | None = None) -> None:
    """Drop the graphs of a stage, or of all. The next calls warm up and capture again. Counts are kept."""
    for selection in select(stage):
        for cache in selection.caches:
            cache.reset()
    if _torch.usable():
        _torch.capturer.release_memory()
