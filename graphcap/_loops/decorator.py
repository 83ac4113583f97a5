"""Defines ``@bounded_loop``, and works out a loop's counts and flag from the arguments of each call."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import warp as wp

from graphcap._context import streams
from graphcap._context.ownership import Ownership
from graphcap._context.wrappers import Wrapper, as_method
from graphcap._cpython.references import raw_count
from graphcap._loops.choice import Shape, checked_count
from graphcap._loops.context import LaunchContext
from graphcap._loops.loop import Loop, check_flag
from graphcap._loops.run import run_loop
from graphcap._torch.uncompiled import uncompiled
from graphcap._trace.observer import traced, visibly
from graphcap._trace.tracer import current_tracer

P = ParamSpec("P")
Count = int | str | Callable[..., int]


@traced
def _attribute_at(value: Any, names: list[str]) -> Any:
    for name in names:
        value = getattr(value, name)
    return value


@traced
def _options_of(loop: "_BoundedLoop") -> dict[str, Any]:
    return {**loop.options}


def _device_and_stream(flag: wp.array | None) -> tuple[wp.Device, wp.Stream | None]:
    """Choose where a loop runs that was given no ``LaunchContext``."""
    device = wp.get_device(None if flag is None else flag.device)
    return device, streams.choose(device, streams.capturing_torch_stream(device) or "warp") if device.is_cuda else None


class _BoundedLoop:
    """The decorator's wrapper calls this object in place of the loop's body."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.options, self._index = options, options["index"]
        self.ownership: Ownership | None = None
        inner = getattr(function, "__func__", function)
        self._name = getattr(inner, "__qualname__", type(inner).__name__)
        self._parameters = inspect.signature(inner).parameters
        self._names = [name for name, p in self._parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for option, value in options.items():
            if isinstance(value, str) and value.partition(".")[0] not in self._parameters:
                listed = ", ".join(self._parameters) or "none"
                error = TypeError if option in Shape._fields else ValueError
                raise error(f"{option}={value!r} names no parameter of {self._name} (its parameters: {listed})")

    @uncompiled
    def __call__(self, body: Any, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (ownership := self.ownership) and (references := raw_count(ownership.wrapper())) not in ownership.checked:
            instance = (body := ownership.check(references)).__self__
        body = as_method(body, instance)
        given = args if instance is None else (instance, *args)
        options = _options_of(self)
        index: str | int | None = self._index
        if index in kwargs:
            raise TypeError(f"{self._name} receives {index!r} from the loop, so the caller must not pass it")
        if index in self._names and (position := self._names.index(index)) <= len(given):
            index = position - (len(given) - len(args))
        counts = [checked_count(name, self._resolve(name, options[name], given, kwargs)) for name in Shape._fields]
        if (tracer := current_tracer()) is not None:
            tracer.variables.pin_within(counts)
        flag = self._resolve("active", options["active"], given, kwargs)
        context = next((value for value in (*args, *kwargs.values()) if type(value) is LaunchContext), None)
        if flag is not None:
            check_flag(flag, "active", context and context.device)
        device, stream = (context.device, context.stream) if context else _device_and_stream(flag)
        run_loop(
            Loop(self._name, body, args, kwargs, index, Shape(*counts), flag, self.options["absorbing"], device, stream)
        )

    def _resolve(self, option: str, value: Any, given: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callable(value):
            return visibly(value, given, kwargs)
        if not isinstance(value, str):
            return value
        first, *rest = value.split(".")
        names = [name for name in self._names if name != self._index]
        start = kwargs.get(first, dict(zip(names, given, strict=False)).get(first, self._parameters[first].default))
        if start is inspect.Parameter.empty:
            raise TypeError(f"{self._name}() is missing the argument {first!r}, which {option}={value!r} needs")
        return _attribute_at(start, rest)


def bounded_loop(
    n_iters: Count,
    *,
    active: wp.array | str | Callable[..., wp.array | None] | None = None,
    first_check: Count = 0,
    check_every: Count = 1,
    index: str | None = None,
    absorbing: bool = False,
) -> Callable[[Callable[P, Any]], Callable[..., None]]:
    """Turn a function that does one iteration into one that runs the loop, eagerly or inside a graph.

    In a graph the device ends the loop, so a solver can stop at convergence without a read-back. Python never learns
    the count there, so the body must not need the host, and must leave Python state at each check as it found it.

    Each of the first four arguments is a value, the name of one of the function's parameters, a dotted path from one
    such as "self.active", or a callable that takes the call's arguments.

    Args:
        n_iters: The most iterations.
        active: The flag, a ``wp.array`` of one int32 that you set before the loop. When a check finds 0 there, the
            loop ends. With None all iterations run.
        first_check: How many iterations always run.
        check_every: How many iterations follow each check.
        index: The name of the parameter that receives the iteration number, from 0. The caller leaves it out.
        absorbing: True vouches that iterations after ``active[0]`` is 0 change nothing, so that they may be run.

    Returns:
        A decorator. The function that it gives returns None.

    Raises:
        TypeError: A count is not an integer or names no parameter, or the flag is not an array of one int32.
        ValueError: A count is out of range, or ``active`` or ``index`` names no parameter.

    Examples:
        >>> import graphcap, warp as wp
        >>> @wp.kernel
        ... def halve(x: wp.array(dtype=float), active: wp.array(dtype=int)):
        ...     x[0] = 0.5 * x[0]
        ...     active[0] = wp.where(x[0] > 1.0, 1, 0)
        >>> @graphcap.bounded_loop(100, active="active")
        ... def solve(x, active):
        ...     wp.launch(halve, dim=1, inputs=[x, active])
        >>> x = wp.full(1, 12.0)
        >>> solve(x, wp.ones(1, dtype=int))
        >>> x.numpy().tolist()  # 4 of the 100 iterations ran
        [0.75]
    """
    options = {"n_iters": n_iters, "first_check": first_check, "check_every": check_every}
    for name, value in options.items():
        if not isinstance(value, str) and not callable(value):
            checked_count(name, value)
    if active is not None and not isinstance(active, str) and not callable(active):
        check_flag(active, "active")
    if index is not None and (not isinstance(index, str) or "." in index):
        raise TypeError(f"index must be the name of a parameter, not {index!r}")
    everything = {**options, "active": active, "index": index, "absorbing": bool(absorbing)}

    def decorate(function: Callable[P, Any]) -> Callable[..., None]:
        loop: Callable[..., None] = _wrap(function, everything)
        return loop

    return decorate


def _wrap(function: Any, options: dict[str, Any]) -> Any:
    """Pickles name this function, so it must stay where it is."""
    loop = _BoundedLoop(function, options)
    wrapper = Wrapper.make(function, loop, _wrap, options)
    loop.ownership = wrapper._self_ownership
    return wrapper
