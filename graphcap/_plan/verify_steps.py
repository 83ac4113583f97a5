"""Holds each graph of a replay against its own ops, launched one by one. This is a part of ``verify()``."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphcap._ir.causes import Cause, Code
from graphcap._ir.footprints import CONSOLE, Spans
from graphcap._ir.ops import Op, can_be_undone, flatten, issue_all, lasting_writes
from graphcap._ir.runs import Step
from graphcap._lower.graph import Between, Graph, Program
from graphcap._lower.path import Path
from graphcap._lower.snapshots import LabelledArray, Snapshot, writes
from graphcap._lower.steps import PathStep
from graphcap._warp.natives import takes_a_handle
from graphcap._warp.ops.basic import Native


class Verifier:
    """Checks one replay. After a difference the call goes on with eager's results, so that no work is lost."""

    def __init__(self, paths: Sequence[Path]) -> None:
        # An op that does not say what it writes may write any array that the plan has reached or made.
        self._arrays = list({array.span: array for path in paths for array in path.memory.arrays}.values())
        self._temporaries = [
            _unlabelled(path.streams.device, span) for path in paths for span in path.memory.arena.spans()
        ]
        self.faults: list[Cause] = []

    def __call__(self, step: PathStep) -> Step:
        """Return what to run in place of a step."""
        run: Any = step.run
        if step.graphs is None:
            return step.run
        if not isinstance(step.graphs, Program):
            return lambda found, results: run(found, results, self.faults)
        checked = copy.copy(step.graphs)
        checked.parts = [self._checked(part) if isinstance(part, Graph) else part for part in checked.parts]
        return functools.partial(run, program=checked)

    def _checked(self, graph: Graph) -> Between:
        part = Between(graph.ops)
        part.launch = functools.partial(self._launch, graph)
        return part

    def _launch(self, graph: Graph, stream: int | None) -> None:
        ops = graph.current_ops()
        if (fault := checked_launch(graph.launch, ops, stream, self._arrays, self._temporaries)) is not None:
            self.faults.append(fault)


def _has_hidden_effects(op: Op) -> bool:
    """Return whether an op prints, or changes the inside of a mesh, a tree, a grid or a volume."""
    is_spatial = isinstance(op.primitive, Native) and takes_a_handle(op.primitive.symbol)
    return is_spatial or CONSOLE in op.primitive.footprint(op).writes


def checked_launch(
    launch: Any,
    ops: Sequence[Op],
    stream: int | None,
    arrays: Sequence[LabelledArray] | None,
    temporaries: Sequence[LabelledArray] = (),
) -> Cause | None:
    """Try a graph and undo that, and then launch its ops one by one. Return how the two differ, if they do.

    Without ``arrays``, or with effects that cannot be undone, a graph whose writes are not all known is only launched.
    """
    flat, is_known = list(flatten(ops)), all(map(can_be_undone, ops))
    if not is_known and (arrays is None or any(map(_has_hidden_effects, flat))):
        launch(stream)
        return None
    spans = Spans(span for op in flat for span in lasting_writes(op) if span[0] > 4)
    scratch = Spans(span for op in flat for span in op.primitive.scratch(op))
    temporaries = [array for array in temporaries if not scratch.overlaps(array.span)]
    watched = [array for array in (*(arrays or ()), *temporaries) if not is_known or spans.overlaps(array.span)]
    covered, device = Spans(array.span for array in watched), ops[0].primitive.device
    watched += (_unlabelled(device, span) for span in spans.all() if not covered.around(span))
    before = Snapshot(watched)
    launch(stream)
    on_graph = Snapshot(watched)
    before.restore()
    issue_all(ops, stream)
    eager = Snapshot(watched)
    differences = [found for found in on_graph.differences(eager) if not found.is_rounding]
    if differences:  # what eager execution does not repeat, as the order of a list that atomics fill, is no fault
        before.restore()
        issue_all(ops, stream)
        unrepeatable = {found.span for found in eager.differences(Snapshot(watched)) if not found.is_rounding}
        differences = [found for found in differences if found.span not in unrepeatable]
    if not differences:
        return None
    op, found = next(((op, d) for op in flat for d in differences if writes(op, d.span)), (flat[0], differences[0]))
    return Cause(Code.GRAPH_DIFFERS, (f"kernel {op.primitive.name}: {found.against_eager}",), op.where)


def _unlabelled(device: Any, span: tuple[int, int]) -> LabelledArray:
    return LabelledArray("an array", device, span, np.uint8 if (span[1] - span[0]) % 4 else np.float32)
