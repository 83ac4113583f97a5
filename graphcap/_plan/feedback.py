"""Feedback is what the earlier traces of an instance have shown, which its next trace allows for."""

from collections import deque
from typing import Any

from graphcap._guards.guards import Guard
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.hints import Hints
from graphcap._ir.listener import Call
from graphcap._lower.effects import changed_places
from graphcap._plan.counters import MANY_VALUES, Counters
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.sizes import SizeHistory
from graphcap._trace.tracer import Tracer

_ABOUT_LOANS = (
    Code.SHARES_INPUT,
    Code.UNOWNED_MEMORY,
    Code.KEEPS_FOREIGN_MEMORY,
    Code.KEEPS_UNSEEN,
    Code.VIEWS_TEMPORARY,
    Code.STORES_ADDRESS,
)
_ABOUT_SIZES = (
    Code.USES_RESULT,
    Code.READS_ARRAY,
    Code.UPLOADS,
    Code.WAITS,
    Code.GIVES_FOREIGN_ARRAY,
    Code.RECORDS_EVENT,
)


class Feedback:
    def __init__(self) -> None:
        self.counters = Counters()
        self.hints = Hints()
        self.sizes = SizeHistory()
        self.fixing_sizes: deque[tuple[Guard, Cause]] = deque(maxlen=8)
        """The calls that pass one of these guards need a plan for each size, or they would meet its cause."""
        self.surveyed: object = None
        """This is the first cause of the last trace that had one."""

    def wants_survey(self, cause: Cause) -> bool:
        """Tell whether to look for the other causes, which is no use if the last survey began in the same way."""
        is_repeated, self.surveyed = self.surveyed == (cause.code, cause.where), (cause.code, cause.where)
        return not is_repeated

    def learn(self, tracer: Tracer, recorder: Recorder, guard: Guard) -> bool:
        """Take note of a finished trace. Return whether the next one may well avoid its cause."""
        self.counters.note_trace(guard, _overwritten(tracer))
        remedies = _remedies(tracer, recorder, tracer.planner.hints)
        if (hints := tracer.planner.next_hints._replace(**remedies)) != tracer.planner.hints:
            self.hints = hints
            self.counters.labels.update(at for places in hints.counts.values() for at in places if type(at) is str)
        return self._learn_sizes(tracer, None if remedies else recorder.cause, guard) or bool(remedies)

    def _learn_sizes(self, tracer: Tracer, cause: Cause | None, guard: Guard) -> bool:
        """Return whether the trace's free dimensions are to blame for its cause, as far as can be told."""
        assert tracer.script is not None
        sizes = tracer.script.sizes
        if sizes.sketch.inputs:
            self.sizes.sketches.append(sizes.sketch)
        if tracer.script.loans:  # Warp's work on a tensor with a free dimension has no graph
            self.sizes.patience = MANY_VALUES - 1
        is_to_blame = sizes.has_free_dims and cause is not None and _may_be_about_dims(cause)
        if is_to_blame and cause is not None:
            self.fixing_sizes.append((guard, cause))
        if sizes.is_outdated or (is_to_blame and tracer.script.start):
            self.revise_sizes(was_a_guess=False)
        return is_to_blame

    def may_free_dims(self, call: Call) -> bool:
        return not any(type(guard.check(*call)) is list for guard, _ in self.fixing_sizes)

    def revise_sizes(self, was_a_guess: bool) -> None:
        """Have a new plan made, as the last has met a size that it took to be fixed."""
        self.sizes.wrong_guesses += was_a_guess
        self.hints = self.hints._replace(size_revision=self.hints.size_revision + 1)


def _remedies(tracer: Tracer, recorder: Recorder, hints: Hints) -> dict[str, Any]:
    """Return the changes to the hints that would remove the call's first cause, from which later ones may follow."""
    if (cause := recorder.cause) is None:
        return {}
    while cause.earlier is not None:
        cause = cause.earlier
    device, script = recorder.pending.device, tracer.script
    wanted = {
        "is_on_gpu": (True, cause.code is Code.SECOND_DEVICE and device is not None and device.is_cpu),
        "fixes_sizes": (True, cause.code in _ABOUT_SIZES and not cause.in_body and tracer.planner.has_sized),
        "lends": (False, cause.code in _ABOUT_LOANS and script is not None and bool(script.loans)),
        "skips": (False, any(op.primitive.is_torch for op in recorder.recording.top)),
    }
    if script is not None and script.may_have_caused(cause):
        return {"folds": False, "loops": frozenset(), "batches": frozenset(), "counts": {}}
    return {name: value for name, (value, helps) in wanted.items() if helps and getattr(hints, name) != value}


def _may_be_about_dims(cause: Cause) -> bool:
    is_of_torch = cause.code.name.startswith(("TORCH_", "SEALED_", "COMPILED_", "BACKWARD_"))
    is_suspect = is_of_torch or cause.in_body or cause.code in (*_ABOUT_SIZES, *_ABOUT_LOANS)
    is_suspect &= cause.severity is not Severity.PASSING
    return is_suspect or (cause.earlier is not None and _may_be_about_dims(cause.earlier))


def _overwritten(tracer: Tracer) -> set[str]:
    """Return the labels of the places that the call has read, and then changed."""
    access = tracer.access
    changed = changed_places(tracer) & access.written.keys()
    read = (identity for identity in changed if identity in access.first_read or identity[0] in tracer.inputs.whole)
    return {access.source_of(access.written[identity])[2] for identity in read}
