"""Makes the calls of a trace that are statements, or answers them from the log of a replay."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._context.caller import site
from graphcap._cpython import warning_hook
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.footprints import Span
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import (
    Autograd,
    CallStatement,
    DynamicValue,
    HostCall,
    Result,
    Role,
    Settled,
    Statement,
    as_kind,
    autograd_of,
    effects_of,
)
from graphcap._trace.variables import views
from graphcap._trace.variables.guesses import Guesses
from graphcap._trace.variables.log import Log
from graphcap._trace.variables.operands import Operands
from graphcap._trace.variables.statements import RecorderInterface
from graphcap._trace.variables.variables import Variable, Variables

_ONLY_LOOK = ("numpy", "getitem", "T")

Seal = Callable[[int, Operands, Callable[[], Any]], Any]
"""Makes a call that runs the user's Python, and amends the statement with this number."""


class Planned(NamedTuple):
    """This call is about to become a statement. See ``How`` in ``takeover/planner.py`` for the flags."""

    role: Role
    name: str
    source: str
    operands: Operands
    waits: bool = False
    is_torch: bool = False
    reads_back: Code | None = None
    layouts: Sequence[tuple[Any, ...]] = ()
    """Its tensors have these layouts before it runs."""
    retains: bool = False
    only_looks: bool = False
    seal: Seal | None = None
    records: bool = False
    is_optional: bool = False
    """Were it no statement, it would have no effect, or be recorded as ops."""
    only_asks: bool = False
    is_on_side_stream: bool = False
    may_come_early: bool = False
    guesses_size: bool = False
    """If it makes a tensor of NumPy's data, that is taken to have the same size in each call."""
    batch_dims: list[Any] | None = None
    """Inside ``vmap``, the call's work fills this list, and a rerun fills it from the log."""


class Script(Guesses):
    def __init__(self, inputs: Inputs, variables: Variables, recorder: RecorderInterface, log: Log | None) -> None:
        super().__init__(inputs, variables, recorder, log)
        self.spans: list[Span] = []
        """The calls are given Warp arrays of the step's own that lie in this memory."""
        self.writes_host_memory = self.uses_numpy = False
        self.older_graph: str | None = None
        """This is the label of an input whose own autograd graph the step has built upon."""
        self.reshapes: Cause | None = None
        """A call has reshaped a result in place, so a rerun would find the later shape in the log."""
        self._has_graph: dict[Ref, bool] = {}
        self._saved: dict[Variable, None] = {}
        """Autograd may hold these results, and then their objects do not die when the step drops them."""
        variables.pin_late, inputs.on_object, inputs.free_dims_of = self.pin, self.meet, self.free_dims_of

    def run(self, call: Planned, work: Callable[[], Any]) -> Any:
        """Make the call, or answer it from the log."""
        heard = warning_hook.current.heard or []
        earlier, result = len(heard), self._run(call, work)
        del (warning_hook.current.heard or [])[earlier:]  # a replay gives a statement's warnings itself
        return result

    def _run(self, call: Planned, work: Callable[[], Any]) -> Any:
        if not self._lines_up(call.name, call.waits, call.is_optional):
            return work()
        index = self._list(call)
        result = self._make(index, call, work) if self._log is None else self._repeat_call(index, call, work)
        if call.batch_dims:
            self.amend_result(index, batch_dims=tuple(call.batch_dims))
        self._guess(index, call.operands, result)
        self._note_use(self.statements[index], call, result)
        return result if type(self.statements[index]) is Settled else self._variable_for(index, call, result)

    def _list(self, call: Planned) -> int:
        """Add the statement that a call is expected to be."""
        operands = call.operands
        if call.waits:
            self._run_pending()
        self._ask_for_graphs(operands)
        self._drop_what_only_autograd_holds()
        index = self._append(call.role.value, call.name, call.source, operands.variables, operands.refs)
        if call.retains:
            self.gradients.clear()
        if call.role is not Role.COMPUTE and (call.retains or call.records):
            self.amend(index, autograd=Autograd(call.retains, call.records))
        if call.role is Role.HOST:
            self.amend(index, is_on_side_stream=call.is_on_side_stream, only_asks=call.only_asks)
            if call.may_come_early:
                self.amend(index, may_come_early=True)
        self.spans += operands.spans
        self.uses_numpy |= operands.has_numpy and call.name != "getitem"
        if (error := self._arrives(index)) is not None:
            self.recorder.refuse(Code.RAISES, type(error).__name__, severity=Severity.EAGER)
            raise error
        return index

    def _drop_what_only_autograd_holds(self) -> None:
        for variable in [each for each in self._saved if _torch.autograd.is_out_of_reach(each.value)]:
            del self._saved[variable]
            if variable.on_death is not None and variable.value() is not None:
                self._variables.forget(variable)
                self._variables.died[variable] = None

    def _make(self, index: int, call: Planned, work: Callable[[], Any]) -> Any:
        """Make the call, and complete its statement with what that has shown."""
        recorder, operands, began = self.recorder, call.operands, perf_counter()
        try:
            if call.seal is not None:
                result, heard = call.seal(index, operands, work), None
                self._ask_for_graphs(operands)  # its Python may have found more
            elif call.retains:
                result, heard = recorder.unheard(work), None
            else:
                result, heard = recorder.perform(work, call.is_torch)
        except Exception as failure:
            recorder.refuse(Code.RAISES, type(failure).__name__)
            raise
        seconds, reads_back, varies_with = perf_counter() - began, call.reads_back, self.statements[index].varies_with
        is_dynamic = (call.role is Role.HOST or bool(operands.refs)) and not (call.retains or call.only_looks)
        self.amend(index, result=Result(varies_with | {DynamicValue(index)} if is_dynamic else varies_with))
        if heard is not None:
            with _torch.tensors.subclasses_disabled():
                self._note_reshapes(index, call)
                self._refuse_resizing(index, operands, heard.resizable)
                late = (item for item in operands.variables if item.ref is None)
                constants = {id(item.value()) for item in late if self.statements[item.index].result.is_a_constant}
                self.statements[index] = heard.conclude(self.statements[index], index, call, result, constants)
            reads_back = Code.TORCH_READS_BACK if heard.waits else reads_back
        if type(statement := self.statements[index]) is HostCall and (reads_back or not _is_torch_for_the_cpu(call)):
            cause = Cause(reads_back or Code.HOST_CALL, (call.name,), statement.site.line)
            if not statement.may_come_early:  # which takes no time worth telling
                self.amend(index, remark=Remark(cause, site(), True, 1, seconds), reads_back=reads_back is not None)
            recorder.splits += [cause] if reads_back else []
        return result

    def _note_reshapes(self, index: int, call: Planned) -> None:
        """Refuse a call that has changed a tensor's layout in place, unless one run has both made and changed that."""
        for tensor, layout in zip(call.operands.tensors, call.layouts, strict=True):
            if self.loans and self.loans.has_moved(tensor):
                self.recorder.refuse(Code.SHARES_INPUT, call.name)
            if layout == _torch.tensors.extent(tensor):
                continue
            variable = self._variables.live.get(id(tensor))
            since = [] if variable is None else self.statements[variable.index : index + 1]
            is_one_run = bool(since) and since[0].progress.ops == since[-1].progress.ops
            is_plain = not any(item.varies_with or autograd_of(item).retains for item in since)
            if is_one_run and is_plain and since[0].result.storage == _storage_of(tensor):
                self.reshapes = Cause(Code.TORCH_RESHAPES, (call.name,), since[-1].site.line)
            else:
                self.recorder.refuse(Code.TORCH_RESHAPES, call.name)

    def _repeat_call(self, index: int, call: Planned, work: Callable[[], Any]) -> Any:
        """Answer a call from the log. Its statement is what the replay's trace has found it to be."""
        assert self._log is not None
        old, fields = self._log.entry.statements[index], dict[str, Any]()
        if isinstance(old, CallStatement):
            fields = {"effects": old.effects, "autograd": old.autograd}
        if isinstance(old, HostCall):
            fields |= {"fixes_layout": old.fixes_layout, "reads_back": call.reads_back is not None}
        outcome = Result(old.result.varies_with, is_a_constant=old.result.is_a_constant, free_dims=old.result.free_dims)
        self.statements[index] = as_kind(type(old), self.statements[index], result=outcome, **fields)
        self.recorder.splits += [Cause(call.reads_back, (call.name,), old.site.line)] if call.reads_back else []
        result = self._answer(index, call, work)
        if call.batch_dims is not None:
            call.batch_dims[:] = old.result.batch_dims
        return result

    def _note_use(self, statement: Statement, call: Planned, result: object) -> None:
        """Note what the call means for the host's memory and for a later backward pass."""
        operands, written = call.operands, effects_of(statement).written
        pairs = zip(operands.tensors, call.layouts, strict=True)
        on_host = (tensor for tensor, layout in pairs if layout[-1].type == "cpu")
        self.writes_host_memory |= any(call.retains or _storage_of(tensor) in written for tensor in on_host)
        self.writes_host_memory |= operands.has_numpy and call.name != "getitem"
        self.writes_host_memory |= operands.has_arrays and call.name not in _ONLY_LOOK
        if call.name == "next" and _torch.usable() and _torch.training.functions.is_recorded(result):
            self.older_graph = "what an iterator gives"
        if autograd_of(statement).retains:
            late = (item for item in operands.variables if item.ref is None and kind_of(item.value()) is Kind.TENSOR)
            # A rerun learns from a sealed call's own result which Python its backward pass runs.
            plain = (item for item in late if not effects_of(self.statements[item.index]).is_sealed)
            self._saved.update((item, None) for item in plain if _torch.autograd.has_graph(item.value()))
            self.older_graph = next((ref.label for ref in operands.refs if self._has_graph.get(ref)), self.older_graph)

    def _variable_for(self, index: int, call: Planned, result: Any) -> Any:
        """Return what the step gets for a call's result."""
        statement, operands = self.statements[index], call.operands
        variable = Variable(f"the result of {call.name}", statement.result.varies_with, index=index)
        if self._works_in_place(call, index, result):
            # A graph keeps its results, and the addresses of tensors that it kept could never come back.
            self.amend(index, source=f"({statement.source}, None)[1]", result=statement.result._replace(is_older=True))
            self._note_moving(variable, operands)
            return operands.sequences[0]
        is_settled, result = self._adopt_guess(variable, result)
        if is_settled:
            return result
        is_certain = call.is_torch and (result is None or kind_of(result) is Kind.TENSOR)
        if type(result) is list:
            self._note_list(call, variable, result)
        is_free = isinstance(statement, HostCall) and not statement.fixes_layout
        is_guessed = is_free or call.retains or (bool(statement.varies_with) and not variable.varies_with)
        is_guessed &= statement.result.free_dims != frozenset()  # which has been tested
        late = (self.statements[item.index] for item in operands.variables if item.ref is None)
        is_of_temporaries = operands.spans or any(item.result.views_temporary for item in late)
        result = (self._adopt_view if is_of_temporaries else self.adopt)(variable, result, is_certain, is_guessed)
        self._note_moving(variable, operands)
        return result

    def _works_in_place(self, call: Planned, index: int, result: object) -> bool:
        """Tell whether a call gives back its list of tensors, as ``_foreach_add_`` does.

        That stays the step's own. It can be no variable, as a replay makes the call with a copy.
        """
        if self._log is not None:
            return result is None and self._log.entry.statements[index].result.is_older
        return call.is_torch and any(result is first for first in call.operands.sequences[:1])

    def _ask_for_graphs(self, operands: Operands) -> None:
        """Guard whether each input that needs a gradient brings an autograd graph, or hooks on its node, with it."""
        for ref in operands.refs:
            if ref.kind is Kind.TENSOR and ref not in self._has_graph and _torch.loaded().is_grad_enabled():
                has_graph = self._has_graph[ref] = _torch.autograd.has_history(ref.value)
                if _torch.tensors.needs_grad(ref.value):
                    source = f"{self._inputs.scope.constant(_torch.autograd.has_history)}({ref.name})"
                    self._inputs.learn(
                        has_graph, source, [ref], f"whether {ref.label} has a grad_fn or a hooked node"
                    ).is_volatile = True

    def _note_list(self, call: Planned, variable: Variable, result: object) -> None:
        held = (operand.value() for operand in call.operands.variables)
        is_given = any(result is given for given in call.operands.sequences) and id(result) not in self._variables.live
        if is_given or call.operands.has_inner_lists:  # it may be one of those, of which a replay has only copies
            self.recorder.refuse(Code.USES_RESULT, variable.label)
        elif call.name in ("tolist", "list") or (
            call.role is Role.COMPUTE and not any(type(items) is list and list in map(type, items) for items in held)
        ):
            variable.is_own = True

    def _answer(self, index: int, call: Planned, work: Callable[[], Any]) -> Any:
        """Return a call's result from the log. A view is moved or made again, as a rerun has its own temporaries."""
        assert self._log is not None
        old, result = self._log.entry.statements[index], self._result_from(self._log, index)
        is_view = bool(old.progress.temporaries) and views.looks_into(old.progress.temporaries, result)
        if is_view and not call.operands.spans and views.can_move(result):
            return views.moved(result, old.progress.temporaries, self._temporaries, work)
        is_made_again = type(old) is Settled or (is_view and not old.result.is_older)
        if call.name in ("acquire", "release") and self._log.is_interrupted:
            self._log.locks.update(ref.value for ref in call.operands.refs)
            is_made_again = True
        return self.recorder.perform(work, False)[0] if is_made_again else result

    def _note_moving(self, result: Variable, operands: Operands) -> None:
        """A copy can stand in for a view such as ``storage[t]``, except where it is written."""
        statement = self.statements[result.index]
        varies_with, own = statement.varies_with, statement.result.storage
        for operand in (operand for operand in operands.variables if operand.moves_with):
            storage = self.statements[operand.index].result.storage
            if storage in effects_of(statement).written:
                varies_with |= operand.moves_with
            elif storage is not None and storage == own:
                result.moves_with = operand.moves_with
        if varies_with and own in map(_storage_of, operands.tensors):
            result.moves_with = varies_with
        if varies_with != statement.varies_with:
            self.amend(result.index, varies_with=varies_with)

    def results(self) -> list[Any]:
        """Return the results that a replay would hold now, as far as they are still alive."""
        results: list[Any] = [None] * len(self.statements)
        for variable in list(self._variables.live.values()):
            if variable.ref is None:
                results[variable.index] = variable.value()
        return results


def _is_torch_for_the_cpu(call: Planned) -> bool:
    """No graph holds such a call, whatever the user writes."""
    return (call.is_torch or call.retains or call.only_looks) and not _torch.capturer.makes_graphs()


def _storage_of(tensor: Any) -> int | None:
    return int(_torch.tensors.storage_span(tensor)[0])
