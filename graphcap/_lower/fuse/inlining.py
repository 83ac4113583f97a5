"""Decides which assignments are stored, and which are computed again inside those that read them.

An assignment is stored if its memory is live, or if torch's own kernel reads it. Any other is *inlined* into its
readers where that is right and cheap. Stores keep the order of the program, so inlining is right as long as nothing has
overwritten the memory that the inlined expression reads.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from graphcap._ir.footprints import Span, Spans
from graphcap._ir.heard import Buffer, View, Work, views_in
from graphcap._ir.ops import whole_footprint
from graphcap._lower.fuse.expressions import Access, Assignment, Expression

_MOST_STEPS = 320
"""One element of an assignment has at most about so many steps, which bounds the time to compile it."""
_MOST_REPEATED = 1 << 23
"""A device does so many steps in the time that a further kernel would take."""
_TRIVIAL = 8
_LOAD = 3
"""A load counts as so many steps."""


@dataclasses.dataclass(eq=False)
class Definition:
    """An assignment at its place in the program."""

    assignment: Assignment
    work: Work
    epoch: int
    """So many kernels that are not fused come before it."""
    loads: dict[View, list[Access]] = dataclasses.field(default_factory=dict)
    shifts: dict[Access, set[Hashable]] = dataclasses.field(default_factory=dict)
    """A load in the pieces of a choice has the places of these, as each piece counts from its own start."""
    weight: int = 0
    sources: dict[View, "Definition"] = dataclasses.field(default_factory=dict)
    """These have written all of an operand, last."""
    needs: list["Definition"] = dataclasses.field(default_factory=list)
    """These have written parts of its other operands."""
    readers: int = 0
    is_stored: bool = False
    is_only_stored: bool = False
    """No reader may compute it again."""
    inlined: dict[View, "Definition"] = dataclasses.field(default_factory=dict)
    versions: dict[View, int] = dataclasses.field(default_factory=dict)
    """Each operand that is read from memory has the place of the last store to that memory."""
    regions: set[Span] = dataclasses.field(default_factory=set)
    """It reads this memory, itself or through what it inlines."""
    terms: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)
    """This has the weight of each definition that one element needs, once for each index at which it is needed."""
    place: int = 0

    def __post_init__(self) -> None:
        for part in self.assignment.parts():
            self.weight += _LOAD if part.kind == "load" else bool(part.operands)
            if part.kind == "load":
                self.loads.setdefault(part.data.tensor, []).append(part.data)
        for shift, piece in _pieces_of(self.assignment.value):
            for access in _loads_in(piece):
                self.shifts.setdefault(access, set()).add(shift)

    @property
    def size(self) -> int:
        return math.prod(self.assignment.shape)


Item = Definition | Work


def _loads_in(value: Expression) -> list[Access]:
    return [part.data for part in value.walk() if part.kind == "load"]


def _pieces_of(value: Expression) -> Iterator[tuple[Hashable, Expression]]:
    """Yield the pieces of a choice with their places, apart from those that have only one index along its axis."""
    axis, lengths = value.data if value.kind == "choice" else (0, ())
    for start, length, piece in zip(itertools.accumulate((0, *lengths)), lengths, value.operands, strict=False):
        if length > 1:
            yield (axis, start), piece


def covers(whole: View, part: View) -> bool:
    """Tell whether each byte of ``part`` is one of ``whole``'s, in the same buffer."""
    if whole.is_dense:
        return whole.span[0] <= part.span[0] and part.span[1] <= whole.span[1]
    return whole.span == part.span and whole.itemsize == part.itemsize and whole.steps == part.steps


_Write = tuple[int, int, View, Definition | None]
"""A write has the two ends of its span at hand, as a buffer may have thousands."""


class _Writes:
    """Keeps the writes to each buffer that may still be read. One by torch's own kernel has no definition."""

    def __init__(self) -> None:
        self.by_buffer: defaultdict[Buffer, list[_Write]] = defaultdict(list)

    def within(self, view: View) -> list[_Write]:
        start, end = view.span
        return [write for write in self.by_buffer[view.buffer] if write[0] < end and start < write[1]]

    def store(self, writes: Iterable[_Write]) -> None:
        for _, _, _, definition in writes:
            if definition is not None:
                definition.is_stored = True

    def define(self, definition: Definition) -> None:
        for tensor in definition.loads:
            writes = self.within(tensor)
            view, last = writes[-1][2:] if writes else (tensor, None)
            is_whole = last is not None and view.dtype == tensor.dtype and covers(view, tensor)
            if is_whole and last is not None and last.assignment.target and not last.assignment.target.gathered:
                definition.sources[tensor] = last
            else:
                definition.needs += (other for _, _, _, other in writes if other is not None)
        if (target := definition.assignment.target) is None:
            definition.is_stored = True
            return
        whole, (start, end), writes = target.tensor, target.tensor.span, self.by_buffer[target.tensor.buffer]
        if not target.gathered:
            writes[:] = [old for old in writes if old[0] < start or end < old[1] or not covers(whole, old[2])]
        writes.append((start, end, whole, definition))

    def run(self, work: Work) -> None:
        """Torch's kernel may write only a part of an operand, so all that it is given must be in memory."""
        footprint = whole_footprint(work.op)
        if work.heard is not None and not footprint.writes_all:
            for view in (*views_in(work.heard.arguments), *work.heard.outputs):
                self.store(self.within(view))
            for view in work.heard.outputs:
                self.by_buffer[view.buffer].append((*view.span, view, None))
            return
        used, is_unknown = Spans((*footprint.reads, *footprint.writes)), footprint.reads_all or footprint.writes_all
        for buffer, writes in self.by_buffer.items():
            if is_unknown or used.overlaps((buffer.start, buffer.end)):
                self.store(writes)
                writes.clear()


def link(items: Sequence[Item]) -> list[Item]:
    """Find the definitions behind each operand, and those that must be stored. Return the items that are needed."""
    writes = _Writes()
    for item in items:
        writes.define(item) if isinstance(item, Definition) else writes.run(item)
    for buffer, last in writes.by_buffer.items():
        writes.store(last if buffer.is_live else ())
    needed: list[Item] = []
    for item in reversed(items):
        if isinstance(item, Definition):
            if not item.is_stored and not item.readers:
                continue
            for other in item.needs:
                other.is_stored = True
            for other in set(item.sources.values()):
                other.readers += 1
        needed.append(item)
    return needed[::-1]


def decide(items: Sequence[Item]) -> None:
    """Fill in what each definition inlines. To store one more may spoil what an earlier pass has decided."""
    definitions = [item for item in items if isinstance(item, Definition)]
    tensors = [tensor for each in definitions for tensor in each.loads]
    tensors += (each.assignment.target.tensor for each in definitions if each.assignment.target)
    memory = Spans((tensor.buffer.start, tensor.buffer.end) for tensor in tensors)
    while not _Pass(memory).is_final(items):
        pass


class _Pass:
    def __init__(self, memory: Spans) -> None:
        self._memory, self._has_stored_more = memory, False
        self._stores: dict[Span, int] = {}
        """This has the place of the last store to each region of memory."""
        self._barrier = 0

    def is_final(self, items: Sequence[Item]) -> bool:
        for place, item in enumerate(items, 1):
            if isinstance(item, Definition):
                self._decide(item, place)
                if item.is_stored and item.assignment.target is not None:
                    self._stores[self._region_of(item.assignment.target.tensor)] = place
            elif (footprint := whole_footprint(item.op)).writes_all:
                self._barrier = place
            else:
                self._stores.update(
                    (region, place) for span in footprint.writes for region in self._memory.meeting(span)
                )
        return not self._has_stored_more

    def _region_of(self, tensor: View) -> Span:
        region = self._memory.around((tensor.buffer.start, tensor.buffer.end))
        assert region is not None
        return region

    def _version(self, region: Span) -> int:
        return max(self._stores.get(region, 0), self._barrier)

    def _decide(self, reader: Definition, place: int) -> None:
        reader.place, reader.terms = place, {(place, 0): reader.weight}
        reader.inlined, reader.versions, reader.regions = {}, {}, set()
        for tensor, source in sorted(reader.sources.items(), key=lambda pair: len(pair[1].terms)):
            if self._may_inline(source, reader, len(reader.loads[tensor])):
                terms = reader.terms | _terms_through(source, reader, tensor)
                if sum(terms.values()) <= max(_MOST_STEPS, 2 * reader.weight):
                    reader.terms, reader.inlined[tensor] = terms, source
                    reader.regions |= source.regions
                    continue
            self._has_stored_more |= not source.is_stored
            source.is_stored = True
        for tensor in reader.loads.keys() - reader.inlined.keys():
            reader.regions.add(region := self._region_of(tensor))
            reader.versions[tensor] = self._version(region)

    def _may_inline(self, source: Definition, reader: Definition, loads: int) -> bool:
        if source.is_only_stored or any(self._version(region) >= source.place for region in source.regions):
            return False
        steps, is_shared = sum(source.terms.values()), source.is_stored or source.readers > 1
        if is_shared and source.epoch != reader.epoch and steps > _TRIVIAL:  # each kernel would do it once more
            return False
        return (steps - _LOAD) * (reader.size * loads - source.size * (not is_shared)) <= _MOST_REPEATED


def _terms_through(source: Definition, reader: Definition, tensor: View) -> dict[tuple[int, int], int]:
    """Two ways to a definition need the same element of it if they go through the same views, pieces and indices.

    To take different elements for one would let the work of a thread double with each round of a loop, unnoticed.
    """
    assert source.assignment.target is not None
    own, terms = _layout(source.assignment.target.view), dict[tuple[int, int], int]()
    for access in reader.loads[tensor]:
        indices = [index for item in access.gathered for index in _loads_in(item.position)]
        picks = tuple([(index.view, reader.sources.get(index.tensor)) for index in indices])
        for shift in reader.shifts.get(access, [None]):
            if (layout := _layout(access.view)) == own and not picks and shift is None:
                terms |= source.terms
            else:
                way = hash((layout, own, picks, shift))
                terms |= {(place, hash((old, way))): weight for (place, old), weight in source.terms.items()}
    return terms


def _layout(view: View) -> Hashable:
    strides = [stride * (extent > 1) for extent, stride in zip(view.shape, view.strides, strict=True)]
    return view.shape, tuple(strides), view.offset
