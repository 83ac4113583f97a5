"""Numbers that change from call to call, and the arithmetic that a call does with them.

The guard repeats that arithmetic, so one plan serves every value. A variable that goes anywhere else is *pinned*: the
guard then requires its value, as it does of any other number.
"""

import ctypes
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from graphcap._guards import places
from graphcap._guards.guards import describe
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import NUMBERS
from graphcap._guards.paths import Ref
from graphcap._guards.places import Place
from graphcap._ir.ops import Binding
from graphcap._ops.kernels import Kernel
from graphcap._ops.packers import PACKING_ERRORS, value_parameter
from graphcap._warp import warp_types

MOST_STEPS = 4096
"""Arithmetic past this many steps pins its operands, so that a guard stays quick to compile."""
_LONGEST_LABEL = 60
_PLAIN = NUMBERS | {bool, np.bool_}


class Variable:
    __slots__ = ("address", "is_pinned", "is_summed_up", "operands", "ref")

    def __init__(self, ref: Ref, operands: Sequence["Variable"] = ()) -> None:
        self.ref, self.operands, self.address = ref, operands, id(ref.value)
        self.is_pinned = False
        self.is_summed_up = False
        """Its label only names its roots, as the whole expression would be too long."""

    @property
    def roots(self) -> Sequence[Ref]:
        """The numbers that the step read to compute it."""
        return self.ref.needs if self.operands else (self.ref,)


Operand = Variable | tuple[str, str]
"""A variable, or the source and the label of a value that the guards hold fixed."""


def _is_warp_value(value: Any) -> bool:
    is_composite = isinstance(value, ctypes.Array) and warp_types.is_vector_or_matrix(type(value))
    return is_composite or isinstance(value, warp_types.SCALAR)


class Variables:
    def __init__(self, inputs: Inputs, labels: Container[str]) -> None:
        """``labels``: the paths that are known to change."""
        self._inputs, self.labels = inputs, labels
        self.roots: list[Variable] = []
        self.packed: list[Ref] = []
        """The bytes of each variable that is bound into a launch."""
        self.held: dict[tuple[int, Any], Variable] = {}
        """The places that hold a variable now."""
        self.rewritten: set[tuple[int, Any]] = set()
        """Places that a replay must write, even if this call happened to leave the old value there."""
        self.result: Variable | None = None
        self._steps = 0
        self._slots: dict[tuple[Variable, Any], int] = {}

    def _variable(self, ref: Ref, operands: Sequence[Variable] = ()) -> Variable:
        ref.varies = True
        self._inputs.require(ref, f"type({ref.name}) is not {self._inputs.scope.constant(type(ref.value))}")
        return Variable(ref, operands)

    def root(self, value: Any, source: str, needs: Sequence[Ref], label: str, counts: bool = False) -> Variable | None:
        """A variable for what the step is reading, if that changes. ``counts``: the step is about to add to it."""
        if type(value) not in NUMBERS or not (counts or label in self.labels):
            return None
        ref = self._inputs.path(value, source, needs, label)
        if ref.loose:
            return None
        self.roots.append(self._variable(ref))
        return self.roots[-1]

    def pin(self, variable: Variable) -> None:
        todo = [variable]
        while todo:
            variable = todo.pop()
            if variable.is_pinned:
                continue
            variable.is_pinned, ref = True, variable.ref
            if _is_warp_value(ref.value):  # it may be edited from here on, so its own contents say nothing
                todo += variable.operands
            else:
                self._inputs.learn(ref.value, ref.name, [ref], ref.label)

    def pin_all(self) -> None:
        for root in self.roots:
            self.pin(root)

    def fixed(self, value: Any) -> Operand | None:
        """An operand that is no variable, if the guard can compute with it."""
        constant = self._inputs.scope.constant
        if type(value) in _PLAIN:
            return constant(value), describe(value)
        if not _is_warp_value(value):
            return None
        if isinstance(value, warp_types.SCALAR):  # a copy each time, as both the step and a built-in may edit it
            return f"{constant(type(value))}({constant(value.value)})", describe(value)
        return f"{constant(type(value).from_buffer_copy)}({constant(bytes(value))})", describe(value)

    def derive(self, value: Any, form: str, operands: Sequence[Operand], function: Any = None) -> Variable | None:
        """``value`` came from filling ``form`` with the operands, and from calling ``function`` on that if given."""
        variables = [operand for operand in operands if isinstance(operand, Variable)]
        self._steps += 1
        is_new_value = _is_warp_value(value) and all(id(value) != variable.address for variable in variables)
        if self._steps > MOST_STEPS or not (type(value) in _PLAIN or is_new_value):
            for variable in variables:
                self.pin(variable)
            return None
        source = form.format(*(item.ref.name if isinstance(item, Variable) else item[0] for item in operands))
        label = form.format(*(_term(item, function is None) for item in operands))
        if function is not None:
            source = f"{self._inputs.scope.constant(function)}({source})"
            label = f"{getattr(function, '__name__', None) or function.key}({label})"
        roots = list(dict.fromkeys(root for variable in variables for root in variable.roots))
        if sums_up := len(label) > _LONGEST_LABEL or any(variable.is_summed_up for variable in variables):
            label = f"a number computed from {', '.join(root.label for root in roots[:3])}"
        # Each operand is loaded by its own check, which comes first. Listing only the roots keeps paths shallow.
        made = self._variable(self._inputs.path(value, source, roots, label), variables)
        made.is_summed_up = sums_up
        if isinstance(value, bool | np.bool_):  # a decision: each outcome is a plan of its own
            self.pin(made)
        return made

    def binding(self, variable: Variable, primitive: Kernel, index: int, data: bytes) -> Binding | None:
        """Where a launch that was given the variable as its argument ``index`` holds it."""
        found = value_parameter(primitive, index, type(variable.ref.value))
        if found is None:
            return None
        where, kind, pack = found
        slot = self._slots.get((variable, kind))
        if slot is None:
            try:
                packed = pack(variable.ref.value)
            except PACKING_ERRORS:
                return None
            source = f"{self._inputs.scope.constant(pack)}({variable.ref.name})"
            ref = self._inputs.path(packed, source, variable.roots, variable.ref.label)
            slot = self._slots[variable, kind] = len(self.packed)
            self.packed.append(self._variable(ref).ref)
        return Binding(where.start, where.stop, slot) if data[where] == self.packed[slot].value else None

    @functools.cached_property
    def changing(self) -> list[Ref]:
        """Once the call is over: the paths whose changes the plan keeps up with."""
        launched = {root for ref in self.packed for root in ref.needs}
        free = (root.ref for root in self.roots if not root.is_pinned)
        return [ref for ref in free if ref.label in self.labels or ref in launched]


def _term(operand: Operand, in_expression: bool) -> str:
    if not isinstance(operand, Variable):
        return operand[1]
    label = operand.ref.label
    return f"({label})" if in_expression and operand.operands and not label.endswith(")") else label


class VariablePlaces:
    """Variables in attributes, items, globals and cells.

    Only the instruction that the flow has announced gets or leaves a variable. Any other way to the place pins it.
    """

    def __init__(self, variables: Variables, source_of: Callable[[Place], tuple[str, Sequence[Ref], str]]) -> None:
        self._variables, self._held, self._source_of = variables, variables.held, source_of
        self._expected: tuple[Any, Any] | None = None
        self._stored: Variable | None = None
        self._loaded: Variable | None = None

    def expect(self, owner: Any, key: object, stored: Variable | None = None) -> None:
        self._expected, self._stored = (owner, key), stored

    def end_instruction(self) -> Variable | None:
        """The variable that the instruction loads, if any."""
        if self._stored is not None:
            self._variables.pin(self._stored)
        loaded, self._expected, self._stored, self._loaded = self._loaded, None, None, None
        return loaded

    def _is_expected(self, place: Place) -> bool:
        if self._expected is None or isinstance(place.owner, type):
            return False
        owner, key = self._expected
        return place.owner is owner and (place.key is key or (type(key) is str and place.key == key))

    def read(self, place: Place, is_first: bool, counts: bool) -> bool:
        """True if the instruction loads a variable, which needs no other guard."""
        variable = self._held.get(place.identity)
        if self._stored is not None or not self._is_expected(place):
            if variable is not None:
                self._variables.pin(self._held.pop(place.identity))
            return False
        if variable is None and is_first:
            variable = self._variables.root(places.get(place.holder, place.key), *self._source_of(place), counts)
            if variable is not None:
                variable.ref.place = place.identity
                self._held[place.identity] = variable
        self._loaded = variable
        return variable is not None

    def write(self, place: Place, may_hold: bool) -> bool:
        """True if the place holds a variable from now on, and did not before."""
        before = self._held.pop(place.identity, None)
        stored = self._stored if may_hold and self._is_expected(place) else None
        if stored is not None:
            self._held[place.identity], self._stored = stored, None
        if stored is not None or before is not None:
            self._variables.rewritten.add(place.identity)
        return stored is not None and before is None

    def expose(self, holder: Any) -> None:
        """C code may read any place of this dict."""
        for identity in [identity for identity in self._held if identity[0] == id(holder)]:
            self._variables.pin(self._held.pop(identity))
