"""Lets a test see how loops ran, and put graphcap back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphcap._context.scopes import changed, settings
from graphcap._loops.loop import LoopRecord
from graphcap._loops.run import warned
from graphcap._stage.stage import archived, stages


@contextmanager
def probe_loops() -> Iterator[list[LoopRecord]]:
    """List each bounded loop that Python runs or records in this block. A replay runs no Python, so it adds none."""
    records: list[LoopRecord] = []
    with changed(probes=(*settings().probes, records)):
        yield records


def reset() -> None:
    """Make every stage and loop as new: no graphs, no counts, and warnings that come once may come again."""
    for stage in list(stages):
        stage.reset()
    archived.clear()
    warned.clear()
