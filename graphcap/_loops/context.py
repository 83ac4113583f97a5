"""``LaunchContext``: one device and one stream, and the control flow that runs on them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import warp as wp

from graphcap._context import streams
from graphcap._context.host import HostOps
from graphcap._context.scopes import is_set
from graphcap._ir.listener import is_recording
from graphcap._loops.choice import Shape, checked_count
from graphcap._loops.loop import Loop, check_flag
from graphcap._loops.run import run_loop, run_skip
from graphcap._trace.observer import traced
from graphcap._warp.runtime import is_capturing


@dataclasses.dataclass(frozen=True)
class LaunchContext:
    """Says on which device and stream work goes. Make one with ``for_call`` or ``current``, and pass it down."""

    device: wp.Device
    stream: wp.Stream | None = None
    """On the CPU the stream is None."""

    def __post_init__(self) -> None:
        device = wp.get_device(self.device)
        object.__setattr__(self, "device", device)
        object.__setattr__(self, "stream", streams.choose(device, "warp" if self.stream is None else self.stream))

    def __hash__(self) -> int:
        return hash((self.device.alias, self.stream))

    @classmethod
    def for_call(
        cls,
        device: wp.DeviceLike = None,
        stream: wp.Stream | str | None = None,
        *,
        default: wp.Stream | str | None = None,
    ) -> "LaunchContext":
        """Make the context for one call.

        The stream is, highest first: ``stream`` (a ``wp.Stream`` or a policy name), that of an enclosing ``scope()``
        on the device, ``default``, torch's current stream if it is capturing, and Warp's current stream.
        """
        device = wp.get_device(device)
        return cls(device, streams.choose(device, stream, default))

    @classmethod
    def current(cls, device: wp.DeviceLike = None) -> "LaunchContext":
        """Make a context that stays on what is Warp's current stream now."""
        return cls(device)

    @classmethod
    def resolve(cls, ctx: "LaunchContext | None", device: wp.DeviceLike = None) -> "LaunchContext":
        """Return ``ctx``, which must be on ``device``, or ``for_call(device)`` if ``ctx`` is None."""
        if ctx is None:
            return cls.for_call(device)
        if not isinstance(ctx, LaunchContext):
            raise TypeError(f"ctx must be a LaunchContext or None, not {type(ctx).__name__}")
        if device is not None and wp.get_device(device) != ctx.device:
            raise ValueError(f"the context is on {ctx.device}, but the work is on {wp.get_device(device)}")
        return ctx

    @property
    def capturing(self) -> bool:
        """True if work given to this context is being recorded rather than run."""
        return is_recording() or is_capturing(self.device, self.stream)

    @traced
    def launch(
        self, kernel: wp.Kernel, dim: Any, inputs: Sequence[Any] = (), outputs: Sequence[Any] = (), **options: object
    ) -> Any:
        """Call ``wp.launch`` on this device and stream."""
        return wp.launch(kernel, dim, inputs, outputs, device=self.device, stream=self.stream, **options)

    @traced
    def copy(self, dest: wp.array, src: wp.array, dest_offset: int = 0, src_offset: int = 0, count: int = 0) -> None:
        """Call ``wp.copy`` on this stream."""
        wp.copy(dest, src, dest_offset, src_offset, count, stream=self.stream)

    @traced
    def fill(self, array: wp.array, value: object = 0) -> None:
        """Fill an array on this stream. ``fill_`` and ``zero_`` would use Warp's current one."""
        if array.device != self.device:
            raise ValueError(f"the array is on {array.device}, but the context is on {self.device}")
        with wp.ScopedStream(self.stream, sync_enter=False):
            array.fill_(value)

    @contextmanager
    def scope(self) -> Iterator["LaunchContext"]:
        """Make this the ambient context of the thread or task, and its device and stream Warp's current ones."""
        with wp.ScopedDevice(self.device), streams.using(self.device, self.stream):
            yield self

    def sync(self) -> None:
        """Wait for the stream only if ``GRAPHCAP_DEBUG_SYNC=1``, so that a fault shows near its cause."""
        if self.stream is not None and is_set("GRAPHCAP_DEBUG_SYNC") and not self.capturing:
            wp.synchronize_stream(self.stream)

    def host(self) -> HostOps:
        """Return an object that reads back, uploads and waits. A stage that uses it is HOST, and runs eagerly."""
        return HostOps(self.device, self.stream)

    def skip_unless(self, flag: wp.array, body: Callable[["LaunchContext"], object]) -> bool:
        """Let the device skip ``body(ctx)`` while ``flag[0]`` is 0, and return True; or run it and return False.

        The flag is never read on the host, so the body must do nothing when it is 0.
        """
        check_flag(flag, "flag", self.device)
        return run_skip(self.device, self.stream, flag, _checked_body(body), self)

    def bounded_loop(
        self,
        n_iters: int,
        body: Callable[["LaunchContext", int], object],
        *,
        active: wp.array | None = None,
        first_check: int = 0,
        check_every: int = 1,
    ) -> None:
        """Run ``body(ctx, it)`` up to ``n_iters`` times. Iterations after ``active[0]`` is 0 must change nothing."""
        shape = Shape(*map(checked_count, Shape._fields, (n_iters, first_check, check_every)))
        if active is not None:
            check_flag(active, "active", self.device)
        name = getattr(body, "__qualname__", type(body).__name__)
        run_loop(Loop(name, _checked_body(body), (self,), {}, 1, shape, active, True, self.device, self.stream))


def _checked_body(body: Callable[..., object]) -> Callable[..., object]:
    if not callable(body):
        raise TypeError(f"body must be callable, not {type(body).__name__}")
    return body
