"""A *sealed call* is a statement in which torch runs the user's Python, as in the passes of an ``autograd.Function``.

That Python is traced, so the guard covers what it reads. A replay runs it again, or launches a graph of its work. That
is only right if it changes no older object, and reads nothing that the step has changed, as those writes come last.
"""

import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._cpython.interrupts import Undoing
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._ir.causes import Code, Severity
from graphcap._ir.footprints import Spans
from graphcap._ir.ops import Op, is_checkable
from graphcap._ir.statements import (
    ACCUMULATES,
    BACKWARD_PASSES,
    VJP,
    DynamicSize,
    Effects,
    HostCall,
    Role,
    as_kind,
    autograd_of,
    effects_of,
)
from graphcap._torch import transforms
from graphcap._trace.access import Access
from graphcap._trace.journal import unchanged
from graphcap._trace.observer import current_observer, needs_python
from graphcap._trace.takeover import batching
from graphcap._trace.takeover.closed import are_closed
from graphcap._trace.takeover.planner import How, Planner, Work
from graphcap._trace.takeover.sealed_reads import SealedReads
from graphcap._trace.variables.operands import Operands
from graphcap._warp import blocks, warp_types

Around = Callable[[Work], Any]

_DEEPEST = 8
_DATA = (Kind.VALUE, Kind.TENSOR, Kind.ARRAY)


class Sealed:
    def __init__(self, access: Access, planner: Planner) -> None:
        self._access, self._planner, self._reads = access, planner, SealedReads(access)
        self.contexts: set[type] = set()
        """Sealed calls have made autograd nodes of these classes, whose backward passes can be sealed too."""
        self.closed: set[type] = set()
        """Closed functions have made nodes of these classes, whose backward passes need no trace."""
        self._read_by_closed = frozenset[object]()
        self._functions: dict[type, list[Any]] = {}
        """This has the methods of each ``autograd.Function`` that has been traced."""
        self._refuses_hooks = False
        """The call that is being made has a transform in it that hooks for saved tensors would stop."""
        self.has_pullbacks = False
        self._backward_code: set[types.CodeType] = set()
        self.around_backward: Around | None = None
        """This is set once a backward pass may run compiled code."""
        self._lent: list[tuple[weakref.ref[Any], int]] = []
        """A backward pass may find these operands of sealed calls again on their contexts. Each has its statement."""
        self._is_on_host = False
        """The call that is being made runs code that no graph is known to hold."""

    def forward(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        functions = _torch.training.functions
        if type(callee) is types.FunctionType and args:  # Python has unbound the method
            callee, args = types.MethodType(callee, args[0]), args[1:]
        if (parts := functions.parts_of(callee)) is None:
            return None
        name = parts.owner.__name__ if isinstance(parts.owner, type) else parts.owner._name
        self._access.inputs.root(parts.owner, name)
        for part in (*parts.forward, *parts.backward):
            self._access.attribute(parts.owner, part)
        if isinstance(parts.owner, type) and self._planner.may_add_statements():
            self._functions[parts.owner] = parts.own_methods()
            given, live = [*args, *kwargs.values()], self._planner.variables.live
            sizes = (live[id(item)] for item in given if id(item) in live and kind_of(item) is Kind.TENSOR)
            needs_host = parts.owner in self._planner.hints.unsteady or any(item.varies_with for item in sizes)
            if needs_host and _is_immutable_or_tensors(given) and self._is_closed(parts.owner):
                return self._closed(name, callee, args, kwargs)
        self._backward_code |= parts.code_of(parts.backward)
        return self._work(name, callee, args, kwargs, parts.code_of(parts.forward), keeps=isinstance(parts.owner, type))

    def _is_closed(self, owner: type) -> bool:
        access, start = self._access, len(self._access.log)
        if self._has_written_on_a_tensor() or not are_closed(access, self._functions[owner]):
            return False
        if self._reads.have_met_a_change(read := frozenset(access.log[start:])):
            return False
        self._read_by_closed |= read
        return True

    def _has_written_on_a_tensor(self) -> bool:
        """A closed function can read the attributes of its tensors, which a replay sets last."""
        return any(kind_of(place.owner) is Kind.TENSOR for place in self._access.written.values())

    def check_closed(self) -> None:
        """A backward pass is about to run, in which closed functions read their globals untraced."""
        has_changed = self._read_by_closed and self._reads.have_met_a_change(self._read_by_closed)
        if has_changed or (self.closed and self._has_written_on_a_tensor()):
            needs_python(Code.SEALED_READS, ACCUMULATES)

    def _closed(self, name: str, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Return work that calls a closed function untraced. The sizes of its results may depend on data."""
        planner, script = self._planner, self._planner.script
        assert script is not None
        self.closed.add(callee.__self__._backward_cls)

        def seal(index: int, operands: Operands, work: Work) -> Any:
            result, effects = (
                script.recorder.unheard(work),
                Effects(_storages_of(operands.tensors), (), True, kernels=1),
            )
            autograd = autograd_of(script.statements[index])._replace(records=True, casts=_torch.casts.is_on())
            script.amend(index, effects=effects, autograd=autograd)
            if any(tensor.ndim for tensor in _torch.schemas.tensors_in(result)):
                script.amend(index, varies_with=frozenset({DynamicSize(index)}))
            else:
                script.amend(index, varies_with=frozenset())
            return result

        return planner.operation(
            planner.operation_of(name, callee, args, kwargs),
            How(Role.HOST, retains=True, seal=seal, keeps_objects=True),
        )

    def checkpoint(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        """Its function runs again in the backward pass. The reentrant form starts a pass of its own there."""
        if kwargs.get("use_reentrant") is not False or "context_fn" in kwargs or not args:
            return None
        if not self._planner.kept.add(args[0], self._access.inputs.frame, (*args[1:], *kwargs.values())):
            self._refuse("checkpoint")
            return None
        for value in args:
            self._look_into(value, 0)
        return self._work("checkpoint", operator.call, [function, *args], kwargs, set(), saves_unseen=True, keeps=True)

    def transform(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
        is_inner = self._planner.script is not None and self._planner.script.is_sealed
        if name == "vmap" and self._planner.may_add_statements() and batching.must_be_a_scope(args, self._access.known):
            return None
        self._refuses_hooks = transforms.refuses_hooks(name) or (is_inner and self._refuses_hooks)
        self.has_pullbacks |= name == VJP
        for value in (function, *args):
            self._look_into(value, 0)
        if name == VJP and not is_inner:
            return self._work(name, function, args, kwargs, set())
        return self._work(name, operator.call, [function, *args], kwargs, set())

    def on_host(
        self, name: str, callee: Any, args: Sequence[Any], kwargs: dict[str, Any], around: Around, pins: bool = True
    ) -> Work | None:
        """Return work for a call of compiled code, which ``around`` makes in a trace.

        ``pins`` says that Python in the call may decide by its operands.
        """
        planner, script, values = self._planner, self._planner.script, [*args, *kwargs.values()]
        if script is None:
            return None
        if script.is_sealed:
            return functools.partial(self._on_host, around, functools.partial(callee, *args, **kwargs))
        known = self._access.known  # what is read of an older object is pinned then
        new = [value for value in values if kind_of(value) is not Kind.OBJECT or id(value) not in known]
        for variable in planner.variables.within([*new, *held_by(values, known)] if pins else ()):
            if kind_of(value := variable.value()) is not Kind.TENSOR:
                planner.variables.pin(variable)
            elif variable.varies_with:
                script.require_facts(variable, _torch.tensors.kind_and_shape, value)
                variable.varies_with = frozenset()

        def seal(index: int, operands: Operands, work: Work) -> Any:
            return self._run(set(), index, operands, functools.partial(self._on_host, around, work))

        how = How(Role.HOST, retains=True, seal=seal, takes_objects=True)
        return planner.operation(planner.operation_of(name, callee, args, kwargs), how)

    def _on_host(self, around: Around, work: Work) -> Any:
        self._is_on_host = True
        return around(work)

    def _look_into(self, value: Any, depth: int) -> None:
        """Guard what a transform takes from closures and containers, where no tracer sees it."""
        inputs, kind = self._access.inputs, kind_of(value)
        if kind in CONTAINERS:
            self._access.use(value)
            for item in places.snapshot(value) if depth < _DEEPEST else ():
                self._look_into(item, depth + 1)
        elif kind is Kind.FUNCTION and (name := transforms.name_of(value)) is not None:
            self._refuses_hooks |= transforms.refuses_hooks(name)
            for at, cell in enumerate(value.__closure__ or ()):
                if (ref := inputs.known.get(id(value))) is not None and id(cell) not in inputs.known:
                    inputs.learn(cell, f"{ref.name}.__closure__[{at}]", [ref], ref.label)
                self._access.cell(cell)
                self._look_into(places.get(cell, "cell_contents"), depth + 1)

    def _work(
        self,
        name: str,
        callee: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        callbacks: set[types.CodeType],
        saves_unseen: bool = False,
        keeps: bool = False,
    ) -> Work | None:
        planner, functions = self._planner, _torch.training.functions
        if planner.script is None:
            needs_python(Code.CALLS, name)
            return None
        if planner.script.is_sealed:
            observer = current_observer()
            assert observer is not None
            observer.callbacks |= callbacks
            return functools.partial(callee, *args, **kwargs)
        planner.variables.pin_within([*args, *kwargs.values(), *held_by(args, self._access.known)])
        what = planner.operation_of(name, call := functions.FunctionCall(callee), args, kwargs)
        call.finds_weights = not callbacks

        def seal(index: int, operands: Operands, work: Work) -> Any:
            assert planner.script is not None
            result = self._run(callbacks, index, operands, work)
            autograd = autograd_of(planner.script.statements[index])
            refuses_hooks, self._refuses_hooks = self._refuses_hooks, False
            is_unseen = autograd.records and (saves_unseen or refuses_hooks)
            call.is_hooked = autograd.records and not refuses_hooks
            planner.script.amend(index, autograd=autograd._replace(saves_unseen=is_unseen))
            return result

        how = How(Role.TORCH, retains=True, seal=seal, takes_objects=True, keeps_objects=keeps)
        if (work := planner.operation(what, how)) is None:
            self._refuse(name)
            return None

        def run() -> Any:
            assert planner.script is not None
            is_traced = not planner.script.is_catching_up
            result = work()
            for context in functions.contexts_of(result):
                planner.kept.add_context(context, (*args, *kwargs.values()))
                # What an untraced call has put there may be an older object, of which this trace knows nothing.
                is_known = is_traced or _is_data(list(vars(context).values()))
                self.contexts.add(type(context)) if is_known else self.contexts.discard(type(context))
            return result

        return run

    def _refuse(self, name: str) -> None:
        """Name the cause, as the trace would otherwise blame one of torch's calls inside this one."""
        if self._planner.may_add_statements():
            needs_python(Code.SEALED_TAKES, name, severity=Severity.EAGER)

    def backward(self, index: int, operands: Operands, work: Work) -> Any:
        if self.around_backward is not None:
            work = functools.partial(self._on_host, self.around_backward, work)
        with _torch.loaded().autograd.set_multithreading_enabled(False):  # the tracer sees only this thread
            result = self._run(self._backward_code, index, operands, work)
        self._planner.kept.check()
        return result

    def _run(self, callbacks: set[types.CodeType], index: int, operands: Operands, work: Work) -> Any:
        """Run a torch call that calls back into user code, and refuse a replay if that code changes existing state.

        The code in ``callbacks`` is traced even if it is torch's.
        """
        script, tensors = self._planner.script, _torch.tensors
        assert script is not None
        name, self._is_on_host = script.statements[index].name, False
        met = [(ref(), lender) for ref, lender in self._lent] if name in BACKWARD_PASSES else []
        lent = [(tensor, lender) for tensor, lender in met if tensor is not None]
        versions = {id(tensor): tensors.version(tensor) for tensor in (*operands.tensors, *(item[0] for item in lent))}
        draws = tensors.host_random_state()
        was_open = script.is_open
        result, ops, read, torch_calls = self._trace(name, callbacks, work)
        if was_open and not script.is_open:
            self._leave_closed_functions_untraced()
        older = self._take_older_tensors(index, read, operands)
        in_warp = Spans(span for op in ops or () for span in op.primitive.may_write(op))

        def may_have_written(tensor: Any) -> bool:
            """Autograd counts neither a kernel's writes nor those through ``data``."""
            is_uncounted = "data" in read or in_warp.overlaps(tensors.span_of(tensor))
            return is_uncounted or tensors.version(tensor) != versions[id(tensor)]

        for tensor, lender in lent:  # a graph holds both passes or neither
            if may_have_written(tensor):
                effects = effects_of(script.statements[lender])
                script.amend(lender, effects=effects._replace(written=effects.written | _storages_of([tensor])))
        self._lent += ((weakref.ref(tensor), index) for tensor in operands.tensors)
        written = [tensor for tensor in operands.tensors if self._is_on_host or may_have_written(tensor)]
        written += older  # how they stood before is not known
        arrays = (ref.value for ref in self._access.known.values() if ref.kind is Kind.ARRAY)
        spans = (blocks.span_of(part) for array in arrays for part in (array, array.grad) if part is not None)
        in_arrays = [*filter(in_warp.overlaps, spans)] if ops else []
        kernels = 0 if name == ACCUMULATES else max(torch_calls.total() + len(ops or ()), 1)
        effects = Effects(_storages_of(written), in_arrays, True, is_sealed=True, kernels=kernels)
        records, casts = _torch.training.functions.is_recorded(result), _torch.casts.is_on()
        autograd = autograd_of(script.statements[index])._replace(records=records, casts=casts)
        script.amend(index, effects=effects, autograd=autograd)
        used = [*operands.tensors, *older, *_torch.schemas.tensors_in(result)]
        if (
            self._is_on_host
            or draws != tensors.host_random_state()
            or not _fits_a_graph(operands, torch_calls, ops, used)
        ):
            script.statements[index] = as_kind(HostCall, script.statements[index])
        return result

    def _leave_closed_functions_untraced(self) -> None:
        """Some Python in a sealed call needs the host. If a closed function's does, the next trace can allow that."""
        planner = self._planner
        closed = (owner for owner, methods in self._functions.items() if are_closed(self._access, methods))
        planner.next_hints = planner.next_hints._replace(unsteady=planner.next_hints.unsteady.union(closed))

    def _trace(
        self, name: str, callbacks: set[types.CodeType], work: Work
    ) -> tuple[Any, list[Op] | None, frozenset[object], collections.Counter[str]]:
        """Return the call's result, its ops, what its Python has read, and the names of its calls of torch."""
        access, script, observer = self._access, self._planner.script, current_observer()
        assert script is not None
        assert observer is not None
        written_before, reads, progress = set(access.written), len(access.log), (access.edits, len(script.statements))
        with (
            script.sealing(),
            observer.observing_callbacks(callbacks) as torch_calls,
            Undoing(lambda: setattr(access, "overwritten", None)),
        ):
            overwritten = access.overwritten = {}
            result, ops = script.recorder.sealed(work)
        read = frozenset(access.log[reads:])
        self._reads.originals |= {at: old for at, (_, old) in overwritten.items() if at not in written_before}
        has_changed = any(not unchanged(old, places.get(at.holder, at.key)) for at, old in overwritten.values())
        if has_changed or progress != (access.edits, len(script.statements)):
            needs_python(Code.SEALED_CHANGES, name)
        elif self._reads.have_met_a_change(read):
            needs_python(Code.SEALED_READS, name)
        return result, ops, read, torch_calls

    def _take_older_tensors(self, index: int, read: frozenset[object], operands: Operands) -> list[Any]:
        """Make operands of the tensors that the call's Python has found by itself, and return them."""
        script, older = self._planner.script, list(self._reads.tensors_among(read))
        assert script is not None
        self._is_on_host |= any(ref.label in self._access.inputs.moving for ref in older)
        for ref in () if self._is_on_host else older:  # no buffer can stand in for them
            self._access.inputs.require_address(ref)
        script.refs.update((ref.name, ref) for ref in older)
        script.amend(index, inputs=script.statements[index].inputs | {ref.name for ref in older})
        operands.refs += older
        return [ref.value for ref in older]


def held_by(values: Iterable[Any], known: Container[int], depth: int = 0) -> Iterator[Any]:
    """Yield what the new functions among these values hold in their cells and defaults."""
    for function in (value for value in values if type(value) is types.FunctionType and id(value) not in known):
        cells = (cell for cell in function.__closure__ or () if id(cell) not in known)
        held = [*(places.get(cell, "cell_contents") for cell in cells), *(function.__defaults__ or ())]
        yield from (*held, *(held_by(held, known, depth + 1) if depth < _DEEPEST else ()))


def _storages_of(tensors: Iterable[Any]) -> frozenset[int]:
    return frozenset(_torch.tensors.storage_span(tensor)[0] for tensor in tensors)


def _fits_a_graph(
    operands: Operands, torch_calls: Iterable[str], ops: Sequence[Op] | None, used: Sequence[Any]
) -> bool:
    has_arrays = operands.spans or any(kind_of(variable.value()) is Kind.ARRAY for variable in operands.variables)
    if ops is None or has_arrays or operands.has_numpy or not all(map(_torch.schemas.may_be_captured, torch_calls)):
        return False
    return all(op.primitive.in_body and is_checkable(op) for op in ops) and all(map(_torch.capturer.is_on_device, used))


def _is_immutable_or_tensors(values: Iterable[Any]) -> bool:
    """Untraced Python could change anything else unseen."""
    return all(
        kind_of(value) in (Kind.VALUE, Kind.TENSOR) or (type(value) is tuple and _is_immutable_or_tensors(value))
        for value in values
    )


def _is_data(values: Iterable[Any]) -> bool:
    return all(
        kind_of(value) in _DATA
        or isinstance(value, wp.Tape | warp_types.STRUCT_VALUE)
        or (type(value) in (list, tuple) and _is_data(value))
        for value in values
    )
