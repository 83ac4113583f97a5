"""What a step does that keeps it from replaying, or that costs a replay time, as plain data for ``explain``."""

from typing import NamedTuple

from graphcap._ir.causes import Cause, Line

Site = tuple[Line, ...]
"""This lists the innermost line of the user's own code, and then those in the libraries that it has called."""


class HostName(NamedTuple):
    """Names the callable that the user could list in ``host=``, to do away with an unknown call."""

    text: str
    is_in_reach: bool
    """The user can write it as it stands, at most after an import. Else it goes by a variable of the running code."""


class Remark(NamedTuple):
    cause: Cause
    site: Site
    is_host_call: bool = False
    """A replay makes the calls one by one, so the remark rules nothing out."""
    times: float = 1
    seconds: float = 0
    """Like ``times``, for one call of the step."""
    kept_out: float = 0
    """It keeps this share of a call's kernels out of graphs."""
