"""Autograd in a plan. A replay makes each differentiable call again, so torch builds and walks a graph of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from graphcap._torch import tensors

HELD = frozenset({"grad", "_grad", "grad_fn", "output_nr", "_base", "_version"})
"""Attributes of a tensor that a backward pass or an op may change. They are read in order with those calls."""
FLAGS = frozenset({"requires_grad", "is_leaf", "retains_grad"})
SETTABLE = frozenset({"grad", "_grad", "requires_grad"})
SETS_FLAGS = frozenset({"requires_grad_", "detach_", "retain_grad"})


def is_backward(function: object) -> bool:
    """``backward`` and ``autograd.grad`` both end in this call."""
    return function is torch.autograd.graph._engine_run_backward


def has_graph(tensor: torch.Tensor) -> bool:
    with tensors.subclasses_disabled():
        return not tensor.is_leaf


def has_joined(given: Sequence[torch.Tensor], made: Sequence[torch.Tensor], writes: bool) -> bool:
    """Whether the call that has just returned took part in autograd, which may then hold on to its operands."""
    if torch.is_grad_enabled():
        return any(tensor.requires_grad for tensor in ((*made, *given) if writes else made))
    return any(tensor.requires_grad and all(tensor is not old for old in given) for tensor in made)


def python_behind(roots: Iterable[Any]) -> str | None:
    """The name of some Python that a backward pass from these tensors would call.

    It would run in the middle of a replay, which has read the step's state already and has yet to write it.
    """
    with tensors.subclasses_disabled():
        todo = [root.grad_fn or root for root in roots]
    seen = set(todo)
    for node in todo:
        if isinstance(node, BackwardCFunction):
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
