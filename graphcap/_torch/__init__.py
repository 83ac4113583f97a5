"""This package holds all that touches torch's internals.

This module never imports torch. Most others do, so each is loaded when it is first used, as in ``_torch.tensors``.
"""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import needs_host
from graphcap._ir.requirements import Mismatch
from graphcap._torch import support

_LAZY = """autograd batching calls capturer casts checks dispatch generators instances modes numbers observed pools
    probes ranges results rows schemas scripts segments self_check shortage tensors training tripwire""".split()

if TYPE_CHECKING:
    from graphcap._torch import autograd as autograd
    from graphcap._torch import batching as batching
    from graphcap._torch import calls as calls
    from graphcap._torch import capturer as capturer
    from graphcap._torch import casts as casts
    from graphcap._torch import checks as checks
    from graphcap._torch import dispatch as dispatch
    from graphcap._torch import generators as generators
    from graphcap._torch import instances as instances
    from graphcap._torch import modes as modes
    from graphcap._torch import numbers as numbers
    from graphcap._torch import observed as observed
    from graphcap._torch import pools as pools
    from graphcap._torch import probes as probes
    from graphcap._torch import ranges as ranges
    from graphcap._torch import results as results
    from graphcap._torch import rows as rows
    from graphcap._torch import schemas as schemas
    from graphcap._torch import scripts as scripts
    from graphcap._torch import segments as segments
    from graphcap._torch import self_check as self_check
    from graphcap._torch import shortage as shortage
    from graphcap._torch import tensors as tensors
    from graphcap._torch import training as training
    from graphcap._torch import tripwire as tripwire
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")


_modules = sys.modules


def loaded() -> Any:
    """Return the ``torch`` module, if the program has imported it."""
    torch = _modules.get("torch")
    return torch if hasattr(torch, "Tensor") else None


def mismatch(for_every_stage: bool = False) -> Mismatch | None:
    """Return how the torch that the program has imported differs from what graphcap needs.

    With ``for_every_stage``, return that only if graphcap cannot even tell whether a step uses this torch.
    """
    torch = loaded()
    if torch is None or getattr(torch.__spec__, "_initializing", False):
        return None
    return support.mismatch() if not for_every_stage or not support.has_tripwire() else None


def usable() -> Any:
    """Return the ``torch`` module if it is loaded and supported. Another version is as opaque as any C library."""
    return loaded() if mismatch() is None else None


def refuses() -> bool:
    """Note that the running step uses torch. If this version is not supported, make the step eager and return True."""
    if (unsupported := mismatch()) is not None:
        needs_host(Code.UNSUPPORTED, unsupported, severity=Severity.EAGER)
    return unsupported is not None


def is_out_of_memory(error: BaseException | None) -> bool:
    return (torch := usable()) is not None and isinstance(error, torch.OutOfMemoryError)


def uses_cuda() -> bool:
    return getattr(_modules.get("torch.cuda"), "_initialized", False)


def _no_stream_yet(ordinal: int) -> int:
    global _raw_stream
    if not uses_cuda():
        return 0
    torch = _modules["torch"]
    _raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
    return side_stream(ordinal)


_raw_stream: Callable[[int], int] = _no_stream_yet


def side_stream(ordinal: int) -> int:
    """Return the handle of torch's current stream on a device, or 0 for the default one, which cannot be captured."""
    return _raw_stream(ordinal)
