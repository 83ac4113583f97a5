"""The statement record: one thing that a replay does on the host, in the order of the program."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._ir.causes import Line
from graphcap._ir.footprints import Span
from graphcap._ir.remarks import Remark

Roots = frozenset[int]
"""What a value varies with. Sizes that depend on data have numbers from 0 up, and all else below."""


CLEARS_CASTS = "clear_autocast_cache"
ACCUMULATES = "backward"
"""The name of a statement that adds to the ``grad`` of tensors which are none of its operands."""
DIFFERENTIATES = "autograd.grad"
BACKWARD_PASSES = (ACCUMULATES, DIFFERENTIATES)
ORDER_STREAMS = ("synchronize", "wait", "record", "query")
"""How the names of the statements begin after which another stream may count on all earlier results."""


class Block(NamedTuple):
    address: int
    size: int
    context: int | None
    """CUDA's, or None for the host's memory."""


Blocks = Mapping[int, Block]
"""Warp's temporaries, each by the number that the arena has given it."""


def place_in(blocks: Blocks, address: int) -> tuple[int, int] | None:
    """The number of the block that holds an address, and the offset in it."""
    holders = (number for number, block in blocks.items() if 0 <= address - block.address < block.size)
    return next(((number, address - blocks[number].address) for number in holders), None)


class Moves(NamedTuple):
    """At a join: the numbers that the other path has for all that the step can still reach."""

    variables: Mapping[int, int]
    temporaries: Mapping[int, int]


class Role(enum.Enum):
    COMPUTE = enum.auto()
    """Pure work on variables."""
    BRANCH = enum.auto()
    """A test that a variable has the outcome that the trace saw."""
    HOST = enum.auto()
    """A call that must really be made."""
    TORCH = enum.auto()
    """A torch call that only gives a GPU work, so that a graph can stand for it."""
    IDLE = enum.auto()
    """A question that the guard has settled. A replay leaves it out."""
    JOIN = enum.auto()
    """A place just before a decision, at which another path may come in."""


class Kept(NamedTuple):
    """The bytes of the results that a replay holds."""

    fixed: int = 0
    """In tensors of a fixed size, which the passes of a loop do not add to."""
    piled: int = 0


class Point(NamedTuple):
    """The state of the step at a join. Equal states have the same future, whatever has led to them."""

    position: Hashable
    """The instruction of each frame."""
    state: Hashable | None = None
    """None if it cannot be told."""
    slots: Sequence[tuple[int, Roots]] = ()
    """For each variable in the state: the statement that made it, and its roots."""
    temporaries: Sequence[int] = ()
    """The number of each temporary in the state."""
    allocations: int = 0
    """The number of the next one."""
    numbers: Mapping[Hashable, Hashable] = {}
    """The places in which a loop may keep count, with what they hold."""
    steps: int = 0
    kept: Kept = Kept()


@dataclasses.dataclass
class Statement:
    """Its result goes to ``r[index]``, where ``index`` is its place in the list."""

    role: Role
    name: str
    source: str
    """An expression: the value, or for a branch what is true on any other outcome."""
    reads: frozenset[int]
    """The earlier statements whose results it uses."""
    inputs: frozenset[str]
    """The paths that it uses, by their names in the guard."""
    roots: Roots
    """Those of its operands."""
    where: Line | None = None
    ops: int = 0
    """How many of the call's ops are launched before it."""
    checks: int = 0
    """How many of the guard's checks the trace had made by then."""
    temporaries: Blocks = dataclasses.field(default_factory=dict)
    """Those that were alive when the last of these ops was launched. Later ops may read one that has died since."""
    result_roots: Roots = frozenset()
    storage: int | None = None
    """For a tensor result: the address of its memory in the trace."""
    written: frozenset[int] = frozenset()
    """Likewise for the tensors that it writes."""
    bytes: int = 0
    """For a tensor result that is no view."""
    uses_library: bool = False
    reads_back: bool = False
    retains: bool = False
    """Autograd may hold on to its operands, so they must not lie in a graph's memory."""
    records: bool = False
    """It adds nodes to autograd's graph, or changes where later nodes would be attached."""
    fixes_layout: bool = False
    """It is a host call only for its device, so its operands' layouts decide its result's, as in a graph."""
    casts: bool = False
    """It uses autocast's cache of cast weights, which lasts until a statement named ``CLEARS_CASTS``."""
    cast: frozenset[int] = frozenset()
    """The addresses of the weights that it reads only through that cache."""
    cast_depth: int = 0
    """How many of autocast's scopes are open around it."""
    draws: bool = False
    """It may draw random numbers."""
    is_blank: bool = False
    """Its result is new memory that nothing has written, as that of ``torch.empty`` is."""
    arrays: Sequence[Span] = ()
    """For a sealed call: the memory of the older Warp arrays that it writes."""
    is_sealed: bool = False
    """It runs Python of the user's, which may give Warp work."""
    gives_older: bool = False
    """Its result is an object that the step has already."""
    views_temporary: bool = False
    """Its result looks into one of Warp's temporaries, as that of ``numpy()`` does on the CPU."""
    only_asks: bool = False
    """It has no effect, so a rerun may do without it."""
    is_on_side_stream: bool = False
    """It runs on another of torch's streams, which may read its operands after a graph's next launch."""
    is_in_a_try: bool = False
    """The step may catch what is raised here, or clean up after it."""
    origin: Any = None
    """The place that its warnings are to name. See ``_cpython/warning_hook.py``."""
    point: Point | None = None
    remark: Remark | None = None
    """For a host call that the user could do something about."""
    spent: list[float] | None = None
    """For the same: one item, to which replays add the seconds that it takes."""
    names: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The constants of its source."""


class Exit(NamedTuple):
    """A replay has left the traced path."""

    at: int
    error: BaseException | None = None
    """What the statement raised, if it did not just have another outcome."""


class Release(NamedTuple):
    """Asks a replay to exchange these results for copies, if they lie in a graph's memory."""

    indices: Sequence[int]
    then: Callable[[list[Any], list[Any]], Exit | None]
    """The step that needs them."""
    records: bool
    """It adds nodes to autograd's graph, which must come after those of the graphs that have been launched."""


class Way(NamedTuple):
    """Where a replay may go on from an exit."""

    path: int
    """The number of a path in its plan."""
    start: int
    moves: Moves | None = None
    """None unless it is a join."""


Slot = tuple[int, int]
"""0 for the guard's findings or 1 for the statements' results, and an index in that list."""


class TorchCall(NamedTuple):
    tensors: Sequence[Slot]
    written: Sequence[Slot]
    cast: Sequence[Slot]
    statement: Statement


class RunFacts(NamedTuple):
    """What a graph must know of a run of torch statements."""

    span: range
    ops: int
    tensors: Sequence[Slot]
    """Those that it is given."""
    numbers: Sequence[Slot]
    varying: Sequence[int]
    """Which of the tensors vary in size."""
    written: Sequence[int]
    calls: Mapping[int, TorchCall]
    """By statement."""
    schedules: bool
    uses_library: bool = True
    differentiates: bool = False
    """It runs a backward pass, which torch may do in a thread of its own."""


class Method(NamedTuple):
    """How a step is traced. It starts with the cheapest way, and all the traces of one plan use the same."""

    by_calls: bool = True
    """Each call of torch and NumPy is a statement."""
    calls_getters: bool = False
    """So is each read of a native property, which is otherwise guarded."""
    fixes_sizes: bool = False
    """A variable that sizes Warp's work has a path for each value. Otherwise that work is a host call."""
    is_on_gpu: bool = False
    """Work for the CPU is a host call even before the first work for the GPU has come."""
    counts: Mapping[Hashable, frozenset[Hashable]] = {}
    """By the position of a loop's test: the places in which it keeps count, which are to hold variables."""
    loops: frozenset[tuple[int, int]] = frozenset()
    """The loops with a join at the start of each pass. See ``_trace/takeover/folding.py``."""
    folds: bool = True
    """False once that has been tried in vain."""
