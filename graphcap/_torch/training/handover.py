"""Gives the caller, or a call that no graph holds, tensors of its own in place of the graphs' results.

A differentiable result needs autograd nodes too: eager's own from ``rebuilding``, or graphcap's from ``nodes``.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any, TypeVar

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.causes import Cause
from graphcap._torch import autograd, results, tensors
from graphcap._torch.results import owned, storage_of, storages_of
from graphcap._torch.tensors import set_versions
from graphcap._torch.training.deliveries import lie_in, take_back
from graphcap._torch.training.layouts import Layout, Occasion, layout_for
from graphcap._torch.training.leases import Lease
from graphcap._torch.training.nodes import attach, looks_inside
from graphcap._torch.training.passes import CallerHistory, ForwardPass, ReplayState, current, places_of, source_of
from graphcap._torch.training.rebuilding import rebuild
from graphcap._torch.training.routes import Edge, key_of

T = TypeVar("T")
_WATCHED_REPLAYS = 8


def replaying(caller: CallerHistory, faults: list[Cause] | None, run: Callable[[], T]) -> T:
    """Run a replay. However it ends, no ``grad`` is left in a graph's memory."""
    replay = ReplayState(caller, faults)
    with Undoing(functools.partial(setattr, current, "replay", current.replay), replay.release) as block:
        block.undos.append(functools.partial(_finish, replay))
        current.replay = replay
        caller.replays += 1
        return run()


def _finish(replay: ReplayState) -> None:
    if replay.lent or replay.forward.records:
        _hand_over(replay, (), Occasion.END)


def gradients() -> list[torch.Tensor]:
    """List the graphs' own tensors that the replay has given to leaves as their ``grad``."""
    return [gradient for part in current.replay.lent for gradient in part.given]


def is_needed(values: Sequence[Any], records: bool) -> bool:
    """Return True if results must be handed over before a call takes these values.

    ``records`` says that autograd records the call.
    """
    replay = current.replay
    forward = replay.forward
    is_used = not forward.origins.keys().isdisjoint(map(id, values))
    replay.is_broken |= is_used or (records and forward.awaits_backward and not forward.is_spent)
    if is_used or (records and forward.records):
        return True
    if not (values and replay.lent):
        return False
    with tensors.subclasses_disabled():
        return lie_in(replay.lent, storages_of(values))


def copies_of(values: Sequence[Any], is_midway: bool, leaves_the_plan: bool) -> dict[int, Any]:
    """Return copies as ``results.copies_of`` does. The values are all that is needed of the launched graphs."""
    replay = current.replay
    if replay.is_broken and replay.caller.replays <= _WATCHED_REPLAYS:
        _watch(values, replay.caller)
    occasion = Occasion.EXIT if leaves_the_plan else Occasion.MIDWAY if is_midway else Occasion.END
    return _hand_over(replay, values, occasion)


def _watch(values: Sequence[Any], caller: CallerHistory) -> None:
    """Learn from the first calls, which are made one by one, whether the caller looks inside their backward pass."""

    def note(leaves: list[torch.Tensor], node_hooks: Sized, _: object) -> None:
        caller.looks_inside |= not caller.is_in_own_pass and looks_inside(leaves, node_hooks)

    origins = current.replay.forward.origins
    with tensors.subclasses_disabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.grad_fn is not None and id(value) not in origins:
                leaves, hooks = autograd.leaves_behind([value]), autograd.hooks_after(value.grad_fn)
                value.grad_fn.register_prehook(functools.partial(note, leaves, hooks))


def _hand_over(replay: ReplayState, values: Sequence[Any], occasion: Occasion) -> dict[int, Any]:
    forward = replay.forward
    if not forward.records and not replay.lent:
        return results.copies_of(values)
    with tensors.subclasses_disabled():
        outputs = {id(value): value for value in values if id(value) in forward.origins}
        if outputs:
            needs_eagers = replay.caller.differentiates_twice or (replay.is_held_up and occasion is Occasion.MIDWAY)
            layout = layout_for(outputs, forward, Occasion.EXIT if needs_eagers else occasion)
            for at in () if occasion is Occasion.EXIT or replay.is_held_up else layout.broken:
                forward.records[at].breaks += 1
            copies = _with_nodes(replay, layout, [value for value in values if id(value) not in outputs], outputs)
        else:
            copies = take_back(replay.lent, values, None)
    for old, new in reversed(forward.successors):  # the log of a replay may still have the old one
        if id(new) in copies:
            copies[id(old)] = copies[id(new)]
    replay.forward, replay.lent, replay.is_held_up = ForwardPass(), [], False
    replay.release()
    return copies


def _with_nodes(
    replay: ReplayState, layout: Layout, others: list[Any], outputs: Mapping[int, torch.Tensor]
) -> dict[int, Any]:
    forward, bases = replay.forward, dict[int, torch.Tensor]()
    made = rebuild(forward, layout.steps, bases, outputs.values()) if layout.steps else {}
    bare = [model.detach() for model in layout.models.values()]
    values = [*bare, *[value for value in others if id(value) not in made]]
    mirrored = _saved_among(values, bases, forward, layout.saved)
    sources = [forward.sources[at].tensor for at in mirrored]
    copies = take_back(replay.lent, [*values, *sources], bases)
    fresh = [(copies[id(tensor)], tensor._version) for tensor in bare if id(tensor) in copies]
    set_versions(tuple([copy for copy, _ in fresh]), tuple([version for _, version in fresh]))
    for at, source in zip(mirrored, sources, strict=True):
        forward.sources[at] = source_of(copies[id(source)])
        forward.places[at] = forward.places[at]._replace(is_buffer=True)
    if layout.routes:
        pairs = zip(layout.models.items(), bare, strict=True)
        shown = {edge: (model, copies.pop(id(tensor), tensor).detach()) for (edge, model), tensor in pairs}
        real = _attach_all(replay, layout, shown, {key_of(outputs[key]): made[key] for key in outputs if key in made})
        made |= {key: real[key_of(output)] for key, output in outputs.items()}
    return copies | made


def _attach_all(
    replay: ReplayState, layout: Layout, shown: Mapping[Edge, Any], real: dict[Hashable, torch.Tensor]
) -> dict[Hashable, torch.Tensor]:
    """Make the nodes of all routes. ``real`` has the results that have eager's own, and gets the others."""
    lease = Lease(replay.forward, replay.caller, replay.faults)
    real.update({id(proxy): replay.forward.given[at] for at, proxy in layout.proxies.items()})
    with torch._C._InferenceMode(False):  # which turns gradients on
        for route in layout.live:
            attach(route, lease, shown, real, True)
        for view in layout.reshaped:
            assert view._base is not None
            real[key_of(view)] = results.like(view, real[key_of(view._base)].view(view.shape))
        for route in layout.spent:
            attach(route, lease, shown, real, False)
    lease.begin(layout.saved, layout.contexts)
    return real


def _saved_among(values: Sequence[Any], bases: Mapping[int, Any], forward: ForwardPass, saved: int) -> list[int]:
    """List the places of the saved tensors that the caller is about to get copies of, and may then change."""
    if not (places := places_of(forward.items(saved & ~forward.freed))):
        return []
    storages = {storage for storage in storages_of(values) if storage in owned} | bases.keys()
    return [at for at in places if storage_of(forward.sources[at].tensor) in storages]
