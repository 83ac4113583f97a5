"""``reset``."""

from graphcap._loops.run import warned
from graphcap._stage.stage import stages


def reset() -> None:
    """Make every stage and loop as new: no graphs, no counts, and warnings that come once may come again."""
    for stage in list(stages):
        stage.reset()
    warned.clear()
