"""Warp expands a deterministic launch into fills, one or two passes of the kernel, and native sorts.

Eagerly, the expansion reads counts back to size its sorts, and a status word to raise its errors. In a capture it sorts
whole buffers instead, and leaves the status unread.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from graphcap._warp import internals, versions
from graphcap._warp.runtime import runtime

LAST_KEY = (2**63 - 1).to_bytes(8, "little")
"""An unused record gets this key. It lies outside every array, like Warp's own -1, but sorts after the used records.

Those then stand where they do in eager's shorter sort, which decides how a sum of doubles is rounded.
"""


class _NeverEmpty(dict[int, Any]):
    """Replaces Warp's table of captures, as Warp asks whether a stream is capturing only if that table is not empty."""

    def __len__(self) -> int:
        return max(super().__len__(), 1)


def _pointers_with_values(values: Sequence[Any]) -> Any:
    """Build a launch's pointers for the driver, and attach the values, whose sizes the pointers do not tell."""
    pointers = internals.build_cuda_kernel_params(values)
    pointers.values = list(values)
    return pointers


@contextlib.contextmanager
def as_if_captured() -> Iterator[None]:
    """Have an expansion do without read-backs, once the library says that its stream is capturing.

    These changes hold for the whole process, so the caller must keep other threads from launching meanwhile.
    """
    changes = [
        (runtime(), "captures", _NeverEmpty(runtime().captures)),
        # Warp would allocate on another stream and wait for that. The arena's blocks exist at once anyway.
        (internals.deterministic, "det_buffer_allocation_scope", lambda *_: contextlib.nullcontext()),
        (internals.context, "_build_cuda_kernel_params", _pointers_with_values),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def status_in(hidden: Sequence[Any]) -> int | None:
    """Return the address of the word that a pass sets when it fails, given the parameters that follow the user's."""
    return next(value.value for value in hidden if isinstance(value, ctypes.c_void_p))


def key_buffers_in(hidden: Sequence[Any]) -> list[tuple[int, int]]:
    """Return the address and size of the keys of each sum that the pass defers."""
    buffers = (value for value in hidden if isinstance(value, internals.det_scatter_buf_t))
    return [(buffer.keys, buffer.capacity * len(LAST_KEY)) for buffer in buffers if buffer.keys]


def failure(kernel_key: str, status: int) -> Exception:
    """Return an error of the class that Warp raises eagerly."""
    kind = versions.determinism_error(internals.deterministic)
    problem = (
        "a thread made more atomic calls than deterministic_max_records allows"
        if status == 1
        else "a thread called atomic_add() differently in the kernel's second pass"
    )
    return kind(f"Deterministic mode could not finish kernel {kernel_key!r}: {problem}. Its outputs are not valid.")
