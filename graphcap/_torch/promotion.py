"""Decides which of a segment's graphs have proved hot, and so are captured again for tier 2."""

from collections.abc import Mapping

from graphcap._ir import prices
from graphcap._ir.causes import Cause
from graphcap._ir.ledger import Ledger
from graphcap._torch.run_graph import RunGraph

HOT = 12
"""A segment's only graph is hot after so many launches."""
_MOST_PATIENCE = 32
"""One of several graphs needs that many launches for each of them, up to this factor."""
FEWEST_CALLS = 5
"""A shorter run has next to nothing to gain."""


class Promotion:
    def __init__(self) -> None:
        self.sizes: set[object] = set()
        """Its graphs for these sizes belong in tier 2."""
        self.refusal: Cause | None = None
        """A graph has failed in tier 2 for this reason, so all stay in tier 1."""
        self.outgrown: list[RunGraph] = []
        """These graphs are kept until they have been replaced, so that the new ones get their memory."""

    def pick(self, graphs: Mapping[object, RunGraph], ledger: Ledger) -> dict[object, float]:
        """Return the price of a further capture for each of the graphs that are hot."""
        self.outgrown.clear()
        if self.refusal is not None or ledger.tuning is None:
            return {}
        least = HOT * min(len(graphs), _MOST_PATIENCE)
        return {
            variant: prices.of_a_graph(graph.facts.price)
            for variant, graph in graphs.items()
            if graph.launches >= least and graph.may_be_promoted and graph.facts.price >= FEWEST_CALLS * prices.CALL
        }

    def grant(self, graph: RunGraph) -> None:
        self.sizes.add(graph.sizes)
        self.outgrown.append(graph)

    def refuse(self, cause: Cause) -> None:
        self.sizes.clear()
        self.refusal = cause
