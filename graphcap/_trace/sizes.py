"""Finds the sizes that vary between calls, by comparing the tensors of a trace with those of earlier traces.

A dimension of an input that has had another size is *free*: the guard takes any size there, and the calls on that
tensor vary with it. Which of their results still keep their size, as that of attention over a growing cache does, is
guessed in the same way. A test in the plan makes sure of each guess.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._guards.refs import Ref
from graphcap._ir.statements import LEAST_FREE_SIZE

Dims = frozenset[int]
Shape = tuple[int, ...]
FreeDims = dict[int, Dims]
"""This maps the number of an input's ref to the dimensions that a plan leaves free in it."""

STRIDES = -1
"""This stands among the free dimensions if the strides have differed."""
_MOST_SKETCHES = 6
_MOST_WRONG_GUESSES = 2


class Extent(NamedTuple):
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: Any) -> "Extent":
        shape, strides, *_ = _torch.tensors.extent(tensor)
        return cls(tuple(shape), strides)

    def differences(self, other: "Extent") -> Dims:
        if len(self.shape) != len(other.shape):
            return frozenset((STRIDES, *range(len(self.shape))))
        sizes = (dim for dim, size in enumerate(self.shape) if size != other.shape[dim])
        return frozenset((*sizes, *(STRIDES,) * (self.strides != other.strides)))


class Sketch(NamedTuple):
    """One trace has met tensors of these extents."""

    inputs: dict[Hashable, Extent]
    """These go by their labels, and by how many with the same label have come before."""
    results: dict[Hashable, Extent]
    """These go likewise by the line and the name of a call."""


class SizeHistory:
    """Keeps what the earlier traces of one instance have shown."""

    def __init__(self) -> None:
        self.sketches: deque[Sketch] = deque(maxlen=_MOST_SKETCHES)
        self.patience = 1
        """An input must have had so many other extents before it is left free."""
        self.wrong_guesses = 0

    def free_dims(self, key: Hashable, now: Extent) -> Dims:
        olds = {sketch.inputs.get(key, now) for sketch in self.sketches}
        olds = {old for old in olds if old != now and len(old.shape) == len(now.shape)}
        return frozenset().union(*map(now.differences, olds)) if len(olds) >= self.patience else frozenset()


class Sizes:
    """Compares one trace with the history, and sketches it for the next."""

    def __init__(self, history: SizeHistory | None, decided: FreeDims, number_of: Callable[[Ref], int]) -> None:
        """Without a ``history`` all sizes are fixed. The traces of a plan share ``decided``, so that they agree."""
        self._history, self._decided, self._number_of = history, decided, number_of
        self.sketch, self._counts = Sketch({}, {}), Counter[Hashable]()
        self._alike = list(history.sketches if history else ())
        """These traces have differed from this one in no input, but for its free dimensions."""
        self._with_other_sizes: set[int] = set()
        """These are the ids of the sketches that have differed there."""
        self.has_free_dims = False
        self.is_outdated = False
        """A dimension that the plan has fixed has been seen to vary since."""

    def meet(self, ref: Ref) -> Dims:
        """Note an input, and return its free dimensions."""
        if self._history is None or type(ref.value) is not _torch.loaded().Tensor or ref.is_ignored:
            return frozenset()
        now = self.sketch.inputs[key := self.count(ref.label)] = Extent.of(ref.value)
        varying = self._history.free_dims(key, now)
        free = _large_enough(self._decided.setdefault(self._number_of(ref), varying), now)
        self.is_outdated |= not _large_enough(varying, now) <= free
        self.has_free_dims |= bool(free)
        self._alike = [old for old in self._alike if now.differences(old.inputs.get(key, now)) <= free | {STRIDES}]
        self._with_other_sizes.update(id(old) for old in self._alike if free and old.inputs.get(key, now) != now)
        return free

    def count(self, kind: Hashable) -> Hashable:
        """Return the key under which all traces know the next input or call of this kind."""
        self._counts[kind] += 1
        return kind, self._counts[kind]

    def note_result(self, key: Hashable, tensor: Any) -> Dims | None:
        """Return the dimensions in which a call's result has differed, or None if no earlier trace can tell."""
        if self._history is None:
            return None
        now = self.sketch.results[key] = Extent.of(tensor)
        knowing = [old for old in self._alike if key in old.results] if self._with_other_sizes else []
        if self._history.wrong_guesses > _MOST_WRONG_GUESSES or self._with_other_sizes.isdisjoint(map(id, knowing)):
            return None
        olds = [old.results[key] for old in knowing]
        has_one_rank = all(len(old.shape) == len(now.shape) for old in olds)
        return frozenset().union(*map(now.differences, olds)) if has_one_rank else None


def _large_enough(dims: Dims, extent: Extent) -> Dims:
    """Other strides that come with a plan of their own are no reason to leave an input free."""
    sizes = {dim for dim in dims if 0 <= dim < len(extent.shape) and extent.shape[dim] >= LEAST_FREE_SIZE}
    return frozenset((*sizes, STRIDES)) if sizes or dims == {STRIDES} else frozenset()
