"""A stage: the per-instance caches of one decorated callable, and the way that each call is served."""

import bdb
import contextlib
import logging
import sys
import warnings
import weakref
from typing import Any

import warp as wp

from graphcap._backend import torch_state
from graphcap._backend.listener import is_noting, slot
from graphcap._backend.runtime import Device, any_warp_capture, is_capturing, is_undisturbed, runtime, wait
from graphcap._backend.wrappers import as_method
from graphcap._graphs import follow
from graphcap._launch import scopes, streams
from graphcap._launch.scopes import DEFAULT, CaptureClass, Settings, settings
from graphcap._observe.hazards import Severity, user_stack_level
from graphcap._observe.kinds import Kind, kind_of
from graphcap._observe.recorder import claim
from graphcap._observe.watcher import Call, visibly
from graphcap._stage import phases, ranges, verify
from graphcap._stage.cache import Cache, Counters, Entry, Miss
from graphcap._stage.capture import capture_call, follow_call
from graphcap._stage.embedded import record_inline, warn_if_rebound
from graphcap._stage.numbers import Numbers
from graphcap._stage.options import Options
from graphcap._stage.phases import Action
from graphcap.errors import FallbackWarning, NotCapturableError, RecaptureWarning

log = logging.getLogger("graphcap")
stages: "weakref.WeakSet[Stage]" = weakref.WeakSet()
retained: list[list["Stage"]] = []
"""While it holds a list, new stages are added to that list, so that a report can outlive them."""

_USUAL = DEFAULT.variant
_NO_SCOPE = contextlib.nullcontext()


class Stage:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.caches: dict[int, Cache] = {}
        self.retired = Counters()
        """The calls of instances that have died."""
        self.last_reason: str | None = None
        self._instances: dict[int, weakref.ref[Any]] = {}
        self._said: set[str] = set()
        self._direct: Settings | None = None
        """The settings under which a call may go straight to its expected graph, if there are any."""
        stages.add(self)
        for listing in retained:
            listing.append(self)

    def cache_of(self, instance: Any) -> Cache:
        # Guards compare what is read and not who holds it, so instances that cannot be tracked may share a cache.
        key = id(instance if type(instance).__weakrefoffset__ else None)
        cache = self.caches.get(key)
        if cache is None:
            cache = self.caches.setdefault(key, Cache(self.options))
            if key != id(None):
                self._instances[key] = weakref.ref(instance, _Farewell(weakref.ref(self), key))
        return cache

    def serve(self, function: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every call starts here. This serves it as the last were served; all else is in ``_serve_slowly``."""
        cache = self.caches.get(id(instance)) or self.cache_of(instance)
        entry = cache.expected
        if (
            entry is not None
            and settings() is self._direct
            and is_undisturbed(cache.device)
            and cache.lock.acquire(False)
        ):
            try:
                plan = entry.plan
                if (
                    plan is not None
                    and entry.variant == _USUAL
                    and type(found := entry.check(function, args, kwargs)) is list
                ):
                    if plan.numbers is None:
                        cache.replays += 1
                    else:
                        self._update_numbers(cache, plan.numbers, found)
                    plan.launch(found)
                    entry.hits += 1
                    if entry is not cache.last:
                        cache.note_use(entry)
                    return None if plan.apply is None else plan.apply(found, False)
            finally:
                cache.lock.release()
        elif (
            cache.resting and settings() is self._direct and is_undisturbed(cache.device) and cache.lock.acquire(False)
        ):
            try:
                return self._rest(cache, (function, args, kwargs))
            finally:
                cache.lock.release()
        return self._serve_slowly(cache, (as_method(function, instance), args, kwargs))

    def _serve_slowly(self, cache: Cache, call: Call) -> Any:
        options, scope = self.options, settings()
        declared = options.capture_class
        if declared is not None and scope.declared != (self.name, declared):
            with scopes.changed(declared=(self.name, declared)):
                return self._serve_slowly(cache, call)
        if is_noting():
            if declared is CaptureClass.HOST:
                slot.listener.interrupt(f"calls the HOST stage {self.name!r}", eager=True)
            return visibly(*call)
        device = cache.device or wp.get_device(options.device)
        if options.stream == "auto" and is_undisturbed(device) and not scope.streams:
            return self._serve_in_place(cache, call, scope)
        stream, side = self._streams_for(device)
        with _NO_SCOPE if stream is None or stream is device.stream else streams.using(device, stream):
            if is_capturing(device, stream) or is_capturing(runtime().cpu_device, None):
                return record_inline(self.name, cache, call, device, stream)
            if side:
                wait(stream, stream.cuda_stream, side)
            try:
                if runtime().tape is not None:
                    return self._eager(cache, call, "a wp.Tape is open")
                if any_warp_capture():
                    return self._eager(cache, call, "a capture is open on another stream or thread")
                if (other := slot.listener) is not None:
                    with other.lock:
                        other.make_way()
                return self._serve_in_place(cache, call, scope)
            finally:
                if side:
                    wait(stream, side, stream.cuda_stream)

    def _streams_for(self, device: Device) -> tuple[Any, int]:
        """The stream to work on, and the handle of torch's current stream if that must be kept in step with it."""
        stream = streams.choose(device, self.options.stream)
        side = torch_state.side_stream(device.ordinal) if device.is_cuda else 0
        if not side or stream is None or side == stream.cuda_stream or is_capturing(device, stream):
            return stream, 0
        if self.options.stream in ("auto", None) and streams.ambient_stream(device) is None:
            return streams.wrapper_of(device, side), 0
        capturing = streams.capturing_torch_stream(device)
        return (stream, side) if capturing is None else (capturing, 0)

    def _serve_in_place(self, cache: Cache, call: Call, scope: Settings) -> Any:
        options = self.options
        if not options.enabled or scope.disabled or scopes.is_set("GRAPHCAP_DISABLE"):
            return self._eager(cache, call, "it is disabled")
        if options.capture_class is CaptureClass.HOST:
            return self._eager(cache, call, "it is declared HOST")
        if not cache.lock.acquire(False):
            return self._eager(cache, call, "it is already running")
        try:
            with ranges.range_for(self.name):
                return self._serve_locked(cache, call, scope)
        finally:
            cache.lock.release()

    def _rest(self, cache: Cache, call: Call) -> Any:
        """Python has had to run for a long time, and running it is always right, so no guard is asked."""
        cache.resting -= 1
        if cache.follower is not None and cache.rests_following and cache.stuck is None and claim.acquire(False):
            return follow_call(cache, cache.follower, call, cache.follower.run)
        cache.eager += 1
        return visibly(*call)

    def _serve_locked(self, cache: Cache, call: Call, scope: Settings) -> Any:
        options = self.options
        plain = options.stream == "auto" and not ranges.enabled() and not scopes.is_set("GRAPHCAP_VERIFY")
        self._direct = DEFAULT if plain else None
        entry, found = cache.find(scope.variant, *call)
        if entry is not None and entry.plan is not None:
            return self._replay(cache, entry, found, call)
        if cache.embedded is not None:
            warn_if_rebound(self.name, cache, call, None)
        if entry is not None:
            if entry.breach is not None:
                raise NotCapturableError(entry.breach)
            cache.note_hit(entry)
            return self._run_python(cache, call, entry.follows, str(entry.hazard))
        miss, recurrence = cache.note_miss(found)
        action = phases.decide(cache.history, recurrence, self._patience(cache, miss), self.options.max_graphs)
        if action is Action.RUN_PYTHON and cache.is_frozen and not cache.stays_frozen(None):
            action, miss = Action.CAPTURE, None
        if miss is not None and self._makes_variable(cache, miss, action):
            cache.find_varying()
            if action is Action.RUN_PYTHON:
                cache.drop_unused(keep=0)
                cache.history, action = phases.before_variables(cache.history), Action.CAPTURE
        if action is Action.CAPTURE:
            return self._capture(cache, call, scope, miss)
        cache.history = phases.after_miss(cache.history, action)
        if action is Action.WARM_UP:
            tensors = [value for value in (*call[1], *call[2].values()) if kind_of(value) is Kind.TENSOR]
            ordinary = filter(torch_state.support("tensors").is_ordinary, tensors) if tensors else ()
            cache.last_tensors = {tensor.data_ptr(): weakref.ref(tensor) for tensor in ordinary}
            return self._eager(cache, call, cache.reason)
        if cache.history.misses == phases.REST_AFTER:
            cache.drop_unused(keep=1)
        if miss is None:
            return self._run_python(cache, call, cache.follows_misses, cache.reason)
        if cache.follows_misses and miss.about.kind is Kind.ARRAY and not miss.about.written:
            self._say("recapture", RecaptureWarning, f"now runs its Python on every call: {miss}. {miss.advice}")
        return self._run_python(cache, call, cache.follows_misses, f"on call after call, {miss}")

    @staticmethod
    def _makes_variable(cache: Cache, miss: Miss, action: Action) -> bool:
        if (
            not miss.about.is_fixed_number
            or miss.about.label in cache.varying
            or follow.builder_for(cache.device) is None
        ):
            return False
        misses = sum(other.about.label == miss.about.label for other in cache.misses)
        return phases.makes_variable(action, cache.python_calls, cache.follows_misses, misses)

    def _update_numbers(self, cache: Cache, numbers: Numbers, found: list[Any]) -> None:
        if numbers.update(found):
            cache.follows += 1
            cache.reason = self.last_reason = numbers.reason
        else:
            cache.replays += 1
            cache.reason = self.last_reason = None

    def _patience(self, cache: Cache, miss: Miss | None) -> int:
        """How many captures in vain to allow: more where the other choice is eager, unless a clock is the cause."""
        most = self.options.max_graphs
        if cache.follows_misses or miss is None or (miss.about.of_variable and miss.about.cls is not bool):
            return phases.PATIENCE
        is_clock = miss.about.kind is Kind.VALUE and "." in miss.now and not self.options.strict
        return phases.PATIENCE if is_clock else max(most, phases.PATIENCE)

    def _replay(self, cache: Cache, entry: Entry, found: list[Any], call: Call) -> Any:
        plan = entry.plan
        assert plan is not None
        cache.note_hit(entry)
        if plan.numbers is None:
            cache.replays += 1
            cache.reason = self.last_reason = None
        else:
            self._update_numbers(cache, plan.numbers, found)
        cache.python_calls = cache.resting = 0
        if scopes.is_verifying():
            return verify.replay(self.name, plan, found, call)
        plan.launch(found)
        return None if plan.apply is None else plan.apply(found, False)

    def _capture(self, cache: Cache, call: Call, scope: Settings, miss: Miss | None) -> Any:
        if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
            return self._eager(cache, call, "a debugger is stepping through it")
        if not claim.acquire(False):
            return self._eager(cache, call, "another thread is recording")
        was_settled, cache.history = cache.history.unpaid == 0, phases.after_miss(cache.history, Action.CAPTURE)
        cache.resting = 0
        cache.eager += 1  # until it is known that a graph did the work
        device = None if self.options.device is None else wp.get_device(self.options.device)
        entry, result, capture_class, on_graph = capture_call(cache, scope.variant, call, device)
        cache.eager, cache.captures = cache.eager - on_graph, cache.captures + on_graph
        cache.capture_class, hazard = capture_class, entry.hazard
        # With variables, this may have been a rare branch, which says nothing about the other calls.
        cache.follows_misses = entry.follows or (cache.follows_misses and bool(cache.varying))
        cache.reason = self.last_reason = None if hazard is None else str(hazard)
        log.debug("stage %r: %s%s", self.name, cache.reason or "captured", f", as {miss}" if miss else "")
        entry.breach = self._breach_of_declaration(cache, capture_class)
        if entry.breach is not None:
            entry.plan = None
            cache.keep(entry)
            raise NotCapturableError(entry.breach)
        if hazard is not None and hazard.severity is Severity.PASSING and cache.history.unpaid < phases.PATIENCE:
            return result
        cache.keep(entry)
        if hazard is not None and not entry.follows:
            self._fall_back(cache, str(hazard))
        elif hazard is None and miss is not None and was_settled and miss.is_avoidable and cache.graphs > 2:
            count = f"{cache.graphs} of {self.options.max_graphs} graphs"
            self._say("recapture", RecaptureWarning, f"was captured again ({count}): {miss}. {miss.advice}")
        return result

    def _breach_of_declaration(self, cache: Cache, found: CaptureClass) -> str | None:
        declared, order = self.options.capture_class, list(CaptureClass)
        if declared is not None and order.index(found) > order.index(declared):
            cause = cache.splits[0] if found is CaptureClass.HOST else "it has a conditional"
            return f"stage {self.name!r} is declared {declared.name} but is {found.name}: {cause}."
        return None

    def _run_python(self, cache: Cache, call: Call, follows: bool, reason: str | None) -> Any:
        cache.reason = self.last_reason = cache.stuck or reason
        if not follows or cache.stuck is not None:
            self._fall_back(cache, cache.reason or "it keeps changing")
            self._count_python_call(cache, follows=False)
            return self._eager(cache, call, cache.reason)
        self._count_python_call(cache, follows=True)
        follower = cache.follower
        if follower is None or follower.device is not cache.device:
            build = follow.builder_for(cache.device)
            assert build is not None
            follower = cache.follower = follow.Follower(cache.device, build, self.options.schedule == "auto")
            log.debug("stage %r follows: %s", self.name, reason)
        if follower.is_crowded:
            follower.is_crowded = False
            cache.make_room()
        follower.most_graphs = max(self.options.max_graphs - (cache.graphs - len(follower.pieces)), 1)
        if not claim.acquire(False):
            return self._eager(cache, call, cache.reason)
        runner = verify.checking(self.name, follower.run) if scopes.is_verifying() else follower.run
        return follow_call(cache, follower, call, runner)

    def _count_python_call(self, cache: Cache, follows: bool) -> None:
        cache.python_calls += 1
        cache.expected, cache.rests_following = None, follows
        if self.options.capture_class is None:
            cache.resting = phases.rest(cache.python_calls)

    def _eager(self, cache: Cache, call: Call, reason: str | None) -> Any:
        cache.eager += 1
        cache.reason = self.last_reason = reason
        cache.expected = None  # so that the next replay takes the reason back
        return visibly(*call)

    def _fall_back(self, cache: Cache, reason: str) -> None:
        if self.options.strict:
            raise NotCapturableError(f"stage {self.name!r} cannot run on a graph, and is strict: {reason}.")
        if "fallback" not in self._said:
            cache.follower = None
            self._say(
                "fallback", FallbackWarning, f"runs eagerly: {reason}. graphcap.explain({self.name!r}) says more."
            )

    def _say(self, topic: str, category: type[Warning], message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.info("stage %r %s", self.name, message)
            warnings.warn(f"stage {self.name!r} {message}", category, stacklevel=user_stack_level())

    def invalidate(self, only: Cache | None = None) -> None:
        for cache in list(self.caches.values()) if only is None else [only]:
            cache.reset()

    def reset(self) -> None:
        """Back to how it was made: no graphs, no counts, and nothing said yet."""
        self._instances.clear()
        self.caches.clear()
        self._said.clear()
        self.retired, self.last_reason = Counters(), None

    def forget(self, key: int) -> None:
        self._instances.pop(key, None)
        if (cache := self.caches.pop(key, None)) is not None:
            self.retired.add(cache)


class _Farewell:
    """Drops an instance's cache when it dies, without keeping the stage alive."""

    def __init__(self, stage: "weakref.ref[Stage]", key: int) -> None:
        self._stage, self._key = stage, key

    def __call__(self, _: object) -> None:
        if (stage := self._stage()) is not None:
            stage.forget(self._key)
