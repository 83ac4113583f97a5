"""Trains a small model with and without a stage, by which ``graphcap doctor`` shows that torch works."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from graphcap._report.stats import select, stats
from graphcap._stage.decorator import captured
from graphcap._torch import capturer

_UPDATES = 12
"""The graphs are made after the first few."""


def _train(device: str, decorate: Callable[[Any], Any]) -> tuple[Any, list[torch.Tensor]]:
    """Return the step, and the weights that training with it has ended with."""
    weights = [torch.linspace(-1, end, 16, device=device).view(4, 4).clone().requires_grad_() for end in (1, 2)]
    optimiser = torch.optim.SGD(weights, lr=0.1)

    def update(batch: torch.Tensor) -> None:
        optimiser.zero_grad()
        ((batch @ weights[0]).tanh() @ weights[1]).square().mean().backward()  # type: ignore[no-untyped-call]
        optimiser.step()

    step = decorate(update)
    for number in range(_UPDATES):
        step(torch.arange(8.0, device=device).view(2, 4).add(number).sin())
    return step, weights


def _has_graphs(step: Any) -> bool:
    plans = (state.plan for cache in select(step)[0].caches for state in cache.states.all())
    paths = (path for plan in plans if plan for path in plan.paths)
    return any(segment.graphs for path in paths for segment in path.segments)


def fault_on(device: wp.Device) -> str | None:
    """Say what is wrong with a training update on this device, if anything is."""
    try:
        with wp.ScopedDevice(device), warnings.catch_warnings(action="ignore"):
            _, expected = _train(device.alias, lambda update: update)
            step, found = _train(device.alias, captured)
    except Exception as error:  # noqa: BLE001  (to say what is broken is the whole purpose)
        return f"raises {type(error).__name__}: {error}"
    if not all(map(torch.equal, found, expected)):
        return "gives other weights than eager execution"
    if not (counts := stats(step)).replays:
        return f"is not replayed: {counts.reason}"
    if device.is_cuda and capturer.has_pools() and not _has_graphs(step):
        return "is replayed, but without graphs"
    return None


def devices() -> list[wp.Device]:
    """List the CPU, and the first GPU if both Warp and torch can use it."""
    return [wp.get_device("cpu"), *wp.get_cuda_devices()[: torch.cuda.is_available()]]
