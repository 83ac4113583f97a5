"""What an instance's earlier calls have shown to change, which its next capture allows for."""

import weakref
from typing import Any

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import Ref
from graphcap._ir.listener import Call


class Changes:
    def __init__(self) -> None:
        self.numbers: set[str] = set()
        """The paths of the numbers that captures treat as variables."""
        self._floating: set[str] = set()
        self.fixed: set[str] = set()
        """The paths of tensors for which a stand-in has not worked."""
        self._addresses: dict[str, int] = {}
        self._warm_up: dict[int, weakref.ref[Any]] = {}

    def note_warm_up(self, call: Call) -> None:
        tensors = [value for value in (*call[1], *call[2].values()) if kind_of(value) is Kind.TENSOR]
        self._warm_up = {t.data_ptr(): weakref.ref(t) for t in tensors if _torch.tensors.is_ordinary(t)}

    def moves(self, ref: Ref, call: Call, last_was_in_vain: bool) -> bool:
        """Whether a tensor is expected at a new address next time.

        It is if it has moved since a capture that never hit, or if it is an argument that the warm-up call did not get.
        """
        tensor, label = ref.value, ref.label
        address, before = tensor.data_ptr(), self._addresses.get(label)
        self._addresses[label] = address
        if before not in (None, address) and last_was_in_vain:
            self._floating.add(label)
        elif before is None and any(tensor is value for value in (*call[1], *call[2].values())):
            earlier = self._warm_up.get(address)
            # At the same address there is either the same memory, or a new tensor in a block that torch has reused.
            if earlier is None or (earlier() is not tensor and not _torch.tensors.is_view(tensor)):
                self._floating.add(label)
        return label in self._floating and label not in self.fixed
