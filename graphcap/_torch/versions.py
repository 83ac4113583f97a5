"""Moves autograd's counts of writes after a launch, as the calls that the graph stands for would have."""

import operator
from collections.abc import Mapping, Sequence

import torch

from graphcap._torch import tensors
from graphcap._torch.picking import items_at

version_of = operator.attrgetter("_version")
_MOST_STEPS = 3
"""To count so many writes one by one takes as long as to read a count and to set it."""


class WriteCounts:
    def __init__(self, writes: Mapping[int, int], given: Sequence[torch.Tensor]) -> None:
        """``writes`` says how far each of a graph's inputs is to move. Inputs that share a count all list it."""
        self._steps, self._written = list(writes.values()), items_at(writes)
        are_few = min(self._steps) > 0 and sum(self._steps) <= _MOST_STEPS * len(writes)
        is_stepwise = are_few and _have_own_counts(self._written(given))
        self._each_write = items_at(at for at, steps in writes.items() for _ in range(steps)) if is_stepwise else None

    def move(self, given: Sequence[torch.Tensor]) -> None:
        if self._each_write is not None:
            tensors.count_writes(self._each_write(given))
        else:
            written = self._written(given)
            tensors.set_versions(written, tuple(map(operator.add, map(version_of, written), self._steps)))


def _have_own_counts(written: Sequence[torch.Tensor]) -> bool:
    """Torch does not say which tensors share a count, so this raises each to see."""
    with tensors.keeping_versions(written):
        expected = [tensor._version + 1 for tensor in written]
        tensors.count_writes(written)
        return list(map(version_of, written)) == expected
