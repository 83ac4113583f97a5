"""Hints: what the earlier traces of a step have shown about how to trace it."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple


class Hints(NamedTuple):
    """The defaults are the cheapest way to trace. All the traces of one plan have the same hints."""

    calls_getters: bool = False
    """Each read of a native property is a statement. Otherwise it is guarded."""
    fixes_sizes: bool = False
    """A variable that sizes Warp's work has a path for each value. Otherwise that work is a host call."""
    unsteady: frozenset[Hashable] = frozenset()
    """At these lines an upload has changed its size, or a test on the host its outcome. Neither is counted on again.

    It also has each ``autograd.Function`` that needs the host, and so is to be called untraced, and the
    label of each weight that has been given a hook.
    """
    is_on_gpu: bool = False
    """Work for the CPU is a host call even before the first work for the GPU has come."""
    lends: bool = True
    """Warp's work on a tensor of a fixed size is recorded as ops. Otherwise each such call is a host call."""
    skips: bool = True
    """The body of ``skip_unless`` is a conditional. Otherwise it always runs, as it does eagerly."""
    size_revision: int = 0
    """This counts the plans that have been wrong about which sizes vary."""
    counts: Mapping[Hashable, frozenset[Hashable]] = {}
    """This maps a position in a loop to the places in which the loop keeps count, which are to hold variables."""
    loops: frozenset[tuple[int, int]] = frozenset()
    """These loops have a join at the start of each pass. Each goes by the id of its code, and that offset."""
    batches: frozenset[Hashable] = frozenset()
    """These loops take their items by a cursor, and these calls make tuples of batches that are not unpacked."""
    folds: bool = True
    """Loops that run backward passes are to become one body. This is False once that has been tried in vain."""
    crowded: frozenset[Hashable] | None = frozenset()
    """These positions have counts because many passes have branched there. It is None once that was tried in vain."""
