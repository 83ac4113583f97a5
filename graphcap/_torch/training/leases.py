"""Keeps a forward pass's saved tensors for the caller's backward pass, which may come after the graphs' next launch."""

import weakref
from collections.abc import Callable, Container
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.causes import Cause
from graphcap._torch import tensors
from graphcap._torch.results import owned, storage_of
from graphcap._torch.self_check import MemorySnapshot
from graphcap._torch.training.passes import MODIFIED, SPENT, CallerHistory, ForwardPass, places_of
from graphcap._torch.training.records import SavedItem


class Lease:
    """Leaves the saved tensors of a forward pass in the graphs' memory, until another launch needs the room."""

    def __init__(self, forward: ForwardPass, caller: CallerHistory, faults: list[Cause] | None) -> None:
        self.forward, self.caller, self.verifies = forward, caller, faults is not None
        self.readers: list[tuple[Callable[[], object], int]] = []
        """This lists a weak reference to each node of the caller's, with the mask of the saved items behind it."""
        self.leaves = [tensor for tensor in forward.given if tensor.requires_grad and tensor.is_leaf]
        self._weights: list[object] = []
        """The captured nodes read this memory without keeping it."""
        self.is_kept = False
        """No backward pass frees anything, as several may come through the nodes where eager code has one."""
        self._lost = 0
        """This masks the saved tensors and contexts that a later launch has overwritten."""
        self._contexts = 0
        self._in_graphs: set[int] = set()
        """The only copy of these places is the one in the graphs' memory."""
        self._copy: MemorySnapshot | None = None

    def begin(self, wanted: int, contexts: int) -> None:
        """Take the graphs' memory. ``wanted`` masks what the nodes may read, and ``contexts`` the reachable ones."""
        forward, self._contexts = self.forward, contexts
        sources, forward.sources = forward.sources, {}
        if wanted & ~forward.freed:
            self._weights = [item.untyped_storage() for item in forward.given if isinstance(item, torch.nn.Parameter)]
        forward.given, forward.values, forward.origins = [], [], {}
        for at in places_of(forward.items(wanted & ~forward.freed)):
            if (tensor := sources[at].tensor) is forward.places[at].memory or storage_of(tensor) in owned:
                self._in_graphs.add(at)
            else:
                forward.sources[at] = sources[at]
        for record in forward.records:
            record.room.tenant = weakref.ref(self)

    def _needed(self) -> int:
        needed = 0
        for node, saved in self.readers:
            needed |= saved if node() is not None else 0
        return needed & ~self.forward.freed

    def move_out(self) -> bool:
        """Copy the saved tensors out before a launch. Return False if a context is needed, which cannot be copied."""
        forward, needed = self.forward, self._needed()
        if needed & self._contexts:
            return False
        self._lost |= ~needed | forward.records[-1].contexts
        places = (forward.places[at].memory for at in places_of(forward.items(needed)) if at in self._in_graphs)
        device = forward.records[-1].room.capturer.device
        if spans := [tensors.span_of(memory) for memory in places if memory.device == device]:
            self._copy = MemorySnapshot(device, spans)
        for record in forward.records:
            record.room.tenant = lambda: None
        return True

    def moved_in(self, block: Undoing) -> None:
        """Claim the graphs' memory for the rest of the block, and put this lease's tensors back into it."""
        records, holder = self.forward.records, object()
        for record in records:
            block.undos.append(lambda record=record: record.room.claim.release(holder))  # type: ignore[misc]
            record.room.claim.wait_for(holder)
        if records[-1].room.tenant() is not self and self._needed():
            for record in records:
                if (other := record.room.tenant()) is not None and not other.move_out():
                    raise RuntimeError(SPENT)
            for record in records:
                record.room.tenant = weakref.ref(self)
            if self._copy is not None:
                self._copy.restore()
                self._copy = None

    def objection(self, saved: int) -> str | None:
        """Return the message that torch would raise in a backward pass that reads these items, if any."""
        if saved & (self.forward.freed | self._lost):
            return SPENT
        return MODIFIED if self.forward.unusable(saved) else None

    def reader(self, read: list[SavedItem], nodes: Container[Any]) -> Callable[[SavedItem], Any]:
        """Return the callback for a backward pass through these nodes. It adds each item that they unpack to ``read``.

        The engine may go on through other nodes, but with no gradient.
        """

        def note(saved: SavedItem) -> torch.Tensor | None:
            if torch._C._current_autograd_node() not in nodes:
                return None
            if (objection := self.objection(1 << saved.number)) is not None:
                raise RuntimeError(objection)
            read.append(saved)
            return self.forward.replaced(1 << saved.number).get(saved)

        return note

    def free(self, saved: int) -> None:
        forward = self.forward
        if not self.is_kept:
            forward.freed |= saved & ~forward.records[-1].contexts
            if not self._needed():
                forward.sources, self._weights = {}, []
