"""Makes the calls of a trace that are statements, or answers them from the log of a replay."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._context.caller import site
from graphcap._cpython import warning_hook
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import Ref
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.footprints import Span
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import Role, Roots, Statement
from graphcap._trace.variables import views
from graphcap._trace.variables.adoption import Adoption
from graphcap._trace.variables.log import Log
from graphcap._trace.variables.operands import Operands
from graphcap._trace.variables.statements import Stagehand
from graphcap._trace.variables.variables import Variable, Variables

_ONLY_LOOK = ("numpy", "getitem", "T")

Seal = Callable[[Statement, Operands, Callable[[], Any]], Any]
"""Makes a call that runs the user's Python, and fills in its statement."""


class Planned(NamedTuple):
    """A call that is about to become a statement."""

    role: Role
    name: str
    source: str
    operands: Operands
    waits: bool = False
    """It may need the work that is pending."""
    is_torch: bool = False
    reads_back: Code | None = None
    layouts: Sequence[tuple[Any, ...]] = ()
    """Those of its tensors, before it runs."""
    retains: bool = False
    only_looks: bool = False
    seal: Seal | None = None
    sets_flags: bool = False
    is_optional: bool = False
    """Were it no statement, it would have no effect, or be recorded as ops."""
    only_asks: bool = False
    is_on_side_stream: bool = False


class Script(Adoption):
    def __init__(self, inputs: Inputs, variables: Variables, stagehand: Stagehand, log: Log | None) -> None:
        super().__init__(inputs, variables, stagehand, log)
        self.spans: list[Span] = []
        """The memory of the step's own Warp arrays that the calls are given."""
        self.writes_host_memory = self.uses_numpy = False
        self.older_graph: str | None = None
        """The path of an input whose own autograd graph the step has built upon."""
        self._has_graph: dict[Ref, bool] = {}
        self._moving: dict[Variable, Roots] = {}
        variables.pin_late, inputs.on_object = self.pin, self.meet

    def run(self, call: Planned, work: Callable[[], Any]) -> Any:
        """Make the call, or answer it from the log."""
        heard = warning_hook.current.heard or []
        earlier, result = len(heard), self._run(call, work)
        del (warning_hook.current.heard or [])[earlier:]  # a replay gives a statement's warnings itself
        return result

    def _run(self, call: Planned, work: Callable[[], Any]) -> Any:
        stagehand, operands = self.stagehand, call.operands
        if not self._lines_up(call.name, call.waits, call.is_optional):
            return work()
        if call.waits:
            self._run_pending()
        self._ask_for_graphs(operands)
        index = self._append(call.role, call.name, call.source, operands.variables, operands.refs)
        statement = self.statements[index]
        statement.retains, statement.records = call.retains, call.sets_flags
        statement.is_on_side_stream, statement.only_asks = call.is_on_side_stream, call.only_asks
        if call.retains:
            self.gradients.clear()
        self.spans += operands.spans
        self.uses_numpy |= operands.has_numpy and call.name != "getitem"
        if (error := self._arrives(index)) is not None:
            stagehand.refuse(Code.RAISES, type(error).__name__, severity=Severity.EAGER)
            raise error
        reads_back, seconds = call.reads_back, perf_counter()
        if self._log is not None:
            old = self._log.leg.statements[index]
            statement.role, statement.result_roots, statement.written = old.role, old.result_roots, old.written
            statement.retains, statement.records, statement.casts = old.retains, old.records, old.casts
            statement.is_sealed, statement.fixes_layout = old.is_sealed, old.fixes_layout
            statement.cast, statement.cast_depth, statement.arrays = old.cast, old.cast_depth, old.arrays
            result = self._answer(index, call, work)
        else:
            try:
                if call.seal is not None:
                    result, heard = call.seal(statement, operands, work), None
                    self._ask_for_graphs(operands)  # its Python may have found more
                elif call.retains:
                    result, heard = stagehand.unheard(work), None
                else:
                    result, heard = stagehand.perform(work, call.is_torch)
            except Exception as failure:
                stagehand.refuse(Code.RAISES, type(failure).__name__)
                raise
            seconds = perf_counter() - seconds
            is_new = (call.role is Role.HOST or bool(operands.refs)) and not (call.retains or call.only_looks)
            statement.result_roots = statement.roots | {-1 - index} if is_new else statement.roots
            if heard is not None:
                with _torch.tensors.subclasses_disabled():
                    reads_back = heard.conclude(statement, index, call, result, stagehand.refuse) or reads_back
            if statement.role is Role.HOST and (reads_back or not _is_torch_for_the_cpu(call)):
                cause = Cause(reads_back or Code.HOST_CALL, (call.name,), statement.where)
                statement.remark, statement.spent = Remark(cause, site(), True, 1, seconds), [0.0]
        on_host = (
            tensor for tensor, layout in zip(operands.tensors, call.layouts, strict=True) if layout[-1].type == "cpu"
        )
        self.writes_host_memory |= any(call.retains or _storage_of(tensor) in statement.written for tensor in on_host)
        self.writes_host_memory |= operands.has_numpy and call.name != "getitem"
        self.writes_host_memory |= operands.has_arrays and call.name not in _ONLY_LOOK
        if call.name == "next" and _torch.usable() and _torch.training.functions.is_recorded(result):
            self.older_graph = "what an iterator gives"
        if statement.retains:
            self.older_graph = next((ref.label for ref in operands.refs if self._has_graph.get(ref)), self.older_graph)
        if reads_back is not None:
            statement.reads_back = True
            stagehand.splits.append(Cause(reads_back, (call.name,), statement.where))
        if statement.role is Role.IDLE:
            return result
        variable = Variable(f"the result of {call.name}", statement.result_roots, index=index)
        if self._works_in_place(call, index, result):
            # A graph keeps its results, and the addresses of tensors that it kept could never come back.
            statement.gives_older, statement.source = True, f"({statement.source}, None)[1]"
            self._note_moving(statement, variable, operands)
            return operands.sequences[0]
        is_certain = call.is_torch and (result is None or kind_of(result) is Kind.TENSOR)
        if type(result) is list:
            self._note_list(call, variable, result)
        is_free = statement.role is Role.HOST and not statement.fixes_layout
        is_guessed = is_free or call.retains or (bool(statement.roots) and not variable.roots)
        late = (self.statements[item.index] for item in operands.variables if item.ref is None)
        is_of_temporaries = operands.spans or any(item.views_temporary for item in late)
        result = (self._adopt_view if is_of_temporaries else self.adopt)(variable, result, is_certain, is_guessed)
        self._note_moving(statement, variable, operands)
        return result

    def _works_in_place(self, call: Planned, index: int, result: object) -> bool:
        """Whether it gives back its list of tensors, as ``_foreach_add_`` does.

        That stays the step's own. It can be no variable, as a replay makes the call with a copy.
        """
        if self._log is not None:
            return result is None and self._log.leg.statements[index].gives_older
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
                    ).is_live = True

    def _note_list(self, call: Planned, variable: Variable, result: object) -> None:
        held = (operand.value() for operand in call.operands.variables)
        is_given = any(result is given for given in call.operands.sequences) and id(result) not in self._variables.live
        if is_given or call.operands.has_inner_lists:  # it may be one of those, of which a replay has only copies
            self.stagehand.refuse(Code.USES_RESULT, variable.label)
        elif call.name in ("tolist", "list") or (
            call.role is Role.COMPUTE and not any(type(items) is list and list in map(type, items) for items in held)
        ):
            variable.is_own = True

    def _answer(self, index: int, call: Planned, work: Callable[[], Any]) -> Any:
        """From the log, but this run has temporaries of its own."""
        assert self._log is not None
        old, result = self._log.leg.statements[index], self._log.result(index)
        is_view = bool(old.temporaries) and views.looks_into(old.temporaries, result)
        if is_view and not call.operands.spans and views.can_move(result):
            return views.moved(result, old.temporaries, self._temporaries, work)
        is_made_again = old.role is Role.IDLE or (is_view and not old.gives_older)
        if call.name in ("acquire", "release") and self._log.is_interrupted:
            self._log.locks.update(ref.value for ref in call.operands.refs)
            is_made_again = True
        return self.stagehand.perform(work, False)[0] if is_made_again else result

    def _note_moving(self, statement: Statement, result: Variable, operands: Operands) -> None:
        """A copy can stand in for a view such as ``storage[t]``, except where it is written."""
        for operand in operands.variables:
            storage = self.statements[operand.index].storage if operand in self._moving else None
            if storage in statement.written:
                statement.roots |= self._moving[operand]
            elif storage is not None and storage == statement.storage:
                self._moving[result] = self._moving[operand]
        if statement.roots and statement.storage in map(_storage_of, operands.tensors):
            self._moving[result] = statement.roots

    def results(self) -> list[Any]:
        """What a replay's log would hold now, as far as it is still alive."""
        results: list[Any] = [None] * len(self.statements)
        for variable in list(self._variables.live.values()):
            if variable.ref is None:
                results[variable.index] = variable.value()
        return results


def _is_torch_for_the_cpu(call: Planned) -> bool:
    """No graph holds such a call, whatever the user writes."""
    return (call.is_torch or call.retains or call.only_looks) and not _torch.tensors.makes_graphs()


def _storage_of(tensor: Any) -> int | None:
    return int(_torch.tensors.storage_span(tensor)[0])
