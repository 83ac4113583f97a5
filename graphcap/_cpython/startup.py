"""Checks once, against the running interpreter, all that this folder assumes about its memory.

Each check compares addresses before it follows one, so that another layout gives an error and not a crash.
"""

import functools
import sys
from typing import Any

from graphcap._cpython import objects
from graphcap._cpython._memory import ADDRESSES, WORDS, first_local, function_slot
from graphcap._cpython.references import is_held_only_by
from graphcap._cpython.stack import Stack
from graphcap.errors import GraphcapError


def _frames_fit(marker: object = "a marker") -> bool:
    frame = sys._getframe()
    return [ADDRESSES[first_local(frame)], ADDRESSES[function_slot(frame)]] == [id(marker), id(_frames_fit)]


def _stacks_fit() -> bool:
    old, new = [object()], [object()]

    def look_at_caller(*args: Any, **kwargs: Any) -> bool:
        stack = Stack(frame := sys._getframe(1))
        if (instruction := stack.table[frame.f_lasti]) is None:
            return False
        stack.instruction, below = instruction, instruction.operands
        if ADDRESSES[first_local(frame) + instruction.top - below] != id(old[0]):
            return False
        stack.replace(below, new[0])
        return stack.call() == (callee, list(args), kwargs) and stack.callee() is callee

    callee = functools.partial(look_at_caller)  # a call through C leaves its operands on the stack while it runs
    if [old[0], callee(1, key=2), old[0], callee(*old, **{"key": 2})] != [new[0], True, new[0], True]:
        return False
    return is_held_only_by(lambda: old[0], [old]) and is_held_only_by(lambda: new[0], [new])


def _references_fit() -> bool:
    holder = [object()]
    return is_held_only_by(lambda: holder[0], [holder]) and not is_held_only_by(lambda: holder[0], [])


def _tuples_fit() -> bool:
    first, second = object(), object()
    items = (first, second)
    if WORDS[objects._item_slot(items, 1)] != id(second):
        return False
    objects.replace_item(items, 1, first)
    return items == (first, first)


def _numbers_fit() -> bool:
    values = (-5, 0, 1, 256, 257, 2**40, 0.5)
    copies = [objects.distinct(value) for value in values]
    return repr(copies) == repr(list(values)) and set(map(id, copies)).isdisjoint(map(id, values))


def _versions_fit() -> bool:
    """A dict's version must change when a value is replaced, and an object's words when an attribute is."""
    if not objects.HAS_VERSIONS:
        return True
    owner, items = type("Owner", (), {})(), [1]
    owner.value = 1
    changes = (
        (vars(owner), functools.partial(setattr, owner, "value", 2)),
        (owner, functools.partial(setattr, owner, "value", 3)),
        (type(owner), functools.partial(setattr, type(owner), "value", 1)),
        (items, functools.partial(items.__setitem__, 0, 2)),
    )
    for value, change in changes:
        changed = objects.comparison(objects.words_of(value, is_plain_object=True) or ())
        is_quiet = not changed()
        change()
        if not is_quiet or not changed():
            return False
    return True


_CHECKS = {
    "frames": _frames_fit,
    "reference counts": _references_fit,
    "value stacks": _stacks_fit,
    "tuples": _tuples_fit,
    "numbers": _numbers_fit,
    "dict versions": _versions_fit,
}


def check_interpreter() -> None:
    for subject, fits in _CHECKS.items():
        if not fits():
            raise GraphcapError(
                f"graphcap cannot run on this build of Python ({sys.version}): its {subject} are not laid out as in "
                "CPython's releases. Use a standard build."
            )
