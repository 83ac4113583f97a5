"""Defines ``@captured`` and ``GraphCache``."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

import warp as wp

from graphcap._context.options import Options, checked_options
from graphcap._context.scopes import CaptureClass
from graphcap._context.wrappers import Wrapper
from graphcap._stage.stage import Stage
from graphcap._torch.uncompiled import uncompiled

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")
_NOT_STEPS = (inspect.isclass, inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


class _Settings(TypedDict, total=False):
    warmup: int
    enabled: bool
    device: Any
    stream: wp.Stream | str | None
    max_graphs: int
    strict: bool
    ignore: Iterable[str]
    frozen: bool
    outputs: Literal["fresh", "reuse"]
    capture_class: CaptureClass | None
    schedule: Literal["auto", "serial"]
    fuse: bool
    trust: Iterable[Callable[..., Any]]
    host: Iterable[Callable[..., Any]]


@overload
def captured(fn: F, /, *, stage: str | None = None, **settings: Unpack[_Settings]) -> F: ...
@overload
def captured(fn: None = None, /, *, stage: str | None = None, **settings: Unpack[_Settings]) -> Callable[[F], F]: ...
def captured(
    fn: Any = None,
    /,
    *,
    stage: str | None = None,
    warmup: int = 1,
    enabled: bool = True,
    device: wp.DeviceLike = None,
    stream: wp.Stream | str | None = "auto",
    max_graphs: int = 8,
    strict: bool = False,
    ignore: Iterable[str] = (),
    frozen: bool = False,
    outputs: Literal["fresh", "reuse"] = "fresh",
    capture_class: CaptureClass | None = None,
    schedule: Literal["auto", "serial"] = "auto",
    fuse: bool = True,
    trust: Iterable[Callable[..., Any]] = (),
    host: Iterable[Callable[..., Any]] = (),
) -> Any:
    """Run a step on CUDA graphs, with the arrays, Python state, return values and exceptions of plain calls.

    Write ``@captured``, ``@captured(...)`` or ``captured(fn, ...)``. The decorated step is called a *stage*. Its first
    call runs eagerly, and the next is traced and captured. Later calls skip its Python and replay the graph, as long as
    all that it read is unchanged. Otherwise it captures again or runs its Python. Each instance of a class has graphs
    of its own.

    For a class that is not yours, decorate the method on the class, as in ``SAC.train = captured(SAC.train)``. Its
    objects can then be copied, saved and loaded as before.

    A wrong ``ignore``, ``frozen``, ``trust`` or ``host`` can give stale results. Check them with ``verify``.

    Args:
        fn: A function, a method or any other callable. Without it, a decorator is returned.
        stage: A label for reports and ``invalidate``. The default is the callable's qualified name.
        warmup: How many calls of each instance run eagerly before the first capture.
        enabled: False keeps every call eager.
        device: The device whose work goes into graphs. The default is that of the step's first op.
        stream: A ``wp.Stream``, or the name of a stream policy: "auto", "warp", "torch" or one of your own.
        max_graphs: The most graphs for each instance. The least recently used goes first.
        strict: True raises ``NotCapturableError`` instead of falling back to eager.
        ignore: Paths that are left unguarded, such as "self.viewer".
        frozen: True vouches that only the step changes what it reads, its arguments included. Only what the step
            changes is then guarded.
        outputs: With "reuse", the Warp arrays that the step makes are overwritten by the next call, which saves a copy.
        capture_class: Makes it an error for the step to do more than this class allows.
        schedule: "serial" keeps the recorded order, where "auto" runs independent work side by side.
        fuse: False keeps torch's own kernels, where True joins small ops into generated kernels with the same bits.
        trust: Callables that the caller vouches for: each gives the same result for the same arguments, and has no
            effect that matters. A replay skips them.
        host: Callables that the caller vouches for: they touch no state that the step reads or writes, except through
            their arguments and result. A replay calls them again.

    Returns:
        A callable with the signature of ``fn``, or else a decorator that makes one.

    Raises:
        TypeError: ``fn`` is a class, a generator function or a coroutine function, or an option has the wrong type.
        ValueError: An option has a value that is not allowed.

    Examples:
        A replay repeats what the step does to Python state, and a value that has changed is noticed.

        >>> import graphcap, warp as wp
        >>> class Sim:
        ...     def __init__(self):
        ...         self.x, self.velocity, self.frame = wp.zeros(2), 1.0, 0
        ...     @graphcap.captured
        ...     def step(self):
        ...         self.x += self.velocity
        ...         self.frame += 1
        >>> sim = Sim()
        >>> for _ in range(10):
        ...     sim.step()
        >>> sim.velocity = 0.5
        >>> sim.step()
        >>> sim.x.numpy().tolist(), sim.frame, graphcap.stats(sim.step).replays > 0
        ([10.5, 10.5], 11, True)
    """
    given = {name: value for name, value in locals().items() if name != "fn"}
    options = checked_options(**given)
    if fn is None:
        return lambda function: _wrap(function, options)
    return _wrap(fn, options)


def _wrap(function: Any, options: Options) -> Any:
    """Pickles name this function, so it must stay where it is."""
    if isinstance(function, str):
        raise TypeError(f"captured takes its label by keyword: write captured(stage={function!r})")
    if any(is_one(function) for is_one in _NOT_STEPS):
        raise TypeError(f"captured needs a step that does its work when it is called, and {function!r} does not")
    name = options.stage or getattr(getattr(function, "func", function), "__qualname__", type(function).__qualname__)
    stage = Stage(name, options)
    wrapper = Wrapper.make(function, stage.serve, _wrap, options)
    stage.ownership = wrapper._self_ownership
    return wrapper


class GraphCache:
    """Keeps stages by name, for code that cannot use a decorator. It has the methods of Isaac Lab's ``WarpGraphCache``.

    Args:
        **settings: The options of ``captured`` for all its stages, except ``stage``.

    Examples:
        >>> import graphcap, warp as wp
        >>> cache, x = graphcap.GraphCache(), wp.zeros(2)
        >>> for _ in range(5):
        ...     cache.capture_or_replay("fill", lambda value: x.fill_(value), args=(2.0,))
        >>> x.numpy().tolist(), graphcap.stats("fill").replays
        ([2.0, 2.0], 3)
    """

    def __init__(self, **settings: Unpack[_Settings]) -> None:
        if "stage" in settings:
            raise TypeError("GraphCache takes no stage: each call of capture_or_replay names its own")
        self._settings = settings
        self._options = checked_options(**settings)
        self._stages: dict[str, Stage] = {}

    @uncompiled
    def capture_or_replay(
        self, stage: str, fn: Callable[..., R], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> R:
        """Return ``fn(*args, **kwargs)``, served as ``captured`` would serve it.

        Args:
            stage: The name under which the graphs are kept, and the label for reports.
            fn: The step. It may be a new object on every call, such as a lambda or a bound method.
            args: The step's positional arguments.
            kwargs: The step's keyword arguments.
        """
        served = self._stages.get(stage)
        if served is None:
            checked_options(stage=stage)
            served = self._stages.setdefault(stage, Stage(stage, self._options))
        instance = fn.__self__ if inspect.ismethod(fn) else None
        result: R = served.serve(fn, instance, tuple(args), {} if kwargs is None else dict(kwargs))
        return result

    def invalidate(self, stage: str | None = None) -> None:
        """Drop the graphs of one stage, or of all. A stage that has not run yet has none."""
        for name, served in list(self._stages.items()):
            if stage is None or stage == name:
                served.invalidate()

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_cache, (type(self), self._settings)


def _new_cache(cls: type[GraphCache], settings: _Settings) -> GraphCache:
    return cls(**settings)
