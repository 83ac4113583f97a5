"""Gives the caller copies of a graph's differentiable results, behind autograd nodes that launch graphs in turn."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._torch import results, tensors
from graphcap._torch.autograd import OwnFunction
from graphcap._torch.remaking import set_versions
from graphcap._torch.training.engine import Gradient
from graphcap._torch.training.nodes import Edge, Record, proxy_for, unpacked
from graphcap._torch.training.passes import Lease, Open, Pass, Passes, current
from graphcap._torch.training.pieces import Layout, Piece, PieceBackward
from graphcap._torch.training.views import View
from graphcap._warp import blocks

_MOST_LAYOUTS = 16


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Around a replay. However it ends, no ``grad`` is left in a graph's memory."""
    outer = current.open
    with Undoing(lambda: setattr(current, "open", outer), lambda: current.open is outer or copies_of(())):
        current.open = Open()
        yield


def is_needed(values: Sequence[Any], records: bool) -> bool:
    """Whether all must be handed over before autograd is given these values, and perhaps ``records`` more nodes."""
    state = current.open
    owners = {edge[0].record for value in values if (edge := state.edge_of(value)) is not None}
    owners.update(record for record, each in state.passes.items() if records and record.nodes and not each.spent)
    for record in owners:
        record.breaks += 1
    state.is_broken |= bool(owners)
    with tensors.subclasses_disabled():
        has_gradients = not _storages_of(values).isdisjoint(results.storage_of(item) for _, item in state.leaves)
    return bool(owners or (records and state.passes)) or has_gradients


def copies_of(values: Sequence[Any]) -> dict[int, Any]:
    """As ``results.copies_of``. The values are all that is left of the graphs that have been launched."""
    state = current.open
    if not state.passes and not state.leaves:
        return results.copies_of(values)
    with tensors.subclasses_disabled():
        outputs = {edge: value for value in values if (edge := state.edge_of(value)) is not None}
        differentiable = set(map(id, outputs.values()))
        layout = _layout_for(outputs, state.passes)
        bare = {edge: tensor.detach() for edge, tensor in layout.plain.items()} if layout else {}
        values = [*bare.values(), *[item for item in values if id(item) not in differentiable]]
        saved = _saved_among(values, state.passes) if layout else []
        copies = _with_gradients([*values, *[tensor for *_, tensor in saved]], state)
        passes, state.passes, state.leaves = state.passes, {}, []
        if layout is not None:
            fresh = [(copies[id(tensor)], tensor._version) for tensor in bare.values() if id(tensor) in copies]
            set_versions(tuple([copy for copy, _ in fresh]), tuple([version for _, version in fresh]))
            for record, place, tensor in saved:
                passes[record].mirror(place, copies.pop(id(tensor)))
            data = {edge: copies.pop(id(tensor), tensor) for edge, tensor in bare.items()}
            made = _connect(layout, data, Lease(passes, None), {})
            copies |= {id(tensor): made[edge] for edge, tensor in outputs.items()}
    return copies


def _saved_among(values: Sequence[Any], passes: Passes) -> list[tuple[Record, int, torch.Tensor]]:
    """The saved tensors that the caller is about to get copies of, with their places."""
    storages = [storage for storage in _storages_of(values) if storage in results.owned]
    places = ((record, place) for record in passes for at in storages for place in record.places_in.get(at, ()))
    return [(record, place, record.own_saved[place]) for record, place in places]


def _with_gradients(values: Sequence[Any], state: Open) -> dict[int, Any]:
    """Copies of the values. The leaves get copies of their gradients, which those may be views of."""
    leaves = [leaf for leaf, gradient in state.leaves if leaf.grad is gradient]
    gradients = [gradient for leaf, gradient in state.leaves if leaf.grad is gradient]
    if not gradients:
        return results.copies_of(values)
    is_real = not any(gradient.is_complex() for gradient in gradients)
    if is_real and _storages_of(values).isdisjoint(map(results.storage_of, gradients)):
        copies, fresh = results.copies_of(values), list(torch._foreach_mul(gradients, 1))  # one call makes them all
    else:
        copies = results.copies_of([*values, *gradients])
        fresh = [copies[id(gradient)] for gradient in gradients]
    set_versions(tuple(fresh), tuple([gradient._version for gradient in gradients]))
    for leaf, copy in zip(leaves, fresh, strict=True):
        leaf.grad = copy
    return copies


def _storages_of(values: Sequence[Any]) -> set[int]:
    held = (blocks.tensor_under(value) if type(value) is wp.array else value for value in values)
    return {results.storage_of(item) for item in held if isinstance(item, torch.Tensor) and torch._C._has_storage(item)}


def _layout_for(outputs: Mapping[Edge, torch.Tensor], passes: Passes) -> Layout | None:
    if not outputs:
        return None
    layouts, key = next(reversed(list(passes))).layouts, (*outputs, *passes)
    if key not in layouts:
        if len(layouts) >= _MOST_LAYOUTS:
            del layouts[next(iter(layouts))]
        layouts[key] = Layout(outputs, list(passes), ())
    return layouts[key]  # type: ignore[no-any-return]


def _connect(
    layout: Layout, data: Mapping[Edge, torch.Tensor], lease: Lease, known: Mapping[Edge, torch.Tensor]
) -> dict[Edge, torch.Tensor]:
    """The tensor of the caller's for each output. ``data``: the values of those that pieces give."""
    made, passes = dict(known), lease.passes

    def tensor_at(edge: Edge) -> torch.Tensor:
        node = edge[0]
        return passes[node.record].given[node.number] if node.function is None else made[edge]

    def note(edge: Edge, tensor: torch.Tensor) -> None:
        made[edge] = results.like(layout.outputs[edge], tensor) if edge in layout.outputs else tensor

    data = {**data, **{view.edge: view.of(tensor_at(view.parent).detach()) for view in layout.borrowed}}
    with torch._C._InferenceMode(False):  # which turns gradients on
        for step in layout.steps:
            if isinstance(step, View):
                note(step.edge, step.of(tensor_at(step.parent)))
                continue
            values = [data[edge].detach() if edge in data else step.placeholder(edge) for edge in step.outputs]
            outputs = _named(step.name).apply((step, lease, values), *map(tensor_at, step.leaving.values()))
            for edge, tensor in zip(step.outputs, outputs, strict=True):
                note(edge, tensor)
    lease.outputs = {edge: (weakref.ref(tensor), tensor._version) for edge, tensor in made.items()}
    lease.review()
    return made


class Replayed(OwnFunction):
    @staticmethod
    def forward(context: Any, about: tuple[Piece, Lease, list[torch.Tensor]], *_: torch.Tensor) -> Any:
        context.piece, context.lease, values = about
        context.lease.readers.append((weakref.ref(context), context.piece.saving))
        context.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(context: Any, *gradients: Gradient) -> Any:
        lease, seeds = context.lease, [gradient for gradient in gradients if gradient is not None]
        seeded = tuple([gradient is not None for gradient in gradients])
        backward = context.piece.backward_for(seeded, tuple([_is_wanted(node) for node, _ in context.next_functions]))
        is_known = backward.has_run
        _check(backward, lease)
        with tensors.subclasses_disabled():
            terms = _terms_of(backward, seeds, lease)
        if not is_known:
            _check(backward, lease)
        if not lease.is_kept and not torch._C._autograd._get_current_graph_task_keep_graph():
            backward.use.spend(lease.passes)
            lease.review()
        return None, *terms


def _terms_of(backward: PieceBackward, seeds: list[torch.Tensor], lease: Lease) -> list[Gradient]:
    if backward.has_run:
        backward.use.refresh(lease.passes)
    else:  # what its nodes read shows only as they run
        for each in lease.passes.values():
            each.refresh_all()
    replaced = {saved: now for record, each in lease.passes.items() for saved, now in each.replaced(record).items()}
    if not replaced and not torch.is_grad_enabled() and _may_launch(seeds):
        return backward.launch(seeds)
    with Undoing(unpacked.replaced.clear):
        unpacked.replaced.update(replaced)
        return _differentiably(backward, seeds, lease) if torch.is_grad_enabled() else backward.terms(seeds)


@functools.cache
def _named(name: str) -> Any:
    """A tensor's text shows the class of its node."""
    function: Any = type(name, (Replayed,), {})
    function._backward_cls.__name__ = name
    return function


def _is_wanted(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that ``autograd.grad`` asks for
        return True


def _check(backward: PieceBackward, lease: Lease) -> None:
    if (objection := backward.use.objection(lease.passes)) is not None:
        raise RuntimeError(objection)


def _may_launch(seeds: Sequence[torch.Tensor]) -> bool:
    """Not if anything wants to see each op."""
    is_watched = torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled()
    is_ordinary = bool(seeds) and all(map(tensors.is_ordinary, seeds))
    return is_ordinary and not is_watched and not (seeds[0].is_cuda and torch.cuda.is_current_stream_capturing())


def _differentiably(backward: PieceBackward, seeds: Sequence[torch.Tensor], lease: Lease) -> list[Gradient]:
    """For ``create_graph=True``. The terms are a record's results in turn, though no graph has made them."""
    lease.is_kept = True
    proxies = list(map(proxy_for, seeds))
    record = Record(proxies, range(len(proxies)), list(lease.passes))
    with record.saving():
        terms = backward.terms(proxies)
    given = {id(proxy): seed for proxy, seed in zip(proxies, seeds, strict=True)}
    own = [term for term in terms if term is not None and id(term) not in given]
    record.conclude(own)
    if outputs := {edge: term for term in own if (edge := record.made[id(term)]) is not None}:
        passes = {**lease.passes, record: Pass(record, seeds, lease.passes)}
        held = ((edge, ref(), version) for edge, (ref, version) in lease.outputs.items())
        known = {edge: tensor for edge, tensor, version in held if tensor is not None and tensor._version == version}
        layout = Layout(outputs, list(passes), known)
        data = {edge: tensor.detach() for edge, tensor in layout.plain.items()}
        made = _connect(layout, data, Lease(passes, lease), known)
        given |= {id(term): made[edge] for edge, term in outputs.items()}
    return list(map(given.get, map(id, terms), terms))
