"""Answers which calls take part in autograd, and which Python a backward pass would run."""

import functools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from graphcap._cpython.references import count_of
from graphcap._torch import capturer, schemas, tensors

HELD = frozenset({"grad", "_grad", "grad_fn", "output_nr", "_base", "_version"})
"""A backward pass or an op may change these attributes of a tensor, so they are read in order with those calls."""
FLAGS = frozenset({"requires_grad", "is_leaf", "retains_grad"})
SETTABLE = frozenset({"grad", "_grad", "requires_grad"})


class OwnFunction(torch.autograd.Function):
    """This function is graphcap's, and its backward pass runs none of the user's Python."""


def nodes_behind(starts: Iterable[Any], stops_at: Callable[[Any, int], bool] | None = None) -> list[Any]:
    """List these nodes and all that a backward pass reaches from them, each once and breadth first.

    ``stops_at`` is given each edge, as a node and the number of its input, and returns True for one not to be followed.
    """
    nodes = [node for node in dict.fromkeys(starts) if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, number in node.next_functions:
            if earlier not in seen and not (stops_at and stops_at(earlier, number)):
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def is_of_a_leaf(node: Any) -> bool:
    """Return True for a node that adds to the ``grad`` of a leaf, which is the node's ``variable``."""
    return type(node).__name__ == "AccumulateGrad"


def leaves_behind(roots: Sequence[torch.Tensor], nodes: Iterable[Any] | None = None) -> list[torch.Tensor]:
    """List the leaves that a backward pass from these tensors reaches. Pass its ``nodes`` if they are known already."""
    nodes = nodes_behind(root.grad_fn for root in roots) if nodes is None else nodes
    leaves = [root for root in roots if root.is_leaf and root.requires_grad]
    return leaves + [node.variable for node in nodes if is_of_a_leaf(node)]


def fits_a_graph(operands: Sequence[Any], leaves_nodes: bool) -> bool:
    """Return True if a graph can hold a backward pass. It cannot if that leaves nodes behind each leaf's ``grad``."""
    return not leaves_nodes and all(isinstance(t, torch.Tensor) and capturer.is_on_device(t) for t in operands)


def has_graph(tensor: torch.Tensor) -> bool:
    with tensors.subclasses_disabled():
        return not tensor.is_leaf


def is_out_of_reach(tensor: Callable[[], Any]) -> bool:
    """Given a weak reference to a tensor, return True if no Python holds that, though autograd may."""
    if tensor() is None:
        return True
    with tensors.subclasses_disabled():
        return bool(tensor()._use_count() > 1) and count_of(tensor) == _count_when_only_saved()


@functools.cache
def _count_when_only_saved() -> int | None:
    with tensors.outside_modes():
        holder = torch.empty(0, device="cpu")
        holder.grad = torch.empty(0, device="cpu")
        held = weakref.ref(holder.grad)
        return None if held() is None else count_of(held)


def has_history(tensor: torch.Tensor) -> bool:
    """Return True if a backward pass may run Python at this input: in its graph, or in a hook on its node."""
    if type(tensor) in tensors.PLAIN_CLASSES:  # a guard asks this of each weight
        return not tensor.is_leaf or (tensor._use_count() > 1 and _has_node_hooks(tensor))  # type: ignore[attr-defined]
    with tensors.subclasses_disabled():
        return not tensor.is_leaf or _has_node_hooks(tensor)


_node_hooks: dict[int, tuple[weakref.ref[Any], ...]] = {}
"""This maps a leaf's id to the dicts in which its node keeps Python hooks. They die with the node."""


def _has_node_hooks(leaf: torch.Tensor) -> bool:
    if leaf._use_count() == 1 or not leaf.requires_grad:  # type: ignore[attr-defined]  # so it has no node
        return False
    hooks = [ref() for ref in _node_hooks.get(id(leaf), ())]
    if not hooks or None in hooks:
        with torch._C._InferenceMode(False):
            node = torch.autograd.graph.get_gradient_edge(leaf).node
        with node.register_prehook(_nothing) as before, node.register_hook(_nothing) as after:
            hooks = [before.hooks_dict_ref(), after.hooks_dict_ref()]
        key = id(leaf)
        _node_hooks[key] = tuple(weakref.ref(each, lambda _: _node_hooks.pop(key, None)) for each in hooks)
    return any(hooks)


def _nothing(*_: object) -> None:
    pass


def hooks_after(node: Any) -> dict[int, Any]:
    """Return the dict in which a node keeps the hooks that see the gradients which it sends, now and later."""
    with node.register_hook(_nothing) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


def has_own_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def has_hooks(leaf: torch.Tensor) -> bool:
    return has_own_hooks(leaf) or _has_node_hooks(leaf)


def has_joined(given: Sequence[torch.Tensor], made: Sequence[torch.Tensor], writes: bool) -> bool:
    """Return True if the call that has just returned took part in autograd, which may hold on to its operands."""
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in ((*made, *given) if writes else made))
    return any(tensor.requires_grad and all(tensor is not old for old in given) for tensor in made)


def is_recorded(given: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> bool:
    """Return True if a call has joined autograd with nodes, or with views of their results, and made no leaf."""
    if not torch.is_grad_enabled():
        return any(map(has_graph, given)) and all(tensor._is_view() for tensor in made)
    leaves = (tensor for tensor in made if tensor.requires_grad and tensor.grad_fn is None)
    return all(any(leaf is old for old in given) for leaf in leaves)


def refuses_writes(tensor: torch.Tensor) -> bool:
    """Return True for a view that torch does not let be changed in place, such as one of several from one call."""
    kinds = torch._C._autograd
    return tensor._is_view() and kinds._get_creation_meta(tensor) != kinds.CreationMeta.DEFAULT


def is_inert_view(tensor: torch.Tensor) -> bool:
    """Return True for a view taken under ``no_grad``, which says that it requires gradients but passes none on."""
    base = tensor._base
    return base is not None and base.requires_grad and tensor.requires_grad and tensor.grad_fn is None


def compiled_behind(result: object) -> set[type]:
    """Return the classes of the nodes that ``torch.compile`` has made, anywhere behind a call's result."""
    with tensors.subclasses_disabled():
        nodes = nodes_behind(tensor.grad_fn for tensor in schemas.tensors_in(result))
    functions = {type(node): node._forward_cls for node in nodes if hasattr(node, "_forward_cls")}
    return {cls for cls, function in functions.items() if function.__module__.startswith("torch._functorch._aot_")}


def python_behind(roots: Sequence[torch.Tensor], hooked: Sequence[torch.Tensor], sealed: Container[type]) -> str | None:
    """Name some Python that a backward pass from these tensors would call, other than ``sealed`` nodes.

    The hooks of the ``hooked`` leaves are sealed too, unless they come after the accumulation.
    Other Python would run in the middle of a replay, which has read the step's state already and has yet to write it.
    """
    with tensors.subclasses_disabled():
        nodes = nodes_behind(root.grad_fn for root in roots)
        for node in nodes:
            is_python = isinstance(node, BackwardCFunction) and not issubclass(node._forward_cls, OwnFunction)  # type: ignore[attr-defined]
            if is_python and type(node) not in sealed:
                return type(node).__name__
        leaves, known = filter(has_own_hooks, leaves_behind(roots, nodes)), set(map(id, hooked))
        is_unknown = any(leaf._post_accumulate_grad_hooks or id(leaf) not in known for leaf in leaves)
        return "a tensor's hook" if is_unknown else None


def hooked_behind(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with tensors.subclasses_disabled():
        return [leaf for leaf in leaves_behind(roots) if leaf._backward_hooks]
