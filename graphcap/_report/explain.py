"""Defines ``explain``, which says what graphcap made of a stage, in words and as a picture."""

import dataclasses
import html
import itertools
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.filesize import decimal
from rich.text import Text

from graphcap._guards.guards import Guard
from graphcap._ir.ops import flatten
from graphcap._loops.loop import LoopRecord
from graphcap._messages import advice_for, placed, words_for, words_for_miss
from graphcap._report import guarded
from graphcap._report.advice import advice
from graphcap._report.branches import PathSummary, as_text, bounds_of, branches_of
from graphcap._report.draw import draw, draw_tree
from graphcap._report.guarded import count, duration
from graphcap._report.outline import Outline, outline_of, outlines_of_path
from graphcap._report.stats import Selection, Stats, select, summarise
from graphcap._report.tuning import tuning_of
from graphcap._stage.archive import remarks_of
from graphcap._stage.cache import Cache
from graphcap._stage.counts import typical
from graphcap._stage.states import State

_MOST_INSTANCES = 4
_MOST_LINES = 16
_MOST_ON_PATH = 60
_MOST_NODES_IN_A_NOTEBOOK = 500
"""Graphviz takes minutes over thousands of nodes, which nobody expects of a cell's last line."""


class Drawing(NamedTuple):
    """Describes what one replay launches, or one graph of a followed call."""

    title: str
    outlines: Sequence[Outline]
    branches: Sequence[PathSummary] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Gives an account of one stage at one moment. ``explain`` returns it.

    Print it, or draw its graphs with ``dot`` and ``svg``. A notebook shows the text and a picture of the first graph,
    if that is small and Graphviz is installed.

    Attributes:
        stats: The stage's counts.
        guarded: One line for each part of the state that is guarded, with its value and where the step reads it.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, fill = wp.zeros(4), graphcap.captured(lambda x, value: x.fill_(value))
        >>> for _ in range(3):
        ...     fill(x, 0.5)
        >>> explanation = graphcap.explain(fill)
        >>> explanation.guarded[-1]
        'value: 0.5...'
        >>> explanation.dot().startswith("digraph")
        True
    """

    stats: Stats
    guarded: Sequence[str]
    _text: str
    _drawings: Sequence[Drawing]

    def dot(self, graph: int = 0) -> str:
        """Return the Graphviz source for the graph that has this number in the text.

        Raises:
            IndexError: There is no such graph. For a stage without graphs, number 0 shows the reason instead.
        """
        return str(self._draw(graph).source)

    def svg(self, graph: int = 0) -> str:
        """Return the picture of ``dot(graph)``, as SVG text. This needs Graphviz's ``dot`` program."""
        return str(self._draw(graph).pipe(format="svg", encoding="utf-8"))

    def _draw(self, graph: int) -> Any:
        if not self._drawings and graph == 0:
            return draw(f"{self.stats.stage} has no graph" + (f": {why}" if (why := self.stats.reason) else ""), ())
        if not 0 <= graph < len(self._drawings):
            raise IndexError(f"stage {self.stats.stage!r} has no graph {graph}: it has {len(self._drawings)}, from 0")
        title, outlines, branches = self._drawings[graph]
        title = f"{self.stats.stage}: {title}"
        return draw_tree(title, branches) if branches else draw(title, outlines)

    def __repr__(self) -> str:
        return self._text

    def __rich__(self) -> Text:
        return Text(self._text)

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(self._text)}</pre>"
        drawn = [[b.outlines for b in first.branches] or [first.outlines] for first in self._drawings[:1]]
        nodes = sum(1 for parts in drawn for outlines in parts for part in outlines for _ in flatten(part.nodes))
        if not 0 < nodes <= _MOST_NODES_IN_A_NOTEBOOK or shutil.which("dot") is None:
            return text
        picture = self.svg()
        return text + picture[picture.index("<svg") :]


def explain(stage: str | Callable[..., object]) -> Explanation:
    """Say how a stage runs and why, what it guards, and what to change to make it faster.

    Args:
        stage: A label, a decorated function, or the bound method of one instance.

    Returns:
        An account to print, which can also draw the stage's graphs.

    Raises:
        ValueError: No stage has this label.
        TypeError: ``stage`` is neither a label nor decorated with ``captured``.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_(), stage="clear")
        >>> for _ in range(5):
        ...     clear(x)
        >>> print(graphcap.explain(clear))
        Stage 'clear'
          Calls: 5 (1 eager, 1 captured, 3 replayed, 0 followed)
          ...
          Mode: replay (Python is skipped)
        ...
    """
    if stage is None:
        raise TypeError("explain needs a stage's name or a decorated function; report() covers all stages")
    selections = select(stage)
    total = summarise(selections)
    caches = sorted((cache for chosen in selections for cache in chosen.caches), key=lambda cache: -cache.counts.calls)
    drawings: list[Drawing] = []
    lines = [f"Stage {total.stage!r}", *_indented(_totals(total))]
    if not caches:
        lines += _indented([*_without_instances(total), *advice_on(selections)])
    for number, cache in enumerate(caches[:_MOST_INSTANCES], 1):
        if len(caches) > 1:
            lines += ["", f"Instance {number} of {len(caches)}, {count(cache.counts.calls, 'call')}"]
        lines += _indented(_of_instance(cache, drawings))
    if len(caches) > _MOST_INSTANCES:
        more = count(len(caches) - _MOST_INSTANCES, "more instance")
        lines += ["", f"And {more}: pass one's bound method to see it."]
    guards = [state.trace.guard for cache in caches for state in _states(cache)]
    paths = dict.fromkeys(guarded.line_for(about) for guard in guards for about in guarded.state_of(guard.about))
    return Explanation(total, tuple(paths), "\n".join(lines), tuple(drawings))


def advice_on(selections: Sequence[Selection]) -> Iterator[str]:
    """Yield the advice for the busiest instance, or else for the last one that has died."""
    caches = [cache for selection in selections for cache in selection.caches if cache.counts.calls]
    if busiest := max(caches, key=lambda cache: cache.counts.calls, default=None):
        return advice(remarks_of(busiest), typical(busiest.counts.latest))
    archive = max((selection.archive for selection in selections), key=lambda archive: archive.counts.calls)
    return advice(archive.remarks, typical(archive.counts.latest))


def _states(cache: Cache) -> list[State]:
    return sorted(cache.states.all(), key=lambda state: (state.hits, state.used), reverse=True)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def _section(heading: str, lines: Iterable[str]) -> list[str]:
    """Put lines under a heading, if there are any. Equal lines are counted, and a long list is cut."""
    found = [line if times == 1 else f"{line} [{times} times]" for line, times in Counter(lines).items()]
    if len(found) > _MOST_LINES:
        found[_MOST_LINES:] = [f"and {len(found) - _MOST_LINES} more"]
    return [f"{heading}:", *_indented(found)] if found else []


def _totals(total: Stats) -> Iterator[str]:
    modes = f"{total.eager:,} eager, {total.captures:,} captured, {total.replays:,} replayed"
    yield f"Calls: {total.calls:,} ({modes}, {total.follows:,} followed)"
    plain = (
        total.plain_seconds or total.first_seconds,
        "a plain one" if total.plain_seconds else "the first, with set-up",
    )
    times = (total.seconds, "a call"), plain, (total.capture_seconds, "capturing")
    if shown := [f"{duration(seconds)} for {what}" for seconds, what in times if seconds]:
        yield f"Host time: {'; '.join(shown)}"
    yield f"In graphs: {total.in_graphs:.0%} of a call's kernels"
    yield f"Holds: {count(total.graphs, 'graph')}, {decimal(total.bytes_held)}"
    if total.capture_class is not None:
        yield f"Capture class: {total.capture_class.name}"


def _without_instances(total: Stats) -> Iterator[str]:
    yield (
        "The instances that called it are gone, and their graphs with them." if total.calls else "It was never called."
    )
    if total.reason is not None:
        yield f"Reason: {total.reason}"


def _mode(cache: Cache) -> Iterator[str]:
    plan, cause, findings = cache.states.last and cache.states.last.plan, cache.cause, cache.findings
    if plan is not None:
        yield "Mode: replay (Python is skipped)"
        if cause is not None:
            yield f"The last call that was not replayed: {words_for(cause)}"
    elif cause is None:
        yield "Mode: eager (it is warming up)"
    else:
        follows = findings.follows and findings.stuck is None
        yield "Mode: follow (Python runs, and its work goes into graphs)" if follows else "Mode: eager"
        yield f"Reason: {words_for(findings.stuck or cause)}"


def _of_instance(cache: Cache, drawings: list[Drawing]) -> Iterator[str]:
    yield from _mode(cache)
    yield from advice(remarks_of(cache), typical(cache.counts.latest))
    latest = reversed(cache.misses.latest)
    misses = (f"{words_for_miss(miss, with_addresses=True)}. {advice_for(miss)}" for miss in latest)
    yield from _section("Misses, latest first, against the nearest old state", misses)
    states = _states(cache)
    for state in states:
        guards = _guards(state.trace.guard, states[0].trace.guard, cache.frozen_writes is not None)
        heading, *details = _of_state(state, guards, drawings)
        yield from ("", heading, *_indented(details))
    for followed in list(cache.follower.matcher.graphs.values()) if cache.follower is not None else ():
        outline = outline_of(followed.graph)
        drawings.append(Drawing(f"graph {len(drawings)}, a piece of a followed call", [outline]))
        yield from ("", drawings[-1].title.capitalize(), *_indented(_structure(outline)))


def _of_state(state: State, guards: Sequence[str], drawings: list[Drawing]) -> Iterator[str]:
    """Yield a heading for the state, and then its details. If it has a plan, that is added to ``drawings``."""
    plan, cause, loops = state.plan, state.trace.cause, _section("Loops", map(_loop, state.trace.loops))
    if plan is None:
        yield f"A state without a replay, met {count(state.hits + 1, 'time')}: {cause and words_for(cause)}"
        yield from (*guards, *loops)
        return
    outlines = outlines_of_path(first := plan.paths[0])
    branches = branches_of(plan) if first.statements else ()
    use = f"for any {', '.join(first.changing)}, replayed" if first.changing else "replayed"
    yield f"Graph {len(drawings)}, {use} {count(state.hits, 'time')}"
    drawings.append(Drawing(f"graph {len(drawings)}", outlines, branches))
    writes = _section("A replay writes", first.effects.writes) or ["A replay writes no Python state."]
    yield from (*guards, *writes, *loops, *_parts(outlines))
    if branches:
        yield from (*as_text(branches), *bounds_of(plan), *tuning_of(plan))


def _guards(guard: Guard, first: Guard, frozen: bool) -> list[str]:
    state = guarded.state_of(guard.about)
    if guard is not first:
        seen = {(about.label, about.was) for about in first.about}
        other = guarded.summary_of([about for about in state if (about.label, about.was) not in seen])
        return ["Guarded, where it differs from the first state:", *_indented(other)] if other else []
    rest = f"and {count(len(guard.about) - len(state), 'check')} of modules, functions, classes and the call"
    heading = "Guarded (it is frozen, so only what the step itself changes):" if frozen else "Guarded:"
    return [heading, *_indented([*guarded.summary_of(state), rest])]


def _loop(loop: LoopRecord) -> str:
    most = f"{'at most ' if loop.has_flag else ''}{count(loop.shape.n_iters, 'iteration')}"
    return f"{loop.name} ({loop.where}), {most}: lowered to {loop.lowering!r} because {loop.reason}"


def _parts(outlines: Sequence[Outline]) -> Iterator[str]:
    if len(outlines) == 1 and outlines[0].in_graph:
        yield from _structure(outlines[0])
        return
    for number, outline in enumerate(outlines, 1):
        if outline.in_graph:
            yield from (f"Part {number}, a graph:", *_indented(_structure(outline)))
        else:
            names = (placed(node.name, node.where) for node in outline.nodes)
            yield from _section(f"Part {number}, which a graph cannot hold", names)


def _structure(outline: Outline) -> Iterator[str]:
    nodes = list(flatten(outline.nodes))
    ops = sum(node.ops for node in nodes)
    yield f"Ops: {ops:,}" + (f", in {count(len(nodes), 'node')}" if ops != len(nodes) else "")
    yield f"Layout: {outline.layout}"
    yield from _section("Time for one launch", outline.race)
    path = [node.name for node in nodes if node.critical]
    runs = [(name, len(list(same))) for name, same in itertools.groupby(path)]
    names = [name if times == 1 else f"{name} x{times}" for name, times in runs]
    yield f"Critical path, {count(len(path), 'node')}:"
    shown = " > ".join(names[:_MOST_ON_PATH] + ["..."] * (len(names) > _MOST_ON_PATH))
    yield from _indented(textwrap.wrap(shown, 100, break_long_words=False, break_on_hyphens=False))
    yield from _section("Barriers", (f"{placed(n.name, n.where)} {n.barrier}" for n in nodes if n.barrier))
