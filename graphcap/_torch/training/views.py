"""Outputs that look into another tensor of the caller's. Autograd must know, or a change in place would pass it by."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphcap._torch.training.nodes import Edge, Record


class View(NamedTuple):
    edge: Edge
    parent: Edge
    of: Callable[[torch.Tensor], torch.Tensor]


class Sorted(NamedTuple):
    plain: dict[Edge, torch.Tensor]
    """What pieces give: the outputs that are not made as views, and the bases that several share."""
    views: dict[Edge, View]
    borrowed: list[View]
    """Those of the plain ones that lie in an input."""


def sort_out(outputs: Mapping[Edge, torch.Tensor], records: Sequence[Record]) -> Sorted:
    found, sharers = Sorted(dict(outputs), {}, []), dict[int, list[Edge]]()
    for edge, tensor in outputs.items():
        if tensor._base is not None and tensor._base.requires_grad:
            sharers.setdefault(id(tensor._base), []).append(edge)
    for edges in sharers.values():
        base: Any = outputs[edges[0]]._base
        root = next(filter(None, (record.edge_by_id(id(base)) for record in records)))
        is_input = root[0].function is None
        if not is_input and len(edges) == 1 and root not in outputs:
            continue
        found.plain.update({} if is_input else {root: base})
        for edge in edges:
            tensor, parent = outputs[edge], _parent_of(edge, [root, *edges])
            source = outputs[parent] if parent in edges else base
            if parent is not None and not _overlaps_itself(source):
                is_alike = _reading_of(tensor) == _reading_of(source)
                found.views[edge] = View(
                    edge, parent if is_alike else root, _maker(tensor, source if is_alike else base)
                )
                del found.plain[edge]
            elif is_input:
                found.borrowed.append(View(edge, root, _maker(tensor, base)))
    return found


def _parent_of(edge: Edge, candidates: Sequence[Edge | None]) -> Edge | None:
    """None if a function of the user's lies between, whose backward pass may be any."""
    parent: Edge | None = edge
    while parent is not None and parent[0].edges and not parent[0].is_python:
        if (parent := parent[0].edges[0]) in candidates:
            return parent
    return None


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Then an address does not tell which of its elements a gradient is for."""
    reach = 0
    for stride, size in sorted(pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] > 1):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _reading_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _maker(view: Any, source: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    if _reading_of(view) != _reading_of(source):  # for these torch has noted the calls
        return view._view_func_unsafe  # type: ignore[no-any-return]
    compact = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
    offset = int(view.storage_offset() - source.storage_offset())
    return functools.partial(_strided, list(view.shape), compact, view.stride(), offset)


def _strided(shape: list[int], compact: list[int], strides: Sequence[int], offset: int, parent: Any) -> torch.Tensor:
    view: torch.Tensor = parent.as_strided(compact, strides, parent.storage_offset() + offset)
    return view if compact == shape else view.expand(shape)
