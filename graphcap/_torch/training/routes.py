"""Divides the captured nodes behind some results into *routes*, for each of which one node of graphcap's can stand.

Torch's engine runs the latest node that is ready. So a route is a stretch of that order, and the engine then adds each
*term*, or contribution to a gradient, when eager code would. A route ends before each result that a later one is
computed from, so that a hook on that result, or a derivative with respect to it, sees all of its terms.
"""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from graphcap._cpython.interrupts import Undoing
from graphcap._torch.autograd import is_of_a_leaf, nodes_behind

Gradient = torch.Tensor | None
Edge = tuple[Any, int]
"""This names a tensor in autograd's graph, by its node and its number there."""


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def key_of(tensor: torch.Tensor) -> Hashable:
    """Return what all the edges that lead to this tensor have in common."""
    return id(tensor) if tensor.grad_fn is None else edge_of(tensor)


def key_at(edge: Edge) -> Hashable:
    return id(edge[0].variable) if is_of_a_leaf(edge[0]) else edge


def edges_from(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


class Route:
    """A route is the captured nodes from some outputs back to the first tensors that the caller has too."""

    def __init__(self, outputs: Sequence[Edge], is_an_end: Callable[[Edge], bool], saved: int) -> None:
        """It stops at leaves and at the edges for which ``is_an_end``. ``saved`` masks what its nodes may read."""
        self.outputs, self.saved = outputs, saved
        self.ends: list[Edge] = []
        """Each term goes along one of these edges."""
        self._senders: dict[Any, list[tuple[int, Edge]]] = {}
        """This maps a node to those of its edges that leave the route, each with its place."""
        self.nodes = set(found := nodes_behind((node for node, _ in outputs), lambda *e: _stops(e, is_an_end)))
        for node in found:
            for at, edge in enumerate(node.next_functions):
                if edge[0] is not None and _stops(edge, is_an_end):
                    self.ends.append(edge)
                    self._senders.setdefault(node, []).append((at, edge))
        self.keys = list(map(key_at, self.ends))
        self.ends_at_a_result = not all(is_of_a_leaf(node) for node, _ in self.ends)
        self.variants: list[Any] = []

    def run(self, seeds: Sequence[Gradient], wanted: Sequence[bool], terms: list[Gradient], creates: bool) -> None:
        """Run the nodes and fill in ``terms``. An end's slots are filled in the order in which its terms are sent."""
        places: dict[Edge, list[int]] = {}
        for at in reversed(range(len(self.ends))):
            if wanted[at]:
                places.setdefault(self.ends[at], []).append(at)

        def take(sent: list[tuple[int, Edge]], made: Sequence[Gradient], _: object) -> tuple[Gradient, ...]:
            rest = list(made)
            for at, end in sent:
                if places.get(end):
                    terms[places[end].pop()] = made[at]
                rest[at] = None
            return tuple(rest)

        inputs: Any = [end[0].variable if is_of_a_leaf(end[0]) else GradientEdge(*end) for end in places]
        roots: Any = [GradientEdge(*edge) for edge, seed in zip(self.outputs, seeds, strict=True) if seed is not None]
        with Undoing() as block:
            for node, sent in self._senders.items():
                block.undos.append(node.register_hook(functools.partial(take, sent)).remove)
            if inputs:
                given = [seed for seed in seeds if seed is not None]
                torch.autograd.grad(roots, inputs, given, True, creates, allow_unused=True)


def _stops(edge: Edge, is_an_end: Callable[[Edge], bool]) -> bool:
    return edge[0] is not None and (is_of_a_leaf(edge[0]) or is_an_end(edge))


def in_engine_order(outputs: Iterable[Edge]) -> list[Any]:
    """List the nodes behind these edges, other than those of leaves, as a backward pass from all of them runs them."""
    nodes = [node for node in nodes_behind(node for node, _ in outputs) if not is_of_a_leaf(node)]
    ranks = {node: (-node._sequence_nr(), at) for at, node in enumerate(nodes)}
    waiting, order = Counter(earlier for node in nodes for earlier, _ in edges_from(node)), []
    ready = sorted(ranks[node] for node in nodes if not waiting[node])
    while ready:
        order.append(node := nodes[heapq.heappop(ready)[1]])
        for earlier, _ in edges_from(node):
            waiting[earlier] -= 1
            if not waiting[earlier] and earlier in ranks:
                heapq.heappush(ready, ranks[earlier])
    return order


def routes_behind(outputs: Sequence[Edge], saved: int) -> list[Route]:
    """Return routes that cover all nodes behind these edges, each after those that it leads to."""
    by_node: dict[Any, list[Edge]] = {}
    for edge in outputs:
        by_node.setdefault(edge[0], []).append(edge)
    stretches, used = [set[Any]()], set[Edge]()
    for node in in_engine_order(outputs):
        if not used.isdisjoint(by_node.get(node, ())):
            stretches.append(set())
            used.clear()
        stretches[-1].add(node)
        used.update(edges_from(node))
    routes, wanted = list[Route](), dict.fromkeys(outputs)
    for nodes in stretches:
        own = [edge for edge in wanted if edge[0] in nodes]
        routes.append(Route(own, lambda edge, nodes=nodes: edge[0] not in nodes, saved))  # type: ignore[misc]
        wanted.update(dict.fromkeys(routes[-1].ends))
    return routes[::-1]
