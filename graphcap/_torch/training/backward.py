"""Runs a backward pass as a statement. If graphs have served the whole forward pass, it is captured too."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.footprints import Spans
from graphcap._torch import tensors
from graphcap._torch.autograd import leaves_behind
from graphcap._torch.picking import items_at
from graphcap._torch.tensors import set_versions
from graphcap._torch.training.deliveries import Gradients, Lent, deliver
from graphcap._torch.training.passes import MODIFIED, ForwardPass, current, places_of
from graphcap._torch.training.records import AutogradRecord, NoGraph, SavedItem, mask_of, reading, union


def run(hooked: Any, roots: Any, seeds: Any, retains: bool, creates: bool, *args: Any, **options: Any) -> Any:
    """A statement calls this in place of ``_engine_run_backward``. The guard covers the hooks of ``hooked`` leaves."""
    replay = current.replay
    if replay.recording is not None:
        return replay.recording.add(hooked, roots, seeds, retains, creates, *args, **options)
    if not creates:
        replay.is_broken = replay.is_incomplete = False
        replay.is_between_passes, replay.forward.is_spent = True, not replay.forward.records
    with Undoing(functools.partial(setattr, replay.caller, "is_in_own_pass", False)):
        replay.caller.is_in_own_pass = True
        return torch.autograd.graph._engine_run_backward(roots, seeds, retains, creates, *args, **options)


class _Backward:
    """Describes one backward pass in a graph: what it reads, frees and delivers."""

    def __init__(self, read: Sequence[SavedItem], record: AutogradRecord, retains: bool, creates: bool) -> None:
        self.read = mask_of(read)
        self.frees = 0 if retains else self.read & ~record.contexts
        self.retains, self.creates = retains, creates
        self.earlier = self.read & (1 << record.first_saved) - 1
        """This masks the items that the pass reads of the graphs before its own."""
        self.earlier_places = places_of(item for item in read if item.number < record.first_saved)
        self.hooked: Sequence[int] = ()
        """The graph has the work of the hooks of the leaves with these numbers."""

    def admits(self, forward: ForwardPass) -> bool:
        return not (self.earlier and (forward.unusable(self.earlier) or forward.replaced(self.earlier)))

    def take(self, gradients: Mapping[int, torch.Tensor]) -> None:
        """``gradients`` maps the number of an input to what is added to its ``grad``."""
        self.gradients, self._leaves_among = tuple(gradients.values()), items_at(gradients)
        self._versions = tuple([item._version for item in self.gradients])

    @functools.cached_property
    def _own(self) -> Gradients:
        return Gradients(self.gradients)

    def deliver(self, inputs: Sequence[torch.Tensor], lent: list[Lent]) -> None:
        set_versions(self.gradients, self._versions)
        deliver(Lent(self._leaves_among(inputs), self._own, self.gradients), map(inputs.__getitem__, self.hooked), lent)


class _WithProxies(TorchFunctionMode):
    def __init__(self, proxies: Mapping[int, torch.Tensor]) -> None:
        self._proxies = proxies

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: self._proxies.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)


def _hooks_of(leaf: torch.Tensor) -> tuple[object, ...]:
    return tuple(hooks.values()) if (hooks := leaf._backward_hooks) else ()


class Backwards:
    """Collects the backward passes of one graph."""

    def __init__(self, record: AutogradRecord, given: Sequence[torch.Tensor], is_sealed: bool) -> None:
        """``is_sealed`` says that nodes may give Warp work, which only this thread's recorder sees."""
        self.record, self.passes = record, list[_Backward]()
        self.given, self._is_sealed = given, is_sealed
        """``given`` holds the graph's inputs until its calls have been made."""
        self._freed, self._gives_proxies = 0, False
        self._leaves: dict[int, Sequence[object]] = {}
        """The passes reach the inputs with these numbers, which had these hooks."""

    def give_proxies(self, block: Undoing) -> None:
        """For the rest of a block, have torch's calls take the proxy for each weight that Python finds by itself."""
        record = self.record
        pairs = zip(self.given, record.inputs, strict=True)
        proxies = {id(tensor): proxy for tensor, proxy in pairs if tensor.requires_grad and proxy is not tensor}
        if proxies:
            self._gives_proxies, depth = True, torch._C._len_torch_function_stack()
            block.undos.append(lambda: torch._C._len_torch_function_stack() > depth and mode.__exit__(None, None, None))
            mode: Any = _WithProxies(proxies)
            mode.__enter__()

    def add(
        self, hooked: Any, roots: Any, seeds: Any, retains: bool, creates: bool, wanted: Any, *rest: Any, **options: Any
    ) -> Any:
        record, forward, read = self.record, current.replay.forward, list[SavedItem]()
        inputs, numbers = [*forward.given, *self.given], record.leaf_numbers
        with tensors.subclasses_disabled():
            if torch._C._current_graph_task_id() != -1:
                raise NoGraph("another backward pass is running")
            record.new_nodes(roots)
            proxies = {numbers[id(leaf)]: leaf for leaf in leaves_behind([*roots, *wanted])}
            hooks = {numbers[id(leaf)]: _hooks_of(inputs[numbers[id(leaf)]]) for leaf in hooked}
            if not all(_is_plain_leaf(inputs[at], hooks.get(at, ())) for at in proxies):
                raise NoGraph("the backward pass goes on beyond the graphs")
            if options["accumulate_grad"] and not all(tensor.is_leaf for tensor in wanted):
                raise NoGraph("a result is to keep its gradient")
        has_threads = torch.autograd.is_multithreading_enabled() and not self._is_sealed
        try:
            with reading(read.append), torch.autograd.set_multithreading_enabled(has_threads), Undoing() as block:
                block.undos += [proxies[at].register_hook(hook).remove for at in proxies for hook in hooks.get(at, ())]  # type: ignore[no-untyped-call]
                if self._gives_proxies:
                    self.give_proxies(block)
                # The nodes must stay, as other graphs and the caller may run them too.
                result = torch.autograd.graph._engine_run_backward(
                    roots, seeds, True, creates, wanted, *rest, **options
                )
            with tensors.subclasses_disabled():
                gradients = {at: proxy.grad for at, proxy in proxies.items() if proxy.grad is not None}
        finally:
            for proxy in proxies.values():
                proxy.grad = None
        backward = _Backward(read, record, retains, creates)
        backward.hooked = list(hooks)
        self._leaves |= {at: hooks.get(at, ()) for at in proxies}
        backward.take(gradients)
        is_overwritten = any(
            item.tensor._version != item.version
            for item in read
            if item.tensor is not None and item.number >= record.first_saved
        )
        if is_overwritten or backward.read & self._freed or not backward.admits(forward):
            raise NoGraph(f"a saved tensor has been freed, or {MODIFIED}")
        if any(gradient.layout is not torch.strided for gradient in gradients.values()):
            raise NoGraph("a gradient is sparse")
        self.passes.append(backward)
        self._freed |= backward.frees
        return result

    def conclude(self) -> None:
        self.given, record = (), self.record
        record.free(self._freed)
        finished = union(each.read for each in self.passes if not each.retains)
        unused = (record.contexts & ~finished) >> record.first_saved << record.first_saved
        record.unused_contexts |= unused
        # A result with a freed tensor behind it is spent, as is a spike that the loss has not used.
        if any(origin.saved & unused and not origin.saved & self._freed for origin in record.origins.values()):
            raise NoGraph("the context of a function would have to serve a later backward pass")
        if record.unseen & ~self._freed:
            raise NoGraph("a checkpoint or a transform would have to serve a later backward pass")

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for each in self.passes for gradient in each.gradients]

    def admits(self, given: Sequence[torch.Tensor], written: Spans) -> bool:
        """Get the passes ready for a launch, or return False if they cannot serve these inputs.

        ``written`` is the older memory that the graph writes, of which a copy would be out of date.
        """
        forward = current.replay.forward
        leaves = map([*forward.given, *given].__getitem__, self._leaves) if self._leaves else ()
        if not all(map(_is_plain_leaf, leaves, self._leaves.values())):
            return False
        for each in [each for each in self.passes if each.earlier]:
            originals = (tensors.span_of(forward.sources[at].tensor) for at in forward.copied(each.earlier_places))
            if not each.admits(forward) or any(map(written.overlaps, originals)):
                return False
            forward.refresh(each.earlier_places)
        return True

    def launched(self) -> None:
        forward = (replay := current.replay).forward
        for each in self.passes:
            forward.freed |= each.frees
            forward.awaits_backward, forward.is_spent = each.creates, bool(forward.freed) and not each.creates
            replay.is_between_passes = not each.creates
            if each.gradients:
                each.deliver(forward.given, replay.lent)


def has_odd_gradients(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and tensor.grad_dtype is not tensor.dtype


def _is_plain_leaf(leaf: torch.Tensor, hooks: Sequence[object]) -> bool:
    if not leaf.is_leaf or not leaf.requires_grad or leaf._post_accumulate_grad_hooks:
        return False
    if ((hooks or leaf._backward_hooks) and _hooks_of(leaf) != hooks) or leaf.grad_dtype is not leaf.dtype:
        return False
    return (old := leaf.grad) is None or old.layout is torch.strided
