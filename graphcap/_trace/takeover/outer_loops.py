"""Foresees the counts of the loops around a folded one, which a trace that ends after a few passes never sees change.

Without this, the end of the first epoch would show new counts, and all the paths so far would be traced again.
"""

import dis
import itertools
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any

from graphcap._cpython.bytecode import slot_names, table_of
from graphcap._cpython.liveness import Running, loops_around
from graphcap._guards import places
from graphcap._guards.kinds import NUMBERS, Kind, kind_of
from graphcap._guards.places import Place
from graphcap._trace.access import Access
from graphcap._trace.takeover.batches import RANGE_ITERATOR
from graphcap._trace.takeover.growing_lists import place_of_a_list


def loops_of(chain: Sequence[Running]) -> Iterator[tuple[int, int]]:
    """Yield the depth of the frame and the offset at which a pass starts, for each loop that the step is in."""
    return (
        (depth, start) for depth, link in enumerate(chain) for start in loops_around(link.frame.f_code, link.offset)
    )


def likely_counts(access: Access, chain: Sequence[Running]) -> set[Hashable]:
    """Return the places of the variables of loops over ranges, and of the attributes and lists that a loop adds to."""
    found = set[Hashable]()
    for depth, start in loops_of(chain):
        link, table = chain[depth], table_of(chain[depth].frame.f_code)
        body, held = _body_of(link.frame.f_code, start), {slot.number: slot.get() for slot in link.slots()}
        is_over_a_range = table.announces(start) and type(held.get(table.top_at(start) - 1)) is RANGE_ITERATOR
        if is_over_a_range and body[0].opname in ("STORE_FAST", "STORE_DEREF") and body[0].arg in held:
            found.add((depth, body[0].arg))
        inside = (item for item in table.instructions() if start <= item.offset <= body[-1].offset)
        names = {item.name for item in inside if item.loads_a_counter and item.opname == "LOAD_ATTR"}
        found.update(access.source_of(place)[2] for place in numbers_of(access, [link]) if place.key in names)
        appended, variables = _appended_to(body), slot_names(link.frame.f_code)
        for index, (number, value) in enumerate(held.items()):
            if type(value) is list and not value and number < len(variables) and variables[number] in appended:
                found.add(place_of_a_list(depth, index))
    return found


def _body_of(code: CodeType, start: int) -> list[dis.Instruction]:
    """Return the instructions of the loop whose passes start at this offset."""
    listing = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    at = next(at for at, item in enumerate(listing) if item.offset >= start)
    return [item for item in listing[at:] if item.offset < listing[at - 1].argval]


def _appended_to(body: Sequence[dis.Instruction]) -> set[str]:
    """Return the local variables whose ``append`` is called. One instruction may load two, the receiver last."""
    pairs = itertools.pairwise(body)
    loaded = (load.argval for load, method in pairs if "LOAD_FAST" in load.opname and method.argval == "append")
    return {name[-1] if type(name) is tuple else name for name in loaded}


def numbers_of(access: Access, chain: Sequence[Running]) -> Iterator[Place]:
    """Yield the attributes that hold numbers, of the older objects in the frames' local variables."""
    owners: Iterator[Any] = (slot.get() for link in chain for slot in link.slots())
    for owner in owners:
        if kind_of(owner) is Kind.OBJECT and id(owner) in access.known and (state := places.instance_dict(owner)):
            names = [name for name, value in state.items() if type(value) in NUMBERS and type(name) is str]
            plain = (name for name in names if not hasattr(type(places.lookup(type(owner), name)), "__set__"))
            yield from (Place(owner, state, name, True) for name in plain)
