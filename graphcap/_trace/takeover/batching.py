"""Traces a ``vmap`` that cannot be a sealed call, such as one over objects, as a scope around ordinary statements.

All of its Python is traced, torch's too. A batched tensor is no variable, but the ordinary tensor inside it is. So each
statement opens the levels, wraps its operands, makes its call and unwraps the result, and no wrapper outlives it.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

from graphcap import _torch
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Code, Severity
from graphcap._trace.observer import needs_python
from graphcap._trace.variables.script import Planned, Script
from graphcap._trace.variables.variables import Variables

_DEEPEST = 8


def must_be_a_scope(args: Sequence[Any], known: Container[int]) -> bool:
    """Return True for a ``vmap`` that is given objects to map over, or that is inside such a ``vmap``."""
    return bool(_torch.batching.open_levels()) or any(_is_a_collection(value, known, 0) for value in args)


def _is_a_collection(value: Any, known: Container[int], depth: int) -> bool:
    if type(value) in (list, tuple, dict):
        return depth < _DEEPEST and any(_is_a_collection(item, known, depth + 1) for item in places.snapshot(value))
    is_new = not callable(value) and id(value) not in known
    return kind_of(value) is Kind.OBJECT and (is_new or _torch.batching.is_a_collection(value))


def wrapping(
    script: Script, variables: Variables, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """Return work for the call with which ``vmap`` wraps an argument."""
    variables.pin_within([*args[1:], *kwargs.values()])
    return lambda: _keep(script, variables, function(*args, **kwargs))


def run(script: Script, variables: Variables, call: Planned, work: Callable[[], Any]) -> Any:
    """Make a call a statement that gives ordinary tensors, and return the batched ones that the step expects."""
    batching, given = _torch.batching, call.operands.batched
    before, forms = [_layout(tensor) for tensor in given], list[Any]()

    def unwrap(tensor: Any) -> Any:
        """A call that works in place gives its operand back. Any other tensor is described by its hidden dimensions."""
        forms.append(next((at for at, operand in enumerate(given) if operand is tensor), batching.dims_of(tensor)))
        return batching.inside(tensor)

    def wrap_again(tensor: Any) -> Any:
        form = next(remaining)
        return given[form] if type(form) is int else _keep(script, variables, batching.batched(tensor, form))

    result = script.run(call._replace(batch_dims=forms), lambda: batching.replacing(work(), unwrap))
    if before != [_layout(tensor) for tensor in given]:  # a rerun's wrapper would not follow
        needs_python(Code.TORCH_RESHAPES, call.name, severity=Severity.EAGER)
    remaining = iter(forms)
    return batching.replacing(result, wrap_again) if any(form != () for form in forms) else result


def _layout(tensor: Any) -> tuple[Any, ...]:
    inside = _torch.batching.inside(tensor)
    return id(inside), _torch.tensors.extent(inside), _torch.batching.dims_of(tensor)


def _keep(script: Script, variables: Variables, tensor: Any) -> Any:
    """No statement sees the step ask a batched tensor for its size, so that must be the same in each replay."""
    if _torch.batching.is_batched(tensor):
        inside = _torch.batching.inside(tensor)
        if (variable := variables.live.get(id(inside))) is not None and variable.varies_with:
            script.require_facts(variable, _torch.tensors.kind_and_shape, inside)
            variable.varies_with = frozenset()
    return _torch.batching.holding(tensor)
