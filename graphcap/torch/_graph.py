"""``torch.cuda.graph`` with Warp joined."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import warp as wp

from graphcap._context import scopes, streams
from graphcap._trace.arrays_in_use import noticing
from graphcap._warp.runtime import keep_with


@contextmanager
def graph(g: torch.cuda.CUDAGraph, conditional: bool = True, **options: Any) -> Iterator[None]:
    """Capture the torch and Warp work of a ``with`` block into ``g``, as ``torch.cuda.graph`` does for torch's alone.

    The Warp arrays and modules that the work uses live as long as ``g``. Unlike a stage, this graph has no guards, and
    repeats no writes to Python state.

    Args:
        g: The graph to capture into. Launch it with ``g.replay()``.
        conditional: Whether loops and skips may become conditional nodes.
        **options: Passed on to ``torch.cuda.graph``.

    Examples:
        >>> import graphcap.torch, torch, warp as wp
        >>> x = wp.zeros(2)
        >>> tensor = wp.to_torch(x)
        >>> def step():
        ...     x.fill_(3.0)  # Warp's work
        ...     tensor.mul_(2)  # torch's work
        >>> step()  # warm up
        >>> if tensor.is_cuda:  # torch's graphs need a GPU
        ...     g = torch.cuda.CUDAGraph()
        ...     with graphcap.torch.graph(g):
        ...         step()
        ...     g.replay()
        >>> tensor.tolist()
        [6.0, 6.0]
    """
    if not isinstance(g, torch.cuda.CUDAGraph):
        raise TypeError(f"graphcap.torch.graph needs a torch.cuda.CUDAGraph, not {type(g).__name__}")
    side = options.pop("stream", None) or torch.cuda.Stream()  # type: ignore[no-untyped-call]
    device = wp.device_from_torch(side.device)
    stream = streams.wrapper_of(device, side.cuda_stream)
    used: dict[int, Any] = {}
    # Warp compiles and loads modules on first use, which the default, global mode forbids.
    options.setdefault("capture_error_mode", "thread_local")
    with (
        torch.cuda.graph(g, stream=side, **options),
        wp.ScopedDevice(device),
        streams.using(device, stream),
        scopes.changed(conditional=conditional, unconditional=scopes.settings().unconditional or not conditional),
        wp.ScopedCapture(stream=stream, external=True) as capture,
        noticing(used),
    ):
        yield
    keep_with(capture.graph, used)
    keep_with(g, capture.graph)
