"""Why a call is not replayed, as data. The words for each code are in ``_messages``."""

import enum
import os
from typing import Any, NamedTuple


class Code(enum.Enum):
    # What the step's Python does.
    CALLS = enum.auto()
    USES_OBJECT = enum.auto()
    READS_NUMPY = enum.auto()
    READS_STATE = enum.auto()
    SETS_STATE = enum.auto()
    CHANGES = enum.auto()
    CHANGES_OBJECT = enum.auto()
    RAISES = enum.auto()
    ADVANCES_ITERATOR = enum.auto()
    FILLS_CACHE = enum.auto()
    UNKNOWN_INSTRUCTION = enum.auto()
    REPLACES_TRACER = enum.auto()
    TOO_MANY_INSTRUCTIONS = enum.auto()
    TOO_MANY_READS = enum.auto()
    ASKS_GRAPHCAP = enum.auto()
    LEAVES_SETTINGS = enum.auto()
    # What it needs the host for.
    READS_ARRAY = enum.auto()
    READS_BACK = enum.auto()
    UPLOADS = enum.auto()
    WAITS = enum.auto()
    WAITS_IN_WARP = enum.auto()
    RECORDS_EVENT = enum.auto()
    USES_HOST = enum.auto()
    CALLS_HOST_STAGE = enum.auto()
    POLLS = enum.auto()
    RELEASES_BUFFER = enum.auto()
    # What it asks of Warp.
    DEFINES = enum.auto()
    TAPES = enum.auto()
    GIVES_OBJECT = enum.auto()
    GIVES_FOREIGN_ARRAY = enum.auto()
    USES_LIBRARY = enum.auto()
    CALLS_NATIVE = enum.auto()
    EXPANDED_LAUNCH = enum.auto()
    OPENS_CAPTURE = enum.auto()
    SECOND_DEVICE = enum.auto()
    ALLOCATES = enum.auto()
    OUTSIDE_GRAPHS = enum.auto()
    GRAPH_REFUSED = enum.auto()
    # What it asks of torch.
    TORCH_OP = enum.auto()
    TORCH_ON_CPU = enum.auto()
    TORCH_UNCAPTURABLE = enum.auto()
    TORCH_AUTOGRAD = enum.auto()
    TORCH_READS_BACK = enum.auto()
    TORCH_RESHAPES = enum.auto()
    TORCH_DRAWS = enum.auto()
    TORCH_PRINTS = enum.auto()
    TORCH_STREAM = enum.auto()
    TORCH_GRAPH = enum.auto()
    TORCH_LISTED = enum.auto()
    SHARES_INPUT = enum.auto()
    # What it leaves behind.
    KEEPS_OBJECT = enum.auto()
    KEEPS_ADDRESS = enum.auto()
    KEEPS_ODD_TENSOR = enum.auto()
    KEEPS_FOREIGN_MEMORY = enum.auto()
    KEEPS_UNSEEN = enum.auto()
    KEEPS_TOO_DEEP = enum.auto()
    UNOWNED_MEMORY = enum.auto()
    # How its calls differ from each other.
    KEEPS_MISSING = enum.auto()
    NUMBERS_CHANGE = enum.auto()
    KEEPS_CHANGING = enum.auto()
    NEVER_REPEATS = enum.auto()
    MOSTLY_PYTHON = enum.auto()
    # What surrounds the call.
    DISABLED = enum.auto()
    DECLARED_HOST = enum.auto()
    RUNNING = enum.auto()
    TAPE_OPEN = enum.auto()
    OTHER_CAPTURE = enum.auto()
    OTHER_THREAD = enum.auto()
    DEBUGGER = enum.auto()


class Severity(enum.IntEnum):
    PASSING = 1
    """Set-up that the next call will probably not repeat, such as defining a kernel."""
    HOST = 2
    """Python must run on every call, but its device work can still be gathered into graphs."""
    EAGER = 3
    """Device work must be launched as it comes."""


class Line(NamedTuple):
    """A place in the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


class Cause(NamedTuple):
    code: Code
    data: tuple[Any, ...] = ()
    """Names, paths and counts. Never the user's objects, which a cause would keep alive."""
    where: Line | None = None
    severity: Severity = Severity.HOST
    in_body: bool = False
    """It was met in the body of a conditional."""
    earlier: "Cause | None" = None
    """A milder cause that the same call met before."""
    error: BaseException | None = None


def worst(before: Cause | None, new: Cause) -> Cause:
    """What rules out a replay, once a call has met ``new`` too."""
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
