"""Drops what no call can use again: the caches of lost instances, and the states over abandoned memory.

Plans hold their arrays strongly, so no graph can run on freed memory, and a hit checks no weak reference. Dropping a
cache or a state is always safe, as the worst that follows is a capture.
"""

import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import warp as wp

from graphcap import _torch
from graphcap._cpython.collector import before_full_collections, unneeded
from graphcap._cpython.interrupts import Undoing
from graphcap._guards.guards import Guarded
from graphcap._guards.refs import Check, Ref
from graphcap._ir.listener import active
from graphcap._ir.statements import Statement
from graphcap._stage.cache import Cache
from graphcap._stage.states import State
from graphcap._torch.uncompiled import uncompiled
from graphcap._warp.runtime import any_warp_capture, runtime

_BYTES_WORTH_A_SEARCH = 16 << 20
_LEAVES = (Statement, Ref, Check, Guarded, wp.Kernel, wp.Function, wp.Module, wp.Device, ctypes.CDLL)
"""These make up most of what a plan leads to, and none is what keeps an array or an instance alive."""


class HasCaches(Protocol):
    caches: dict[int, Cache]
    """They go by the id of their instance, or of None."""

    def forget(self, key: int) -> None:
        """Drop an instance's cache."""


class Sweeper:
    def __init__(self, stages: "weakref.WeakSet[Any]") -> None:
        self._stages = stages
        uncompiled(before_full_collections(self.sweep))

    def before_capture(self, cache: Cache) -> None:
        """Make room for a new state if the others hold much, as the miss may come from a rebound array."""
        owners = {key: size for state in cache.states.all() for key, size in _owners_of(state).items()}
        if sum(owners.values()) >= _BYTES_WORTH_A_SEARCH:
            self.sweep(cache)

    def sweep(self, own: Cache | None = None) -> None:
        """Leave alone the caches that are serving a call, other than ``own``."""
        if sys.is_finalizing() or not runtime.cache_info().currsize or _is_capturing():
            return
        context = getattr(sys.modules.get("torch.autograd.function"), "BackwardCFunction", None)  # torch may be loading
        contexts = () if context is None else (context,)
        lost = unneeded(self._alive(), self._entries(), _LEAVES, contexts)
        for stage in self._alive():
            for key, cache in list(stage.caches.items()):
                if id(cache) in lost:
                    stage.forget(key)
                elif states := [state for state in cache.states.all() if id(state) in lost]:
                    with Undoing(functools.partial(cache.lock.release, self)):
                        for state in states if cache is own or cache.lock.take(self) else ():
                            cache.forget(state)

    def _alive(self) -> Iterator[HasCaches]:
        """Yield the stages from a copy of the set, to which another thread may be adding."""
        yield from filter(None, (ref() for ref in list(vars(self._stages)["data"])))

    def _entries(self) -> dict[int, Any]:
        caches = [item for stage in self._alive() for item in list(stage.caches.items())]
        states = {id(state): _owners_of(state) for _, cache in caches for state in cache.states.all()}
        return states | {id(cache): [key] for key, cache in caches}


def _owners_of(state: State) -> dict[int, int]:
    guards = [state.trace.guard] if state.plan is None else [path.guard for path in state.plan.paths]
    return {key: size for guard in guards for key, size in guard.owners.items()}


def _is_capturing() -> bool:
    """To destroy a graph or to free memory could break a capture, even the program's own."""
    if active.listener is not None or any_warp_capture():
        return True
    return _torch.uses_cuda() and bool(_torch.loaded().cuda.is_current_stream_capturing())
