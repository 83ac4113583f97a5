"""Collectives, and what ``DistributedDataParallel`` asks of its reducer, as host calls."""

from collections.abc import Sequence
from typing import Any

from graphcap import _torch
from graphcap._cpython import frames
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of, package_of
from graphcap._ir.statements import Role
from graphcap._torch import distributed
from graphcap._trace.takeover.planner import How, Planner, Work


def work_for(planner: Planner, function: Any, given: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    """``given`` begins with a method's receiver."""
    if distributed.is_query(function):
        return _guarded(planner, function, given, kwargs)
    is_reducers = bool(given) and distributed.is_reducer(given[0]) and package_of(function) == "torch"
    if not (is_reducers or distributed.is_collective(function)) or not _torch.usable():
        return None
    how = How(Role.HOST, is_torch=True, retains=is_reducers, takes_objects=True)
    if is_reducers:
        _guard_hooks(planner)
    return planner.operation(planner.operation_of(function.__name__, function, given, kwargs), how)


def _guard_hooks(planner: Planner) -> None:
    """The reducer calls a communication hook in the midst of a backward pass, and only its owner lists them."""
    frame, access = planner.inputs.frame, planner.access
    for owner in frames.arguments_in(frame)[:1] if frame is not None else ():
        if id(owner) in access.known and (hooks := (places.instance_dict(owner) or {}).get("_comm_hooks")) is not None:
            access.attribute(owner, "_comm_hooks")
            access.size(hooks, truth=True)
            planner.has_communication_hook |= bool(hooks)


def _guarded(planner: Planner, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Work | None:
    inputs, needs = planner.inputs, list[Any]()
    planner.variables.pin_within([*args, *kwargs.values()])
    if not all(kind_of(value) is Kind.VALUE or id(value) in inputs.known for value in (*args, *kwargs.values())):
        return None
    positional, named = inputs.key_source(tuple(args), needs), inputs.key_source(tuple(kwargs.items()), needs)

    def ask() -> Any:
        answer = function(*args, **kwargs)
        source = f"{inputs.scope.constant(_answer_of)}({inputs.scope.constant(function)}, {positional}, {named})"
        inputs.learn(str(answer), source, needs, f"{function.__name__}()").is_live = True
        return answer

    return ask


def _answer_of(function: Any, args: Sequence[Any], named: Sequence[tuple[str, Any]]) -> str:
    return str(function(*args, **dict(named)))
