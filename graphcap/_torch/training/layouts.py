"""Decides which differentiable results of a chain get a node of graphcap's, and which get eager's own nodes.

A node of graphcap's launches a graph of the backward pass, while eager's own are made again call by call. So nodes
serve in the middle of a step. Its caller could tell one node from several, and gets one only for a single result.
"""

import enum
import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphcap._torch import autograd
from graphcap._torch.results import storage_of
from graphcap._torch.training.passes import ForwardPass
from graphcap._torch.training.records import AutogradRecord, proxies_of, union
from graphcap._torch.training.routes import Route, edge_of, edges_from, routes_behind

_MOST_LAYOUTS = 16
_FEWEST_STEPS = 3
"""To make fewer calls than this again costs less than a node of graphcap's does."""
_NODES_FOR_A_ROUTE = 4
"""Each further node of graphcap's must stand for so many of the captured ones."""


class Occasion(enum.Enum):
    """Says why results are handed over."""

    MIDWAY = enum.auto()
    """The step goes on with a call that no graph holds."""
    END = enum.auto()
    EXIT = enum.auto()
    """The replay leaves its plan."""


class Layout:
    """Says how one set of differentiable results is handed over."""

    def __init__(
        self, outputs: Mapping[int, torch.Tensor], forward: ForwardPass, unusable: int, occasion: Occasion
    ) -> None:
        origins, contexts = forward.origins, forward.records[-1].contexts
        spent = [outputs[key] for key in outputs if origins[key].saved & (unusable | contexts)]
        live = [outputs[key] for key in outputs if not origins[key].saved & (unusable | contexts)]
        self.proxies = {at: proxy for at, proxy in proxies_of(forward.records).items() if proxy.requires_grad}
        fronts = _fronts_for(live, spent, forward, occasion)
        saved = union(origins[id(tensor)].saved for tensor in live)
        self.live = routes_behind(list(map(edge_of, fronts)), saved) if fronts else []
        """These routes lead from the results that can still be differentiated."""
        if _NODES_FOR_A_ROUTE * (len(self.live) - 1) > sum(len(route.nodes) for route in self.live):
            fronts, self.live = [], []
        self.steps = 0 if fronts else union(origins[id(tensor)].steps for tensor in live)
        """This masks the calls that are made again for their nodes."""
        self.broken = [at for at, record in enumerate(forward.records) if _is_much_of(self.steps, record)]
        """The records at these places of the chain have many calls made again, which counts against their graphs.

        The last record keeps the layout, so a reference to it would make a cycle.
        """
        reshaped = (tensor for tensor in live if fronts and all(tensor is not front for front in fronts))
        self.reshaped = sorted(reshaped, key=lambda view: view.grad_fn._sequence_nr())  # type: ignore[union-attr]
        """These results are views, which are made again of their bases."""
        self.models = {edge_of(tensor): tensor for tensor in (*fronts, *spent)}
        """The caller gets tensors like these for the outputs of routes."""
        ends = {*map(edge_of, outputs.values()), *self.models}
        self.spent = _ends_first([Route([edge_of(t)], ends.__contains__, origins[id(t)].saved) for t in spent])
        self.routes = [*self.live, *self.spent]
        self.saved = union(route.saved for route in self.routes)
        self.contexts = union(route.saved for route in self.spent if not route.saved & unusable) & contexts
        self.contexts |= self.saved & forward.records[-1].unused_contexts  # ``autograd.grad`` may go just that far


def layout_for(outputs: Mapping[int, torch.Tensor], forward: ForwardPass, occasion: Occasion) -> Layout:
    origins = forward.origins
    unusable = forward.unusable(union(origins[key].saved for key in outputs))
    if all(origins[key].saved & unusable for key in outputs) or not _may_attach(forward):
        occasion = Occasion.EXIT
    layouts, key = forward.records[-1].layouts, (*outputs, unusable, occasion)
    if key not in layouts:
        if len(layouts) >= _MOST_LAYOUTS:
            del layouts[next(iter(layouts))]
        layouts[key] = Layout(outputs, forward, unusable, occasion)
    return layouts[key]  # type: ignore[no-any-return]


def _may_attach(forward: ForwardPass) -> bool:
    """Return False where one node would reorder the leaves' hooks, or the terms of a second derivative."""
    leaves = (tensor for tensor in forward.given if tensor.requires_grad and tensor.is_leaf)
    return torch.autograd.is_multithreading_enabled() and not any(map(autograd.has_hooks, leaves))


def _is_much_of(steps: int, record: AutogradRecord) -> bool:
    count = (steps >> record.first_step & (1 << len(record.steps)) - 1).bit_count()
    return count >= _FEWEST_STEPS and 4 * count > len(record.steps)


def _fronts_for(
    live: Sequence[torch.Tensor], spent: Sequence[torch.Tensor], forward: ForwardPass, occasion: Occasion
) -> list[torch.Tensor]:
    """List the tensors that get nodes of graphcap's. The list is empty if all results need eager's own."""
    if occasion is Occasion.EXIT or (occasion is Occasion.END and len(live) > 1):
        return []
    is_long = union(forward.origins[id(tensor)].steps for tensor in live).bit_count() >= _FEWEST_STEPS
    others = set(map(storage_of, (*proxies_of(forward.records).values(), *spent)))
    if not is_long or not others.isdisjoint(map(storage_of, live)) or not _reach_the_same_history(live, forward):
        return []
    users = [edge for node in autograd.nodes_behind(tensor.grad_fn for tensor in live) for edge in edges_from(node)]
    groups = [list(group) for _, group in itertools.groupby(sorted(live, key=storage_of), storage_of)]
    fronts = [_fronts_in_one_storage(group, users, occasion) for group in groups]
    return [tensor for group in fronts for tensor in group] if all(fronts) else []


def _fronts_in_one_storage(group: Sequence[Any], users: list[Any], occasion: Occasion) -> Sequence[torch.Tensor]:
    """A write to one of these must show in the others' gradients, unless torch refuses it."""
    views = [tensor for tensor in group if tensor._is_view()]
    if not views:
        return group if len(group) == 1 else ()
    base = views[0]._base
    are_reshaped = all(view._base is base and _is_reshaped(view) and edge_of(view) not in users for view in views)
    is_alone = all(tensor is base or tensor._is_view() for tensor in group)
    if are_reshaped and is_alone and users.count(edge_of(base)) == len(views):
        return [base]
    are_apart = len(group) == 1 or all(map(autograd.refuses_writes, group))
    return group if are_apart and occasion is Occasion.MIDWAY else ()


def _is_reshaped(view: Any) -> bool:
    """Return True if one call of ``view`` has made a tensor of its base, as ``linear`` does for sequences."""
    return type(view.grad_fn).__name__ == "ViewBackward0" and view.grad_fn.next_functions == (edge_of(view._base),)


def _reach_the_same_history(live: Sequence[torch.Tensor], forward: ForwardPass) -> bool:
    """A backward pass from any output of a node goes on behind all of its inputs, and frees what is saved there."""
    proxies = proxies_of(forward.records).items()
    older = {id(proxy) for at, proxy in proxies if not forward.given[at].is_leaf}
    reached = {frozenset(older.intersection(map(id, autograd.leaves_behind([t])))) for t in live} if older else ()
    return len(reached) <= 1


def _ends_first(routes: Sequence[Route]) -> list[Route]:
    by_output = {route.outputs[0]: route for route in routes}
    earlier = {route: [by_output[end] for end in route.ends if end in by_output] for route in routes}
    return list(graphlib.TopologicalSorter(earlier).static_order())
