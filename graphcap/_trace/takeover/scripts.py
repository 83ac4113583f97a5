"""Makes a statement of a call of a scripted module, whose operands include the tensors that the module holds."""

from collections.abc import Sequence
from typing import Any

from graphcap import _torch
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import How, Planner, Work


def call(planner: Planner, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    """Return None if no graph can stand for the method, as it may change its module."""
    scripts, inputs = _torch.scripts, planner.inputs
    ref = inputs.known.get(id(method))
    if ref is None or scripts.has_python_ops(method) or (paths := scripts.attributes_read_by(method)) is None:
        return None
    constant, tensors = inputs.scope.constant, {}
    inputs.require(ref, f"{ref.name} is not {constant(method)}")
    for path in paths:
        value, source = scripts.read(method, path), f"{constant(scripts.read)}({ref.name}, {constant(path)})"
        inputs.learn(value, source, [ref], ".".join((ref.label, *path))).is_volatile = True
        if kind_of(value) is Kind.TENSOR:
            tensors[path] = value
    operands = [method, list(tensors.values()), *args]
    what = planner.operation_of(method.name, scripts.MethodCall(list(tensors)), operands, kwargs)
    return planner.operation(what, How(Role.TORCH, is_torch=True, receiver=method, is_a_script=True))
