"""``--suggest`` finds out here whether a function would replay, while the program runs.

For a few calls a wrapper takes the function's place. It traces one, and asks whether the next would be a replay. That
one runs plainly, so the program is never served by a plan.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from graphcap._cli import targets
from graphcap._cli.ranking import LEAST_CALLS
from graphcap._cli.targets import Definition
from graphcap._context.options import Options
from graphcap._ir.causes import Cause, Code
from graphcap._ir.remarks import Remark
from graphcap._report.advice import in_brief
from graphcap._stage.archive import remarks_of
from graphcap._stage.cache import Cache
from graphcap._stage.stage import Stage, stages
from graphcap._trace.observer import traced

_MOST_CALLS = 10
_MOST_NEW_OBJECTS = 2
"""After so many traces, a trial waits for an object that is called again. The functions within get their turn."""
_CALLS_TO_PAY = 100
"""An object with so many calls may well pay for its own trace."""
_IN_ANY_CALLER = (Code.CALLS, Code.SEALED_READS_BACK)
_NEW_OBJECTS = "its objects get too few calls, and each has graphs of its own. Capture a function that calls it."

Unprofiled = Callable[[bool], contextlib.AbstractContextManager[object]]
"""This switches the profiler off for a while. It is told whether the function is called meanwhile."""


class Verdict(NamedTuple):
    is_tried: bool
    obstacle: str = ""
    blocks_callers: bool = False
    """The obstacle, such as an unknown call, would keep any caller from replaying too."""


@dataclasses.dataclass
class _Use:
    """Counts the calls on one object. ``first`` and ``last`` are numbers among the calls on all objects."""

    instance: weakref.ref[object]
    first: int
    last: int = 0
    calls: int = 0


class _Trial:
    def __init__(self, code: CodeType, place: Definition, names: dict[str, Any], unprofiled: Unprofiled) -> None:
        self.code, self.place, self.names, self.unprofiled = code, place, names, unprofiled
        self.stage = Stage(place.name, Options(warmup=0), warns=False)
        stages.discard(self.stage)  # the program's own reports are not about it
        self.wrapper: Any = None
        self.calls, self.verdict = 0, Verdict(False)
        self.classes: dict[type, bool] = {}
        """This tells for each class of the objects whether a call has met a guard that holds."""
        self._met: dict[int, _Use] = {}
        self._uses: list[_Use] = []
        self._clock = self.most_calls = 0

    def count_a_call(self, instance: object) -> int:
        """Return how many calls this object has had. A function without one counts as often called."""
        if instance is None:
            self.most_calls = _CALLS_TO_PAY
            return self.most_calls
        self._clock += 1
        if (use := self._met.get(id(instance))) is None or use.instance() is not instance:
            self._uses.append(use := _Use(weakref.ref(instance), self._clock))
            self._met[id(instance)] = use
        use.calls, use.last = use.calls + 1, self._clock
        self.most_calls = max(self.most_calls, use.calls)
        return use.calls

    def last_verdict(self) -> Verdict:
        """Return what is known when the program ends before the trial does."""
        if len(uses := self._uses) < LEAST_CALLS or self.most_calls >= _CALLS_TO_PAY:
            return self.verdict
        replaced = sum(use.last < uses[-1].first for use in uses)
        return Verdict(True, _NEW_OBJECTS) if 2 * replaced > len(uses) else self.verdict


class Trials:
    def __init__(self) -> None:
        self._open: list[_Trial] = []
        self._all: dict[CodeType, _Trial] = {}
        self._is_busy = False

    def begin(self, code: CodeType, place: Definition, names: dict[str, Any], unprofiled: Unprofiled) -> None:
        """Try the next calls of a function."""
        plain = _function_in(place)
        is_special = code.co_name.startswith("__") and code.co_name != "__call__"
        if type(plain) is not FunctionType or code in self._all or is_special:
            return
        trial = self._all[code] = _Trial(code, place, names, unprofiled)
        takes_over, serve = functools.partial(self._takes_over, trial), functools.partial(self._serve, trial)

        @functools.wraps(plain)
        @traced  # the program may keep it, and call it in another function's trial
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return serve(args, kwargs) if not self._is_busy and takes_over(args, kwargs) else plain(*args, **kwargs)

        trial.wrapper = wrapper if plain is place.value else type(place.value)(wrapper)
        self._open.append(trial)
        targets.rebind(place, names, place.value, trial.wrapper)

    def end(self) -> dict[CodeType, Verdict]:
        for trial in list(self._open):
            self._close(trial, trial.last_verdict())
        return {code: trial.verdict for code, trial in self._all.items()}

    def _takes_over(self, trial: _Trial, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether a call is to be traced. Otherwise it may have settled the trial."""
        if trial not in self._open or threading.current_thread() is not threading.main_thread():
            return False
        if any(frame.f_code is trial.code for frame, _ in traceback.walk_stack(sys._getframe())):
            return False  # the stage would be the outer call, which is also the one that the profile knows
        function, instance, rest = _bound(trial.place, args)
        is_promising = trial.count_a_call(instance) > 1 or trial.calls < _MOST_NEW_OBJECTS
        if not trial.classes.setdefault(type(instance), False):
            if (cache := trial.stage.caches.get(id(instance))) is None:
                return is_promising and not trial.stage.caches  # one instance at a time
            with trial.unprofiled(False), self._alone():
                state = cache.look_up((function, rest, kwargs))[1]
            if state is None:
                return True
            trial.verdict = Verdict(True) if state.plan is not None else _blocked(cache)
            trial.classes[type(instance)], trial.calls = True, 0
            if instance is not None:
                trial.stage.forget(id(instance))
        if trial.verdict.obstacle or (trial.most_calls >= _CALLS_TO_PAY and all(trial.classes.values())):
            self._close(trial, trial.verdict)
        return False

    def _serve(self, trial: _Trial, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, instance, rest = _bound(trial.place, args)
        cache, trial.calls = trial.stage.cache_of(instance), trial.calls + 1
        try:
            with trial.unprofiled(True), self._alone(), _enabled():
                return trial.stage.serve(function, instance, rest, kwargs)
        finally:
            has_cause = cache.cause is not None and not cache.cause.may_pass
            if trial.calls == _MOST_CALLS or (has_cause and cache.states.all()):
                is_new = cache.counts.calls == 1 and not has_cause
                self._close(trial, Verdict(True, _NEW_OBJECTS) if is_new else _blocked(cache))
            else:
                trial.verdict = Verdict(cache.cause is None and trial.calls < _MOST_CALLS // 2)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A trace and its guard must meet the program's own functions, and no wrappers."""
        self._is_busy = True
        for trial in self._open:
            targets.rebind(trial.place, trial.names, trial.wrapper, trial.place.value)
        try:
            yield
        finally:
            for trial in self._open:
                targets.rebind(trial.place, trial.names, trial.place.value, trial.wrapper)
            self._is_busy = False

    def _close(self, trial: _Trial, verdict: Verdict) -> None:
        trial.verdict = verdict
        self._open.remove(trial)
        targets.rebind(trial.place, trial.names, trial.wrapper, trial.place.value)
        trial.stage.reset()


def _function_in(place: Definition) -> Any:
    return place.value.__func__ if type(place.value) in (staticmethod, classmethod) else place.value


def _bound(place: Definition, args: tuple[Any, ...]) -> tuple[Any, object, tuple[Any, ...]]:
    """Return the callable, the instance and the arguments that a stage would be given."""
    if isinstance(place.owner, type) and type(place.value) is FunctionType and args and type(args[0]).__weakrefoffset__:
        return MethodType(place.value, args[0]), args[0], args[1:]
    return _function_in(place), None, args


@contextlib.contextmanager
def _enabled() -> Iterator[None]:
    """The rest of a profiled run has all stages disabled."""
    setting = os.environ.pop("GRAPHCAP_DISABLE", "")
    try:
        yield
    finally:
        os.environ["GRAPHCAP_DISABLE"] = setting


def _blocked(cache: Cache) -> Verdict:
    remarks = [remark for remark in remarks_of(cache) if not remark.is_host_call]
    misses = (Cause(Code.KEEPS_MISSING, (miss,)) for miss in reversed(cache.misses.latest))
    obstacle = in_brief(remarks or [Remark(next(misses, Cause(Code.KEEPS_CHANGING)), ())])
    return Verdict(True, obstacle, any(remark.cause.code in _IN_ANY_CALLER for remark in remarks))
