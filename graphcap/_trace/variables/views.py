"""Finds and moves views of Warp's temporaries, which each path of a plan has in memory of its own."""

import operator
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import Blocks
from graphcap._ir.temporaries import Temporaries


def can_move(result: Any) -> bool:
    items = result if type(result) in (tuple, list) else (result,)
    return all(type(item) is np.ndarray or kind_of(item) is Kind.VALUE for item in items)


def addresses_of(result: Any) -> Iterator[int]:
    """Yield where the memory of a result begins, or that of each of its items."""
    for item in result if type(result) in (tuple, list) else (result,):
        if type(item) in (np.ndarray, np.void):
            yield item.__array_interface__["data"][0]
        elif type(item) is wp.array:
            yield item.ptr or 0
        elif kind_of(item) is Kind.TENSOR and _torch.tensors.is_ordinary(item):
            yield _torch.tensors.storage_span(item)[0]


def looks_into(temporaries: Temporaries, result: object) -> bool:
    return any(temporaries.place_of(address) is not None for address in addresses_of(result))


def moved(view: Any, old: Temporaries, new: Blocks, owner: object = None) -> Any:
    """Return a NumPy view of the same part of the same temporary in other memory, which keeps ``owner`` alive."""
    if type(view) in (tuple, list):
        items = [moved(item, old, new, owner) for item in view]
        return view if all(map(operator.is_, items, view)) else type(view)(items)
    if type(view) is not np.ndarray:
        return view
    address, is_read_only = view.__array_interface__["data"]
    if (place := old.place_of(address)) is None or place[0] not in new or old[place[0]] == new[place[0]]:
        return view
    layout = {"version": 3, "shape": view.shape, "strides": view.strides, "typestr": f"|V{view.itemsize}"}
    layout["data"] = new[place[0]].address + place[1], is_read_only
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=owner)).view(view.dtype)
