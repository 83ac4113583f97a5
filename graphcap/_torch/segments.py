"""A run of torch statements as graphs: one for each set of sizes, made once those sizes have come back."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._ir.footprints import Spans
from graphcap._ir.statements import Exit, RunFacts
from graphcap._torch import tensors, workshop
from graphcap._torch.remaking import set_versions
from graphcap._torch.results import cached, like, owned, storage_of

MOST_GRAPHS = 256
_MOST_SIGHTINGS = 2048
_RUNS_BEFORE_A_GRAPH = 3
"""By then TorchScript has settled on its kernels, and it has shown which inputs move."""
_MOVES_BEFORE_FLOATING = 2
_ALIGNMENT = 64

Lists = tuple[list[Any], list[Any]]
"""What the guard found, and the statements' results."""


class Graph:
    launch: Callable[[], object]
    unfloated: set[int]
    """The tensors that move, but for which it has no buffer."""

    def __init__(self, given: Sequence[torch.Tensor], floating: Iterable[int], written: Iterable[int]) -> None:
        """``floating``: the tensors that come at ever new addresses, and so are copied into buffers."""
        self.written = Spans(tensors.storage_span(given[index]) for index in written)
        self.floating = [index for index in floating if self._can_float(given[index])]
        self.fixed = [index for index in range(len(given)) if index not in self.floating and given[index].numel()]
        self.addresses = [given[index].data_ptr() for index in self.fixed]
        self.buffers = [_buffer_for(given[index]) for index in self.floating]
        self._are_alike = len(self.buffers) > 1 and all(
            buffer.is_contiguous() and buffer.dtype is self.buffers[0].dtype for buffer in self.buffers
        )
        """One kernel can fill them all."""
        self.results: list[Any] = []
        self.views: list[tuple[int, int, Callable[[torch.Tensor], torch.Tensor]]] = []
        """The results that look into an input: their place, the input's, and how to make them of it."""
        self.writes: dict[int, int] = {}
        """By input: how far a launch moves autograd's count of its writes."""

    def _can_float(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.numel()) and not self.written.overlaps(tensors.span_of(tensor))

    def stand_ins(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What the capture gets in place of each tensor."""
        buffers = dict(zip(self.floating, self.buffers, strict=True))
        return [buffers.get(index, tensor) for index, tensor in enumerate(given)]

    def note_view(self, start: int, at: int, index: int, buffer: torch.Tensor | None) -> None:
        """A result is an input, or looks into its buffer."""
        self.views.append((start + at, index, _itself if buffer is None else _viewer(self.results[at], buffer)))
        self.results[at] = None

    def launched(self, given: Sequence[torch.Tensor], results: list[Any]) -> None:
        for place, index, make in self.views:
            results[place] = make(given[index])
        if self.writes:
            counted = tuple([given[index] for index in self.writes])
            set_versions(counted, tuple([given[index]._version + count for index, count in self.writes.items()]))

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
            torch._foreach_copy_(self.buffers, [item.detach() if item.requires_grad else item for item in sources])
        else:
            for buffer, source in zip(self.buffers, sources, strict=True):
                fill(buffer, source)
        return True


def fill(buffer: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """``copy_``, also for tensors that are expanded."""
    source, strides = source.detach() if source.requires_grad else source, buffer.stride()
    if 0 in strides:
        shape = [size if stride else 1 for size, stride in zip(buffer.shape, strides, strict=True)]
        buffer.as_strided(shape, strides).copy_(source.as_strided(shape, strides))
        return buffer
    return buffer.copy_(source)


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """Laid out and aligned alike, as that decides the order in which a kernel adds."""
    start, end = tensors.span_of(tensor)
    offset = start % _ALIGNMENT // tensor.element_size()
    with torch.inference_mode(False):
        flat = torch.empty(offset + (end - start) // tensor.element_size(), dtype=tensor.dtype, device=tensor.device)
        return like(tensor, fill(flat.as_strided(tensor.shape, tensor.stride(), offset), tensor))


class Segment:
    def __init__(
        self, run: Callable[..., Exit | None], facts: RunFacts, shop: Callable[[], workshop.Workshop] | None = None
    ) -> None:
        """``run`` makes the calls one by one. ``shop`` gives a workshop that it shares with other segments."""
        self._run, self._facts, self._span = run, facts, slice(facts.span.start, facts.span.stop)
        self.graphs: dict[object, Graph] = {}
        self.is_full = self._is_futile = False
        self._seen: set[object] = set()
        self._runs, self._last = 0, list[int]()
        self._moved: set[int] = set()
        self._floating: set[int] = set()
        self._moves: Counter[object] = Counter()
        self._shop = shop or functools.cache(lambda: workshop.Workshop())

    def __call__(self, found: list[Any], results: list[Any]) -> Exit | None:
        with tensors.subclasses_disabled():
            key = self._launch(found, results)
        return None if key is None else self._one_by_one(key, found, results)

    def _one_by_one(self, key: object, found: list[Any], results: list[Any]) -> Exit | None:
        if (exit := self._run(found, results)) is None:
            self._seen.add(key)
        return exit

    def _launch(self, found: list[Any], results: list[Any]) -> object:
        """None if a graph has done the work, and else what sets this run apart."""
        lists, facts = (found, results), self._facts
        given = [lists[which][index] for which, index in facts.tensors]
        addresses = [tensor.data_ptr() for tensor in given]
        key = (
            *[repr(lists[which][index]) for which, index in facts.numbers],
            *[(given[index].shape, given[index].stride()) for index in facts.varying],
            *[addresses[index] for index in facts.written],
        )
        graph = self.graphs.get(variant := self._variant(key, given))
        if graph is not None and [addresses[index] for index in graph.fixed] != graph.addresses:
            self._note_move(key, variant, given)
            graph = None
        if graph is None and self._is_due(key, variant, addresses) and (graph := self._capture(given, lists)):
            self.graphs[variant] = graph
        if graph is None or not graph.admits(given):
            return key
        graph.launch()
        results[self._span] = graph.results
        graph.launched(given, results)
        return None

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """Which of its graphs is meant."""
        return key

    def _drop(self, variant: object) -> None:
        del self.graphs[variant]

    def _give_up(self) -> None:
        self._is_futile = True

    def _has_failed(self) -> None:
        self._give_up()

    def _note_move(self, key: object, variant: object, given: list[torch.Tensor]) -> None:
        """An input has another address than a graph holds. Those in earlier graphs settle once these are all made."""
        graph = self.graphs[variant]
        moved = {at for at, old in zip(graph.fixed, graph.addresses, strict=True) if given[at].data_ptr() != old}
        if moved <= graph.unfloated:  # no buffer can stand in, so the graph waits for its addresses
            return
        self._moves[key] += 1
        is_settling = self._moves[key] <= _MOVES_BEFORE_FLOATING
        self._floating |= {at for at in moved if not is_settling or storage_of(given[at]) not in owned}
        self._drop(variant)
        self._seen.discard(key)

    def _is_due(self, key: object, variant: object, addresses: list[int]) -> bool:
        self._moved.update(index for index, old in enumerate(self._last) if addresses[index] != old)
        self._runs, self._last = self._runs + 1, addresses
        if len(self._seen) > _MOST_SIGHTINGS:
            self._seen.clear()
            self._moves.clear()
        is_due = key in self._seen and variant not in self.graphs and self._runs > _RUNS_BEFORE_A_GRAPH
        self.is_full |= is_due and len(self.graphs) >= MOST_GRAPHS
        return is_due and len(self.graphs) < MOST_GRAPHS and not self._is_futile

    def _new_graph(self, given: Sequence[torch.Tensor], floating: Iterable[int]) -> Graph | None:
        graph = Graph(given, floating, self._facts.written)
        return graph if self._facts.ops >= 3 + len(graph.floating) else None  # or the copies cost more than it saves

    def _workshop_for_a_graph(self) -> workshop.Workshop:
        return self._shop()

    def _work(self, graph: Graph, given: Sequence[torch.Tensor], lists: Lists, tell: object, shop: Any) -> object:
        return self._run(*lists, tell)

    def _capture(self, given: list[torch.Tensor], lists: Lists) -> Graph | None:
        facts = self._facts
        # Another graph's result has one address for each of its sizes.
        moving = (index for index in self._moved if storage_of(given[index]) not in owned)
        if (graph := self._new_graph(given, sorted({*moving, *self._floating}.difference(facts.written)))) is None:
            self._give_up()
            return None
        graph.unfloated = self._floating.difference(graph.floating)
        copies, inputs, shop = (list(lists[0]), list(lists[1])), graph.stand_ins(given), self._workshop_for_a_graph()
        for (which, index), tensor in zip(facts.tensors, inputs, strict=True):
            copies[which][index] = tensor
        tell = facts.schedules and workshop.Brancher(shop, facts.calls, copies, inputs)
        # A sealed call may find a tensor by itself, and write that in place of its stand-in.
        counted = [
            (at, tensor) for at in facts.written for tensor in {id(t): t for t in (given[at], inputs[at])}.values()
        ]
        before = [tensors.version(tensor) for _, tensor in counted]
        with torch._C._EnableTorchFunction():
            launch = shop.capture(functools.partial(self._work, graph, given, copies, tell, shop), facts.uses_library)
        counts = [tensors.version(tensor) - old for (_, tensor), old in zip(counted, before, strict=True)]
        for (at, tensor), old, count in zip(counted, before, counts, strict=True):
            if count:
                graph.writes[at] = graph.writes.get(at, 0) + count
                if tensor is given[at]:  # no work has been done yet
                    set_versions((tensor,), (old,))
        if launch is None:
            self._has_failed()
            return None
        written = {storage_of(copies[which][at]) for call in facts.calls.values() for which, at in call.written}
        if unseen := {at for at, tensor in enumerate(inputs) if storage_of(tensor) in written - {0}} - {*facts.written}:
            # At this size a call gives a view where the trace got a copy.
            self._facts = facts._replace(written=[*facts.written, *unseen])
            for variant in list(self.graphs):
                self._drop(variant)
            return None
        graph.launch, graph.results = launch, copies[1][self._span]
        return graph if self._sort_results(graph, given, inputs, shop) else None

    def _sort_results(
        self, graph: Graph, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], shop: workshop.Workshop
    ) -> bool:
        """Into the graph's own, and views of its inputs, which may be other objects next time."""
        by_id = {id(tensor): index for index, tensor in enumerate(inputs)}
        by_storage = {storage_of(tensor): index for index, tensor in enumerate(inputs)}
        made: dict[int, torch.Tensor] = {}
        for at, result in enumerate(graph.results):
            if not isinstance(result, torch.Tensor):
                continue
            index = by_storage.get(storage := storage_of(result))
            if id(result) in by_id:
                graph.note_view(self._span.start, at, by_id[id(result)], None)
            elif index in graph.floating:
                graph.note_view(self._span.start, at, index, inputs[index])
            elif index is None and storage:
                made[storage] = result
            else:
                cached[id(result)] = result
        for storage, result in made.items():
            owned[storage] = self
            shop.disown(result)
        return True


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
