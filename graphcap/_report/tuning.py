"""Says what tier 2 has made of a plan's graphs: how many ops have become how many kernels, and what has stayed."""

from collections.abc import Iterator

from graphcap._lower import layout
from graphcap._lower.tuning import Form, Tuner
from graphcap._messages import words_for
from graphcap._plan.plan import Plan
from graphcap._report.guarded import count

_MOST_RACES = 4


def tuning_of(plan: Plan) -> Iterator[str]:
    segments = [segment for path in plan.paths for outer in path.segments for segment in outer.family()]
    tuners: list[Tuner] = [graph.tuner for segment in segments for graph in segment.graphs.values() if graph.tuner]
    if fused := [tuner for tuner in tuners if tuner.form.fused_ops]:
        ops, kernels = (sum(tuner.form[at] for tuner in fused) for at in (1, 2))
        others = sum(tuner.findings.ops for tuner in fused) - ops
        yield (
            f"Fused: {count(ops, 'op')} have become {count(kernels, 'kernel')}, in {count(len(fused), 'graph')}. "
            f"{count(others, 'other op')} there keep their own kernels."
        )
    if waiting := sum(not tuner.findings.is_settled for tuner in tuners):
        yield f"Faster forms of {count(waiting, 'graph')} are being compiled or timed."
    for tuner in [tuner for tuner in tuners if tuner.findings.times][:_MOST_RACES]:
        times = (_timed(form, seconds, tuner.form) for form, seconds in tuner.findings.times)
        yield f"A graph of {count(tuner.findings.ops, 'op')} takes {'; '.join(times)}."
    if names := sorted({name for tuner in tuners for name in tuner.findings.unmatched}):
        yield f"Not fused, as a probe gave other bits than this torch: {', '.join(names)}."
    reasons = [tuner.findings.refusal for tuner in tuners]
    reasons += (words_for(cause) for segment in segments if (cause := segment.promotion.refusal) is not None)
    for reason in dict.fromkeys(filter(None, reasons)):
        yield f"A hot graph has kept torch's kernels: {reason}."


def _timed(form: Form, seconds: float, chosen: Form) -> str:
    shape = "as one chain" if layout.is_a_chain(form.captured.nodes) else "on branches"
    mark = " (chosen)" if form.captured.nodes is chosen.captured.nodes else ""
    return f"{seconds * 1e6:,.1f} us {'fused' if form.fused_ops else 'unfused'} {shape}{mark}"
