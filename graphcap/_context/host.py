"""Reads back, uploads and waits, for stages that need the host."""

import threading
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike

from graphcap._context.scopes import CaptureClass, settings
from graphcap._ir.causes import Code, Severity
from graphcap._ir.listener import needs_host
from graphcap._warp.runtime import is_capturing
from graphcap.errors import NotCapturableError

_staging = threading.local()


class HostOps:
    """Reads back, uploads and waits on the stream of a ``LaunchContext``, whose ``host()`` returns it.

    Each operation comes after the stream's earlier work, and is done when it returns. An array must be on the
    context's device.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, host = wp.zeros(3), graphcap.LaunchContext.for_call().host()
        >>> host.upload(x, [1.0, 2.0, 3.0])
        >>> host.read(x).tolist()
        [1.0, 2.0, 3.0]
    """

    def __init__(self, device: wp.Device, stream: wp.Stream | None) -> None:
        self._device, self._stream = device, stream
        self._enter()

    def _enter(self) -> None:
        declared = settings().declared
        if declared is not None and declared[1] is not CaptureClass.HOST:
            raise NotCapturableError(
                f"stage {declared[0]!r} is declared {declared[1].name} but uses ctx.host(). "
                "Declare it capture_class=CaptureClass.HOST, or move the host work out of it."
            )
        needs_host(Code.USES_HOST, severity=Severity.EAGER)
        if is_capturing(self._device, self._stream):
            raise NotCapturableError("ctx.host() cannot be used inside an open capture: a graph cannot ask the host.")

    def _buffer(self, array: wp.array) -> wp.array:
        """Return a pinned array like this one, over a buffer that the thread reuses."""
        if not isinstance(array, wp.array) or array.device != self._device:
            raise ValueError(f"expected a wp.array on {self._device}, not {array!r}")
        size = array.size * wp.types.type_size_in_bytes(array.dtype)
        if not hasattr(_staging, "bytes") or _staging.bytes.size < size:
            _staging.bytes = wp.empty(max(size, 4096), dtype=wp.uint8, device="cpu", pinned=wp.is_cuda_available())
        return wp.array(ptr=_staging.bytes.ptr, dtype=array.dtype, shape=array.shape, device="cpu")

    def read(self, array: wp.array) -> np.ndarray[Any, Any]:
        """Return the array's contents, as a NumPy array of the caller's own."""
        self._enter()
        buffer = self._buffer(array)
        wp.copy(buffer, array, stream=self._stream)
        self.wait()
        return np.array(buffer.numpy())

    def upload(self, array: wp.array, values: ArrayLike) -> None:
        """Write host values into the array. They are broadcast to its shape."""
        self._enter()
        buffer = self._buffer(array)
        buffer.numpy()[...] = values
        wp.copy(array, buffer, stream=self._stream)
        self.wait()

    def wait(self) -> None:
        """Wait until the stream's work is done."""
        self._enter()
        if self._stream is not None:
            wp.synchronize_stream(self._stream)
