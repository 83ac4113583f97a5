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
    """One device and one stream, for code that passes them down to its launches, loops and skips.

    Make one with ``for_call`` or ``current``. A ``captured`` step does not need one.

    Attributes:
        device: The device that work goes to.
        stream: The stream that work goes to. It is None on the CPU.

    Examples:
        >>> import graphcap, warp as wp
        >>> ctx = graphcap.LaunchContext.for_call()
        >>> x, y = wp.zeros(2), wp.zeros(2)
        >>> ctx.fill(x, 3.0)
        >>> ctx.copy(y, x)
        >>> ctx.host().read(y).tolist()
        [3.0, 3.0]
    """

    device: wp.Device
    stream: wp.Stream | None = None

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

        The stream is the first of these that there is: ``stream``, that of an enclosing ``scope()`` on the device,
        ``default``, torch's current stream if it is capturing, and Warp's current stream.

        Args:
            device: The device. None stands for Warp's current one.
            stream: A ``wp.Stream``, or the name of a stream policy.
            default: Like ``stream``, but an enclosing ``scope()`` overrides it.

        Raises:
            ValueError: The policy is unknown, or the stream belongs to another device.
        """
        device = wp.get_device(device)
        return cls(device, streams.choose(device, stream, default))

    @classmethod
    def current(cls, device: wp.DeviceLike = None) -> "LaunchContext":
        """Make a context that stays on what is Warp's current stream now."""
        return cls(device)

    @classmethod
    def resolve(cls, ctx: "LaunchContext | None", device: wp.DeviceLike = None) -> "LaunchContext":
        """Return ``ctx``, or ``for_call(device)`` if it is None. This suits a function whose context is optional.

        Raises:
            ValueError: ``device`` is given, and ``ctx`` is on another one.
        """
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
        """Make this device and stream Warp's current ones in a ``with`` block, and the default of stages and contexts.

        The block's work comes after that of the previous stream, whose later work waits for it.
        """
        with wp.ScopedDevice(self.device), streams.using(self.device, self.stream):
            yield self

    def sync(self) -> None:
        """Wait for the stream only if ``GRAPHCAP_DEBUG_SYNC=1``, so that a fault shows near its cause."""
        if self.stream is not None and is_set("GRAPHCAP_DEBUG_SYNC") and not self.capturing:
            wp.synchronize_stream(self.stream)

    def host(self) -> HostOps:
        """Return an object that reads back, uploads and waits. A stage that uses it runs eagerly.

        Raises:
            NotCapturableError: A capture is open on the stream, or the running stage is declared STATIC or BOUNDED.
        """
        return HostOps(self.device, self.stream)

    def skip_unless(self, flag: wp.array, body: Callable[["LaunchContext"], object]) -> bool:
        """Run ``body(ctx)``, and in a graph let the device skip its work while ``flag[0]`` is 0.

        The host never reads the flag, so an eager call always runs the body. Its kernels must therefore do nothing
        when the flag is 0.

        Args:
            flag: A ``wp.array`` of one int32, on this device.
            body: A function of this context. One that leaves Python state changed is never skipped.

        Returns:
            True if the body was recorded behind a conditional node, and False if it runs whatever the flag says.

        Examples:
            >>> import graphcap, warp as wp
            >>> @wp.kernel
            ... def clear(x: wp.array(dtype=float), needed: wp.array(dtype=int)):
            ...     if needed[0] != 0:
            ...         x[wp.tid()] = 0.0
            >>> x, needed = wp.ones(2), wp.zeros(1, dtype=int)
            >>> graphcap.LaunchContext.for_call().skip_unless(needed, lambda ctx: ctx.launch(clear, 2, [x, needed]))
            False
            >>> x.numpy().tolist()
            [1.0, 1.0]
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
        """Run ``body(ctx, it)`` up to ``n_iters`` times, where ``it`` counts from 0.

        The other arguments are those of ``graphcap.bounded_loop``. The loop is always ``absorbing``: iterations after
        ``active[0]`` is 0 may be run, and must change nothing.
        """
        shape = Shape(*map(checked_count, Shape._fields, (n_iters, first_check, check_every)))
        if active is not None:
            check_flag(active, "active", self.device)
        name = getattr(body, "__qualname__", type(body).__name__)
        run_loop(Loop(name, _checked_body(body), (self,), {}, 1, shape, active, True, self.device, self.stream))


def _checked_body(body: Callable[..., object]) -> Callable[..., object]:
    if not callable(body):
        raise TypeError(f"body must be callable, not {type(body).__name__}")
    return body
