"""Makes host calls of collectives and of a ``DistributedDataParallel``'s reducer. Each rank makes its own, in order."""

from collections.abc import Sequence
from typing import Any

from graphcap._cpython import frames
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.statements import Role
from graphcap._trace.takeover.planner import How, Planner, Work


def call(
    planner: Planner, function: Any, given: Sequence[Any], kwargs: dict[str, Any], is_of_reducer: bool
) -> Work | None:
    if is_of_reducer:
        _guard_hooks(planner)
    how = How(Role.HOST, is_torch=True, retains=is_of_reducer, takes_objects=True)
    return planner.operation(planner.operation_of(function.__name__, function, given, kwargs), how)


def _guard_hooks(planner: Planner) -> None:
    """The reducer calls a communication hook in the midst of a backward pass, and only its owner lists them."""
    frame, access = planner.inputs.frame, planner.access
    for owner in frames.arguments_in(frame)[:1] if frame is not None else ():
        if id(owner) in access.known and (hooks := (places.instance_dict(owner) or {}).get("_comm_hooks")) is not None:
            access.attribute(owner, "_comm_hooks")
            access.size(hooks, truth=True)
            planner.has_communication_hook |= bool(hooks)


def query(planner: Planner, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    """Have the guard ask a question about a process group again, such as for this process's rank."""
    inputs, needs = planner.inputs, list[Any]()
    planner.variables.pin_within([*args, *kwargs.values()])
    if not all(kind_of(value) is Kind.VALUE or id(value) in inputs.known for value in (*args, *kwargs.values())):
        return None
    positional, named = inputs.key_source(tuple(args), needs), inputs.key_source(tuple(kwargs.items()), needs)

    def ask() -> Any:
        answer = function(*args, **kwargs)
        source = f"{inputs.scope.constant(_answer_of)}({inputs.scope.constant(function)}, {positional}, {named})"
        inputs.learn(str(answer), source, needs, f"{function.__name__}()").is_volatile = True
        return answer

    return ask


def _answer_of(function: Any, args: Sequence[Any], named: Sequence[tuple[str, Any]]) -> str:
    return str(function(*args, **dict(named)))
