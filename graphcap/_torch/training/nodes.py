"""Defines graphcap's own autograd node, which goes behind a result whose backward pass is left to the caller.

The node stands for the captured nodes between that result and the stage's inputs, which torch's engine runs in a
backward pass of their own. It has an edge for each *term*, or contribution to a gradient, that they send out. So the
caller's pass adds the terms in eager's order.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.exclusive import capture_streams
from graphcap._ir.causes import Cause
from graphcap._ir.prices import CALL
from graphcap._ir.runs import FromGuard, RunFacts
from graphcap._torch import casts, modes, results, tensors
from graphcap._torch.autograd import OwnFunction, has_own_hooks, hooks_after, is_of_a_leaf, nodes_behind
from graphcap._torch.rooms import Room
from graphcap._torch.segments import Segment
from graphcap._torch.tensors import set_versions
from graphcap._torch.training.leases import Lease
from graphcap._torch.training.passes import MODIFIED, SPENT, places_of
from graphcap._torch.training.records import SavedItem, mask_of, reading
from graphcap.errors import VerificationError

Gradient = torch.Tensor | None
_MOST_VARIANTS = 8
_DEFAULT_VIEW = torch._C._autograd.CreationMeta.DEFAULT


def _end_of(tensor: torch.Tensor) -> Hashable:
    """Return what all the edges that lead to this tensor have in common."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class Route:
    """A route is the captured nodes from one output back to the first tensors that the caller has too."""

    def __init__(self, output: torch.Tensor, ends: Sequence[torch.Tensor], saved: int) -> None:
        """The route stops at any of the captured tensors in ``ends``. ``saved`` masks what its nodes may read."""
        self.output, self.saved = output, saved
        self.ends: list[torch.Tensor] = []
        """Each term goes to one of these tensors."""
        self._senders: dict[Any, list[tuple[int, torch.Tensor]]] = {}
        """This maps a node to those of its edges that leave the route, each with its end."""
        known = {_end_of(end): end for end in ends}

        def end_at(node: Any, number: int) -> torch.Tensor | None:
            return known.get(id(node.variable) if is_of_a_leaf(node) else (node, number))

        nodes = nodes_behind([output.grad_fn], lambda node, number: end_at(node, number) is not None)
        for node in nodes:
            for at, edge in enumerate(node.next_functions):
                if (end := end_at(*edge)) is not None:
                    self.ends.append(end)
                    self._senders.setdefault(node, []).append((at, end))
        self.size = len(nodes)
        self.variants: list[_Variant] = []

    def run(self, seed: torch.Tensor, wanted: Sequence[bool], terms: list[Gradient], creates_graph: bool) -> None:
        """Run the nodes and fill in ``terms``. An end's slots are filled in the order in which its terms are sent."""
        places: dict[int, list[int]] = {}
        for at in reversed(range(len(self.ends))):
            if wanted[at]:
                places.setdefault(id(self.ends[at]), []).append(at)

        def take(sent: list[tuple[int, torch.Tensor]], made: Sequence[Gradient], _: object) -> tuple[Gradient, ...]:
            rest = list(made)
            for at, end in sent:
                if places.get(id(end)):
                    terms[places[id(end)].pop()] = made[at]
                rest[at] = None
            return tuple(rest)

        inputs = list({id(end): end for end in self.ends if id(end) in places}.values())
        with Undoing() as block:
            for node, sent in self._senders.items():
                block.undos.append(node.register_hook(functools.partial(take, sent)).remove)
            if inputs:
                torch.autograd.grad(self.output, inputs, seed, True, creates_graph, allow_unused=True)


class _Variant:
    """Holds the graph of a route's backward pass towards some of its ends, under one set of torch's settings."""

    def __init__(self, route: Route, key: Sequence[Any], room: Room) -> None:
        self.key, self.read = key, -1
        """``read`` masks the saved items that the pass reads. It is -1 until the pass has first run."""
        self._work: Callable[[torch.Tensor], list[Gradient]] | None = None
        facts = RunFacts(
            range(len(route.ends)), 2 * route.size, [FromGuard(0)], varying=[0], price=2 * route.size * CALL
        )
        self.segment = Segment(self._run, facts, room.ledger, room.for_backward())

    def _run(self, seeds: list[Any], terms: list[Any], _: object = None) -> None:
        assert self._work is not None
        terms[:] = self._work(seeds[0])

    def launch(
        self, seed: torch.Tensor, work: Callable[[torch.Tensor], list[Gradient]], count: int, verifies: bool
    ) -> list[Gradient]:
        terms: list[Any] = [None] * count
        faults: list[Cause] = []
        with Undoing(lambda: setattr(self, "_work", None)):
            self._work = work
            self.segment([seed], terms, faults if verifies else None)
        if faults:
            raise VerificationError(
                "a stage differs from eager execution: the graph of its backward pass gives other gradients."
            )
        copies = results.copies_of(terms)
        set_versions(tuple(copies.values()), (0,) * len(copies))
        return list(map(copies.get, map(id, terms), terms))


def looks_inside(leaves: Sequence[torch.Tensor], node_hooks: Sized) -> bool:
    """Return True if the running backward pass could tell graphcap's one node from the nodes that it stands for."""
    return torch.is_grad_enabled() or len(node_hooks) > 0 or any(map(has_own_hooks, leaves))


def _placeholder(facts: tuple[torch.Size, torch.dtype, torch.device]) -> torch.Tensor:
    return torch.empty((), dtype=facts[1], device=facts[2]).expand(facts[0])


_EDGES_ONLY = torch.autograd.graph.saved_tensors_hooks(operator.attrgetter("shape", "dtype", "device"), _placeholder)
"""A tensor saved under these hooks keeps its place in autograd's graph, but neither its memory nor its version."""


class _Node(OwnFunction):
    @staticmethod
    def forward(context: Any, about: tuple[Route, Lease, torch.Tensor, bool], *inputs: torch.Tensor) -> torch.Tensor:
        context.route, context.lease, value, context.is_live = about
        context.lease.readers.append((weakref.ref(context), context.route.saved))
        context.set_materialize_grads(False)
        if context.is_live:  # a second derivative needs edges to them
            context.save_for_backward(*inputs, value)
        return value

    @staticmethod
    def backward(context: Any, seed: Gradient) -> Any:
        route, lease = context.route, context.lease
        with tensors.subclasses_disabled(), Undoing() as block:
            terms, read = list[Gradient]([None] * len(route.ends)), route.saved
            if seed is not None:
                lease.caller.looks_inside |= context.is_live and looks_inside(lease.leaves, hooks_after(context))
                lease.moved_in(block)
                terms, read = _terms_of(context, seed)
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                lease.free(read)
        return None, *terms


def _terms_of(context: Any, seed: torch.Tensor) -> tuple[list[Gradient], int]:
    """Return the terms that a node sends, and the mask of the saved items that were read for them."""
    route, lease, wanted = context.route, context.lease, _wanted(context)
    forward, read = lease.forward, list[SavedItem]()
    last, creates_graph = forward.records[-1], torch.is_grad_enabled()

    def one_by_one(seed: torch.Tensor) -> list[Gradient]:
        terms: list[Gradient] = [None] * len(route.ends)
        try:
            with capture_streams(), reading(lease.reader(read)), last.room.capturer.lending_stream():
                route.run(seed, wanted, terms, creates_graph)
        except RuntimeError as error:
            if str(error).startswith((SPENT, MODIFIED)) and torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
                _accumulate_what_is_complete(context, terms)
            raise
        return terms

    forward.refresh(places_of(forward.items(route.saved & ~forward.freed)))
    if creates_graph:
        return _differentiably(context, seed, one_by_one), 0
    if not context.is_live or lease.is_kept or not _may_launch(seed) or forward.replaced(route.saved):
        last.breaks += context.is_live
        return one_by_one(seed), mask_of(read)
    key = wanted, modes.state()
    if (variant := next((other for other in route.variants if other.key == key), None)) is None:
        route.variants[:] = [*route.variants[1 - _MOST_VARIANTS :], variant := _Variant(route, key, last.room)]
    if variant.read < 0 or lease.objection(variant.read) is not None:
        terms = one_by_one(seed)
        variant.read = mask_of(read)
        return terms, variant.read
    last.breaks += variant.segment.refusal is not None and variant.segment.is_futile
    return variant.launch(seed, one_by_one, len(route.ends), lease.verifies), variant.read


def _wanted(context: Any) -> list[bool]:
    """Return for each of a node's edges whether the running backward pass goes along it."""
    if torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]  # so it has no list of inputs
        return list(context.needs_input_grad[1:])
    return [_will_run(node) for node, _ in context.next_functions]


def _will_run(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that ``autograd.grad`` asks for
        return True


def _may_launch(seed: torch.Tensor) -> bool:
    """Return False if no graph can take this seed, or if anything wants to see each op."""
    is_watched = torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled() or casts.is_on()
    is_capturing = seed.is_cuda and torch.cuda.is_current_stream_capturing()
    return tensors.is_ordinary(seed) and not is_watched and not is_capturing


def _accumulate_what_is_complete(context: Any, terms: Sequence[Gradient]) -> None:
    """When eager's backward pass raises, the leaves that have had all their terms by then have their gradients."""
    nodes = [node for node, _ in context.next_functions]
    lacking = {node for node, term in zip(nodes, terms, strict=True) if term is None}
    complete = ((node, term) for node, term in zip(nodes, terms, strict=True) if node not in lacking)
    pairs = [(node.variable, term) for node, term in complete if is_of_a_leaf(node)]
    if pairs:
        torch.autograd.backward([leaf for leaf, _ in pairs], [term for _, term in pairs])


def _differentiably(
    context: Any, seed: torch.Tensor, one_by_one: Callable[[torch.Tensor], list[Gradient]]
) -> list[Gradient]:
    """Return the terms under ``create_graph=True``. Each gets a node, and the stage launches no more graphs."""
    route, lease = context.route, context.lease
    if not context.is_live:
        raise RuntimeError(SPENT)
    lease.is_kept = True
    *inputs, output = context.saved_tensors
    seed_proxy = seed.detach().requires_grad_() if seed.requires_grad else seed
    ends = [*route.ends, route.output, seed_proxy]
    real = dict(zip(map(id, ends), (*inputs, output, seed), strict=True))
    terms = one_by_one(seed_proxy)
    for at, term in enumerate(terms):
        if term is seed_proxy and seed.requires_grad:
            terms[at] = seed
        elif term is not None and term.requires_grad:
            terms[at] = attach(Route(term, ends, route.saved), lease, term.detach(), real, True)
    return terms


def attach(
    route: Route, lease: Lease, value: torch.Tensor, real: Mapping[int, torch.Tensor], is_live: bool
) -> torch.Tensor:
    """Return the caller's tensor for a route's output, with a node behind it.

    ``real`` maps the id of each of the route's ends to the caller's tensor. ``is_live`` says that nothing behind the
    output has been freed or overwritten.
    """
    model, inputs = route.output, [real[id(end)] for end in route.ends]
    with _EDGES_ONLY:
        output: torch.Tensor = _named(type(model.grad_fn).__name__).apply((route, lease, value, is_live), *inputs)
    if model._is_view() and (kind := torch._C._autograd._get_creation_meta(model)) != _DEFAULT_VIEW:
        output = torch.ops.aten.alias.default(output)  # torch refuses to change such a view in place
        torch._C._autograd._set_creation_meta(output, kind)
    return results.like(model, output)


@functools.cache
def _named(name: str) -> Any:
    """Return a subclass of the node under this name, as a printed tensor shows the class of its node."""
    function: Any = type(name, (_Node,), {})
    function._backward_cls.__name__ = name
    return function
