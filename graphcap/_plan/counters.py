"""Finds the numbers that change. A trace must treat them as variables, or its guard would miss on every call.

There are two ways to find one:

1. The code adds to it, as in ``self.t += dt``. That shows before any trace (``Reads._is_counter``).
2. Its place is seen to hold different numbers. This module compares calls, and ``_trace/takeover/loops.py`` compares
   the passes of a loop.
"""

from collections import Counter, defaultdict
from typing import Any

from graphcap import _torch
from graphcap._guards.guards import Guard, Guarded, describe
from graphcap._guards.kinds import Kind, is_numeric, kind_of

MANY_VALUES = 4
"""A number with fewer values is served best by a graph for each, as a variable takes some calls out of the graphs."""


class Counters:
    def __init__(self) -> None:
        self.labels: set[str] = set()
        """Traces treat the numbers with these labels as variables."""
        self.moving: set[str] = set()
        """The arrays and tensors with these labels have had many addresses. Traces do without those where they can."""
        self._addresses: defaultdict[str, set[object]] = defaultdict(set)
        self._values: defaultdict[tuple[str, ...], set[object]] = defaultdict(set)
        """These are the values that each check has met. A check goes by its label, and then those of its numbers."""
        self._changes: Counter[str] = Counter()
        """The containers with these labels have so often had other numbers in them, at the same length."""

    def note_trace(self, guard: Guard, overwritten: set[str]) -> None:
        """Note the values that a trace requires. ``overwritten`` has the labels of all that its call has changed."""
        for key, value in {_key(about): about.number for about in guard.about if about.numbers}.items():
            self._values[key].add(value)
            is_flag = type(value) is int and value in (0, 1)  # it is likely to be back on the call after next
            if not is_flag:
                self.labels |= overwritten.intersection(key[1:])

    def note_miss(self, about: Guarded, value: object) -> None:
        """Once a number has had many values, all that have had two become variables, so that one trace serves all."""
        if about.kind in (Kind.ARRAY, Kind.TENSOR) and kind_of(value) is about.kind:
            self._note_address(about.label, value)
        if type(value) is list and about.was == describe(value) and any(map(is_numeric, value[:MANY_VALUES])):
            self._changes[about.label] += 1
            if self._changes[about.label] + 1 >= MANY_VALUES:
                self.labels.add(about.label)
        if not self.labels.issuperset(about.numbers) and kind_of(value) is Kind.VALUE and is_numeric(value):
            self._values[_key(about)].add(value)
            if len(self._values[_key(about)]) >= MANY_VALUES:
                self.labels.update(label for key, seen in self._values.items() if len(seen) > 1 for label in key[1:])

    def _note_address(self, label: str, value: Any) -> None:
        is_array = kind_of(value) is Kind.ARRAY
        if label not in self.moving and (is_array or _torch.tensors.is_ordinary(value)):
            self._addresses[label].add(value.ptr if is_array else _torch.tensors.address(value))
            if len(self._addresses[label]) + 1 >= MANY_VALUES:  # the first trace had one too
                self.moving.add(label)


def _key(about: Guarded) -> tuple[str, ...]:
    return about.label, *about.numbers
