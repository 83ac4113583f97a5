"""What the steps of a replay take and give, and what a graph must know about the run of device work that it holds."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphcap._ir.footprints import Span, Spans
from graphcap._ir.ops import Node, Op, relocated
from graphcap._ir.statements import Dead, Statement


@dataclasses.dataclass(frozen=True, slots=True)
class FromGuard:
    """An operand that the guard has found in the step's arguments or state."""

    index: int


@dataclasses.dataclass(frozen=True, slots=True)
class FromStatement:
    """An operand that is the result of an earlier statement."""

    index: int


Operand = FromGuard | FromStatement


class Values(NamedTuple):
    """All that the operands of one replay refer to. Generated code calls the two lists ``f`` and ``r``."""

    found: list[Any]
    results: list[Any]

    def of(self, operand: Operand) -> Any:
        return (self.found if type(operand) is FromGuard else self.results)[operand.index]

    def replacing(self, pairs: Iterable[tuple[Operand, Any]]) -> "Values":
        """Return a copy in which these operands have other values."""
        found, results = list(self.found), list(self.results)
        for operand, value in pairs:
            (found if type(operand) is FromGuard else results)[operand.index] = value
        return Values(found, results)


class Exit(NamedTuple):
    """A replay has left the traced path at this statement."""

    at: int
    error: BaseException | None = None
    """The statement raised this, if it did not just have another outcome."""


class Release(NamedTuple):
    """Asks a replay to exchange these results for copies, if they lie in a graph's memory."""

    indices: Sequence[int]
    then: "Step"
    """This step needs them."""
    records: bool
    """That step adds nodes to autograd's graph, which must come after those of the graphs that have been launched."""


Step = Callable[[list[Any], list[Any]], Exit | Release | None]
"""One piece of a path. It takes the two lists of ``Values``, and returns None if the replay simply goes on."""


class Borrowed(NamedTuple):
    """A tensor that ops point into."""

    operand: Operand
    span: Span
    """The ops hold addresses within this span, where the tensor lay in the trace."""
    is_written: bool
    counted_writes: int
    """So many of torch's own ops write it, which autograd counts."""


class Launch(NamedTuple):
    """The ops that come between two statements."""

    ops: Sequence[Op]
    borrowed: Sequence[Borrowed]

    def ops_for(self, values: Values) -> Sequence[Op]:
        """Return the ops, with their addresses moved to the tensors that this call has."""
        shifts = [(item.span, values.of(item.operand).data_ptr() - item.span[0]) for item in self.borrowed]
        if not any(shift for _, shift in shifts):
            return self.ops

        def move(address: int) -> int:
            return address + next((shift for (start, end), shift in shifts if start <= address < end), 0)

        return [relocated(op, move) for op in self.ops]


class TorchCall(NamedTuple):
    """A statement of a run, with those of its operands that are tensors."""

    statement: Statement
    tensors: Sequence[Operand]
    written: Sequence[Operand]
    cast: Sequence[Operand]


class Ahead(NamedTuple):
    """The host's statements within a run, which are made before a graph does all the rest."""

    make: Callable[[list[Any], list[Any]], Exit | None]
    leaves: Sequence[Operand]
    """They clear the ``grad`` of these, which must be undone if no graph serves after all."""


class RunFacts(NamedTuple):
    """Describes a run of device work: torch's calls, and the ops between them."""

    span: range
    """The run covers these statements."""
    size: int
    """This counts its calls and ops."""
    tensors: Sequence[Operand]
    """It is given these tensors."""
    numbers: Sequence[Operand] = ()
    """It has a graph for each value of these."""
    varying: Sequence[int] = ()
    """The tensors with these numbers vary in size."""
    is_by_shapes: bool = False
    """It varies with the free dimensions of the step's inputs alone."""
    written: Sequence[int] = ()
    calls: Mapping[int, TorchCall] = {}
    """Its statements are listed by their numbers."""
    launches: Sequence[Launch] = ()
    packed: Callable[[list[Any], list[Any]], list[bytes]] | None = None
    """If its ops take variables, this gives their bytes."""
    arrange: Callable[[Sequence[Op]], Sequence[Node]] | None = None
    """This lays out its ops, if it has any, and the calls between them."""
    scratch: Spans = Spans(())
    """The results of torch's ops in its conditional bodies lie here, and are dead when it ends."""
    price: float = 0.0
    """Its calls and ops take the host this long when they are made one by one. See ``prices.py``."""
    dead: Mapping[int, Dead] = {}
    """These results, its own or earlier ones, are not needed after it."""
    is_last: bool = True
    """No other graph is launched while its results are needed."""
    uses_library: bool = True
    differentiates: bool = False
    """It runs a backward pass, which torch may do in a thread of its own."""
    on_host: Sequence[int] = ()
    """The tensors with these numbers are scalars on the CPU. It has a graph for each of their values."""
    patched: Sequence[Operand] = ()
    """These numbers are patched into its graphs."""
    ahead: frozenset[int] = frozenset()
    """These statements of its span are the host's."""
    host_part: Ahead | None = None
