"""What a torch call that is a statement turns out to do, by the ops that the dispatcher hears in it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from graphcap._ir.causes import Code
from graphcap._ir.statements import Role, Statement
from graphcap._torch import autograd, modes, schemas, tensors
from graphcap._torch.calls import SIZE_BY_DATA_UNHEARD
from graphcap._torch.schemas import Arguments, Keywords, Way, tensors_in

aten = torch.ops.aten
_CHECK_ON_HOST = (aten.normal.Tensor_Tensor, aten.normal.float_Tensor)
"""They read back the least deviation, where no dispatch mode hears it."""


def _has_mask(indices: object) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(indices))


class Heard:
    def __init__(self) -> None:
        self.ops: list[OpOverload] = []
        self._written: set[int] = set()
        self._used: set[int] = set()
        """The ids of the tensors that ops other than casts have been given."""
        self._reads_back = self._sizes_by_data = False
        self._needs_host = self._is_odd = False

    def note(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> None:
        self.ops.append(func)
        given, written, way = (
            tensors_in(args, kwargs),
            schemas.written_by(func, args, kwargs),
            schemas.way_of_call(func, args, kwargs),
        )
        self._written.update(tensors.storage_span(tensor)[0] for tensor in written if tensors.is_ordinary(tensor))
        name = func.overloadpacket.__name__
        self._used.update(id(tensor) for tensor in given if name != "_to_copy")
        if func is aten.index.Tensor:
            self._sizes_by_data |= _has_mask(args[1])
        else:
            # A tensor that is read as a number may be a size.
            self._sizes_by_data |= (
                torch.Tag.dynamic_output_shape in func.tags or func is aten._local_scalar_dense.default
            )
        self._reads_back |= way is Way.NEEDS_HOST or (name == "_to_copy" and str(kwargs.get("device")) == "cpu")
        to_host = torch.device(kwargs.get("device") or "cuda").type != "cuda" and not tensors.holds_cpu_ops()
        on_host = to_host or not all(map(tensors.is_on_device, given))
        if "index_put" in name and _has_mask(args[1]):  # torch turns only the simplest of these into a masked fill
            is_fill = (
                len(tensors_in(args[1])) == 1 and args[2].numel() == 1 and not args[2].is_cuda and not any(args[3:])
            )
            on_host = not is_fill
        elif name == "lift_fresh" or name == "scalar_tensor":  # a number on its way into an op, or data being uploaded
            on_host = bool(given) and (given[0].is_cuda or given[0].dim() > 0)
        elif name == "fill_":
            on_host = not tensors.is_on_device(args[0])
        elif func in _CHECK_ON_HOST:
            on_host = True
        elif name == "set_" and not args[0].numel():  # so a recurrent layer finds the buffer of its weights
            way = Way.CAPTURED
        has_generator = kwargs.get("generator") is not None
        is_odd = way is not Way.CAPTURED or not all(map(tensors.is_ordinary, given))
        self._needs_host |= on_host or has_generator or is_odd
        self._is_odd |= is_odd or name == "lift_fresh"

    def conclude(
        self, statement: Statement, index: int, call: Any, result: Any, refuse: Callable[..., None]
    ) -> Code | None:
        """Fill in the statement. Returns the cause that says how it waited for the device, if it did."""
        made, given = tensors_in(result), call.operands.tensors
        if call.layouts != [tensors.extent(tensor) for tensor in given]:
            refuse(Code.TORCH_RESHAPES, call.name)
        self._sizes_by_data |= call.name in SIZE_BY_DATA_UNHEARD and len(given) > 1
        statement.written = frozenset(self._written)
        statement.uses_library = any(map(schemas.may_use_a_library, self.ops))
        statement.draws = any(torch.Tag.nondeterministic_seeded in func.tags for func in self.ops)
        statement.is_blank = any("empty" in func.__name__ for func in self.ops[-1:])
        statement.retains = autograd.has_joined(given, made, bool(self._written))
        statement.records = statement.retains and torch.is_grad_enabled()
        if call.role is Role.HOST or self._reads_back or self._sizes_by_data:
            statement.role = Role.HOST
            if self._sizes_by_data or not made:
                statement.result_roots = frozenset({index if made else -1 - index})
            elif call.role is not Role.HOST:
                statement.result_roots = statement.roots
            return Code.TORCH_READS_BACK if self._reads_back or self._sizes_by_data else None
        statement.result_roots = frozenset() if self._has_fixed_size(call, made) else statement.roots
        if not self.ops and not made:
            statement.role = Role.COMPUTE if statement.roots else Role.IDLE
        elif (
            self._needs_host or (not made and result is not None) or not all(map(tensors.is_on_device, (*made, *given)))
        ):
            statement.role, statement.fixes_layout = Role.HOST, bool(self.ops) and not self._is_odd
        elif statement.retains and not autograd.is_recorded(given, made):
            statement.role = Role.HOST  # a new leaf must not lie in a graph's memory
        elif torch._C._is_any_autocast_enabled() and any(tensor.requires_grad for tensor in given):
            statement.casts = statement.retains = True
            statement.cast_depth = modes.autocast_nesting()
            weights = (tensor for tensor in given if tensor.requires_grad and id(tensor) not in self._used)
            statement.cast = frozenset(tensors.storage_span(weight)[0] for weight in weights if self.ops)
        return None

    def _has_fixed_size(self, call: Any, made: list[torch.Tensor]) -> bool:
        """Whether a result is likely to have this size whatever the operands vary with. A branch makes sure."""
        if len(made) != 1 or not self.ops:
            return False
        varying = [item.value() for item in call.operands.variables if item.roots]
        sizes_vary = any(isinstance(value, torch.Tensor) for value in varying)
        if self.ops[-1].is_view:  # x[t] and x[t : t + n], but not x[:t]
            is_indexing = set(self.ops) <= {aten.select.int, aten.slice.Tensor}
            return is_indexing and not sizes_vary and not call.operands.has_open_slice
        return not made[0].dim() or (not sizes_vary and all(torch.Tag.pointwise in func.tags for func in self.ops))


@functools.lru_cache(maxsize=1024)
def _on_device(numbers: tuple[Any, ...] | Any, _: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with tensors.outside_modes():
        return torch.tensor(numbers, dtype=dtype, device=device)


def on_device(numbers: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that must never be written. Torch would upload these numbers on each call, and wait for that."""
    return _on_device(numbers, repr(numbers), dtype, device)
