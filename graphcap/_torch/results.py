"""The tensors that lie in a graph's own memory, and copies of those that must outlive its next launch."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import warp as wp

from graphcap._cpython.weak import private
from graphcap._torch import tensors
from graphcap._torch.picking import Picker, items_at
from graphcap._warp import blocks

owned: "weakref.WeakValueDictionary[int, Any]" = private(weakref.WeakValueDictionary())
"""This maps the address of a storage to what keeps that memory for a graph, so that no other tensor comes there."""
cached: "weakref.WeakValueDictionary[int, torch.Tensor]" = private(weakref.WeakValueDictionary())
"""This holds, by id, the views of other memory that a graph gives for each of its launches."""
_COPIED_TOGETHER = frozenset(
    getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()
)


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
            elif len(results) == 1 and not tensor.requires_grad:
                copy = bases[address] = bases[family_of(tensor)] = torch.clone(tensor)
                made[id(tensor)] = like(tensor, copy)
            else:
                copy = bases[address] = bases[family_of(tensor)] = torch.empty_like(tensor)
                made[id(tensor)] = like(tensor, copy)
                targets, sources = batches.setdefault(tensor.dtype, ([], []))
                targets.append(copy)
                sources.append(tensor.detach() if tensor.requires_grad else tensor)
        for targets, sources in batches.values():
            copy_all(targets, sources)
        for array, tensor in arrays:
            if (copy := made.get(id(tensor), tensor)).data_ptr() != tensor.data_ptr():
                made[id(array)] = blocks.view_like(array, copy.data_ptr() + array.ptr - tensor.data_ptr(), copy, None)
    return made


class Copier:
    """Does what ``copies_of`` does, and is quicker while it is given the same tensors of one graph."""

    def __init__(self) -> None:
        self._last: list[torch.Tensor] = []
        self._together: list[tuple[Picker, tuple[torch.Tensor, ...]]] = []
        """One kernel fills each of these groups of copies from these tensors. The other copies are clones."""
        self._blank: set[int] = set()
        """The copies at these places belong to a group."""

    def __call__(self, results: list[Any]) -> list[Any]:
        if self._last and all(map(operator.is_, results, self._last)):
            copies = [(torch.empty_like if at in self._blank else torch.clone)(item) for at, item in enumerate(results)]
            for targets_among, sources in self._together:
                torch._foreach_copy_(targets_among(copies), sources)
            return copies
        made, self._last, self._together = copies_of(results), [], []
        if all(map(_is_whole, results)) and len(set(map(storage_of, results))) == len(results):
            self._prepare(results)
        return [made.get(id(result), result) for result in results]

    def _prepare(self, results: list[torch.Tensor]) -> None:
        groups = ([at for at, result in enumerate(results) if result.dtype is dtype] for dtype in _COPIED_TOGETHER)
        together = [group for group in groups if len(group) > 1]
        self._blank = {at for group in together for at in group}
        self._together = [(pick, pick(results)) for pick in map(items_at, together)]
        self._last = results


def _is_whole(result: object) -> bool:
    """Tell whether a result is a plain tensor that fills a storage of a graph's."""
    if type(result) is not torch.Tensor or result.requires_grad or not torch._C._has_storage(result):
        return False
    is_alike = result.is_inference() == torch.is_inference_mode_enabled()
    return is_alike and storage_of(result) in owned and _fills(result, result.untyped_storage())


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy tensors of one dtype. For most dtypes one kernel does that, and for the rest torch has none."""
    if len(targets) > 1 and targets[0].dtype in _COPIED_TOGETHER:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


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
