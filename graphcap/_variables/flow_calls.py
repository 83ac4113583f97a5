"""The three kinds of call that take a variable: a Python function, a pure function of numbers, and a launch."""

import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import warp as wp

from graphcap._guards.kinds import NUMBERS, package_of
from graphcap._ir.listener import own_listener
from graphcap._ops.kernels import Kernel
from graphcap._variables.variables import Variable, Variables
from graphcap._warp import warp_types
from graphcap._warp.runtime import runtime

_PURE = frozenset(map(id, (abs, min, max, round, pow, bool, *NUMBERS)))
_LAUNCHES = (wp.launch, wp.launch_tiled)
_LAUNCH_PARAMETERS = tuple(inspect.signature(wp.launch).parameters)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Bundle(NamedTuple):
    """A list or tuple that the step has just made, with the variables in it. Only tracked slots refer to it."""

    address: int
    items: dict[int, Variable]


Shadow = Variable | Bundle


def is_number(shadow: Shadow | None) -> TypeGuard[Variable]:
    return isinstance(shadow, Variable) and type(shadow.ref.value) in NUMBERS


def is_immutable_number(value: Any) -> bool:
    return type(value) in NUMBERS or type(value) is bool


def is_pure(function: Any, count: int) -> bool:
    """Whether calling it again with the same numbers gives the same result, and does nothing else."""
    cls = type(function)
    if cls is types.BuiltinFunctionType and package_of(function) == "math":
        return True
    if cls is np.ufunc:
        return bool(count == function.nin and getattr(np, function.__name__, None) is function)
    return id(function) in _PURE or warp_types.computes_a_value(function)


def bind(
    function: Any, given: Sequence[Shadow | None], names: tuple[str, ...]
) -> tuple[types.CodeType | None, dict[int, Shadow], list[Shadow | None]]:
    """The code that a call will run, the shadow of each of its locals, and the shadows that cannot be tracked."""
    if type(function) is types.MethodType:
        return bind(function.__func__, [None, *given], names)
    if type(function) is not types.FunctionType or function.__code__.co_flags & _SUSPENDS:
        return None, {}, list(given)
    code, bound, lost = function.__code__, {}, []
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    positional = len(given) - len(names)
    for position, shadow in enumerate(given):
        if shadow is None:
            continue
        if position < positional:
            index = position if position < code.co_argcount else None
        else:
            name = names[position - positional]
            index = parameters.index(name) if name in parameters[code.co_posonlyargcount :] else None
        if index is None or parameters[index] in code.co_cellvars:
            lost.append(shadow)
        else:
            bound[index] = shadow
    return code, bound, lost  # type: ignore[return-value]


def is_launch(function: Any) -> bool:
    return any(function is launch for launch in _LAUNCHES)


def note_launch(
    variables: Variables,
    pin: Callable[[Iterable[Shadow | None]], None],
    values: list[Any],
    given: list[Shadow | None],
    names: tuple[str, ...],
) -> Callable[[], None] | None:
    """What to do after the launch: give its op a binding for each variable among the kernel's arguments."""
    keys = (*_LAUNCH_PARAMETERS[: len(values) - len(names)], *names)
    shadows, inputs = dict(zip(keys, given, strict=False)), dict(zip(keys, values, strict=False)).get("inputs", ())
    # A tape keeps the lists for its backward pass, and a capture of the step's own may outlive the call.
    listener = own_listener()
    if listener is None or runtime().tape is not None or listener.captures.is_open:
        pin(given)
        return None
    if len(keys) != len(values) or type(inputs) not in (list, tuple):
        pin(given)
        return None
    arguments: dict[int, Variable] = {}
    for key, shadow in shadows.items():
        if isinstance(shadow, Bundle) and key in ("inputs", "outputs"):
            start = 0 if key == "inputs" else len(inputs)
            arguments |= {start + index: item for index, item in shadow.items.items() if not item.is_pinned}
        else:
            pin([shadow])
    if not arguments:
        return None
    ops, count = listener.recording.ops, len(listener.recording.ops)

    def make_bindings() -> None:
        if len(ops) != count + 1 or not isinstance(primitive := ops[-1].primitive, Kernel):
            pin(arguments.values())
            return
        bindings = [
            (item, variables.binding(item, primitive, index, ops[-1].data)) for index, item in arguments.items()
        ]
        pin(item for item, binding in bindings if binding is None)
        ops[-1] = ops[-1]._replace(bindings=tuple(binding for _, binding in bindings if binding is not None))

    return make_bindings
