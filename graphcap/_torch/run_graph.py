"""A graph of one run of device work: its inputs, and what a launch needs before and after."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from graphcap._ir.footprints import Span, Spans
from graphcap._ir.ops import Op, flatten, lasting_writes
from graphcap._ir.runs import RunFacts, Values
from graphcap._ir.statements import effects_of
from graphcap._torch import tensors
from graphcap._torch.buffers import SharedBuffers, StaticBuffers
from graphcap._torch.picking import items_at
from graphcap._torch.run_keys import Addresses

Program = Callable[[Sequence[Op]], Any]
"""Builds the graphs for a list of Warp's ops. See ``_lower/graph.py``."""


class RunGraph:
    """A graph holds the addresses of its inputs. Those that move are copied into static buffers."""

    launch: Callable[[], object]
    bind: Callable[[list[bytes]], object] | None = None
    program: Any = None
    bytes_used = bytes_copied = 0
    """Its kernels read and write at least so many bytes, and each launch has so many of its results copied."""
    saving = 0.0
    """Each launch takes this much less than the run's calls would."""
    launches = 0
    _fitting: Addresses | None = None
    """Its inputs have last been found to fit at these addresses."""
    sizes: object = None
    """This is what sets its runs apart, other than addresses."""
    tuner: Any = None
    """In tier 2, this looks for the fastest form of the graph. See ``_lower/tuning.py``."""

    def __init__(
        self, facts: RunFacts, given: Sequence[torch.Tensor], moving: Iterable[int], shared: SharedBuffers
    ) -> None:
        self.facts, self._shared_buffers = facts, shared
        ops = [op for launch in facts.launches for op in flatten(launch.ops)]
        self.arrays = [span for span in _unlent(facts, lasting_writes) if span[0] > 4]
        """Its ops write this memory, which belongs to none of its tensors."""
        moving = [at for at in moving if given[at].numel() and not _may_be_reached_unseen(given[at], ops)]
        sealed = (span for call in facts.calls.values() for span in effects_of(call.statement).arrays)
        always = [*sealed, *self.arrays]
        while True:  # a written tensor that gets no buffer may keep others from having one
            self.written = Spans(
                [*always, *(tensors.storage_span(given[at]) for at in facts.written if at not in moving)]
            )
            if not (stuck := {at for at in moving if self.written.overlaps(tensors.span_of(given[at]))}):
                break
            moving = [at for at in moving if at not in stuck]
        self.fixed = [at for at in range(len(given)) if at not in moving and given[at].numel()]
        self.addresses, self._fixed_among = tuple([given[at].data_ptr() for at in self.fixed]), items_at(self.fixed)
        self.unbuffered: set[int] = set()
        """These inputs move, but it has no buffers for them."""
        used = list(_unlent(facts, lambda op: op.primitive.spans(op)))
        used += (tensors.span_of(given[at]) for at in self.fixed)
        buffers = {at: self._buffer_for(given, at) for at in moving}
        self.buffers = StaticBuffers(buffers, facts.written, Spans(used), self.written)

    @property
    def may_be_promoted(self) -> bool:
        return False

    def _buffer_for(self, given: Sequence[torch.Tensor], index: int) -> torch.Tensor:
        return self._shared_buffers.buffer_for(index, given[index])

    def static_inputs(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the tensors whose addresses the graph holds."""
        return [self.buffers.by_input.get(index, tensor) for index, tensor in enumerate(given)]

    def lies_at(self, addresses: Addresses) -> bool:
        """Tell whether inputs at these addresses are where the graph expects them."""
        if addresses is not self._fitting and self._fixed_among(addresses) != self.addresses:
            return False
        self._fitting = addresses
        return True

    def serve(self, given: Sequence[torch.Tensor], values: Values) -> bool:
        """Do the run's work, or return False if the graph cannot serve these inputs."""
        if not self.admits(given, values) or not self._is_done_by(self.launch):
            return False
        if self.buffers.by_input:
            self.buffers.copy_back(given)
        self.launched(given, values)
        return True

    def _is_done_by(self, launch: Callable[[], object]) -> bool:
        """Launch the graph, and return False if that has turned out to be of no use and has been taken back."""
        launch()
        return True

    def admits(self, given: Sequence[torch.Tensor], values: Values) -> bool:
        """Get ready for a launch, or return False if the graph cannot serve these inputs."""
        if self.bind is not None and self.facts.packed is not None:
            self.bind(self.facts.packed(*values))
        return not self.buffers.by_input or self.buffers.copy_in(given)

    def launched(self, given: Sequence[torch.Tensor], values: Values) -> None:
        """Leave what the run's statements would have left."""

    def needs(self, room: object) -> bool:
        """Tell whether it relies on a room's memory."""
        return False

    def drop(self) -> None:
        """Release what the graph has claimed, as it will not be launched again."""


class OpsGraph(RunGraph):
    """The graph of a run that has only Warp's ops, some of which point into tensors."""

    def build(self, given: Sequence[torch.Tensor], values: Values, program_of: Program) -> None:
        static = values.replacing(zip(self.facts.tensors, self.static_inputs(given), strict=True))
        self.program = program_of([op for launch in self.facts.launches for op in launch.ops_for(static)])
        self.launch, self.bind = self.program.launch, self.program.bind


def _unlent(facts: RunFacts, spans_of: Callable[[Op], Iterable[Span]]) -> Iterator[Span]:
    """Yield the memory of a run's ops that does not move with a tensor. A later launch may borrow the same memory."""
    for launch in facts.launches:
        lent = Spans(item.span for item in launch.borrowed)
        yield from (span for op in flatten(launch.ops) for span in spans_of(op) if not lent.around(span))


def _may_be_reached_unseen(tensor: torch.Tensor, ops: Sequence[Op]) -> bool:
    """Tell whether a kernel may use the tensor's own memory by an address that is none of its arguments."""
    if any(op.primitive.has_nested_arrays for op in ops):
        return True
    return tensors.is_view(tensor) and any(
        op.primitive.footprint(op).writes_all for op in ops if not op.primitive.is_torch
    )
