"""Cuts the nodes behind some outputs into pieces, each of which can be one node in the caller's autograd graph.

A piece is a stretch of consecutive nodes that the same outputs lead to. So the caller's pass runs it exactly if it
would have run its nodes, and adds its terms in the same order.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from graphcap._ir.statements import RunFacts
from graphcap._torch import results, tensors
from graphcap._torch.segments import Segment
from graphcap._torch.training import engine
from graphcap._torch.training.engine import Gradient
from graphcap._torch.training.nodes import Edge, Node, Record, layout_at
from graphcap._torch.training.passes import Use, masks_of
from graphcap._torch.training.views import View, sort_out


class Piece:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Edge], device: torch.device) -> None:
        self.nodes, self.outputs, self._device, inside = nodes, outputs, device, set(nodes)
        self.saving = masks_of(node for node in nodes if node.may_save)
        self.name = type(nodes[0].function).__name__
        self.leaving = {
            (node, at): edge
            for node in nodes
            for at, edge in enumerate(node.edges)
            if edge is not None and edge[0] not in inside
        }
        """Its inputs: one for each term that it sends out."""
        self._backwards: dict[object, PieceBackward] = {}

    def placeholder(self, edge: Edge) -> torch.Tensor:
        """For an output that only later pieces take."""
        layout = layout_at(edge)
        return torch.empty((), dtype=layout.dtype, device=self._device).expand(layout.shape).detach()

    def backward_for(self, seeded: tuple[bool, ...], wanted: tuple[bool, ...]) -> "PieceBackward":
        if (seeded, wanted) not in self._backwards:
            self._backwards[seeded, wanted] = PieceBackward(self, seeded, wanted)
        return self._backwards[seeded, wanted]


class PieceBackward:
    """The backward pass of a piece from some of its outputs to some of its inputs."""

    def __init__(self, piece: Piece, seeded: Sequence[bool], wanted: Sequence[bool]) -> None:
        self._starts, self._places = list(itertools.compress(piece.outputs, seeded)), list(piece.leaving)
        self._wanted = set(itertools.compress(piece.leaving, wanted))
        self.nodes = engine.leading_to({piece.leaving[place] for place in self._wanted}, piece.nodes)
        self.use, self.has_run = Use(self.nodes), False
        slots = [(0, at) for at in range(len(self._starts))]
        facts = RunFacts(range(len(self._places)), 2 * len(self.nodes), slots, [], range(len(slots)), [], {}, False)
        self.segment = Segment(self._run, facts, piece.nodes[0].record.backward_shop)

    def _run(self, seeds: list[Any], terms: list[Any], _: object = None) -> None:
        terms[:] = self.terms(seeds)

    def terms(self, seeds: Sequence[torch.Tensor]) -> list[Gradient]:
        sent = engine.differentiate(self.nodes, zip(self._starts, seeds, strict=True))
        terms = engine.outside_of_tasks(lambda: {place: term for place, _, term in sent if place in self._wanted})
        if not self.has_run:
            self.use, self.has_run = Use(self.nodes), True
        return [terms.get(place) for place in self._places]

    def launch(self, seeds: list[torch.Tensor]) -> list[Gradient]:
        """The same from a graph, once there is one."""
        terms: list[Any] = [None] * len(self._places)
        self.segment(seeds, terms)
        return list(map(results.copies_of(terms).get, map(id, terms), terms))


class Layout:
    def __init__(
        self, outputs: Mapping[Edge, torch.Tensor], records: Sequence[Record], known: Collection[Edge]
    ) -> None:
        """``known``: the edges for which the caller has a tensor already."""
        self.outputs = outputs
        self.plain, views, self.borrowed = sort_out(outputs, records)
        stops = {*self.plain, *views, *known}
        nodes = engine.behind(self.plain, records, stops)
        reach = dict.fromkeys(nodes, 0)
        for bit, (node, _) in enumerate(self.plain):
            reach[node] |= 1 << bit
        for node in nodes:
            for target in node.edges:
                if target is not None and target not in stops and target[0].function is not None:
                    reach[target[0]] |= reach[node]
        self.steps = self._steps(reach, views, records, {*views, *known})[::-1]

    def _steps(
        self, reach: Mapping[Node, int], views: Mapping[Edge, View], records: Sequence[Record], given: set[Edge]
    ) -> list[Piece | View]:
        """Latest first."""
        steps, wanted = list[Piece | View](), dict.fromkeys(self.plain)
        viewers: dict[Node, list[View]] = {}
        for edge, view in views.items():
            viewers.setdefault(edge[0], []).append(view)
        ordered = engine.in_order({*reach, *viewers}, records)
        for _, group in itertools.groupby(ordered, lambda node: node if node in viewers else reach[node]):
            nodes = list(group)
            steps += viewers.get(nodes[0], ())
            if nodes[0] in reach:
                inside = set(nodes)
                outputs = [edge for edge in wanted if edge[0] in inside and edge not in given]
                steps.append(piece := Piece(nodes, outputs, tensors.extent(next(iter(self.plain.values())))[-1]))
                wanted = {edge: None for edge in (*wanted, *piece.leaving.values()) if edge[0] not in inside}
        return steps
