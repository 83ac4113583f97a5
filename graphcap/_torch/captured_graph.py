"""The graph of a run with torch's work in it: one stream capture of the run's own calls, and its self-check."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing, is_interrupt
from graphcap._cuda.marks import new_marks
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Node
from graphcap._ir.runs import Exit, RunFacts, Values
from graphcap._ir.statements import Dead, effects_of
from graphcap._torch import generators, self_check, tensors
from graphcap._torch.buffers import SharedBuffers
from graphcap._torch.listening import watcher_for
from graphcap._torch.picking import operands_at
from graphcap._torch.results import cached, like, owned, storage_of
from graphcap._torch.rooms import Room, Shelf
from graphcap._torch.run_graph import RunGraph
from graphcap._torch.schemas import tensors_in
from graphcap._torch.self_check import Written
from graphcap._torch.tensors import keeping_versions
from graphcap._torch.versions import WriteCounts
from graphcap._torch.watchers import Reference, Watcher

Calls = Callable[..., Exit | None]
"""Does a run's work piece by piece. It takes the two lists of ``Values``, and perhaps a ``Watcher``."""


class WritesMore(Exception):
    """At these sizes a call writes an input where the trace wrote a copy of it."""

    def __init__(self, inputs: Iterable[int]) -> None:
        self.inputs = list(inputs)


class CapturedGraph(RunGraph):
    room: Room
    is_promoted = False
    """It is captured for tier 2."""

    def __init__(
        self, calls: Calls, facts: RunFacts, given: Sequence[torch.Tensor], moving: Iterable[int], shared: SharedBuffers
    ) -> None:
        super().__init__(facts, given, moving, shared)
        self._calls, self._span = calls, slice(facts.span.start, facts.span.stop)
        self.results: list[Any] = []
        """These are the results of the capture, with the dead ones that it has not let go."""
        self._left: list[Any] = []
        """A launch leaves these results."""
        self._stretches = _stretches_of(facts)
        self._dying = [(at, mark) for at, mark in facts.dead.items() if at < facts.span.start or at in facts.ahead]
        self._patch: Callable[[Sequence[float]], bool] | None = None
        self._patched_in = operands_at(facts.patched)
        self._flags: torch.Tensor | None = None
        """A launch leaves the flags of the run's checks here. Unless they are as expected, its work is worthless."""
        self._expected: list[bool] = []
        self._block: torch.Tensor | None = None
        """This part of a shelf holds the living results."""
        self.own: list[int] = []
        """The results at these places lie in its own memory."""
        self.views: list[tuple[int, int, Callable[[torch.Tensor], torch.Tensor] | None]] = []
        """Each result that looks into an input is listed with its place, the input's, and a way to make it."""
        self._counts: WriteCounts | None = None
        self.nodes: Sequence[Node] = ()
        """This is its layout, unless it is just as the stream capture left it."""
        self._memory: list[tuple[Written, int]] = []
        """It writes this older memory. Each part comes with the first statement that does."""

    @property
    def may_be_promoted(self) -> bool:
        return not self.is_promoted and self.room.capturer.has_tier_2

    def admits(self, given: Sequence[torch.Tensor], values: Values) -> bool:
        if self._patch is not None and not self._patch(self._patched_in(*values)):
            return False
        return super().admits(given, values)

    def _is_done_by(self, launch: Callable[[], object]) -> bool:
        if self._flags is None:
            launch()
            return True
        with Undoing(generators.rewinder(self.room.capturer.device)) as block:
            launch()
            if has_passed := self._flags.tolist() == self._expected:
                block.undos.clear()
        return has_passed

    def launched(self, given: Sequence[torch.Tensor], values: Values) -> None:
        made, results = self._left.copy() if self.views else self._left, values.results
        for at, index, make in self.views:
            made[at] = given[index] if make is None else make(given[index])
        for target, source in self._stretches:
            results[target] = made if source is None else made[source]
        if self._counts is not None:
            self._counts.move(given)
        self._note_launch(given, values)
        for index, mark in self._dying:
            results[index] = mark

    def _note_launch(self, given: Sequence[torch.Tensor], values: Values) -> None:
        """The results are in place, and so are the earlier ones that the run was the last to need."""

    def needs(self, room: object) -> bool:
        return room is self.room

    # Capturing

    def capture(self, given: Sequence[torch.Tensor], values: Values, room: Room, shelf: Shelf) -> None:
        """No work is done. Raises ``Unrepeatable`` or ``WritesMore`` if there can be no such graph."""
        self.room, capturer = room, room.capturer
        facts, inputs = self.facts, self.static_inputs(given)
        marks = new_marks(len(facts.patched))
        static = values.replacing(zip((*facts.tensors, *facts.patched), (*inputs, *marks), strict=True))
        watcher = watcher_for(facts, static, room, self.is_promoted)
        # A sealed call may find a tensor by itself, and write that in place of its buffer.
        counted = [(at, t) for at in facts.written for t in {id(t): t for t in (given[at], inputs[at])}.values()]
        before, writes = [tensors.version(tensor) for _, tensor in counted], dict[int, int]()

        def work() -> None:
            self._capture_calls(watcher)
            with tensors.subclasses_disabled():
                if watcher.flags:
                    self._flags = torch.stack([flag.detach().reshape(()).bool() for flag, _ in watcher.flags])
                    self._expected = [value for _, value in watcher.flags]
                self._keep_results(inputs, static, shelf)

        with self._keeping_versions(given), torch._C._EnableTorchFunction():
            capturer.prepare(facts.uses_library, facts.differentiates)
            room.prepare()
            self.launch, self.bind, self._patch, self.nodes, self.tuner = watcher.capture(capturer, work, marks)
            for (at, tensor), old in zip(counted, before, strict=True):
                if (count := tensors.version(tensor) - old) and not given[at].is_inference():
                    writes[at] = writes.get(at, 0) + count
        self._counts = WriteCounts(writes, given) if writes else None
        self.results = [None if index in facts.ahead else static.results[index] for index in facts.span]
        self.bytes_used = 2 * watcher.bytes_made + self.bytes_copied + sum(tensor.nbytes for tensor in given)
        self._find_memory(given, inputs, static)
        self._sort_results(given, inputs)
        if self.tuner is not None:
            self.tuner.written += [written for written, _ in self._written_with(inputs)]

    def _keep_results(self, inputs: Sequence[torch.Tensor], static: Values, shelf: Shelf) -> None:
        """Move the living results out of the room, unless they are copied before another graph is launched."""
        older, others = {0, *map(storage_of, inputs)}, {*self.facts.dead, *self.facts.ahead}
        results = (static.results[index] for index in self.facts.span if index not in others)
        living = [tensor for tensor in tensors_in(*results) if storage_of(tensor) not in older]
        spans = {tensors.storage_span(tensor) for tensor in living}
        self.bytes_copied = sum(end - start for start, end in spans)
        if living and not self.facts.is_last:
            self._block = shelf.take(living, self.room.capturer)

    def _keeping_versions(self, given: Sequence[torch.Tensor]) -> Undoing:
        return keeping_versions([given[at] for at in self.facts.written])

    def _capture_calls(self, watcher: Watcher) -> None:
        self._make_calls(watcher)

    def _make_calls(self, watcher: Watcher) -> None:
        if (exit := self._calls(*watcher.values, watcher)) is None:
            return watcher.before_call(None)
        at, error = exit
        try:
            if error is not None and (isinstance(error, Unrepeatable | torch.OutOfMemoryError) or is_interrupt(error)):
                raise error
            raise self.refusal(error or "a test has another outcome", at)
        finally:
            del exit, error  # its traceback leads to this frame, and that cycle would keep the capture's memory

    def refusal(self, why: object, index: int | None = None) -> Unrepeatable:
        """Return the error for a run that cannot be a graph. The statement at ``index`` is to blame."""
        name, where = self._describe(index)
        return Unrepeatable(Code.NO_GRAPH, name, str(why).strip().partition("\n")[0], where=where)

    def _describe(self, index: int | None) -> tuple[str, Any]:
        calls = self.facts.calls
        if not calls:
            ops = [op for launch in self.facts.launches for op in launch.ops]
            return (f"the ops from {ops[0].primitive.name} on", ops[0].where) if ops else ("the backward pass", None)
        if index is not None and index in calls:
            return calls[index].statement.name, calls[index].statement.site.line
        first = next(iter(calls.values())).statement
        return f"the calls from {first.name} on", first.site.line

    def _find_memory(self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], static: Values) -> None:
        writers: dict[int, int] = {}
        for index, call in self.facts.calls.items():
            for tensor in tensors_in(*map(static.of, call.written)):
                writers.setdefault(storage_of(tensor), index)
            self._memory += ((Written.of_warp(span), index) for span in effects_of(call.statement).arrays)
        for item in (item for launch in self.facts.launches for item in launch.borrowed if item.is_written):
            for tensor in tensors_in(static.of(item.operand)):
                writers.setdefault(storage_of(tensor), self._span.stop)
        writers.pop(0, None)
        if unseen := {at for at, tensor in enumerate(inputs) if storage_of(tensor) in writers} - {*self.facts.written}:
            raise WritesMore(unseen)
        written = [given[at] for at in self.facts.written if given[at].numel() and at not in self.buffers.by_input]
        covered, storages = Spans(map(tensors.span_of, written)), set(map(storage_of, written))
        # A view that the run takes may reach beyond the tensor that it is given.
        views = (item for item in self.results if isinstance(item, torch.Tensor) and storage_of(item) in storages)
        written += (view for view in views if view.numel() and not covered.around(tensors.span_of(view)))
        spans = {tensors.span_of(tensor): tensor for tensor in written}
        self._memory += ((Written(span, t.dtype), writers.get(storage_of(t), -1)) for span, t in spans.items())
        arrays = Spans(span for span in self.arrays if not self.facts.scratch.overlaps(span)).all()
        self._memory += ((Written.of_warp(span), self._span.stop) for span in arrays if span not in spans)

    def _note_view(self, at: int, index: int, buffer: torch.Tensor | None) -> None:
        """A result is an input, or looks into its buffer."""
        self.views.append((at, index, None if buffer is None else _viewer(self.results[at], buffer)))
        self.results[at] = None

    def _sort_results(self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        """Sort the results into the graph's own, and views of its inputs, which may be other objects next time."""
        by_id = {id(tensor): index for index, tensor in enumerate(inputs)}
        by_storage = {storage_of(tensor): index for index, tensor in enumerate(inputs)}
        dead = {index - self._span.start: mark for index, mark in self.facts.dead.items()}
        older = {*by_id, *(id(tensor._base) for tensor in inputs)}
        made: dict[int, torch.Tensor] = {}
        for at, result in enumerate(self.results):
            if not isinstance(result, torch.Tensor):
                self.results[at] = None if at in dead and type(result) is not Dead else result
                continue
            index = by_storage.get(storage := storage_of(result))
            if index is None and storage:
                self.own += [] if covers(made.get(storage)) else [at]
                made.setdefault(storage, result)
            elif at in dead:
                self.results[at] = None
            elif id(result) in by_id:
                self._note_view(at, by_id[id(result)], None)
            elif index is not None and index in self.buffers.by_input:
                self._note_view(at, index, inputs[index])
            else:
                cached[id(result)] = result
                if (base := result._base) is not None and id(base) not in older:
                    cached[id(base)] = base
        self._left = [dead.get(at, result) for at, result in enumerate(self.results)]
        shelved = Spans([] if self._block is None else [tensors.span_of(self._block)])
        self._share([result for result in made.values() if not shelved.overlaps(tensors.storage_span(result))])

    def _share(self, made: Iterable[torch.Tensor]) -> None:
        """Let the room's other graphs use the memory of these tensors too."""
        for storage, tensor in {storage_of(tensor): tensor for tensor in made}.items():
            owned[storage] = self.room
            self.room.capturer.disown(tensor)

    # Checking

    def launch_checked(self, given: Sequence[torch.Tensor], values: Values) -> bool:
        """Launch it, beside its calls made one by one. Raises ``Unrepeatable``, with no work done, if they differ.

        Returns False, with no work done, if one of the run's own checks has failed.
        """
        return self._is_done_by(lambda: self._compare(given, values))

    def _compare(self, given: Sequence[torch.Tensor], values: Values) -> None:
        blank = {index for index, call in self.facts.calls.items() if effects_of(call.statement).is_blank}

        def launch() -> list[torch.Tensor]:
            self.launch()
            self.buffers.copy_back(given)
            return self._compared(self.results)

        def reference() -> list[torch.Tensor]:
            with self._keeping_versions(given), torch._C._EnableTorchFunction():
                return self._reference(given, values, blank)

        blames = self._written_with(given)
        memory = [written for written, _ in blames]
        device = self.room.capturer.device
        if unequal := self_check.differences(device, reference, launch, memory, has_blanks=bool(blank)):
            blamed = [*(index for _, index in blames), *(self._span.start + at for at in self.own)]
            known = [blamed[at] if at < len(blamed) else self._span.stop - 1 for at in unequal if at >= 0]
            name, where = self._describe(min(known, default=None))
            raise Unrepeatable(Code.GRAPH_DIFFERS, name, where=where)

    def _written_with(self, inputs: Sequence[torch.Tensor]) -> list[tuple[Written, int]]:
        """List all older memory that the run writes, if it is given these tensors or these buffers."""
        moving = (inputs[at] for at in self.facts.written if at in self.buffers.by_input)
        return [*self._memory, *((Written(tensors.span_of(tensor), tensor.dtype), -1) for tensor in moving)]

    def _compared(self, results: Sequence[Any]) -> list[torch.Tensor]:
        return [results[at] for at in self.own]

    def _reference(self, given: Sequence[torch.Tensor], values: Values, blank: set[int]) -> list[torch.Tensor]:
        copy = values.replacing(())
        self._make_calls(Reference(self.facts, copy, blank, self.results))
        return self._compared(copy.results[self._span])


def _stretches_of(facts: RunFacts) -> list[tuple[slice, slice | None]]:
    """Pair the places of a run's results in a replay's list with those in its own, or with None for all of that."""
    start = facts.span.start
    if not facts.ahead:
        return [(slice(start, facts.span.stop), None)]
    groups = (
        list(group) for is_ahead, group in itertools.groupby(facts.span, facts.ahead.__contains__) if not is_ahead
    )
    return [(slice(own[0], own[-1] + 1), slice(own[0] - start, own[-1] + 1 - start)) for own in groups]


def covers(tensor: torch.Tensor | None) -> bool:
    """Tell whether comparing this result compares all the results that lie in its storage."""
    return tensor is not None and tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def _viewer(view: torch.Tensor, buffer: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    make = tensors.view_maker(view, tensors.offset_of(view) - tensors.offset_of(buffer))
    base = buffer if buffer._base is None else buffer._base
    is_plain = view._base is base and view.dtype is buffer.dtype and not view.requires_grad
    shape, strides, offset = view.shape, view.stride(), view.storage_offset() - buffer.storage_offset()

    def view_of(tensor: torch.Tensor) -> torch.Tensor:
        if is_plain and not tensor.requires_grad:  # so it has that base, and shares its count of writes
            return like(view, tensor.as_strided(shape, strides, tensor.storage_offset() + offset))
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            return like(view, make(tensor))
        with torch._C._InferenceMode(tensor.is_inference()):  # a view is of its base's kind
            return like(view, make(tensor))

    return view_of
