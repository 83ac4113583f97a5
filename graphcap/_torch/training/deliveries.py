"""Gives leaves the gradients that lie in a graph's memory, and exchanges those for copies when the replay ends."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._torch.autograd import OwnFunction
from graphcap._torch.results import copies_of, have_come_before, quick_copies_of, storage_of, storages_of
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
        self._part: tuple[list[bool], Gradients] | None = None

    def only(self, are_kept: list[bool]) -> "Gradients":
        if self._part is None or self._part[0] != are_kept:
            self._part = are_kept, Gradients(itertools.compress(self.tensors, are_kept))
        return self._part[1]


class Lent(NamedTuple):
    """A replay has set the ``grad`` of each of these leaves to a graph's own tensor."""

    leaves: Sequence[torch.Tensor]
    gradients: Gradients
    given: Sequence[torch.Tensor]
    """The leaves have these tensors: the gradients themselves, or aliases that torch's engine has made."""

    def remaining(self) -> "Lent":
        """Leave out the leaves that have been given another ``grad`` since."""
        are_kept = list(map(operator.is_, map(grad_of, self.leaves), self.given))
        return self if all(are_kept) else self.only(are_kept)

    def only(self, are_kept: list[bool]) -> "Lent":
        leaves, given = itertools.compress(self.leaves, are_kept), itertools.compress(self.given, are_kept)
        return Lent(list(leaves), self.gradients.only(are_kept), list(given))


def assign(leaves: Iterable[torch.Tensor], gradients: Iterable[torch.Tensor | None]) -> None:
    any(map(setattr, leaves, _GRAD, gradients))


def deliver(offer: Lent, hooked: Iterable[torch.Tensor], lent: list[Lent]) -> None:
    """Do what a backward pass does with its gradients, and list in ``lent`` those that become a ``grad``.

    The gradients of the ``hooked`` leaves have been through their hooks already.
    """
    leaves, gradients = offer.leaves, offer.given
    if max(map(_holders_of, leaves)) > 1:
        # Something holds a leaf's node, and may have hooked it from C++, as DistributedDataParallel does.
        with _without_hooks(hooked):
            _accumulate(leaves, gradients)
        found = zip(given := list(map(grad_of, leaves)), gradients, strict=True)
        are_taken = [now is not None and now.data_ptr() == own.data_ptr() for now, own in found]
        lent += [offer._replace(given=given).only(are_taken)] if any(are_taken) else []
        return
    olds = list(map(grad_of, leaves))
    if any(are_new := list(map(operator.is_, olds, _NONE))):
        lent.append(new := offer if all(are_new) else offer.only(are_new))
        assign(new.leaves, new.given)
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


def take_back(lent: Sequence[Lent], values: Sequence[Any], bases: dict[int, torch.Tensor] | None) -> dict[int, Any]:
    """Give the leaves copies of their gradients, and return copies of the values, which may view those.

    ``results.copies_of`` describes ``bases`` and what is returned.
    """
    leaves: list[torch.Tensor] = []
    gradients: list[torch.Tensor] = []
    given: list[torch.Tensor] = []
    for part in map(Lent.remaining, lent):
        leaves += part.leaves
        gradients += part.gradients.tensors
        given += part.given
    if not leaves:
        return copies_of(values, bases)
    if bases is None and have_come_before(values) and (both := quick_copies_of([*values, *gradients])) is not None:
        copies, fresh = dict(zip(map(id, values), both, strict=False)), both[len(values) :]
    elif not lie_in(lent, [*storages_of(values), *(bases or ())]) and (own := quick_copies_of(gradients)) is not None:
        copies, fresh = copies_of(values, bases), own
    else:
        copies = copies_of([*values, *given], {} if bases is None else bases)
        fresh = list(map(copies.get, map(id, given), given))
    set_versions(tuple(fresh), tuple(map(version_of, given)))
    assign(leaves, fresh)
    return copies


def lie_in(lent: Sequence[Lent], storages: Collection[int]) -> bool:
    """Tell whether any of these gradients lies in one of the storages with these addresses."""
    return not all(part.gradients.storages.isdisjoint(storages) for part in lent)
