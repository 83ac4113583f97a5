"""The tensors that lie in a graph's own memory, and copies of those that must outlive its next launch."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import warp as wp

from graphcap._cpython.weak import private
from graphcap._torch import tensors
from graphcap._torch.copying import Copier, is_dense, way_to_copy
from graphcap._warp import blocks

owned: "weakref.WeakValueDictionary[int, Any]" = private(weakref.WeakValueDictionary())
"""This maps the address of a storage to what keeps that memory for a graph, so that no other tensor comes there."""
cached: "weakref.WeakValueDictionary[int, torch.Tensor]" = private(weakref.WeakValueDictionary())
"""This holds, by id, the views of other memory that a graph gives for each of its launches."""


class _Group:
    """Stands for some of the graphs' own tensors that have been copied together, until one of them dies."""

    def __init__(self, key: tuple[int, ...], members: Sequence[torch.Tensor]) -> None:
        forget = functools.partial(_groups.pop, key)
        self._watches = [weakref.ref(member, forget) for member in members]
        self.copier: Copier | None = None
        self.is_judged = False


_groups: dict[tuple[int, ...], _Group] = {}
"""A key says whether inference mode is on, and lists the ids of the tensors."""
_MOST_GROUPS = 4096


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storages_of(values: Sequence[Any]) -> set[int]:
    held = [blocks.tensor_under(value) if type(value) is wp.array else value for value in values]
    return {storage_of(item) for item in held if isinstance(item, torch.Tensor) and torch._C._has_storage(item)}


def family_of(tensor: torch.Tensor) -> int:
    """Identify the tensors that a write in place gives a history together. What has been detached is not among them."""
    return ~id(tensor if tensor._base is None else tensor._base)


def copies_of(results: Sequence[Any], bases: dict[int, torch.Tensor] | None = None) -> dict[int, Any]:
    """Return a replacement for each result that a graph would overwrite or give again, under the result's id.

    ``bases`` maps the address of each storage that has been copied to a tensor at the start of its copy. It also maps
    each ``family_of`` to the base of that family's copies.
    """
    if bases is None and (copies := quick_copies_of(results)) is not None:
        return dict(zip(map(id, results), copies, strict=True))
    made: dict[int, Any] = {}
    bases = {} if bases is None else bases
    batches: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    arrays: list[tuple[wp.array, torch.Tensor]] = []
    is_inference = torch.is_inference_mode_enabled()
    with tensors.subclasses_disabled():
        for result in results:
            tensor = blocks.tensor_under(result) if type(result) is wp.array else result
            if tensor is not result and isinstance(tensor, torch.Tensor):
                arrays.append((result, tensor))
            if not isinstance(tensor, torch.Tensor) or id(tensor) in made or not torch._C._has_storage(tensor):
                continue
            address = (storage := tensor.untyped_storage()).data_ptr()
            if address not in owned:
                if id(tensor) in cached:
                    made[id(tensor)] = like(tensor, _fresh_view(tensor, bases))
            elif address in bases or tensor.is_inference() != is_inference or not _fills(tensor, storage):
                with torch.inference_mode(tensor.is_inference()):
                    made[id(tensor)] = like(tensor, _view_of_copy(tensor, storage, bases))
            else:
                copy = bases[address] = bases[family_of(tensor)] = torch.empty_like(tensor)
                made[id(tensor)] = like(tensor, copy)
                targets, sources = batches.setdefault(tensor.dtype, ([], []))
                targets.append(copy)
                sources.append(tensor.detach() if tensor.requires_grad else tensor)
        for targets, sources in batches.values():
            way_to_copy(targets)(targets, sources)
        for array, tensor in arrays:
            if (copy := made.get(id(tensor), tensor)).data_ptr() != tensor.data_ptr():
                made[id(array)] = blocks.view_like(array, copy.data_ptr() + array.ptr - tensor.data_ptr(), copy, None)
    return made


def quick_copies_of(results: Sequence[Any]) -> list[torch.Tensor] | None:
    """List a copy of each result if these very tensors keep coming, and each has a storage of a graph's to itself."""
    if not results or type(results[0]) is not torch.Tensor:
        return None
    if (group := _groups.get(key := _key_of(results))) is None:
        if all(map(_is_plain_and_owned, results)):
            if len(_groups) >= _MOST_GROUPS:
                forget_groups()
            _groups[key] = _Group(key, results)
        return None
    if not group.is_judged:
        are_apart = len(set(map(storage_of, results))) == len(results) and len({item.device for item in results}) == 1
        group.copier, group.is_judged = Copier(results) if are_apart and all(map(_is_whole, results)) else None, True
    return None if group.copier is None else group.copier.copies_of(results)


def have_come_before(results: Sequence[Any]) -> bool:
    """Tell whether these very tensors of the graphs' have been copied together. A view made on the host never has."""
    return _key_of(results) in _groups


def _key_of(results: Sequence[Any]) -> tuple[int, ...]:
    return torch.is_inference_mode_enabled(), *map(id, results)


def forget_groups() -> None:
    """Call this before any of the graphs' own tensors becomes the user's."""
    _groups.clear()


def _is_plain_and_owned(result: object) -> bool:
    is_plain = type(result) is torch.Tensor and not result.requires_grad and torch._C._has_storage(result)
    return is_plain and storage_of(result) in owned  # type: ignore[arg-type]


def _is_whole(result: torch.Tensor) -> bool:
    is_alike = result.is_inference() == torch.is_inference_mode_enabled() and tensors.is_ordinary(result)
    return is_alike and result.nbytes == result.untyped_storage().nbytes() and is_dense(result)


def _fills(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    return tensor.nbytes == storage.nbytes() and tensor.is_contiguous()


def like(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if type(model) is not torch.Tensor:
        tensor = tensor.as_subclass(type(model))
        vars(tensor).update(vars(model))
    return tensor


def _fresh_view(tensor: torch.Tensor, bases: dict[int, torch.Tensor]) -> torch.Tensor:
    """A write in place may give the view's base a history, so a base that the graph keeps is made anew too."""
    base = tensor if tensor._base is None else tensor._base
    if id(base) not in cached or base.dtype is not tensor.dtype:
        return tensor[...]
    fresh = bases.setdefault(family_of(tensor), base.detach())
    return fresh if base is tensor else fresh.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _view_of_copy(tensor: torch.Tensor, storage: Any, bases: dict[int, torch.Tensor]) -> torch.Tensor:
    if (address := storage.data_ptr()) not in bases:
        bases[address] = tensor.new_empty(0).set_(storage.clone())
    if bases[address].dtype is not tensor.dtype:
        return tensors.view_maker(tensor, tensors.offset_of(tensor))(bases[address])
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    if (family := family_of(tensor)) not in bases:
        whole = layout if tensor._base is None else ((storage.nbytes() // tensor.itemsize,), (1,), 0)
        bases[family] = bases[address].detach().as_strided(*whole).detach()
        if tensor._base is None:
            return bases[family]
    return bases[family].as_strided(*layout)
