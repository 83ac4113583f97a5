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
    """Says how a stage's calls have been served so far. ``stats`` returns it.

    Times are the host's, and leave out device work that the call does not wait for. One that is not known is None.

    Attributes:
        stage: The stage's label.
        calls: The sum of the next four.
        eager: How many calls ran as plain calls, such as those of the warm-up.
        captures: How many calls were traced, whether or not they left a graph.
        replays: How many calls skipped the step's Python.
        follows: How many calls ran the step's Python, and launched its work as graphs.
        graphs: How many graphs the stage holds now.
        in_graphs: The share of a call's kernels that graphs launch, from 0 to 1, now that those graphs exist.
        reason: Why the last call that was not replayed was not, or None.
        capture_class: The declared class, or else the one inferred from the last capture.
        bytes_held: The memory that the graphs own for temporaries, results and copies of inputs, Warp's and torch's.
        peak_bytes: The most memory that the Warp temporaries of one eager call need at once.
        seconds: The median time of the latest calls.
        plain_seconds: The median time of the latest plain calls, apart from an instance's first.
        first_seconds: The time of the first call, which is plain, but may have compiled kernels.
        capture_seconds: The total time spent on tracing, on side exits, and on making and checking graphs.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_())
        >>> for _ in range(5):
        ...     clear(x)
        >>> counts = graphcap.stats(clear)
        >>> counts.calls, counts.graphs, counts.in_graphs, counts.reason
        (5, 1, 1.0, None)
    """

    stage: str
    eager: int
    captures: int
    replays: int
    follows: int
    graphs: int
    reason: str | None
    capture_class: CaptureClass | None
    bytes_held: int
    peak_bytes: int
    seconds: float | None = dataclasses.field(default=None, compare=False)
    plain_seconds: float | None = dataclasses.field(default=None, compare=False)
    first_seconds: float | None = dataclasses.field(default=None, compare=False)
    capture_seconds: float = dataclasses.field(default=0.0, compare=False)
    in_graphs: float = 0.0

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


def stats(stage: str | Callable[..., object]) -> Stats:
    """Count how a stage's calls have been served, and how much time and memory its graphs take.

    Args:
        stage: A label, which covers all stages that have it; a decorated function, which covers all its instances; or
            the bound method of one instance.

    Returns:
        The counts at this moment.

    Raises:
        ValueError: No stage has this label.
        TypeError: ``stage`` is neither a label nor decorated with ``captured``.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_(), stage="clear")
        >>> for _ in range(5):
        ...     clear(x)
        >>> counts = graphcap.stats("clear")
        >>> counts.eager, counts.captures, counts.replays
        (1, 1, 3)
    """
    if stage is None:
        raise TypeError("stats needs a stage's name or a decorated function; report() covers all stages")
    return summarise(select(stage))


def invalidate(stage: str | Callable[..., object] | None = None) -> None:
    """Drop the graphs of a stage, or of all. The next calls warm up and capture again, and the counts are kept.

    Guards notice what a step reads, so you need this only to get memory back, or after changing something that
    ``ignore``, ``frozen`` or ``trust`` has left unguarded.

    Args:
        stage: A label, a decorated function, or the bound method of one instance. None stands for all stages.

    Raises:
        ValueError: No stage has this label.
        TypeError: ``stage`` is neither None, a label, nor decorated with ``captured``.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_())
        >>> for _ in range(3):
        ...     clear(x)
        >>> graphcap.stats(clear).graphs
        1
        >>> graphcap.invalidate(clear)
        >>> graphcap.stats(clear).graphs
        0
    """
    for selection in select(stage):
        if selection.stage is not None:
            selection.stage.account.debt = 0
        for cache in selection.caches:
            cache.reset()
    if _torch.usable():
        _torch.capturer.release_memory()
