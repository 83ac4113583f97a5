"""Lists all that rules out a replay, where a plan needs only the first.

After a cause no statements are made, so each host call would look like one more cause: the survey tells them apart.
After unknown native code nothing is recorded either, and the tracer only looks on.
"""

from collections.abc import Callable, Iterator
from time import perf_counter
from types import FrameType
from typing import Any

from graphcap import _torch
from graphcap._context.caller import here, site
from graphcap._cpython.opcodes import Looks
from graphcap._cpython.stack import Stack
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of
from graphcap._ir.causes import Cause, Code, Severity
from graphcap._ir.remarks import Remark
from graphcap._rules.attributes import is_getter
from graphcap._trace.access import Access
from graphcap._trace.takeover import locks
from graphcap._trace.takeover.iterators import is_self_contained

_MOST_REMARKS = 256
_MOST_INSTRUCTIONS = 1_000_000
_OF_NATIVE_CODE = frozenset(
    {Code.CALLS, Code.USES_OBJECT, Code.READS_STATE, Code.SETS_STATE, Code.GIVES_OBJECT}
    | {Code.READS_NUMPY, Code.READS_BACK, Code.READS_ARRAY, Code.CHANGES, Code.TORCH_AUTOGRAD, Code.TORCH_MODE}
)
"""These causes end the recording, but not the survey."""
_HOST_CALLS = frozenset(
    {Code.READS_ARRAY, Code.READS_BACK, Code.UPLOADS, Code.WAITS, Code.WAITS_IN_WARP, Code.RECORDS_EVENT}
    | {Code.TORCH_READS_BACK, Code.TORCH_PRINTS}
)
_STATEMENTS = frozenset(
    {Code.TORCH_OP, Code.TORCH_ON_CPU, Code.TORCH_UNCAPTURABLE, Code.TORCH_AUTOGRAD, Code.TORCH_DRAWS}
    | {Code.READS_NUMPY, Code.GIVES_FOREIGN_ARRAY}
)
_SURPRISES = frozenset({Code.HOST_CHANGES, Code.HOST_KEEPS, Code.HOST_GIVES, Code.HOST_IS_WRONG})

Forecast = Callable[[Any, list[Any], dict[str, Any]], Cause | bool]
"""This returns the host call that a call would be, True if it would be another statement, and else False."""


class Survey:
    is_on = False
    """The class holds this default for a survey that was released, as a traced generator may run again."""

    def __init__(self, access: Access, forecast: Forecast, is_wanted: Callable[[Cause], bool]) -> None:
        """``is_wanted`` is asked about the first cause."""
        self._access, self._forecast, self._is_wanted = access, forecast, is_wanted
        self._remarks: dict[object, Remark] = {}
        self.remarks_are_new: bool | None = None
        """This is None until there is a cause."""
        self.excused: int | None = None
        """This is the id of a frame whose instruction would be a statement."""
        self._timing: tuple[object, float] | None = None
        self._iterators: set[int] = set()
        self._count = 0

    @property
    def remarks(self) -> list[Remark]:
        return list(self._remarks.values())

    def note(self, cause: Cause) -> None:
        if cause.severity is Severity.PASSING:
            return
        if cause.code in _SURPRISES:  # what the step was given in place of a result has had a cause of its own
            made = (key for key, old in self._remarks.items() if old.cause.where == cause.where)
            for key in [key for key in made if not self._remarks[key].is_host_call][-1:]:
                del self._remarks[key]
                self._add(cause, False)
                return
        if is_first := self.remarks_are_new is None:
            self.is_on = self.remarks_are_new = self._is_wanted(cause)
        is_certain = is_first or cause.in_body
        if self.is_on and (is_certain or (self.excused is None and cause.code not in _STATEMENTS)):
            self._add(cause, not is_certain and cause.code in _HOST_CALLS)
        self.is_on &= cause.severity is not Severity.EAGER or cause.code in _OF_NATIVE_CODE or cause.in_body
        self.excused = self.excused if self.is_on else None

    def _add(self, cause: Cause, is_host_call: bool) -> object:
        lines = site() if cause.where in (None, here()) else (cause.where,)
        key = cause.code, repr(cause.data), lines
        if (old := self._remarks.get(key)) is not None:
            self._remarks[key] = old._replace(times=old.times + 1)
        elif len(self._remarks) < _MOST_REMARKS:
            self._remarks[key] = Remark(cause._replace(earlier=None, error=None), lines, is_host_call)
        return key

    def before(self, frame: FrameType, stack: Stack) -> bool:
        """Return True if the next instruction, or one that has led to it, would be a statement."""
        self._count += 1
        self.is_on &= self._count < _MOST_INSTRUCTIONS
        if self.excused is not None and any(id(outer) == self.excused for outer in _callers(frame)):
            return True
        if self._timing is not None and (old := self._remarks.get(self._timing[0])) is not None:
            self._remarks[self._timing[0]] = old._replace(seconds=old.seconds + perf_counter() - self._timing[1])
        self.excused = self._timing = None
        if found := self._statement_at(stack):
            self.excused = id(frame)
            self._timing = None if found is True else (self._add(found, True), perf_counter())
        return bool(found)

    def _statement_at(self, stack: Stack) -> Cause | bool:
        instruction = stack.instruction
        if instruction.family.looks is Looks.AS_CALLEE:
            return self._forecast(*stack.call())
        match instruction.family.name:
            case "load_attribute" if kind_of(owner := stack.peek()) is Kind.OPAQUE:
                return is_getter(owner, places.lookup(type(owner), instruction.name))
            case "load_attribute" | "store_attribute" if kind_of(stack.peek()) is Kind.TENSOR:
                return bool(_torch.usable()) and instruction.name in (*_torch.autograd.HELD, *_torch.autograd.SETTABLE)
            case "truth" if kind_of(stack.peek()) is Kind.TENSOR:
                return Cause(Code.TORCH_READS_BACK, ("bool",))
            case "enter" | "load_special" if type(stack.peek()) in locks.TYPES:
                return locks.is_of_logging(self._access.inputs.frame) and Cause(Code.HOST_CALL, ("acquire",))
            case "get_iterator" if is_self_contained(self._access, stack.peek()):
                self._iterators.add(id(stack.peek()))
                return True
            case "advance" if id(stack.peek()) in self._iterators:
                return Cause(Code.HOST_CALL, ("next",))
        return False


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while (frame := frame and frame.f_back) is not None:
        yield frame
