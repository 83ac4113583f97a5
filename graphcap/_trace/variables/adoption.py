"""Makes variables of the results of statements, with a test for each fact that the trace goes on to rely on."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.statements import CARRIED, Compute, Dead, DeviceCall, HostCall, autograd_of, effects_of
from graphcap._trace.variables import views
from graphcap._trace.variables.identities import Identities
from graphcap._trace.variables.variables import Variable, is_of_another_class, is_scalar, is_warp_value
from graphcap._warp import warp_types

_OF_VARIABLES = (Kind.VALUE, Kind.ARRAY, Kind.OPAQUE)
_OTHER_VIEWS = (np.ndarray, np.flatiter, np.nditer, np.broadcast, memoryview)
"""These may look into an array's memory, and nothing shows where."""
_AN_ITEM = "an item"
_MOST_UNPACKED = 64
_MOST_UNPACKED_TENSORS = 1024
"""An op such as ``_foreach_norm`` gives one for each weight of a net."""
_MOST_KEPT_BYTES = 128 << 20
_NOTHING = Dead(type(None))


class Adoption(Identities):
    def pin(self, variable: Variable) -> None:
        """Require a late variable to have its present value, or refuse a replay if no test can do that."""
        value, constant = variable.value(), self._inputs.scope.constant
        if is_scalar(value) or type(value) is range:
            is_pinned = self.require(variable, value)
        elif is_warp_value(value):
            raw = warp_types.raw_value
            is_pinned = self.branch(variable, f"{constant(raw)}({variable.source}) != {constant(raw(value))}")
        elif is_pinned := variable.is_own and len(value) <= _MOST_UNPACKED:
            value[:] = self._unpacked(variable, value)
        # Any op on a tensor is heard, so one of a fixed size can be shown to unknown code.
        elif (variable.varies_with or kind_of(value) is not Kind.TENSOR) and self.is_open:
            self.recorder.refuse(Code.USES_RESULT, variable.label)
        if is_pinned:
            self._variables.forget(variable)

    def _unpacked(self, whole: Variable, items: Sequence[Any]) -> list[Any]:
        self.branch(whole, f"len({whole.source}) != {len(items)}")
        source = self.statements[whole.index]
        made, is_guessed = [], type(source) is not DeviceCall or autograd_of(source).retains
        for at, item in enumerate(items):
            if (variable := self.compute(_AN_ITEM, f"{whole.source}[{at}]", [whole])) is not None:
                is_view = source.result.views_temporary and views.looks_into(self._temporaries, item)
                item = item if is_view else self.logged_result(variable, item)
                variable.label, variable.is_own = whole.label, type(item) is list and whole.is_own
                item = (self._adopt_view if source.result.views_temporary else self.adopt)(
                    variable, item, False, is_guessed
                )
            made.append(item)
        return made

    def _is_new(self, variable: Variable) -> bool:
        """Return whether a container is a part of a sealed call's result, which no one else holds."""
        statement = self.statements[variable.index]
        while type(statement) is Compute and len(statement.reads) == 1:
            statement = self.statements[min(statement.reads)]
        return effects_of(statement).is_sealed

    def _unpacked_dict(self, whole: Variable, value: dict[str, Any]) -> dict[str, Any]:
        self._require_class(whole, value)
        self.branch(whole, f"list({whole.source}) != {self._inputs.scope.constant(list(value))}")
        if (items := self.compute("its values", f"tuple({whole.source}.values())", [whole])) is None:
            return value
        items.label = whole.label
        return dict(zip(value, self._unpacked(items, list(value.values())), strict=True))

    def adopt(self, variable: Variable, value: Any, is_certain: bool = False, is_guessed: bool = True) -> Any:
        """Return what the step gets for a statement's result.

        With ``is_certain``, every replay gets an object of this class. With ``is_guessed``, a tensor may have another
        layout in a replay.
        """
        cls, kind, index = type(value), kind_of(value), variable.index
        if not self.is_open:
            return value
        is_record = issubclass(cls, tuple) and getattr(cls, "n_fields", len(value)) != len(value)  # as time.localtime's
        is_record |= cls is tuple and kind is Kind.SEQUENCE and set(map(type, value)) == {int}  # a generator's state
        if issubclass(cls, tuple) and _is_worth_unpacking(value) and not is_record:
            self._require_class(variable, value)
            first, items = len(self.statements), self._unpacked(variable, value)
            self._drop_tuple(index, value, first)
            return _tuple_of(cls, items)
        if (
            cls is dict
            and self._is_new(variable)
            and id(value) not in self._inputs.known
            and all(type(key) is str for key in value)
            and _is_worth_unpacking([*value.values()])
        ):
            self._keep([*value.values()])
            return self._unpacked_dict(variable, value)
        is_new_range = cls is range and self.statements[index].name == "range"
        is_generator = self._is_own_generator(index, value)
        if (
            not is_scalar(value)
            and not is_new_range
            and not is_generator
            and (kind is Kind.VALUE or kind is Kind.CONSTANT)
        ):
            if not (is_certain and value is None):
                self.require(variable, value)
            self._keep(value)
            return value
        if is_tensor := kind is Kind.TENSOR and _torch.tensors.is_ordinary(value):
            storage, placeholder = _torch.tensors.facts_of_a_result(value)
            self.amend_result(index, storage=storage, when_dead=None if placeholder is None else Dead(placeholder))
            if type(value) is _torch.loaded().Tensor and CARRIED in vars(value):
                self.amend_result(index, is_a_token=True)
        if is_array := cls is np.ndarray and not value.dtype.hasobject:
            self.amend_result(index, when_dead=Dead(functools.partial(np.zeros, value.shape, value.dtype)))
        value = value if is_scalar(value) else self.unless_older(variable, value)
        if self.statements[index].result.is_older:
            return value
        if self.statements[index].result.when_dead is None:
            self._keep(value)
        if not is_certain:
            self._require_class(variable, value)
        if is_tensor:
            if is_guessed:
                self.require_facts(
                    variable, _torch.tensors.kind if variable.varies_with else _torch.tensors.kind_and_shape, value
                )
        elif not is_array and (
            issubclass(cls, _OTHER_VIEWS)
            or not (is_warp_value(value) or cls is list or is_record or is_generator or kind in _OF_VARIABLES)
        ):
            self.recorder.refuse(Code.USES_RESULT, variable.label)
            return value
        return self._variables.add(variable, value)

    def _is_own_generator(self, index: int, value: object) -> bool:
        """Return whether a result is one of torch's generators that the step has made. Older ones are constants."""
        is_own = self.statements[index].name == "Generator" or id(value) in self._variables.live
        return is_own and type(value) is getattr(_torch.usable(), "Generator", None)

    def _keep(self, value: object) -> None:
        """Count a result that a replay keeps to its end, as nothing could stand in for it after a side exit."""
        self._kept_bytes += _bytes_in(value)
        if self._kept_bytes > _MOST_KEPT_BYTES and not self.is_catching_up:
            self.recorder.refuse(Code.KEEPS_TOO_MANY_BYTES, _MOST_KEPT_BYTES >> 20)

    def _drop_tuple(self, index: int, value: tuple[Any, ...], first: int) -> None:
        """A tuple would keep all of its items alive. Their statements come from number ``first`` on."""
        items = (item for item in self.statements[first:] if item.name == _AN_ITEM and item.reads == {index})
        marks = (_NOTHING if own is None else item.result.when_dead for item, own in zip(items, value, strict=False))
        makers = [mark.placeholder for mark in marks if mark is not None]
        if len(makers) == len(value) and index < first <= len(self.statements):
            cls = type(value)
            self.amend_result(index, when_dead=Dead(lambda: _tuple_of(cls, [make() for make in makers])))
            self._unused.append(index)
        else:
            self._keep(value)

    def require_facts(self, variable: Variable, facts: Callable[[Any], object], tensor: Any) -> None:
        constant = self._inputs.scope.constant
        if variable.ref is not None:  # a path that joins this one would not have made the test
            self.pin(variable)
        differs = f"{constant(facts)}({variable.source}) != {constant(facts(tensor))}"
        if facts is _torch.tensors.kind_and_shape:
            differs = _torch.checks.any_mismatch([variable.source], [differs], constant)
        self.branch(variable, differs)

    def _require_class(self, variable: Variable, value: Any) -> None:
        self.branch(variable, is_of_another_class(variable.source, value, self._inputs.scope))

    def _adopt_view(self, variable: Variable, result: Any, is_certain: bool, is_guessed: bool) -> Any:
        """Adopt the result of a call that was given one of Warp's temporaries, or a view of one."""
        statement, temporaries = self.statements[variable.index], self._temporaries
        self.amend_result(variable.index, views_temporary=(is_view := views.looks_into(temporaries, result)))
        was_a_copy = self._log is not None and not self._log.entry.statements[variable.index].result.views_temporary
        is_data = type(result) is np.ndarray or (kind_of(result) is Kind.TENSOR and bool(variable.varies_with))
        result = self.adopt(variable, result, is_certain, is_guessed)
        if self.statements[variable.index].result.is_older:
            self.amend_result(variable.index, views_temporary=False)
            return result
        if id(result) not in self._variables.live:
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
            reads_back = isinstance(statement, HostCall) and statement.reads_back
            if autograd_of(statement).retains or reads_back or (type(result) is np.void and data > 1):
                self.recorder.refuse(Code.VIEWS_TEMPORARY)  # a rerun could not make the call again
        return result


def _bytes_in(value: Any, depth: int = 4) -> int:
    """Estimate the memory that a value keeps alive. The items of a long sequence are taken to be like its first."""
    cls = type(value)
    if cls is np.ndarray or (kind_of(value) is Kind.TENSOR and _torch.tensors.is_ordinary(value)):
        return int(value.nbytes)
    if kind_of(value) is Kind.ARRAY:
        return int(value.capacity) if getattr(value, "deleter", None) else 0
    if (cls is list or issubclass(cls, tuple)) and depth:
        items = value[: 1 if len(value) > _MOST_UNPACKED else None]
        return sum(8 + _bytes_in(item, depth - 1) for item in items) * len(value) // max(len(items), 1)
    return sys.getsizeof(value) if cls in (bytes, str, float, int) else 0


def _tuple_of(cls: Any, items: list[Any]) -> Any:
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def _is_worth_unpacking(items: Sequence[Any]) -> bool:
    return len(items) <= _MOST_UNPACKED or (len(items) <= _MOST_UNPACKED_TENSORS and kind_of(items[0]) is Kind.TENSOR)
