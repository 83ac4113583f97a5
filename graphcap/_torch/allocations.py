"""Follows the memory that a capture allocates, and describes tensors as views of it."""

import bisect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._ir.footprints import Span, Spans
from graphcap._ir.heard import Buffer, View, Work, views_in, with_views

_OLDER = Buffer(0, 0)
"""This stands for all memory that the capture has not been heard to allocate, until the capture ends."""
_WIDEST = 8


class Allocations:
    def __init__(self, most_to_keep: int) -> None:
        """To use memory a second time makes ops wait for each other. So up to ``most_to_keep`` bytes are not freed."""
        self._room, self._largest = most_to_keep, most_to_keep // 8
        self._kept: list[torch.UntypedStorage] = []
        self._starts: list[int] = []
        self._at: dict[int, Buffer] = {}
        """This has the latest buffer at each of the starts."""
        self._storages: dict[Buffer, weakref.ref[torch.UntypedStorage]] = {}
        self.dtypes: dict[Buffer, torch.dtype] = {}
        """This lists all the buffers that the capture has made."""

    def find(self, address: int) -> Buffer | None:
        if (at := bisect.bisect_right(self._starts, address)) == 0:
            return None
        buffer = self._at[self._starts[at - 1]]
        return buffer if address < buffer.end and self._storages[buffer]() is not None else None

    def add(self, tensor: torch.Tensor, on_free: Callable[[Span], object]) -> Buffer:
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        buffer, span = Buffer(start, start + size), (start, start + size)
        self._starts[bisect.bisect_left(self._starts, start) : bisect.bisect_left(self._starts, buffer.end)] = [start]
        self._at[start], self.dtypes[buffer] = buffer, tensor.dtype
        self._storages[buffer] = weakref.ref(storage, lambda _: on_free(span))
        if size <= min(self._room, self._largest):
            self._room -= size
            self._kept.append(storage)
        return buffer

    def view_of(self, tensor: torch.Tensor) -> View:
        address, dtype = tensor.data_ptr(), str(tensor.dtype).removeprefix("torch.")
        return View(self.find(address) or _OLDER, dtype, tensor.itemsize, tuple(tensor.shape), tensor.stride(), address)

    def conclude(self, works: Sequence[Work]) -> tuple[list[Work], list[Buffer]]:
        """Note which buffers are live, and give older memory buffers too. Also return those."""
        for buffer, reference in self._storages.items():
            storage = reference()  # which is itself one holder of the memory, and every tensor is another
            buffer.is_live = storage is not None and torch._C._storage_Use_Count(storage._cdata) > 1
        self._storages.clear()
        self._kept.clear()
        views = (view for work in works if work.heard for view in views_in(work.heard[1:3]))
        memory = Spans(view.span for view in views if view.buffer is _OLDER)
        older = {span: Buffer(span[0] - span[0] % _WIDEST, span[1]) for span in memory.all()}

        def settled(view: View) -> View:
            around = memory.around(view.span) if view.buffer is _OLDER and view.size else None
            return view if around is None else view._replace(buffer=older[around])

        def settle(heard: Any) -> Any:
            arguments, outputs = with_views(heard[1:3], settled)
            return heard._replace(arguments=arguments, outputs=outputs)

        return [work._replace(heard=work.heard and settle(work.heard)) for work in works], list(older.values())
