"""Patches changing numbers into kernels whose parameters graphcap does not know, such as torch's.

The calls are captured with a *mark* in place of each number: a value that occurs nowhere else. Wherever the bits of a
mark then stand among a kernel's arguments, each launch writes those of the real number.
"""

import functools
import itertools
import math
import operator
import random
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphcap._cuda.interface import Driver, Handle
from graphcap.errors import CaptureError

_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_FORMS: tuple[Callable[[float], float], ...] = (float, operator.neg, functools.partial(operator.truediv, 1.0))
"""A kernel may be given a number, its negative or its reciprocal."""


def _word(layout: struct.Struct, number: float) -> int:
    return int.from_bytes(layout.pack(number), "little")


def _rounded(number: float) -> float:
    return float(_FLOAT.unpack(_FLOAT.pack(number))[0])


def new_marks(count: int) -> list[float]:
    """Return marks that no aligned address looks like, and whose reciprocals show the precision they were taken in."""
    draw, marks, taken = random.Random(0).uniform, list[float](), set[int]()
    while len(marks) < count:
        mark = draw(0.3, 0.45)
        words = {_word(_FLOAT, form(mark)) for form in _FORMS}
        is_new_and_odd = taken.isdisjoint(words) and all(word % 2 for word in words)
        if is_new_and_odd and _rounded(1 / mark) != _rounded(1 / _rounded(mark)):
            marks.append(mark)
            taken |= words
    return marks


class _Place(NamedTuple):
    """One form of these numbers stands side by side in a kernel's argument, from this offset on."""

    write: Callable[..., None]
    argument: Any
    offset: int
    form: Callable[[float], float]
    numbers: Sequence[int]


class MarkedKernels:
    """Finds the marks in a graph that has been captured, and later puts numbers in their places."""

    def __init__(self, driver: Driver, graph: Handle, marks: Sequence[float], needs_all: bool = True) -> None:
        """A fused graph does not need all of the marks, as it leaves out the ops whose results nothing reads."""
        self._driver, self._all = driver, struct.Struct(f"{len(marks)}d")
        self._places: list[_Place] = []
        self._nodes: list[tuple[Handle, Any, object]] = []
        self._updaters: list[Callable[[], Sequence[object]]] = []
        self._held: bytes | None = None
        """The kernels have these numbers now."""
        words = {
            layout: {_word(layout, form(mark)): (form, at) for at, mark in enumerate(marks) for form in _FORMS}
            for layout in (_FLOAT, _DOUBLE)
        }
        for node, kind in driver.nodes_of(graph):
            if kind == "KERNEL":
                params, arguments, owner = driver.copy_of_params(node)
                if places := [place for argument in arguments for place in _places_in(argument, words)]:
                    self._places += places
                    self._nodes.append((node, params, owner))
        if needs_all and len({number for place in self._places for number in place.numbers}) < len(marks):
            raise CaptureError("a changing number is not among the arguments of its kernels")

    def connect(self, executable: Handle) -> None:
        self._updaters = [self._driver.updater(executable, node, params) for node, params, _ in self._nodes]

    def patch(self, numbers: Sequence[float]) -> bool:
        """Give the next launch these numbers. Return False for one that torch may treat in a way of its own."""
        try:
            if (packed := self._all.pack(*numbers)) == self._held:
                return True
            self._held = None  # this may be interrupted
            if not math.isfinite(sum(numbers)):
                return False
            for write, argument, offset, form, wanted in self._places:
                write(argument, offset, *map(form, map(numbers.__getitem__, wanted)))
        except (ArithmeticError, struct.error):
            return False
        with self._driver.current():
            if any(update()[0] for update in self._updaters):
                return False
        self._held = packed
        return True


def _places_in(argument: Any, words: dict[struct.Struct, dict[int, Any]]) -> Iterator[_Place]:
    for layout, known in words.items():
        whole = memoryview(bytes(argument)[: len(argument) // layout.size * layout.size])
        found = enumerate(map(known.get, whole.cast("I") if layout is _FLOAT else whole.cast("Q")))
        for form, group in itertools.groupby(found, lambda item: item[1] and item[1][0]):
            if form is not None:
                places, marks = zip(*group, strict=True)
                write = struct.Struct(f"<{len(marks)}{layout.format[1:]}").pack_into
                yield _Place(write, argument, places[0] * layout.size, form, [number for _, number in marks])
