"""Describes one run of a bounded loop: its body, its shape and its flag."""

from collections.abc import Callable
from typing import Any, NamedTuple

import warp as wp

from graphcap._ir.listener import Call
from graphcap._loops.choice import Shape
from graphcap._trace.observer import traced, visibly


@traced
def _iterations(
    body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], index: str | int | None, numbers: range
) -> None:
    for number in numbers:
        if index is None:
            body(*args, **kwargs)
        elif isinstance(index, str):
            body(*args, **kwargs, **{index: number})
        else:
            body(*args[:index], number, *args[index:], **kwargs)


class Loop(NamedTuple):
    name: str
    body: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index_at: str | int | None
    """The body receives the iteration number under this keyword, or at this position."""
    shape: Shape
    flag: wp.array | None
    absorbing: bool
    device: wp.Device
    stream: wp.Stream | None

    @property
    def body_call(self) -> Call:
        return self.body, self.args, self.kwargs

    def call(self, numbers: range) -> Call:
        return _iterations, (self.body, self.args, self.kwargs, self.index_at, numbers), {}

    def run(self, numbers: range) -> None:
        visibly(*self.call(numbers))


class LoopRecord(NamedTuple):
    """Tells how one bounded loop ran. ``probe_loops`` collects these.

    Attributes:
        name: The qualified name of the loop's body.
        lowering: How it ran: "poll", "while", "if" or "unroll".
        reason: Why that lowering was chosen.
        shape: The loop's ``n_iters``, ``first_check`` and ``check_every``, as a named tuple.
        has_flag: Whether it was given an ``active`` flag.
        where: The file and line that called it.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import probe_loops
        >>> @graphcap.bounded_loop(7, active="active", first_check=2, check_every=4)
        ... def solve(active):
        ...     active.zero_()
        >>> with probe_loops() as loops:
        ...     solve(wp.ones(1, dtype=int))
        >>> loops[0].name, loops[0].lowering, loops[0].windows
        ('solve', 'poll', [range(2, 6), range(6, 7)])
    """

    name: str
    lowering: str
    reason: str
    shape: Shape
    has_flag: bool
    where: str

    @property
    def windows(self) -> list[range]:
        """The iterations that follow each check of the flag."""
        return [self.shape.window(start) for start in self.shape.starts]


def check_flag(flag: wp.array, name: str, device: wp.Device | None = None) -> None:
    if not isinstance(flag, wp.array) or flag.dtype is not wp.int32 or flag.size != 1:
        found = type(flag).__name__
        if isinstance(flag, wp.array):
            found = f"an array of {flag.size} {wp.types.type_repr(flag.dtype)}"
        raise TypeError(f"{name} must be a wp.array of one int32, not {found}")
    if device is not None and flag.device != device:
        raise ValueError(f"{name} is on {flag.device}, but the work is on {device}")
