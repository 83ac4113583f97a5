"""Notes what the step itself saw and stored, to tell its writes from those of another thread or a signal handler.

A plan takes its effects from what the call left behind, so it would repeat such a write on every replay. And a value
that changed between two reads would be guarded as the first and used as the second.
"""

from collections.abc import Sequence
from typing import Any

from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import NUMBERS
from graphcap._guards.places import MISSING, Place
from graphcap._guards.refs import Ref
from graphcap._trace.journal import same_items, unchanged
from graphcap._trace.sequences import Sequences
from graphcap._warp import warp_types

UNKNOWN = object()
"""This stands for a stored value that C code will come up with."""


class ExpectedState:
    def __init__(self) -> None:
        self._values: dict[tuple[int, Any], tuple[Place, Any]] = {}
        self._contents: dict[int, list[Any]] = {}
        self.were_there: dict[tuple[int, Any], bool] = {}
        """This says for each written place whether it held anything before."""
        self.changing: list[Any] = []
        """The running instruction changes these containers in some way."""
        self.edits_bytes = False

    def note_read(self, place: Place, value: object) -> None:
        self._values.setdefault(place.identity, (place, value))

    def note_store(self, place: Place, value: object) -> None:
        if place.identity not in self.were_there:
            self.were_there[place.identity] = places.get(place.holder, place.key) is not MISSING
        self._values[place.identity] = place, value
        self._contents.pop(id(place.holder), None)

    def note_contents(self, containers: Sequence[Any]) -> None:
        """The instruction that changed these has ended."""
        self._contents.update((id(container), places.snapshot(container)) for container in containers)

    def numbers(self) -> list[tuple[Place, Any]]:
        """List the named places in which the step has seen or left a number, each with that number."""
        return [item for item in self._values.values() if type(item[1]) in NUMBERS and type(item[0].key) is str]

    def discrepancy(self, inputs: Inputs, sequences: Sequences, mutated: dict[int, Ref]) -> Place | Ref | None:
        for (holder, _), (place, value) in self._values.items():
            if value is not UNKNOWN and holder not in mutated and not _holds(place, value):
                return place
        untouched = {holder: items for holder, items in inputs.listed.items() if holder not in inputs.before}
        for holder, items in (untouched | self._contents).items():
            if not same_items(items, places.snapshot(inputs.known[holder].value)):
                return inputs.known[holder]
        for (holder, index), (ref, item) in sequences.seen.items():
            is_there = -len(ref.value) <= index < len(ref.value)
            if holder not in inputs.before and not (is_there and unchanged(item, ref.value[index])):
                return ref
        changed = (ref for ref, old in inputs.raw if warp_types.raw_value(ref.value) != old)
        return None if self.edits_bytes else next(changed, None)


def _holds(place: Place, value: object) -> bool:
    now = places.get(place.holder, place.key)
    # A slot of a class written in C may make a new object for each read.
    return unchanged(value, now) or now is not places.get(place.holder, place.key)
