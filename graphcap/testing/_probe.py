"""Lets a test see how loops ran, and put graphcap back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphcap._context.scopes import changed, settings
from graphcap._loops.loop import LoopRecord
from graphcap._loops.run import warned
from graphcap._stage.stage import archived, stages


@contextmanager
def probe_loops() -> Iterator[list[LoopRecord]]:
    """List each bounded loop that Python runs or records in this ``with`` block. A replay runs no Python, so adds none.

    Yields:
        A list that gains a record for each loop.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import probe_loops
        >>> @graphcap.bounded_loop(8, active="active")
        ... def solve(active):
        ...     active.zero_()
        >>> active, step = wp.ones(1, dtype=int), graphcap.captured(lambda active: solve(active))
        >>> with probe_loops() as loops:
        ...     for _ in range(3):  # an eager call, a capture and a replay
        ...         step(active)
        >>> [loop.lowering for loop in loops]
        ['poll', 'while']
    """
    records: list[LoopRecord] = []
    with changed(probes=(*settings().probes, records)):
        yield records


def reset() -> None:
    """Make every stage and loop as new: no graphs, no counts, and warnings that come once may come again.

    graphcap's pytest plugin calls this before each test.

    Examples:
        >>> import graphcap, graphcap.testing, warp as wp
        >>> clear = graphcap.captured(lambda x: x.zero_())
        >>> clear(wp.ones(4))
        >>> graphcap.testing.reset()
        >>> graphcap.stats(clear).calls
        0
    """
    for stage in list(stages):
        stage.reset()
    archived.clear()
    warned.clear()
