"""Makes the calls of a trace that are statements, and variables of their results."""

import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._context.caller import site
from graphcap._cpython import warning_hook
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import Ref
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.footprints import Span
from graphcap._ir.remarks import Remark
from graphcap._ir.statements import Kept, Role, Roots, Statement
from graphcap._variables import views
from graphcap._variables.identities import Identities
from graphcap._variables.log import Log
from graphcap._variables.operands import Operands
from graphcap._variables.statements import Stagehand
from graphcap._variables.variables import Variable, Variables, is_of_another_class, is_scalar, is_warp_value
from graphcap._warp import warp_types

_OF_VARIABLES = (Kind.VALUE, Kind.ARRAY, Kind.OPAQUE)
_ONLY_LOOK = ("numpy", "getitem", "T")
_OTHER_VIEWS = (np.ndarray, np.flatiter, np.nditer, np.broadcast, memoryview)
"""They may look into an array's memory, and nothing shows where."""
_AN_ITEM = "an item"
_MOST_UNPACKED = 64
_MOST_UNPACKED_TENSORS = 1024
"""An op such as ``_foreach_norm`` gives one for each weight of a net."""
_MOST_KEPT_BYTES = 1 << 30
"""A replay keeps the results of all its statements until it ends, where eager code would reuse their memory."""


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
    is_on_side_stream: bool = False


class Script(Identities):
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

    def pin(self, variable: Variable) -> None:
        value, constant = variable.value(), self._inputs.scope.constant
        if is_scalar(value) or type(value) is range:
            is_pinned = self.require(variable, value)
        elif is_warp_value(value):
            raw = warp_types.raw_value
            is_pinned = self.branch(variable, f"{constant(raw)}({variable.source}) != {constant(raw(value))}")
        elif is_pinned := variable.is_own and len(value) <= _MOST_UNPACKED:
            value[:] = self._unpacked(variable, value)
        # Any op on a tensor is heard, so one of a fixed size can be shown to unknown code.
        elif (variable.roots or kind_of(value) is not Kind.TENSOR) and self.is_open:
            self.stagehand.refuse(Code.USES_RESULT, variable.label)
        if is_pinned:
            self._variables.forget(variable)

    def _unpacked(self, whole: Variable, items: Sequence[Any]) -> list[Any]:
        self.branch(whole, f"len({whole.source}) != {len(items)}")
        source = self.statements[whole.index]
        made, is_guessed = [], source.role is not Role.TORCH or source.retains
        for at, item in enumerate(items):
            if (variable := self.compute(_AN_ITEM, f"{whole.source}[{at}]", [whole])) is not None:
                is_view = source.views_temporary and views.looks_into(self._temporaries, item)
                item = item if self._log is None or is_view else self._log.result(variable.index)
                variable.label, variable.is_own = whole.label, type(item) is list and whole.is_own
                item = (self._adopt_view if source.views_temporary else self.adopt)(variable, item, False, is_guessed)
            made.append(item)
        return made

    def _is_new(self, variable: Variable) -> bool:
        """Whether a container is a part of a sealed call's result, which no one else holds."""
        statement = self.statements[variable.index]
        while statement.role is Role.COMPUTE and len(statement.reads) == 1:
            statement = self.statements[min(statement.reads)]
        return statement.is_sealed

    def _unpacked_dict(self, whole: Variable, value: dict[str, Any]) -> dict[str, Any]:
        self._require_class(whole, value)
        self.branch(whole, f"list({whole.source}) != {self._inputs.scope.constant(list(value))}")
        if (items := self.compute("its values", f"tuple({whole.source}.values())", [whole])) is None:
            return value
        items.label = whole.label
        return dict(zip(value, self._unpacked(items, list(value.values())), strict=True))

    def adopt(self, variable: Variable, value: Any, is_certain: bool = False, is_guessed: bool = True) -> Any:
        """What the step gets for a statement's result.

        ``is_certain``: every replay gets an object of this class. ``is_guessed``: a tensor may have another layout.
        """
        cls, kind, statement = type(value), kind_of(value), self.statements[variable.index]
        if not self.is_open:
            return value
        is_record = issubclass(cls, tuple) and getattr(cls, "n_fields", len(value)) != len(value)  # as time.localtime's
        is_record |= cls is tuple and kind is Kind.SEQUENCE and set(map(type, value)) == {int}  # a generator's state
        if issubclass(cls, tuple) and _is_worth_unpacking(value) and not is_record:
            self._require_class(variable, value)
            items = self._unpacked(variable, value)
            return cls._make(items) if hasattr(cls, "_make") else cls(items)
        if (
            cls is dict
            and self._is_new(variable)
            and id(value) not in self._inputs.known
            and all(type(key) is str for key in value)
            and _is_worth_unpacking([*value.values()])
        ):
            return self._unpacked_dict(variable, value)
        is_new_range = cls is range and statement.name == "range"
        if not is_scalar(value) and not is_new_range and (kind is Kind.VALUE or kind is Kind.CONSTANT):
            if not (is_certain and value is None):
                self.require(variable, value)
            return value
        if kind is Kind.TENSOR and _torch.tensors.is_ordinary(value):
            statement.storage = _torch.tensors.storage_span(value)[0]
        value = value if is_scalar(value) else self.unless_older(variable, value)
        if statement.gives_older:
            return value
        if not is_certain:
            self._require_class(variable, value)
        if kind is Kind.TENSOR and _torch.tensors.is_ordinary(value):
            statement.bytes = _torch.tensors.own_bytes(value)
            self._keep(statement.bytes, is_fixed=not variable.roots)
            if is_guessed:
                self.require_facts(
                    variable, _torch.tensors.kind if variable.roots else _torch.tensors.kind_and_shape, value
                )
        elif cls is np.ndarray and not value.dtype.hasobject:
            self._keep(value.nbytes if value.base is None or isinstance(value.base, wp.array) else 0, is_fixed=False)
        elif issubclass(cls, _OTHER_VIEWS) or not (
            is_warp_value(value) or cls is list or is_record or kind in _OF_VARIABLES
        ):
            self.stagehand.refuse(Code.USES_RESULT, variable.label)
            return value
        return self._variables.add(variable, value)

    def _keep(self, size: int, is_fixed: bool) -> None:
        self.kept = Kept(self.kept.fixed + size * is_fixed, self.kept.piled + size * (not is_fixed))
        if sum(self.kept) > _MOST_KEPT_BYTES and not self.is_catching_up:
            self.stagehand.refuse(Code.KEEPS_TOO_MANY_BYTES, _MOST_KEPT_BYTES >> 20)

    def require_facts(self, variable: Variable, facts: Callable[[Any], object], tensor: Any) -> None:
        constant = self._inputs.scope.constant
        self.branch(variable, f"{constant(facts)}({variable.source}) != {constant(facts(tensor))}")

    def _require_class(self, variable: Variable, value: Any) -> None:
        self.branch(variable, is_of_another_class(variable.source, value, self._inputs.scope))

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
        statement.is_on_side_stream = call.is_on_side_stream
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

    def _adopt_view(self, variable: Variable, result: Any, is_certain: bool, is_guessed: bool) -> Any:
        """``adopt`` for a result of a call that was given one of Warp's temporaries, or a view of one."""
        statement, temporaries = self.statements[variable.index], self._temporaries
        statement.views_temporary = is_view = views.looks_into(temporaries, result)
        was_a_copy = self._log is not None and not self._log.leg.statements[variable.index].views_temporary
        is_data = type(result) is np.ndarray or (kind_of(result) is Kind.TENSOR and bool(variable.roots))
        result = self.adopt(variable, result, is_certain, is_guessed)
        if statement.gives_older or id(result) not in self._variables.live:
            statement.views_temporary &= not statement.gives_older
            return result
        if was_a_copy and is_view:  # a replay would not have it follow its temporary to a new path
            self._has_strayed = True
        if is_data and temporaries:  # for other bounds, what was a copy may be a view, and the reverse
            test = self._inputs.scope.constant(functools.partial(views.looks_into, temporaries))
            self.branch(variable, f"{test}({variable.source}) is not {is_view}")
        if is_view and not views.can_move(result):
            self._views.append(variable)
            late = (self._variables.late.get(index) for index in statement.reads)
            data = sum(item is not None and not is_scalar(item.value()) for item in late) + len(statement.inputs)
            if statement.retains or statement.reads_back or (type(result) is np.void and data > 1):
                self.stagehand.refuse(Code.VIEWS_TEMPORARY)  # a rerun could not make the call again
        return result

    def _answer(self, index: int, call: Planned, work: Callable[[], Any]) -> Any:
        """From the log, but this run has temporaries of its own."""
        assert self._log is not None
        old, result = self._log.leg.statements[index], self._log.result(index)
        is_view = bool(old.temporaries) and not old.gives_older and views.looks_into(old.temporaries, result)
        if is_view and not call.operands.spans and views.can_move(result):
            return views.moved(result, old.temporaries, self._temporaries, work)
        return self.stagehand.perform(work, False)[0] if is_view or old.role is Role.IDLE else result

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


def _is_worth_unpacking(items: Sequence[Any]) -> bool:
    return len(items) <= _MOST_UNPACKED or (len(items) <= _MOST_UNPACKED_TENSORS and kind_of(items[0]) is Kind.TENSOR)


def _storage_of(tensor: Any) -> int | None:
    return int(_torch.tensors.storage_span(tensor)[0])
