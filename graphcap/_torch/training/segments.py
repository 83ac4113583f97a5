"""Serves a run of statements that autograd records by graphs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graphcap._ir.causes import Cause, Code
from graphcap._ir.ledger import Ledger
from graphcap._ir.runs import Exit, FromStatement, Release, RunFacts, Values
from graphcap._ir.statements import autograd_of
from graphcap._torch import casts, tensors
from graphcap._torch.autograd import is_inert_view
from graphcap._torch.captured_graph import Calls, CapturedGraph
from graphcap._torch.rooms import Room, room_for
from graphcap._torch.run_keys import Addresses
from graphcap._torch.segments import Segment
from graphcap._torch.training.autograd_graph import AutogradGraph, ForeignInputs, sources_of
from graphcap._torch.training.backward import has_odd_gradients
from graphcap._torch.training.passes import ForwardPass, current, has_history
from graphcap._torch.training.records import NoGraph

_FREE_BREAKS = 8
_LAUNCHES_PER_BREAK = 4
_FEWEST_FOR_A_NODE = 6
_RUNS_TO_SETTLE = 12
LARGE_CHAIN = 1 << 25
"""A hand-over costs some copies, so a chain with fewer bytes than this simply goes on after its backward pass."""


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
        replay, facts = current.replay, self.facts
        if replay.is_between_passes and self._records and self._begins_a_pass(found, results):
            # Calls on the last pass's results, such as a logged mean, have no bearing on this one.
            replay.is_between_passes = replay.is_broken = replay.is_incomplete = False
        if self.is_futile:
            return Release(self._release, self._run, True)
        if self._records and replay.forward.is_spent and self._needs_the_rooms(replay.forward, found, results):
            return Release((), functools.partial(self, faults=faults), True)
        with tensors.subclasses_disabled():
            if (key := self._launch(found, results, faults)) is None:
                return None
        is_settling = self._runs < _RUNS_TO_SETTLE and not (facts.varying or facts.numbers or self.refusal)
        replay.is_incomplete |= not replay.is_broken and (self.is_unpaid or is_settling)
        replay.is_broken, replay.is_held_up = True, self.is_unpaid or is_settling
        return Release(self._release, functools.partial(self._one_by_one, key), True)

    def _needs_the_rooms(self, forward: ForwardPass, found: list[Any], results: list[Any]) -> bool:
        """Tell whether to hand a spent chain over, so that the forward pass which begins here can have its rooms."""
        is_large = sum([record.room.held for record in forward.records]) > LARGE_CHAIN
        return is_large and self._begins_a_pass(found, results)

    def _begins_a_pass(self, found: list[Any], results: list[Any]) -> bool:
        with tensors.subclasses_disabled():
            return not has_history(filter(torch.is_tensor, self._keys.given_in(found, results)))

    def _place(self, key: object) -> object:
        return key, len(current.replay.forward.records)

    def family(self) -> list[Segment]:
        records = [graph.record for graph in self.graphs.values()]
        routes = (route for record in records for layout in record.layouts.values() for route in layout.routes)
        return [self, *(variant.segment for route in routes for variant in route.variants)]

    def _may_copy_back(self) -> bool:
        return False  # a backward pass would read the buffer, and miss later writes

    def _awaits_other_graphs(self, given: Sequence[torch.Tensor]) -> bool:
        return False

    def _is_due(self, key: object, variant: object, given: Sequence[torch.Tensor], addresses: Addresses) -> bool:
        records = (replay := current.replay).forward.records
        is_due = super()._is_due(key, variant, given, addresses) and not any(each.is_dropped for each in records)
        made = (tensor for tensor, at in zip(given, self.facts.tensors, strict=True) if type(at) is FromStatement)
        replay.is_broken |= is_due and has_history(
            tensor for tensor in made if id(tensor) not in replay.forward.origins
        )
        if is_due and replay.is_broken and self._records:  # autograd lets no proxy be changed in place
            written = (given[at] for at in self.facts.written if id(given[at]) not in replay.forward.origins)
            is_due = not has_history(written)
        return is_due and (not replay.is_broken or self._may_follow_a_break(bool(records)))

    def _may_follow_a_break(self, continues_a_chain: bool) -> bool:
        """The backward pass will not be in a graph, so a new chain needs a node, and must be long enough to pay."""
        is_worth_it = continues_a_chain or self.facts.size >= _FEWEST_FOR_A_NODE
        return is_worth_it and not self.facts.differentiates and not current.replay.is_incomplete

    def _room_for_a_graph(self) -> Room:
        """A context cannot be moved out of the way of another graph, so then none shares its memory."""
        ledger = self._ledger
        return Room(ledger) if ledger.has_contexts else room_for(ledger, len(current.replay.forward.records))

    def _variant(self, key: object, given: Sequence[torch.Tensor]) -> object:
        """Tell which graph is meant. Each continues one particular chain."""
        if (replay := current.replay).is_broken and self.facts.differentiates:
            return None
        forward = replay.forward
        graph: Any = self.graphs.get(variant := (key, *forward.records[-1:], sources_of(given, forward)))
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
        if any(map(_is_odd, given)) or not self._casts_as_eager(given, forward):
            return None
        if forward.records and torch._C._autograd._get_sequence_nr() < forward.records[-1].last_node:
            for record in forward.records:  # another thread has captured them, so its nodes would seem the later ones
                record.is_dropped = True
            raise NoGraph("an earlier graph was captured in another thread")
        return AutogradGraph(self._run, self.facts, given, moving, self._issuing)

    def _capture(self, key: object, variant: object, given: list[torch.Tensor], values: Values) -> bool:
        try:
            is_captured = super()._capture(key, variant, given, values)
        except ForeignInputs as foreign:
            if not self._placement.give_buffers(foreign.inputs):
                self._give_up(None)
            return False
        if is_captured:
            self.graphs[variant].record.make_again = self._alone
        return is_captured
