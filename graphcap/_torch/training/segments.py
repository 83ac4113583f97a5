"""Serves a run of statements that autograd records by graphs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.causes import Cause, Code
from graphcap._ir.ledger import Ledger
from graphcap._ir.ops import Op
from graphcap._ir.runs import Exit, Release, RunFacts, Values
from graphcap._ir.statements import autograd_of
from graphcap._torch import casts, tensors
from graphcap._torch.autograd import is_inert_view
from graphcap._torch.buffers import SharedBuffers
from graphcap._torch.captured_graph import Calls, CapturedGraph, covers
from graphcap._torch.results import cached, owned, storage_of
from graphcap._torch.rooms import Room, room_for
from graphcap._torch.segments import Segment
from graphcap._torch.training.backward import Backwards, has_odd_gradients
from graphcap._torch.training.passes import ForwardPass, current, has_history
from graphcap._torch.training.records import AutogradRecord, NoGraph, proxies_of, proxy_for
from graphcap._torch.watchers import Reference, Watcher

_FREE_BREAKS = 8
_LAUNCHES_PER_BREAK = 4
LARGE_CHAIN = 1 << 25
"""A hand-over costs some copies, so a chain with fewer bytes than this simply goes on after its backward pass."""


class _Foreign(Exception):
    """Autograd saves these inputs, which lie in a graph that may be launched again before the backward pass."""

    def __init__(self, inputs: set[int]) -> None:
        self.inputs = inputs


def _sources_of(given: Sequence[torch.Tensor], forward: ForwardPass) -> tuple[int, ...]:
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
        self._sources = _sources_of(given, forward)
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
        current.replay.forward.add(self.record, given, Values(values.found, values.results.copy()))
        self.backwards.launched()

    def needs(self, room: object) -> bool:
        return any(record.room is room for record in self.record.chain())

    def drop(self) -> None:
        replay, self.record.is_dropped = current.replay, True
        if not any(record.room is self.room for record in replay.forward.records):
            self.room.claim.release(replay)
            replay.claimed[:] = [other for other in replay.claimed if other is not self.room]

    # Capturing

    def static_inputs(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.backwards = self._prepare(given, inputs := super().static_inputs(given), list(self.buffers.by_input))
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
            if at in self._shared:
                inputs[at] = self._shared[at]
            elif first <= source < first + at:
                inputs[at] = inputs[source - first]
            elif source not in forward.origins:
                inputs[at] = proxy_for(inputs[at], given[at])
                proxied.append(at)
        record = AutogradRecord(self.room, forward.records, inputs, proxied, moving)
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
            raise _Foreign(foreign)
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
                    self.results[at] = given[index].detach().as_strided(*layout)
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


def _is_of_the_chain(tensor: torch.Tensor, forward: ForwardPass) -> bool:
    return id(tensor) in forward.origins or owned.get(storage_of(tensor)) in _owners_in(forward.records)


def _owners_in(records: Sequence[AutogradRecord]) -> list[object]:
    return [*records, *(record.room for record in records)]


def _is_odd(tensor: torch.Tensor) -> bool:
    """Return True if a tensor takes gradients in another way than its proxy would."""
    return is_inert_view(tensor) or has_odd_gradients(tensor)


class AutogradSegment(Segment):
    def __init__(
        self,
        run: Calls,
        facts: RunFacts,
        ledger: Ledger,
        release: Sequence[int],
        alone: Callable[[int], Calls],
        issuing: Any,
    ) -> None:
        """``release`` lists the results that must leave the graphs before the calls are made one by one.

        ``alone`` returns a function that makes one statement's call. If some calls are sealed, ``issuing`` gives Warp's
        work to a capture.
        """
        super().__init__(run, facts, ledger)
        self._release, self._alone, self._issuing = release, alone, issuing
        self._records = any(autograd_of(call.statement).records for call in facts.calls.values())
        if issuing is not None and not ledger.has_contexts:
            ledger.has_contexts = True
            ledger.drop_graphs()

    def __call__(  # type: ignore[override]
        self, found: list[Any], results: list[Any], faults: list[Cause] | None = None
    ) -> Exit | Release | None:
        if self.is_futile:
            return Release(self._release, self._run, True)
        if self._records and self._begins_anew(current.replay.forward, Values(found, results)):
            return Release((), functools.partial(self, faults=faults), True)
        with tensors.subclasses_disabled():
            if (key := self._launch(found, results, faults)) is None:
                return None
        current.replay.is_broken, current.replay.is_held_up = True, self.is_unpaid
        return Release(self._release, functools.partial(self._one_by_one, key), True)

    def _begins_anew(self, forward: ForwardPass, values: Values) -> bool:
        """Tell whether to hand a spent chain over, so that the forward pass which begins here can have its rooms."""
        if not forward.is_spent or sum(record.room.held for record in forward.records) <= LARGE_CHAIN:
            return False
        with tensors.subclasses_disabled():
            return not has_history(map(values.of, self.facts.tensors))

    def _place(self, key: object) -> object:
        return key, len(current.replay.forward.records)

    def family(self) -> list[Segment]:
        records = [graph.record for graph in self.graphs.values()]
        routes = (route for record in records for layout in record.layouts.values() for route in layout.routes)
        return [self, *(variant.segment for route in routes for variant in route.variants)]

    def _may_copy_back(self) -> bool:
        return False  # a backward pass would read the buffer, and miss later writes

    def _is_due(self, key: object, variant: object, given: Sequence[torch.Tensor], addresses: list[int]) -> bool:
        is_whole = not current.replay.is_broken and not any(each.is_dropped for each in current.replay.forward.records)
        return super()._is_due(key, variant, given, addresses) and is_whole

    def _room_for_a_graph(self) -> Room:
        """A context cannot be moved out of the way of another graph, so then none shares its memory."""
        ledger = self._ledger
        return Room(ledger) if ledger.has_contexts else room_for(ledger, len(current.replay.forward.records))

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """Tell which graph is meant. Each continues one particular chain."""
        if (replay := current.replay).is_broken:
            return None
        forward = replay.forward
        graph: Any = self.graphs.get(variant := (key, *forward.records[-1:], _sources_of(given, forward)))
        if replay.caller.looks_inside:
            self._refuse("the caller takes second derivatives through them, or adds hooks between the two passes")
        elif graph is not None and graph.record.is_dropped:
            self._drop(variant)
            self._note_failure(graph.refusal("a result that is kept holds on to a function's context").cause)
        elif graph is not None and graph.record.breaks > _FREE_BREAKS + graph.record.launches // _LAUNCHES_PER_BREAK:
            self._refuse("their differentiable results keep being needed outside the graphs")
        return variant

    def _refuse(self, why: str) -> None:
        """Give graphs up. If the caller's backward pass has lost its graph, that is a better reason than ``why``."""
        first = next(iter(self.facts.calls.values())).statement
        deeper = (other.refusal for other in self.family()[1:] if other.refusal is not None and other.is_futile)
        self._give_up(next(deeper, Cause(Code.NO_GRAPH, (f"the calls from {first.name} on", why), first.site.line)))

    def _give_up(self, cause: Cause | None) -> None:
        super()._give_up(cause)
        self.drop_graphs()

    def _casts_as_eager(self, given: Sequence[torch.Tensor], forward: ForwardPass) -> bool:
        """Return False if autocast would keep other casts for a graph. It keeps those of leaves, and a proxy is one."""
        statements = [autograd_of(call.statement) for call in self.facts.calls.values()]
        if not any(statement.casts for statement in statements):
            return True
        older = (tensor for tensor in given if tensor.requires_grad and id(tensor) not in forward.origins)
        if any(not tensor.is_leaf or tensor._is_view() for tensor in older):
            return False
        return not (any(statement.records for statement in statements) and casts.outlasts_the_call())

    def _new_graph(self, given: Sequence[torch.Tensor], moving: Iterable[int]) -> CapturedGraph | None:
        for variant, old in list(self.graphs.items()):
            if any(record.is_dropped for record in old.record.chain()):
                self._drop(variant)
        forward = current.replay.forward
        if any(id(given[index]) in forward.origins for index in self.facts.written) or any(map(_is_odd, given)):
            return None
        if not self._casts_as_eager(given, forward):
            return None
        if forward.records and torch._C._autograd._get_sequence_nr() < forward.records[-1].last_node:
            for record in forward.records:  # another thread has captured them, so its nodes would seem the later ones
                record.is_dropped = True
            raise NoGraph("an earlier graph was captured in another thread")
        return AutogradGraph(self._run, self.facts, given, moving, self._issuing)

    def _capture(self, key: object, variant: object, given: list[torch.Tensor], values: Values) -> bool:
        try:
            is_captured = super()._capture(key, variant, given, values)
        except _Foreign as foreign:
            if not self._placement.give_buffers(foreign.inputs):
                self._give_up(None)
            return False
        if is_captured:
            self.graphs[variant].record.make_again = self._alone
        return is_captured
