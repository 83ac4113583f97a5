"""A segment serves one run of device work. It does the work piece by piece at first, and by graphs once that is hot.

It has a graph for each set of sizes that has come back.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython import warning_hook
from graphcap._cpython.interrupts import is_interrupt
from graphcap._cuda.exclusive import exclusively
from graphcap._ir.causes import Cause, Code, Unrepeatable
from graphcap._ir.listener import active
from graphcap._ir.runs import Exit, FromStatement, RunFacts, Values
from graphcap._torch import capturer, modes, pools, tensors
from graphcap._torch.captured_graph import Calls, CapturedGraph, WritesMore
from graphcap._torch.capturer import Capturer
from graphcap._torch.results import owned, storage_of
from graphcap._torch.run_graph import OpsGraph, Program, RunGraph
from graphcap.errors import CaptureError

MOST_GRAPHS = 256
_MOST_SIGHTINGS = 2048
_RUNS_BEFORE_A_GRAPH = 3
"""By then TorchScript has settled on its kernels, and it has shown which inputs move."""
_MOVES_BEFORE_A_BUFFER = 2
_MOST_BYTES_TO_COPY_BACK = 1 << 22
_FREE_FAILURES = 2
"""A graph may fail by chance, or for something that is not always there, such as a hook."""


class Segment:
    def __init__(self, run: Calls, facts: RunFacts, new_capturer: Callable[[], Capturer] | None = None) -> None:
        self._run, self.facts = run, facts
        self.graphs: dict[object, Any] = {}
        self.is_full = self.is_futile = False
        self.refusal: Cause | None = None
        """This says why it has last had to do without a graph."""
        self._operands = [(type(operand) is FromStatement, operand.index) for operand in facts.tensors]
        self._seen: set[object] = set()
        self._runs, self._failures, self._last = 0, 0, list[int]()
        self._moved: set[int] = set()
        self._buffered: set[int] = set()
        self._moves: Counter[object] = Counter()
        self._in_place = list(facts.written)
        """It writes these inputs where they are, and so has a graph for each of their addresses."""
        self._written_at: defaultdict[int, set[int]] = defaultdict(set)
        self._new_capturer = new_capturer or capturer.current()
        self._capturers: dict[int, Capturer] = {}
        """There is one for each stream, as graphs share memory only with those that are launched in the same order."""

    def __call__(self, found: list[Any], results: list[Any], faults: list[Cause] | None = None) -> Exit | None:
        """With ``faults``, a graph is checked once more, and a difference is added to that list."""
        with tensors.subclasses_disabled():
            key = self._launch(found, results, faults)
        return None if key is None else self._one_by_one(key, found, results)

    def family(self) -> list["Segment"]:
        """Return itself, and those that serve the caller's backward passes through its graphs."""
        return [self]

    def _one_by_one(self, key: object, found: list[Any], results: list[Any]) -> Exit | None:
        warnings = warning_hook.current.count
        if (exit := self._run(found, results)) is None and warning_hook.current.count == warnings:  # no graph warns
            self._seen.add(key)
        return exit

    def launch_if_ready(self, found: list[Any], results: list[Any]) -> bool:
        """Do the work if a graph can serve as it is, and return whether one has."""
        with tensors.subclasses_disabled():
            given, addresses, key = self._inputs(values := Values(found, results))
            graph = self.graphs.get(key)
            return graph is not None and graph.lies_at(addresses) and graph.serve(given, values)

    def _inputs(self, values: Values) -> tuple[list[torch.Tensor], list[int], object]:
        """Return the tensors that a run is given, their addresses, and what sets the run apart from others."""
        given, facts = [values[kind][index] for kind, index in self._operands], self.facts
        addresses = list(map(torch.Tensor.data_ptr, given))
        key: tuple[object, ...] = modes.current_stream(), *map(addresses.__getitem__, self._in_place)
        if facts.numbers:
            key += tuple([repr(values.of(operand)) for operand in facts.numbers])
        if facts.varying:
            key += tuple([(given[index].shape, given[index].stride()) for index in facts.varying])
        return given, addresses, key

    def _launch(self, found: list[Any], results: list[Any], faults: list[Cause] | None) -> object:
        """Return None if a graph has done the work, and else what sets this run apart."""
        given, addresses, key = self._inputs(values := Values(found, results))
        graph = self.graphs.get(variant := self._variant(key, given))
        if graph is not None and not graph.lies_at(addresses):
            self._note_move(key, variant, given)
            graph = None
        if graph is not None and faults is None:
            return None if graph.serve(given, values) else key
        if graph is None and not self._is_due(key, variant, given):
            return key
        if (graph := self._first_launch(variant, given, values, faults)) is None:
            return key
        graph.launched(given, values)
        return None

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """Tell which of its graphs is meant."""
        return key

    # Inputs that move

    def _note_move(self, key: object, variant: object, given: list[torch.Tensor]) -> None:
        """An input has another address than a graph holds. Those in earlier graphs settle once these are all made."""
        graph = self.graphs[variant]
        moved = {at for at, old in zip(graph.fixed, graph.addresses, strict=True) if given[at].data_ptr() != old}
        if moved <= graph.unbuffered:  # no buffer can stand in, so the graph waits for its addresses
            return
        self._moves[key] += 1
        is_settling = self._moves[key] <= _MOVES_BEFORE_A_BUFFER
        self._buffered |= {at for at in moved if not is_settling or storage_of(given[at]) not in owned}
        self._drop(variant)
        self._seen.discard(key)

    def _note_writes(self, given: Sequence[torch.Tensor]) -> bool:
        """Give a buffer to each small input that it writes at ever new addresses. Return whether there was one."""
        for at in self._in_place if not self.facts.varying else ():
            tensor = given[at]
            is_small = tensor.is_contiguous() and 0 < tensor.nbytes <= _MOST_BYTES_TO_COPY_BACK
            is_shared = sum(storage_of(other) == storage_of(tensor) for other in given) > 1
            if is_small and not is_shared and storage_of(tensor) not in owned:
                self._written_at[at].add(tensor.data_ptr())
        wandering = {at for at in self._in_place if len(self._written_at[at]) > _MOVES_BEFORE_A_BUFFER}
        if wandering:
            self._in_place = [at for at in self._in_place if at not in wandering]
            self._buffered |= wandering
            self._drop_all()
        return bool(wandering)

    def _moving(self, given: Sequence[torch.Tensor]) -> list[int]:
        # Another graph's result has one address for each of its sizes.
        moved = (index for index in self._moved if storage_of(given[index]) not in owned)
        return sorted({*moved, *self._buffered}.difference(self._in_place))

    # New graphs

    def _is_due(self, key: object, variant: object, given: Sequence[torch.Tensor]) -> bool:
        addresses = [tensor.data_ptr() for tensor in given]
        self._moved.update(index for index, old in enumerate(self._last) if addresses[index] != old)
        self._runs, self._last = self._runs + 1, addresses
        if len(self._seen) > _MOST_SIGHTINGS:
            self._seen.clear()
            self._moves.clear()
        # Before that, the graphs that will give it their results have not been made.
        if self._runs > _RUNS_BEFORE_A_GRAPH and self._note_writes(given):
            return False
        is_due = variant not in self.graphs and self._is_hot(key)
        self.is_full |= is_due and len(self.graphs) >= MOST_GRAPHS
        return is_due and len(self.graphs) < MOST_GRAPHS and not self.is_futile

    def _is_hot(self, key: object) -> bool:
        return key in self._seen and self._runs > _RUNS_BEFORE_A_GRAPH

    def _first_launch(
        self, variant: object, given: list[torch.Tensor], values: Values, faults: list[Cause] | None
    ) -> RunGraph | None:
        """Return the graph that has done the work and passed the self-check, which is captured first if need be."""
        is_new, failure = variant not in self.graphs, None
        try:
            with exclusively() as is_alone:
                if not is_alone or active.listener is not None:
                    return None
                if is_new and not self._capture(variant, given, values):
                    return None
                if not (graph := self.graphs[variant]).admits(given, values):
                    return None
                graph.launch_checked(given, values, self._capturer().device)
                is_new = False
                return graph  # type: ignore[no-any-return]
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
            self._capturers.clear()
        pools.release_retired_pools()
        return None

    def _capturer(self) -> Capturer:
        if (stream := modes.current_stream()) not in self._capturers:
            self._capturers[stream] = self._new_capturer()
        return self._capturers[stream]

    def _new_graph(self, given: Sequence[torch.Tensor], moving: Iterable[int]) -> CapturedGraph | None:
        graph = CapturedGraph(self._run, self.facts, given, moving)
        is_worth_it = self.facts.launches or self.facts.size >= 3 + len(
            graph.buffers.by_input
        )  # else the copies cost more
        return graph if is_worth_it else None

    def _capture(self, variant: object, given: list[torch.Tensor], values: Values) -> bool:
        if (graph := self._new_graph(given, self._moving(given))) is None:
            self._give_up(None)
            return False
        graph.unbuffered = self._buffered.difference(graph.buffers.by_input)
        try:
            graph.capture(given, values, self._capturer())
        except WritesMore as more:
            self.facts = self.facts._replace(written=[*self.facts.written, *more.inputs])
            self._in_place += more.inputs
            self._drop_all()
            return False
        self.graphs[variant] = graph
        return True

    # Giving graphs up

    def _drop(self, variant: object) -> None:
        if (graph := self.graphs.pop(variant, None)) is not None:
            graph.drop()

    def _drop_all(self) -> None:
        for variant in list(self.graphs):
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

    def __init__(self, run: Calls, facts: RunFacts, program_of: Program) -> None:
        super().__init__(run, facts)
        self._program_of = program_of

    def _is_hot(self, key: object) -> bool:
        return self._runs > 1

    def _first_launch(
        self, variant: object, given: list[torch.Tensor], values: Values, faults: list[Cause] | None
    ) -> RunGraph | None:
        if (graph := self.graphs.get(variant)) is None:
            graph = OpsGraph(self.facts, given, self._moving(given))
            graph.unbuffered = self._buffered.difference(graph.buffers.by_input)
            try:
                graph.build(given, values, self._program_of)
            except CaptureError as error:
                self._note_failure(_cause_of(error))
                return None
            self.graphs[variant] = graph
        if not graph.admits(given, values):
            return None
        graph.launch()
        graph.buffers.copy_back(given)
        return graph


def _cause_of(error: Exception) -> Cause:
    if isinstance(error, Unrepeatable):
        return error.cause
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Cause(Code.NO_ROOM)
    return Cause(Code.NO_GRAPH, ("a run of torch calls", f"{type(error).__name__}: {error}".partition("\n")[0]))
