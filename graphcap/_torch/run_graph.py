"""One graph of a run of torch statements: its capture, its self-check, and what a launch needs before and after."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing, is_interrupt
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Spans
from graphcap._ir.statements import Exit, RunFacts
from graphcap._torch import self_check, tensors, workshop
from graphcap._torch.buffers import buffer_for, fill
from graphcap._torch.remaking import keeping_versions, set_versions
from graphcap._torch.results import cached, copy_all, like, owned, storage_of
from graphcap._torch.self_check import Written

Lists = tuple[list[Any], list[Any]]
"""What the guard found, and the statements' results."""
Tell = Callable[[int], None]
"""Is given the number of each statement before its call is made."""
Calls = Callable[..., Exit | None]
"""Makes a run's calls one by one. It takes the two lists, and perhaps a ``Tell``."""


class WritesMore(Exception):
    """At these sizes a call writes an input where the trace wrote a copy of it."""

    def __init__(self, inputs: Iterable[int]) -> None:
        self.inputs = list(inputs)


class Graph:
    launch: Callable[[], object]

    def __init__(self, calls: Calls, facts: RunFacts, given: Sequence[torch.Tensor], floating: Iterable[int]) -> None:
        """``floating``: the tensors that come at ever new addresses, and so are copied into buffers."""
        self._calls, self.facts, self._span = calls, facts, slice(facts.span.start, facts.span.stop)
        arrays = (span for call in facts.calls.values() for span in call.statement.arrays)
        self.written = Spans([*(tensors.storage_span(given[index]) for index in facts.written), *arrays])
        self.floating = [index for index in floating if self._can_float(given[index])]
        self.unfloated: set[int] = set()
        """The tensors that move, but for which it has no buffer."""
        self.fixed = [index for index in range(len(given)) if index not in self.floating and given[index].numel()]
        self.addresses = [given[index].data_ptr() for index in self.fixed]
        self.buffers = [self._buffer_for(given, index) for index in self.floating]
        self._are_alike = len(self.buffers) > 1 and all(
            buffer.is_contiguous() and buffer.dtype is self.buffers[0].dtype for buffer in self.buffers
        )
        """One kernel can fill them all."""
        self.results: list[Any] = []
        self.own: list[int] = []
        """The places of the results that lie in its own memory."""
        self.views: list[tuple[int, int, Callable[[torch.Tensor], torch.Tensor]]] = []
        """The results that look into an input: their place, the input's, and how to make them of it."""
        self.writes: dict[int, int] = {}
        """By input: how far a launch moves autograd's count of its writes."""
        self._memory: list[tuple[Written, int]] = []
        """The older memory that it writes, each with the first statement that does."""

    def _can_float(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.numel()) and not self.written.overlaps(tensors.span_of(tensor))

    def _buffer_for(self, given: Sequence[torch.Tensor], index: int) -> torch.Tensor:
        return buffer_for(given[index])

    # Launching

    def admits(self, given: Sequence[torch.Tensor]) -> bool:
        """Fill the buffers. False if a copy would not act as the tensor does."""
        if not self.floating:
            return True
        sources = [given[index] for index in self.floating]
        for buffer, source in zip(self.buffers, sources, strict=True):
            address = source.data_ptr()
            if (address - buffer.data_ptr()) % 16 or self.written.overlaps((address, address + 1)):
                return False
        if self._are_alike:
            copy_all(self.buffers, [item.detach() if item.requires_grad else item for item in sources])
        else:
            for buffer, source in zip(self.buffers, sources, strict=True):
                fill(buffer, source)
        return True

    def launched(self, given: Sequence[torch.Tensor], found: list[Any], results: list[Any]) -> None:
        results[self._span] = self.results
        for place, index, make in self.views:
            results[place] = make(given[index])
        if self.writes:
            counted = tuple([given[index] for index in self.writes])
            set_versions(counted, tuple([given[index]._version + count for index, count in self.writes.items()]))

    def drop(self) -> None:
        """It will not be launched again."""

    # Capturing

    def capture(self, given: Sequence[torch.Tensor], lists: Lists, shop: workshop.Workshop) -> None:
        """No work is done. Raises ``Unrepeatable`` or ``WritesMore`` if there can be no such graph."""
        facts, inputs = self.facts, self._stand_ins(given)
        copies = self._lists_with(inputs, lists)
        tell = workshop.Brancher(shop, facts.calls, copies, inputs) if facts.schedules else None
        # A sealed call may find a tensor by itself, and write that in place of its stand-in.
        counted = [(at, t) for at in facts.written for t in {id(t): t for t in (given[at], inputs[at])}.values()]
        before = [tensors.version(tensor) for _, tensor in counted]
        with self._keeping_versions(given), torch._C._EnableTorchFunction():
            work = functools.partial(self._capture_calls, given, copies, tell, shop)
            self.launch = shop.capture(work, facts.uses_library, facts.differentiates)
            for (at, tensor), old in zip(counted, before, strict=True):
                if count := tensors.version(tensor) - old:
                    self.writes[at] = self.writes.get(at, 0) + count
        self.results = copies[1][self._span]
        self._find_memory(given, inputs, copies)
        self._sort_results(given, inputs, shop)

    def _stand_ins(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What the capture gets in place of each tensor."""
        buffers = dict(zip(self.floating, self.buffers, strict=True))
        return [buffers.get(index, tensor) for index, tensor in enumerate(given)]

    def _lists_with(self, inputs: Sequence[torch.Tensor], lists: Lists) -> Lists:
        copies = list(lists[0]), list(lists[1])
        for (which, index), tensor in zip(self.facts.tensors, inputs, strict=True):
            copies[which][index] = tensor
        return copies

    def _keeping_versions(self, given: Sequence[torch.Tensor]) -> Undoing:
        return keeping_versions([given[at] for at in self.facts.written])

    def _capture_calls(self, given: Sequence[torch.Tensor], lists: Lists, tell: Tell | None, shop: Any) -> None:
        self._make_calls(lists, tell)

    def _make_calls(self, lists: Lists, tell: Tell | None) -> None:
        if (exit := self._calls(*lists, tell)) is None:
            return
        error = exit.error
        if error is not None and (isinstance(error, Unrepeatable | torch.OutOfMemoryError) or is_interrupt(error)):
            raise error
        raise self.refusal(exit.error or "a test has another outcome", exit.at)

    def refusal(self, why: object, index: int | None = None) -> Unrepeatable:
        """``index``: the statement that is to blame."""
        name, where = self._describe(index)
        return Unrepeatable(Code.NO_GRAPH, name, str(why).strip().partition("\n")[0], where=where)

    def _describe(self, index: int | None) -> tuple[str, Any]:
        calls = self.facts.calls
        if not calls:
            return "the backward pass", None
        if index is not None and index in calls:
            return calls[index].statement.name, calls[index].statement.where
        first = next(iter(calls.values())).statement
        return f"the calls from {first.name} on", first.where

    def _find_memory(self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], copies: Lists) -> None:
        writers: dict[int, int] = {}
        for index, call in self.facts.calls.items():
            for tensor in (copies[which][at] for which, at in call.written):
                writers.setdefault(storage_of(tensor), index)
            self._memory += ((Written.of_warp(span), index) for span in call.statement.arrays)
        writers.pop(0, None)
        if unseen := {at for at, tensor in enumerate(inputs) if storage_of(tensor) in writers} - {*self.facts.written}:
            raise WritesMore(unseen)
        written = [given[at] for at in self.facts.written if given[at].numel()]
        covered, storages = Spans(map(tensors.span_of, written)), set(map(storage_of, written))
        # A view that the run takes may reach beyond the tensor that it is given.
        views = (item for item in self.results if isinstance(item, torch.Tensor) and storage_of(item) in storages)
        written += (view for view in views if view.numel() and not covered.around(tensors.span_of(view)))
        spans = {tensors.span_of(tensor): tensor for tensor in written}
        self._memory += ((Written(span, t.dtype), writers.get(storage_of(t), -1)) for span, t in spans.items())

    def _note_view(self, at: int, index: int, buffer: torch.Tensor | None) -> None:
        """A result is an input, or looks into its buffer."""
        self.views.append(
            (self._span.start + at, index, _itself if buffer is None else _viewer(self.results[at], buffer))
        )
        self.results[at] = None

    def _sort_results(
        self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], shop: workshop.Workshop
    ) -> None:
        """Into the graph's own, and views of its inputs, which may be other objects next time."""
        by_id = {id(tensor): index for index, tensor in enumerate(inputs)}
        by_storage = {storage_of(tensor): index for index, tensor in enumerate(inputs)}
        made: dict[int, torch.Tensor] = {}
        for at, result in enumerate(self.results):
            if not isinstance(result, torch.Tensor):
                continue
            index = by_storage.get(storage := storage_of(result))
            if id(result) in by_id:
                self._note_view(at, by_id[id(result)], None)
            elif index in self.floating:
                self._note_view(at, index, inputs[index])
            elif index is None and storage:
                self.own += [] if covers(made.get(storage)) else [at]
                made.setdefault(storage, result)
            else:
                cached[id(result)] = result
        for storage, result in made.items():
            owned[storage] = shop
            shop.disown(result)

    # Checking

    def launch_checked(self, given: Sequence[torch.Tensor], lists: Lists, device: torch.device) -> None:
        """Launch it, beside its calls made one by one. Raises ``Unrepeatable``, with no work done, if they differ."""
        blank = {index for index, call in self.facts.calls.items() if call.statement.is_blank}

        def launch() -> list[torch.Tensor]:
            self.launch()
            return self._compared(self.results)

        def reference() -> list[torch.Tensor]:
            with self._keeping_versions(given), torch._C._EnableTorchFunction():
                return self._reference(given, lists, blank)

        memory = [written for written, _ in self._memory]
        if unequal := self_check.differences(device, reference, launch, memory, has_blanks=bool(blank)):
            blamed = [*(index for _, index in self._memory), *(self._span.start + at for at in self.own)]
            known = [blamed[at] if at < len(blamed) else self._span.stop - 1 for at in unequal if at >= 0]
            name, where = self._describe(min(known, default=None))
            raise Unrepeatable(Code.GRAPH_DIFFERS, name, where=where)

    def _compared(self, results: Sequence[Any]) -> list[torch.Tensor]:
        return [results[at] for at in self.own]

    def _reference(self, given: Sequence[torch.Tensor], lists: Lists, blank: set[int]) -> list[torch.Tensor]:
        copies = self._lists_with(given, lists)
        self._make_calls(copies, marker := BlankMarker(copies[1], blank))
        marker(self._span.stop)
        return self._compared(copies[1][self._span])


class BlankMarker:
    """A ``Tell`` that fills each result which nothing has written, so that the self-check can tell what stays so."""

    def __init__(self, results: list[Any], blank: set[int]) -> None:
        self._results, self._blank, self._last = results, blank, -1

    def __call__(self, index: int) -> None:
        if self._last in self._blank and isinstance(result := self._results[self._last], torch.Tensor):
            with tensors.outside_modes():
                tensors.bytes_of(result).fill_(self_check.UNWRITTEN)
        self._last = index


def covers(tensor: torch.Tensor | None) -> bool:
    """Whether to compare this result is to compare all that lie in its storage."""
    return tensor is not None and tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _viewer(view: torch.Tensor, buffer: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    make = tensors.view_maker(view, view.data_ptr() - buffer.data_ptr())

    def view_of(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            return like(view, make(tensor))
        with torch._C._InferenceMode(tensor.is_inference()):  # a view is of its base's kind
            return like(view, make(tensor))

    return view_of
