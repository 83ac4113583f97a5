"""Checks that the functions in ``host=`` keep the user's word during a replay. This is a part of ``verify()``.

A replay calls them before it has applied the step's writes. So each is traced as it runs, and what it has read and
changed is held against what the body has written by the time that it comes to the same call.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

from graphcap._cpython.interrupts import Undoing
from graphcap._guards import places
from graphcap._ir.listener import Call
from graphcap._trace.access import Access
from graphcap._trace.journal import unchanged
from graphcap._trace.takeover import host_functions
from graphcap._trace.tracer import Tracer
from graphcap.errors import VerificationError

CHANGES = "changes Python state that the step reads"


class _Use(NamedTuple):
    """Says what one call of a host function has done with older objects."""

    name: str
    read: dict[tuple[int, Any], Any]
    """This has the first value of each place that it has read."""
    written: set[tuple[int, Any]]
    whole: set[int]
    """It has read all of the containers with these ids, or has changed them."""
    touched: set[int]
    """It has read or changed some of the containers with these ids."""


def error_for(stage: str, function: str, fault: str) -> VerificationError:
    return VerificationError(
        f"stage {stage!r} has a wrong host=: {function}() {fault}. "
        "Take it out of host=, or let it have that state through its arguments and its result."
    )


class _Auditor:
    def __init__(self) -> None:
        self._uses = collections.deque[_Use]()
        self.faults: list[tuple[str, str]] = []

    def make(self, name: str, call: Call) -> Any:
        tracer = Tracer()
        with Undoing(tracer.release):
            try:
                return tracer.trace(call)
            finally:
                access = tracer.access
                whole = {*access.inputs.whole, *access.mutated, *access.sequences.edits}
                touched = whole | {key for key in access.log if type(key) is int} | {at for at, _ in access.first_read}
                self._uses.append(_Use(name, dict(access.first_read), set(access.written), whole, touched))

    def note_change(self, name: str) -> None:
        self.faults.append((name, CHANGES))

    def compare(self, access: Access) -> None:
        if not self._uses:
            return
        use = self._uses.popleft()
        labels = [access.known[key].label for key in (*access.mutated, *access.sequences.edits) if key in use.touched]
        for identity, place in access.written.items():
            now = places.get(place.holder, place.key)
            is_read = identity in use.read or identity[0] in use.whole
            seen = use.read.get(identity, access.first_read.get(identity, self))
            if identity in use.written or (is_read and not unchanged(seen, now)):
                labels.append(access.source_of(place)[2])
        self.faults += [(use.name, f"uses {label}, which the step has changed before it") for label in labels]


def audited(stage: str, replay: Callable[[], object]) -> object:
    """Return the result of a verified replay, or raise once it is over if a host function has broken the rules."""
    auditor = _Auditor()
    try:
        with host_functions.setting("auditor", auditor):
            result = replay()
    except VerificationError:
        if not auditor.faults:
            raise
    if auditor.faults:
        raise error_for(stage, *auditor.faults[0])
    return result
