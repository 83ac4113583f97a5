"""Accounts for reads and edits of a few items of an older list or deque, at a cost that ignores its length.

Edits are listed, for a replay to repeat. A later read is traced back through them to the item that the guard can see.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphcap._guards import places
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import NUMBERS
from graphcap._guards.refs import Ref
from graphcap._trace.variables.piles import Pile
from graphcap._trace.variables.variables import Variables

_ARGUMENTS = {
    **{"append": "v", "appendleft": "v", "extend": "s", "__iadd__": "s", "insert": "iv", "__setitem__": "iv"},
    **{"pop": "i", "popleft": "", "__delitem__": "i", "clear": "", "rotate": "i"},
}
"""These methods can be listed. Each letter stands for an argument: a value, a sequence of values, or an index."""
_ADD_AT_THE_END = ("append", "extend", "__iadd__")
_SHORT = 64
_MOST_STEPS = 16


class Edits:
    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.calls: list[tuple[str, tuple[Any, ...]]] = []
        self.new_at_end = 0
        """So many of the last items are the step's own."""
        self._origins: Any = None
        self._applied = 0
        self.has_pile = False
        """A pile stands for some of the added items, so a replay may have added any number of them."""

    def additions(self) -> tuple[Pile | None, list[Sequence[Any]]]:
        """Return the items that each of the latest calls has added at the end, and the pile just before those."""
        found: list[Sequence[Any]] = []
        for name, args in reversed(self.calls):
            if name not in _ADD_AT_THE_END or type(args[0]) is Pile:
                return args[0] if name in _ADD_AT_THE_END else None, found[::-1]
            found.append(args if name == "append" else args[0])
        return None, found[::-1]

    def replace_additions(self, pile: Pile, own: list[Any]) -> None:
        """List one call in place of those that have added ``own``. A rerun's sequence gets the replay's items."""
        older, additions = self.additions()
        self.calls[len(self.calls) - len(additions) - (older is not None) :] = [("extend", (pile,))]
        self.has_pile, self.new_at_end, self._origins, self._applied = True, 0, None, 0
        if len(own) == len(pile) and all(map(operator.is_, own, pile)):
            return
        container = self.ref.value
        for item in reversed(own):  # another thread may have appended in between
            if (at := next((at for at in range(-1, ~len(container), -1) if container[at] is item), None)) is not None:
                del container[at]
        container.extend(pile)

    def with_values(self, replace: Any, start: int = 0) -> list[tuple[str, list[Any]]]:
        """Return the calls, with ``replace(value)`` for each value that they store."""
        forms = {"i": lambda index: index, "v": replace, "s": lambda values: _replaced(values, replace)}
        return [
            (name, [forms[form](arg) for form, arg in zip(_ARGUMENTS[name], args, strict=False)])
            for name, args in self.calls[start:]
        ]

    def origin(self, index: int | slice, length: int) -> Any:
        """Return where items were when the call began with ``length`` of them, or None for the step's own."""
        if self._origins is None:
            value = self.ref.value
            self._origins = list(range(length)) if type(value) is list else type(value)(range(length), value.maxlen)
        for name, args in self.with_values(lambda _: None, self._applied):
            getattr(self._origins, name)(*args)
        self._applied = len(self.calls)
        return self._origins[index]


def _replaced(values: Any, replace: Any) -> Any:
    return values if type(values) is Pile else [*map(replace, values)]


class Sequences:
    def __init__(self, inputs: Inputs, variables: Variables, varied: set[tuple[int, Any]]) -> None:
        """``varied`` gets the place of each list in which an item has been made a variable."""
        self._inputs, self._variables, self._varied = inputs, variables, varied
        self.refuse_use: Callable[[str], None] = lambda label: None
        """This is told the label of a sequence if the step reads items of it that a pile stands for."""
        self.edits: dict[int, Edits] = {}
        self.seen: dict[tuple[int, int], tuple[Ref, Any]] = {}
        """These items are guarded. They go by the id of their sequence and their index at the start."""
        self._asked: set[tuple[int, str]] = set()
        self._cursors: dict[int, tuple[object, Ref, int]] = {}

    def _ask(self, ref: Ref, form: str, answer: object, label: str) -> None:
        if (id(ref.value), form) not in self._asked and id(ref.value) not in self._inputs.whole:
            self._asked.add((id(ref.value), form))
            self._inputs.learn(answer, form.format(ref.name), [ref], label, (id(ref.value), None))

    def note_any_read(self, container: object) -> None:
        """The step may read any of the items of a value."""
        if (edits := self.edits.get(id(container))) is not None and edits.has_pile:
            self.refuse_use(edits.ref.label)

    def fix_length(self, ref: Ref) -> int:
        """Guard the length that an edited sequence began with."""
        self.note_any_read(ref.value)
        length = len(self._inputs.before[id(ref.value)])
        self._ask(ref, "len({})", length, f"len({ref.label})")
        return length

    def read(self, ref: Ref, key: object, is_counter: bool = False) -> bool:
        """Guard the items at an index or a slice. Return False if the whole sequence has to be guarded instead."""
        container = ref.value
        if type(container) not in (list, tuple, collections.deque):
            return False
        if type(key) is int and -len(container) <= key < len(container):
            self._read_item(ref, key, is_counter)
            return True
        if type(key) is not slice or type(container) is collections.deque or len(container) <= _SHORT:
            return False
        bounds = (key.start, key.stop, key.step)
        if key.step == 0 or not all(bound is None or type(bound) is int for bound in bounds):
            return False
        indices = range(len(container))[key]
        if len(indices) > _SHORT:
            return False
        # Bounds that all count from one end give the same items at any length that has them.
        from_end = (key.start or 0) < 0 and (key.stop is None or key.stop < 0) and (key.step or 1) > 0
        from_start = (key.start or 0) >= 0 and (key.stop or 0) > 0 and (key.step or 1) > 0
        if id(container) in self.edits:
            if not (from_end and -key.start <= self.edits[id(container)].new_at_end):
                self.fix_length(ref)
        elif (from_end or from_start) and (needed := -key.start if from_end else key.stop) <= len(container):
            self._ask(ref, f"len({{}}) >= {needed}", True, f"len({ref.label})")
        else:
            self._ask(ref, "len({})", len(container), f"len({ref.label})")
        for index in indices:
            self._read_item(ref, index - len(container) if from_end else index)
        return True

    def read_changing(self, ref: Ref, index: int) -> None:
        """Make a variable of a number in a list, which is known to change."""
        self._read_item(ref, index, is_changing=True)

    def _read_item(self, ref: Ref, index: int, is_counter: bool = False, is_changing: bool = False) -> None:
        container, edits = ref.value, self.edits.get(id(ref.value))
        if id(container) in self._inputs.whole or (edits is not None and 0 < -index <= edits.new_at_end):
            return
        items = self._inputs.before.get(id(container), container)
        origin = index if edits is None else edits.origin(index, self.fix_length(ref))
        if origin is None or (id(container), origin) in self.seen:
            return
        source, label, place = f"{ref.name}[{origin}]", f"{ref.label}[{origin}]", (id(container), None)
        has_alias = (id(container), origin + (len(items) if origin < 0 else -len(items))) in self.seen
        item, made = items[origin], None
        if type(container) is list and type(item) in NUMBERS and not has_alias:
            made = self._variables.for_input(item, source, [ref], label, is_counter, place, is_changing)
        if made is not None:
            items[origin] = container[index] = made
            self._varied.add(place)
        elif id(item) in self._inputs.numbers:  # it has been made a variable by its index from the other end
            self._ask(ref, "len({})", len(items), f"len({ref.label})")
        else:
            self._inputs.learn(item, source, [ref], label, place)
        self.seen[id(container), origin] = ref, items[origin]

    def edit(self, ref: Ref, name: str, args: tuple[Any, ...], uses_result: bool) -> bool:
        """List a method call that is about to be made. Return False if it is not one that can be listed."""
        container, forms = ref.value, _ARGUMENTS.get(name)
        if type(container) not in (list, collections.deque) or forms is None or not hasattr(container, name):
            return False
        allowed = {"i": (int,), "s": (list, tuple)}
        if len(args) != len(forms) and (name, args) != ("pop", ()):
            return False
        if any(form in allowed and type(arg) not in allowed[form] for form, arg in zip(forms, args, strict=False)):
            return False
        if type(container) is not list and args and name in ("pop", "insert"):  # these may raise
            return False
        edits, takes = self.edits.get(id(container)), name in ("pop", "popleft", "__delitem__")
        index = args[0] if args else -(name == "pop")
        if takes or name == "__setitem__":
            if not -len(container) <= index < len(container):
                return False
            if edits is None:
                self._ask(ref, f"len({{}}) > {max(index, ~index)}", True, f"len({ref.label})")
            elif not 0 < -index <= edits.new_at_end:
                self.fix_length(ref)
            if uses_result and takes:
                self._read_item(ref, index)
        if edits is None:
            self._inputs.before[id(container)] = places.snapshot(container)
            edits = self.edits[id(container)] = Edits(ref)
        edits.calls.append((name, (tuple(args[0]),) if forms == "s" else args))
        if name == "append" or forms == "s":
            added = 1 if name == "append" else len(args[0])
            most = getattr(container, "maxlen", None)
            edits.new_at_end = edits.new_at_end + added if most is None else min(edits.new_at_end + added, most)
        elif name != "__setitem__":
            edits.new_at_end = max(edits.new_at_end - 1, 0) if takes and index == -1 else 0
        return True

    # A loop that ends early reads only a few items.

    def may_skim(self, container: Any) -> bool:
        is_plain = type(container) in (list, tuple, collections.deque, dict, collections.OrderedDict)
        return is_plain and id(container) in self._inputs.known and len(container) > _SHORT

    def is_skimming(self, iterator: object) -> bool:
        return id(iterator) in self._cursors

    def skim(self, iterator: object, container: Any, backwards: bool) -> None:
        self._cursors[id(iterator)] = iterator, self._inputs.known[id(container)], -backwards

    def advance(self, iterator: object) -> bool:
        """Guard the item that an iterator is about to give. Return False if that is not enough."""
        if id(iterator) not in self._cursors:
            return False
        _, ref, index = self._cursors[id(iterator)]
        if abs(index) > _MOST_STEPS or id(ref.value) in self._inputs.before:
            return False
        self._cursors[id(iterator)] = iterator, ref, index + (1 if index >= 0 else -1)
        form = f"{self._inputs.scope.constant(places.nth)}({{}}, {index})"
        self._ask(ref, form, places.nth(ref.value, index), f"item {index} of {ref.label}")
        return True

    def source_of(self, iterator: object) -> Any:
        """Return the container that an iterator skims, which the caller must now guard whole, or else the argument."""
        cursor = self._cursors.pop(id(iterator), None)
        self.note_any_read(source := iterator if cursor is None else cursor[1].value)
        return source
