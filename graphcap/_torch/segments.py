"""A run of torch statements as graphs: one for each set of sizes, made once those sizes have come back."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython import warning_hook
from graphcap._cpython.interrupts import is_interrupt
from graphcap._cuda.exclusive import alone
from graphcap._ir.causes import Cause, Code, Unrepeatable
from graphcap._ir.listener import active
from graphcap._ir.statements import Exit, RunFacts
from graphcap._torch import modes, pools, tensors, workshop
from graphcap._torch.results import owned, storage_of
from graphcap._torch.run_graph import Calls, Graph, Lists, WritesMore

MOST_GRAPHS = 256
_MOST_SIGHTINGS = 2048
_RUNS_BEFORE_A_GRAPH = 3
"""By then TorchScript has settled on its kernels, and it has shown which inputs move."""
_MOVES_BEFORE_FLOATING = 2
_FREE_FAILURES = 2
"""A graph may fail by chance, or for something that is not always there, such as a hook."""


class Segment:
    def __init__(self, run: Calls, facts: RunFacts, shop: Callable[[], workshop.Workshop] | None = None) -> None:
        """``shop`` makes the workshop for its graphs."""
        self._run, self._facts = run, facts
        self.graphs: dict[object, Graph] = {}
        self.is_full = self.is_futile = False
        self.refusal: Cause | None = None
        """Why it has last had to do without a graph."""
        self._seen: set[object] = set()
        self._runs, self._failures, self._last = 0, 0, list[int]()
        self._moved: set[int] = set()
        self._floating: set[int] = set()
        self._moves: Counter[object] = Counter()
        self._new_shop = shop or workshop.Workshop
        self._shops: dict[int, workshop.Workshop] = {}
        """By stream. Graphs share memory only with those that are launched in the same order."""

    def __call__(self, found: list[Any], results: list[Any], faults: list[Cause] | None = None) -> Exit | None:
        """With ``faults``, a graph is checked once more, and a difference is added to that list."""
        with tensors.subclasses_disabled():
            key = self._launch(found, results, faults)
        return None if key is None else self._one_by_one(key, found, results)

    def family(self) -> list["Segment"]:
        """Itself, and those that serve the caller's backward passes through its graphs."""
        return [self]

    def _one_by_one(self, key: object, found: list[Any], results: list[Any]) -> Exit | None:
        warnings = warning_hook.current.count
        if (exit := self._run(found, results)) is None and warning_hook.current.count == warnings:  # no graph warns
            self._seen.add(key)
        return exit

    def _launch(self, found: list[Any], results: list[Any], faults: list[Cause] | None) -> object:
        """None if a graph has done the work, and else what sets this run apart."""
        lists, facts = (found, results), self._facts
        given = [lists[which][index] for which, index in facts.tensors]
        addresses = [tensor.data_ptr() for tensor in given]
        key = (
            modes.current_stream(),
            *[repr(lists[which][index]) for which, index in facts.numbers],
            *[(given[index].shape, given[index].stride()) for index in facts.varying],
            *[addresses[index] for index in facts.written],
        )
        graph = self.graphs.get(variant := self._variant(key, given))
        if graph is not None and [addresses[index] for index in graph.fixed] != graph.addresses:
            self._note_move(key, variant, given)
            graph = None
        if graph is None or faults is not None:
            if graph is None and not self._is_due(key, variant, addresses):
                return key
            if (graph := self._launch_checked(variant, given, lists, faults)) is None:
                return key
        elif graph.admits(given):
            graph.launch()
        else:
            return key
        graph.launched(given, found, results)
        return None

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """Which of its graphs is meant."""
        return key

    def _drop(self, variant: object) -> None:
        if (graph := self.graphs.pop(variant, None)) is not None:
            graph.drop()

    def _give_up(self, cause: Cause | None) -> None:
        self.is_futile, self.refusal = True, cause

    def _note_failure(self, cause: Cause) -> None:
        logging.getLogger("graphcap").debug(
            "a run of torch calls cannot be a graph: %s %s", cause.code.name, cause.data
        )
        self.refusal, self._failures = cause, self._failures + 1
        if self._failures > _FREE_FAILURES or cause.code is Code.NO_ROOM:
            self._give_up(cause)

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
        return is_due and len(self.graphs) < MOST_GRAPHS and not self.is_futile

    def _launch_checked(
        self, variant: object, given: list[torch.Tensor], lists: Lists, faults: list[Cause] | None
    ) -> Graph | None:
        """The graph that has done the work and passed the self-check, which is captured first if need be."""
        is_new, failure = variant not in self.graphs, None
        try:
            with alone() as is_alone:
                if not is_alone or active.listener is not None:
                    return None
                if is_new and not self._capture(variant, given, lists):
                    return None
                if self.graphs[variant].admits(given):
                    self.graphs[variant].launch_checked(given, lists, self._workshop().device)
                    is_new = False
                    return self.graphs[variant]
                return None
        except Exception as error:  # whatever it was, no work has been done, so the calls can be made one by one
            if is_interrupt(error):
                raise
            failure = _cause_of(error)
        finally:
            if is_new or failure is not None:
                self._drop(variant)
        self._note_failure(failure)
        if faults is not None and failure.code is Code.GRAPH_DIFFERS:
            faults.append(failure)
        if not self.graphs:
            self._shops.clear()
        pools.release_retired_pools()
        return None

    def _workshop(self) -> workshop.Workshop:
        if (stream := modes.current_stream()) not in self._shops:
            self._shops[stream] = self._new_shop()
        return self._shops[stream]

    def _new_graph(self, given: Sequence[torch.Tensor], floating: Iterable[int]) -> Graph | None:
        graph = Graph(self._run, self._facts, given, floating)
        return graph if self._facts.ops >= 3 + len(graph.floating) else None  # or the copies cost more than it saves

    def _capture(self, variant: object, given: list[torch.Tensor], lists: Lists) -> bool:
        # Another graph's result has one address for each of its sizes.
        moving = (index for index in self._moved if storage_of(given[index]) not in owned)
        graph = self._new_graph(given, sorted({*moving, *self._floating}.difference(self._facts.written)))
        if graph is None:
            self._give_up(None)
            return False
        graph.unfloated = self._floating.difference(graph.floating)
        try:
            graph.capture(given, lists, self._workshop())
        except WritesMore as more:
            self._facts = self._facts._replace(written=[*self._facts.written, *more.inputs])
            for other in list(self.graphs):
                self._drop(other)
            return False
        self.graphs[variant] = graph
        return True


def _cause_of(error: Exception) -> Cause:
    if isinstance(error, Unrepeatable):
        return error.cause
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Cause(Code.NO_ROOM)
    return Cause(Code.NO_GRAPH, ("a run of torch calls", f"{type(error).__name__}: {error}".partition("\n")[0]))
