"""Says as data why a call is not replayed. The words for each code are in ``_messages``."""

import enum
import os
from typing import Any, NamedTuple

# In paragraphs: what the step's Python does, what it needs the host for, what it asks of Warp and of torch, what it
# leaves behind, how its calls differ from each other, and what surrounds the call.
Code = enum.Enum(
    "Code",
    """
    CALLS USES_OBJECT READS_NUMPY READS_STATE SETS_STATE CHANGES CHANGES_OBJECT RAISES ADVANCES_ITERATOR FILLS_CACHE
    TOO_MANY_CALLS TOO_MANY_PATHS VIEWS_TEMPORARY USES_RESULT KEEPS_TOO_MANY_BYTES WRITES_UNDER_LOCK
    DROPS_OBJECT UNTRACEABLE INTERRUPTED CHANGED_MEANWHILE CONFIGURED KEEPS_TOO_MUCH TORCH_MODE TORCH_ALLOCATOR
    UNKNOWN_INSTRUCTION REPLACES_TRACER TOO_MANY_INSTRUCTIONS TOO_MANY_READS ASKS_GRAPHCAP LEAVES_SETTINGS
    TRUSTED_MAKES COMPARES_IDENTITY STRAYS SLEEPS LOCKS WARNS
    HOST_TAKES HOST_READS HOST_CHANGES HOST_KEEPS HOST_GIVES HOST_INSIDE HOST_IS_WRONG

    READS_ARRAY READS_BACK UPLOADS WAITS WAITS_IN_WARP RECORDS_EVENT USES_HOST CALLS_HOST_STAGE POLLS RELEASES_BUFFER
    HOST_CALL VARIES SIZE_VARIES SIZE_GROWS NEEDS_SIZE

    DEFINES TAPES GIVES_OBJECT GIVES_FOREIGN_ARRAY USES_LIBRARY CALLS_NATIVE EXPANDED_LAUNCH OPENS_CAPTURE SECOND_DEVICE
    ALLOCATES OUTSIDE_GRAPHS GRAPH_REFUSED GRAPH_DIFFERS NO_ROOM NO_GRAPH COPIES_TOO_MUCH

    TORCH_OP TORCH_ON_CPU TORCH_UNCAPTURABLE TORCH_AUTOGRAD TORCH_READS_BACK TORCH_RESHAPES TORCH_DRAWS TORCH_PRINTS
    TORCH_GRAPH TORCH_LISTED BACKWARD_CALLS BACKWARD_OLDER SEALED_CHANGES SEALED_READS SEALED_READS_BACK SEALED_TAKES
    SHARES_INPUT COMPILES COMPILED_BREAKS COMPILED_READS COMPILED_TAKES

    KEEPS_OBJECT KEEPS_ADDRESS KEEPS_ODD_TENSOR KEEPS_FOREIGN_MEMORY KEEPS_UNSEEN KEEPS_TOO_DEEP UNOWNED_MEMORY
    STORES_ADDRESS

    KEEPS_MISSING KEEPS_CHANGING NEVER_REPEATS MOSTLY_PYTHON SLOWER IN_DEBT RETRACES

    DISABLED DECLARED_HOST RUNNING TAPE_OPEN OTHER_CAPTURE OTHER_THREAD DEBUGGER UNSUPPORTED
    """,
)


class Severity(enum.IntEnum):
    PASSING = 1
    """The next call will probably not repeat this set-up, such as defining a kernel."""
    HOST = 2
    """Python must run on every call, but its device work can still be gathered into graphs."""
    EAGER = 3
    """Device work must be launched as it comes."""


class Line(NamedTuple):
    """This is a line of the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


class Cause(NamedTuple):
    code: Code
    data: tuple[Any, ...] = ()
    """This holds names, paths and counts, but never the user's objects, which a cause would keep alive."""
    where: Line | None = None
    severity: Severity = Severity.HOST
    in_body: bool = False
    """The cause was met in the body of a conditional."""
    earlier: "Cause | None" = None
    """The same call has met this milder cause before."""
    error: BaseException | None = None

    @property
    def may_pass(self) -> bool:
        """Return True if another capture is worth a try. An interrupt that a finalizer swallows also ends a trace."""
        return self.severity is Severity.PASSING or self.code in (Code.REPLACES_TRACER, Code.COMPILES)


def worst(before: Cause | None, new: Cause) -> Cause:
    """Return the cause that rules out a replay, once a call has met ``new`` too."""
    if before is None or before.severity is Severity.PASSING:
        return new
    return new._replace(earlier=before) if new.severity > before.severity else before


class Abandon(BaseException):
    """Ends the rehearsal of a conditional body. It is no ``Exception``, so that the body does not catch it."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Unrepeatable(Exception):
    """What is being recorded or rebuilt cannot be part of a plan."""

    def __init__(self, code: Code, *data: object, where: Line | None = None) -> None:
        self.cause = Cause(code, data, where)
