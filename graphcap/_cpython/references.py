"""Tells whether anything else holds an object.

What ``sys.getrefcount`` adds for its own argument, and for the local variables on the way, differs between versions of
Python. So the object comes from a function, and the share of the question itself is measured.
"""

import sys
from collections.abc import Callable, Sized


def _count(fetch: Callable[[], object]) -> int:
    return sys.getrefcount(fetch())


_OF_THE_QUESTION = _count(object)


def is_held_only_by(fetch: Callable[[], object], holders: Sized) -> bool:
    """Return whether these holders, with one reference each, are all that keep ``fetch()`` alive.

    A local variable of the caller counts as a holder like any other.
    """
    return _count(fetch) - _OF_THE_QUESTION <= len(holders)
