"""Lets the rerun after a side exit read what the replay read, though another thread or a handler has written since.

Up to the exit, the body must take the way that the replay took. So each trace lists the plain values that it reads and
the lengths of containers, and a rerun gets those in place of what is there now. Nothing is written back.
"""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any

from graphcap._cpython import frames
from graphcap._cpython.answers import answer
from graphcap._cpython.bytecode import Entry, Instruction, result_slot, table_of
from graphcap._cpython.frames import OBJECTS
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.paths import Ref
from graphcap._guards.places import MISSING, Place
from graphcap._trace.access import Access
from graphcap._trace.journal import unchanged
from graphcap._trace.takeover.fingerprints import Paths
from graphcap._variables.log import Log
from graphcap._variables.script import Script

Readings = Mapping[Hashable, object]
"""By the number of an owner's path and a key. A ``Ref`` stands for a variable, whose value the guard gives."""

_LENGTH = object()
_SIZED = (list, dict, set, collections.deque)
READS = frozenset("load_attribute load_global load_cell load_item truth get_iterator call".split())
"""The handlers of the instructions that it looks at."""


class Recall:
    def __init__(self, access: Access, paths: Paths, script: Script, log: Log | None) -> None:
        self._access, self._paths, self._script, self._log = access, paths, script, log
        self._first: dict[tuple[int, Any], tuple[Ref, object]] = {}

    def readings(self) -> Readings:
        return {(self._paths.of(owner), key): value for (_, key), (owner, value) in self._first.items()}

    def before(self, frame: FrameType, entry: Entry, base: int, new_paths: list[Ref]) -> Callable[[], None] | None:
        """An instruction has been accounted for, with these paths, and is about to run. Returns what to do after it."""
        top = base + entry[1]
        owner, key, is_attribute = _read_by(frame, entry, top, base)
        if (ref := self._access.known.get(id(owner))) is None or ref.loose:
            return None
        if (now := self._now(owner, key, is_attribute)) is MISSING:
            return None
        if new_paths and _is_plain(now) and not any(path.loose for path in new_paths):
            variable = next((path for path in new_paths if path.varies), None)
            self._first.setdefault((id(owner), key), (ref, variable or now))
        # What another thread has added to a count must stay.
        if self._log is None or not self._script.is_catching_up or _counts(entry):
            return None
        if (old := self._log.readings.get((self._paths.of(ref), key), MISSING)) is MISSING:
            return None
        expected = now if unchanged(old, now) else self._like(old, now)
        if expected is not now:
            self._script.changed_meanwhile = f"{ref.label}.{key}".lstrip(".") if type(key) is str else ref.label
        instruction = table_of(frame.f_code).instructions[frame.f_lasti]
        if key is not _LENGTH:
            return functools.partial(frames.replace, result_slot(instruction, top), expected)
        if expected != now:
            _answer_for_length(owner, expected, entry[0], instruction, top)
        return None

    def _now(self, owner: Any, key: Any, is_attribute: bool) -> object:
        """``MISSING`` if the step has written it, or if Python would compute it."""
        access, cls = self._access, type(owner)
        if key is _LENGTH or (cls is list and not is_attribute):
            if id(owner) in access.inputs.before:
                return MISSING
            return len(owner) if key is _LENGTH else next(iter(owner[key : key + 1 or None]), MISSING)
        inherited = places.lookup(owner if isinstance(owner, type) else cls, key) if is_attribute else MISSING
        if not is_attribute or isinstance(owner, type):
            place = Place(owner, owner, key, is_attribute)
        elif type(inherited) is types.MemberDescriptorType or cls is types.CellType:
            place, inherited = places.slot(owner, key), MISSING
        elif (
            kind_of(owner) not in (Kind.OBJECT, Kind.CONSTANT)
            or hasattr(type(inherited), "__get__")
            or places.is_overridden(cls, "__getattribute__")
            or (holder := places.instance_dict(owner)) is None
        ):
            return MISSING
        else:
            place = Place(owner, holder, key, True)
        if place.identity in access.written or id(place.holder) in access.mutated or access.unplaced_writes:
            return MISSING
        value = places.get(place.holder, place.key)
        value = inherited if value is MISSING else value
        return MISSING if is_attribute and hasattr(type(value), "__get__") else value

    def _like(self, old: Any, now: Any) -> object:
        """The old value, as the variable that the new one has been made."""
        variables = self._access.variables
        if type(old) is tuple and type(now) is tuple and len(old) == len(now) and variables.holds_any(now):
            return tuple(map(self._like, old, now))
        variable = variables.live.get(id(now))
        return old if variable is None or type(old) is not type(now) else variables.add(variable, old)


def _is_plain(value: object) -> bool:
    is_data = kind_of(value) is Kind.CONSTANT and not callable(value) and not isinstance(value, types.ModuleType)
    return is_data or kind_of(value) is Kind.VALUE


def _counts(entry: Entry) -> bool:
    """Whether the step is about to add to what it loads."""
    name, _, argument = entry
    return name.startswith("load") and bool(argument if name == "load_item" else argument[1])


def _read_by(frame: FrameType, entry: Entry, top: int, base: int) -> tuple[Any, Any, bool]:
    """The owner and the key, and whether that names an attribute. The owner is ``MISSING`` for any other read."""
    name, _, argument = entry
    if name == "load_attribute":
        return OBJECTS[top], argument[0], True
    if name == "load_global":
        return frame.f_globals, argument[0], False
    if name == "load_cell":
        return OBJECTS[base + argument[0]], "cell_contents", True
    if name == "call":
        function, *operands = frames.present(top - argument[0] - 1, top)
        if function is getattr and len(operands) > 1 and type(operands[1]) is str:
            return operands[0], operands[1], True
        operands = operands[:2] if function is dict.get else operands[:1] if function is len else []
    else:
        operands = frames.present(top - (name == "load_item"), top)
    if len(operands) == 1 and type(operands[0]) in _SIZED:
        return operands[0], _LENGTH, False
    if len(operands) == 2 and (type(operands[0]), type(operands[1])) in ((dict, str), (dict, int), (list, int)):
        return operands[0], operands[1], False
    return MISSING, None, False


def _answer_for_length(container: Any, length: Any, handler: str, instruction: Instruction, top: int) -> None:
    """Other threads mostly add items at the end."""
    if handler == "call":
        frames.replace(top, range(length))
    elif handler == "get_iterator":
        frames.replace(top, list(itertools.islice(container, length)))
    elif "OR_POP" not in instruction.name:
        answer(top, lambda: length > 0)
