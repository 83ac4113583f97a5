"""Statements: what a replay does in place of the step's Python, in the order of the program.

Each kind has a type of its own, and none can be changed. Warp's ops are listed beside the statements, each of which
says how many ops come before it.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._ir.causes import Line
from graphcap._ir.footprints import Span
from graphcap._ir.remarks import Remark
from graphcap._ir.temporaries import NO_TEMPORARIES, Block, Temporaries

CLEARS_CASTS = "clear_autocast_cache"
ACCUMULATES = "backward"
"""A statement of this name adds to the ``grad`` of tensors which are none of its operands."""
DIFFERENTIATES = "autograd.grad"
CLEARS_GRAD = "clearing grad"
"""A statement of this name sets the ``grad`` of its only operand to None."""
VJP, CARRIED = "vjp", "graphcap_pullback"
"""Statements of the first name make and use tokens, which have the second. See ``_trace/takeover/pullbacks.py``."""
FINDS_HOOKS = "hooks"
"""A statement of this name comes before each backward pass, and looks for Python that the pass would call."""
KEEPS_SIZE = "keeping its size"
"""A branch of this name tests the guess that a size stays the same, although those of the inputs vary."""
BACKWARD_PASSES = (ACCUMULATES, DIFFERENTIATES)
ORDER_STREAMS = ("synchronize", "wait", "record", "query")
"""After a statement whose name begins like this, another stream may count on all earlier results."""


@dataclasses.dataclass(frozen=True, slots=True)
class DynamicSize:
    """A size that depends on data, such as that of the result of ``nonzero``."""

    statement: int


@dataclasses.dataclass(frozen=True, slots=True)
class DynamicValue:
    """A value that a host call gives, and that may differ in each call."""

    statement: int


@dataclasses.dataclass(frozen=True, slots=True)
class DynamicInput:
    """A changing number that the step reads from its arguments or its state."""

    number: int


@dataclasses.dataclass(frozen=True, slots=True)
class DynamicShape:
    """The free dimensions of the step's inputs, taken together. See ``_trace/sizes.py``."""


DynamicSet = frozenset[DynamicSize | DynamicValue | DynamicInput | DynamicShape]
"""All that a value varies with. It is empty for a tensor whose layout is the same in each call."""
OF_SHAPES: DynamicSet = frozenset({DynamicShape()})
LEAST_FREE_SIZE = 2
"""Torch broadcasts a size of 1, and Python often asks for that and for 0, so these two have plans of their own."""


Blocks = Mapping[int, Block]
"""Warp's temporaries, each by the number that the arena has given it."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Dead:
    """Takes the place of one statement's result once the step has dropped that, so that a replay does not keep it."""

    placeholder: Callable[[], Any]
    """This makes an object like the result, for a rerun."""


class Loan(NamedTuple):
    """A tensor whose memory ops point into. A replay moves those addresses to wherever that call's tensor lies."""

    source: int | str
    """This is the statement that made the tensor, or the name under which the guard finds it."""
    span: Span
    """The trace had the tensor here."""


class Site(NamedTuple):
    """The place in the user's program at which a statement was made."""

    line: Line | None
    origin: Any
    """The statement's warnings name this place. See ``_cpython/warning_hook.py``."""
    is_in_a_try: bool
    """The step may catch what is raised here, or clean up after it."""


class Progress(NamedTuple):
    """How far the trace had come when a statement was made."""

    ops: int = 0
    """So many of the call's ops are launched before the statement."""
    checks: int = 0
    """So many of the guard's checks had been made."""
    temporaries: Temporaries = NO_TEMPORARIES
    """These were alive when the last of those ops was launched. A later op may read one that has died since."""
    loans: Sequence[Loan] = ()
    """The ops that were launched last may point into these tensors."""
    dead: Sequence[int] = ()
    """The step has dropped the results of these statements since the one before."""


class Result(NamedTuple):
    """What the trace has learnt about a statement's result."""

    varies_with: DynamicSet = frozenset()
    storage: int | None = None
    """For a tensor, this is the address that its memory had in the trace."""
    is_older: bool = False
    """The result is an object that the step has already."""
    is_new: bool = False
    """The result is a tensor whose memory no other tensor has yet."""
    views_temporary: bool = False
    """The result looks into one of Warp's temporaries, as that of ``numpy()`` does on the CPU."""
    when_dead: Dead | None = None
    """Without this, a replay keeps the result to the end."""
    is_a_constant: bool = False
    """The result is a scalar tensor on the CPU that has been computed from constants, beside work for a GPU."""
    is_a_token: bool = False
    """The result is an empty tensor that carries a function, and so must not outlive the launch of a graph."""
    is_an_upload: bool = False
    """The result is a tensor of the host's data, which is taken to keep its size until it is seen not to."""
    batch_dims: Sequence[Any] = ()
    """This says how ``vmap`` had wrapped each of its tensors. See ``_trace/takeover/batching.py``."""
    free_dims: frozenset[int] | None = None
    """The result is a tensor or a size, and earlier traces suggest that only these of its dimensions vary."""


class Effects(NamedTuple):
    """What a call does beside giving its result."""

    written: frozenset[int] = frozenset()
    """These are the addresses that the storages which it writes had in the trace."""
    arrays: Sequence[Span] = ()
    """A sealed call writes this memory of older Warp arrays."""
    draws: bool = False
    """It may draw random numbers."""
    uses_library: bool = False
    """It may use the workspace of cuBLAS or cuDNN."""
    is_blank: bool = False
    """Its result is new memory that nothing has written, as that of ``torch.empty`` is."""
    is_sealed: bool = False
    """It runs Python of the user's, which may give Warp work."""
    takes_any_values: bool = False
    """No value in its operands can make its kernels fail, as an index that is out of range would."""
    is_pointwise: bool = False
    """Each element of its result follows from the same element of each operand."""
    kernels: int = 0
    """It gives the device about so many."""


class Autograd(NamedTuple):
    """The part that a call takes in autograd and autocast."""

    retains: bool = False
    """Autograd may hold on to its operands, so they must not lie in a graph's memory."""
    records: bool = False
    """It adds nodes to autograd's graph, or changes where later nodes would be attached."""
    casts: bool = False
    """It uses autocast's cache of cast weights, which lasts until a statement named ``CLEARS_CASTS``."""
    cast: frozenset[int] = frozenset()
    """It reads the weights at these addresses only through that cache."""
    cast_depth: int = 0
    """So many of autocast's scopes are open around it."""
    saves_unseen: bool = False
    """No hook hears what it saves, so a graph can hold it only together with its backward pass."""


class OnAllRows(NamedTuple):
    """Says how a call on the rows that a mask has picked can be made on all rows. See ``_lower/masks.py``."""

    origin: int
    """This statement has picked them."""
    source: str


class Point(NamedTuple):
    """The state of the step at a join. Equal states have the same future, whatever has led to them."""

    position: Hashable
    """This names the instruction that each frame is at."""
    state: Hashable | None = None
    """This is None if the state cannot be told."""
    slots: Sequence[tuple[int, DynamicSet]] = ()
    """Each variable in the state is listed by the statement that made it, with what it varies with."""
    temporaries: Sequence[int] = ()
    """Each temporary in the state is listed by its number."""
    allocations: int = 0
    """The next temporary gets this number."""
    steps: int = 0
    visits: Mapping[Hashable, int] = {}
    """The trace had come to each position so often."""


@dataclasses.dataclass(frozen=True, slots=True)
class Statement:
    """What all kinds have in common. A result goes to ``r[index]``, where ``index`` is the place in the list."""

    name: str
    source: str
    """This Python expression gives the result."""
    reads: frozenset[int]
    """It uses the results of these earlier statements."""
    inputs: frozenset[str]
    """It uses the values that the guard finds under these names."""
    varies_with: DynamicSet
    """Its operands vary with these."""
    site: Site
    progress: Progress
    result: Result = Result()  # noqa: RUF009


@dataclasses.dataclass(frozen=True, slots=True)
class Settled(Statement):
    """A question whose answer follows from the guard, such as an input's size. A replay leaves it out."""


@dataclasses.dataclass(frozen=True, slots=True)
class Compute(Statement):
    """Pure work on variables."""


@dataclasses.dataclass(frozen=True, slots=True)
class Branch(Statement):
    """A test that a variable has the outcome that the trace saw. Its source is true for any other outcome."""


@dataclasses.dataclass(frozen=True, slots=True)
class Join(Statement):
    """A place just before a decision, at which another path may come in."""

    point: Point = Point(None)  # noqa: RUF009


@dataclasses.dataclass(frozen=True, slots=True)
class CallStatement(Statement):
    """A call of the step's that a replay repeats, by making it or by launching a graph of its work."""

    effects: Effects = Effects()  # noqa: RUF009
    autograd: Autograd = Autograd()  # noqa: RUF009
    on_all_rows: OnAllRows | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class DeviceCall(CallStatement):
    """A torch call that only gives the device work, so that a graph can stand for it."""

    takes_values: bool = False
    """It computes with a changing number, which is unlikely to come back as a size does."""
    is_patchable: bool = False
    """It varies with such numbers alone, and one graph can serve all their values."""


@dataclasses.dataclass(frozen=True, slots=True)
class HostCall(CallStatement):
    """A call that must really be made."""

    reads_back: bool = False
    fixes_layout: bool = False
    """It is a host call only for its device, so its operands' layouts decide its result's, as in a graph."""
    only_asks: bool = False
    """It has no effect, so a rerun may do without it."""
    may_come_early: bool = False
    """Only a backward pass could tell if it were made ahead of the device calls before it, and it may be made twice.

    It reads what no other call in a graph changes, marks a range for the profiler, or is named ``CLEARS_GRAD``.
    """
    is_on_side_stream: bool = False
    """It runs on another of torch's streams, which may read its operands after a graph's next launch."""
    keeps_operands: bool = False
    """Its result holds its operands, or views of them, where a replay would not find them to exchange for copies."""
    is_listed: bool = False
    """The user has listed its function in ``host=``."""
    remark: Remark | None = None
    """``explain`` says this about a call that the user could do something about."""


class Role(enum.Enum):
    """The kind of statement that an operation is expected to become. Making the call may show that it is another."""

    COMPUTE = Compute
    HOST = HostCall
    TORCH = DeviceCall


def as_kind(kind: type[Statement], old: Statement, **fields: Any) -> Statement:
    """Return a statement of another kind, with all the fields that the two have in common."""
    shared = (name for name in kind.__match_args__ if name in old.__match_args__)
    return kind(**{name: getattr(old, name) for name in shared} | fields)


def autograd_of(statement: Statement) -> Autograd:
    return statement.autograd if isinstance(statement, CallStatement) else Autograd()


def effects_of(statement: Statement) -> Effects:
    return statement.effects if isinstance(statement, CallStatement) else Effects()


def has_host_work(statements: Sequence[Statement]) -> bool:
    """Tell whether a replay of these may have to wait for the device, or to take another way."""
    return any(isinstance(statement, HostCall | Join) for statement in statements)


class Moves(NamedTuple):
    """The numbers that the other path has, at a join, for all that the step can still reach."""

    variables: Mapping[int, int]
    temporaries: Mapping[int, int]


class Way(NamedTuple):
    """A place at which a replay may go on after it has left a path."""

    path: int
    """This is the number of a path in its plan."""
    start: int
    moves: Moves | None = None
    """This is None unless the way leads to a join."""
