"""Makes a call's new tape out of the one that it replaces, if the program can no longer tell the difference.

A tape has thousands of lists, closures and arrays. Building them for each replay, freeing the old ones and collecting
garbage among them takes longer than the graph runs. But the old tape usually dies untouched when the new one is stored.
Its parts are then equal to those that would be built, so only the contents of its temporaries need to be copied again.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import warp as wp

from graphcap._cpython.objects import HAS_VERSIONS
from graphcap._cpython.references import death_can_be_noticed, is_held_only_by
from graphcap._cpython.untouched import Untouched
from graphcap._guards.kinds import Kind, is_native, kind_of
from graphcap._guards.refs import GlobalScope
from graphcap._lower.recipe import Recipe
from graphcap._warp.runtime import any_warp_capture, wait_as_a_free_does

_FEWEST_LINES = 100
_FIRST_PATIENCE = 3
"""So many tapes are built before one is watched."""
_RENEWALS_TO_PAY = 16
"""Starting to watch a tape costs about as much as building this many."""
_RESULTS = re.compile(r"\br\d+\b")


class Copier(Protocol):
    def refill(self, address: int) -> None:
        """Copy the same memory again, into a copy that was made earlier."""


class Renewal:
    """Gives each call its tape. It holds no part of any tape, so each dies when it would have died eagerly."""

    def __init__(self, recipe: Recipe, used: Sequence[int], copiers: Mapping[str, Copier], device: wp.Device) -> None:
        """The recipe builds a tape from the guard's values at ``used``. It names the copy that each copier makes."""
        self._recipe, self._used, self._copiers, self._device = recipe, used, copiers, device
        self._last: tuple[Untouched, list[int], list[tuple[Copier, int]]] | None = None
        """This has the watch on the last tape, the ids of the older objects on it, and its copies of temporaries."""
        self._builds, self._patience, self._streak = 0, _FIRST_PATIENCE, 0

    def __call__(self, found: Sequence[object], holder: dict[str, Any], key: str) -> wp.Tape:
        """Return a tape that the caller is about to store as ``holder[key]``."""
        if self._last is not None and (tape := self._renewed(found, holder, key)) is not None:
            self._streak += 1
            return tape
        if self._streak >= _RENEWALS_TO_PAY:
            self._builds, self._patience = 0, _FIRST_PATIENCE
        self._last, self._builds, self._streak = None, self._builds + 1, 0
        if self._builds <= self._patience or not HAS_VERSIONS:
            return self._recipe(found)
        self._builds, self._patience = 0, 4 * self._patience  # a caller who keeps or edits each tape pays ever less
        return self._watched(found)

    def _older(self, found: Sequence[object]) -> list[int]:
        return list(map(id, map(found.__getitem__, self._used)))

    def _watched(self, found: Sequence[object]) -> wp.Tape:
        made = self._recipe.everything(found)
        tape, copies = (
            made.pop(self._recipe.result),
            [(copier, made[name].ptr) for name, copier in self._copiers.items()],
        )
        # A number that was only copied into a struct is made too, but is no part of the tape.
        kept = (name for name in made if name[0] == "r" and not is_held_only_by(partial(made.get, name), [made]))
        parts = {id(made[name]) for name in kept if kind_of(made[name]) is not Kind.VALUE}
        made.clear()
        watch, older = Untouched(id(vars(tape)), _is_plain), self._older(found)
        # A tensor can move while it stays the same object, and an array over it would not follow.
        has_tensors = any(kind_of(found[at]) is Kind.TENSOR for at in self._used)
        if watch.covers(parts, older) and not has_tensors:
            self._last = watch, older, copies
        return tape

    def _renewed(self, found: Sequence[object], holder: dict[str, Any], key: str) -> wp.Tape | None:
        assert self._last is not None
        (watch, older, copies), old = self._last, holder.get(key)
        is_about_to_die = is_held_only_by(lambda: old, (holder, "old")) and not death_can_be_noticed(old)
        if type(old) is not wp.Tape or not is_about_to_die or any_warp_capture():
            return None
        if self._older(found) != older or not watch.holds(id(vars(old))):
            return None
        if copies:
            wait_as_a_free_does(self._device)
        for copier, address in copies:
            copier.refill(address)
        tape = object.__new__(wp.Tape)
        tape.__dict__ = vars(old)
        return tape


def _is_plain(cls: type) -> bool:
    """Return whether instances have only attributes, and nothing that the program could miss happens when one dies."""
    is_python = not any(map(is_native, (base for base in cls.__mro__[:-1] if base.__module__ != "typing")))
    return is_python and (cls is wp.array or not hasattr(cls, "__del__"))


def renewal_of(
    scope: GlobalScope,
    lines: Sequence[str],
    others: Sequence[str],
    root: str,
    wanted: Sequence[str],
    copiers: Mapping[str, Copier],
    device: wp.Device,
) -> Renewal | None:
    """Return a renewal for the tape that ``lines`` build as ``root``, unless the ``others`` use a part of that."""
    if len(lines) < _FEWEST_LINES or any("r[" in line for line in lines):  # the results of statements are new each time
        return None
    recipe = Recipe(scope, lines, wanted, root)
    if recipe.names.intersection(_RESULTS.findall("\n".join(others))) - {root}:
        return None
    used = [at for at, name in enumerate(wanted) if name in recipe.names]
    return Renewal(recipe, used, {name: copier for name, copier in copiers.items() if name in recipe.names}, device)
