"""Finds the changing numbers in a list or a dict that the step may go on to read whole.

Native code that reads a container has pinned the variables in it before the tracer accounts for that read. So its
numbers have to become variables earlier, when an instruction first loads the container.
"""

from collections.abc import Iterator
from typing import Any

from graphcap._guards.inputs import item_label
from graphcap._guards.kinds import NUMBERS
from graphcap._guards.refs import Ref

MOST_ITEMS = 1024


def changing_in(ref: Ref, labels: frozenset[str]) -> Iterator[Any]:
    """Yield the keys or indices of the numbers that have been seen to change, alone or as parts of the container."""
    container, prefix = ref.value, ref.label.removesuffix("__dict__")
    if not 0 < len(container) <= MOST_ITEMS or not any(label.startswith(prefix) for label in labels):
        return
    for key, item in list(container.items() if type(container) is dict else enumerate(container)):
        is_plain = type(item) in NUMBERS and type(key) in (str, int)
        if is_plain and (ref.label in labels or item_label(ref.label, key) in labels):
            yield key
