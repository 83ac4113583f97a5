"""Speeds up large guards: if none of the objects on the way has been touched, all checks on them still hold.

One vectorised comparison stands in for a thousand checks. Objects that do get touched, by the step or its caller, are
taken out of it and checked as usual. The shortcut only ever says "hit"; anything else is left to the full guard.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

from graphcap._cpython import objects
from graphcap._cpython.objects import Words
from graphcap._guards.kinds import Kind, is_native, receiver_of
from graphcap._guards.refs import Check, GlobalScope, Ref, compile_checks
from graphcap._warp.hooks.patcher import is_redirected

FEWEST_CHECKS = 120
_DEEPEST = 100
_MOST_REVISIONS = 12
_PLAIN_NATIVES = (object, types.SimpleNamespace, types.ModuleType)


def pays(checks: Sequence[Check]) -> bool:
    """Each step along a path takes a comparison of its own, so a long chain is quicker without."""
    return objects.HAS_VERSIONS and all(check.ref.depth <= _DEEPEST for check in checks)


class _State:
    """These are the words of one object, with their values at the end of the recorded call."""

    __slots__ = ("address", "far", "is_held", "lasting", "near")

    def __init__(self, ref: Ref, near: Words, far: Words, class_words: Words) -> None:
        self.address = id(ref.value)
        self.is_held = ref.kind is Kind.ARRAY or (
            ref.kind is Kind.FUNCTION and not ref.value.__closure__ and "<" not in ref.value.__code__.co_qualname
        )
        self.near, self.far, self.lasting = near, far, class_words


class Shortcut:
    def __init__(self, scope: GlobalScope, checks: Sequence[Check], wanted: Sequence[Ref], written: set[int]) -> None:
        """``written`` holds the ids of the containers, ``__dict__``s and other objects that the step has changed."""
        self._scope, self._checks, self._wanted = scope, checks, wanted
        self._states: dict[Ref, _State | None] = {}
        self._held: list[Any] = []
        self._classes: dict[type, tuple[bool, Words]] = {}
        for check in checks:
            for ref in (check.ref, *check.needs):
                self._survey(ref, written)
        self._revisions = 0
        self._full: Callable[..., Any] | None = None
        self._is_proven = False
        """The full guard has hit on these very words. Another thread may have written between a read and the survey."""
        self._rest: Callable[..., Any] | None = None
        """This checks what the words do not. It is made on the first check, as many a state is never met again."""

    def _survey(self, ref: Ref, written: set[int]) -> None:
        if ref in self._states:
            return
        self._states[ref] = self._state_of(ref, written)
        for need in ref.needs:
            self._survey(need, written)

    def _state_of(self, ref: Ref, written: set[int]) -> _State | None:
        value, cls = ref.value, type(ref.value)
        if ref.of_variable or ref.is_volatile:
            return None
        is_hooked = cls is types.FunctionType and is_redirected(value)
        by_identity = is_hooked or (ref.kind is Kind.CONSTANT and ref.name != ref.source)
        stateless = ref.kind is Kind.VALUE or (cls is types.BuiltinFunctionType and receiver_of(value) is None)
        if stateless or by_identity or ref.is_copy:
            self._held.append(None if ref.is_copy else value)  # so that no other object can take its address
            return _State(ref, {}, {}, {})
        if cls not in self._classes:
            natives = [base for base in cls.__mro__ if is_native(base) and base.__module__ != "typing"]
            self._classes[cls] = (all(base in _PLAIN_NATIVES for base in natives), objects.class_words(cls))
        is_plain, class_words = self._classes[cls]
        if ref.kind in (Kind.TENSOR, Kind.BYTES, Kind.OPAQUE) or id(value) in written:
            return None
        words = objects.words_of(value, is_plain)
        if words is None or (is_plain and id(object.__getattribute__(value, "__dict__")) in written):
            return None
        if ref.kind is Kind.ARRAY:  # nobody replaces an array's class or __dict__
            words = (words[1], {})
        state = _State(ref, *words, class_words)
        self._held += [value, vars(value) if ref.kind is Kind.ARRAY else None] if state.is_held else []
        return state

    def _revise(self) -> Callable[..., Any]:
        """Split the checks into those that the words vouch for and the rest."""
        depths: dict[Ref, int | None] = {}
        levels: list[Words] = [{}]
        self._owners: dict[int, list[Ref]] = {}
        used: set[Ref] = set()
        self._pins: list[Ref] = []

        def depth(ref: Ref) -> int | None:
            """Return the level at which the object is known to be the old one, if its parents' words show that."""
            if ref not in depths:
                depths[ref] = 0 if ref.name == ref.source and ref.name in self._scope.names else None
                if ref.needs and all(self._states[need] is not None for need in ref.needs):
                    below = [reach(need) for need in ref.needs]
                    depths[ref] = None if None in below else max(below)  # type: ignore[type-var]
            return depths[ref]

        def reach(ref: Ref) -> int | None:
            state, start = self._states[ref], depth(ref)
            assert state is not None
            if start is None and (ref.is_copy or ref.name == ref.source):
                return None
            return (0 if state.is_held else start or 0) + bool(state.near) + bool(state.far)

        def use(ref: Ref) -> None:
            state = self._states[ref]
            if ref in used or state is None:
                return
            used.add(ref)
            start = depth(ref)
            if start is None:
                self._pins.append(ref)
            for need in ref.needs if start is not None else ():
                use(need)
            start = 0 if state.is_held else start or 0
            levels.extend({} for _ in range(start + 2 - len(levels)))
            for level, words in ((0, state.lasting), (start, state.near), (start + 1, state.far)):
                levels[level].update(words)
                for word in words:
                    self._owners.setdefault(word, []).append(ref)

        rest = []
        for check in self._checks:
            refs = (check.ref, *check.needs)
            if all(self._states[ref] is not None and depth(ref) is not None for ref in refs):
                for ref in refs:
                    use(ref)
            else:
                rest.append(check)
        pins = [Check(ref, f"id({ref.name}) != {self._states[ref].address}", (), None) for ref in self._pins]  # type: ignore[union-attr]
        self._changed = objects.comparison(levels)
        self._rest = compile_checks(self._scope, [*pins, *rest], self._wanted)
        return self._rest

    def check(self, function: Any, args: object, kwargs: object) -> Any:
        found = (self._rest or self._revise())(function, args, kwargs)
        changed = self._changed() if type(found) is list else ()
        if type(found) is list and not changed and self._is_proven:
            return found
        if self._full is None:
            self._full = compile_checks(self._scope, self._checks, self._wanted)
        verdict = self._full(function, args, kwargs)
        if type(verdict) is list and type(found) is list and not changed:
            self._is_proven = not self._changed()
        elif type(verdict) is list and self._revisions < _MOST_REVISIONS:  # a change that does not matter to the step
            self._revisions += 1
            culprits = [ref for word in changed for ref in self._owners[word]] or self._pins[found[0] : found[0] + 1]
            self._states.update(dict.fromkeys(self._states if self._revisions == _MOST_REVISIONS else culprits))
            self._revise()
        return verdict
