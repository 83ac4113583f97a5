"""Tensors whose memory ops point into: those that the step gives to Warp, or uses in a conditional body.

An op holds addresses, and a tensor may lie elsewhere in each call. So a trace lists these tensors as *loans*, and a
replay moves each address that lay in one of them to the same place in that call's tensor.
"""

import dataclasses
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._guards.inputs import Inputs
from graphcap._guards.kinds import Kind
from graphcap._guards.refs import Ref
from graphcap._ir.causes import Code, Unrepeatable
from graphcap._ir.footprints import Span, Spans
from graphcap._ir.statements import Loan
from graphcap._trace.variables.variables import Variable, Variables
from graphcap._warp import blocks


@dataclasses.dataclass
class _Lent:
    holder: Variable | Ref
    span: Span
    storage: object
    """To hold this keeps later tensors away from the address until the ops have run."""
    is_shared: bool = False
    """Another loan has some of its memory."""


class Loans:
    def __init__(self, inputs: Inputs, variables: Variables) -> None:
        self._inputs, self._live = inputs, variables.live
        self._open: dict[tuple[int, Span], _Lent] = {}
        self._all: list[_Lent] = []

    def __bool__(self) -> bool:
        return bool(self._all)

    def lend(self, tensor: Any) -> bool:
        """Let ops point into a tensor. Return False if they cannot, as its size varies."""
        variable, ref = self._live.get(id(tensor)), self._inputs.known.get(id(tensor))
        if variable is not None and variable.varies_with:
            return False
        holder, span = variable or ref, _torch.tensors.span_of(tensor)
        # Any other tensor lies in memory that the plan owns, or else the plan is refused.
        if holder is not None and span != (0, 0) and not self._is_open(self._open.get((id(tensor), span))):
            lent = _Lent(holder, span, _torch.tensors.storage(tensor))
            for other in self._open.values():
                if Spans([other.span]).overlaps(span):
                    lent.is_shared = other.is_shared = True
            self._open[id(tensor), span] = lent
            self._all.append(lent)
        return True

    def _is_open(self, lent: _Lent | None) -> bool:
        """Tell whether the step can still reach the tensor."""
        if lent is None or isinstance(lent.holder, Ref):
            return lent is not None
        return self._live.get(id(lent.holder.value())) is lent.holder

    def tensor_under(self, array: wp.array) -> Any:
        """Return the lent tensor of which a new array is a view, or None."""
        tensor = blocks.tensor_under(array) if self._open else None
        return (
            tensor if any(key == id(tensor) and self._is_open(lent) for (key, _), lent in self._open.items()) else None
        )

    def listed(self, refs: dict[str, Ref]) -> tuple[Loan, ...]:
        """Return the loans that the pending ops may use. Those that the guard must find are added to ``refs``."""
        holders = [(lent.holder, lent.span) for lent in self._open.values()]
        refs.update((holder.name, holder) for holder, _ in holders if isinstance(holder, Ref))
        return tuple(Loan(holder.name if isinstance(holder, Ref) else holder.index, span) for holder, span in holders)

    def end_unreachable(self) -> None:
        """No op is pending, so the tensors that have died are not needed any more."""
        for key, lent in list(self._open.items()):
            if not self._is_open(lent):
                self._open.pop(key).storage = None

    def spans(self) -> list[Span]:
        return [lent.span for lent in self._all]

    def has_moved(self, tensor: Any) -> bool:
        """Tell whether a lent tensor has been given other memory, as by ``set_``, which its arrays do not follow."""
        return any(key == id(tensor) and span != _torch.tensors.span_of(tensor) for key, span in self._open)

    def guard_overlaps(self, fixed: Spans, has_joins: bool) -> None:
        """An address that belongs to two things can follow only one, so those must stay where they are.

        ``fixed`` is the memory of the older arrays, and the addresses that the step may have stored. After a join, a
        variable may be a tensor that shares no memory with what it did in this trace.
        """
        tensors, inputs = _torch.tensors if self._all else None, self._inputs
        refs = [ref for ref in inputs.known.values() if ref.kind is Kind.TENSOR] if self._all else []
        for lent in (lent for lent in self._all if lent.is_shared or fixed.overlaps(lent.span)):
            assert tensors is not None
            older = [ref for ref in refs if Spans([tensors.storage_span(ref.value)]).overlaps(lent.span)]
            moves = isinstance(lent.holder, Variable) and (has_joins or lent.holder.moves_with)
            if moves or (fixed.overlaps(lent.span) and not older):
                raise Unrepeatable(Code.SHARES_INPUT, lent.holder.label)
            for ref in older if fixed.overlaps(lent.span) or len(older) > 1 else ():
                if ref.label in inputs.moving and not fixed.overlaps(lent.span):
                    raise Unrepeatable(Code.SHARES_INPUT, ref.label)
                inputs.require_address(ref)
