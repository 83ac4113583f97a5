"""``probe_loops``."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphcap._context.scopes import changed, settings
from graphcap._loops.loop import LoopRecord


@contextmanager
def probe_loops() -> Iterator[list[LoopRecord]]:
    """List each bounded loop that Python runs or records in this block. A replay runs no Python, so it adds none."""
    records: list[LoopRecord] = []
    with changed(probes=(*settings().probes, records)):
        yield records
