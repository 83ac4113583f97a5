"""Hypothesis strategies for loop shapes."""

from typing import TYPE_CHECKING, NamedTuple

from graphcap._loops.choice import checked_count

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


class LoopShape(NamedTuple):
    """The counts of a bounded loop, and when its flag drops. ``loop_shapes`` draws these.

    Attributes:
        n_iters: The most iterations.
        first_check: How many iterations always run.
        check_every: How many iterations follow each check.
        stop_after: The flag is 0 once this many iterations have run. Above ``n_iters`` it never drops.

    Examples:
        >>> from graphcap.testing import LoopShape
        >>> shape = LoopShape(n_iters=12, first_check=2, check_every=4, stop_after=3)
        >>> shape.iterations  # the checks come after 2, 6 and 10 iterations
        6
    """

    n_iters: int
    first_check: int
    check_every: int
    stop_after: int

    @property
    def options(self) -> dict[str, int]:
        """The keywords for ``bounded_loop``."""
        return {"n_iters": self.n_iters, "first_check": self.first_check, "check_every": self.check_every}

    @property
    def iterations(self) -> int:
        """How many iterations run before a check or the bound ends the loop."""
        checks = range(self.first_check, self.n_iters, self.check_every)
        return next((done for done in checks if done >= self.stop_after), self.n_iters)


def loop_shapes(max_iters: int = 12) -> "SearchStrategy[LoopShape]":
    """Return a Hypothesis strategy for loops, including empty ones and those whose last check is late or never comes.

    Args:
        max_iters: The largest ``n_iters`` to draw.

    Raises:
        ImportError: Hypothesis is not installed. The extra ``graphcap[testing]`` brings it.

    Examples:
        >>> from hypothesis import find
        >>> from graphcap.testing import loop_shapes
        >>> shape = find(loop_shapes(), lambda shape: shape.iterations < shape.n_iters)  # or use it with @given
        >>> sorted(shape.options)  # the keywords for bounded_loop
        ['check_every', 'first_check', 'n_iters']
    """
    checked_count("max_iters", max_iters)
    try:
        from hypothesis import strategies as st  # noqa: PLC0415 (optional, and slow to import)
    except ImportError as error:
        raise ImportError("loop_shapes needs Hypothesis: pip install 'graphcap[testing]'") from error

    def with_bound(n_iters: int) -> "SearchStrategy[LoopShape]":
        def count(least: int) -> "SearchStrategy[int]":
            # Mostly small, or few loops would have more than one window.
            return st.integers(least, min(n_iters + 1, 3)) | st.integers(least, n_iters + 1)

        return st.builds(LoopShape, st.just(n_iters), count(0), count(1), st.integers(0, n_iters + 1))

    return st.integers(0, max_iters).flatmap(with_bound)
