"""A run of statements that autograd records, as graphs. One that a backward pass may still read has a twin made."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.statements import Exit, Release, RunFacts
from graphcap._torch import modes, tensors, workshop
from graphcap._torch.autograd import is_inert_view
from graphcap._torch.results import cached, owned, storage_of
from graphcap._torch.segments import Graph, Segment
from graphcap._torch.training.backward import Captured, has_odd_gradients
from graphcap._torch.training.nodes import NoGraph, Record, proxy_for
from graphcap._torch.training.passes import current

_FREE_BREAKS = 8
_LAUNCHES_PER_BREAK = 4
_FREE_FAILURES = 2


class _Graph(Graph):
    record: Record
    backwards: Captured
    issuer: Any = None

    def has_made(self, tensor: torch.Tensor) -> bool:
        """Of one that lies in no input. A sealed call may also give a view of an older array of Warp's."""
        storage = tensor.untyped_storage()
        is_torchs = self.issuer is None or storage.resizable()
        return bool(storage.data_ptr()) and (is_torchs or self.issuer.memory.overlaps(tensors.storage_span(tensor)))

    def stand_ins(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        state, inputs = current.open, super().stand_ins(given)
        owners = list(map(state.owner_of, given))
        proxied = [index for index, tensor in enumerate(given) if state.edge_of(tensor) is None]
        proxies: dict[int, torch.Tensor] = {}
        for index in proxied:
            if id(given[index]) not in proxies:
                proxies[id(given[index])] = proxy_for(inputs[index]).requires_grad_(given[index].requires_grad)
            inputs[index] = proxies[id(given[index])]
        self.record = Record(inputs, proxied, [record for record in state.passes if record in owners])
        self.record.buffers = dict(zip(self.floating, self.buffers, strict=True))
        self.backwards = Captured(self.record)
        return inputs

    def admits(self, given: Sequence[torch.Tensor]) -> bool:
        return self.backwards.admits(given) and super().admits(given)

    def launched(self, given: Sequence[torch.Tensor], results: list[Any]) -> None:
        super().launched(given, results)
        self.record.launches += 1
        self.backwards.launched(given)


def _is_odd(tensor: torch.Tensor) -> bool:
    """Whether it takes gradients in another way than its proxy would."""
    return is_inert_view(tensor) or has_odd_gradients(tensor)


class AutogradSegment(Segment):
    def __init__(
        self, run: Callable[..., Exit | None], facts: RunFacts, release: Sequence[int], casts: bool, issuing: Any
    ) -> None:
        """``release``: what must leave the graphs before the calls are made one by one. ``casts``: under autocast.

        ``issuing``: if some of the calls are sealed, what gives Warp's work to a capture. See ``_record/issuing.py``.
        """
        super().__init__(run, facts)
        self._release, self._casts, self._issuing = release, casts, issuing
        self._failures = 0
        self._late = [at for at, (is_late, _) in enumerate(facts.tensors) if is_late]
        self._backward_shop = functools.cache(lambda: workshop.Workshop())

    def __call__(self, found: list[Any], results: list[Any]) -> Exit | Release | None:  # type: ignore[override]
        if self._is_futile:
            return Release(self._release, self._run, True)
        with tensors.subclasses_disabled():
            if (key := self._launch(found, results)) is None:
                return None
        current.open.is_broken = True
        return Release(self._release, functools.partial(self._one_by_one, key), True)

    def _is_due(self, key: object, variant: object, addresses: list[int]) -> bool:
        return super()._is_due(key, variant, addresses) and not current.open.is_broken

    def _has_failed(self) -> None:
        """It may have been for a hook or an input that is not always there."""
        self._failures += 1
        if self._failures > _FREE_FAILURES:
            self._give_up()

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """A graph continues the records of particular earlier graphs, and serves one pass at a time."""
        if (state := current.open).is_broken:
            return None
        origins = [state.owner_of(given[at]) for at in self._late] if state.passes else [None] * len(self._late)
        for twin in itertools.count():
            graph: Any = self.graphs.get(variant := (key, twin, *origins))
            if graph is None or not state.is_busy(graph.record):
                break
        if graph is not None and graph.record.breaks > _FREE_BREAKS + graph.record.launches // _LAUNCHES_PER_BREAK:
            self._give_up()  # calls that no graph holds keep building on its results
        return variant

    def _give_up(self) -> None:
        super()._give_up()
        for variant in list(self.graphs):
            self._drop(variant)

    def _drop(self, variant: object) -> None:
        graph: Any = self.graphs.pop(variant)
        graph.record.is_dropped = True

    def _new_graph(self, given: Sequence[torch.Tensor], floating: Iterable[int]) -> Graph | None:
        for variant, old in list(self.graphs.items()):
            if any(record.is_dropped for record in old.record.upstream):  # type: ignore[attr-defined]
                self._drop(variant)
        state, written = current.open, self._facts.written
        if any(state.edge_of(given[index]) is not None for index in written) or any(map(_is_odd, given)):
            return None
        # Autocast keeps its casts of leaves only, and an outer scope has some already.
        older = (tensor for tensor in given if tensor.requires_grad and state.owner_of(tensor) is None)
        if self._casts and (modes.autocast_nesting() or any(not t.is_leaf or t._is_view() for t in older)):
            return None
        return _Graph(given, [index for index in floating if state.owner_of(given[index]) is None], written)

    def _workshop_for_a_graph(self) -> workshop.Workshop:
        return workshop.Workshop()  # its results may be in use while another graph runs

    def _work(self, graph: Any, given: Sequence[torch.Tensor], lists: Any, tell: object, shop: Any) -> object:
        state, work = current.open, functools.partial(self._run, *lists, tell)
        if self._issuing is not None:
            graph.issuer = self._issuing(shop.issue)
            work = functools.partial(graph.issuer.run, work)
        with Undoing(lambda: setattr(state, "capturing", None), lambda: setattr(graph.backwards, "given", ())):
            state.capturing, graph.backwards.given = graph.backwards, given
            with graph.record.saving():
                return work()

    def _sort_results(
        self, graph: Any, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], shop: Any
    ) -> bool:
        record = graph.record
        record.shop, record.backward_shop = shop, self._backward_shop
        # What autograd saves must last until the backward pass, which the memory of a graph without a record may not.
        owners = {at: owned.get(storage_of(record.proxies[at])) for of, at in record.saved_inputs if of is record}
        if foreign := {index for index, owner in owners.items() if owner is not None and owner not in record.upstream}:
            if foreign <= self._floating:
                self._give_up()
            self._floating |= foreign
            return False
        own = [graph.results[at] for at in self._sort_views(graph, given, inputs)]
        older, borrowed = {storage_of(tensor) for tensor in inputs}, graph.backwards.borrowed
        graph.backwards.borrowed = []
        try:
            if any(storage_of(total) in older or not graph.has_made(total) for total in borrowed):
                raise NoGraph("a function gives older memory for a gradient")
            record.conclude(own)
            graph.backwards.conclude()
        except NoGraph:
            self._give_up()
            return False
        for tensor in (*own, *graph.backwards.delivered()):
            if storage_of(tensor) not in older and graph.has_made(tensor):
                owned[storage_of(tensor)] = record
            elif not tensor.requires_grad:
                cached[id(tensor)] = tensor
        return True

    def _sort_views(self, graph: Any, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[int]:
        """Put the caller's tensors back behind the views of proxies. Returns the results that stay the graph's own."""
        by_id, own = {id(tensor): index for index, tensor in enumerate(inputs)}, []
        by_storage = {storage_of(proxy): index for index, proxy in graph.record.proxies.items() if proxy.numel()}
        for at, result in enumerate(graph.results):
            if not isinstance(result, torch.Tensor):
                continue
            index = None if result.grad_fn is not None else by_storage.get(storage_of(result))
            if id(result) in by_id:
                graph.note_view(self._span.start, at, by_id[id(result)], None)
            elif index is not None and index in graph.floating:
                graph.note_view(self._span.start, at, index, inputs[index])
            else:
                if index is not None and result.dtype is given[index].dtype and type(result) is torch.Tensor:
                    layout = result.shape, result.stride(), result.storage_offset()
                    graph.results[at] = given[index].detach().as_strided(*layout)
                own.append(at)
        return own
