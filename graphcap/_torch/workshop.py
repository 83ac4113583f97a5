"""Captures a run of torch calls into one graph of torch's own, which can hold random draws."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import warp as wp

from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Handle
from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Op
from graphcap._ir.statements import Slot, TorchCall
from graphcap._torch import primitives, tensors
from graphcap._torch.schemas import tensors_in

Tell = Callable[[int], None]
_LIBRARY = -1
"""Stands for the workspace that all products share."""


class Workshop:
    """Its graphs share their memory, as only one of them is ever in use."""

    def __init__(self) -> None:
        self._pool = primitives.Pool(wp.get_cuda_device(torch.cuda.current_device()))

    def capture(self, work: Callable[[], object], uses_library: bool) -> Callable[[], object] | None:
        """A function that launches what ``work`` gives the device. None if that fails, or returns anything."""
        with warnings.catch_warnings(action="ignore"):  # the calls have given theirs, and a graph may be empty
            try:
                failure, graph = self._pool.capture_whole(work, uses_library)
            except RuntimeError as error:
                failure = error
                with contextlib.suppress(RuntimeError):  # only a capture that ends well releases the generator
                    primitives.Pool(self._pool.device).capture_whole(bool, False)
        if failure is not None:
            logging.getLogger("graphcap").debug("a run of torch calls cannot be a graph: %r", failure)
            return None
        return functools.partial(torch._C._CUDAGraph.replay, graph)

    def issue(self, op: Op) -> None:
        """Add one of Warp's ops to the capture that is open."""
        op.primitive.issue(op, self._pool.stream)

    def disown(self, tensor: torch.Tensor) -> None:
        """Let later graphs use a result's memory too."""
        torch._C._free_And_Remove_DeleterFn(tensor.untyped_storage()._cdata)

    def frontier(self) -> list[Handle]:
        return driver_of(self._pool.device).frontier(self._pool.stream)[1]

    def set_frontier(self, nodes: list[Handle]) -> None:
        driver_of(self._pool.device).set_frontier(self._pool.stream, nodes)

    def frees(self) -> int:
        return self._pool.frees()


class Brancher:
    """While a run is captured, has each call wait only for those whose memory it shares."""

    def __init__(
        self,
        workshop: Workshop,
        calls: Mapping[int, TorchCall],
        lists: Sequence[list[Any]],
        given: Sequence[torch.Tensor],
    ) -> None:
        self._workshop, self._calls, self._lists = workshop, calls, lists
        self._older = Spans(map(tensors.storage_span, given))
        self._writers: dict[int, list[Handle]] = {}
        self._readers: dict[int, list[Handle]] = {}
        self._floor: list[Handle] = []
        """What all later calls wait for."""
        self._last: tuple[int, set[int], set[int], int] | None = None

    def _memory(self, tensor: torch.Tensor) -> int:
        """Tensors over one of Warp's arrays have storages of their own, which overlap."""
        span = tensors.storage_span(tensor)
        return (self._older.around(span) or span)[0]

    def _memories(self, slots: Sequence[Slot]) -> set[int]:
        return {self._memory(self._lists[which][index]) for which, index in slots} - {0}

    def __call__(self, index: int) -> None:
        """The call of this statement comes next."""
        self._note_last()
        call = self._calls[index]
        reads, writes = self._memories(call.tensors), self._memories(call.written)
        writes |= {_LIBRARY} if call.uses_library else set()
        after = [*self._floor, *(node for memory in reads | writes for node in self._writers.get(memory, ()))]
        after += (node for memory in writes for node in self._readers.get(memory, ()))
        if self._floor:
            self._workshop.set_frontier(list({int(node): node for node in after}.values()))
        self._last = index, reads, writes, self._workshop.frees()

    def _note_last(self) -> None:
        if self._last is None:
            return
        (index, reads, writes, frees), nodes = self._last, self._workshop.frontier()
        writes |= {self._memory(tensor) for tensor in tensors_in(self._lists[1][index])} - reads - {0}
        for memory in reads - writes if writes else ():  # else it is a view
            self._readers.setdefault(memory, []).extend(nodes)
        for memory in writes:
            self._writers[memory], self._readers[memory] = nodes, []
        if not self._floor or frees != self._workshop.frees():  # a later result may lie in its temporaries
            self._floor = nodes
