"""A stage is one decorated callable, with a cache for each instance. Every call of it starts in ``Stage.serve``."""

import functools
import logging
import warnings
import weakref
from collections.abc import Callable
from sys import is_finalizing
from time import perf_counter
from typing import Any

import warp as wp

from graphcap._context.caller import origin_of, user_stack_level
from graphcap._context.options import Options
from graphcap._context.ownership import Ownership
from graphcap._context.scopes import CaptureClass, Settings, is_verifying, settings
from graphcap._context.wrappers import as_method
from graphcap._cpython.events import is_debugged
from graphcap._cpython.interrupts import Undoing, is_interrupt
from graphcap._cpython.references import raw_count
from graphcap._cpython.warning_hook import redirecting
from graphcap._cpython.weak import private
from graphcap._guards.guards import Miss
from graphcap._guards.kinds import Kind
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.ledger import SharedAccount
from graphcap._ir.listener import Call, needs_host
from graphcap._ir.ops import Runner
from graphcap._messages import advice_for, words_for, words_for_miss
from graphcap._plan import verify, verify_host
from graphcap._plan.capture import Trace, capture_call
from graphcap._plan.follow import Follower
from graphcap._plan.plan import NOT_READY
from graphcap._stage import modes
from graphcap._stage.archive import Archive
from graphcap._stage.cache import Cache, slower
from graphcap._stage.modes import Facts, Mode, pick
from graphcap._stage.pace import Pace
from graphcap._stage.side_exits import replay
from graphcap._stage.states import State
from graphcap._stage.surroundings import Surroundings, entering, is_undisturbed, usual_settings
from graphcap._stage.sweeper import Sweeper
from graphcap._torch.uncompiled import uncompiled
from graphcap._trace.observer import visibly
from graphcap._trace.record.recorder import Recorder, claim
from graphcap._trace.takeover.vouched import vouching
from graphcap.errors import FallbackWarning, NotCapturableError, RecaptureWarning

log = logging.getLogger("graphcap")
stages: "weakref.WeakSet[Stage]" = private(weakref.WeakSet())
_sweeper = Sweeper(stages)
archived: dict[str, Archive] = {}
"""This keeps, by label, the counts and remarks of the stages that have died."""
_MOST_ARCHIVED = 1024
_ALWAYS_TIMED, _TIMED_EVERY = 32, 61
"""A graph's first replays are timed, and then one in so many. That is a prime, so as not to lock onto a cycle."""
_LONG_WAIT = 1000
"""Instances that start together take turns to capture. That is worth a warning only after so many calls of one."""
_said_unsupported: set[object] = set()
"""A version that graphcap does not support is the same news for every stage, so it is told once."""


def _note_time(cache: Cache, mode: Mode, state: State | None, began: float, spent: float) -> None:
    """The ledger had counted ``spent`` seconds when the call began."""
    if mode is Mode.REPLAY and state is not None and state.hits == 1:  # it builds the graphs of Warp's ops
        cache.ledger.seconds = spent + perf_counter() - began
    elif mode in (Mode.REPLAY, Mode.FOLLOW, Mode.FALL_BACK, Mode.EAGER) and not is_verifying():
        cache.counts.latest.append(perf_counter() - began)


class Stage:
    def __init__(self, name: str, options: Options, warns: bool = True) -> None:
        self.name, self.options = name, options
        self.caches: dict[int, Cache] = {}
        self.archive = Archive()
        """This keeps the counts and remarks of the instances that have died."""
        self.account = SharedAccount()
        self.ownership: Ownership | None = None
        """The stage has this if it decorates a bound method."""
        self._instances: dict[int, weakref.ref[Any]] = {}
        self._said: set[type[Warning]] = set() if warns else {FallbackWarning, RecaptureWarning}
        self._has_said_no_room = False
        self._usual: Settings | None = None
        stages.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if is_finalizing():  # the module's globals may be gone
            return
        for cache in self.caches.values():
            self.archive.add(cache)
        if self.archive.counts.calls:
            self.archive.counts.add(archived.pop(self.name, Archive()).counts)
            archived[self.name] = self.archive
            if len(archived) > _MOST_ARCHIVED:
                del archived[next(iter(archived))]

    @uncompiled
    def serve(self, function: Any, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serve a call as the last ones were served, while nothing is unusual. Leave anything else to ``_decide``."""
        if (ownership := self.ownership) and (references := raw_count(ownership.wrapper())) not in ownership.checked:
            instance = (function := ownership.check(references)).__self__
        cache = self.caches.get(id(instance)) or self.cache_of(instance)
        states, lock, call = cache.states, cache.lock, (function, args, kwargs)
        state = states.expected
        is_usual = (state is not None or cache.resting) and settings() is self._usual
        try:
            if is_usual and is_undisturbed(cache.findings.device) and lock.setdefault(0, call) is call:
                if state is None:  # Python has had to run for a long time, and running it is always right
                    cache.resting, began = cache.resting - 1, perf_counter()
                    result = (self._follow if cache.rests_following else self._eager)(cache, call)
                    cache.counts.latest.append(perf_counter() - began)
                    del lock[0]
                    return result
                began = perf_counter() if state.hits < _ALWAYS_TIMED or not state.hits % _TIMED_EVERY else 0
                if type(found := state.check(function, args, kwargs)) is list:
                    state.hits += 1
                    if state is not states.last:
                        states.note_use(state)
                    result = self._replay(cache, state, found, call)
                    if began:
                        state.seconds = perf_counter() - began
                        cache.counts.latest.append(state.seconds)
                    if began or cache.ledger.has_run_short:
                        self._review(cache)
                    del lock[0]
                    return result
                del lock[0], found  # which would keep an object alive that the step may drop
            with Undoing():
                return self._decide(cache, (as_method(function, instance), args, kwargs))
        except BaseException as error:
            try:
                lock.release(call)
            finally:  # an interrupt may come now too
                lock.release(call)
            if is_interrupt(error):
                cache.recover()
            raise

    def _decide(self, cache: Cache, call: Call) -> object:
        began = perf_counter()
        with entering(self.name, cache) as around, Undoing() as block:
            found: Any  # what the state's guard found, or without a state the miss
            facts, state, found = (Facts(around.forced), None, None) if around.forced else cache.look_up(call)
            mode = pick(facts, self.options.max_graphs)
            if not around.forced:
                self._usual = usual_settings(self.options)
                if mode is not Mode.REPLAY:
                    cache.embedding.warn_if_rebound(self.name, call)
            block.undos.append(functools.partial(_note_time, cache, mode, state, began, cache.ledger.seconds))
            match mode, state:
                case Mode.REPLAY, State():
                    serve = functools.partial(self._replay, cache, state, found, call, is_verifying())
                    result = self._on_trial(cache, state.pace, call, serve) if state.pace.is_on_trial else serve()
                    self._review(cache)
                    return result
                case Mode.CAPTURE | Mode.THAW, _:
                    result = self._capture(cache, call, mode, None if mode is Mode.THAW else found)
                    self._review(cache)
                    return result
                case Mode.FOLLOW | Mode.FALL_BACK, _:
                    self._note_python_call(cache, mode is Mode.FOLLOW, state, found)
                    return (self._follow if mode is Mode.FOLLOW else self._eager)(cache, call)
                case Mode.WARM_UP, _:
                    cache.history = cache.history._replace(warmups=cache.history.warmups - 1)
                    return self._eager(cache, call)
                case Mode.EAGER, _:
                    return self._eager(cache, call, around.obstacle)
                case Mode.EMBED, _:
                    return self._embed(cache, call, around)
                case Mode.REFUSE, State():
                    raise self._class_error(state.trace)
                case _:
                    if self.options.capture_class is CaptureClass.HOST:
                        needs_host(Code.CALLS_HOST_STAGE, self.name, severity=Severity.EAGER)
                    if not (vouched := self.options.vouched):
                        return visibly(*call)
                    with vouching(vouched):
                        return visibly(*call)

    def _replay(self, cache: Cache, state: State, found: list[Any], call: Call, verifies: bool = False) -> object:
        plan = state.plan
        assert plan is not None
        if verifies and plan.is_straight:
            cache.counts.replays += 1
            cache.cause = None
            return verify.replay(self.name, plan.paths[0], found, call, self.options.vouched)
        if plan.shortcut is not None and not verifies:
            cache.counts.replays += 1
            cache.cause = None
            if (result := plan.shortcut(found)) is not NOT_READY:
                return result
            cache.counts.replays -= 1
        if is_debugged():  # in a side exit it would stop at lines whose work is done
            return self._eager(cache, call, Code.DEBUGGER)
        if verifies and plan.has_host_functions:
            return verify_host.audited(self.name, lambda: replay(self.name, cache, state, found, call, True))
        return replay(self.name, cache, state, found, call, verifies)

    def _review(self, cache: Cache) -> None:
        cache.review()
        has_run_short, cache.ledger.has_run_short = cache.ledger.has_run_short, False
        if has_run_short and not self._has_said_no_room:
            self._has_said_no_room = True
            message = f"stage {self.name!r} has run out of device memory, and has dropped graphs to make room."
            warnings.warn(message, FallbackWarning, stacklevel=user_stack_level())

    def _capture(self, cache: Cache, call: Call, how: Mode, miss: Miss | None) -> object:
        if is_debugged():
            return self._eager(cache, call, Code.DEBUGGER)
        _sweeper.before_capture(cache)
        recorder = Recorder(None if self.options.device is None else wp.get_device(self.options.device))
        with Undoing(recorder.end):
            if not claim.take(recorder):
                return self._eager(cache, call, Code.OTHER_THREAD)
            cache.prepare(how)
            was_settled, hints = cache.history.in_vain == 1, cache.feedback.hints
            cache.counts.captures += 1
            try:
                trace, result = capture_call(recorder, call, cache.context, cache.stays_frozen)
            except Exception as error:
                cache.cause = Cause(Code.RAISES, (type(error).__name__,), origin_of(error))
                raise
        follows = cache.findings.follows if trace.follows is None else trace.follows
        cache.learn(trace)
        why = f", as {words_for_miss(miss)}" if miss else ""
        log.debug("stage %r: %s%s", self.name, words_for(trace.cause) if trace.cause else "captured", why)
        if trace.cause and trace.cause.code is Code.HOST_IS_WRONG and is_verifying():
            raise verify_host.error_for(self.name, trace.cause.data[0], verify_host.CHANGES)
        declared, order = self.options.capture_class, list(CaptureClass)
        if declared is not None and order.index(trace.capture_class) > order.index(declared):
            cache.keep(State(trace, settings().variant, Mode.REFUSE))
            raise self._class_error(trace)
        if cache.feedback.hints != hints:  # the next trace is the first of its kind
            cache.drop_unused(keep=0)
            cache.history = cache.history._replace(in_vain=min(cache.history.in_vain - 1, 1))
            return result
        if trace.cause and trace.cause.code is Code.IN_DEBT:
            cache.history = cache.history._replace(in_vain=cache.history.in_vain - 1)
            return result
        if trace.cause and trace.cause.may_pass and cache.history.in_vain < modes.PATIENCE:
            return result
        mode = Mode.REPLAY if trace.cause is None else Mode.FOLLOW if follows else Mode.FALL_BACK
        cache.keep(State(trace, settings().variant, mode))
        if mode is Mode.FALL_BACK:
            self._warn_of_fallback(cache)
        elif mode is Mode.REPLAY and miss is not None and was_settled and cache.graphs > 2:
            self._warn_of_miss(f"was captured again ({cache.graphs} of {self.options.max_graphs} graphs)", miss)
        return result

    def _follow(self, cache: Cache, call: Call) -> object:
        follower = cache.follower
        if follower is None or claim:
            return self._eager(cache, call)
        serve, pace, counts = functools.partial(self._follow_with, follower, cache, call), cache.pace, cache.counts
        if cache.may_step_aside:
            pace.consider(counts.calls, follower.matcher.calls, follower.seconds)
        if pace.loss is not None or not cache.ledger.affords_to_lose(follower.loss):
            cache.cause = slower(*pace.loss) if pace.loss else cache.ledger.refusal()
            follower.matcher.ops_in_graphs = 0
            self._warn_of_fallback(cache, keeps_follower=True)
            return self._eager(cache, call)
        return self._on_trial(cache, pace, call, serve) if pace.is_on_trial else serve()

    def _follow_with(self, follower: Follower, cache: Cache, call: Call) -> object:
        run: Runner = follower.matcher.run
        if not cache.resting and is_verifying():
            run = functools.partial(verify.run_checked, self.name, run)
        began = perf_counter()
        try:
            with Undoing():
                return follower.follow(call, run)
        finally:
            follower.seconds += (seconds := perf_counter() - began)
            cache.ledger.charge(follower.loss)
            cache.ledger.note_python_call(seconds)
            if follower.used_a_graph:
                cache.counts.follows += 1
            else:
                cache.counts.eager += 1
            if (stuck := follower.obstacle(cache.history.python_calls)) is not None:
                cache.findings, cache.resting = cache.findings._replace(stuck=stuck), 0  # so the next call says so

    def _on_trial(self, cache: Cache, pace: Pace, call: Call, serve: Callable[[], object]) -> object:
        """Serve a call, or make it plainly if it is the turn of that. One that captures is no measure of speed."""
        if is_verifying():
            return serve()
        began, spent = perf_counter(), cache.ledger.seconds
        result = self._eager(cache, call) if pace.wants_plain else serve()
        if cache.ledger.seconds == spent:
            pace.note(cache.counts.calls, perf_counter() - began)
        return result

    def _eager(self, cache: Cache, call: Call, obstacle: Code | None = None) -> object:
        cache.counts.eager += 1
        if obstacle is not None:
            cache.cause, cache.states.expected = Cause(obstacle), None
        began = perf_counter()
        result = redirecting(visibly, *call)
        cache.counts.note_plain(seconds := perf_counter() - began)
        cache.ledger.note_python_call(seconds)
        return result

    def _embed(self, cache: Cache, call: Call, around: Surroundings) -> object:
        if CaptureClass.HOST in (self.options.capture_class, cache.findings.capture_class):
            cause = Cause(Code.DECLARED_HOST) if self.options.capture_class else cache.findings.splits[0]
            raise NotCapturableError(
                f"stage {self.name!r} cannot be recorded into the open capture: {words_for(cause)}."
            )
        cache.states.expected = None
        return cache.embedding.record(self.name, call, self.options.ignore, around.device, around.stream)

    def _note_python_call(self, cache: Cache, follows: bool, state: State | None, miss: Miss | None) -> None:
        """Note that the body is about to run, followed or eagerly, and not for a capture."""
        if state is not None:
            cache.cause = state.objection or state.trace.cause
        else:
            cache.history = cache.history._replace(misses=cache.history.misses + 1)
            if cache.history.misses == modes.REST_AFTER:
                cache.drop_unused(keep=1)
            if miss is None and not cache.affords_a_capture():
                cache.cause = cache.ledger.refusal()
            elif miss is not None:
                newest = [state.trace.cause for state in cache.states.all()][-1:]
                cache.cause = next(filter(None, newest), Cause(Code.KEEPS_MISSING, (miss,)))
                if cache.findings.follows and miss.about.kind is Kind.ARRAY:
                    self._warn_of_miss("now runs its Python on every call", miss)
        cache.cause = cache.findings.stuck or cache.cause
        if follows:
            cache.ready_follower()
        elif not cache.ledger.waits_for_others or cache.counts.calls > _LONG_WAIT:
            self._warn_of_fallback(cache)
        cache.history = cache.history._replace(python_calls=cache.history.python_calls + 1)
        cache.states.expected, cache.rests_following = None, follows
        if self.options.capture_class is None:
            cache.resting = modes.rest(cache.history.python_calls, cache.ledger.affords_a_miss)

    # What the user is told

    def _class_error(self, trace: Trace) -> NotCapturableError:
        declared, found = self.options.capture_class, trace.capture_class
        why = words_for(trace.splits[0]) if found is CaptureClass.HOST else "it has a conditional"
        return NotCapturableError(
            f"stage {self.name!r} is declared {declared and declared.name} but is {found.name}: {why}."
        )

    def _warn_of_fallback(self, cache: Cache, keeps_follower: bool = False) -> None:
        why = words_for(cache.cause or Cause(Code.KEEPS_CHANGING))
        if self.options.strict:
            raise NotCapturableError(f"stage {self.name!r} cannot run on a graph, and is strict: {why}.")
        if cache.cause is not None and cache.cause.code is Code.UNSUPPORTED:
            if cache.cause.data in _said_unsupported:
                return
            _said_unsupported.add(cache.cause.data)
        if FallbackWarning not in self._said:
            cache.follower = cache.follower if keeps_follower else None
            self._warn(FallbackWarning, f"runs eagerly: {why}. graphcap.explain({self.name!r}) says more.")

    def _warn_of_miss(self, outcome: str, miss: Miss) -> None:
        # The states that the step moves through by itself, and the branches that a variable takes, cannot be avoided.
        if RecaptureWarning not in self._said and not miss.about.written and not miss.about.of_variable:
            self._warn(RecaptureWarning, f"{outcome}: {words_for_miss(miss)}. {advice_for(miss)}")

    def _warn(self, category: type[Warning], message: str) -> None:
        self._said.add(category)
        log.info("stage %r %s", self.name, message)
        warnings.warn(f"stage {self.name!r} {message}", category, stacklevel=user_stack_level())

    # Instances

    def cache_of(self, instance: object) -> Cache:
        # Guards compare what is read and not who holds it, so instances that cannot be tracked may share a cache.
        key = id(instance if type(instance).__weakrefoffset__ else None)
        cache = self.caches.get(key)
        if cache is None:
            cache = self.caches.setdefault(key, Cache(self.options, self.account))
            if key != id(None):
                self._instances[key] = weakref.ref(instance, functools.partial(_forget, weakref.ref(self), key))
        return cache

    def forget(self, key: int) -> None:
        _forget(weakref.ref(self), key, None)

    def invalidate(self) -> None:
        self.account.debt = 0
        for cache in list(self.caches.values()):
            cache.reset()

    def reset(self) -> None:
        """Make the stage as new: no graphs, no counts, and no warning given yet."""
        self._instances.clear()
        self.caches.clear()
        self._said.clear()
        self.archive, self.account = Archive(), SharedAccount()


def _forget(
    owner: "weakref.ref[Stage]", key: int, _: object, is_finalizing: Callable[[], bool] = is_finalizing
) -> None:
    """Drop an instance's cache when it dies. The instance must not keep the stage alive."""
    if not is_finalizing() and (stage := owner()) is not None and (cache := stage.caches.pop(key, None)) is not None:
        del stage._instances[key]
        stage.archive.add(cache)
