"""Defines graphcap's own autograd node, which goes behind results whose backward pass is not in their graph.

The node stands for a route of captured nodes, which torch's engine runs in a backward pass of their own. It has an
edge for each term that they send out. So the outer pass adds the terms in eager's order.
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
from graphcap._torch.autograd import OwnFunction, has_own_hooks, hooks_after, is_of_a_leaf, refuses_writes
from graphcap._torch.rooms import Room
from graphcap._torch.segments import Segment
from graphcap._torch.tensors import set_versions
from graphcap._torch.training.leases import Lease
from graphcap._torch.training.passes import MODIFIED, SPENT, places_of
from graphcap._torch.training.records import SavedItem, mask_of, reading
from graphcap._torch.training.routes import Edge, Gradient, Route, edge_of, key_of
from graphcap.errors import VerificationError

_MOST_VARIANTS = 8

Work = Callable[[Sequence[Gradient]], list[Gradient]]
"""Runs a route's nodes from a seed for each of its outputs, and returns its terms."""


class _LentWork:
    """Gives a segment the work of the running backward pass. A method of the segment's owner would make a cycle."""

    work: Work | None = None

    def __call__(self, seeds: list[Any], terms: list[Any], _: object = None) -> None:
        assert self.work is not None
        terms[:] = self.work(seeds)


class _Variant:
    """Holds the graph of a route's backward pass between some of its outputs and ends, under one set of settings."""

    def __init__(self, route: Route, key: Sequence[Any], seeds: Sequence[Gradient], room: Room) -> None:
        self.key, self.read = key, -1
        """``read`` masks the saved items that the pass reads. It is -1 until the pass has first run."""
        self._lent = _LentWork()
        given, size = [FromGuard(at) for at, seed in enumerate(seeds) if seed is not None], 2 * len(route.nodes)
        facts = RunFacts(range(len(route.ends)), size, given, varying=range(len(given)), price=size * CALL)
        self.segment = Segment(self._lent, facts, room.ledger, room.for_backward())

    def launch(self, seeds: Sequence[Gradient], work: Work, count: int, verifies: bool) -> list[Gradient]:
        terms: list[Any] = [None] * count
        faults: list[Cause] = []
        with Undoing(lambda: setattr(self._lent, "work", None)):
            self._lent.work = work
            self.segment(list(seeds), terms, faults if verifies else None)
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
    def forward(context: Any, about: tuple[Route, Lease, Sequence[torch.Tensor], bool], *inputs: torch.Tensor) -> Any:
        context.route, context.lease, values, context.is_live = about
        context.lease.readers.append((weakref.ref(context), context.route.saved))
        context.set_materialize_grads(False)
        context.has_edges = context.is_live or _may_be_passed(context.route, context.lease)
        if context.has_edges:  # a second derivative needs edges to them
            context.save_for_backward(*inputs, *values)
        return tuple(values)

    @staticmethod
    def backward(context: Any, *seeds: Gradient) -> Any:
        route, lease = context.route, context.lease
        with tensors.subclasses_disabled(), Undoing() as block:
            terms, read = list[Gradient]([None] * len(route.ends)), route.saved * (len(lease.readers) == 1)
            if any(seed is not None for seed in seeds):
                lease.caller.looks_inside |= context.is_live and looks_inside(lease.leaves, hooks_after(context))
                lease.moved_in(block)
                terms, read = _terms_of(context, seeds)
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                lease.free(read)
        return None, *terms


def _may_be_passed(route: Route, lease: Lease) -> bool:
    """Return True if a backward pass might get through a spent route, as ``autograd.grad`` can stop at a result."""
    return bool(route.saved & ~lease.forward.freed) or route.ends_at_a_result


def _terms_of(context: Any, seeds: Sequence[Gradient]) -> tuple[list[Gradient], int]:
    """Return the terms that a node sends, and the mask of the saved items that were read for them."""
    route, lease, wanted = context.route, context.lease, _wanted(context)
    forward, read = lease.forward, list[SavedItem]()
    last, creates_graph = forward.records[-1], torch.is_grad_enabled()

    def one_by_one(seeds: Sequence[Gradient]) -> list[Gradient]:
        terms: list[Gradient] = [None] * len(route.ends)
        try:
            with capture_streams(), reading(lease.reader(read, route.nodes)), last.room.capturer.lending_stream():
                route.run(seeds, wanted, terms, creates_graph)
        except RuntimeError as error:
            if str(error).startswith((SPENT, MODIFIED)) and torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]
                _accumulate_what_is_complete(context, terms)
            raise
        return terms

    forward.refresh(places_of(forward.items(route.saved & ~forward.freed)))
    if creates_graph:
        return _differentiably(context, seeds, one_by_one), 0
    if not context.is_live or lease.is_kept or not _may_launch(seeds) or forward.replaced(route.saved):
        last.breaks += context.is_live
        return one_by_one(seeds), mask_of(read)
    key = wanted, [seed is None for seed in seeds], modes.state()
    if (variant := next((other for other in route.variants if other.key == key), None)) is None:
        route.variants[:] = [*route.variants[1 - _MOST_VARIANTS :], variant := _Variant(route, key, seeds, last.room)]
    if variant.read < 0 or lease.objection(variant.read) is not None:
        terms = one_by_one(seeds)
        variant.read = mask_of(read)
        return terms, variant.read
    last.breaks += variant.segment.refusal is not None and variant.segment.is_futile
    return variant.launch(seeds, one_by_one, len(route.ends), lease.verifies), variant.read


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


def _may_launch(seeds: Sequence[Gradient]) -> bool:
    """Return False if no graph can take these seeds, or if anything wants to see each op."""
    is_watched = torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled() or casts.is_on()
    given = [seed for seed in seeds if seed is not None]
    is_capturing = given[0].is_cuda and torch.cuda.is_current_stream_capturing()
    return all(map(tensors.is_ordinary, given)) and not is_watched and not is_capturing


def _accumulate_what_is_complete(context: Any, terms: Sequence[Gradient]) -> None:
    """When eager's backward pass raises, the leaves that have had all their terms by then have their gradients."""
    nodes = [node for node, _ in context.next_functions]
    lacking = {node for node, term in zip(nodes, terms, strict=True) if term is None}
    complete = ((node, term) for node, term in zip(nodes, terms, strict=True) if node not in lacking)
    pairs = [(node.variable, term) for node, term in complete if is_of_a_leaf(node)]
    if pairs:
        torch.autograd.backward([leaf for leaf, _ in pairs], [term for _, term in pairs])


def _differentiably(context: Any, seeds: Sequence[Gradient], one_by_one: Work) -> list[Gradient]:
    """Return the terms under ``create_graph=True``. Each gets a node, and the stage launches no more graphs."""
    route, lease = context.route, context.lease
    if not context.has_edges:
        raise RuntimeError(SPENT)
    lease.is_kept = True
    real = dict(zip((*route.keys, *route.outputs), context.saved_tensors, strict=True))
    proxies = [seed.detach().requires_grad_() if seed is not None and seed.requires_grad else seed for seed in seeds]
    real |= {id(proxy): seed for proxy, seed in zip(proxies, seeds, strict=True) if proxy is not seed}
    terms, ends = one_by_one(proxies), set(real)
    for at, term in enumerate(terms):
        if term is not None and term.requires_grad:
            if term.grad_fn is not None:
                own = Route([edge := edge_of(term)], ends.__contains__, route.saved)
                attach(own, lease, {edge: (term, term.detach())}, real, True)
            terms[at] = real[key_of(term)]
    return terms


def attach(
    route: Route,
    lease: Lease,
    shown: Mapping[Edge, tuple[torch.Tensor, torch.Tensor]],
    real: dict[Hashable, torch.Tensor],
    is_live: bool,
) -> None:
    """Make a node for a route. ``real`` has the caller's tensors for its ends, and gets those for its outputs.

    ``shown`` has the captured tensor and the value of each output that is a result. The others only pass gradients
    on. ``is_live`` says that nothing behind the outputs has been freed or overwritten.
    """
    values = [shown[edge][1] if edge in shown else _placeholder_at(edge, lease) for edge in route.outputs]
    function = _named(type(route.outputs[0][0]).__name__)
    with _EDGES_ONLY:
        outputs = function.apply((route, lease, values, is_live), *map(real.__getitem__, route.keys))
    for edge, output in zip(route.outputs, outputs, strict=True):
        real[edge] = _like(shown[edge][0], output) if edge in shown else output


def _placeholder_at(edge: Edge, lease: Lease) -> torch.Tensor:
    facts = edge[0]._input_metadata[edge[1]]
    return _placeholder((facts.shape, facts.dtype, lease.forward.records[-1].room.capturer.device)).detach()


def _like(model: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    if refuses_writes(model):
        output = torch.ops.aten.alias.default(output)
        torch._C._autograd._set_creation_meta(output, torch._C._autograd._get_creation_meta(model))
    return results.like(model, output)


@functools.cache
def _named(name: str) -> Any:
    """Return a subclass of the node under this name, as a printed tensor shows the class of its node."""
    function: Any = type(name, (_Node,), {})
    function._backward_cls.__name__ = name
    return function
