"""Runs the self-check: a graph's work is also done without the graph, from the same state, and the bytes compared."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._ir.footprints import Span, Spans
from graphcap._torch import generators, pools, tensors

_FURTHER_RUNS = 3
"""After a difference, the reference runs at most so often again, to show whether it repeats itself."""
_MARGIN = 8
"""A graph may be so many times as far from the reference as that is from itself."""
_CHUNK = 1 << 24
"""So many bytes are compared at a time, and a check may leave so many in the allocator's cache."""
UNWRITTEN = 0xFF
"""The reference fills new memory with this byte, where nothing is known to write all of it."""

Work = Callable[[], Sequence[torch.Tensor]]
"""This does the work once, and returns its results."""


def _copies_of(views: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy tensors of bytes, with one kernel for all. Each copy is aligned for any type."""
    copies = list(map(torch.empty_like, views))
    if views:
        torch._foreach_copy_(copies, views)
    return copies


class MemorySnapshot:
    """Holds a copy of some memory. That memory must outlive the snapshot."""

    def __init__(self, device: torch.device, spans: Iterable[Span]) -> None:
        with tensors.outside_modes():
            self._views = [tensors.bytes_at(device, span) for span in Spans(spans).all()]
            self._copies = _copies_of(self._views)

    def restore(self) -> None:
        if self._views:
            with tensors.outside_modes():
                torch._foreach_copy_(self._views, self._copies)


class Written(NamedTuple):
    """The work writes this memory, and the check compares it."""

    span: Span
    dtype: torch.dtype

    @classmethod
    def of_warp(cls, span: Span) -> "Written":
        """Guess the dtype, as an op of Warp's does not say it. Only the gap between two runs depends on the guess."""
        return cls(span, torch.uint8 if (span[1] - span[0]) % 4 else torch.float32)


class _Part(NamedTuple):
    data: torch.Tensor
    """This tensor holds the part's bytes."""
    dtype: torch.dtype
    layout: object = None


@contextlib.contextmanager
def undone(device: torch.device, spans: Iterable[Span]) -> Iterator[None]:
    """Take back what the block writes to this memory, and what it draws."""
    with Undoing(MemorySnapshot(device, spans).restore, generators.rewinder(device)):
        yield


def differences(
    device: torch.device, reference: Work, launch: Work, written: Sequence[Written], has_blanks: bool = False
) -> list[int]:
    """List where a launch differs from the reference: indices into ``written`` and then the results, or -1 for draws.

    If the list is empty, the work has been done once, by ``launch``. Otherwise, and on an exception, it has not been
    done. With ``has_blanks``, the bytes that the reference leaves ``UNWRITTEN`` are not compared.
    """
    reserved = _reserved(device)
    found = _compare(device, reference, launch, written, has_blanks)
    if _reserved(device) > reserved + _CHUNK:
        pools.empty_cache()
    return found


def graphs_agree(
    device: torch.device,
    reference: Callable[[], object],
    launch: Callable[[], object],
    written: Sequence[Written],
    own: Iterable[Span],
) -> bool:
    """Compare two graphs of the same work. If they agree, that work has been done once, and otherwise not at all.

    Both allocate the memory in ``own``. That is overwritten before each launch, so neither finds the other's values.
    """
    with tensors.outside_modes():
        views = [tensors.bytes_at(device, span) for span in Spans(own).all()]

    def afresh(graph: Callable[[], object]) -> list[torch.Tensor]:
        if views:
            with tensors.outside_modes():
                torch._foreach_zero_(views)
                torch._foreach_add_(views, UNWRITTEN)
        graph()
        return []

    return not differences(device, functools.partial(afresh, reference), functools.partial(afresh, launch), written)


def _compare(
    device: torch.device, reference: Work, launch: Work, written: Sequence[Written], has_blanks: bool
) -> list[int]:
    spans = [part.span for part in written]
    before, rewind = MemorySnapshot(device, spans), generators.rewinder(device)
    with tensors.outside_modes():
        views = [tensors.bytes_at(device, span) for span in spans]

    def outcome(work: Work, copies: bool = True) -> list[_Part]:
        results = work()
        with tensors.outside_modes():
            memory = map(_Part, _copies_of(views) if copies else views, [part.dtype for part in written])
            return [*memory, *map(_part_of, results)]

    def start_again() -> None:
        before.restore()
        rewind()

    def again() -> list[_Part]:
        start_again()
        return outcome(reference)

    with Undoing(start_again) as block:
        expected, drawn = outcome(reference), generators.position(device)
        start_again()
        found = outcome(launch, copies=False)
        if generators.position(device) != drawn:
            return [-1]
        if suspects := _unequal(found, expected, has_blanks):
            with undone(device, spans):
                suspects = _beyond_noise({at: _copy_of(found[at]) for at in suspects}, expected, again)
        if not suspects:
            block.undos.clear()
        return suspects


def _copy_of(part: _Part) -> _Part:
    with tensors.outside_modes():
        return part._replace(data=part.data.clone())


def _reserved(device: torch.device) -> int:
    if device.type == "cpu":
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"])


def _part_of(result: torch.Tensor) -> _Part:
    shape, strides = result.shape, result.stride()
    layout = shape, [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and result.numel()]
    values = result.detach() if result.requires_grad else result
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    if not values.is_contiguous():  # in the order of memory, which needs no copy unless it has gaps
        values = values.as_strided(
            [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)], strides
        )
        values = values.permute(sorted(range(len(shape)), key=strides.__getitem__, reverse=True)).contiguous()
    return _Part(values.as_strided((values.numel(),), (1,)).view(torch.uint8), result.dtype, layout)


def _are_alike(part: _Part, other: _Part) -> bool:
    return part[1:] == other[1:] and part.data.device == other.data.device


def _are_all_equal(ours: Sequence[_Part], theirs: Sequence[_Part]) -> bool:
    """Test quickly for the usual case of many small equal parts, where a few ops for each would add up."""
    is_small = sum(part.data.numel() for part in ours) <= _CHUNK and len({part.data.device for part in ours}) == 1
    if not is_small or not all(map(_are_alike, ours, theirs)):
        return False
    return torch.equal(*(torch.cat([part.data for part in side]) for side in (ours, theirs)))


def _unequal(ours: Sequence[_Part], theirs: Sequence[_Part], has_blanks: bool = False) -> list[int]:
    """List the parts whose bytes differ, with only one wait for the device."""
    unequal, owners, flags = set[int](), list[int](), list[torch.Tensor]()
    with tensors.outside_modes():
        if len(ours) == len(theirs) and _are_all_equal(ours, theirs):
            return []
        for at, (part, other) in enumerate(zip(ours, theirs, strict=True)):
            if not _are_alike(part, other):
                unequal.add(at)
                continue
            for start in range(0, part.data.numel(), _CHUNK):
                mine, reference = part.data[start : start + _CHUNK], other.data[start : start + _CHUNK]
                differs = mine != reference
                flags.append((differs & (reference != UNWRITTEN) if has_blanks else differs).any())
                owners.append(at)
        if flags:
            answers = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
            unequal.update(itertools.compress(owners, answers))
    return sorted(unequal)


def _beyond_noise(found: dict[int, _Part], expected: Sequence[_Part], again: Callable[[], list[_Part]]) -> list[int]:
    """List the parts that differ by more than runs of the reference do, as work with atomics does not repeat itself."""
    suspects = list(found)
    if any(found[at][1:] != expected[at][1:] for at in suspects):
        return suspects
    gaps, noise = {at: _gap(found[at], expected[at]) for at in suspects}, dict[int, float]()
    for _ in range(_FURTHER_RUNS):
        other = again()
        for at in _unequal(other, expected):
            noise[at] = max(noise.get(at, 0.0), _gap(other[at], expected[at]))
        # Two runs may agree in one part by chance, so any noise excuses a difference in the last bits.
        allowed = {at: max(_MARGIN * noise.get(at, 0.0), _rounding(expected[at])) for at in suspects if noise}
        suspects = [at for at in suspects if at not in allowed or gaps[at] > allowed[at]]
        if not suspects:
            break
    return suspects


def _chunks_of(part: _Part) -> Iterator[torch.Tensor]:
    for chunk in torch.split(part.data, _CHUNK):
        numbers = chunk.view(part.dtype)
        yield (torch.view_as_real(numbers) if numbers.is_complex() else numbers).double()


def _gap(part: _Part, other: _Part) -> float:
    """Return the largest difference between two parts. It is infinite for integers, where no distance is small."""
    if not (part.dtype.is_floating_point or part.dtype.is_complex):
        return math.inf
    with tensors.outside_modes():
        pairs = zip(_chunks_of(part), _chunks_of(other), strict=True)
        gaps = ((a - b).abs().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0) for a, b in pairs)
        return max(gap.nan_to_num_(math.inf, math.inf).max().item() for gap in gaps)


def _rounding(part: _Part) -> float:
    if not (part.dtype.is_floating_point or part.dtype.is_complex):
        return 0.0
    with tensors.outside_modes():
        largest = max(chunk.nan_to_num(0, 0, 0).abs().max().item() for chunk in _chunks_of(part))
    return largest * torch.finfo(part.dtype).eps * (64 if part.dtype.itemsize > 2 else 4)
