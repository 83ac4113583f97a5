"""Keeps graphs in step with autocast's cache of cast weights, when the caller's scope keeps that between calls.

Eager code then reads the cast that was made first, even if the weight has changed since. So must a graph.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._torch import modes
from graphcap._torch.tripwire import LightMode


def is_on() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def outlasts_the_call() -> bool:
    """Return True if nothing in the step is going to clear the cache. Call this outside the step's own scopes."""
    return modes.autocast_nesting() > 0 or is_on()


class _Operand(LightMode):  # type: ignore[no-untyped-call]
    """Answers a product with its first operand, which autocast has cast by then."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.mm.default:
            self.found = args[0]
            return args[0].new_empty(0)
        return func(*args, **kwargs or {})


def cast_of(weight: torch.Tensor) -> torch.Tensor:
    """Return what an op under autocast would read for a weight. Like that op, this may add the cast to the cache."""
    mode = _Operand()  # type: ignore[no-untyped-call]
    with Undoing(mode.leave), torch.no_grad():
        mode.enter()
        torch.mm(weight, weight)
    found: torch.Tensor = mode.found
    return found


class HeldCasts:
    """Holds the casts that a graph reads. They are filled from the cache's own once for each scope."""

    def __init__(self, proxies: dict[int, torch.Tensor]) -> None:
        """``proxies`` maps the number of an input to the leaf that stands for it in the capture that is to follow."""
        casts = {at: cast_of(proxy) for at, proxy in proxies.items()}
        self.casts = {
            at: cast for at, cast in casts.items() if cast is not proxies[at] and cast_of(proxies[at]) is cast
        }
        self._sources: list[tuple[int, Callable[[], object], Callable[[], object]]] = []

    def refresh(self, given: Sequence[torch.Tensor]) -> None:
        if self._sources and all(weight() is given[at] and cast() is not None for at, weight, cast in self._sources):
            return
        self._sources, sources = [], {at: cast_of(given[at]) for at in self.casts}
        for at, source in sources.items():
            self.casts[at].data.copy_(source.detach())
        self._sources = [
            (at, weakref.ref(given[at]), weakref.ref(cast.untyped_storage())) for at, cast in sources.items()
        ]
