"""Holds every scope in one frozen value, local to the thread and the task."""

import enum
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

LOWERINGS = ("poll", "if", "while", "unroll")


class CaptureClass(enum.Enum):
    """Says how much a stage does beyond a fixed sequence of launches.

    graphcap infers a stage's class, and ``stats`` shows it. Declare one with ``captured(capture_class=...)`` to make
    it a ``NotCapturableError`` for the step to do more.

    Attributes:
        STATIC: The stage is a fixed sequence of launches.
        BOUNDED: The stage also has loops and skips that the device decides.
        HOST: The stage also reads, uploads or waits on the host. One that is declared so runs eagerly without a
            warning, and so does a stage that calls it.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_())
        >>> for _ in range(3):
        ...     clear(x)
        >>> graphcap.stats(clear).capture_class
        <CaptureClass.STATIC: 'static'>
    """

    STATIC = "static"
    BOUNDED = "bounded"
    HOST = "host"


class Settings(NamedTuple):
    unconditional: bool = False
    lowering: str | None = None
    conditional: bool = False
    disabled: bool = False
    verify: bool = False
    streams: tuple[Any, ...] = ()
    """The enclosing ``LaunchContext.scope()`` blocks are listed here, outermost first."""
    declared: tuple[str, CaptureClass] | None = None
    """The innermost running stage that declared a capture class has its name and that class here."""
    probes: tuple[list[Any], ...] = ()

    @property
    def variant(self) -> tuple[bool, str | None]:
        """Return the settings that change what a stage records."""
        return self[:2]


DEFAULT = Settings()
_settings = ContextVar("graphcap_settings", default=DEFAULT)
settings = _settings.get


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def is_verifying() -> bool:
    return settings().verify or is_set("GRAPHCAP_VERIFY")


def change(**fields: Any) -> None:
    new = settings()._replace(**fields)
    _settings.set(DEFAULT if new == DEFAULT else new)


def restorer() -> Callable[[], object]:
    """Return a function that brings back the settings of this moment."""
    return functools.partial(_settings.set, settings())


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    restore = restorer()
    try:
        change(**fields)
        yield
    finally:
        restore()


def disabled() -> AbstractContextManager[None]:
    """Run every stage eagerly in this ``with`` block, to compare with plain calls or to step through one in a debugger.

    The stages keep their graphs. ``GRAPHCAP_DISABLE=1`` does the same for the whole process.

    Examples:
        >>> import graphcap, warp as wp
        >>> x, clear = wp.ones(4), graphcap.captured(lambda x: x.zero_())
        >>> with graphcap.disabled():
        ...     for _ in range(5):
        ...         clear(x)
        >>> graphcap.stats(clear).eager
        5
    """
    return changed(disabled=True)


def verify() -> AbstractContextManager[None]:
    """Check every graph launch in this ``with`` block against eager execution.

    A call whose graph disagrees raises ``VerificationError``, which catches a wrong ``frozen``, ``ignore``, ``trust``
    or ``absorbing``. The step's effects still happen once. Each call copies the step's arrays to the host, so this is
    for debugging. ``GRAPHCAP_VERIFY=1`` does the same for the whole process.

    Examples:
        >>> import graphcap, warp as wp
        >>> @graphcap.captured
        ... def step(x):
        ...     x += 1.0
        >>> x = wp.zeros(2)
        >>> with graphcap.verify():
        ...     for _ in range(5):
        ...         step(x)
        >>> x.numpy().tolist()
        [5.0, 5.0]
    """
    return changed(verify=True)


def unconditional(enabled: bool = True) -> AbstractContextManager[None]:
    """Keep graphcap's conditional nodes out of the graphs that are recorded in this ``with`` block.

    A recorded loop then runs all its iterations, with a ``FallbackWarning`` if it has a flag and is not ``absorbing``,
    and the body of ``skip_unless`` always runs. Warp's own ``wp.capture_if`` and ``wp.capture_while`` are unaffected.

    Args:
        enabled: False lifts an enclosing ``unconditional()``.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import probe_loops
        >>> active = wp.ones(1, dtype=int)
        >>> @graphcap.bounded_loop(8, active=active, absorbing=True)
        ... def solve():
        ...     active.zero_()
        >>> with graphcap.unconditional(), probe_loops() as loops, wp.ScopedCapture():
        ...     solve()
        >>> loops[0].lowering
        'unroll'
    """
    return changed(unconditional=bool(enabled))


def conditional(enabled: bool = True) -> AbstractContextManager[None]:
    """Let loops and skips record conditional nodes in a plain ``torch.cuda.graph`` capture, in this ``with`` block.

    Without this, a loop in such a capture runs all its iterations, and the body of ``skip_unless`` always runs.
    Stages, ``wp.ScopedCapture`` and ``graphcap.torch.graph`` do not need it.

    Args:
        enabled: False lifts an enclosing ``conditional()``.

    Examples:
        >>> import graphcap, torch, warp as wp
        >>> left = wp.zeros(1, dtype=int)
        >>> @graphcap.bounded_loop(100, active="left")
        ... def count_down(left):
        ...     left -= 1
        >>> left.fill_(3)
        >>> count_down(left)  # an eager call compiles the kernel
        >>> if left.device.is_cuda:  # torch's graphs need a GPU
        ...     graph = torch.cuda.CUDAGraph()
        ...     with graphcap.conditional(), torch.cuda.graph(graph):
        ...         count_down(left)
        ...     left.fill_(7)
        ...     graph.replay()  # the device stops after 7 of the 100 iterations
        >>> left.numpy().tolist()
        [0]
    """
    return changed(conditional=bool(enabled))


def lowering(name: str | None) -> AbstractContextManager[None]:
    """Force how bounded loops run in this ``with`` block. A loop that cannot run that way raises ``LoweringError``.

    Args:
        name: "poll" reads the flag on the host, "while" records one while node, "if" records an if node for each
            check, and "unroll" runs every iteration without a check. None lets graphcap choose again.

    Raises:
        ValueError: There is no lowering of this name.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import probe_loops
        >>> active = wp.ones(1, dtype=int)
        >>> @graphcap.bounded_loop(8, active=active)
        ... def solve():
        ...     active.zero_()
        >>> with graphcap.lowering("while"), probe_loops() as loops:
        ...     solve()
        >>> loops[0].lowering, active.numpy().tolist()
        ('while', [0])
    """
    if name is not None and name not in LOWERINGS:
        raise ValueError(f"unknown lowering {name!r}; the lowerings are {', '.join(map(repr, LOWERINGS))}")
    return changed(lowering=name)
