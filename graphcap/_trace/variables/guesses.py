"""Makes variables of the inputs that have free dimensions, and tests the guesses about which sizes stay the same.

``_trace/sizes.py`` says how both are found.
"""

from typing import Any

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code
from graphcap._ir.statements import KEEPS_SIZE, OF_SHAPES, Compute, Dead, DynamicShape, DynamicSize
from graphcap._trace.sizes import Dims, Sizes
from graphcap._trace.variables.adoption import Adoption
from graphcap._trace.variables.operands import Operands
from graphcap._trace.variables.variables import Variable

_OF_SIZES, _OF_RANK = ("shape", "size", "len"), ("ndim", "dim", "ndimension")


class Guesses(Adoption):
    sizes = Sizes(None, {}, id)

    def free_dims_of(self, ref: Ref) -> Dims:
        """The guard is about to be given its check for a tensor."""
        if id(ref.value) in self._variables.live or not (free := self.sizes.meet(ref)):
            return frozenset()
        self._variables.add(Variable(ref.label, OF_SHAPES, ref), ref.value)
        return free

    def _refuse_resizing(self, index: int, operands: Operands, resizable: set[int]) -> None:
        """A call with ``out=``, or one like ``resize_``, has changed no shape now, but would for other sizes."""
        statement = self.statements[index]
        is_by_sizes = not {DynamicShape, DynamicSize}.isdisjoint(map(type, statement.varies_with))
        if is_by_sizes and not resizable.isdisjoint(map(id, operands.tensors)):
            self.recorder.refuse(Code.TORCH_RESHAPES, statement.name)

    def _guess(self, index: int, operands: Operands, result: Any) -> None:
        """Note in a statement which sizes of its result are likely to vary. A rerun takes that from the log."""
        statement = self.statements[index]
        key, free = self.sizes.count((statement.site.line, statement.name)), None
        if self._log is not None and type(self._log.result(index)) is Dead:  # a placeholder has the traced size
            return
        if kind_of(result) is Kind.TENSOR and _torch.tensors.is_ordinary(result):
            free = self.sizes.note_result(key, result)
        elif type(statement) is Compute and len(operands.variables) == len(operands.tensors) == 1:
            free = self._free_in_answer(statement.name, operands.variables[0], result)
        if free is not None and not self.is_catching_up and statement.result.varies_with == OF_SHAPES:
            self.amend_result(index, free_dims=free, varies_with=OF_SHAPES if free else frozenset())

    def _free_in_answer(self, question: str, tensor: Variable, answer: Any) -> Dims | None:
        free = self.statements[tensor.index].result.free_dims if tensor.ref is None else tensor.ref.free_dims
        if free is None or question not in _OF_SIZES:
            return frozenset() if free is not None and question in _OF_RANK else None
        sizes = {dim: size for dim, size in enumerate(_torch.tensors.extent(tensor.value())[0]) if dim in free}
        if type(answer) is int:
            return None if answer in sizes.values() else frozenset()
        return frozenset(sizes)

    def _adopt_guess(self, variable: Variable, value: Any) -> tuple[bool, Any]:
        """Test what has been guessed of a result. Return whether that settles what the step gets, and what that is."""
        free = self.statements[variable.index].result.free_dims
        tested = Variable(KEEPS_SIZE, variable.varies_with, index=variable.index)
        if kind_of(value) is Kind.TENSOR:
            if free == frozenset():
                self.require_facts(tested, _torch.tensors.kind_and_shape, value)
            return False, value
        if free is None:
            return False, value
        if type(value) is int:
            self.branch(tested, f"{tested.source} != {value}")
            return True, value
        fixed = (f" or {tested.source}[{dim}] != {size}" for dim, size in enumerate(value) if dim not in free)
        self.branch(tested, f"len({tested.source}) != {len(value)}{''.join(fixed)}")
        return True, type(value)(
            [self._size(variable, at, size) if at in free else size for at, size in enumerate(value)]
        )

    def _size(self, shape: Variable, dim: int, size: int) -> Any:
        variable = self.compute(f"size {dim}", f"{shape.source}[{dim}]", [shape])
        return size if variable is None else self._variables.add(variable, size)
