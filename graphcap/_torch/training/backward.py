"""A backward pass as a statement, which a graph can hold if the whole forward pass came from graphs."""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from graphcap._torch import tensors
from graphcap._torch.remaking import set_versions
from graphcap._torch.results import storage_of
from graphcap._torch.training import engine
from graphcap._torch.training.nodes import Edge, Node, NoGraph, Record
from graphcap._torch.training.passes import Pass, Passes, Use, current


def run(roots: Any, seeds: Any, *args: Any, **options: Any) -> Any:
    """For ``_engine_run_backward``."""
    state = current.open
    if state.capturing is None:
        state.is_broken = False
        return torch.autograd.graph._engine_run_backward(roots, seeds, *args, **options)
    retains, _, wanted = args[:3]
    with tensors.subclasses_disabled(), torch.no_grad():
        return state.capturing.add(roots, seeds, retains, wanted, options["accumulate_grad"])


def call_reducer(method: Any, /, *args: Any) -> Any:
    """From now on C++ may be waiting for the leaves' gradients, on their nodes."""
    current.open.has_reducer = True
    return method(*args)


class _Backward:
    """One backward pass in a graph."""

    def __init__(self, entries: Sequence[Node], leaves: Sequence[torch.Tensor], retains: bool) -> None:
        """``leaves``: the tensors that the entries stand for in the capture."""
        self.entries, self.retains = entries, retains
        firsts = {id(leaf): at for at, leaf in reversed(list(enumerate(leaves)))}
        self._twins = [(at, firsts[id(leaf)]) for at, leaf in enumerate(leaves) if firsts[id(leaf)] != at]
        self.use = Use(())
        self.delivered: dict[int, torch.Tensor] = {}
        """By the number of an entry: what is added to its leaf's ``grad``."""

    def admits(self, leaves: Sequence[torch.Tensor]) -> bool:
        """Whether they are leaves, the same ones are one tensor, and nothing waits for their gradients."""
        return (
            len(set(map(id, leaves))) == len(leaves) - len(self._twins)
            and all(leaves[at] is leaves[first] for at, first in self._twins)
            and all(map(_is_plain_leaf, leaves))
        )

    def deliver(self, leaves: Sequence[torch.Tensor]) -> None:
        if current.open.has_reducer and self.delivered:
            torch.autograd.backward([leaves[at] for at in self.delivered], list(self.delivered.values()))
            return
        olds, terms = [], []
        set_versions(tuple(self.delivered.values()), (0,) * len(self.delivered))
        for at, gradient in self.delivered.items():
            if (old := leaves[at].grad) is None:
                current.open.leaves.append((leaves[at], gradient))
                leaves[at].grad = gradient
            else:
                olds.append(old)
                terms.append(gradient)
        if olds:
            with torch.no_grad():
                torch._foreach_add_(olds, terms)


class Captured:
    """The backward passes of one graph."""

    def __init__(self, record: Record) -> None:
        self.record, self._backwards = record, list[_Backward]()
        self._spent: set[Node] = set()
        self.borrowed: list[torch.Tensor] = []
        """The totals of which leaves get copies. Eagerly a leaf might get such a total itself."""
        self.given: Sequence[torch.Tensor] = ()
        """The graph's inputs, while it is being captured."""

    def _leaves(self, entries: Sequence[Node], given: Sequence[torch.Tensor], passes: Passes) -> list[torch.Tensor]:
        own = self.record
        return [(given if entry.record is own else passes[entry.record].given)[entry.number] for entry in entries]

    def add(self, roots: Any, seeds: Any, retains: bool, wanted: Any, accumulates: bool) -> Any:
        record, passes = self.record, current.open.passes
        if torch._C._current_graph_task_id() != -1:
            raise NoGraph("another backward pass is running")
        starts, ends = [record.edge_of(root) for root in roots], [record.edge_of(tensor) for tensor in wanted]
        nodes = engine.behind(starts, [*passes, record])
        edges = dict.fromkeys([*ends, *starts, *(edge for node in nodes for edge in node.edges if edge is not None)])
        entries = [node for node, _ in edges if node.function is None]
        leaves = self._leaves(entries, self.given, passes)
        backward = _Backward(entries, leaves, retains)
        if not backward.admits(leaves) or (accumulates and any(node.function for node, _ in ends)):
            raise NoGraph("the backward pass goes on beyond the graphs")
        numbers = {id(leaf): at for at, leaf in enumerate(leaves)}
        totals: dict[Edge, Any] = {(entry, 0): numbers[id(leaf)] for entry, leaf in zip(entries, leaves, strict=True)}
        if ends:
            keys = [totals.setdefault(edge, edge) for edge in ends]
            totals = {edge: key for edge, key in totals.items() if key in keys}
            nodes = engine.leading_to(totals, nodes)
        sums: dict[Any, torch.Tensor] = {}
        due = Counter(totals.get(edge) for edge in (*starts, *(edge for node in nodes for edge in node.edges)) if edge)
        has_python = any(node.is_python for node in nodes)
        for _, edge, term in engine.differentiate(nodes, zip(starts, seeds, strict=True)):
            if (key := totals.get(edge)) is None:
                continue
            if term is not None:
                sums[key] = sums[key] + term if key in sums else term
            due[key] -= 1
            if accumulates and has_python and not due[key] and key in sums:  # a later function may overwrite it
                self.borrowed.append(sums[key])
                sums[key] = sums[key].clone()
        backward.use = Use(nodes)
        if (objection := backward.use.objection(passes)) is not None:
            raise NoGraph(objection)
        self._backwards.append(backward)
        self._spent.update(() if retains else nodes)
        if not accumulates:
            return tuple(sums.get(totals[edge]) for edge in ends)
        read = (saved.tensor for node in nodes for saved in node.saved or ())
        taken = set(map(storage_of, (*seeds, *read, *record.proxies.values())))
        backward.delivered = {at: _as_gradient(sums.pop(at), leaves[at], taken) for at in list(sums)}
        return None

    def conclude(self) -> None:
        if any(node.is_python and node not in self._spent for node in self.record.nodes.values()):
            raise NoGraph("the context of a function would have to serve a later backward pass")

    def delivered(self) -> list[torch.Tensor]:
        return [gradient for backward in self._backwards for gradient in backward.delivered.values()]

    def admits(self, given: Sequence[torch.Tensor]) -> bool:
        passes = current.open.passes
        for each in self._backwards:
            if each.use.objection(passes) is not None or not each.admits(self._leaves(each.entries, given, passes)):
                return False
            each.use.refresh(passes)
        return True

    def launched(self, given: Sequence[torch.Tensor]) -> None:
        passes = current.open.passes
        passes[self.record] = Pass(self.record, given, passes)
        for each in self._backwards:
            if not each.retains:
                each.use.spend(passes)
            each.deliver(self._leaves(each.entries, given, passes))


def _as_gradient(total: torch.Tensor, leaf: torch.Tensor, taken: set[int]) -> torch.Tensor:
    """Laid out as torch lays out a leaf's ``grad``, in memory of its own."""
    if total.layout is not torch.strided:
        raise NoGraph("a gradient is sparse")
    strides = leaf.stride() if _is_dense(leaf) else [math.prod(leaf.shape[at + 1 :]) for at in range(leaf.dim())]
    fits = all(
        ours == theirs if size != 1 else ours
        for size, ours, theirs in zip(total.shape, total.stride(), strides, strict=True)
    )
    if not fits or storage_of(total) in taken:
        total = total.new_empty_strided(leaf.shape, strides).copy_(total)
    taken.add(storage_of(total))
    return total.data


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


_node_hooks: dict[int, tuple[weakref.ref[Any], ...]] = {}
"""By the id of a leaf: the dicts in which its node keeps the hooks from Python. They die with that node."""


def has_odd_gradients(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and getattr(tensor, "grad_dtype", tensor.dtype) is not tensor.dtype


def _is_plain_leaf(leaf: torch.Tensor) -> bool:
    if not leaf.is_leaf or leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return False
    if not leaf.requires_grad or has_odd_gradients(leaf):
        return False
    if (old := leaf.grad) is not None and old.layout is not torch.strided:
        return False
    if leaf._use_count() == 1:  # type: ignore[attr-defined]  # so it has no node
        return True
    hooks = [ref() for ref in _node_hooks.get(id(leaf), ())]
    if not hooks or None in hooks:
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        with node.register_prehook(_nothing) as before, node.register_hook(_nothing) as after:
            hooks = [before.hooks_dict_ref(), after.hooks_dict_ref()]
        key = id(leaf)
        _node_hooks[key] = tuple(weakref.ref(each, lambda _: _node_hooks.pop(key, None)) for each in hooks)
    return not any(hooks)


def _nothing(*_: object) -> None:
    pass
