"""``probe_loops``."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphcap._control.loop import LoopRecord
from graphcap._launch.scopes import changed, settings


@contextmanager
def probe_loops() -> Iterator[list[LoopRecord]]:
    """List each bounded loop that Python runs or records in this block. A replay runs no Python, so it adds none."""
    records: list[LoopRecord] = []
    with changed(probes=(*settings().probes, records)):
        yield records
