"""Variables are values that change from call to call. Each is an object of its own, so its identity finds it anywhere.

An *early* one follows from numbers that the step reads, and the guard computes it. A *late* one follows from a host
call, and a statement computes it. A variable that goes anywhere else is *pinned*: its value is then required.
"""

import ctypes
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from graphcap._cpython import objects
from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import C_FUNCTIONS, CONTAINERS, Kind, is_numeric, kind_of, receiver_of
from graphcap._guards.refs import GlobalScope, Ref
from graphcap._ir.statements import DynamicInput, DynamicSet
from graphcap._warp import warp_types

MOST_STEPS = 20_000
"""Arithmetic past this many steps pins its operands, so that a guard stays quick to compile."""

_LONGEST_LABEL = 60


def is_scalar(value: Any) -> bool:
    """Return whether a value cannot change, and can be given an identity of its own."""
    cls = type(value)
    return cls is int or cls is float or ((cls is str or cls is bytes) and len(value) > 0) or issubclass(cls, np.number)


def is_of_another_class(source: str, value: object, scope: GlobalScope) -> str:
    """Return a test that is true for each value which a trace would not treat as it treats this one."""
    differs = f"type({source}) is not {scope.constant(type(value))}"
    if type(value) is np.ndarray:
        return f"{differs} or {source}.dtype.hasobject is not {value.dtype.hasobject}"
    return f"{differs} or not {source}" if type(value) in (str, bytes) else differs


def is_warp_value(value: object) -> bool:
    is_composite = isinstance(value, ctypes.Array) and warp_types.is_vector_or_matrix(type(value))
    return is_composite or issubclass(type(value), warp_types.SCALAR)


class Source:
    """This is an iterator of graphcap's own, whose items are variables."""

    is_pinned = False
    """C code has got hold of it, so it must pin each item."""


class Variable:
    __slots__ = (
        "counter",
        "index",
        "is_own",
        "keeps_changing",
        "label",
        "moves_with",
        "on_death",
        "operands",
        "ref",
        "value",
        "varies_with",
    )

    def __init__(self, label: str, varies_with: DynamicSet, ref: Ref | None = None, index: int = -1) -> None:
        self.label, self.varies_with, self.ref, self.index = label, varies_with, ref, index
        self.value: Callable[[], Any] = bool
        self.on_death: object = None
        """This weak reference reports that the step has dropped the object."""
        self.operands: Sequence[Variable] = ()
        self.counter: Ref | None = None
        """It has been made by ``+=`` and ``-=`` alone from the number at this path."""
        self.moves_with: DynamicSet = frozenset()
        """The address of a view such as ``storage[t]`` varies with these."""
        self.is_own = False
        """It is a list that nothing else holds, so the step may edit it."""
        self.keeps_changing = True
        """This is False if all that is known is that the code adds to it, so that pinning it may cost nothing."""

    @property
    def source(self) -> str:
        return f"r[{self.index}]" if self.ref is None else self.ref.name


class Variables:
    def __init__(self, inputs: Inputs, labels: frozenset[str]) -> None:
        """The numbers with these ``labels`` have been seen to change."""
        self._inputs, self.labels = inputs, labels
        self.live: dict[int, Variable] = {}
        self.late: dict[int, Variable] = {}
        """These go by the index of the statement that made each."""
        self.died: dict[Variable, object] = {}
        """The step has dropped the objects of these since the last statement."""
        self.borrowed: dict[int, Any] = {}
        """This maps the id of a batch that is a container to its record. See ``Borrowed`` in ``piles.py``."""
        self.read: list[Variable] = []
        self.pinned: set[Variable] = set()
        self.packed: list[Variable] = []
        """These stand for the bytes of each variable that is bound into a launch."""
        self.pin_late: Callable[[Variable], None] = lambda variable: None
        self.steps, self.has_sources = 0, False
        self._refs: dict[str, Ref] = {}
        self._fixed: set[Ref] = set()
        self._originals: dict[int, tuple[object, object]] = {}
        """This maps the id of an object that stands for a variable to that object, and to the one that it replaced."""

    def original_of(self, value: object) -> object:
        """Return the object that the step would have in its place, were it not traced."""
        return self._originals.get(id(value), (value, value))[1]

    def borrowed_as(self, container: object) -> Variable | None:
        """Return the variable by which a replay knows a container, if a cursor has taken that as a batch."""
        record = self.borrowed.get(id(container))
        return None if record is None else self.live.get(id(record))

    def note_original(self, value: object, original: object) -> None:
        self._originals[id(value)] = value, self.original_of(original)

    def add(self, variable: Variable, value: Any) -> Any:
        """Give the variable an object to go by, and return that."""
        if is_scalar(value):
            original, value = value, objects.distinct(value)
            self.note_original(value, original)
        live, key = self.live, id(value)
        self.drop(key)
        if kind_of(value) in (Kind.TENSOR, Kind.ARRAY) or type(value) is np.ndarray:  # it dies when it would eagerly
            # A callback that ran Python would swallow an interrupt.
            variable.value = weakref.ref(value, functools.partial(live.pop, key))
            variable.on_death = weakref.ref(value, functools.partial(self.died.setdefault, variable))
        else:
            variable.value = lambda: value
        live[key] = variable
        if variable.ref is None:
            self.late[variable.index] = variable
        return value

    def drop(self, key: int) -> None:
        """The object with this id no longer stands for a variable, so its death would say nothing about one."""
        if (variable := self.live.pop(key, None)) is not None:
            variable.on_death = None

    def _early(self, value: Any, source: str, needs: Sequence[Ref], label: str, varies_with: DynamicSet) -> Variable:
        ref = self._refs.get(source) if is_scalar(value) or type(value) in (bool, bytes) else None
        if ref is None:  # a loop may compute the same again and again
            ref = self._refs[source] = self._inputs.new_ref(value, source, needs, label)
            ref.varies = True
            self._inputs.require(ref, is_of_another_class(ref.name, value, self._inputs.scope))
        return Variable(label, varies_with, ref)

    def for_input(
        self,
        value: Any,
        source: str,
        needs: Sequence[Ref],
        label: str,
        is_counter: bool = False,
        place: object = None,
        is_changing: bool = False,
    ) -> Any:
        """Return a variable's object for a number that the step is reading, if that changes, and otherwise None.

        A tuple of numbers gets a variable for each. ``is_counter`` says that the code adds to the number, and
        ``is_changing`` that the container which holds it has been seen to change.
        """
        is_wanted = label in self.labels or ((is_counter or is_changing) and type(value) is not tuple)
        if kind_of(value) is not Kind.VALUE or not is_numeric(value) or not is_wanted or not self.has_room():
            return None
        if type(value) is not tuple:
            return self._input(value, source, needs, label, place, is_changing)
        whole = self._inputs.new_ref(value, source, needs, label)
        whole.varies, whole.place = True, place
        self._inputs.require(whole, f"type({whole.name}) is not tuple or len({whole.name}) != {len(value)}")
        return tuple(self._input(item, f"{whole.name}[{at}]", [whole], label, place) for at, item in enumerate(value))

    def _input(
        self, value: Any, source: str, needs: Sequence[Ref], label: str, place: object, is_changing: bool = False
    ) -> Any:
        variable = self._early(value, source, needs, label, frozenset({DynamicInput(len(self.read))}))
        assert variable.ref is not None
        variable.ref.place, variable.counter = place, variable.ref
        variable.keeps_changing = is_changing or label in self.labels
        self.read.append(variable)
        self._inputs.numbers.add(id(made := self.add(variable, value)))
        return made

    def has_room(self) -> bool:
        self.steps += 1
        return self.steps <= MOST_STEPS

    def derive(self, value: Any, source: str, label: str, operands: Sequence[Variable]) -> Variable:
        """Return an early variable that the guard computes from early ones."""
        refs = (operand.ref for operand in operands if operand.ref is not None)
        # Each operand is loaded by its own check, which comes first. Listing only the roots keeps paths shallow.
        needs = list(dict.fromkeys(root for ref in refs for root in (ref.needs if ref.is_derived else (ref,))))
        if len(label) > _LONGEST_LABEL or "a number computed" in label:
            label = f"a number computed from {', '.join(root.label for root in needs[:3])}"
        variable = self._early(value, source, needs, label, frozenset().union(*(item.varies_with for item in operands)))
        assert variable.ref is not None
        variable.ref.is_derived, variable.operands = True, operands
        variable.keeps_changing = any(operand.keeps_changing for operand in operands)
        return variable

    def pin(self, variable: Variable) -> None:
        todo = [variable]
        while todo:
            variable = todo.pop()
            if variable in self.pinned:
                continue
            if variable.ref is None or variable.ref.free_dims:
                self.pin_late(variable)
                continue
            self.pinned.add(variable)
            if is_warp_value(variable.ref.value):  # it may be edited from here on, so its own contents say nothing
                todo += variable.operands
            elif variable.ref not in self._fixed:
                self._fixed.add(variable.ref)
                self._inputs.learn(variable.ref.value, variable.ref.name, [variable.ref], variable.label)
            self.forget(variable)

    def pin_itself(self, value: object) -> None:
        """Pin a value if it is a variable, but leave its items as they are."""
        if (variable := self.live.get(id(value))) is not None:
            self.pin(variable)

    def forget(self, variable: Variable) -> None:
        """Treat the variable's object as an ordinary one from now on."""
        if self.live.get(key := id(variable.value())) is variable:
            self.drop(key)

    def within(self, values: Iterable[Any]) -> Iterator[Variable]:
        """Yield the variables among these, and in all that C code could look into."""
        todo, seen = list(values), set[int]()
        while todo and (self.live or self.has_sources) and not self._inputs.is_full:
            value = todo.pop()
            if (variable := self.live.get(id(value))) is not None:
                yield variable
                if type(value) is not list or id(value) in self.live:  # else pinning has made variables of its items
                    continue
            cls = type(value)
            if cls is int or cls is float or cls is str or id(value) in seen:
                continue
            seen.add(id(value))
            if cls is slice:
                todo += (value.start, value.stop, value.step)
            elif issubclass(cls, tuple) or kind_of(value) in CONTAINERS:
                todo += places.snapshot(value)
            elif issubclass(cls, warp_types.STRUCT_VALUE):
                todo += vars(value).values()
            elif issubclass(cls, Source):
                value.is_pinned = True
            elif cls in C_FUNCTIONS:
                todo.append(receiver_of(value))
            elif _shows_its_referents(value):
                todo += gc.get_referents(value)

    def pin_within(self, values: Iterable[Any]) -> None:
        for variable in self.within(values):
            self.pin(variable)

    def holds_any(self, value: object) -> bool:
        """Return whether a value that may look like a constant is, or holds, a variable."""
        if id(value) in self.live:
            return True
        is_nest = issubclass(type(value), tuple | slice) and kind_of(value) is Kind.VALUE
        return is_nest and next(self.within([value]), None) is not None

    @property
    def changing(self) -> list[str]:
        """Return the labels of the numbers whose changes the plan keeps up with. The call must be over."""
        launched = frozenset().union(*(variable.varies_with for variable in self.packed))
        free = (root for root in self.read if root not in self.pinned)
        return [root.label for root in free if root.keeps_changing or root.varies_with <= launched]


def _shows_its_referents(value: object) -> bool:
    """Return whether a value is an iterator, a view or a namespace, whose contents C code takes for its own."""
    cls = type(value)
    if issubclass(cls, types.SimpleNamespace | functools.partial):
        return True
    is_standard = cls.__module__ in ("builtins", "itertools", "collections", "_collections")
    return is_standard and cls is not types.GeneratorType and kind_of(value) is Kind.OPAQUE
