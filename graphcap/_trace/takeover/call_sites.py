"""What a call instruction does with variables."""

import functools
import sys
import types
from typing import Any

from graphcap._cpython import frames
from graphcap._cpython.bytecode import Instruction, is_only_argument
from graphcap._cpython.frames import ADDRESSES, OBJECTS
from graphcap._guards import places
from graphcap._guards.kinds import Kind, kind_of, package_of
from graphcap._ir.causes import Cause
from graphcap._trace.takeover import plain_forms
from graphcap._trace.takeover.calls import split
from graphcap._trace.takeover.instructions import Operators
from graphcap._trace.takeover.planner import Work, is_data
from graphcap._trace.takeover.trust import Trusted


class Takeover(Operators):
    trusted: Trusted

    def forecast(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Cause | bool:
        """See ``survey.Forecast``."""
        return self.trusted.covers(callee, args) or self._calls.forecast(callee, args, kwargs)

    def load_attribute(self, top: int, argument: tuple[str, bool], instruction: Instruction) -> bool:
        owner = OBJECTS[top]
        if kind_of(owner) is Kind.OPAQUE and self.trusted.covers(places.lookup(type(owner), argument[0]), [owner]):
            return True
        return super().load_attribute(top, argument, instruction)

    def call(self, top: int, argument: tuple[int, tuple[str, ...], bool], instruction: Instruction) -> bool:
        count, names, uses_result = argument
        bottom = top - count - 1
        if id(OBJECTS[bottom + (not ADDRESSES[bottom])]) in (id(zip), id(enumerate)):
            for slot in range(top + 1 - count, top + 1 - len(names)):
                if is_data(OBJECTS[slot]) and (cursor := self._cursor_over(OBJECTS[slot])) is not None:
                    frames.replace(slot, cursor)
        function, *given = frames.present(bottom, top)
        if function is map and not names and self._is_listed_at_once(bottom, given, instruction):
            slot = bottom + (not ADDRESSES[bottom])
            return self._take(slot, functools.partial(plain_forms.mapped, *given))
        split_at = len(given) - len(names)
        return self._call(
            bottom, function, given[:split_at], dict(zip(names, given[split_at:], strict=True)), uses_result
        )

    def _is_listed_at_once(self, bottom: int, given: list[Any], instruction: Instruction) -> bool:
        """As in ``tuple(map(function, arrays))``, which would otherwise show variables to C code."""
        if len(given) != 2 or type(split(given[0])[0]) is not types.FunctionType:
            return False
        if type(given[1]) not in (list, tuple) or not any(map(is_data, given[1])):
            return False
        frame = self._access.inputs.frame
        if frame is None or not is_only_argument(frame.f_code, instruction):
            return False
        return [id(callee) for callee in frames.present(bottom - 2, bottom - 1)] in ([id(list)], [id(tuple)])

    def call_keywords(self, top: int, count: int, instruction: Instruction) -> bool:
        return self.call(top - 1, (count, OBJECTS[top], True), instruction)

    def call_unpacked(self, top: int, has_keywords: int, _: Instruction) -> bool:
        bottom = top - 2 - has_keywords
        function, positional, *rest = frames.present(bottom, top)
        if is_data(positional) and positional.ndim and (items := self._planner.call("iter", tuple, positional)):
            frames.replace(bottom + 2, positional := items())
        self._pin_itself(positional)
        is_new_generator = type(positional) is types.GeneratorType and id(positional) not in self._access.known
        if is_new_generator and package_of(function) == "torch":  # so see the call again
            for keywords in rest:
                self._access.use(keywords)
            frames.replace(bottom + (not ADDRESSES[bottom]), functools.partial(plain_forms.call, function))
            return True
        if issubclass(type(positional), list | tuple) and all(type(keywords) is dict for keywords in rest):
            return self._call(bottom, function, list(positional), dict(*rest))
        if type(function) is not types.FunctionType:
            self._pin([positional, *rest])
        return False

    def _call(
        self, bottom: int, callee: Any, args: list[Any], kwargs: dict[str, Any], uses_result: bool = True
    ) -> bool:
        self._passing.moves = False
        slot = bottom if ADDRESSES[bottom] else bottom + 1
        if self._take(slot, self.trusted.work_for(callee, args, kwargs, uses_result)):
            return True
        if callee is getattr and len(args) > 1 and type(args[1]) is str and self._attribute(slot, args[0], args[1]):
            return True
        if type(callee) is types.MethodWrapperType and callee.__name__ == "__get__" and args and is_data(args[0]):
            return self._attribute(slot, args[0], getattr(callee.__self__, "__name__", ""))
        if args and self._take(slot, self._consumer(callee, args, kwargs)):
            return True
        is_length = callee is len and len(args) == 1 and id(args[0]) not in self._live
        work = None if is_length else self._calls.work_for(callee, args, kwargs)
        if self._take(slot, work):
            return True
        if callee is print and self._take(slot, self._print(args, kwargs)):
            return True
        if self._live or self._variables.has_sources or self._variables.labels:
            self._passing.give(callee, args, kwargs)
        return False

    def _consumer(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Work | None:
        """For a built-in that takes a new generator's items, which may be variables."""
        if callee is str.join and type(args[0]) is str:
            callee, args = args[0].join, args[1:]
        if not args or type(args[0]) is not types.GeneratorType or id(args[0]) in self._access.known:
            return None
        if not self._planner.may_add_statements():
            return None
        if id(callee) in plain_forms.OF_A_GENERATOR:
            return functools.partial(plain_forms.OF_A_GENERATOR[id(callee)], *args, **kwargs)
        is_join = type(callee) is types.BuiltinFunctionType and callee.__qualname__ == "str.join"
        takes_all = is_join or ((callee is min or callee is max or callee is sorted) and len(args) == 1 and not kwargs)
        return functools.partial(plain_forms.on_a_list, callee, *args) if takes_all else None

    def _print(self, args: list[Any], kwargs: dict[str, Any]) -> Work | None:
        """To a file that is written in Python, whose methods are traced like the step."""
        file = sys.stdout if kwargs.get("file") is None else kwargs["file"]
        if not all(places.is_overridden(type(file), name) for name in ("write", "flush")[: 1 + ("flush" in kwargs)]):
            return None
        texts = [self._planner.call("str", str, value) for value in args]
        for value, text in zip(args, texts, strict=True):
            if text is None and (kind_of(value) is not Kind.VALUE or self._variables.holds_any(value)):
                return None
        self._pin(kwargs.values())
        pairs = list(zip(args, texts, strict=True))
        return lambda: plain_forms.print_to(file, [text() if text else str(value) for value, text in pairs], kwargs)
