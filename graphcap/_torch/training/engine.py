"""Runs a record's nodes as torch's engine would, in its order and with its sums.

That engine frees the nodes, works in a thread of its own, and gives only the total for each leaf. A graph needs none of
the first two, and a caller whose own pass adds to the same leaves needs each term to get eager's bits.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._torch.training.nodes import Edge, Node, NoGraph, Record, layout_at, unpacked

T = TypeVar("T")
Gradient = torch.Tensor | None


def behind(roots: Iterable[Edge], records: Sequence[Record], stops: Container[Edge] = ()) -> list[Node]:
    """The nodes that these edges lead to, latest first. ``records`` are in the order of their launches."""
    found = list(dict.fromkeys(node for node, _ in roots if node.function is not None))
    seen = set(found)
    for node in found:
        for edge in node.edges:
            if edge is not None and edge[0].function is not None and edge[0] not in seen and edge not in stops:
                seen.add(edge[0])
                found.append(edge[0])
    return in_order(found, records)


def in_order(nodes: Iterable[Node], records: Sequence[Record]) -> list[Node]:
    places = {record: at for at, record in enumerate(records)}
    return sorted(nodes, key=lambda node: (places[node.record], node.function._sequence_nr()), reverse=True)


def leading_to(wanted: Container[Edge], nodes: Sequence[Node]) -> list[Node]:
    needed: set[Node] = set()
    for node in reversed(nodes):
        if any(edge is not None and (edge in wanted or edge[0] in needed) for edge in node.edges):
            needed.add(node)
    return [node for node in nodes if node in needed]


def differentiate(
    nodes: Sequence[Node], seeds: Iterable[tuple[Edge, Gradient]]
) -> Iterator[tuple[Any, Edge, Gradient]]:
    """Each term as it is sent along an edge, after its sender: a node with the edge's number, or None for a seed."""
    inside, sums = set(nodes), dict[Edge, torch.Tensor]()

    def send(edge: Edge, term: Gradient) -> Gradient:
        term = None if term is None else _fitted(term, layout_at(edge))
        if term is not None and edge[0] in inside:
            sums[edge] = sums[edge] + term if edge in sums else term
        return term

    for edge, seed in seeds:
        yield None, edge, send(edge, seed)
    for node in nodes:
        terms = _call(node, [sums.pop((node, at), None) for at in range(len(node.function._input_metadata))])
        for at, target in enumerate(node.edges):
            if target is not None:
                yield (node, at), target, send(target, terms[at])
        del terms


def outside_of_tasks(work: Callable[[], T]) -> T:
    """During a backward pass, a node makes only the terms which that pass wants. So do this in one that wants all."""
    done, is_recorded, native = list[T](), torch.is_grad_enabled(), cast(Any, torch._C)
    native._vmapmode_increment_nesting()
    batched = range(native._vmapmode_decrement_nesting())  # torch starts no such pass while gradients are batched

    def nested(enter: Callable[[], object], leave: Callable[[], object]) -> Undoing:
        for _ in batched:
            enter()
        return Undoing(*[leave] * len(batched))

    def hook(_: torch.Tensor) -> None:
        scope = nested(native._vmapmode_increment_nesting, native._vmapmode_decrement_nesting)
        with scope, torch.set_grad_enabled(is_recorded):
            done.append(work())

    with native._DisableFuncTorch():
        leaf, seed = torch.empty(0, device="cpu", requires_grad=True), torch.empty(0, device="cpu")
    leaf.register_hook(hook)  # type: ignore[no-untyped-call]
    scope = nested(native._vmapmode_decrement_nesting, native._vmapmode_increment_nesting)
    with scope, torch.autograd.set_multithreading_enabled(False):
        run = torch.autograd.graph._engine_run_backward
        run((leaf,), (seed,), True, False, (), allow_unreachable=True, accumulate_grad=True)
    return done.pop()


def _call(node: Node, gradients: list[Gradient]) -> Sequence[Gradient]:
    unpacked.saved = node.saved = []
    try:
        if node.is_python:
            return _call_python(node, gradients)
        terms = node.function(*gradients)
        return terms if type(terms) is tuple else (terms,)
    finally:
        unpacked.saved = []


def _call_python(node: Node, gradients: list[Gradient]) -> list[Gradient]:
    """It gives a term for each argument of its ``forward``, but has an edge only for each tensor."""
    context, fills = node.function, node.record.fills.get(node.function, ())
    for at in (at for at, gradient in enumerate(gradients) if gradient is None):
        if len(fills) != len(gradients):
            raise NoGraph("it is not known what a function takes for a missing gradient")
        if fills[at] is not None:
            shape, _, dtype, device = fills[at]
            gradients[at] = torch.zeros(shape, dtype=dtype, device=device)
    terms = context.apply(*gradients)
    needed = itertools.compress(terms if type(terms) is tuple else (terms,), context.needs_input_grad)
    return [None if edge is None else next(needed) for edge in node.edges]


def _fitted(term: torch.Tensor, layout: Any) -> torch.Tensor:
    """Undo broadcasting and type promotion."""
    if list(term.shape) != list(layout.shape):
        term = term.sum_to_size(layout.shape)
    return term if term.dtype is layout.dtype else term.to(layout.dtype)
