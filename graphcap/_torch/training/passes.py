"""A pass is one launch of a forward graph: its inputs, and how much of it backward passes have used up."""

import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from graphcap._torch.results import owned, storage_of
from graphcap._torch.segments import fill
from graphcap._torch.training.nodes import MODIFIED, Edge, Node, Record, Saved

_SPENT = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already "
    "been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class Pass:
    __slots__ = ("_copies", "_versions", "_watched", "given", "spent")

    def __init__(self, record: Record, given: Sequence[torch.Tensor], earlier: "Passes") -> None:
        self.given, self.spent = given, 0
        """``spent`` has a bit for each node whose saved tensors eager code would have freed."""
        inputs = [(given if owner is record else earlier[owner].given)[at] for owner, at in record.saved_inputs]
        self._watched = [*inputs, *record.own_saved]
        self._copies = {at: copy for at, copy in record.copies.items() if storage_of(inputs[at]) not in owned}
        """By place: what the graphs read for a tensor that the caller can write."""
        self._versions = [tensor._version for tensor in self._watched]

    def mirror(self, place: int, copy: torch.Tensor) -> None:
        """The caller has this in place of a saved result."""
        self._copies[place] = self._watched[place].data
        self._watched[place], self._versions[place] = copy, copy._version

    def refresh(self, place: int) -> None:
        """Autograd does not count the writes of a kernel or through ``data``, and a backward pass would see them."""
        if (copy := self._copies.get(place)) is not None:
            fill(copy, self._watched[place])

    def refresh_all(self) -> None:
        for place in self._copies:
            self.refresh(place)

    def replaced(self, record: Record) -> dict[Saved, torch.Tensor]:
        """The saved inputs that have been given other ``data`` since, which autograd would read."""
        pairs = (
            (saved, self._watched[at]) for at, saved in record.saved_whole if self._watched and at not in record.copies
        )
        return {saved: now.detach() for saved, now in pairs if now.data_ptr() != saved.tensor.data_ptr()}

    def has_changed(self, place: int) -> bool:
        return self._watched[place]._version != self._versions[place]

    def let_go(self) -> None:
        """No node is left that would read anything."""
        self.given = self._watched = []
        self._copies = {}


Passes = Mapping[Record, Pass]
"""In the order of their launches."""


def masks_of(nodes: Iterable[Node]) -> dict[Record, int]:
    masks: dict[Record, int] = {}
    for node in nodes:
        masks[node.record] = masks.get(node.record, 0) | 1 << node.number
    return masks


class Use:
    """What a backward pass through some nodes asks of their passes, as far as these nodes have run before."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._all, self._saving = masks_of(nodes), masks_of(node for node in nodes if node.saved or node.is_python)
        self._places = {(node.record, at) for node in nodes for saved in node.saved or () for at in saved.places}
        self._is_stale = any(saved.is_stale for node in nodes for saved in node.saved or ())

    def objection(self, passes: Passes) -> str | None:
        """What torch would raise. A record without a pass is the one that is about to be launched."""
        if any(record in passes and passes[record].spent & mask for record, mask in self._saving.items()):
            return _SPENT
        is_changed = any(record in passes and passes[record].has_changed(at) for record, at in self._places)
        return MODIFIED if is_changed or self._is_stale else None

    def refresh(self, passes: Passes) -> None:
        for record, place in self._places:
            if record in passes:
                passes[record].refresh(place)

    def spend(self, passes: Passes) -> None:
        for record, mask in self._all.items():
            passes[record].spent |= mask


class Lease:
    """Keeps graphs from being launched again while a backward pass of the caller's may yet read their memory."""

    def __init__(self, passes: Passes, within: "Lease | None") -> None:
        """``within``: that whose backward pass is being differentiated."""
        self.passes, self._within = passes, within
        self.readers: list[tuple[weakref.ref[Any], Mapping[Record, int]]] = []
        """Each node of the caller's, with the nodes behind it that would read that memory."""
        self.is_kept = within is not None
        """Several backward passes may come through one of its nodes where eager code has one, so none is spent."""
        self.outputs: dict[Edge, tuple[weakref.ref[torch.Tensor], int]] = {}
        """The caller's tensors, with their first versions."""
        for record in passes:
            record.leases.append(weakref.ref(self))

    def review(self) -> None:
        masks = (item for node, saving in self.readers if node() is not None for item in saving.items())
        if not self.is_kept and not any(mask & ~self.passes[record].spent for record, mask in masks):
            for record, each in self.passes.items():
                each.let_go()
                record.leases = [ref for ref in record.leases if ref() is not self]


class Open:
    """What a replay has launched since it last handed its results over."""

    def __init__(self) -> None:
        self.passes: dict[Record, Pass] = {}
        self.leaves: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each whose ``grad`` it has set to a graph's own tensor, with that."""
        self.is_broken = False
        """Torch's engine will have to run the next backward pass, so more graphs before it would only cost."""
        self.has_reducer = False
        self.capturing: Any = None
        """See ``backward.Captured``."""

    def owner_of(self, tensor: object) -> Record | None:
        return next((record for record in self.passes if id(tensor) in record.made), None)

    def edge_of(self, tensor: object) -> Edge | None:
        record = self.owner_of(tensor)
        return None if record is None else record.made[id(tensor)]

    def is_busy(self, record: Record) -> bool:
        for lease in [ref() for ref in record.leases]:
            if lease is not None:
                lease.review()
        record.leases = [ref for ref in record.leases if ref() is not None]
        return record in self.passes or bool(record.leases)


class _Current(threading.local):
    def __init__(self) -> None:
        self.open = Open()


current = _Current()
