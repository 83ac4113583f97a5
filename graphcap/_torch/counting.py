"""Counts torch's ops for ``graphcap run --suggest``, and lets each run at once. Needs no more than the tripwire."""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from graphcap import _torch
from graphcap._torch.tripwire import LightMode

Note = Callable[[FrameType | None, int, float], None]
"""This callback gets the frame that asked for an op, the elements of its largest tensor, and its seconds."""


@functools.cache
def _does_work(func: Any) -> bool:
    name = str(func)
    return not getattr(func, "is_view", False) and "empty" not in name and "_unsafe_view" not in name


class Counter(LightMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __init__(self, note: Note) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note, self._thread = note, get_ident()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would not compile

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        began = perf_counter()
        result = func(*args, **kwargs or {})
        seconds = perf_counter() - began
        if _does_work(func):
            firsts = [each[0] if type(each) in (list, tuple) and each else each for each in (result, *args)]
            tensors = [each for each in firsts if type(each) in (torch.Tensor, torch.nn.Parameter)]
            # Without a GPU, the CPU's ops stand for what the program would launch on one.
            if tensors and (not _torch.uses_cuda() or any(tensor.is_cuda for tensor in tensors)):
                # A backward pass on a GPU runs in a thread of torch's, while its caller waits.
                frame = sys._getframe(1) if get_ident() == self._thread else sys._current_frames().get(self._thread)
                self._note(frame, max(tensor.numel() for tensor in tensors), seconds)
        return result
