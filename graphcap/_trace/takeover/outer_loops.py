"""Foresees the counts of the loops around a folded one, which a trace that ends after a few passes never sees change.

Without this, the end of the first epoch would show new counts, and all the paths so far would be traced again.
"""

import dis
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any

from graphcap._cpython.bytecode import table_of
from graphcap._cpython.liveness import Running, loops_around
from graphcap._guards import places
from graphcap._guards.kinds import NUMBERS, Kind, kind_of
from graphcap._guards.places import Place
from graphcap._trace.access import Access
from graphcap._trace.takeover.batches import RANGE_ITERATOR


def loops_of(chain: Sequence[Running]) -> Iterator[tuple[int, int]]:
    """Yield the depth of the frame and the offset at which a pass starts, for each loop that the step is in."""
    return (
        (depth, start) for depth, link in enumerate(chain) for start in loops_around(link.frame.f_code, link.offset)
    )


def likely_counts(access: Access, chain: Sequence[Running]) -> set[Hashable]:
    """Return the variables of the loops over ranges, and the labels of the attributes that any loop adds to."""
    found = set[Hashable]()
    for depth, start in loops_of(chain):
        link, code = chain[depth], chain[depth].frame.f_code
        head, first = _head_of(code, start)
        held = {slot.number: slot.get() for slot in link.slots()}
        is_over_a_range = type(held.get(table_of(code).top_at(start) - 1)) is RANGE_ITERATOR
        if is_over_a_range and first.opname in ("STORE_FAST", "STORE_DEREF"):
            found |= {(depth, first.arg)} if first.arg in held else set()
        inside = (item for item in table_of(code).instructions() if head.offset < item.offset < head.argval)
        names = {item.name for item in inside if item.loads_a_counter and item.opname == "LOAD_ATTR"}
        found.update(access.source_of(place)[2] for place in numbers_of(access, [link]) if place.key in names)
    return found


def _head_of(code: CodeType, start: int) -> tuple[dis.Instruction, dis.Instruction]:
    """Return the instruction that advances a loop, and the one that stores its item."""
    listing = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    at = next(at for at, item in enumerate(listing) if item.offset >= start)
    return listing[at - 1], listing[at]


def numbers_of(access: Access, chain: Sequence[Running]) -> Iterator[Place]:
    """Yield the attributes that hold numbers, of the older objects in the frames' local variables."""
    owners: Iterator[Any] = (slot.get() for link in chain for slot in link.slots())
    for owner in owners:
        if kind_of(owner) is Kind.OBJECT and id(owner) in access.known and (state := places.instance_dict(owner)):
            names = [name for name, value in state.items() if type(value) in NUMBERS and type(name) is str]
            plain = (name for name in names if not hasattr(type(places.lookup(type(owner), name)), "__set__"))
            yield from (Place(owner, state, name, True) for name in plain)
