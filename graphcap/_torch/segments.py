"""A run of torch statements as graphs: one for each set of sizes, made once those sizes have come back."""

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


class _Graph:
    launch: Callable[[], object]

    def __init__(self, given: Sequence[torch.Tensor], floating: Iterable[int], written: Iterable[int]) -> None:
        """``floating``: the tensors that come at ever new addresses, and so are copied into buffers."""
        self.written = Spans(tensors.storage_span(given[index]) for index in written)
        self.floating = [index for index in floating if self._can_float(given[index])]
        self.fixed = [index for index in range(len(given)) if index not in self.floating and given[index].numel()]
        self.addresses = [given[index].data_ptr() for index in self.fixed]
        self.buffers = [_buffer_for(given[index]) for index in self.floating]
        self.results: list[Any] = []
        self.views: list[tuple[int, int, Callable[[torch.Tensor], torch.Tensor]]] = []
        """The results that look into an input: their place, the input's, and how to make them of it."""
        self.writes: dict[int, int] = {}
        """By input: how far a launch moves autograd's count of its writes."""

    def _can_float(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.numel()) and 0 not in tensor.stride() and not self.written.overlaps(tensors.span_of(tensor))

    def fill_buffers(self, given: Sequence[torch.Tensor]) -> bool:
        """False if a copy would not act as the tensor does."""
        sources = [given[index] for index in self.floating]
        for buffer, source in zip(self.buffers, sources, strict=True):
            address = source.data_ptr()
            if (address - buffer.data_ptr()) % 16 or self.written.overlaps((address, address + 1)):
                return False
        for buffer, source in zip(self.buffers, sources, strict=True):
            buffer.copy_(source.detach() if source.requires_grad else source)
        return True


def _buffer_for(tensor: torch.Tensor) -> torch.Tensor:
    """Laid out and aligned alike, as that decides the order in which a kernel adds."""
    start, end = tensors.span_of(tensor)
    offset = start % _ALIGNMENT // tensor.element_size()
    with torch.inference_mode(False):
        flat = torch.empty(offset + (end - start) // tensor.element_size(), dtype=tensor.dtype, device=tensor.device)
        return like(tensor, flat.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor.detach()))


class Segment:
    def __init__(self, run: Callable[..., Exit | None], facts: RunFacts) -> None:
        """``run`` makes the calls one by one."""
        self._run, self._facts, self._span = run, facts, slice(facts.span.start, facts.span.stop)
        self.graphs: dict[object, _Graph] = {}
        self.is_full = self._is_futile = False
        self._seen: set[object] = set()
        self._runs, self._last = 0, list[int]()
        self._moved: set[int] = set()
        self._floating: set[int] = set()
        self._moves: Counter[object] = Counter()
        self._workshop: workshop.Workshop | None = None

    def __call__(self, found: list[Any], results: list[Any]) -> Exit | None:
        with tensors.subclasses_disabled():
            key = self._launch(found, results)
        exit = None if key is None else self._run(found, results)
        if exit is None and key is not None:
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
        graph = self.graphs.get(key)
        if graph is not None and [addresses[index] for index in graph.fixed] != graph.addresses:
            self._note_move(key, given)
            graph = None
        is_new = graph is None and self._is_due(key, addresses)
        graph = self._capture(key, given, lists) if is_new else graph
        if graph is None or (graph.floating and not graph.fill_buffers(given)):
            return key
        graph.launch()
        results[self._span] = graph.results
        for place, index, make in graph.views:
            results[place] = make(given[index])
        if graph.writes and not is_new:  # else the capture has counted them
            counted = tuple([given[index] for index in graph.writes])
            set_versions(counted, tuple([given[index]._version + count for index, count in graph.writes.items()]))
        return None

    def _note_move(self, key: object, given: list[torch.Tensor]) -> None:
        """An input has another address than a graph holds. Those in earlier graphs settle once these are all made."""
        graph = self.graphs[key]
        moved = {at for at, old in zip(graph.fixed, graph.addresses, strict=True) if given[at].data_ptr() != old}
        if moved <= self._floating:  # no buffer can stand in, so the graph waits for its addresses
            return
        self._moves[key] += 1
        is_settling = self._moves[key] <= _MOVES_BEFORE_FLOATING
        self._floating |= {at for at in moved if not is_settling or storage_of(given[at]) not in owned}
        del self.graphs[key]
        self._seen.discard(key)

    def _is_due(self, key: object, addresses: list[int]) -> bool:
        self._moved.update(index for index, old in enumerate(self._last) if addresses[index] != old)
        self._runs, self._last = self._runs + 1, addresses
        if len(self._seen) > _MOST_SIGHTINGS:
            self._seen.clear()
            self._moves.clear()
        is_due = key in self._seen and key not in self.graphs and self._runs > _RUNS_BEFORE_A_GRAPH
        self.is_full |= is_due and len(self.graphs) >= MOST_GRAPHS
        return is_due and not self.is_full and not self._is_futile

    def _capture(self, key: object, given: list[torch.Tensor], lists: Lists) -> _Graph | None:
        facts, shop = self._facts, self._workshop or workshop.Workshop()
        # Another graph's result has one address for each of its sizes.
        moving = (index for index in self._moved if storage_of(given[index]) not in owned)
        graph = _Graph(given, sorted({*moving, *self._floating}.difference(facts.written)), facts.written)
        if facts.ops < 3 + len(graph.floating):  # the copies would cost more than the graph saves
            self._is_futile = True
            return None
        copies, self._workshop = (list(lists[0]), list(lists[1])), shop
        inputs = list(given)
        for index, buffer in zip(graph.floating, graph.buffers, strict=True):
            copies[facts.tensors[index][0]][facts.tensors[index][1]] = inputs[index] = buffer
        tell = facts.schedules and workshop.Brancher(shop, facts.calls, copies, inputs)
        uses_library = any(call.uses_library for call in facts.calls.values())
        before = {index: tensors.version(given[index]) for index in facts.written}
        with torch._C._EnableTorchFunction():
            launch = shop.capture(lambda: self._run(*copies, tell), uses_library)
        graph.writes = {at: count for at, old in before.items() if (count := tensors.version(given[at]) - old)}
        if launch is None:
            self._is_futile = True
            return None
        written = {storage_of(copies[which][at]) for call in facts.calls.values() for which, at in call.written}
        if unseen := {at for at, tensor in enumerate(inputs) if storage_of(tensor) in written - {0}} - {*facts.written}:
            # At this size a call gives a view where the trace got a copy.
            self._facts, self.graphs = facts._replace(written=[*facts.written, *unseen]), {}
            return None
        graph.launch, graph.results = launch, copies[1][self._span]
        self._sort_results(graph, inputs, shop)
        self.graphs[key] = graph
        return graph

    def _sort_results(self, graph: _Graph, inputs: list[torch.Tensor], shop: workshop.Workshop) -> None:
        """Into the graph's own, and views of its inputs, which may be other objects next time."""
        by_id = {id(tensor): index for index, tensor in enumerate(inputs)}
        by_storage = {storage_of(tensor): index for index, tensor in enumerate(inputs)}
        made: dict[int, torch.Tensor] = {}
        for at, result in enumerate(graph.results):
            if not isinstance(result, torch.Tensor):
                continue
            place, index = self._span.start + at, by_storage.get(storage := storage_of(result))
            if id(result) in by_id:
                graph.views.append((place, by_id[id(result)], _itself))
                graph.results[at] = None
            elif index in graph.floating:
                graph.views.append((place, index, _viewer(result, inputs[index])))
            elif index is None and storage:
                made[storage] = result
            else:
                cached[id(result)] = result
        for storage, result in made.items():
            owned[storage] = self
            shop.disown(result)


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _viewer(view: torch.Tensor, buffer: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    make = tensors.view_maker(view, view.data_ptr() - buffer.data_ptr())
    return lambda tensor: like(view, make(tensor))
