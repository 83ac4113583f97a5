"""Tracks what one replay has launched of a chain: its real inputs, and what backward passes have used up."""

import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from graphcap._ir.causes import Cause
from graphcap._ir.runs import Values
from graphcap._torch.buffers import fill
from graphcap._torch.results import owned, storage_of
from graphcap._torch.rooms import Room
from graphcap._torch.training.deliveries import Lent
from graphcap._torch.training.records import Ancestry, AutogradRecord, SavedItem, SavedMemory

SPENT = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already "
    "been freed). Saved intermediate values of the graph are freed when you call .backward() or autograd.grad(). "
    "Specify retain_graph=True if you need to backward through the graph a second time or if you need to access saved "
    "tensors after calling backward."
)
MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"
_is_leaf = operator.attrgetter("is_leaf")


class Source(NamedTuple):
    """Eager code would have saved this tensor, which had this version and this address then."""

    tensor: torch.Tensor
    version: int
    address: int
    """An assignment to ``data`` changes this."""

    @property
    def has_moved(self) -> bool:
        return self.tensor.data_ptr() != self.address


def source_of(tensor: torch.Tensor) -> Source:
    return tuple.__new__(Source, (tensor, tensor._version, tensor.data_ptr()))  # the class's own way is Python


class ForwardPass:
    """Tracks one forward pass through the graphs of a chain."""

    def __init__(self) -> None:
        self.records: list[AutogradRecord] = []
        self.given: list[torch.Tensor] = []
        self.values: list[Values] = []
        """Each record's statements have found their operands here."""
        self.places: list[SavedMemory] = []
        self.sources: dict[int, Source] = {}
        """This has the places whose versions may still matter, by their numbers."""
        self.origins: dict[int, Ancestry] = {}
        """This maps the id of each differentiable result to what lies behind that result."""
        self.successors: list[tuple[torch.Tensor, torch.Tensor]] = []
        """A later graph has changed the first of each pair in place, and the second now stands for it."""
        self.freed = 0
        """This masks the saved tensors that eager code would have freed."""
        self.changed = 0
        """This masks the saved tensors that are known to have been overwritten."""
        self.awaits_backward = False
        self.is_spent = False
        """A backward pass has run, and all that was recorded since builds on its results, as a logged mean does."""
        self._numbers: dict[int, int] = {}
        self._numbered = 0

    def add(self, record: AutogradRecord, given: Sequence[torch.Tensor], values: Values) -> None:
        self.is_spent = self.is_spent and (not record.steps or has_history(given))
        self.records.append(record)
        self.given += given
        self.values.append(values)
        self.places += record.places
        self.freed |= record.freed
        for at, place in record.lasting_places:
            self.sources[at] = source_of(place.memory if place.input is None else self.given[place.input])
        self.origins.update(record.origins)
        for at, successor in record.successors.items():
            self.successors.append((given[at], successor))
        self.changed |= record.stale
        self.awaits_backward |= bool(record.steps)

    def numbers(self) -> dict[int, int]:
        """Map the id of each input that takes gradients and is no result of the chain to its first number."""
        for record in self.records[self._numbered :]:
            numbers, among = record.leaves
            self._numbers.update(zip(map(id, among(self.given)), numbers, strict=True))
        self._numbered = len(self.records)
        return self._numbers

    def unusable(self, saved: int) -> int:
        """Return the part of a mask for which torch would raise, as those tensors are freed or overwritten."""
        if live := saved & ~self.freed & ~self.changed:
            for item in self.items(live):
                source = self.sources.get(item.place) if item.is_counted else None
                if source is not None and source.tensor._version != source.version:
                    self.changed |= 1 << item.number
        return saved & (self.freed | self.changed)

    def items(self, saved: int) -> list[SavedItem]:
        known = self.records[-1].listed
        if (found := known.get(saved)) is None:
            found = known[saved] = [item for each in self.records for item in each.items(saved)]
        return found

    def copied(self, places: Iterable[int]) -> list[int]:
        """Select the places that hold a copy of the memory that eager code would read."""
        sources = self.sources
        return [at for at in places if self.places[at].is_buffer and at in sources and not sources[at].has_moved]

    def refresh(self, places: Iterable[int]) -> None:
        """Fill the copies again, as eager's backward pass sees uncounted writes: a kernel's, or through ``data``."""
        for at in self.copied(places):
            if storage_of(original := self.sources[at].tensor) not in owned:
                fill(self.places[at].memory.data, original)

    def replaced(self, saved: int) -> dict[SavedItem, torch.Tensor]:
        """Map each saved input that has been given other ``data`` to the new data, which autograd would read."""
        found = {}
        for item in self.items(saved):
            if item.is_whole and (source := self.sources.get(item.place)) is not None and source.has_moved:
                found[item] = source.tensor.detach()
        return found


def has_history(given: Iterable[torch.Tensor]) -> bool:
    return not all(map(_is_leaf, given))


def places_of(saved: Iterable[SavedItem]) -> list[int]:
    return list({item.place: None for item in saved if item.place >= 0})


class CallerHistory:
    """Records what the code around a plan has been seen to do with the plan's differentiable results."""

    looks_inside = False
    """The caller takes second derivatives, or adds hooks between the two passes. That needs eager's own nodes."""
    differentiates_twice = False
    """The step itself takes second derivatives, which need eager's own nodes too."""
    is_in_own_pass = False
    """The running backward pass is the step's, and so says nothing about the caller."""
    replays = 0


class ReplayState:
    """Tracks what a replay has launched since it last handed its results over."""

    def __init__(self, caller: CallerHistory, faults: list[Cause] | None = None) -> None:
        self.caller, self.faults = caller, faults
        self.forward = ForwardPass()
        self.claimed: list[Room] = []
        self.lent: list[Lent] = []
        self.is_broken = False
        """The next backward pass cannot be in a graph, so more graphs before it would only cost."""
        self.is_held_up = False
        """The chain is about to end only because its next graph is yet to be made."""
        self.is_incomplete = False
        """The forward pass is broken only because a graph is yet to be made."""
        self.is_between_passes = False
        """A backward pass has run, and no forward pass has begun since."""
        self.recording: Any = None
        """During a capture, this is the ``backward.Backwards`` of the graph."""

    def release(self) -> None:
        while self.claimed:
            self.claimed[-1].claim.release(self)
            self.claimed.pop()


class _Current(threading.local):
    def __init__(self) -> None:
        self.replay = ReplayState(CallerHistory())


current = _Current()
