"""Gives leaves the gradients that lie in a graph's memory, and exchanges those for copies when the replay ends."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._torch.autograd import OwnFunction
from graphcap._torch.results import copies_of, owned, storage_of, storages_of
from graphcap._torch.tensors import set_versions
from graphcap._torch.versions import version_of

grad_of = operator.attrgetter("grad")
_holders_of = torch.Tensor._use_count  # type: ignore[attr-defined]
_NONE, _GRAD = itertools.repeat(None), itertools.repeat("grad")


class Gradients:
    """Holds some of a graph's own gradients, with what is the same about them in each replay."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = tuple(tensors)
        self.storages = frozenset(map(storage_of, self.tensors))
        self.are_real = not any(map(torch.is_complex, self.tensors))
        self._part: tuple[list[bool], Gradients] | None = None

    def only(self, are_kept: list[bool]) -> "Gradients":
        if self._part is None or self._part[0] != are_kept:
            self._part = are_kept, Gradients(itertools.compress(self.tensors, are_kept))
        return self._part[1]


class Lent(NamedTuple):
    """A replay has set the ``grad`` of each of these leaves to a graph's own tensor."""

    leaves: Sequence[torch.Tensor]
    gradients: Gradients

    def remaining(self) -> "Lent":
        """Leave out the leaves that have been given another ``grad`` since."""
        are_kept = list(map(operator.is_, map(grad_of, self.leaves), self.gradients.tensors))
        return self if all(are_kept) else self.only(are_kept)

    def only(self, are_kept: list[bool]) -> "Lent":
        return Lent(list(itertools.compress(self.leaves, are_kept)), self.gradients.only(are_kept))


def assign(leaves: Iterable[torch.Tensor], gradients: Iterable[torch.Tensor | None]) -> None:
    any(map(setattr, leaves, _GRAD, gradients))


def deliver(offer: Lent, hooked: Iterable[torch.Tensor], lent: list[Lent]) -> None:
    """Do what a backward pass does with its gradients, and list in ``lent`` those that become a ``grad``.

    The gradients of the ``hooked`` leaves have been through their hooks already.
    """
    leaves, gradients = offer.leaves, offer.gradients.tensors
    if max(map(_holders_of, leaves)) > 1:
        # Something holds a leaf's node, and may have hooked it from C++, as DistributedDataParallel does.
        with _without_hooks(hooked):
            _accumulate(leaves, gradients)
        found = zip(leaves, map(grad_of, leaves), gradients, strict=True)
        taken = [(leaf, now) for leaf, now, own in found if now is not None and now.data_ptr() == own.data_ptr()]
        lent += [Lent([leaf for leaf, _ in taken], Gradients(now for _, now in taken))] if taken else []
        return
    olds = list(map(grad_of, leaves))
    if any(are_new := list(map(operator.is_, olds, _NONE))):
        lent.append(new := offer if all(are_new) else offer.only(are_new))
        assign(new.leaves, new.gradients.tensors)
    if not all(are_new):
        are_old = list(map(operator.not_, are_new))
        with torch.no_grad():
            torch._foreach_add_(list(itertools.compress(olds, are_old)), list(itertools.compress(gradients, are_old)))


def _without_hooks(leaves: Iterable[torch.Tensor]) -> Undoing:
    tables: list[Any] = [leaf._backward_hooks for leaf in leaves]
    block = Undoing(*(functools.partial(table.update, dict(table)) for table in tables))
    for table in tables:
        table.clear()
    return block


class _Delivery(OwnFunction):
    @staticmethod
    def forward(context: Any, gradients: Sequence[torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        context.gradients = gradients
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> Any:
        return None, *[gradient.detach() for gradient in context.gradients]  # torch copies one that anyone else holds


def _accumulate(leaves: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
    with torch._C._InferenceMode(False), torch.autograd.set_multithreading_enabled(False):
        root = _Delivery.apply(list(gradients), *leaves)  # type: ignore[no-untyped-call]
        torch.autograd.backward(root, root.detach())


def take_back(lent: Sequence[Lent], values: Sequence[Any], bases: dict[int, torch.Tensor]) -> dict[int, Any]:
    """Give the leaves copies of their gradients, and return copies of the values, which may view those.

    ``results.copies_of`` describes ``bases`` and what is returned.
    """
    leaves: list[torch.Tensor] = []
    gradients: list[torch.Tensor] = []
    storages: set[int] = set()
    are_real = True
    for part in map(Lent.remaining, lent):
        leaves += part.leaves
        gradients += part.gradients.tensors
        storages |= part.gradients.storages
        are_real &= part.gradients.are_real
    if not leaves:
        return copies_of(values, bases)
    are_apart = len(storages) == len(gradients) and storages.isdisjoint([*storages_of(values), *bases])
    if are_real and are_apart and next(iter(storages)) in owned:
        copies, fresh = copies_of(values, bases), torch._foreach_mul(gradients, 1)  # all in one call
    else:
        copies = copies_of([*values, *gradients], bases)
        fresh = tuple([copies.get(id(gradient), gradient) for gradient in gradients])
    set_versions(fresh, tuple(map(version_of, gradients)))
    assign(leaves, fresh)
    return copies
