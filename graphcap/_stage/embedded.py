"""A stage inside the user's own capture: it runs inline, and graphcap remembers which arrays that graph froze."""

import warnings
from typing import Any, NamedTuple

from graphcap._backend.runtime import Device, Stream, capture_identity, joined, keep_with, open_capture
from graphcap._launch import scopes
from graphcap._launch.scopes import CaptureClass
from graphcap._observe.guards import Guard, build_guard
from graphcap._observe.hazards import user_stack_level
from graphcap._observe.kinds import Kind, kind_of
from graphcap._observe.watcher import Call, Watcher, active_watcher, visibly
from graphcap._stage.cache import Cache
from graphcap.errors import NotCapturableError, RebindAfterCaptureWarning

_MEMORY = (Kind.ARRAY, Kind.TENSOR)


class Embedded(NamedTuple):
    guard: Guard | None
    """None once the warning has been given."""
    arrays: list[Any]
    capture: object


def record_inline(name: str, cache: Cache, call: Call, device: Device, stream: Stream | None) -> Any:
    if CaptureClass.HOST in (cache.options.capture_class, cache.capture_class):
        cause = "it is declared HOST" if cache.options.capture_class else cache.splits[0]
        raise NotCapturableError(f"stage {name!r} cannot be recorded into the open capture: {cause}.")
    capture = capture_identity(device, stream)
    scope = scopes.settings()
    unasked = stream is not None and open_capture(device, stream) is None and not scope.conditional
    with joined(device, stream), scopes.changed(unconditional=scope.unconditional or unasked):
        return _watch_inline(name, cache, call, capture, open_capture(device, stream))


def _watch_inline(name: str, cache: Cache, call: Call, capture: object, graph: Any) -> Any:
    if cache.embedded is not None:
        warn_if_rebound(name, cache, call, capture)
    if active_watcher() is not None or (cache.embedded is not None and cache.embedded.guard is None):
        return visibly(*call)
    watcher = Watcher(cache.options.ignore)
    try:
        result = watcher.run(*call)
        inputs = watcher.inputs
        arrays = [ref.value for ref in inputs.known.values() if ref.kind in _MEMORY]
        checks = [check for check in inputs.checks if check.ref.kind in _MEMORY]
        earlier = cache.embedded.arrays if cache.embedded is not None and cache.embedded.capture == capture else []
        cache.embedded = Embedded(build_guard(inputs.scope, checks, (), set()), earlier + arrays, capture)
        cache.expected = None
        if graph is not None:
            keep_with(graph, arrays)
    finally:
        watcher.release()
    return result


def warn_if_rebound(name: str, cache: Cache, call: Call, capture: object) -> None:
    embedded: Embedded = cache.embedded
    if embedded.guard is None or embedded.capture == capture:
        return
    found = embedded.guard.check(*call)
    # An array that the graph also uses has only been swapped.
    if type(found) is list or kind_of(found[1]) not in _MEMORY or any(found[1] is array for array in embedded.arrays):
        return
    about = embedded.guard.about[found[0]]
    cache.embedded = Embedded(None, [], None)
    message = (
        f"stage {name!r} was recorded into a capture of your own, and {about.label} has been rebound since. That graph "
        "still uses the old array: capture it again, or write into the old array with .assign(...)."
    )
    warnings.warn(message, RebindAfterCaptureWarning, stacklevel=user_stack_level())
