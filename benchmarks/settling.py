"""Tells when the stages of a process have settled.

That is once they have spent nearly all that they ever spend on tracing, capturing and compiling, and no longer wait for
the ledger. The rest goes to rare branches, which may turn up at any time.
"""

import bisect
import math

from graphcap._ir.causes import Code
from graphcap._report.stats import select

WARM_CALLS = 80
"""A stage fuses its graphs, and times their forms against each other, within this many calls."""
NEARLY_ALL = 0.95


class Course:
    """The calls of a step. Each list but ``seconds`` holds totals, from before the first call on."""

    def __init__(self):
        self.seconds, self.elapsed, self._spent, self._served = [], [0.0], [0.0], [0]
        self._last_wait, self._totals = 0, _totals()

    def note(self, seconds, compiling=0.0):
        """Enter a call that has just ended, and the time that the compiler has needed after it."""
        (spent, served), self._totals = self._totals, _totals()
        self.seconds.append(seconds)
        self.elapsed.append(self.elapsed[-1] + seconds + compiling)
        self._spent.append(self._spent[-1] + max(self._totals[0] - spent, 0) + compiling)
        self._served.append(self._served[-1] + max(self._totals[1] - served, 0))
        if any(cache.ledger.owes_graphs or (cache.cause and cache.cause.code is Code.IN_DEBT) for cache in _caches()):
            self._last_wait = len(self.seconds)

    @property
    def calls_to_settle(self):
        return max(bisect.bisect_left(self._spent, NEARLY_ALL * self._spent[-1]), self._last_wait)

    @property
    def is_quiet(self):
        """Whether the step calls no stage, or its stages have been called long enough since they settled."""
        return not self._served[-1] or self._served[-1] - self._served[self.calls_to_settle] >= WARM_CALLS


def _caches():
    return [cache for each in select(None) for cache in each.caches]


def _totals():
    caches = _caches()
    spent = math.fsum(cache.counts.capturing + cache.ledger.seconds for cache in caches)
    return spent, sum(cache.counts.calls for cache in caches)
