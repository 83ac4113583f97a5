"""Handles a device's default random generator: undoes draws, and launches a graph that draws."""

import functools
from collections.abc import Callable, Hashable

import torch

from graphcap._torch import tensors
from graphcap._torch.pools import KeptGraph


def _handle_on(device: torch.device) -> torch.Generator:
    """Return another generator over the default one's state. To set the default one would reset cuDNN's dropout."""
    return torch.cuda.default_generators[device.index].graphsafe_get_state()


def position(device: torch.device) -> Hashable:
    """Return a value that changes whenever the device's generator draws."""
    return tensors.host_random_state() if device.type == "cpu" else _handle_on(device).get_offset()


def rewinder(device: torch.device) -> Callable[[], object]:
    """Return a function that puts the device's generator back where it is now."""
    if device.type == "cpu":
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
    handle = _handle_on(device)
    return functools.partial(handle.set_offset, handle.get_offset())


class Launcher:
    """Launches a graph that has just been captured, with the draws that eager code would make.

    A graph draws from the state that the default generator had in its capture, which ``graphsafe_set_state`` replaces.
    """

    def __init__(self, graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
        self._replay, self._device = functools.partial(torch._C._CUDAGraph.replay, graph), device
        self._kept = KeptGraph(graph)
        self._default, self._state = torch.cuda.default_generators[device.index], _handle_on(device)
        self._draws: bool | None = None

    def __call__(self) -> None:
        if self._draws is False:
            self._replay()
            return
        default, state = self._default, self._state
        wanted = default.initial_seed(), default.get_offset()
        own = state.initial_seed(), state.get_offset()
        # If the default one moves meanwhile, another thread is drawing.
        if is_replaced := own != wanted and default.get_offset() == wanted[1]:
            state.manual_seed(wanted[0]).set_offset(wanted[1])
        self._replay()
        if self._draws is None:
            self._draws = state.get_offset() != wanted[1]
        if is_replaced or (self._draws and default.get_offset() == wanted[1]):
            _handle_on(self._device).set_offset(state.get_offset())
            state.manual_seed(own[0]).set_offset(own[1])
