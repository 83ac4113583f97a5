"""Gives differentiable results of graphs the very nodes that eager code would have made.

The recorded calls are made again on the real inputs, but only for their nodes. All values, the saved ones included,
are then copied from the graphs, so it does not matter what has become of the inputs and the generator since.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from graphcap._cpython.interrupts import Undoing
from graphcap._cuda.exclusive import exclusively
from graphcap._ir.runs import Values
from graphcap._ir.statements import BACKWARD_PASSES, Dead, effects_of
from graphcap._torch import results, self_check, tensors
from graphcap._torch.results import owned, storage_of
from graphcap._torch.schemas import tensors_in
from graphcap._torch.tensors import keeping_versions
from graphcap._torch.training.passes import MODIFIED, ForwardPass
from graphcap._torch.training.records import AutogradRecord, RecordedCall, SavedItem


class _Kept:
    """Holds a saved tensor and checks its version, which torch leaves to whoever has given it hooks."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor, -1

    def unpack(self) -> torch.Tensor:
        if self.version not in (-1, self.tensor._version):  # it has none until the rebuilding is over
            raise RuntimeError(MODIFIED)
        return self.tensor


class _Rebuilder:
    def __init__(self, forward: ForwardPass, bases: dict[int, torch.Tensor]) -> None:
        self._forward, self._bases = forward, bases
        self._inputs = {storage_of(given) for given in forward.given if storage_of(given) not in owned}
        self.made: dict[int, Any] = {}
        self._kept: list[_Kept] = []
        self._twins: dict[int, tuple[Any, Any]] = {}
        """This pairs a graph's storage with the new one that takes its values in the end, by the latter's address."""
        self._saved: Iterator[SavedItem] = iter(())
        self._read: set[int] = set()
        """The running call only reads the tensors with these ids."""

    def make_again(self, record: AutogradRecord, values: Values, step: RecordedCall) -> None:
        call, made, old = step.call, self.made, values.results[step.statement]
        operands = list(map(values.of, call.tensors))
        made.update(results.copies_of([tensor for tensor in operands if id(tensor) not in made], self._bases))
        real = [self._pair(tensor, made.get(id(tensor), tensor)) for tensor in operands]
        copy = values.replacing(zip(call.tensors, real, strict=True))
        self._saved = iter(step.packed)
        if call.statement.name in BACKWARD_PASSES:  # it may save in another order, so it must compute the true values
            self._saved = iter(())
            self._copy_values()
        self._read = {id(copy.of(operand)) for operand in call.tensors if operand not in call.written}
        written = [copy.of(operand) for operand in call.written if _is_older(values.of(operand))]
        saving = torch.autograd.graph.saved_tensors_hooks(self._pack, _Kept.unpack)
        with _without_effect(record.room.capturer.device, step, written), torch._C._EnableTorchFunction(), saving:
            exit = record.make_again(step.statement)(*copy)
        if exit is not None:
            raise exit.error
        for theirs, ours in zip(
            [old] if type(old) is Dead else tensors_in(old), tensors_in(copy.results[step.statement]), strict=True
        ):
            made[id(theirs)] = self._pair(theirs, ours)

    def _pair(self, theirs: Any, ours: torch.Tensor, is_own: bool = False) -> torch.Tensor:
        if type(theirs) is Dead:  # nothing reads its values, but through a view or as a saved tensor
            return ours
        storage = storage_of(theirs)
        is_input = storage_of(ours) in self._inputs
        if storage != storage_of(ours) and (is_own or (storage in owned and not is_input)):
            self._twins[storage_of(ours)] = theirs.untyped_storage(), ours.untyped_storage()
            if storage in owned and storage not in self._bases:
                self._bases[storage] = ours.detach().as_strided((0,), (1,), 0)
        return ours

    def _pack(self, tensor: torch.Tensor) -> _Kept:
        with tensors.subclasses_disabled():
            saved = next(self._saved, None)
            if saved is not None and saved.tensor is not None and self._forward.places[saved.place].input is None:
                self._pair(saved.tensor, tensor, is_own=True)
            self._kept.append(_Kept(tensor if id(tensor) in self._read else tensor.detach()))  # or it holds its node
        return self._kept[-1]

    def _copy_values(self) -> None:
        with tensors.outside_modes():
            for theirs, ours in self._twins.values():
                if size := min(theirs.nbytes(), ours.nbytes()):
                    _start_of(ours, size).copy_(_start_of(theirs, size))

    def finish(self, outputs: Iterable[torch.Tensor]) -> None:
        # No call has used these, but a write to their base or to a view has given them a history.
        unused = [item for item in outputs if id(item) not in self.made and results.family_of(item) in self._bases]
        self.made.update(results.copies_of(unused, self._bases))
        self._copy_values()
        for kept in self._kept:
            kept.version = kept.tensor._version


def _is_older(operand: Any) -> bool:
    return type(operand) is not Dead and storage_of(operand) not in owned


def _start_of(storage: Any, size: int) -> torch.Tensor:
    return tensors.bytes_at(storage.device, (storage.data_ptr(), storage.data_ptr() + size))


@contextlib.contextmanager
def _without_effect(device: torch.device, step: RecordedCall, written: Sequence[torch.Tensor]) -> Iterator[None]:
    """Undo the block's draws and its writes to older memory, such as batch normalisation's to its statistics."""
    effects = effects_of(step.call.statement)
    if not written and not effects.draws:
        yield
        return
    with (
        exclusively(),
        self_check.undone(device, [*map(tensors.span_of, written), *effects.arrays]),
        keeping_versions(written),
    ):
        yield


def rebuild(forward: ForwardPass, steps: int, bases: dict[int, torch.Tensor], outputs: Iterable[Any]) -> dict[int, Any]:
    """Make these steps again. Map the id of each graph's tensor that they use or make to the caller's tensor."""
    rebuilder = _Rebuilder(forward, bases)
    with Undoing(vars(rebuilder).clear):  # the nodes hold its hook, and it holds their tensors
        for record, values in zip(forward.records, forward.values, strict=True):
            own = {step.statement: step for at, step in enumerate(record.steps, record.first_step) if steps >> at & 1}
            for index in sorted([*own, *record.clearings]) if own else ():
                if index in own:
                    rebuilder.make_again(record, values, own[index])
                else:
                    torch.clear_autocast_cache()
            for at, successor in record.successors.items():
                if (old := id(forward.given[record.first_input + at])) in rebuilder.made:
                    rebuilder.made[id(successor)] = rebuilder.made[old]
        rebuilder.finish(outputs)
        return rebuilder.made
