"""Captures a run of statements that autograd records into one graph, together with its nodes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.ops import Op
from graphcap._ir.runs import RunFacts, Values
from graphcap._ir.statements import autograd_of
from graphcap._torch import casts, tensors
from graphcap._torch.buffers import SharedBuffers
from graphcap._torch.captured_graph import Calls, CapturedGraph, covers
from graphcap._torch.results import cached, owned, storage_of
from graphcap._torch.rooms import Room, Shelf
from graphcap._torch.training.backward import Backwards
from graphcap._torch.training.passes import ForwardPass, current
from graphcap._torch.training.records import AutogradRecord, NoGraph, proxies_of, proxy_for
from graphcap._torch.watchers import Reference, Watcher


class ForeignInputs(Exception):
    """Autograd saves these inputs, which lie in a graph that may be launched again before the backward pass."""

    def __init__(self, inputs: set[int]) -> None:
        self.inputs = inputs


def sources_of(given: Sequence[torch.Tensor], forward: ForwardPass) -> tuple[int, ...]:
    """Identify each input: by its id if it is a result of the chain, and else by the number of its first use.

    An input that takes no gradient gets -1. All uses of one leaf share a proxy, so that torch adds its terms in eager's
    order.
    """
    first, origins, numbers = len(forward.given), forward.origins, dict(forward.numbers())
    return tuple(
        [
            -1 if not tensor.requires_grad else key if (key := id(tensor)) in origins else numbers.setdefault(key, at)
            for at, tensor in enumerate(given, first)
        ]
    )


class _Recording(Watcher):
    """Tells a record of each call, and then tells another watcher."""

    def __init__(self, record: AutogradRecord, other: Watcher) -> None:
        self.facts, self.values, self._record, self._other = other.facts, other.values, record, other
        self.flags = other.flags

    def before_call(self, index: int | None) -> None:
        self._record.turn_to(index, self.facts, self.values)
        self._other.before_call(index)

    def take_ops(self, ops: Sequence[Op]) -> None:
        self._other.take_ops(ops)

    def drop(self, indices: Sequence[int]) -> None:
        self.before_call(None)
        self._other.drop([at for at in indices if not self._record.needs(at, self.values.results[at])])


class AutogradGraph(CapturedGraph):
    record: AutogradRecord
    backwards: Backwards

    def __init__(
        self, calls: Calls, facts: RunFacts, given: Sequence[torch.Tensor], moving: Iterable[int], issuing: Any
    ) -> None:
        forward = current.replay.forward
        self._issuing, self._issuer = issuing, None
        self._sources = sources_of(given, forward)
        proxies = proxies_of(forward.records)
        buffered = {at for record in forward.records for at in record.buffered}
        self._shared = {at: proxies[source] for at, source in enumerate(self._sources) if source in proxies}
        """An earlier graph of the chain has these proxies, which are listed by this graph's inputs."""
        is_own = [at not in self._shared and not _is_of_the_chain(tensor, forward) for at, tensor in enumerate(given)]
        lent = [at for at in self._shared if self._sources[at] in buffered]
        # A backward pass may read the buffers, so no other graph has them.
        super().__init__(calls, facts, given, sorted({*lent, *(at for at in moving if is_own[at])}), SharedBuffers())
        if not set(lent) <= self.buffers.by_input.keys():
            raise self.refusal("it writes a leaf of which an earlier graph has a copy")
        self._casts: casts.HeldCasts | None = None
        self._superseded = _changed_results(facts, given, forward)

    def _buffer_for(self, given: Sequence[torch.Tensor], index: int) -> torch.Tensor:
        return self._shared[index].data if index in self._shared else super()._buffer_for(given, index)

    def has_made(self, tensor: torch.Tensor) -> bool:
        """Return True if the capture has allocated a tensor's memory. The tensor must lie in no input.

        A sealed call may also return a view of an older array of Warp's.
        """
        storage, issuer = tensor.untyped_storage(), self._issuer
        is_torchs = issuer is None or storage.resizable()
        return bool(storage.data_ptr()) and (is_torchs or issuer.memory.overlaps(tensors.storage_span(tensor)))  # type: ignore[attr-defined]

    # Launching

    def admits(self, given: Sequence[torch.Tensor], values: Values) -> bool:
        replay, room = current.replay, self.room
        if not self.backwards.admits(given, self.written):
            return False
        replay.claimed.append(room)
        if room.claim.take(replay) and self._vacate() and super().admits(given, values):
            if self._casts is not None:
                self._casts.refresh(given)
            return True
        room.claim.release(replay)
        return False

    def _vacate(self) -> bool:
        """Free the memory for a launch, as the caller's backward pass may yet need what the last one has saved."""
        lease = self.room.tenant()
        self.record.is_dropped |= lease is not None and not lease.move_out()
        return not self.record.is_dropped

    def _note_launch(self, given: Sequence[torch.Tensor], values: Values) -> None:
        self.record.launches += 1
        current.replay.forward.add(self.record, given, Values(values.found, values.results[: self._span.stop]))
        self.backwards.launched()
        for at, successor in self.record.successors.items():
            old = given[at]
            values.results[:] = [successor if result is old else result for result in values.results]

    def needs(self, room: object) -> bool:
        return any(record.room is room for record in self.record.chain())

    def drop(self) -> None:
        replay, self.record.is_dropped = current.replay, True
        if not any(record.room is self.room for record in replay.forward.records):
            self.room.claim.release(replay)
            replay.claimed[:] = [other for other in replay.claimed if other is not self.room]

    # Capturing

    def capture(self, given: Sequence[torch.Tensor], values: Values, room: Room, shelf: Shelf) -> None:
        others = [result for result in values.results if isinstance(result, torch.Tensor)] if self._superseded else []
        for old in (given[at] for at in self._superseded):
            if old._is_view() or type(old) is not torch.Tensor or any(other._base is old for other in others):
                raise self.refusal("it changes a result from before a read-back in place, of which there is a view")
        super().capture(given, values, room, shelf)

    def static_inputs(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = super().static_inputs(given)
        with self.room.capturer.making_nodes():
            self.backwards = self._prepare(given, inputs, list(self.buffers.by_input))
        self.record = self.backwards.record
        if weights := self._cast_weights(given):
            self._casts = casts.HeldCasts({at: inputs[at] for at in weights})
        return inputs

    def _cast_weights(self, given: Sequence[torch.Tensor]) -> list[int]:
        """List the inputs whose casts autocast keeps beyond the call."""
        if not casts.outlasts_the_call():
            return []
        slots = {slot for call in self.facts.calls.values() for slot in call.cast}
        used = (at for at, slot in enumerate(self.facts.tensors) if slot in slots)
        weights = [at for at in used if given[at].is_leaf and not given[at]._is_view()]
        if any(self.written.overlaps(tensors.span_of(given[at])) for at in weights):
            raise self.refusal("it writes a weight whose cast autocast keeps")
        return weights

    def _prepare(self, given: Sequence[torch.Tensor], inputs: list[torch.Tensor], moving: Sequence[int]) -> Backwards:
        """Exchange the inputs for proxies, and start a record."""
        forward, proxied = current.replay.forward, []
        first = len(forward.given)
        for at, source in enumerate(self._sources):
            if at in self._superseded:
                twin = next(other for other in self._superseded if given[other] is given[at])
                inputs[at] = _successor_of(given[at]) if twin == at else inputs[twin]
            elif at in self._shared:
                inputs[at] = self._shared[at]
            elif first <= source < first + at:
                inputs[at] = inputs[source - first]
            elif source not in forward.origins:
                inputs[at] = proxy_for(inputs[at], given[at])
                proxied.append(at)
        record = AutogradRecord(self.room, forward.records, inputs, proxied, moving)
        record.successors = {at: inputs[at] for at in self._superseded}
        return Backwards(record, given, self._issuing is not None)

    def _capture_calls(self, watcher: Watcher) -> None:
        work = functools.partial(self._record_calls, self.backwards, watcher)
        if self._issuing is not None:
            self._issuer = issuer = self._issuing(self.room.capturer.driver, self.room.capturer.stream)
            work = functools.partial(issuer.run, work)
        work()

    def _record_calls(self, backwards: Backwards, watcher: Watcher) -> None:
        replay, record = current.replay, backwards.record
        with Undoing(lambda: setattr(replay, "recording", None)), record.saving():
            replay.recording = backwards
            self._make_calls(_Recording(record, watcher))

    def _keep_results(self, *_: object) -> None:
        """They stay in the room, which is the chain's until they are handed over."""

    def _sort_results(self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        record, record.issuer = self.record, self._issuer
        chain = _owners_in(record.chain())
        saved = (at - record.first_input for at in record.proxies.keys() & {place.input for place in record.places})
        if foreign := {at for at in saved if owned.get(storage_of(inputs[at]), record) not in chain}:
            raise ForeignInputs(foreign)
        older, made = {storage_of(tensor) for tensor in inputs}, dict[int, torch.Tensor]()
        kept = self._sort_views(given, inputs)
        try:
            if any(
                storage_of(item) in older or not self.has_made(item)
                for item in self.backwards.gradients()
                if item.numel()
            ):
                raise NoGraph("older memory is given for a gradient")
            record.conclude([self.results[at] for at in kept], self.facts)
            self.backwards.conclude()
        except NoGraph as why:
            raise self.refusal(why) from None
        for at in kept:
            if (storage := storage_of(result := self.results[at])) not in older and self.has_made(result):
                self.own += [] if covers(made.get(storage)) else [at]
                made.setdefault(storage, result)
            elif not result.requires_grad:
                cached[id(result)] = result
        own_buffers = (buffer for at, buffer in self.buffers.by_input.items() if at not in self._shared)
        owned.update(dict.fromkeys(set(map(storage_of, own_buffers)) - {0}, record))
        lasting = [*made.values(), *(item for item in self.backwards.gradients() if storage_of(item))]
        if self._issuing is None:
            places = (place.memory for place in record.places if place.input is None)
            self._share(filter(self.room.capturer.holds, (*lasting, *places)))
        owned.update(dict.fromkeys(map(storage_of, lasting), self.room))
        self._left = self.results
        self._dying = list(self.facts.dead.items())  # but for the record's copy, from which calls are made again

    def _sort_views(self, given: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[int]:
        """Put the caller's tensors back behind the views of proxies. Return the results that stay the graph's own."""
        by_id, own, forward = {id(tensor): index for index, tensor in enumerate(inputs)}, [], current.replay.forward
        proxied = ((at, tensor) for at, tensor in enumerate(inputs) if id(tensor) not in forward.origins)
        by_storage = {storage_of(proxy): index for index, proxy in proxied if proxy.numel()}
        for at, result in enumerate(self.results):
            if not isinstance(result, torch.Tensor):
                continue
            index = None if result.grad_fn is not None else by_storage.get(storage_of(result))
            if id(result) in by_id:
                self._note_view(at, by_id[id(result)], None)
            elif index is not None and index in self.buffers.by_input:
                self._note_view(at, index, inputs[index])
            else:
                if index is not None and result.dtype is given[index].dtype and type(result) is torch.Tensor:
                    layout = result.shape, result.stride(), result.storage_offset()
                    self.results[at] = given[index].detach().as_strided(*layout).detach()
                own.append(at)
        return own

    # Checking

    def _compared(self, results: Sequence[Any]) -> list[torch.Tensor]:
        return [*super()._compared(results), *self.backwards.gradients()]

    def _reference(self, given: Sequence[torch.Tensor], values: Values, blank: set[int]) -> list[torch.Tensor]:
        """Make the calls one by one, on proxies again, so that no gradient is delivered and no hook runs."""
        backwards = self._prepare(given, inputs := list(given), ())
        for at in self._casts.casts if self._casts else ():
            inputs[at] = given[at]
        copy = values.replacing(zip(self.facts.tensors, inputs, strict=True))
        runs_older_nodes = self.record.previous and self.facts.differentiates
        with self.room.capturer.lending_stream() if runs_older_nodes else Undoing():
            self._record_calls(backwards, Reference(self.facts, copy, blank, self.results))
        if len(backwards.record.saved) != len(self.record.saved):
            raise self.refusal("autograd saves other tensors in a capture")
        for ours, theirs in zip(self.record.saved, backwards.record.saved, strict=True):
            if ours.tensor is not None and theirs.tensor is not None:
                ours.is_on_host = ours.tensor.is_cuda and not theirs.tensor.is_cuda
        return [*super()._compared(copy.results[self._span]), *backwards.gradients()]


def _changed_results(facts: RunFacts, given: Sequence[torch.Tensor], forward: ForwardPass) -> list[int]:
    """List the inputs that are results of the chain, and whose place in autograd's graph a run may change."""
    records = any(call.written and autograd_of(call.statement).records for call in facts.calls.values())
    written = (at for at in facts.written if _is_of_the_chain(given[at], forward))
    return [at for at in written if id(given[at]) in forward.origins or (records and not given[at]._is_view())]


def _successor_of(result: torch.Tensor) -> torch.Tensor:
    """Return a tensor that a capture can change in place of an earlier graph's result, which other graphs also use.

    It has the same memory and passes gradients on, but autograd does not take it for a view.
    """
    with torch.enable_grad():
        successor: torch.Tensor = torch.ops.aten._unsafe_view(result, result.shape)
    tensors.set_versions((successor,), (result._version,))
    return successor


def _is_of_the_chain(tensor: torch.Tensor, forward: ForwardPass) -> bool:
    return id(tensor) in forward.origins or owned.get(storage_of(tensor)) in _owners_in(forward.records)


def _owners_in(records: Sequence[AutogradRecord]) -> list[object]:
    return [*records, *(record.room for record in records)]
