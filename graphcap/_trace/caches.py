"""Guards a hit of an ``lru_cache`` by asking the cache again. A miss counts as set-up, and is not replayed."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import own_listener
from graphcap._ir.ops import Body
from graphcap._trace.access import Access
from graphcap._trace.observer import needs_python
from graphcap._trace.operands import NativeOperands

_DATA = (Kind.VALUE, Kind.ARRAY, Kind.TENSOR, Kind.BYTES, *CONTAINERS)


class _Hits:
    """Counts the hits that a cache had when it was last asked. It has fewer once it has been cleared."""

    count = 1


class Caches(NativeOperands):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self._hits: dict[int, _Hits] = {}

    def _await_cached(self, function: Any, args: Sequence[Any], names: tuple[str, ...]) -> None:
        name, constant = getattr(function, "__name__", "cached"), self.inputs.scope.constant
        cache = self.inputs.root(function, name)
        needs = [cache]
        sources = [self.inputs.key_source(arg, needs) for arg in args]
        split = len(sources) - len(names)
        keywords = ", ".join(f"{constant(n)}: {s}" for n, s in zip(names, sources[split:], strict=True))
        source = f"{cache.name}({''.join(s + ', ' for s in sources[:split])}**{{{keywords}}})"
        misses, listener = function.cache_info().misses, own_listener()
        body = listener.recording if listener is not None and listener.recording.is_in(Body.REHEARSED) else None
        mark = 0 if body is None else len(body.ops)
        is_of_typing = function.__module__ == "typing"  # any import may evict its entries, and a miss does no harm
        if is_watched := body is not None and self.access.on_read is None and not is_of_typing:
            self.access.report_reads(self._watcher(function, name, args))

        def on_result(result: Any) -> None:
            if is_watched:
                self.access.on_read = None
            if function.cache_info().misses == misses:
                # On a miss the guard would run the function, ahead of the step's work.
                for ref in needs[1:]:
                    self._pin(ref.value)
                if not is_of_typing:
                    hits = self._hits.setdefault(id(function), _Hits())
                    label = f"whether the cache of {name}() has kept its entries"
                    self.ask_again(_has_kept_its_entries, (function, hits, *function.cache_info()[1:]), label)
                self.inputs.learn(result, source, needs, f"{name}(...)")
            else:
                if body is not None:  # the cache keeps the result, whatever the device decides
                    body.make_unconditional(mark)
                needs_python(Code.FILLS_CACHE, name, severity=Severity.PASSING)

        self.on_result = on_result

    def _watcher(self, function: Any, name: str, args: Sequence[Any]) -> Callable[[object], None]:
        """Return a callback that gives a rehearsal up before it fills the cache from what may change.

        If the device skips the body, eager code fills the cache later, from what is there then.
        """
        misses, defaults = function.cache_info().misses, getattr(function.__wrapped__, "__defaults__", None) or ()
        is_given_data = any(kind_of(arg) in _DATA and kind_of(arg) is not Kind.VALUE for arg in (*args, *defaults))

        def on_read(value: object) -> None:
            if function.cache_info().misses != misses and (is_given_data or kind_of(value) in _DATA):
                self.access.on_read = None
                self.ask_again(_size_of_cache, (function,), f"the size of the cache of {name}()")
                needs_python(Code.FILLS_CACHE, name)

        return on_read


def _size_of_cache(function: Any) -> int:
    return int(function.cache_info().currsize)


def _has_kept_its_entries(function: Any, hits: _Hits, misses: int, most: int | None, size: int) -> bool:
    hits_now, misses_now, _, size_now = function.cache_info()
    hits.count = hits_now if hits_now >= hits.count else sys.maxsize
    return bool(hits.count == hits_now and size_now >= size and misses_now - misses == size_now - size)
