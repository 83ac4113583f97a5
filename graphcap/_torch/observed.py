"""Finds out what kind of statement a torch call is, from the ops that the dispatcher sees in it."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from graphcap._ir.statements import (
    Autograd,
    Compute,
    DeviceCall,
    DynamicShape,
    DynamicSize,
    DynamicValue,
    Effects,
    HostCall,
    Result,
    Settled,
    Statement,
    as_kind,
)
from graphcap._torch import autograd, capturer, modes, numbers, schemas, tensors
from graphcap._torch.calls import SIZED_BY_A_HOST_TENSOR
from graphcap._torch.schemas import Arguments, Keywords, OpKind, tensors_in

aten = torch.ops.aten
_CHECK_ON_HOST = (aten.normal.Tensor_Tensor, aten.normal.float_Tensor)
"""These ops read back the least deviation, where no dispatch mode sees it."""

_UNGUARDED = ("storage_offset", "_version")
"""No guard covers these facts about a tensor."""


def _has_mask(indices: object) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(indices))


def _is_for_the_device(*used: torch.Tensor) -> bool:
    """Without a GPU, the CPU is the device."""
    return any(tensor.is_cuda or capturer.is_on_device(tensor) for tensor in used) or not capturer.makes_graphs()


def _is_a_scalar_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.dim() and not tensor.requires_grad and not capturer.is_on_device(tensor)


def _uses_the_host(func: OpOverload, args: Arguments, kwargs: Keywords, given: list[torch.Tensor]) -> bool:
    """Return True if an op reads or writes the host's memory, or waits for the device."""
    name = func.overloadpacket.__name__
    if "index_put" in name and _has_mask(args[1]):  # torch turns only the simplest of these into a masked fill
        return len(tensors_in(args[1])) != 1 or args[2].numel() != 1 or args[2].is_cuda or any(args[3:])
    if name in ("lift_fresh", "scalar_tensor"):  # a number on its way into an op, or data being uploaded
        return bool(given) and (given[0].is_cuda or given[0].dim() > 0)
    if name == "fill_":
        return not capturer.is_on_device(args[0])
    to_host = torch.device(kwargs.get("device") or "cuda").type not in capturer.capturers
    return func in _CHECK_ON_HOST or to_host or not all(map(capturer.is_on_device, given))


def _is_a_head(vector: torch.Tensor, _: int = 0, start: int | None = 0, stop: int | None = None, *step: int) -> bool:
    return vector.dim() == 1 and stop is not None and 0 <= (start or 0) < stop <= len(vector)


class ObservedOps:
    """Collects the ops that the dispatcher sees during one torch call."""

    def __init__(self) -> None:
        self.ops: list[OpOverload] = []
        self._written: set[int] = set()
        self._used: set[int] = set()
        """Ops other than casts have been given the tensors with these ids."""
        self._sizes: set[int] = set()
        self._scalars: set[int] = set()
        """Kernels have been given the tensors with these ids, which are on the CPU, as numbers."""
        self.resizable: set[int] = set()
        """Ops would give the tensors with these ids another shape, if their other operands had other sizes."""
        self._reads_back = self._sizes_by_data = False
        self._needs_host = self._is_odd = False
        self._takes_a_head = False
        """The last op has taken items from a vector that are there at any greater length too."""

    def note(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> None:
        self.ops.append(func)
        given, written = tensors_in(args, kwargs), schemas.written_by(func, args, kwargs)
        kind = schemas.kind_of_call(func, args, kwargs)
        self._written.update(tensors.storage_span(tensor)[0] for tensor in written if tensors.is_ordinary(tensor))
        if torch.Tag.inplace_view in func.tags or any(argument.is_out for argument in func._schema.arguments):
            self.resizable.update(map(id, written))
        name = func.overloadpacket.__name__
        self._sizes.update(numbers.sizes_in(args))
        self._used.update(id(tensor) for tensor in given if name != "_to_copy")
        self._takes_a_head = func is aten.slice.Tensor and _is_a_head(*args)
        if func is aten.index.Tensor:
            self._sizes_by_data |= _has_mask(args[1])
        elif torch.Tag.dynamic_output_shape in func.tags or func is aten._local_scalar_dense.default:
            self._sizes_by_data = True  # a tensor that is read as a number may be a size
        self._reads_back |= kind is OpKind.NEEDS_HOST or (name == "_to_copy" and str(kwargs.get("device")) == "cpu")
        if name == "set_" and not args[0].numel():  # so a recurrent layer finds the buffer of its weights
            kind = OpKind.CAPTURABLE
        has_generator = kwargs.get("generator") is not None
        is_odd = kind is not OpKind.CAPTURABLE or not all(map(tensors.is_ordinary, given))
        if torch.Tag.pointwise in func.tags and any(map(capturer.is_on_device, given)):
            self._scalars.update(id(tensor) for tensor in given if _is_a_scalar_on_host(tensor))
            given = [tensor for tensor in given if id(tensor) not in self._scalars]
        self._needs_host |= _uses_the_host(func, args, kwargs, given) or has_generator or is_odd
        self._is_odd |= is_odd or name == "lift_fresh"

    def conclude(self, planned: Statement, index: int, call: Any, result: Any, constants: set[int]) -> Statement:
        """Return the statement as what its ops have shown it to be. ``call`` is the script's description of it.

        ``constants`` has the ids of its operands that are scalars on the CPU, and are unlikely ever to differ.
        """
        made, given = tensors_in(result), call.operands.tensors
        self._sizes_by_data |= call.name in SIZED_BY_A_HOST_TENSOR and len(given) > 1
        # Torch reads the values for a tensor's text with all dispatch modes disabled.
        self._reads_back |= isinstance(result, str) and call.name != "type"
        effects = Effects(
            written=frozenset(self._written).intersection(tensors.storage_span(tensor)[0] for tensor in given),
            draws=any(torch.Tag.nondeterministic_seeded in func.tags for func in self.ops),
            uses_library=any(map(schemas.may_use_a_library, self.ops)),
            is_blank=any("empty" in func.__name__ for func in self.ops[-1:]),
            takes_any_values=all(map(schemas.takes_any_values, self.ops)),
            is_pointwise=bool(self.ops) and all(torch.Tag.pointwise in func.tags for func in self.ops),
            kernels=sum(map(schemas.does_work, self.ops)) if _is_for_the_device(*made, *given) else 0,
        )
        retains = autograd.has_joined(given, made, bool(self._written))
        facts = {"effects": effects, "autograd": Autograd(retains, retains and torch.is_grad_enabled())}
        if isinstance(planned, HostCall) or self.waits:
            is_of_the_host = call.name == "item" and not _is_for_the_device(*given)
            outcome = self._result_on_host(planned, index, call, made)
            is_early = is_of_the_host or call.may_come_early
            return as_kind(HostCall, planned, result=outcome, may_come_early=is_early, **facts)
        varying = [item for item in call.operands.variables if item.varies_with]
        are_values = [numbers.is_a_value(item.value(), self.ops, self._sizes) for item in varying]
        outcome = Result(frozenset() if all(are_values) or self._has_fixed_size(call, made) else planned.varies_with)
        if not self.ops and not made and not call.name.endswith(_UNGUARDED):
            return as_kind(Compute if planned.varies_with else Settled, planned, result=outcome)
        if self._makes_a_constant(call, made, effects, constants):
            return as_kind(HostCall, planned, result=Result(is_a_constant=True), may_come_early=True, **facts)
        self._needs_host |= not self._scalars <= constants
        is_on_device = all(capturer.is_on_device(tensor) or id(tensor) in self._scalars for tensor in (*made, *given))
        if self._needs_host or (not made and result is not None) or not is_on_device:
            return as_kind(HostCall, planned, result=outcome, fixes_layout=bool(self.ops) and not self._is_odd, **facts)
        if retains and not autograd.is_recorded(given, made):  # a new leaf must not lie in a graph's memory
            return as_kind(HostCall, planned, result=outcome, **facts)
        if torch._C._is_any_autocast_enabled() and any(tensor.requires_grad for tensor in given):
            weights = (tensor for tensor in given if tensor.requires_grad and id(tensor) not in self._used)
            cast = frozenset(tensors.storage_span(weight)[0] for weight in weights if self.ops)
            records = retains and torch.is_grad_enabled()
            facts["autograd"] = Autograd(True, records, True, cast, modes.autocast_nesting())
        outcome = outcome._replace(is_new=self._makes_one_tensor(made, given))
        if not varying:
            return as_kind(DeviceCall, planned, result=outcome, **facts)
        of_sizes = [not {DynamicSize, DynamicShape}.isdisjoint(map(type, item.varies_with)) for item in varying]
        values = [is_one and not is_a_size for is_one, is_a_size in zip(are_values, of_sizes, strict=True)]
        is_patchable = all(values) and numbers.can_be_patched(call.name, self.ops, [*given, *made], retains)
        return as_kind(
            DeviceCall, planned, result=outcome, takes_values=any(values), is_patchable=is_patchable, **facts
        )

    def _makes_one_tensor(self, made: list[torch.Tensor], given: list[torch.Tensor]) -> bool:
        is_computed = len(made) == 1 and bool(self.ops) and not self._written and not any(op.is_view for op in self.ops)
        return is_computed and not any(tensors.shares_storage(made[0], tensor) for tensor in given)

    def _makes_a_constant(self, call: Any, made: list[torch.Tensor], effects: Effects, constants: set[int]) -> bool:
        operands = call.operands
        is_of_constants = not operands.refs and all(id(item.value()) in constants for item in operands.variables)
        is_new = (
            len(made) == 1 and _is_a_scalar_on_host(made[0]) and all(made[0] is not old for old in operands.tensors)
        )
        return is_of_constants and is_new and not effects.draws and not effects.written and capturer.makes_graphs()

    def _result_on_host(self, planned: Statement, index: int, call: Any, made: list[torch.Tensor]) -> Result:
        if self._sizes_by_data or not made:
            return Result(frozenset({DynamicSize(index) if made else DynamicValue(index)}))
        if call.guesses_size and len(made) == 1:
            return Result(is_an_upload=True)
        return Result(planned.result.varies_with if isinstance(planned, HostCall) else planned.varies_with)

    @property
    def waits(self) -> bool:
        """Tell whether the host has had to wait for the device."""
        return self._reads_back or self._sizes_by_data

    def _has_fixed_size(self, call: Any, made: list[torch.Tensor]) -> bool:
        """Return True if a result is likely to keep its size however the operands vary. A branch makes sure."""
        if len(made) != 1 or not self.ops:
            return False
        varying = [item.value() for item in call.operands.variables if item.varies_with]
        sizes_vary = any(isinstance(value, torch.Tensor) for value in varying)
        if self._takes_a_head and len(self.ops) == len(varying) == 1 and sizes_vary:  # as in randperm(n)[:256]
            kinds = {type(source) for item in call.operands.variables for source in item.varies_with}
            return kinds.isdisjoint((DynamicSize, DynamicShape))
        if self.ops[-1].is_view:  # x[t] and x[t : t + n], but not x[:t]
            is_indexing = set(self.ops) <= {aten.select.int, aten.slice.Tensor}
            return is_indexing and not sizes_vary and not call.operands.has_open_slice
        return not made[0].dim() or (not sizes_vary and all(torch.Tag.pointwise in func.tags for func in self.ops))


@functools.lru_cache(maxsize=1024)
def _on_device(data: tuple[Any, ...] | Any, _: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with tensors.outside_modes():
        return torch.tensor(data, dtype=dtype, device=device)


def on_device(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a cached tensor of these numbers, which must never be written.

    Torch would upload the numbers on each call, and wait for that.
    """
    return _on_device(data, repr(data), dtype, device)
