"""Uploads and views that need not be new in each call: numbers that torch would wait for, and Warp's new arrays."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import warp as wp

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import How, Operation, Planner, Work, is_data
from graphcap._trace.variables.operands import NotPlain
from graphcap._warp import blocks, warp_types

_OF_A_PLAIN_UPLOAD = {"data", "dtype", "shape", "device", "requires_grad"}


def copy_of(planner: Planner, call: "functools.partial[Any]") -> Work | None:
    """Return work that stands for ``torch.tensor`` of constant data."""
    operands = planner.operands()
    if not str(call.keywords.get("device")).startswith("cuda") or call.keywords.get("requires_grad"):
        return None
    try:
        operands.source([*call.args, *call.keywords.values()])
        if operands.variables or operands.refs:
            return None
        with _torch.tensors.outside_modes():
            made = call()
    except (NotPlain, TypeError, ValueError, RuntimeError):  # the step's own call will say so
        return None
    planner.inputs.root(made, "a constant")
    return planner.operation(Operation("tensor", "{}.clone()", [made], made.clone))


def into_a_temporary(planner: Planner, upload: Work, operands: Sequence[Any], kwargs: dict[str, Any]) -> Work:
    """Return work for ``wp.array(data)`` whose result has the same address in every call, as graphs need."""
    may_vary = any(map(is_data, operands)) or any(planner.variables.within(operands))
    planner.has_sized |= may_vary
    if (may_vary and not planner.hints.fixes_sizes) or not kwargs.keys() <= _OF_A_PLAIN_UPLOAD:
        return upload

    def work() -> Any:
        variable, constant = planner.variables.live.get(id(made := upload())), planner.inputs.scope.constant
        if variable is None or planner.script is None or not made.is_contiguous or not made.size:
            return made
        layout = warp_types.array_layout
        planner.script.branch(variable, f"{constant(layout)}({variable.source}) != {constant(layout(made))}")
        fixed = wp.empty_like(made)
        copy = planner.call("copy", wp.copy, fixed, made, how=How(Role.HOST, waits=True))
        (copy or functools.partial(wp.copy, fixed, made))()
        return fixed

    return work


def view_of(planner: Planner, array: wp.array) -> Work | None:
    """Plan ``wp.to_torch`` of an older array or a temporary. Its memory is fixed, so no replay needs the call."""
    if type(array) is not wp.array or array.requires_grad or not array.size or id(array) in planner.variables.live:
        return None
    script, ref = planner.script, planner.inputs.known.get(id(array))
    if script is None or _torch.tensors.scalar_dtype(array) is None or (ref is not None and ref.is_ignored):
        return None
    if ref is None and script.loans.tensor_under(array) is not None:
        return None

    def tensor_over(array: wp.array) -> Any:
        with _torch.tensors.dispatch_modes_disabled():
            return wp.to_torch(array)

    fixed = tensor_over(array if ref is not None else blocks.view_like(array, array.ptr, None, None))
    planner.inputs.root(fixed, "a constant")
    planner.inputs.given_to_untraced.add(id(array))
    # Unlike `detach`, `data` has a version counter of its own, as each result of `to_torch` does.
    # The step's own tensor must keep a temporary alive, and the statement must name that as its operand.
    operands, form = ([fixed], "{}.data") if ref is not None else ([fixed, array], "({}, {})[0].data")
    return planner.operation(Operation("to_torch", form, operands, lambda: tensor_over(array).detach()))


def store(planner: Planner, tensor: Any, key: Any, value: Any) -> Work | None:
    """Return work that stands for ``tensor[key] = value``."""
    key = index_for(planner, tensor, key)
    indices = [part for part in (key if type(key) is tuple else (key,)) if kind_of(part) is Kind.TENSOR]
    # With a mask, torch makes it a fill, which needs the number as it is.
    if type(value) in (int, float, bool) and indices and all(index.element_size() > 1 for index in indices):
        if id(value) not in planner.variables.live:
            value = _constant(planner, value, tensor.dtype, tensor)
        elif _is_on_device(planner, tensor) and (fill := _scalar_like(planner, tensor, value)):
            return lambda: (store(planner, tensor, key, fill()) or functools.partial(tensor.__setitem__, key, value))()
    return planner.call("setitem", operator.setitem, tensor, key, value)


def _scalar_like(planner: Planner, tensor: Any, number: Any) -> Work | None:
    """Return work that puts a changing number on the device, in a tensor's dtype.

    A graph can be patched only with floats, so an integer that the guard computes gets there as a double.
    """
    torch, limits = _torch.loaded(), _torch.numbers.exact_integers(tensor.dtype)
    as_it_is = planner.call("full", type(tensor).new_full, tensor, (), number)
    is_early = type(number) is int and planner.variables.live[id(number)].ref is not None
    if as_it_is is None or not is_early or not limits[0] <= number <= limits[1]:
        return as_it_is
    to_float = planner.call("float", _torch.numbers.exactly_as_float, number, *limits)
    model = _constant(planner, 0.0, torch.float64, tensor)

    def work() -> Any:
        assert to_float is not None
        fill = planner.call("full", torch.Tensor.new_full, model, (), to_float())
        convert = fill and planner.call("to", torch.Tensor.to, fill(), tensor.dtype)
        return convert() if convert else tensor.new_full((), number)

    return as_it_is if to_float is None else work


def scaled(planner: Planner, left: Any, right: Any) -> Work | None:
    """Return work for a changing number times a tensor that needs a gradient, as a schedule's weight of a loss is.

    Autograd would keep the number in a node, where nothing can patch it. So it is put on the device first.
    """
    tensor, number = (left, right) if kind_of(left) is Kind.TENSOR else (right, left)
    variable = planner.variables.live.get(id(number))
    if variable is None or not isinstance(number, float) or kind_of(tensor) is not Kind.TENSOR:
        return None
    if planner.script is None or not planner.may_add_statements() or not _is_on_device(planner, tensor):
        return None
    logged = planner.script.logged_call()  # a rerun may find that a later write has made the tensor need a gradient
    if not (_torch.numbers.is_scaled_exactly(tensor) if logged is None else logged == "factor"):
        return None
    if (factor := planner.call("factor", operator.mul, _constant(planner, 1.0, tensor.dtype, tensor), number)) is None:
        return None
    return lambda: (planner.call("*", operator.mul, tensor, made := factor()) or functools.partial(tensor.mul, made))()


def index_for(planner: Planner, tensor: Any, key: Any) -> Any:
    """Return the key with each list of numbers in it on the tensor's device."""
    if type(key) is not tuple:
        return _listed(planner, key, tensor)
    return tuple(_listed(planner, part, tensor) for part in key) if list in map(type, key) else key


def _listed(planner: Planner, part: Any, tensor: Any) -> Any:
    if type(part) is not list or set(map(type, part)) != {int} or next(planner.variables.within([part]), None):
        return part
    planner.use(part)
    made = _constant(planner, tuple(part), _torch.loaded().int64, tensor)
    return part if type(made) is tuple else made


def _is_on_device(planner: Planner, tensor: Any) -> bool:
    return planner.script is not None and _torch.tensors.is_plain(tensor) and _torch.capturer.is_on_device(tensor)


def _constant(planner: Planner, numbers: Any, dtype: Any, beside: Any) -> Any:
    if not _is_on_device(planner, beside):
        return numbers
    try:
        made = _torch.observed.on_device(numbers, dtype, beside.device)
    except (RuntimeError, OverflowError, ValueError):  # it does not fit, as the step is about to hear
        return numbers
    planner.inputs.root(made, "a constant")
    return made
