"""Notes what a rehearsed conditional body does to Python state, so that it can be judged and undone."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from graphcap._cpython.references import is_held_only_by
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of, same_value
from graphcap._warp import warp_types


class _Entry:
    __slots__ = ("is_keyed", "label", "now", "old", "owner", "undo")

    def __init__(self, owner: Any, label: str, now: Callable[[Any], list[Any]], undo: Callable[..., None]) -> None:
        self.owner, self.label, self.now, self.undo = owner, label, now, undo
        self.old = now(owner)
        self.is_keyed = False
        """It is an item whose key is no mere name."""

    def changed(self) -> bool:
        return not same_items(self.old, self.now(self.owner))

    def only_remembers_a_definition(self) -> bool:
        """A kernel cache may be filled by a body that would not have run, if a later call would fill in the same.

        One that encloses no value would be the same, and so would one that is kept under what it was made for.
        """
        new = self.now(self.owner)
        was_empty = len(self.old) == len(new) == 1 and (self.old[0] is places.MISSING or self.old[0] is None)
        made = new[0] if was_empty and type(new[0]) in (tuple, list) else new
        if not was_empty or not made or not all(isinstance(item, warp_types.DEFINITIONS) for item in made):
            return False
        cells = (cell for item in made for cell in getattr(getattr(item, "func", None), "__closure__", None) or ())
        return self.is_keyed or all(kind_of(places.get(cell, "cell_contents")) is not Kind.VALUE for cell in cells)


def unchanged(old: Any, new: object) -> bool:
    return old is new or (kind_of(old) is Kind.VALUE and same_value(old, new))


def same_items(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(unchanged, old, new))


class Journal:
    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], _Entry] = {}
        self.iterators: set[Any] = set()
        """This holds the code of generators made in the body, and the ids of its other iterators."""

    def note_place(self, owner: Any, holder: object, key: object, label: str | None) -> None:
        if (id(holder), key) not in self._entries:
            reach = _itself if holder is owner else places.instance_dict
            name = "a variable of the enclosing function" if key == "cell_contents" else f"{type(owner).__name__}.{key}"
            self._entries[id(holder), key] = _Entry(
                owner,
                label or name,
                lambda owner: [places.get(reach(owner), key)],
                lambda owner, old: places.put(reach(owner), key, old[0]),
            )
            self._entries[id(holder), key].is_keyed = not isinstance(key, str)

    def note_container(self, container: Any, label: str | None) -> None:
        self._note(container, label, places.snapshot, places.restore)

    def note_raw(self, value: Any, label: str | None) -> None:
        if isinstance(value, warp_types.STRUCT_VALUE):
            self._note(value, label, _struct_state, _restore_struct)
        else:
            self._note(value, label, lambda value: [warp_types.raw_value(value)], _restore_raw)

    def _note(self, owner: Any, label: str | None, now: Callable[[Any], list[Any]], undo: Callable[..., None]) -> None:
        if (id(owner), places.MISSING) not in self._entries:
            self._entries[id(owner), places.MISSING] = _Entry(owner, label or f"a {type(owner).__name__}", now, undo)

    def lasting_change(self) -> str | None:
        """Return the name of something that the body left changed, and that is still alive."""
        entries = self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if entry.changed() and not entry.only_remembers_a_definition()
        }
        while dead := _of_dead_owners(entries):  # to drop one object may release others
            for key in dead:
                del entries[key]
        return next((entry.label for entry in entries.values()), None)

    def adopt(self, inner: "Journal") -> None:
        """Take over the changes that an inner body has left in place."""
        self._entries = {**self._entries, **{key: e for key, e in inner._entries.items() if key not in self._entries}}

    def undo(self) -> None:
        for entry in reversed(self._entries.values()):
            entry.undo(entry.owner, entry.old)


def _of_dead_owners(entries: dict[tuple[int, Any], _Entry]) -> list[tuple[int, Any]]:
    """Return the keys of the entries whose owner nothing else refers to. Such an object was made in the body."""
    by_owner = collections.defaultdict(list)
    for key, entry in entries.items():
        by_owner[id(entry.owner)].append(key)
    return [
        key
        for keys in by_owner.values()
        if is_held_only_by(functools.partial(getattr, entries[keys[0]], "owner"), keys)
        for key in keys
    ]


def _itself(owner: Any) -> Any:
    return owner


def _restore_raw(value: Any, old: list[Any]) -> None:
    warp_types.set_raw_value(value, old[0])


def _struct_state(value: Any) -> list[Any]:
    return [warp_types.raw_value(warp_types.struct_memory(value)), *places.snapshot(vars(value))]


def _restore_struct(value: Any, old: list[Any]) -> None:
    warp_types.set_raw_value(warp_types.struct_memory(value), old[0])
    places.restore(vars(value), old[1:])
