"""The self-check of a graph that holds torch ops beside Warp's, and the cuts that make it possible."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import warp as wp

from graphcap import _torch
from graphcap._cpython.interrupts import is_interrupt
from graphcap._ir.causes import Cause, Code
from graphcap._ir.footprints import Span, Spans
from graphcap._ir.ops import Op, can_be_undone, flatten, issue_all, lasting_writes


class Temporaries(NamedTuple):
    """The memory that a call's torch ops made."""

    spans: Spans
    kept: Collection[Span]
    """That which the call returns or keeps."""


def has_torch(ops: Sequence[Op]) -> bool:
    return any(op.primitive.is_torch for op in flatten(ops))


def checkable_runs(ops: Sequence[Op]) -> Iterator[tuple[bool, list[Op]]]:
    """Cut ops so that those which cannot be run twice share no graph with torch's. False: no graph can hold the run."""
    if not has_torch(ops):
        yield True, list(ops)
        return
    kinds: list[tuple[str, Op]] = []
    for is_torch, group in itertools.groupby(ops, lambda op: has_torch([op])):
        run = list(group)
        if is_torch:
            kinds += (("checked" if can_be_undone(op) else "between", op) for op in run)
        else:
            kinds += zip(itertools.repeat("checked" if all(map(can_be_undone, run)) else "warp"), run)
    for kind, pairs in itertools.groupby(kinds, lambda pair: pair[0]):
        yield kind != "between", [op for _, op in pairs]


def _results_of(op: Op) -> Sequence[Span]:
    primitive: Any = op.primitive
    return primitive.call.results if primitive.is_torch else ()


def _writes_of(op: Op) -> list[Span]:
    return [*lasting_writes(op), *_results_of(op)]


def live_after(later: Sequence[Op], temporaries: Temporaries) -> list[Span]:
    """The temporaries whose contents these ops, or the caller after them, may look at."""
    live, overwritten = list[Span](), set[Span | None]()
    for op in flatten(later):
        blocks = ((span, temporaries.spans.around(span)) for span in op.primitive.spans(op))
        live += (span for span, block in blocks if block is not None and block not in overwritten)
        overwritten.update(map(temporaries.spans.around, _results_of(op)))
    return live + [span for span in temporaries.kept if temporaries.spans.around(span) not in overwritten]


class Check:
    """For one graph. A dead temporary is not compared, as a captured op may have used its memory for scratch."""

    def __init__(self, device: wp.Device, later: Sequence[Op], temporaries: Temporaries, failures: list[Cause]) -> None:
        """``later``: the ops that follow the graph. ``failures`` gets the cause if it has to be dropped."""
        self._device, self._later, self._temporaries, self.failures = device, later, temporaries, failures

    def __call__(self, launch: Callable[[int | None], object], ops: Sequence[Op], stream: int | None) -> Cause | None:
        """Launch the graph. If that gives a cause, the work has not been done. The caller is ``alone``."""
        torch, flat, made = _torch.loaded(), list(flatten(ops)), self._temporaries.spans
        live = Spans(live_after(self._later, self._temporaries))
        dtypes = {span: dtype for op in flat if op.primitive.is_torch for span, dtype in _dtypes_of(op)}
        writes = [span for op in flat for span in _writes_of(op)]
        in_pool = Spans(span for span in writes if made.overlaps(span))
        compared = [
            *Spans(span for span in writes if not made.overlaps(span)).all(),
            *filter(in_pool.overlaps, live.all()),
        ]
        scratch = [*writes, *(span for op in flat for span in op.primitive.spans(op) if made.overlaps(span))]
        device, check = torch.device(self._device.alias), _torch.self_check

        def unequal_among(spans: Sequence[Span]) -> list[Span]:
            written = [check.Written(at, dtypes[at]) if at in dtypes else check.Written.of_warp(at) for at in spans]
            found = check.differences(device, _work(issue_all, ops, stream), _work(launch, stream), written, scratch)
            return [spans[at] if at >= 0 else (0, 0) for at in found]

        try:
            with _torch.primitives.on_stream(self._device, stream):
                if not unequal_among(compared):
                    return None
                with check.undone(device, scratch):  # the temporaries show where it has begun to go wrong
                    wrong = unequal_among(list(dict.fromkeys(writes)))
        except torch.OutOfMemoryError:
            return Cause(Code.NO_ROOM)
        except RuntimeError as error:  # no work has been done, and an op that is at fault will raise again by itself
            if is_interrupt(error):
                raise
            return Cause(Code.NO_GRAPH, ("torch's ops", str(error).partition("\n")[0]))
        last_writers = {span: at for at, op in enumerate(flat) for span in _writes_of(op)}
        culprit = flat[min((last_writers.get(span, 0) for span in wrong), default=0)]
        return Cause(Code.GRAPH_DIFFERS, (culprit.primitive.name,), culprit.where)


def _dtypes_of(op: Op) -> Any:
    primitive: Any = op.primitive
    return primitive.call.dtypes.items()


def _work(function: Callable[..., object], *args: object) -> Callable[[], Sequence[Any]]:
    """All of its results lie in the memory that is compared."""
    call = functools.partial(function, *args)
    return lambda: (call(), ())[1]
