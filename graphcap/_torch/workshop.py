"""Captures a run of torch calls into one graph of torch's own, which can hold random draws."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.driver import driver_of
from graphcap._cuda.interface import Handle
from graphcap._ir.footprints import Spans
from graphcap._ir.statements import Slot, TorchCall
from graphcap._torch import generators, pools, tensors
from graphcap._torch.schemas import tensors_in

_LIBRARY = -1
"""Stands for the workspace that all products share."""


class Workshop:
    """Its graphs share their memory, as only one of them is ever in use."""

    def __init__(self, beside: "Workshop | None" = None) -> None:
        """``beside``: the one in which the autograd nodes were made that this one is to capture."""
        self.device: torch.device = beside.device if beside else torch.device("cuda", torch.cuda.current_device())
        self._pool: pools.Pool = pools.Pool(wp.get_cuda_device(self.device.index), beside._pool if beside else None)
        self.stream = self._pool.stream

    def capture(self, work: Callable[[], object], uses_library: bool, differentiates: bool) -> Callable[[], object]:
        """A function that launches what ``work`` gives the device. The caller is ``alone``."""
        if not self._pool.is_private():
            raise RuntimeError("torch's allocator keeps no memory apart for graphs")
        if uses_library:
            self._pool.make_workspaces()
        if differentiates:
            _in_autograds_thread(self._pool.make_workspaces, self.device)
        try:
            return generators.Launcher(self._pool.capture_whole(work)[1], self.device)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # only a capture that ends well releases the generator
                pools.Pool(self._pool.device).capture_whole(bool)
            raise

    def lending_stream(self) -> Undoing:
        """Around a backward pass without a graph through nodes that were made here, which use its stream.

        If that pass raises, torch does not have the caller's stream wait for what it has launched.
        """
        if torch.cuda.is_current_stream_capturing():
            return Undoing()
        self._pool.make_workspaces()
        own = pools.torch_stream(self.device.index, self.stream)
        return Undoing(functools.partial(torch.cuda.current_stream(self.device).wait_stream, own))

    def disown(self, tensor: torch.Tensor) -> None:
        """Let later graphs use a result's memory too."""
        torch._C._free_And_Remove_DeleterFn(tensor.untyped_storage()._cdata)

    def frontier(self) -> list[Handle]:
        return driver_of(self._pool.device).frontier(self._pool.stream)[1]

    def set_frontier(self, nodes: list[Handle]) -> None:
        driver_of(self._pool.device).set_frontier(self._pool.stream, nodes)

    def frees(self) -> int:
        return self._pool.frees()


def _in_autograds_thread(work: Callable[[], None], device: torch.device) -> None:
    """Torch runs a device's backward passes in a thread of its own, which has library handles of its own."""
    with tensors.outside_modes():
        leaf = torch.empty(1, device=device, requires_grad=True)
        leaf.register_hook(lambda _: work())  # type: ignore[no-untyped-call]
        torch.autograd.grad(leaf, leaf, leaf.detach())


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
        writes |= {_LIBRARY} if call.statement.uses_library else set()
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
