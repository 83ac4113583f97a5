"""Tells what the Python in a sealed call has read, from the stretch of the tracer's log that the call has added."""

import collections
import types
from collections.abc import Iterator
from typing import Any

from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._trace.access import Access
from graphcap._trace.journal import unchanged


class SealedReads:
    def __init__(self, access: Access) -> None:
        self._access = access
        self.originals: dict[tuple[int, Any], object] = {}
        """This has the old value of each place that a sealed call was the first to write."""

    def have_met_a_change(self, read: frozenset[object]) -> bool:
        """Tell whether these reads may have given something else than the step found at its start."""
        access = self._access
        if access.unplaced_writes or (written := access.written_among(read)) is None:
            return True
        for place in written:
            self._guard_a_flag(place)
        firsts = collections.ChainMap(access.first_read, self.originals)
        now = ((place.identity, places.get(place.holder, place.key)) for place in written)
        return any(at not in firsts or not unchanged(firsts[at], value) for at, value in now)

    def _guard_a_flag(self, place: places.Place) -> None:
        """``net.train()`` sets flags without reading them, mostly to what they are already."""
        access = self._access
        if type(place.holder) is not dict or place.identity in access.first_read or place.identity in self.originals:
            return
        before = access.inputs.before[id(place.holder)]
        olds = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
        if type(old := olds.get(place.key)) is bool:
            access.guard(place, old)

    def tensors_among(self, read: frozenset[object]) -> Iterator[Ref]:
        """Return the refs of the older tensors that these reads may have given."""
        known, names, found = self._access.known, [name for name in read if type(name) is str], list[object]()
        for key in (key for key in read if type(key) is int and max(key, ~key) in known):
            owner = known[max(key, ~key)].value
            if type(owner) is types.CellType:
                found.append(places.get(owner, "cell_contents"))
            elif key > 0:
                found += places.snapshot(owner) if kind_of(owner) in CONTAINERS else ()
            else:
                holder = owner if type(owner) is dict else places.instance_dict(owner) or {}
                found += (holder.get(name, places.lookup(type(owner), name)) for name in names)
                found += (places.get(owner, name) for name in names if _is_slot(places.lookup(type(owner), name)))
        refs = (known.get(id(value)) for value in found if kind_of(value) is Kind.TENSOR)
        return iter({ref.name: ref for ref in refs if ref is not None and ref.kind is Kind.TENSOR}.values())


def _is_slot(descriptor: object) -> bool:
    return type(descriptor) is types.MemberDescriptorType
