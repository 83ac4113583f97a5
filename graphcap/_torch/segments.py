"""A segment serves one run of device work. It does the work piece by piece at first, and by graphs once that is hot.

It has a graph for each set of sizes that has come back.
"""

import functools
import logging
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

import torch

from graphcap._cpython import warning_hook
from graphcap._cpython.interrupts import Undoing, is_interrupt
from graphcap._cuda.exclusive import exclusively
from graphcap._ir import prices
from graphcap._ir.causes import Cause, Code, Unrepeatable
from graphcap._ir.ledger import Ledger
from graphcap._ir.listener import active
from graphcap._ir.runs import Ahead, Exit, RunFacts, Values
from graphcap._torch import capturer, tensors
from graphcap._torch.captured_graph import Calls, CapturedGraph, WritesMore
from graphcap._torch.picking import operands_at
from graphcap._torch.placement import Placement, WeightWatch
from graphcap._torch.promotion import Promotion
from graphcap._torch.rooms import Room, Shelf, has_too_many_buffers, is_over_budget, room_for
from graphcap._torch.run_graph import OpsGraph, Program, RunGraph
from graphcap._torch.run_keys import Addresses, RunKeys, sizes_in
from graphcap.errors import CaptureError

MOST_GRAPHS = 256
_MOST_SIGHTINGS = 2048
_RUNS_BEFORE_A_GRAPH = 3
"""By then TorchScript has settled on its kernels, and it has shown which inputs move."""
_RUNS_BEFORE_MANY_BUFFERS, _MANY_BUFFERS = 10, 4
_CALLS_FOR_A_LAUNCH = 3
_EXITS_BEFORE_A_VARIANT = 3
"""A further graph serves only a part of the runs, so it waits until there is money for so many side exits too."""
_SMALL_BUFFERS = 1 << 16
_SHORT_RUN, _MOST_SIZES_OF_A_SHORT_RUN = 24 * prices.CALL, 12
"""A graph for each size of a short run would be paid for only after dozens of calls with that very size."""
_FREE_FAILURES = 2
"""A graph may fail by chance, or for something that is not always there, such as a hook."""


class Segment:
    def __init__(self, run: Calls, facts: RunFacts, ledger: Ledger, room: Room | None = None) -> None:
        """Without a ``room``, its graphs use the one that those of the ledger share."""
        self._run, self.facts, self._ledger, self._room = run, facts, ledger, room
        self.graphs: dict[object, Any] = {}
        self.is_full = self.is_futile = False
        self.is_unpaid = False
        """It would have captured a graph in its latest run, had the ledger been able to pay."""
        self.refusal: Cause | None = None
        """This says why it has last had to do without a graph."""
        self.saved = 0.0
        """Its launches have saved this much so far."""
        self._keys = RunKeys(facts)
        self._cleared_in = operands_at(facts.host_part.leaves if facts.host_part else ())
        self._seen: set[object] = set()
        self._sizes: set[object] = set()
        self._unfit: set[object] = set()
        """For these places, a graph would need too much memory, or copies that cost more than it saves."""
        self._runs, self._failures = 0, 0
        self._launches = self._misses = 0
        """Since its first graph, graphs have served so many of its runs, and have not served so many."""
        self._placement, self._shelf = Placement(facts, self.drop_graphs), Shelf()
        self._weights, self.promotion = WeightWatch(ledger), Promotion()
        ledger.holders.add(self)

    def __call__(self, found: list[Any], results: list[Any], faults: list[Cause] | None = None) -> Exit | None:
        """With ``faults``, a graph is checked once more, and a difference is added to that list."""
        if self.is_futile and not self.graphs:
            return self._run(found, results)
        with tensors.subclasses_disabled():
            key = self._launch(found, results, faults)
        return None if key is None else self._one_by_one(key, found, results)

    @property
    def is_waiting(self) -> bool:
        return self.is_unpaid and not self.graphs

    @property
    def share(self) -> float:
        """Return the share of its runs that graphs serve."""
        return (self._launches + 1) / (self._launches + 1 + self._misses) if self.graphs else 0.0

    def family(self) -> list["Segment"]:
        """Return itself, and those that serve the caller's backward passes through its graphs."""
        return [self]

    def _one_by_one(self, key: object, found: list[Any], results: list[Any]) -> Exit | None:
        warnings, self._misses = warning_hook.current.count, self._misses + bool(self.graphs)
        if (exit := self._run(found, results)) is None and warning_hook.current.count == warnings:  # no graph warns
            self._seen.update((key, sizes_in(key)))
        return exit

    def launch_if_ready(self, found: list[Any], results: list[Any]) -> bool:
        """Do the work if a graph can serve as it is, and return whether one has."""
        with tensors.subclasses_disabled():
            given, addresses, key = self._keys.find(found, results, self._placement.in_place)
            graph = self.graphs.get(key)
            return graph is not None and graph.lies_at(addresses) and self._serve(graph, given, Values(found, results))

    def _serve(self, graph: RunGraph, given: Sequence[torch.Tensor], values: Values) -> bool:
        if is_served := graph.serve(given, values):
            self.saved += graph.saving
            self._launches += 1
            graph.launches += 1
        return is_served

    def _launch(self, found: list[Any], results: list[Any], faults: list[Cause] | None) -> object:
        """Return None if a graph has done the work, and else what sets this run apart."""
        if (host := self.facts.host_part) is None:
            return self._try_graphs(found, results, faults)
        if not (leaves := self._cleared_in(found, results)):
            return self._after(host, found, results, faults)
        with Undoing(functools.partial(_put_back, leaves, [leaf.grad for leaf in leaves])) as block:
            if (key := self._after(host, found, results, faults)) is None:
                block.undos.clear()
        return key

    def _after(self, host: Ahead, found: list[Any], results: list[Any], faults: list[Cause] | None) -> object:
        if (exit := host.make(found, results)) is None:
            return self._try_graphs(found, results, faults)
        if exit.error is not None and is_interrupt(exit.error):
            raise exit.error
        return ()

    def _try_graphs(self, found: list[Any], results: list[Any], faults: list[Cause] | None) -> object:
        given, addresses, key = self._keys.find(found, results, self._placement.in_place)
        graph, values = self.graphs.get(variant := self._variant(key, given)), Values(found, results)
        if graph is not None and not graph.lies_at(addresses):
            if self._placement.note_move(key, graph, given, addresses):
                self._drop(variant)
                self._seen.discard(key)
            graph = None
        if graph is not None and faults is None:
            return None if self._serve(graph, given, values) else key
        if graph is None and not self._is_due(key, variant, given, addresses):
            return key
        return None if self._first_launch(key, variant, given, values, faults) else key

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """Tell which of its graphs is meant."""
        return key

    def _place(self, key: object) -> object:
        """Tell which room and which sizes a graph would have."""
        return key

    # New graphs

    def _is_due(self, key: object, variant: object, given: Sequence[torch.Tensor], addresses: Addresses) -> bool:
        self._runs, self.is_unpaid = self._runs + 1, False
        if self.is_futile:
            return False
        if self._has_too_many_sizes(key):
            self._give_up(None)
            self.drop_graphs()
            return False
        if len(self._seen) > _MOST_SIGHTINGS:
            self._seen.clear()
            self._unfit.clear()
        # Before that, the graphs that will give it their results have not been made.
        if self._placement.note_run(given, addresses, self._runs > _RUNS_BEFORE_A_GRAPH and self._may_copy_back()):
            return False
        if variant in self.graphs or not self._is_hot(key, given) or self._place(key) in self._unfit:
            return False
        if self._awaits_other_graphs(given):
            return False
        if len(self.graphs) >= MOST_GRAPHS:
            self.is_full = True
            return False
        reserve = self._ledger.reserve * (_EXITS_BEFORE_A_VARIANT if self.graphs else 1)
        self.is_unpaid = not self._ledger.affords(prices.of_a_graph(self.facts.price) + reserve, is_for_a_graph=True)
        return not self.is_unpaid

    def _has_too_many_sizes(self, key: object) -> bool:
        if self.facts.is_by_shapes and self.facts.price < _SHORT_RUN:
            self._sizes.add(sizes_in(key))
        return len(self._sizes) > _MOST_SIZES_OF_A_SHORT_RUN

    def _may_copy_back(self) -> bool:
        return True

    def _awaits_other_graphs(self, given: Sequence[torch.Tensor]) -> bool:
        """Many inputs that move are likely to be gradients, which lie still once the backward pass has a graph."""
        return self._runs < _RUNS_BEFORE_MANY_BUFFERS and len(self._placement.moving(given)) > _MANY_BUFFERS

    def _is_hot(self, key: object, given: Sequence[torch.Tensor]) -> bool:
        is_known = key in self._seen or (sizes_in(key) in self._seen and self._placement.has_settled(given))
        return is_known and self._runs > _RUNS_BEFORE_A_GRAPH

    def _first_launch(
        self, key: object, variant: object, given: list[torch.Tensor], values: Values, faults: list[Cause] | None
    ) -> bool:
        """Do the work by a graph that passes the self-check, which is captured first if need be, or return False."""
        is_new, failure, began = variant not in self.graphs, None, perf_counter()
        price = prices.of_a_graph(self.facts.price) * is_new
        try:
            with exclusively() as is_alone:
                if not is_alone or active.listener is not None:
                    return False
                if is_new and not self._capture(key, variant, given, values):
                    return False
                if not (graph := self.graphs[variant]).admits(given, values):
                    return False
                if not graph.launch_checked(given, values):
                    return False
                is_new = False
        except Exception as error:  # whatever it was, no work has been done, so the calls can be made one by one
            if is_interrupt(error):
                raise
            failure = _cause_of(error)
        finally:
            if is_new or failure is not None:
                self._drop(variant)
            if price:
                self._ledger.spend(price, perf_counter() - began)
        if failure is None:
            graph.launched(given, values)
            return True
        graph = None
        is_promoted = sizes_in(key) in self.promotion.sizes
        (self.promotion.refuse if is_promoted else self._note_failure)(failure)
        if faults is not None and failure.code is Code.GRAPH_DIFFERS and not (is_promoted and is_new):
            faults.append(failure)
        if failure.code is Code.NO_ROOM:  # what the capture has added to a pool stays there
            self._ledger.note_shortage()
            capturer.release_memory()
        return False

    def _room_for_a_graph(self) -> Room:
        return self._room or room_for(self._ledger, None)

    def _new_graph(self, given: Sequence[torch.Tensor], moving: Iterable[int]) -> CapturedGraph | None:
        graph = CapturedGraph(self._run, self.facts, given, moving, self._placement.buffers)
        calls = max(self.facts.size, self.facts.price / prices.CALL)
        is_worth_it = self.facts.launches or calls >= _CALLS_FOR_A_LAUNCH + graph.buffers.copies
        return graph if is_worth_it else None

    def _capture(self, key: object, variant: object, given: list[torch.Tensor], values: Values) -> bool:
        if (graph := self._new_graph(given, self._placement.moving(given))) is None:
            self._give_up(None)
            return False
        self._placement.note_graph(graph)
        room, graph.sizes = self._room_for_a_graph(), sizes_in(key)
        graph.is_promoted = graph.sizes in self.promotion.sizes
        try:
            graph.capture(given, values, room, self._shelf)
        except WritesMore as more:
            self.facts = self.facts._replace(written=[*self.facts.written, *more.inputs])
            self._placement.keep_in_place(more.inputs)
            return False
        finally:
            has_grown = room.note_capture() > 0
            self.promotion.outgrown.clear()
        self.graphs[variant] = graph
        is_renewed = room.renew()
        if not is_renewed and not (is_too_large := is_over_budget(room)) and self._prices(graph):
            self._weights.watch(given[at] for at in graph.fixed)
            return True
        self._drop(variant)
        if is_renewed or has_grown:
            self._ledger.close(room)
            del graph, room
            capturer.release_memory()
        if not is_renewed and sizes_in(key) in self.promotion.sizes:
            self.promotion.refuse(Cause(Code.NO_ROOM))
        elif not is_renewed:
            self._unfit.add(self._place(key))
            self.refusal = Cause(Code.NO_ROOM if is_too_large else Code.COPIES_TOO_MUCH)
        return False

    def _prices(self, graph: RunGraph) -> bool:
        """Work out what a launch saves, and return whether the graph is worth its copies."""
        copies = prices.of_a_copy(graph.bytes_copied + graph.buffers.bytes_copied)
        graph.saving = self.facts.price - prices.GRAPH_LAUNCH - prices.CALL * graph.buffers.copies - copies
        return prices.are_copies_worth_it(copies, self.facts.price, prices.of_traffic(graph.bytes_used))

    def hot_graphs(self) -> dict[object, float]:
        return self.promotion.pick(self.graphs, self._ledger)

    def promote(self, variant: object) -> None:
        self.promotion.grant(self.graphs[variant])
        self._drop(variant)

    # Giving graphs up

    def own_bytes(self) -> int:
        spans = {span for graph in list(self.graphs.values()) for span in graph.buffers.spans.values()}
        return self._shelf.held + sum(end - start for start, end in spans)

    def _drop(self, variant: object) -> None:
        if (graph := self.graphs.pop(variant, None)) is not None:
            graph.drop()

    def drop_graphs(self, room: object = None) -> None:
        self.promotion.outgrown.clear()
        if room is None and self.graphs:  # weights may have moved once, which is no reason to copy them from now on
            self._placement.forget_addresses()
            self._seen.clear()
        for variant, graph in list(self.graphs.items()):
            if room is None or graph.needs(room):
                self._drop(variant)

    def _give_up(self, cause: Cause | None) -> None:
        self.is_futile, self.refusal = True, cause

    def _note_failure(self, cause: Cause) -> None:
        logger = logging.getLogger("graphcap")
        logger.debug("a run of torch calls cannot be a graph: %s %s", cause.code.name, cause.data)
        self.refusal, self._failures = cause, self._failures + 1
        if self._failures > _FREE_FAILURES or cause.code is Code.NO_ROOM:
            self._give_up(cause)


class OpsSegment(Segment):
    """Serves a run of Warp's ops alone. Its graphs are built from the ops, which needs no capture and no check."""

    def __init__(self, run: Calls, facts: RunFacts, ledger: Ledger, program_of: Program) -> None:
        super().__init__(run, facts, ledger)
        self._program_of = program_of

    def _is_hot(self, key: object, given: Sequence[torch.Tensor]) -> bool:
        return self._runs > 1

    def _first_launch(
        self, key: object, variant: object, given: list[torch.Tensor], values: Values, faults: list[Cause] | None
    ) -> bool:
        if (graph := self.graphs.get(variant)) is None:
            began = perf_counter()
            try:
                graph = OpsGraph(self.facts, given, self._placement.moving(given), self._placement.buffers)
                graph.build(given, values, self._program_of)
            except (CaptureError, torch.OutOfMemoryError) as error:
                self._note_failure(_cause_of(error))
                return False
            self._placement.note_graph(graph)
            self._prices(graph)
            self.graphs[variant] = graph
            self._ledger.spend(prices.of_a_graph(self.facts.price) / 4, perf_counter() - began)
            if self.own_bytes() > _SMALL_BUFFERS and has_too_many_buffers(self._ledger):
                self.drop_graphs()
                self._give_up(Cause(Code.NO_ROOM))
                return False
        return self._serve(graph, given, values)


def _put_back(leaves: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
    for leaf, gradient in zip(leaves, gradients, strict=True):
        leaf.grad = gradient


def _cause_of(error: Exception) -> Cause:
    if isinstance(error, Unrepeatable):
        return error.cause
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Cause(Code.NO_ROOM)
    return Cause(Code.NO_GRAPH, ("a run of torch calls", f"{type(error).__name__}: {error}".partition("\n")[0]))
