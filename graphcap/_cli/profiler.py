"""Counts a program's launches by the functions that were running, and times those functions.

The profiler is a trace function that sees only calls. A function is timed once it has been on the stack of a launch, so
all other code, such as imports and Warp's code generation, costs one look-up for each call.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from graphcap import _torch
from graphcap._cli import targets
from graphcap._cli.trials import Trials, Verdict
from graphcap._stage.stage import Stage
from graphcap._warp import internals

SMALL = 1 << 20
"""Up to so many threads or elements, a GPU finishes simple work about as fast as Python can ask for it."""
_CALLS_BEFORE_A_TRIAL = 2

_LIBRARIES = frozenset({"graphcap", "torch", "numpy", "wrapt", *sys.stdlib_module_names})
_COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})

Size = Callable[[Mapping[str, Any]], int | None]
"""This finds the threads or elements in a launcher's arguments, or gives None if it launches nothing."""


def _threads(arguments: Mapping[str, Any]) -> int | None:
    dim = arguments.get("dim")
    extents = dim if isinstance(dim, list | tuple) else [dim]
    threads = math.prod(int(each) for each in extents if isinstance(each, int | np.integer))
    return None if arguments.get("record_cmd") else threads


def _elements_of(name: str) -> Size:
    return lambda arguments: arguments.get("count") or getattr(arguments.get(name), "size", 0)


_LAUNCHERS: dict[Any, Size] = {
    internals.launch: _threads,
    internals.launch_command: lambda arguments: getattr(arguments["self"].bounds, "size", 0),
    wp.copy: _elements_of("src"),
    wp.array.fill_: _elements_of("self"),
    wp.array.zero_: _elements_of("self"),
    **dict.fromkeys(
        (internals.capture_launch, internals.refit_mesh, internals.refit_bvh, internals.build_hash_grid), lambda _: 0
    ),
}


class Sample(NamedTuple):
    launches: int
    seconds: float
    seconds_between_launches: float


@dataclasses.dataclass(eq=False)
class FunctionProfile:
    """Records those calls of one function in which it launched anything."""

    code: CodeType
    names: dict[str, Any]
    is_stage: bool = False
    calls: int = 0
    first_launch: int = 0
    last_launch: int = 0
    """These two count the launches that the program had made by then."""
    latest: collections.deque[Sample] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=256))
    usual_launches: collections.Counter["Key"] = dataclasses.field(default_factory=collections.Counter)
    usual_calls: collections.Counter["FunctionProfile"] = dataclasses.field(default_factory=collections.Counter)
    """These two say what one of its calls has done, with stacks that end at it."""


Key = tuple[tuple[FunctionProfile, ...], int, bool]
"""Launches are counted by their stack from the inside out, their innermost line, and whether they are small."""


class Profile(NamedTuple):
    launches: Mapping[Key, int]
    imported: frozenset[str]
    """These modules came through the import system, where ``--capture`` would meet them."""
    is_whole: bool
    has_gpu: bool
    verdicts: Mapping[CodeType, Verdict]


class _Call:
    """This is the local trace function of one frame."""

    __slots__ = ("began", "is_the_usual", "launches", "launching", "record")

    def __init__(self, record: FunctionProfile, frame: FrameType) -> None:
        self.record, self.launches, self.launching, self.began = record, 0, 0.0, perf_counter()
        self.is_the_usual = False
        frame.f_trace, frame.f_trace_lines = self, False

    def __call__(self, frame: FrameType, event: str, arg: object) -> "_Call":
        if event == "return" and self.launches:
            seconds = perf_counter() - self.began
            self.record.latest.append(Sample(self.launches, seconds, seconds - self.launching))
        return self


class _OnReturn:
    def __init__(self, frame: FrameType, act: Callable[[], object], is_launch: bool = False) -> None:
        self.act, self.is_launch = act, is_launch
        frame.f_trace_lines = False

    def __call__(self, frame: FrameType, event: str, arg: object) -> "_OnReturn":
        if event == "return":
            self.act()
        return self


class Profiler:
    def __init__(self) -> None:
        self._launches: collections.Counter[Key] = collections.Counter()
        self._imported = set(sys.modules)
        self._sizes = {id(inspect.unwrap(function).__code__): size for function, size in _LAUNCHERS.items()}
        # Code goes by its id, which is far quicker to hash. `_kept` keeps an id from being used again.
        self._starts: dict[int, Callable[[FrameType], Any]] = dict.fromkeys(self._sizes, self._on_launch)
        self._records: dict[int, FunctionProfile | None] = {}
        self._kept: list[CodeType] = []
        self._torch_counter: Any = None
        self._awaits_torch, self._uses_warp = True, False
        self._trials, self._total = Trials(), 0

    def start(self) -> None:
        for outer, _ in traceback.walk_stack(sys._getframe()):  # these have started graphcap, and not the program
            self._records[id(outer.f_code)] = None
            self._kept.append(outer.f_code)
        sys.meta_path.insert(0, self)
        threading.settrace(self._on_thread)
        self._hear_torch()
        sys.settrace(self._on_call)

    def stop(self) -> Profile:
        is_whole = sys.gettrace() == self._on_call
        sys.settrace(None)
        threading.settrace(None)
        if self._torch_counter is not None:
            self._torch_counter.leave()
        has_gpu = _torch.uses_cuda() or (self._uses_warp and wp.is_cuda_available())
        return Profile(dict(self._launches), frozenset(self._imported), is_whole, has_gpu, self._trials.end())

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """Note an import. The profiler is in ``sys.meta_path`` only for this, and finds no module."""
        self._imported.add(name)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        if (start := self._starts.get(id(frame.f_code))) is not None:
            return start(frame)
        if self._awaits_torch and frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "torch":
            self._awaits_torch = False
            return _OnReturn(frame, self._hear_torch)
        return None

    def _on_thread(self, frame: FrameType, event: str, arg: object) -> Any:
        sys.settrace(self._on_call)
        counter = self._new_torch_counter()
        return None if counter is None else _OnReturn(frame, counter.leave)

    def _hear_torch(self) -> None:
        counter = self._new_torch_counter()
        if threading.current_thread() is threading.main_thread():
            self._torch_counter = counter

    def _new_torch_counter(self) -> Any:
        if not hasattr(_torch.loaded(), "compile") or not _torch.support.has_tripwire():
            return None
        counter = importlib.import_module("graphcap._torch.counting").Counter(self._note)
        counter.enter()
        return counter

    def _on_launch(self, frame: FrameType) -> _OnReturn | None:
        size = self._sizes[id(frame.f_code)](frame.f_locals)
        caller, began, self._uses_warp = frame.f_back, perf_counter(), True
        if not isinstance(size, int):
            return None
        return _OnReturn(frame, lambda: self._note(caller, size, perf_counter() - began), is_launch=True)

    def _note(self, frame: FrameType | None, size: int, seconds: float) -> None:
        if (running := self._running(frame, seconds)) is not None:
            calls, line = running
            self._count(calls, {((), line, size <= SMALL): 1}, {}, seconds)

    def _running(self, frame: FrameType | None, seconds: float) -> tuple[list[_Call], int] | None:
        """Return the program's calls from this frame outwards and the innermost line, or None within a launch."""
        calls: list[_Call] = []
        line = 0
        while frame is not None:
            call = frame.f_trace
            if type(call) is _OnReturn and call.is_launch:
                return None
            if type(call) is not _Call and (record := self._record_of(frame)) is not None:
                call = _Call(record, frame)
                call.began -= seconds
            if type(call) is _Call:
                calls.append(call)
                line = line or frame.f_lineno
            elif calls and frame.f_code is Stage.serve.__code__:
                calls[-1].record.is_stage = True
            frame = frame.f_back
        return calls, line

    def _count(
        self, calls: list[_Call], launches: Mapping[Key, int], made: Mapping[FunctionProfile, int], seconds: float
    ) -> None:
        """Count launches for the running calls, and the further calls that were ``made`` on the way to them."""
        begun, total = dict(made), sum(launches.values())
        self._total += total
        for record, count in made.items():
            record.calls, record.last_launch = record.calls + count, self._total
        stack: tuple[FunctionProfile, ...] = ()
        for call in calls:
            record, stack = call.record, (*stack, call.record)
            record.first_launch, record.last_launch = record.first_launch or self._total, self._total
            if not call.launches:
                record.calls, begun[record] = record.calls + 1, begun.get(record, 0) + 1
                if record.calls >= _CALLS_BEFORE_A_TRIAL and not record.usual_calls and not record.is_stage:
                    call.is_the_usual = True
                    self._begin_trial(record)
            if call.is_the_usual:
                record.usual_launches.update(_within(stack, launches))
                record.usual_calls.update(begun)
            call.launches += total
            call.launching += seconds
        self._launches.update(_within(stack, launches))

    def _begin_trial(self, record: FunctionProfile) -> None:
        with contextlib.suppress(targets.TargetError):
            place = targets.resolve(targets.target_of(record.code, record.names, self._imported), record.names)
            self._trials.begin(record.code, place, record.names, functools.partial(self._unprofiled, record))

    @contextlib.contextmanager
    def _unprofiled(self, record: FunctionProfile, is_a_call: bool) -> Iterator[None]:
        """Step aside for a trial. If that makes a call of the function, count it as if it were like an earlier one."""
        before, counter, began = sys.gettrace(), self._torch_counter, perf_counter()
        sys.settrace(None)
        if has_left := counter is not None and counter.is_innermost:
            counter.leave()
        try:
            yield
        finally:
            seconds, usual = perf_counter() - began, (dict(record.usual_launches), dict(record.usual_calls))
            calls, _ = self._running(sys._getframe(), seconds) or ([], 0)
            if is_a_call and calls:
                self._count(calls, *usual, seconds)
            else:
                for call in calls:  # or they would seem to spend their time on something else
                    call.began += seconds
            if has_left:
                counter.enter()
            sys.settrace(before)

    def _record_of(self, frame: FrameType) -> FunctionProfile | None:
        code = frame.f_code
        if id(code) not in self._records:
            self._kept.append(code)
            record = self._records[id(code)] = (
                FunctionProfile(code, frame.f_globals) if _is_the_programs(frame) else None
            )
            if record is not None:
                self._starts[id(code)] = lambda frame: _Call(record, frame)
        return self._records[id(code)]


def _within(stack: tuple[FunctionProfile, ...], launches: Mapping[Key, int]) -> dict[Key, int]:
    return {((*inner, *stack), line, is_small): count for (inner, line, is_small), count in launches.items()}


def _is_the_programs(frame: FrameType) -> bool:
    """Return False for code of Warp, torch or a library that graphcap uses. Warp's examples count as programs."""
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    is_warps = package == "warp" and not module.startswith("warp.examples.")
    return not is_warps and package not in _LIBRARIES and frame.f_code.co_name not in _COMPREHENSIONS
