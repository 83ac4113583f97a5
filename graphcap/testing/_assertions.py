"""Assertions that run a step twice, in two ways that must agree."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from graphcap._context.scopes import changed, disabled, lowering
from graphcap._loops.run import warned
from graphcap.errors import FallbackWarning, LoweringError
from graphcap.testing._compare import Comparison
from graphcap.testing._probe import probe_loops
from graphcap.testing._runs import Arguments, CallOutcome, StepRun
from graphcap.testing._state import State

Make = Callable[[], Any]


class _Reference(NamedTuple):
    name: str
    start: State
    outcomes: list[CallOutcome]


class _Trial:
    """Runs a step in several ways, one after the other, so that ``make`` can seed a global generator for each run."""

    def __init__(
        self, make: Make, steps: int, args: Arguments | None, rtol: float, atol: float, ignore: Iterable[str]
    ) -> None:
        if not callable(make):
            raise TypeError(f"make must be a function that builds the step anew, not {type(make).__name__}")
        if isinstance(steps, bool) or not isinstance(steps, int):
            raise TypeError(f"steps must be an integer, not {steps!r}")
        if steps < 1:
            raise ValueError(f"steps must be at least 1, not {steps}")
        if args is not None and not callable(args):
            raise TypeError("args must be a function of the call's index, so that the runs share no array")
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"rtol and atol must be at least 0, not {rtol} and {atol}")
        self._make, self._steps, self._args, self._tolerances = make, steps, args, (rtol, atol)
        self._ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)

    def reference(self, name: str) -> _Reference:
        with disabled():
            run = StepRun(self._make(), self._args, self._ignore)
            outcomes = [run.call(index) for index in range(self._steps)]
        errors = [outcome.error for outcome in outcomes if outcome.error is not None]
        if len(errors) == self._steps:
            raise errors[0]  # a step that never works would agree with itself
        return _Reference(name, run.start, outcomes)

    def polled(self) -> _Reference:
        __tracebackhide__ = True
        with lowering("poll"), probe_loops() as loops:
            reference = self.reference("with 'poll'")
        if not loops:
            raise AssertionError("the step ran no bounded loop, so there is nothing to compare")
        return reference

    def compare_with(self, reference: _Reference, name: str, claim: str) -> list[CallOutcome]:
        __tracebackhide__ = True
        run = StepRun(self._make(), self._args, self._ignore)
        comparison = Comparison((name, reference.name), (run.start, reference.start), *self._tolerances)
        outcomes = []
        for index, theirs in enumerate(reference.outcomes):
            ours = run.call(index)
            if _ending(ours) != _ending(theirs):
                difference: str | None = f"it {_ending(ours)} {name} and {_ending(theirs)} {reference.name}"
            else:
                difference = comparison.first_difference(ours.state, theirs.state)
            if difference is not None:
                message = f"{claim} at step {index + 1} of {self._steps}: {difference}."
                raise AssertionError(message) from ours.error or theirs.error
            outcomes.append(ours._replace(state={}))
        return outcomes


def _ending(outcome: CallOutcome) -> str:
    error = outcome.error
    return "returns" if error is None else f"raises {type(error).__name__}({str(error)!r})"


def assert_matches_eager(
    make: Make,
    steps: int = 10,
    *,
    args: Arguments | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore: Iterable[str] = (),
    on_graphs: bool | float = False,
) -> None:
    """Assert that each call leaves the arrays, Python values, result and exception that it leaves with stages disabled.

    Args:
        make: Builds the same fresh state each time, so seed any random generator in it. It returns an object with a
            ``step`` method, a callable, or a ``(step, state)`` pair. All that can be reached from the object, the
            callable or the state is compared.
        steps: How many calls to make.
        args: Given the index of a call, from 0, it returns the tuple of that call's arguments.
        rtol: As in ``numpy.isclose``, for floats only. With ``rtol`` and ``atol`` both 0 the match is exact.
        atol: See ``rtol``.
        ignore: Paths to leave out, written as in a failure's message. They may hold wildcards: "self.timer*".
        on_graphs: True demands that graphs served the last call, and a number that they served this share of all.

    Raises:
        AssertionError: The runs differ, and the message says where first. It is also raised if the step calls no
            stage, or if ``on_graphs`` is not met.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import assert_matches_eager
        >>> class Sim:
        ...     def __init__(self):
        ...         self.x, self.gain = wp.zeros(2), 1.0
        ...     @graphcap.captured
        ...     def step(self):
        ...         self.x.fill_(self.gain)
        >>> assert_matches_eager(Sim, steps=5, on_graphs=True)
        >>> assert_matches_eager(Sim, steps=1, on_graphs=True)  # the first call only warms up
        Traceback (most recent call last):
        AssertionError: graphs served 0 of 1 calls, and on_graphs demands the last one...
    """
    __tracebackhide__ = True
    if not 0 <= on_graphs <= 1:
        raise ValueError(f"on_graphs must be a bool or a share between 0 and 1, not {on_graphs}")
    trial = _Trial(make, steps, args, rtol, atol, ignore)
    reference = trial.reference("eagerly")
    if not any(outcome.stage_calls for outcome in reference.outcomes):
        raise AssertionError("the step called no @captured stage, so there is nothing to compare")
    with changed(disabled=False):
        outcomes = trial.compare_with(reference, "with graphcap", "the step differs from eager execution")
    served = sum(outcome.on_graphs for outcome in outcomes)
    if not (outcomes[-1].on_graphs if on_graphs is True else served / steps >= on_graphs):
        demand = "the last one" if on_graphs is True else f"{on_graphs:.0%}"
        stage = next((stage for outcome in reversed(outcomes) for stage in outcome.eager), None)
        cause = "" if stage is None else f": stage {stage.stage!r} ran eagerly ({stage.reason or 'warm-up'})"
        raise AssertionError(f"graphs served {served} of {steps} calls, and on_graphs demands {demand}{cause}.")


def assert_lowerings_agree(
    make: Make,
    steps: int = 3,
    *,
    lowerings: Iterable[str] | None = None,
    args: Arguments | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore: Iterable[str] = (),
) -> None:
    """Assert that the step's bounded loops give under each lowering what they give when the host polls.

    The step need not be decorated. The other parameters are those of ``assert_matches_eager``.

    Args:
        lowerings: The default is "if", and "while" unless a loop takes an index. Add "unroll" for absorbing loops.

    Raises:
        AssertionError: A lowering gives something else, or the step runs no bounded loop.
        LoweringError: A lowering that was asked for is impossible.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import assert_lowerings_agree
        >>> class Countdown:
        ...     def __init__(self):
        ...         self.left = wp.full(1, 3, dtype=int)
        ...     @graphcap.bounded_loop(10, active="self.left")
        ...     def step(self):
        ...         self.left -= 1
        >>> assert_lowerings_agree(Countdown)
        >>> assert_lowerings_agree(Countdown, lowerings=["unroll"])  # all 10 iterations count past 0
        Traceback (most recent call last):
        AssertionError: the lowerings disagree at step 1 of 3: self.left...
    """
    __tracebackhide__ = True
    names = ("if", "while") if lowerings is None else (lowerings,) if isinstance(lowerings, str) else tuple(lowerings)
    if not names:
        raise ValueError("lowerings must name at least one lowering")
    scopes = [lowering(name) for name in names]
    trial = _Trial(make, steps, args, rtol, atol, ignore)
    reference = trial.polled()
    for name, scope in zip(names, scopes, strict=True):
        try:
            with scope:
                _compare_quietly(trial, reference, name, "the lowerings disagree")
        except LoweringError:
            # Once "if" has worked, only a body that takes an index rules out "while".
            if lowerings is not None or name != "while":
                raise


def assert_absorbing(
    make: Make,
    steps: int = 1,
    *,
    args: Arguments | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore: Iterable[str] = (),
) -> None:
    """Assert that running the step's loops to their bounds gives what stopping at their flags gives.

    That is what ``absorbing=True`` promises. Choose a state in which the flag drops before the bound. The parameters
    are those of ``assert_matches_eager``.

    Raises:
        AssertionError: The further iterations change something, or the step runs no bounded loop.

    Examples:
        >>> import graphcap, warp as wp
        >>> from graphcap.testing import assert_absorbing
        >>> class Countdown:
        ...     def __init__(self):
        ...         self.left = wp.full(1, 3, dtype=int)
        ...     @graphcap.bounded_loop(10, active="self.left", absorbing=True)
        ...     def step(self):
        ...         self.left -= 1  # this is not absorbing, as it counts past 0
        >>> assert_absorbing(Countdown)
        Traceback (most recent call last):
        AssertionError: iterations after the flag dropped change the outcome at step 1 of 1: self.left...
    """
    __tracebackhide__ = True
    trial = _Trial(make, steps, args, rtol, atol, ignore)
    reference = trial.polled()
    with disabled(), lowering("unroll"):
        _compare_quietly(trial, reference, "unroll", "iterations after the flag dropped change the outcome")


def _compare_quietly(trial: _Trial, reference: _Reference, name: str, claim: str) -> None:
    """Compare without the warnings of polling and unrolling, which were asked for. A real run will still give them."""
    __tracebackhide__ = True
    said = set(warned)
    try:
        with warnings.catch_warnings():
            if name in ("poll", "unroll"):
                warnings.simplefilter("ignore", FallbackWarning)
            trial.compare_with(reference, f"with {name!r}", claim)
    finally:
        warned.intersection_update(said)
