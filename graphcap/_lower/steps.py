"""Turns the parts that ``cut`` has made into the steps of a path."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._guards.kinds import Kind
from graphcap._ir.footprints import Spans
from graphcap._ir.ledger import Ledger
from graphcap._ir.ops import Op, flatten, has_torch, serial
from graphcap._ir.runs import (
    Ahead,
    Borrowed,
    FromGuard,
    FromStatement,
    Launch,
    Operand,
    Release,
    RunFacts,
    Step,
    TorchCall,
    Values,
)
from graphcap._ir.statements import (
    BACKWARD_PASSES,
    CLEARS_GRAD,
    OF_SHAPES,
    Branch,
    DeviceCall,
    HostCall,
    Join,
    Settled,
    Statement,
    autograd_of,
    effects_of,
)
from graphcap._lower import layout, pricing
from graphcap._lower.codegen import Codegen, compile_one
from graphcap._lower.cut import OnHost
from graphcap._lower.graph import Program
from graphcap._lower.liveness import Drops
from graphcap._lower.runs import Ops, Run
from graphcap._trace.record.issuing import IssuingRecorder
from graphcap._warp.ops.basic import issue_with

_USES_BEFORE_A_PROGRAM = 8


class PathStep(NamedTuple):
    run: Step
    start: int
    """This is its first statement or, for ops, the one that follows them."""
    graphs: Any = None
    """This is the ``Program`` or the ``Segment`` that it runs, if any."""


class Target(NamedTuple):
    """Where and how the steps' device work is to run."""

    streams: Program
    """This program has no ops, but knows the device and the streams of the traced call."""
    program_of: Callable[[Sequence[Op]], Program]
    schedules: bool
    scratch: Spans
    ledger: Ledger


class _Launcher:
    """Launches the ops of a run that no graph is serving. If that lasts, they get a graph of their own."""

    def __init__(self, launch: Launch, pack: Any, program_of: Callable[[Sequence[Op]], Program]) -> None:
        self._launch, self._pack, self._uses = launch, pack, 0
        is_fixed = not launch.borrowed and not has_torch(launch.ops)
        self._program = functools.cache(functools.partial(program_of, launch.ops)) if is_fixed else None

    def __call__(self, found: list[Any], results: list[Any], watcher: Any = None) -> None:
        values, self._uses = Values(found, results), self._uses + (watcher is None)
        packed = self._pack and self._pack(found, results)
        if watcher is not None:
            watcher.take_ops(self._launch.ops_for(values))
        elif self._program is not None and self._uses > _USES_BEFORE_A_PROGRAM:
            self._program().bind(packed or [])
            self._program().launch()
        else:
            issue_with(self._launch.ops_for(values), packed)
        for item in self._launch.borrowed:
            if item.counted_writes:
                _torch.tensors.count_writes([values.of(item.operand)] * item.counted_writes)


class StepMaker:
    def __init__(self, codegen: Codegen, statements: Sequence[Statement], drops: Drops, target: Target) -> None:
        self._codegen, self._statements, self._drops, self._target = codegen, statements, drops, target
        self.prices = pricing.of_calls(statements)
        later = (at for at, item in enumerate(statements) if type(item) in (Branch, Join, DeviceCall))
        self._last_test = max(later, default=0)
        """No graph of torch's calls can be launched after this statement."""
        makes_tensors = any(isinstance(item, HostCall) and item.name == "to_torch" for item in statements)
        self._aliasing = ("to_torch", "from_torch") if makes_tensors else ()
        """These calls may lead to a tensor over a result's memory that has a storage of its own, and so no copy."""

    def steps_for(self, part: Run | OnHost | Ops) -> Iterator[PathStep]:
        match part:
            case Run():
                yield self._segment_step(self._segment(part), part)
                yield from [PathStep(self._behind(part), part.numbers[-1])] if part.behind else []
            case OnHost(span) if any(type(self._statements[at]) is not Settled or at in self._drops for at in span):
                yield PathStep(self._on_host(span), span.start)
            case Ops(before, ops) if self._launch(part).borrowed:
                # A graph of the user's may know a tensor by its own address, so it must not meet a buffer.
                for _, group in itertools.groupby(ops, lambda op: op.primitive.in_graph):
                    yield self._ops_step(Ops(before, list(group)))
            case Ops():
                yield self._ops_step(part)

    def _ops_step(self, part: Ops) -> PathStep:
        launch, target = self._launch(part), self._target
        if has_torch(part.ops):  # no self-check could undo them, so they get no graph
            return PathStep(target.streams.joined(self._launcher(launch)), part.before)
        if not launch.borrowed:
            program = target.program_of(part.ops)
            return PathStep(self._codegen.program_step(program), part.before, program)
        run = Run([part], frozenset(), len(part.ops))
        segment = _torch.segments.OpsSegment(self._function(run), self._facts(run), target.ledger, target.program_of)
        return self._segment_step(segment, run)

    def _segment_step(self, segment: Any, run: Run) -> PathStep:
        streams = self._target.streams
        step = streams.joined(segment) if run.has_ops and not streams.has_one_stream else segment
        return PathStep(step, segment.facts.span.start, segment)

    def _launch(self, part: Ops) -> Launch:
        """Find the tensors that some ops point into."""
        loans = self._statements[part.before].progress.loans if part.before < len(self._statements) else ()
        if not loans:
            return Launch(part.ops, ())
        flat, borrowed = list(flatten(part.ops)), []
        unknown = [(address, address + 1) for op in flat for address in op.primitive.addresses(op)]
        used = Spans([*unknown, *(span for op in flat for span in op.primitive.spans(op))])
        written = Spans([*unknown, *(span for op in flat for span in op.primitive.may_write(op))])
        counted = [span for op in flat if op.primitive.is_torch for span in op.primitive.may_write(op)]
        for source, span in (loan for loan in loans if used.overlaps(loan.span)):
            operand = FromStatement(source) if isinstance(source, int) else FromGuard(self._codegen.found[source][0])
            count = sum(span[0] <= start < span[1] for start, _ in counted)
            counted = [other for other in counted if not span[0] <= other[0] < span[1]]
            borrowed.append(Borrowed(operand, span, written.overlaps(span), count))
        return Launch(part.ops, borrowed)

    def _launcher(self, launch: Launch) -> _Launcher:
        return _Launcher(launch, self._codegen.packer(launch.ops), self._target.program_of)

    def _function(self, run: Run) -> Any:
        items = (at if isinstance(at, int) else self._launcher(self._launch(at)) for at in run.items)
        clearing = [functools.partial(_clear, run.behind)] if run.behind else []
        return self._codegen.function([*clearing, *items], self._drops, run.ahead | run.behind, run.checks)

    def _behind(self, run: Run) -> Step:
        """Return the step that reads the numbers which a graph has left unread."""
        indices = [index for index in sorted(run.behind) if type(self._statements[index]) is HostCall]
        read = self._codegen.function(indices, {})
        return lambda found, results: read(found, results) if results[indices[0]] is None else None

    def _ahead_of(self, run: Run) -> Ahead | None:
        if not run.ahead:
            return None
        clearing = (self._statements[at] for at in run.ahead if self._statements[at].name == CLEARS_GRAD)
        leaves = [operand for statement in clearing for operand in self._operands(statement)]
        return Ahead(self._codegen.function(sorted(run.ahead), {}), leaves)

    def _on_host(self, span: range) -> Step:
        function, indices = self._codegen.function(span, self._drops), self._released_for(span)
        statements = (self._statements[index] for index in span)
        records = any(autograd_of(item).records or item.name in BACKWARD_PASSES for item in statements)
        release = Release(indices, function, records)
        if self._piles_up_history(span):  # handed over first, they do not count as a break in the next forward pass
            return lambda found, results: Release((), lambda *_: release, True)
        return (lambda found, results: release) if indices or records else function

    def _piles_up_history(self, span: range) -> bool:
        """Tell whether a host call keeps a result that has autograd nodes."""
        calls = (self._statements[index] for index in span)
        kept = (at for call in calls if isinstance(call, HostCall) and call.keeps_operands for at in call.reads)
        return any(autograd_of(self._statements[at]).records for at in kept)

    def _released_for(self, span: range) -> list[int]:
        """Autograd and other streams may read operands after a graph's next launch, so get none of its memory."""
        statements = self._statements
        reads = {at for index in span if self._keeps_operands(statements[index]) for at in statements[index].reads}
        for index in reversed(span):  # through the views that the run makes
            if index in reads:
                reads |= statements[index].reads
        storages = {statements[at].result.storage for at in reads if at < span.start} - {None}
        return sorted(at for storage in storages for at in self._by_storage[storage] if at < span.start)

    @functools.cached_property
    def _by_storage(self) -> dict[int | None, list[int]]:
        found: dict[int | None, list[int]] = {}
        for index, statement in enumerate(self._statements):
            found.setdefault(statement.result.storage, []).append(index)
        return found

    def _keeps_operands(self, statement: Statement) -> bool:
        if isinstance(statement, HostCall) and (statement.is_on_side_stream or statement.name in self._aliasing):
            return True
        if statement.name == "numpy":  # where the device's memory is the host's, the array is a view of it
            return any(type(self._statements[at]) is DeviceCall for at in statement.reads)
        return autograd_of(statement).retains or (isinstance(statement, HostCall) and statement.keeps_operands)

    def _segment(self, run: Run) -> Any:
        function, facts, ledger = self._function(run), self._facts(run), self._target.ledger
        if not run.retains:
            return _torch.segments.Segment(function, facts, ledger)
        inside = {index: call.statement for index, call in facts.calls.items()}
        is_sealed = any(effects_of(statement).is_sealed for statement in inside.values())
        issuing = functools.partial(IssuingRecorder, self._target.streams.device) if is_sealed else None
        sources = {at: self._codegen.lines([at], {}) for at, item in inside.items() if autograd_of(item).records}
        alone = functools.cache(functools.partial(compile_one, self._codegen.scope, sources))
        return _torch.training.segments.AutogradSegment(
            function, facts, ledger, self._released_for(facts.span), alone, issuing
        )

    def _operands(self, statement: Statement) -> dict[Operand, int | None]:
        """Return a statement's operands, and for each tensor the address that its memory had in the trace."""
        inputs = (self._codegen.found[name] for name in sorted(statement.inputs))
        of_guard = (FromGuard(at) for at, ref in inputs if ref.kind is Kind.TENSOR or ref.varies)  # the rest is settled
        operands: list[Operand] = [*map(FromStatement, sorted(statement.reads)), *of_guard]
        return {operand: self._storage_of(operand) for operand in operands}

    def _storage_of(self, operand: Operand) -> int | None:
        if isinstance(operand, FromStatement):
            return self._statements[operand.index].result.storage
        ref = self._codegen.wanted[operand.index]
        return _torch.tensors.storage_span(ref.value)[0] if ref.kind is Kind.TENSOR else None

    def _varies_in_size(self, tensor: Operand) -> bool:
        if isinstance(tensor, FromStatement):
            return bool(self._statements[tensor.index].result.varies_with)
        return bool(self._codegen.wanted[tensor.index].free_dims)

    def _facts(self, run: Run) -> RunFacts:
        numbers = run.numbers
        start = numbers[0] if numbers else next(item.before for item in run.items if isinstance(item, Ops))
        older: dict[Operand, int | None] = {}
        of_older, written, calls, launches = set[Operand](), set[int | None](), {}, []
        fixed = set[Operand]()  # the graphs cannot be patched for these
        for item in run.items:
            writes: set[int | None]
            if isinstance(item, Ops):
                launches.append(launch := self._launch(item))
                operands = {loan.operand: self._storage_of(loan.operand) for loan in launch.borrowed}
                writes = {operands[loan.operand] for loan in launch.borrowed if loan.is_written}
            elif (
                type(statement := self._statements[item]) in (Settled, Join) or item in run.ahead or item in run.behind
            ):
                continue
            else:
                operands, writes = self._operands(statement), set(effects_of(statement).written)
                calls[item] = _torch_call(statement, operands)
                fixed.update(() if isinstance(statement, DeviceCall) and statement.is_patchable else operands)
            for key, at in operands.items():
                if isinstance(key, FromGuard) or key.index < start or key.index in run.ahead:
                    older[key] = at
            # The address of a tensor that has died may come back in the run, so it is followed through its views.
            storages = {at for key, at in operands.items() if at is not None and (key in older or key in of_older)}
            written |= storages & writes
            if isinstance(item, int) and self._statements[item].result.storage in storages:
                of_older.add(FromStatement(item))
        given = [operand for operand, storage in older.items() if storage is not None]
        late = {at: self._statements[item.index].result for at, item in enumerate(given) if type(item) is FromStatement}
        return RunFacts(
            range(start, numbers[-1] + 1 if numbers else start),
            run.size,
            given,
            numbers=[operand for operand, storage in older.items() if storage is None and operand in fixed],
            patched=[operand for operand, storage in older.items() if storage is None and operand not in fixed],
            ahead=run.ahead,
            host_part=self._ahead_of(run),
            varying=[at for at, item in enumerate(given) if self._varies_in_size(item)],
            is_by_shapes=run.varies_with == OF_SHAPES,
            on_host=[at for at, result in late.items() if result.is_a_constant],
            written=[at for at, operand in enumerate(given) if older[operand] in written],
            calls=calls,
            launches=launches,
            packed=self._codegen.packer([op for launch in launches for op in launch.ops]),
            arrange=(layout.best_guess if self._target.schedules else serial) if launches else None,
            scratch=self._target.scratch,
            price=sum(self.prices[at] for at in numbers if at not in run.ahead and at not in run.behind)
            + sum(pricing.of_ops(each.ops) for each in launches),
            is_last=(numbers[-1] if numbers else start) >= self._last_test,
            dead={dead: mark for index in numbers for dead, mark in self._drops.get(index, {}).items()},
            uses_library=run.retains or any(effects_of(call.statement).uses_library for call in calls.values()),
            differentiates=any(call.statement.name in BACKWARD_PASSES for call in calls.values()),
        )


def _clear(indices: Iterable[int], _: list[Any], results: list[Any], __: object) -> None:
    """A path that the replay has left may have put results of its own at these places."""
    for index in indices:
        results[index] = None


def _torch_call(statement: Statement, operands: dict[Operand, int | None]) -> TorchCall:
    return TorchCall(
        statement,
        [operand for operand, storage in operands.items() if storage is not None],
        [operand for operand, storage in operands.items() if storage in effects_of(statement).written],
        [operand for operand, storage in operands.items() if storage in autograd_of(statement).cast],
    )
