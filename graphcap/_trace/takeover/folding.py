"""A ``for`` loop whose passes each run a backward pass becomes one body, though its number of passes is fixed.

Unrolled, each minibatch would have graphs and memory of its own, and a path for each outcome of its branches. One trace
finds the loop and its counts. The next has a join at the start of each pass.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from graphcap._ir.hints import Hints
from graphcap._ir.statements import DynamicSet, Statement
from graphcap._trace.takeover.counts import Numbers, differing
from graphcap._trace.takeover.fingerprints import Same

_FEWEST_PASSES = 4
"""The first pass or two differ from the others in what the step has written so far."""


class Folding:
    def __init__(self, hints: Hints) -> None:
        self._method = hints
        self._passes: defaultdict[Hashable, list[Numbers]] = defaultdict(list)
        self._loops: dict[Hashable, tuple[int, int]] = {}
        """By position, as the passes are. A position keeps its code alive."""

    def note_pass(self, position: tuple[tuple[Same, int], ...], numbers: Numbers) -> None:
        self._passes[position].append(numbers)
        self._loops[position] = id(position[0][0].value), position[0][1]

    def review(self, better: Hints, has_joined: bool, required: Iterable[Statement], counts: DynamicSet) -> Hints:
        """How to trace next. ``required``: the branches that pin a variable. ``counts``: what counts vary with."""
        hints = self._method
        if max(map(len, self._passes.values()), default=0) + (not hints.loops) < _FEWEST_PASSES:
            return better
        found = {at: differing(passes) | hints.counts.get(at, frozenset()) for at, passes in self._passes.items()}
        if any(found.values()) and any(hints.counts.get(at) != places for at, places in found.items()):
            return better._replace(loops=hints.loops.union(self._loops.values()), counts={**better.counts, **found})
        pins = Counter(statement.site.line for statement in required if not counts.isdisjoint(statement.varies_with))
        if hints.loops and has_joined and max(pins.values(), default=0) < _FEWEST_PASSES:
            return better
        others = {at: places for at, places in better.counts.items() if at not in found}
        return better._replace(folds=False, loops=frozenset(), counts=others)  # its passes are not alike
