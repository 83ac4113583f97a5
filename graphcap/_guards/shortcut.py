"""Speeds up large guards: if none of the objects on the way has been touched, all checks on them still hold.

One vectorised comparison stands in for a thousand checks. Objects that do get touched, by the step or its caller, are
taken out of it and checked as usual. The shortcut only ever says "hit"; anything else is left to the full guard.

The words vouch for which tensor a ref leads to, and for that tensor's attributes, but not for what torch keeps in it.
One call of torch's compares the layouts of all tensors.
"""

import types
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from graphcap import _torch
from graphcap._cpython import objects
from graphcap._cpython.objects import Words
from graphcap._guards.interpreted import interpret_checks
from graphcap._guards.kinds import Kind, is_native, receiver_of
from graphcap._guards.refs import Check, Compares, GlobalScope, Ref, compile_checks, in_order
from graphcap._warp.hooks.patcher import is_redirected

FEWEST_CHECKS = 64
_DEEPEST = 100
_MOST_REVISIONS = 12
_RUNS_BEFORE_COMPILING = 4
"""To compile a guard costs about as much as to interpret it so many times."""
_PLAIN_NATIVES = (object, types.SimpleNamespace, types.ModuleType)


def pays(checks: Sequence[Check]) -> bool:
    """Return whether a shortcut can help. Each level of depth costs a comparison, so a long chain of refs is slower."""
    return objects.HAS_VERSIONS and all(check.ref.depth <= _DEEPEST for check in checks)


def _lasts(function: types.FunctionType) -> bool:
    """Return whether a function is defined in a module or a class, so that holding it keeps nothing else alive."""
    return not function.__closure__ and "<" not in function.__code__.co_qualname


def _looks_into_a_tensor(ref: Ref) -> bool:
    """Return whether a ref uses a tensor in another way than as a key, or for an item of its ``__dict__``."""
    return any(need.kind is Kind.TENSOR and (ref.place is None or ref.place[0] == id(need.value)) for need in ref.needs)


class _Watch(NamedTuple):
    """A watch holds the words of one object, with the values that they had at the end of the traced call."""

    address: int
    direct: Words
    """These words can be read as long as the object lives."""
    indirect: Words
    """These words can be read only while the direct ones are unchanged, as a list's items can."""
    of_class: Words
    is_held: bool = False
    """True if the shortcut keeps the object alive, so that its words can be read before those of its parents."""


_Watches = dict[Ref, _Watch | None]
"""A ref has None if no words vouch for its object."""


class _Levels:
    """Sorts words into levels, so that none is read before earlier levels have shown that its object is alive."""

    def __init__(self, watches: _Watches, constants: Container[str]) -> None:
        self.words: list[Words] = [{}]
        self.owners: dict[int, list[Ref]] = {}
        self.by_address: list[Ref] = []
        """No parent's words vouch for these refs, so generated code must check that each leads to the old object."""
        self._watches, self._constants = watches, constants
        self._levels: dict[Ref, int | None] = {}
        self._added: set[Ref] = set()

    def cover(self, check: Check) -> bool:
        """Add the words that make a check needless, or return False if there are none."""
        refs = (check.ref, *check.needs)
        if check.compares is not Compares.IDENTITY and any(ref.kind is Kind.TENSOR for ref in refs):
            return False
        return self.vouch_for(*refs)

    def vouch_for(self, *refs: Ref) -> bool:
        """Add the words that show these refs to lead to the old objects, or return False if there are none."""
        for ref in refs:
            if self._watches[ref] is None or self._level(ref) is None:
                return False
        for ref in refs:
            self._add(ref)
        return True

    def _level(self, ref: Ref) -> int | None:
        """Return the level at which the object is known to be the old one, if its parents' words show that."""
        if ref not in self._levels:
            self._levels[ref] = 0 if ref.name == ref.source and ref.name in self._constants else None
            if ref.needs and all(self._watches[need] is not None for need in ref.needs):
                below = [self._level_after(need) for need in ref.needs]
                self._levels[ref] = None if None in below else max(below)  # type: ignore[type-var]
        return self._levels[ref]

    def _level_after(self, ref: Ref) -> int | None:
        """Return the level at which all of the object's own words have been compared."""
        watch, start = self._watches[ref], self._level(ref)
        assert watch is not None
        if start is None and (ref.is_copy or ref.name == ref.source or ref.kind is Kind.TENSOR):
            return None
        return (0 if watch.is_held else start or 0) + bool(watch.direct) + bool(watch.indirect)

    def _add(self, ref: Ref) -> None:
        watch = self._watches[ref]
        if ref in self._added or watch is None:
            return
        self._added.add(ref)
        start = self._level(ref)
        if start is None:
            self.by_address.append(ref)
        for need in ref.needs if start is not None else ():
            self._add(need)
        if not (watch.of_class or watch.direct or watch.indirect):
            return
        start = 0 if watch.is_held else start or 0
        self.words.extend({} for _ in range(start + 2 - len(self.words)))
        for level, words in ((0, watch.of_class), (start, watch.direct), (start + 1, watch.indirect)):
            self.words[level].update(words)
            for word in words:
                self.owners.setdefault(word, []).append(ref)


class Shortcut:
    def __init__(self, scope: GlobalScope, checks: Sequence[Check], wanted: Sequence[Ref], written: set[int]) -> None:
        """``written`` holds the ids of the containers, ``__dict__``s and other objects that the step has changed."""
        self._scope, self._checks, self._wanted = scope, checks, wanted
        self._watches: _Watches = {}
        self._held: list[Any] = []
        self._classes: dict[type, tuple[bool, Words]] = {}
        for check in checks:
            for ref in (check.ref, *check.needs):
                self._watch(ref, written)
        self._revisions = self._full_runs = 0
        self._full: Callable[..., Any] | None = None
        self._is_proven = False
        """True once the full guard has hit on these words. Another thread may have written before they were saved."""
        self._rest: Callable[..., Any] | None = None
        """This function checks what the words do not. It is made on first use, as many states are never met again."""

    def _watch(self, ref: Ref, written: set[int]) -> None:
        if ref in self._watches:
            return
        self._watches[ref] = self._watch_for(ref, written)
        for need in ref.needs:
            self._watch(need, written)

    def _watch_for(self, ref: Ref, written: set[int]) -> _Watch | None:
        value, cls = ref.value, type(ref.value)
        if ref.of_variable or ref.is_volatile or _looks_into_a_tensor(ref):
            return None
        is_hooked = cls is types.FunctionType and is_redirected(value)
        by_identity = is_hooked or (ref.kind is Kind.CONSTANT and ref.name != ref.source)
        stateless = ref.kind is Kind.VALUE or (cls is types.BuiltinFunctionType and receiver_of(value) is None)
        if stateless or by_identity or ref.is_copy:
            self._held.append(None if ref.is_copy else value)  # so that no other object can take its address
            return _Watch(id(value), {}, {}, {}, is_hooked and _lasts(value))
        if cls not in self._classes:
            natives = [base for base in cls.__mro__ if is_native(base) and base.__module__ != "typing"]
            self._classes[cls] = (all(base in _PLAIN_NATIVES for base in natives), objects.class_words(cls))
        is_plain, class_words = self._classes[cls]
        if ref.kind is Kind.TENSOR:
            is_plain = cls in _torch.tensors.PLAIN_CLASSES
        if ref.kind in (Kind.BYTES, Kind.OPAQUE) or id(value) in written:
            return None
        words = objects.words_of(value, is_plain)
        if words is None or (is_plain and id(object.__getattribute__(value, "__dict__")) in written):
            return None
        if ref.kind is Kind.ARRAY:  # nobody replaces an array's class or __dict__
            words = (words[1], {})
        is_held = ref.kind is Kind.ARRAY or (ref.kind is Kind.FUNCTION and _lasts(value))
        self._held += [value, vars(value) if ref.kind is Kind.ARRAY else None] if is_held else []
        return _Watch(id(value), *words, class_words, is_held)

    def _revise(self) -> Callable[..., Any]:
        """Split the checks into those that the words vouch for and the rest, and compile the rest."""
        levels = _Levels(self._watches, self._scope.names)
        rest, layouts = list[Check](), [check for check in self._checks if check.compares is Compares.LAYOUT]
        for check in self._checks:
            if check.compares is Compares.LAYOUT:
                rest += [self._together(layouts)] if check is layouts[0] else []
            elif check.compares is Compares.DISTINCTNESS:
                rest += self._distinct_from_the_old(check, levels)
            elif not levels.cover(check):
                rest.append(check)
        self._owners, self._by_address = levels.owners, levels.by_address
        moved = [Check(ref, f"id({ref.name}) != {self._watches[ref].address}", (), None) for ref in self._by_address]  # type: ignore[union-attr]
        self._changed = objects.comparison(levels.words)
        self._rest = compile_checks(self._scope, [*moved, *rest], self._wanted)
        return self._rest

    def _together(self, checks: Sequence[Check]) -> Check:
        """Return one check in place of these checks of tensors' layouts."""
        refs, each = [check.ref for check in checks], [check.fails for check in checks]
        fails = _torch.checks.any_mismatch([ref.name for ref in refs], each, self._scope.constant)
        return Check(refs[0], fails, refs, None)

    def _distinct_from_the_old(self, check: Check, levels: _Levels) -> list[Check]:
        """The objects for which the words vouch are distinct as they were, so only the others are compared."""
        others = [ref for ref in check.needs if not levels.vouch_for(ref)]
        if not others:
            return []
        old = frozenset(self._watches[ref].address for ref in {*check.needs}.difference(others))  # type: ignore[union-attr]
        ids = ", ".join(f"id({ref.name})" for ref in others)
        return [Check(others[-1], f"len({{{ids}}} - {self._scope.constant(old)}) != {len(others)}", others, None)]

    def _without_shortcut(self, *call: Any) -> Any:
        """Run the full guard. In most states only the first call needs it, so it is not compiled before it is hot."""
        self._full_runs += 1
        if self._full_runs <= _RUNS_BEFORE_COMPILING:
            return interpret_checks(self._scope, self._checks, self._wanted, *call)
        self._full = compile_checks(self._scope, self._checks, self._wanted)
        return self._full(*call)

    def _with_all_below(self, replaced: Sequence[Ref]) -> list[Ref]:
        """A new object is likely to hold new objects, each of which would take a revision of its own."""
        found = set(replaced)
        for ref in in_order(self._watches, set()):
            found.update([] if found.isdisjoint(ref.needs) else [ref])
        return list(found)

    def check(self, function: Any, args: object, kwargs: object) -> Any:
        found = (self._rest or self._revise())(function, args, kwargs)
        changed = self._changed() if type(found) is list else ()
        if type(found) is list and not changed and self._is_proven:
            return found
        verdict = (self._full or self._without_shortcut)(function, args, kwargs)
        if type(verdict) is list and type(found) is list and not changed:
            self._is_proven = not self._changed()
        elif type(verdict) is list and self._revisions < _MOST_REVISIONS:  # a change that does not matter to the step
            self._revisions += 1
            culprits = [ref for word in changed for ref in self._owners[word]]
            culprits = culprits or self._with_all_below(self._by_address[found[0] : found[0] + 1])
            self._watches.update(dict.fromkeys(self._watches if self._revisions == _MOST_REVISIONS else culprits))
            self._revise()
        return verdict
