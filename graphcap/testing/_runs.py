"""Calls the step that ``make()`` returns, and takes its state after each call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphcap._report.stats import Selection, Stats, summarise
from graphcap._stage.stage import Stage, stages
from graphcap.errors import GraphcapError, GraphcapWarning
from graphcap.testing._state import State, state_of

Arguments = Callable[[int], Sequence[Any]]


class CallOutcome(NamedTuple):
    state: State
    error: Exception | None
    stage_calls: int
    eager: list[Stats]
    """These stages served the call eagerly."""

    @property
    def on_graphs(self) -> bool:
        return self.stage_calls > 0 and not self.eager


class StepRun:
    def __init__(self, made: Any, args: Arguments | None, ignore: Sequence[str]) -> None:
        self._step, self._roots = _step_and_roots(made)
        self._args, self._ignore = args, ignore
        self.start = state_of(self._roots, ignore)

    def call(self, index: int) -> CallOutcome:
        args = () if self._args is None else self._args(index)
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must return a tuple of arguments, not {type(args).__name__}")
        result = error = None
        before = _all_stats()
        traces = {cache: cache.counts.captures for stage in before for cache in list(stage.caches.values())}
        try:
            result = self._step(*args)
        except (GraphcapError, GraphcapWarning):
            raise
        except Exception as raised:  # noqa: BLE001 (whatever the step raises is an outcome to compare)
            error = raised
        calls, eager = 0, []
        for stage, now in _all_stats().items():
            was = before.get(stage)
            calls += now.calls - (was.calls if was else 0)
            # Another instance, such as the reference's, has a reason of its own.
            caches = [cache for cache in list(stage.caches.values()) if cache.counts.captures > traces.get(cache, 0)]
            reason = summarise([Selection.of(stage)._replace(caches=caches)]).reason if caches else now.reason
            traced_in_vain = reason is not None and now.captures > (was.captures if was else 0)
            if traced_in_vain or now.eager > (was.eager if was else 0):
                eager.append(now)
        roots = {**self._roots, "result": result, **{f"args[{i}]": value for i, value in enumerate(args)}}
        return CallOutcome(state_of(roots, self._ignore), error, calls, eager)


def _all_stats() -> dict[Stage, Stats]:
    return {stage: summarise([Selection.of(stage)]) for stage in list(stages)}


def _step_and_roots(made: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    if isinstance(made, tuple | list) and len(made) > 1 and callable(made[0]):
        return made[0], {"state": made[1] if len(made) == 2 else made[1:]}
    if callable(getattr(made, "step", None)):
        return made.step, {"self": made}
    if callable(made):
        # A function's variables and a method's ``self`` are named as in its source.
        return made, {"" if hasattr(made, "__code__") else "self": made}
    raise TypeError(
        "make() must return an object with a step method, a callable, or a (step, state) pair, "
        f"not {type(made).__name__}"
    )
