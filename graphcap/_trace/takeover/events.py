"""Records the events that fork and join streams. Recorded work keeps the program's order, so they split no graph."""

import functools
from collections.abc import Sequence
from typing import Any

import warp as wp

from graphcap._ir.listener import Listener, own_listener
from graphcap._trace.access import Access
from graphcap._trace.takeover.planner import Planner, Work
from graphcap._warp.ops.basic import EventRecord


class Events:
    def __init__(self, access: Access, planner: Planner) -> None:
        self._access, self._planner = access, planner
        self._recorded: dict[int, EventRecord] = {}
        """The key is the event's id. A weak mapping would run Python of its own in the middle of the traced step."""

    def _record_of(self, event: wp.Event | None) -> EventRecord | None:
        found = self._recorded.get(id(event))
        return found if found is not None and found.event() is event else None

    def work_for(self, function: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return what to do in place of a call. Timed and external events keep their places, as host calls."""
        listener = own_listener()
        if listener is None or listener.recording.bodies:
            return None
        is_method = function in (wp.Stream.record_event, wp.Stream.wait_event)
        if not is_method and not wp.get_device().is_cuda:
            return None
        stream, *rest = given if is_method else (wp.get_stream(), *given)
        named = dict(zip(("event", "external"), rest, strict=False)) | kwargs
        event = named.pop("event", None)
        is_plain = event is None or (
            type(event) is wp.Event and not event.enable_timing and event.device is stream.device
        )
        if not is_plain or any(named.values()) or not listener.takes(stream.device, stream.cuda_stream, "an event"):
            return None
        self._access.uncacheable_effects += 1
        if function.__name__ == "record_event":
            return functools.partial(self._record, listener, stream, event)
        return type(None) if self._record_of(event) is not None else None

    def _record(self, listener: Listener, stream: wp.Stream, event: wp.Event | None) -> wp.Event:
        if event is None:
            self._access.take_address(event := wp.Event(stream.device))
        elif id(event) in self._access.known and id(event) not in self._recorded:
            self._planner.recorded_events.append(event)
        primitive = self._recorded[id(event)] = self._record_of(event) or EventRecord(event)
        if not listener.record(primitive, (), stream.cuda_stream):
            stream.record_event(event)
        return event
