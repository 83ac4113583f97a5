"""Decides where a segment's graphs find each input: at a fixed address, in a static buffer, or one graph for each."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._ir import prices
from graphcap._ir.ledger import Ledger
from graphcap._ir.runs import RunFacts
from graphcap._torch.buffers import SharedBuffers
from graphcap._torch.results import owned, storage_of
from graphcap._torch.run_graph import RunGraph

_MOVES_BEFORE_A_BUFFER = 2
_MOST_MOVES = 2048
_MOST_BYTES_TO_COPY_BACK = 1 << 22


class Placement:
    def __init__(self, facts: RunFacts, drop_graphs: Callable[[], None]) -> None:
        """``drop_graphs`` is a method of the segment, whose graphs are of no use once ``in_place`` has changed."""
        self._facts, self._drop_graphs = facts, weakref.WeakMethod(drop_graphs)
        self.in_place = tuple(facts.written)
        """These inputs are used where they are, with a graph for each of their addresses."""
        self.buffers = SharedBuffers()
        self._last: Sequence[int] = []
        self._moved: set[int] = set()
        self._buffered: set[int] = set()
        self._moves: Counter[object] = Counter()
        self._written_at: defaultdict[int, set[int]] = defaultdict(set)

    def moving(self, given: Sequence[torch.Tensor]) -> list[int]:
        """List the inputs that are to have buffers. Another graph's result has one address for each of its sizes."""
        moved = (index for index in self._moved if storage_of(given[index]) not in owned)
        return sorted({*moved, *self._buffered}.difference(self.in_place))

    def has_settled(self, given: Sequence[torch.Tensor]) -> bool:
        """Tell whether each input that is used in place has kept its address, or has come to lie in a graph."""
        return all(at not in self._moved or storage_of(given[at]) in owned for at in self.in_place)

    def give_buffers(self, inputs: set[int]) -> bool:
        """Return False if these inputs were to have buffers already."""
        is_news, self._buffered = not inputs <= self._buffered, self._buffered | inputs
        return is_news

    def keep_in_place(self, inputs: Iterable[int]) -> None:
        self._set_in_place([*self.in_place, *inputs])

    def _set_in_place(self, inputs: list[int]) -> None:
        self.in_place = tuple(inputs)
        if (drop_graphs := self._drop_graphs()) is not None:
            drop_graphs()

    def forget_addresses(self) -> None:
        self._last = []

    def note_graph(self, graph: RunGraph) -> None:
        graph.unbuffered = self._buffered.difference(graph.buffers.by_input)

    def note_move(self, key: object, graph: RunGraph, given: Sequence[torch.Tensor], addresses: Sequence[int]) -> bool:
        """An input has another address than a graph holds. Return whether to drop that graph.

        The results of earlier graphs settle once these have all been made.
        """
        moved = {at for at, old in zip(graph.fixed, graph.addresses, strict=True) if addresses[at] != old}
        if moved <= graph.unbuffered:  # no buffer can stand in, so the graph waits for its addresses
            return False
        if len(self._moves) > _MOST_MOVES:
            self._moves.clear()
        self._moves[key] += 1
        is_settling = self._moves[key] <= _MOVES_BEFORE_A_BUFFER
        self._buffered |= {at for at in moved if not is_settling or storage_of(given[at]) not in owned}
        return True

    def note_run(self, given: Sequence[torch.Tensor], addresses: Sequence[int], may_copy_back: bool) -> bool:
        """Note a run that has no graph. Return whether that has changed what sets runs apart."""
        self._moved.update(index for index, old in enumerate(self._last) if addresses[index] != old)
        self._last = addresses
        if bulky := self._too_large_to_copy(given):
            self.keep_in_place(bulky)
            return True
        return may_copy_back and self._note_writes(given)

    def _too_large_to_copy(self, given: Sequence[torch.Tensor]) -> list[int]:
        """List the largest of the inputs that move, until the copies of the others take half of what a graph saves."""
        if self._facts.varying:  # then each size is judged by itself
            return []
        moving, bulky = sorted(self.moving(given), key=lambda at: given[at].nbytes), list[int]()
        while prices.of_a_copy(sum(given[at].nbytes for at in moving)) > self._facts.price / 2:
            bulky.append(moving.pop())
        return bulky

    def _note_writes(self, given: Sequence[torch.Tensor]) -> bool:
        """Give a buffer to each small input that it writes at ever new addresses. Return whether there was one."""
        for at in self.in_place if self._facts.is_by_shapes or not self._facts.varying else ():
            tensor = given[at]
            is_small = (
                at in self._facts.written and tensor.is_contiguous() and 0 < tensor.nbytes <= _MOST_BYTES_TO_COPY_BACK
            )
            if (
                is_small
                and storage_of(tensor) not in owned
                and list(map(storage_of, given)).count(storage_of(tensor)) == 1
            ):
                self._written_at[at].add(tensor.data_ptr())
        wandering = {at for at in self.in_place if len(self._written_at[at]) > _MOVES_BEFORE_A_BUFFER}
        if wandering:
            self._buffered |= wandering
            self._written_at.clear()
            self._set_in_place([at for at in self.in_place if at not in wandering])
        return bool(wandering)


class WeightWatch:
    """Drops a stage's graphs when the memory of a weight that they read is freed, as by ``model.to("cpu")``.

    No graph keeps a weight's memory, so this gives back all that the stage held for the model.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = weakref.ref(ledger)
        self._watched: dict[int, weakref.ref[Any]] = {}

    def watch(self, inputs: Iterable[torch.Tensor]) -> None:
        ledger, watched = self._ledger, self._watched

        def on_free(_: object) -> None:
            watched.clear()
            if (alive := ledger()) is not None:
                alive.drop_graphs()

        for storage in (tensor.untyped_storage() for tensor in inputs if isinstance(tensor, torch.nn.Parameter)):
            watched[id(storage)] = weakref.ref(storage, on_free)
