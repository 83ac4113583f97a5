"""Lets a step keep objects in a dict by their ``id``, as ``copy.deepcopy`` does, though each call has other objects.

If all keys of a new dict are addresses, a look-up depends only on which objects are the same, which the guard can
check. So an address is a variable, which is pinned by any use but as a key of such a dict.
"""

from typing import Any

from graphcap._guards.kinds import Kind
from graphcap._guards.refs import Ref
from graphcap._trace.access import Access
from graphcap._trace.variables.variables import Variable, Variables

_MOST_KEYS, _MOST_ALIKE = 4096, 64
_ITEMS: type[Any] = type({}.items())


class Address(Variable):
    __slots__ = ("variables",)
    variables: Variables

    @property
    def source(self) -> str:
        self.variables.pin(self)
        return super().source


class Addresses:
    def __init__(self, access: Access) -> None:
        self._access, self._variables = access, access.variables
        self._made: dict[int, Address] = {}
        """These go by the ids of the numbers that stand for them."""
        self._older: dict[int, list[Ref]] = {}
        """The step has taken the addresses of these objects, which are listed by the id of their class."""

    def take(self, value: object) -> int:
        """Stand in for ``id``."""
        access, inputs, address = self._access, self._access.inputs, id(value)
        self._variables.pin_itself(value)
        if (owner := access.known.get(address)) is not None and owner.kind is not Kind.CONSTANT:
            ref = inputs.new_ref(address, f"id({owner.name})", [owner], f"the address of {owner.label}")
        else:
            ref = inputs.new_ref(address, str(address), (), "an address")
            access.take_address(value, as_a_variable=True)
        ref.varies = True
        variable = Address(ref.label, frozenset(), ref)
        variable.variables = self._variables
        access.address_variables.setdefault(address, []).append(variable)
        number: int = self._variables.add(variable, address)
        self._made[id(number)] = variable
        if ref.needs and not self._keep_apart(ref.needs[0]):
            self._variables.pin(variable)
        return number

    def _keep_apart(self, ref: Ref) -> bool:
        """Guard that an older object is none of the others whose addresses are variables. Return False for too many."""
        if ref.kind is Kind.TENSOR:  # every guard keeps those apart
            return True
        others = self._older.setdefault(id(type(ref.value)), [])
        if ref not in others and len(others) < _MOST_ALIKE:
            if others:
                self._access.inputs.require(
                    ref, " or ".join(f"{ref.name} is {each.name}" for each in others), [*others]
                )
            others.append(ref)
        return ref in others

    def use_key(self, container: Any, key: object) -> None:
        """Pin the variables on whose values it depends which entry of a container a key means."""
        if self._made and type(container) is dict and type(key) is not str:
            is_own = id(container) not in self._access.known and len(container) <= _MOST_KEYS
            if is_own and self._is_free(key) and all(map(self._is_free, container)):
                return
            self.pin_keys(container)
        self._variables.pin_within([key])

    def pin_keys(self, container: Any) -> None:
        """A dict's keys are about to meet others, which may be any numbers."""
        if self._made and type(container) is _ITEMS:
            self._variables.pin_within(key for key, _ in container if self._is_free(key))
        elif self._made and type(container) is dict and id(container) not in self._access.known:
            self._variables.pin_within(filter(self._is_free, container))

    def _is_free(self, key: object) -> bool:
        return id(key) in self._made and id(key) in self._variables.live
