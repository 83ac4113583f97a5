"""``verify()`` for the graphs of a plan with host work. Each is held against its own work, done one by one."""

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
from graphcap._lower.snapshots import LabelledArray, Snapshot, writes
from graphcap._lower.steps import PathStep
from graphcap._warp.natives import takes_a_handle
from graphcap._warp.ops.basic import Native


class Verifier:
    """For one replay. After a difference the call goes on with eager's results, so that none of its work is lost."""

    def __init__(self, arrays: Sequence[LabelledArray], temporaries: Sequence[LabelledArray]) -> None:
        """All the arrays that the plan has reached or made, which an op that does not say what it writes may write."""
        self._arrays, self._temporaries = arrays, temporaries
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
    """Whether it prints, or changes the inside of a mesh, a tree, a grid or a volume."""
    is_spatial = isinstance(op.primitive, Native) and takes_a_handle(op.primitive.symbol)
    return is_spatial or CONSOLE in op.primitive.footprint(op).writes


def checked_launch(
    launch: Any,
    ops: Sequence[Op],
    stream: int | None,
    arrays: Sequence[LabelledArray] | None,
    temporaries: Sequence[LabelledArray] = (),
) -> Cause | None:
    """Try a graph and undo that, and then launch its ops one by one. The cause says how the two differ.

    Without ``arrays``, or with effects that cannot be undone, a graph whose writes are not all known is only launched.
    """
    flat, is_known = list(flatten(ops)), all(map(can_be_undone, ops))
    if not is_known and (arrays is None or any(map(_has_hidden_effects, flat))):
        launch(stream)
        return None
    spans = Spans(span for op in flat for span in lasting_writes(op) if span[0] > 4)
    scratch = Spans(span for op in flat for span in op.primitive.scratch(op))
    temporaries = [array for array in temporaries if not scratch.overlaps(array.span)]
    named = [array for array in (*(arrays or ()), *temporaries) if not is_known or spans.overlaps(array.span)]
    covered, device = Spans(array.span for array in named), ops[0].primitive.device
    named += (unnamed(device, span) for span in spans.all() if not covered.around(span))
    before = Snapshot(named)
    launch(stream)
    on_graph = Snapshot(named)
    before.restore()
    issue_all(ops, stream)
    eager = Snapshot(named)
    differences = [found for found in on_graph.differences(eager) if not found.is_rounding]
    if differences:  # what eager execution does not repeat, as the order of a list that atomics fill, is no fault
        before.restore()
        issue_all(ops, stream)
        restless = {found.span for found in eager.differences(Snapshot(named)) if not found.is_rounding}
        differences = [found for found in differences if found.span not in restless]
    if not differences:
        return None
    op, found = next(((op, d) for op in flat for d in differences if writes(op, d.span)), (flat[0], differences[0]))
    what = f"kernel {op.primitive.name}: number {found.position} of {found.label} is {found.ours} on the graph"
    return Cause(Code.GRAPH_DIFFERS, (f"{what} and {found.theirs} eagerly",), op.where)


def unnamed(device: Any, span: tuple[int, int]) -> LabelledArray:
    return LabelledArray("an array", device, span, np.uint8 if (span[1] - span[0]) % 4 else np.float32)
