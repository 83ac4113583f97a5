"""A room is a pool of memory that several of a stage's graphs share. A launch may overwrite all that is in it.

All graphs without autograd share one room, and move the results that later graphs may need out of it. A graph with
autograd leaves what it saves where it is, so each link of a chain has a room, which it shares with the same link of the
stage's other chains.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from graphcap._cpython.interrupts import Claim
from graphcap._cpython.weak import private
from graphcap._ir.ledger import Ledger
from graphcap._torch import capturer, modes, tensors
from graphcap._torch.capturer import Capturer
from graphcap._torch.results import owned

_MIB = 1 << 20
_SLACK = 48 * _MIB
"""A stage may always hold this much."""
_SLACK_IN_A_ROOM = 36 * _MIB
"""Torch's allocator takes memory in pieces of up to 20 MiB, so this much may be unused in any pool."""
_MOST_OF_PEAK = 1.25
_HEADROOM = 1.2
_MOST_OF_USE, _BEYOND_USE = 1.5, 128 * _MIB
"""Pools are compared with the bytes of tensors, for which plain calls also reserve a good deal more."""
_rooms: "weakref.WeakSet[Room]" = private(weakref.WeakSet())


class Room:
    def __init__(self, ledger: Ledger, key: Hashable = None, beside: "Room | None" = None) -> None:
        """Pass as ``beside`` the room of the autograd nodes that this one's graphs are to run."""
        self.ledger, self._key = ledger, key
        self.capturer: Capturer = capturer.current()(None if beside is None else beside.capturer)
        self.held = 0
        self._need = 0
        """No single graph has added more than this to the pool."""
        self.claim = Claim()
        """The replay or the backward pass that is using the memory for autograd holds this claim."""
        self.tenant: Callable[[], Any] = lambda: None
        """This refers weakly to the lease whose saved tensors are in the memory."""
        self._for_backward: Room | None = None
        ledger.rooms.add(self)
        _rooms.add(self)

    def for_backward(self) -> "Room":
        """Return the room for the caller's backward passes through this one's graphs."""
        self._for_backward = self._for_backward or Room(self.ledger, beside=self)
        return self._for_backward

    def prepare(self) -> None:
        if size := self.ledger.first_blocks.pop(self._key, 0):
            self.capturer.reserve(size)

    def note_capture(self) -> int:
        """Return how much the latest capture has added to the pool."""
        before, self.held = self.held, self.capturer.bytes_held()
        self._need = max(self._need, self.held - before)
        return self.held - before

    def renew(self) -> bool:
        """Return whether this room is to be closed, as it is much larger than its largest graph needs.

        A pool never shrinks, and a graph cannot use the smaller blocks of earlier ones. So the next room with its key
        begins as one block, which any of them can divide up.
        """
        if self._key is None or not is_wasteful(self.held, self._need):
            return False
        self.ledger.first_blocks[self._key] = int(_HEADROOM * self._need)
        return True


def room_for(ledger: Ledger, key: Hashable) -> Room:
    """Return the open room with this key. Graphs share memory only with those that are launched on the same stream."""
    room = ledger.open_rooms.get(key := (modes.current_stream(), key))
    if room is None or room.capturer.is_spoilt:
        room = ledger.open_rooms[key] = Room(ledger, key)
    return room


def ledgers() -> set[Ledger]:
    return {room.ledger for room in list(_rooms)}


def is_wasteful(held: int, need: int) -> bool:
    return held > _MOST_OF_PEAK * need + _SLACK_IN_A_ROOM


def most_to_hold(transient: int, spare: int) -> float:
    """Return how much one stage's graphs may hold.

    The program's peak is ``transient`` above what it holds now, and would leave ``spare`` of the device free.
    """
    return min(_MOST_OF_USE * transient + _BEYOND_USE, spare / 2)


def is_over_budget(room: Room) -> bool:
    return room.ledger.bytes_held > _SLACK and bytes_to_spare(room) < 0


def bytes_to_spare(room: Room) -> int:
    """Return how much more the graphs of a room's stage may hold."""
    transient, spare = room.capturer.headroom()
    others = sum(other.held for other in list(_rooms) if other.ledger is not room.ledger)
    return int(most_to_hold(transient, spare - others) - room.ledger.bytes_held)


def has_too_many_buffers(ledger: Ledger) -> bool:
    """Graphs of Warp's ops have no room, but each has buffers of its own for the tensors that move."""
    return ledger.bytes_outside_rooms > _BEYOND_USE


class Shelf:
    """Holds the living results of one segment's graphs, outside any room. Only one of these is in use at a time."""

    def __init__(self) -> None:
        self._latest: Callable[[], torch.Tensor | None] = lambda: None
        self._blocks: weakref.WeakValueDictionary[int, torch.Tensor] = private(weakref.WeakValueDictionary())

    @property
    def held(self) -> int:
        return sum(block.nbytes for block in list(self._blocks.values()))

    def take(self, results: list[torch.Tensor], capturer: Capturer) -> torch.Tensor:
        """In a capture, copy these results' storages by one kernel, and point the results at the copies.

        Return the block that they are in, which the graph must keep.
        """
        with tensors.outside_modes():
            storages = {tensors.storage_span(result)[0]: result.untyped_storage() for result in results}
            sizes = [-(-storage.nbytes() // capturer.alignment) * capturer.alignment for storage in storages.values()]
            block, offset, copies = self._block_for(sum(sizes), capturer), 0, {}
            spans = ((start, start + size) for start, size in zip(storages, sizes, strict=True))
            words = [tensors.bytes_at(capturer.device, span).view(torch.int64) for span in spans]
            target = block[: sum(sizes)].view(torch.int64)
            for (start, storage), size in zip(storages.items(), sizes, strict=True):
                copies[start] = block.untyped_storage()[offset : offset + storage.nbytes()]
                owned[block.data_ptr() + offset], offset = block, offset + size
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            torch.cat(words, out=target)
        for tensor in (tensor for result in results for tensor in (result, result._base) if tensor is not None):
            if (copy := copies.get(tensors.storage_span(tensor)[0])) is not None:
                tensors.move_to(tensor, copy)
        return block

    def _block_for(self, size: int, capturer: Capturer) -> torch.Tensor:
        block = self._latest()
        if block is None or block.nbytes < size:
            block = capturer.lasting(size if block is None else max(size, 2 * block.nbytes))
            self._latest, self._blocks[id(block)] = weakref.ref(block), block
        return block
