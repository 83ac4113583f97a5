"""Finds the lists that a loop adds to, and puts their items on piles whenever a pass starts.

A replay builds each item anew, and looks at a pile only by statements. So the step's whole state is searched first:
for other holders of an item that is a container, and for iterators that would take items from the list unseen.
"""

import collections
import dis
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

from graphcap._cpython.liveness import Running
from graphcap._guards import places
from graphcap._guards.kinds import Kind
from graphcap._trace.access import Access
from graphcap._trace.sequences import Edits
from graphcap._trace.takeover.fingerprints import Fingerprint, RefNumbers, UnknownState
from graphcap._trace.takeover.iterators import Cursor
from graphcap._trace.takeover.pile_uses import PilePlanner
from graphcap._trace.variables.piles import Pile, Piled, kinds_among
from graphcap._trace.variables.piling import A_LIST, PilingScript

_OF_LISTS: tuple[type, ...] = (type(iter([])), type(reversed([])))
_MOST_NEW_ITEMS = 4096
_DEEPEST_ITEM = 4
_UNSEEN_COPY = dis.opmap.get("LIST_TO_TUPLE")
"""In Python 3.11 this instruction takes the items of a list on the stack, and the tracer is not told."""


def place_of_a_list(*way: Hashable) -> Hashable:
    """Name a list by the depth of a frame or the label of a place, and by the index of each holder from there on."""
    return "list", *way


class Census(Fingerprint):
    """Lists the step's own lists, and counts the holders of each container."""

    def __init__(self, access: Access, ref_numbers: RefNumbers, script: PilingScript) -> None:
        super().__init__(access, ref_numbers, script.recorder.arena.in_use(), script.loans)
        self.lists: dict[int, tuple[Hashable, list[Any]]] = {}
        """This maps the id of a list to the first way that leads to it, and to the list."""
        self.holders = collections.Counter[int]()
        self.exposed: set[int] = set()
        """Something could take items from these lists unseen."""
        self.of_batches: set[int] = set()
        self._way: list[Hashable] = []

    def take(self, chain: Sequence[Running]) -> bool:
        """Return False if some of the step's state cannot be seen."""
        access = self._access
        try:
            for depth, link in enumerate(chain):
                self._way = [depth]
                self.of_frame(link)
            for place in access.written.values():
                self._from(access.source_of(place)[2], [places.get(place.holder, place.key)])
            for ref in access.mutated.values():
                self._from(ref.label, places.snapshot(ref.value))
            for edits in access.sequences.edits.values():
                self._from(edits.ref.label, [args for _, args in edits.calls])
        except (UnknownState, RecursionError):
            return False
        return True

    def _from(self, label: str, values: Sequence[Any]) -> None:
        self._way = [label]
        self._all(values)

    def of(self, value: Any) -> Hashable:
        if type(value) in (list, tuple, dict) and id(value) not in self._access.known:
            self.holders[id(value)] += 1
            variable = self._access.variables.live.get(id(value))
            if type(value) is list and (variable is None or isinstance(variable, Piled)):
                self.lists.setdefault(id(value), (place_of_a_list(*self._way), value))
        return super().of(value)

    def of_frame(self, link: Running) -> Hashable:
        if _UNSEEN_COPY is not None and _UNSEEN_COPY in link.frame.f_code.co_code[::2]:
            self.exposed.update(id(slot.get()) for slot in link.slots() if slot.number in link.stack)
        return super().of_frame(link)

    def _all(self, values: Iterable[Any]) -> Hashable:
        for index, value in enumerate(values):
            self._way.append(index)
            self.of(value)
            self._way.pop()
        return None

    def _insides(self, value: Any, kind: Kind) -> Hashable:
        if type(value) in _OF_LISTS:
            self.exposed.add(id(value.__reduce__()[1][0]))
        elif type(value) is Cursor and value.is_folded:
            self.of_batches.add(id(value.source))
        return super()._insides(value, kind)


class GrowingLists:
    def __init__(self, access: Access, planner: PilePlanner, ref_numbers: RefNumbers) -> None:
        assert planner.script is not None
        self._access, self._planner, self._script, self._ref_numbers = access, planner, planner.script, ref_numbers
        self._variables = access.variables
        self._lengths: dict[Hashable, dict[int, int]] = {}
        """On the last visit of each position, the lists with these ids had these lengths."""

    def begin_pass(self, position: Hashable, chain: Sequence[Running], wanted: Container[Hashable]) -> set[Hashable]:
        """Pile up the lists at the ``wanted`` places. Return the places of others that have grown since last time."""
        census, before = Census(self._access, self._ref_numbers, self._script), self._lengths.get(position, {})
        if not census.take(chain):
            return set()
        live = self._variables.live
        self._lengths[position] = {key: len(items) for key, (_, items) in census.lists.items()}
        plain = [(key, *found) for key, found in census.lists.items() if key not in live]
        grown = {place for key, place, items in plain if len(items) > before.get(key, len(items))}
        if position in self._planner.hints.counts:
            for key, (place, items) in reversed(census.lists.items()):
                if place in wanted or key in live or key in census.of_batches:
                    self._cover(items, census)
            for edits in self._access.sequences.edits.values():
                self._cover_edits(edits, census)
        return grown

    def before_a_batch(self, chain: Sequence[Running]) -> None:
        """Pile up the lists that a loop takes its batches from, as no pass is holding one just now."""
        if (census := Census(self._access, self._ref_numbers, self._script)).take(chain):
            for key, (_, items) in census.lists.items():
                if key in census.of_batches:
                    self._cover(items, census)

    def _cover(self, items: list[Any], census: Census) -> None:
        """Cover as many items of one of the step's own lists as can be."""
        if id(items) in census.exposed or self._variables.borrowed_as(items) is not None:
            return
        was_unpacked = self._script.unpiled.pop(id(items), None) is not None
        if was_unpacked and items:  # each pass would need a path for its own number of items
            self._script.refuse_use(A_LIST)
        old = self._variables.live.get(id(items))
        assert old is None or isinstance(old, Piled)
        covered = 0 if old is None else old.length
        rest = items[covered : covered + _MOST_NEW_ITEMS]
        count = next((at for at, item in enumerate(rest) if not self._may_cover(item, census)), len(rest))
        if (old is None or count) and self._script.is_open:
            variable, items[: covered + count] = self._extend(old, items[:covered], rest[:count])
            self._variables.add(variable, items)

    def _cover_edits(self, edits: Edits, census: Census) -> None:
        """Replace the latest additions to an older list or deque by one edit that extends it by a pile."""
        pile, additions = edits.additions()
        new = [item for items in additions for item in items]
        is_read = id(edits.ref.value) in self._access.inputs.whole
        if not new or is_read or not self._script.is_open or not all(self._may_cover(item, census) for item in new):
            return
        old = None if pile is None else self._variables.live[id(pile)]
        assert old is None or isinstance(old, Piled)
        variable, items = self._extend(old, own := [*(pile or ())], new)
        edits.replace_additions(self._variables.add(variable, Pile(items)), own + new)

    def _extend(self, old: Piled | None, covered: list[Any], new: list[Any]) -> tuple[Piled, list[Any]]:
        operands = self._planner.operands()
        operands.only_moves = True
        listed, kinds = f"[{', '.join(operands.source(item, 1) for item in new)}]", kinds_among(new)
        if old is None:
            return self._script.pile(f"{self._access.inputs.scope.constant(Pile)}({listed})", operands, new, kinds)
        operands.variables.append(old)
        return self._script.pile(f"{old.source}.extended({listed})", operands, covered + new, old.kinds | kinds)

    def _may_cover(self, item: Any, census: Census, depth: int = 0) -> bool:
        if self._planner.is_plain_item(item):
            return True
        variable, key = self._variables.live.get(id(item)), id(item)
        if census.holders[key] != 1 or key in census.exposed or depth > _DEEPEST_ITEM:
            return False
        if isinstance(variable, Piled) and type(item) is list:
            parts = variable.rest()
        elif variable is None and len(item) <= _MOST_NEW_ITEMS and self._variables.borrowed_as(item) is None:
            parts = places.snapshot(item)
        else:
            return False
        return all(self._may_cover(part, census, depth + 1) for part in parts)
