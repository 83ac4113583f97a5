"""All that touches torch's internals.

What stands here never imports torch. The modules do, so each is loaded when it is first used: ``_torch.tensors``.
"""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphcap._torch import calls as calls
    from graphcap._torch import dispatch as dispatch
    from graphcap._torch import modes as modes
    from graphcap._torch import remaking as remaking
    from graphcap._torch import tensors as tensors
else:

    def __getattr__(name):
        if name not in ("calls", "dispatch", "modes", "remaking", "tensors"):
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")


_modules = sys.modules


def loaded() -> Any:
    """The ``torch`` module, if the program has imported it."""
    torch = _modules.get("torch")
    return torch if hasattr(torch, "Tensor") else None


def uses_cuda() -> bool:
    return getattr(_modules.get("torch.cuda"), "_initialized", False)


def _no_stream_yet(ordinal: int) -> int:
    global _raw_stream
    if not uses_cuda():
        return 0
    _raw_stream = _modules["torch"]._C._cuda_getCurrentRawStream
    return side_stream(ordinal)


_raw_stream: Callable[[int], int] = _no_stream_yet


def side_stream(ordinal: int) -> int:
    """The handle of torch's current stream on a CUDA device, or 0 for its default stream, which cannot be captured."""
    return _raw_stream(ordinal)
