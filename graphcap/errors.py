"""Exceptions and warnings. Each has an entry in docs/reference/errors.md."""


class GraphcapError(RuntimeError):
    """The base of graphcap's own errors. A bad argument raises a plain ``TypeError`` or ``ValueError`` instead.

    It is raised itself if the interpreter or the version of Warp lacks something that graphcap cannot do without, or
    if a step's body fails to repeat what its replay has begun. The step's own exceptions pass through unchanged.

    Examples:
        >>> import graphcap
        >>> issubclass(graphcap.LoweringError, graphcap.GraphcapError), issubclass(graphcap.GraphcapError, RuntimeError)
        (True, True)
    """


class CaptureError(GraphcapError):
    """Work could not be recorded into a graph, or a call of the CUDA driver failed. The message says which.

    Examples:
        >>> import graphcap, warp as wp
        >>> ctx = graphcap.LaunchContext.for_call()
        >>> try:
        ...     with wp.ScopedCapture():
        ...         ctx.host().wait()
        ... except graphcap.CaptureError as error:
        ...     print(error)
        ctx.host() cannot be used inside an open capture: a graph cannot ask the host.
    """


class NotCapturableError(CaptureError):
    """A step needs the host, and ``strict=True``, its declared capture class or an open capture forbids that.

    Examples:
        >>> import graphcap, warp as wp
        >>> @graphcap.captured(capture_class=graphcap.CaptureClass.STATIC)
        ... def read(x):
        ...     return graphcap.LaunchContext.for_call().host().read(x)
        >>> read(wp.ones(2))
        Traceback (most recent call last):
        graphcap.errors.NotCapturableError: stage 'read' is declared STATIC but uses ctx.host()...
    """


class LoweringError(GraphcapError):
    """A bounded loop cannot be run in the way that was asked for.

    The forced lowering is impossible, the body changes Python state where the device would end the loop, or the loop
    would record too many launches.

    Examples:
        >>> import graphcap, warp as wp
        >>> @graphcap.bounded_loop(8, active="active", index="it")
        ... def solve(active, it):
        ...     active.fill_(int(it < 3))
        >>> with graphcap.lowering("while"):
        ...     solve(wp.ones(1, dtype=int))
        Traceback (most recent call last):
        graphcap.errors.LoweringError: the loop cannot use the 'while' lowering: its body takes the iteration number...
    """


class SharedStageError(GraphcapError):
    """Several objects share a stage that is bound to one of them, so a call cannot tell which is meant.

    This happens to ``obj.step = captured(obj.step)`` after a shallow copy. Decorate the class instead:
    ``Sim.step = captured(Sim.step)``.

    Examples:
        >>> import copy, graphcap
        >>> class Sim:
        ...     def step(self):
        ...         pass
        >>> sim = Sim()
        >>> sim.step = graphcap.captured(sim.step)  # this is the mistake
        >>> twin = copy.copy(sim)
        >>> twin.step()
        Traceback (most recent call last):
        graphcap.errors.SharedStageError: 2 Sim objects share the attribute 'step'...
    """


class VerificationError(GraphcapError, AssertionError):
    """Under ``verify()``, a graph or a declaration such as ``absorbing=True`` disagreed with eager execution.

    Examples:
        >>> import graphcap, warp as wp
        >>> @graphcap.captured(frozen=True)  # this is wrong, as the value changes
        ... def fill(x, value):
        ...     x.fill_(value)
        >>> x = wp.zeros(2)
        >>> with graphcap.verify():
        ...     for value in (1.0, 1.0, 1.0, 2.0):
        ...         fill(x, value)
        Traceback (most recent call last):
        graphcap.errors.VerificationError: ...stage 'fill'...
    """


class GraphcapWarning(UserWarning):
    """The base of graphcap's warnings. It is given itself when ``populate_argument_struct`` gets no value for a field.

    Examples:
        >>> import warnings, graphcap
        >>> from graphcap.dynamic import argument_struct, populate_argument_struct
        >>> with warnings.catch_warnings(action="error", category=graphcap.GraphcapWarning):
        ...     populate_argument_struct(argument_struct({"low": float, "high": float}), {"low": 0.0})
        Traceback (most recent call last):
        graphcap.errors.GraphcapWarning: no value was given for the fields ['high']...
    """


class FallbackWarning(GraphcapWarning):
    """A stage runs eagerly, or a loop runs all its iterations whatever its flag says.

    The stage's results are right, and ``explain`` says what to change. The loop's results may differ.

    Examples:
        >>> import warnings, graphcap, warp as wp
        >>> @graphcap.captured
        ... def read(x):
        ...     return graphcap.LaunchContext.for_call().host().read(x)
        >>> x = wp.ones(2)
        >>> with warnings.catch_warnings(record=True, action="always", category=graphcap.FallbackWarning) as caught:
        ...     results = [read(x) for _ in range(3)]
        >>> print(caught[0].message)
        stage 'read' runs eagerly: ...
    """


class RecaptureWarning(GraphcapWarning):
    """A stage keeps being captured again, or runs its Python on every call, because something it reads is replaced.

    The results are right. The message names what was replaced, and says how to keep the graph.

    Examples:
        >>> import warnings, graphcap, warp as wp
        >>> clear = graphcap.captured(lambda x: x.zero_(), stage="clear")
        >>> with warnings.catch_warnings(record=True, action="always", category=graphcap.RecaptureWarning) as caught:
        ...     for x in [wp.ones(2) for _ in range(3)]:
        ...         for _ in range(5):
        ...             clear(x)
        >>> print(caught[0].message)
        stage 'clear' was captured again (3 of 8 graphs): x is a new array...
    """


class RebindAfterCaptureWarning(GraphcapWarning):
    """An array was replaced after a stage had been recorded into a graph of your own, which still uses the old one.

    Capture again, or write into the old array. The warning comes at the stage's next call, as graphcap does not see
    the launches of your graph.

    Examples:
        >>> import warnings, graphcap, warp as wp
        >>> state = {"x": wp.ones(2)}
        >>> clear = graphcap.captured(lambda: state["x"].zero_(), stage="clear")
        >>> with wp.ScopedCapture():
        ...     clear()
        >>> state["x"] = wp.ones(2)
        >>> with warnings.catch_warnings(record=True, action="always", category=graphcap.GraphcapWarning) as caught:
        ...     clear()
        >>> print(caught[0].message)
        stage 'clear' was recorded into a capture of your own, and state['x'] has been rebound since...
    """
