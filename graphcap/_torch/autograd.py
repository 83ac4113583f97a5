"""Autograd in a plan. Which calls take part in it, and which Python a backward pass would run."""

import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from graphcap._torch import capturer, schemas, tensors

HELD = frozenset({"grad", "_grad", "grad_fn", "output_nr", "_base", "_version"})
"""Attributes of a tensor that a backward pass or an op may change. They are read in order with those calls."""
FLAGS = frozenset({"requires_grad", "is_leaf", "retains_grad"})
SETTABLE = frozenset({"grad", "_grad", "requires_grad"})
SETS_FLAGS = frozenset({"requires_grad_", "detach_", "retain_grad"})


class OwnFunction(torch.autograd.Function):
    """One whose backward pass runs none of the user's Python."""


def is_backward(function: object) -> bool:
    """``backward`` and ``autograd.grad`` both end in this call."""
    return function is torch.autograd.graph._engine_run_backward


def fits_a_graph(roots: Any, seeds: Any, _: bool, creates_graph: bool, wanted: Any) -> bool:
    """Of that call's arguments. Torch's engine orders the nodes that it makes itself in a way of its own."""
    operands = (*roots, *seeds, *wanted)
    return not creates_graph and all(isinstance(t, torch.Tensor) and capturer.is_on_device(t) for t in operands)


def has_graph(tensor: torch.Tensor) -> bool:
    with tensors.subclasses_disabled():
        return not tensor.is_leaf


@tensors.plainly
def has_history(tensor: torch.Tensor) -> bool:
    """Whether a backward pass that reaches an input may run Python there: in its graph, or hooked to its node."""
    return not tensor.is_leaf or _has_node_hooks(tensor)


_node_hooks: dict[int, tuple[weakref.ref[Any], ...]] = {}
"""By the id of a leaf: the dicts in which its node keeps the hooks from Python. They die with that node."""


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
    """The dict in which a node keeps the hooks that see the terms which it sends, now and later."""
    with node.register_hook(_nothing) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


def has_own_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def has_hooks(leaf: torch.Tensor) -> bool:
    return has_own_hooks(leaf) or _has_node_hooks(leaf)


def has_joined(given: Sequence[torch.Tensor], made: Sequence[torch.Tensor], writes: bool) -> bool:
    """Whether the call that has just returned took part in autograd, which may then hold on to its operands."""
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in ((*made, *given) if writes else made))
    return any(tensor.requires_grad and all(tensor is not old for old in given) for tensor in made)


def is_recorded(given: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> bool:
    """Whether a call that has joined autograd did so with nodes or as a view of their results, and made no leaf."""
    if not torch.is_grad_enabled():
        return any(map(has_graph, given)) and all(tensor._is_view() for tensor in made)
    leaves = (tensor for tensor in made if tensor.requires_grad and tensor.grad_fn is None)
    return all(any(leaf is old for old in given) for leaf in leaves)


def is_inert_view(tensor: torch.Tensor) -> bool:
    """One that was taken without gradients says that it requires them, but passes none on."""
    base = tensor._base
    return base is not None and base.requires_grad and tensor.requires_grad and tensor.grad_fn is None


def compiled_behind(result: object) -> set[type]:
    """The classes of the nodes that ``torch.compile`` has made, at the ends of a call's graph or in it."""
    with tensors.subclasses_disabled():
        todo: list[Any] = list({tensor.grad_fn for tensor in schemas.tensors_in(result)} - {None})
    seen = set(todo)
    for node in todo:
        earlier = {edge for edge, _ in node.next_functions} - seen - {None}
        seen |= earlier
        todo += earlier
    functions = {type(node): node._forward_cls for node in todo if hasattr(node, "_forward_cls")}
    return {cls for cls, function in functions.items() if function.__module__.startswith("torch._functorch._aot_")}


def python_behind(roots: Iterable[Any], sealed: Container[type]) -> str | None:
    """The name of some Python that a backward pass from these tensors would call, beside ``sealed`` nodes.

    It would run in the middle of a replay, which has read the step's state already and has yet to write it.
    """
    with tensors.subclasses_disabled():
        todo = [root.grad_fn or root for root in roots]
    seen = set(todo)
    for node in todo:
        is_python = isinstance(node, BackwardCFunction) and not issubclass(node._forward_cls, OwnFunction)  # type: ignore[attr-defined]
        if is_python and type(node) not in sealed:
            return type(node).__name__
        edges = getattr(node, "next_functions", ())
        leaf = None if edges else getattr(node, "variable", node)
        if getattr(leaf, "_backward_hooks", None) or getattr(leaf, "_post_accumulate_grad_hooks", None):
            return "a tensor's hook"
        for earlier, _ in edges:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                todo.append(earlier)
    return None
