"""Runs a stage inline inside the user's own capture, and remembers which arrays that graph has frozen."""

import warnings
from collections.abc import Sequence

import warp as wp

from graphcap._context import scopes
from graphcap._context.caller import user_stack_level
from graphcap._context.scopes import settings
from graphcap._guards.guards import Guard, build_guard
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.listener import Call
from graphcap._trace.observer import visibly
from graphcap._trace.tracer import Tracer, current_tracer
from graphcap._warp.runtime import adopted_capture, capture_identity, keep_with, open_capture
from graphcap.errors import RebindAfterCaptureWarning

_MEMORY = (Kind.ARRAY, Kind.TENSOR)


class Embedding:
    def __init__(self) -> None:
        self._guard: Guard | None = None
        self._arrays: list[object] = []
        self._capture: object = None
        self._has_warned = False

    def record(
        self, name: str, call: Call, ignore: Sequence[str], device: wp.Device, stream: wp.Stream | None
    ) -> object:
        capture, scope = capture_identity(device, stream), settings()
        unasked = stream is not None and open_capture(device, stream) is None and not scope.conditional
        with adopted_capture(device, stream), scopes.changed(unconditional=scope.unconditional or unasked):
            self.warn_if_rebound(name, call, capture)
            if current_tracer() is not None or self._has_warned:
                return visibly(*call)
            graph, tracer = open_capture(device, stream), Tracer(ignore)
            try:
                result, inputs = tracer.trace(call), tracer.inputs
                arrays = [ref.value for ref in inputs.known.values() if ref.kind in _MEMORY]
                checks = [check for check in inputs.checks if check.ref.kind in _MEMORY]
                self._guard = build_guard(inputs.scope, checks, (), set())
                self._arrays, self._capture = (self._arrays if self._capture == capture else []) + arrays, capture
                if graph is not None:
                    keep_with(graph, arrays)
            finally:
                tracer.release()
            return result

    def warn_if_rebound(self, name: str, call: Call, capture: object = None) -> None:
        if self._guard is None or self._capture == capture:
            return
        found = self._guard.check(*call)
        # An array that the graph also uses has only been swapped.
        if type(found) is list or kind_of(found[1]) not in _MEMORY or any(found[1] is array for array in self._arrays):
            return
        label = self._guard.about[found[0]].label
        self._guard, self._arrays, self._has_warned = None, [], True
        message = (
            f"stage {name!r} was recorded into a capture of your own, and {label} has been rebound since. That graph "
            "still uses the old array: capture it again, or write into the old array with .assign(...)."
        )
        warnings.warn(message, RebindAfterCaptureWarning, stacklevel=user_stack_level())
