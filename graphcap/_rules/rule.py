"""The record that is one row of the table."""

import enum
from collections.abc import Callable
from typing import Literal, NamedTuple

from graphcap._ir.causes import Code
from graphcap._rules.callables import Call, Callables

Replay = Literal[
    "skip",  # A replay leaves the call out. The guard checks what it has read, and the effects repeat its writes.
    "ask",  # The call only reads a setting, so the guard makes it again and compares the answers.
    "compute",  # The result follows from the arguments, so a replay makes the call if they hold a variable.
    "host",  # Each replay makes the call. It runs no Python of the user's, and sees no state but its arguments.
    "device",  # The call gives the device work, which a graph can stand for.
    "refuse",  # The call rules out a replay.
]

Variables = Literal[
    "pins",  # The call may look at any variable in its arguments, so their values are required.
    "passes",  # It looks only at classes, keeps its arguments, or hands them to Python that is traced.
    "packs",  # It puts its arguments into a new tuple.
    "moves",  # It looks at its arguments themselves, and passes their items on unread.
    "name",  # It looks only at the name in its second argument.
    "attribute",  # It looks at an owner and at a name, but not at the attribute's value.
    "pairs",  # It makes a mapping, so it hashes the keys and passes the values on.
    "appends",  # It stores its argument in its receiver.
    "stores",  # It looks at a key, and at most stores or returns the argument after that.
    "merges",  # It moves the items of its arguments into its receiver.
    "binds",  # It launches a kernel, into whose parameters a replay patches the variables.
]

Device = Literal[
    "never",  # The call looks at no array's memory, on any device.
    "heard",  # The recorder hears all work that it gives the device.
    "arguments",  # It can only reach a GPU, or another thread, through an argument.
    "waits",  # It needs the pending work to have run, but gives the device none unheard.
    "unheard",  # It may do anything.
    "changed",  # It computes differently while a recorder listens, so the step has to run eagerly.
]


class Trust(enum.Enum):
    """Says whether the tracer looks inside a Python function, and what it assumes of one that it skips."""

    TRACED = enum.auto()
    READS_ARGUMENTS = enum.auto()
    """The function's result and work follow from its arguments alone, so the tracer guards those."""
    READS_NOTHING = enum.auto()
    """Nothing that the function reads or writes can change what a step does."""
    FORWARDS_ARGUMENTS = enum.auto()
    """It hands its arguments on to code that is traced."""
    EDITS_SELF = enum.auto()
    """It reads its arguments, and changes the first in place."""
    EDITS_STRUCT = enum.auto()
    EDITS_TAPE = enum.auto()
    """It is trusted on a tape that the step has made, and traced on an older one."""
    DEFINES = enum.auto()
    """It creates a kernel, function or struct."""
    READS_ON_HOST = enum.auto()
    READS_STACK = enum.auto()
    """It tells the line that it was called for, which is the same each time."""


class Rule(NamedTuple):
    """Says what some callables do. Each default is the answer that assumes least."""

    covers: Callables
    replay: Replay
    reads: str | None = None
    """This names what native code reads, from ``Calls.readers``. A replay can only skip a call that has it."""
    writes: str | None = None
    """This names what the call changes, from ``Calls.writers``."""
    variables: Variables = "pins"
    device: Device | None = None
    """None stands for "arguments" in a package that is known to be quiet, and for "unheard" in any other."""
    when: Callable[[Call], bool] | None = None
    """A call that fails this test goes on to the later rows."""
    statement: str | None = None
    """This names a case in ``PlannedCalls``, for a call that needs more than the plain statement."""
    cause: Code | None = None
    """This is what ``explain`` says of the call, in place of "a host call" or "an unknown call"."""
    trust: Trust = Trust.TRACED
    """This is for a Python function. As it is asked of a running frame, rows with ``when`` have no say in it."""
    does_arithmetic: bool = False
    """NumPy may report a floating-point error in the call, which a replay that skips it would not."""
