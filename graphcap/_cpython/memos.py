"""Keeps facts about objects such as classes and code, each no longer than its object lives."""

import functools
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

Memo = dict[int, tuple[T, weakref.ref[Any]]]
"""A memo goes by ``id``. Unlike a ``WeakKeyDictionary`` it runs no Python on a hit, and hashes no code object."""


def keep(memo: Memo[T], subject: object, fact: T) -> T:
    # The callback is all in C, so no interrupt can leave the fact behind for the next object at this address.
    memo[id(subject)] = fact, weakref.ref(subject, functools.partial(memo.pop, id(subject)))
    return fact
