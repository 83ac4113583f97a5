"""What an instance's earlier traces have shown, which its next trace allows for."""

from typing import Any

from graphcap._guards import places
from graphcap._ir.causes import Cause, Code
from graphcap._ir.hints import Hints
from graphcap._lower.path import Path
from graphcap._trace.record.recorder import Recorder
from graphcap._trace.takeover.counts import counts_of_loop
from graphcap._trace.tracer import Tracer

_ABOUT_LOANS = (Code.SHARES_INPUT, Code.UNOWNED_MEMORY, Code.KEEPS_FOREIGN_MEMORY)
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
        self.numbers: set[str] = set()
        """Traces treat the numbers with these labels as variables."""
        self.hints = Hints()
        self.surveyed: object = None
        """This is the first cause of the last trace that had one."""

    def wants_survey(self, cause: Cause) -> bool:
        """Tell whether to look for the other causes, which is no use if the last survey began in the same way."""
        is_repeated, self.surveyed = self.surveyed == (cause.code, cause.where), (cause.code, cause.where)
        return not is_repeated

    def learn(self, tracer: Tracer, recorder: Recorder, hints: Hints) -> bool:
        """Take note of a trace that was made by ``hints``. Return whether the next one may well avoid its cause."""
        self.numbers.update(_fed_back(tracer))
        remedies = _remedies(tracer, recorder, hints)
        if (better := tracer.planner.next_hints._replace(**remedies)) != hints:
            self.hints = better
            self.numbers.update(at for places in better.counts.values() for at in places if type(at) is str)
        return bool(remedies)

    def note_loop(self, old: Path, new: Path) -> None:
        position, places = counts_of_loop(old.statements, new.statements, new.span.start)
        if places:
            counts = self.hints.counts
            self.hints = self.hints._replace(counts={**counts, position: places.union(counts.get(position, ()))})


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
    return {name: value for name, (value, helps) in wanted.items() if helps and getattr(hints, name) != value}


def _fed_back(tracer: Tracer) -> list[str]:
    """The paths of numbers that the call has read, and then replaced with a result of its host work."""
    access, live = tracer.access, tracer.variables.live
    read = (place for identity, place in access.written.items() if identity in access.first_read)
    late = (place for place in read if (now := live.get(id(places.get(place.holder, place.key)))) and now.ref is None)
    return [access.source_of(place)[2] for place in late]
