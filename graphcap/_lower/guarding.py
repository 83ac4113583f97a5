"""Completes a trace's checks once the call is over, and makes the guard of its path."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import warp as wp

from graphcap._guards.guards import Guard, build_guard
from graphcap._guards.kinds import Kind
from graphcap._guards.refs import Check, leading_through
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Op, flatten
from graphcap._ir.statements import has_host_work
from graphcap._lower.effects import changed_places
from graphcap._trace.tracer import Tracer
from graphcap._trace.variables.script import Script
from graphcap._warp import blocks, warp_types
from graphcap._warp.ops.kernels import Kernel


def guard_for_cause(tracer: Tracer, frozen: bool) -> Guard:
    """Return a guard under which the step will meet the same cause, whichever arrays it is given."""
    checks = [] if frozen or tracer.inputs.is_full else tracer.inputs.checks[: tracer.checks_before_cause]
    # A check that needs a second ref tells whether two are the same, as a step may ask in order to fill a cache.
    checks = [check for check in checks if check.ref.kind not in (Kind.ARRAY, Kind.TENSOR) or check.needs]
    return build_guard(tracer.inputs.scope.for_only(checks), checks, (), changed_places(tracer))


def unplace_idle_arrays(tracer: Tracer, ops: Sequence[Op], changed: set[Any]) -> None:
    """Guard an array by its layout alone if the step only looks at it, say for its size, and it gets replaced."""
    inputs, script = tracer.inputs, tracer.script
    assert script is not None
    older = [ref for ref in inputs.known.values() if type(ref.value) is wp.array and ref.value.grad is None]
    unseen = [ref for ref in older if id(ref.value) not in inputs.given_to_untraced and ref.name not in script.refs]
    replaced = leading_through(changed, unseen).intersection(unseen)
    replaced.update(ref for ref in unseen if ref.label in inputs.moving)
    if replaced:
        used = Spans([*script.spans, *(span for op in flatten(ops) for span in op.primitive.spans(op))])
        inputs.guard_by_layout(idle := [ref for ref in replaced if not used.overlaps(blocks.span_of(ref.value))])
        assert tracer.joins is not None
        tracer.joins.shared.unplaced.update(ref.label for ref in idle)


def guard_host_work(tracer: Tracer) -> None:
    """Statements run while the step's Python does not, so they must not share with it what either changes."""
    access, inputs, script = tracer.access, tracer.inputs, tracer.script
    assert script is not None
    if script.reshapes is not None and has_host_work(script.statements):
        raise Unrepeatable(script.reshapes.code, *script.reshapes.data, where=script.reshapes.where)
    shares_lists = any(id(items) in inputs.known for items in access.drawn_from)
    if shares_lists or not access.written.keys().isdisjoint(access.drawn_from_places):
        raise Unrepeatable(Code.ADVANCES_ITERATOR)
    drawn_from = inputs.scope.constant({id(items): items for items in access.drawn_from})
    for ref in [ref for ref in inputs.known.values() if type(ref.value) is list] if access.drawn_from else ():
        inputs.require(ref, f"id({ref.name}) in {drawn_from}")
    if script.uses_numpy:  # whose callback for errors is Python that no tracer sees
        if np.geterrcall() is not None:
            raise Unrepeatable(Code.USES_OBJECT, "callback", "of np.seterrcall")
        inputs.learn(None, f"{inputs.scope.constant(np.geterrcall)}()", (), "np.geterrcall()").is_volatile = True
    if tracer.takeover.shows_frames and tracer.joins is not None and tracer.joins.any:
        raise Unrepeatable(Code.READS_STATE, "a frame", "f_locals")


def checks_of_path(checks: list[Check], script: Script, span: range, traced: int, unplaced: set[str]) -> list[Check]:
    """Return a path's own checks. The plan's first path makes the earlier ones, and a path that it joins the later.

    The trace had ``traced`` checks when it ended. The check of torch's state has since been put before all others.
    """
    first = script.shared_checks or 0
    last = script.statements[span.stop].progress.checks if span.stop < len(script.statements) else traced
    return [
        check
        for at, check in enumerate(checks)
        if first <= at <= last
        or at >= traced
        or not at
        or (at < first and (check.ref.varies or check.ref.label in unplaced))
    ]


def guard_modules(tracer: Tracer, ops: Sequence[Op]) -> None:
    inputs, constant = tracer.inputs, tracer.inputs.scope.constant
    primitives = [op.primitive for op in flatten(ops) if isinstance(op.primitive, Kernel)]
    for module, block_dim in {primitive.kernel.module: primitive.block_dim for primitive in primitives}.items():
        seen, unchanged = warp_types.module_watch(module, block_dim)
        ref = inputs.given(module, constant(module), f"the kernel module {module.name}")
        revised = f"{ref.name}.{warp_types.MODULE_REVISION} is not {constant(seen)}[0]"
        inputs.require(ref, f"{revised} and not {constant(unchanged)}()")
