"""Makes room when torch runs out of memory, by dropping graphs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from graphcap._ir.ledger import Ledger
from graphcap._torch import capturer, rooms, tensors
from graphcap._torch.results import forget_groups, owned
from graphcap._torch.schemas import tensors_in

T = TypeVar("T")


def make_room(ledger: Ledger | None = None) -> bool:
    """Drop the graphs of this ledger and of all that have a room. Return whether any held memory."""
    ledgers = [each for each in {ledger, *rooms.ledgers()} if each is not None and each.bytes_held]
    for each in ledgers:
        each.note_shortage()
    capturer.release_memory()
    return bool(ledgers)


def with_room(work: Callable[[], T]) -> T:
    """Do work that has no effect if it runs out of memory, and try it again without the graphs if it does."""
    try:
        return work()
    except torch.OutOfMemoryError:
        if not make_room():
            raise
    return work()


def give_away(results: Iterable[Any], ledger: Ledger) -> None:
    """There is no memory for copies of these results, so drop the graphs and let the results keep what they lie in."""
    forget_groups()
    with tensors.subclasses_disabled():
        for tensor in filter(torch._C._has_storage, tensors_in(*results)):
            storage = tensor.untyped_storage()
            if (owner := owned.pop(storage.data_ptr(), None)) is not None:
                storage.owner = owner  # type: ignore[attr-defined]
    ledger.note_shortage()
    make_room()
