"""Variables in attributes, items, globals and cells.

Only the plain instruction that the flow has announced gets or leaves a variable. Any other way to the place pins it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphcap._observe import places
from graphcap._observe.paths import Ref
from graphcap._observe.places import Place
from graphcap._observe.variables import Variable, Variables


class VariablePlaces:
    def __init__(self, variables: Variables, source_of: Callable[[Place], tuple[str, Sequence[Ref], str]]) -> None:
        self._variables, self._held, self._source_of = variables, variables.held, source_of
        self._expected: tuple[Any, Any] | None = None
        self._stored: Variable | None = None
        self._loaded: Variable | None = None

    def expect(self, owner: Any, key: Any, stored: Variable | None = None) -> None:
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
