"""Notes the arguments and results of a trace's trusted calls, as text that two traces can compare."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import CONTAINERS, Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Line
from graphcap._warp import warp_types

_MOST_PARTS = 4096


class TrustedCall(NamedTuple):
    name: str
    where: Line | None
    given: str
    callee: int
    """This is the id of its function, which the stage's options keep alive."""


class TrustedOutcome(NamedTuple):
    text: str
    value: Any = places.MISSING
    """This is the result itself, if it cannot change."""
    writes: bool = False


TrustedCalls = dict[TrustedCall, list[TrustedOutcome]]


def insides(value: Any) -> list[Any] | None:
    """Return all that a container or a plain object holds, or None if that cannot be told."""
    kind = kind_of(value)
    if kind not in (*CONTAINERS, Kind.OBJECT):
        return None
    is_plain = places.instance_dict(value) is not None and not hasattr(type(value), "__slots__")
    if kind is Kind.OBJECT and (not is_plain or callable(value) or isinstance(value, BaseException)):
        return None
    items = places.snapshot(value) if kind in CONTAINERS else []
    return [*items, *(places.instance_dict(value) or {}).values()]


def parts_of(values: Sequence[Any], closed: Mapping[int, object]) -> Iterator[Any]:
    """Yield the values and all that they hold, breadth first. Objects whose ids are in ``closed`` are not entered."""
    todo, seen = list(values), set[int]()
    for value in todo:
        if kind_of(value) is Kind.VALUE or id(value) not in seen:
            seen.add(id(value))
            yield value
            if len(todo) < _MOST_PARTS and (kind_of(value) in CONTAINERS or id(value) not in closed):
                todo += insides(value) or ()


def text_of(values: Sequence[Any], known: Mapping[int, Ref]) -> str:
    def word(value: Any) -> str:
        kind = kind_of(value)
        if kind is Kind.VALUE:
            return repr(value)
        if kind is Kind.BYTES:
            return repr(warp_types.raw_value(value))
        if kind not in CONTAINERS and id(value) in known:
            return known[id(value)].label
        if type(value) is np.ndarray:
            return f"an array with the hash {digest([value])[:8]}"
        if kind in (Kind.ARRAY, Kind.TENSOR):
            return f"a new array of {value.dtype} and shape {tuple(value.shape)}"
        if kind is Kind.CONSTANT:
            return f"{type(value).__name__} at {id(value):#x}"
        fields = list(places.instance_dict(value) or ()) if kind is Kind.OBJECT else ""
        return f"{type(value).__name__}{fields}" + (f"[{len(places.snapshot(value))}]" if kind in CONTAINERS else "")

    return " ".join(map(word, parts_of(values, known)))


def has_device_data(values: Sequence[Any]) -> bool:
    return any(kind_of(part) in (Kind.ARRAY, Kind.TENSOR) for part in parts_of(values, {}))


def digest(values: Sequence[Any]) -> str:
    """Return a hash of the arrays and tensors that the values hold."""
    found = hashlib.sha256()
    for value in parts_of(values, {}):
        if kind_of(value) is Kind.TENSOR and _torch.usable() and _torch.tensors.is_ordinary(value):
            found.update(repr(value.tolist()).encode())
        elif type(value) is wp.array or type(value) is np.ndarray:
            found.update((value if type(value) is np.ndarray else value.numpy()).tobytes())
    return found.hexdigest()


def merged(one: TrustedCalls, other: TrustedCalls) -> TrustedCalls:
    """Merge the trusted calls of two paths of a plan, keeping each different outcome once."""
    both = ((call, [*one.get(call, ()), *other.get(call, ())]) for call in one | other)
    return {call: list({(each.text, each.writes): each for each in outcomes}.values()) for call, outcomes in both}


def first_breach(before: TrustedCalls, now: TrustedCalls, in_order: bool) -> tuple[TrustedCall, str] | None:
    """Return a call that has not kept the user's word, and how. With ``in_order``, both traces took the same path."""
    for call, outcomes in (*before.items(), *now.items()):
        if any(outcome.writes for outcome in outcomes):
            return call, "writes to an array that it is given"
    for call in filter(before.__contains__, now):
        old, new = ([outcome.text for outcome in calls[call]] for calls in (before, now))
        pairs = (
            zip(old, new, strict=True)
            if in_order and len(old) == len(new)
            else ((old[0], t) for t in new if t not in old)
        )
        if changed := next((pair for pair in pairs if pair[0] != pair[1]), None):
            return call, "gave {}, and now gives {}".format(*changed)
    return None
