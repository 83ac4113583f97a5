"""Gives the caller, or a call that no graph holds, tensors of its own in place of the graphs' results.

A differentiable result needs autograd nodes too. Most get eager's own, by ``rebuilding``. A node of graphcap's serves
only where that would cost the gain: for a stage's one differentiable result, and for those whose graph is spent.
"""

import contextlib
import functools
import graphlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
import warp as wp

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.causes import Cause
from graphcap._torch import autograd, results, tensors
from graphcap._torch.results import owned, storage_of
from graphcap._torch.tensors import set_versions
from graphcap._torch.training.leases import Lease
from graphcap._torch.training.nodes import Route, attach, looks_inside
from graphcap._torch.training.passes import CallerHistory, ForwardPass, ReplayState, current, places_of
from graphcap._torch.training.rebuilding import rebuild
from graphcap._torch.training.records import AutogradRecord, proxies_of, union
from graphcap._warp import blocks

_MOST_LAYOUTS = 16
_WATCHED_REPLAYS = 8
_FEWEST_STEPS = 3
"""To make fewer calls than this again costs less than a node of graphcap's does."""


@contextlib.contextmanager
def replaying(caller: CallerHistory, faults: list[Cause] | None) -> Iterator[None]:
    """Open the block of a replay. However it ends, no ``grad`` is left in a graph's memory."""
    outer, replay = current.replay, ReplayState(caller, faults)
    with Undoing(lambda: setattr(current, "replay", outer), replay.release, lambda: _hand_over(replay, (), False)):
        current.replay = replay
        caller.replays += 1
        yield


def gradients() -> list[torch.Tensor]:
    """List the graphs' own tensors that the replay has given to leaves as their ``grad``."""
    return [gradient for _, gradient in current.replay.leaves]


def is_needed(values: Sequence[Any], records: bool) -> bool:
    """Return True if results must be handed over before a call takes these values.

    ``records`` says that autograd records the call.
    """
    replay = current.replay
    forward = replay.forward
    is_used = any(id(value) in forward.origins for value in values)
    replay.is_broken |= is_used or (records and forward.awaits_backward and not forward.is_spent)
    with tensors.subclasses_disabled():
        has_gradients = not _storages_of(values).isdisjoint(storage_of(item) for _, item in replay.leaves)
    return is_used or bool(records and forward.records) or has_gradients


def copies_of(values: Sequence[Any], leaves_the_plan: bool = False) -> dict[int, Any]:
    """Return copies as ``results.copies_of`` does. The values are all that is needed of the launched graphs."""
    replay = current.replay
    if replay.is_broken and replay.caller.replays <= _WATCHED_REPLAYS:
        _watch(values, replay.caller)
    return _hand_over(replay, values, leaves_the_plan)


def _watch(values: Sequence[Any], caller: CallerHistory) -> None:
    """Learn from the first calls, which are made one by one, whether the caller looks inside their backward pass."""

    def note(leaves: list[torch.Tensor], node_hooks: Sized, _: object) -> None:
        caller.looks_inside |= looks_inside(leaves, node_hooks)

    origins = current.replay.forward.origins
    with tensors.subclasses_disabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.grad_fn is not None and id(value) not in origins:
                leaves, hooks = autograd.leaves_behind([value]), autograd.hooks_after(value.grad_fn)
                value.grad_fn.register_prehook(functools.partial(note, leaves, hooks))


class Handover:
    """Says, for one set of differentiable results, which get a node of graphcap's and which get eager's own."""

    def __init__(
        self, outputs: Mapping[int, torch.Tensor], forward: ForwardPass, unusable: int, may_attach: bool
    ) -> None:
        origins, contexts = forward.origins, forward.records[-1].contexts
        spent = [key for key in outputs if origins[key].saved & (unusable | contexts)]
        live = [key for key in outputs if key not in spent]
        may_attach = may_attach and len(live) == 1 and _suits_a_node(outputs[live[0]], forward)
        self.live = live if may_attach and (not spent or not outputs[live[0]]._is_view()) else []
        self.steps = union(origins[key].steps for key in live if key not in self.live)
        """This masks the calls that are made again for their nodes."""
        self.broken = [record for record in forward.records if _is_much_of(self.steps, record)]
        """A large share of these records' calls are made again, which counts against their graphs."""
        self.proxies = {at: proxy for at, proxy in proxies_of(forward.records).items() if proxy.requires_grad}
        ends = [*self.proxies.values(), *outputs.values()]
        routes = [Route(outputs[key], ends, origins[key].saved) for key in spent]
        self.reshaped = [outputs[key] for key in self.live if outputs[key]._is_view()]
        """These results are views, so the node goes behind their bases."""
        routes += (Route(_base_of(outputs[key]), ends, origins[key].saved) for key in self.live)
        self.live = [id(_base_of(outputs[key])) for key in self.live]
        self.routes = _ends_first(routes)
        self.saved = union(route.saved for route in routes)
        self.contexts = union(origins[key].saved for key in spent if not origins[key].saved & unusable) & contexts


def _is_much_of(steps: int, record: AutogradRecord) -> bool:
    count = (steps >> record.first_step & (1 << len(record.steps)) - 1).bit_count()
    return count >= _FEWEST_STEPS and 4 * count > len(record.steps)


def _suits_a_node(output: torch.Tensor, forward: ForwardPass) -> bool:
    is_in_an_input = storage_of(output) in map(storage_of, proxies_of(forward.records).values())
    is_long = forward.origins[id(output)].steps.bit_count() >= _FEWEST_STEPS
    return is_long and not is_in_an_input and (not output._is_view() or _is_reshaped(output))


def _base_of(output: torch.Tensor) -> torch.Tensor:
    return output if output._base is None else output._base


def _is_reshaped(view: Any) -> bool:
    """Return True if one call of ``view`` has made a tensor of its base, as ``linear`` does for sequences."""
    node, base = view.grad_fn, view._base
    return type(node).__name__ == "ViewBackward0" and node.next_functions == ((base.grad_fn, base.output_nr),)


def _ends_first(routes: Sequence[Route]) -> list[Route]:
    by_output = {id(route.output): route for route in routes}
    earlier = {route: [by_output[id(end)] for end in route.ends if id(end) in by_output] for route in routes}
    return list(graphlib.TopologicalSorter(earlier).static_order())


def _may_attach(forward: ForwardPass) -> bool:
    """Return False where one node would reorder the leaves' hooks, or the terms of a second derivative."""
    leaves = (tensor for tensor in forward.given if tensor.requires_grad and tensor.is_leaf)
    return torch.autograd.is_multithreading_enabled() and not any(map(autograd.has_hooks, leaves))


def _layout_for(outputs: Mapping[int, torch.Tensor], forward: ForwardPass, may_attach: bool) -> Handover:
    origins = forward.origins
    unusable = forward.unusable(union(origins[key].saved for key in outputs))
    may_attach = may_attach and any(not origins[key].saved & unusable for key in outputs) and _may_attach(forward)
    layouts, key = forward.records[-1].layouts, (*outputs, unusable, may_attach)
    if key not in layouts:
        if len(layouts) >= _MOST_LAYOUTS:
            del layouts[next(iter(layouts))]
        layouts[key] = Handover(outputs, forward, unusable, may_attach)
    return layouts[key]  # type: ignore[no-any-return]


def _hand_over(replay: ReplayState, values: Sequence[Any], leaves_the_plan: bool) -> dict[int, Any]:
    forward = replay.forward
    if not forward.records and not replay.leaves:
        return results.copies_of(values)
    with tensors.subclasses_disabled():
        outputs = {id(value): value for value in values if id(value) in forward.origins}
        if outputs:
            layout = _layout_for(outputs, forward, not leaves_the_plan)
            for record in () if leaves_the_plan or replay.is_held_up else layout.broken:
                record.breaks += 1
            copies = _with_nodes(replay, layout, [value for value in values if id(value) not in outputs])
        else:
            copies = _with_gradients(values, replay, {})
    replay.forward, replay.leaves, replay.is_held_up = ForwardPass(), [], False
    replay.release()
    return copies


def _with_nodes(replay: ReplayState, layout: Handover, others: list[Any]) -> dict[int, Any]:
    forward, bases = replay.forward, dict[int, torch.Tensor]()
    made = rebuild(forward, layout.steps, bases) if layout.steps else {}
    bare = [route.output.detach() for route in layout.routes]
    values = [*bare, *[value for value in others if id(value) not in made]]
    mirrored = _saved_among(values, bases, forward, layout.saved)
    sources = [forward.sources[at] for at in mirrored]
    copies = _with_gradients([*values, *sources], replay, bases)
    fresh = [(copies[id(tensor)], tensor._version) for tensor in bare if id(tensor) in copies]
    set_versions(tuple([copy for copy, _ in fresh]), tuple([version for _, version in fresh]))
    for at, source in zip(mirrored, sources, strict=True):
        forward.sources[at], forward.versions[at] = copies[id(source)], copies[id(source)]._version
        forward.addresses[at] = copies[id(source)].data_ptr()
        forward.places[at] = forward.places[at]._replace(is_buffer=True)
    if layout.routes:
        real = {id(proxy): forward.given[at] for at, proxy in layout.proxies.items()} | made
        lease = Lease(forward, replay.caller, replay.faults)
        with torch._C._InferenceMode(False):  # which turns gradients on
            for route, tensor in zip(layout.routes, bare, strict=True):
                value, key = copies.pop(id(tensor), tensor).detach(), id(route.output)
                real[key] = made[key] = attach(route, lease, value, real, key in layout.live)
            made |= {id(view): results.like(view, made[id(view._base)].view(view.shape)) for view in layout.reshaped}
        lease.begin(layout.saved, layout.contexts)
    return copies | made


def _saved_among(values: Sequence[Any], bases: Mapping[int, Any], forward: ForwardPass, saved: int) -> list[int]:
    """List the places of the saved tensors that the caller is about to get copies of, and may then change."""
    if not (places := places_of(forward.items(saved & ~forward.freed))):
        return []
    storages = {storage for storage in _storages_of(values) if storage in owned} | bases.keys()
    return [at for at in places if storage_of(forward.sources[at]) in storages]


def _with_gradients(values: Sequence[Any], replay: ReplayState, bases: dict[int, torch.Tensor]) -> dict[int, Any]:
    """Return copies of the values, and give the leaves copies of their gradients, which the values may view."""
    leaves = [leaf for leaf, gradient in replay.leaves if leaf.grad is gradient]
    gradients = [gradient for leaf, gradient in replay.leaves if leaf.grad is gradient]
    if not gradients:
        return results.copies_of(values, bases)
    storages = set(map(storage_of, gradients))
    are_apart = len(storages) == len(gradients) and storages.isdisjoint([*_storages_of(values), *bases])
    if are_apart and next(iter(storages)) in owned and not any(gradient.is_complex() for gradient in gradients):
        copies, fresh = results.copies_of(values, bases), list(torch._foreach_mul(gradients, 1))  # all in one call
    else:
        copies = results.copies_of([*values, *gradients], bases)
        fresh = [copies.get(id(gradient), gradient) for gradient in gradients]
    set_versions(tuple(fresh), tuple([gradient._version for gradient in gradients]))
    for leaf, copy in zip(leaves, fresh, strict=True):
        leaf.grad = copy
    return copies


def _storages_of(values: Sequence[Any]) -> set[int]:
    held = (blocks.tensor_under(value) if type(value) is wp.array else value for value in values)
    return {storage_of(item) for item in held if isinstance(item, torch.Tensor) and torch._C._has_storage(item)}
