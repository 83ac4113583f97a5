"""Handles results that are objects which the step has already, or which it comes upon later by another route.

A trace knows one object by one name, so it tests that the two are the same. A path on which they are two serves either
case. A rerun takes these tests from the log, whose objects may be copies, and does not look at identities itself.
"""

from typing import Any

import numpy as np

from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.statements import Branch, Statement
from graphcap._trace.variables.statements import StatementList
from graphcap._trace.variables.variables import Variable

_OLDER = "an older object"


class Identities(StatementList):
    def _logged_test(self, what: str) -> Statement | None:
        old = self._logged()
        is_a_test = old is not None and type(old) is Branch and old.name in (f"being {what}", f"not being {what}")
        return old if is_a_test else None

    def _repeat(self, old: Statement, what: str) -> bool:
        """Repeat a test from the log, and return whether the replay found its two objects to be the same."""
        assert self._log is not None
        is_same = old.name == f"being {what}" and not self._log.ends_at(len(self.statements))
        read = sorted(old.reads, reverse=True)[: None if is_same else 1]
        variables = [self._variables.late.get(index) or Variable(what, old.varies_with, index=index) for index in read]
        self._test(old.name if is_same else f"not being {what}", "False", variables)
        return is_same

    def unless_older(self, variable: Variable, value: Any) -> Any:
        """Return what the step gets for a result, and note in its statement if the step has that object already."""
        statement, late = self.statements[variable.index], self._variables.late
        while (old := self._logged_test(_OLDER)) is not None:
            if self._repeat(old, _OLDER):
                self.amend_result(variable.index, is_older=True)
                older = late.get(min(old.reads)) if len(old.reads) > 1 else None
                return value if older is None or (found := older.value()) is None else found
        older, known = self._variables.live.get(id(value)), self._inputs.known.get(id(value))
        if older is None and known is None:
            return value
        if self._log is not None:
            is_given_back = known is None and older is not None and older.index in statement.reads
            return self._for_two(value, is_given_back)
        self.amend_result(variable.index, is_older=True)
        if older is not None:
            self._test(f"being {_OLDER}", f"{variable.source} is not {older.source}", [variable, older])
            self._unused += [variable.index] if older.ref is None else []
        elif known is not None:
            self._test(f"being {_OLDER}", f"{variable.source} is not {known.name}", [variable], [known])
        return value

    def _for_two(self, value: Any, may_have_a_twin: bool) -> Any:
        """Return what a rerun gets if it has one object where the trace had two.

        A call such as ``contiguous`` gives its argument back for some sizes. A view can stand for that, which lets the
        rerun go on as the trace did. Any other object must stay itself.
        """
        is_a_tensor = kind_of(value) is Kind.TENSOR and not (value.requires_grad and value.is_leaf)
        if may_have_a_twin and (is_a_tensor or type(value) is np.ndarray):
            twin = self.recorder.perform(lambda: value[...], False)[0]
            self._variables.note_original(twin, value)
            return twin
        self._has_strayed = True
        return value

    def meet(self, ref: Ref) -> None:
        """Test that the object of a new ref is the same as a late variable, if it is so now."""
        variable = self._variables.live.get(id(ref.value))
        if self.is_catching_up and (old := self._logged_test(ref.label)) is not None and self._repeat(old, ref.label):
            return
        if variable is None or variable.ref is not None or not self.is_open:
            return
        if self.is_catching_up:
            self._has_strayed = True
        else:
            self._test(f"being {ref.label}", f"{variable.source} is not {ref.name}", [variable], [ref])
