"""Lets a replay repeat an iteration over a result whose length varies, or of an iterator older than the call."""

import dis
import gc
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code
from graphcap._ir.statements import Role
from graphcap._rules.attributes import has_host_methods
from graphcap._rules.callables import describe
from graphcap._rules.table import rule_for
from graphcap._trace.access import Access
from graphcap._trace.observer import current_observer, needs_python
from graphcap._trace.takeover import locks
from graphcap._trace.takeover.pile_uses import ASKS, PilePlanner
from graphcap._trace.takeover.planner import PURE, How
from graphcap._trace.variables.piling import A_BATCH
from graphcap._trace.variables.variables import Source

_NATIVE = (
    *(itertools.count, itertools.cycle, itertools.repeat, itertools.islice, itertools.chain, zip, enumerate),
    *map(type, (iter([]), iter(()), iter(range(0)), iter(np.zeros(1)))),
)
_MODULES = ("math", "random", "time", "itertools", "numpy", "numpy.random")
_BUILDERS = (iter, next, list, tuple, reversed, *_NATIVE)
_REACH_OUT = frozenset(
    """STORE_ATTR STORE_GLOBAL STORE_DEREF DELETE_ATTR DELETE_GLOBAL DELETE_DEREF IMPORT_NAME MAKE_FUNCTION
    LOAD_BUILD_CLASS""".split()
)


def is_self_contained(access: Access, iterator: object) -> bool:
    """Return whether advancing an older iterator touches nothing that the step's Python does. If so, that is guarded.

    Such an iterator stays self-contained, whatever it goes on to make for itself. A rerun must get the same answer.
    """
    ref = access.known.get(id(iterator))
    if ref is None or type(iterator) not in (*_NATIVE, types.GeneratorType):
        return False
    if not _reaches_nothing(access, iterator) and id(iterator) not in access.iterators:
        return False
    access.iterators[id(iterator)] = iterator
    access.inputs.require(ref, f"{ref.name} is not {access.inputs.scope.constant(iterator)}")
    return True


def advancing(iterator: object) -> How:
    return How(Role.HOST, waits=True, receiver=iterator, may_use_torch=True)


def _reaches_nothing(access: Access, iterator: object) -> bool:
    todo, seen, is_harmless = [iterator], set[int](), True
    while todo:
        if id(value := todo.pop()) in seen:
            continue
        seen.add(id(value))
        if type(value) is types.GeneratorType:
            parts = _parts_of_generator(access, value)
            todo, is_harmless = todo + (parts or []), is_harmless and parts is not None
        elif type(value) in (*_NATIVE, tuple, list):
            todo += gc.get_referents(value)
            access.drawn_from += [value] if type(value) is list else []
        else:
            is_harmless &= _is_harmless(value)
    return is_harmless


def _is_harmless(value: Any) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__ in _MODULES
    if kind_of(value) in (Kind.VALUE, Kind.TENSOR) or has_host_methods(value):
        return type(value) not in locks.TYPES
    is_builder = any(value is builder for builder in _BUILDERS)
    rule = rule_for(call := describe(value, None))
    is_plain = rule.replay in ("host", "compute") and rule.statement in (None, "array")
    return is_builder or (is_plain and all(isinstance(receiver, type) for receiver in call.args))


def _parts_of_generator(access: Access, generator: Any) -> list[Any] | None:
    """Return all that a generator's code can reach, or None if that may be any of the program's state."""
    frame, code = generator.gi_frame, generator.gi_code
    if frame is None:
        return []
    parts: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _REACH_OUT or instruction.argval == "sleep":
            return None
        if instruction.opname == "LOAD_GLOBAL":
            name = instruction.argval
            access.global_name(frame.f_globals, frame.f_builtins, name)
            access.drawn_from_places.append((id(frame.f_globals), name))
            parts.append(frame.f_globals.get(name, frame.f_builtins.get(name)))
    for held in gc.get_referents(generator):
        if type(held) is types.CellType:
            access.drawn_from_places.append((id(held), "cell_contents"))
            access.inputs.root(held, "a variable of a generator")
            access.cell(held)
            parts.append(places.get(held, "cell_contents"))
        elif held is not frame and held is not code and getattr(held, "__code__", None) is not code:
            parts.append(held)
    return parts


class Cursor(Source):
    """A cursor replaces an iterator in a ``for`` loop, ``zip`` or ``enumerate``. It stays right after the trace."""

    def __init__(self, planner: PilePlanner, source: Any, index: int | None, is_folded: bool = False) -> None:
        """``source`` is a sequence, or without an index an older iterator.

        With ``is_folded``, the index is a variable from the start, and each item has a fixed form.
        """
        planner.variables.has_sources = True
        self._planner, self._observer, self.source, self.index = planner, current_observer(), source, index
        self.is_folded = is_folded

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self.index is None:
            item = self._do("next", next, self.source, StopIteration, how=advancing(self.source))
            if item is StopIteration:
                raise StopIteration
            return item
        name, how = self._prepare() if self.is_folded and self._is_traced() else ("getitem", PURE)
        if not self._do("more", _has_more, self.source, self.index, how=how):
            raise StopIteration
        item = self._do(name, operator.getitem, self.source, self.index, how=how)
        self.index = self._do("+", operator.add, self.index, 1)
        if self.is_pinned and current_observer() is self._observer:
            self._planner.variables.pin_within([item])
        return item

    def _is_traced(self) -> bool:
        return self._observer is not None and current_observer() is self._observer

    def _prepare(self) -> tuple[str, How | None]:
        """Return the name of the statement that takes the next item and how that is made, or None to make none."""
        planner, source, script = self._planner, self.source, self._planner.script
        access, live, ref = planner.access, planner.variables.live, planner.inputs.known.get(id(source))
        is_listed = type(source) in (list, tuple)
        if script is None or not planner.may_add_statements() or (is_listed and ref is None and id(source) not in live):
            planner.variables.pin_itself(source)
            access.use(source)
            return "getitem", None
        if id(source) in access.mutated or id(source) in access.sequences.edits:  # a replay does that at its end
            script.refuse_use(ref.label if ref else A_BATCH)
        if id(self.index) not in live:
            self.index = script.count(self.index)
        if is_listed:
            return A_BATCH, PURE if ref is None else ASKS._replace(receiver=source)
        return "getitem", PURE

    def _do(self, name: str, function: Callable[..., Any], *operands: object, how: How | None = PURE) -> Any:
        if self._is_traced():
            if how is not None and (work := self._planner.call(name, function, *operands, how=how)) is not None:
                return work()
            self._planner.variables.pin_within(operands[1:] if how is None else operands)
            if self.index is None:
                needs_python(Code.ADVANCES_ITERATOR)
        return function(*operands)


def _has_more(sequence: Any, index: int) -> bool:
    return index < len(sequence)
