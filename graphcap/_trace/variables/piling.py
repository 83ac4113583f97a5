"""Makes the statements that put items on a pile, and those that take batches out of a sequence.

Whatever cannot be done with a pile or with a borrowed batch is refused. The next trace then leaves the loops unrolled.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeVar

from graphcap._context.caller import here
from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Cause, Code
from graphcap._ir.statements import Branch, Compute, DeviceCall, DynamicSet, DynamicValue, HostCall, Result, effects_of
from graphcap._trace.journal import same_items
from graphcap._trace.variables.log import Log
from graphcap._trace.variables.operands import Operands
from graphcap._trace.variables.piles import (
    Borrowed,
    Pile,
    Piled,
    form_of,
    holds_one_of,
    kinds_among,
    parts_of,
)
from graphcap._trace.variables.script import Script
from graphcap._trace.variables.statements import RecorderInterface
from graphcap._trace.variables.variables import Variable, Variables, is_scalar

A_BATCH, A_LIST = "a batch", "a list that a loop adds to"
_A_PILE, _ITS_ITEMS, _A_PART = "the items so far", "the items of a list", "a part of a batch"
_MOST_UNPILED = 1024
_V = TypeVar("_V", bound=Variable)


class PilingScript(Script):
    def __init__(self, inputs: Inputs, variables: Variables, recorder: RecorderInterface, log: Log | None) -> None:
        super().__init__(inputs, variables, recorder, log)
        self.kept_whole: Container[Hashable] = ()
        """The tuples that these calls make are not unpacked. A call goes by its name and its line."""
        self.written_containers: Callable[[], list[Ref]] = list
        self.hides_tensors = False
        """A tensor of the step's may also be in a pile, or may be older than the call without having a ref."""
        self.counted: DynamicSet = frozenset()
        """The variables that have been made for counts vary with these."""
        self.unpiled: dict[int, object] = {}
        """The piles of these lists have been unpacked. Each goes by its id."""
        self._is_used = False

    def may_have_caused(self, cause: Cause) -> bool:
        """Tell whether a trace without piles and borrowed batches might not meet this cause."""
        return self._is_used and cause.code is Code.USES_RESULT

    def refuse_use(self, label: str) -> None:
        self._is_used = True
        if self.is_open and not self.is_catching_up:
            self.recorder.refuse(Code.USES_RESULT, label)

    def note_identity(self, value: object) -> None:
        """The step asks which object a value is. A tensor out of a sequence may be another one in each replay."""
        variable = self._variables.live.get(id(value))
        if self.hides_tensors and variable is not None and variable.ref is None and kind_of(value) is Kind.TENSOR:
            statement = self.statements[variable.index]
            if type(statement) is not DeviceCall and not effects_of(statement).kernels:
                self.refuse_use(A_BATCH)

    def _on_the_host(
        self, cls: type[_V], name: str, source: str, variables: Sequence[Variable], refs: Sequence[Ref] = ()
    ) -> _V:
        """Add a statement that no graph takes in, and that no rerun may leave out."""
        self._lines_up(name, waits=True, is_optional=False)
        self._run_pending()
        self._arrives(index := self._append(HostCall, name, source, variables, refs))
        varies_with: DynamicSet = frozenset({DynamicValue(index)})
        self.amend(index, result=Result(varies_with), keeps_operands=True)
        self._is_used = True
        return cls(A_LIST, varies_with, index=index)

    def count(self, value: Any) -> Any:
        """Return a late variable for a number, or the number itself if the replay has made none here."""
        old = self._variables.live.get(id(value))
        source = self._inputs.scope.constant(value) if old is None else old.source
        if (made := self.compute("a count", source, [] if old is None else [old], is_dynamic=True)) is None:
            return value
        self.counted |= made.varies_with
        return self._variables.add(made, self.logged_result(made, value))

    # Piles

    def pile(
        self, source: str, operands: Operands, items: list[Any], kinds: frozenset[Hashable]
    ) -> tuple[Piled, list[Any]]:
        """Add a statement that makes a pile of ``items``. Return its variable, and the items that it covers.

        A rerun gets those of the replay, which may have made many more passes.
        """
        variable = self._on_the_host(Piled, _A_PILE, source, operands.variables, operands.refs)
        items = list(self.logged_result(variable, items))
        variable.length, variable.kinds = len(items), kinds
        self.hides_tensors |= bool(kinds)
        return variable, items

    def pin(self, variable: Variable) -> None:
        """Each item of a pile becomes a variable of its own, for which a test fixes their number."""
        if not isinstance(variable, Piled):
            super().pin(variable)
            return
        items = variable.value()
        is_too_long = variable.length > _MOST_UNPILED and not self.is_catching_up
        if type(items) is not list or is_too_long or self.is_sealed or not self.is_open or self._lends_from(items):
            self.refuse_use(variable.label)
            return
        whole = self._on_the_host(Variable, _ITS_ITEMS, f"[*{variable.source}]", [variable])
        whole.is_own, self.unpiled[id(items)] = True, items
        self._variables.forget(variable)
        items[: variable.length] = unpacked = self._unpacked(whole, items[: variable.length])
        for inner in self._variables.within(unpacked):
            if type(value := inner.value()) is list:
                inner.is_own = True
                if kinds_among(value):  # no statement would know of the tensors in a list that is one variable
                    self.pin(inner)

    def _lends_from(self, items: list[Any]) -> bool:
        return bool(self._variables.borrowed) and any(map(self._variables.borrowed_as, items))

    def _is_new(self, variable: Variable) -> bool:
        """Nothing else holds the containers in a pile."""
        statement = self.statements[variable.index]
        while type(statement) is Compute and len(statement.reads) == 1:
            statement = self.statements[min(statement.reads)]
        return statement.name == _ITS_ITEMS or super()._is_new(variable)

    def results(self) -> list[Any]:
        results = super().results()
        for variable in list(self._variables.live.values()):
            if type(value := variable.value()) is Borrowed:
                results[variable.index] = value.container
            elif isinstance(variable, Piled) and type(value) is list:
                results[variable.index] = Pile(value[: variable.length])
        return results

    # Batches

    def adopt(self, variable: Variable, value: Any, is_certain: bool = False, is_guessed: bool = True) -> Any:
        statement = self.statements[variable.index]
        if type(statement) is HostCall and statement.only_asks and statement.remark is not None:
            is_of_a_pile = any(isinstance(self._variables.late.get(at), Piled) for at in statement.reads)
            if is_of_a_pile or statement.name in (A_BATCH, "more"):  # the user could do nothing about it
                self.amend(variable.index, remark=None)
        if statement.name == A_BATCH and self.is_open:
            return self._adopt_batch(variable, value)
        is_whole = type(value) is tuple and (statement.name, statement.site.line) in self.kept_whole
        if is_whole and self.is_open and type(statement) is HostCall:
            return self._adopt_whole(variable, value)
        return super().adopt(variable, value, is_certain, is_guessed)

    def _adopt_whole(self, variable: Variable, batches: tuple[Any, ...]) -> tuple[Any, ...]:
        """Make one variable of a tuple such as ``split`` gives, however many items it has."""
        self._is_used = self.hides_tensors = True
        is_plain = all(kind_of(item) is Kind.TENSOR and form_of(item) is not None for item in batches)
        is_plain = (is_plain or self.is_catching_up) and not self.statements[variable.index].result.views_temporary
        if not batches or not is_plain:
            self.refuse_use(variable.label)
            return batches
        varies_with: DynamicSet = frozenset({DynamicValue(variable.index)})
        self.amend(variable.index, keeps_operands=True, result=Result(varies_with))
        whole = Piled(variable.label, varies_with, index=variable.index)
        whole.length, whole.kinds = len(batches), kinds_among(batches)
        self.branch(whole, f"type({whole.source}) is not tuple or not {whole.source}")
        self._variables.add(whole, batches)
        return batches

    def _adopt_batch(self, variable: Variable, batch: Any) -> Any:
        """One test fixes the form of a batch, so that graphs can take its tensors."""
        self._is_used = self.hides_tensors = True
        constant, form, variable.label = self._inputs.scope.constant, form_of(batch), A_BATCH
        self.branch(variable, f"{constant(form_of)}({variable.source}) != {constant(form)}")
        if form is None and not self.is_catching_up:  # the replay may have changed it after this test
            self.refuse_use(A_BATCH)
            return batch
        if parts_of(batch) is not None:
            self._test_apart([variable], self.written_containers())
        return self._borrow(variable, batch) if self.is_open else batch

    def keep_batches_apart_from(self, ref: Ref) -> None:
        """The step is about to change an older container, which a later call may also give it as a batch."""
        live, borrowed = self._variables.live, self._variables.borrowed.values()
        records = [record for record in borrowed if id(record) in live and ref not in record.apart_from]
        for record in records:
            record.apart_from.add(ref)
        old = self._logged()
        if records and (old is None or (type(old) is Branch and old.name == A_BATCH and old.site.line == here())):
            self._test_apart([live[id(record)] for record in records], [ref])

    def _test_apart(self, batches: Sequence[Variable], written: Sequence[Ref]) -> None:
        """A replay makes the step's writes to older containers last, so it would not find them in a batch."""
        holds, listed = self._inputs.scope.constant(holds_one_of), "".join(f"{ref.name}, " for ref in written)
        self._test(A_BATCH, " or ".join(f"{holds}({each.source}, ({listed}))" for each in batches), batches, written)

    def _borrow(self, variable: Variable, batch: Any) -> Any:
        if kind_of(batch) is Kind.TENSOR:
            variable.varies_with = frozenset()
            self.amend_result(variable.index, varies_with=frozenset())
        if (parts := parts_of(batch)) is None:
            is_constant = kind_of(batch) is Kind.VALUE and not is_scalar(batch)
            return batch if is_constant else super().adopt(variable, batch, True, False)
        if self._variables.borrowed_as(batch) is not None:
            self.refuse_use(A_BATCH)
        taken = [(key, self._part(variable, key, part)) for key, part in parts]
        if any(old is not new for (_, old), (_, new) in zip(parts, taken, strict=True)):
            batch = _rebuilt(batch, taken)  # a rerun has the parts of a later batch, whose container is out of reach
        record = self._variables.borrowed[id(batch)] = self._variables.add(variable, Borrowed(batch))
        record.apart_from.update(self.written_containers())
        return batch

    def _part(self, whole: Variable, key: object, part: Any) -> Any:
        if kind_of(part) is Kind.VALUE:
            return part
        if (variable := self.compute(_A_PART, f"{whole.source}[{key!r}]", [whole])) is None:
            return part
        return self._borrow(variable, self.logged_result(variable, part))

    def check_borrowed(self, addressed: Container[int]) -> None:
        """Refuse a replay if the step has done more with a batch than to read it."""
        for key, record in list(self._variables.borrowed.items()):
            is_changed = not same_items(record.contents, places.snapshot(record.container))
            if is_changed or key in addressed or key in self._inputs.known:
                self.refuse_use(A_BATCH)
            if id(record) not in self._variables.live:
                del self._variables.borrowed[key]


def _rebuilt(batch: Any, parts: list[tuple[Any, Any]]) -> Any:
    cls, items = type(batch), [part for _, part in parts]
    return dict(parts) if cls is dict else items if cls is list else tuple.__new__(cls, items)
